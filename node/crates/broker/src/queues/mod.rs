//! Work queues: the workers of a subscription lease records, and settle each one.
//!
//! - `work.rs`: receiving and settling, on any node
//! - `dispatcher.rs` and `inbox.rs`: the leader's side of that
//! - `lease.rs`: the tokens that workers hold
//! - `custody.rs`: leases that a node renews for its worker
//! - `transact.rs`: appends, positions and acknowledgements in one entry
//! - `manage.rs` and `settings.rs`: creating, describing, resetting and deleting subscriptions
//! - `upkeep.rs`: what a node does for them unasked

mod custody;
mod dispatcher;
mod inbox;
mod lease;
mod manage;
mod settings;
mod transact;
mod upkeep;
mod work;

use std::collections::BTreeMap;

pub use custody::ConsumerId;
use parking_lot::Mutex;
use raftlog_runtime::auth::{Access, Right};
use raftlog_runtime::error::Error;
use raftlog_state::limits::MAX_WAITING_WORKERS;
pub use settings::SubscriptionPlan;
use tokio::sync::Semaphore;
pub use work::{ReceiveRequest, Settlement};

pub(crate) struct Queues {
    inboxes: inbox::Inboxes,
    custody: Mutex<custody::LeaseRenewer>,
    /// One for each `Receive` that this node may serve at once.
    places: Semaphore,
    /// Of each subscription's oldest unsettled record. A scrape must not wait for the disk to find it.
    oldest_timestamps_ms: Mutex<BTreeMap<u32, i64>>,
}

impl Default for Queues {
    fn default() -> Self {
        Self {
            inboxes: inbox::Inboxes::default(),
            custody: Mutex::default(),
            places: Semaphore::new(MAX_WAITING_WORKERS),
            oldest_timestamps_ms: Mutex::default(),
        }
    }
}

/// A subscription's name counts as that of a group.
fn require_worker(access: &Access, topic: &str, name: &str) -> Result<(), Error> {
    access.require(Right::Read(topic))?;
    access.require(Right::Group(name))
}
