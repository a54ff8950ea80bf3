//! The leader's clock, as a producer reckons it. Delays count on that one, so this host's may be wrong.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use raftlog_proto::CLUSTER_TIME_KEY;
use tokio::time::Instant;
use tonic::metadata::MetadataMap;

use super::epoch_ms;

/// The leader's clock may be set meanwhile, or another node may lead.
const LIFETIME: Duration = Duration::from_secs(10);

pub(super) struct ClusterClock {
    time: SystemTime,
    /// No later than the moment at which the clock showed `time`, so that nothing is due early.
    at: Instant,
}

impl ClusterClock {
    /// From the headers of a call that began at `asked_at`. A node of the first release tells no
    /// time, and this host's clock is then all that there is.
    pub(super) fn from_headers(headers: &MetadataMap, asked_at: Instant) -> Self {
        let millis = headers.get(CLUSTER_TIME_KEY).and_then(|it| it.to_str().ok()?.parse().ok());
        match millis.and_then(|millis| UNIX_EPOCH.checked_add(Duration::from_millis(millis))) {
            Some(time) => Self { time, at: asked_at },
            None => Self { time: SystemTime::now(), at: Instant::now() },
        }
    }

    pub(super) fn is_stale(&self) -> bool {
        self.at.elapsed() > LIFETIME
    }

    /// What the clock will show `delay` after `start`.
    pub(super) fn ms_after(&self, start: Instant, delay: Duration) -> i64 {
        // One of the two differences is zero.
        let at_start = self.time + (start - self.at) - (self.at - start);
        at_start.checked_add(delay).map_or(i64::MAX, epoch_ms)
    }
}
