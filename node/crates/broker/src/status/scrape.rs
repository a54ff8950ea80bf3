//! The metrics that a scrape returns.
//!
//! Counters are kept as things happen, but gauges are worked out for each scrape. There may be a
//! million positions, so that work is done on a copy of the state, on a blocking thread.

use std::cmp::Reverse;
use std::sync::Arc;

use bytes::Bytes;
use raftlog_cluster::router::ShardId;
use raftlog_proto::v1::Role;
use raftlog_runtime::auth::Caller;
use raftlog_runtime::metrics::{FollowerGauges, Gauges, GroupLag, ShardGauges};
use raftlog_runtime::net::Meter;
use raftlog_shard::Shard;
use raftlog_shard::raft::Follower;
use raftlog_state::GroupPosition;

use crate::status::Status;
use crate::status::shared_runs::Turn;

/// A scrape has a series for at most so many positions.
const MAX_GROUP_SERIES: usize = 100_000;
/// A scrape chooses its series among so many positions. Unread partitions count too, so there can
/// be more than the state holds.
const MAX_RANKED_POSITIONS: usize = 5_000_000;

impl Status {
    /// The metrics, as OpenMetrics text. The groups of a topic are named only to a caller who may
    /// know of them. Scrapes that share a text count it once, on the `meter` of the first.
    pub async fn scrape(
        self: &Arc<Self>,
        caller: Caller,
        meter: Arc<Meter>,
    ) -> Result<Bytes, std::fmt::Error> {
        let status = self.clone();
        let scrape = move |turn: Turn| async move {
            let env = status.node.client_env().clone();
            let render = move || status.node.metrics().counters.render(status.gauges(&caller));
            let text = env.blocking(render).await;
            let pause = turn.elapsed();
            turn.end_with_pause(pause);
            Ok(meter.until_sent(text?.into()))
        };
        self.scrapes.join(self.node.client_env(), caller, scrape).await
    }

    fn gauges(&self, caller: &Caller) -> Gauges {
        let env = self.node.env();
        let certificate = self.node.security().tls();
        let shard = self.router.local(ShardId::Catalog);
        Gauges {
            page_faults: env.page_faults(),
            client_memory_bytes: self.node.budgets().memory.used_bytes(),
            certificate_valid_seconds: certificate.map(|tls| tls.expires_at - env.unix_ms() / 1000),
            has_outdated_secrets: self.node.security().is_outdated(),
            shard: shard.map(|shard| self.shard_gauges(caller, &shard)),
        }
    }

    fn shard_gauges(&self, caller: &Caller, shard: &Shard) -> ShardGauges {
        let access = self.node.authenticate(caller).ok();
        let state = shard.state().clone();
        let shown = access.iter().flat_map(|access| {
            let (only_group, last) = (None, None);
            let positions = state.positions_after(only_group, last).take(MAX_RANKED_POSITIONS);
            positions.filter(|position| access.shows_position(&position.group, &position.partition))
        });
        let (groups, omitted_positions) = worst_lags(shown, MAX_GROUP_SERIES);
        let producers = state.producer_counts();
        let open_transactions = state.schedule.held_count();
        let delayed_batches = state.schedule.len() - open_transactions;
        let report = shard.report();
        let is_leader = report.role == Role::Leader;
        let followers = if is_leader { shard.followers() } else { Vec::new() };
        let follower_gauges = |Follower { peer, lag, .. }| FollowerGauges {
            name: peer.name.clone(),
            lag_entries: lag,
            differs: peer.differs(),
            disk: peer.disk(),
        };
        ShardGauges {
            is_leader: is_leader && !shard.is_cut_off(),
            term: report.term,
            cluster_version: self.node.active_version(),
            oldest_unanswered: shard.oldest_unanswered(),
            delayed_batches,
            open_transactions,
            erasures: state.erasures.len(),
            positions: state.positions.len(),
            remembered_producers: producers.remembered,
            forgotten_producer_names: producers.forgotten_names,
            is_short_of_room: is_leader && !shard.short_of_room().is_empty(),
            log_bytes: shard.log_bytes(),
            disk: shard.disk(),
            archive: shard.archive_status(),
            has_bucket: shard.has_bucket(),
            groups,
            omitted_positions,
            subscriptions: access.map_or_else(Vec::new, |access| {
                self.subscriptions.gauges(&access, &state, shard.clock_ms())
            }),
            followers: followers.into_iter().map(follower_gauges).collect(),
        }
    }
}

/// Up to `limit` positions, and how many are left out. The positions that have missed records are
/// kept first, and then those that lag the most.
fn worst_lags(
    positions: impl Iterator<Item = GroupPosition>,
    limit: usize,
) -> (Vec<GroupLag>, usize) {
    let keep_worst = |lags: &mut Vec<GroupLag>| {
        if lags.len() > limit {
            lags.select_nth_unstable_by_key(limit, |lag| Reverse((lag.missed, lag.records)));
            lags.truncate(limit);
        }
    };
    let mut lags = Vec::new();
    let mut count = 0;
    for GroupPosition { group, partition: topic, lag, missed, .. } in positions {
        lags.push(GroupLag { group, topic, records: lag, missed });
        count += 1;
        if lags.len() == 2 * limit {
            keep_worst(&mut lags);
        }
    }
    keep_worst(&mut lags);
    let omitted = count - lags.len();
    (lags, omitted)
}

#[cfg(test)]
mod tests {
    use raftlog_core::PartitionId;

    use super::*;

    #[test]
    fn past_the_limit_a_scrape_keeps_the_groups_that_are_worst_off() {
        let position = |number: u64| GroupPosition {
            group: number.to_string(),
            partition: "t".into(),
            partition_id: PartitionId(0),
            offset: 0,
            end_offset: 0,
            lag: number * 37 % 100,
            missed: u64::from(number == 0),
        };
        let (lags, omitted) = worst_lags((0..100).map(position), 3);
        let mut kept = Vec::from_iter(lags.iter().map(|lag| (lag.records, lag.missed)));
        kept.sort_unstable();
        assert_eq!((kept, omitted), (vec![(0, 1), (98, 0), (99, 0)], 97));
    }
}
