//! Which of the files beside a log a shipper takes for that log's earlier parts.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::symlink;

use cluster_tests::{Process, wait_until};
use rustix::process::Signal;

use super::{Log, assert_no_warning};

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
        let mut shipper = Process::spawn(command.current_dir(&root));
        log.assert_shipped().await;
        shipper.signal(Signal::TERM);
        assert_no_warning(&shipper.finish().await.stderr);
        log.assert_shipped().await;
    }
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
