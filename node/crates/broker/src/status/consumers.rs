//! What the verdict and the metrics say about groups and subscriptions. There may be a million
//! positions, so these functions are given a copy of the state, on a blocking thread.

use std::cmp::Reverse;

use raftlog_runtime::metrics::GroupLag;
use raftlog_state::{GroupPosition, ShardState};
use raftlog_store::queue::Figures;

/// A scrape has a series for at most so many positions.
pub const MAX_GROUP_SERIES: usize = 100_000;
/// It chooses them among so many. Unread partitions count too, so there can be more than the state holds.
pub const MAX_RANKED_POSITIONS: usize = 5_000_000;

/// How many consumers are in trouble.
#[derive(Clone, Copy, Default)]
pub struct ConsumerTroubles {
    pub overtaken_groups: u64,
    pub overtaken_subscriptions: u64,
    pub full_subscriptions: u64,
}

impl ConsumerTroubles {
    pub fn count(state: &ShardState, clock_ms: u64) -> Self {
        let mut troubles = Self { overtaken_groups: state.overtaken_groups(), ..Self::default() };
        for (_, figures) in Figures::of_each(state, state.subscriptions.iter(), clock_ms) {
            troubles.overtaken_subscriptions += u64::from(figures.missed > 0);
            troubles.full_subscriptions += u64::from(figures.is_full);
        }
        troubles
    }
}

/// Up to `limit` positions, and how many are left out. Those that have missed records are kept first,
/// and then those that lag the most.
pub fn worst_lags(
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
    for GroupPosition { group, topic, lag, missed, .. } in positions {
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
            topic: "t".into(),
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
