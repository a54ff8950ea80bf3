//! Asking the cleaner for a clean log, and seeing how far it has got.

use std::sync::Arc;

use raftlog_cluster::router::{LeaderRequest, ShardId};
use raftlog_core::LogIndex;
use raftlog_runtime::auth::{Caller, Right};
use raftlog_runtime::error::Error;
use raftlog_shard::LocalLeader;
use raftlog_shard::peer_api::{DescribeRequest, Empty, forward_request};
use raftlog_shard::peers::{ForwardError, Peer};
use raftlog_store::Store;
use raftlog_store::cleaner::Survey;
use raftlog_store::read::locate::Unreadable;

use crate::admin::ClusterAdmin;
use crate::descriptions::{describe_members, leading};

pub struct CleaningReport {
    pub remaining_bytes: u64,
    pub live_bytes: Option<u64>,
    /// Sorted by name.
    pub members: Vec<MemberCleaning>,
    pub short_of_room: Vec<String>,
}

/// Both are `None` for a member that did not answer.
pub struct MemberCleaning {
    pub name: String,
    pub deleted_before: Option<u64>,
    pub applied: Option<u64>,
}

struct SetGoal;

impl LeaderRequest for SetGoal {
    type Response = ();

    async fn execute(self, leader: LocalLeader) -> Result<(), Error> {
        leader.shard().set_boundary(true).await
    }

    async fn forward(&self, leader: &Peer) -> Result<(), ForwardError> {
        leader.forward_request(forward_request::Kind::Clean(Empty {})).await
    }
}

impl ClusterAdmin {
    /// Returns the boundary before which every member is to delete its log.
    pub async fn start_cleaning(&self, caller: &Caller) -> Result<LogIndex, Error> {
        self.node.require(caller, Right::Admin)?;
        self.router.on_leader_in_time(ShardId::Catalog, SetGoal).await?;
        Ok(LogIndex(self.router.latest(ShardId::Catalog).await?.state().cleaning.goal))
    }

    /// Without a goal, it is about a cleaning that would begin now.
    pub async fn describe_cleaning(
        &self,
        caller: &Caller,
        goal: Option<LogIndex>,
    ) -> Result<CleaningReport, Error> {
        self.node.require(caller, Right::Admin)?;
        let shard = self.router.latest(ShardId::Catalog).await?;
        let measure = move |store: &Arc<Store>| {
            let (log, start) = (store.log().view(), store.state().live_start());
            let bytes_from = |entry| log.frame_bytes_from(entry).map_err(Unreadable::Index);
            let after_goal = goal.map_or(Ok(0), bytes_from)?;
            let survey = goal.is_none().then(|| Survey::without_compaction(store)).transpose()?;
            let live_bytes = survey.as_ref().map(Survey::live_bytes);
            Ok((bytes_from(start)?.saturating_sub(after_goal), live_bytes))
        };
        let (remaining_bytes, live_bytes) = shard.search(measure).await?;

        let members = shard.report().members;
        let descriptions =
            describe_members(&self.router, &shard, &members, DescribeRequest::default()).await;
        let short_of_room =
            leading(&descriptions).map(|it| it.short_of_room.clone()).unwrap_or_default();
        let mut members =
            Vec::from_iter(members.into_iter().zip(descriptions).map(|(member, it)| {
                MemberCleaning {
                    name: member.name,
                    deleted_before: it.status.as_ref().map(|_| it.deleted_before),
                    applied: it.status.and_then(|status| status.applied_index),
                }
            }));
        // A node that is replacing its former self is listed once.
        members.sort_by_key(|it| (it.name.clone(), it.deleted_before.is_none()));
        members.dedup_by(|a, b| a.name == b.name);
        Ok(CleaningReport { remaining_bytes, live_bytes, members, short_of_room })
    }
}
