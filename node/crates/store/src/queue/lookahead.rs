//! Finds the next record of a blocked key.
//!
//! The state knows only the range in which a key's records wait. So the leader remembers the first
//! few offsets of each key as a cursor passes them. When those are used up the leader reads the
//! range again, for many keys in one pass. None of this is stored: a new leader just reads.
//!
//! A key's records lie among those of all the other keys. A search for ten keys of ten thousand reads about as
//! much as a search for all would. So once searches have read enough to pay for it, one *refills* every key that
//! is running out of offsets, and a backlog is read a few times in all, however many keys it has.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use raftlog_core::{Offset, PartitionId};
use raftlog_state::Partition;
use raftlog_state::size::Size;
use raftlog_state::stored::SubscriptionSettings;
use raftlog_state::subscriptions::{Blocked, OrderKey, Subscription};

use crate::queue::records::{Interest, RecordReader, SCAN_BYTES, is_redrive};
use crate::unreadable::Unreadable;

const OFFSETS_PER_KEY: Size = Size::new("look-ahead", 8, 1);
/// Going through one blocked key takes about as long as reading so many bytes.
const BYTES_PER_KEY: usize = 64;

/// All the records of one key from `start` up to `end`. That is a fact about the log, so it stays true
/// whatever becomes of the choice that found it out.
struct KnownOffsets {
    start: Offset,
    end: Offset,
    offsets: VecDeque<Offset>,
}

impl KnownOffsets {
    fn nothing_from(start: Offset) -> Self {
        Self { start, end: start, offsets: VecDeque::new() }
    }

    /// The key has a record at `offset`, and none before that from `clear_from` on. Returns whether that is
    /// the next record after those that are known.
    fn add(&mut self, clear_from: Offset, offset: Offset) -> bool {
        let is_next = (clear_from..=offset).contains(&self.end);
        if is_next && self.offsets.len() < OFFSETS_PER_KEY.get() {
            self.offsets.push_back(offset);
            self.end = offset.plus(1);
        }
        is_next
    }
}

pub(super) enum Next {
    At(Offset),
    /// The next record is not before this offset.
    SearchFrom(Offset),
    /// All the key's records have been removed.
    Nowhere,
}

#[derive(Default)]
pub struct Lookahead {
    keys: BTreeMap<(OrderKey, PartitionId), KnownOffsets>,
    settings: Arc<SubscriptionSettings>,
    /// What searches have read since the last refill.
    searched_bytes: usize,
}

impl Lookahead {
    /// Forgets what is of no more use.
    pub(super) fn follow(&mut self, subscription: &Subscription) {
        if !Arc::ptr_eq(&self.settings, &subscription.settings) {
            *self = Self { settings: subscription.settings.clone(), ..Self::default() };
        } else if self.keys.len() > 2 * subscription.blocked().len() {
            self.keys.retain(|key, _| subscription.blocked().contains_key(key));
        }
    }

    /// A cursor has passed a key's record at `offset`. The last that waited until then is at `after`.
    pub(super) fn pass(
        &mut self,
        key: OrderKey,
        partition: PartitionId,
        after: Option<Offset>,
        offset: Offset,
    ) {
        if after.is_none() {
            self.keys.insert((key, partition), KnownOffsets::nothing_from(offset));
        }
        if let Some(known) = self.keys.get_mut(&(key, partition)) {
            known.add(after.map_or(offset, |last| last.plus(1)), offset);
        }
    }

    /// What is known of the key's records that still wait.
    fn known(&mut self, key: OrderKey, partition: &Partition, blocked: &Blocked) -> &KnownOffsets {
        let from = blocked.from.max(partition.first);
        let entry = self.keys.entry((key, partition.id));
        let known = entry.or_insert_with(|| KnownOffsets::nothing_from(from));
        if !(known.start..=known.end).contains(&from) {
            *known = KnownOffsets::nothing_from(from);
        }
        known.start = from;
        known.offsets.retain(|&offset| offset >= from);
        known
    }

