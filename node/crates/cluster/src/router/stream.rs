//! Forwards a stream of appends, and matches the leader's answers to them.
//!
//! Separate calls could overtake each other on their way. One stream keeps the order, and the
//! leader answers in that order too, so each answer is for the oldest append that still waits.

use raftlog_proto::v1::AppendResponse;
use raftlog_shard::RemoteLeader;
use raftlog_shard::peer_api::ForwardedAppend;
use raftlog_shard::peers::{ForwardError, ForwardedAnswers};
use tokio::sync::{mpsc, oneshot};
use tokio_stream::wrappers::ReceiverStream;

use crate::router::Router;
use crate::router::forward::while_it_leads;

type Waiter = oneshot::Sender<Result<AppendResponse, ForwardError>>;

/// The way to the leader for one client's appends that must stay in order.
pub struct ForwardStream {
    requests: mpsc::Sender<ForwardedAppend>,
    waiters: mpsc::Sender<Waiter>,
}

impl ForwardStream {
    /// `None` if the leader cannot be reached. Nothing has been sent by then.
    pub async fn open(router: &Router, leader: RemoteLeader, capacity: usize) -> Option<Self> {
        let leader_wait = router.node.timing().leader_wait;
        let (requests, outgoing) = mpsc::channel(capacity);
        let (waiters, waiting) = mpsc::channel(capacity);
        let opening = leader.peer.forward_appends(ReceiverStream::new(outgoing));
        let answers = while_it_leads(&leader, leader_wait, opening).await?.ok()?;
        router.node.client_env().spawn(async move {
            while_it_leads(&leader, leader_wait, pass_answers_on(answers, waiting)).await
        });
        Some(Self { requests, waiters })
    }

    pub fn is_closed(&self) -> bool {
        self.waiters.is_closed()
    }

    /// Sends an append, and returns its answer to come.
    pub async fn send(
        &self,
        request: ForwardedAppend,
    ) -> impl Future<Output = Result<AppendResponse, ForwardError>> + use<> {
        let (waiter, answer) = oneshot::channel();
        // If either channel is closed the waiter is dropped, which is the answer.
        if self.waiters.send(waiter).await.is_ok() {
            self.requests.send(request).await.ok();
        }
        async { answer.await.unwrap_or(Err(ForwardError::Lost)) }
    }
}

async fn pass_answers_on(mut answers: ForwardedAnswers, mut waiting: mpsc::Receiver<Waiter>) {
    loop {
        let answer = answers.next().await;
        let has_failed = answer.is_err();
        // A waiter is queued before its batch is sent.
        let Ok(waiter) = waiting.try_recv() else { return };
        if waiter.send(answer).is_err() || has_failed {
            return;
        }
    }
}
