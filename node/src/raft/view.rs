//! Who leads, as far as this node knows.

use std::sync::Arc;

use openraft::async_runtime::WatchReceiver;

use super::Replica;
use super::convert::member;
use super::types::Vote;
use crate::peers::Peer;

/// Where an append should go.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Route {
    #[default]
    Nowhere,
    /// This node leads, and has committed an entry of its own term. In a new cluster, it has also
    /// committed the version that the cluster was founded at.
    Here,
    Peer(Peer),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct View {
    pub term: u64,
    pub route: Route,
}

/// What the node knows beside Raft, whose core may be blocked on the disk, saving a vote.
#[derive(Clone, Copy, Default)]
pub struct Hearsay {
    /// The newest leader that has sent a heartbeat.
    pub latest: Option<Vote>,
    /// This node has given up the lead that it won with this vote.
    pub resigned: Option<Vote>,
    /// Raft is being stopped on purpose.
    pub is_stopping: bool,
}

/// Keeps the replica's view up to date, and raises the alarm if Raft stops.
pub async fn run(replica: Arc<Replica>) {
    // The full metrics change with every entry, so they are watched only while taking office.
    let (mut all, mut rare) = (replica.raft.metrics(), replica.raft.server_metrics());
    let mut hearsay = replica.hearsay.subscribe();
    loop {
        let now = rare.borrow_and_update().clone();
        let applied = all.borrow_and_update().last_applied;
        let Hearsay { latest, resigned, .. } = *hearsay.borrow_and_update();
        let vote = latest.filter(|heard| heard.leader_id > now.vote.leader_id).unwrap_or(now.vote);
        let leads = now.state.is_leader() && vote == now.vote && resigned != Some(vote);
        let in_office = applied.is_some_and(|last| last.leader_id == vote.leader_id)
            && !replica.lacks_founding_version();
        let leader = Some(vote.leader_id.node_id).filter(|&id| vote.committed && id != now.id);
        let leader = leader.and_then(|id| Some(member(id, now.membership_config.get_node(&id)?)));
        let route = match leader {
            Some(leader) => Route::Peer(replica.peers.get(&leader)),
            None if leads && in_office && vote.committed => Route::Here,
            None => Route::Nowhere,
        };
        let taking_office = leads && route != Route::Here;
        publish(&replica, View { term: vote.leader_id.term, route });

        let changed = tokio::select! {
            changed = all.changed(), if taking_office => changed.is_ok(),
            changed = rare.changed() => changed.is_ok(),
            changed = hearsay.changed() => changed.is_ok(),
        };
        if !changed {
            break;
        }
    }
    publish(&replica, View::default());
    // A storage error stops Raft, and would otherwise leave the process up.
    match all.borrow_watched().running_state.clone() {
        _ if hearsay.borrow().is_stopping => {}
        Err(fatal) => replica.alarm.raise(fatal),
        Ok(()) => replica.alarm.raise("Raft has stopped"),
    }
}

fn publish(replica: &Replica, view: View) {
    if *replica.view.borrow() == view {
        return;
    }
    let term = view.term;
    match &view.route {
        Route::Here => tracing::info!(term, "this node leads"),
        Route::Peer(leader) => tracing::info!(term, leader = %leader.name, "following"),
        Route::Nowhere => tracing::debug!(term, "no leader"),
    }
    if view.route != Route::Nowhere {
        replica.telemetry.leader_elected();
    }
    replica.view.send_replace(view);
}
