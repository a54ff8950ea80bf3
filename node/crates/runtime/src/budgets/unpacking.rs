//! The memory in which batches are unpacked.
//!
//! A kilobyte can unpack to megabytes, so its size on the wire or the disk says nothing. Whoever unpacks a large
//! batch reserves the result's size first, and waits if others have the budget. That goes for producers'
//! batches, for readers and for the leader's own jobs. A reservation is held only while a thread works on its
//! batch, and never while a client is waited for, so each wait is short.

use std::sync::Arc;

use parking_lot::{Condvar, Mutex};

use crate::net::MemoryPool;

const BUDGET_BYTES: usize = 48 << 20;
/// So little needs no reservation, since each thread unpacks one batch at a time.
const SMALL_UNPACKED_BYTES: usize = 256 << 10;

pub struct UnpackBudget {
    queue: Mutex<Queue>,
    changed: Condvar,
    /// Reservations count toward the bound on what clients make the node hold.
    pool: Arc<MemoryPool>,
}

/// Reservations are served in order, so that small ones never starve a large one.
#[derive(Default)]
struct Queue {
    reserved_bytes: usize,
    next_ticket: u64,
    served_tickets: u64,
}

/// Dropping it gives the memory back.
pub struct Reservation<'a> {
    budget: &'a UnpackBudget,
    bytes: usize,
}

impl Default for UnpackBudget {
    fn default() -> Self {
        Self::within(MemoryPool::unlimited())
    }
}

impl UnpackBudget {
    pub(super) fn within(pool: Arc<MemoryPool>) -> Self {
        Self { queue: Mutex::default(), changed: Condvar::new(), pool }
    }

    /// A thread must have no other reservation. Blocks, unless `bytes` are few.
    pub fn reserve(&self, bytes: usize) -> Reservation<'_> {
        if bytes <= SMALL_UNPACKED_BYTES {
            return Reservation { budget: self, bytes: 0 };
        }
        let bytes = bytes.min(BUDGET_BYTES);
        let mut queue = self.queue.lock();
        let ticket = queue.next_ticket;
        queue.next_ticket += 1;
        self.changed.wait_while(&mut queue, |queue| {
            queue.served_tickets != ticket || queue.reserved_bytes + bytes > BUDGET_BYTES
        });
        queue.served_tickets += 1;
        queue.reserved_bytes += bytes;
        drop(queue);
        self.changed.notify_all();
        self.pool.add_unmetered(bytes);
        Reservation { budget: self, bytes }
    }
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        if self.bytes > 0 {
            self.budget.pool.remove_unmetered(self.bytes);
            self.budget.queue.lock().reserved_bytes -= self.bytes;
            self.budget.changed.notify_all();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::env::Env;

    #[tokio::test]
    async fn a_reservation_waits_until_the_budget_has_room() {
        let pool = MemoryPool::unlimited();
        let budget = Arc::new(UnpackBudget::within(pool.clone()));
        let first = budget.reserve(BUDGET_BYTES - 1);
        let (waiter, seen) = (budget.clone(), pool.clone());
        let env = Env::os();
        let second = env.blocking(move || (waiter.reserve(1 << 20), seen.used_bytes()).1);
        let release = async {
            while budget.queue.lock().next_ticket < 2 {
                tokio::task::yield_now().await;
            }
            assert_eq!(pool.used_bytes(), BUDGET_BYTES - 1);
            drop(first);
        };
        assert_eq!(tokio::join!(second, release).0, 1 << 20);
        assert_eq!(pool.used_bytes(), 0);
    }
}
