//! A running shipper follows its log through whatever is done to the file.

use std::fs::{self, File};

use cluster_tests::{Process, wait_until};
use rustix::process::Signal;

use super::{Log, assert_no_warning};

#[tokio::test]
async fn a_running_shipper_sends_each_line_once_whatever_befalls_the_log_or_the_leader() {
    let mut log = Log::new(3).await;
    let mut shipper = log.follow();
    wait_until("the shipper's notice", async || shipper.stderr().contains("does not exist yet"))
        .await;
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

    // It is copied, emptied and filled past the old position before the shipper looks again.
    shipper.signal(Signal::STOP);
    log.add_lines("");
    log.rename(".1", ".2");
    fs::copy(log.path(""), log.path(".1")).unwrap();
    File::create(log.path("")).unwrap();
    (0..3).for_each(|_| log.add_lines(""));
    shipper.signal(Signal::CONT);
    log.assert_shipped().await;

    shipper.signal(Signal::TERM);
    let ended = shipper.finish().await;
    ended.ok();
    assert!(ended.stderr.contains(&format!("appended {} records", log.lines.len())), "{ended:?}");
}

#[tokio::test]
async fn a_log_that_is_emptied_and_begins_alike_between_two_reads_is_noticed() {
    let mut log = Log::new(1).await;
    log.add_line("", "started");
    let mut shipper = log.follow();
    log.assert_shipped().await;
    shipper.signal(Signal::STOP);
    log.add_lines("");
    fs::copy(log.path(""), log.path(".1")).unwrap();
    File::create(log.path("")).unwrap();
    log.add_lines("");
    shipper.signal(Signal::CONT);
    log.assert_shipped().await;
}

/// A running shipper that has sent a log which was copied, written to again, and then emptied.
async fn after_an_early_copy() -> (Log, Process) {
    let mut log = Log::new(1).await;
    log.add_lines("");
    let shipper = log.follow();
    log.assert_shipped().await;
    fs::copy(log.path(""), log.path(".1")).unwrap();
    log.add_lines("");
    log.assert_shipped().await;
    File::create(log.path("")).unwrap();
    log.add_line("", "after");
    log.assert_shipped().await;
    (log, shipper)
}

#[tokio::test]
async fn a_copy_that_lacks_lines_which_were_shipped_is_not_sent_again() {
    let (_log, shipper) = after_an_early_copy().await;
    assert!(shipper.stderr().contains("was copied and then emptied"), "{}", shipper.stderr());
}

#[tokio::test]
async fn a_log_that_is_emptied_with_no_new_copy_is_followed_after_a_warning() {
    let (mut log, shipper) = after_an_early_copy().await;
    File::create(log.path("")).unwrap();
    wait_until("a warning", async || shipper.stderr().contains("no copy of it is beside it")).await;
    log.add_line("", "last");
    log.assert_shipped().await;
}

#[tokio::test]
async fn lines_that_come_late_to_a_renamed_file_are_shipped() {
    let mut log = Log::new(1).await;
    log.add_lines("");
    let shipper = log.follow();
    log.assert_shipped().await;
    log.rename("", ".1");
    for suffix in ["", ".1", ""] {
        log.add_lines(suffix);
        log.assert_shipped().await;
    }
    drop(shipper);
    log.add_lines(".1");
    assert_no_warning(&log.ship_and_stop().await);
}

#[tokio::test]
async fn a_deleted_file_is_closed() {
    let mut log = Log::new(1).await;
    log.add_lines("");
    let shipper = log.follow();
    log.assert_shipped().await;
    let holds_a_deleted_file = || {
        let open = fs::read_dir(format!("/proc/{}/fd", shipper.id())).unwrap();
        let mut targets = open.filter_map(|entry| entry.ok()?.path().read_link().ok());
        targets.any(|path| path.to_string_lossy().contains("app.log") && !path.exists())
    };
    log.rename("", ".1");
    log.add_lines("");
    log.assert_shipped().await;
    for suffix in [".1", ""] {
        fs::remove_file(log.path(suffix)).unwrap();
        wait_until("the file to be closed", async || !holds_a_deleted_file()).await;
    }
    wait_until("a warning", async || shipper.stderr().contains("was deleted or moved away")).await;
    log.add_lines("");
    log.assert_shipped().await;
}
