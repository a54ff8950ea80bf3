//! A follower's side of passing appends on to the leader.

use std::error::Error;
use std::time::Duration;

use futures_util::future::BoxFuture;
use prost::Message;
use raftlog_proto::Failure;
use raftlog_proto::v1::AppendResponse;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::sleep;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, ConnectError, Status, Streaming};

use super::append::LEADER_WAIT;
use super::failures;
use super::stream::MAX_UNANSWERED;
use super::validate::ValidatedBatch;
use crate::raft::LeaderState;
use crate::state::command::AppendCommand;
use crate::transport::Peer;
use crate::types::pb::peer::Encoded;

/// News of a hand-over may come a moment after the election that it has caused.
const GRACE: Duration = Duration::from_millis(30);

pub enum Failed {
    /// The leader never saw the batch, so it may go to the next leader.
    NotSent,
    Status(Status),
}

fn encoded(append: &ValidatedBatch) -> Encoded {
    Encoded { message: AppendCommand::request_of(&append.body) }
}

/// The leader's own refusal goes to the client as it is. Anything else leaves the outcome unknown.
fn decoded(answer: Result<Option<Encoded>, Status>) -> Result<AppendResponse, Status> {
    let failure = match answer.map(|answer| AppendResponse::decode(answer?.message).ok()) {
        Ok(Some(response)) => return Ok(response),
        Ok(None) => None,
        Err(status) => Failure::from_status(&status),
    };
    Err(failure.unwrap_or_else(failures::leader_changed).into())
}

fn never_arrived(status: &Status) -> bool {
    let mut causes = std::iter::successors(status.source(), |&cause| cause.source());
    let turned_away = status.code() == Code::PermissionDenied && status.details().is_empty();
    turned_away || causes.any(|cause| cause.is::<ConnectError>())
}

/// Waits for the leader, but no longer than it leads: a frozen one would never answer. One that has
/// handed over does, by way of its successor.
pub async fn while_it_leads<T>(
    leader: &Peer,
    view: &mut watch::Receiver<LeaderState>,
    call: impl Future<Output = T>,
) -> Option<T> {
    let deposed = async {
        view.changed().await.ok();
        sleep(GRACE).await;
        let resigned_at = *leader.resigned_at.lock();
        sleep(resigned_at.map_or(Duration::ZERO, |at| LEADER_WAIT.saturating_sub(at.elapsed())))
            .await;
    };
    tokio::select! {
        biased;
        answer = call => Some(answer),
        () = deposed => None,
    }
}

pub async fn unary(
    leader: &Peer,
    mut view: watch::Receiver<LeaderState>,
    append: &ValidatedBatch,
) -> Result<AppendResponse, Failed> {
    let answer = while_it_leads(leader, &mut view, leader.relay().append(encoded(append))).await;
    match answer.transpose() {
        Err(status) if never_arrived(&status) => Err(Failed::NotSent),
        // It is stopping, and has handed over.
        Err(status) if Failure::from_status(&status) == Some(failures::stopping()) => {
            Err(Failed::NotSent)
        }
        answer => {
            decoded(answer.map(|it| it.map(tonic::Response::into_inner))).map_err(Failed::Status)
        }
    }
}

type Waiter = oneshot::Sender<Result<AppendResponse, Status>>;

/// One client stream's own stream to the leader, which keeps its batches in order.
pub struct ForwardStream {
    requests: mpsc::Sender<Encoded>,
    waiters: mpsc::Sender<Waiter>,
}

impl ForwardStream {
    /// `None` if the leader cannot be reached. Nothing has been sent by then.
    pub async fn open(leader: &Peer, mut view: watch::Receiver<LeaderState>) -> Option<Self> {
        let (requests, outgoing) = mpsc::channel(MAX_UNANSWERED);
        let (waiters, waiting) = mpsc::channel(MAX_UNANSWERED);
        let mut relay = leader.relay();
        let opening = relay.append_stream(ReceiverStream::new(outgoing));
        let answers = while_it_leads(leader, &mut view, opening).await?.ok()?.into_inner();
        let leader = leader.clone();
        tokio::spawn(
            async move { while_it_leads(&leader, &mut view, deliver(answers, waiting)).await },
        );
        Some(Self { requests, waiters })
    }

    pub fn is_closed(&self) -> bool {
        self.waiters.is_closed()
    }

    /// Sends a batch, and returns its answer to come.
    pub async fn send(
        &self,
        append: ValidatedBatch,
    ) -> BoxFuture<'static, Result<AppendResponse, Status>> {
        let (waiter, answer) = oneshot::channel();
        // If either channel is closed the waiter is dropped, which is the answer.
        if self.waiters.send(waiter).await.is_ok() {
            self.requests.send(encoded(&append)).await.ok();
        }
        let permit = append.permit;
        Box::pin(async move {
            let answer = answer.await.unwrap_or_else(|_| Err(failures::leader_changed().into()));
            drop(permit);
            answer
        })
    }
}

async fn deliver(mut answers: Streaming<Encoded>, mut waiting: mpsc::Receiver<Waiter>) {
    loop {
        let answer = decoded(answers.message().await);
        let failed = answer.is_err();
        // A waiter is queued before its batch is sent.
        let Ok(waiter) = waiting.try_recv() else { return };
        if waiter.send(answer).is_err() || failed {
            return;
        }
    }
}
