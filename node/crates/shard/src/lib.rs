//! A shard: one Raft group, as one node runs it.
//!
//! The members of a group keep the same log. One of them, the leader, appends entries, and an entry
//! is committed once a majority has it. Every member applies the committed entries to its own copy
//! of the state, so any member can serve reads, and any voter can take over when the leader fails.
//! The crate `raftlog-store` has one node's files and state, and knows of no other node. This crate
//! keeps those copies equal.
//!
//! # The layers
//!
//! Each layer uses only those before it.
//!
//! 1. [`peers`] has the connections to the other members, and what is known of their health.
//! 2. [`repair`] replaces damaged entries with another member's copy. It lies below Raft, because
//!    Raft cannot start on a log that it cannot read.
//! 3. [`raft`] elects a leader, replicates the log and applies it. It offers mechanisms, such as
//!    "submit this entry" and "resign", and never decides when to use them.
//! 4. The *group's policy* makes those decisions, as methods of [`Shard`]. It says what may enter
//!    the log (`propose.rs`, `submissions.rs`, `disk_space.rs`, `rewrite_lock.rs`), who is in the group and who leads
//!    it (`membership.rs`, `transfer/`), and which version, settings and clock the leader goes by
//!    (`version.rs`, `agreement.rs`). `archive/` keeps this node's files of the archive whole.
//! 5. `leader/` is all that lives for one term on the leader: jobs such as retention and the
//!    cleaner, the coordinator of consumer groups, and the dispatchers of work queues.
//!
//! A write goes down through the layers. [`Shard::wait_for_leader`] finds the leader, which is
//! either another node or a [`LocalLeader`]. That proposes the entry, the policy refuses it or
//! submits it to Raft, and Raft sends it to the peers. A read stays on its node: it waits for
//! [`Shard::read_barrier`], and then looks at the local copy.
//!
//! # A shard's life
//!
//! [`Shard::open`] returns a shard that is complete and running. It serves until something raises
//! an [`Exit`](raftlog_runtime::exit::Exit). The supervisor then closes it, and may open another on
//! the same directory. Whoever still holds the old shard gets errors from it, and can change no
//! file. But the old shard keeps deleted segments on the disk, so nothing that waits for a client
//! may hold on to a shard.
#![expect(missing_docs, reason = "an inner layer of the node, with no stable API")]

mod agreement;
mod archive;
mod backup;
mod disk_space;
mod inflight;
mod leader;
mod membership;
pub mod peer_api;
pub mod peers;
mod propose;
pub mod raft;
mod reading;
pub mod repair;
mod retries;
mod rewrite_lock;
mod shared_settings;
mod submissions;
#[cfg(test)]
mod tests;
mod transfer;
mod v1;
mod version;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

pub use archive::ConfiguredBucket;
use archive::{Copies, Upkeep, WatchedBucket};
pub use backup::Backup;
use inflight::InflightProposals;
use leader::Leadership;
pub use leader::{LocalLeader, OVERTIME, RemoteLeader, Route};
pub use membership::JoinKind;
use parking_lot::MutexGuard;
pub use propose::{Class, Committed, Pending, Proposal};
use raftlog_core::{LogIndex, Progress};
use raftlog_proto::v1::Disk;
use raftlog_runtime::budgets::Budgets;
use raftlog_runtime::config::{DynamicConfig, Scrub};
use raftlog_runtime::env::Env;
use raftlog_runtime::error::Error;
use raftlog_runtime::exit::with_next_step;
use raftlog_runtime::timing::Timing;
use raftlog_state::entry::batches::Room;
use raftlog_state::stored::Member;
use raftlog_state::version::Version;
use raftlog_state::{Partition, ShardState};
use raftlog_store::{Storage, Store, Subject, Watch};
pub use retries::ProducerBatch;
pub use submissions::Burst;
use submissions::Submissions;
use tokio::sync::watch;
use tokio::time::timeout;
pub use version::VersionSurvey;

use crate::peer_api::Laggard;
use crate::peers::Peers;
use crate::raft::{ConsensusService, Follower, Leader, LeaderState, Replica, Report};
use crate::repair::Repairer;

/// What a shard is made of.
pub struct ShardParts {
    /// This node, as the others know it.
    pub member: Member,
    pub storage: Arc<Storage>,
    pub repairer: Arc<Repairer>,
    pub peers: Arc<Peers>,
    pub dynamic: watch::Receiver<DynamicConfig>,
    pub budgets: Arc<Budgets>,
    /// The threads that serve clients.
    pub client_env: Env,
    pub scrub: Scrub,
    pub bucket: Option<ConfiguredBucket>,
    /// `storage.kind` is `memory`, so no flush makes anything durable.
    pub in_memory: bool,
}

