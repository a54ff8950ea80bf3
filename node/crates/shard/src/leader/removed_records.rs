//! Takes records that have left their topics out of the subscriptions.
//!
//! An erasure does that itself, unless its leader is lost first. This job catches that case, and the
//! records that retention or a truncation has removed.

use std::sync::Arc;
use std::time::Duration;

use raftlog_core::LogIndex;
use raftlog_runtime::env::Instant;
use raftlog_state::ShardState;
use raftlog_state::version::Version;
use tokio::time::sleep;

use crate::Shard;
use crate::leader::LeaderJob;

const CHECK_INTERVAL: Duration = Duration::from_millis(500);
/// The job pauses this many times as long as a search took.
const PAUSE_FACTOR: u32 = 10;
const MAX_PAUSE: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(super) struct DropRemovedRecords {
    searched_at: Option<Removals>,
}

/// How far records have been removed. This changes whenever a search may find more.
#[derive(PartialEq, Eq)]
struct Removals {
    hidden_before: u64,
    trimmed: Option<LogIndex>,
    /// No search is made before version 3.
    version: Version,
}

impl Removals {
    fn of(state: &ShardState) -> Self {
        Self {
            hidden_before: state.cleaning.hidden_before,
            trimmed: state.retention.trimmed(),
            version: state.version(),
        }
    }
}

impl LeaderJob for DropRemovedRecords {
    async fn step(&mut self, shard: &Arc<Shard>) {
        let began = Instant::now();
        let removals = Some(Removals::of(&shard.state()));
        if removals != self.searched_at && shard.drop_removed_records().await == Ok(true) {
            self.searched_at = removals;
        }
        sleep((PAUSE_FACTOR * began.elapsed()).clamp(CHECK_INTERVAL, MAX_PAUSE)).await;
    }
}
