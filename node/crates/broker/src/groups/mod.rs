//! Consumer groups.
//!
//! A group has a *position* in each partition that it reads: the offset of the next record.
//! Positions are entries in the log, so they survive whatever the records survive. That is all
//! there is to a group of our own protocol.
//!
//! A Kafka group also has members, which share the partitions out among themselves (`members.rs`).
//! Both kinds of group keep the same positions. `ownership.rs` says which token may move them.

mod members;

use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream};
pub use members::Commit;
use raftlog_cluster::Node;
use raftlog_cluster::router::{LeaderRequest, Router, ShardId, Target};
use raftlog_core::{Offset, PartitionId};
use raftlog_proto::limits;
use raftlog_runtime::auth::{Access, Caller, Right};
use raftlog_runtime::error::Error;
use raftlog_shard::LocalLeader;
use raftlog_shard::peer_api::forward_request;
use raftlog_shard::peers::{ForwardError, Peer};
use raftlog_state::stored::{CommittedOffset, control};
use raftlog_state::{GroupPosition, Partition};

use crate::changes::administer;
use crate::consume::{Start, resolve_retained_start};
use crate::listing::{Listing, bad_page_token};
use crate::metadata::{partitions_of_topic, select_partitions};
use crate::ownership::{Consumers, Purpose, require_owner};

/// How many partitions of a topic are reset at once.
const CONCURRENT_RESETS: usize = 32;

#[derive(Clone)]
pub struct Groups {
    node: Arc<Node>,
    router: Router,
}

impl Groups {
    pub(crate) fn new(node: Arc<Node>) -> Self {
        Self { router: Router::new(node.clone()), node }
    }

    pub async fn commit_offset(
        &self,
        caller: &Caller,
        position: CommittedOffset,
    ) -> Result<(), Error> {
        self.check_may_commit(caller, &position.group, &position.partition).await?;
        self.store_position(position).await
    }

    pub async fn committed_offset(
        &self,
        caller: &Caller,
        group: &str,
        partition: &str,
    ) -> Result<Option<Offset>, Error> {
        self.check_access(caller, group, partition)?;
        let shard = self.router.latest(Target::Partition(partition)).await?;
        Ok(shard.state().position(group, partition))
    }

    /// The positions that the caller may see. A page's token is its last group and its last
    /// partition's id, on two lines.
    pub async fn list_positions(
        &self,
        caller: &Caller,
        only_group: Option<String>,
        page_token: &str,
        page_size: u32,
    ) -> Result<Listing<GroupPosition>, Error> {
        let access = self.node.authenticate(caller)?;
        let shard = self.router.latest(ShardId::Catalog).await?;
        let parse =
            |(group, id): (&str, &str)| Some((group.to_owned(), PartitionId(id.parse().ok()?)));
        let last = page_token.split_once('\n').and_then(parse);
        if last.is_none() && !page_token.is_empty() {
            return Err(bad_page_token());
        }
        let list = move || {
            let state = shard.state().clone();
            let shown = state
                .positions_after(only_group, last)
                .filter(|position| access.shows_position(&position.group, &position.partition));
            Listing::take(shown, page_size, |last| {
                format!("{}\n{}", last.group, last.partition_id.0)
            })
        };
        Ok(self.node.budgets().work.spawn_listing(list).await)
    }

    /// Moves the group's position in one partition of a topic, or in all. Returns each partition's
    /// name and new position.
    pub async fn reset(
        &self,
        caller: &Caller,
        group: &str,
        topic: &str,
        partition_number: Option<u32>,
        to: Start,
    ) -> Result<Vec<(Arc<str>, Offset)>, Error> {
        let access = self.check_access(caller, group, topic)?;
        let shard = &self.router.latest(Target::Partition(topic)).await?;
        let partitions =
            select_partitions(&partitions_of_topic(shard, topic)?, partition_number, to.offset())?;
        let positions = Consumers::Positions { group, partitions: &[topic] };
        require_owner(&self.router, &access, positions, Purpose::Manage).await?;
        let reset = |partition: Partition| async move {
            let offset = resolve_retained_start(shard, &partition, to).await?;
            let position = CommittedOffset {
                group: group.to_owned(),
                partition: partition.name.to_string(),
                offset: offset.0,
                partition_id: Some(partition.id.0),
                metadata: String::new(),
            };
            self.store_position(position).await?;
            Ok((partition.name, offset))
        };
        stream::iter(partitions).map(reset).buffered(CONCURRENT_RESETS).try_collect().await
    }

    pub async fn delete(&self, caller: &Caller, group: String) -> Result<(), Error> {
        self.node.require(caller, Right::Admin)?;
        limits::check_name("group", &group)?;
        let shard = self.router.shard_of(Target::Group(&group));
        administer(&self.router, shard, control::Kind::DeleteGroup(group)).await
    }

    /// A caller who is the first to commit there becomes the owner of the group's positions in the
    /// topic.
    pub(crate) async fn check_may_commit(
        &self,
        caller: &Caller,
        group: &str,
        partition: &str,
    ) -> Result<(), Error> {
        let access = self.check_access(caller, group, partition)?;
        let positions = Consumers::Positions { group, partitions: &[partition] };
        require_owner(&self.router, &access, positions, Purpose::Work).await
    }

    fn check_access(&self, caller: &Caller, group: &str, partition: &str) -> Result<Access, Error> {
        let access = self.node.authenticate(caller)?;
        access.require(Right::Read(partition))?;
        access.require(Right::Group(group))?;
        limits::check_name("group", group)?;
        limits::check_name("topic", partition)?;
        Ok(access)
    }

    async fn store_position(&self, position: CommittedOffset) -> Result<(), Error> {
        let shard = self.router.shard_of(Target::Partition(&position.partition));
        self.router.on_leader_in_time(shard, CommitOffset(position)).await
    }
}

struct CommitOffset(CommittedOffset);

impl LeaderRequest for CommitOffset {
    type Response = ();

    async fn execute(self, leader: LocalLeader) -> Result<(), Error> {
        leader
            .commit_group_entry(self.0.partition.clone(), control::Kind::Commit(self.0), None)
            .await
    }

    async fn forward(&self, leader: &Peer) -> Result<(), ForwardError> {
        leader.forward_request(forward_request::Kind::Commit(self.0.clone())).await
    }
}
