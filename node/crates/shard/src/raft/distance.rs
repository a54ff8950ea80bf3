//! Notices a leader whose heartbeats all arrive, but which is too far away to serve.
//!
//! A follower asks its leader for the time once in a while. If several answers in a row take longer
//! than a pre-vote may, the leader's messages stop renewing the lease, and the follower stands. It
//! wins only with a majority that answers it sooner than that. So where every link is slow, the
//! leader stays.

use std::sync::Arc;

use raftlog_runtime::env::Instant;
use tokio::time::{sleep_until, timeout};

use crate::peers::Peer;
use crate::raft::Replica;
use crate::raft::leader::Leader;

/// A pause or a name look-up makes fewer answers late.
const LATE_IN_A_ROW: u32 = 3;
/// Half of what the thinnest supported link carries. While entries arrive this fast, an answer may
/// be late because it waits behind them.
const BUSY_BYTES_PER_SECOND: f64 = 32_000.0;

pub(super) async fn run(replica: Arc<Replica>) {
    let mut changes = replica.watch_leader();
    loop {
        let leader = changes.borrow_and_update().leader.clone();
        let watching = async {
            match &leader {
                Leader::Remote(leader) => watch(&replica, leader).await,
                _ => std::future::pending().await,
            }
        };
        tokio::select! {
            biased;
            // The sender is the replica's, so the channel stays open.
            _ = changes.changed() => replica.lease.set_too_far(None),
            () = watching => {}
        }
    }
}

async fn watch(replica: &Replica, leader: &Peer) {
    let timing = replica.peers.timing();
    let mut late_answers = 0_u32;
    loop {
        let asked_at = Instant::now();
        let bytes_before = replica.lease.entry_bytes();
        let is_late = timeout(timing.connect, leader.unix_ms()).await.is_err();
        let bytes = replica.lease.entry_bytes().saturating_sub(bytes_before);
        let is_busy = bytes as f64 >= BUSY_BYTES_PER_SECOND * timing.connect.as_secs_f64();
        late_answers = if is_late && !is_busy { late_answers.saturating_add(1) } else { 0 };
        if late_answers == LATE_IN_A_ROW && replica.lease.holds() {
            tracing::warn!(leader = %leader.name, "the leader answers too slowly to be kept");
        }
        replica.lease.set_too_far((late_answers >= LATE_IN_A_ROW).then_some(leader.id));
        sleep_until(asked_at + timing.ping_interval).await;
    }
}
