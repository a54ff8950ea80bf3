//! One seed, from empty disks to the verdict on its history.
//!
//! A run has a few rounds. Each is a storm of faults, then a time in which only a minority suffers
//! and the others must serve, and then a calm in which all must become whole and equal.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use cluster_tests::chaos::{self, Clients, History, Load, Workload};
use cluster_tests::grpc::{Log, record};
use cluster_tests::rocketmq::RocketMq;
use futures_util::FutureExt;
use raftlog_client::{Client, Error};

use crate::cluster::{Cluster, Retention, Violation};
use crate::faults::Fault;
use crate::nemesis::Nemesis;
use crate::plan::Plan;
use crate::report::Report;
use crate::world::network::{CLIENT_PORT, ROCKETMQ_PORT};
use crate::world::timeline::{self, name, names, note};
use crate::world::{channel_to, clock, kafka_connection_to, random};
use crate::{archive, rare_paths};

/// Once a majority is healthy, an append and a linearizable read must succeed within this time.
/// Over 3 s of it can go to TCP, which may have just begun to wait before it sends again.
pub const SERVES_WITHIN: Duration = Duration::from_secs(15);
/// Once all faults have ended, every node must be whole within this time.
pub const RECOVERS_WITHIN: Duration = Duration::from_secs(60);
/// By then, no request that was sent before the network healed is still held up.
const MAX_LINGERING: Duration = Duration::from_secs(5);
/// After a failed write or sync.
const EXITS_WITHIN: Duration = Duration::from_secs(5);
/// Each page of the last reads has a limit of its own. With tiny pages, there are thousands.
const CONCLUDES_WITHIN: Duration = Duration::from_secs(600);
const MAX_ROUNDS: u32 = 12;

/// It must be called once in a process, on a thread that has not read a clock or drawn a number.
pub fn run(seed: u64, only: &[Fault]) -> Report {
    random::seed(seed);
    timeline::listen();
    let plan = Plan::draw(only);
    note(format!("seed {seed}: {plan:?}"));
    let cluster = Cluster::new(&plan);
    let workload = start_workload(&cluster);
    let clients = workload.clients.clone();
    let mut run = Run {
        nemesis: Nemesis::new(cluster, clients.clone()),
        clients,
        longest_outage: Duration::ZERO,
    };

    let (history, violations) = match run.rounds().and_then(|()| run.conclude(workload)) {
        Ok(history) => {
            let violations = chaos::violations(&history).into_iter();
            (history, violations.map(|(promise, how)| format!("{promise}: {how}")).collect())
        }
        Err(violation) => (History::default(), vec![violation]),
    };

    let timeline = timeline::text();
    let mut digest = DefaultHasher::new();
    (format!("{history:?}"), &timeline, run.nemesis.cluster.world.network.digest())
        .hash(&mut digest);
    let faults = run.nemesis.counts.iter().map(|(fault, count)| (fault.name(), *count));
    let report = Report {
        runs: 1,
        history_digest: format!("{:016x}", digest.finish()),
        faults: run.nemesis.counts.values().sum(),
        faults_by_kind: BTreeMap::from_iter(faults),
        work: history.counts().into_iter().map(|(kind, count)| (kind.to_owned(), count)).collect(),
        rare_paths: rare_paths::count(&timeline),
        simulated_ms: clock::now().as_millis() as u64,
        longest_outage_ms: run.longest_outage.as_millis() as u64,
        longest_outage_seed: seed,
        violations: violations
            .into_iter()
            .map(|violation| format!("seed {seed}: {violation}"))
            .collect(),
    };
    // The process is about to end, and no simulated process is ever unwound.
    std::mem::forget(run);
    report
}

fn start_workload(cluster: &Cluster) -> Workload {
    let load = Load {
        slowness: cluster.plan.client_slowness,
        large_share: 0.02,
        max_large_bytes: 2000,
        may_lose_records: cluster.plan.may_lose_records(),
        may_forget_producers: cluster.plan.may_forget_producers,
        groups_expire_after: cluster.plan.groups_expire_after,
        // Otherwise they fill a tiny table with positions that must never be dropped.
        max_groups: match cluster.plan.groups_expire_after {
            Some(_) if random::chance(0.7) => chaos::FEW_POSITIONS,
            _ => usize::MAX,
        },
    };
    cluster.world.as_client(|| {
        let nodes = cluster
            .hosts()
            .into_iter()
            .map(|host| channel_to(host, CLIENT_PORT))
            .map(Log::new)
            .collect();
        let connect = || cluster.client(&cluster.hosts(), RECOVERS_WITHIN);
        let hosts = cluster.hosts();
        let dial = move |node: usize| kafka_connection_to(hosts[node]).boxed();
        let workload = Workload::start(nodes, connect, load, random::number());
        let ports =
            cluster.hosts().into_iter().map(|host| RocketMq::over(channel_to(host, ROCKETMQ_PORT)));
        workload
            .with_rocketmq(ports.collect(), random::number())
            .with_kafka(std::sync::Arc::new(dial), random::number())
    })
}

