//! The bound on bytes in flight. A request takes its share before it is read, and keeps it until
//! it has been both flushed and answered.

use std::sync::Arc;
use std::time::{Duration, Instant};

use raftlog_proto::{Failure, limits};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tonic::Status;

use super::failures::overloaded;
use super::framing::Incoming;
use crate::ledger::command::Draft;

const BUDGET_BYTES: u32 = 64 << 20;
/// What a request costs beyond its own bytes, so that tiny ones are bounded too.
const OVERHEAD_BYTES: usize = 2 << 10;
/// Longer than any stage may take by default. Past it, the log is not moving at all.
const LONGEST_WAIT: Duration = Duration::from_secs(15);

/// What happens to a request when the budget is spent.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum WhenFull {
    Refuse,
    /// For a stream. Its sender is slowed by HTTP/2's flow control.
    Wait,
}

/// An append that has been let in.
pub struct Admitted {
    pub draft: Draft,
    pub permit: Arc<OwnedSemaphorePermit>,
    pub arrived: Instant,
}

pub struct Admission(Arc<Semaphore>);

impl Default for Admission {
    fn default() -> Self {
        Self(Arc::new(Semaphore::new(BUDGET_BYTES as usize)))
    }
}

impl Admission {
    /// Reads a message of `length` bytes, if it is within the limit and there is room for it.
    pub async fn receive(
        &self,
        incoming: &mut Incoming,
        length: usize,
        when_full: WhenFull,
    ) -> Result<Admitted, Status> {
        let began = Instant::now();
        let permit = match self.reserve(length, when_full).await {
            Ok(permit) => permit,
            Err(refusal) => return Err(incoming.refuse(length, refusal).await),
        };
        let (waited, mut draft) = (began.elapsed(), Draft::with_capacity(length));
        incoming.read(length, |part| draft.extend(part)).await?;
        // The wait for room is this node's time. The message's own way here is not.
        Ok(Admitted { draft, permit, arrived: Instant::now() - waited })
    }

    /// Lets in a request that another node has passed on.
    pub async fn adopt(&self, request: &[u8], when_full: WhenFull) -> Result<Admitted, Failure> {
        let arrived = Instant::now();
        let permit = self.reserve(request.len(), when_full).await?;
        Ok(Admitted { draft: Draft::of(request), permit, arrived })
    }

    /// Waits until nothing is in flight.
    pub async fn drained(&self) {
        // The semaphore is never closed.
        self.0.acquire_many(BUDGET_BYTES).await.ok();
    }

    async fn reserve(
        &self,
        length: usize,
        when_full: WhenFull,
    ) -> Result<Arc<OwnedSemaphorePermit>, Failure> {
        limits::check_size("batch", length, limits::BATCH_BYTES, "bytes")?;
        let cost = (length + OVERHEAD_BYTES) as u32;
        let mut permit = self.0.clone().try_acquire_many_owned(cost).ok();
        if permit.is_none() && when_full == WhenFull::Wait {
            let waited =
                tokio::time::timeout(LONGEST_WAIT, self.0.clone().acquire_many_owned(cost));
            permit = waited.await.ok().and_then(Result::ok);
        }
        let full = || overloaded(&format!("{} MiB of appends are in flight", BUDGET_BYTES >> 20));
        permit.map(Arc::new).ok_or_else(full)
    }
}
