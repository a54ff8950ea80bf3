//! `raftlog append --follow` ships each line of a log once, through rotation and its own restart.

use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;

use cluster_tests::{Cluster, Process, run, wait_until};
use rustix::process::Signal;

struct Log {
    cluster: Cluster,
    /// All the lines that have been written whole.
    lines: Vec<String>,
}

impl Log {
    async fn new(nodes: usize) -> Self {
        let cluster = Cluster::of(nodes).start().await;
        cluster.run("topic create t --partitions 2", "").await.ok();
        Self { cluster, lines: Vec::new() }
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
        let is_new = fs::metadata(self.path(suffix)).map_or(0, |it| it.len()) == 0;
        let numbers = (self.lines.len()..).take(120).map(|it| format!("line {it}"));
        let lines = Vec::from_iter(is_new.then(|| "started".to_owned()).into_iter().chain(numbers));
        self.write(suffix, &(lines.join("\n") + "\n"));
        self.lines.extend(lines);
    }

    fn rename(&self, from: &str, to: &str) {
        fs::rename(self.path(from), self.path(to)).unwrap();
    }

    fn pack(&self, suffix: &str) {
        let status = std::process::Command::new("gzip").arg(self.path(suffix)).status();
        assert!(status.unwrap().success());
    }

    fn follow(&self) -> Process {
        Process::spawn(self.cluster.command("append t --follow --producer p").arg(self.path("")))
    }

    async fn assert_shipped(&self) {
        let stored = async || {
            let topics = self.cluster.client().topics().await.unwrap();
            topics.iter().map(|it| it.end_offset as usize).sum::<usize>()
        };
        wait_until("the lines", async || stored().await >= self.lines.len()).await;
        let read = self.cluster.run("read t", "").await.ok();
        let (mut found, mut expected) = (Vec::from_iter(read.lines()), self.lines.clone());
        found.sort_unstable();
        expected.sort();
        assert_eq!(found, expected);
    }
}

#[tokio::test]
async fn it_goes_on_through_renames_truncation_and_a_killed_leader() {
    let mut log = Log::new(3).await;
    let mut follower = log.follow();
    wait_until("its notice", async || follower.stderr().contains("does not exist yet")).await;
    log.add_lines("");
    log.write("", "half");
    log.assert_shipped().await;
    log.write("", " and whole\n");
    log.lines.push("half and whole".into());

    // The writer goes on with the old file until it is told, and ends that with no newline.
    log.rename("", ".1");
    log.write("", "");
    log.add_lines(".1");
    log.assert_shipped().await;
    log.write(".1", "last");
    log.lines.push("last".into());
    let leader = log.cluster.leader().await;
    log.cluster.nodes[leader].kill();
    log.add_lines("");
    log.assert_shipped().await;

    // It is copied, emptied and filled past the old position before the follower looks again.
    follower.signal(Signal::STOP);
    log.add_lines("");
    log.rename(".1", ".2");
    fs::copy(log.path(""), log.path(".1")).unwrap();
    File::create(log.path("")).unwrap();
    (0..3).for_each(|_| log.add_lines(""));
    follower.signal(Signal::CONT);
    log.assert_shipped().await;

    follower.signal(Signal::TERM);
    let ended = follower.finish().await;
    ended.ok();
    assert!(ended.stderr.contains(&format!("appended {} records", log.lines.len())), "{ended:?}");
}

#[tokio::test]
async fn a_restart_finds_its_place_in_files_that_were_rotated_and_packed_meanwhile() {
    let mut log = Log::new(1).await;
    log.write(".9", "from before it was first started\n");
    log.add_lines("");
    let growing = format!("append t --growing --producer p {}", log.path("").display());
    log.cluster.run(&growing, "").await.ok();
    for [older, newer] in [["-20260302", "-20260303"], [".2", ".1"]] {
        log.add_lines("");
        let follower = log.follow();
        log.assert_shipped().await;
        drop(follower);

        log.add_lines("");
        log.rename("", older);
        log.pack(older);
        log.add_lines("");
        log.rename("", newer);
        log.write(".lock", "no line of the log\n");
        log.add_lines("");
    }
    let follower = log.follow();
    log.assert_shipped().await;
    drop(follower);

    for suffix in ["", ".1", ".2.gz", "-20260303", "-20260302.gz"] {
        fs::remove_file(log.path(suffix)).unwrap();
    }
    log.add_lines("");
    let follower = log.follow();
    log.assert_shipped().await;
    assert!(follower.stderr().contains("they are missing"), "{}", follower.stderr());
}

#[tokio::test]
async fn a_restart_that_would_repeat_or_skip_lines_is_refused() {
    let mut log = Log::new(1).await;
    log.add_lines("");
    let follower = log.follow();
    log.assert_shipped().await;
    drop(follower);
    let mut with_another = log.cluster.command("append t app.log other.log --follow --producer p");
    let refused = run(with_another.current_dir(log.cluster.root.path()), b"").await;
    refused.assert_failed(1, "as its only file");

    log.rename("", ".2");
    log.write(".1.bz2", "BZh91AY&SY");
    log.write("", "newest\n");
    log.follow().finish().await.assert_failed(1, "app.log.1.bz2");
    log.assert_shipped().await;
}
