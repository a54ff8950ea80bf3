//! Answers that come too late to be true. It is a script, since chance alone would seldom put its
//! steps in the right order.

use std::time::Duration;

use cluster_tests::chaos::Fate;
use rand::SeedableRng;
use rand::rngs::StdRng;

use super::Nemesis;
use super::links::links;
use crate::cluster::Violation;
use crate::faults::Fault;
use crate::world::network::Impairment;
use crate::world::random::{self, chance};
use crate::world::timeline::{name, note};

impl Nemesis<'_> {
    /// The leader's requests get through while its answers wait. Then it is deposed, and is asked
    /// to read just before those answers arrive.
    pub(super) fn delay_answers(&mut self) -> Result<(), Violation> {
        let leader = self.cluster.leader().filter(|_| !self.spares_the_majority);
        let Some(leader) = leader else { return Ok(()) };
        let mut followers = random::shuffled(self.cluster.hosts());
        followers.retain(|&host| host != leader);
        let election_timeout = self.cluster.plan.election_timeout;
        self.record(Fault::LateAnswers, &[leader], "");
        self.clients.pace.set_paused(chance(0.7));
        self.run_for(election_timeout.mul_f32(random::within(0.0..0.5)))?;

        let hold = |&host: &usize| self.add_rule(vec![(host, leader)], Impairment::HeldAnswers);
        let holds = Vec::from_iter(followers.iter().map(hold));
        let held_append = self.append_through(leader, 1);
        self.run_for(election_timeout.mul_f32(random::within(0.01..0.2)))?;

        note(format!("{}'s followers are cut off from it", name(leader)));
        let outward = links(&[leader], &followers);
        let inward = links(&followers, &[leader]);
        self.cluster.world.network.reset_calls(&followers, leader);
        let cuts = [
            self.add_rule(outward, Impairment::Loss(1.0)),
            self.add_rule(inward, Impairment::Refusal),
        ];
        let appended = self.append_through(followers[0], 20);
        self.run_until(4 * election_timeout, |_| appended.is_finished())?;

        let clients = self.clients.clone();
        let read = self.cluster.world.spawn(async move { clients.read_the_end(leader).await });
        self.scripted_calls.extend([held_append, appended, read]);
        for rule in holds.into_iter().chain(cuts) {
            self.run_for(random::millis(1..20))?;
            self.cluster.world.network.rules.remove(&rule);
        }
        note(format!("LateAnswers {} ends", name(leader)));
        self.clients.pace.set_paused(false);
        Ok(())
    }

    fn append_through(&self, host: usize, attempts: usize) -> tokio::task::JoinHandle<()> {
        let clients = self.clients.clone();
        let mut rng = StdRng::seed_from_u64(random::number());
        self.cluster.world.spawn(async move {
            for _ in 0..attempts {
                if let Fate::Acknowledged(_) = clients.append_once(host, &mut rng).await {
                    return;
                }
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
        })
    }
}
