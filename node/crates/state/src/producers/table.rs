//! The table of producers, and how it makes room.
//!
//! A producer is known once in each topic, by the hash of its id, and has a *window* of batches in each
//! partition that it has appended to. Under pressure the table gives up, in this order:
//!
//! 1. The oldest batches of any window, though never a window's latest.
//! 2. Whole producers, from the topic that has the most windows, so that a busy topic does not cost a
//!    quiet one its producers. The made-up id that has been idle longest goes first, and a name that a
//!    user chose goes last.
//! 3. Nothing more, once the hashes of forgotten names are at their limit too. A new producer is refused.
//!
//! Every choice goes by the order of the log, so all replicas forget alike.

use std::collections::{BTreeSet, VecDeque};
use std::ops::RangeInclusive;
use std::sync::Arc;

use imbl::{OrdMap, OrdSet};
use raftlog_core::{LogIndex, PartitionId};
use twox_hash::XxHash3_64;

use crate::entry::Place;
use crate::entry::request::ProducerView;
use crate::outcome::Refusal;
use crate::producers::forgotten::Forgotten;
use crate::producers::ids::{ChosenIds, IdHash, hash_id, issued_ms};
use crate::producers::{BATCHES_EACH, Producer, ProducerCounts, place_of};
use crate::size::Size;
use crate::stored::{self, Limits, RememberedBatch};
use crate::topics::{Partition, TopicId, Topics};

/// Made-up ids go first only while they have one part in so many of a topic's windows. Otherwise old
/// names would leave room for no made-up id at all.
const MIN_MADE_UP_SHARE: u64 = 4;
/// While the largest topic can forget nobody, the others may pass the limit by one part in so many.
const SLACK_SHARE: u64 = 8;
/// The limit on forgotten names comes to so many chunks of them.
const CHUNKS: u64 = 128;
/// So many windows of deleted topics are freed by one entry, so that no entry takes long to apply.
const SWEPT_AT_ONCE: Size = Size::new("swept producers", 20_000, 1);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct WindowKey {
    topic: TopicId,
    id_hash: IdHash,
    partition: PartitionId,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    MadeUp,
    Chosen,
}

/// One producer in one topic.
#[derive(Clone, Copy)]
struct Known {
    issued_ms: Option<i64>,
    /// The producer may have been forgotten at any earlier epoch.
    first_epoch: u32,
    /// Its latest batch in any partition.
    latest: Place,
}

impl Known {
    fn kind(&self) -> Kind {
        if self.issued_ms.is_some() { Kind::MadeUp } else { Kind::Chosen }
    }
}

#[derive(Clone, Default)]
struct TopicUsage {
    windows: u64,
    made_up_windows: u64,
    forgotten: Forgotten,
}

#[derive(Clone, Default)]
pub(crate) struct Table {
    windows: OrdMap<WindowKey, Producer>,
    known: OrdMap<(TopicId, IdHash), Known>,
    chosen_ids: ChosenIds,
    usage: OrdMap<TopicId, TopicUsage>,
    /// The deleted topics that still have producers here.
    deleted: OrdSet<TopicId>,

    // The rest follows from the fields above.
    by_latest_batch: OrdMap<(TopicId, Kind, Place), IdHash>,
    /// Every batch but each window's latest.
    earlier_batches: OrdMap<Place, WindowKey>,
    by_window_count: OrdSet<(u64, TopicId)>,
    /// The topics that have hashes of forgotten names, and how many they have together.
    with_hashes: OrdSet<TopicId>,
    hashes: u64,
    /// Each topic's latest time of issue of a forgotten id.
    floors: OrdSet<(i64, TopicId)>,
}

/// What a forgotten producer leaves. A Kafka producer may go on at a later epoch.
fn hash_at_epoch(id_hash: IdHash, epoch: u32) -> u64 {
    XxHash3_64::oneshot_with_seed(epoch.into(), &id_hash.to_le_bytes())
}

fn producers_of(topic: TopicId) -> RangeInclusive<(TopicId, IdHash)> {
    (topic, 0)..=(topic, IdHash::MAX)
}

fn windows_of(topic: TopicId, id_hash: IdHash) -> RangeInclusive<WindowKey> {
    let key = |partition| WindowKey { topic, id_hash, partition: PartitionId(partition) };
    key(0)..=key(u32::MAX)
}

impl Table {
    pub(super) fn get(&self, partition: &Partition, id: &str) -> Option<&Producer> {
        let id_hash = hash_id(id);
        self.windows.get(&WindowKey { topic: partition.topic.id, id_hash, partition: partition.id })
    }

    /// The chosen ids from `first` on, in order.
    pub(super) fn ids_from(&self, topic: TopicId, first: &str) -> impl Iterator<Item = Arc<str>> {
        self.chosen_ids.starting_at(topic, first)
    }

