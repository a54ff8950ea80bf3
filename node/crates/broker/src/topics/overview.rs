//! How large and how busy a topic is, at a cost that does not grow with the topic.

use std::sync::Arc;

use raftlog_runtime::error::Error;
use raftlog_state::Partition;
use raftlog_store::Store;
use raftlog_store::read::locate::Unreadable;
use raftlog_store::read::seek::{self, Amount};

use crate::metadata::MetadataView;
use crate::topics::TopicAdmin;

/// A topic with more offsets is sampled.
const MAX_COUNTED_OFFSETS: u64 = 10_000;
const SAMPLED_BATCHES: u64 = 512;
const RATE_WINDOW_SECONDS: i64 = 60;

pub struct Overview {
    pub partition: Partition,
    pub amount: Amount,
    pub is_estimate: bool,
    /// Over the last minute.
    pub records_per_second: f64,
}

impl TopicAdmin {
    /// An overview of each partition of a topic. `name` is that of the topic, or of any of its
    /// partitions.
    pub async fn overview(
        &self,
        metadata: &MetadataView,
        name: &str,
    ) -> Result<Vec<Overview>, Error> {
        Ok(self.overviews(metadata, &[name]).await?.into_iter().flatten().collect())
    }

    /// Like [`Self::overview`], for each of several topics. They share one turn, so a page of the
    /// console waits in line only once.
    pub async fn overviews(
        &self,
        metadata: &MetadataView,
        names: &[&str],
    ) -> Result<Vec<Vec<Overview>>, Error> {
        let topics: Vec<Vec<Partition>> =
            names.iter().map(|name| metadata.partitions(name)).collect::<Result<_, _>>()?;
        let window_start_ms = self.node.client_env().unix_ms() - 1000 * RATE_WINDOW_SECONDS;
        let measure_all = move |store: &Arc<Store>| {
            topics.iter().map(|partitions| measure(store, partitions, window_start_ms)).collect()
        };
        metadata.shard.search_for_listing(measure_all).await
    }
}

/// Blocks.
fn measure(
    store: &Store,
    partitions: &[Partition],
    window_start_ms: i64,
) -> Result<Vec<Overview>, Unreadable> {
    let offsets: u64 = partitions.iter().map(|partition| partition.end.0 - partition.first.0).sum();
    let is_estimate = offsets > MAX_COUNTED_OFFSETS;
    let batches = SAMPLED_BATCHES.div_ceil(partitions.len() as u64);
    let overview = |partition: &Partition| {
        let amount = if is_estimate {
            seek::estimate(store, partition, batches)?
        } else {
            seek::measure(store, partition, partition.first..partition.end)?
        };
        let recent = partition.end.0 - seek::offset_at(store, partition, window_start_ms)?.0;
        let records_per_second = recent as f64 / RATE_WINDOW_SECONDS as f64;
        Ok(Overview { partition: partition.clone(), amount, is_estimate, records_per_second })
    };
    partitions.iter().map(overview).collect()
}
