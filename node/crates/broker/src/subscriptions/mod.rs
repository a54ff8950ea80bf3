//! Work queues: the workers of a subscription lease records, and settle each one.
//!
//! A group has one position in each partition, so one slow record holds up all behind it. A
//! subscription instead *leases* each record to a worker for a while. The worker then *settles* the
//! record: it acknowledges it, asks for a retry, or extends the lease. A record whose lease runs
//! out goes to another worker, and one that fails too often goes to a dead-letter topic.
//!
//! Each lease comes with a signed token, which the worker may bring to any node. The node that a
//! worker calls checks its rights and its tokens (`work.rs`), and the leader's dispatcher does the
//! rest.

mod gauges;
mod manage;
mod settings;
mod work;

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use raftlog_cluster::Node;
use raftlog_cluster::router::Router;
use raftlog_runtime::auth::{Access, Right};
use raftlog_runtime::error::Error;
use raftlog_state::limits::MAX_WAITING_WORKERS;
pub use settings::SubscriptionPlan;
use tokio::sync::Semaphore;
pub use work::{ReceiveRequest, Settlement};

pub struct Subscriptions {
    node: Arc<Node>,
    router: Router,
    /// A permit for each `Receive` that this node may serve at once.
    receive_permits: Semaphore,
    /// The time of each subscription's oldest unsettled record, by the subscription's id. A scrape
    /// must not wait for the disk to find that time.
    oldest_timestamps_ms: Mutex<BTreeMap<u32, i64>>,
}

impl Subscriptions {
    pub(crate) fn start(node: Arc<Node>) -> Arc<Self> {
        let subscriptions = Arc::new(Self {
            router: Router::new(node.clone()),
            node,
            receive_permits: Semaphore::new(MAX_WAITING_WORKERS),
            oldest_timestamps_ms: Mutex::default(),
        });
        subscriptions.node.client_env().spawn(subscriptions.clone().track_oldest_records());
        subscriptions
    }
}

/// Fails unless the caller may work for the subscription. Its name counts as that of a group.
pub fn require_worker(access: &Access, topic: &str, name: &str) -> Result<(), Error> {
    access.require(Right::Read(topic))?;
    access.require(Right::Group(name))
}