    pub(super) fn counts(&self) -> ProducerCounts {
        ProducerCounts { remembered: self.windows.len() as u64, forgotten_names: self.hashes }
    }

    pub(super) fn forgotten_until_ms(&self) -> Option<i64> {
        self.floors.get_max().map(|(floor_ms, _)| *floor_ms)
    }

    /// For a producer that has no window in the partition.
    pub(super) fn refusal_of_forgotten(
        &self,
        partition: &Partition,
        sender: ProducerView<'_>,
    ) -> Option<Refusal> {
        let forgotten = &self.usage.get(&partition.topic.id)?.forgotten;
        let id_hash = hash_id(sender.id);
        let epoch = sender.epoch.unwrap_or(0);
        let may_be_forgotten = match self.known.get(&(partition.topic.id, id_hash)) {
            Some(known) => epoch < known.first_epoch,
            None => {
                let is_below_floor =
                    issued_ms(sender).is_some_and(|issued_ms| forgotten.covers_time(issued_ms));
                (epoch == 0 && is_below_floor) || forgotten.has_hash(hash_at_epoch(id_hash, epoch))
            }
        };
        let until_ms = forgotten.floor_ms.unwrap_or(0);
        may_be_forgotten.then_some(Refusal::ProducerForgotten { until_ms })
    }

    /// Notes a batch that has been appended, with the producer's checksum after it.
    pub(super) fn remember(
        &mut self,
        partition: &Partition,
        sender: ProducerView<'_>,
        batch: RememberedBatch,
        values_crc32c: u32,
    ) {
        let topic = partition.topic.id;
        let key = WindowKey { topic, id_hash: hash_id(sender.id), partition: partition.id };
        let epoch = sender.epoch.unwrap_or(0);
        let known = self.known.get(&(topic, key.id_hash)).copied().unwrap_or_else(|| {
            let has_forgotten_any = self.usage.get(&topic).is_some_and(|usage| {
                usage.forgotten.floor_ms.is_some() || self.with_hashes.contains(&topic)
            });
            let first_epoch = if has_forgotten_any { epoch } else { 0 };
            Known { issued_ms: issued_ms(sender), first_epoch, latest: place_of(&batch) }
        });
        self.note_latest(topic, key.id_hash, known, place_of(&batch));

        let Some(window) = self.windows.get_mut(&key) else {
            if known.kind() == Kind::Chosen {
                self.chosen_ids.insert(topic, key.id_hash, sender.id);
            }
            let window = Producer { values_crc32c, epoch, batches: VecDeque::from([batch]) };
            return self.add_window(key, known.kind(), window);
        };
        self.earlier_batches.extend(window.batches.back().map(|latest| (place_of(latest), key)));
        let is_new_epoch = sender.epoch.is_some() && epoch != window.epoch;
        let kept = if is_new_epoch { 0 } else { BATCHES_EACH - 1 };
        for dropped in window.batches.drain(..window.batches.len().saturating_sub(kept)) {
            self.earlier_batches.remove(&place_of(&dropped));
        }
        window.batches.push_back(batch);
        window.values_crc32c = values_crc32c;
        window.epoch = sender.epoch.unwrap_or(window.epoch);
    }

    fn note_latest(&mut self, topic: TopicId, id_hash: IdHash, known: Known, place: Place) {
        let latest = known.latest.max(place);
        self.by_latest_batch.remove(&(topic, known.kind(), known.latest));
        self.by_latest_batch.insert((topic, known.kind(), latest), id_hash);
        self.known.insert((topic, id_hash), Known { latest, ..known });
    }

    fn add_window(&mut self, key: WindowKey, kind: Kind, window: Producer) {
        let earlier = window.batches.iter().rev().skip(1);
        self.earlier_batches.extend(earlier.map(|batch| (place_of(batch), key)));
        self.windows.insert(key, window);
        let added = 1;
        self.count_windows(key.topic, kind, added);
    }

    fn count_windows(&mut self, topic: TopicId, kind: Kind, change: i64) {
        let usage = self.usage.entry(topic).or_default();
        self.by_window_count.remove(&(usage.windows, topic));
        usage.windows = usage.windows.saturating_add_signed(change);
        if kind == Kind::MadeUp {
            usage.made_up_windows = usage.made_up_windows.saturating_add_signed(change);
        }
        self.by_window_count.insert((usage.windows, topic));
    }

    /// Drops the oldest batch of all, if the windows together have too many.
    pub(super) fn shrink_windows(&mut self, limits: &Limits) {
        if self.earlier_batches.len() as u64 > limits.earlier_batches
            && let Some(&(oldest, key)) = self.earlier_batches.get_min()
        {
            self.earlier_batches.remove(&oldest);
            let batches = &mut self.windows[&key].batches;
            batches.pop_front();
            batches.shrink_to(2 * batches.len());
        }
    }

