//! What the cluster knows of the files that have been shipped. No position is kept on this machine.
//!
//! Each file of a log is a *load* with a producer of its own, of which the cluster keeps a count and a
//! checksum in each partition. The producer's name says which file that was:
//!
//! ```text
//! NAME/f/NUMBER-IDENTITY-FIRST-CUTOFF-PARTITIONS
//! ```
//!
//! | Field | What it is, in hexadecimal |
//! | --- | --- |
//! | `NUMBER` | The load's number, inverted, so that a listing begins with the latest load |
//! | `IDENTITY` | The file's [`Identity`] |
//! | `FIRST` | The file's [`Beginning`] |
//! | `CUTOFF` | The time up to which the log's rotated files needed nothing more when the load began |
//! | `PARTITIONS` | How many partitions the topic had then |

use anyhow::Result;
use futures_util::future::try_join_all;
use raftlog_client::{Error, NamedProducer, Reason, Record};
use twox_hash::XxHash3_64;

use crate::append::follow::rotation::{FileTime, Identity};
use crate::append::load::Target;

/// Earlier loads are looked at only if their files may have the same time as the latest load's.
const LISTED_LOADS: usize = 100;

/// A longer name would leave no room for the rest, so its hash stands in for it.
const MAX_NAME_BYTES: usize = 200;

/// How many records of a load one partition has, and their checksum.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stored {
    pub records: u64,
    pub checksum: u32,
}

/// The hash of a file's first record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Beginning(u32);

impl Beginning {
    pub fn of(first: &Record) -> Self {
        Self(XxHash3_64::oneshot(&first.value) as u32)
    }
}

#[derive(Clone, Debug)]
pub struct Load {
    pub producer: String,
    /// From 1. A load that does not name its file has 0.
    pub number: u32,
    pub identity: Identity,
    pub beginning: Beginning,
    /// The log's rotated files that were last written at this time or before need nothing more.
    pub cutoff: FileTime,
    /// What the load has stored in each of the partitions that the topic had when the load began.
    pub stored: Vec<Stored>,
}

impl Load {
    /// A load that has stored nothing yet.
    pub fn new(
        name: &str,
        number: u32,
        identity: Identity,
        beginning: Beginning,
        cutoff: FileTime,
        partitions: usize,
    ) -> Self {
        let countdown = !number;
        let Identity(file) = identity;
        let Beginning(first) = beginning;
        let producer =
            format!("{}{countdown:08x}-{file:x}-{first:x}-{cutoff:x}-{partitions:x}", prefix(name));
        let stored = vec![Stored::default(); partitions];
        Self { producer, number, identity, beginning, cutoff, stored }
    }

    /// `None` unless the producer is a load of this name into these partitions.
    fn parse(name: &str, producer: NamedProducer, partitions: &[String]) -> Option<Self> {
        let fields = producer.id.strip_prefix(&prefix(name))?.split('-');
        let fields =
            fields.map(|field| u64::from_str_radix(field, 16).ok()).collect::<Option<Vec<_>>>()?;
        let [countdown, file, first, cutoff, count] = fields[..] else { return None };
        let stored_in = |partition: &String| {
            let found = producer.partitions.iter().find(|progress| progress.topic == *partition);
            found.map_or_else(Stored::default, |progress| Stored {
                records: progress.next_sequence,
                checksum: progress.values_crc32c,
            })
        };
        let load = Self {
            stored: partitions.iter().take(count as usize).map(stored_in).collect(),
            producer: producer.id,
            number: !(countdown as u32),
            identity: Identity(file as u32),
            beginning: Beginning(first as u32),
            cutoff,
        };
        (load.records() > 0).then_some(load)
    }

    pub fn records(&self) -> u64 {
        self.stored.iter().map(|stored| stored.records).sum()
    }
}

fn prefix(name: &str) -> String {
    match name.len() {
        ..=MAX_NAME_BYTES => format!("{name}/f/"),
        _ => format!("{:016x}/f/", XxHash3_64::oneshot(name.as_bytes())),
    }
}

/// The latest loads under a name, the newest first.
pub async fn loads_of(target: &Target, name: &str) -> Result<Vec<Load>, Error> {
    let mut limit = LISTED_LOADS;
    loop {
        let producers =
            match target.client.producers(&target.partitions[0], &prefix(name), limit).await {
                Err(error) if error.reason() == Some(Reason::TopicNotFound) => Vec::new(),
                listed => listed?,
            };
        let has_listed_all = producers.len() < limit;
        let parse = |producer| Load::parse(name, producer, &target.partitions);
        let loads = Vec::from_iter(producers.into_iter().filter_map(parse));
        let reaches_an_earlier_cutoff =
            loads.last().map(|load| load.cutoff) < loads.first().map(|load| load.cutoff);
        if has_listed_all || reaches_an_earlier_cutoff {
            return Ok(loads);
        }
        limit *= 2;
    }
}

/// What a producer has stored in each partition. `None` if the producer has stored nothing.
pub async fn stored_by(target: &Target, producer: &str) -> Result<Option<Vec<Stored>>, Error> {
    let describe = |partition| target.client.describe_producer(partition, producer);
    let known = try_join_all(target.partitions.iter().map(|partition| describe(partition))).await?;
    let stored = Vec::from_iter(
        known
            .iter()
            .map(|known| Stored { records: known.next_sequence, checksum: known.values_crc32c }),
    );
    Ok(stored.iter().any(|stored| stored.records > 0).then_some(stored))
}
