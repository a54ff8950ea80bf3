//! Faults of the bucket, as some or all nodes see it.

use super::Nemesis;
use crate::faults::Fault::{self, *};
use crate::world::bucket::{Rule, Trouble};
use crate::world::random::{self, one_of};

impl Nemesis<'_> {
    pub(super) fn strike_the_bucket(&mut self, fault: Fault, victims: &[usize]) -> String {
        let share = one_of(&[0.2, 0.5, 1.0]);
        let trouble = match fault {
            SlowBucket => Trouble::Delay(random::millis(50..12_000)),
            BucketOutage => Trouble::Refusal(share),
            FalseFailures => Trouble::FalseFailure(share),
            LostAnswers => Trouble::LostAnswer(share),
            LateRequests => Trouble::LateEffect(random::millis(200..15_000)),
            _ => Trouble::Hang,
        };
        let rule = Rule { hosts: victims.to_vec(), trouble, has_struck: false };
        self.cluster.world.bucket.service().rules.insert(self.next_rule, rule);
        self.next_rule += 1;
        format!("{trouble:?}")
    }

    /// Returns whether the rule of that number was the bucket's, and has met a request.
    pub(super) fn relieve_the_bucket(&self, rule: usize) -> bool {
        let lifted = self.cluster.world.bucket.service().rules.remove(&rule);
        lifted.is_some_and(|rule| rule.has_struck)
    }
}
