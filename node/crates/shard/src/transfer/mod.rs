//! Moves leadership on purpose, so that no append fails.
//!
//! New appends wait while those in flight finish. The successor then has the whole log and wins at
//! once, and the appends that waited are passed on to it.
//!
//! An operator can ask for a transfer, and so does a leader that is stopping or being removed. Two
//! watchers move leadership unasked: `bad_disk.rs` and `preferred.rs`. They are not among the jobs of a
//! term, because a transfer ends the term, and they must see the transfer through.

mod bad_disk;
mod preferred;

use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use raftlog_proto::v1::{Disk, Role};
use raftlog_runtime::disk::{flush_micros, write_micros};
use raftlog_runtime::env::Instant;
use raftlog_runtime::error::Error;
use tokio::time::{sleep, timeout};

use crate::Shard;
use crate::peer_api::{DescribeRequest, Description};
use crate::peers::Peer;
use crate::raft::{Follower, Leader};

/// A successor that is no further behind is worth holding appends up for.
const NEAR_ENTRIES: u64 = 1024;
const POLL_INTERVAL: Duration = Duration::from_millis(1);

#[derive(Debug, thiserror::Error)]
pub enum NotTransferred {
    #[error("no other voter is ready to lead")]
    NoSuccessor,
    #[error("{0} has not caught up")]
    Behind(String),
    #[error("the lead is being moved already")]
    InProgress,
    #[error("the appends in flight did not reach {0} in time")]
    NotDrained(String),
    #[error("{0} was not elected")]
    NotElected(String),
}

/// For how long a successor is wanted.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Tenure {
    ForNow,
    /// The successor must not prefer another node, or nodes with different settings would pass
    /// leadership around.
    ForGood,
}

/// Lets proposals in again when the transfer ends, however it does.
struct HeldProposals<'a>(&'a Shard);

impl Drop for HeldProposals<'_> {
    fn drop(&mut self) {
        self.0.transfer_in_progress.send_replace(false);
    }
}

impl Shard {
    pub(crate) fn watch_for_a_better_leader(self: &Arc<Self>) {
        self.env().spawn(bad_disk::leave_a_bad_disk(self.clone()));
        self.env().spawn(preferred::yield_to_preferred_nodes(self.clone()));
    }

    async fn wait_until_leading(&self) {
        // The sender is a field of `self`, so the channel stays open.
        self.leadership.subscribe().wait_for(Option::is_some).await.ok();
    }

    /// Whether a majority confirms, now, that this node leads.
    pub async fn has_quorum(&self) -> bool {
        self.replica.confirm_leadership().await.is_some()
    }

    /// Returns once the member of this name leads.
    pub async fn transfer_leadership(&self, name: &str) -> Result<(), Error> {
        if name == self.member.name {
            return if self.has_quorum().await { Ok(()) } else { Err(Error::NoLeader) };
        }
        let mut named = self.followers();
        named.retain(|follower| follower.peer.name == name);
        if named.is_empty() {
            return Err(Error::MemberNotFound(name.to_owned()));
        }
        named.retain(|follower| follower.is_voter);
        if named.is_empty() {
            return Err(Error::ChangeRefused(format!(
                "{name} is a learner: wait until it has caught up"
            )));
        }
        let Some(successor) = first_willing(named, Tenure::ForNow).await else {
            return Err(Error::ChangeRefused(format!(
                "{name} does not answer: see `raftlog status`"
            )));
        };
        self.transfer_to(&successor).await.map_err(|cause| Error::ChangeRefused(cause.to_string()))
    }

    /// Hands leadership to any fit voter, and to a preferred one if it can. Does nothing on a follower.
    pub async fn step_down(&self) -> Result<(), NotTransferred> {
        // This node may have been handed leadership a moment ago.
        let is_taking_over = || {
            matches!(self.report().role, Role::Leader | Role::Candidate)
                && self.leader() == Leader::Unknown
        };
        within(2 * self.timing().heartbeat_interval, || !is_taking_over()).await;
        if self.leader() != Leader::Local {
            return Ok(());
        }
        let successor = match first_willing(self.fit_successors(), Tenure::ForGood).await {
            None => first_willing(self.near_voters(), Tenure::ForNow).await,
            found => found,
        };
        self.transfer_to(&successor.ok_or(NotTransferred::NoSuccessor)?).await
    }

