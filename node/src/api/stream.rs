//! `AppendStream`: batches go to the leader in order, without waiting for earlier answers.
//!
//! Two halves run side by side. The first reads and submits, and the second waits for each answer
//! in turn. The first failure ends both.

use std::sync::Arc;

use futures_util::future::{self, BoxFuture};
use futures_util::{Stream, StreamExt, TryFutureExt, stream};
use raftlog_proto::v1::AppendResponse;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio_stream::wrappers::ReceiverStream;
use tonic::Status;

use super::admission::WhenFull;
use super::append::{LeaderResolver, Resolved};
use super::forward::ForwardStream;
use super::framing::Incoming;
use super::propose::submit;
use super::validate::{ValidatedBatch, validate};
use super::{Call, failures};
use crate::auth::Right;
use crate::raft::Leader;
use crate::server::Node;

/// Past this many batches whose answers the client has not taken, no more are read.
pub const MAX_UNANSWERED: usize = 1024;

type Answer = Result<AppendResponse, Status>;

pub fn from_client(call: Call, incoming: Incoming) -> impl Stream<Item = Answer> {
    let node = call.node.clone();
    let requests = stream::try_unfold((call, incoming), |(call, mut incoming)| async {
        let Some(length) = incoming.next_length().await? else { return Ok(None) };
        let append = validate(
            call.node
                .admission
                .receive(&call.visitor, &mut incoming, length, WhenFull::Wait)
                .await?,
        )?;
        call.require(Right::Append(&append.topic))?;
        Ok(Some((append, (call, incoming))))
    });
    serve(node, requests)
}

pub fn serve(
    node: Arc<Node>,
    requests: impl Stream<Item = Result<ValidatedBatch, Status>> + Send + 'static,
) -> impl Stream<Item = Answer> {
    let (submitted, mut pending) = mpsc::channel(MAX_UNANSWERED);
    let (answers, untaken) = mpsc::channel(MAX_UNANSWERED);
    let slots = Arc::new(Semaphore::new(MAX_UNANSWERED));
    let submitter = Submitter { node, slots, route: Leader::Unknown, tunnel: None };
    tokio::spawn(async move {
        let submit_all = async {
            submitter.run(requests, submitted).await;
            future::pending().await
        };
        // Each answer has its slot, so this never waits for the client, and a client that does
        // not read holds no share of the memory budget.
        let answer_all = async {
            while let Some((answer, slot)) = pending.recv().await {
                let answer: Answer = answer.await;
                let failed = answer.is_err();
                if answers.send((answer, slot)).await.is_err() || failed {
                    break;
                }
            }
        };
        tokio::select! {
            biased;
            () = answer_all => {}
            () = answers.closed() => {}
            () = submit_all => {}
        }
    });
    ReceiverStream::new(untaken).map(|(answer, _slot)| answer)
}

struct Submitter {
    node: Arc<Node>,
    slots: Arc<Semaphore>,
    /// Where the last batch went.
    route: Leader,
    tunnel: Option<ForwardStream>,
}

impl Submitter {
    async fn run(
        mut self,
        requests: impl Stream<Item = Result<ValidatedBatch, Status>>,
        submitted: mpsc::Sender<(BoxFuture<'static, Answer>, OwnedSemaphorePermit)>,
    ) {
        let mut requests = std::pin::pin!(requests);
        while let Ok(slot) = self.slots.clone().acquire_owned().await
            && let Some(request) = requests.next().await
        {
            let answer = async { self.submit(request?).await }.await;
            let failed = answer.is_err();
            let answer = answer.unwrap_or_else(|status| Box::pin(future::err(status)));
            if submitted.send((answer, slot)).await.is_err() || failed {
                break;
            }
        }
    }

    async fn submit(
        &mut self,
        append: ValidatedBatch,
    ) -> Result<BoxFuture<'static, Answer>, Status> {
        let node = self.node.clone();
        let mut search = LeaderResolver::new(&node);
        loop {
            let Resolved { replica, view, route } = search.next().await?;
            if route != self.route || self.tunnel.as_ref().is_some_and(ForwardStream::is_closed) {
                // A batch on the new way must not overtake one on the old.
                let all_other_slots = self.slots.acquire_many(MAX_UNANSWERED as u32 - 1);
                let drained =
                    tokio::time::timeout(super::append::LEADER_WAIT, all_other_slots).await;
                drop(drained.map_err(|_| failures::no_leader())?);
                (self.route, self.tunnel) = (route.clone(), None);
            }
            let Leader::Remote(leader) = route else {
                let pending = submit(&node, replica, view, append).await?;
                return Ok(Box::pin(pending.answer().map_err(Status::from)));
            };

            if self.tunnel.is_none() {
                self.tunnel = ForwardStream::open(&leader, view).await;
            }
            if let Some(tunnel) = &self.tunnel {
                return Ok(tunnel.send(append).await);
            }
        }
    }
}
