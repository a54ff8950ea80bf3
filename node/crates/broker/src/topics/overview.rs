//! How large and how busy a topic is, at a cost that does not grow with the topic.

use std::sync::Arc;

use raftlog_runtime::budgets::Resource;
use raftlog_runtime::error::Error;
use raftlog_state::{Partition, Topic};
use raftlog_store::Store;
use raftlog_store::read::seek::{self, Amount};
use raftlog_store::unreadable::Unreadable;

use crate::metadata::MetadataView;
use crate::topics::TopicAdmin;

/// A topic with more offsets is sampled.
const MAX_COUNTED_OFFSETS: u64 = 10_000;
const SAMPLED_BATCHES: u64 = 512;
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
            let overview = |(partition, figures): (&Partition, _)| Overview {
                partition: partition.clone(),
                figures,
            };
            Ok(partitions.iter().zip(figures).map(overview).collect())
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
    let is_estimate = offsets_in(partitions) > MAX_COUNTED_OFFSETS;
    let figures = |partition: &&Partition| {
        let amount = if is_estimate {
            seek::estimate(
                store,
                partition,
                partition.first..partition.end,
                SAMPLED_BATCHES.div_ceil(partitions.len() as u64),
            )?
        } else {
            seek::measure(store, partition, partition.first..partition.end)?
        };
        Ok(Figures {
            amount,
            are_records_estimated: is_estimate && partition.has_gaps,
            are_bytes_estimated: is_estimate,
            records_per_second: rate_of(store, partition, window_start_ms)?,
        })
    };
    partitions.iter().map(figures).collect()
}

/// Blocks.
fn rate_of(store: &Store, partition: &Partition, window_start_ms: i64) -> Result<f64, Unreadable> {
    let recent = partition.end.0 - seek::offset_at(store, partition, window_start_ms)?.0;
    Ok(recent as f64 / RATE_WINDOW_SECONDS as f64)
}