    /// Returns once `successor`, a voter, leads.
    async fn transfer_to(&self, successor: &Peer) -> Result<(), NotTransferred> {
        let timing = self.timing();
        let name = successor.name.clone();
        let mut changes = self.watch_leader();
        let lags_at_most = |entries| {
            let followers = self.followers();
            followers.iter().any(|follower| {
                follower.peer == *successor && follower.is_in_touch && follower.lag <= entries
            })
        };
        if !within(timing.transfer_step, || lags_at_most(NEAR_ENTRIES)).await {
            return Err(NotTransferred::Behind(name));
        } else if self.transfer_in_progress.send_replace(true) {
            return Err(NotTransferred::InProgress);
        }
        let _until_it_is_settled = HeldProposals(self);
        let is_drained = || {
            let has_no_proposers = Arc::strong_count(&self.proposers) == 1;
            has_no_proposers && self.inflight.is_empty() && lags_at_most(0)
        };
        if !within(timing.transfer_drain, is_drained).await {
            return Err(NotTransferred::NotDrained(name));
        }
        tracing::info!(to = %name, "handing over the lead");
        self.replica.resign_for(successor).await;
        let elected = changes.wait_for(|state| state.leader == Leader::Remote(successor.clone()));
        match timeout(timing.transfer_step, elected).await {
            Ok(Ok(_)) => Ok(()),
            _ => Err(NotTransferred::NotElected(name)),
        }
    }

    pub(crate) fn voting_followers(&self) -> Vec<Follower> {
        self.followers().into_iter().filter(|follower| follower.is_voter).collect()
    }

    fn near_voters(&self) -> Vec<Follower> {
        let mut voters = self.voting_followers();
        voters.retain(|voter| voter.is_in_touch && voter.lag <= NEAR_ENTRIES);
        voters
    }

    /// The near voters whose disks are fit for a leader.
    fn fit_successors(&self) -> Vec<Follower> {
        let is_healthy = |disk: Disk| is_faster(&disk, self.timing().healthy_flush);
        let mut voters = self.near_voters();
        voters.retain(|voter| voter.peer.disk().is_some_and(is_healthy));
        voters
    }
}

/// Whether a disk has room, and both writes and flushes in less than `limit`.
fn is_faster(disk: &Disk, limit: Duration) -> bool {
    let slowest_us = write_micros(disk).max(flush_micros(disk).unwrap_or(0));
    !disk.is_full && Duration::from_micros(slowest_us) < limit
}

/// The first candidate that agrees to lead. All are asked at once, so a frozen node costs no time.
async fn first_willing(candidates: Vec<Follower>, tenure: Tenure) -> Option<Peer> {
    let ask = |Follower { peer, .. }| async move {
        let description = peer.describe(DescribeRequest::default()).await?;
        would_keep_leadership(&description, tenure).then_some(peer)
    };
    let mut answers: FuturesUnordered<_> = candidates.into_iter().map(ask).collect();
    while let Some(answer) = answers.next().await {
        if answer.is_some() {
            return answer;
        }
    }
    None
}

fn would_keep_leadership(node: &Description, tenure: Tenure) -> bool {
    !node.is_unready && (tenure == Tenure::ForNow || !node.prefers_another)
}

/// Returns whether the condition came true in time.
async fn within(limit: Duration, is_done: impl Fn() -> bool) -> bool {
    let deadline = Instant::now() + limit;
    while !is_done() && Instant::now() < deadline {
        sleep(POLL_INTERVAL).await;
    }
    is_done()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_that_is_stopping_is_no_successor() {
        let stopping = Description { is_unready: true, ..Description::default() };
        assert!(!would_keep_leadership(&stopping, Tenure::ForNow));
        assert!(would_keep_leadership(&Description::default(), Tenure::ForGood));
    }

    #[test]
    fn a_node_that_would_pass_leadership_on_is_only_a_last_resort() {
        let reluctant = Description { prefers_another: true, ..Description::default() };
        assert!(!would_keep_leadership(&reluctant, Tenure::ForGood));
        assert!(would_keep_leadership(&reluctant, Tenure::ForNow));
    }
}
