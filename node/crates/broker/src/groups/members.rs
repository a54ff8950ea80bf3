//! The requests of a group's members.
//!
//! The node that a member calls checks its rights and the limits. The leader's group coordinator
//! knows who the members are, so it answers every request, and decides whether a member may commit.

use std::collections::BTreeMap;

use prost::Message;
use raftlog_cluster::router::{LeaderRequest, Target};
use raftlog_core::{Offset, PartitionId};
use raftlog_proto::limits;
use raftlog_runtime::auth::{Caller, Right};
use raftlog_runtime::error::Error;
use raftlog_shard::LocalLeader;
use raftlog_shard::peer_api::group_request::Kind;
use raftlog_shard::peer_api::{Empty, GroupAnswer, GroupRefusal, GroupRequest, MemberIdentity};
use raftlog_shard::peers::{ForwardError, Peer};
use raftlog_state::stored::{Position, Positions};

use crate::groups::Groups;
use crate::metadata::{MetadataView, TopicPartition};
use crate::ownership::{Consumers, Purpose, require_owner};

const MAX_POSITION_METADATA_BYTES: usize = 4096;
const MAX_PROTOCOLS: usize = 32;
/// A larger commit takes several entries.
const MAX_COMMIT_BYTES: usize = 4 << 20;

/// One position of a commit.
pub struct Commit {
    pub partition: TopicPartition,
    /// `None` forgets the position.
    pub offset: Option<Offset>,
    pub metadata: String,
}

impl Commit {
    fn into_position(self, view: &MetadataView) -> Result<Position, Error> {
        let Self { partition, offset, metadata } = self;
        limits::check_size("metadata", metadata.len(), MAX_POSITION_METADATA_BYTES, "bytes")?;
        let PartitionId(id) = view.readable(&partition)?.id;
        Ok(Position { partition_id: id, offset: offset.map(|offset| offset.0), metadata })
    }
}

impl Groups {
    /// A join, a sync, a heartbeat or a leave.
    pub async fn group_request(
        &self,
        caller: &Caller,
        group: String,
        identity: MemberIdentity,
        kind: Kind,
    ) -> Result<GroupAnswer, Error> {
        limits::check_name("group", &group)?;
        let access = self.node.authenticate(caller)?;
        access.require(Right::Join(&group))?;
        if let Kind::Join(join) = &kind {
            let protocols = join.member.as_ref().map_or(&[][..], |member| &member.protocols);
            limits::check_size("protocols", protocols.len(), MAX_PROTOCOLS, "protocols")?;
            let names =
                protocols.iter().map(|protocol| &protocol.name).chain([&join.protocol_type]);
            for name in names.chain(&identity.instance_id) {
                limits::check_size("protocols", name.len(), limits::NAME_BYTES, "bytes in a name")?;
            }
        }
        let members =
            Consumers::Members { group: &group, is_joining: matches!(kind, Kind::Join(_)) };
        require_owner(&self.router, &access, members, Purpose::Work).await?;
        self.coordinate(GroupRequest { group, identity: Some(identity), kind: Some(kind) }).await
    }

    /// Stores the positions that pass their checks. Returns the coordinator's refusal, if any, and
    /// for each commit the check that it has failed, if any.
    pub async fn commit_positions(
        &self,
        caller: &Caller,
        group: String,
        identity: MemberIdentity,
        commits: Vec<Commit>,
    ) -> Result<(GroupRefusal, Vec<Option<Error>>), Error> {
        limits::check_name("group", &group)?;
        self.node.require(caller, Right::Join(&group))?;
        let metadata = MetadataView::latest(&self.router, caller).await?;
        let readable = commits.iter().filter(|commit| metadata.readable(&commit.partition).is_ok());
        let mut topics = Vec::from_iter(readable.map(|commit| &*commit.partition.topic));
        topics.dedup();
        let consumers = Consumers::Positions { group: &group, partitions: &topics };
        require_owner(&self.router, &metadata.access, consumers, Purpose::Work).await?;

        let mut positions = Vec::new();
        let mut errors = Vec::with_capacity(commits.len());
        for commit in commits {
            match commit.into_position(&metadata) {
                Ok(position) => {
                    positions.push(position);
                    errors.push(None);
                }
                Err(error) => errors.push(Some(error)),
            }
        }
        drop(metadata);

        let mut refusal = GroupRefusal::None;
        for positions in split_into_entries(positions) {
            let kind = Some(Kind::Commit(Positions { group: group.clone(), positions }));
            let request =
                GroupRequest { group: group.clone(), identity: Some(identity.clone()), kind };
            refusal = self.coordinate(request).await?.refusal();
            if refusal != GroupRefusal::None {
                break;
            }
        }
        Ok((refusal, errors))
    }

