//! Counting what a topic holds.
//!
//! The state says how many records each file of the archive has, so most counts read no file. But a file that
//! retention has cut, or that an erasure touches, must be looked into, and it may be in the bucket. An operator
//! needs to describe and delete topics while the bucket is down too. So the first count estimates what would need the
//! bucket, and the estimate is the answer unless the bucket gives a better one soon.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use raftlog_cluster::router::ShardId;
use raftlog_core::Offset;
use raftlog_proto::limits;
use raftlog_runtime::auth::{Caller, Right};
use raftlog_runtime::budgets::Resource;
use raftlog_runtime::error::Error;
use raftlog_state::Partition;
use raftlog_state::archive::Sizes;
use raftlog_state::limits::MAX_KEY_BYTES;
use raftlog_store::Store;
use raftlog_store::read::seek::{self, Amount};
use raftlog_store::unreadable::Unreadable;

use crate::keys::check_key;
use crate::metadata::select_of_topic;
use crate::topics::TopicAdmin;

/// How long an exact count may wait for the bucket.
const BUCKET_TIMEOUT: Duration = Duration::from_secs(2);
/// How many of the log's batches an estimate looks at.
pub(super) const SAMPLED_BATCHES: u64 = 512;

/// Which of a topic's records to count.
pub struct Selection {
    pub partition: Option<u32>,
    pub before: Option<Offset>,
    pub key: Option<Bytes>,
    /// See [`seek::measure_roughly`]. A rough count does not ask the bucket either.
    pub is_rough: bool,
    pub wants_stored_bytes: bool,
}

#[derive(Default)]
pub struct Measurement {
    pub amount: Amount,
    /// The amount is an estimate, since a count needs the bucket.
    pub is_estimate: bool,
    /// All that are pending in the selected partitions.
    pub delayed_batches: u64,
    /// Of the whole of the selected partitions, if the selection wants them.
    pub stored: Sizes,
}

impl TopicAdmin {
    pub async fn measure(
        &self,
        caller: &Caller,
        name: &str,
        selection: Selection,
    ) -> Result<Measurement, Error> {
        let access = self.node.authenticate(caller)?;
        // A count tells whether a key is there.
        let needs_reading = selection.key.is_some() && !access.allows(Right::Admin);
        access.require(if needs_reading { Right::Read(name) } else { Right::See(name) })?;
        limits::check_name("topic", name)?;
        if let Some(key) = &selection.key {
            check_key(key, MAX_KEY_BYTES)?;
        }
        let shard = self.router.latest(ShardId::Catalog).await?;
        let Selection { partition: number, before, is_rough, .. } = selection;
        let partitions = select_of_topic(&shard, name, number, before)?;
        let selected = partitions.clone();
        let first_count = move |store: &Arc<Store>| selection.measure(store, &selected);
        let measured = shard.search_aside(Resource::Count, first_count).await?;
        if !measured.is_estimate || is_rough || !shard.archive_status().bucket_trouble.is_empty() {
            return Ok(measured);
        }

        let exact_count = move |store: &Arc<Store>| {
            let mut amount = Amount::default();
            for partition in &partitions {
                amount += seek::measure(store, partition, offsets_below(partition, before))?;
            }
            Ok(amount)
        };
        let counting = shard.search_aside(Resource::Count, exact_count);
        match tokio::time::timeout(BUCKET_TIMEOUT, counting).await {
            Ok(Ok(amount)) => Ok(Measurement { amount, is_estimate: false, ..measured }),
            Ok(Err(error)) => {
                tracing::warn!(%error, topic = name, "cannot count records, so they are estimated");
                Ok(measured)
            }
            Err(_elapsed) => Ok(measured),
        }
    }
}

impl Selection {
    /// Blocks. Only the count of a key asks for the bucket.
    fn measure(
        &self,
        store: &Arc<Store>,
        partitions: &[Partition],
    ) -> Result<Measurement, Unreadable> {
        let schedule = store.state().schedule.clone();
        let mut total = Measurement::default();
        for partition in partitions {
            let offsets = offsets_below(partition, self.before);
            let counted = match &self.key {
                Some(key) => Some(seek::measure_key(store, partition, key, offsets.end)?),
                None if self.is_rough => {
                    unless_in_bucket(seek::measure_roughly(store, partition, offsets.clone()))?
                }
                None => unless_in_bucket(seek::measure(store, partition, offsets.clone()))?,
            };
            total.is_estimate |= counted.is_none();
            total.amount += match counted {
                Some(amount) => amount,
                None => seek::estimate(store, partition, offsets, SAMPLED_BATCHES)?,
            };
            total.delayed_batches += schedule.count_in(partition.id) as u64;
            if self.wants_stored_bytes {
                let stored = seek::stored_bytes(store, partition)?;
                total.stored.local_bytes += stored.local_bytes;
                total.stored.bucket_bytes += stored.bucket_bytes;
            }
        }
        Ok(total)
    }
}

fn offsets_below(partition: &Partition, before: Option<Offset>) -> Range<Offset> {
    partition.first..before.unwrap_or(partition.end)
}

/// `None` for a read that needs the bucket. Passing that error on would make the shard wait for the bucket.
pub(super) fn unless_in_bucket<T>(read: Result<T, Unreadable>) -> Result<Option<T>, Unreadable> {
    match read {
        Err(Unreadable::InBucket) => Ok(None),
        read => read.map(Some),
    }
}
