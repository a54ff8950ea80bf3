//! Gives another node entries for its repair.

use raftlog_core::{CommitLog, Entry, EntryId, LogIndex, Result};
use raftlog_state::size::Size;

use crate::peer_api::{self, FetchResponse};
use crate::repair::{Repairer, good_or_none};

const CHUNK_BYTES: Size = Size::new("repair chunk", 1 << 20, 500);

impl Repairer {
    /// Answers with entries from `from` on, if this log has `anchor`.
    pub async fn serve_entries(
        &self,
        from: LogIndex,
        anchor: EntryId,
    ) -> anyhow::Result<FetchResponse> {
        let answer = self.storage.blocking(move |storage| {
            if storage.log.purged().is_none_or(|purged| purged.index < from) {
                return Ok(entries_up_to(&storage.log, from, anchor)?);
            }
            let snapshot = storage.checkpoints.snapshot()?.unwrap_or_default();
            Ok(FetchResponse { snapshot, ..FetchResponse::default() })
        });
        answer.await
    }
}

fn entries_up_to(log: &CommitLog, from: LogIndex, anchor: EntryId) -> Result<FetchResponse> {
    // The anchor is checked before and after, in case this log is cut in between.
    let has_anchor_before = id_at(log, anchor.index)? == Some(anchor);
    let read = |end| good_or_none(log.read(from..end, CHUNK_BYTES.get()));
    let entries = match read(anchor.index.next())? {
        Some(entries) => entries,
        // A later entry is damaged here.
        None => read(from.next())?.unwrap_or_default(),
    };
    let committed = log.committed().map(|index| id_at(log, index)).transpose()?.flatten();
    let own = id_at(log, anchor.index)?;
    let begins_as_asked = entries.first().is_some_and(|first| first.id.index == from);
    if has_anchor_before && own == Some(anchor) && begins_as_asked {
        return Ok(FetchResponse {
            entries: entries.into_iter().map(to_wire).collect(),
            ..FetchResponse::default()
        });
    }

    // This log has every committed entry up to its own commit, and later ones are of later leaders.
    let ends_before_anchor = log.last().is_none_or(|last| last.index < anchor.index);
    let lacks_anchor = own.map_or(ends_before_anchor, |own| own != anchor);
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

fn to_wire(Entry { id, body }: Entry) -> peer_api::Entry {
    peer_api::Entry { id: Some(id.into()), body }
}
