//! One `raftlog serve` process, across its restarts.

use std::path::PathBuf;
use std::process::Command;

use raftlog_client::{Client, Consistency, Credentials, Start, StoredRecord};
use raftlog_proto::v1::{NodeStatus, Role};
use rustix::process::Signal;
use tempfile::TempDir;

use crate::http::{get, secure};
use crate::{Finished, Process, TEST_TIMEOUT, raftlog, raftlog_at, run, wait_for, wait_until};

pub struct Node {
    pub name: String,
    /// The program that the node's next start runs, if not the build under test.
    pub binary: Option<PathBuf>,
    pub data_dir: PathBuf,
    pub address: String,
    pub peer_address: String,
    pub http_address: String,
    pub kafka_address: Option<String>,
    pub rocketmq_address: Option<String>,
    /// The value of `--cluster`. If it is empty, the flag is left out.
    pub founders: String,
    /// The value of `--join`. With it, `founders` is ignored.
    pub join: Option<String>,
    pub settings: Vec<String>,
    /// The credentials that the node's clients use.
    pub credentials: Credentials,
    /// The certificate of the authority that issued the node's certificate, if the node has TLS.
    pub(crate) authority: Option<PathBuf>,
    pub variables: Vec<(String, String)>,
    pub(crate) config_file: PathBuf,
    pub(crate) process: Option<Process>,
    pub(crate) earlier_logs: String,
}

