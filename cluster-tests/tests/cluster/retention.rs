//! Old records go, alike on every node, and nothing else does.

use std::path::Path;
use std::time::{Duration, Instant};

use cluster_tests::faults::flip;
use cluster_tests::grpc::*;
use cluster_tests::{Cluster, Network, Node, wait_for, wait_until};
use raftlog_client::Reason;
use rustix::fs::inotify;

async fn range(node: &Node, topic: &str) -> (u64, u64) {
    let topic = node.client().describe_topic(topic).await.unwrap();
    (topic.first_offset, topic.end_offset)
}

/// Waits until what is left of the topic `t` fits in 10 MB, and the segments before it are deleted.
///
/// That is 24 batches. With their frames 25 are just over the limit, so a further trim would
/// follow.
async fn trimmed(node: &Node) -> (u64, u64) {
    let kept = wait_for("a trim", async || {
        Some(range(node, "t").await).filter(|(first, end)| end - first < 100)
    })
    .await;
    assert!(kept.1 - kept.0 >= 90, "{kept:?}");
    wait_until("segments to go", async || node.files("commitlog", "seg").len() <= 3).await;
    kept
}

#[tokio::test]
async fn a_size_limit_trims_every_replica_alike() {
    let mut cluster = Cluster::of(3).set("retention.max_size=10MB").build();
    cluster.nodes[2].settings.push("storage.segment_size=24MiB".into());
    cluster.start_all().await;
    let log = connect(&cluster.nodes[0]);
    append(&log, produced("p", 0, batch("early", "a b"))).await.unwrap();
    cluster.fill("t", 100).await;
    let (first, end) = trimmed(&cluster.nodes[0]).await;
    let expected = cluster.nodes[0].records("t").await;

    let overtaken = failure(log.clone().read(from("t", first - 1)).await);
    assert_eq!(
        (overtaken.reason(), overtaken.get("first_offset")),
        (Reason::OffsetOutOfRange, Some(&*first.to_string()))
    );
    for is_restarted in [false, true] {
        for node in &cluster.nodes {
            assert_eq!(
                (trimmed(node).await, range(node, "early").await),
                ((first, end), (2, 2)),
                "{is_restarted}"
            );
            assert!(node.records("t").await == expected);
        }
        cluster.kill_all();
        cluster.start_all().await;
    }
    let retry =
        append(&connect(&cluster.nodes[0]), produced("p", 0, batch("early", "a b"))).await.unwrap();
    assert_eq!((retry.duplicate, retry.first_offset), (true, Some(0)));
}

#[tokio::test]
async fn a_quiet_log_expires_no_sooner_than_its_age() {
    let cluster = Cluster::of(3).set("retention.max_age=2s").start().await;
    let began = Instant::now();
    cluster.run("append t", "secret\nb\n").await.ok();
    wait_until("the records to expire", async || range(&cluster.nodes[0], "t").await == (2, 2))
        .await;
    assert!(began.elapsed() >= Duration::from_secs(2));
    for node in &cluster.nodes {
        wait_until("the segment to go", async || node.files("commitlog", "seg").is_empty()).await;
    }
    assert_eq!(cluster.run("read t", "").await.ok(), "");
}

#[tokio::test]
async fn a_topic_whose_log_has_expired_whole_keeps_its_offsets_through_a_restart() {
    let mut cluster = Cluster::of(3).set("retention.max_age=100ms").start().await;
    cluster.run("append t", "a\nb\n").await.ok();
    wait_until("the topic to expire", async || range(&cluster.nodes[0], "t").await == (2, 2)).await;
    for node in &cluster.nodes {
        wait_until("the segment to go", async || node.files("commitlog", "seg").is_empty()).await;
    }
    cluster.kill_all();
    cluster.start_all().await;
    assert_eq!(
        append(&connect(&cluster.nodes[0]), batch("t", "c")).await.unwrap().first_offset,
        Some(2)
    );
}

#[tokio::test]
async fn a_node_that_is_new_or_was_away_past_the_boundary_gets_every_retained_record() {
    let mut cluster = Cluster::of(3).set("retention.max_size=10MB").start().await;
    let leader = cluster.leader().await;
    let away = cluster.others(leader)[0];
    cluster.fill("t", 4).await;
    cluster.nodes[away].pause();
    cluster.fill("t", 80).await;
    trimmed(&cluster.nodes[leader]).await;
    let expected = cluster.nodes[leader].records("t").await;

    cluster.nodes[away].resume();
    cluster.grow(leader).await;
    for node in [away, 3] {
        assert!(cluster.nodes[node].records("t").await == expected);
    }
    assert!(cluster.client().status().await.unwrap().nodes.iter().all(|node| !node.differs));
}