    pub(super) fn next(&mut self, key: OrderKey, partition: &Partition, blocked: &Blocked) -> Next {
        let known = self.known(key, partition, blocked);
        match known.offsets.front() {
            Some(&offset) if offset <= blocked.last => Next::At(offset),
            None if known.end <= blocked.last => Next::SearchFrom(known.end),
            _ => Next::Nowhere,
        }
    }

    /// The record that [`Self::next`] has named is no longer in the log.
    pub(super) fn forget_next(&mut self, key: OrderKey, partition: PartitionId) {
        self.keys.entry((key, partition)).and_modify(|known| _ = known.offsets.pop_front());
    }

    /// Searches for the next record of each key, from the offset that comes with it, until the
    /// reader has read `until_bytes`.
    pub(super) fn search(
        &mut self,
        reader: &mut RecordReader<'_>,
        subscription: &Subscription,
        partition: &Partition,
        wanted: BTreeSet<(Offset, OrderKey)>,
        until_bytes: usize,
    ) -> Result<(), Unreadable> {
        let read_before = reader.read_bytes;
        self.read_for(reader, subscription, partition, wanted, until_bytes)?;
        self.searched_bytes += reader.read_bytes - read_before;
        if self.searched_bytes < BYTES_PER_KEY * subscription.blocked().len() {
            return Ok(());
        }
        self.searched_bytes = 0;
        let running_out = self.running_out(subscription, partition);
        self.read_for(
            reader,
            subscription,
            partition,
            running_out,
            reader.read_bytes + SCAN_BYTES.get(),
        )
    }

    /// The partition's keys that have room for many more offsets, each with where those begin.
    fn running_out(
        &mut self,
        subscription: &Subscription,
        partition: &Partition,
    ) -> BTreeSet<(Offset, OrderKey)> {
        let mut running_out = BTreeSet::new();
        for (&(key, _), blocked) in
            subscription.blocked().iter().filter(|((_, id), _)| *id == partition.id)
        {
            let known = self.known(key, partition, blocked);
            if 2 * known.offsets.len() < OFFSETS_PER_KEY.get() && known.end <= blocked.last {
                running_out.insert((known.end, key));
            }
        }
        running_out
    }

    fn read_for(
        &mut self,
        reader: &mut RecordReader<'_>,
        subscription: &Subscription,
        partition: &Partition,
        mut wanted: BTreeSet<(Offset, OrderKey)>,
        until_bytes: usize,
    ) -> Result<(), Unreadable> {
        let is_redrive = is_redrive(subscription, partition.id);
        let last_of = |key| {
            let blocked = subscription.blocked().get(&(key, partition.id));
            blocked.map_or(Offset(0), |blocked| blocked.last)
        };
        while let Some(&(start, _)) = wanted.first() {
            // One pass goes on for as long as some key's search is under way.
            let mut position = start;
            let mut sought = BTreeSet::new();
            let mut is_cut_short;
            loop {
                let Some(range) = reader.range(partition, position)? else { return Ok(()) };
                while let Some(&(_, key)) = wanted.first().filter(|(from, _)| *from < range.end) {
                    wanted.pop_first();
                    sought.insert((last_of(key), key));
                }
                for record in range.records_from(position) {
                    let interest = Interest::of(subscription, is_redrive, range.entry, record)?;
                    if let Some(key) = interest.key()
                        && let Some(known) = self.keys.get_mut(&(key, partition.id))
                        && known.add(start, record.offset)
                    {
                        sought.remove(&(last_of(key), key));
                    }
                }
                position = range.end;
                is_cut_short = reader.read_bytes >= until_bytes;
                if is_cut_short || sought.last().is_none_or(|(last, _)| *last < position) {
                    break;
                }
            }
            for (_, key) in sought {
                if let Some(known) = self.keys.get_mut(&(key, partition.id)) {
                    known.end = known.end.max(position);
                }
            }
            if is_cut_short {
                break;
            }
        }
        Ok(())
    }
}
