//! Listing and cancelling delayed batches.
//!
//! The state's schedule says only where each pending batch is in the log. So both calls read the
//! batches themselves, on another thread.

use std::collections::BTreeSet;
use std::sync::Arc;

use raftlog_cluster::router::{ShardId, Target};
use raftlog_core::PartitionId;
use raftlog_proto::limits;
use raftlog_runtime::auth::{Caller, Right};
use raftlog_runtime::error::Error;
use raftlog_shard::Shard;
use raftlog_state::delays::{Due, is_held};
use raftlog_state::stored::control;
use raftlog_store::Store;
use raftlog_store::delayed::{Delayed, DelayedReader};

use crate::changes::{administer, retry_on_conflict};
use crate::listing::{Listing, bad_page_token, items_per_page};
use crate::metadata::partitions_of;
use crate::topics::TopicAdmin;

/// A page ends once so much of the log has been read for it.
const MAX_READ_BYTES: u64 = 32 << 20;

pub struct DelayedBatch {
    /// The time of a held batch is `i64::MAX`.
    pub due: Due,
    pub partition: Arc<str>,
    pub records: usize,
    pub bytes: usize,
}

impl TopicAdmin {
    /// The pending batches of one topic or, with an empty name, of all that the caller may see. A
    /// page's token is the time and the id of the last batch that was looked at.
    pub async fn list_delayed(
        &self,
        caller: &Caller,
        topic: &str,
        page_token: &str,
        page_size: u32,
    ) -> Result<Listing<DelayedBatch>, Error> {
        let access = self.node.authenticate(caller)?;
        let parse = |(at_ms, id): (&str, &str)| {
            Some(Due { at_ms: at_ms.parse().ok()?, id: id.parse().ok()? })
        };
        let last = page_token.split_once(' ').and_then(parse);
        if last.is_none() && !page_token.is_empty() {
            return Err(bad_page_token());
        }
        if !topic.is_empty() {
            access.require(Right::See(topic))?;
            limits::check_name("topic", topic)?;
        }
        let shard = self.router.latest(ShardId::Catalog).await?;
        let selected = (!topic.is_empty()).then(|| partitions_named(&shard, topic)).transpose()?;
        let list = move |store: &Arc<Store>| {
            let is_selected = |id| selected.as_ref().is_none_or(|selected| selected.contains(&id));
            let schedule = store.state().schedule.clone();
            let later: Box<dyn Iterator<Item = _>> = match &selected {
                Some(selected) => Box::new(schedule.pending_in(selected.iter().copied(), last)),
                None => Box::new(schedule.pending_after(last)),
            };
            let mut reader = DelayedReader::new(store);
            let mut items = Vec::new();
            let mut read_bytes = 0;
            for (due, batch) in later {
                if let Delayed::Pending(pending) = reader.read(due)?
                    && is_selected(pending.partition.id)
                    && access.allows(Right::See(&pending.partition.name))
                {
                    items.push(DelayedBatch {
                        due: if is_held(due.at_ms) { Due { at_ms: i64::MAX, ..due } } else { due },
                        records: pending.record_count,
                        bytes: pending.bytes(),
                        partition: pending.partition.name,
                    });
                }
                read_bytes += batch.weight();
                if items.len() == items_per_page(page_size) || read_bytes >= MAX_READ_BYTES {
                    let next_page_token = format!("{} {}", due.at_ms, due.id);
                    return Ok(Listing { items, next_page_token });
                }
            }
            Ok(Listing { items, next_page_token: String::new() })
        };
        shard.search(list).await
    }

    /// Returns the ids of the batches that this call has cancelled.
    pub async fn cancel_delayed(
        &self,
        caller: &Caller,
        topic: &str,
        ids: Vec<u64>,
    ) -> Result<Vec<u64>, Error> {
        self.node.require(caller, Right::Append(topic))?;
        limits::check_name("topic", topic)?;
        limits::check_size("ids", ids.len(), limits::CANCELLED_BATCHES, "batches")?;
        let ids = Arc::new(BTreeSet::from_iter(ids));
        let attempt = || async {
            let shard = self.router.latest(Target::Partition(topic)).await?;
            let ids = ids.clone();
            let partitions = partitions_named(&shard, topic)?;
            let find = move |store: &Arc<Store>| {
                let schedule = store.state().schedule.clone();
                let mut reader = DelayedReader::new(store);
                let mut dues = Vec::new();
                for due in BTreeSet::from_iter(ids.iter().filter_map(|&id| schedule.with_id(id))) {
                    if let Delayed::Pending(pending) = reader.read(due)?
                        && partitions.contains(&pending.partition.id)
                    {
                        dues.push(due);
                    }
                }
                Ok(dues)
            };
            let dues = shard.search(find).await?;
            if dues.is_empty() {
                return Ok(Vec::new());
            }
            let cancel = control::Kind::Cancel(dues.iter().copied().collect());
            let shard_id = self.router.shard_of(Target::Partition(topic));
            administer(&self.router, shard_id, cancel).await?;
            Ok(dues.iter().map(|due| due.id).collect())
        };
        retry_on_conflict(attempt).await
    }
}

/// All of a topic's partitions, or the one further partition that has this name.
fn partitions_named(shard: &Shard, name: &str) -> Result<BTreeSet<PartitionId>, Error> {
    let partitions = partitions_of(&shard.state().topics, name)?;
    let names_the_topic = *partitions[0].name == *name;
    let named = partitions.iter().filter(|partition| names_the_topic || *partition.name == *name);
    Ok(named.map(|partition| partition.id).collect())
}
