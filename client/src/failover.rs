//! Learns from the other nodes that a silent leader has been replaced.
//!
//! Silence alone cannot tell a frozen leader from a slow disk or link, so a connection is given up only after
//! seconds. The other nodes know as soon as they have elected a successor. So a call whose answer is late asks
//! them, and *passes over* its node if they follow a new leader.
//!
//! A producer's answers name the leader, so a producer only has to wait until another node names a different
//! one. Any other call first asks its silent node who leads. The call leaves if that node sends not a byte,
//! while another node names a leader that the silent node has never named. So a node that is only slow is left
//! once in a term at most.

use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use raftlog_proto::v1::FindLeaderRequest;
use tokio::time::{Instant, sleep, sleep_until};

use crate::Error;
use crate::endpoints::{Endpoints, LastInquiry, Node};

/// As `other_than`, this has a node name whichever leader it follows.
const ANY_LEADER: &str = "";
/// Nobody is asked about an answer that is less late than this. Also the pause after a failed question.
const OVERDUE: Duration = Duration::from_millis(200);
/// A silent node's head start on the others, and its last chance once they have answered.
const GRACE: Duration = Duration::from_millis(100);

/// Returns once a node other than `silent` knows of a successor to `leader`, which may be never.
pub(crate) async fn until_replaced(
    endpoints: &Endpoints,
    silent: &Arc<Node>,
    leader: &str,
    waiting_since: Instant,
) {
    sleep_until(waiting_since + OVERDUE).await;
    successor(endpoints, silent, leader).await;
}

/// Waits for a node's answer, unless the node is passed over first. `silence` is how long the call may
/// keep a healthy node from sending anything.
pub(crate) async fn unless_passed_over<T>(
    endpoints: &Endpoints,
    node: &Arc<Node>,
    silence: Duration,
    answer: impl Future<Output = Option<T>>,
) -> Option<T> {
    tokio::select! {
        biased;
        answer = answer => answer,
        () = until_passed_over(endpoints, node, silence) => None,
    }
}

/// Returns once the node is silent and the others follow a new leader, which may be never.
pub(crate) async fn until_passed_over(endpoints: &Endpoints, node: &Arc<Node>, silence: Duration) {
    let mut since = Instant::now();
    loop {
        sleep_until(since + silence + OVERDUE).await;
        match node.connection.heard_at().filter(|&at| at > since) {
            Some(at) => since = at,
            // Boxed, so that the inquiry does not make the future of every call larger.
            None if Box::pin(is_passed_over(endpoints, node)).await => return,
            None => since = Instant::now(),
        }
    }
}

async fn is_passed_over(endpoints: &Endpoints, node: &Arc<Node>) -> bool {
    let bytes = node.connection.received_bytes();
    let is_silent = || node.connection.received_bytes() == bytes;
    let mut last_inquiry = node.last_inquiry.lock().await;
    if !is_silent() || last_inquiry.passed_over_at_bytes == Some(bytes) {
        return is_silent();
    }
    let replaced = async {
        sleep(GRACE).await;
        let mut leader = successor(endpoints, node, &last_inquiry.leader).await;
        while leader == node.address {
            leader = successor(endpoints, node, &leader).await;
        }
        sleep(GRACE).await;
        leader
    };
    let leader = tokio::select! {
        biased;
        own = find_leader(endpoints, node, ANY_LEADER) => own.ok(),
        leader = replaced => Some(leader),
    };
    let Some(leader) = leader else { return false };
    *last_inquiry = LastInquiry { leader, passed_over_at_bytes: is_silent().then_some(bytes) };
    last_inquiry.passed_over_at_bytes.is_some()
}

/// The leader other than `known` that a node other than `silent` follows. All are asked at once, since
/// more than one may be down.
async fn successor(endpoints: &Endpoints, silent: &Arc<Node>, known: &str) -> String {
    let others =
        Vec::from_iter(endpoints.all().into_iter().filter(|node| !Arc::ptr_eq(node, silent)));
    let ask = |other: Arc<Node>| async move {
        loop {
            match find_leader(endpoints, &other, known).await {
                Ok(leader) => return leader,
                Err(_) => sleep(OVERDUE).await,
            }
        }
    };
    let mut answers = FuturesUnordered::from_iter(others.into_iter().map(ask));
    match answers.next().await {
        Some(leader) => leader,
        None => std::future::pending().await,
    }
}

async fn find_leader(
    endpoints: &Endpoints,
    node: &Node,
    other_than: &str,
) -> Result<String, Error> {
    let request = FindLeaderRequest { other_than: other_than.into() };
    Ok(endpoints.accept(node, node.cluster().find_leader(request).await)?.leader)
}
