//! Finds what a rescued log lacks.
//!
//! A node that was catching up may have a snapshot without the moves that let the others purge up to
//! it. The records that those moves held are then lost with the other nodes.

use std::ops::Range;

use anyhow::Result;
use raftlog_core::{Entry, LogIndex, Offset, PartitionId};
use raftlog_state::ShardState;
use raftlog_state::stored::Checkpoint;

use crate::checkpoints::next_entry;
use crate::replay::Replay;

pub struct Shortfall {
    start: LogIndex,
    /// Each partition's end in the snapshot.
    ends: Vec<(PartitionId, Offset)>,
    replay: Replay,
}

impl Shortfall {
    pub fn after(snapshot: Checkpoint) -> Self {
        let start = next_entry(&snapshot);
        let replay = Replay::after(snapshot);
        let ends = replay
            .state
            .topics
            .partitions()
            .map(|partition| (partition.id, partition.end))
            .collect();
        Self { start, ends, replay }
    }

    /// Whether the entries so far leave any of the snapshot's records unaccounted for.
    pub fn is_open(&self) -> bool {
        self.state().live_start() < self.start
    }

    /// Takes the log's entries in order.
    pub fn add(&mut self, entry: &Entry) -> Result<()> {
        self.replay.add(entry)
    }

    /// The state after the entries so far.
    pub fn state(&self) -> &ShardState {
        &self.replay.state
    }

    /// The retained offsets among which records may be missing.
    pub fn offsets(&self) -> Vec<(String, Range<Offset>)> {
        let retained = |&(id, end): &(PartitionId, Offset)| {
            let partition =
                self.state().topics.get(id).filter(|partition| partition.first < end)?;
            Some((partition.name.to_string(), partition.first..end))
        };
        self.ends.iter().filter(|_| self.is_open()).filter_map(retained).collect()
    }
}
