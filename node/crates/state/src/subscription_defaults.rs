//! What a subscription gets for the settings that it does not name.

const SECOND_MS: u32 = 1000;
const MINUTE_MS: u32 = 60 * SECOND_MS;
const HOUR_MS: u32 = 60 * MINUTE_MS;

pub const DEFAULT_LEASE_MS: u32 = 30 * SECOND_MS;
pub const DEFAULT_ATTEMPTS: u32 = 17;
/// One pause for each retry of the default attempts. Together they come to about five hours.
pub const DEFAULT_BACKOFF_MS: [u32; 16] = [
    SECOND_MS,
    2 * SECOND_MS,
    5 * SECOND_MS,
    10 * SECOND_MS,
    20 * SECOND_MS,
    30 * SECOND_MS,
    MINUTE_MS,
    2 * MINUTE_MS,
    3 * MINUTE_MS,
    5 * MINUTE_MS,
    10 * MINUTE_MS,
    20 * MINUTE_MS,
    30 * MINUTE_MS,
    45 * MINUTE_MS,
    HOUR_MS,
    2 * HOUR_MS,
];
