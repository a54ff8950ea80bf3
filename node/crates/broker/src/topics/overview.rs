//! How large and how busy a topic is, at a cost that does not grow with the topic. Nothing here waits for the bucket.

use std::sync::Arc;

use raftlog_runtime::budgets::Resource;
use raftlog_runtime::error::Error;
use raftlog_state::archive::Sizes;
use raftlog_state::{Partition, Topic};
use raftlog_store::Store;
use raftlog_store::read::seek::{self, Amount};
use raftlog_store::unreadable::Unreadable;

use crate::metadata::MetadataView;
use crate::topics::TopicAdmin;
use crate::topics::measure::{SAMPLED_BATCHES, unless_in_bucket};

/// A topic with more offsets is sampled.
const MAX_COUNTED_OFFSETS: u64 = 10_000;
/// In a list of topics, a topic with more partitions that have records has only so many of them looked at.
const SAMPLED_PARTITIONS: usize = 16;
const RATE_WINDOW_SECONDS: i64 = 60;

/// Of one partition, or of several together.
#[derive(Clone, Copy, Default)]
pub struct Figures {
    pub amount: Amount,
    pub are_records_estimated: bool,
    pub are_bytes_estimated: bool,
    /// Over the last minute.
    pub records_per_second: f64,
}

pub struct Overview {
    pub partition: Partition,
    pub figures: Figures,
    /// The local bytes are an estimate if those of the figures are.
    pub stored: Sizes,
}

impl TopicAdmin {
    /// An overview of each partition of a topic. `name` is that of the topic, or of any of its
    /// partitions.
    pub async fn overview(
        &self,
        metadata: &MetadataView,
        name: &str,
    ) -> Result<Vec<Overview>, Error> {
        let partitions = metadata.partitions(name)?;
        let window_start_ms = self.window_start_ms();
        let measure_all = move |store: &Arc<Store>| {
            let figures = measure(store, &Vec::from_iter(&partitions), window_start_ms)?;
            let batches = SAMPLED_BATCHES.div_ceil(partitions.len() as u64);
            let overview = |(partition, figures): (&Partition, Figures)| {
                let stored = match figures.are_bytes_estimated {
                    true => estimate_stored_bytes(store, partition, batches)?,
                    false => seek::stored_bytes(store, partition)?,
                };
                Ok(Overview { partition: partition.clone(), figures, stored })
            };
            partitions.iter().zip(figures).map(overview).collect()
        };
        metadata.shard.search_aside(Resource::Listing, measure_all).await
    }

    /// The figures of each of several topics that `metadata` has shown. They share one turn, so a page of the
    /// console waits in line only once.
    pub async fn totals(
        &self,
        metadata: &MetadataView,
        topics: Vec<Arc<Topic>>,
    ) -> Result<Vec<Figures>, Error> {
        let window_start_ms = self.window_start_ms();
        let measure_all = move |store: &Arc<Store>| {
            let all = store.state().topics.clone();
            topics
                .iter()
                .map(|topic| total(store, all.partitions_of(topic), window_start_ms))
                .collect()
        };
        metadata.shard.search_aside(Resource::Listing, measure_all).await
    }

    fn window_start_ms(&self) -> i64 {
        self.node.client_env().unix_ms() - 1000 * RATE_WINDOW_SECONDS
    }
}

fn offsets_in(partitions: &[&Partition]) -> u64 {
    partitions.iter().map(|partition| partition.end.0 - partition.first.0).sum()
}

/// Evenly spaced ones, with the factor by which all have more offsets.
fn sample<'a>(partitions: &[&'a Partition]) -> (Vec<&'a Partition>, f64) {
    let step = partitions.len().div_ceil(SAMPLED_PARTITIONS).max(1);
    let sample = Vec::from_iter(partitions.iter().copied().step_by(step));
    let scale = offsets_in(partitions) as f64 / offsets_in(&sample).max(1) as f64;
    (sample, scale)
}

