//! Draws faults from a seed, and inflicts them.
//!
//! Faults overlap, and the next ones do not wait for the cluster to recover.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use rand::rngs::StdRng;
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{RngExt, SeedableRng};
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::clients::Clients;
use crate::faults::{Syncs, Volume};
use crate::{Cluster, Network};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
pub enum Fault {
    Kill,
    Pause,
    Wipe,
    Rollback,
    Damage,
    Partition,
    OneWay,
    CutLink,
    Delay,
    PowerCut,
    FailedSync,
    SlowSync,
    FullDisk,
    Stop,
    Transfer,
    Trim,
    Remove,
    #[value(skip)]
    Join,
    LateAnswers,
    FalseAlarm,
    SickFollower,
    BadSector,
    DeleteFiles,
    Distance,
    ShortPause,
    StalledReaders,
}

use Fault::*;

pub struct Nemesis<'a> {
    pub(super) cluster: &'a mut Cluster,
    pub(super) clients: Arc<Clients>,
    pub(super) network: Option<&'a Network>,
    /// Empty without root.
    pub(super) volumes: &'a [Volume],
    pub(super) rng: StdRng,
    /// Faults are dealt like cards, so that even a short run has some of each.
    upcoming: Vec<Fault>,
    /// If there are any, no other faults are drawn.
    pub only: Vec<Fault>,
    pub counts: BTreeMap<Fault, u64>,
    /// Nodes that a fault has killed, or may have.
    doomed: Vec<usize>,
    /// Whatever ends a fault by being dropped.
    held: Vec<Box<dyn Send>>,
    pub(super) transfers: JoinSet<()>,
}

impl<'a> Nemesis<'a> {
    pub fn new(
        cluster: &'a mut Cluster,
        clients: Arc<Clients>,
        network: Option<&'a Network>,
        volumes: &'a [Volume],
        seed: u64,
    ) -> Self {
        Self {
            cluster,
            clients,
            network,
            volumes,
            rng: StdRng::seed_from_u64(seed),
            upcoming: Default::default(),
            only: Default::default(),
            counts: Default::default(),
            doomed: Default::default(),
            held: Default::default(),
            transfers: Default::default(),
        }
    }

    /// One or two faults, for a while, and then their end.
    pub async fn episode(&mut self) {
        let Some(first) = self.next_fault() else { return };
        match first {
            Wipe | Rollback | Damage => self.lose_a_disk(first).await,
            Remove => self.remove_and_join().await,
            Trim => self.trim().await,
            LateAnswers => self.delay_answers().await,
            FalseAlarm => self.raise_a_false_alarm().await,
            SickFollower => self.sicken_a_follower().await,
            BadSector => self.wear_out_a_sector().await,
            DeleteFiles => self.delete_files().await,
            Distance => self.move_the_nodes_apart().await,
            ShortPause => self.pause_briefly().await,
            StalledReaders => self.stall_readers().await,
            _ => self.disturb(first).await,
        }
    }

    pub(super) async fn disturb(&mut self, first: Fault) {
        self.inflict(first).await;
        // Two tracers cannot share a process, and a volume with no power cannot be filled.
        let seconds = [Kill, Pause, Partition, Delay];
        let second =
            *seconds[..if self.network.is_some() { 4 } else { 2 }].choose(&mut self.rng).unwrap();
        if self.rng.random_bool(0.3) {
            self.wait_ms(0..400).await;
            self.inflict(second).await;
        }
        self.wait_ms(if first == Kill { 0..700 } else { 200..2200 }).await;
        self.heal();
        self.wait_ms(50..700).await;
    }

    /// `None` if `only` has no fault that this run can inflict.
    fn next_fault(&mut self) -> Option<Fault> {
        if self.upcoming.is_empty() {
            self.upcoming = vec![Kill, Kill, Kill, Pause, Stop, Transfer, Trim, Trim, Remove];
            self.upcoming.extend([Wipe, Rollback, Damage, DeleteFiles, SickFollower]);
            self.upcoming.extend([ShortPause, StalledReaders]);
            if self.network.is_some() {
                self.upcoming.extend([Partition, OneWay, CutLink, Delay, LateAnswers, FalseAlarm]);
                self.upcoming.push(Distance);
            }
            if !self.volumes.is_empty() {
                self.upcoming.extend([PowerCut, PowerCut, PowerCut, FailedSync, SlowSync]);
                self.upcoming.extend([FullDisk, BadSector]);
            }
            self.upcoming.retain(|fault| self.only.is_empty() || self.only.contains(fault));
            self.upcoming.shuffle(&mut self.rng);
        }
        self.upcoming.pop()
    }

