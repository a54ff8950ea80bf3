//! The broker: everything that a client can ask of the cluster, in no protocol's terms.
//!
//! A node speaks several protocols, and a rule that lived in one port would be missing from the
//! others. So a front end only decodes a request, says who the [`Caller`] is, calls the [`Broker`],
//! and encodes the result or the [`Error`]. Rights, limits, memory budgets and what a read may see
//! are all checked on this side.
//!
//! The broker is a set of parts, such as [`Appender`] and [`Reader`], and each part owns the state
//! that it needs. A part reaches a shard only through the [`Router`], so the same code runs on the
//! leader and on any other node. Take `broker.groups.commit_offset(caller, position)` on a
//! follower:
//!
//! 1. [`Groups`] checks the caller's rights and the names, on the node that was called.
//! 2. The router finds the leader, and forwards the request to it.
//! 3. The leader's [`peer_port`] hands the request to its own [`Groups`], as [`Caller::Peer`]. This
//!    time the router finds the leader at home, and the position goes into the log.
//!
//! Several parts need to look topics up (`metadata.rs`), to log an operator's change
//! (`changes.rs`), or to know which token may use a group (`ownership.rs`). Those rules stand once,
//! beside the parts.
#![expect(missing_docs, reason = "an inner layer of the node, with no stable API")]

mod admin;
mod changes;
mod consume;
mod descriptions;
mod groups;
mod keys;
mod listing;
mod metadata;
mod ownership;
pub mod peer_port;
mod produce;
mod status;
mod subscriptions;
#[cfg(any(test, feature = "test-support"))]
pub mod test_support;
mod topics;
mod transact;
pub mod types;

use std::sync::Arc;

pub use admin::{
    BackupChunk, Brokers, ClusterAdmin, ClusterChange, Endpoint, FileFilter, FileInfo, MemberInfo,
};
pub use changes::retry_on_conflict;
pub use consume::{
    FindRequest, FollowManyRequest, PageFormat, PartitionPage, Poll, PollResult, PollSet, Polled,
    ReadRequest, Reader, Start, Wanted,
};
pub use groups::{Commit, Groups};
pub use listing::Listing;
pub use metadata::{MetadataView, TopicPartition, TopicPin};
pub use produce::{
    AdmittedRequest, Answers, Appended, Appender, HeldMessage, KafkaPayload, PartitionCounts, Slot,
    Submitter, ValidatedBatch,
};
use raftlog_cluster::Node;
use raftlog_cluster::router::Router;
use raftlog_runtime::auth::{Access, Caller};
use raftlog_runtime::budgets::Budgets;
use raftlog_runtime::env::Env;
use raftlog_runtime::error::Error;
pub use status::Status;
pub use subscriptions::{
    ReceiveRequest, Settlement, SubscriptionPlan, Subscriptions, require_worker,
};
pub use topics::{
    Change, DEFAULT_KEEP_TOMBSTONES_MS, Figures, Measurement, NamedProducer, Overview,
    ProducerInfo, Selection, SettingsChange, TopicAdmin, kafka_times,
};
pub use transact::Transactions;

/// The parts of one node's broker. All of the node's ports share them.
pub struct Broker {
    pub appender: Appender,
    pub reader: Reader,
    pub topics: TopicAdmin,
    pub groups: Groups,
    pub subscriptions: Arc<Subscriptions>,
    pub transactions: Transactions,
    pub cluster: ClusterAdmin,
    pub status: Arc<Status>,
    node: Arc<Node>,
    router: Router,
}

impl Broker {
    pub fn start(node: Arc<Node>) -> Arc<Self> {
        let appender = Appender::new(node.clone());
        let groups = Groups::new(node.clone());
        let subscriptions = Subscriptions::start(node.clone());
        let transactions = Transactions::new(
            node.clone(),
            appender.clone(),
            groups.clone(),
            subscriptions.clone(),
        );
        let status = Status::new(node.clone(), subscriptions.clone());
        Arc::new(Self {
            appender,
            reader: Reader::new(node.clone()),
            topics: TopicAdmin::new(node.clone()),
            groups,
            subscriptions,
            transactions,
            cluster: ClusterAdmin::new(node.clone()),
            status,
            router: Router::new(node.clone()),
            node,
        })
    }

    /// For the node's settings, security and metrics.
    pub fn node(&self) -> &Node {
        &self.node
    }

    /// For tasks that do a client's work.
    pub fn env(&self) -> &Env {
        self.node.client_env()
    }

    pub fn budgets(&self) -> &Budgets {
        self.node.budgets()
    }

    /// Fails for a caller that is unknown. A front end can ask before it reads a request.
    pub fn authenticate(&self, caller: &Caller) -> Result<Access, Error> {
        self.node.authenticate(caller)
    }
}
