//! Repairs damaged segments from the other nodes' copies.
//!
//! A damaged entry is never cut and never served. The log still knows the id of its last entry, so
//! the node votes as if it had them all, and no leader can be elected without them. Whoever needs
//! the entry waits for the repair.
//!
//! A copy is right if it comes from a log that has our *anchor*: the id of the damaged entry or, if
//! that is lost too, of a later one. Logs that share an entry share all before it, so this takes no
//! leader and no quorum, and works on a node whose Raft has not started.
//!
//! Some damage cannot be repaired in place. The repairer then prepares the directory and raises
//! [`Exit::Reopen`], and the supervisor does the rest.

mod fetch;
mod full_disk;
mod scrub;
mod serve;
#[cfg(test)]
mod tests;
mod watch;

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

pub(crate) use full_disk::free_a_full_disk;
use parking_lot::Mutex;
use raftlog_core::{Entry, Error, LogIndex, Rewrite, SegmentReader};
use raftlog_runtime::env::Instant;
use raftlog_runtime::exit::Exit;
use raftlog_store::{Storage, Store};
pub(crate) use scrub::scrub;
pub(crate) use watch::watch_files;

use crate::peers::Peers;

const RETRY_BACKOFF: Duration = Duration::from_millis(500);

#[derive(Debug, thiserror::Error)]
pub(crate) enum Unrepaired {
    #[error("{0}. No other node has a good copy: keep this folder, and restore from a backup")]
    NoCopy(Error),
    #[error("{0}. Waiting for a good copy from {1}")]
    Waiting(Error, String),
    #[error("{0}. A repair takes room for one more segment: waiting for that")]
    NoRoom(Error),
    #[error("{0}. The log is being reopened without that entry")]
    Reopening(Error),
    #[error(transparent)]
    Storage(Error),
}

impl From<Error> for Unrepaired {
    fn from(error: Error) -> Self {
        if error.is_disk_full() { Self::NoRoom(error) } else { Self::Storage(error) }
    }
}

pub struct Repairer {
    storage: Arc<Storage>,
    peers: Arc<Peers>,
    /// Held during a repair, so that there is one at a time.
    turn: tokio::sync::Mutex<()>,
    opened_at: Instant,
    raft_runs: AtomicBool,
    /// The first entry of each segment whose last repair failed.
    unrepaired: Mutex<BTreeSet<LogIndex>>,
    /// The node that last had a good copy. It is asked first.
    last_source: Mutex<Option<u64>>,
}

impl Repairer {
    pub fn new(storage: Arc<Storage>, peers: Arc<Peers>) -> Arc<Self> {
        Arc::new(Self {
            storage,
            peers,
            turn: tokio::sync::Mutex::default(),
            opened_at: Instant::now(),
            raft_runs: AtomicBool::new(false),
            unrepaired: Mutex::default(),
            last_source: Mutex::default(),
        })
    }

    pub(crate) fn has_unrepaired_damage(&self) -> bool {
        let mut unrepaired = self.unrepaired.lock();
        unrepaired.retain(|&start| self.storage.log.segment_start(start) == Some(start));
        !unrepaired.is_empty()
    }

    /// From now on only Raft may truncate the log.
    pub(crate) fn raft_has_started(&self) {
        self.raft_runs.store(true, Ordering::Relaxed);
    }

    /// Reads entries that the shard cannot do without. Waits for as long as a good copy may
    /// come, and ends the process if none can.
    pub(crate) async fn read(
        self: &Arc<Self>,
        range: Range<LogIndex>,
        max_bytes: usize,
    ) -> Result<Vec<Entry>, Unrepaired> {
        loop {
            let range = range.clone();
            let read = move |storage: &Storage| read_or_find_damage(storage, range, max_bytes);
            let damaged = match self.storage.blocking(read).await {
                Ok(entries) => return Ok(entries),
                Err((error, _)) if !error.is_damage() => return Err(error.into()),
                // Another repair has ended meanwhile.
                Err((_, None)) => continue,
                Err((_, Some(damaged))) => damaged,
            };
            match self.repair(damaged).await {
                Ok(()) => {}
                Err(problem) if self.storage.exit.is_raised() => return Err(problem),
                Err(Unrepaired::Waiting(..) | Unrepaired::NoRoom(_)) => {
                    tokio::time::sleep(RETRY_BACKOFF).await;
                }
                Err(hopeless) => {
                    self.storage.exit.raise(Exit::Fatal(hopeless.to_string()));
                    return Err(hopeless);
                }
            }
        }
    }

