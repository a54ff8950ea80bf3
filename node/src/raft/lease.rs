//! The leader's lease on a follower whose fast failover has raised a false alarm.
//!
//! A follower that has heard from its leader lately holds a *lease* for it: it refuses to vote for
//! another node, and does not stand itself. That is what keeps a cut-off node from unseating a
//! healthy leader. The fast failover drops the lease, and openraft then never renews it until the
//! vote changes. So if that leader is heard from again, its lease is kept here, and votes are
//! refused before openraft sees them.

use std::time::Duration;

use parking_lot::Mutex;

use super::types::Vote;
use crate::env::Instant;
use crate::types::timing::Timing;

pub struct RenewedLease {
    /// How long after a heartbeat this node refuses to vote for another.
    length: Duration,
    /// How much longer than that it waits before it stands itself.
    election_timeout: Duration,
    dropped: Mutex<Option<Dropped>>,
}

#[derive(Clone, Copy)]
struct Dropped {
    leader: Vote,
    /// Its last heartbeat since then.
    heard_at: Option<Instant>,
}

impl RenewedLease {
    /// With the same times as openraft's own lease.
    pub fn new(timing: &Timing) -> Self {
        Self {
            length: timing.election_timeout_max,
            election_timeout: timing.election_timeout_min,
            dropped: Mutex::default(),
        }
    }

    /// The fast failover takes `leader` for dead.
    pub fn drop_for(&self, leader: Vote) {
        *self.dropped.lock() = Some(Dropped { leader, heard_at: None });
    }

    /// `leader` has resigned, so no heartbeat that is still on its way renews its lease.
    pub fn end_for(&self, leader: Vote) {
        self.dropped.lock().take_if(|dropped| dropped.leader == leader);
    }

    pub fn renew(&self, leader: Vote, now: Instant) {
        if let Some(dropped) = self.dropped.lock().as_mut().filter(|it| it.leader == leader) {
            dropped.heard_at = Some(now);
        }
    }

    /// Whether a node whose vote is `own` must refuse another's candidacy.
    pub fn forbids_voting(&self, own: Vote, now: Instant) -> bool {
        self.heard_at(own).is_some_and(|heard_at| now < heard_at + self.length)
    }

    pub fn forbids_standing(&self, own: Vote, now: Instant) -> bool {
        let silence = self.length + self.election_timeout;
        self.heard_at(own).is_some_and(|heard_at| now < heard_at + silence)
    }

    fn heard_at(&self, leader: Vote) -> Option<Instant> {
        self.dropped.lock().filter(|dropped| dropped.leader == leader)?.heard_at
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_dropped_lease_holds_again_from_the_next_heartbeat_until_the_leader_is_silent() {
        let lease = RenewedLease::new(&Timing::default());
        let leader = Vote::new_committed(3, 1);
        let start = Instant::now();
        let forbids = |after_ms| {
            let now = start + Duration::from_millis(after_ms);
            (lease.forbids_voting(leader, now), lease.forbids_standing(leader, now))
        };

        lease.drop_for(leader);
        lease.renew(Vote::new_committed(2, 2), start);
        assert_eq!(forbids(0), (false, false));

        lease.renew(leader, start);
        assert_eq!([500, 900, 1000].map(forbids), [(true, true), (false, true), (false, false)]);
        assert!(!lease.forbids_voting(Vote::new(4, 2), start));

        lease.end_for(leader);
        lease.renew(leader, start);
        assert_eq!(forbids(0), (false, false));
    }
}
