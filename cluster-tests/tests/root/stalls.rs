//! Each stall has its own timeout, its own field of `Timings`, and its own verdict.

use std::time::{Duration, Instant};

use cluster_tests::faults::Syncs;
use cluster_tests::grpc::*;
use cluster_tests::{Builder, Cluster, WRITE_PATHS, wait_until};
use raftlog_proto::v1::{Ack, AppendRequest, Timings};
use raftlog_proto::{Failure, Outcome, Reason};

use crate::on_volumes;

const LONG: Duration = Duration::from_secs(60);

/// Every stage has the same short timeout, and the leader stays where it is.
fn with_short_timeouts(size: usize, write_path: &str) -> Builder {
    let stages = ["page_cache", "flush", "quorum", "apply"];
    let builder = Cluster::of(size).set(write_path).set("leader.slow_disk=1h");
    stages.iter().fold(builder, |builder, stage| builder.set(&format!("timeouts.{stage}=400ms")))
}

async fn slow_down(cluster: &mut Cluster, nodes: &[usize], delay: Duration) -> Vec<Syncs> {
    let mut faults = Vec::new();
    for &node in nodes {
        faults.push(Syncs::delay(&mut cluster.nodes[node], delay).await);
    }
    faults
}

async fn expect_verdict(cluster: &Cluster, expected: &str) {
    let client = cluster.client();
    wait_until(expected, async || client.status().await.unwrap().verdict.starts_with(expected))
        .await;
}

/// The stage that a timeout's own timings blame.
fn slowest(failure: &Failure) -> &'static str {
    let fields = ["queue_us", "page_cache_us", "flush_us", "quorum_us", "apply_us"];
    let micros = |field: &&str| failure.get(field).unwrap().parse::<u64>().unwrap();
    fields.into_iter().max_by_key(micros).unwrap()
}

/// Sends appends one after another. All must fail for `reason`. Returns the first and the last.
async fn all_fail(log: &Log, reason: Reason) -> [Failure; 2] {
    let mut failures = Vec::new();
    for number in 0..5 {
        failures.push(failure(append(log, batch("t", &number.to_string())).await));
    }
    assert!(failures.iter().all(|failure| failure.reason() == reason), "{failures:#?}");
    [failures.remove(0), failures.remove(3)]
}

async fn expect_recovery(cluster: &Cluster, leader: usize, term: u64) {
    let log = connect(&cluster.nodes[leader]);
    wait_until("appends to work", async || append(&log, batch("after", "x")).await.is_ok()).await;
    assert_eq!(cluster.client().status().await.unwrap().term, term, "the heartbeats stopped");
}