    /// As [`Repairer::read`], for one entry. `None` if the log does not hold it.
    pub(crate) async fn entry(
        self: &Arc<Self>,
        index: LogIndex,
    ) -> Result<Option<Entry>, Unrepaired> {
        Ok(self.read(index..index.next(), usize::MAX).await?.pop())
    }

    /// Makes one attempt at the segment that holds `index`. The attempt goes on if the caller
    /// gives up.
    pub(crate) async fn repair(self: &Arc<Self>, index: LogIndex) -> Result<(), Unrepaired> {
        let repairer = self.clone();
        let attempt = self.storage.env.spawn(async move { repairer.repair_in_turn(index).await });
        attempt.await.ok().flatten().unwrap_or(Err(Error::Closed.into()))
    }

    async fn repair_in_turn(&self, index: LogIndex) -> Result<(), Unrepaired> {
        // Callers that come during a repair only wait for its end, and then look again.
        let Ok(_turn) = self.turn.try_lock() else {
            drop(self.turn.lock().await);
            return Ok(());
        };
        let segment = self.storage.log.segment_start(index);
        let outcome = self.attempt(index).await;
        match &outcome {
            Ok(()) => self.unrepaired.lock().retain(|&start| Some(start) != segment),
            Err(Unrepaired::Reopening(_) | Unrepaired::Storage(Error::Closed)) => {}
            Err(problem) => {
                self.unrepaired.lock().extend(segment);
                self.storage.metrics.counters.failed_repairs.inc();
                match problem {
                    // As final as a failed write or sync of the log itself.
                    Unrepaired::Storage(error @ Error::Io { .. }) => {
                        self.storage.exit.fail_on_disk_error(error);
                    }
                    _ => tracing::error!("{problem}"),
                }
            }
        }
        outcome
    }

    /// `None` if retention or a truncation has removed the entry.
    async fn segment_of(&self, index: LogIndex) -> Result<Option<Arc<SegmentReader>>, Error> {
        let segment = self.storage.blocking(move |storage| storage.log.examine(index)).await?;
        Ok(segment.filter(|segment| segment.entries().contains(&index)).map(Arc::new))
    }

    /// `None` if the entry and its segment are good after all, or have been purged.
    async fn damage_at(
        &self,
        segment: Arc<SegmentReader>,
        index: LogIndex,
    ) -> Result<Option<Error>, Error> {
        let checked = self.storage.blocking(move |storage| {
            // The mapping may hold a bad page that the disk does not, and the other way round.
            segment.check_file()?;
            storage.entry(index)?;
            segment.read(index)
        });
        match checked.await {
            Ok(_) => Ok(None),
            Err(error) if !error.is_damage() => Err(error),
            Err(_) if self.storage.log.purged().is_some_and(|purged| purged.index >= index) => {
                Ok(None)
            }
            Err(damage) => Ok(Some(damage)),
        }
    }

    async fn attempt(&self, index: LogIndex) -> Result<(), Unrepaired> {
        let storage = &self.storage;
        let Some(mut segment) = self.segment_of(index).await? else { return Ok(()) };
        let Some(damage) = self.damage_at(segment.clone(), index).await? else { return Ok(()) };
        if !segment.is_sealed() {
            storage.blocking(|storage| storage.log.seal()).await?;
            let Some(sealed) = self.segment_of(index).await? else { return Ok(()) };
            segment = sealed;
        }
        // Without a copy of this entry, there is no point in going through all the others.
        let source = segment.clone();
        let read_own_copy = move |storage: &Storage| own_copy(storage, &source, index);
        if let Err(error) = storage.blocking(read_own_copy).await {
            self.fetch_entries(&segment, index, error).await?;
        }
        let entries_from_peers = self.rewrite(&segment).await?;
        storage.metrics.counters.repairs.inc();
        tracing::warn!(%damage, entries_from_peers, "repaired a segment");
        Ok(())
    }

