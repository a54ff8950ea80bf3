//! Asking the cleaner for a clean log, and seeing how far it has got.
//!
//! Erased and deleted records stay in the log's files until the cleaner has copied what is live
//! around them. An operator sets a *goal*, which is a boundary in the log. The log is clean once
//! every member has deleted all that is before the goal.

use std::sync::Arc;

use raftlog_cluster::router::{LeaderRequest, ShardId};
use raftlog_core::LogIndex;
use raftlog_runtime::auth::{Caller, Right};
use raftlog_runtime::error::Error;
use raftlog_shard::LocalLeader;
use raftlog_shard::peer_api::{DescribeRequest, Description, Empty, forward_request};
use raftlog_shard::peers::{ForwardError, Peer};
use raftlog_state::stored::Member;
use raftlog_state::version::Version;
use raftlog_store::Store;
use raftlog_store::cleaner::Survey;
use raftlog_store::unreadable::Unreadable;

use crate::admin::ClusterAdmin;
use crate::descriptions::{describe_members, leading};

pub struct CleaningReport {
    pub remaining_bytes: u64,
    pub live_bytes: Option<u64>,
    /// Sorted by name.
    pub members: Vec<MemberCleaning>,
    pub short_of_room: Vec<String>,
}

/// Both indexes are `None` for a member that did not answer.
pub struct MemberCleaning {
    pub name: String,
    pub deleted_before: Option<u64>,
    pub applied: Option<u64>,
}

impl ClusterAdmin {
    /// Returns the boundary before which every member is to delete its log.
    pub async fn start_cleaning(&self, caller: &Caller) -> Result<LogIndex, Error> {
        self.node.require(caller, Right::Admin)?;
        self.router.on_leader_in_time(ShardId::Catalog, SetGoal).await?;
        Ok(LogIndex(self.router.latest(ShardId::Catalog).await?.state().cleaning.goal))
    }

    /// Without a goal, the report is about a cleaning that would begin now.
    pub async fn describe_cleaning(
        &self,
        caller: &Caller,
        goal: Option<LogIndex>,
    ) -> Result<CleaningReport, Error> {
        self.node.require(caller, Right::Admin)?;
        let shard = self.router.latest(ShardId::Catalog).await?;
        let measure = move |store: &Arc<Store>| {
            let log = store.log().view();
            let state = store.state().clone();
            let live_start = state.live_start();
            let bytes_from = |entry| log.frame_bytes_from(entry).map_err(Unreadable::Index);
            let after_goal = goal.map_or(Ok(0), bytes_from)?;
            let survey = goal.is_none().then(|| Survey::without_compaction(store)).transpose()?;
            let live_bytes = survey.as_ref().map(Survey::live_bytes);
            let awaits_files = state.version() >= Version::THIRD
                && goal.is_some_and(|goal| state.archive.progress().cleaned_for < goal.0);
            Ok((
                bytes_from(live_start)?.saturating_sub(after_goal).max(awaits_files.into()),
                live_bytes,
            ))
        };
        let (remaining_bytes, live_bytes) = shard.search(measure).await?;

        let members = shard.report().members;
        let descriptions =
            describe_members(&self.router, &shard, &members, DescribeRequest::default()).await;
        let leader = leading(&descriptions);
        let short_of_room = leader.map(|leader| leader.short_of_room.clone()).unwrap_or_default();
        let members = progress_by_name(members, descriptions);
        Ok(CleaningReport { remaining_bytes, live_bytes, members, short_of_room })
    }
}

fn progress_by_name(members: Vec<Member>, descriptions: Vec<Description>) -> Vec<MemberCleaning> {
    let progress = |(member, description): (Member, Description)| MemberCleaning {
        name: member.name,
        deleted_before: description.status.is_some().then_some(description.deleted_before),
        applied: description.status.and_then(|status| status.applied_index),
    };
    let mut members = Vec::from_iter(members.into_iter().zip(descriptions).map(progress));
    // A node that is replacing its former self is listed once, as the self that answers.
    members.sort_by_key(|member| (member.name.clone(), member.deleted_before.is_none()));
    members.dedup_by(|later, earlier| later.name == earlier.name);
    members
}

struct SetGoal;

impl LeaderRequest for SetGoal {
    type Response = ();

    async fn execute(self, leader: LocalLeader) -> Result<(), Error> {
        let is_goal = true;
        leader.shard().set_boundary(is_goal).await
    }

    async fn forward(&self, leader: &Peer) -> Result<(), ForwardError> {
        leader.forward_request(forward_request::Kind::Clean(Empty {})).await
    }
}
