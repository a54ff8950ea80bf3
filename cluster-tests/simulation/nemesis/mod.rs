//! Draws faults, inflicts them, and ends each after a while. They overlap freely.

mod bucket;
mod disks;
mod late_answers;
mod links;
mod odd_node;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use cluster_tests::chaos::Clients;
use futures_util::FutureExt;
use raftlog_client::{Client, Error};
use raftlog_core::simulation::SimulatedDisk;
use tokio::task::JoinHandle;

use crate::cluster::{Cluster, Retention, Violation};
use crate::faults::Fault::{self, *};
use crate::world::clock;
use crate::world::random::{self, chance, one_of};
use crate::world::timeline::{name, names, note};

pub struct Nemesis<'a> {
    pub cluster: Cluster<'a>,
    clients: Arc<Clients>,
    /// The minority that may lose its disks.
    pub fragile: Vec<usize>,
    /// The cluster has acknowledged a record, and cannot have lost it.
    pub has_records: bool,
    /// No other node suffers anything.
    spares_the_majority: bool,
    /// The faults that are in force.
    ongoing: Vec<Ongoing>,
    /// Calls to the admin API. Each says whether it has changed anything.
    requests: Vec<(Fault, JoinHandle<bool>)>,
    /// Calls that a script has made as a client. They write to the history, and may outlast the script.
    pub scripted_calls: Vec<JoinHandle<()>>,
    next_rule: usize,
    /// By host. Those of this round may still hold a member's node id, and the others do not.
    just_replaced_disks: BTreeMap<usize, SimulatedDisk>,
    old_disks: BTreeMap<usize, SimulatedDisk>,
    /// Of the faults that took effect.
    pub counts: BTreeMap<Fault, u64>,
    pub max_clock_lead_ms: i64,
    pub max_clock_lag_ms: i64,
}

struct Ongoing {
    fault: Fault,
    victims: Vec<usize>,
    /// Its rules for the network or the bucket.
    rules: Vec<usize>,
    ends_at: Duration,
}

impl<'a> Nemesis<'a> {
    pub fn new(cluster: Cluster<'a>, clients: Arc<Clients>) -> Self {
        Self {
            cluster,
            clients,
            fragile: Vec::new(),
            has_records: false,
            spares_the_majority: false,
            ongoing: Vec::new(),
            requests: Vec::new(),
            scripted_calls: Vec::new(),
            next_rule: 0,
            just_replaced_disks: BTreeMap::new(),
            old_disks: BTreeMap::new(),
            counts: BTreeMap::new(),
            max_clock_lead_ms: 0,
            max_clock_lag_ms: 0,
        }
    }