    /// Makes room for one more window of the producer `id`. `topic` is `None` for a new topic.
    pub(super) fn make_room(
        &mut self,
        topic: Option<TopicId>,
        id: &str,
        topics: &Topics,
        limits: &Limits,
        now_ms: i64,
    ) -> Result<(), Refusal> {
        self.sweep();
        let windows = self.windows.len() as u64;
        if windows < limits.producers || !self.deleted.is_empty() {
            return Ok(());
        }
        let largest = self.by_window_count.get_max().map(|(_, topic)| *topic);
        let newcomer = hash_id(id);
        let mut forget_one_in = |victim: Option<TopicId>| {
            victim.is_some_and(|victim| self.forget_one(victim, newcomer, topics, limits, now_ms))
        };
        let is_within_slack = windows < limits.producers + limits.producers / SLACK_SHARE;
        if forget_one_in(largest) || (topic != largest && (is_within_slack || forget_one_in(topic)))
        {
            return Ok(());
        }
        Err(Refusal::TooManyProducers { limit: limits.forgotten_names as usize })
    }

    /// Returns whether any of the topic's producers, other than `spared`, could be forgotten.
    fn forget_one(
        &mut self,
        topic: TopicId,
        spared: IdHash,
        topics: &Topics,
        limits: &Limits,
        now_ms: i64,
    ) -> bool {
        let Some(usage) = self.usage.get(&topic) else { return false };
        let are_made_up_ids_common = usage.made_up_windows * MIN_MADE_UP_SHARE >= usage.windows;
        let kinds = if are_made_up_ids_common {
            [Kind::MadeUp, Kind::Chosen]
        } else {
            [Kind::Chosen, Kind::MadeUp]
        };
        kinds.into_iter().any(|kind| {
            let victim = self.longest_idle(topic, kind).find(|&id_hash| id_hash != spared);
            victim.is_some_and(|victim| self.forget(topic, victim, topics, limits, now_ms))
        })
    }

    fn longest_idle(&self, topic: TopicId, kind: Kind) -> impl Iterator<Item = IdHash> {
        let key = |entry| (topic, kind, Place { entry: LogIndex(entry), slot: 0 });
        self.by_latest_batch.range(key(0)..key(u64::MAX)).map(|(_, id_hash)| *id_hash)
    }

    /// Returns false, and keeps the producer, if there is no room for the hashes that it must leave.
    fn forget(
        &mut self,
        topic: TopicId,
        id_hash: IdHash,
        topics: &Topics,
        limits: &Limits,
        now_ms: i64,
    ) -> bool {
        // An id from a clock that is ahead must not raise the floor over the ids that are yet to come.
        let issued_ms =
            self.known[&(topic, id_hash)].issued_ms.filter(|&issued_ms| issued_ms <= now_ms);
        let epochs = self.windows.range(windows_of(topic, id_hash)).map(|(_, window)| window.epoch);
        let mut hashed_epochs = BTreeSet::from_iter(epochs.chain([0]));
        hashed_epochs.retain(|&epoch| epoch > 0 || issued_ms.is_none());
        if !hashed_epochs.is_empty() && !self.make_room_for_hashes(topics, limits) {
            return false;
        }

        self.remove(topic, id_hash);
        let forgotten = &mut self.usage[&topic].forgotten;
        if let Some(issued_ms) = issued_ms.filter(|&issued_ms| !forgotten.covers_time(issued_ms)) {
            if let Some(before) = forgotten.floor_ms.replace(issued_ms) {
                self.floors.remove(&(before, topic));
            }
            self.floors.insert((issued_ms, topic));
        }
        for epoch in hashed_epochs {
            self.hashes += u64::from(forgotten.add_hash(hash_at_epoch(id_hash, epoch)));
            self.with_hashes.insert(topic);
            forgotten.close_chunk_if_full(limits.forgotten_names / CHUNKS, topic, topics);
        }
        true
    }

    fn make_room_for_hashes(&mut self, topics: &Topics, limits: &Limits) -> bool {
        for topic in self.with_hashes.clone() {
            if self.hashes < limits.forgotten_names {
                break;
            }
            let forgotten = &mut self.usage[&topic].forgotten;
            self.hashes -= forgotten.drop_expired_chunk(topics);
            if forgotten.hash_count() == 0 {
                self.with_hashes.remove(&topic);
            }
        }
        self.hashes < limits.forgotten_names
    }