    pub(super) fn record(&mut self, fault: Fault, victims: &[usize]) {
        *self.counts.entry(fault).or_default() += 1;
        println!("  {fault:?} {victims:?}");
    }

    pub(super) async fn wait_ms(&mut self, range: std::ops::Range<u64>) {
        sleep(self.random_ms(range)).await;
    }

    pub(super) fn random_ms(&mut self, range: std::ops::Range<u64>) -> Duration {
        Duration::from_millis(self.rng.random_range(range))
    }

    /// Mostly one node and often the leader, but sometimes a majority or all.
    pub(super) async fn victims(&mut self, fault: Fault) -> Vec<usize> {
        let mut nodes: Vec<usize> = (0..self.cluster.nodes.len()).collect();
        nodes.shuffle(&mut self.rng);
        if self.rng.random_bool(0.6) {
            let leader = self.cluster.client().status().await.unwrap_or_default().leader;
            nodes.sort_by_key(|&node| Some(&self.cluster.nodes[node].name) != leader.as_ref());
        }
        let several = self.rng.random_range(1..=nodes.len());
        nodes.truncate(if self.rng.random_bool(if fault == PowerCut { 0.3 } else { 0.6 }) {
            1
        } else {
            several
        });
        self.record(fault, &nodes);
        nodes
    }

    pub(super) async fn inflict(&mut self, fault: Fault) {
        let victims = self.victims(fault).await;
        let size = self.cluster.nodes.len();
        let inside = |node| victims.contains(&node);
        let other = (victims[0] + self.rng.random_range(1..size)) % size;
        let inward = self.rng.random_bool(0.5);
        let delay = self.random_ms(2..150);
        match (fault, self.network) {
            (Partition, Some(network)) => network.cut(|from, to| inside(from) != inside(to)),
            (OneWay, Some(network)) => {
                network.cut(|from, to| inside(to) == inward && inside(from) != inward)
            }
            (CutLink, Some(network)) => {
                network.cut(|from, to| [(from, to), (to, from)].contains(&(victims[0], other)));
            }
            (Delay, Some(network)) => network.delay(|from, to| inside(from) || inside(to), delay),
            (Transfer, _) => {
                let client = self.cluster.client();
                let name = self.cluster.nodes[other].name.clone();
                let client = client.with_timeout(Duration::from_secs(1));
                // Other faults may overtake it, so it may be refused.
                self.transfers.spawn(async move { drop(client.transfer_leader(&name).await) });
            }
            (PowerCut, _) => victims.iter().for_each(|&node| self.volumes[node].cut_power()),
            _ => {}
        }
        for &victim in &victims {
            let node = &mut self.cluster.nodes[victim];
            match fault {
                Kill => node.kill(),
                Pause => node.pause(),
                Stop => node.process().signal(rustix::process::Signal::TERM),
                PowerCut => self.volumes[victim].restore_power(node),
                FailedSync => self.held.push(Box::new(Syncs::fail(node).await)),
                SlowSync => self.held.push(Box::new(Syncs::delay(node, delay * 20).await)),
                FullDisk => self.held.push(Box::new(self.volumes[victim].fill())),
                _ => {}
            }
            self.doomed
                .extend(matches!(fault, Kill | Stop | PowerCut | FailedSync).then_some(victim));
        }
    }

    pub fn heal(&mut self) {
        self.held.clear();
        self.network.iter().for_each(|network| network.heal());
        for (number, node) in self.cluster.nodes.iter_mut().enumerate() {
            // After a failed sync it may still be on its way out.
            if self.doomed.contains(&number) {
                node.kill();
            } else if !node.is_running() {
                self.clients.complain(format!(
                    "{} ended by itself: {:?}",
                    node.name,
                    node.log().lines().last()
                ));
            }
            if node.is_running() { node.resume() } else { node.start() }
        }
        self.doomed.clear();
    }
}
