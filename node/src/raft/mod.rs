//! One replica of the Raft group. This directory is the only code that names openraft.

mod checkpoints;
mod confirmations;
mod convert;
mod digests;
mod divergence;
mod failover;
mod flush_mode;
mod force_new_cluster;
mod handlers;
mod inflight;
mod leader;
mod lease;
mod log_store;
mod membership;
mod messages;
mod network;
mod pipeline;
mod removal;
mod snapshots;
mod state_machine;
#[cfg(test)]
mod tests;
mod transfer;
mod types;
mod upgrade;

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use bytes::Bytes;
pub use checkpoints::{Checkpoints, inspect_checkpoints};
use confirmations::Confirmations;
pub use flush_mode::{FlushMode, Mode};
pub use force_new_cluster::make_sole_voter;
pub use handlers::ConsensusService;
pub use leader::{Leader, LeaderState};
use lease::RenewedLease;
use log_store::LogStore;
pub use membership::JoinKind;
use openraft::async_runtime::WatchReceiver;
use openraft::errors::{InitializeError, RaftError};
use openraft::{Instant as _, ReadPolicy, ServerState, SnapshotPolicy};
use raftlog_core::{DataDir, Flush, LogIndex};
use raftlog_proto::v1::Role;
pub use snapshots::{Pinned, version_of_snapshot};
use state_machine::StateMachine;
use tokio::sync::{Notify, watch};
pub use transfer::{hand_over_when_stuck, has_healthy_disk};
use types::{Proposal, Raft, Reply, Vote};

use crate::blocking::blocking;
use crate::metrics::Metrics;
use crate::repair::Repairer;
use crate::state::Applied;
use crate::state::command::{control_body, version_required_by};
use crate::store::Store;
use crate::transport::{Peer, Peers};
use crate::types::exit::ExitSignal;
use crate::types::pb::peer::Empty;
use crate::types::pb::stored::{Member, control};
use crate::types::trace::{Abort, ProposalTracker, Stage};
use crate::types::version::Version;

const READ_RETRY_BACKOFF: Duration = Duration::from_millis(50);
/// As long as openraft itself waits for a majority. It only ends the wait, and confirms nothing.
const CONFIRMATION_TIMEOUT: Duration = Duration::from_millis(550);

fn config() -> openraft::Config {
    openraft::Config {
        cluster_name: "raftlog".to_owned(),
        // openraft wakes five times in this interval, which is most of what an idle node costs.
        heartbeat_interval: 150,
        // A shorter timeout would not survive the stalls of a busy host. And openraft waits only
        // this long for a vote, which takes the voter two syncs.
        election_timeout_min: 450,
        election_timeout_max: 550,
        enable_pre_vote: Some(true),
        // A leader that can send but not hear would keep its followers from electing another.
        // With this it falls silent for so long, once no majority has answered it for a lease.
        quorum_loss_probe_interval: Some(1500),
        // A leader that lost its unflushed tail and came back as leader would give the same log
        // ids to other entries, and the replicas would differ without anyone noticing.
        enable_leader_restore: Some(false),
        // The log is the data. It is purged only up to a snapshot that we asked for.
        snapshot_policy: SnapshotPolicy::Never,
        max_in_snapshot_log_to_keep: 0,
        // The log store limits messages by their size.
        max_payload_entries: 4096,
        ..openraft::Config::default()
    }
}

pub struct Replica {
    pub topics: Arc<Store>,
    pub peers: Arc<Peers>,
    pub flush_mode: Arc<FlushMode>,
    pub repairer: Arc<Repairer>,
    pub snapshots: snapshots::Snapshots,
    /// While it is set, new appends wait: leadership is about to move.
    pub transfer_in_progress: watch::Sender<bool>,
    raft: Raft,
    confirmations: Arc<Confirmations>,
    lease: RenewedLease,
    digests: Arc<digests::Digests>,
    /// Held while the membership is being changed, or the version raised.
    enrolling: tokio::sync::Mutex<()>,
    /// Held while a leader's snapshot is installed.
    installing: Arc<tokio::sync::Mutex<()>>,
    alarm: ExitSignal,
    telemetry: Arc<Metrics>,
    hint: watch::Sender<leader::LeaderHint>,
    view: watch::Sender<LeaderState>,
    /// A leader's replication stream has ended.
    stream_ended: Notify,
}

