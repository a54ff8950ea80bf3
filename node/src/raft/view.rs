//! Who leads, as far as this node knows.

use std::sync::Arc;

use openraft::async_runtime::WatchReceiver;

use super::Replica;
use super::convert::member;
use crate::peers::Peer;

/// Where an append should go.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Route {
    #[default]
    Nowhere,
    /// This node leads, and has committed an entry of its own term.
    Here,
    Peer(Peer),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct View {
    pub term: u64,
    pub route: Route,
}

/// Keeps the replica's view up to date, and raises the alarm if Raft stops.
pub async fn run(replica: Arc<Replica>) {
    // The full metrics change with every entry, so they are watched only while taking office.
    let (mut all, mut rare) = (replica.raft.metrics(), replica.raft.server_metrics());
    loop {
        let now = rare.borrow_and_update().clone();
        let applied = all.borrow_and_update().last_applied;
        let leads = now.state.is_leader();
        let in_office = applied.is_some_and(|last| last.leader_id == now.vote.leader_id);
        let leader = now.current_leader.filter(|&leader| leader != now.id);
        let leader = leader.and_then(|id| Some(member(id, now.membership_config.get_node(&id)?)));
        let route = match leader {
            Some(leader) => Route::Peer(replica.peers.get(&leader)),
            None if leads && in_office && now.vote.committed => Route::Here,
            None => Route::Nowhere,
        };
        let taking_office = leads && route != Route::Here;
        publish(&replica, View { term: now.vote.leader_id.term, route });

        let changed = if taking_office { all.changed().await } else { rare.changed().await };
        if changed.is_err() {
            break;
        }
    }
    publish(&replica, View::default());
    // A storage error stops Raft, and would otherwise leave the process up.
    match all.borrow_watched().running_state.clone() {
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
    replica.view.send_replace(view);
}
