//! The client commands and `dev`, as someone at a shell meets them.

use std::io::{Read, Write};
use std::process::Stdio;

use cluster_tests::{Cluster, Process, raftlog, run, wait_for, wait_until};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;

/// The topic `t` has the records `a`, `b` and `c`.
async fn with_three_records() -> Cluster {
    let cluster = Cluster::of(1).start().await;
    cluster.run("append t", "a\r\n\r\nb\nc").await.ok();
    cluster
}

#[tokio::test]
async fn append_reports_what_went_in_on_standard_error() {
    let cluster = Cluster::of(1).start().await;
    let appended = cluster.run("append t", "a\r\n\r\nb\nc").await;
    assert_eq!(appended.ok(), "");
    assert!(
        appended.stderr.starts_with("appended 3 records to t at offsets 0 to 2 in "),
        "{appended:?}"
    );
    assert!(appended.stderr.ends_with("skipped 1 blank line\n"), "{appended:?}");
}

#[tokio::test]
async fn append_names_a_file_that_it_cannot_open() {
    let cluster = Cluster::of(1).start().await;
    cluster.run("append t no/such/file", "").await.assert_failed(1, "cannot open no/such/file");
}

#[tokio::test]
async fn read_gives_back_the_lines_that_it_is_asked_for() {
    let cluster = with_three_records().await;
    assert_eq!(cluster.run("read t", "").await.ok(), "a\nb\nc\n");
    assert_eq!(cluster.run("read t --from 1 --count 1 --local", "").await.ok(), "b\n");
    assert_eq!(cluster.run("read t --count 0", "").await.ok(), "");
    assert_eq!(cluster.run("read t --from 3", "").await.ok(), "");
}

#[tokio::test]
async fn a_read_of_what_does_not_exist_says_what_is_missing() {
    let cluster = with_three_records().await;
    cluster.run("read t --from 4", "").await.assert_failed(1, "its end at 3");
    cluster.run("read nothing", "").await.assert_failed(1, "there is no topic \"nothing\"");
}

#[tokio::test]
async fn topics_lists_each_topics_range() {
    let cluster = with_three_records().await;
    let topics = json!([{ "name": "t", "first_offset": 0, "end_offset": 3 }]);
    assert_eq!(cluster.run("topics --json", "").await.json(), topics);
}

#[tokio::test]
async fn the_records_format_shows_every_part_exactly() {
    let cluster = Cluster::of(1).start().await;
    cluster.run("append t --format whole --key k --tag g --header a=b=c", b"\xff\n").await.ok();
    let mut record = cluster.run("read t --format records", "").await.json();
    assert!(record["timestamp_ms"].take().as_i64().unwrap() > 1_700_000_000_000);
    let expected = json!({
        "offset": 0, "timestamp_ms": null, "key": "k", "tag": "g",
        "headers": [{ "name": "a", "value": "b=c" }], "value_base64": "/wo=",
    });
    assert_eq!(record, expected);
}

#[tokio::test]
async fn a_line_past_the_limit_stops_an_append_which_says_how_much_went_in() {
    let cluster = Cluster::of(1).start().await;
    let input = format!("a\nb\n{}\nc\n", "x".repeat((4 << 20) + 1));
    let appended = cluster.run("append t", input).await;
    appended.assert_failed(1, "stopped after appending 2 records: line 3 is too large");
    assert_eq!(cluster.run("read t", "").await.ok(), "a\nb\n");
}

#[tokio::test]
async fn a_line_from_an_open_pipe_reaches_a_following_reader() {
    let cluster = Cluster::of(1).start().await;
    let mut reader = Process::spawn(&mut cluster.command("read t --follow --count 2"));
    let mut writer = Process::spawn(&mut cluster.command("append t"));
    let mut pipe = writer.take_stdin();
    pipe.write_all(b"a\n").unwrap();
    wait_until("the first line", async || reader.stdout() == "a\n").await;
    pipe.write_all(b"b\n").unwrap();
    assert_eq!(reader.finish().await.ok(), "a\nb\n");
}

