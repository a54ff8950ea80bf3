//! The headers in which a record keeps what another protocol's record has, and ours has no field for.
//!
//! The names of these *system headers* begin with `raftlog:`. A user's header may have such a name too, and must
//! not gain a meaning by it. So a Kafka or RocketMQ producer's `raftlog:time` is stored as
//! `raftlog:user:raftlog:time`, and consumers get it back without the prefix.

pub const SYSTEM_PREFIX: &str = "raftlog:";
pub const USER_PREFIX: &str = "raftlog:user:";
/// Followed by the name of a header whose value is null.
pub const NULL_PREFIX: &str = "raftlog:null:";
/// The key is empty, and not null.
pub const EMPTY_KEY_HEADER: &str = "raftlog:empty-key";
/// The header that holds an event time: milliseconds since the Unix epoch, as decimal text.
pub const TIME_HEADER: &str = "raftlog:time";

/// The event time in a header, if the header is a valid [`TIME_HEADER`].
pub fn time_in(name: &str, value: &[u8]) -> Option<i64> {
    if name != TIME_HEADER {
        return None;
    }
    str::from_utf8(value).ok()?.parse().ok()
}
