//! What the clients did and saw during a run. Times are from its start, on one clock.

mod census;
pub mod queue;
pub mod table;
mod throwaways;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use census::Census;
use queue::Queue;
use raftlog_core::Inspection;
use table::Table;
pub use throwaways::{FEW_POSITIONS, KafkaGroups, Throwaways};

use super::model::{Step, serials_in};

pub const KEYS: u8 = 16;

/// A record: its serial number, which is unique in the run, and the checksum of all its bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Value {
    pub serial: u64,
    pub checksum: u32,
}

impl Value {
    pub fn of(bytes: &[u8]) -> Self {
        let serial = bytes.first_chunk().map_or(u64::MAX, |serial| u64::from_le_bytes(*serial));
        Self { serial, checksum: crc32c::crc32c(bytes) }
    }

    /// The record's key is this one byte.
    pub fn key(self) -> u8 {
        (self.serial % u64::from(KEYS)) as u8
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    /// With its first record's offset.
    Acknowledged(u64),
    /// Every attempt was answered "not written".
    NotWritten,
    Unknown,
}

/// One batch, from its first attempt to the end of its last.
#[derive(Clone, Debug)]
pub struct Append {
    pub during: Range<Duration>,
    pub values: Vec<Value>,
    pub fate: Fate,
}

#[derive(Clone, Debug)]
pub struct Read {
    pub during: Range<Duration>,
    /// The offset that it asked for, or that a consumer was due next.
    pub from: u64,
    pub records: Vec<(u64, Value)>,
    /// The topic's end, if the read was linearizable.
    pub end: Option<u64>,
}

/// A linearizable look-up of the latest records with a key.
#[derive(Clone, Debug)]
pub struct Find {
    pub key: u8,
    /// The topic was at least this long before it began.
    pub known_length: u64,
    pub records: Vec<(u64, Value)>,
}

#[derive(Clone, Copy, Debug)]
pub struct Delivery {
    pub serial: usize,
    pub timestamp_ms: i64,
    pub seen_ms: i64,
}

/// What the producer on the RocketMQ port saw. A message is known by its serial number.
#[derive(Clone, Debug, Default)]
pub struct Messages {
    /// Those that were sent plainly, or that are to be committed.
    pub wanted: BTreeSet<u64>,
    /// Those whose transactions have not been ended.
    pub open: BTreeSet<u64>,
    pub transactions: usize,
    /// Those that a reader saw while their transactions were open, and answers that contradict each other.
    pub faults: Vec<String>,
    /// The topic, as far as it has been read.
    pub seen: Vec<u64>,
}

#[derive(Clone, Debug, Default)]
pub struct History {
    /// Nodes lost writes that they had not flushed, in the mode that allows it.
    pub may_lose_records: bool,
    /// The most by which a node's clock was ever ahead of the clients'.
    pub max_clock_lead_ms: i64,
    /// The same for behind. Neither counts a clock that the other nodes must overrule.
    pub max_clock_lag_ms: i64,
    /// The table of producers is small enough to fill.
    pub may_forget_producers: bool,
    /// How often a producer was refused as forgotten.
    pub forgotten_producers: usize,
    /// At most one node has had any limit of retention.
    pub keeps_all_records: bool,
    /// The most by which a record's timestamp lay after a read of it, and before its append.
    pub max_stamp_lead_ms: i64,
    pub max_stamp_lag_ms: i64,

    pub appends: Vec<Append>,
    pub reads: Vec<Read>,
    pub finds: Vec<Find>,
    /// Each node's own copy of the topic, after the faults have ended.
    pub replicas: Vec<Vec<(u64, Value)>>,
    /// The topic's first offset on each node. Below it, `replicas` has what any reader saw before
    /// retention came, which may leave holes.
    pub firsts: Vec<u64>,
    /// What did not work, or was still wrong, after the faults had ended.
    pub unrecovered: Vec<String>,
    /// What the majority paid for a fault of one follower: an election, its disks or its appends.
    pub disruptions: Vec<String>,

