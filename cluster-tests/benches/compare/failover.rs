//! How long a lone writer waits when the leader fails.

use std::time::{Duration, Instant};

use cluster_tests::load;
use rustix::process::Signal;
use tokio::time::{sleep, timeout};

use crate::systems::{Running, Writer};

/// A writer gives up on a node after this long, and goes to the next after a pause. The crate's
/// producer is left to find the leader by itself.
const ATTEMPT_TIMEOUT: Duration = Duration::from_millis(250);
const RETRY_PAUSE: Duration = Duration::from_millis(10);
const SIGNAL_AFTER: Duration = Duration::from_secs(1);
const LONGEST_OUTAGE: Duration = Duration::from_secs(15);

/// The longest wait for an acknowledgement, when the leader gets `signal` after a second.
pub async fn pause_ms(running: Running, signal: Signal) -> f64 {
    let Running { processes, writers, leader, .. } = &mut { running };
    // Making the first values takes longer than a failover.
    let values = load::LONE.values();
    let write = async {
        let mut node = *leader;
        let mut longest = Duration::ZERO;
        let began = Instant::now();
        let mut answered = began;
        let mut failed = began + SIGNAL_AFTER;
        let is_crate = matches!(writers[node], Writer::Crate(_));
        let attempt_timeout = if is_crate { LONGEST_OUTAGE } else { ATTEMPT_TIMEOUT };
        while began.elapsed() < LONGEST_OUTAGE && answered < failed + Duration::from_secs(1) {
            if let Ok(Ok(())) = timeout(attempt_timeout, writers[node].append(values.clone())).await
            {
                longest = longest.max(answered.elapsed());
                answered = Instant::now();
            } else {
                failed = Instant::now();
                node = (node + 1) % 3;
                sleep(RETRY_PAUSE).await;
            }
        }
        longest.max(answered.elapsed())
    };
    let fail_leader = async {
        sleep(SIGNAL_AFTER).await;
        processes[*leader].signal(signal);
    };
    let (longest, ()) = tokio::join!(write, fail_leader);
    longest.as_secs_f64() * 1e3
}
