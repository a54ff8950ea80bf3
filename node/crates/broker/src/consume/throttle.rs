//! Tells the node's [`Throttle`](raftlog_runtime::budgets::Throttle) how busy the disk is.

use std::time::Duration;

use raftlog_runtime::budgets::RateSample;
use raftlog_runtime::config::ColdReadRate;
use raftlog_runtime::env::Instant;
use raftlog_shard::Shard;

use crate::consume::Reader;

/// The log counts as busy for this long after each flush. It must outlast a hiccup of the appends,
/// or the readers that it frees take the cores and the disk, and cause the next hiccup.
const BUSY_AFTER_FLUSH: Duration = Duration::from_millis(200);

impl Reader {
    /// `None` if readers are free now.
    fn sample_rate(&self, shard: &Shard) -> Option<RateSample> {
        let (setting, disk) = (self.node.dynamic().cold_read_rate?, self.node.disk_health());
        let bytes_per_second = match setting {
            ColdReadRate::Auto => disk.spare_rate(),
            ColdReadRate::BytesPerSecond(rate) => rate,
        };
        // A slow disk finishes few flushes, and needs the readers out of its way the most.
        let is_busy = disk.has_flushed_within(BUSY_AFTER_FLUSH)
            || shard.log_progress().syncing_since.is_some();
        is_busy.then(|| RateSample {
            at: Instant::now(),
            bytes_per_second,
            flushed_bytes: disk.flushed_bytes(),
        })
    }

    pub(crate) fn is_throttle_in_force(&self, shard: &Shard) -> bool {
        self.sample_rate(shard).is_some()
    }

    /// Waits for the turn of a reader that has just read `bytes` from the device.
    pub(crate) async fn wait_for_throttle(&self, shard: &Shard, bytes: u64) {
        let on_pause = |pause: Duration| {
            if self.node.dynamic().cold_read_rate == Some(ColdReadRate::Auto) {
                self.node.disk_health().note_waiting_reader();
            }
            self.node.metrics().counters.read_pauses.inc_by(pause.as_secs_f64());
        };
        self.node.budgets().cold_reads.wait(bytes, || self.sample_rate(shard), on_pause).await;
    }
}
