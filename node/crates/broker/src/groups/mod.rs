//! Consumer groups.
//!
//! A group has a *position* in each partition that it reads, and that is all there is to a group of our own
//! protocol. A group may also have members that share the partitions out among themselves (`members.rs`).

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
use crate::consume::{Start, resolve_start};
use crate::listing::{Listing, bad_page_token};
use crate::metadata::{partitions_of_topic, select};
use crate::ownership::{Consumers, Purpose, require_owner};

/// How many partitions of a topic are reset at once.
const CONCURRENT_RESETS: usize = 32;

#[derive(Clone)]
pub struct Groups {
    node: Arc<Node>,
    router: Router,
}

struct CommitOffset(CommittedOffset);

impl LeaderRequest for CommitOffset {
    type Response = ();

    async fn execute(self, leader: LocalLeader) -> Result<(), Error> {
        leader.commit_group_entry(self.0.topic.clone(), control::Kind::Commit(self.0), None).await
    }

    async fn forward(&self, leader: &Peer) -> Result<(), ForwardError> {
        leader.forward_request(forward_request::Kind::Commit(self.0.clone())).await
    }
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
        self.check_work_for_group(caller, &position.group, &position.topic).await?;
        self.store_position(position).await
    }

    async fn store_position(&self, position: CommittedOffset) -> Result<(), Error> {
        let shard = self.router.shard_of(Target::Partition(&position.topic));
        self.router.on_leader_in_time(shard, CommitOffset(position)).await
    }

    /// Returns each partition's name and new position.
    pub async fn reset(
        &self,
        caller: &Caller,
        group: &str,
        topic: &str,
        partition: Option<u32>,
        to: Start,
    ) -> Result<Vec<(Arc<str>, Offset)>, Error> {
        let access = self.check_group(caller, group, topic)?;
        let shard = &self.router.latest(Target::Partition(topic)).await?;
        let offset = if let Start::Offset(offset) = to { Some(offset) } else { None };
        let partitions = select(&partitions_of_topic(shard, topic)?, partition, offset)?;
        let positions = Consumers::Positions { group, partitions: &[topic] };
        require_owner(&self.router, &access, positions, Purpose::Manage).await?;
        let reset = |topic: Partition| async move {
            let offset = resolve_start(shard, &topic, to).await?;
            if offset < topic.first {
                return Err(Error::out_of_range(&topic, offset));
            }
            let (group, topic_id) = (group.to_owned(), Some(topic.id.0));
            let position = CommittedOffset {
                group,
                topic: topic.name.to_string(),
                offset: offset.0,
                topic_id,
                metadata: String::new(),
            };
            self.store_position(position).await?;
            Ok((topic.name, offset))
        };
        stream::iter(partitions).map(reset).buffered(CONCURRENT_RESETS).try_collect().await
    }

    pub async fn delete(&self, caller: &Caller, group: String) -> Result<(), Error> {
        self.node.require(caller, Right::Admin)?;
        limits::check_name("group", &group)?;
        let shard = self.router.shard_of(Target::Group(&group));
        administer(&self.router, shard, control::Kind::DeleteGroup(group)).await
    }

    pub async fn committed_offset(
        &self,
        caller: &Caller,
        group: &str,
        topic: &str,
    ) -> Result<Option<Offset>, Error> {
        self.check_group(caller, group, topic)?;
        Ok(self.router.latest(Target::Partition(topic)).await?.state().position(group, topic))
    }

    /// A page's token is its last group and its last topic's id, on two lines.
    pub async fn list_positions(
        &self,
        caller: &Caller,
        page_token: &str,
        page_size: u32,
    ) -> Result<Listing<GroupPosition>, Error> {
        let access = self.node.authenticate(caller)?;
        let shard = self.router.latest(ShardId::Catalog).await?;
        let last = page_token
            .split_once('\n')
            .and_then(|(group, id)| Some((group.to_owned(), PartitionId(id.parse().ok()?))));
        if last.is_none() && !page_token.is_empty() {
            return Err(bad_page_token());
        }
        let list = move || {
            let state = shard.state().clone();
            let later = state
                .positions_after(last)
                .filter(|position| access.shows_position(&position.group, &position.topic));
            Listing::take(later, page_size, |last| {
                format!("{}\n{}", last.group, last.partition_id.0)
            })
        };
        Ok(self.node.budgets().work.spawn_listing(list).await)
    }

    fn check_group(&self, caller: &Caller, group: &str, topic: &str) -> Result<Access, Error> {
        let access = self.node.authenticate(caller)?;
        access.require(Right::Read(topic))?;
        access.require(Right::Group(group))?;
        limits::check_name("group", group)?;
        limits::check_name("topic", topic)?;
        Ok(access)
    }

    pub(crate) async fn check_work_for_group(
        &self,
        caller: &Caller,
        group: &str,
        topic: &str,
    ) -> Result<(), Error> {
        let access = self.check_group(caller, group, topic)?;
        let positions = Consumers::Positions { group, partitions: &[topic] };
        require_owner(&self.router, &access, positions, Purpose::Work).await
    }
}