    /// Writes the segment anew, and returns how many entries had to be fetched for that.
    async fn rewrite(&self, segment: &Arc<SegmentReader>) -> Result<usize, Unrepaired> {
        let source = segment.clone();
        let mut rewrite = self.storage.write(move |storage| storage.log.rewrite(&source)).await?;
        let mut fetched = Vec::new();
        let mut fetched_in_all = 0;
        loop {
            let source = segment.clone();
            let step =
                move |storage: &Storage| continue_rewrite(rewrite, &fetched, storage, &source);
            let Some(unfinished) = self.storage.write(step).await? else {
                return Ok(fetched_in_all);
            };
            rewrite = unfinished.rewrite;
            fetched = self.fetch_entries(segment, unfinished.lacking, unfinished.damage).await?;
            fetched_in_all += fetched.len();
        }
    }
}

/// Acts on a failed read of the index. The index can be rebuilt only by applying the log again, so
/// its damaged run is deleted and the shard is reopened.
pub(crate) async fn rebuild_index(store: &Arc<Store>, error: Error) {
    let storage = &store.storage;
    let exit = &storage.exit;
    if !error.is_damage() {
        return exit.fail(error);
    }
    let cause = format!("{error}: rebuilding the index");
    let store = store.clone();
    match storage.write(move |_| store.index.discard(&error)).await {
        Ok(true) => exit.raise(Exit::Reopen(cause)),
        Ok(false) => tracing::error!("{cause} is not possible"),
        Err(error) => exit.fail(error),
    }
}

/// Reads a range. An error comes with the first entry of the range that cannot be read. Blocks.
fn read_or_find_damage(
    storage: &Storage,
    range: Range<LogIndex>,
    max_bytes: usize,
) -> Result<Vec<Entry>, (Error, Option<LogIndex>)> {
    storage.log.read(range.clone(), max_bytes).map_err(|error| {
        let log_end = storage.log.last().map_or(0, |last| last.index.next().0);
        let end = range.end.0.min(log_end);
        let mut indexes = (range.start.0..end).map(LogIndex);
        (error, indexes.find(|&index| storage.entry(index).is_err()))
    })
}

/// A rewrite that has come to an entry which is bad here.
struct Unfinished {
    rewrite: Rewrite,
    lacking: LogIndex,
    damage: Error,
}

/// Adds what was fetched, and then the segment's own entries for as long as they are good. Blocks.
fn continue_rewrite(
    mut rewrite: Rewrite,
    fetched: &[Entry],
    storage: &Storage,
    segment: &SegmentReader,
) -> Result<Option<Unfinished>, Error> {
    for entry in fetched {
        rewrite.add(entry)?;
    }
    while let Some(index) = rewrite.wanted() {
        match own_copy(storage, segment, index) {
            Ok(entry) => rewrite.add(&entry)?,
            Err(damage) if damage.is_damage() => {
                return Ok(Some(Unfinished { rewrite, lacking: index, damage }));
            }
            Err(error) => return Err(error),
        }
    }
    rewrite.finish().map(|()| None)
}

/// An entry from the segment's file or, failing that, from what the running log still has of it:
/// cached pages outlive a bad sector, and a mapping outlives the file's name. Blocks.
fn own_copy(storage: &Storage, segment: &SegmentReader, index: LogIndex) -> Result<Entry, Error> {
    match segment.read(index) {
        Err(damage) if damage.is_damage() => {
            good_or_none(storage.entry(index))?.flatten().ok_or(damage)
        }
        read => read,
    }
}

/// Treats what is damaged as absent.
fn good_or_none<T>(result: Result<T, Error>) -> Result<Option<T>, Error> {
    match result {
        Err(error) if error.is_damage() => Ok(None),
        other => other.map(Some),
    }
}
