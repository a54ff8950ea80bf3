//! The stages of an append on the leader. Each is timed, and has a timeout of its own.

use std::time::Duration;

use raftlog_proto::v1::Timings;

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize,
)]
pub enum Stage {
    Queue,
    PageCache,
    Flush,
    Quorum,
    Apply,
}

impl Stage {
    pub const ALL: [Self; 5] =
        [Self::Queue, Self::PageCache, Self::Flush, Self::Quorum, Self::Apply];

    pub fn name(self) -> &'static str {
        ["queue", "page_cache", "flush", "quorum", "apply"][self as usize]
    }

    pub fn micros(self, timings: &Timings) -> u64 {
        let Timings { queue_us, page_cache_us, flush_us, quorum_us, apply_us } = *timings;
        [queue_us, page_cache_us, flush_us, quorum_us, apply_us][self as usize]
    }

    /// The stage that took longest.
    pub fn slowest(timings: &Timings) -> Self {
        Self::ALL.into_iter().max_by_key(|stage| stage.micros(timings)).unwrap_or(Self::Queue)
    }

    pub fn total_micros(timings: &Timings) -> u64 {
        Self::ALL.iter().map(|stage| stage.micros(timings)).sum()
    }

    pub fn timeout(self, timeouts: &Timeouts) -> Duration {
        match self {
            Self::Queue | Self::PageCache => timeouts.page_cache,
            Self::Flush => timeouts.flush,
            Self::Quorum => timeouts.quorum,
            Self::Apply => timeouts.apply,
        }
    }
}

/// The settings `timeouts.*`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Timeouts {
    pub page_cache: Duration,
    pub flush: Duration,
    pub quorum: Duration,
    pub apply: Duration,
    pub slow_append: Duration,
}