/// This node's running copy of one Raft group.
pub struct Shard {
    member: Member,
    storage: Arc<Storage>,
    store: Arc<Store>,
    repairer: Arc<Repairer>,
    bucket: Option<Arc<WatchedBucket>>,
    copies: Copies,
    upkeep: Upkeep,
    replica: Arc<Replica>,
    peers: Arc<Peers>,
    dynamic: watch::Receiver<DynamicConfig>,
    budgets: Arc<Budgets>,
    client_env: Env,
    in_memory: bool,
    /// `None` unless this node leads.
    leadership: watch::Sender<Option<Arc<Leadership>>>,
    inflight: InflightProposals,
    submissions: Arc<Submissions>,
    /// While this is set, new proposals wait, because leadership is about to move.
    transfer_in_progress: watch::Sender<bool>,
    /// Each [`LocalLeader`] has a clone, so a transfer can count who is still about to propose.
    proposers: Arc<()>,
    /// Held while the membership is being changed, or the version raised.
    changing_members: tokio::sync::Mutex<()>,
    /// A rewrite holds it for reading, and a change that hides records for writing. See
    /// `rewrite_lock.rs`.
    rewrite_lock: Arc<tokio::sync::RwLock<()>>,
    /// Whether this node knows the settings and clocks of a majority. See `agreement.rs`.
    has_met_a_majority: AtomicBool,
    /// Held while the voters are being greeted to learn those.
    greeting_voters: tokio::sync::Mutex<()>,
}

impl Shard {
    /// Loads the state, starts Raft, and starts the shard's tasks in the storage's scope.
    pub async fn open(parts: ShardParts) -> anyhow::Result<Arc<Self>> {
        let ShardParts {
            member,
            storage,
            repairer,
            peers,
            dynamic,
            budgets,
            client_env,
            scrub,
            bucket,
            in_memory,
        } = parts;
        let env = storage.env.clone();

        let store_files = storage.clone();
        let active_version = peers.active_version().clone();
        let unpacking = budgets.unpacking.clone();
        let opened =
            env.blocking(move || Store::open(store_files, active_version, unpacking)).await;
        let (store, resumed_from) = opened.map_err(with_next_step)?;
        let replica = Replica::start(
            member.node_id,
            store.clone(),
            &resumed_from,
            repairer.clone(),
            peers.clone(),
        );
        let replica = replica.await.map_err(with_next_step)?;

        env.spawn(peers.clone().keep_connected(member.name.clone()));
        env.spawn(repair::watch_files(repairer.clone()));
        env.spawn(repair::free_a_full_disk(repairer.clone()));
        env.spawn(repair::scrub(repairer.clone(), store.clone(), scrub));
        env.spawn(store.clone().sweep_schedule());
        let submissions = Arc::<Submissions>::default();
        env.spawn(
            submissions.clone().submit_to(replica.clone(), Room::new(storage.log.segment_bytes())),
        );
        let shard = Arc::new(Self {
            member,
            storage,
            store,
            repairer,
            bucket: bucket.map(|bucket| WatchedBucket::new(bucket).into()),
            copies: Copies::default(),
            upkeep: Upkeep::default(),
            replica,
            peers,
            dynamic,
            budgets,
            client_env,
            in_memory,
            leadership: watch::Sender::new(None),
            inflight: InflightProposals::default(),
            submissions,
            transfer_in_progress: watch::Sender::new(false),
            proposers: Arc::default(),
            changing_members: tokio::sync::Mutex::default(),
            rewrite_lock: Arc::default(),
            has_met_a_majority: AtomicBool::new(false),
            greeting_voters: tokio::sync::Mutex::default(),
        });
        env.spawn(shard.clone().log_initial_version());
        env.spawn(shard.clone().follow_flush_mode());
        env.spawn(leader::lead_each_won_term(shard.clone()));
        shard.watch_for_a_better_leader();
        shard.start_archive_tasks(scrub);
        Ok(shard)
    }

    /// Makes these members the first entry, unless this node has an entry or has voted.
    pub async fn initialize(&self, members: Vec<Member>) -> anyhow::Result<()> {
        self.replica.initialize(members).await
    }

    /// Stops Raft, and then drains, flushes and seals the log.
    pub async fn close(&self) -> anyhow::Result<()> {
        self.replica.stop().await?;
        Ok(self.storage.blocking(|storage| storage.log.close()).await?)
    }

    /// Stops as a crash would. The log goes first, because Raft may be waiting for it.
    pub async fn abort(&self) -> anyhow::Result<()> {
        self.storage.blocking(|storage| storage.log.abort()).await;
        self.replica.stop().await
    }

    /// Returns once the shard is about to be closed, for whatever reason.
    pub async fn ended(&self) {
        self.storage.exit.raised().await;
    }