#[tokio::test]
async fn a_leader_neither_reads_nor_sends_its_snapshot_for_a_follower_that_is_down() {
    let mut cluster = Cluster::of(3).set("retention.max_size=10MB").start().await;
    let leader = cluster.leader().await;
    let dead = cluster.others(leader)[0];
    cluster.nodes[dead].kill();
    cluster.fill("t", 80).await;
    trimmed(&cluster.nodes[leader]).await;
    let expected = cluster.nodes[leader].records("t").await;

    // The last trim may still bring one more snapshot. Otherwise the leader opens the file only
    // once a second, to see that nobody has replaced it.
    let snapshot = cluster.nodes[leader].data_dir.join("snapshot");
    wait_until("three seconds without a reading", async || {
        openings_within(&snapshot, Duration::from_secs(3)).await <= 3
    })
    .await;

    cluster.nodes[dead].start();
    assert!(cluster.nodes[dead].records("t").await == expected);
}

async fn openings_within(file: &Path, time: Duration) -> usize {
    let events = inotify::init(inotify::CreateFlags::NONBLOCK).unwrap();
    // The kernel merges equal events that follow each other, so the closings are watched too.
    let watched = inotify::WatchFlags::OPEN | inotify::WatchFlags::CLOSE_NOWRITE;
    inotify::add_watch(&events, file, watched).unwrap();
    tokio::time::sleep(time).await;
    let mut buffer = [std::mem::MaybeUninit::uninit(); 4096];
    let mut reader = inotify::Reader::new(&events, &mut buffer);
    let kinds = std::iter::from_fn(|| Some(reader.next().ok()?.events()));
    kinds.filter(|kind| kind.contains(inotify::ReadFlags::OPEN)).count()
}

#[tokio::test]
async fn an_isolated_leader_with_uncommitted_entries_catches_up_after_being_trimmed_past() {
    let mut cluster =
        Cluster::of(3).set("retention.max_size=10MB").set("timeouts.quorum=300ms").build();
    let network = Network::between(&mut cluster).await;
    cluster.start_all().await;
    let leader = cluster.leader().await;
    network.isolate(leader);
    let log = connect(&cluster.nodes[leader]);
    let doomed = (0..500).map(|_| append(&log, batch("t", "uncommitted")));
    assert!(futures_util::future::join_all(doomed).await.iter().all(Result::is_err));

    cluster.fill("t", 60).await;
    let other = &cluster.nodes[cluster.others(leader)[0]];
    let (first, end) = trimmed(other).await;
    network.heal();
    let records = cluster.nodes[leader].records("t").await;
    assert!(records == other.records("t").await && (records[0].offset, end) == (first, 600));
}

#[tokio::test]
async fn a_reader_that_retention_overtakes_learns_the_first_offset() {
    let mut cluster = Cluster::of(1).start().await;
    cluster.fill("t", 100).await;
    let mut pages = connect(&cluster.nodes[0]).follow(from("t", 0)).await.unwrap().into_inner();
    cluster.nodes[0].configure("retention.max_size = '10MB'").await;
    let (first, _) = trimmed(&cluster.nodes[0]).await;
    let mut next = 0;
    let ending = loop {
        match pages.message().await.map(Option::unwrap) {
            Ok(page) => {
                assert_eq!(page.records[0].offset, std::mem::replace(&mut next, page.next_offset))
            }
            ending => break failure(ending),
        }
    };
    assert_eq!(
        (ending.reason(), ending.get("first_offset")),
        (Reason::OffsetOutOfRange, Some(&*first.to_string()))
    );
}

#[tokio::test]
async fn a_node_recovers_from_damage_to_an_expired_entry_that_no_other_has_kept() {
    let mut cluster = Cluster::of(3).build();
    cluster.nodes[0].settings.push("storage.segment_size=128MiB".into());
    cluster.start_all().await;
    cluster.fill("t", 60).await;
    for node in &mut cluster.nodes {
        node.configure("retention.max_size = '10MB'").await;
    }
    for node in &cluster.nodes[1..] {
        trimmed(node).await;
    }
    let expected = cluster.nodes[0].records("t").await;
    let node = &mut cluster.nodes[0];
    node.stop().await;
    flip(&node.files("commitlog", "seg")[0], 1_000_000);
    node.start();
    node.wait_for_count("reopens", 1).await;
    assert!(node.records("t").await == expected);
    node.stop().await;
    node.inspect().await.ok();
}
