//! The leader's end of one replication stream: entries go out without waiting for earlier answers.
//!
//! openraft's stream of requests is polled only from inside the stream of results that it is given
//! back. If tonic owned the requests, a stream that openraft had abandoned could go on taking requests that
//! are meant for the next one.

use std::time::Duration;

use futures_util::{Stream, StreamExt, stream};
use openraft::errors::RPCError;
use openraft::raft::AppendEntriesRequest;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Status, Streaming};

use crate::peer_api;
use crate::peers::Peer;
use crate::raft::confirmations::Stamp;
use crate::raft::inflight::{InflightRequests, WINDOW_REQUESTS};
use crate::raft::network::{Network, Results, unreachable};
use crate::raft::types::{AppendAnswer, Types};

/// A request with no entries only tells of a commit. It is held for this long, since the next request
/// with entries would tell of that commit too.
const COMMIT_NEWS_DELAY: Duration = Duration::from_millis(1);

struct Pipeline<'a, S> {
    network: &'a Network,
    follower: u64,
    requests: S,
    /// `None` once openraft has no more to send.
    outgoing: Option<mpsc::Sender<peer_api::AppendEntries>>,
    results: Streaming<peer_api::AppendResult>,
    window: InflightRequests<Stamp>,
    /// A request with no entries, and when it must go.
    held: Option<(AppendEntriesRequest<Types>, Instant)>,
}

pub(super) async fn open<'a, S>(
    peer: &Peer,
    network: &'a Network,
    requests: S,
) -> Result<Results<'a>, RPCError<Types>>
where
    S: Stream<Item = AppendEntriesRequest<Types>> + Send + Unpin + 'static,
{
    let (outgoing, queued) = mpsc::channel(WINDOW_REQUESTS);
    let opened = peer.bulk().replicate(ReceiverStream::new(queued)).await;
    let results = peer.note(opened).map_err(unreachable)?;
    let pipeline = Pipeline {
        network,
        follower: peer.id,
        requests,
        outgoing: Some(outgoing),
        results,
        window: InflightRequests::new(),
        held: None,
    };
    let results = stream::try_unfold(pipeline, |mut pipeline| async move {
        let answer = pipeline.next().await.map_err(unreachable)?;
        Ok(answer.map(|answer| (answer, pipeline)))
    });
    Ok(results.boxed())
}

impl<S: Stream<Item = AppendEntriesRequest<Types>> + Unpin> Pipeline<'_, S> {
    async fn next(&mut self) -> Result<Option<AppendAnswer>, Status> {
        while self.outgoing.is_some() || !self.window.is_empty() {
            let has_room = self.window.has_room();
            let due = self.held.as_ref().map(|(_, due)| *due);
            // In a block, so that no timer is made while no request is held.
            let until_due = async { sleep_until(due.unwrap_or_else(Instant::now)).await };
            tokio::select! {
                biased;
                result = self.results.message() => {
                    let result = result?.ok_or_else(|| Status::unavailable("the stream ended"))?;
                    let result = result.into_raft();
                    if let Some(stamp) = self.window.answered() {
                        self.network.note_answer(self.follower, stamp, &result);
                    }
                    return Ok(Some(result));
                }
                request = self.requests.next(), if has_room && self.outgoing.is_some() => {
                    let held = self.held.take();
                    match request {
                        Some(request) if request.entries.is_empty() => {
                            let due = due.unwrap_or_else(|| Instant::now() + COMMIT_NEWS_DELAY);
                            self.held = Some((request, due));
                        }
                        Some(request) => self.send(request),
                        None => {
                            if let Some((request, _)) = held {
                                self.send(request);
                            }
                            self.outgoing = None;
                        }
                    }
                }
                () = until_due, if has_room && due.is_some() => {
                    if let Some((request, _)) = self.held.take() {
                        self.send(request);
                    }
                }
            }
        }
        Ok(None)
    }

    fn send(&mut self, request: AppendEntriesRequest<Types>) {
        let Some(outgoing) = &self.outgoing else { return };
        let stamp = self.network.confirmations.stamp(request.vote.leader_id);
        let message = self.network.message_for(request);
        let bytes = message.entries.iter().map(|entry| entry.body.len()).sum();
        self.window.sent(bytes, stamp);
        // The channel has room for the whole window. If it is closed, the results will say why.
        outgoing.try_send(message).ok();
    }
}
