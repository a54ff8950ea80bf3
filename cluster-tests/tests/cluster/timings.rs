//! Every append is answered, and says where its time went: to its caller, in metrics and in logs.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use cluster_tests::grpc::*;
use cluster_tests::{Cluster, Node, Process, wait_until};
use raftlog_proto::v1::Timings;

const STAGES: [&str; 5] = ["queue", "page_cache", "flush", "quorum", "apply"];

/// Keeps every core busy until it is dropped.
struct Contention(Arc<AtomicBool>);

impl Contention {
    fn start() -> Self {
        let running = Arc::new(AtomicBool::new(true));
        for _ in 0..std::thread::available_parallelism().unwrap().get() {
            let running = running.clone();
            std::thread::spawn(move || {
                while running.load(Ordering::Relaxed) {
                    std::hint::spin_loop()
                }
            });
        }
        Self(running)
    }
}

impl Drop for Contention {
    fn drop(&mut self) {
        self.0.store(false, Ordering::Relaxed);
    }
}

#[tokio::test]
async fn thousands_of_lone_appends_on_busy_cores_are_each_answered_with_no_later_traffic() {
    // With such timeouts no timer can rescue an append whose wake-up was lost: it would hang.
    let timeouts =
        ["page_cache", "flush", "quorum", "apply"].map(|stage| format!("timeouts.{stage}=1h"));
    let cluster = timeouts.iter().fold(Cluster::of(3), |all, one| all.set(one)).start().await;
    let log = connect(&cluster.nodes[cluster.leader().await]);
    let _contention = Contention::start();
    for offset in 0..2000 {
        let sent = Instant::now();
        let answer =
            tokio::time::timeout(cluster_tests::TEST_TIMEOUT, append(&log, batch("t", "x"))).await;
        let answer =
            answer.unwrap_or_else(|_| panic!("append {offset} was never answered")).unwrap();
        let Timings { queue_us, page_cache_us, flush_us, quorum_us, apply_us } =
            answer.timings.unwrap();
        let total_us = queue_us + page_cache_us + flush_us + quorum_us + apply_us;
        assert!(u128::from(total_us) <= sent.elapsed().as_micros(), "the stages overlap");
        assert_eq!(answer.first_offset, Some(offset));
    }
}

