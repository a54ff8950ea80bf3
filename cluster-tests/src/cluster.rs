//! A cluster of `raftlog serve` processes.
//!
//! [`Builder::start`] gives a cluster that serves. [`Builder::build`] gives one whose nodes have
//! not been started, so that a test can first give a node other settings, another folder or another
//! binary. Nodes are known by their places in [`Cluster::nodes`]: place 0 is the node `n1`.
//!
//! If a test fails, dropping its cluster prints the end of each node's log, and then the failure.

use std::path::PathBuf;
use std::process::Command;

use raftlog_client::{Client, Credentials, StoredRecord};
use raftlog_proto::v1::{NodeStatus, Role};
use tempfile::TempDir;

use crate::bucket::BucketAccess;
use crate::{Finished, Node, TEST_TIMEOUT, panics, raftlog, run, wait_for, wait_until};

const ROCKETMQ_PORT_GAP: u16 = 8;
const KAFKA_PORT_GAP: u16 = 9;

pub struct Builder {
    size: usize,
    has_kafka: bool,
    has_rocketmq: bool,
    settings: Vec<String>,
    variables: Vec<(String, String)>,
}

impl Builder {
    /// Adds a `KEY=VALUE` for every node.
    pub fn set(mut self, setting: &str) -> Self {
        self.settings.push(setting.to_owned());
        self
    }

    /// Gives every node the settings and the keys for a bucket.
    pub fn with_bucket(mut self, bucket: &BucketAccess) -> Self {
        self.settings.extend(bucket.settings());
        self.variables.extend(bucket.variables());
        self
    }

    pub fn with_kafka(self) -> Self {
        Self { has_kafka: true, ..self }
    }

    pub fn with_rocketmq(self) -> Self {
        Self { has_rocketmq: true, ..self }
    }

    /// The cluster, with no node started.
    pub fn build(self) -> Cluster {
        panics::remember();
        // A subnet and a port of its own, below the ports that the system hands out.
        let subnet = format!("127.{}.{}", rand::random_range(1..255), rand::random::<u8>());
        let port = rand::random_range(10_000..20_000);
        let root = tempfile::tempdir().unwrap();
        let mut cluster = Cluster {
            nodes: Vec::new(),
            root,
            subnet,
            port,
            has_kafka: self.has_kafka,
            has_rocketmq: self.has_rocketmq,
            settings: self.settings,
            variables: self.variables,
        };
        (0..self.size).for_each(|_| _ = cluster.add());
        let founders =
            cluster.nodes.iter().map(|node| format!("{}={}", node.name, node.peer_address));
        let founders = founders.collect::<Vec<_>>().join(",");
        cluster.nodes.iter_mut().for_each(|node| node.founders = founders.clone());
        cluster
    }

    /// Starts every node, and waits until all follow a leader.
    pub async fn start(self) -> Cluster {
        let mut cluster = self.build();
        cluster.start_all().await;
        cluster
    }

    /// Restores a backup as the first node's folder, and starts that node as a cluster of one.
    pub async fn restore(self, backup: &[u8]) -> Cluster {
        let mut cluster = self.build();
        let node = &mut cluster.nodes[0];
        run(raftlog().args(["restore", "-", "--data-dir"]).arg(&node.data_dir), backup).await.ok();
        node.founders.clear();
        cluster.start_all().await;
        cluster
    }
}

pub struct Cluster {
    pub nodes: Vec<Node>,
    /// Declared after `nodes`, so that the nodes are dead before their folders go.
    pub root: TempDir,
    subnet: String,
    port: u16,
    has_kafka: bool,
    has_rocketmq: bool,
    settings: Vec<String>,
    variables: Vec<(String, String)>,
}

impl Cluster {
    /// Describes a cluster of `size` nodes. They have the smallest segments, so that tests roll
    /// them.
    pub fn of(size: usize) -> Builder {
        Builder {
            size,
            has_kafka: false,
            has_rocketmq: false,
            settings: vec!["storage.segment_size=16MiB".to_owned()],
            variables: Vec::new(),
        }
    }

    /// One of the files that `raftlog certs` makes.
    pub fn secret(&self, name: &str) -> PathBuf {
        self.root.path().join("secrets").join(name)
    }

    /// Makes or renews every node's certificate, and sets the nodes up for TLS and tokens.
    pub async fn secure(&mut self) {
        let hosts = self
            .nodes
            .iter()
            .map(|node| format!("{}={}", node.name, node.address.split(':').next().unwrap()));
        let out = self.secret("");
        run(raftlog().arg("certs").arg("--out").arg(&out).args(hosts), b"").await.ok();
        let read = |name| std::fs::read_to_string(out.join(name)).unwrap();
        let credentials = Credentials::default()
            .with_ca(read("ca.pem"))
            .unwrap()
            .with_token(&read("admin.token"))
            .unwrap();
        for node in &mut self.nodes {
            let cert = format!("{}.pem", node.name);
            let key = format!("{}.key", node.name);
            let files = [
                ("tls.ca", "ca.pem"),
                ("tls.cert", &cert),
                ("tls.key", &key),
                ("auth.tokens", "tokens.toml"),
            ];
            node.settings
                .extend(files.map(|(key, name)| format!("{key}={}", out.join(name).display())));
            node.credentials = credentials.clone();
            node.authority = Some(out.join("ca.pem"));
        }
    }

