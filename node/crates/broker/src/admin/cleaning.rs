//! Asking the cleaner for a clean log, and seeing how far it has got.
//!
//! Erased and deleted records stay in the log's files until the cleaner has copied what is live
//! around them. An operator sets a *goal*, which is a boundary in the log. The log is clean once
//! every member has deleted all that is before the goal, and the archive's files have been written
//! again without such records.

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
use crate::status::obstacles;

pub struct CleaningReport {
    /// Of the log. It is 1 while only files remain, so that zero always means done.
    pub remaining_bytes: u64,
    pub only_files_remain: bool,
    pub live_bytes: Option<u64>,
    /// Sorted by name.
    pub members: Vec<MemberCleaning>,
    pub short_of_room: Vec<String>,
    pub archive_bytes: u64,
    /// What may hold the cleaning up, in the verdict's words.
    pub obstacles: Vec<String>,
    pub unreleased_clusters: Vec<String>,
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
            Ok((bytes_from(live_start)?.saturating_sub(after_goal), live_bytes, awaits_files))
        };
        let (log_bytes, live_bytes, awaits_files) = shard.search(measure).await?;

        let members = shard.report().members;
        let descriptions =
            describe_members(&self.router, &shard, &members, DescribeRequest::default()).await;
        let leader = leading(&descriptions);
        let short_of_room = leader.map(|leader| leader.short_of_room.clone()).unwrap_or_default();
        let nodes = Vec::from_iter(
            descriptions.iter().filter_map(|description| description.status.clone()),
        );
        let archive = shard.archive_status();
        Ok(CleaningReport {
            remaining_bytes: log_bytes.max(awaits_files.into()),
            only_files_remain: awaits_files && log_bytes == 0,
            live_bytes,
            members: progress_by_name(members, descriptions),
            short_of_room,
            archive_bytes: archive.local_bytes + archive.bucket_bytes,
            obstacles: obstacles(&nodes),
            unreleased_clusters: archive.unreleased_clusters,
        })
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
