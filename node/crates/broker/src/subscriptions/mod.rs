//! Work queues: the workers of a subscription lease records, and settle each one.
//!
//! The node that a worker calls checks its rights and its tokens, and the leader's dispatcher does the rest.
//!
//! - `work.rs`: receiving and settling
//! - `manage.rs` and `settings.rs`: creating, describing, resetting and deleting subscriptions
//! - `gauges.rs`: the figures that a node reports of them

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
    /// One for each `Receive` that this node may serve at once.
    places: Semaphore,
    /// Of each subscription's oldest unsettled record. A scrape must not wait for the disk to find it.
    oldest_timestamps_ms: Mutex<BTreeMap<u32, i64>>,
}

impl Subscriptions {
    pub(crate) fn start(node: Arc<Node>) -> Arc<Self> {
        let subscriptions = Arc::new(Self {
            router: Router::new(node.clone()),
            node,
            places: Semaphore::new(MAX_WAITING_WORKERS),
            oldest_timestamps_ms: Mutex::default(),
        });
        subscriptions.node.client_env().spawn(subscriptions.clone().find_oldest_records());
        subscriptions
    }
}

/// A subscription's name counts as that of a group.
pub fn require_worker(access: &Access, topic: &str, name: &str) -> Result<(), Error> {
    access.require(Right::Read(topic))?;
    access.require(Right::Group(name))
}
