//! The adapter to openraft. No other directory names that crate.
//!
//! Raft keeps one ordered log on every node: a leader appends entries, replicates them, and calls
//! an entry *committed* once a majority has it. openraft runs that protocol and asks for three
//! things, which this directory provides:
//!
//! | openraft wants | Here |
//! | --- | --- |
//! | A log store | `log_store.rs`, on the commit log |
//! | A state machine | `state_machine.rs`, on the [`Store`] |
//! | A network | `connection.rs` for calls out, `handlers.rs` for calls in |
//!
//! `Replica` is the handle to the running protocol. It offers mechanisms, such as submitting an
//! entry or resigning, and leaves to the shard when to use them.
//!
//! The remaining files make up for what openraft lacks or gets wrong. Most follow from one rule: a
//! slow disk must not look like a dead node. openraft's core waits for the disk, so elections,
//! heartbeats and the knowledge of who leads are all kept outside it. `docs/openraft.md` lists each
//! case with its test.

mod apply;
mod confirmations;
mod connection;
mod contact;
mod convert;
mod distance;
mod divergence;
mod election;
mod force_new_cluster;
mod handlers;
mod heartbeats;
mod inflight;
mod laggards;
mod leader;
mod lease;
mod log_store;
mod members;
mod messages;
mod network;
mod pipeline;
mod purge;
mod reads;
mod replay;
mod state_machine;
#[cfg(test)]
mod tests;
pub(crate) mod tracker;
mod types;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use bytes::Bytes;
use confirmations::Confirmations;
use contact::Contacts;
pub use force_new_cluster::make_sole_voter;
pub(crate) use handlers::ConsensusService;
use leader::LeaderHint;
pub use leader::{Leader, LeaderState};
use lease::Lease;
use log_store::LogStore;
pub use members::{Follower, Report};
pub(crate) use members::{MembershipChange, SettledMembership};
use openraft::SnapshotPolicy;
use openraft::async_runtime::WatchReceiver;
use openraft::errors::{InitializeError, RaftError};
use parking_lot::Mutex;
use raftlog_core::{Flush, LogIndex};
use raftlog_runtime::timing::Timing;
use raftlog_state::stored::{Checkpoint, Member};
use raftlog_store::{Storage, Store};
use state_machine::StateMachine;
use tokio::sync::{Notify, watch};
use tracker::{Abort, Trackers};
use types::{EntryBody, LeaderId, TrackerResponder, Types, Vote};

use crate::peers::{Peer, Peers};
use crate::repair::Repairer;

type Raft = openraft::Raft<Types, StateMachine>;

fn config(timing: &Timing) -> openraft::Config {
    let millis = |time: Duration| time.as_millis() as u64;
    openraft::Config {
        cluster_name: "raftlog".to_owned(),
        heartbeat_interval: millis(timing.heartbeat_interval),
        // `election.rs` decides when to stand, so these only limit the wait for a vote.
        enable_elect: false,
        election_timeout_min: millis(timing.vote),
        election_timeout_max: millis(timing.vote) + 1,
        // Otherwise a restarted leader stands at once, with no pre-vote, despite `enable_elect`.
        enable_leader_restore: Some(false),
        // The log is the data. It is purged only up to a snapshot that `purge.rs` has asked for.
        snapshot_policy: SnapshotPolicy::Never,
        max_in_snapshot_log_to_keep: 0,
        // The log store limits messages by their size.
        max_payload_entries: 4096,
        ..openraft::Config::default()
    }
}

/// This node's part in one Raft group.
pub(crate) struct Replica {
    raft: Raft,
    store: Arc<Store>,
    repairer: Arc<Repairer>,
    peers: Arc<Peers>,
    confirmations: Arc<Confirmations>,
    contacts: Arc<Contacts>,
    history: laggards::History,
    shared_probes: reads::SharedProbes,
    lease: Lease,
    /// Held while this node stands for election.
    standing: tokio::sync::Mutex<()>,
    /// How long this node last took to store its vote.
    vote_store_time: Arc<Mutex<Duration>>,
    /// Held while a leader's snapshot is installed.
    installing: Arc<tokio::sync::Mutex<()>>,
    hint: watch::Sender<LeaderHint>,
    leader_state: watch::Sender<LeaderState>,
    /// Notified when a leader's replication stream ends.
    stream_ended: Notify,
}

