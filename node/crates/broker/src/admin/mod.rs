//! Running the cluster: its members, its leader, its version, its cleaning, its archive and its
//! backups.
//!
//! An operator may call any node, and may lose the answer, since removing the leader or moving the
//! leadership ends the very term in which the call was made. So every [`ClusterChange`] is safe to
//! repeat.

mod archive;
mod backup;
mod brokers;
mod cleaning;
mod upgrade;

use std::sync::Arc;

pub use archive::{FileFilter, FileInfo};
pub use backup::BackupChunk;
use backup::MAX_BACKUPS;
pub use brokers::{Brokers, Endpoint};
use raftlog_cluster::Node;
use raftlog_cluster::router::{LeaderRequest, Router, Routes, ShardId};
use raftlog_proto::v1::Role;
use raftlog_runtime::auth::{Caller, Right};
use raftlog_runtime::env::Env;
use raftlog_runtime::error::Error;
use raftlog_shard::peer_api::forward_request::Kind;
use raftlog_shard::peers::{ForwardError, Peer};
use raftlog_shard::raft::{Leader, Report};
use raftlog_shard::{LocalLeader, Route};
use raftlog_state::stored::Member;
use raftlog_state::version::Version;
use tokio::sync::Semaphore;

/// A change that only the leader can make.
pub enum ClusterChange {
    RemoveMember(String),
    TransferLeadership(String),
    RaiseVersion(Version),
}

pub struct MemberInfo {
    pub member: Member,
    pub role: Role,
}

pub struct ClusterAdmin {
    node: Arc<Node>,
    router: Router,
    backups: Arc<Semaphore>,
}

impl ClusterAdmin {
    pub(crate) fn new(node: Arc<Node>) -> Self {
        Self {
            router: Router::new(node.clone()),
            node,
            backups: Arc::new(Semaphore::new(MAX_BACKUPS)),
        }
    }

    pub async fn change(&self, caller: &Caller, change: ClusterChange) -> Result<(), Error> {
        self.node.require(caller, Right::Admin)?;
        let request = ChangeCluster { change, env: self.node.env() };
        self.router.on_leader_in_time(ShardId::Catalog, request).await
    }

    /// Sorted by name.
    pub async fn list_members(&self, caller: &Caller) -> Result<Vec<MemberInfo>, Error> {
        self.node.authenticate(caller)?;
        let shard = self.router.latest(ShardId::Catalog).await?;
        let Report { members, voters, .. } = shard.report();
        let leader_id = match shard.leader() {
            Leader::Local => Some(shard.member().node_id),
            Leader::Remote(leader) => Some(leader.id),
            Leader::Unknown => None,
        };
        let with_role = |member: Member| {
            let role = match voters.contains(&member.node_id) {
                true if leader_id == Some(member.node_id) => Role::Leader,
                true => Role::Follower,
                false => Role::Learner,
            };
            MemberInfo { member, role }
        };
        let mut members: Vec<MemberInfo> = members.into_iter().map(with_role).collect();
        members.sort_by(|left, right| {
            left.member.name.cmp(&right.member.name).then(left.role.cmp(&right.role))
        });
        Ok(members)
    }

    /// The leader's wall clock, by which delayed batches are delivered.
    pub async fn cluster_time_ms(&self) -> Result<i64, Error> {
        match self.router.routes(ShardId::Catalog).next().await? {
            Route::Local(_) => Ok(self.node.env().unix_ms()),
            Route::Remote(leader) => leader.peer.unix_ms().await.ok_or(Error::NoLeader),
        }
    }

    /// Waits for a leader whose client address is not `other_than`, and returns that address.
    pub async fn find_leader(&self, caller: &Caller, other_than: &str) -> Result<String, Error> {
        self.node.authenticate(caller)?;
        let mut routes = self.router.routes(ShardId::Catalog);
        loop {
            let address = match routes.next().await? {
                Route::Local(leader) => Some(leader.shard().member().client_address.clone()),
                Route::Remote(leader) => self.client_address_of(&leader.peer),
            };
            if let Some(address) = address.filter(|address| address != other_than) {
                return Ok(address);
            }
        }
    }

    fn client_address_of(&self, peer: &Peer) -> Option<String> {
        let members = self.router.local(ShardId::Catalog)?.report().members;
        Some(members.into_iter().find(|member| member.node_id == peer.id)?.client_address)
    }
}

struct ChangeCluster<'a> {
    change: ClusterChange,
    /// Raft's thread, which also makes the changes that the leader makes unasked.
    env: &'a Env,
}

impl LeaderRequest for ChangeCluster<'_> {
    type Response = ();

    const MOVES_LEADERSHIP: bool = true;

    async fn execute(self, leader: LocalLeader) -> Result<(), Error> {
        let Self { change, env } = self;
        // A transfer would otherwise wait for this very request.
        let shard = leader.into_shard();
        let change = async move {
            match change {
                ClusterChange::RemoveMember(name) => shard.remove_member(&name).await,
                ClusterChange::TransferLeadership(name) => shard.transfer_leadership(&name).await,
                ClusterChange::RaiseVersion(version) => shard.raise_version(version).await,
            }
        };
        env.run(change).await.unwrap_or(Err(Error::Stopping))
    }

    async fn forward(&self, leader: &Peer) -> Result<(), ForwardError> {
        let kind = match &self.change {
            ClusterChange::RemoveMember(name) => Kind::Remove(name.clone()),
            ClusterChange::TransferLeadership(name) => Kind::TransferTo(name.clone()),
            ClusterChange::RaiseVersion(version) => Kind::RaiseVersion(version.number()),
        };
        leader.forward_request(kind).await
    }
}
