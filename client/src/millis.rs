//! Times and durations as the API counts them, in milliseconds.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

/// Rounded up, so that nothing is delivered early.
pub(crate) fn epoch_ms(time: SystemTime) -> i64 {
    let since = time.duration_since(UNIX_EPOCH).unwrap_or_default();
    since.as_nanos().div_ceil(1_000_000).try_into().unwrap_or(i64::MAX)
}

/// A duration that is too long for the API becomes the longest that the API can name.
pub(crate) fn millis(duration: Duration) -> u32 {
    duration.as_millis().try_into().unwrap_or(u32::MAX)
}
