//! The broker: everything that a client can ask of the cluster, in no protocol's terms.
//!
//! A front end decodes a request, says who the [`Caller`] is, calls one method of one part of the
//! [`Broker`], and encodes the result or the [`Error`]. All rules are on this side, so every protocol gets
//! the same ones: rights, limits, memory budgets, and what a read may see. A part reaches a shard only
//! through the router, and so works alike on the leader and on any other node.
//!
//! The parts share the small modules beside them: `metadata.rs` looks topics up, `changes.rs` gets an
//! operator's change into the log, and `ownership.rs` says which token may use a group or a subscription.
//! [`peer_port`] takes the requests that other nodes forward, and hands each to its part.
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

pub use admin::{BackupChunk, Brokers, ClusterAdmin, ClusterChange, Endpoint, MemberInfo};
pub use changes::retry_on_conflict;
pub use consume::{
    FetchPartition, FindRequest, PageFormat, Poll, Polled, ReadRequest, Reader, Start,
};
pub use groups::{Commit, Groups};
pub use listing::Listing;
pub use metadata::{MetadataView, TopicPartition, TopicPin};
pub use produce::{
    AdmittedRequest, Answers, Appended, Appender, HeldMessage, PartitionCounts, Slot, Submitter,
    ValidatedBatch,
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
    Change, DEFAULT_KEEP_TOMBSTONES_MS, NamedProducer, Overview, ProducerInfo, Selection,
    SettingsChange, TopicAdmin,
};
pub use transact::Transactions;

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
        let router = Router::new(node.clone());
        let appender = Appender::new(node.clone());
        let groups = Groups::new(node.clone());
        let subscriptions = Subscriptions::start(node.clone());
        Arc::new(Self {
            transactions: Transactions {
                node: node.clone(),
                router: router.clone(),
                appender: appender.clone(),
                groups: groups.clone(),
                subscriptions: subscriptions.clone(),
            },
            appender,
            reader: Reader::new(node.clone()),
            topics: TopicAdmin::new(node.clone()),
            groups,
            cluster: ClusterAdmin::new(node.clone()),
            status: Status::new(node.clone(), subscriptions.clone()),
            subscriptions,
            node,
            router,
        })
    }

    /// Its settings, security and metrics.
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