/// Appends an empty record, maybe more than once.
pub async fn append_one(client: &Client, topic: &str) -> Result<(), Error> {
    loop {
        match client.producer(topic)?.send(record("")).await?.await {
            Err(error) if chaos::is_forgotten(&error) => {}
            answer => return answer.map(drop),
        }
    }
}

pub struct Run<'a> {
    pub nemesis: Nemesis<'a>,
    pub clients: std::sync::Arc<Clients>,
    longest_outage: Duration,
}

impl Run<'_> {
    /// It goes on for longer if it has reached no rare path yet.
    fn rounds(&mut self) -> Result<(), Violation> {
        let planned = random::within(3..=5);
        let fills_disks = self.nemesis.cluster.plan.faults.contains_key(&Fault::FilledDisks);
        let fills_after = fills_disks.then(|| random::within(1..=planned));
        for round in 1..=MAX_ROUNDS {
            self.round(round == 1)?;
            if round == 1 {
                note(rare_paths::FOUNDED);
            }
            if Some(round) == fills_after {
                self.check_full_disks_are_freed()?;
            }
            if round >= planned
                && rare_paths::count(&timeline::text()).values().any(|count| *count > 0)
            {
                return Ok(());
            }
        }
        Err("it reached no rare path, and so has shown nothing".to_owned())
    }

    /// In the first round the cluster is still being founded, which takes every founder and its disk.
    fn round(&mut self, is_first: bool) -> Result<(), Violation> {
        let nemesis = &mut self.nemesis;
        let mut hosts = random::shuffled(nemesis.cluster.hosts());
        if random::chance(0.3) {
            hosts.sort_by_key(|&host| Some(host) != nemesis.cluster.leader());
        }
        hosts.truncate(if is_first { 0 } else { (hosts.len() - 1) / 2 });
        note(format!("STORM, in which these may lose their disks: {}", names(&hosts)));
        nemesis.fragile = hosts;
        for notes in &mut nemesis.cluster.notes {
            notes.is_restarted_at_once = false;
            notes.may_be_removed = false;
        }
        for _ in 0..if is_first { random::within(0..15) } else { random::within(10..60) } {
            nemesis.strike()?;
            nemesis.run_for(nemesis.draw_gap())?;
        }
        if !is_first {
            self.check_the_majority_serves()?;
        }
        self.check_all_recover()?;
        let may_lose_records = self.nemesis.cluster.plan.may_lose_records();
        self.nemesis.has_records = self.clients.has_appended() && !may_lose_records;
        self.check_states_are_equal()
    }

    fn check_the_majority_serves(&mut self) -> Result<(), Violation> {
        let nemesis = &mut self.nemesis;
        let mut healthy = nemesis.cluster.hosts();
        healthy.retain(|host| !nemesis.fragile.contains(host));
        note(format!("MAJORITY {} is healthy from now on", names(&healthy)));
        nemesis.spare_the_majority();

        let client = nemesis.cluster.client(&healthy, SERVES_WITHIN);
        let began = clock::now();
        let probe = nemesis.cluster.world.spawn(async move {
            append_one(&client, "probe").await?;
            client.topics().await
        });
        while !nemesis.run_until(nemesis.draw_gap(), |_| probe.is_finished())?
            && clock::now() - began < SERVES_WITHIN
        {
            nemesis.strike()?;
        }
        self.longest_outage = self.longest_outage.max(clock::now() - began);
        note(format!("the probe has ended after {:?}", clock::now() - began));
        let problem = match probe.now_or_never().map(Result::unwrap) {
            Some(Ok(_)) => return Ok(()),
            Some(Err(error)) => error.to_string(),
            None => "no answer".to_owned(),
        };
        Err(format!("a healthy majority did not serve within {SERVES_WITHIN:?}: {problem}"))
    }

    fn check_all_recover(&mut self) -> Result<(), Violation> {
        let nemesis = &mut self.nemesis;
        note("CALM");
        nemesis.heal()?;
        if nemesis.cluster.notes.iter().any(|notes| notes.may_be_removed) {
            nemesis.run_until(MAX_LINGERING, |cluster| !cluster.world.network.is_backed_up())?;
            nemesis.run_for(nemesis.cluster.plan.election_timeout)?;
        }
        let mut damaged = nemesis.cluster.hosts();
        damaged.retain(|&host| !nemesis.cluster.notes[host].damaged_files.is_empty());
        for &host in &damaged {
            note(format!("{} loses power, and with it what its cache hides", name(host)));
            nemesis.cluster.cut_power(host);
        }

        nemesis.run_until(EXITS_WITHIN, |cluster| cluster.ignores_a_failure().is_none())?;
        if let Some(host) = nemesis.cluster.ignores_a_failure() {
            return Err(format!("{} runs on after a failed write or sync", name(host)));
        }

        let deadline = clock::now() + RECOVERS_WITHIN;
        // With tiny windows, a node may catch up no faster than the clients write.
        nemesis.run_until(Duration::from_secs(1), |cluster| cluster.is_whole())?;
        self.clients.pace.set_paused(true);
        loop {
            if !nemesis.run_until(deadline.saturating_sub(clock::now()), Cluster::is_whole)? {
                return Err(format!("not every node voted again within {RECOVERS_WITHIN:?}"));
            }
            let machines = &nemesis.cluster.world.machines;
            match damaged.iter().try_for_each(|&host| machines[host].drive.inspect()) {
                Ok(()) => break,
                Err(error) if clock::now() >= deadline => {
                    return Err(format!("never repaired: {error}"));
                }
                Err(_) => nemesis.run_for(Duration::from_millis(200))?,
            }
        }
        nemesis.cluster.notes.iter_mut().for_each(|notes| notes.damaged_files.clear());
        Ok(())
    }

    fn check_states_are_equal(&mut self) -> Result<(), Violation> {
        self.wait_for_equal_states()?;
        archive::check_it_is_whole(&mut self.nemesis, RECOVERS_WITHIN)?;
        let cluster = &self.nemesis.cluster;
        let drive = &cluster.world.machines[0].drive;
        if let Ok(log) = drive.log() {
            self.clients.take_census(&log);
        }
        drive.archive().values().flatten().for_each(|file| self.clients.take_census_of_file(file));
        archive::read_listed_objects(cluster, |file| self.clients.take_census_of_file(file));
        self.clients.pace.set_paused(false);
        Ok(())
    }

    pub fn wait_for_equal_states(&mut self) -> Result<(), Violation> {
        let mut difference = String::new();
        let are_equal = self.nemesis.run_until(RECOVERS_WITHIN, |cluster| {
            let state = |host| cluster.node(host)?.applied_state();
            let states = Vec::from_iter(cluster.hosts().into_iter().map(state));
            let last_entries =
                states.iter().map(|state| state.as_ref().map(|state| state.last_entry));
            difference = format!("they have applied up to {:?}", Vec::from_iter(last_entries));
            states.iter().all(|state| state.is_some() && *state == states[0])
        })?;
        are_equal.then_some(()).ok_or(format!("the replicas' states differ: {difference}"))
    }

    fn conclude(&mut self, workload: Workload) -> Result<History, Violation> {
        note("END");
        self.nemesis.cluster.set_retention(Retention::default());
        self.clients.pace.set_paused(true);
        // No deadline covers an upload that has yet to land.
        let last_arrival = self.nemesis.cluster.world.bucket.service().last_arrival();
        self.nemesis.run_for(last_arrival.saturating_sub(clock::now()))?;
        archive::check_the_deadline(&mut self.nemesis, &self.clients.hidden_serials())?;
        self.clients.pace.set_paused(false);

        let scripted_calls = std::mem::take(&mut self.nemesis.scripted_calls);
        let cluster = &self.nemesis.cluster;
        let only = |host| cluster.client(&[host], RECOVERS_WITHIN);
        let nodes = Vec::from_iter(cluster.hosts().into_iter().map(only));
        let may_lose_records = cluster.plan.may_lose_records();
        let history = cluster.world.spawn(async move {
            for call in scripted_calls {
                call.await.unwrap();
            }
            let mut history = workload.finish().await;
            // Such a run has none of the clients that clean at their end.
            if may_lose_records {
                nodes[0].start_cleaning().await?;
            }
            chaos::take_replicas(&nodes, &mut history).await?;
            Ok::<_, Error>(history)
        });
        self.nemesis.run_until(CONCLUDES_WITHIN, |_| history.is_finished())?;
        let history = history.now_or_never().ok_or("a node never served its records")?.unwrap();
        let mut history = history.map_err(|error| format!("the last reads failed: {error}"))?;
        self.check_states_are_equal()?;

        let cluster = &self.nemesis.cluster;
        for machine in &cluster.world.machines {
            archive::search_disk(&machine.drive, &mut history);
        }
        archive::read_listed_objects(cluster, |content| history.search_file(content));
        archive::check_it_is_swept(&mut self.nemesis)?;
        history.max_clock_lead_ms = self.nemesis.max_clock_lead_ms;
        history.max_clock_lag_ms = self.nemesis.max_clock_lag_ms;
        let plan = self.nemesis.cluster.plan;
        if self.nemesis.counts.contains_key(&Fault::JumpedClock) {
            // That node goes by the others' clocks, which it carries forward by its own monotonic one.
            history.max_clock_lead_ms +=
                clock::now().as_millis() as i64 * plan.hardware.max_drift / 1000;
        }
        history.keeps_all_records = !plan.has_retention;
        if timeline::text().contains("the replicas differ") {
            return Err("a leader found that the replicas' digests differ".to_owned());
        }
        Ok(history)
    }
}
