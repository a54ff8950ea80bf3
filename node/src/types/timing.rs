//! The timeouts between nodes, all derived from the election timeout.
//!
//! They depend on each other: a call that waits for a leader must outlast an election, which must
//! outlast a few heartbeats. Keeping them in one value, which asserts those orders, means that none
//! can be changed alone. No guarantee rests on any of them. A bad value costs only availability.

use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Timing {
    /// openraft wakes five times in this interval, which is most of what an idle node costs.
    pub heartbeat_interval: Duration,
    /// Each node draws its election timeout from this range. openraft also waits only this long for
    /// a vote, which takes the voter two syncs. The upper end is the length of the leader's lease.
    pub election_timeout_min: Duration,
    pub election_timeout_max: Duration,
    /// A leader that can send but not hear would keep its followers from electing another. So once
    /// no majority has answered it for a lease, it falls silent for this long.
    pub quorum_loss_silence: Duration,
    /// The slowest flush with which a node is fit to be handed leadership.
    pub healthy_flush: Duration,
    /// For how long a follower's report on its disk counts.
    pub disk_report_lifetime: Duration,
    /// How long a call waits for there to be a leader.
    pub leader_wait: Duration,
    /// How long a transfer of leadership holds new appends up while those in flight finish.
    pub transfer_drain: Duration,
    /// How long a transfer waits for the successor to catch up, and then to be elected.
    pub transfer_step: Duration,
    /// For a leader to show, in its description, that a majority follows it.
    pub quorum_check: Duration,
    /// For a node's description of itself.
    pub describe: Duration,
    /// For a call that is answered from memory.
    pub hello: Duration,
    /// For opening a connection, and for a step of joining.
    pub connect: Duration,
    /// For a call that waits for the other node's disk.
    pub disk_call: Duration,
    /// For a request to the leader other than an append.
    pub leader_request: Duration,
    /// A connection is pinged after this much silence, and closed if the answer takes `ping_timeout`.
    pub ping_interval: Duration,
    pub ping_timeout: Duration,
}

impl Timing {
    pub fn new(election_timeout: Duration) -> Self {
        let percent = |share: u32| election_timeout * share / 100;
        let timing = Self {
            heartbeat_interval: percent(30),
            election_timeout_min: percent(90),
            election_timeout_max: percent(110),
            quorum_loss_silence: percent(300),
            healthy_flush: percent(40),
            disk_report_lifetime: percent(80),
            leader_wait: percent(300),
            transfer_drain: percent(140),
            transfer_step: percent(400),
            quorum_check: percent(100),
            describe: percent(160),
            hello: percent(100),
            connect: percent(200),
            disk_call: percent(600),
            leader_request: percent(1200),
            ping_interval: percent(200),
            ping_timeout: percent(600),
        };
        timing.assert_order();
        timing
    }

    fn assert_order(&self) {
        // A follower waits out the leader's lease, and then its own election timeout.
        let failover = 2 * self.election_timeout_max;
        let orders = [
            (
                2 * self.heartbeat_interval,
                self.election_timeout_min,
                "a late heartbeat is no election",
            ),
            (
                2 * self.heartbeat_interval,
                self.disk_report_lifetime,
                "a report outlives a late heartbeat",
            ),
            (2 * self.healthy_flush, self.election_timeout_min, "a healthy disk can vote in time"),
            (self.election_timeout_min, self.election_timeout_max, "election timeouts differ"),
            (failover, self.quorum_loss_silence, "a deaf leader is silent until it is replaced"),
            (failover, self.leader_wait, "a call outlasts a failover"),
            (self.transfer_drain, self.leader_wait, "a call outlasts a transfer"),
            (self.quorum_check, self.describe, "a leader without a quorum still answers"),
            (self.describe + self.disk_call, self.leader_request, "an upgrade fits in its request"),
        ];
        for (shorter, longer, promise) in orders {
            assert!(shorter < longer, "these timings break the rule that {promise}");
        }
    }
}

impl Default for Timing {
    /// A shorter election timeout would not survive the stalls of a busy host.
    fn default() -> Self {
        Self::new(Duration::from_millis(500))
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
}
