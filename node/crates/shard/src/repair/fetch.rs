//! Asks the other nodes for entries, and decides what to do if none has them.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use bytes::Bytes;
use raftlog_core::{Entry, Error, LogIndex, SegmentReader};
use raftlog_runtime::exit::Exit;
use raftlog_runtime::format::listed;
use raftlog_state::version::Version;
use raftlog_store::Storage;
use raftlog_store::snapshot::version_of_snapshot;

use crate::peer_api::{self, FetchRequest, FetchResponse};
use crate::repair::{Repairer, Unrepaired};

/// After a power cut in the async mode, the others get this long to replace an entry that they lost.
const REPLACEMENT_TIMEOUT: Duration = Duration::from_secs(30);

/// What the other nodes said, when none of them had the entry.
#[derive(Default)]
pub(super) struct Answers {
    pub asked: usize,
    /// The names of the nodes that gave no usable answer.
    pub silent: Vec<String>,
    /// Some node has committed something that rules the anchor out.
    pub is_superseded: bool,
    /// From a node whose retention has deleted the entry.
    pub snapshot: Option<(Bytes, Version)>,
}

/// What this node knows of the entry that it lacks.
#[derive(Clone, Copy)]
pub(super) struct MissingEntry {
    pub index: LogIndex,
    /// `index` itself, unless the entry's id is lost too.
    pub anchor: LogIndex,
    pub committed: Option<LogIndex>,
    /// In the async flush mode, a majority may have lost the entry although it was committed.
    pub has_been_async: bool,
    pub since_opening: Duration,
    pub raft_runs: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum RepairPlan {
    /// The entry has expired, so this log need only begin where the other node's does.
    InstallSnapshot(Bytes, Version),
    /// The anchor was never committed, and never can be. Or else the async mode has lost it.
    Truncate,
    WaitFor(String),
    NoCopy,
}

/// What to do about an entry that no node has sent.
pub(super) fn decide(missing: MissingEntry, answers: Answers) -> RepairPlan {
    let is_anchor_committed = missing.committed >= Some(missing.anchor);
    let may_be_lost = is_anchor_committed && missing.has_been_async && !missing.raft_runs;
    let may_be_replaced =
        !is_anchor_committed || (may_be_lost && missing.since_opening < REPLACEMENT_TIMEOUT);
    if let Some((snapshot, version)) = answers.snapshot {
        RepairPlan::InstallSnapshot(snapshot, version)
    } else if may_be_lost && !answers.silent.is_empty() {
        // The node that rules it out may itself be the one that holds lost entries.
        RepairPlan::WaitFor(listed(&answers.silent))
    } else if may_be_lost && answers.is_superseded {
        RepairPlan::Truncate
    } else if answers.is_superseded {
        // A running Raft truncates the log by itself.
        if missing.raft_runs || (missing.anchor == missing.index && is_anchor_committed) {
            return RepairPlan::WaitFor("the leader, which has replaced it".to_owned());
        }
        RepairPlan::Truncate
    } else if !answers.silent.is_empty() {
        RepairPlan::WaitFor(listed(&answers.silent))
    } else if answers.asked > 0 && may_be_replaced {
        // The others have yet to commit something that rules the anchor out.
        RepairPlan::WaitFor("the next leader, which may replace it".to_owned())
    } else {
        RepairPlan::NoCopy
    }
}

impl Repairer {
    /// Gets at least the entry at `from`, from any node that has it.
    pub(super) async fn fetch_entries(
        &self,
        segment: &Arc<SegmentReader>,
        from: LogIndex,
        damage: Error,
    ) -> Result<Vec<Entry>, Unrepaired> {
        let storage = &self.storage;
        let segment = segment.clone();
        let anchor = storage.env.blocking(move || segment.anchor(from)).await;
        let request = FetchRequest {
            cluster_id: self.peers.cluster_id.to_string(),
            from: from.0,
            anchor: Some(anchor.into()),
        };
        let answers = match self.ask_each_peer(&request).await {
            Ok(entries) => return Ok(entries),
            Err(answers) => answers,
        };
        let missing = MissingEntry {
            index: from,
            anchor: anchor.index,
            committed: storage.log.committed(),
            has_been_async: storage.flush_mode.has_been_async(),
            since_opening: self.opened_at.elapsed(),
            raft_runs: self.raft_runs.load(Ordering::Relaxed),
        };
        let why_it_is_not_needed = match decide(missing, answers) {
            RepairPlan::WaitFor(whom) => return Err(Unrepaired::Waiting(damage, whom)),
            RepairPlan::NoCopy => return Err(Unrepaired::NoCopy(damage)),
            RepairPlan::InstallSnapshot(snapshot, version) => {
                self.store_fetched_snapshot(snapshot, version).await?;
                "retention has deleted that entry"
            }
            RepairPlan::Truncate => {
                storage.write(move |storage| truncate(storage, missing)).await?;
                "the cluster has replaced that part of the log"
            }
        };
        storage.exit.raise(Exit::Reopen(format!("{damage}, but {why_it_is_not_needed}")));
        Err(Unrepaired::Reopening(damage))
    }