    /// A group that has positions and no members is described as empty, and not as missing.
    pub async fn describe(
        &self,
        metadata: &MetadataView,
        group: &str,
    ) -> Result<GroupAnswer, Error> {
        metadata.check_group(group)?;
        let answer = self.ask_coordinator(group, Kind::Describe(Empty {})).await?;
        let has_only_positions = answer.refusal() == GroupRefusal::NotFound
            && !metadata.partitions_of_group(group).is_empty();
        Ok(if has_only_positions { GroupAnswer::default() } else { answer })
    }

    /// The groups that the caller may know of, each with its protocol type if it has had members
    /// lately.
    pub async fn list(&self, metadata: MetadataView) -> Result<BTreeMap<String, String>, Error> {
        let with_members = self.ask_coordinator("", Kind::List(Empty {})).await?.groups;
        let list = move || {
            let with_members =
                with_members.into_iter().filter(|(group, _)| metadata.check_group(group).is_ok());
            let with_positions = metadata.groups().map(|group| (group.to_owned(), String::new()));
            with_positions.chain(with_members).collect()
        };
        Ok(self.node.budgets().work.spawn_listing(list).await)
    }

    /// Forgets a group and its positions, unless it has members.
    pub async fn delete_if_idle(
        &self,
        caller: &Caller,
        group: &str,
    ) -> Result<GroupRefusal, Error> {
        self.node.require(caller, Right::Admin)?;
        limits::check_name("group", group)?;
        Ok(self.ask_coordinator(group, Kind::Delete(Empty {})).await?.refusal())
    }

    /// The caller's rights have been checked, here or by the node that forwarded the request.
    pub(crate) async fn coordinate(&self, request: GroupRequest) -> Result<GroupAnswer, Error> {
        let shard = self.router.shard_of(Target::Group(&request.group));
        self.router.on_leader(shard, Coordinate(request)).await
    }

    /// For a request that comes from no member.
    async fn ask_coordinator(&self, group: &str, kind: Kind) -> Result<GroupAnswer, Error> {
        let request = GroupRequest { group: group.to_owned(), identity: None, kind: Some(kind) };
        self.coordinate(request).await
    }
}

/// There is always one part, so that a commit of nothing is still checked.
fn split_into_entries(positions: Vec<Position>) -> Vec<Vec<Position>> {
    let mut parts = Vec::new();
    let mut part = Vec::new();
    let mut bytes = 0;
    for position in positions {
        if bytes >= MAX_COMMIT_BYTES {
            parts.push(std::mem::take(&mut part));
            bytes = 0;
        }
        bytes += position.encoded_len();
        part.push(position);
    }
    parts.push(part);
    parts
}

struct Coordinate(GroupRequest);

impl LeaderRequest for Coordinate {
    type Response = GroupAnswer;

    async fn execute(self, leader: LocalLeader) -> Result<GroupAnswer, Error> {
        leader.coordinate(self.0).await
    }

    async fn forward(&self, leader: &Peer) -> Result<GroupAnswer, ForwardError> {
        leader.forward_to_coordinator(self.0.clone()).await
    }
}
