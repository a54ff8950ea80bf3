//! Waits out an election inside a call.
//!
//! A RocketMQ producer makes three attempts with almost no pause, and a simple consumer makes one. An election
//! takes longer than that, so an honest "no leader" would reach the application as an error. The port therefore
//! keeps the call open, and tries again until the client's deadline is near.

use std::time::Duration;

use raftlog_proto::Reason;
use raftlog_runtime::env::Instant;
use raftlog_runtime::error::Error;
use tokio::time::{sleep_until, timeout_at};

const PAUSE: Duration = Duration::from_millis(20);
/// At the deadline the leader itself gives up, with an error that names the stalled stage. That error gets this
/// long to arrive.
const GRACE: Duration = Duration::from_millis(150);

/// Repeats `attempt` while it fails for want of a leader, and returns soon after the deadline at the latest.
/// An attempt that has failed may still take effect, so it must be safe to repeat.
///
/// A call also waits on a node that is stopping. The node then closes its connections, and the client goes to
/// another node.
pub async fn retry_until<T, F>(deadline: Instant, attempt: impl Fn() -> F) -> Result<T, Error>
where
    F: Future<Output = Result<T, Error>>,
{
    loop {
        // An attempt that is cut off has an unknown outcome, as if the leader had been lost.
        match timeout_at(deadline + GRACE, attempt()).await.unwrap_or(Err(Error::LeaderChanged)) {
            Err(error) if Instant::now() + PAUSE < deadline => {
                if !matches!(error.reason(), Reason::NoLeader | Reason::LeaderChanged) {
                    return Err(error);
                }
                sleep_until(Instant::now() + PAUSE).await;
            }
            outcome => return outcome,
        }
    }
}