    /// Returns how many windows the producer had.
    fn remove(&mut self, topic: TopicId, id_hash: IdHash) -> usize {
        let Some(known) = self.known.remove(&(topic, id_hash)) else { return 0 };
        self.chosen_ids.remove(topic, id_hash);
        self.by_latest_batch.remove(&(topic, known.kind(), known.latest));
        let keys =
            Vec::from_iter(self.windows.range(windows_of(topic, id_hash)).map(|(key, _)| *key));
        for window in keys.iter().filter_map(|key| self.windows.remove(key)) {
            for batch in window.batches.iter().rev().skip(1) {
                self.earlier_batches.remove(&place_of(batch));
            }
        }
        self.count_windows(topic, known.kind(), -(keys.len() as i64));
        keys.len()
    }

    pub(super) fn delete_topic(&mut self, topic: TopicId) {
        let Some(usage) = self.usage.get_mut(&topic) else { return };
        let forgotten = std::mem::take(&mut usage.forgotten);
        self.hashes -= forgotten.hash_count();
        self.with_hashes.remove(&topic);
        if let Some(floor_ms) = forgotten.floor_ms {
            self.floors.remove(&(floor_ms, topic));
        }
        self.deleted.insert(topic);
        self.sweep();
    }

    /// Frees some more of the deleted topics' producers.
    pub(super) fn sweep(&mut self) {
        let mut swept = 0;
        while swept < SWEPT_AT_ONCE.get()
            && let Some(&topic) = self.deleted.get_min()
        {
            let first = self.known.range(producers_of(topic)).next();
            match first.map(|((_, id_hash), _)| *id_hash) {
                Some(id_hash) => swept += self.remove(topic, id_hash),
                None => {
                    self.deleted.remove(&topic);
                    self.usage.remove(&topic);
                    self.by_window_count.remove(&(0, topic));
                }
            }
        }
    }

    pub(super) fn to_stored(&self) -> Vec<stored::TopicProducers> {
        let window = |(key, window): (&WindowKey, &Producer)| stored::Producer {
            partition: key.partition.0,
            id: String::new(),
            values_crc32c: window.values_crc32c,
            epoch: window.epoch,
            batches: window.batches.iter().copied().collect(),
        };
        let producer =
            |(&(topic, id_hash), known): (&(TopicId, IdHash), &Known)| stored::KnownProducer {
                id_hash,
                id: self.chosen_ids.get(topic, id_hash).unwrap_or_default().to_owned(),
                issued_ms: known.issued_ms,
                first_epoch: known.first_epoch,
                partitions: self.windows.range(windows_of(topic, id_hash)).map(window).collect(),
            };
        let of_topic = |(&topic, usage): (&TopicId, &TopicUsage)| stored::TopicProducers {
            topic: topic.0,
            producers: self.known.range(producers_of(topic)).map(producer).collect(),
            forgotten_until_ms: usage.forgotten.floor_ms,
            forgotten: usage.forgotten.chunks_to_stored(),
            is_deleted: self.deleted.contains(&topic),
        };
        self.usage.iter().map(of_topic).collect()
    }

    pub(super) fn from_stored(stored: Vec<stored::TopicProducers>) -> Self {
        let mut table = Self::default();
        for of_topic in stored {
            let topic = TopicId(of_topic.topic);
            let forgotten = Forgotten::from_stored(of_topic.forgotten_until_ms, of_topic.forgotten);
            table.hashes += forgotten.hash_count();
            table.with_hashes.extend((forgotten.hash_count() > 0).then_some(topic));
            table.floors.extend(forgotten.floor_ms.map(|floor_ms| (floor_ms, topic)));
            table.deleted.extend(of_topic.is_deleted.then_some(topic));
            table.usage.insert(topic, TopicUsage { forgotten, ..TopicUsage::default() });
            table.by_window_count.insert((0, topic));
            for producer in of_topic.producers {
                table.load_producer(topic, producer);
            }
        }
        table
    }

    fn load_producer(&mut self, topic: TopicId, producer: stored::KnownProducer) {
        let stored::KnownProducer { id_hash, id, issued_ms, first_epoch, partitions } = producer;
        let latest_batches = partitions.iter().filter_map(|window| window.batches.last());
        let Some(latest) = latest_batches.map(place_of).max() else { return };
        let known = Known { issued_ms, first_epoch, latest };
        self.note_latest(topic, id_hash, known, latest);
        if !id.is_empty() {
            self.chosen_ids.insert(topic, id_hash, &id);
        }
        for stored::Producer { partition, values_crc32c, epoch, batches, .. } in partitions {
            let key = WindowKey { topic, id_hash, partition: PartitionId(partition) };
            let window = Producer { values_crc32c, epoch, batches: batches.into() };
            self.add_window(key, known.kind(), window);
        }
    }
}