    /// Each conditional append that won: the offset that it expected, and the one that it got.
    /// Every such append was retried until it had won or lost, or its producer was forgotten.
    pub wins: Vec<(u64, u64)>,
    /// The offsets that forgotten producers expected.
    pub possible_wins: BTreeSet<u64>,
    pub fenced_end: u64,
    /// The one position of each group, by its number.
    pub commits: Vec<u64>,
    /// A group, and what was fetched for it after its commit was answered.
    pub fetches: Vec<(usize, Option<u64>)>,
    /// The time of each delayed record, by its serial number.
    pub due_ms: Vec<i64>,
    /// How many of those were refused, maybe after an attempt of unknown outcome. The others were
    /// acknowledged.
    pub refused_delays: usize,
    /// Those that a consumer saw before retention came.
    pub deliveries: Vec<Delivery>,
    pub delayed_end: u64,

    /// The steps of each client that manages a topic.
    pub lives: [Vec<Step>; 2],
    /// Which of their records the nodes' files held at the end.
    pub serials_in_files: BTreeSet<u64>,
    pub queue: Queue,
    pub messages: Messages,
    pub throwaways: Throwaways,
    pub kafka_groups: KafkaGroups,
    pub table: Table,
    pub census: Census,
}

impl History {
    /// How much of each kind was done.
    pub fn counts(&self) -> BTreeMap<&'static str, u64> {
        let with =
            |test: fn(Fate) -> bool| self.appends.iter().filter(move |append| test(append.fate));
        let acknowledged = with(|fate| matches!(fate, Fate::Acknowledged(_)));
        let steps =
            |test: fn(&Step) -> bool| self.lives.iter().flatten().filter(|step| test(step)).count();
        let counts = [
            ("records acknowledged", acknowledged.map(|append| append.values.len()).sum()),
            ("batches not written", with(|fate| fate == Fate::NotWritten).count()),
            ("batches of unknown outcome", with(|fate| fate == Fate::Unknown).count()),
            ("reads", self.reads.len()),
            ("look-ups by key", self.finds.len()),
            ("conditional appends", self.wins.len()),
            ("positions", self.commits.len()),
            ("erasures", steps(|step| matches!(step, Step::Erase(_) | Step::EraseDelayed(_)))),
            (
                "truncations and deletions",
                steps(|step| matches!(step, Step::Truncate(_) | Step::Delete)),
            ),
            ("reads of managed topics", steps(|step| matches!(step, Step::Read { .. }))),
            ("held transactions", self.messages.transactions),
            ("batches of throwaway producers", self.throwaways.answers.len()),
            ("refusals of forgotten producers", self.forgotten_producers),
            ("throwaway groups", self.kafka_groups.committed),
            ("throwaway groups found dropped", self.kafka_groups.dropped_after.len()),
            ("leases", self.queue.leases.len()),
            ("transactions", self.queue.done.len()),
            ("dead letters", self.queue.dead.len()),
            ("delayed batches", self.due_ms.len() - self.refused_delays),
            ("incremental fetches", self.table.incremental_fetches),
            ("packed batches fetched", self.table.packed_batches),
        ];
        counts
            .into_iter()
            .chain(self.census.counts())
            .map(|(kind, count)| (kind, count as u64))
            .collect()
    }

    /// Takes one of a node's files, once the run has ended.
    pub fn search_file(&mut self, content: &[u8]) {
        self.serials_in_files.extend(serials_in(content));
        census::unpack_file(content, |records| self.serials_in_files.extend(serials_in(records)));
    }

    /// Takes a node's log, once the run has ended. Its files do not show what its packed batches hold.
    pub fn search_log(&mut self, log: &Inspection) {
        self.census.take(log);
        census::unpack_all(log, |records| self.search_file(records));
    }

    /// No record below this need be in the replicas.
    pub fn first(&self) -> u64 {
        self.firsts.iter().copied().min().unwrap_or(0)
    }

    pub fn add_replica(&mut self, first: u64, retained: Vec<(u64, Value)>) {
        let seen =
            self.reads.iter().flat_map(|read| &read.records).filter(|(offset, _)| *offset < first);
        let seen: BTreeMap<u64, Value> = seen.copied().collect();
        self.replicas.push(seen.into_iter().chain(retained).collect());
        self.firsts.push(first);
    }
}
