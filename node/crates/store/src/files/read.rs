//! Finds batches and keys in the archive's files, on this disk or in the bucket. Every method blocks.
//!
//! A file may be replaced and deleted while it is being read. So a read that fails looks at the state again, and
//! is repeated if the file is no longer listed. A file that is listed and cannot be read is an error, never a gap.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use raftlog_core::{Error, KeyHash, Offset, Placement, ShelvedFile, crc32c_of};
use raftlog_state::size::Size;
use raftlog_state::stored::{ArchiveFile, FileId};

use crate::Store;
use crate::files::downloads::{MAX_DEPTH, Part};
use crate::files::format::{damaged, parse_index};
use crate::files::keys::{KeyPages, KeySource};
use crate::files::lru::Lru;
use crate::unreadable::Unreadable;

const INDEX_CACHE_BYTES: Size = Size::new("indexes of files", 32 << 20, 1000);
const INDEX_OVERHEAD_BYTES: usize = 256;
/// What is read of a local file at a time, unless one batch is larger.
const WINDOW_BYTES: Size = Size::new("window", 128 << 10, 200);
const CACHE_LIFETIME: Duration = Duration::from_secs(30);

/// What this node has learnt from reading files.
pub(crate) struct FileReads {
    indexes: Mutex<Lru<FileId, Arc<[Placement]>>>,
    /// The objects that were missing or damaged when they were last read.
    bad_objects: Mutex<BTreeMap<FileId, Error>>,
}

impl Default for FileReads {
    fn default() -> Self {
        Self {
            indexes: Mutex::new(Lru::new(INDEX_CACHE_BYTES.get())),
            bad_objects: Mutex::default(),
        }
    }
}

/// The bytes of a file that a reader has got to. The next batches are likely to be among them.
#[derive(Default)]
pub(crate) struct Window {
    file: FileId,
    position: u32,
    bytes: Bytes,
}

impl Window {
    fn slice(&self, file: FileId, range: &Range<u32>) -> Option<Bytes> {
        let start = range.start.checked_sub(self.position)? as usize;
        let end = start + range.len();
        (self.file == file && end <= self.bytes.len()).then(|| self.bytes.slice(start..end))
    }
}

impl Store {
    /// Up to `limit` of a file's batches that end after `offset`. `None` if the file has been replaced.
    pub(crate) fn locate_in_file(
        &self,
        file: &Arc<ArchiveFile>,
        offset: Offset,
        limit: usize,
    ) -> Result<Option<Vec<Placement>>, Unreadable> {
        let Some(index) = self.unless_replaced(file, self.index_of(file))? else { return Ok(None) };
        let start = index.partition_point(|found| found.batch.end() <= offset);
        Ok(Some(index[start..].iter().take(limit).copied().collect()))
    }

    /// A batch's bytes, checked. `None` if its file has been replaced.
    pub(crate) fn read_in_file(
        &self,
        id: FileId,
        &Placement { position, bytes, checksum, .. }: &Placement,
        window: &mut Window,
    ) -> Result<Option<Bytes>, Unreadable> {
        let range = position..position + bytes;
        let is_intact = |encoded: &Bytes| Some(crc32c_of(encoded)) == checksum;
        if let Some(encoded) = window.slice(id, &range).filter(is_intact) {
            return Ok(Some(encoded));
        }
        let Some(file) = self.state().archive.get(id).cloned() else { return Ok(None) };
        let read = self.window_over(&file, &range).and_then(|read| {
            *window = read;
            window.slice(id, &range).filter(is_intact).ok_or_else(|| {
                chunks_of(&range).for_each(|chunk| self.downloads.forget(id, chunk));
                self.problem_with(&file, damaged(&file, position, "a batch fails its checksum"))
            })
        });
        self.unless_replaced(&file, read)
    }

    /// Shows `visit` the offset of each record whose key has one of the hashes, in no order. `upcoming` are the files
    /// that will be asked next. Returns false if the file has been replaced.
    pub(crate) fn visit_keys_in_file(
        &self,
        file: &Arc<ArchiveFile>,
        upcoming: &[Arc<ArchiveFile>],
        hashes: &BTreeSet<KeyHash>,
        mut visit: impl FnMut(Offset),
    ) -> Result<bool, Unreadable> {
        let has_keys = |file: &ArchiveFile| !Part::Keys.range_in(file).is_empty();
        if !has_keys(file) {
            return Ok(true);
        }
        if self.waits_for_bucket {
            let upcoming = upcoming
                .iter()
                .take(MAX_DEPTH)
                .filter(|file| has_keys(file) && self.is_distant(file));
            self.downloads.ask_ahead(upcoming.map(|file| (file, Part::Keys)));
        }
        let visited = self.open_keys(file).and_then(|source| {
            let bytes = Part::Keys.range_in(file).len() as u32;
            let pages = KeyPages { file: file.id(), bytes, source };
            pages.visit(hashes, |distance| visit(file.offsets().start.plus(distance)))
        });
        Ok(self.unless_replaced(file, visited)?.is_some())
    }

