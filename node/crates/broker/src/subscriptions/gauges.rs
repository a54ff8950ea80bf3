//! The figures that a node reports of subscriptions.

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
use tokio::time::sleep;

use crate::subscriptions::Subscriptions;

const INTERVAL: Duration = Duration::from_secs(1);
/// Finding the oldest records takes no more than one part in so many of the time.
const REST_FACTOR: u32 = 20;

impl Subscriptions {
    pub(crate) async fn find_oldest_records(self: Arc<Self>) {
        let find = |store: &Arc<Store>| {
            let (state, mut found) = (store.state().clone(), BTreeMap::new());
            for subscription in state.subscriptions.iter() {
                found.extend(
                    oldest_timestamp_ms(store, &state, subscription)?
                        .map(|ms| (subscription.id, ms)),
                );
            }
            Ok(found)
        };
        loop {
            let began = Instant::now();
            let has_any = |shard: &Arc<Shard>| shard.state().subscriptions.iter().next().is_some();
            if let Some(shard) = self.router.local(ShardId::Catalog).filter(has_any) {
                match shard.read_store(find).await {
                    Ok(found) => *self.oldest_timestamps_ms.lock() = found,
                    // The shard has logged it, if it is a fault of the disk.
                    Err(error) => {
                        tracing::debug!(error = %Failure::from(error), "cannot find the oldest records")
                    }
                }
            }
            sleep(INTERVAL.max(REST_FACTOR * began.elapsed())).await;
        }
    }

    pub(crate) fn gauges(
        &self,
        access: &Access,
        state: &ShardState,
        clock_ms: u64,
    ) -> Vec<SubscriptionGauges> {
        let (oldest, now_ms) =
            (self.oldest_timestamps_ms.lock().clone(), self.node.client_env().unix_ms());
        let shown =
            state.subscriptions.iter().filter(|it| access.shows_position(&it.name, &it.topic));
        let gauges = Figures::of_each(state, shown, clock_ms).map(|(it, figures)| {
            let Figures {
                backlog,
                in_flight,
                retrying,
                dead_letters,
                missed,
                blocked_keys,
                is_full,
            } = figures;
            let since_ms = oldest.get(&it.id).filter(|_| backlog + in_flight + retrying > 0);
            SubscriptionGauges {
                topic: it.topic.to_string(),
                name: it.name.to_string(),
                acknowledged: it.counts.acknowledged,
                oldest_age: Duration::from_millis(
                    since_ms.map_or(0, |ms| now_ms.saturating_sub(*ms).max(0) as u64),
                ),
                backlog,
                in_flight,
                retrying,
                dead_letters,
                missed,
                blocked_keys,
                is_full,
            }
        });
        gauges.collect()
    }
}
