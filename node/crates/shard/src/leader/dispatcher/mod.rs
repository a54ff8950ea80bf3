//! The leader's side of work queues.
//!
//! Each subscription that workers are calling has one task, its *dispatcher* (`task.rs`). Their requests
//! wait in its inbox (`inbox.rs`), and it answers them with leases, which a worker names by a signed token
//! (`token.rs`).

mod inbox;
mod task;
mod token;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
pub(super) use inbox::Dispatchers;
use inbox::{PendingAck, PendingRequests, Reply, Waiter};
use prost::Message;
use raftlog_proto::limits;
use raftlog_runtime::budgets::WhenFull;
use raftlog_runtime::env::Instant;
use raftlog_runtime::error::Error;
use raftlog_store::queue::LeaseLimits;
use task::Dispatcher;
pub use task::OVERTIME;
use tokio::sync::oneshot;
use tokio::time::sleep;

use crate::leader::Leadership;
use crate::leader::route::LocalLeader;
use crate::peer_api::{Delivery, LeaseRequest, Settlements};

/// A larger append is not announced, since choosing from it would hold up a thread that serves calls.
const MAX_ANNOUNCED_BYTES: usize = 64 << 10;
const UNATTENDED_INTERVAL: Duration = Duration::from_secs(1);

impl LocalLeader {
    /// Waits for records to lease to a worker. `None` if the dispatcher has ended without an answer.
    pub async fn lease(self, request: LeaseRequest) -> Result<Option<Vec<Delivery>>, Error> {
        let limits = LeaseLimits {
            max_records: (request.max_records as usize).clamp(1, limits::RECEIVED_RECORDS),
            lease_ms: request.lease_ms,
            is_concurrent: request.is_concurrent,
            request_id: request.id,
        };
        let deadline = Instant::now() + Duration::from_millis(request.wait_ms.into());
        let add = |requests: &mut PendingRequests, reply| {
            requests.waiters.push_back(Waiter { limits, deadline, reply })
        };
        self.ask_dispatcher(request.subscription, add).await
    }

    /// Returns whether each settlement counted. `None` if the dispatcher has ended without acting on them.
    pub async fn settle(self, request: &Settlements) -> Result<Option<Vec<bool>>, Error> {
        let bytes = request.encoded_len();
        let admission = &self.shard().budgets().admission;
        let permit = admission.reserve(None, bytes, WhenFull::Refuse).await?;
        let settlements = request.settlements.clone();
        let add = |requests: &mut PendingRequests, reply| {
            requests.acks.push_back(PendingAck { settlements, bytes, permit, reply })
        };
        self.ask_dispatcher(request.subscription, add).await
    }

    async fn ask_dispatcher<T>(
        self,
        subscription: u32,
        add: impl FnOnce(&mut PendingRequests, Reply<T>),
    ) -> Result<Option<T>, Error> {
        let (reply, answer) = oneshot::channel();
        self.into_leadership().enqueue(subscription, |requests| add(requests, reply));
        answer.await.ok().transpose()
    }

    /// Tells the dispatchers of a partition's topic of an append that is about to be proposed.
    pub fn announce(&self, partition: &str, body: &Bytes, unpacked_bytes: usize) {
        let dispatchers = &self.leadership.dispatchers;
        if body.len().max(unpacked_bytes) > MAX_ANNOUNCED_BYTES || dispatchers.is_empty() {
            return;
        }
        let state = self.shard().state();
        let Some(partition) = state.partition(partition) else { return };
        let subscriptions = state.subscriptions.of_topic(&partition.topic.name);
        let ids = Vec::from_iter(subscriptions.map(|subscription| subscription.id));
        drop(state);
        dispatchers.announce(&ids, body);
    }
}

impl Leadership {
    /// Adds to a subscription's inbox, and starts its dispatcher unless that is running.
    fn enqueue(self: &Arc<Self>, subscription: u32, add: impl FnOnce(&mut PendingRequests)) {
        if let Some(wake) = self.dispatchers.enqueue(subscription, add) {
            // The dispatcher watches for the term's end itself, because it has requests to answer then.
            self.shard.client_env().spawn(Dispatcher::new(self.clone(), subscription, wake).run());
        }
    }

    /// A record whose last lease runs out becomes a dead letter even if no worker is left to call.
    pub(super) async fn dead_letter_unattended(self: Arc<Self>) {
        loop {
            sleep(UNATTENDED_INTERVAL).await;
            let subscriptions = self.shard.state().subscriptions.clone();
            if !subscriptions.has_unsettled() {
                continue;
            }
            let clock_ms = self.shard.clock_ms();
            for subscription in subscriptions.iter() {
                if subscription.exhausted(clock_ms).next().is_some() {
                    let no_request = |_: &mut PendingRequests| ();
                    self.enqueue(subscription.id, no_request);
                }
            }
        }
    }
}
