//! The broker: everything that a client can ask of the cluster, in no protocol's terms.
//!
//! A front end decodes a request, says who the [`Caller`] is, calls one method here, and encodes the
//! result or the [`Error`]. All rules are on this side, so every protocol gets the same ones: rights,
//! limits, memory budgets, finding the leader, and what a read may see.
//!
//! | File | Operations |
//! | --- | --- |
//! | `produce.rs` | Append a batch, or a stream of batches in order |
//! | `pipeline/` | Append to many partitions in order, each batch with an answer of its own |
//! | `messages.rs`, `pending.rs` | Append records that have ids in place of sequences; commit, roll back or recall them |
//! | `consume.rs` | Read a page, follow a topic, find by key |
//! | `partitions.rs`, `poll.rs` | Look partitions up by number; wait for records in many at once |
//! | `coordinator/` | The members of consumer groups, and their rebalances |
//! | `queues/` | Lease and settle the records of subscriptions; transactions |
//! | `discovery.rs` | Tell the clients of other protocols which node to call |
//! | `topics.rs`, `groups.rs` | Describe topics and producers; keep, reset and delete groups' positions |
//! | `ownership.rs` | Which token may use a group or a subscription |
//! | `overview.rs` | How large and how busy a topic is |
//! | `lifecycle.rs`, `settings.rs` | Create, update, truncate and delete topics; erase keys |
//! | `delays.rs`, `cleaning.rs` | List and cancel delayed batches; clean the log |
//! | `admin.rs`, `upgrade.rs` | Members, leadership, backups, the cluster version |
//! | `status.rs`, `diagnosis.rs` | Readiness, gauges, and the status with its verdict |
//!
//! The other files serve those. `forward.rs` gets a request to the leader, and `patience.rs` repeats it. `admission.rs` and
//! `validate.rs` let appends in. `fetch.rs`, `turns.rs` and `throttle.rs` bound what readers cost.
#![expect(missing_docs, reason = "an inner layer of the node, with no stable API")]

mod admin;
mod admission;
mod cleaning;
mod consume;
mod coordinator;
mod delays;
mod diagnosis;
mod discovery;
mod fetch;
mod forward;
mod groups;
mod lifecycle;
mod messages;
mod overview;
mod ownership;
mod partition_counts;
mod partitions;
mod patience;
mod pending;
mod pipeline;
mod poll;
mod produce;
mod queues;
mod settings;
mod status;
mod throttle;
mod topics;
mod turns;
mod upgrade;
mod validate;

use raftlog_state::version::Version;
use std::sync::atomic::AtomicU32;
use std::sync::{Arc, Weak};

pub use admin::{BackupChunk, ClusterChange, MemberInfo};
pub use admission::{AdmittedRequest, ClientQuota, WhenFull};
pub use consume::{Consistency, FindRequest, ReadRequest, Start, TopicPin};
pub use coordinator::Commit;
pub use discovery::{Brokers, Endpoint};
pub use fetch::{PageFormat, PagePermit};
pub use lifecycle::{Change, Selection};
pub use messages::{Hold, Message};
pub use overview::Overview;
pub use partition_counts::PartitionCounts;
pub use partitions::{MetadataView, TopicPartition};
pub use pending::HeldMessage;
pub use pipeline::{Answer, EpochProducer, Pipeline};
pub use poll::{FetchPartition, Poll, Polled};
pub use produce::Appended;
pub use queues::{ConsumerId, ReceiveRequest, Settlement, SubscriptionPlan};
use raftlog_cluster::{Node, Shutdown};
use raftlog_runtime::auth::{Access, Caller, Right};
use raftlog_runtime::env::Env;
use raftlog_runtime::error::Error;
use raftlog_runtime::net::MemoryPool;
use raftlog_runtime::timing::Timing;
use raftlog_shard::Shard;
pub use settings::{DEFAULT_KEEP_TOMBSTONES_MS, SettingsChange};
use tokio::sync::Semaphore;
use tokio::time::timeout;
pub use topics::{Listing, NamedProducer, ProducerInfo};
pub use validate::ValidatedBatch;

const MIN_CLIENT_MEMORY_BYTES: usize = 256 << 20;
/// So a node that is set up for more connections than usual has room for them.
const MEMORY_BYTES_PER_CONNECTION: usize = 64 << 10;