impl Replica {
    /// Applies what the log knows to be committed after `resumed_from`, and starts Raft.
    pub async fn start(
        node_id: u64,
        store: Arc<Store>,
        resumed_from: &Checkpoint,
        repairer: Arc<Repairer>,
        peers: Arc<Peers>,
    ) -> Result<Arc<Self>> {
        let storage = store.storage.clone();
        let network = network::Network {
            peers: peers.clone(),
            storage: storage.clone(),
            confirmations: Arc::default(),
            contacts: Arc::default(),
            overdue_purge: watch::Sender::new(LogIndex(0)),
            replica: Arc::default(),
        };
        let config = Arc::new(config(peers.timing()).validate()?);
        let log_store = LogStore::new(storage.clone(), repairer.clone());
        let vote_store_time = log_store.vote_store_time.clone();
        let machine = StateMachine::new(store.clone(), resumed_from)?;
        let raft = Raft::new(node_id, config, network.clone(), log_store, machine).await?;
        repairer.raft_has_started();

        let replica = Arc::new(Self {
            raft,
            store,
            repairer,
            lease: Lease::new(peers.timing().lease),
            history: laggards::History::default(),
            shared_probes: reads::SharedProbes::default(),
            standing: tokio::sync::Mutex::default(),
            vote_store_time,
            contacts: network.contacts.clone(),
            peers,
            confirmations: network.confirmations.clone(),
            installing: Arc::default(),
            hint: watch::Sender::default(),
            leader_state: watch::Sender::default(),
            stream_ended: Notify::new(),
        });
        network.replica.get_or_init(|| Arc::downgrade(&replica));
        storage.env.spawn(leader::run(replica.clone()));
        storage.env.spawn(election::stand_after_silence(replica.clone()));
        storage.env.spawn(election::stand_after_crash(replica.clone()));
        storage.env.spawn(distance::run(replica.clone()));
        storage.env.spawn(purge::run(replica.clone(), network.overdue_purge));
        Ok(replica)
    }

    /// Makes these members the first entry, unless this node has an entry or has voted.
    pub async fn initialize(&self, members: Vec<Member>) -> Result<()> {
        // openraft logs an error for a call that it refuses.
        let initialized = match self.raft.is_initialized().await {
            Ok(true) => Ok(()),
            Ok(false) => self.raft.initialize(convert::node_infos(members)).await,
            Err(fatal) => Err(fatal.into()),
        };
        match initialized {
            Ok(()) | Err(RaftError::APIError(InitializeError::NotAllowed(_))) => Ok(()),
            Err(_) if self.hint.borrow().is_stopping => Ok(()),
            Err(error) => Err(error.into()),
        }
    }

    /// Stops Raft, and tells all who wait for a leader here that there is none. Safe to repeat.
    pub async fn stop(&self) -> Result<()> {
        self.hint.send_modify(|hint| hint.is_stopping = true);
        leader::publish(self, LeaderState::default());
        Ok(self.raft.try_shutdown().await?)
    }

    pub fn consensus_service(self: &Arc<Self>) -> ConsensusService {
        ConsensusService(self.clone())
    }

    pub fn leader(&self) -> Leader {
        self.leader_state.borrow().leader.clone()
    }

    pub fn watch_leader(&self) -> watch::Receiver<LeaderState> {
        self.leader_state.subscribe()
    }

