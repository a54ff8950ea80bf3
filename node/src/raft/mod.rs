//! One replica of the Raft group. This folder is the only code that names openraft.

mod checkpoints;
mod convert;
mod failover;
mod log_store;
mod messages;
mod network;
mod pipeline;
mod service;
mod state_machine;
#[cfg(test)]
mod tests;
mod types;
mod view;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use bytes::Bytes;
use log_store::LogStore;
use openraft::async_runtime::WatchReceiver;
use openraft::errors::{InitializeError, RaftError};
use openraft::{Instant as _, ReadPolicy, ServerState, SnapshotPolicy};
use raftlog_core::{CommitLog, Folder, LogIndex};
use raftlog_proto::v1::Role;
pub use service::ConsensusService;
use state_machine::StateMachine;
use tokio::sync::{Notify, watch};
use types::{Proposal, Raft, Reply};
pub use view::{Route, View};

use crate::alarm::Alarm;
use crate::blocking::blocking;
use crate::pb::peer::Empty;
use crate::pb::stored::Member;
use crate::peers::Peers;
use crate::ticket::Ticket;
use crate::topics::Topics;

const READ_RETRY_PAUSE: Duration = Duration::from_millis(50);

fn config() -> openraft::Config {
    openraft::Config {
        cluster_name: "raftlog".to_owned(),
        // Anything shorter would not survive the stalls of a busy host.
        heartbeat_interval: 100,
        election_timeout_min: 300,
        election_timeout_max: 600,
        enable_pre_vote: Some(true),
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
    pub topics: Arc<Topics>,
    pub peers: Arc<Peers>,
    raft: Raft,
    alarm: Alarm,
    view: watch::Sender<View>,
    /// A leader's replication stream has ended.
    stream_ended: Notify,
}

/// What Raft last said of this node. Getting it never waits for Raft.
pub struct Report {
    pub role: Role,
    pub term: u64,
    pub committed: Option<u64>,
    /// Empty until the first entry has arrived.
    pub members: Vec<Member>,
}

impl Replica {
    pub async fn start(
        node_id: u64,
        folder: Folder,
        log: Arc<CommitLog>,
        peers: Arc<Peers>,
        alarm: Alarm,
    ) -> Result<Arc<Self>> {
        let (log_store, machine_alarm) = (LogStore { log: log.clone() }, alarm.clone());
        let machine = blocking(move || StateMachine::open(&folder, log, machine_alarm)).await?;
        let (topics, network) = (machine.topics(), network::Network(peers.clone()));
        let raft =
            Raft::new(node_id, config().validate()?.into(), network, log_store, machine).await?;
        let (view, stream_ended) = Default::default();
        let replica = Arc::new(Self { topics, peers, raft, alarm, view, stream_ended });
        tokio::spawn(view::run(replica.clone()));
        tokio::spawn(failover::run(replica.clone()));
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

    pub fn view(&self) -> watch::Receiver<View> {
        self.view.subscribe()
    }

    /// Hands an entry's body to Raft. Entries get their indexes in the order of these calls, and
    /// whatever becomes of one is marked on its ticket.
    pub async fn propose(&self, body: Bytes, ticket: Arc<Ticket>) {
        let proposal = Proposal { body, ticket: Some(ticket.clone()) };
        // If Raft has stopped it drops the reply, which aborts the ticket.
        self.raft.write(proposal).responder(Reply::to(ticket)).await.ok();
    }

    /// Asks a majority whether this node still leads. If so, returns an entry that is no earlier
    /// than any that was acknowledged before the call.
    pub async fn confirm_lead(&self) -> Option<LogIndex> {
        // Never the lease: a follower drops that early when it takes the leader for dead.
        let confirmed = self.raft.get_read_linearizer(ReadPolicy::ReadIndex).await.ok()?;
        Some(LogIndex(confirmed.read_log_id().index()))
    }

    /// Returns once a leader has been confirmed, with the entry that a linearizable read must
    /// see. Without a leader it waits for ever, so the caller needs a deadline.
    pub async fn read_index(&self) -> LogIndex {
        let mut view = self.view();
        loop {
            let route = view.borrow_and_update().route.clone();
            let ask = async {
                let index = match route {
                    Route::Here => self.confirm_lead().await,
                    Route::Peer(leader) => {
                        let answer = leader.control().read_index(Empty {}).await;
                        answer.ok().map(|entry| LogIndex(entry.into_inner().index))
                    }
                    Route::Nowhere => None,
                };
                if index.is_none() {
                    tokio::time::sleep(READ_RETRY_PAUSE).await;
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
        let role = match metrics.state {
            ServerState::Leader => Role::Leader,
            ServerState::Follower => Role::Follower,
            ServerState::Candidate => Role::Candidate,
            ServerState::Learner => Role::Learner,
            ServerState::Shutdown => Role::Unreachable,
        };
        let members =
            metrics.membership_config.nodes().map(|(&id, seat)| convert::member(id, seat));
        let committed = metrics.local_committed.map(|id| id.index);
        Report { role, term: metrics.current_term, committed, members: members.collect() }
    }

    /// On a leader, the names of the voters that have not flushed its first uncommitted entry or,
    /// if all is committed, that have been silent for an election timeout. Sorted.
    pub fn lagging(&self) -> Vec<String> {
        let metrics = self.raft.metrics();
        let metrics = metrics.borrow_watched();
        let committed = metrics.local_committed.map(|id| id.index);
        let silence = Duration::from_millis(self.raft.config().election_timeout_min);
        let lags = |id: &u64| {
            let matched = metrics.replication.as_ref().and_then(|all| *all.get(id)?);
            let heard = metrics.heartbeat.as_ref().and_then(|all| *all.get(id)?);
            (committed < metrics.last_log_index && matched.map(|id| id.index) <= committed)
                || heard.is_none_or(|at| at.elapsed() > silence)
        };
        let voters = metrics.membership_config.voter_ids().filter(|id| *id != metrics.id);
        let seats = voters.filter(lags).filter_map(|id| metrics.membership_config.get_node(&id));
        let mut names: Vec<String> = seats.map(|seat| seat.name.clone()).collect();
        names.sort_unstable();
        names
    }

    /// Stops Raft, then drains, flushes and seals the log.
    pub async fn stop(&self) -> Result<()> {
        self.raft.shutdown().await?;
        let log = self.topics.log.clone();
        Ok(blocking(move || log.close()).await?)
    }
}
