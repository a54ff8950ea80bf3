//! Repairs damaged segments from the other nodes' copies.
//!
//! A damaged entry is never cut and never served. The log still knows the id of its last entry, so
//! the node votes as if it had them all, and no leader can be elected without them. Whoever needs
//! the entry waits for the repair.
//!
//! A copy is right if it comes from a log that has our *anchor*: the id of the damaged entry or, if
//! that is lost too, of a later one. Logs that share an entry share all before it, so this takes no
//! leader and no quorum, and works on a node whose Raft has not started.

mod scrub;
mod serve;
mod watch;

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use raftlog_core::{CommitLog, DataDir, Entry, Error, LogIndex, Monitor, Rewrite, SegmentReader};
pub use scrub::scrub;
use serve::good_or_none;
pub use watch::watch_files;

use crate::blocking::blocking;
use crate::metrics::Metrics;
use crate::raft::{Checkpoints, version_of_snapshot};
use crate::seeds;
use crate::store::Store;
use crate::store::identity::{self, IdentityFile};
use crate::transport::Peers;
use crate::types::pb::peer::FetchRequest;

const FETCH_TIMEOUT: Duration = Duration::from_secs(3);
const RETRY_BACKOFF: Duration = Duration::from_millis(500);

#[derive(Debug, thiserror::Error)]
pub enum Unrepaired {
    #[error("{0}. No other node has a good copy: keep this folder, and restore from a backup")]
    NoCopy(Error),
    #[error("{0}. Waiting for a good copy from {1}")]
    Waiting(Error, String),
    #[error("{0}. A repair takes room for one more segment: waiting for that")]
    NoRoom(Error),
    #[error(transparent)]
    Storage(Error),
}

impl From<Error> for Unrepaired {
    fn from(error: Error) -> Self {
        if error.is_disk_full() { Self::NoRoom(error) } else { Self::Storage(error) }
    }
}

pub struct Repairer {
    pub log: Arc<CommitLog>,
    pub identity: Arc<IdentityFile>,
    checkpoints: Checkpoints,
    peers: Arc<Peers>,
    telemetry: Arc<Metrics>,
    /// One repair at a time.
    turn: tokio::sync::Mutex<()>,
    raft_runs: AtomicBool,
    /// The first entry of each segment whose last repair failed.
    unrepaired: Mutex<BTreeSet<LogIndex>>,
    /// The node that last had a good copy. It is asked first.
    last_lender: Mutex<Option<u64>>,
}

impl Repairer {
    /// Blocks.
    pub fn open(
        folder: &DataDir,
        identity: Arc<IdentityFile>,
        log: Arc<CommitLog>,
        peers: Arc<Peers>,
        telemetry: Arc<Metrics>,
    ) -> anyhow::Result<Arc<Self>> {
        let checkpoints = Checkpoints::open(folder)?;
        let (turn, raft_runs, unrepaired) = Default::default();
        Ok(Arc::new(Self {
            log,
            identity,
            checkpoints,
            peers,
            telemetry,
            turn,
            raft_runs,
            unrepaired,
            last_lender: Mutex::default(),
        }))
    }

    pub fn has_unrepaired_damage(&self) -> bool {
        let mut unrepaired = self.unrepaired.lock();
        unrepaired.retain(|&start| self.log.segment_start(start) == Some(start));
        !unrepaired.is_empty()
    }

    pub fn raft_has_started(&self) {
        self.raft_runs.store(true, Ordering::Relaxed);
    }

    /// Reads entries that Raft cannot do without. It waits for as long as a good copy may come.
    pub async fn read(
        self: &Arc<Self>,
        range: Range<LogIndex>,
        max_bytes: usize,
    ) -> Result<Vec<Entry>, Unrepaired> {
        loop {
            let (log, range) = (self.log.clone(), range.clone());
            let read = blocking(move || {
                log.read(range.clone(), max_bytes).map_err(|error| {
                    let fails = |&index: &LogIndex| log.read(index..index.next(), 0).is_err();
                    let end = range.end.0.min(log.last().map_or(0, |last| last.index.next().0));
                    (error, (range.start.0..end).map(LogIndex).find(fails))
                })
            });
            match read.await {
                Ok(entries) => return Ok(entries),
                Err((error, _)) if !error.is_damage() => return Err(error.into()),
                Err((_, None)) => {}
                Err((_, Some(index))) => match self.repair(index).await {
                    Ok(()) => {}
                    Err(Unrepaired::Waiting(..) | Unrepaired::NoRoom(_)) => {
                        tokio::time::sleep(RETRY_BACKOFF).await
                    }
                    Err(hopeless) => {
                        self.telemetry.alarm.raise(&hopeless);
                        return Err(hopeless);
                    }
                },
            }
        }
    }

