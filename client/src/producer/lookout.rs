//! Learns from the other nodes that a silent leader has been replaced.
//!
//! Silence alone cannot tell a frozen leader from a slow disk or link, so a connection is given up
//! only after seconds. The other nodes know as soon as they have elected a successor.

use std::sync::Arc;
use std::time::Duration;

use raftlog_proto::message;
use raftlog_proto::v1::FindLeaderRequest;
use tokio::time::{Instant, sleep, sleep_until};

use crate::endpoints::{Endpoints, Node};

/// Nobody is asked about an answer that is less late than this. It is also the pause between calls.
const OVERDUE: Duration = Duration::from_millis(200);

/// Returns once a node other than `silent` knows of a successor to `leader`, which may be never.
pub(super) async fn until_replaced(
    endpoints: &Endpoints,
    silent: &Arc<Node>,
    leader: &str,
    waiting_since: Instant,
) {
    sleep_until(waiting_since + OVERDUE).await;
    let request = message(|it: &mut FindLeaderRequest| it.other_than = leader.to_owned());
    let others = Vec::from_iter(endpoints.all().into_iter().filter(|it| !Arc::ptr_eq(it, silent)));
    for other in others.iter().cycle() {
        let answer = other.cluster().find_leader(request.clone()).await;
        if endpoints.accept(other, answer).is_ok() {
            return;
        }
        sleep(OVERDUE).await;
    }
    std::future::pending().await
}
