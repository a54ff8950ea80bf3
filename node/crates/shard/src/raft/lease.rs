//! What a follower knows of its leader's liveness.
//!
//! A follower that has heard from its leader lately holds a *lease* for it: it refuses to vote for
//! another node. That keeps a cut-off node from unseating a healthy leader. No read relies on it.
//!
//! Entries that keep arriving count as hearing the leader, since on a thin link its heartbeats wait
//! in the same queue as they do.

use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use raftlog_client::net::Traffic;
use raftlog_runtime::env::Instant;

use crate::raft::types::Vote;

pub(super) struct Lease {
    length: Duration,
    state: Mutex<State>,
}

struct State {
    /// When a leader was last heard from. A node that has just started may have missed a heartbeat,
    /// so its start counts as one.
    heard_at: Instant,
    is_dropped: bool,
    /// A leader that has resigned. What it still sends renews nothing.
    resigned: Option<Vote>,
    /// The node id of a leader that is too far away, and so renews nothing. See `distance.rs`.
    too_far: Option<u64>,
    /// What arrives on the latest replication stream. The outer `Arc` lives as long as that stream.
    entries: Weak<Arc<Traffic>>,
}

impl State {
    fn heard_at(&self) -> Instant {
        let entries = self.entries.upgrade().filter(|_| self.too_far.is_none());
        let entries_at = entries.and_then(|entries| entries.progressed_at());
        entries_at.map_or(self.heard_at, |at| at.max(self.heard_at))
    }
}

impl Lease {
    pub fn new(length: Duration) -> Self {
        let state = State {
            heard_at: Instant::now(),
            is_dropped: false,
            resigned: None,
            too_far: None,
            entries: Weak::new(),
        };
        Self { length, state: Mutex::new(state) }
    }

    pub fn renew(&self, leader: Vote) {
        let mut state = self.state.lock();
        if state.resigned != Some(leader) && state.too_far != Some(leader.leader_id.node_id) {
            state.heard_at = Instant::now();
            state.is_dropped = false;
        }
    }

    /// Counts what arrives on a replication stream's connection, until the result is dropped.
    pub fn renew_by(&self, entries: Arc<Traffic>) -> impl Send + use<> {
        let entries = Arc::new(entries);
        self.state.lock().entries = Arc::downgrade(&entries);
        entries
    }

    /// What has arrived on the connection of the replication stream that is open.
    pub fn entry_bytes(&self) -> u64 {
        self.state.lock().entries.upgrade().map_or(0, |entries| entries.total_bytes())
    }

    pub fn set_too_far(&self, leader: Option<u64>) {
        self.state.lock().too_far = leader;
    }

    /// The leader looks dead. If that is a mistake, its next heartbeat renews the lease.
    pub fn drop_until_heard(&self) {
        self.state.lock().is_dropped = true;
    }

    /// The leader has resigned, and one of its heartbeats may still be on the way.
    pub fn end_for(&self, leader: Vote) {
        let mut state = self.state.lock();
        state.is_dropped = true;
        state.resigned = Some(leader);
    }

    pub fn heard_at(&self) -> Instant {
        self.state.lock().heard_at()
    }

    pub fn holds(&self) -> bool {
        let state = self.state.lock();
        !state.is_dropped && state.heard_at().elapsed() < self.length
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LENGTH: Duration = Duration::from_millis(500);

    #[tokio::test(start_paused = true)]
    async fn a_lease_runs_out_unless_it_is_renewed() {
        let lease = Lease::new(LENGTH);
        tokio::time::advance(LENGTH / 2).await;
        lease.renew(Vote::new_committed(3, 1));
        tokio::time::advance(LENGTH / 2).await;
        assert!(lease.holds());
        tokio::time::advance(LENGTH / 2).await;
        assert!(!lease.holds());
    }

    #[tokio::test(start_paused = true)]
    async fn arriving_entries_renew_the_lease_while_their_stream_is_open() {
        let lease = Lease::new(LENGTH);
        let entries = Arc::<Traffic>::default();
        let stream = lease.renew_by(entries.clone());
        tokio::time::advance(LENGTH).await;
        entries.count(1 << 20);
        assert!(lease.holds());
        drop(stream);
        assert!(!lease.holds());
    }

    #[tokio::test(start_paused = true)]
    async fn after_a_false_alarm_the_next_heartbeat_renews_the_lease() {
        let lease = Lease::new(LENGTH);
        lease.drop_until_heard();
        assert!(!lease.holds());
        lease.renew(Vote::new_committed(3, 1));
        assert!(lease.holds());
    }

    #[tokio::test(start_paused = true)]
    async fn only_the_next_leader_renews_the_lease_of_one_that_has_resigned() {
        let lease = Lease::new(LENGTH);
        lease.end_for(Vote::new_committed(3, 1));
        lease.renew(Vote::new_committed(3, 1));
        assert!(!lease.holds());
        lease.renew(Vote::new_committed(4, 2));
        assert!(lease.holds());
    }
}
