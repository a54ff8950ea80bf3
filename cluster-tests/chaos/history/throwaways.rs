//! What became of the producers and groups that exist only to fill the nodes' tables.

use std::time::Duration;

use raftlog_client::Reason;

/// With no more positions of other clients than this, the smallest table has room for Kafka's.
pub const FEW_POSITIONS: usize = 10;
/// Beyond `groups.expire_after`.
const ROOM_WITHIN: Duration = Duration::from_secs(10);

/// A batch has one record, and is known by its serial number.
#[derive(Clone, Debug, Default)]
pub struct Throwaways {
    /// The offset that each attempt got, or why its sequence was refused.
    pub answers: Vec<(u64, Result<u64, Reason>)>,
    /// All that the topic held, before each truncation and at the end.
    pub contents: Vec<Vec<u64>>,
}

#[derive(Clone, Debug, Default)]
pub struct KafkaGroups {
    /// `groups.expire_after` on most nodes. `None` if the table is too large to fill.
    pub expire_after: Option<Duration>,
    pub committed: usize,
    /// For each group that was found without its position, the most that it can have been idle.
    pub dropped_after: Vec<Duration>,
    /// How long a new group waited for room, once the faults had ended.
    pub last_wait: Duration,
}

impl KafkaGroups {
    /// How long a new group may have to wait for room.
    pub fn room_timeout(&self) -> Duration {
        self.expire_after.unwrap_or_default() + ROOM_WITHIN
    }
}
