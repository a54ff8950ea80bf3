//! Running the cluster: its members, its leader, its version, its cleaning and its backups.

mod cleaning;
mod discovery;
mod upgrade;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
pub use discovery::{Brokers, Endpoint};
use futures_util::{Stream, StreamExt, future, stream};
use raftlog_cluster::Node;
use raftlog_cluster::router::{LeaderRequest, Router, ShardId};
use raftlog_proto::v1::Role;
use raftlog_runtime::auth::{Caller, Right};
use raftlog_runtime::env::Env;
use raftlog_runtime::error::Error;
use raftlog_shard::peer_api::forward_request::Kind;
use raftlog_shard::peers::{ForwardError, Peer};
use raftlog_shard::raft::{Leader, Report};
use raftlog_shard::{Backup, LocalLeader};
use raftlog_state::stored::Member;
use raftlog_state::version::Version;
use tokio::sync::{Semaphore, mpsc};
use tokio_stream::wrappers::ReceiverStream;

/// Each keeps deleted segments on the disk.
const MAX_BACKUPS: usize = 2;
/// The slowest supported link carries it in a third of the timeout.
const MAX_BACKUP_CHUNK_BYTES: usize = 1 << 20;
const BACKUP_STALL_TIMEOUT: Duration = Duration::from_secs(60);

/// Each is safe to repeat.
pub enum ClusterChange {
    RemoveMember(String),
    TransferLeadership(String),
    RaiseVersion(Version),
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

pub struct MemberInfo {
    pub member: Member,
    pub role: Role,
}

pub struct BackupChunk {
    pub data: Bytes,
    /// Of the whole file.
    pub estimated_bytes: u64,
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
        self.router
            .on_leader_in_time(ShardId::Catalog, ChangeCluster { change, env: self.node.env() })
            .await
    }

    /// Sorted by name.
    pub async fn list_members(&self, caller: &Caller) -> Result<Vec<MemberInfo>, Error> {
        self.node.authenticate(caller)?;
        let shard = self.router.latest(ShardId::Catalog).await?;
        let Report { members, voters, .. } = shard.report();
        let leader = match shard.leader() {
            Leader::Local => Some(shard.member().node_id),
            Leader::Remote(leader) => Some(leader.id),
            Leader::Unknown => None,
        };
        let with_role = |member: Member| {
            let role = match voters.contains(&member.node_id) {
                true if leader == Some(member.node_id) => Role::Leader,
                true => Role::Follower,
                false => Role::Learner,
            };
            MemberInfo { member, role }
        };
        let mut members: Vec<MemberInfo> = members.into_iter().map(with_role).collect();
        members.sort_by(|a, b| (&a.member.name, a.role).cmp(&(&b.member.name, b.role)));
        Ok(members)
    }

    /// A file that holds everything that was acknowledged before the call.
    pub async fn backup(
        &self,
        caller: Caller,
    ) -> Result<impl Stream<Item = Result<BackupChunk, Error>> + use<>, Error> {
        self.node.require(&caller, Right::Admin)?;
        let turn = self.backups.clone().try_acquire_owned();
        let turn = turn.map_err(|_| Error::Overloaded("two backups are running".into()))?;
        let backup = self.router.latest(ShardId::Catalog).await?.begin_backup().await?;
        let estimated_bytes = backup.estimated_bytes;

        // A task of its own, so that it can let go of the log while the client takes nothing.
        let (sender, chunks) = mpsc::channel(1);
        let sending = self.node.client_env().spawn(async move {
            let _until_it_ends = turn;
            send_backup(backup, sender).await
        });
        let failure = stream::once(sending).filter_map(|ended| {
            future::ready(ended.ok().flatten().unwrap_or(Err(Error::Stopping)).err().map(Err))
        });
        let node = self.node.clone();
        let chunks = ReceiverStream::new(chunks).map(move |data| {
            // A token may lose its rights while the stream is open.
            node.require(&caller, Right::Admin)?;
            Ok(BackupChunk { data, estimated_bytes })
        });
        Ok(chunks.chain(failure))
    }
}

async fn send_backup(mut backup: Backup, chunks: mpsc::Sender<Bytes>) -> Result<(), Error> {
    while let Some(mut data) = backup.next_chunk().await? {
        while !data.is_empty() {
            let chunk = data.split_to(data.len().min(MAX_BACKUP_CHUNK_BYTES));
            chunks
                .send_timeout(chunk, BACKUP_STALL_TIMEOUT)
                .await
                .map_err(|_| Error::BackupAbandoned)?;
        }
    }
    Ok(())
}
