//! Moving leadership on purpose, so that no append fails.
//!
//! New appends wait while those in flight finish. The successor then has the whole log and wins at
//! once, and the appends that waited are passed on to it.

use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use raftlog_proto::v1::Role;
use tokio::time::{Instant, sleep, timeout};

use super::Node;
use crate::raft::{Follower, Leader, Replica, has_healthy_disk};
use crate::transport::Peer;
use crate::types::pb::peer::DescribeRequest;

/// A successor that is no further behind is worth holding appends up for.
const NEAR_ENTRIES: u64 = 1024;
const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(2);
/// Less than a waiting append's patience.
const DRAIN_TIMEOUT: Duration = Duration::from_millis(700);
const ELECTION_TIMEOUT: Duration = Duration::from_secs(2);
const TAKING_OFFICE_TIMEOUT: Duration = Duration::from_millis(300);
const PREFERRED_INTERVAL: Duration = Duration::from_millis(500);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(10);

async fn within(limit: Duration, is_done: impl Fn() -> bool) -> bool {
    let deadline = Instant::now() + limit;
    while !is_done() && Instant::now() < deadline {
        sleep(Duration::from_millis(1)).await;
    }
    is_done()
}

struct Yielding<'a>(&'a Replica);

impl Drop for Yielding<'_> {
    fn drop(&mut self) {
        self.0.transfer_in_progress.send_replace(false);
    }
}

/// Returns once `successor`, a voter, leads. The error says why it does not.
pub async fn transfer(node: &Node, replica: &Replica, successor: &Peer) -> Result<(), String> {
    let (name, mut view) = (&successor.name, replica.view());
    let is_within = |entries| {
        replica
            .followers()
            .iter()
            .any(|it| it.peer == *successor && it.is_in_touch && it.lag <= entries)
    };
    if !within(CATCH_UP_TIMEOUT, || is_within(NEAR_ENTRIES)).await {
        return Err(format!("{name} has not caught up"));
    } else if replica.transfer_in_progress.send_replace(true) {
        return Err("the lead is being moved already".to_owned());
    }
    let _until_it_is_settled = Yielding(replica);
    if !within(DRAIN_TIMEOUT, || node.backlog.is_empty() && is_within(0)).await {
        return Err(format!("the appends in flight did not reach {name} in time"));
    }
    tracing::info!(to = %name, "handing over the lead");
    replica.resign_for(successor).await;
    let leads =
        view.wait_for(|view| matches!(&view.route, Leader::Remote(leader) if leader == successor));
    match timeout(ELECTION_TIMEOUT, leads).await {
        Ok(Ok(_)) => Ok(()),
        _ => Err(format!("{name} was not elected")),
    }
}

/// The first of `candidates` to answer that it is not stopping. With `for_good`, it must not
/// prefer another node either, or nodes with different settings would pass leadership around.
pub async fn willing(candidates: impl Iterator<Item = Follower>, for_good: bool) -> Option<Peer> {
    let ask = |Follower { peer, .. }| async move {
        let answer = peer.describe(DescribeRequest::default()).await?;
        let would_pass_it_on = answer.is_unready || (for_good && answer.prefers_another);
        (!would_pass_it_on).then_some(peer)
    };
    let mut answers: FuturesUnordered<_> = candidates.map(ask).collect();
    while let Some(answer) = answers.next().await {
        if answer.is_some() {
            return answer;
        }
    }
    None
}

fn near_voters(replica: &Replica) -> impl Iterator<Item = Follower> {
    replica
        .followers()
        .into_iter()
        .filter(|it| it.is_voter && it.is_in_touch && it.lag <= NEAR_ENTRIES)
}

/// Hands leadership to any fit voter, and to a preferred one if it can. Does nothing on a follower.
pub async fn step_down(node: &Node, replica: &Replica) -> Result<(), String> {
    // It may have been handed leadership a moment ago.
    let is_taking_office = || {
        matches!(replica.report().role, Role::Leader | Role::Candidate)
            && replica.view().borrow().route == Leader::Unknown
    };
    within(TAKING_OFFICE_TIMEOUT, || !is_taking_office()).await;
    if replica.view().borrow().route != Leader::Local {
        return Ok(());
    }
    let healthy = near_voters(replica).filter(|it| has_healthy_disk(&it.peer));
    let successor = match willing(healthy, true).await {
        None => willing(near_voters(replica), false).await,
        found => found,
    };
    transfer(node, replica, &successor.ok_or("no other voter is ready to lead")?).await
}

/// Keeps leadership with a node in `leader.preferred`, while one is fit for it.
pub async fn yield_to_preferred(node: Arc<Node>, replica: Arc<Replica>) {
    let mut view = replica.view();
    while view.wait_for(|view| view.route == Leader::Local).await.is_ok() {
        sleep(PREFERRED_INTERVAL).await;
        let dynamic = node.dynamic.borrow().clone();
        if !dynamic.prefers_another_to(&node.member.name) {
            continue;
        }
        let is_fit =
            |it: &Follower| dynamic.preferred.contains(&it.peer.name) && has_healthy_disk(&it.peer);
        if let Some(successor) = willing(near_voters(&replica).filter(is_fit), true).await
            && let Err(cause) = transfer(&node, &replica, &successor).await
        {
            tracing::warn!("cannot hand over to a preferred node: {cause}");
            sleep(PAUSE_AFTER_FAILURE).await;
        }
    }
}
