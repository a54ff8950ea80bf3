//! Works out a state without a running node, for the commands that check a folder or a backup.

use anyhow::Result;
use prost::Message;
use raftlog_core::{DataDir, Entry, EntryId, Error, LogIndex, SegmentReader};
use raftlog_state::ShardState;
use raftlog_state::entry::command::Command;
use raftlog_state::entry::kind::{BLANK, MEMBERSHIP};
use raftlog_state::stored::{ArchiveFile, Checkpoint};

use crate::checkpoints::{Checkpoints, next_entry};

pub struct Replay {
    pub state: ShardState,
    /// The first entry that the state does not cover.
    next: LogIndex,
}

impl Replay {
    pub fn after(checkpoint: Checkpoint) -> Self {
        let next = next_entry(&checkpoint);
        Self { state: ShardState::from_stored(checkpoint.state.unwrap_or_default()), next }
    }

    /// Replays a stopped node's log from its newest sound checkpoint, up to the first entry that cannot
    /// be read. Without a sound checkpoint or snapshot, it starts from nothing. It changes nothing. Blocks.
    pub fn of_folder(root: &DataDir, segments: &[SegmentReader]) -> Result<Self> {
        let mut replay = Self::after(newest_start(root, segments)?);
        while let Some(entry) = sound_entry(segments, replay.next)? {
            replay.add(&entry)?;
        }
        Ok(replay)
    }

    /// Whether the state is that after the last of these segments.
    pub fn covers(&self, segments: &[SegmentReader]) -> bool {
        segments.last().is_none_or(|last| *last.entries().end() < self.next)
    }

    /// Takes the log's entries in order, and ignores those that the state covers.
    pub fn add(&mut self, Entry { id, body }: &Entry) -> Result<()> {
        if id.index < self.next {
            return Ok(());
        }
        if !matches!(body.first(), Some(&(BLANK | MEMBERSHIP))) {
            self.state.apply(id.index, &Command::parse(body)?)?;
        }
        self.next = id.index.next();
        Ok(())
    }
}

/// A listed file's name, and what it holds.
pub fn describe_file(state: &ShardState, file: &ArchiveFile) -> String {
    let partition = state.topics.get(file.partition()).map_or("", |partition| &partition.name);
    let last = file.end_offset - 1;
    format!(
        "{}, which holds offsets {} to {last} of topic {partition:?}",
        file.id(),
        file.first_offset
    )
}

fn newest_start(root: &DataDir, segments: &[SegmentReader]) -> Result<Checkpoint> {
    let checkpoints = Checkpoints::inspect(root);
    let snapshot = match checkpoints.snapshot() {
        Err(error) if error.downcast_ref().is_some_and(Error::is_damage) => None,
        snapshot => snapshot?,
    };
    let snapshot = Checkpoint::decode(snapshot.unwrap_or_default())?;
    let start = next_entry(&snapshot);
    for last in checkpoints.stored()?.into_iter().rev().take_while(|&last| last >= start) {
        let Some(entry) = sound_entry(segments, last)? else { continue };
        let is_of_this_log = |found: &Checkpoint| found.last.map(EntryId::from) == Some(entry.id);
        if let Some(checkpoint) = checkpoints.load(last)?.filter(is_of_this_log) {
            return Ok(checkpoint);
        }
    }
    Ok(snapshot)
}

/// `None` if no segment has the entry, or it is damaged.
fn sound_entry(segments: &[SegmentReader], index: LogIndex) -> Result<Option<Entry>> {
    let place = segments.partition_point(|segment| *segment.entries().end() < index);
    let segment = segments.get(place).filter(|segment| segment.entries().contains(&index));
    match segment.map(|segment| segment.read(index)).transpose() {
        Err(error) if error.is_damage() => Ok(None),
        entry => Ok(entry?),
    }
}
