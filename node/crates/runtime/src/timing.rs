//! The timeouts between nodes, all derived from `raft.election_timeout`.
//!
//! They depend on each other: a call that waits for a leader must outlast an election, which must
//! outlast a few heartbeats. Keeping them in one value, which asserts those orders, means that none
//! can be changed alone. No guarantee rests on any of them. A bad value costs only availability.
//!
//! A longer election timeout is for a slower network, and lengthens them all. A shorter one shortens
//! only what makes up a failover, because disks and busy hosts are no faster for it.

use std::ops::RangeInclusive;
use std::time::Duration;

/// A shorter timeout would not survive the stalls of a busy host.
const DEFAULT_ELECTION_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Timing {
    /// A node or a link may stand still for this long without causing an election.
    pub election_timeout: Duration,
    pub heartbeat_interval: Duration,
    /// For how long after a heartbeat a follower refuses to vote for another node.
    pub lease: Duration,
    /// After this much silence, plus a random part of `jitter`, a follower stands for election.
    pub follower_timeout: Duration,
    /// The same between attempts, while no leader is known. It doubles with each failed term.
    pub candidate_timeout: Duration,
    pub jitter: Duration,
    /// How long a candidate waits for a vote, which takes the voter two syncs.
    pub vote: Duration,
    /// A leader that can send but not hear would keep its followers from electing another. So once
    /// no majority answers, the leader falls silent for this long.
    pub quorum_loss_silence: Duration,
    /// The slowest flush with which a node is fit to take over as the leader.
    pub healthy_flush: Duration,
    /// For how long a follower's last answer shows that it is in touch, and how its disk is doing.
    pub answer_lifetime: Duration,
    /// A follower that lacks an entry which was committed so long ago does not keep up.
    pub tolerated_lag: Duration,
    /// How long a call waits for there to be a leader.
    pub leader_wait: Duration,
    /// How long a transfer of leadership holds new appends up while those in flight finish.
    pub transfer_drain: Duration,
    /// How long a transfer waits for the successor to catch up, and then to be elected.
    pub transfer_step: Duration,
    /// For calls to the other nodes, made all at once, that those nodes answer from memory.
    pub round_trip: Duration,
    /// For a node's description of itself, which on a leader includes such calls.
    pub describe: Duration,
    /// For opening a connection, and for a step of joining.
    pub connect: Duration,
    /// For a call that waits for the other node's disk.
    pub disk_call: Duration,
    /// For a request to the leader other than an append.
    pub leader_request: Duration,
    /// A connection is pinged after this much silence.
    pub ping_interval: Duration,
    /// A connection for heartbeats and votes is closed once nothing has moved on it for this long.
    pub control_stall: Duration,
    /// The same for a connection that carries entries, and so may fill a thin link's queues.
    pub bulk_stall: Duration,
}

impl Timing {
    pub(crate) const ELECTION_TIMEOUTS: RangeInclusive<Duration> =
        Duration::from_millis(100)..=Duration::from_secs(60);

    pub fn new(election_timeout: Duration) -> Self {
        let percent = |share: u32| election_timeout * share / 100;
        let at_least_default =
            |share: u32| election_timeout.max(DEFAULT_ELECTION_TIMEOUT) * share / 100;
        let timing = Self {
            election_timeout,
            heartbeat_interval: percent(12),
            lease: percent(55),
            follower_timeout: percent(115),
            candidate_timeout: percent(50),
            jitter: percent(10),
            vote: at_least_default(1000),
            quorum_loss_silence: percent(200),
            healthy_flush: at_least_default(20),
            answer_lifetime: at_least_default(40),
            tolerated_lag: at_least_default(200),
            leader_wait: at_least_default(160),
            transfer_drain: at_least_default(70),
            transfer_step: at_least_default(200),
            round_trip: at_least_default(55),
            describe: at_least_default(95),
            connect: at_least_default(100),
            disk_call: at_least_default(300),
            leader_request: at_least_default(600),
            ping_interval: at_least_default(100),
            control_stall: at_least_default(400),
            bulk_stall: at_least_default(1000),
        };
        timing.assert_order();
        timing
    }

    fn assert_order(&self) {
        let failover = self.follower_timeout + self.jitter;
        let orders = [
            (
                self.election_timeout + self.heartbeat_interval,
                self.follower_timeout,
                "a shorter pause is no election",
            ),
            (3 * self.heartbeat_interval, self.lease, "a lease outlives late heartbeats"),
            (
                2 * self.heartbeat_interval,
                self.answer_lifetime,
                "an answer outlives a late heartbeat",
            ),
            (self.lease, self.follower_timeout, "the leases have ended when a follower stands"),
            (failover, self.quorum_loss_silence, "a deaf leader is silent until it is replaced"),
            (failover, self.leader_wait, "a call outlasts a failover"),
            (self.transfer_drain, self.leader_wait, "a call outlasts a transfer"),
            (self.round_trip, self.describe, "a leader without a quorum still answers"),
            (self.describe + self.disk_call, self.leader_request, "an upgrade fits in its request"),
            (2 * self.ping_interval, self.control_stall, "an idle connection is not a stalled one"),
        ];
        for (shorter, longer, promise) in orders {
            assert!(shorter < longer, "these timings break the rule that {promise}");
        }
    }
}

impl Default for Timing {
    fn default() -> Self {
        Self::new(DEFAULT_ELECTION_TIMEOUT)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[should_panic(expected = "a call outlasts a failover")]
    fn a_timeout_that_is_out_of_order_is_refused() {
        Timing { leader_wait: Duration::from_secs(1), ..Timing::default() }.assert_order();
    }

    #[test]
    fn a_shorter_election_timeout_gives_a_disk_no_less_time() {
        let (shortest, longest) = Timing::ELECTION_TIMEOUTS.into_inner();
        assert_eq!(Timing::new(shortest).disk_call, Timing::default().disk_call);
        assert_eq!(Timing::new(longest).disk_call, 60 * Timing::default().disk_call);
    }
}
