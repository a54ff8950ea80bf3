//! Elects a new leader at once when the old one's process has died.
//!
//! By timeouts alone that takes about a second, and shorter timeouts would not survive the stalls
//! of a busy host. But a dead process closes its sockets. When the leader's stream ends and its
//! port refuses connections, a follower drops its lease and stands for election. A mistake costs
//! nothing: the pre-vote fails while a majority still hears the leader, the leader's next heartbeat
//! renews the lease (`lease.rs`), and reads never rely on it.

use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use openraft::errors::Fatal;
use openraft::raft::TransferLeaderRequest;
use tokio::time::{sleep, timeout};

use super::types::Types;
use super::{Leader, Replica};
use crate::env::Env;

/// The pauses before each look at the port. A dying process closes its sockets one by one.
const PROBE_DELAYS_MS: [u64; 4] = [0, 5, 20, 100];
const PROBE_TIMEOUT: Duration = Duration::from_millis(200);
/// Gives the others time to drop their leases too, and keeps them from standing together.
const STAGGER: Duration = Duration::from_millis(8);
const ATTEMPTS: usize = 5;

/// Lives as long as a replication stream from a leader does.
pub struct StreamWatch(pub Arc<Replica>);

impl Drop for StreamWatch {
    fn drop(&mut self) {
        self.0.stream_ended.notify_one();
    }
}

pub async fn run(replica: Arc<Replica>) {
    loop {
        replica.stream_ended.notified().await;
        if stand_if_leader_is_dead(&replica).await.is_err() {
            return;
        }
    }
}

async fn stand_if_leader_is_dead(replica: &Replica) -> Result<(), Fatal<Types>> {
    let raft = &replica.raft;
    let Leader::Remote(leader) = replica.leader() else { return Ok(()) };
    let vote = replica.vote();
    if vote.leader_id.node_id != leader.id
        || !refuses_connections(&replica.storage().env, &leader.address()).await
    {
        return Ok(());
    }
    tracing::info!(leader = %leader.name, "the leader's port is closed");
    replica.storage().metrics.counters.fast_failovers.inc();
    replica.lease.drop_for(vote);
    // Addressed to the dead leader itself, a transfer does nothing but end its lease here.
    let transfer = TransferLeaderRequest::new(vote, leader.id, None);
    if raft.handle_transfer_leader(transfer).await?.is_err() {
        return Ok(());
    }
    let survivors: Vec<u64> = raft.voter_ids().filter(|&id| id != leader.id).collect();
    let rank = survivors.iter().filter(|&id| id > raft.node_id()).count() as u32;
    sleep(STAGGER * rank + STAGGER / 4).await;
    for _ in 0..ATTEMPTS {
        if replica.vote() != vote {
            break;
        }
        raft.trigger().elect(true).await?;
        sleep(STAGGER * 2 * survivors.len() as u32).await;
    }
    Ok(())
}

async fn refuses_connections(env: &Env, address: &str) -> bool {
    for pause in PROBE_DELAYS_MS {
        sleep(Duration::from_millis(pause)).await;
        if let Ok(Err(error)) = timeout(PROBE_TIMEOUT, env.connect(address)).await {
            return error.kind() == ErrorKind::ConnectionRefused;
        }
    }
    false
}
