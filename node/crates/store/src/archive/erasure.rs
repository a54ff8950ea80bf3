//! Finds the files that may hold an erased record, by their keys alone.

use std::sync::Arc;

use raftlog_core::Offset;
use raftlog_state::stored::ArchiveFile;
use raftlog_state::{Partition, ShardState};

use crate::Store;
use crate::archive::Task;
use crate::unreadable::Unreadable;

/// Adds the tasks that clear a partition's files of all that `state` hides. A file that cannot be read keeps no other
/// from being cleared, and its trouble is returned. Blocks.
pub fn add_tasks(
    store: &Store,
    state: &ShardState,
    partition: &Partition,
    tasks: &mut impl Extend<Task>,
) -> Result<(), Unreadable> {
    let erased = state.erased_in(&partition.topic);
    let is_older = |file: &&Arc<ArchiveFile>| erased.may_hide_in(file.built_at());
    let files = Vec::from_iter(state.archive.files_of(partition.id).filter(is_older).cloned());
    let Some(oldest) = files.iter().map(|file| file.built_at()).min() else {
        return Ok(());
    };
    let hashes = erased.index_hashes_in(oldest);
    let mut outcome = Ok(());
    for (slot, file) in files.iter().enumerate() {
        let mut has_key = hashes.is_none();
        if let Some(hashes) = &hashes {
            // A file that has been replaced meanwhile was cleared by that.
            let visited =
                store.visit_keys_in_file(file, &files[slot + 1..], hashes, |_: Offset| {
                    has_key = true
                });
            outcome = outcome.and(visited.map(drop));
        }
        tasks.extend(has_key.then(|| Task::rewrite(file)));
    }
    outcome
}
