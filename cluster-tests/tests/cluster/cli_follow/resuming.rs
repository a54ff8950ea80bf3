//! A shipper that starts again goes on after the last line that the cluster has.

use std::fs;

use cluster_tests::run;

use super::{Log, assert_no_warning};

#[tokio::test]
async fn a_restart_finds_its_place_in_files_that_were_rotated_meanwhile() {
    let mut log = Log::new(1).await;
    log.write(".9", "from before it was first started\n");
    log.add_lines("");
    let growing = format!("append t --growing --producer p {}", log.path("").display());
    log.cluster.run(&growing, "").await.ok();
    for [older, newer] in [["-20260302", "-20260303"], [".2", ".1"]] {
        log.add_lines("");
        let shipper = log.follow();
        log.assert_shipped().await;
        drop(shipper);

        log.add_lines("");
        log.rename("", older);
        log.pack(older);
        log.add_lines("");
        log.rename("", newer);
        log.write(".lock", "no line of the log\n");
        log.add_lines("");
    }
    let shipper = log.follow();
    log.assert_shipped().await;
    drop(shipper);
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
    let shipper = log.follow();
    log.assert_shipped().await;
    assert!(shipper.stderr().contains("they are missing"), "{}", shipper.stderr());
}

#[tokio::test]
async fn a_restart_that_would_repeat_or_skip_lines_is_refused() {
    let mut log = Log::new(1).await;
    log.add_lines("");
    let shipper = log.follow();
    log.assert_shipped().await;
    drop(shipper);
    let mut with_another = log.cluster.command("append t app.log other.log --follow --producer p");
    let refused = run(with_another.current_dir(log.cluster.root.path()), b"").await;
    refused.assert_failed(1, "as its only file");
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