    pub fn has_ended(&self) -> bool {
        self.storage.exit.is_raised()
    }

    fn env(&self) -> &Env {
        &self.storage.env
    }

    pub fn client_env(&self) -> &Env {
        &self.client_env
    }

    pub fn budgets(&self) -> &Budgets {
        &self.budgets
    }

    fn timing(&self) -> &Timing {
        self.peers.timing()
    }

    pub fn member(&self) -> &Member {
        &self.member
    }

    pub fn peers(&self) -> &Peers {
        &self.peers
    }

    /// For the peer port.
    pub fn consensus_service(&self) -> ConsensusService {
        self.replica.consensus_service()
    }
}

/// Reading. Every node does it from its own copy.
impl Shard {
    /// What has been applied here. Never hold it across an `await`.
    pub fn state(&self) -> MutexGuard<'_, ShardState> {
        self.store.state()
    }

    pub fn partition(&self, name: &str) -> Result<Partition, Error> {
        self.state().partition(name).cloned().ok_or_else(|| Error::TopicNotFound(name.to_owned()))
    }

    /// The same partition as it is now.
    pub fn refresh(&self, partition: &Partition) -> Result<Partition, Error> {
        let current = self.state().topics.get(partition.id).cloned();
        current.ok_or_else(|| Error::TopicDeleted(partition.name.to_string()))
    }

    pub fn watch(&self, subjects: impl IntoIterator<Item = Subject>) -> Watch {
        self.store.watchers.watch(subjects)
    }

    /// The retention clock, by which leases run out.
    pub fn clock_ms(&self) -> u64 {
        self.store.clock_ms()
    }

    /// Returns once this copy shows everything that was acknowledged before the call.
    ///
    /// The node learns from the leader how far the log is committed, and waits until it has applied
    /// that much. So any node can serve a linearizable read from its own copy.
    pub async fn read_barrier(&self) -> Result<(), Error> {
        let limit = self.timing().leader_wait;
        let index = timeout(limit, self.replica.read_index()).await.map_err(|_| Error::NoLeader)?;
        let caught_up = async {
            // The sender is the store's, so the channel stays open.
            let mut applied = self.store.applied.subscribe();
            applied.wait_for(|applied| *applied >= Some(index)).await.ok();
            // A first leader logs the version a moment after it can serve reads.
            while self.state().version() < Version::OLDEST_SERVED {
                applied.changed().await.ok();
            }
        };
        match timeout(limit, caught_up).await {
            Ok(()) => Ok(()),
            Err(_) if self.applied() < Some(index) => Err(Error::CatchingUp),
            Err(_) => Err(Error::StillAtVersion1),
        }
    }
}

/// Observing. None of it waits for Raft or the disk.
impl Shard {
    pub fn leader(&self) -> Leader {
        self.replica.leader()
    }

    pub fn watch_leader(&self) -> watch::Receiver<LeaderState> {
        self.replica.watch_leader()
    }

    /// Whether this node leads, or its leader's heartbeats reach it.
    pub fn is_reached_by_leader(&self) -> bool {
        self.replica.is_reached_by_leader()
    }

    /// True on a leader that no majority answers.
    pub fn is_cut_off(&self) -> bool {
        self.replica.cut_off_for().is_some()
    }

    pub fn report(&self) -> Report {
        self.replica.report()
    }

    /// Empty unless this node leads. Sorted by name.
    pub fn followers(&self) -> Vec<Follower> {
        self.replica.followers()
    }

    /// Ask only on the leader. A sole voter may declare that records are lost, since no other node
    /// can have them.
    fn is_the_only_voter(&self) -> bool {
        self.followers().iter().all(|follower| !follower.is_voter)
    }

    /// Empty unless this node leads.
    pub fn laggards(&self) -> Vec<Laggard> {
        self.replica.laggards()
    }

    pub fn applied(&self) -> Option<LogIndex> {
        *self.store.applied.borrow()
    }

    pub fn log_progress(&self) -> Progress {
        self.storage.log.progress()
    }

    pub fn shrink_entry_cache(&self, bytes: usize) {
        self.storage.log.shrink_cache(bytes);
        self.store.opened.clear();
    }

    pub fn log_bytes(&self) -> u64 {
        self.storage.log.view().bytes_from(LogIndex(0))
    }

    pub fn disk(&self) -> Disk {
        self.storage.describe_disk()
    }

    pub fn has_unrepaired_damage(&self) -> bool {
        self.repairer.has_unrepaired_damage()
    }

    /// The longest time for which a client has been waiting for its proposal.
    pub fn oldest_unanswered(&self) -> Duration {
        self.inflight.oldest_unanswered().map_or(Duration::ZERO, |arrived| arrived.elapsed())
    }
}
