//! Keeps removed records out of the subscriptions. An erasure does that itself, unless its leader is lost.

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
/// It pauses so many times as long as a look took.
const PAUSE_FACTOR: u32 = 10;
const MAX_PAUSE: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(super) struct DropRemovedRecords {
    looked_at: Option<Hidden>,
}

/// It changes whenever a look may find more.
type Hidden = (u64, Option<LogIndex>, Version);

fn last_hiding(state: &ShardState) -> Hidden {
    (state.cleaning.hidden_before, state.retention.trimmed(), state.version())
}

impl LeaderJob for DropRemovedRecords {
    async fn step(&mut self, shard: &Arc<Shard>) {
        let began = Instant::now();
        let hiding = Some(last_hiding(&shard.state()));
        if hiding != self.looked_at && shard.drop_removed_records().await.is_ok() {
            self.looked_at = hiding;
        }
        sleep(CHECK_INTERVAL.max(MAX_PAUSE.min(PAUSE_FACTOR * began.elapsed()))).await;
    }
}