#[tokio::test]
async fn a_frozen_leader_file_system_gives_only_page_cache_timeouts() {
    for write_path in WRITE_PATHS {
        let (volumes, cluster) = on_volumes(with_short_timeouts(3, write_path)).await;
        let leader = cluster.leader().await;
        let node = &cluster.nodes[leader];
        let term = cluster.client().status().await.unwrap().term;
        let frozen = volumes[leader].freeze();
        let [_, last] = all_fail(&connect(node), Reason::PageCacheTimeout).await;
        assert_eq!(last.outcome(), Outcome::NotWritten);
        expect_verdict(
            &cluster,
            &format!("stuck: {} has been writing to the page cache", node.name),
        )
        .await;
        assert!(node.metric("raftlog_write_running_seconds").await > Some(1.0));
        assert_eq!(
            node.metric(r#"raftlog_refusals_total{reason="PAGE_CACHE_TIMEOUT"}"#).await,
            Some(5.0)
        );

        drop(frozen);
        expect_recovery(&cluster, leader, term).await;
        let written = node.client().describe_topic("t").await.map_or(0, |topic| topic.end_offset);
        assert!(written <= 1, "{written} appends went in, and all but one were \"not written\"");
    }
}

#[tokio::test]
async fn slow_leader_syncs_give_only_flush_timeouts_though_the_followers_have_committed() {
    for (size, write_path) in [(3, WRITE_PATHS[0]), (3, WRITE_PATHS[1]), (1, WRITE_PATHS[0])] {
        let mut cluster = with_short_timeouts(size, write_path).start().await;
        let leader = cluster.leader().await;
        let term = cluster.client().status().await.unwrap().term;
        let fault = slow_down(&mut cluster, &[leader], LONG).await;
        let node = &cluster.nodes[leader];
        for failure in all_fail(&connect(node), Reason::FlushTimeout).await {
            assert_eq!((failure.outcome(), slowest(&failure)), (Outcome::Unknown, "flush_us"));
        }
        expect_verdict(&cluster, &format!("stuck: {} has been flushing", node.name)).await;
        assert!(node.metric("raftlog_dirty_bytes").await > Some(0.0));
        drop(fault);
        expect_recovery(&cluster, leader, term).await;
    }
}

#[tokio::test]
async fn slow_follower_syncs_give_only_quorum_timeouts_that_name_them() {
    for write_path in WRITE_PATHS {
        let mut cluster = with_short_timeouts(3, write_path).start().await;
        let leader = cluster.leader().await;
        let term = cluster.client().status().await.unwrap().term;
        let followers = cluster.others(leader);
        let faults = slow_down(&mut cluster, &followers, LONG).await;
        let names = [0, 1].map(|at| cluster.nodes[followers[at]].name.as_str());
        // Through a follower, which must pass the leader's details on.
        let [first, last] =
            all_fail(&connect(&cluster.nodes[followers[0]]), Reason::QuorumTimeout).await;
        assert_eq!((first.outcome(), slowest(&first)), (Outcome::Unknown, "quorum_us"));
        assert_eq!(last.outcome(), Outcome::NotWritten);
        assert!(
            [first, last].iter().all(|failure| failure.get("lagging") == Some(&names.join(",")))
        );
        expect_verdict(&cluster, &format!("stuck: {} have been flushing", names.join(" and ")))
            .await;
        let flush = format!(r#"raftlog_follower_flush_seconds{{follower="{}"}}"#, names[0]);
        assert!(cluster.nodes[leader].metric(&flush).await > Some(0.5));
        cluster.nodes[leader].client().topics().await.expect("reads go on");
        drop(faults);
        expect_recovery(&cluster, leader, term).await;
    }
}

#[tokio::test]
async fn a_delay_of_50_ms_lands_in_the_field_of_whoever_caused_it() {
    let cases =
        WRITE_PATHS.into_iter().flat_map(|path| [true, false].map(|on_leader| (path, on_leader)));
    for (write_path, on_leader) in cases {
        let mut cluster =
            Cluster::of(3).set(write_path).set("timeouts.slow_append=30ms").start().await;
        let leader = cluster.leader().await;
        let slow = if on_leader { vec![leader] } else { cluster.others(leader) };
        let _faults = slow_down(&mut cluster, &slow, Duration::from_millis(50)).await;
        let log = connect(&cluster.nodes[leader]);
        let mut all = Vec::new();
        for _ in 0..21 {
            all.push(append(&log, batch("t", "x")).await.unwrap().timings.unwrap());
        }
        let median = |field: fn(&Timings) -> u64| {
            let mut values: Vec<u64> = all.iter().map(field).collect();
            *values.select_nth_unstable(10).1
        };
        let flush = median(|timings| timings.flush_us);
        let quorum = median(|timings| timings.quorum_us);
        let (slowed, other) = if on_leader { (flush, quorum) } else { (quorum, flush) };
        let others =
            other + median(|timings| timings.queue_us + timings.page_cache_us + timings.apply_us);
        assert!(slowed > 40_000 && others < slowed / 2, "{write_path}, {on_leader}: {all:?}");

        let names: Vec<&str> = slow.iter().map(|&node| cluster.nodes[node].name.as_str()).collect();
        expect_verdict(&cluster, &format!("slow: {} take", names.join(" and "))).await;
        let slowest = if on_leader { "slowest=flush" } else { "slowest=quorum" };
        cluster.nodes[leader].expect_warning(slowest).await;
    }
}

#[tokio::test]
async fn writes_resume_elsewhere_within_slow_disk_plus_a_second() {
    for (write_path, freeze) in
        [(WRITE_PATHS[0], false), (WRITE_PATHS[1], false), (WRITE_PATHS[0], true)]
    {
        let builder =
            Cluster::of(3).set(write_path).set("leader.slow_disk=1s").set("timeouts.page_cache=5s");
        let (volumes, mut cluster) = on_volumes(builder).await;
        let leader = cluster.leader().await;
        // This client knows only the node that is about to be stuck.
        let producer = cluster.nodes[leader].client().producer("t").unwrap();
        producer.send(record("before")).await.unwrap().await.unwrap();
        let frozen = freeze.then(|| volumes[leader].freeze());
        let blocked = slow_down(&mut cluster, &[leader][..usize::from(!freeze)], LONG).await;

        let began = Instant::now();
        let log = connect(&cluster.nodes[leader]);
        let resume = async {
            let appended = producer.send(record("during")).await.unwrap().await.unwrap();
            (appended.offset, began.elapsed())
        };
        let (pending, (offset, pause)) = tokio::join!(append(&log, batch("other", "x")), resume);
        println!("{write_path}, frozen {freeze}: writes paused for {pause:?}");
        assert!(offset == Some(1) && pause < Duration::from_secs(2), "{offset:?} after {pause:?}");
        assert_eq!(failure(pending).reason(), Reason::LeaderChanged);
        assert_ne!(cluster.leader().await, leader);
        expect_verdict(&cluster, &format!("degraded: {} has been", cluster.nodes[leader].name))
            .await;

        drop((frozen, blocked));
        assert_eq!(words(&cluster.nodes[leader].records("t").await), "before during");
    }
}

#[tokio::test]
async fn the_lead_stays_put_when_every_disk_is_slow() {
    let mut cluster = Cluster::of(3).set("leader.slow_disk=300ms").start().await;
    let leader = cluster.leader().await;
    let term = cluster.client().status().await.unwrap().term;
    let _faults = slow_down(&mut cluster, &[0, 1, 2], Duration::from_millis(800)).await;
    for offset in 0..5 {
        let answer = append(&connect(&cluster.nodes[leader]), batch("t", "x")).await;
        assert_eq!(answer.unwrap().first_offset, Some(offset));
    }
    let status = cluster.client().status().await.unwrap();
    assert_eq!(status.term, term);
    assert!(status.verdict.starts_with("slow: n1, n2 and n3 take"), "{}", status.verdict);
}

/// Three nodes in the async mode whose syncs never end. Also returns the leader's place.
async fn async_with_stalled_syncs() -> (Cluster, Vec<Syncs>, usize) {
    let mut cluster = with_short_timeouts(3, WRITE_PATHS[0]).start().await;
    let leader = cluster.leader().await;
    let log = connect(&cluster.nodes[leader]);
    for node in &mut cluster.nodes {
        node.configure("flush.mode = 'async'").await;
    }
    wait_until("async", async || !append(&log, batch("t", "x")).await.unwrap().flushed).await;
    // Each node syncs once, to record that it has been async.
    for node in &cluster.nodes {
        node.records("t").await;
    }
    let faults = slow_down(&mut cluster, &[0, 1, 2], LONG).await;
    (cluster, faults, leader)
}

#[tokio::test]
async fn in_the_async_mode_a_stalled_flush_holds_up_no_append() {
    let (cluster, _faults, leader) = async_with_stalled_syncs().await;
    let log = connect(&cluster.nodes[leader]);
    assert!(append(&log, batch("t", "x")).await.unwrap().first_offset.is_some());
}

#[tokio::test]
async fn once_the_leader_alone_ends_the_async_mode_just_the_appends_that_wait_for_a_flush_stall() {
    let (mut cluster, _faults, leader) = async_with_stalled_syncs().await;
    let log = connect(&cluster.nodes[leader]);
    append(&log, batch("t", "unflushed")).await.unwrap();
    cluster.nodes[leader].configure("flush.mode = 'sync'").await;
    assert_eq!(failure(append(&log, batch("t", "x")).await).reason(), Reason::FlushTimeout);
    append(&log, AppendRequest { ack: Ack::PageCache.into(), ..batch("t", "x") }).await.unwrap();
}

#[tokio::test]
async fn a_rocketmq_client_is_told_which_stage_stalls_before_its_own_deadline() {
    use cluster_tests::rocketmq::pb::Code;
    use cluster_tests::rocketmq::{RocketMq, message};

    for (is_leader_slow, expected, text) in [
        (true, Code::MasterPersistenceTimeout, "flush"),
        (false, Code::SlavePersistenceTimeout, "quorum"),
    ] {
        let builder = Cluster::of(3).with_rocketmq().set("leader.slow_disk=1h");
        let mut cluster = builder.set("timeouts.flush=1m").set("timeouts.quorum=1m").start().await;
        let leader = cluster.leader().await;
        let followers = cluster.others(leader);
        let port = RocketMq::connect(&cluster.nodes[cluster.others(leader)[0]]);
        port.send(vec![message("t", "first", "x", |_| ())]).await.unwrap();
        let _faults =
            slow_down(&mut cluster, &if is_leader_slow { vec![leader] } else { followers }, LONG)
                .await;
        // The second is a retry of a message that may be committed, and is not flushed.
        for _ in 0..2 {
            let status =
                port.send(vec![message("t", "m", "x", |_| ())]).await.unwrap().status.unwrap();
            assert!(status.code() == expected && status.message.contains(text), "{status:?}");
        }
    }
}
