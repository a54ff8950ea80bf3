//! One node whose settings or wall clock are a mistake. It is the same node for the whole run.

use super::Nemesis;
use crate::cluster::OddSettings;
use crate::faults::Fault;
use crate::world::random::{self, chance};

const YEAR_MS: i64 = 365 * 86_400_000;

/// Each would destroy something if the cluster went by it.
const MISTAKES: [&str; 4] = [
    "retention.max_age=50ms",
    "flush.mode=async",
    "transactions.max_age=20ms",
    "groups.expire_after=10ms",
];

impl Nemesis<'_> {
    /// The settings stay until the next such fault.
    pub(super) fn strike_the_odd_node(&mut self, fault: Fault, host: usize) -> String {
        // Only a leader acts on either.
        if !self.spares_the_majority && chance(0.5) {
            self.administer(Fault::Transfer, host);
        }
        if fault == Fault::JumpedClock {
            // Of two clocks the earlier counts, until a record shows that its time has passed.
            let skew_ms = if self.has_records && chance(0.5) { -YEAR_MS } else { YEAR_MS };
            self.cluster.world.machines[host].clock.skew_ms = skew_ms;
            return format!("by {skew_ms} ms");
        }
        let settings = OddSettings {
            assignments: MISTAKES.into_iter().filter(|_| chance(0.6)).collect(),
            max_log_bytes: chance(0.5).then(|| random::within(500..4000)),
        };
        let details = format!("{settings:?}");
        self.cluster.set_odd_settings(settings);
        details
    }
}