/// Another member, as its leader sees it.
pub struct Follower {
    pub peer: Peer,
    pub is_voter: bool,
    /// The last entry that it has acknowledged.
    pub matched: Option<u64>,
    /// The leader's entries that it has not.
    pub lag: u64,
    /// It has answered within an election timeout.
    pub is_in_touch: bool,
}

/// What Raft last said of this node. Getting it never waits for Raft.
pub struct Report {
    pub role: Role,
    pub term: u64,
    pub committed: Option<u64>,
    /// Empty until the first entry has arrived.
    pub members: Vec<Member>,
    /// Without any whose promotion is only half done.
    pub voters: Vec<u64>,
}

impl Replica {
    pub async fn start(
        node_id: u64,
        folder: DataDir,
        repairer: Arc<Repairer>,
        peers: Arc<Peers>,
        telemetry: Arc<Metrics>,
    ) -> Result<Arc<Self>> {
        let (log_store, alarm) = (LogStore::new(repairer.clone()), telemetry.alarm.clone());
        let log = repairer.log.clone();
        let machine_alarm = alarm.clone();
        let active_version = peers.active_version().clone();
        let open = move || -> Result<_> {
            Ok((
                StateMachine::open(&folder, log, machine_alarm, active_version)?,
                Arc::new(FlushMode::open(folder)?),
            ))
        };
        let (machine, flush_mode) = blocking(open).await?;
        let network = network::Network {
            peers: peers.clone(),
            flush_mode: flush_mode.clone(),
            confirmations: Arc::default(),
            overdue_purge: watch::Sender::new(LogIndex(0)),
            replica: Arc::default(),
        };
        let (snapshots, digests, config) =
            (machine.snapshots(), machine.digests(), config().validate()?.into());
        let raft = Raft::new(node_id, config, network.clone(), log_store, machine).await?;
        repairer.raft_has_started();
        let (hint, view, stream_ended, enrolling, transfer_in_progress) = Default::default();
        let replica = Self {
            topics: snapshots.topics.clone(),
            snapshots,
            transfer_in_progress,
            peers,
            flush_mode,
            lease: RenewedLease::new(raft.config()),
            raft,
            repairer,
            confirmations: network.confirmations.clone(),
            digests,
            enrolling,
            installing: Arc::default(),
            alarm,
            telemetry,
            hint,
            view,
            stream_ended,
        };
        let replica = Arc::new(replica);
        network.replica.get_or_init(|| Arc::downgrade(&replica));
        tokio::spawn(leader::run(replica.clone()));
        tokio::spawn(upgrade::commit_founding_version(replica.clone()));
        tokio::spawn(failover::run(replica.clone()));
        tokio::spawn(snapshots::purge_after_trims(replica.clone(), network.overdue_purge));
        Ok(replica)
    }

