//! Consumer groups' positions.

use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream};
use raftlog_core::{Offset, PartitionId};
use raftlog_proto::limits;
use raftlog_runtime::auth::{Access, Caller, Right};
use raftlog_runtime::env::Instant;
use raftlog_runtime::error::Error;
use raftlog_runtime::stage::Stage;
use raftlog_shard::peer_api::leader_request;
use raftlog_shard::peers::{ForwardError, Peer};
use raftlog_shard::{Class, Proposal};
use raftlog_state::entry::command::control_body;
use raftlog_state::stored::{CommittedOffset, control};
use raftlog_state::{GroupPosition, Partition};

use crate::forward::{LeaderRequest, Route};
use crate::lifecycle::{select, whole_topic};
use crate::ownership::{Consumers, Purpose};
use crate::topics::bad_page_token;
use crate::{Broker, Consistency, Listing, Start, WhenFull};

/// How many partitions of a topic are reset at once.
const CONCURRENT_RESETS: usize = 32;

/// A position takes the same way as a batch, with the same bounds and deadlines.
impl LeaderRequest for CommittedOffset {
    type Response = ();

    async fn execute(self, broker: &Broker, route: Route) -> Result<(), Error> {
        let topic = self.topic.clone();
        broker.commit_group_entry(route, topic, control::Kind::Commit(self), None).await
    }

    async fn forward(&self, leader: &Peer) -> Result<(), ForwardError> {
        leader.forward_request(leader_request::Kind::Commit(self.clone())).await
    }
}

impl Broker {
    /// On the leader. `subject` is for the errors.
    pub(crate) async fn commit_group_entry(
        &self,
        Route { shard, leadership, pass, .. }: Route,
        subject: String,
        entry: control::Kind,
        in_term: Option<u64>,
    ) -> Result<(), Error> {
        let (arrived, body) = (Instant::now(), control_body(entry));
        let permit = Some(self.admission.reserve(None, body.len(), WhenFull::Wait).await?);
        let proposal = Proposal {
            class: Class::Position,
            producer_batch: None,
            body,
            topic: subject,
            goal: Stage::Apply,
            arrived,
            in_term,
            permit,
        };
        let pending = shard.propose(proposal, leadership).await?;
        drop(pass);
        pending.committed().await.map(drop)
    }

    pub async fn commit_offset(
        &self,
        caller: &Caller,
        position: CommittedOffset,
    ) -> Result<(), Error> {
        self.check_work_for_group(caller, &position.group, &position.topic).await?;
        self.on_leader_in_time(position).await
    }

    /// Returns each partition's name and new position.
    pub async fn reset_group(
        &self,
        caller: &Caller,
        group: &str,
        topic: &str,
        partition: Option<u32>,
        to: Start,
    ) -> Result<Vec<(Arc<str>, Offset)>, Error> {
        let access = self.check_group(caller, group, topic)?;
        let shard = &self.read_barrier().await?;
        let offset = if let Start::Offset(offset) = to { Some(offset) } else { None };
        let partitions = select(&whole_topic(shard, topic)?, partition, offset)?;
        let positions = Consumers::Positions { group, partitions: &[topic] };
        self.require_owner(&access, positions, Purpose::Manage).await?;
        let reset = |topic: Partition| async move {
            let offset = self.resolve(shard, &topic, to).await?;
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
            self.on_leader_in_time(position).await?;
            Ok((topic.name, offset))
        };
        stream::iter(partitions).map(reset).buffered(CONCURRENT_RESETS).try_collect().await
    }

    pub async fn delete_group(&self, caller: &Caller, group: String) -> Result<(), Error> {
        self.require(caller, Right::Admin)?;
        limits::check_name("group", &group)?;
        self.shard_at(Consistency::Linearizable).await?;
        self.administer(control::Kind::DeleteGroup(group)).await
    }

    pub async fn committed_offset(
        &self,
        caller: &Caller,
        group: &str,
        topic: &str,
    ) -> Result<Option<Offset>, Error> {
        self.check_group(caller, group, topic)?;
        Ok(self.read_barrier().await?.state().position(group, topic))
    }

    /// A page's token is its last group and its last topic's id, on two lines.
    pub async fn list_groups(
        &self,
        caller: &Caller,
        page_token: &str,
        page_size: u32,
    ) -> Result<Listing<GroupPosition>, Error> {
        let access = self.authenticate(caller)?;
        let shard = self.read_barrier().await?;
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
        Ok(self.spawn_listing(list).await)
    }

    fn check_group(&self, caller: &Caller, group: &str, topic: &str) -> Result<Access, Error> {
        let access = self.authenticate(caller)?;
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
        self.require_owner(&access, positions, Purpose::Work).await
    }
}
