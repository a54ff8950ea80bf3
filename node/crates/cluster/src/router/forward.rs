//! The one way to the leader.
//!
//! What only the leader can do is a [`LeaderRequest`]. The node finds the leader, and then either
//! executes the request itself or forwards it.
//!
//! A request goes to a second leader only if the first surely did not act on it. If an answer is
//! lost, the request may have been applied, so the caller gets an error and decides whether to
//! repeat it.
//!
//! A node that has just handed over forwards in turn. That cannot go in a circle, since each step
//! leads to a later term.

use std::time::Duration;

use raftlog_runtime::error::Error;
use raftlog_shard::peers::{ForwardError, Peer};
use raftlog_shard::{LocalLeader, RemoteLeader, Route};
use tokio::time::sleep;

/// News of a hand-over may come a moment after the election that it has caused.
const RESIGNATION_GRACE: Duration = Duration::from_millis(30);

pub trait LeaderRequest: Send + Sync + Sized {
    type Response: Send;

    /// Whether the request may itself replace the leader, so that a change of leader is no reason
    /// to give up on the answer.
    const MOVES_LEADERSHIP: bool = false;

    /// On the leader.
    fn execute(
        self,
        leader: LocalLeader,
    ) -> impl Future<Output = Result<Self::Response, Error>> + Send;

    /// On any other node.
    fn forward(
        &self,
        leader: &Peer,
    ) -> impl Future<Output = Result<Self::Response, ForwardError>> + Send;
}

/// The leaders of a shard, one after another.
pub trait Routes: Send {
    /// Waits for a leader other than the last one. Fails once the request has waited long enough
    /// for one.
    fn next(&mut self) -> impl Future<Output = Result<Route, Error>> + Send;
}

/// Tries one leader after another, until one takes the request.
pub(super) async fn deliver<R: LeaderRequest>(
    mut routes: impl Routes,
    request: R,
    leader_wait: Duration,
) -> Result<R::Response, Error> {
    loop {
        let leader = match routes.next().await? {
            Route::Local(leader) => return request.execute(leader).await,
            Route::Remote(leader) => leader,
        };
        // Boxed, so that the leader's own appends do not carry this future's size.
        let call = Box::pin(request.forward(&leader.peer));
        let answer = if R::MOVES_LEADERSHIP {
            call.await
        } else {
            while_it_leads(&leader, leader_wait, call).await.unwrap_or(Err(ForwardError::Lost))
        };
        match answer {
            Err(ForwardError::NotTaken) => {}
            answer => return Ok(answer?),
        }
    }
}

/// Waits for the leader's answer, but no longer than it leads, because a frozen leader would never
/// answer. A leader that has handed over does answer, by way of its successor, and gets
/// `leader_wait` for that.
pub(super) async fn while_it_leads<T>(
    leader: &RemoteLeader,
    leader_wait: Duration,
    call: impl Future<Output = T>,
) -> Option<T> {
    let deposed = async {
        leader.changes.clone().changed().await.ok();
        sleep(RESIGNATION_GRACE).await;
        if let Some(ago) = leader.peer.resigned_ago() {
            sleep(leader_wait.saturating_sub(ago)).await;
        }
    };
    tokio::select! {
        biased;
        answer = call => Some(answer),
        () = deposed => None,
    }
}
