//! The parts of the bucket's files that readers want, and a cache of them in memory.
//!
//! A reader asks for a part, and the shard fetches it. The cache is not on the disk, which is the very thing that is
//! short, and where each copy would be one more place that an erasure must reach.
//!
//! # Reading ahead
//!
//! A request to a bucket takes tens of milliseconds, so a reader that goes through a partition must have many under
//! way. Each time that a reader comes to the next chunk and has to wait for it, its *depth* grows, and so many chunks
//! are asked for ahead of it. A reader of one record has no depth, and a slow reader's stays small.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use raftlog_core::{Error, Latch};
use raftlog_runtime::env::Instant;
use raftlog_state::size::Size;
use raftlog_state::stored::{ArchiveFile, FileId};
use tokio::sync::mpsc;

use crate::files::index_range;
use crate::files::lru::Lru;

const CHUNK_BYTES: Size = Size::new("chunk", 2 << 20, 300);
const CACHE_BYTES: Size = Size::new("downloads", 96 << 20, 3000);
/// What a part costs here beyond its bytes, so that tiny ones are bounded too.
const OVERHEAD_BYTES: usize = 256;
/// The most parts that are asked for ahead of one reader, and of all readers together.
pub(super) const MAX_DEPTH: usize = 16;
const MAX_UNREAD: usize = 32;
const DEPTH_GROWTH: usize = 4;
/// A part that nobody has come for by then no longer keeps others from being asked for ahead.
const UNREAD_LIFETIME: Duration = Duration::from_secs(5);
const MAX_READERS: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Part {
    /// Of the batches, by its number. A batch may lie in several.
    Chunk(u32),
    Keys,
    Index,
}

impl Part {
    pub fn chunk_at(position: u32) -> u32 {
        position / CHUNK_BYTES.get() as u32
    }

    pub fn range_in(self, file: &ArchiveFile) -> Range<u32> {
        let chunk_bytes = CHUNK_BYTES.get() as u32;
        match self {
            Self::Chunk(number) => {
                number * chunk_bytes..file.keys_position.min((number + 1) * chunk_bytes)
            }
            Self::Keys => file.keys_position..file.index_position,
            Self::Index => index_range(file),
        }
    }
}

type Key = (FileId, Part);
pub(super) type Answer = Arc<Latch<Result<Bytes, Error>>>;

/// A part that the shard is to fetch. Dropping it fails its readers.
pub struct Download {
    pub file: Arc<ArchiveFile>,
    pub range: Range<u32>,
    answer: Answer,
}

impl Download {
    /// The bytes must be all of the range.
    pub fn finish(self, outcome: Result<Bytes, Error>) {
        self.answer.set(outcome);
    }
}

impl Drop for Download {
    fn drop(&mut self) {
        self.answer.set(Err(Error::Closed));
    }
}

pub struct Downloads(Mutex<Cache>);

struct Cache {
    parts: Lru<Key, Answer>,
    /// When each part was asked for that no reader has come to yet.
    unread: BTreeMap<Key, Instant>,
    /// The depths of the readers, by the part that each will want next.
    depths: BTreeMap<Key, usize>,
    /// `None` until the shard serves them.
    requests: Option<mpsc::UnboundedSender<Download>>,
}

impl Default for Downloads {
    fn default() -> Self {
        let parts = Lru::new(CACHE_BYTES.get());
        Self(Mutex::new(Cache {
            parts,
            unread: BTreeMap::new(),
            depths: BTreeMap::new(),
            requests: None,
        }))
    }
}

impl Downloads {
    /// All that readers ask for from now on. There is never more than one for each waiting reader, and those
    /// that are asked for ahead.
    pub fn requests(&self) -> mpsc::UnboundedReceiver<Download> {
        let (sender, requests) = mpsc::unbounded_channel();
        self.0.lock().requests = Some(sender);
        requests
    }

    /// The part, if it has arrived.
    pub(super) fn cached(&self, file: &ArchiveFile, part: Part) -> Option<Bytes> {
        self.0.lock().parts.get((file.id(), part))?.get()?.ok()
    }

    /// Asks for a part, unless it is here or on its way.
    pub(super) fn ask(&self, file: &Arc<ArchiveFile>, part: Part) -> Answer {
        self.0.lock().ask(file, part)
    }

    /// Asks for parts that a reader will soon want, as far as there is room.
    pub(super) fn ask_ahead<'a>(&self, parts: impl Iterator<Item = (&'a Arc<ArchiveFile>, Part)>) {
        let mut cache = self.0.lock();
        cache.unread.retain(|_, asked_at| asked_at.elapsed() < UNREAD_LIFETIME);
        for (file, part) in parts {
            let key = (file.id(), part);
            if cache.unread.len() >= MAX_UNREAD {
                break;
            } else if !cache.parts.contains(key) {
                cache.ask(file, part);
                cache.unread.insert(key, Instant::now());
            }
        }
    }

    /// Notes that a reader has come to a part, and that `next` follows. Returns the reader's depth, if this is
    /// the first time that the reader is there.
    pub(super) fn note_arrival(
        &self,
        part: Key,
        next: Option<Key>,
        had_to_wait: bool,
    ) -> Option<usize> {
        let mut cache = self.0.lock();
        cache.unread.remove(&part);
        let depth = cache.depths.remove(&part).map(|depth| match had_to_wait {
            true => MAX_DEPTH.min(DEPTH_GROWTH * depth.max(1)),
            false => depth.max(1),
        });
        if cache.depths.len() >= MAX_READERS {
            cache.depths.clear();
        }
        if let Some(next) = next {
            let known = cache.depths.entry(next).or_default();
            *known = depth.unwrap_or(*known);
        }
        depth
    }

    /// Has a part fetched again, after it has turned out to be damaged.
    pub(super) fn forget(&self, file: FileId, part: Part) {
        self.0.lock().parts.remove((file, part));
    }

    pub(super) fn drop_unused_for(&self, span: Duration) {
        self.0.lock().parts.drop_unused_for(span);
    }
}

impl Cache {
    fn ask(&mut self, file: &Arc<ArchiveFile>, part: Part) -> Answer {
        let key = (file.id(), part);
        let has_failed = |answer: &&Answer| matches!(answer.get(), Some(Err(_)));
        if let Some(answer) = self.parts.get(key).filter(|answer| !has_failed(answer)) {
            return answer.clone();
        }
        let answer = Answer::default();
        let range = part.range_in(file);
        self.parts.insert(key, answer.clone(), range.len() + OVERHEAD_BYTES);
        let download = Download { file: file.clone(), range, answer: answer.clone() };
        if let Some(requests) = &self.requests {
            // Once the shard has ended, dropping the download is its answer.
            requests.send(download).ok();
        }
        answer
    }
}
