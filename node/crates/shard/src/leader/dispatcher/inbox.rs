//! Where requests wait for a subscription's dispatcher. An inbox lives as long as its dispatcher.
//!
//! A request that is dropped without an answer may go to the next leader. It has settled nothing, but may
//! have been granted leases.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;
use raftlog_runtime::budgets::Permit;
use raftlog_runtime::env::Instant;
use raftlog_runtime::error::Error;
use raftlog_state::stored::Settlement;
use raftlog_store::queue::LeaseLimits;
use tokio::sync::{Notify, oneshot};

use crate::peer_api::Delivery;

pub(super) type Reply<T> = oneshot::Sender<Result<T, Error>>;

/// A worker that waits for records. The broker bounds their number.
pub(super) struct Waiter {
    pub limits: LeaseLimits,
    pub deadline: Instant,
    pub reply: Reply<Vec<Delivery>>,
}

/// One call's settlements. Their bytes are bounded as those of appends are.
pub(super) struct PendingAck {
    pub settlements: Vec<Settlement>,
    pub bytes: usize,
    pub permit: Permit,
    pub reply: Reply<Vec<bool>>,
}

#[derive(Default)]
pub(super) struct PendingRequests {
    pub waiters: VecDeque<Waiter>,
    pub acks: VecDeque<PendingAck>,
    /// The body of an append to the topic, which is being proposed.
    pub announced: Option<Bytes>,
}

#[derive(Default)]
struct Inbox {
    requests: PendingRequests,
    wake: Arc<Notify>,
}

/// The inboxes of the dispatchers that run, by their subscriptions' ids.
#[derive(Default)]
pub(crate) struct Dispatchers(Mutex<BTreeMap<u32, Inbox>>);

impl Dispatchers {
    /// Adds to an inbox. If the inbox is new, returns what wakes its dispatcher, which the caller must
    /// then start.
    pub(super) fn enqueue(
        &self,
        subscription: u32,
        add: impl FnOnce(&mut PendingRequests),
    ) -> Option<Arc<Notify>> {
        let mut inboxes = self.0.lock();
        let is_new = !inboxes.contains_key(&subscription);
        let inbox = inboxes.entry(subscription).or_default();
        add(&mut inbox.requests);
        inbox.wake.notify_one();
        is_new.then(|| inbox.wake.clone())
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.lock().is_empty()
    }

    /// Shows an append to those of the subscriptions' dispatchers that run.
    pub(super) fn announce(&self, subscriptions: &[u32], body: &Bytes) {
        let mut inboxes = self.0.lock();
        for id in subscriptions {
            if let Some(inbox) = inboxes.get_mut(id) {
                inbox.requests.announced.get_or_insert_with(|| body.clone());
                inbox.wake.notify_one();
            }
        }
    }

    /// Moves what has come into the inbox to `requests`.
    pub(super) fn collect(&self, subscription: u32, requests: &mut PendingRequests) {
        if let Some(inbox) = self.0.lock().get_mut(&subscription) {
            requests.waiters.append(&mut inbox.requests.waiters);
            requests.acks.append(&mut inbox.requests.acks);
            requests.announced = inbox.requests.announced.take();
        }
    }

    /// Returns the requests that were still in the inbox.
    pub(super) fn close(&self, subscription: u32) -> PendingRequests {
        self.0.lock().remove(&subscription).map(|inbox| inbox.requests).unwrap_or_default()
    }
}