pub struct Broker {
    /// For the tasks that a request starts.
    itself: Weak<Self>,
    node: Arc<Node>,
    /// On the threads for clients.
    env: Env,
    /// What clients' connections hold, on any port.
    memory: Arc<MemoryPool>,
    /// Where clients reach this node.
    address: String,
    admission: admission::Admission,
    readers: fetch::ReaderBudget,
    turns: turns::WorkLimiter,
    throttle: throttle::Throttle,
    backups: Arc<Semaphore>,
    coordinator: coordinator::Coordinator,
    queues: queues::Queues,
    /// For Kafka producers' ids. It begins at random, so that no other node or process gives the same ids.
    producer_serial: AtomicU32,
}

impl Broker {
    pub fn new(node: Arc<Node>, env: Env) -> Arc<Self> {
        let memory_bytes = MIN_CLIENT_MEMORY_BYTES
            .max(node.config().connections.in_all * MEMORY_BYTES_PER_CONNECTION);
        let broker = Arc::new_cyclic(|itself| Self {
            itself: itself.clone(),
            memory: MemoryPool::new(
                memory_bytes,
                node.metrics().counters.closed_for_memory.clone(),
            ),
            turns: turns::WorkLimiter::new(env.cores()),
            address: node.member().client_address,
            admission: admission::Admission::new(),
            readers: fetch::ReaderBudget::default(),
            throttle: throttle::Throttle::default(),
            backups: Arc::new(Semaphore::new(admin::MAX_BACKUPS)),
            coordinator: coordinator::Coordinator::default(),
            queues: queues::Queues::default(),
            producer_serial: AtomicU32::new(env.random() as u32),
            node,
            env,
        });
        broker.env.spawn(broker.clone().reclaim_stalled_pages());
        broker.env.spawn(broker.clone().keep_groups());
        broker.env.spawn(broker.clone().dead_letter_unattended());
        broker.env.spawn(broker.clone().find_oldest_records());
        broker.env.spawn(broker.clone().renew_leases_in_custody());
        broker
    }

    /// For tasks that do a client's work.
    pub fn env(&self) -> &Env {
        &self.env
    }

    pub fn memory(&self) -> &Arc<MemoryPool> {
        &self.memory
    }

    pub fn node(&self) -> &Node {
        &self.node
    }

    /// Fails for a caller that is unknown. A front end can ask before it reads a request.
    pub fn authenticate(&self, caller: &Caller) -> Result<Access, Error> {
        self.node.security().access(caller)
    }

    /// By the tokens that are in force now.
    fn require(&self, caller: &Caller, right: Right<'_>) -> Result<(), Error> {
        self.authenticate(caller)?.require(right)
    }

    /// Waits until no append is in flight.
    pub async fn drained(&self) {
        self.admission.drained().await;
    }

    fn timing(&self) -> &Timing {
        &self.node.config().timing
    }

    fn check_not_stopping(&self) -> Result<(), Error> {
        if self.node.has_reached(Shutdown::Draining) { Err(Error::Stopping) } else { Ok(()) }
    }

    /// The shard, once it shows everything that was acknowledged before this call.
    ///
    /// The node learns from the leader how far the log is committed, and waits until it has applied
    /// that much. So any node can serve a linearizable read from its own copy.
    async fn read_barrier(&self) -> Result<Arc<Shard>, Error> {
        let limit = self.timing().leader_wait;
        loop {
            let shard =
                timeout(limit, self.node.wait_for_shard()).await.map_err(|_| Error::NoLeader)?;
            let caught_up = async {
                let index =
                    timeout(limit, shard.read_index()).await.map_err(|_| Error::NoLeader)?;
                let applied = async {
                    shard.wait_until_applied(index).await;
                    // A first leader logs the version a moment after it can serve reads.
                    shard.wait_for_version(Version::OLDEST_SERVED).await;
                };
                timeout(limit, applied).await.map_err(|_| Error::CatchingUp)
            };
            tokio::select! {
                biased;
                caught_up = caught_up => return caught_up.map(|()| shard.clone()),
                () = shard.ended() => {}
            }
        }
    }

    async fn shard_at(&self, consistency: Consistency) -> Result<Arc<Shard>, Error> {
        self.check_not_stopping()?;
        match consistency {
            Consistency::Linearizable => self.read_barrier().await,
            Consistency::Local => {
                let opened = timeout(self.timing().leader_wait, self.node.wait_for_shard());
                opened.await.map_err(|_| Error::Starting)
            }
        }
    }
}