    /// Keeps another node's snapshot, for the next opening to install.
    pub(super) async fn store_fetched_snapshot(
        &self,
        snapshot: Bytes,
        version: Version,
    ) -> Result<(), Error> {
        self.storage.store_marker(version).await?;
        self.storage.write(move |storage| storage.checkpoints.store_fetched(&snapshot)).await
    }

    /// Returns the entries of the first node that has any, or else what all the nodes said.
    pub(super) async fn ask_each_peer(
        &self,
        request: &FetchRequest,
    ) -> Result<Vec<Entry>, Answers> {
        let mut roster = self.peers.roster();
        // A frozen node costs a whole timeout, and a repair makes many calls.
        let last_source = *self.last_source.lock();
        roster.sort_by_key(|peer| Some(peer.id) != last_source);

        let mut answers = Answers { asked: roster.len(), ..Answers::default() };
        for peer in &roster {
            match peer.fetch(request.clone()).await.and_then(parse) {
                Some(Answer::Entries(entries)) => {
                    *self.last_source.lock() = Some(peer.id);
                    return Ok(entries);
                }
                Some(Answer::Expired(snapshot, version)) => {
                    answers.snapshot = Some((snapshot, version))
                }
                Some(Answer::NoCopy { is_superseded }) => answers.is_superseded |= is_superseded,
                None => answers.silent.push(peer.name.clone()),
            }
        }
        Err(answers)
    }
}

enum Answer {
    Entries(Vec<Entry>),
    Expired(Bytes, Version),
    NoCopy { is_superseded: bool },
}

/// `None` if the response is malformed.
fn parse(FetchResponse { entries, is_superseded, snapshot }: FetchResponse) -> Option<Answer> {
    if !snapshot.is_empty() {
        let version = version_of_snapshot(&snapshot).ok()?;
        Some(Answer::Expired(snapshot, version))
    } else if entries.is_empty() {
        Some(Answer::NoCopy { is_superseded })
    } else {
        let entry = |peer_api::Entry { id, body }| Some(Entry { id: id?.into(), body });
        entries.into_iter().map(entry).collect::<Option<_>>().map(Answer::Entries)
    }
}

/// Cuts the log before the missing entry. Blocks.
///
/// If entries before the anchor must go too, they may have been committed with this node's help.
/// Without them this node no longer keeps the promises of its node id, so it takes a new id first.
fn truncate(storage: &Storage, missing: MissingEntry) -> Result<(), Error> {
    // The log must end with an entry whose id is known.
    let has_lost_its_id =
        |index: &LogIndex| storage.log.id_of(*index).is_err_and(|error| error.is_damage());
    let earlier = (0..missing.index.0).rev().map(LogIndex).take_while(has_lost_its_id).last();
    let from = earlier.unwrap_or(missing.index);
    if from != missing.anchor {
        storage.identity.renew(&storage.env)?;
    }
    if missing.has_been_async {
        storage.log.forget_committed();
    }
    storage.log.truncate(from)
}