    /// Lets time pass until `is_done` holds, which is asked every millisecond. Returns false if
    /// `limit` has passed first.
    pub fn run_until(
        &mut self,
        limit: Duration,
        mut is_done: impl FnMut(&Cluster<'a>) -> bool,
    ) -> Result<bool, Violation> {
        let deadline = clock::now() + limit;
        while !is_done(&self.cluster) {
            if clock::now() >= deadline {
                return Ok(false);
            }
            let next_look = clock::now() + Duration::from_millis(1);
            while clock::now() < next_look {
                self.cluster.step()?;
            }
            self.end_faults(|ongoing| ongoing.ends_at <= clock::now());
        }
        Ok(true)
    }

    pub fn run_for(&mut self, time: Duration) -> Result<(), Violation> {
        self.run_until(time, |_| false).map(drop)
    }

    /// For how long nothing new is to happen.
    pub fn draw_gap(&self) -> Duration {
        let share = if chance(0.3) { random::within(0.0..0.05) } else { random::within(0.0..1.0) };
        self.cluster.plan.max_gap.mul_f32(share)
    }

    /// Draws a fault, and inflicts it if it can be.
    pub fn strike(&mut self) -> Result<(), Violation> {
        let kinds = self.cluster.plan.faults.iter();
        let deck = kinds.flat_map(|(&fault, &weight)| (0..weight).map(move |_| fault));
        let fault = one_of(&Vec::from_iter(deck));
        let victims = self.draw_victims(fault);
        let Some(&first) = victims.first() else { return Ok(()) };
        // A wipe leaves an old disk for a later rollback.
        let fault =
            if fault == Rollback && !self.old_disks.contains_key(&first) { Wipe } else { fault };
        let rules_before = self.next_rule;
        let details = match fault {
            JumpedClock | OddSettings => Some(self.strike_the_odd_node(fault, first)),
            // It has a phase of its own.
            FilledDisks => None,
            Kill | PowerCut | Stop | Pause | SkewedClock => self.strike_machines(fault, &victims),
            Partition | OneWay | CutLink | Loss | Refusal | Reset | Delay | ThinLink => {
                Some(self.strike_links(fault, &victims))
            }
            LateAnswers => return self.delay_answers(),
            SlowDisk | FrozenDisk | FullDisk | FailedCall => {
                Some(self.strike_disks(fault, &victims))
            }
            FlippedBit | BadSector | DeletedFile => self.damage(fault, first),
            Wipe | Rollback => {
                self.swap_disk(fault, first);
                Some(String::new())
            }
            SlowBucket | BucketOutage | FalseFailures | LostAnswers | LateRequests | HungBucket => {
                Some(self.strike_the_bucket(fault, &victims))
            }
            Removal | Transfer | Upgrade | Trim => self.administer(fault, first),
        };
        if let Some(details) = details {
            self.record(fault, &victims, &details);
            let ends_at = clock::now() + self.cluster.plan.draw_duration();
            let rules = (rules_before..self.next_rule).collect();
            self.ongoing.push(Ongoing { fault, victims, rules, ends_at });
        }
        Ok(())
    }

    pub fn record(&mut self, fault: Fault, victims: &[usize], details: &str) {
        // These may come to nothing, and are counted once that is known.
        if !matches!(fault, FailedCall | Removal | Transfer | Upgrade) && !fault.is_of_the_bucket()
        {
            self.count(fault);
        }
        note(format!("FAULT {fault:?} {} {details}", names(victims)));
    }

    fn count(&mut self, fault: Fault) {
        *self.counts.entry(fault).or_default() += 1;
    }

    /// Mostly one node and often the leader, but sometimes a majority or all.
    fn draw_victims(&self, fault: Fault) -> Vec<usize> {
        // A majority must serve without the bucket.
        if fault.is_of_the_bucket() && chance(0.5) {
            return self.cluster.hosts();
        }
        let is_confined = self.spares_the_majority || fault.costs_a_disk();
        let mut hosts =
            random::shuffled(if is_confined { self.fragile.clone() } else { self.cluster.hosts() });
        if matches!(fault, JumpedClock | OddSettings) {
            hosts.retain(|&host| host == self.cluster.plan.odd_host);
        }
        if chance(0.5) {
            let leader = self.cluster.leader();
            hosts.sort_by_key(|&host| Some(host) != leader);
        }
        let takes_one =
            fault.costs_a_disk() || matches!(fault, Transfer | Upgrade | Trim | CutLink);
        let share_of_several = if fault == PowerCut { 0.5 } else { 0.25 };
        if takes_one || !chance(share_of_several) {
            hosts.truncate(1);
        } else {
            hosts.truncate(random::within(1..=self.cluster.plan.nodes));
        }
        hosts
    }

    /// `None` if they are all down already.
    fn strike_machines(&mut self, fault: Fault, victims: &[usize]) -> Option<String> {
        victims.iter().find_map(|&host| self.cluster.node(host))?;
        let calls = chance(0.4).then(|| random::within(0..12));
        let skew_ms = random::millis(10..86_400_000).as_millis() as i64 * one_of(&[1, -1]);
        for &host in victims {
            let machine = &mut self.cluster.world.machines[host];
            match (fault, calls, machine.node()) {
                (Kill | PowerCut, Some(_), Some(_)) => {
                    machine.drive.condition().calls_until_crash = calls;
                    self.cluster.notes[host].loses_power = fault == PowerCut;
                }
                (Kill, ..) => self.cluster.kill(host),
                (PowerCut, ..) => self.cluster.cut_power(host),
                (Stop, _, Some(node)) => {
                    node.stop();
                    self.cluster.notes[host].is_stopping = true;
                }
                (Pause, _, Some(_)) => machine.is_paused = true,
                (SkewedClock, ..) => {
                    machine.clock.skew_ms = skew_ms;
                    self.max_clock_lead_ms = self.max_clock_lead_ms.max(skew_ms);
                    self.max_clock_lag_ms = self.max_clock_lag_ms.max(-skew_ms);
                }
                _ => {}
            }
        }
        Some(match (fault, calls) {
            (Kill | PowerCut, Some(calls)) => format!("after {calls} more calls to the disk"),
            (SkewedClock, _) => format!("by {skew_ms} ms"),
            _ => String::new(),
        })
    }

    fn administer(&mut self, fault: Fault, host: usize) -> Option<String> {
        let plan = self.cluster.plan;
        let name = name(host);
        match fault {
            Removal => {
                self.cluster.notes[host].may_be_removed = true;
                self.request(fault, async move |client| {
                    client.remove_member(&name).await.map(|()| true)
                });
            }
            Transfer if self.cluster.leader() == Some(host) => return None,
            Transfer => self.request(fault, async move |client| {
                client.transfer_leader(&name).await.map(|()| true)
            }),
            Upgrade => self.request(fault, async |client| {
                client
                    .finish_upgrade()
                    .await
                    .map(|upgrade| upgrade.cluster_version > upgrade.previous_version)
            }),
            _ => {
                let retention = Retention {
                    max_bytes: chance(0.8)
                        .then(|| random::within(2000..4 * plan.segment_bytes).into()),
                    max_age: chance(0.2).then(|| random::millis(1000..10_000)),
                };
                plan.has_retention.then(|| self.cluster.set_retention(retention))?;
                return Some(format!("{retention:?}"));
            }
        }
        Some(String::new())
    }

    /// Other faults may overtake it, so it may be refused.
    fn request<F>(&mut self, fault: Fault, call: impl FnOnce(Client) -> F)
    where
        F: Future<Output = Result<bool, Error>> + Send + 'static,
    {
        let answer = call(self.cluster.client(&self.cluster.hosts(), Duration::from_secs(2)));
        let noted = async move {
            let answer = answer.await.map_err(|error| error.to_string());
            note(format!("{fault:?} is answered: {answer:?}"));
            answer == Ok(true)
        };
        self.requests.push((fault, self.cluster.world.spawn(noted)));
    }

    fn end_faults(&mut self, is_over: impl Fn(&Ongoing) -> bool) {
        let ended = Vec::from_iter(self.ongoing.extract_if(.., |ongoing| is_over(ongoing)));
        for Ongoing { fault, victims, rules, .. } in ended {
            rules.iter().for_each(|rule| _ = self.cluster.world.network.rules.remove(rule));
            if rules.iter().any(|&rule| self.relieve_the_bucket(rule)) {
                self.count(fault);
            }
            if !rules.is_empty()
                || matches!(
                    fault,
                    Pause | SkewedClock | JumpedClock | SlowDisk | FrozenDisk | FullDisk
                )
            {
                note(format!("{fault:?} {} ends", names(&victims)));
            }
            let has_fired =
                |&host: &usize| self.cluster.world.machines[host].drive.condition().fails.is_none();
            if fault == FailedCall && victims.iter().any(has_fired) {
                self.count(fault);
            }
            for host in victims {
                if !self
                    .ongoing
                    .iter()
                    .any(|ongoing| ongoing.fault == fault && ongoing.victims.contains(&host))
                {
                    self.relieve(fault, host);
                }
            }
        }
    }

    fn relieve(&mut self, fault: Fault, host: usize) {
        let machine = &mut self.cluster.world.machines[host];
        match fault {
            Pause => machine.is_paused = false,
            SkewedClock | JumpedClock => machine.clock.skew_ms = 0,
            // It has not made so many calls, and crashes all the same.
            Kill | PowerCut if machine.drive.condition().calls_until_crash.is_some() => {
                self.cluster.crash(host)
            }
            _ => self.relieve_disk(fault, host),
        }
    }

    /// From now on, only the fragile minority and the bucket suffer. Their present faults go on until [`Self::heal`].
    pub fn spare_the_majority(&mut self) {
        self.spares_the_majority = true;
        let fragile = self.fragile.clone();
        self.end_faults(|ongoing| {
            !ongoing.fault.is_of_the_bucket()
                && !ongoing.victims.iter().all(|host| fragile.contains(host))
        });
        self.ongoing
            .iter_mut()
            .filter(|_| chance(0.7))
            .for_each(|ongoing| ongoing.ends_at = Duration::MAX);
        for host in self.cluster.hosts() {
            self.cluster.notes[host].is_restarted_at_once = !fragile.contains(&host);
        }
    }

    /// Ends every fault, and waits for the operator's requests.
    pub fn heal(&mut self) -> Result<(), Violation> {
        self.spares_the_majority = false;
        self.old_disks.append(&mut self.just_replaced_disks);
        self.end_faults(|_| true);
        self.cluster.notes.iter_mut().for_each(|notes| notes.is_restarted_at_once = true);
        let requests = std::mem::take(&mut self.requests);
        let limit = Duration::from_secs(60);
        self.run_until(limit, |_| requests.iter().all(|(_, request)| request.is_finished()))?;
        for (fault, request) in requests {
            let answer =
                request.now_or_never().ok_or("a call to the admin API outlasted its timeout")?;
            if answer.unwrap() {
                self.count(fault);
            }
        }
        Ok(())
    }
}
