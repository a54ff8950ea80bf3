//! Gets a file of the archive from another node, and gives files to others.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use raftlog_core::Error;
use raftlog_state::size::Size;
use raftlog_state::stored::{ArchiveFile, FileId};
use raftlog_store::files::{check_file, check_index, index_range};
use tokio::sync::Semaphore;
use tonic::{Code, Status};

use crate::Shard;
use crate::peer_api::{FileRange, NewFile};
use crate::peers::Peer;
use crate::raft::Leader;

/// Entries share the connection, and wait behind the pieces that are under way.
const PIECE_BYTES: Size = Size::new("piece of a file", 1 << 20, 400);
const PIECES_AT_ONCE: usize = 3;
/// The files that are being fetched take at most so much memory. Each counts as at least a sixteenth of it.
const FETCHING_BYTES: u32 = 64 << 20;

#[derive(Debug, thiserror::Error)]
pub(crate) enum Unfetched {
    #[error("no other node has a good copy")]
    NoCopy,
    #[error("the nodes that may have it do not answer")]
    Waiting,
    #[error("there is no room for it")]
    NoRoom,
}

pub(crate) struct Copies {
    /// Held while a file is being fetched, so that it is fetched once however many want it.
    turns: Mutex<BTreeMap<FileId, Weak<tokio::sync::Mutex<()>>>>,
    memory: Arc<Semaphore>,
}

impl Default for Copies {
    fn default() -> Self {
        Self { turns: Mutex::default(), memory: Arc::new(Semaphore::new(FETCHING_BYTES as usize)) }
    }
}

impl Copies {
    fn turn_of(&self, file: FileId) -> Arc<tokio::sync::Mutex<()>> {
        let mut turns = self.turns.lock();
        turns.retain(|_, turn| turn.strong_count() > 0);
        let turn = turns.get(&file).and_then(Weak::upgrade).unwrap_or_default();
        turns.insert(file, Arc::downgrade(&turn));
        turn
    }
}

impl Shard {
    /// Returns once a good copy of the file is on this disk. `holder` is asked first. Once the transfer has begun,
    /// it goes on even if the caller gives up.
    pub(crate) async fn fetch_file(
        self: &Arc<Self>,
        file: ArchiveFile,
        holder: Option<u64>,
    ) -> Result<(), Unfetched> {
        let turn = self.copies.turn_of(file.id()).lock_owned().await;
        if self.store.files.has(file.id()) {
            return Ok(());
        }
        let bytes = file.bytes.clamp(FETCHING_BYTES / 16, FETCHING_BYTES);
        let memory = self.copies.memory.clone().acquire_many_owned(bytes).await;
        let shard = self.clone();
        let fetched = self.env().spawn(async move {
            let _until_it_is_stored = (turn, memory);
            let free_bytes = shard.disk().free_bytes.unwrap_or(u64::MAX);
            if free_bytes < shard.bytes_kept_from_files() + u64::from(file.bytes) {
                return Err(Unfetched::NoRoom);
            }
            let content = shard.ask_for_file(file, holder).await?;
            shard.store_file(file.id(), content).await
        });
        fetched.await.ok().flatten().unwrap_or(Err(Unfetched::Waiting))
    }

    pub(crate) async fn store_file(&self, id: FileId, content: Bytes) -> Result<(), Unfetched> {
        let store = self.store.clone();
        let kept_bytes = self.bytes_kept_from_files();
        let stored = self.storage.write(move |_| store.files.store(id, &content, kept_bytes)).await;
        self.store.archive_changed.notify_one();
        stored.map_err(|error| match error {
            error if error.is_disk_full() => Unfetched::NoRoom,
            Error::Closed => Unfetched::Waiting,
            error => {
                self.storage.exit.fail(error);
                Unfetched::Waiting
            }
        })
    }

    async fn ask_for_file(
        &self,
        file: ArchiveFile,
        holder: Option<u64>,
    ) -> Result<Bytes, Unfetched> {
        let mut roster = self.peers.roster();
        // A frozen node costs a whole timeout, and the leader is sure to be running.
        let leader = self.leader();
        let is_leader =
            |peer: &Peer| matches!(&leader, Leader::Remote(leader) if leader.id == peer.id);
        roster.sort_by_key(|peer| (Some(peer.id) != holder, !is_leader(peer)));
        let mut outcome = Unfetched::NoCopy;
        for peer in &roster {
            let pieces = match read_pieces(peer, &file).await {
                Ok(pieces) => pieces,
                Err(status) if status.code() == Code::NotFound => continue,
                Err(_) => {
                    outcome = Unfetched::Waiting;
                    continue;
                }
            };
            let join = move || {
                let content = pieces.concat();
                check_file(&file, &content).map(|()| Bytes::from(content))
            };
            match self.env().blocking(join).await {
                Ok(content) => return Ok(content),
                Err(error) => tracing::warn!(peer = %peer.name, %error, "the peer's copy is bad"),
            }
        }
        Err(outcome)
    }

    /// Answers a leader that is about to list a file.
    pub async fn keep_file(self: &Arc<Self>, new: NewFile) -> Result<(), Status> {
        let file = new.file.ok_or_else(|| Status::invalid_argument("it names no file"))?;
        if new.is_in_bucket {
            let index = self
                .read_object_of(self.peers.cluster_id.as_str(), &file, index_range(&file))
                .await;
            let checked = index.and_then(|index| check_index(&file, &index));
            return checked.map_err(|error| Status::failed_precondition(error.to_string()));
        }
        self.fetch_file(file, Some(new.holder)).await.map_err(|problem| match problem {
            Unfetched::NoRoom => Status::resource_exhausted(problem.to_string()),
            _ => Status::unavailable(problem.to_string()),
        })
    }

    /// Answers a node that fetches a file.
    pub async fn serve_file(
        &self,
        FileRange { file, position, bytes }: FileRange,
    ) -> Result<Bytes, Status> {
        let id = file.filter(|_| bytes as usize <= raftlog_proto::limits::MESSAGE_BYTES);
        let id = id.ok_or_else(|| Status::invalid_argument("that is no piece of a file"))?;
        let store = self.store.clone();
        match self.env().blocking(move || store.files.open_file(id)?.read(position, bytes)).await {
            Ok(piece) => Ok(piece.into()),
            Err(error @ (Error::Missing { .. } | Error::Damaged { .. })) => {
                Err(Status::not_found(error.to_string()))
            }
            Err(error) => Err(Status::internal(error.to_string())),
        }
    }
}

async fn read_pieces(peer: &Peer, file: &ArchiveFile) -> Result<Vec<Bytes>, Status> {
    let piece_bytes = PIECE_BYTES.get();
    let read = |position: u32| {
        let bytes = (file.bytes - position).min(piece_bytes as u32);
        peer.read_file(FileRange { file: file.id, position, bytes })
    };
    stream::iter((0..file.bytes).step_by(piece_bytes))
        .map(read)
        .buffered(PIECES_AT_ONCE)
        .try_collect()
        .await
}
