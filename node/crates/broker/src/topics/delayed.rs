//! Listing and cancelling delayed batches.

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
use raftlog_store::delayed::Delayed;

use crate::changes::{administer, retry_on_conflict};
use crate::listing::{Listing, bad_page_token, items_per_page};
use crate::metadata::partitions_of;
use crate::topics::TopicAdmin;

/// A page ends once so much has been read for it.
const MAX_READ_BYTES: u64 = 32 << 20;

pub struct DelayedBatch {
    pub due: Due,
    pub partition: Arc<str>,
    pub records: usize,
    pub bytes: usize,
}

impl TopicAdmin {
    /// Of one topic or, without a name, of all that the caller may see. A page's token is the time
    /// and the id of the last batch that was looked at.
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
        } else if !topic.is_empty() {
            access.require(Right::See(topic))?;
            limits::check_name("topic", topic)?;
        }
        let shard = self.router.latest(ShardId::Catalog).await?;
        let wanted = (!topic.is_empty()).then(|| partitions_named(&shard, topic)).transpose()?;
        let list = move |store: &Arc<Store>| {
            let is_wanted = |id| wanted.as_ref().is_none_or(|wanted| wanted.contains(&id));
            let (schedule, mut items, mut read_bytes) =
                (store.state().schedule.clone(), Vec::new(), 0);
            for (due, held) in schedule
                .pending_after(last)
                .filter(|(_, held)| held.partition.is_none_or(is_wanted))
            {
                if let Delayed::Pending { partition: topic, request, records } =
                    store.delayed(due)?
                    && is_wanted(topic.id)
                    && access.allows(Right::See(&topic.name))
                {
                    items.push(DelayedBatch {
                        due: if is_held(due.at_ms) { Due { at_ms: i64::MAX, ..due } } else { due },
                        partition: topic.name,
                        records,
                        bytes: request.len(),
                    });
                }
                read_bytes += held.weight();
                if items.len() == items_per_page(page_size) || read_bytes >= MAX_READ_BYTES {
                    return Ok(Listing {
                        items,
                        next_page_token: format!("{} {}", due.at_ms, due.id),
                    });
                }
            }
            Ok(Listing { items, next_page_token: String::new() })
        };
        shard.search(list).await
    }

    /// Returns the ids of those that it cancelled.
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
            let (ids, partitions) = (ids.clone(), partitions_named(&shard, topic)?);
            let find = move |store: &Arc<Store>| {
                let (schedule, mut dues) = (store.state().schedule.clone(), Vec::new());
                for (due, _) in schedule.pending().filter(|(due, _)| ids.contains(&due.id)) {
                    if matches!(store.delayed(due)?, Delayed::Pending { partition: topic, .. } if partitions.contains(&topic.id))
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
            administer(&self.router, self.router.shard_of(Target::Partition(topic)), cancel)
                .await?;
            Ok(dues.iter().map(|due| due.id).collect())
        };
        retry_on_conflict(attempt).await
    }
}

/// All of a topic's partitions, or the one further partition that has this name.
fn partitions_named(shard: &Shard, name: &str) -> Result<BTreeSet<PartitionId>, Error> {
    let partitions = partitions_of(&shard.state().topics, name)?;
    let is_whole = *partitions[0].name == *name;
    Ok(partitions.iter().filter(|it| is_whole || *it.name == *name).map(|it| it.id).collect())
}
