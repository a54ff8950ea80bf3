//! The simulated nodes and their operator.
//!
//! The operator does only what the docs ask for: start a node again after a crash, empty a data
//! directory that the node has refused as damaged, and let a removed node join. A node that ends
//! for any other reason fails the run.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

use raftlog_client::Client;
use raftlog_core::simulation::Call;
use raftlog_node::simulation::{RunningNode, Settings};

use crate::plan::Plan;
use crate::world::drive::{DATA_DIR, is_in_the_archive};
use crate::world::network::{HTTP_PORT, KAFKA_PORT, PEER_PORT, ROCKETMQ_PORT, address_of};
use crate::world::timeline::{name, note};
use crate::world::{World, clock, endpoint_of, random};

/// How a run broke a promise.
pub type Violation = String;

pub struct Cluster<'a> {
    pub plan: &'a Plan,
    pub world: World,
    pub notes: Vec<Notes>,
    retention: Retention,
    odd_settings: OddSettings,
}

/// What the operator knows of one machine.
#[derive(Default)]
pub struct Notes {
    /// It is started with `join`, and not with `cluster`.
    joins: bool,
    start_at: Option<Duration>,
    pub is_restarted_at_once: bool,
    pub is_stopping: bool,
    /// Somebody has asked to remove it.
    pub may_be_removed: bool,
    pub damaged_files: BTreeSet<PathBuf>,
    /// If it crashes in a call to its disk, it is for lack of power.
    pub loses_power: bool,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Retention {
    pub max_bytes: Option<u64>,
    pub max_age: Option<Duration>,
}

/// What one node has in place of the others' settings.
#[derive(Debug, Default)]
pub struct OddSettings {
    pub assignments: Vec<&'static str>,
    pub max_log_bytes: Option<u64>,
}

impl<'a> Cluster<'a> {
    /// The nodes start one by one.
    pub fn new(plan: &'a Plan) -> Self {
        let notes = |host| Notes {
            joins: host >= plan.founders,
            start_at: Some(random::millis(1..500)),
            ..Notes::default()
        };
        Self {
            plan,
            world: World::new(plan.nodes, &plan.hardware),
            notes: (0..plan.nodes).map(notes).collect(),
            retention: Retention::default(),
            odd_settings: OddSettings::default(),
        }
    }

    pub fn hosts(&self) -> Vec<usize> {
        (0..self.plan.nodes).collect()
    }

    pub fn node(&self, host: usize) -> Option<&RunningNode> {
        self.world.machines[host].node()
    }

    /// The node that believes that it leads, in the highest term.
    pub fn leader(&self) -> Option<usize> {
        let leaders = self.hosts().into_iter();
        leaders
            .filter_map(|host| Some((self.node(host)?.leads_in()?, host)))
            .max()
            .map(|(_, host)| host)
    }

    /// Whether every node runs, and knows all of them and no others as voters.
    pub fn is_whole(&self) -> bool {
        let nodes =
            Option::<Vec<_>>::from_iter(self.hosts().into_iter().map(|host| self.node(host)));
        nodes.is_some_and(|nodes| {
            let ids = Vec::from_iter(BTreeSet::from_iter(nodes.iter().map(|node| node.id())));
            nodes.iter().all(|node| node.voters().as_ref() == Some(&ids))
        }) && self.notes.iter().all(|notes| !notes.is_stopping)
            && self.leader().is_some()
    }

    /// A node that runs on after a failed write or sync.
    pub fn ignores_a_failure(&self) -> Option<usize> {
        self.hosts().into_iter().find(|&host| {
            let failed = self.world.machines[host].drive.condition().has_failed;
            self.node(host).is_some() && matches!(failed, Some(Call::Write | Call::Sync))
        })
    }

    pub fn client(&self, hosts: &[usize], timeout: Duration) -> Client {
        let endpoints = hosts.iter().map(|&host| endpoint_of(host).to_string());
        self.world.as_client(|| Client::new(endpoints)).unwrap().with_timeout(timeout)
    }