#[tokio::test]
async fn an_interrupted_append_says_that_more_may_have_gone_in() {
    let cluster = Cluster::of(1).start().await;
    let mut writer = Process::spawn(&mut cluster.command("append t"));
    let mut pipe = writer.take_stdin();
    pipe.write_all(b"a\n").unwrap();
    cluster.nodes[0].local_records("t", 1).await;
    writer.signal(Signal::INT);
    writer.finish().await.assert_failed(1, "may have gone in too: interrupted");
}

#[tokio::test]
async fn a_closed_pipe_ends_a_read_quietly() {
    let cluster = Cluster::of(1).start().await;
    cluster.run("append t", "0123456789\n".repeat(100_000)).await.ok();
    let mut command = cluster.command("read t");
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    child.stdout.take().unwrap().read_exact(&mut [0; 5]).unwrap();
    let output = child.wait_with_output().unwrap();
    assert_eq!((output.status.code(), output.stderr), (Some(0), vec![]));
}

#[tokio::test]
async fn a_long_append_shows_progress_on_a_terminal() {
    use rustix::pty::{OpenptFlags, grantpt, openpt, ptsname, unlockpt};
    let cluster = Cluster::of(1).start().await;
    let screen = openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap();
    grantpt(&screen).and_then(|()| unlockpt(&screen)).unwrap();
    let path = ptsname(&screen, Vec::new()).unwrap().into_string().unwrap();
    let terminal = std::fs::File::options().write(true).open(path).unwrap();
    let mut command = cluster.command("append t");
    let mut child =
        command.env("TERM", "xterm").stdin(Stdio::piped()).stderr(terminal).spawn().unwrap();
    child.stdin.as_mut().unwrap().write_all(b"a\nb\n").unwrap();

    let is_nonblocking = true;
    rustix::io::ioctl_fionbio(&screen, is_nonblocking).unwrap();
    let mut screen = std::fs::File::from(screen);
    let mut shown = Vec::new();
    wait_until("progress", async || {
        screen.read_to_end(&mut shown).unwrap_err();
        String::from_utf8_lossy(&shown).contains("2 records acknowledged")
    })
    .await;
    assert!(child.wait().unwrap().success());
}

#[tokio::test]
async fn status_shows_who_is_down() {
    let mut cluster = Cluster::of(3).start().await;
    let leader = cluster.leader().await;
    let followers = cluster.others(leader);
    cluster.nodes[followers[0]].pause();
    let finished = cluster.run("status --json", "").await;
    finished.ok();
    let status = finished.json();
    assert_eq!(status["leader"], cluster.nodes[leader].name);
    for (node, role) in
        [(leader, "leader"), (followers[0], "unreachable"), (followers[1], "follower")]
    {
        let row = &status["nodes"][node];
        assert_eq!(
            (&row["role"], &row["address"]),
            (&role.into(), &cluster.nodes[node].address.as_str().into())
        );
        for field in ["written_index", "flushed_index", "committed_index", "applied_index", "lag"] {
            assert_eq!(row[field].is_u64(), role != "unreachable", "{field} in {row}");
        }
    }
}

#[tokio::test]
async fn without_a_quorum_each_command_fails_with_the_cause() {
    let mut cluster = Cluster::of(3).start().await;
    let leader = cluster.leader().await;
    let followers = cluster.others(leader);
    cluster.nodes[followers[0]].pause();
    cluster.nodes[followers[1]].kill();
    cluster.run("status", "").await.assert_failed(1, "no leader has a quorum: 1 of 3 nodes answer");
    cluster.nodes[followers[0]].kill();
    let unsure = cluster.run("--timeout 2s append t", "x").await;
    unsure.assert_failed(1, "QUORUM_TIMEOUT");
    unsure.assert_failed(1, "0 records, and the next ones may have gone in too");
    cluster
        .run("read t --timeout 4s", "")
        .await
        .assert_failed(1, "no leader is in touch with a majority");
}

#[tokio::test]
async fn a_command_that_reaches_no_node_asks_about_the_port() {
    let cluster = Cluster::of(1).build();
    cluster
        .run("topics --timeout 200ms", "")
        .await
        .assert_failed(1, "Is a node's client port there?");
}

