//! The chaos runner: real nodes, concurrent clients and seeded faults, then a check of the history.
//!
//! A scripted test finds the failures that its author thought of. This runner looks for the others:
//! it lets faults overlap at random, and asks only whether the cluster kept its promises.
//!
//! During a fault, a client often cannot know the right answer. An append that timed out may have
//! been committed, or may commit later. So the clients of the [`Workload`] write what they asked and
//! what they were told into a [`History`], and each batch gets a [`Fate`]. An acknowledged batch
//! must be in the log exactly once, a batch answered "not written" must be absent, and a batch of
//! unknown fate may be either, but never doubled.
//!
//! Meanwhile the nemesis inflicts one episode of [`Fault`]s after another. After the last episode,
//! the cluster must become whole again, and each node's copy of the main topic joins the history.
//! Then [`violations`] runs one validator for each guarantee. A validator is a pure function of the
//! history, so its tests need no cluster, and the simulator uses the same clients and validators.
//! An empty history breaks no guarantee, so [`Report::is_clean`] also requires that work was done.
//!
//! The seed decides the cluster's shape, the faults and their timing. It cannot decide how threads
//! and processes interleave, so a replay meets the same faults, but not at the same entries. For an
//! exact replay, use the `simulate` example.

mod applications;
mod clients;
mod cluster_faults;
mod compression;
mod history;
mod kafka;
mod kafka_reader;
mod kafka_table;
mod lifecycle;
mod minorities;
mod model;
mod nemesis;
mod old_cluster;
mod pace;
mod producers;
mod readers;
mod replicas;
mod rocketmq;
mod surroundings;
mod throwaway_groups;
mod throwaway_producers;
mod validators;
mod workers;
mod workload;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

pub use applications::is_forgotten;
pub use clients::{Clients, Load};
use futures_util::FutureExt;
pub use history::{FEW_POSITIONS, Fate, History};
pub use nemesis::Fault;
use nemesis::Nemesis;
use raftlog_core::{DataDir, Inspection};
pub use replicas::take_replicas;
use tokio::time::timeout;
pub use validators::violations;
pub use workload::Workload;

use crate::faults::Volume;
use crate::kafka::Connection;
use crate::rocketmq::RocketMq;
use crate::{Cluster, Network, Node, TEST_TIMEOUT, WRITE_PATHS, grpc};

