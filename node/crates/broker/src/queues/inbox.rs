//! Where requests wait for a subscription's dispatcher. An inbox exists for as long as that runs.
//!
//! A request that is dropped without an answer may go to the next leader. It has settled nothing, but may
//! have been granted leases.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;
use raftlog_runtime::env::Instant;
use raftlog_runtime::error::Error;
use raftlog_shard::Shard;
use raftlog_shard::peer_api::Delivery;
use raftlog_shard::raft::tracker::Permit;
use raftlog_state::stored::Settlement;
use raftlog_store::queue::LeaseLimits;
use tokio::sync::{Notify, oneshot};

use crate::Broker;
use crate::queues::dispatcher::Dispatcher;

/// A larger append is not chosen from ahead, since that would hold up the thread that serves calls.
const MAX_ANNOUNCED_BYTES: usize = 64 << 10;

pub(super) type Reply<T> = oneshot::Sender<Result<T, Error>>;

/// A worker that waits for records. Their number is bounded by [`super::Queues::places`].
pub(super) struct Waiter {
    pub wish: LeaseLimits,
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
    mail: PendingRequests,
    wake: Arc<Notify>,
}

/// The leader's term, and the subscription's id.
pub(super) type Address = (u64, u32);

#[derive(Default)]
pub(super) struct Inboxes(Mutex<BTreeMap<Address, Inbox>>);

impl Inboxes {
    /// Adds what has come to `mail`.
    pub fn collect(&self, address: Address, mail: &mut PendingRequests) {
        if let Some(inbox) = self.0.lock().get_mut(&address) {
            mail.waiters.append(&mut inbox.mail.waiters);
            mail.acks.append(&mut inbox.mail.acks);
            mail.announced = inbox.mail.announced.take();
        }
    }

    /// Returns the requests that were still in it.
    pub fn close(&self, address: Address) -> PendingRequests {
        self.0.lock().remove(&address).map(|inbox| inbox.mail).unwrap_or_default()
    }
}

impl Broker {
    /// Starts the dispatcher, unless it is running.
    pub(super) fn post(
        &self,
        shard: &Arc<Shard>,
        address: Address,
        add: impl FnOnce(&mut PendingRequests),
    ) {
        let Some(broker) = self.itself.upgrade() else { return };
        let mut inboxes = self.queues.inboxes.0.lock();
        let inbox = inboxes.entry(address).or_insert_with(|| {
            let inbox = Inbox::default();
            self.env
                .spawn(Dispatcher::new(broker, shard.clone(), address, inbox.wake.clone()).run());
            inbox
        });
        add(&mut inbox.mail);
        inbox.wake.notify_one();
    }

    /// Tells the dispatchers of a topic of an append that is about to be proposed.
    pub(crate) fn announce(&self, shard: &Shard, term: u64, topic: &str, body: &Bytes) {
        if body.len() > MAX_ANNOUNCED_BYTES || self.queues.inboxes.0.lock().is_empty() {
            return;
        }
        let state = shard.state();
        let Some(name) = state.partition(topic).and_then(|it| state.subscribed_name(it.id)) else {
            return;
        };
        let ids = Vec::from_iter(state.subscriptions.of_topic(name).map(|it| it.id));
        drop(state);
        let mut inboxes = self.queues.inboxes.0.lock();
        for id in ids {
            if let Some(inbox) = inboxes.get_mut(&(term, id)) {
                inbox.mail.announced.get_or_insert_with(|| body.clone());
                inbox.wake.notify_one();
            }
        }
    }
}