    /// Has the index and the first batches of each of these files fetched, if it is in the bucket.
    pub(crate) fn ask_for_starts_of<'a>(&self, files: impl Iterator<Item = &'a Arc<ArchiveFile>>) {
        let distant = files.filter(|file| self.waits_for_bucket && self.is_distant(file));
        self.ask_ahead(distant.map(|file| (file, Part::Chunk(0))));
    }

    /// A file's first chunk is of no use without its index.
    fn ask_ahead<'a>(&self, chunks: impl Iterator<Item = (&'a Arc<ArchiveFile>, Part)>) {
        let mut parts = Vec::new();
        for (file, chunk) in chunks {
            let needs_index =
                chunk == Part::Chunk(0) && !self.file_reads.indexes.lock().contains(file.id());
            parts.extend(needs_index.then_some((file, Part::Index)));
            parts.push((file, chunk));
        }
        self.downloads.ask_ahead(parts.into_iter());
    }

    /// The objects that were missing or damaged when this node last asked for them, and that are still listed.
    pub fn bad_objects(&self) -> Vec<(FileId, Error)> {
        let archive = self.state().archive.clone();
        let mut bad_objects = self.file_reads.bad_objects.lock();
        bad_objects.retain(|&id, _| archive.get(id).is_some() && !self.files.has(id));
        bad_objects.iter().map(|(&id, error)| (id, error.clone())).collect()
    }

    /// Notes what is wrong with an object or, with `None`, that it is whole again.
    pub fn note_object(&self, id: FileId, problem: Option<Error>) {
        let mut bad_objects = self.file_reads.bad_objects.lock();
        match problem {
            Some(error) if bad_objects.insert(id, error.clone()).is_none() => {
                tracing::error!(%error, "cannot read an object of the bucket");
            }
            Some(_) => {}
            None => _ = bad_objects.remove(&id),
        }
    }

    /// Whether reading the file is not known to fail.
    pub(crate) fn seems_readable(&self, file: &ArchiveFile) -> bool {
        self.files.has(file.id())
            || (file.is_in_bucket() && !self.file_reads.bad_objects.lock().contains_key(&file.id()))
    }

    /// Frees what no reader of the archive has wanted for a while.
    pub fn shrink_file_caches(&self) {
        self.file_reads.indexes.lock().drop_unused_for(CACHE_LIFETIME);
        self.downloads.drop_unused_for(CACHE_LIFETIME);
    }

    /// Whether the file must be read from the bucket. A restored node has copies of the bucket's files too.
    fn is_distant(&self, file: &ArchiveFile) -> bool {
        file.is_in_bucket() && !self.files.has(file.id())
    }

    fn problem_with(&self, file: &ArchiveFile, error: Error) -> Unreadable {
        match self.is_distant(file) {
            true => Unreadable::Object(file.id(), error),
            false => Unreadable::File(file.id(), error),
        }
    }

    /// Every read of a file ends here.
    fn unless_replaced<T>(
        &self,
        file: &ArchiveFile,
        read: Result<T, Unreadable>,
    ) -> Result<Option<T>, Unreadable> {
        match &read {
            Ok(_) => {}
            Err(_) if self.state().archive.get(file.id()).is_none() => return Ok(None),
            Err(unreadable) => self.note_trouble(unreadable),
        }
        read.map(Some)
    }

    /// Notes a damaged file or object, whoever has met it.
    pub fn note_trouble(&self, unreadable: &Unreadable) {
        match unreadable {
            Unreadable::File(id, error) if error.is_damage() => self.note_damaged_file(*id, error),
            Unreadable::Object(id, error) if error.is_damage() => {
                self.note_object(*id, Some(error.clone()))
            }
            _ => {}
        }
    }

    /// Has a local file fetched again.
    pub fn note_damaged_file(&self, id: FileId, error: &Error) {
        if self.files.note_damage(id) {
            tracing::warn!(%error, "fetching a file of the archive again");
            self.archive_changed.notify_one();
        }
    }

    fn index_of(&self, file: &Arc<ArchiveFile>) -> Result<Arc<[Placement]>, Unreadable> {
        let id = file.id();
        if let Some(index) = self.file_reads.indexes.lock().get(id) {
            return Ok(index.clone());
        }
        let encoded = match self.is_distant(file) {
            true => self.download(file, Part::Index)?,
            false => self.read_local(file, Part::Index.range_in(file))?,
        };
        self.downloads.note_arrival((id, Part::Index), None, false);
        self.downloads.forget(id, Part::Index);
        let index = parse_index(file, &encoded).map_err(|error| self.problem_with(file, error))?;
        let index = Arc::<[Placement]>::from(index);
        let bytes = size_of_val(&*index) + INDEX_OVERHEAD_BYTES;
        self.file_reads.indexes.lock().insert(id, index.clone(), bytes);
        Ok(index)
    }

    fn read_local(&self, file: &ArchiveFile, range: Range<u32>) -> Result<Bytes, Unreadable> {
        let read = self
            .files
            .open_file(file.id())
            .and_then(|open| open.read(range.start, range.len() as u32));
        read.map(Bytes::from).map_err(|error| Unreadable::File(file.id(), error))
    }

    fn download(&self, file: &Arc<ArchiveFile>, part: Part) -> Result<Bytes, Unreadable> {
        if !self.waits_for_bucket {
            return self.downloads.cached(file, part).ok_or(Unreadable::InBucket);
        }
        self.downloads.ask(file, part).wait().map_err(|error| match error {
            Error::Closed => Unreadable::NotHere,
            error => Unreadable::Object(file.id(), error),
        })
    }

    fn window_over(
        &self,
        file: &Arc<ArchiveFile>,
        range: &Range<u32>,
    ) -> Result<Window, Unreadable> {
        let window = |position, bytes| Window { file: file.id(), position, bytes };
        if !self.is_distant(file) {
            let end =
                file.keys_position.min(range.start + WINDOW_BYTES.get() as u32).max(range.end);
            return Ok(window(range.start, self.read_local(file, range.start..end)?));
        }
        if self.waits_for_bucket {
            chunks_of(range).for_each(|chunk| _ = self.downloads.ask(file, chunk));
        }
        let mut pieces = Vec::new();
        for chunk in chunks_of(range) {
            let held = chunk.range_in(file);
            let bytes = self.download_in_order(file, chunk)?;
            if held.start <= range.start && range.end <= held.end {
                return Ok(window(held.start, bytes));
            }
            let start = range.start.saturating_sub(held.start) as usize;
            pieces.push(bytes.slice(start..(range.end.min(held.end) - held.start) as usize));
        }
        Ok(window(range.start, pieces.concat().into()))
    }

    /// Fetches a chunk, and asks for those that follow as deep as its reader has earned.
    fn download_in_order(&self, file: &Arc<ArchiveFile>, chunk: Part) -> Result<Bytes, Unreadable> {
        let cached = self.downloads.cached(file, chunk);
        if cached.is_none() && !self.waits_for_bucket {
            return Err(Unreadable::InBucket);
        }
        let archive = self.state().archive.clone();
        let files = archive.files_from(file.partition(), file.offsets().start);
        let chunks = files
            .take_while(|file| self.is_distant(file))
            .flat_map(|file| chunks_of(&(0..file.keys_position)).map(move |chunk| (file, chunk)));
        let mut ahead =
            chunks.skip_while(|(held, part)| held.id() == file.id() && *part <= chunk).peekable();
        let next = ahead.peek().map(|(file, chunk)| (file.id(), *chunk));
        if let Some(depth) = self.downloads.note_arrival((file.id(), chunk), next, cached.is_none())
        {
            self.ask_ahead(ahead.take(depth));
        }
        cached.map_or_else(|| self.download(file, chunk), Ok)
    }

    fn open_keys<'a>(&'a self, file: &'a Arc<ArchiveFile>) -> Result<Keys<'a>, Unreadable> {
        let held = if self.is_distant(file) {
            let bytes = self.download(file, Part::Keys)?;
            self.downloads.note_arrival((file.id(), Part::Keys), None, false);
            Held::Downloaded(bytes)
        } else {
            Held::OnDisk(
                self.files
                    .open_file(file.id())
                    .map_err(|error| Unreadable::File(file.id(), error))?,
            )
        };
        Ok(Keys { store: self, file, held })
    }
}

fn chunks_of(range: &Range<u32>) -> impl Iterator<Item = Part> + use<> {
    (Part::chunk_at(range.start)..=Part::chunk_at(range.end - 1)).map(Part::Chunk)
}

struct Keys<'a> {
    store: &'a Store,
    file: &'a ArchiveFile,
    held: Held,
}

enum Held {
    OnDisk(ShelvedFile),
    Downloaded(Bytes),
}

impl KeySource for Keys<'_> {
    type Error = Unreadable;

    fn read(&self, range: Range<u32>) -> Result<Bytes, Unreadable> {
        match &self.held {
            Held::Downloaded(bytes) => Ok(bytes.slice(range.start as usize..range.end as usize)),
            Held::OnDisk(open) => {
                let read = open.read(self.file.keys_position + range.start, range.len() as u32);
                read.map(Bytes::from).map_err(|error| Unreadable::File(self.file.id(), error))
            }
        }
    }

    fn damaged_at(&self, position: u32) -> Unreadable {
        let Self { store, file, .. } = self;
        store.downloads.forget(file.id(), Part::Keys);
        store.problem_with(
            file,
            damaged(file, file.keys_position + position, "a key fails its checksum"),
        )
    }
}
