//! `raftlog append --follow` ships each line of a log once, through rotation and its own restart.
//!
//! The command is the *shipper*. Each test writes, renames, copies and packs a [`Log`] as a program
//! and its log rotation would, and checks that the topic has exactly the lines that were written.

mod resuming;
mod rotated_files;
mod running;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;

use cluster_tests::{Cluster, Process, wait_until};
use rustix::process::Signal;

struct Log {
    cluster: Cluster,
    /// All the lines that have been written whole.
    lines: Vec<String>,
    flags: &'static str,
}

impl Log {
    async fn new(nodes: usize) -> Self {
        let cluster = Cluster::of(nodes).start().await;
        cluster.run("topic create t --partitions 2", "").await.ok();
        Self { cluster, lines: Vec::new(), flags: "" }
    }

    fn path(&self, suffix: &str) -> PathBuf {
        self.cluster.root.path().join(format!("app.log{suffix}"))
    }

    fn write(&self, suffix: &str, text: &str) {
        let file = File::options().create(true).append(true).open(self.path(suffix));
        file.unwrap().write_all(text.as_bytes()).unwrap();
    }

    /// Every file begins with the same line, and has enough for both partitions.
    fn add_lines(&mut self, suffix: &str) {
        let is_new = fs::metadata(self.path(suffix)).map_or(0, |metadata| metadata.len()) == 0;
        let numbers = (self.lines.len()..).take(120).map(|number| format!("line {number}"));
        let lines = Vec::from_iter(is_new.then(|| "started".to_owned()).into_iter().chain(numbers));
        self.write(suffix, &(lines.join("\n") + "\n"));
        self.lines.extend(lines);
    }

    fn add_line(&mut self, suffix: &str, line: &str) {
        self.write(suffix, &format!("{line}\n"));
        self.lines.push(line.to_owned());
    }

    fn rename(&self, from: &str, to: &str) {
        fs::rename(self.path(from), self.path(to)).unwrap();
    }

    fn pack(&self, suffix: &str) {
        let status = std::process::Command::new("gzip").arg(self.path(suffix)).status();
        assert!(status.unwrap().success());
    }

    fn follow(&self) -> Process {
        let mut command = self.cluster.command("append t --follow --producer p");
        Process::spawn(command.args(self.flags.split_whitespace()).arg(self.path("")))
    }

    /// Returns what the shipper has said.
    async fn ship_and_stop(&self) -> String {
        let mut shipper = self.follow();
        self.assert_shipped().await;
        shipper.signal(Signal::TERM);
        let ended = shipper.finish().await;
        ended.ok();
        self.assert_shipped().await;
        ended.stderr
    }

    async fn assert_shipped(&self) {
        let stored = async || {
            let topics = self.cluster.client().topics().await.unwrap();
            topics.iter().map(|partition| partition.end_offset as usize).sum::<usize>()
        };
        wait_until("the lines", async || stored().await >= self.lines.len()).await;
        let read = self.cluster.run("read t", "").await.ok();
        let mut surplus = BTreeMap::<&str, i32>::new();
        read.lines().for_each(|line| *surplus.entry(line).or_default() += 1);
        self.lines.iter().for_each(|line| *surplus.entry(line).or_default() -= 1);
        surplus.retain(|_, count| *count != 0);
        let first = Vec::from_iter(surplus.iter().take(10));
        assert!(surplus.is_empty(), "{} lines are repeated or missing: {first:?}", surplus.len());
    }
}

#[track_caller]
fn assert_no_warning(said: &str) {
    assert!(!said.contains("warning"), "{said}");
}