    /// Makes one attempt at the segment that holds `index`. It goes on if the caller gives up.
    pub async fn repair(self: &Arc<Self>, index: LogIndex) -> Result<(), Unrepaired> {
        let this = self.clone();
        let attempt = tokio::spawn(async move {
            // Those who come during a repair only wait for its end, and then look again.
            let Ok(_turn) = this.turn.try_lock() else {
                drop(this.turn.lock().await);
                return Ok(());
            };
            let (segment, outcome) = (this.log.segment_start(index), this.attempt(index).await);
            let Err(problem) = &outcome else {
                this.unrepaired.lock().retain(|&start| Some(start) != segment);
                return outcome;
            };
            this.unrepaired.lock().extend(segment);
            this.telemetry.metrics.failed_repairs.inc();
            match problem {
                // As final as a failed write or sync of the log itself.
                Unrepaired::Storage(error @ Error::Io { .. }) => this.telemetry.failed(error),
                _ => tracing::error!("{problem}"),
            }
            outcome
        });
        attempt.await.unwrap_or(Err(Error::Closed.into()))
    }

    /// The index can only be rebuilt by applying the log again, which takes a fresh start.
    pub async fn rebuild_index(&self, topics: Arc<Store>, error: Error) {
        if !error.is_damage() {
            return self.telemetry.alarm.raise(error);
        }
        let cause = format!("{error}: rebuilding the index");
        match blocking(move || topics.index.discard(&error)).await {
            Ok(true) => self.telemetry.alarm.restart(cause),
            Ok(false) => tracing::error!("{cause} is not possible"),
            Err(error) => self.telemetry.alarm.raise(error),
        }
    }

    /// `None` if retention or a truncation has removed the entry.
    async fn examine(&self, index: LogIndex) -> Result<Option<Arc<SegmentReader>>, Error> {
        let log = self.log.clone();
        let segment = blocking(move || log.examine(index)).await?;
        Ok(segment.filter(|segment| segment.entries().contains(&index)).map(Arc::new))
    }

    async fn attempt(&self, index: LogIndex) -> Result<(), Unrepaired> {
        let Some(mut segment) = self.examine(index).await? else { return Ok(()) };
        let (log, examined) = (self.log.clone(), segment.clone());
        let found = blocking(move || {
            // The mapping may hold a bad page that the disk does not, and the other way round.
            examined.check_file()?;
            log.read(index..index.next(), 0)?;
            examined.read(index).map(drop)
        });
        let damage = match found.await {
            Ok(()) => return Ok(()),
            Err(error) if !error.is_damage() => return Err(error.into()),
            Err(_) if self.log.purged().is_some_and(|purged| purged.index >= index) => {
                return Ok(());
            }
            Err(damage) => damage,
        };
        if !segment.is_sealed() {
            let log = self.log.clone();
            blocking(move || log.seal()).await?;
            let Some(sealed) = self.examine(index).await? else { return Ok(()) };
            segment = sealed;
        }
        // Without a copy of this entry, there is no point in going through all the others.
        let (log, examined) = (self.log.clone(), segment.clone());
        if let Err(error) = blocking(move || own_copy(&log, &examined, index)).await {
            self.borrow(&segment, index, error).await?;
        }

        let (log, examined) = (self.log.clone(), segment.clone());
        let mut rewrite = blocking(move || log.rewrite(&examined)).await?;
        let (mut borrowed, mut fetched) = (Vec::new(), 0);
        loop {
            let (log, examined) = (self.log.clone(), segment.clone());
            let copied = blocking(move || copy(rewrite, borrowed, &log, &examined)).await?;
            let Some(Unfinished { rewrite: rest, lacking, damage }) = copied else { break };
            (rewrite, borrowed) = (rest, self.borrow(&segment, lacking, damage).await?);
            fetched += borrowed.len();
        }
        self.telemetry.metrics.repairs.inc();
        tracing::warn!(%damage, entries_from_peers = fetched, "repaired a segment");
        Ok(())
    }

