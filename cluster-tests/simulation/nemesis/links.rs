//! Faults of the network.

use super::Nemesis;
use crate::faults::Fault::{self, *};
use crate::world::network::{Impairment, Rule};
use crate::world::random::{self, chance, one_of};
use crate::world::timeline::name;

/// The slowest link that a cluster supports, 0.5 Mbit/s.
const MIN_BYTES_PER_SECOND: u32 = 62_500;

impl Nemesis<'_> {
    pub(super) fn strike_links(&mut self, fault: Fault, victims: &[usize]) -> String {
        let mut others = self.cluster.hosts();
        others.retain(|host| !victims.contains(host));
        let mut details = String::new();
        if others.is_empty() {
            others = victims.to_vec();
        } else if fault == CutLink {
            others = vec![one_of(&others)];
            details += &format!("from {} ", name(others[0]));
        }
        if fault != CutLink && chance(0.3) {
            others.push(self.cluster.world.client_host());
            details += "and from the clients ";
        }

        let outward = links(victims, &others);
        let inward = links(&others, victims);
        let is_one_way =
            fault == OneWay || (matches!(fault, Loss | Delay | ThinLink | Refusal) && chance(0.4));
        let (links, direction) = match (is_one_way, chance(0.5)) {
            (true, true) => (outward, "outward"),
            (true, false) => (inward, "inward"),
            (false, _) => ([outward, inward].concat(), "both ways"),
        };
        let impairment = match fault {
            Loss => Impairment::Loss(one_of(&[0.02, 0.1, 0.3])),
            Delay => Impairment::Delay(
                self.cluster.plan.election_timeout.mul_f32(one_of(&[0.05, 0.2, 0.6, 1.5])),
            ),
            ThinLink => Impairment::Rate(MIN_BYTES_PER_SECOND * random::within(1..=40) / 10),
            Refusal | Reset => Impairment::Refusal,
            _ => Impairment::Loss(1.0),
        };
        if matches!(fault, Refusal | Reset) {
            self.reset(&links);
        }
        if fault == Reset {
            return details;
        }
        self.add_rule(links, impairment);
        format!("{details}{direction}: {impairment:?}")
    }

    /// The first host of each link forgets its connections to the second.
    pub(super) fn reset(&mut self, links: &[(usize, usize)]) {
        for &(from, to) in links {
            self.cluster.world.network.reset_connections(from, |host| host == to);
        }
    }

    /// Returns the rule's number.
    pub(super) fn add_rule(&mut self, links: Vec<(usize, usize)>, impairment: Impairment) -> usize {
        self.cluster.world.network.rules.insert(self.next_rule, Rule { links, impairment });
        self.next_rule += 1;
        self.next_rule - 1
    }
}

pub(super) fn links(from: &[usize], to: &[usize]) -> Vec<(usize, usize)> {
    from.iter().flat_map(|&from| to.iter().map(move |&to| (from, to))).collect()
}