/// Blocks.
fn total<'a>(
    store: &Store,
    partitions: impl Iterator<Item = &'a Partition>,
    window_start_ms: i64,
) -> Result<Figures, Unreadable> {
    let used = Vec::from_iter(partitions.filter(|partition| partition.first < partition.end));
    let (measured, scale) = sample(&used);
    let is_sampled = measured.len() < used.len();
    let mut total = Figures {
        are_records_estimated: is_sampled && used.iter().any(|partition| partition.has_gaps),
        are_bytes_estimated: is_sampled,
        ..Figures::default()
    };
    let no_rates = i64::MAX;
    for figures in measure(store, &measured, no_rates)? {
        total.amount += figures.amount;
        total.are_records_estimated |= figures.are_records_estimated;
        total.are_bytes_estimated |= figures.are_bytes_estimated;
    }
    let scaled = |count: u64| (count as f64 * scale).round() as u64;
    total.amount =
        Amount { records: scaled(total.amount.records), bytes: scaled(total.amount.bytes) };

    let busy = Vec::from_iter(
        used.into_iter().filter(|partition| partition.last_timestamp_ms() >= window_start_ms),
    );
    let (measured, scale) = sample(&busy);
    for partition in measured {
        total.records_per_second += scale * rate_of(store, partition, window_start_ms)?;
    }
    Ok(total)
}

/// Blocks.
fn measure(
    store: &Store,
    partitions: &[&Partition],
    window_start_ms: i64,
) -> Result<Vec<Figures>, Unreadable> {
    let is_small = offsets_in(partitions) <= MAX_COUNTED_OFFSETS;
    let figures = |partition: &&Partition| {
        let offsets = partition.first..partition.end;
        let counted = match is_small {
            true => unless_in_bucket(seek::measure(store, partition, offsets.clone()))?,
            false => None,
        };
        let batches = SAMPLED_BATCHES.div_ceil(partitions.len() as u64);
        let amount = match counted {
            Some(amount) => amount,
            None => seek::estimate(store, partition, offsets, batches)?,
        };
        Ok(Figures {
            amount,
            are_records_estimated: counted.is_none() && (is_small || partition.has_gaps),
            are_bytes_estimated: counted.is_none(),
            records_per_second: rate_of(store, partition, window_start_ms)?,
        })
    };
    partitions.iter().map(figures).collect()
}

/// Blocks. The state has the sizes of the files, so only the part in the log is sampled.
fn estimate_stored_bytes(
    store: &Store,
    partition: &Partition,
    batches: u64,
) -> Result<Sizes, Unreadable> {
    let archive = store.state().archive.clone();
    let in_log = partition.first.max(archive.end_of(partition.id))..partition.end;
    let mut sizes = archive.sizes_of(partition.id);
    sizes.local_bytes += seek::estimate(store, partition, in_log, batches)?.bytes;
    Ok(sizes)
}

/// Blocks.
fn rate_of(store: &Store, partition: &Partition, window_start_ms: i64) -> Result<f64, Unreadable> {
    let start = match unless_in_bucket(seek::offset_at(store, partition, window_start_ms))? {
        Some(offset) => offset.0,
        None => interpolate_offset(store, partition, window_start_ms),
    };
    Ok(partition.end.0.saturating_sub(start) as f64 / RATE_WINDOW_SECONDS as f64)
}

/// About which offset a time within one of the archive's files has, if the file's records came at an even rate.
fn interpolate_offset(store: &Store, partition: &Partition, time_ms: i64) -> u64 {
    let archive = store.state().archive.clone();
    let mut files = archive.files_from(partition.id, partition.first);
    let Some(file) = files.find(|file| file.last_timestamp_ms >= time_ms) else {
        return archive.end_of(partition.id).0;
    };
    let span_ms = file.last_timestamp_ms.saturating_sub(file.first_timestamp_ms).max(1);
    let share = time_ms.saturating_sub(file.first_timestamp_ms).max(0) as f64 / span_ms as f64;
    let earlier = share * (file.end_offset - file.first_offset) as f64;
    (file.first_offset + earlier as u64).max(partition.first.0)
}
