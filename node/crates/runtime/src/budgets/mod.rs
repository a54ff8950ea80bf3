//! What the clients of one node may take of it, all together.
//!
//! No client may make the node run out of memory, or keep the others waiting. Each resource has a budget,
//! and each budget has its own answer to a shortage:
//!
//! | Budget | Bounds | When it is spent, a request |
//! | --- | --- | --- |
//! | [`Admission`] | The bytes of appends in flight | Waits, or is refused |
//! | [`PageBudget`] | The pages that readers have yet to take | Gets a small page |
//! | [`UnpackBudget`] | The batches that are being unpacked | Waits |
//! | [`WorkLimiter`] | Long work on other threads | Queues |
//! | [`Throttle`] | Reads of old records from the disk | Is slowed |
//! | [`MemoryPool`] | All that connections hold | May lose its connection |

mod admission;
mod pages;
mod throttle;
mod unpacking;
mod work;

use std::sync::Arc;

pub use admission::{Admission, ClientQuota, Intake, Permit, WhenFull};
pub use pages::{PageBudget, PagePermit};
pub use throttle::{RateSample, Throttle};
pub use unpacking::{Reservation, UnpackBudget};
pub use work::{Resource, WorkLimiter};

use crate::env::Env;
use crate::metrics::Metrics;
use crate::net::MemoryPool;

const MIN_CLIENT_MEMORY_BYTES: usize = 256 << 20;
/// The pool has at least this much for each connection, so a node that is set up for
/// more connections than usual has room for them.
const MEMORY_BYTES_PER_CONNECTION: usize = 64 << 10;

pub struct Budgets {
    pub admission: Admission,
    pub pages: PageBudget,
    pub unpacking: Arc<UnpackBudget>,
    pub work: WorkLimiter,
    pub cold_reads: Throttle,
    pub memory: Arc<MemoryPool>,
}

impl Budgets {
    /// `env` is that of the threads for clients.
    pub fn start(env: &Env, max_connections: usize, metrics: &Metrics) -> Arc<Self> {
        let memory_bytes =
            MIN_CLIENT_MEMORY_BYTES.max(max_connections * MEMORY_BYTES_PER_CONNECTION);
        let memory = MemoryPool::new(memory_bytes, metrics.counters.closed_for_memory.clone());
        let budgets = Arc::new(Self {
            admission: Admission::default(),
            pages: PageBudget::default(),
            work: WorkLimiter::new(env.clone()),
            cold_reads: Throttle::default(),
            unpacking: Arc::new(UnpackBudget::within(memory.clone())),
            memory,
        });
        env.spawn(budgets.clone().reclaim_stalled_pages());
        budgets
    }

    /// A reader that has stalled keeps its connection until another reader needs the memory of its pages.
    async fn reclaim_stalled_pages(self: Arc<Self>) {
        loop {
            tokio::time::sleep(pages::RECLAIM_INTERVAL).await;
            if self.pages.take_shortage() {
                self.memory.close_stalled();
            }
        }
    }
}
