//! Applies a committed entry: to the state, to the index, and to the readers that wait for it.
//!
//! The state decides what the entry comes to, such as which offsets a batch gets. The index follows
//! while the state is still locked. Readers are woken only once the lock is released, so they do not
//! wake just to wait for it.

use std::collections::{BTreeMap, BTreeSet};
use std::slice;
use std::sync::atomic::Ordering;

use raftlog_core::{Batch, KeyHash, LogIndex, Offset, PartitionId};
use raftlog_proto::{Failure, KEY_HEADER};
use raftlog_runtime::env::Instant;
use raftlog_state::entry::append::AppendCommand;
use raftlog_state::entry::batch::BatchView;
use raftlog_state::entry::command::Command;
use raftlog_state::entry::moves::Move;
use raftlog_state::entry::records::Records;
use raftlog_state::entry::request::RecordView;
use raftlog_state::stored::control::Kind;
use raftlog_state::stored::topic_change;
use raftlog_state::{Applied, ShardState};

use crate::Store;
use crate::clock::Author;
use crate::watchers::Subject;

impl Store {
    /// Fails on a record that does not parse, after which the store must not be used.
    pub fn apply(
        &self,
        entry: LogIndex,
        command: &Command<'_>,
        author: Author,
    ) -> Result<Applied, Failure> {
        let mut state = self.state();
        let mut woken = Vec::new();
        if let Command::Control(Kind::ChangeTopic(change)) = command {
            // The topic's readers may have to be told that it is gone.
            let partitions = state.partitions_named(&change.name);
            woken.extend(partitions.map(|partition| Subject::Partition(partition.id)));
            woken.push(Subject::Subscriptions(change.name.as_str().into()));
            if matches!(change.kind, Some(topic_change::Kind::Delete(_))) {
                self.deleted.notify_one();
            }
        }
        let first_new_id = state.topics.next_partition_id();
        let archive_before = state.archive.progress();
        let applied = state.apply(entry, command)?;
        self.last_entry.store(entry.0, Ordering::Relaxed);
        if state.archive.progress() != archive_before {
            self.archive_changed.notify_one();
        }
        let created = state.topics.partitions_from(first_new_id);
        woken.extend(created.map(|partition| Subject::Creation(partition.name.clone())));
        match (command, &applied) {
            (Command::Batches(body), Applied::Each(parts) | Applied::Parts(parts)) => {
                self.index_batches(&body.batches, parts);
            }
            (Command::Append(append) | Command::Deliver(append), part) => {
                self.index_bare(&state, slice::from_ref(append), slice::from_ref(part))?;
            }
            (Command::Transaction(transaction), Applied::Parts(parts)) => {
                self.index_bare(&state, &transaction.batches, parts)?;
            }
            (Command::Move(moved), Applied::Moved) => self.index_move(&state, entry, moved)?,
            (Command::Control(Kind::ChangeSubscription(change)), _) => {
                woken.push(Subject::Subscriptions(change.topic.as_str().into()))
            }
            (Command::Control(Kind::Tick(_)), _) => *self.ticked_at.lock() = Instant::now(),
            (Command::Control(Kind::DropUnsettled(removed)), _) => {
                let ids = removed.subscriptions.iter().map(|removed| removed.subscription);
                woken.extend(subjects_of_subscriptions(&state, ids));
            }
            (Command::Control(Kind::RaiseVersion(_) | Kind::Upgrade(_)), _) => {
                self.active_version.raise_to(state.version());
            }
            _ => {}
        }
        for part in applied.parts() {
            match *part {
                Applied::New(partition, _)
                    if woken.last() != Some(&Subject::Partition(partition)) =>
                {
                    woken.extend(
                        state.subscribed_name(partition).cloned().map(Subject::Subscriptions),
                    );
                    woken.push(Subject::Partition(partition));
                }
                Applied::Delayed { .. } => self.scheduled.notify_one(),
                _ => {}
            }
        }
        if let Some(effects) = command.effects() {
            // An acknowledgement may free a key.
            let ids = BTreeSet::from_iter(effects.acks.iter().map(|ack| ack.subscription));
            woken.extend(subjects_of_subscriptions(&state, ids.into_iter()));
        }
        if command.sets_the_clock() {
            self.clock.lock().follow(state.retention.clock_ms(), author);
        }
        drop(state);
        self.watchers.wake(woken);
        Ok(applied)
    }

    /// `parts` has what each of the batches came to.
    fn index_batches(&self, batches: &[BatchView<'_>], parts: &[Applied]) {
        for (view, part) in batches.iter().zip(parts) {
            if let Applied::New(partition, batch) = *part {
                self.index.add(partition, view.placement(batch));
                self.index.add_keys(partition, view.summary().keys(batch.first));
            }
        }
    }

    /// The same for batches with no headers. Those of one partition are one batch to the index.
    fn index_bare(
        &self,
        state: &ShardState,
        commands: &[AppendCommand<'_>],
        parts: &[Applied],
    ) -> Result<(), Failure> {
        let mut by_partition = BTreeMap::<PartitionId, Batch>::new();
        for (AppendCommand { request, .. }, part) in commands.iter().zip(parts) {
            let Applied::New(partition, batch) = *part else { continue };
            by_partition
                .entry(partition)
                .and_modify(|all| all.records += batch.records)
                .or_insert(batch);
            if request.has_metadata {
                let keys =
                    keys_of(state, batch.entry, Records::of(batch.first, request.encoded()))?;
                self.index.add_keys(partition, keys.into_iter());
            }
        }
        for (partition, batch) in by_partition {
            self.index.add(partition, batch.into());
        }
        Ok(())
    }

    fn index_move(
        &self,
        state: &ShardState,
        entry: LogIndex,
        moved: &Move<'_>,
    ) -> Result<(), Failure> {
        for view in &moved.batches {
            let origin = view.header.origin.unwrap_or_default();
            let placement = view.moved_placement(&origin, entry);
            let keys = view.summary().keys(placement.batch.first);
            self.index.add_moved(PartitionId(origin.partition), placement, keys);
        }
        for batch in moved.bare_batches() {
            let placement = batch.placement(entry);
            let keys = keys_of(state, placement.origin, batch.records())?;
            self.index.add_moved(batch.partition, placement, keys.into_iter());
        }
        Ok(())
    }
}

fn subjects_of_subscriptions(
    state: &ShardState,
    ids: impl Iterator<Item = u32>,
) -> impl Iterator<Item = Subject> {
    let subscriptions = ids.filter_map(|id| state.subscriptions.get(id));
    subscriptions.map(|subscription| Subject::Subscriptions(subscription.topic.clone()))
}

/// The keys by which the records of a batch with no header can be looked up. `origin` gave the batch its offsets.
fn keys_of(
    state: &ShardState,
    origin: LogIndex,
    records: Records<'_>,
) -> Result<Vec<(Offset, KeyHash)>, Failure> {
    let has_system_headers = state.has_system_headers(origin);
    let mut keys = Vec::new();
    for (offset, record) in records {
        let view = RecordView::parse(record, |name, value| {
            if has_system_headers && name == KEY_HEADER && !value.is_empty() {
                keys.push((offset, KeyHash::of(value)));
            }
        })?;
        if !view.key.is_empty() {
            keys.push((offset, KeyHash::of(view.key)));
        }
    }
    Ok(keys)
}
