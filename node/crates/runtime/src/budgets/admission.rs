//! The bound on the bytes of appends in flight.
//!
//! A request takes its share before its body is read, and keeps the share until it has been both flushed
//! and answered. It takes first from its client's budget and then from the node's, so a client that waits
//! for its own budget holds none of the node's.
//!
//! A Kafka batch has no known size until it has been read and converted. Each of those steps has a fixed
//! number of slots instead, again for each client and for the node.

use std::sync::Arc;
use std::time::Duration;

use raftlog_proto::limits;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::error::Error;

const BUDGET_BYTES: u32 = 64 << 20;
/// One client cannot take the whole budget, however slowly it sends.
const CLIENT_BUDGET_BYTES: usize = 48 << 20;
const CLIENT_CALLS: usize = 16_384;
/// What a request costs beyond its own bytes, so that tiny ones are bounded too.
const OVERHEAD_BYTES: usize = 2 << 10;
/// Longer than any stage may take by default. After such a wait, the log is not moving at all.
const MAX_WAIT: Duration = Duration::from_secs(15);

/// A request's share of the budgets of bytes in flight. Dropping the last clone gives it back.
pub type Permit = Arc<dyn Send + Sync>;

/// Work that holds memory before its batches have a share of the budget.
#[derive(Clone, Copy)]
pub enum Intake {
    ShortRequest,
    /// Long requests have slots of their own, so that short ones never wait while a long one arrives.
    LongRequest,
    Conversion,
}

/// For each kind of [`Intake`], in that order.
const NODE_SLOTS: [usize; 3] = [32, 8, 8];
const CLIENT_SLOTS: [usize; 3] = [24, 6, 6];

type IntakeSlots = [Arc<Semaphore>; 3];

fn intake_slots(counts: [usize; 3]) -> IntakeSlots {
    counts.map(|count| Arc::new(Semaphore::new(count)))
}

/// What happens to a request when the budget is spent.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum WhenFull {
    Refuse,
    /// For a stream, whose sender is then slowed by the protocol's flow control.
    Wait,
}

/// What all the connections from one address share.
#[derive(Clone)]
pub struct ClientQuota {
    budget: Arc<Semaphore>,
    calls: Arc<Semaphore>,
    slots: Arc<IntakeSlots>,
}

impl Default for ClientQuota {
    fn default() -> Self {
        Self {
            budget: Arc::new(Semaphore::new(CLIENT_BUDGET_BYTES)),
            calls: Arc::new(Semaphore::new(CLIENT_CALLS)),
            slots: Arc::new(intake_slots(CLIENT_SLOTS)),
        }
    }
}

impl ClientQuota {
    /// The call counts as open until the result is dropped.
    pub fn begin_call(&self) -> Result<OwnedSemaphorePermit, Error> {
        let busy = |_| Error::Overloaded(format!("this address has {CLIENT_CALLS} calls open"));
        self.calls.clone().try_acquire_owned().map_err(busy)
    }
}

pub struct Admission {
    budget: Arc<Semaphore>,
    slots: IntakeSlots,
}

impl Default for Admission {
    fn default() -> Self {
        Self {
            budget: Arc::new(Semaphore::new(BUDGET_BYTES as usize)),
            slots: intake_slots(NODE_SLOTS),
        }
    }
}

impl Admission {
    /// Waits for a slot. Slots are given in the order in which they are asked for.
    pub async fn acquire_slot(&self, quota: &ClientQuota, intake: Intake) -> Permit {
        // The semaphores are never closed.
        let of_client = quota.slots[intake as usize].clone().acquire_owned().await.ok();
        let of_node = self.slots[intake as usize].clone().acquire_owned().await.ok();
        Arc::new((of_client, of_node))
    }

    /// Waits until no append is in flight.
    pub async fn drained(&self) {
        // The semaphore is never closed.
        self.budget.acquire_many(BUDGET_BYTES).await.ok();
    }

    /// Takes the share of a request of `length` bytes. There is no `quota` for a request that another node
    /// has forwarded, or that the node makes itself.
    pub async fn reserve(
        &self,
        quota: Option<&ClientQuota>,
        length: usize,
        when_full: WhenFull,
    ) -> Result<Permit, Error> {
        limits::check_size("batch", length, limits::BATCH_BYTES, "bytes")?;
        let cost = (length + OVERHEAD_BYTES) as u32;
        let of_client = match quota {
            Some(quota) => Some(take(&quota.budget, cost, when_full).await?),
            None => None,
        };
        let of_node = take(&self.budget, cost, when_full).await?;
        Ok(Arc::new((of_client, of_node)))
    }
}

async fn take(
    budget: &Arc<Semaphore>,
    cost: u32,
    when_full: WhenFull,
) -> Result<OwnedSemaphorePermit, Error> {
    let mut permit = budget.clone().try_acquire_many_owned(cost).ok();
    if permit.is_none() && when_full == WhenFull::Wait {
        let waited = tokio::time::timeout(MAX_WAIT, budget.clone().acquire_many_owned(cost));
        permit = waited.await.ok().and_then(Result::ok);
    }
    permit.ok_or_else(|| Error::Overloaded("too many bytes of appends are in flight".into()))
}
