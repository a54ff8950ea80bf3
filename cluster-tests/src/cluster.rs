//! A cluster of `raftlog serve` processes.

use std::path::PathBuf;
use std::process::Command;

use raftlog_client::{Client, Consistency, Start, StoredRecord};
use rustix::process::Signal;
use tempfile::TempDir;

use crate::{Finished, PATIENCE, Process, raftlog, run, wait_for, wait_until};

pub struct Builder {
    size: usize,
    settings: Vec<String>,
}

impl Builder {
    /// Adds a `KEY=VALUE` for every node.
    pub fn set(mut self, setting: &str) -> Self {
        self.settings.push(setting.to_owned());
        self
    }

    /// The cluster, with no node started.
    pub fn build(self) -> Cluster {
        let root = tempfile::tempdir().unwrap();
        // A subnet and a port of its own, below the ports that the system hands out.
        let subnet = format!("127.{}.{}", rand::random_range(1..255), rand::random::<u8>());
        let port = rand::random_range(10_000..30_000);
        let address = |node: usize, kind: u16| format!("{subnet}.{}:{}", node + 1, port + kind);
        let founders = (0..self.size).map(|node| format!("n{}={}", node + 1, address(node, 1)));
        let founders = founders.collect::<Vec<_>>().join(",");
        let node = |node| Node {
            name: format!("n{}", node + 1),
            data_dir: root.path().join(format!("n{}", node + 1)),
            address: address(node, 0),
            peer_address: address(node, 1),
            http_address: address(node, 2),
            founders: founders.clone(),
            settings: self.settings.clone(),
            process: None,
            earlier_logs: String::new(),
        };
        Cluster { nodes: (0..self.size).map(node).collect(), root }
    }

    /// Starts every node, and waits until all follow a leader.
    pub async fn start(self) -> Cluster {
        let mut cluster = self.build();
        cluster.start_all().await;
        cluster
    }
}

pub struct Node {
    pub name: String,
    pub data_dir: PathBuf,
    pub address: String,
    pub peer_address: String,
    pub http_address: String,
    /// Its `--cluster`.
    pub founders: String,
    pub settings: Vec<String>,
    process: Option<Process>,
    earlier_logs: String,
}

impl Node {
    pub fn command(&self) -> Command {
        let mut command = raftlog();
        command.args(["serve", "--until-stdin-closes", "--name", &self.name]);
        command.args(["--listen", &self.address, "--peer-listen", &self.peer_address]);
        command.args(["--http-listen", &self.http_address, "--cluster", &self.founders]);
        command.args(self.settings.iter().flat_map(|setting| ["--set", setting]));
        command.arg("--data-dir").arg(&self.data_dir);
        command
    }

    pub fn start(&mut self) {
        assert!(!self.is_running(), "{} is running already", self.name);
        self.earlier_logs = self.log();
        self.process = Some(Process::spawn(&mut self.command()));
    }

    pub fn process(&mut self) -> &mut Process {
        self.process.as_mut().expect("the node was started")
    }

    pub fn is_running(&mut self) -> bool {
        self.process.as_mut().is_some_and(Process::is_running)
    }

    /// `kill -9`.
    pub fn kill(&mut self) {
        self.process.iter_mut().for_each(Process::kill);
    }

    pub async fn stop(&mut self) {
        self.process().signal(Signal::TERM);
        self.process().finish().await.ok();
    }

    pub fn pause(&mut self) {
        self.process().signal(Signal::STOP);
    }

    pub fn resume(&mut self) {
        self.process().signal(Signal::CONT);
    }

    /// All that it has logged, in all its lives.
    pub fn log(&self) -> String {
        self.earlier_logs.clone() + &self.process.as_ref().map(Process::stderr).unwrap_or_default()
    }

    /// A client that knows only this node.
    pub fn client(&self) -> Client {
        Client::new([&self.address]).unwrap().with_timeout(PATIENCE)
    }

    /// This node's own copy of a topic, once it has caught up with the leader.
    pub async fn records(&self, topic: &str) -> Vec<StoredRecord> {
        let end = self.client().describe_topic(topic).await.unwrap().end_offset;
        self.local_records(topic, end).await
    }

    /// This node's own copy of a topic up to `end`, which takes no leader.
    pub async fn local_records(&self, topic: &str, end: u64) -> Vec<StoredRecord> {
        let client = self.client().with_consistency(Consistency::Local);
        let (mut consumer, mut records) = (client.consumer(topic, Start::Oldest), Vec::new());
        while records.last().map_or(0, |last: &StoredRecord| last.offset + 1) < end {
            let page = tokio::time::timeout(PATIENCE, consumer.next_page()).await;
            records.extend(page.expect("the node has the records").unwrap());
        }
        records
    }
}

pub struct Cluster {
    pub nodes: Vec<Node>,
    /// Declared last, so that the nodes are dead before their folders go.
    pub root: TempDir,
}

impl Cluster {
    /// With the smallest segments, so that tests roll them.
    pub fn of(size: usize) -> Builder {
        Builder { size, settings: vec!["storage.segment_size=16MiB".to_owned()] }
    }

    /// Starts every node that is not running, and waits until all follow a leader.
    pub async fn start_all(&mut self) {
        for node in &mut self.nodes {
            if !node.is_running() {
                node.start();
            }
        }
        for node in &self.nodes {
            wait_until("a node to serve", async || node.client().status().await.is_ok()).await;
            node.client().topics().await.unwrap();
        }
    }

    pub fn endpoints(&self) -> Vec<String> {
        self.nodes.iter().map(|node| node.address.clone()).collect()
    }

    pub fn client(&self) -> Client {
        Client::new(self.endpoints()).unwrap().with_timeout(PATIENCE)
    }

    /// Waits for a leader that has a quorum, and returns its place in `nodes`.
    pub async fn leader(&self) -> usize {
        let client = self.client();
        let name = wait_for("a leader", async || client.status().await.ok()?.leader).await;
        self.nodes.iter().position(|node| node.name == name).unwrap()
    }

    /// The places of all nodes but one.
    pub fn others(&self, node: usize) -> Vec<usize> {
        (0..self.nodes.len()).filter(|&other| other != node).collect()
    }

    /// A client command that is pointed at this cluster. `words` are split at spaces.
    pub fn command(&self, words: &str) -> Command {
        let mut command = raftlog();
        command.args(words.split(' ')).env("RAFTLOG_ENDPOINTS", self.endpoints().join(","));
        command
    }

    pub async fn run(&self, words: &str, input: impl AsRef<[u8]>) -> Finished {
        run(&mut self.command(words), input.as_ref()).await
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        for node in self.nodes.iter().filter(|_| std::thread::panicking()) {
            let log = node.log();
            let lines: Vec<&str> = log.lines().collect();
            println!(
                "--- {} ---\n{}",
                node.name,
                lines[lines.len().saturating_sub(60)..].join("\n")
            );
        }
    }
}
