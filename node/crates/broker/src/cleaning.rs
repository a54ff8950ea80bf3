//! Asking the cleaner for a clean log, and seeing how far it has got.

use std::sync::Arc;

use raftlog_core::LogIndex;
use raftlog_runtime::auth::{Caller, Right};
use raftlog_runtime::error::Error;
use raftlog_shard::peer_api::{DescribeRequest, Empty, leader_request};
use raftlog_shard::peers::{ForwardError, Peer};
use raftlog_store::Store;
use raftlog_store::cleaner::Survey;
use raftlog_store::read::locate::Unreadable;

use crate::forward::{LeaderRequest, Route};
use crate::status::leading;
use crate::{Broker, Consistency};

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

    async fn execute(self, _: &Broker, route: Route) -> Result<(), Error> {
        route.shard.set_boundary(true).await
    }

    async fn forward(&self, leader: &Peer) -> Result<(), ForwardError> {
        leader.forward_request(leader_request::Kind::Clean(Empty {})).await
    }
}

impl Broker {
    /// Returns the boundary before which every member is to delete its log.
    pub async fn start_cleaning(&self, caller: &Caller) -> Result<LogIndex, Error> {
        self.require(caller, Right::Admin)?;
        self.shard_at(Consistency::Linearizable).await?;
        self.on_leader_in_time(SetGoal).await?;
        Ok(LogIndex(self.read_barrier().await?.state().cleaning.goal))
    }

    /// Without a goal, it is about a cleaning that would begin now.
    pub async fn describe_cleaning(
        &self,
        caller: &Caller,
        goal: Option<LogIndex>,
    ) -> Result<CleaningReport, Error> {
        self.require(caller, Right::Admin)?;
        let shard = self.shard_at(Consistency::Linearizable).await?;
        let measure = move |store: &Arc<Store>| {
            let (log, start) = (store.log().view(), store.state().live_start());
            let bytes_from = |entry| log.frame_bytes_from(entry).map_err(Unreadable::Index);
            let after_goal = goal.map_or(Ok(0), bytes_from)?;
            let survey = goal.is_none().then(|| Survey::without_compaction(store)).transpose()?;
            let live_bytes = survey.as_ref().map(Survey::live_bytes);
            Ok((bytes_from(start)?.saturating_sub(after_goal), live_bytes))
        };
        let (remaining_bytes, live_bytes) = self.search(&shard, measure).await?;

        let members = shard.report().members;
        let descriptions =
            self.describe_members(&shard, &members, DescribeRequest::default()).await;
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
