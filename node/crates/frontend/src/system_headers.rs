//! How the Kafka and RocketMQ ports keep a user's headers apart from their own.
//!
//! Both ports store what a record has no field for in *system headers*, whose names begin with `raftlog:`.
//! A user's header may have such a name too, and must not gain a meaning by it. So a producer's
//! `raftlog:time` is stored as `raftlog:user:raftlog:time`, and consumers get it back without the prefix.

pub const SYSTEM_PREFIX: &str = "raftlog:";
pub const USER_PREFIX: &str = "raftlog:user:";