    fn settings(&self, host: usize) -> Settings {
        let peer_address = |host| format!("{}:{PEER_PORT}", address_of(host));
        let seeds = if self.notes[host].joins {
            let others = self.hosts().into_iter().filter(|&other| other != host);
            format!("join={}", Vec::from_iter(others.map(peer_address)).join(","))
        } else {
            let founder = |host| format!("{}={}", name(host), peer_address(host));
            format!("cluster={}", Vec::from_iter((0..self.plan.founders).map(founder)).join(","))
        };
        let mut assignments = vec![
            format!("name={}", name(host)),
            format!("data_dir={DATA_DIR}"),
            format!("listen={}", endpoint_of(host)),
            format!("peer_listen={}", peer_address(host)),
            format!("rocketmq_listen={}:{ROCKETMQ_PORT}", address_of(host)),
            format!("kafka_listen={}:{KAFKA_PORT}", address_of(host)),
            format!("http_listen={}:{HTTP_PORT}", address_of(host)),
            "insecure=true".to_owned(),
            seeds,
        ];
        let Retention { mut max_bytes, max_age } = self.retention;
        assignments.extend(max_age.map(|age| format!("retention.max_age={}ms", age.as_millis())));
        assignments.extend_from_slice(&self.plan.settings);
        if host == self.plan.odd_host {
            assignments.extend(self.odd_settings.assignments.iter().map(ToString::to_string));
            max_bytes = self.odd_settings.max_log_bytes.or(max_bytes);
        }
        Settings { assignments, segment_bytes: self.plan.segment_bytes, max_log_bytes: max_bytes }
    }

    pub fn set_retention(&mut self, retention: Retention) {
        self.retention = retention;
        self.reload();
    }

    pub fn set_odd_settings(&mut self, settings: OddSettings) {
        self.odd_settings = settings;
        self.reload();
    }

    fn reload(&self) {
        for host in self.hosts() {
            self.node(host).inspect(|node| node.reload(&self.settings(host)).unwrap());
        }
    }

    pub fn kill(&mut self, host: usize) {
        self.world.kill(host);
        self.start_later(host);
    }

    pub fn cut_power(&mut self, host: usize) {
        self.world.cut_power(host);
        self.start_later(host);
    }

    /// A crash that was waiting for a call to the disk.
    pub fn crash(&mut self, host: usize) {
        note(format!("{} crashes", name(host)));
        if self.notes[host].loses_power { self.cut_power(host) } else { self.kill(host) }
    }

    pub fn wipe(&mut self, host: usize) {
        self.kill(host);
        self.world.machines[host].drive.replace(Default::default());
        self.notes[host].damaged_files.clear();
    }

    fn start_later(&mut self, host: usize) {
        let downtime = self.plan.draw_duration();
        self.notes[host].is_stopping = false;
        self.notes[host].start_at.get_or_insert(clock::now() + downtime);
    }

    fn start(&mut self, host: usize) {
        note(format!("{} starts", name(host)));
        self.world.machines[host].drive.condition().has_failed = None;
        self.world.start(host, &self.settings(host));
    }

    /// Lets the next thing happen, and looks after the nodes.
    pub fn step(&mut self) -> Result<(), Violation> {
        self.world.step();
        for host in 0..self.plan.nodes {
            if self.world.machines[host].drive.condition().is_crashing {
                self.crash(host);
            }
            let Notes { start_at, is_restarted_at_once, .. } = &mut self.notes[host];
            if start_at.take_if(|time| *is_restarted_at_once || *time <= clock::now()).is_some() {
                self.start(host);
            }
            if let Some(exit) = self.world.machines[host].exit.take() {
                self.handle_exit(host, exit.map_err(|error| format!("{error:#}")))?;
            }
        }
        Ok(())
    }

    fn handle_exit(&mut self, host: usize, exit: Result<(), String>) -> Result<(), Violation> {
        note(format!("{} exits: {exit:?}", name(host)));
        let notes = &self.notes[host];
        let has_failed = self.world.machines[host].drive.condition().has_failed.is_some();
        let says = |text: &str| exit.as_ref().is_err_and(|error| error.contains(text));
        // Only a minority is ever damaged, so the others have all that was committed.
        // A file of the archive can always be fetched again.
        let mut vital_files = notes.damaged_files.iter().filter(|path| !is_in_the_archive(path));
        let asks_for_a_new_disk = vital_files.any(|path| says(path.to_str().unwrap()))
            && !says("No other node has a good copy");
        let files = self.world.machines[host].drive.files();
        let has_no_room_to_begin =
            says("no storage space") && !files.iter().any(|(path, _)| path.ends_with("identity"));
        let is_removed = exit.is_ok() || says("has been removed") || says("has no member");

        if (exit.is_ok() && notes.is_stopping)
            || (has_failed && says("Input/output error"))
            || has_no_room_to_begin
        {
            self.start_later(host);
        } else if is_removed && notes.may_be_removed {
            note(format!("{} is emptied, to join again", name(host)));
            self.notes[host].joins = true;
            self.wipe(host);
        } else if asks_for_a_new_disk {
            note(format!("{} is emptied, as it has asked", name(host)));
            self.wipe(host);
        } else {
            return Err(format!("{} ended by itself: {exit:?}", name(host)));
        }
        Ok(())
    }
}
