//! The bound on bytes in flight. A request takes its share before it is read, and keeps it until
//! it has been both flushed and answered.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::OptionFuture;
use raftlog_proto::{Failure, limits};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tonic::Status;

use super::failures::overloaded;
use super::framing::Incoming;
use super::turnstile::BurstLimiter;
use crate::state::command::EntryBuffer;
use crate::types::trace::Permit;

const BUDGET_BYTES: u32 = 64 << 20;
/// One client cannot take all of it, however slowly it sends.
const VISITOR_BUDGET_BYTES: usize = 48 << 20;
const VISITOR_CALLS: usize = 16_384;
/// What a request costs beyond its own bytes, so that tiny ones are bounded too.
const OVERHEAD_BYTES: usize = 2 << 10;
/// Longer than any stage may take by default. Past it, the log is not moving at all.
const MAX_WAIT: Duration = Duration::from_secs(15);

/// What happens to a request when the budget is spent.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum WhenFull {
    Refuse,
    /// For a stream. Its sender is slowed by HTTP/2's flow control.
    Wait,
}

/// What all the connections from one address share.
#[derive(Clone)]
pub struct ClientQuota {
    budget: Arc<Semaphore>,
    calls: Arc<Semaphore>,
}

impl Default for ClientQuota {
    fn default() -> Self {
        let [budget, calls] =
            [VISITOR_BUDGET_BYTES, VISITOR_CALLS].map(Semaphore::new).map(Arc::new);
        Self { budget, calls }
    }
}

impl ClientQuota {
    pub fn begin_call(&self) -> Result<OwnedSemaphorePermit, Failure> {
        let busy = |_| overloaded(&format!("this address has {VISITOR_CALLS} calls open"));
        self.calls.clone().try_acquire_owned().map_err(busy)
    }
}

/// An append that has been let in.
pub struct Admitted {
    pub draft: EntryBuffer,
    pub permit: Permit,
    pub arrived: Instant,
}

pub struct Admission {
    budget: Arc<Semaphore>,
    turnstile: Arc<BurstLimiter>,
}

impl Admission {
    pub fn start() -> Self {
        let budget = Arc::new(Semaphore::new(BUDGET_BYTES as usize));
        Self { budget, turnstile: BurstLimiter::start() }
    }

    /// Reads a message of `length` bytes, if it is within the limit and there is room for it.
    pub async fn receive(
        &self,
        visitor: &ClientQuota,
        incoming: &mut Incoming,
        length: usize,
        when_full: WhenFull,
    ) -> Result<Admitted, Status> {
        let began = Instant::now();
        let permit = match self.reserve(Some(visitor), length, when_full).await {
            Ok(permit) => permit,
            Err(refusal) => return Err(incoming.refuse(length, refusal).await),
        };
        let (waited, mut draft) = (began.elapsed(), EntryBuffer::with_capacity(length));
        incoming.read(length, |part| draft.extend(part)).await?;
        // The wait for room and for a turn is this node's time. The message's own way here is not.
        Ok(Admitted { draft, permit, arrived: Instant::now() - waited })
    }

    /// Lets in a request that another node has passed on.
    pub async fn adopt(&self, request: &[u8], when_full: WhenFull) -> Result<Admitted, Failure> {
        let arrived = Instant::now();
        let permit = self.reserve(None, request.len(), when_full).await?;
        Ok(Admitted { draft: EntryBuffer::of(request), permit, arrived })
    }

    /// Waits until nothing is in flight.
    pub async fn drained(&self) {
        // The semaphore is never closed.
        self.budget.acquire_many(BUDGET_BYTES).await.ok();
    }

    async fn reserve(
        &self,
        visitor: Option<&ClientQuota>,
        length: usize,
        when_full: WhenFull,
    ) -> Result<Permit, Failure> {
        limits::check_size("batch", length, limits::BATCH_BYTES, "bytes")?;
        let cost = (length + OVERHEAD_BYTES) as u32;
        let own = OptionFuture::from(visitor.map(|it| take(&it.budget, cost, when_full)))
            .await
            .transpose()?;
        let permit = Arc::new((own, take(&self.budget, cost, when_full).await?));
        self.turnstile.pass().await;
        Ok(permit)
    }
}

async fn take(
    budget: &Arc<Semaphore>,
    cost: u32,
    when_full: WhenFull,
) -> Result<OwnedSemaphorePermit, Failure> {
    let mut permit = budget.clone().try_acquire_many_owned(cost).ok();
    if permit.is_none() && when_full == WhenFull::Wait {
        let waited = tokio::time::timeout(MAX_WAIT, budget.clone().acquire_many_owned(cost));
        permit = waited.await.ok().and_then(Result::ok);
    }
    permit.ok_or_else(|| overloaded("too many bytes of appends are in flight"))
}
