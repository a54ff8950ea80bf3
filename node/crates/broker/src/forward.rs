//! The one way to the leader.
//!
//! Any node takes any request. What only the leader can do is a [`LeaderRequest`]: the node finds the
//! leader, and then either executes the request itself or forwards it. A request goes to a second
//! leader only if the first surely did not act on it. A node that has just handed over forwards in
//! turn, which cannot go in a circle, since each step leads to a later term.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use raftlog_proto::v1::AppendResponse;
use raftlog_runtime::auth::Caller;
use raftlog_runtime::env::Instant;
use raftlog_runtime::error::Error;
use raftlog_shard::peers::{ForwardError, ForwardedAnswers, Peer};
use raftlog_shard::raft::{Leader, LeaderState};
use raftlog_shard::{ProposerPass, Shard};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::{sleep, timeout, timeout_at};
use tokio_stream::wrappers::ReceiverStream;

use crate::Broker;

/// News of a hand-over may come a moment after the election that it has caused.
const RESIGNATION_GRACE: Duration = Duration::from_millis(30);

pub(crate) trait LeaderRequest: Send + Sync + Sized {
    type Response: Send;

    /// Whether the request may itself replace the leader, so that a change of leader is no reason
    /// to give up on the answer.
    const MOVES_LEADERSHIP: bool = false;

    /// On the leader.
    fn execute(
        self,
        broker: &Broker,
        route: Route,
    ) -> impl Future<Output = Result<Self::Response, Error>> + Send;

    /// On any other node.
    fn forward(
        &self,
        leader: &Peer,
    ) -> impl Future<Output = Result<Self::Response, ForwardError>> + Send;
}

/// A leader that has been found.
pub(crate) struct Route {
    pub shard: Arc<Shard>,
    /// Never `Unknown`.
    pub leader: Leader,
    pub term: u64,
    /// Sees the next change of leader.
    pub leadership: watch::Receiver<LeaderState>,
    /// Keep it until the proposal has been made.
    pub pass: ProposerPass,
}

/// Looks for a leader on behalf of one request.
pub(crate) struct LeaderResolver<'a> {
    broker: &'a Broker,
    deadline: Instant,
    tried: Option<LeaderState>,
}

impl<'a> LeaderResolver<'a> {
    pub fn new(broker: &'a Broker) -> Self {
        Self { broker, deadline: Instant::now() + broker.timing().leader_wait, tried: None }
    }

    /// Waits for a leader other than the one that it returned last.
    pub async fn next(&mut self) -> Result<Route, Error> {
        self.broker.check_not_stopping()?;
        let found = async {
            loop {
                let shard = self.broker.node.wait_for_shard().await;
                let found = tokio::select! {
                    biased;
                    found = shard.wait_for_leader(self.tried.as_ref()) => found,
                    () = shard.ended() => continue,
                };
                return (shard, found);
            }
        };
        let (shard, (state, leadership, pass)) =
            timeout_at(self.deadline, found).await.map_err(|_| Error::NoLeader)?;
        let (leader, term) = (state.leader.clone(), state.term);
        self.tried = Some(state);
        Ok(Route { shard, leader, term, leadership, pass })
    }
}

impl Broker {
    /// Waits for a leader whose client address is not `other_than`, and returns that address.
    pub async fn find_leader(&self, caller: &Caller, other_than: &str) -> Result<String, Error> {
        self.authenticate(caller)?;
        let mut resolver = LeaderResolver::new(self);
        loop {
            let Route { shard, leader, .. } = resolver.next().await?;
            let address = match leader {
                Leader::Remote(peer) => (shard.report().members.into_iter())
                    .find(|member| member.node_id == peer.id)
                    .map(|member| member.client_address),
                _ => Some(self.address.clone()),
            };
            if let Some(address) = address.filter(|address| address != other_than) {
                return Ok(address);
            }
        }
    }

    pub(crate) async fn on_leader<R: LeaderRequest>(
        &self,
        request: R,
    ) -> Result<R::Response, Error> {
        let mut resolver = LeaderResolver::new(self);
        loop {
            let route = resolver.next().await?;
            let Leader::Remote(leader) = &route.leader else {
                return request.execute(self, route).await;
            };
            // Boxed, so that the leader's own appends do not carry this future's size.
            let call = Box::pin(request.forward(leader));
            let answer = if R::MOVES_LEADERSHIP {
                call.await
            } else {
                let leader_wait = self.timing().leader_wait;
                let answer = while_it_leads(leader, route.leadership, leader_wait, call).await;
                answer.unwrap_or(Err(ForwardError::Lost))
            };
            match answer {
                Err(ForwardError::NotTaken) => {}
                answer => return Ok(answer?),
            }
        }
    }

    /// For a request that has no deadlines of its own, and is safe to repeat.
    pub(crate) async fn on_leader_in_time<R: LeaderRequest>(
        &self,
        request: R,
    ) -> Result<R::Response, Error> {
        let answer = timeout(self.timing().leader_request, self.on_leader(request)).await;
        answer.unwrap_or(Err(Error::LeaderChanged))
    }
}

/// Waits for the leader's answer, but no longer than it leads, because a frozen leader would never
/// answer. One that has handed over does, by way of its successor, and gets `leader_wait` for that.
async fn while_it_leads<T>(
    leader: &Peer,
    mut leadership: watch::Receiver<LeaderState>,
    leader_wait: Duration,
    call: impl Future<Output = T>,
) -> Option<T> {
    let deposed = async {
        leadership.changed().await.ok();
        sleep(RESIGNATION_GRACE).await;
        if let Some(ago) = leader.resigned_ago() {
            sleep(leader_wait.saturating_sub(ago)).await;
        }
    };
    tokio::select! {
        biased;
        answer = call => Some(answer),
        () = deposed => None,
    }
}

type Waiter = oneshot::Sender<Result<AppendResponse, ForwardError>>;

/// Forwards appends that must stay in order: one client stream's own stream to the leader.
pub(crate) struct ForwardStream {
    requests: mpsc::Sender<Bytes>,
    waiters: mpsc::Sender<Waiter>,
}

impl ForwardStream {
    /// `None` if the leader cannot be reached. Nothing has been sent by then.
    pub async fn open(
        broker: &Broker,
        leader: Peer,
        leadership: watch::Receiver<LeaderState>,
        capacity: usize,
    ) -> Option<Self> {
        let leader_wait = broker.timing().leader_wait;
        let (requests, outgoing) = mpsc::channel(capacity);
        let (waiters, waiting) = mpsc::channel(capacity);
        let opening = leader.forward_appends(ReceiverStream::new(outgoing));
        let answers =
            while_it_leads(&leader, leadership.clone(), leader_wait, opening).await?.ok()?;
        broker.env.spawn(async move {
            while_it_leads(&leader, leadership, leader_wait, pass_answers_on(answers, waiting))
                .await
        });
        Some(Self { requests, waiters })
    }

    pub fn is_closed(&self) -> bool {
        self.waiters.is_closed()
    }

    /// Sends an encoded request, and returns its answer to come.
    pub async fn send(
        &self,
        request: Bytes,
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