    /// Gives an entry's body to Raft. Entries get their indexes in the order of these calls, and
    /// whatever becomes of an entry is marked on its trackers. With `in_term`, the entry is logged only
    /// if this node still leads in that term.
    pub async fn submit(
        &self,
        body: Bytes,
        flush: Flush,
        in_term: Option<u64>,
        trackers: Trackers,
    ) {
        if self.cut_off_for().is_some() {
            return trackers.iter().for_each(|tracker| tracker.abort(Abort::CutOff));
        }
        let body = EntryBody { body, flush, trackers: Some(trackers.clone()) };
        // If Raft has stopped it drops the responder, which aborts the trackers.
        let mut write = self.raft.write(body).responder(TrackerResponder::to(trackers));
        if let Some(term) = in_term {
            write = write.with_leader(LeaderId { term, node_id: *self.raft.node_id() });
        }
        write.await.ok();
    }

    /// Gives up leadership, and has a voter stand for it at once.
    pub async fn resign_for(self: &Arc<Self>, successor: &Peer) {
        // Raft may be about to block, saving its vote for the successor. From here on, appends are
        // failed or passed on without asking Raft.
        let vote = self.vote();
        self.hint.send_modify(|hint| hint.resigned = Some(vote));
        // `leader::run` reports it if Raft has stopped.
        self.raft.trigger().transfer_leader(successor.id).await.ok();
        self.storage().env.spawn(election::stand_after_resigning(self.clone(), vote));
    }

    /// Whether this node's calls name a version that the log has yet to reach. A new cluster knows
    /// its version from its bootstrap record, and a log of version 1 must be raised. Until the version
    /// is in the log, this node does not count as the leader.
    pub fn lacks_initial_version(&self) -> bool {
        self.peers.active_version().get() > self.store.state().version()
    }

    /// Waits until this node has won an election and has applied every entry from before it. Returns
    /// false as soon as that no longer matters: the initial version is in the log, or Raft has stopped.
    pub async fn must_log_initial_version(&self) -> bool {
        let mut metrics = self.raft.metrics();
        while self.lacks_initial_version() {
            let has_taken_over = {
                let now = metrics.borrow_and_update();
                let has_own_entry =
                    now.last_applied.is_some_and(|last| last.leader_id == now.vote.leader_id);
                now.state.is_leader() && has_own_entry
            };
            if has_taken_over {
                return true;
            } else if metrics.changed().await.is_err() {
                break;
            }
        }
        false
    }

    /// Whether this node leads, or its leader's heartbeats reach it.
    pub fn is_reached_by_leader(&self) -> bool {
        let has_heard = self.hint.borrow().latest.is_some()
            && self.lease.heard_at().elapsed() < self.peers.timing().election_timeout;
        has_heard || self.leader() == Leader::Local
    }

    /// On a leader that no majority answers, for how long that has been so.
    pub fn cut_off_for(&self) -> Option<Duration> {
        let metrics = self.raft.server_metrics();
        let metrics = metrics.borrow_watched();
        // A follower stores its new leader's vote before it answers the first heartbeat.
        let max_silence = self.peers.timing().election_timeout + self.disk_allowance();
        let membership = metrics.membership_config.membership();
        self.contacts.cut_off_for(metrics.vote.leader_id, membership, max_silence)
    }

    /// A leader that is cut off stops and resumes its heartbeats by turns. While it is silent,
    /// followers that it cannot hear elect another leader. While it sends, followers that have come
    /// back find it.
    fn must_be_silent(&self) -> bool {
        let turn = self.peers.timing().quorum_loss_silence;
        let turns_in = |time: Duration| time.as_millis() / turn.as_millis();
        self.cut_off_for().is_some_and(|time| turns_in(time).is_multiple_of(2))
    }

    fn storage(&self) -> &Arc<Storage> {
        &self.store.storage
    }

    /// This node's vote, as Raft last reported it.
    fn vote(&self) -> Vote {
        self.raft.server_metrics().borrow_watched().vote
    }

    /// Notes a heartbeat or entries from the leader that won this vote.
    fn heard_from(&self, leader: Vote) {
        if leader >= self.vote() {
            self.lease.renew(leader);
        }
        self.hint.send_if_modified(|hint| {
            let is_news = Some(leader) > hint.latest;
            if is_news {
                hint.latest = Some(leader);
            }
            is_news
        });
    }
}