#[tokio::test]
async fn the_metrics_count_what_happened() {
    let cluster = Cluster::of(2).start().await;
    let node = &cluster.nodes[cluster.leader().await];
    for _ in 0..7 {
        append(&connect(node), batch("t", "x")).await.unwrap();
    }
    append(&connect(node), batch("t", "")).await.unwrap_err();

    for stage in STAGES {
        let series = format!(r#"raftlog_append_stage_seconds_count{{stage="{stage}"}}"#);
        assert_eq!(node.metric(&series).await, Some(7.0));
    }
    for (series, expected) in [
        (r#"raftlog_refusals_total{reason="INVALID_REQUEST"}"#, 1.0),
        (r#"raftlog_refusals_total{reason="FLUSH_TIMEOUT"}"#, 0.0),
        ("raftlog_oldest_unanswered_append_seconds", 0.0),
        ("raftlog_is_leader", 1.0),
    ] {
        assert_eq!(node.metric(series).await, Some(expected), "{series}");
    }
    for (series, at_least) in [
        ("raftlog_flush_group_entries_sum", 7.0),
        ("raftlog_flush_duration_seconds_count", 7.0),
        ("raftlog_elections_total", 1.0),
        ("raftlog_disk_free_bytes", 1.0),
    ] {
        assert!(node.metric(series).await >= Some(at_least), "{series}");
    }
}

#[tokio::test]
async fn a_followers_lag_is_a_metric_whatever_characters_its_name_has() {
    let mut cluster = Cluster::of(3).build();
    for node in &mut cluster.nodes {
        node.name = node.name.replace('n', "\"n\\");
        node.founders = node.founders.replace('n', "\"n\\");
    }
    cluster.start_all().await;
    let leader = cluster.leader().await;
    let absent = cluster.others(leader)[0];
    cluster.nodes[absent].kill();
    let node = &cluster.nodes[leader];
    for _ in 0..7 {
        append(&connect(node), batch("t", "x")).await.unwrap();
    }
    let lag = format!(r#"raftlog_follower_lag_entries{{follower="\"n\\{}"}}"#, absent + 1);
    assert!(node.metric(&lag).await >= Some(7.0));
}

#[tokio::test]
async fn the_page_faults_in_the_metrics_are_the_kernels_own_counts() {
    let mut cluster = Cluster::of(1).start().await;
    let path = format!("/proc/{}/stat", cluster.nodes[0].process().id());
    // Counted from the state, which follows the program's name.
    for (kind, field) in [("minor", 7), ("major", 9)] {
        let kernels = || -> u64 {
            let stat = std::fs::read_to_string(&path).unwrap();
            stat.rsplit_once(") ").unwrap().1.split(' ').nth(field).unwrap().parse().unwrap()
        };
        let before = kernels();
        let reported = cluster.nodes[0].count(&format!("process_{kind}_page_faults")).await;
        assert!((before..=kernels()).contains(&reported), "{kind}");
    }
}

#[tokio::test]
async fn the_age_of_an_append_that_waits_is_a_metric() {
    let mut cluster = Cluster::of(3).set("timeouts.quorum=1m").start().await;
    let leader = cluster.leader().await;
    let (requests, _answers) = append_stream(&connect(&cluster.nodes[leader])).await;
    cluster.others(leader).iter().for_each(|&node| cluster.nodes[node].pause());
    requests.send(batch("t", "x")).await.unwrap();
    let age =
        async || cluster.nodes[leader].metric("raftlog_oldest_unanswered_append_seconds").await;
    wait_until("the append to age", async || age().await > Some(0.2)).await;
}

/// A node that has taken 50 appends to a topic with an odd name, each of which counts as slow.
/// Also returns how long the appends took.
async fn after_slow_appends() -> (Cluster, Duration) {
    let builder = Cluster::of(1).set("log.summary_interval=200ms").set("timeouts.slow_append=1us");
    let cluster = builder.start().await;
    let began = Instant::now();
    for _ in 0..50 {
        append(&connect(&cluster.nodes[0]), batch("a\" slowest=\u{2028}", "x")).await.unwrap();
    }
    (cluster, began.elapsed())
}

/// Waits until the summaries in the node's log have counted all 50 appends in each stage.
async fn summarized_log(node: &Node) -> String {
    for stage in STAGES {
        wait_until("the summary", async || {
            let log = node.log();
            let lines = log.lines().filter(|line| line.contains(&format!("stage={stage} ")));
            let buckets = lines.flat_map(|line| line.split("]:").skip(1));
            let counts =
                buckets.map(|rest| rest.split(' ').next().unwrap().parse::<u64>().unwrap());
            counts.sum::<u64>() == 50
        })
        .await;
    }
    node.log()
}

fn slow_append_warnings(log: &str) -> Vec<&str> {
    log.lines().filter(|line| line.contains("slow append")).collect()
}

#[tokio::test]
async fn the_log_sums_up_each_stage_of_just_the_intervals_that_had_appends() {
    let (cluster, _) = after_slow_appends().await;
    let log = summarized_log(&cluster.nodes[0]).await;
    assert!(!log.contains("appends=0"), "a quiet interval was logged");
}

#[tokio::test]
async fn slow_appends_get_at_most_one_warning_a_second() {
    let (cluster, took) = after_slow_appends().await;
    let log = summarized_log(&cluster.nodes[0]).await;
    let warnings = slow_append_warnings(&log);
    assert!((1..=took.as_secs() as usize + 1).contains(&warnings.len()), "{warnings:#?}");
}

#[tokio::test]
async fn the_warning_of_a_slow_append_has_its_quoted_topic_and_its_page_faults() {
    let (cluster, _) = after_slow_appends().await;
    cluster.nodes[0].expect_warning(" major_faults=").await;
    let log = cluster.nodes[0].log();
    let warning = slow_append_warnings(&log)[0];
    assert!(warning.contains(r#" topic="a\" slowest=\u{2028}" "#), "{warning}");
    assert!(warning.contains(" minor_faults=") && warning.contains(" major_faults="));
}

#[tokio::test]
async fn the_status_has_the_percentiles_of_each_stage() {
    let cluster = Cluster::of(2).start().await;
    let leader = cluster.leader().await;
    cluster.run("bench --writers 2 --records 30", "").await.ok();
    let status = cluster.run("status --json", "").await.json();
    let row = &status["nodes"][leader];
    assert_eq!(row["appends"], 30);
    let p50 = |stage: &str| row["stages"][stage]["p50_ms"].as_f64().unwrap();
    assert!(p50("flush") > 0.0 && STAGES.iter().all(|stage| p50(stage) <= p50("total")), "{row}");
}

#[tokio::test]
async fn a_watched_status_follows_the_cluster_until_no_node_is_left() {
    let mut cluster = Cluster::of(3).start().await;
    let leader = cluster.leader().await;
    cluster.run("bench --writers 2 --records 30", "").await.ok();
    let watch = Process::spawn(&mut cluster.command("status --watch"));
    wait_until("a first view", async || watch.stdout().contains("30 appends lately")).await;
    let follower = cluster.others(leader)[0];
    cluster.nodes[follower].kill();
    let expected = format!("{} is unreachable", cluster.nodes[follower].name);
    wait_until(&expected, async || watch.stdout().contains(&expected)).await;
    assert!(cluster.nodes[leader].http("/").await.contains(&expected));
    cluster.kill_all();
    wait_until("the watch to say so", async || watch.stdout().contains("down: no node answers"))
        .await;
}
