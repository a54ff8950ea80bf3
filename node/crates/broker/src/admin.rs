//! Running the cluster: its members, its leader, and backups.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{Stream, StreamExt, future, stream};
use raftlog_proto::v1::Role;
use raftlog_runtime::auth::{Caller, Right};
use raftlog_runtime::error::Error;
use raftlog_shard::Backup;
use raftlog_shard::peer_api::leader_request::Kind;
use raftlog_shard::peers::{ForwardError, Peer};
use raftlog_shard::raft::{Leader, Report};
use raftlog_state::stored::Member;
use raftlog_state::version::Version;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;

use crate::Broker;
use crate::forward::{LeaderRequest, Route};

/// Each keeps deleted segments on the disk.
pub(crate) const MAX_BACKUPS: usize = 2;
/// The slowest supported link carries it in a third of the timeout.
const MAX_BACKUP_CHUNK_BYTES: usize = 1 << 20;
const BACKUP_STALL_TIMEOUT: Duration = Duration::from_secs(60);

/// Each is safe to repeat.
pub enum ClusterChange {
    RemoveMember(String),
    TransferLeadership(String),
    RaiseVersion(Version),
}

impl LeaderRequest for ClusterChange {
    type Response = ();

    const MOVES_LEADERSHIP: bool = true;

    async fn execute(self, broker: &Broker, Route { shard, pass, .. }: Route) -> Result<(), Error> {
        // A transfer would wait for it.
        drop(pass);
        let change = async move {
            match self {
                Self::RemoveMember(name) => shard.remove_member(&name).await,
                Self::TransferLeadership(name) => shard.transfer_leadership(&name).await,
                Self::RaiseVersion(version) => shard.raise_version(version).await,
            }
        };
        // On Raft's thread, like the changes that the leader makes unasked.
        broker.node.env().run(change).await.unwrap_or(Err(Error::Stopping))
    }

    async fn forward(&self, leader: &Peer) -> Result<(), ForwardError> {
        let kind = match self {
            Self::RemoveMember(name) => Kind::Remove(name.clone()),
            Self::TransferLeadership(name) => Kind::TransferTo(name.clone()),
            Self::RaiseVersion(version) => Kind::RaiseVersion(version.number()),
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

impl Broker {
    pub async fn change_cluster(
        &self,
        caller: &Caller,
        change: ClusterChange,
    ) -> Result<(), Error> {
        self.require(caller, Right::Admin)?;
        self.on_leader_in_time(change).await
    }

    /// Sorted by name.
    pub async fn list_members(&self, caller: &Caller) -> Result<Vec<MemberInfo>, Error> {
        self.authenticate(caller)?;
        let shard = self.read_barrier().await?;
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
        self: &Arc<Self>,
        caller: Caller,
    ) -> Result<impl Stream<Item = Result<BackupChunk, Error>> + use<>, Error> {
        self.require(&caller, Right::Admin)?;
        let turn = self.backups.clone().try_acquire_owned();
        let turn = turn.map_err(|_| Error::Overloaded("two backups are running".into()))?;
        let backup = self.read_barrier().await?.begin_backup().await?;
        let estimated_bytes = backup.estimated_bytes;

        // A task of its own, so that it can let go of the log while the client takes nothing.
        let (sender, chunks) = mpsc::channel(1);
        let sending = self.env.spawn(async move {
            let _until_it_ends = turn;
            send_backup(backup, sender).await
        });
        let failure = stream::once(sending).filter_map(|ended| {
            future::ready(ended.ok().flatten().unwrap_or(Err(Error::Stopping)).err().map(Err))
        });
        let broker = self.clone();
        let chunks = ReceiverStream::new(chunks).map(move |data| {
            // A token may lose its rights while the stream is open.
            broker.require(&caller, Right::Admin)?;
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