    /// Makes the founders the first entry, unless this node has an entry or has voted.
    pub async fn initialize(&self, founders: Vec<Member>) -> Result<()> {
        // openraft logs an error for a call that it refuses.
        if self.raft.is_initialized().await? {
            return Ok(());
        }
        match self.raft.initialize(convert::seats(founders)).await {
            Ok(()) | Err(RaftError::APIError(InitializeError::NotAllowed(_))) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }

    pub fn view(&self) -> watch::Receiver<LeaderState> {
        self.view.subscribe()
    }

    /// Hands an entry's body to Raft. Entries get their indexes in the order of these calls, and
    /// whatever becomes of one is marked on its tracker.
    pub async fn propose(&self, body: Bytes, flush: Flush, tracker: Arc<ProposalTracker>) {
        let required = version_required_by(&body);
        if required > Version::FIRST && required > self.topics.state().version() {
            return tracker.abort(Abort::UpgradeRequired(required));
        }
        let proposal = Proposal { body, flush, tracker: Some(tracker.clone()) };
        // If Raft has stopped it drops the reply, which aborts the tracker.
        self.raft.write(proposal).responder(Reply::to(tracker)).await.ok();
    }

    /// Commits entries that no client waits for. `None` if the outcome of the last is unknown.
    pub async fn commit(&self, bodies: Vec<Bytes>, flush: Flush) -> Option<Applied> {
        let new_ticket = || ProposalTracker::new(Instant::now(), Stage::Apply, None);
        let (mut view, tracker) = (self.view(), new_ticket());
        let settled = async {
            let Some((last, earlier)) = bodies.split_last() else { return };
            for body in earlier {
                self.propose(body.clone(), flush, new_ticket()).await;
            }
            self.propose(last.clone(), flush, tracker.clone()).await;
            tracker.settled().await;
        };
        tokio::select! {
            biased;
            () = settled => {}
            _ = view.changed() => {}
        }
        Some(tracker.marks()).filter(|marks| marks.awaited().is_none())?.applied
    }

    pub async fn control(&self, kind: control::Kind) -> Option<Applied> {
        self.commit(vec![control_body(kind)], Flush::Now).await
    }

    /// Gives up leadership, and has a voter stand for it at once.
    pub async fn resign_for(&self, successor: &Peer) {
        // Raft may be about to block, saving its vote for the successor. From here on, appends are
        // failed or passed on without asking it.
        let vote = self.vote();
        self.hint.send_modify(|hint| hint.resigned = Some(vote));
        // Raft's own watcher reports it if Raft has stopped.
        self.raft.trigger().transfer_leader(successor.id).await.ok();
    }

    /// Asks a majority whether this node still leads. If so, returns an entry that is no earlier
    /// than any that was acknowledged before the call.
    pub async fn confirm_leadership(&self) -> Option<LogIndex> {
        let round = self.confirmations.begin_round();
        // Never the lease: a follower drops that early when it takes the leader for dead. This call
        // sends the heartbeats and finds the entry, but its word that we lead is not enough.
        let linearizer = self.raft.get_read_linearizer(ReadPolicy::ReadIndex).await.ok()?;
        let entry = *linearizer.read_log_id();
        let members = self.raft.server_metrics().borrow_watched().membership_config.clone();
        let leader = *entry.committed_leader_id();
        let confirmed = self.confirmations.wait_for(leader, round, members.membership());
        tokio::time::timeout(CONFIRMATION_TIMEOUT, confirmed).await.ok()?;
        Some(LogIndex(entry.index()))
    }

    /// Returns once a leader has been confirmed, with the entry that a linearizable read must
    /// see. Without a leader it waits for ever, so the caller needs a deadline.
    pub async fn read_index(&self) -> LogIndex {
        let mut view = self.view();
        loop {
            let route = view.borrow_and_update().route.clone();
            let ask = async {
                let index = match route {
                    Leader::Local => self.confirm_leadership().await,
                    Leader::Remote(leader) => {
                        let answer = leader.control().read_index(Empty {}).await;
                        answer.ok().map(|entry| LogIndex(entry.into_inner().index))
                    }
                    Leader::Unknown => None,
                };
                if index.is_none() {
                    tokio::time::sleep(READ_RETRY_BACKOFF).await;
                }
                index
            };
            tokio::select! {
                index = ask => if let Some(index) = index { return index },
                Ok(()) = view.changed() => {}
            }
        }
    }

    pub fn report(&self) -> Report {
        let metrics = self.raft.metrics();
        let metrics = metrics.borrow_watched();
        let leader::LeaderHint { latest, resigned, .. } = *self.hint.borrow();
        let is_deposed = resigned == Some(metrics.vote) || latest > Some(metrics.vote);
        let is_incoming = |id| membership::is_incoming(metrics.membership_config.membership(), id);
        let role = match metrics.state {
            ServerState::Follower if is_incoming(metrics.id) => Role::Learner,
            ServerState::Leader if is_deposed => Role::Follower,
            ServerState::Leader => Role::Leader,
            ServerState::Follower => Role::Follower,
            ServerState::Candidate => Role::Candidate,
            ServerState::Learner => Role::Learner,
            ServerState::Shutdown => Role::Unreachable,
        };
        let members =
            metrics.membership_config.nodes().map(|(&id, seat)| convert::member(id, seat));
        let committed = metrics.local_committed.map(|id| id.index);
        let voters = metrics.membership_config.voter_ids().filter(|&id| !is_incoming(id)).collect();
        Report { role, term: metrics.current_term, committed, members: members.collect(), voters }
    }

    /// Empty unless this node leads. Sorted by name.
    pub fn followers(&self) -> Vec<Follower> {
        let metrics = self.raft.metrics().borrow_watched().clone();
        let silence = Duration::from_millis(self.raft.config().election_timeout_min);
        let count = |index: Option<u64>| index.map_or(0, |index| index + 1);
        let follower = |(id, matched): (&u64, &Option<types::LogId>)| {
            let seat = metrics.membership_config.get_node(id).filter(|_| *id != metrics.id)?;
            let heard = metrics.heartbeat.as_ref().and_then(|all| *all.get(id)?);
            let matched = matched.map(|id| id.index);
            Some(Follower {
                peer: self.peers.get(&convert::member(*id, seat)),
                is_voter: metrics.membership_config.voter_ids().any(|voter| voter == *id),
                matched,
                lag: count(metrics.last_log_index).saturating_sub(count(matched)),
                is_in_touch: heard.is_some_and(|at| at.elapsed() <= silence),
            })
        };
        let mut followers: Vec<_> =
            metrics.replication.iter().flatten().filter_map(follower).collect();
        followers.sort_by(|a, b| a.peer.name.cmp(&b.peer.name));
        followers
    }

    /// On a leader, the last entry that a follower has acknowledged.
    fn matched_by(&self, follower: &Peer) -> Option<LogIndex> {
        let metrics = self.raft.metrics();
        let matched = (*metrics.borrow_watched().replication.as_ref()?.get(&follower.id)?)?;
        Some(LogIndex(matched.index))
    }

    /// On a leader, the voters that are out of touch, or lack its first uncommitted entry.
    pub fn lagging(&self) -> Vec<String> {
        let committed = self.report().committed;
        let lags = |it: &Follower| !it.is_in_touch || (it.lag > 0 && it.matched <= committed);
        let voters = self.followers().into_iter().filter(|follower| follower.is_voter);
        voters.filter(lags).map(|follower| follower.peer.name.clone()).collect()
    }

    async fn stop_raft(&self) -> Result<()> {
        self.hint.send_modify(|hint| hint.is_stopping = true);
        Ok(self.raft.shutdown().await?)
    }

    /// On a leader, whether so many followers are out of space that no majority is left.
    pub fn is_majority_full(&self) -> bool {
        // Asked for every append, so the usual answer must be cheap.
        if !self.peers.is_any_full() {
            return false;
        }
        let voters: Vec<_> = self.followers().into_iter().filter(|it| it.is_voter).collect();
        let is_full = |it: &&Follower| it.peer.disk().is_some_and(|disk| disk.is_full);
        2 * voters.iter().filter(is_full).count() > voters.len()
    }

    /// This node's vote, as Raft last reported it.
    fn vote(&self) -> Vote {
        self.raft.server_metrics().borrow_watched().vote
    }

    fn heard_from(&self, leader: Vote) {
        self.lease.renew(leader, Instant::now());
        self.hint.send_if_modified(|hint| {
            let is_news = Some(leader) > hint.latest;
            hint.latest = if is_news { Some(leader) } else { hint.latest };
            is_news
        });
    }

    /// Stops Raft, then drains, flushes and seals the log.
    pub async fn stop(&self) -> Result<()> {
        self.stop_raft().await?;
        let log = self.topics.log.clone();
        Ok(blocking(move || log.close()).await?)
    }
}