impl Node {
    pub fn command(&self) -> Command {
        let mut command = self.binary.as_deref().map_or_else(raftlog, raftlog_at);
        command.args(["serve", "--until-stdin-closes", "--name", &self.name]);
        command.args(["--listen", &self.address, "--peer-listen", &self.peer_address]);
        command.args(["--http-listen", &self.http_address]);
        if let Some(address) = &self.kafka_address {
            command.args(["--kafka-listen", address]);
        }
        if let Some(address) = &self.rocketmq_address {
            command.args(["--rocketmq-listen", address]);
        }
        match &self.join {
            Some(addresses) => _ = command.args(["--join", addresses]),
            None if self.founders.is_empty() => {}
            None => _ = command.args(["--cluster", &self.founders]),
        }
        command.args(self.settings.iter().flat_map(|setting| ["--set", setting]));
        std::fs::File::options().create(true).append(true).open(&self.config_file).unwrap();
        command.arg("--config").arg(&self.config_file);
        command.envs(self.variables.iter().cloned()).arg("--data-dir").arg(&self.data_dir);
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

    /// The node's resident memory that no file backs.
    pub fn heap_mib(&mut self) -> u64 {
        let status =
            std::fs::read_to_string(format!("/proc/{}/status", self.process().id())).unwrap();
        let kibibytes = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
        kibibytes.trim().trim_end_matches(" kB").parse::<u64>().unwrap() >> 10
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

    /// Stops the node, and copies its folder.
    pub async fn copy_folder(&mut self) -> TempDir {
        self.stop().await;
        let copy = tempfile::tempdir().unwrap();
        run(Command::new("cp").arg("-aT").arg(&self.data_dir).arg(copy.path()), b"").await.ok();
        copy
    }

    /// Kills the node, and replaces its folder with a copy.
    pub fn put_back(&mut self, copy: TempDir) {
        self.wipe();
        assert!(
            Command::new("cp")
                .arg("-aT")
                .arg(copy.path())
                .arg(&self.data_dir)
                .status()
                .unwrap()
                .success()
        );
        // Otherwise a power cut could still take the copy, long after the node has started on it.
        rustix::fs::syncfs(std::fs::File::open(&self.data_dir).unwrap()).unwrap();
    }

    /// The files in a folder of the node's data that have this extension, sorted.
    pub fn files(&self, folder: &str, extension: &str) -> Vec<PathBuf> {
        let paths = std::fs::read_dir(self.data_dir.join(folder))
            .unwrap()
            .map(|entry| entry.unwrap().path());
        let mut paths: Vec<_> = paths
            .filter(|path| path.extension().is_some_and(|actual| actual == extension))
            .collect();
        paths.sort();
        paths
    }

    /// Every file of the node's data.
    pub fn all_files(&self) -> Vec<PathBuf> {
        let list = |folder: &PathBuf| {
            std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path())
        };
        let inside = |path: PathBuf| if path.is_dir() { list(&path).collect() } else { vec![path] };
        list(&self.data_dir).flat_map(inside).collect()
    }

    /// Whether any file of the node's data contains `text`.
    pub fn holds(&self, text: &str) -> bool {
        // A cache may be deleted between the listing and the reading.
        let mut contents = self.all_files().into_iter().filter_map(|file| std::fs::read(file).ok());
        contents.any(|content| memchr::memmem::find(&content, text.as_bytes()).is_some())
    }

    /// `raftlog inspect` on the node's folder.
    pub async fn inspect(&self) -> Finished {
        run(raftlog().args(["inspect", "--json"]).arg(&self.data_dir), b"").await
    }

    /// Waits until the node has logged `text`. This is only for a test whose promise is the warning
    /// itself. Any other test waits for a condition.
    pub async fn expect_warning(&self, text: &str) {
        wait_until(&format!("{} to log {text:?}", self.name), async || self.log().contains(text))
            .await;
    }

    /// The node's row in the status that the node itself gives.
    pub async fn own_status(&self) -> Option<NodeStatus> {
        self.client().status().await.ok()?.nodes.into_iter().find(|row| row.name == self.name)
    }

    /// Waits until this node says that it votes, and has committed the entry that says so.
    pub async fn wait_until_it_votes(&self) {
        let own_status = async || self.own_status().await;
        let votes = |status: &NodeStatus| matches!(status.role(), Role::Leader | Role::Follower);
        wait_until("the node to vote", async || own_status().await.as_ref().is_some_and(votes))
            .await;
        // A read needs the leader to have confirmed this node's log.
        self.client().topics().await.unwrap();
        let written =
            wait_for("the node's status", async || own_status().await?.written_index).await;
        let has_committed = |status: NodeStatus| status.committed_index >= Some(written);
        wait_until("the node to commit", async || own_status().await.is_some_and(has_committed))
            .await;
    }

    /// Waits until the counter `raftlog_NAME_total` of this process has reached `count`.
    pub async fn wait_for_count(&self, name: &str, count: u64) {
        wait_until(&format!("{count} {name} on {}", self.name), async || {
            self.count(name).await >= count
        })
        .await;
    }

    /// The counter `raftlog_NAME_total`. It is zero while the node does not listen yet.
    pub async fn count(&self, name: &str) -> u64 {
        if tokio::net::TcpStream::connect(&self.http_address).await.is_err() {
            return 0;
        }
        self.metric(&format!("raftlog_{name}_total")).await.expect("there is such a counter") as u64
    }

    /// Kills the node, and deletes its folder.
    pub fn wipe(&mut self) {
        self.kill();
        std::fs::remove_dir_all(&self.data_dir).unwrap();
    }

    /// Makes `toml` the node's configuration file. A running node has reloaded the file on return.
    pub async fn configure(&mut self, toml: &str) {
        std::fs::write(&self.config_file, toml).unwrap();
        if self.is_running() {
            let reloads = async |node: &Self| {
                node.count("reloads").await + node.count("failed_reloads").await
            };
            let before = reloads(self).await;
            self.process().signal(Signal::HUP);
            wait_until("the reload", async || reloads(self).await > before).await;
        }
    }

    /// The body of an HTTP answer, which must be a success.
    pub async fn http(&self, path: &str) -> String {
        let stream = tokio::net::TcpStream::connect(&self.http_address).await.unwrap();
        let answer = match &self.authority {
            None => get(stream, path).await,
            Some(authority) => get(secure(stream, authority).await, path).await,
        };
        assert!(answer.starts_with("HTTP/1.0 200"), "{answer}");
        answer.split_once("\r\n\r\n").unwrap().1.to_owned()
    }

    /// One sample from `/metrics`, by its name and labels.
    pub async fn metric(&self, series: &str) -> Option<f64> {
        let text = self.http("/metrics").await;
        text.lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' ')?.parse().ok())
    }

    /// All that the node has logged, across its restarts.
    pub fn log(&self) -> String {
        self.earlier_logs.clone() + &self.process.as_ref().map(Process::stderr).unwrap_or_default()
    }

    /// A client that knows only this node.
    pub fn client(&self) -> Client {
        Client::with_credentials([&self.address], self.credentials.clone())
            .unwrap()
            .with_timeout(TEST_TIMEOUT)
    }

    /// This node's own copy of a topic, once it has caught up with the leader.
    pub async fn records(&self, topic: &str) -> Vec<StoredRecord> {
        let topic = self.client().describe_topic(topic).await.unwrap();
        let is_empty = topic.first_offset == topic.end_offset;
        if is_empty { Vec::new() } else { self.local_records(&topic.name, topic.end_offset).await }
    }

    /// This node's own copy of a topic up to `end`, which takes no leader.
    pub async fn local_records(&self, topic: &str, end: u64) -> Vec<StoredRecord> {
        let client = self.client().with_consistency(Consistency::Local);
        let mut consumer = client.consumer(topic, Start::Oldest);
        let mut records = Vec::new();
        while records.last().map_or(0, |last: &StoredRecord| last.offset + 1) < end {
            let page = tokio::time::timeout(TEST_TIMEOUT, consumer.next_page()).await;
            records.extend(page.expect("the node has the records").unwrap());
        }
        records
    }
}
