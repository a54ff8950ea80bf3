//! The gRPC API of raftlog: generated messages and services, the limits that a request must keep, and the
//! details that a failed call carries.
//!
//! The node and its clients must agree on more than the `.proto` files can say, and this crate is the one
//! place for all of it. [`v1`] has the messages. [`limits`] has the checks that both sides run, so a client
//! refuses a request in the node's own words. A [`Failure`] says why a call failed and whether it may have
//! written anything, which is what a client needs to know before it tries again. The constants and
//! functions here spell the metadata, the headers and the names that have a meaning.
//!
//! Most programs want the crate `raftlog-client`, which retries and finds the leader. Use this crate alone
//! to make the gRPC calls yourself.

mod failure;
pub mod limits;

pub use failure::{Failure, Outcome, Reason};

/// The response metadata that names the cluster, so that a client can tell if it was replaced.
pub const CLUSTER_ID_KEY: &str = "raftlog-cluster-id";

/// An `AppendStream` call that has this metadata key gets it back in its response's headers, with the
/// leader's clock in milliseconds since the Unix epoch.
pub const CLUSTER_TIME_KEY: &str = "raftlog-cluster-time-ms";

/// Request metadata that ties a `Follow`, a `CommitOffset` or an append to one topic, so that it fails
/// with `TOPIC_NOT_FOUND` if that topic has been deleted and made again. An append may give the id from
/// `GetTopic` for any of the topic's partitions.
///
/// A `Follow` that gives `?` gets the value in its response's headers. If the topic does not exist
/// yet, the stream ends without an error once it does.
pub const TOPIC_ID_KEY: &str = "raftlog-topic-id";

/// Request metadata of an `Append` or a `Transact` whose keys were shared out by a count of partitions
/// that the client has remembered. It lists `BATCH:COUNT`, with commas between and batches numbered
/// from 0. The call fails with `TOPIC_CHANGED` if the topic of such a batch has another count by now.
pub const PARTITION_COUNTS_KEY: &str = "raftlog-partition-counts";

/// In a compacted topic, a record with a header of this name deletes its key.
pub const TOMBSTONE_HEADER: &str = "raftlog:tombstone";

/// A subscription leases the records that have the same value in this header one at a time, in order.
pub const ORDER_KEY_HEADER: &str = "raftlog:order-key";

/// A further key, by which the record is also found and erased. A record may have several.
pub const KEY_HEADER: &str = "raftlog:key";

/// The headers that a dead letter has beyond those of its record. Their values are text.
pub mod dead_letter {
    /// The topic that the record came from.
    pub const TOPIC: &str = "raftlog:dead-topic";
    /// Its partition there.
    pub const PARTITION: &str = "raftlog:dead-partition";
    /// Its offset there.
    pub const OFFSET: &str = "raftlog:dead-offset";
    /// The subscription that gave it up.
    pub const SUBSCRIPTION: &str = "raftlog:dead-subscription";
    /// How often it was delivered.
    pub const ATTEMPTS: &str = "raftlog:dead-attempts";
    /// The last reason that a worker gave.
    pub const REASON: &str = "raftlog:dead-reason";
}

/// The name under which `LogService` knows a partition of a topic.
pub fn partition_name(topic: &str, partition: u32) -> String {
    if partition == 0 { topic.to_owned() } else { format!("{topic}#{partition}") }
}

/// The topic and the number that [`partition_name`] would make this name from, for a partition above 0.
pub fn split_partition_name(name: &str) -> Option<(&str, u32)> {
    let (topic, number) = name.rsplit_once('#')?;
    let number = number.parse().ok().filter(|&number| number < limits::PARTITIONS as u32)?;
    (partition_name(topic, number) == name).then_some((topic, number))
}

/// A producer id that no person chose. It carries its time of issue, in milliseconds since the Unix
/// epoch, so that the cluster can forget it without mistaking it for a new id later.
pub fn made_up_producer_id(issued_ms: i64, random: u128) -> String {
    format!("auto-{issued_ms}-{random:032x}")
}

/// The time of issue in an id that [`made_up_producer_id`] has made.
pub fn producer_issued_ms(id: &str) -> Option<i64> {
    let (issued_ms, random) = id.strip_prefix("auto-")?.split_once('-')?;
    issued_ms.parse().ok().filter(|_| random.len() == 32)
}

/// The `.proto` files as an encoded `FileDescriptorSet`.
pub const FILE_DESCRIPTOR_SET: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

/// Code generated from `raftlog/v1/*.proto`.
///
/// A message may gain fields, so end a literal of one with `..Default::default()`.
#[allow(missing_docs)]
pub mod v1 {
    include!(concat!(env!("OUT_DIR"), "/raftlog.v1.rs"));
}
