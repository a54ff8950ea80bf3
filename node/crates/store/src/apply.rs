//! Applies a committed entry: to the state, to the index, and to the readers that wait for it.
//!
//! The state decides what the entry comes to, such as which offsets a batch gets. The index follows
//! while the state is still locked. Readers are woken only once the lock is released, so they do not
//! wake just to wait for it.

use std::collections::{BTreeMap, BTreeSet};

use raftlog_core::{Batch, LogIndex, Offset, PartitionId};
use raftlog_proto::{Failure, KEY_HEADER};
use raftlog_runtime::env::Instant;
use raftlog_state::entry::append::AppendCommand;
use raftlog_state::entry::batch::RecordView;
use raftlog_state::entry::command::Command;
use raftlog_state::entry::moves::Records;
use raftlog_state::entry::transaction::Transaction;
use raftlog_state::stored::control::Kind;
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
        }
        let first_new_id = state.topics.next_partition_id();
        let applied = state.apply(entry, command)?;
        let created = state.topics.partitions_from(first_new_id);
        woken.extend(created.map(|partition| Subject::Creation(partition.name.clone())));
        match (command, &applied) {
            (
                Command::Append(append) | Command::Deliver(append),
                &Applied::New(partition, batch),
            ) => {
                if append.request.has_metadata {
                    let records = Records::of_request(batch.first, append.request.encoded());
                    self.index_batch(&state, partition, batch, records)?;
                } else {
                    self.index.add(partition, batch);
                }
                let subscribed =
                    state.subscribed_name(partition).cloned().map(Subject::Subscriptions);
                drop(state);
                // Chained and not pushed, so that an append allocates nothing here.
                let appended = subscribed.into_iter().chain([Subject::Partition(partition)]);
                self.watchers.wake(woken.into_iter().chain(appended));
                return Ok(applied);
            }
            (Command::Transaction(transaction), Applied::Parts(parts)) => {
                self.index_transaction(&state, transaction, parts, &mut woken)?;
            }
            (Command::Move(moved), Applied::Moved) => {
                for batch in moved.batches() {
                    let placement = batch.placement(entry);
                    let keys = keys_of(&state, placement.origin, batch.records())?;
                    self.index.add_moved(batch.partition, placement, keys.into_iter());
                }
            }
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
            (_, Applied::Delayed { .. }) => self.scheduled.notify_one(),
            _ => {}
        }
        if command.sets_the_clock() {
            self.clock.lock().follow(state.retention.clock_ms(), author);
        }
        drop(state);
        self.watchers.wake(woken);
        Ok(applied)
    }

    fn index_batch(
        &self,
        state: &ShardState,
        partition: PartitionId,
        batch: Batch,
        records: Records<'_>,
    ) -> Result<(), Failure> {
        let keys = keys_of(state, batch.entry, records)?;
        self.index.add(partition, batch);
        self.index.add_keys(partition, keys.into_iter());
        Ok(())
    }

    /// A transaction's batches for one partition are one batch to the index. Adds what has changed to
    /// `woken`.
    fn index_transaction(
        &self,
        state: &ShardState,
        transaction: &Transaction<'_>,
        parts: &[Applied],
        woken: &mut Vec<Subject>,
    ) -> Result<(), Failure> {
        let mut by_partition = BTreeMap::<PartitionId, (Batch, Vec<&[u8]>)>::new();
        for (AppendCommand { request, .. }, part) in transaction.batches.iter().zip(parts) {
            match *part {
                Applied::New(partition, batch) => {
                    let empty = (Batch { records: 0, ..batch }, Vec::new());
                    let (all, requests) = by_partition.entry(partition).or_insert(empty);
                    all.records += batch.records;
                    requests.push(request.encoded());
                    woken.push(Subject::Partition(partition));
                }
                Applied::Delayed { .. } => self.scheduled.notify_one(),
                _ => {}
            }
        }
        for (partition, (batch, requests)) in by_partition {
            self.index_batch(state, partition, batch, Records::of_requests(batch.first, requests))?;
            woken.extend(state.subscribed_name(partition).cloned().map(Subject::Subscriptions));
        }
        // An acknowledgement may free a key.
        let ids = BTreeSet::from_iter(transaction.effects.acks.iter().map(|ack| ack.subscription));
        woken.extend(subjects_of_subscriptions(state, ids.into_iter()));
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

/// The keys by which the records of a batch can be looked up. `origin` gave the batch its offsets.
fn keys_of<'a>(
    state: &ShardState,
    origin: LogIndex,
    records: Records<'a>,
) -> Result<Vec<(Offset, &'a [u8])>, Failure> {
    let has_system_headers = state.has_system_headers(origin);
    let mut keys = Vec::new();
    for (offset, record) in records {
        let view = RecordView::parse(record, |name, value| {
            if has_system_headers && name == KEY_HEADER && !value.is_empty() {
                keys.push((offset, value));
            }
        })?;
        if !view.key.is_empty() {
            keys.push((offset, view.key));
        }
    }
    Ok(keys)
}
