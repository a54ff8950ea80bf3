//! The figures that a node reports of subscriptions.
//!
//! All but one of the figures come from the state. The age of the oldest unsettled record takes a
//! read of the log, so a task looks it up in the background.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use raftlog_cluster::router::ShardId;
use raftlog_proto::Failure;
use raftlog_runtime::auth::Access;
use raftlog_runtime::env::Instant;
use raftlog_runtime::metrics::SubscriptionGauges;
use raftlog_shard::Shard;
use raftlog_state::ShardState;
use raftlog_store::Store;
use raftlog_store::queue::{Figures, oldest_timestamp_ms};
use raftlog_store::unreadable::Unreadable;
use tokio::time::sleep;

use crate::subscriptions::Subscriptions;

const INTERVAL: Duration = Duration::from_secs(1);
/// The pause after a search for the oldest records is at least so many times as long as the search.
const PAUSE_FACTOR: u32 = 20;

impl Subscriptions {
    /// The gauges of the subscriptions that the caller may see.
    pub(crate) fn gauges(
        &self,
        access: &Access,
        state: &ShardState,
        clock_ms: u64,
    ) -> Vec<SubscriptionGauges> {
        let oldest_timestamps_ms = self.oldest_timestamps_ms.lock().clone();
        let now_ms = self.node.client_env().unix_ms();
        let shown = state
            .subscriptions
            .iter()
            .filter(|subscription| access.shows_position(&subscription.name, &subscription.topic));
        let gauges = Figures::of_each(state, shown, clock_ms).map(|(subscription, figures)| {
            let has_unsettled = figures.backlog + figures.in_flight + figures.retrying > 0;
            let oldest_ms = oldest_timestamps_ms.get(&subscription.id).filter(|_| has_unsettled);
            let age_ms = oldest_ms.map_or(0, |&oldest_ms| now_ms.saturating_sub(oldest_ms).max(0));
            SubscriptionGauges {
                topic: subscription.topic.to_string(),
                name: subscription.name.to_string(),
                acknowledged: subscription.counts.acknowledged,
                oldest_age: Duration::from_millis(age_ms as u64),
                backlog: figures.backlog,
                in_flight: figures.in_flight,
                retrying: figures.retrying,
                dead_letters: figures.dead_letters,
                missed: figures.missed,
                blocked_keys: figures.blocked_keys,
                is_full: figures.is_full,
            }
        });
        gauges.collect()
    }

    /// Keeps `oldest_timestamps_ms` up to date, for as long as the node runs.
    pub(super) async fn track_oldest_records(self: Arc<Self>) {
        let has_any = |shard: &Arc<Shard>| shard.state().subscriptions.iter().next().is_some();
        loop {
            let began = Instant::now();
            if let Some(shard) = self.router.local(ShardId::Catalog).filter(has_any) {
                match shard.read_store(find_oldest_timestamps_ms).await {
                    Ok(found) => *self.oldest_timestamps_ms.lock() = found,
                    // The shard has logged the error, if it is a fault of the disk.
                    Err(error) => {
                        tracing::debug!(error = %Failure::from(error), "cannot find the oldest records")
                    }
                }
            }
            sleep(INTERVAL.max(PAUSE_FACTOR * began.elapsed())).await;
        }
    }
}

/// Blocks.
fn find_oldest_timestamps_ms(store: &Arc<Store>) -> Result<BTreeMap<u32, i64>, Unreadable> {
    let state = store.state().clone();
    let mut found = BTreeMap::new();
    for subscription in state.subscriptions.iter() {
        if let Some(timestamp_ms) = oldest_timestamp_ms(store, &state, subscription)? {
            found.insert(subscription.id, timestamp_ms);
        }
    }
    Ok(found)
}
