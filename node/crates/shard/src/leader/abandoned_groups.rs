//! Makes room for positions, by dropping those of the Kafka groups that have been idle longest.

use std::sync::Arc;
use std::time::Duration;

use raftlog_core::LogIndex;
use raftlog_runtime::env::Instant;
use raftlog_state::ShardState;
use raftlog_state::stored::GroupExpiry;
use raftlog_state::stored::control::Kind;
use tokio::time::sleep;

use crate::Shard;
use crate::leader::LeaderJob;

const CHECK_INTERVAL: Duration = Duration::from_millis(250);
/// The job pauses this many times as long as its search took.
const PAUSE_FACTOR: u32 = 10;
/// A longer search lengthens the pause no further.
const MAX_COUNTED_SEARCH: Duration = Duration::from_secs(1);
/// What one entry drops, which bounds the time to apply it.
const MAX_GROUPS: usize = 2000;
const ENOUGH_POSITIONS: u64 = 20_000;

pub(super) struct ExpireAbandonedGroups;

impl LeaderJob for ExpireAbandonedGroups {
    async fn step(&mut self, shard: &Arc<Shard>) {
        let mut searched_for = Duration::ZERO;
        if let Some(idle_since) = idle_since(shard) {
            let state = shard.state().clone();
            let began = Instant::now();
            let expiries = shard.env().blocking(move || expiries(&state, idle_since)).await;
            searched_for = began.elapsed();
            for expiry in expiries {
                let groups = expiry.groups.len();
                if shard.commit_control(Kind::ExpireGroups(expiry)).await.is_err() {
                    break;
                }
                tracing::info!(groups, "dropped the positions of abandoned Kafka groups");
            }
        }
        let pause = PAUSE_FACTOR * searched_for.min(MAX_COUNTED_SEARCH);
        sleep(CHECK_INTERVAL.max(pause)).await;
    }
}

/// The last entry that is as old as `groups.expire_after`. `None` while there is room.
fn idle_since(shard: &Shard) -> Option<LogIndex> {
    if !shard.state().is_short_of_positions() {
        return None;
    }
    let expire_after_ms = shard.agreed_settings().groups_expire_after_ms;
    let idle_from_ms = shard.store.clock_ms().checked_sub(expire_after_ms)?;
    shard.state().retention.last_entry_at(idle_from_ms)
}

/// The abandoned groups, divided among entries of a bounded size.
fn expiries(state: &ShardState, idle_since: LogIndex) -> Vec<GroupExpiry> {
    let mut expiries = Vec::<GroupExpiry>::new();
    let mut positions_in_last = 0;
    for (group, positions) in state.abandoned_groups(idle_since) {
        let has_room = |last: &&mut GroupExpiry| {
            last.groups.len() < MAX_GROUPS && positions_in_last < ENOUGH_POSITIONS
        };
        match expiries.last_mut().filter(has_room) {
            Some(last) => last.groups.push(group.to_string()),
            None => {
                expiries.push(GroupExpiry {
                    groups: vec![group.to_string()],
                    idle_since: idle_since.0,
                });
                positions_in_last = 0;
            }
        }
        positions_in_last += positions;
    }
    expiries
}
