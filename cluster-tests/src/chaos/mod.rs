//! The chaos runner: real nodes, concurrent clients and seeded faults, then a check of the history.
//!
//! The seed decides the cluster's shape, the faults and their timing. It cannot decide how threads
//! and processes interleave, so a replay meets the same faults, but not at the same entries.

mod applications;
mod cluster_faults;
mod history;
mod minorities;
mod nemesis;
mod pace;
mod surroundings;
mod validators;
mod workload;

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use history::{Fate, History};
pub use nemesis::Fault;
use nemesis::Nemesis;
use tokio::time::timeout;
use workload::{TOPIC, Workload};

use crate::faults::Volume;
use crate::{Cluster, Network, PATIENCE, WRITE_PATHS, grpc};

/// What some runs came to.
#[derive(Debug, Default)]
pub struct Report {
    pub violations: Vec<(&'static str, String)>,
    runs: u64,
    faults: BTreeMap<Fault, u64>,
    acknowledged_records: u64,
    not_written: u64,
    unknown: u64,
    reads: u64,
    /// Conditional appends that won, positions committed, and delayed batches.
    applications: [usize; 3],
}

/// One run on a fresh cluster. Eight seeds in a row cover both sizes and both write paths, with
/// and without relays. With `root`, each node has a file system of its own, and disks fail too.
/// If `only` names any faults, no episode begins with another.
pub async fn run(seed: u64, episodes: u32, root: bool, only: &[Fault]) -> Report {
    let (size, write_path) = ([3, 5][seed as usize / 2 % 2], WRITE_PATHS[seed as usize % 2]);
    // Through a relay a dead node's port stays open, so some runs do without.
    let has_relays = seed % 8 < 6;
    let threads = format!("limits.client_threads={}", seed % 3);
    println!(
        "seed {seed}: {size} nodes, {write_path}, {threads}, relays: {has_relays}, root: {root}"
    );
    let volumes: Vec<Volume> = (0..size).filter(|_| root).map(|_| Volume::new(600)).collect();
    let mut cluster =
        Cluster::of(size).set(write_path).set(&threads).set("scrub.rate=256MiB").build();
    volumes.iter().zip(&mut cluster.nodes).for_each(|(volume, node)| volume.host(node));
    let network = if has_relays { Some(Network::between(&mut cluster).await) } else { None };
    cluster.start_all().await;

    let workload = Workload::start(&cluster, seed);
    let clients = workload.clients.clone();
    let mut nemesis = Nemesis::new(&mut cluster, clients, network.as_ref(), &volumes, seed);
    nemesis.only = only.to_vec();
    for _ in 0..episodes {
        nemesis.episode().await;
    }
    nemesis.heal();
    let faults = std::mem::take(&mut nemesis.counts);
    drop(nemesis);
    conclude(&mut cluster, workload, faults).await
}

/// Runs the same clients and validators around `script`, in place of the nemesis.
pub async fn under_load(cluster: &mut Cluster, script: impl AsyncFnOnce(&mut Cluster)) -> Report {
    let workload = Workload::start(cluster, crate::seed());
    script(cluster).await;
    conclude(cluster, workload, BTreeMap::new()).await
}

/// Leaves the nodes stopped.
async fn conclude(
    cluster: &mut Cluster,
    workload: Workload,
    faults: BTreeMap<Fault, u64>,
) -> Report {
    let mut history = workload.finish().await;
    if timeout(PATIENCE, examine(cluster, &mut history)).await.is_err() {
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
    // Whatever was still on its way is committed before this, or never.
    let producer = cluster.client().producer(TOPIC).unwrap();
    let values = vec![history::Value::of(b"")];
    let during = Duration::ZERO..Duration::MAX;
    history.appends.push(history::Append { during, values, fate: Fate::Unknown });
    producer.send(grpc::record("")).await.unwrap().await.unwrap();
    let end = cluster.client().describe_topic(TOPIC).await.unwrap().end_offset;
    for node in &cluster.nodes {
        let first = node.client().describe_topic(TOPIC).await.unwrap().first_offset;
        let mut records = workload::values(&node.local_records(TOPIC, end).await);
        // A request that its client had given up on may arrive even later.
        records.retain(|(offset, _)| *offset < end);
        history.add_replica(first, records);
    }
    for node in &mut cluster.nodes {
        if node.log().contains("the replicas differ") {
            history.unrecovered.push(format!("{} found that digests differ", node.name));
        }
        node.stop().await;
        let inspection = node.inspect().await;
        history.unrecovered.extend(
            (inspection.code != Some(0)).then(|| inspection.json()["problems"].to_string()),
        );
    }
}

impl Report {
    fn of(history: &History, faults: BTreeMap<Fault, u64>) -> Self {
        let with = |test: fn(Fate) -> bool| history.appends.iter().filter(move |it| test(it.fate));
        let acknowledged = with(|fate| matches!(fate, Fate::Acknowledged(_)));
        Self {
            violations: validators::violations(history),
            runs: 1,
            faults,
            acknowledged_records: acknowledged.map(|append| append.values.len() as u64).sum(),
            not_written: with(|fate| fate == Fate::NotWritten).count() as u64,
            unknown: with(|fate| fate == Fate::Unknown).count() as u64,
            reads: history.reads.len() as u64,
            applications: [history.wins.len(), history.commits.len(), history.due_ms.len()],
        }
    }

    pub fn add(&mut self, other: Self) {
        self.violations.extend(other.violations);
        other
            .faults
            .into_iter()
            .for_each(|(fault, count)| *self.faults.entry(fault).or_default() += count);
        self.runs += other.runs;
        self.acknowledged_records += other.acknowledged_records;
        self.not_written += other.not_written;
        self.unknown += other.unknown;
        self.reads += other.reads;
        self.applications =
            std::array::from_fn(|at| self.applications[at] + other.applications[at]);
    }

    /// A run in which nothing was acknowledged or read has checked nothing.
    pub fn is_clean(&self) -> bool {
        self.violations.is_empty()
            && self.acknowledged_records > 0
            && self.reads > 0
            && !self.applications.contains(&0)
    }

    #[track_caller]
    pub fn assert_clean(&self) {
        assert!(self.is_clean(), "{self}");
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            violations,
            runs,
            faults,
            acknowledged_records,
            not_written,
            unknown,
            reads,
            ..
        } = self;
        let [wins, commits, delayed] = self.applications;
        writeln!(f, "{runs} runs, {} faults: {faults:?}", faults.values().sum::<u64>())?;
        writeln!(f, "{acknowledged_records} records acknowledged, {reads} reads")?;
        writeln!(f, "{wins} conditional appends, {commits} positions, {delayed} delayed batches")?;
        writeln!(f, "{not_written} batches not written, {unknown} of unknown outcome")?;
        violations.iter().try_for_each(|(name, how)| writeln!(f, "VIOLATED: {name}: {how}"))?;
        write!(f, "{} violations", violations.len())
    }
}