    /// A further node, with neither `--cluster` nor `--join`, and not started.
    pub fn add(&mut self) -> &mut Node {
        let number = self.nodes.len() + 1;
        let address = |kind: u16| format!("{}.{number}:{}", self.subnet, self.port + kind);
        let node = Node {
            name: format!("n{number}"),
            binary: None,
            data_dir: self.root.path().join(format!("n{number}")),
            address: address(0),
            peer_address: address(1),
            http_address: address(2),
            kafka_address: self.has_kafka.then(|| address(KAFKA_PORT_GAP)),
            rocketmq_address: self.has_rocketmq.then(|| address(ROCKETMQ_PORT_GAP)),
            founders: String::new(),
            join: None,
            settings: self.settings.clone(),
            config_file: self.root.path().join(format!("n{number}.toml")),
            credentials: Credentials::default(),
            authority: None,
            variables: self.variables.clone(),
            process: None,
            earlier_logs: String::new(),
        };
        self.nodes.push_mut(node)
    }

    /// Starts a further node with `--join`, and waits until it votes.
    pub async fn grow(&mut self, through: usize) {
        let address = self.nodes[through].peer_address.clone();
        let node = self.add();
        node.join = Some(address);
        node.start();
        node.wait_until_it_votes().await;
    }

    /// Waits until every node runs and votes.
    pub async fn settle(&self) {
        let is_settled = |node: &NodeStatus| matches!(node.role(), Role::Leader | Role::Follower);
        wait_until("every node to vote", async || {
            let status = self.client().status().await.unwrap_or_default();
            status.leader.is_some() && status.nodes.iter().all(is_settled)
        })
        .await;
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

    /// `kill -9` on every node.
    pub fn kill_all(&mut self) {
        self.nodes.iter_mut().for_each(Node::kill);
    }

    /// Appends records of 100 kB, four to a batch.
    pub async fn fill(&self, topic: &str, megabytes: u64) {
        let records = megabytes * 10;
        let load = "--writers 2 --batch 4 --size 100000";
        self.run(&format!("bench --topic {topic} {load} --records {records}"), "").await.ok();
    }

    /// Fills two segments and a half with the topic `t`. Returns the records, which every node has
    /// by then.
    pub async fn fill_segments(&self) -> Vec<StoredRecord> {
        self.fill("t", 40).await;
        for node in &self.nodes[1..] {
            node.records("t").await;
        }
        self.nodes[0].records("t").await
    }

    /// Appends about 20 MB to another topic, which ends a segment and a run of the index.
    pub async fn roll(&self) {
        self.fill("bench", 20).await;
    }

    /// The largest [`Node::heap_mib`] of any node.
    pub fn heap_mib(&mut self) -> u64 {
        self.nodes.iter_mut().map(Node::heap_mib).max().unwrap()
    }

    pub fn endpoints(&self) -> Vec<String> {
        self.nodes.iter().map(|node| node.address.clone()).collect()
    }

    pub fn client(&self) -> Client {
        Client::with_credentials(self.endpoints(), self.nodes[0].credentials.clone())
            .unwrap()
            .with_timeout(TEST_TIMEOUT)
    }

    /// Waits for a leader that has a quorum, and returns its place in `nodes`.
    pub async fn leader(&self) -> usize {
        self.leader_and_term().await.0
    }

    /// The leader and its term, to tell later whether there has been an election.
    pub async fn leader_and_term(&self) -> (usize, u64) {
        let client = self.client();
        let (name, term) = wait_for("a leader", async || {
            let status = client.status().await.ok()?;
            Some((status.leader?, status.term))
        })
        .await;
        (self.nodes.iter().position(|node| node.name == name).unwrap(), term)
    }

    /// Waits for a leader, and returns the place of another node.
    pub async fn follower(&self) -> usize {
        self.others(self.leader().await)[0]
    }

    /// The status's one-line summary of the cluster's health.
    pub async fn verdict(&self) -> String {
        self.client().status().await.unwrap().verdict
    }

    /// The places of all nodes but one.
    pub fn others(&self, node: usize) -> Vec<usize> {
        (0..self.nodes.len()).filter(|&other| other != node).collect()
    }

    /// A client command that is pointed at this cluster. `words` are split at spaces.
    pub fn command(&self, words: &str) -> Command {
        let mut command = raftlog();
        command.args(words.split(' ')).env("RAFTLOG_ENDPOINTS", self.endpoints().join(","));
        if self.secret("ca.pem").exists() {
            command
                .env("RAFTLOG_CA", self.secret("ca.pem"))
                .env("RAFTLOG_TOKEN_FILE", self.secret("admin.token"));
        }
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
        if std::thread::panicking() {
            println!("--- the failure ---\n{}", panics::latest());
        }
    }
}