#[tokio::test]
async fn bench_appends_as_many_records_as_it_reports() {
    let cluster = Cluster::of(1).start().await;
    let report =
        cluster.run("bench --writers 3 --batch 7 --size 10 --records 100 --json", "").await.json();
    assert_eq!((&report["records"], &report["errors"]), (&100.into(), &0.into()));
    for figure in ["records_per_s", "mb_per_s", "p50_ms", "p99_ms", "p999_ms"] {
        assert!(report[figure].is_f64(), "{figure} in {report}");
    }
    assert!(report["stages"]["flush"]["p50_ms"].as_f64().unwrap() > 0.0);
    assert_eq!(cluster.client().describe_topic("bench").await.unwrap().end_offset, 100);
}

#[tokio::test]
async fn bench_charts_the_latency_at_each_rate_until_one_is_too_high() {
    let cluster = Cluster::of(1).start().await;
    let words = "bench --rates 10000000,1,9000000 --seconds 1 --size 1 --chart c.svg --json";
    let finished = run(cluster.command(words).current_dir(cluster.root.path()), b"").await;
    let points = finished.json()["points"].as_array().unwrap().clone();
    assert_eq!(points[0]["offered_per_s"], 1);
    assert!(points.iter().all(|point| point["offered_per_s"] != 10_000_000), "{points:?}");
    assert!(points.iter().all(|point| point["p50_ms"].as_f64() <= point["p999_ms"].as_f64()));
    let chart = std::fs::read_to_string(cluster.root.path().join("c.svg")).unwrap();
    assert!(chart.contains("raftlog p99.9"));
}

#[tokio::test]
async fn bench_names_a_chart_that_it_cannot_write() {
    let cluster = Cluster::of(1).start().await;
    cluster.run("bench --rates 1 --chart no/c.svg", "").await.assert_failed(1, "no/c.svg");
}

#[tokio::test]
async fn a_bench_that_fails_leaves_the_earlier_chart_as_it_was() {
    let cluster = Cluster::of(1).start().await;
    let chart = "an earlier chart";
    std::fs::write(cluster.root.path().join("c.svg"), chart).unwrap();

    let mut refused = cluster.command("bench --rates 1 --chart c.svg --topic a\tb");
    assert_ne!(run(refused.current_dir(cluster.root.path()), b"").await.code, Some(0));
    assert_eq!(std::fs::read_to_string(cluster.root.path().join("c.svg")).unwrap(), chart);
}

#[tokio::test]
async fn dev_keeps_its_records_through_a_killed_leader_and_a_new_start() {
    let root = tempfile::tempdir().unwrap();
    let is_free = |port| std::net::TcpListener::bind(("127.0.0.1", port)).is_ok();
    let mut ports = std::iter::repeat_with(|| rand::random_range(10_000..30_000_u16));
    let port = ports
        .find(|port| [0, 1, 2, 100, 101, 102, 200, 201, 202].iter().all(|gap| is_free(port + gap)));
    let port = port.unwrap();
    let dev = || {
        let mut command = raftlog();
        Process::spawn(command.args(["dev", "--port", &port.to_string(), "--dir"]).arg(root.path()))
    };
    let endpoints =
        (port..port + 3).map(|port| format!("127.0.0.1:{port}")).collect::<Vec<_>>().join(",");
    let read =
        async || run(raftlog().args(["read", "hello", "--endpoints", &endpoints]), b"").await.ok();

    for round in 1..=2 {
        let mut running = dev();
        let banner = wait_for("the banner", async || {
            Some(running.stdout()).filter(|stdout| stdout.contains("Ctrl-C"))
        })
        .await;
        assert!(banner.contains(&format!("at offset {}, and read it back", round - 1)), "{banner}");
        dev().finish().await.assert_failed(1, "cannot listen on");

        let leader = banner.split("kill -9 ").nth(1).unwrap().split(' ').next().unwrap();
        kill_process(Pid::from_raw(leader.parse().unwrap()).unwrap(), Signal::KILL).unwrap();
        assert_eq!(read().await, "hello, raftlog\n".repeat(round));
        wait_until("advice", async || running.stderr().contains("To start it again")).await;
        running.signal(Signal::INT);
        running.finish().await.ok();
    }
}
