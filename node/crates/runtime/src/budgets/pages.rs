//! The memory of pages of records.
//!
//! Pages that clients have not taken yet share one memory budget. When it is spent, pages become
//! small, and the connections that have stopped taking theirs are closed. So readers that stall
//! slow the others down for a few seconds, and do not stop them.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::env::Instant;
use crate::error::Error;

const BUDGET_BYTES: usize = 64 << 20;
/// A page of up to this size needs no share of the budget.
const SMALL_PAGE_BYTES: usize = 8 << 10;
pub(super) const RECLAIM_INTERVAL: Duration = Duration::from_millis(500);
const LARGE_RECORD_TIMEOUT: Duration = Duration::from_secs(5);

/// A page's share of the budget. Dropping it gives the share back.
#[derive(Default)]
pub struct PagePermit(Option<OwnedSemaphorePermit>);

impl PagePermit {
    pub fn allowed_bytes(&self) -> usize {
        self.0.as_ref().map_or(0, OwnedSemaphorePermit::num_permits).max(SMALL_PAGE_BYTES)
    }

    /// Gives back what a page of this size does not need.
    pub fn shrink_to(self, bytes: usize) -> Self {
        Self(self.0.and_then(|mut permit| permit.split(bytes)))
    }
}

pub struct PageBudget {
    bytes: Arc<Semaphore>,
    /// A reader has got less than it asked for, since the last call of `take_shortage`.
    was_short: AtomicBool,
}

impl Default for PageBudget {
    fn default() -> Self {
        Self { bytes: Arc::new(Semaphore::new(BUDGET_BYTES)), was_short: AtomicBool::new(false) }
    }
}

impl PageBudget {
    /// Never waits. Returns how many bytes the page may have, which are few if the budget is spent.
    pub fn take(&self, bytes: usize) -> (PagePermit, usize) {
        let permit = PagePermit(self.bytes.clone().try_acquire_many_owned(bytes as u32).ok());
        let allowed_bytes = bytes.min(permit.allowed_bytes());
        if allowed_bytes < bytes {
            self.was_short.store(true, Ordering::Relaxed);
        }
        (permit, allowed_bytes)
    }

    /// Whether a reader has got less than it asked for, since the last call.
    pub(super) fn take_shortage(&self) -> bool {
        self.was_short.swap(false, Ordering::Relaxed)
    }

    /// For a record that is larger than the share that its page got.
    pub async fn wait_for(&self, bytes: usize) -> Result<PagePermit, Error> {
        let mut permit = std::pin::pin!(self.bytes.clone().acquire_many_owned(bytes as u32));
        let began = Instant::now();
        while began.elapsed() < LARGE_RECORD_TIMEOUT {
            match tokio::time::timeout(RECLAIM_INTERVAL / 2, &mut permit).await {
                Ok(permit) => return Ok(PagePermit(permit.ok())),
                Err(_) => self.was_short.store(true, Ordering::Relaxed),
            }
        }
        Err(Error::Overloaded("other readers have yet to take 64 MiB of pages".into()))
    }
}