/// What some runs came to.
#[derive(Debug, Default)]
pub struct Report {
    pub violations: Vec<(&'static str, String)>,
    runs: u64,
    faults: BTreeMap<Fault, u64>,
    work: BTreeMap<&'static str, u64>,
}

/// One run on a fresh cluster. Eight seeds in a row cover both sizes and both write paths, with
/// and without relays. Every other eight begin at cluster version 2, and finish the upgrade after a
/// quarter of the episodes. With `root`, each node has a file system of its own, and disks fail too.
/// If `only` names any faults, no episode begins with another.
pub async fn run(seed: u64, episodes: u32, root: bool, only: &[Fault]) -> Report {
    let size = [3, 5][seed as usize / 2 % 2];
    let write_path = WRITE_PATHS[seed as usize % 2];
    // Through a relay a dead node's port stays open, so some runs do without.
    let has_relays = seed % 8 < 6;
    let version = [3, 2][seed as usize / 8 % 2];
    let threads = format!("limits.client_threads={}", seed % 3);
    println!(
        "seed {seed}: {size} nodes at version {version}, {write_path}, {threads}, \
         relays: {has_relays}, root: {root}"
    );
    let volumes: Vec<Volume> = (0..size).filter(|_| root).map(|_| Volume::new(600)).collect();
    let mut cluster = Cluster::of(size)
        .with_kafka()
        .with_rocketmq()
        .set(write_path)
        .set(&threads)
        .set("scrub.rate=256MiB")
        .build();
    volumes.iter().zip(&mut cluster.nodes).for_each(|(volume, node)| volume.host(node));
    let network = if has_relays { Some(Network::between(&mut cluster).await) } else { None };
    match version {
        2 => old_cluster::start_at_version_2(&mut cluster).await,
        _ => cluster.start_all().await,
    }

    let workload = start_workload(&cluster, seed);
    let clients = workload.clients.clone();
    let mut nemesis = Nemesis::new(&mut cluster, clients, network.as_ref(), &volumes, seed);
    nemesis.only = only.to_vec();
    for episode in 0..episodes {
        if version == 2 && episode == episodes / 4 {
            nemesis.take_census().await;
            nemesis.finish_upgrade().await;
        }
        nemesis.episode().await;
    }
    nemesis.heal();
    nemesis.take_census().await;
    let faults = std::mem::take(&mut nemesis.counts);
    drop(nemesis);
    conclude(&mut cluster, workload, faults).await
}

/// Runs the same clients and validators around `script`, in place of the nemesis.
pub async fn under_load(cluster: &mut Cluster, script: impl AsyncFnOnce(&mut Cluster)) -> Report {
    let workload = start_workload(cluster, crate::seed());
    script(cluster).await;
    conclude(cluster, workload, BTreeMap::new()).await
}

fn start_workload(cluster: &Cluster, seed: u64) -> Workload {
    let nodes = cluster.nodes.iter().map(grpc::connect).collect();
    let mut workload = Workload::start(nodes, || cluster.client(), Load::default(), seed);
    if cluster.nodes.iter().all(|node| node.rocketmq_address.is_some()) {
        workload =
            workload.with_rocketmq(cluster.nodes.iter().map(RocketMq::connect).collect(), seed);
    }
    let addresses =
        cluster.nodes.iter().map(|node| node.kafka_address.clone()).collect::<Option<Vec<_>>>();
    let Some(addresses) = addresses else { return workload };
    let dial = move |node: usize| {
        let address = addresses[node].clone();
        async move { Connection::dial(&address).await }.boxed()
    };
    workload.with_kafka(Arc::new(dial), seed)
}

/// Leaves the nodes stopped.
async fn conclude(
    cluster: &mut Cluster,
    workload: Workload,
    faults: BTreeMap<Fault, u64>,
) -> Report {
    let mut history = workload.finish().await;
    if timeout(TEST_TIMEOUT, examine(cluster, &mut history)).await.is_err() {
        history.unrecovered.push("the nodes did not all come back".into());
    }
    let report = Report::of(&history, faults);
    if !report.violations.is_empty() {
        cluster.nodes.iter().for_each(|node| println!("--- {} ---\n{}", node.name, node.log()));
    }
    report
}

/// Waits for the cluster to be whole, then takes each node's copy and checks its folder.
async fn examine(cluster: &mut Cluster, history: &mut History) {
    cluster.settle().await;
    let nodes = Vec::from_iter(cluster.nodes.iter().map(Node::client));
    take_replicas(&nodes, history).await.unwrap();
    for node in &mut cluster.nodes {
        if node.log().contains("the replicas differ") {
            history.unrecovered.push(format!("{} found that digests differ", node.name));
        }
        node.stop().await;
        for file in node.all_files() {
            let content = std::fs::read(file).unwrap();
            history.search_file(&content);
            history.census.take_file(&content);
        }
        if let Some(log) = log_of(node) {
            history.search_log(&log);
        }
        let inspection = node.inspect().await;
        history.unrecovered.extend(
            (inspection.code != Some(0)).then(|| inspection.json()["problems"].to_string()),
        );
    }
}

/// The log of a stopped node. If it does not open, `raftlog inspect` says why.
fn log_of(node: &Node) -> Option<Inspection> {
    Inspection::of(&DataDir::open(&node.data_dir).ok()?).ok()
}

impl Report {
    fn of(history: &History, faults: BTreeMap<Fault, u64>) -> Self {
        Self { violations: violations(history), runs: 1, faults, work: history.counts() }
    }

    pub fn add(&mut self, other: Self) {
        self.violations.extend(other.violations);
        self.runs += other.runs;
        add_counts(&mut self.faults, other.faults);
        add_counts(&mut self.work, other.work);
    }

    /// A run in which some kind of client got nothing done has not checked that kind.
    pub fn is_clean(&self) -> bool {
        let kinds = [
            "records acknowledged",
            "reads",
            "conditional appends",
            "positions",
            "delayed batches",
        ];
        self.violations.is_empty() && kinds.iter().all(|kind| self.work[kind] > 0)
    }

    /// How much of a kind of work was done.
    pub fn count(&self, kind: &str) -> u64 {
        self.work[kind]
    }

    #[track_caller]
    pub fn assert_clean(&self) {
        assert!(self.is_clean(), "{self}");
    }
}

pub fn add_counts<K: Ord>(total: &mut BTreeMap<K, u64>, more: BTreeMap<K, u64>) {
    more.into_iter().for_each(|(kind, count)| *total.entry(kind).or_default() += count);
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { violations, runs, faults, work } = self;
        writeln!(f, "{runs} runs, {} faults: {faults:?}", faults.values().sum::<u64>())?;
        work.iter().try_for_each(|(kind, count)| writeln!(f, "{count} {kind}"))?;
        violations.iter().try_for_each(|(name, how)| writeln!(f, "VIOLATED: {name}: {how}"))?;
        write!(f, "{} violations", violations.len())
    }
}
