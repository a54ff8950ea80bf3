//! A client for raftlog: a [`Producer`] that appends exactly once, a [`Consumer`] that reads each
//! record once, and a [`Worker`] that shares a topic's records with others. All carry on through
//! elections and dead nodes. It runs on tokio.
//!
//! ```
//! use raftlog_client::{Client, Record, Start};
//!
//! # cluster_tests::run_example(async |endpoints| {
//! let client = Client::new(endpoints)?; // such as ["127.0.0.1:7400", "127.0.0.1:7401"]
//!
//! let producer = client.producer("orders")?;
//! let receipt = producer.send(Record { value: "one".into(), ..Record::default() }).await?;
//! assert_eq!(receipt.await?.offset, Some(0)); // flushed by the leader and a majority
//!
//! let mut consumer = client.consumer("orders", Start::Oldest);
//! let stored = consumer.next().await?;
//! assert_eq!(stored.record.unwrap_or_default().value, "one");
//! # Ok(()) });
//! ```
//!
//! # Failures
//!
//! Any node takes any call, so you never need to know which one leads. When a node fails or falls silent,
//! the client repeats the call on the next one, until the [timeout](Client::with_timeout) has passed. That
//! is safe because a batch carries an id by which the cluster recognises a repeat, and because a record has
//! the same offset on every node.
//!
//! So an [`Error`] means that the cluster has refused the request, or that trying again did not help. Decide
//! by its [`reason`](Error::reason), and not by its text. After a failed write, [`Failure::outcome`] says
//! whether nothing was written, or whether the batch may still appear.
//!
//! # Which call to use
//!
//! | To | Use |
//! | --- | --- |
//! | Append many records, in order | [`Client::producer`] |
//! | Append one batch, maybe on a condition | [`Client::append`], [`Client::append_if`] |
//! | Write to several topics, all or nothing | [`Client::transact`] |
//! | Read every record, in order | [`Client::consumer`], [`Client::partitioned_consumer`] |
//! | Look records up | [`Client::read`], [`Client::find`] |
//! | Have each record handled by one of many processes | [`Client::worker`] |

mod admin;
mod appended;
mod archive;
mod atomic_write;
mod client;
mod connection;
mod consumer;
mod credentials;
mod delayed;
mod endpoints;
mod error;
mod failover;
mod groups;
mod layout;
mod millis;
#[doc(hidden)]
pub mod net;
mod partitions;
mod producer;
mod producer_ids;
mod reads;
mod retry;
mod routing;
#[cfg(test)]
mod shared_cases;
mod subscriptions;
mod topics;
mod transaction;
mod uploads;
mod v2;
mod worker;

pub use admin::Backup;
pub use appended::Appended;
pub use client::Client;
pub use consumer::{Consumer, PartitionedConsumer};
pub use credentials::Credentials;
pub use error::Error;
pub use layout::{TopicLayout, partition_for_key};
pub use partitions::PartitionedProducer;
pub use producer::{Producer, ProducerOptions, Receipt};
pub use raftlog_proto::v1::subscription::Start as SubscriptionStart;
pub use raftlog_proto::v1::{
    Ack, Action, Amount, ArchiveFile, BackupChunk, Compression, Consistency, DelayedBatch,
    Delivery, DescribeCleaningResponse, DescribeClusterResponse, DescribeProducerResponse,
    FinishUpgradeResponse, GroupPosition, Header, Member, MemberCleaning, MemberVersions,
    NamedProducer, ProducerProgress, ReadResponse, Record, ReleaseClusterResponse, Role,
    Settlement, StatusResponse, StoredRecord, StuckKey, Subscription, SubscriptionDetails, Timings,
    Topic, TopicDetails, TopicSettings,
};
pub use raftlog_proto::{
    Failure, ORDER_KEY_HEADER, Outcome, Reason, TOMBSTONE_HEADER, dead_letter, partition_name,
};
pub use reads::Start;
pub use topics::Selection;
pub use transaction::Transaction;
pub use worker::{Job, Verdict, Worker};
