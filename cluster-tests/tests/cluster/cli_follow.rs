//! `raftlog append --follow` ships each line of a log once, through rotation and its own restart.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::symlink;
use std::path::PathBuf;

use cluster_tests::{Cluster, Process, run, wait_until};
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
        let is_new = fs::metadata(self.path(suffix)).map_or(0, |it| it.len()) == 0;
        let numbers = (self.lines.len()..).take(120).map(|it| format!("line {it}"));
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
        let mut follower = self.follow();
        self.assert_shipped().await;
        follower.signal(Signal::TERM);
        let ended = follower.finish().await;
        ended.ok();
        self.assert_shipped().await;
        ended.stderr
    }

    async fn assert_shipped(&self) {
        let stored = async || {
            let topics = self.cluster.client().topics().await.unwrap();
            topics.iter().map(|it| it.end_offset as usize).sum::<usize>()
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

#[tokio::test]
async fn a_running_shipper_sends_each_line_once_whatever_befalls_the_log_or_the_leader() {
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
async fn a_restart_finds_its_place_in_files_that_were_rotated_meanwhile() {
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
}

#[tokio::test]
async fn a_restart_warns_if_the_files_that_it_was_reading_are_gone() {
    let mut log = Log::new(1).await;
    log.write(".9", "from before it was first started\n");
    log.add_lines("");
    log.ship_and_stop().await;
    log.rename("", ".1");
    log.add_lines("");
    log.ship_and_stop().await;

    for suffix in ["", ".1"] {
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
}

#[tokio::test]
async fn an_old_file_that_cannot_be_read_is_skipped_by_name() {
    let mut log = Log::new(1).await;
    log.add_lines("");
    log.ship_and_stop().await;
    log.add_lines("");
    log.rename("", ".2");
    log.write(".1.bz2", "BZh41AY&SY");
    log.add_lines("");
    let said = log.ship_and_stop().await;
    assert!(said.contains("app.log.1.bz2 is packed, and not with gzip or zstd"), "{said}");
}

#[tokio::test]
async fn a_bad_line_is_skipped_with_one_warning_ever() {
    let mut log = Log::new(1).await;
    log.flags = "--format jsonl";
    log.write("", &format!("1\n{{oops\n2\n\"{}\"\n3\n", "x".repeat(4 << 20)));
    log.lines = ["1", "2", "3"].map(String::from).into();
    let said = log.ship_and_stop().await;
    for part in
        ["not sent: line 2: it is not", "not sent: line 4 is too large", "left out 2 bad lines"]
    {
        assert!(said.contains(part), "{said}");
    }
    log.add_line("", "4");
    assert_no_warning(&log.ship_and_stop().await);
}

#[tokio::test]
async fn a_rotated_file_with_only_bad_lines_is_named() {
    let mut log = Log::new(1).await;
    log.flags = "--format jsonl";
    log.add_line("", "4");
    log.ship_and_stop().await;
    log.rename("", ".2");
    log.write(".1", "panic\n");
    log.add_line("", "5");
    assert!(log.ship_and_stop().await.contains("app.log.1 has only lines that make no record"));
}

#[tokio::test]
async fn a_banner_never_makes_one_file_pass_for_another() {
    for packs in [false, true] {
        let mut log = Log::new(1).await;
        log.write(".9", "started\nfrom before it was first started\n");
        log.add_line("", "started");
        assert!(log.ship_and_stop().await.contains("app.log.9 and older files are not sent"));
        for suffix in ["-20260301", "-20260302"] {
            log.add_lines("");
            log.rename("", suffix);
            if packs {
                log.pack(suffix);
            }
        }
        log.add_line("", "started");
        assert_no_warning(&log.ship_and_stop().await);

        // Now the file that it was reading is lost.
        log.write("", "never seen\n");
        fs::remove_file(log.path("")).unwrap();
        log.write("", "started\n");
        log.add_lines("");
        assert!(log.ship_and_stop().await.contains("the rest of that file is missing"));
    }
}

#[tokio::test]
async fn a_log_that_is_emptied_and_begins_alike_between_two_reads_is_noticed() {
    let mut log = Log::new(1).await;
    log.add_line("", "started");
    let mut follower = log.follow();
    log.assert_shipped().await;
    follower.signal(Signal::STOP);
    log.add_lines("");
    fs::copy(log.path(""), log.path(".1")).unwrap();
    File::create(log.path("")).unwrap();
    log.add_lines("");
    follower.signal(Signal::CONT);
    log.assert_shipped().await;
}

/// A running shipper that has sent a log which was copied, written to again, and then emptied.
async fn after_an_early_copy() -> (Log, Process) {
    let mut log = Log::new(1).await;
    log.add_lines("");
    let follower = log.follow();
    log.assert_shipped().await;
    fs::copy(log.path(""), log.path(".1")).unwrap();
    log.add_lines("");
    log.assert_shipped().await;
    File::create(log.path("")).unwrap();
    log.add_line("", "after");
    log.assert_shipped().await;
    (log, follower)
}

#[tokio::test]
async fn a_copy_that_lacks_lines_which_were_shipped_is_not_sent_again() {
    let (_log, follower) = after_an_early_copy().await;
    assert!(follower.stderr().contains("was copied and then emptied"), "{}", follower.stderr());
}

#[tokio::test]
async fn a_log_that_is_emptied_with_no_new_copy_is_followed_after_a_warning() {
    let (mut log, follower) = after_an_early_copy().await;
    File::create(log.path("")).unwrap();
    wait_until("a warning", async || follower.stderr().contains("no copy of it is beside it"))
        .await;
    log.add_line("", "last");
    log.assert_shipped().await;
}

#[tokio::test]
async fn lines_that_come_late_to_a_renamed_file_are_shipped() {
    let mut log = Log::new(1).await;
    log.add_lines("");
    let follower = log.follow();
    log.assert_shipped().await;
    log.rename("", ".1");
    for suffix in ["", ".1", ""] {
        log.add_lines(suffix);
        log.assert_shipped().await;
    }
    drop(follower);
    log.add_lines(".1");
    assert_no_warning(&log.ship_and_stop().await);
}

#[tokio::test]
async fn a_deleted_file_is_closed() {
    let mut log = Log::new(1).await;
    log.add_lines("");
    let follower = log.follow();
    log.assert_shipped().await;
    let holds_a_deleted_file = || {
        let open = fs::read_dir(format!("/proc/{}/fd", follower.id())).unwrap();
        let mut targets = open.filter_map(|entry| entry.ok()?.path().read_link().ok());
        targets.any(|path| path.to_string_lossy().contains("app.log") && !path.exists())
    };
    log.rename("", ".1");
    log.add_lines("");
    log.assert_shipped().await;
    for suffix in [".1", ""] {
        fs::remove_file(log.path(suffix)).unwrap();
        wait_until("it to be closed", async || !holds_a_deleted_file()).await;
    }
    wait_until("a warning", async || follower.stderr().contains("was deleted or moved away")).await;
    log.add_lines("");
    log.assert_shipped().await;
}

#[tokio::test]
async fn rotated_files_are_found_beside_a_links_target() {
    let mut log = Log::new(1).await;
    let folder = log.cluster.root.path().join("pod");
    let point_at = |log: &Log, name: &str| {
        symlink(folder.join(name), log.path(".next")).unwrap();
        log.rename(".next", "");
    };
    fs::create_dir(&folder).unwrap();
    fs::write(folder.join("0-7.log"), "another program's\n").unwrap();
    point_at(&log, "0.log");
    log.add_lines("");
    log.ship_and_stop().await;

    for rotated in ["0.log.20260301-120000", "0-1.log"] {
        log.add_lines("");
        fs::rename(folder.join("0.log"), folder.join(rotated)).unwrap();
    }
    File::options()
        .append(true)
        .open(folder.join("0-7.log"))
        .unwrap()
        .write_all(b"more\n")
        .unwrap();
    for target in ["0.log", "1.log", "2.log"] {
        point_at(&log, target);
        log.add_lines("");
    }
    assert!(log.ship_and_stop().await.contains("0-7.log was there before"));
}

#[tokio::test]
async fn a_gap_in_the_numbers_of_rotated_files_is_reported() {
    let mut log = Log::new(1).await;
    log.add_lines("");
    log.ship_and_stop().await;
    log.rename("", ".3");
    log.add_lines(".2");
    log.add_lines("");
    assert!(log.ship_and_stop().await.contains("lack number 1."));
}

#[tokio::test]
async fn a_long_backlog_of_rotated_files_is_shipped_whole() {
    let mut log = Log::new(1).await;
    log.add_lines("");
    log.ship_and_stop().await;
    log.rename("", ".150");
    for number in (1..150).rev() {
        log.add_line(&format!(".{number}"), &format!("in file {number}"));
    }
    log.add_lines("");
    log.ship_and_stop().await;
}

#[tokio::test]
async fn a_file_is_finished_with_the_partitions_that_it_began_with() {
    let mut log = Log::new(1).await;
    (0..3).for_each(|_| log.add_lines(""));
    log.ship_and_stop().await;
    log.cluster.run("topic update t --partitions 5", "").await.ok();
    log.add_lines("");
    assert_no_warning(&log.ship_and_stop().await);
}

#[tokio::test]
async fn a_load_that_does_not_follow_goes_on_after_a_shipper() {
    let mut log = Log::new(1).await;
    log.add_lines("");
    log.ship_and_stop().await;
    log.add_lines("");
    log.cluster.run(&format!("append t --producer p {}", log.path("").display()), "").await.ok();
    log.assert_shipped().await;
}

#[tokio::test]
async fn a_copy_with_only_the_banner_holds_no_later_file_back() {
    let mut log = Log::new(1).await;
    log.add_lines("");
    log.ship_and_stop().await;
    for period in 0..70 {
        fs::copy(log.path(""), log.path(&format!("-2026{period:04}"))).unwrap();
        File::create(log.path("")).unwrap();
        log.add_line("", "started");
        if period != 1 {
            log.add_line("", &format!("in period {period}"));
        }
        if period % 23 == 2 {
            log.ship_and_stop().await;
        }
    }
    log.ship_and_stop().await;
}

#[tokio::test]
async fn a_file_that_is_taken_for_a_copy_is_named() {
    let mut log = Log::new(1).await;
    log.add_lines("");
    log.ship_and_stop().await;
    fs::copy(log.path(""), log.path(".1")).unwrap();
    let born = fs::metadata(log.path(".1")).unwrap().modified().unwrap();
    wait_until("a later write", async || {
        log.add_line("", "later");
        fs::metadata(log.path("")).unwrap().modified().unwrap() > born
    })
    .await;
    log.rename("", ".2");
    log.add_lines("");
    assert!(log.ship_and_stop().await.contains("app.log.1 begins as a file that was sent before"));
}

#[tokio::test]
async fn a_file_that_is_being_packed_from_a_temporary_name_is_not_sent_again() {
    let mut log = Log::new(1).await;
    (0..20).for_each(|_| log.add_lines(""));
    log.ship_and_stop().await;
    let packed =
        std::process::Command::new("gzip").arg("-c").arg(log.path("")).output().unwrap().stdout;
    log.rename("", ".1.tmp");
    fs::write(log.path(".1.gz"), &packed[..packed.len() / 2]).unwrap();
    log.add_lines("");
    // Both are written within one tick of the file system's clock.
    let tick = fs::metadata(log.path("")).unwrap().modified().unwrap();
    File::open(log.path(".1.gz")).unwrap().set_modified(tick).unwrap();
    assert_no_warning(&log.ship_and_stop().await);

    fs::write(log.path(".1.gz"), &packed).unwrap();
    fs::remove_file(log.path(".1.tmp")).unwrap();
    log.rename("", ".2");
    log.add_lines("");
    assert_no_warning(&log.ship_and_stop().await);
}

#[tokio::test]
async fn a_rotated_file_is_found_under_any_name_with_a_number_or_a_date() {
    let mut log = Log::new(1).await;
    log.add_lines("");
    log.ship_and_stop().await;
    for suffix in [".3.old", ".01-Mar-2026", "20260302"] {
        log.rename("", suffix);
        log.add_lines("");
    }
    assert_no_warning(&log.ship_and_stop().await);
}

#[tokio::test]
async fn a_rotated_file_with_neither_number_nor_date_is_reported() {
    let mut log = Log::new(1).await;
    log.add_lines("");
    log.ship_and_stop().await;
    log.rename("", ".yesterday");
    log.add_lines("");
    assert!(log.ship_and_stop().await.contains("which has no number or date"));
}

#[tokio::test]
async fn two_logs_with_like_names_do_not_ship_each_others_files() {
    let mut log = Log::new(1).await;
    let root = log.cluster.root.path().to_owned();
    for round in 0..3 {
        for stem in ["app", "app-2"] {
            if round > 0 {
                let rotated = root.join(format!("{stem}-2026030{round}.log"));
                fs::rename(root.join(format!("{stem}.log")), rotated).unwrap();
            }
            log.lines.push(format!("{stem} in round {round}"));
            fs::write(root.join(format!("{stem}.log")), format!("{stem} in round {round}\n"))
                .unwrap();
        }
        let mut command = log.cluster.command("append t app.log app-2.log --follow --producer p");
        let mut follower = Process::spawn(command.current_dir(&root));
        log.assert_shipped().await;
        follower.signal(Signal::TERM);
        assert_no_warning(&follower.finish().await.stderr);
        log.assert_shipped().await;
    }
}

#[track_caller]
fn assert_no_warning(said: &str) {
    assert!(!said.contains("warning"), "{said}");
}
