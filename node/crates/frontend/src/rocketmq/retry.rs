//! Waits out an election inside a call, for clients that would spend all their retries during it.

use std::time::Duration;

use raftlog_proto::Reason;
use raftlog_runtime::env::Instant;
use raftlog_runtime::error::Error;
use tokio::time::{sleep_until, timeout_at};

const PAUSE: Duration = Duration::from_millis(20);
/// The leader's own word at the deadline says more, and gets this long to arrive.
const GRACE: Duration = Duration::from_millis(150);

/// Makes attempts at what is safe to repeat, while they fail for want of a leader. It returns
/// soon after the deadline.
///
/// A node that is stopping waits too. Its connections then close, and its clients go to another.
pub async fn retry_until<T, F>(deadline: Instant, attempt: impl Fn() -> F) -> Result<T, Error>
where
    F: Future<Output = Result<T, Error>>,
{
    loop {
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