    /// Gets at least the entry at `from`, from any node that has it.
    async fn borrow(
        &self,
        segment: &Arc<SegmentReader>,
        from: LogIndex,
        damage: Error,
    ) -> Result<Vec<Entry>, Unrepaired> {
        let examined = segment.clone();
        let anchor = blocking(move || examined.anchor(from)).await;
        let (index, anchor) = (anchor.index, Some(anchor.into()));
        let request =
            FetchRequest { cluster_id: self.peers.cluster_id.clone(), from: from.0, anchor };
        let (mut silent, mut is_superseded, mut snapshot) = (Vec::new(), false, Bytes::new());
        let mut roster = self.peers.roster();
        // A frozen node costs a whole timeout, and a repair makes many calls.
        let last_lender = *self.last_lender.lock();
        roster.sort_by_key(|peer| Some(peer.id) != last_lender);
        for peer in &roster {
            match seeds::answer(FETCH_TIMEOUT, peer.discovery().fetch(request.clone())).await {
                Ok(answer) if !answer.snapshot.is_empty() => snapshot = answer.snapshot,
                Ok(answer) if answer.entries.is_empty() => is_superseded |= answer.is_superseded,
                Ok(answer) => {
                    *self.last_lender.lock() = Some(peer.id);
                    return Ok(answer.entries.into_iter().map(serve::from_wire).collect());
                }
                Err(_) => silent.push(peer.name.as_str()),
            }
        }
        // The entry has expired, and this log need only begin where the other's does.
        if !snapshot.is_empty() {
            self.identity.raise_marker(version_of_snapshot(&snapshot)).await?;
            let checkpoints = self.checkpoints.clone();
            blocking(move || checkpoints.borrow(&snapshot)).await?;
            self.telemetry.alarm.restart(format!("{damage}, but retention has deleted that entry"));
            return std::future::pending().await;
        }
        if is_superseded {
            self.cut_superseded(from, index == from, &damage).await;
            return Err(Unrepaired::Waiting(damage, "the leader, which has replaced it".into()));
        }
        match silent[..] {
            // The others have yet to commit something that rules it out.
            [] if !roster.is_empty() && self.log.committed() < Some(index) => {
                Err(Unrepaired::Waiting(damage, "the next leader, which may replace it".into()))
            }
            [] => Err(Unrepaired::NoCopy(damage)),
            _ => Err(Unrepaired::Waiting(damage, crate::types::format::listed(&silent))),
        }
    }

    /// The anchor was never committed, and never can be. A running Raft will cut it by itself.
    ///
    /// If entries before it must go too, they may have been committed with this node's help.
    /// Without them it is no longer that node, and must rejoin under a new id.
    async fn cut_superseded(&self, from: LogIndex, is_anchor: bool, damage: &Error) {
        if self.raft_runs.load(Ordering::Relaxed)
            || (is_anchor && self.log.committed() >= Some(from))
        {
            return;
        }
        let (log, file) = (self.log.clone(), self.identity.clone());
        let cut = blocking(move || {
            // The log must end with an entry whose id is known.
            let is_unknown =
                |index: &u64| log.id_of(LogIndex(*index)).is_err_and(|it| it.is_damage());
            let earlier = (0..from.0).rev().take_while(is_unknown).last().map(LogIndex);
            if !is_anchor || earlier.is_some() {
                let mut own = file.get();
                identity::renew(&mut own);
                file.store(own)?;
            }
            anyhow::Ok(log.truncate(earlier.unwrap_or(from))?)
        });
        match cut.await {
            Ok(()) => self
                .telemetry
                .alarm
                .restart(format!("{damage}, but the cluster has replaced that part of the log")),
            Err(error) => self.telemetry.alarm.raise(format!("{error:#}")),
        }
        std::future::pending().await
    }
}

/// A rewrite that has come to an entry which is bad here.
struct Unfinished {
    rewrite: Rewrite,
    lacking: LogIndex,
    damage: Error,
}

/// Adds what was borrowed, and then the segment's own entries for as long as they are good.
fn copy(
    mut rewrite: Rewrite,
    borrowed: Vec<Entry>,
    log: &CommitLog,
    segment: &SegmentReader,
) -> Result<Option<Unfinished>, Error> {
    borrowed.iter().try_for_each(|entry| rewrite.add(entry))?;
    while let Some(index) = rewrite.wanted() {
        match own_copy(log, segment, index) {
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
/// cached pages outlive a bad sector, and a mapping outlives the file's name.
fn own_copy(log: &CommitLog, segment: &SegmentReader, index: LogIndex) -> Result<Entry, Error> {
    match segment.read(index) {
        Err(damage) if damage.is_damage() => {
            let kept = good_or_none(log.read(index..index.next(), 0))?;
            kept.and_then(|mut entries| entries.pop()).ok_or(damage)
        }
        read => read,
    }
}
