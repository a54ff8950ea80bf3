//! Who leads, as far as this node knows.
//!
//! openraft's own idea of that can be stale, because its core may be blocked on the disk, saving a
//! vote. So it is combined with a [`LeaderHint`], which is updated without asking the core.

use std::sync::Arc;

use openraft::async_runtime::WatchReceiver;
use raftlog_runtime::exit::Exit;

use crate::peers::Peer;
use crate::raft::Replica;
use crate::raft::convert::member;
use crate::raft::types::Vote;

/// Where an append should go.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Leader {
    #[default]
    Unknown,
    /// This node leads, and has committed an entry of its own term. In a new cluster, or on a log of
    /// version 1, it has also committed the version that it serves.
    Local,
    Remote(Peer),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LeaderState {
    pub term: u64,
    pub leader: Leader,
}

/// What this node knows of leadership that openraft may not have reported yet.
#[derive(Clone, Copy, Default)]
pub(super) struct LeaderHint {
    /// The newest leader that has sent a heartbeat.
    pub latest: Option<Vote>,
    /// This node has given up leadership that it won with this vote.
    pub resigned: Option<Vote>,
    /// Raft is being stopped on purpose.
    pub is_stopping: bool,
}

/// Keeps the replica's [`LeaderState`] up to date, and ends the process if Raft stops unasked.
pub(super) async fn run(replica: Arc<Replica>) {
    // The full metrics change with every entry, so they are watched only while this node takes over.
    let mut full_metrics = replica.raft.metrics();
    let mut server_metrics = replica.raft.server_metrics();
    let mut hint = replica.hint.subscribe();
    loop {
        let now = server_metrics.borrow_and_update().clone();
        let applied = full_metrics.borrow_and_update().last_applied;
        let LeaderHint { latest, resigned, is_stopping } = *hint.borrow_and_update();
        if is_stopping {
            return;
        }
        let vote = latest.filter(|heard| heard.leader_id > now.vote.leader_id).unwrap_or(now.vote);
        let leads = now.state.is_leader() && vote == now.vote && resigned != Some(vote);
        let is_ready_to_serve = applied.is_some_and(|last| last.leader_id == vote.leader_id)
            && !replica.lacks_initial_version();
        let remote_id = Some(vote.leader_id.node_id).filter(|&id| vote.committed && id != now.id);
        let member_of = |id| Some(member(id, now.membership_config.get_node(&id)?));
        let remote = remote_id.and_then(member_of);
        let leader = match remote {
            Some(remote) => Leader::Remote(replica.peers.get(&remote)),
            None if leads && is_ready_to_serve && vote.committed => Leader::Local,
            None => Leader::Unknown,
        };
        let is_taking_over = leads && leader != Leader::Local;
        publish(&replica, LeaderState { term: vote.leader_id.term, leader });

        let changed = tokio::select! {
            changed = full_metrics.changed(), if is_taking_over => changed.is_ok(),
            changed = server_metrics.changed() => changed.is_ok(),
            changed = hint.changed() => changed.is_ok(),
        };
        if !changed {
            break;
        }
    }
    publish(&replica, LeaderState::default());
    // A storage error stops Raft, and would otherwise leave the process up.
    let cause = match full_metrics.borrow_watched().running_state.clone() {
        _ if hint.borrow().is_stopping => return,
        Err(fatal) => fatal.to_string(),
        Ok(()) => "Raft has stopped".to_owned(),
    };
    replica.storage().exit.raise(Exit::Fatal(cause));
}

pub(super) fn publish(replica: &Replica, state: LeaderState) {
    if *replica.leader_state.borrow() == state {
        return;
    }
    let term = state.term;
    match &state.leader {
        Leader::Local => tracing::info!(term, "this node leads"),
        Leader::Remote(leader) => tracing::info!(term, leader = %leader.name, "following"),
        Leader::Unknown => tracing::debug!(term, "no leader"),
    }
    if state.leader != Leader::Unknown {
        replica.storage().metrics.counters.elections.inc();
    }
    replica.leader_state.send_replace(state);
}
