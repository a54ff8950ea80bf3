//! Gives another node entries for its repair.

use raftlog_core::{CommitLog, Entry, EntryId, LogIndex, Result};

use super::Repairer;
use crate::types::pb::peer::{self, FetchRequest, FetchResponse};

const CHUNK_BYTES: usize = 1 << 20;

impl Repairer {
    /// Blocks.
    pub fn lend(&self, request: &FetchRequest) -> anyhow::Result<FetchResponse> {
        if self.log.purged().is_none_or(|purged| purged.index.0 < request.from) {
            return Ok(lend(&self.log, request)?);
        }
        let snapshot = self.checkpoints.snapshot()?.unwrap_or_default();
        Ok(FetchResponse { snapshot, ..FetchResponse::default() })
    }
}

fn lend(log: &CommitLog, request: &FetchRequest) -> Result<FetchResponse> {
    let anchor = EntryId::from(request.anchor.unwrap_or_default());
    // The anchor is checked before and after, in case this log is cut in between.
    let has_anchor_before = id_at(log, anchor.index)? == Some(anchor);
    let from = LogIndex(request.from);
    let read = |end| good_or_none(log.read(from..end, CHUNK_BYTES));
    let entries = match read(anchor.index.next())? {
        Some(entries) => entries,
        // A later one is damaged here.
        None => read(from.next())?.unwrap_or_default(),
    };
    let committed = log.committed().map(|index| id_at(log, index)).transpose()?.flatten();
    let own = id_at(log, anchor.index)?;
    if has_anchor_before
        && own == Some(anchor)
        && entries.first().is_some_and(|it| it.id.index == from)
    {
        return Ok(FetchResponse {
            entries: entries.into_iter().map(to_wire).collect(),
            ..FetchResponse::default()
        });
    }

    // This log has every committed entry up to its own commit, and later ones are of later leaders.
    let lacks_anchor =
        own.map_or(log.last().is_none_or(|last| last.index < anchor.index), |it| it != anchor);
    let rules_it_out = |committed: EntryId| {
        committed.index >= anchor.index
            || (committed.term, committed.leader) > (anchor.term, anchor.leader)
    };
    let is_superseded = lacks_anchor && committed.is_some_and(rules_it_out);
    Ok(FetchResponse { is_superseded, ..FetchResponse::default() })
}

/// `None` if the entry is absent, or its header is damaged.
fn id_at(log: &CommitLog, index: LogIndex) -> Result<Option<EntryId>> {
    Ok(good_or_none(log.id_of(index))?.flatten())
}

pub(super) fn good_or_none<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.is_damage() => Ok(None),
        other => other.map(Some),
    }
}

fn to_wire(Entry { id, body }: Entry) -> peer::Entry {
    peer::Entry { id: Some(id.into()), body }
}

pub fn from_wire(peer::Entry { id, body }: peer::Entry) -> Entry {
    Entry { id: id.unwrap_or_default().into(), body }
}
