//! `raftlog append`: its formats, and loads that resume.

use std::io::Write;

use cluster_tests::grpc::*;
use cluster_tests::{Cluster, Process, wait_until};
use raftlog_client::{Header, Record};
use raftlog_proto::v1::AppendRequest;

use crate::numbers;

async fn wait_for_end(cluster: &Cluster, end: u64) {
    wait_until("records", async || {
        cluster.client().describe_topic("t").await.is_ok_and(|topic| topic.end_offset == end)
    })
    .await;
}

#[tokio::test]
async fn a_named_load_resumes_only_its_own_input() {
    let cluster = Cluster::of(3).start().await;
    let mut killed = Process::spawn(&mut cluster.command("append t --producer p"));
    let mut pipe = killed.take_stdin();
    // Each line goes in at once, though the pipe stays open and a blank line follows.
    for (lines, end) in [("0\r\n\r\n".to_owned(), 1), (numbers(1..3000), 3000)] {
        pipe.write_all(lines.as_bytes()).unwrap();
        wait_for_end(&cluster, end).await;
    }
    killed.kill();

    let load = async |input: String| cluster.run("append t --producer p", input).await;
    load(numbers(1..5000)).await.assert_failed(1, "they differ");
    load(numbers(0..2999)).await.assert_failed(1, "this input has only 2999");
    for (skipped, appended) in [
        ("3000 records", "2000 records to t at offsets 3000 to 4999"),
        ("5000 records", "0 records"),
    ] {
        let said = load(numbers(0..5000)).await.stderr;
        assert!(
            said.contains(&format!("skipped {skipped}"))
                && said.contains(&format!("appended {appended}")),
            "{said}"
        );
    }
    assert_eq!(cluster.run("read t", "").await.ok(), numbers(0..5000));
}

#[tokio::test]
async fn a_load_that_an_earlier_runs_late_batch_overtakes_still_ends_whole() {
    let cluster = Cluster::of(1).start().await;
    let mut load = Process::spawn(&mut cluster.command("append t --producer p"));
    let mut pipe = load.take_stdin();
    pipe.write_all(b"0\n").unwrap();
    wait_for_end(&cluster, 1).await;
    append(&connect(&cluster.nodes[0]), produced("p", 1, batch("t", "1 2"))).await.unwrap();
    pipe.write_all(numbers(1..5).as_bytes()).unwrap();
    drop(pipe);
    assert!(load.finish().await.stderr.contains("skipped 2 records"));
    assert_eq!(cluster.run("read t", "").await.ok(), numbers(0..5));
}

const JSON_LINES: [&str; 2] =
    [r#"{"id": 7, "of": {"kind": "a"}}"#, r#"{"id": "x", "of": {"kind": "b"}}"#];
const APPEND_JSON: &str = "append t --key-field id --tag-field of.kind";

#[tokio::test]
async fn the_fields_of_a_json_line_give_its_key_and_its_tag() {
    let cluster = Cluster::of(1).start().await;
    cluster.run(APPEND_JSON, JSON_LINES.join("\n")).await.ok();
    assert_eq!(cluster.run("find t 7", "").await.ok().trim(), JSON_LINES[0]);
    assert_eq!(cluster.run("read t --tag b", "").await.ok().trim(), JSON_LINES[1]);
}

#[tokio::test]
async fn a_bad_json_line_is_reported_with_what_went_in_before_it() {
    let cluster = Cluster::of(1).start().await;
    let load = cluster.run(APPEND_JSON, JSON_LINES.join("\n") + "\n{oops\n{}").await;
    load.assert_failed(
        1,
        "stopped after appending 2 records: line 3: it is not one whole JSON value",
    );
    assert_eq!(cluster.run("read t", "").await.ok().trim(), JSON_LINES.join("\n"));
}

#[tokio::test]
async fn read_piped_into_append_copies_every_part_of_a_record() {
    let cluster = Cluster::of(1).start().await;
    let header =
        |name: &str, value: &'static [u8]| Header { name: name.into(), value: value.into() };
    let headers = vec![header("h", b"\xff"), header("h", b"again"), header("", b"")];
    let odd = Record {
        value: b"\xff\r\n"[..].into(),
        key: b"\x80"[..].into(),
        tag: "é\n".into(),
        headers,
    };
    let records = vec![odd, Record::default(), record(vec![0; 4 << 20])];
    append(
        &connect(&cluster.nodes[0]),
        AppendRequest { records: records.clone(), ..batch("t", "") },
    )
    .await
    .unwrap();
    let spelled = cluster.run("read t --format records", "").await.ok();
    cluster.run("append copy --format records", spelled).await.ok();
    assert!(
        cluster.nodes[0]
            .records("copy")
            .await
            .into_iter()
            .map(|stored| stored.record.unwrap())
            .eq(records)
    );
}

/// Writes `a.csv` and `b.csv`, and returns their paths.
fn two_csv_files(cluster: &Cluster, second: &str) -> [String; 2] {
    [("a.csv", "id;n\r\n1;x"), ("b.csv", second)].map(|(name, text)| {
        let path = cluster.root.path().join(name);
        std::fs::write(&path, text).unwrap();
        path.display().to_string()
    })
}

const APPEND_CSV: &str = "append t --format csv --key-field id";

#[tokio::test]
async fn several_files_go_in_in_order_each_under_its_own_header() {
    let cluster = Cluster::of(1).start().await;
    let [first, second] = two_csv_files(&cluster, "Sales\nn\tID\ny\t2\n");
    let load = cluster.run(&format!("{APPEND_CSV} {first} {second}"), "").await;
    assert!(load.stderr.contains("b.csv: skipped line 1, which is above"), "{load:?}");
    assert_eq!(
        cluster.run("read t", "").await.ok(),
        "{\"id\":\"1\",\"n\":\"x\"}\n{\"n\":\"y\",\"ID\":\"2\"}\n"
    );
    assert_eq!(cluster.run("find t 2", "").await.ok(), "{\"n\":\"y\",\"ID\":\"2\"}\n");
}

#[tokio::test]
async fn an_error_in_one_of_several_files_names_that_file() {
    let cluster = Cluster::of(1).start().await;
    let [good, bad] = two_csv_files(&cluster, "Sales\nn\tID\ny\t2\nz\n");
    for (second, expected) in [("absent", "cannot open absent"), (&bad, "b.csv: line")] {
        cluster.run(&format!("{APPEND_CSV} {good} {second}"), "").await.assert_failed(1, expected);
    }
}

#[tokio::test]
async fn a_growing_input_leaves_its_half_line_for_the_next_run() {
    let cluster = Cluster::of(1).start().await;
    let said = cluster.run("append t --growing --producer p", "one\ntw").await.stderr;
    assert!(said.contains("left line 2 for the next run"), "{said}");
    cluster.run("append t --growing --producer p", "one\ntwo\nthr").await.ok();
    assert_eq!(cluster.run("read t", "").await.ok(), "one\ntwo\n");
}

#[tokio::test]
async fn an_unknown_name_is_answered_with_the_nearest() {
    let cluster = Cluster::of(1).start().await;
    for command in
        ["append orders", "read orders --group billing", "subscription create orders mailer"]
    {
        cluster.run(command, "x").await.ok();
    }
    for (command, meant) in [
        ("read ordres", "orders"),
        ("find Orders k", "orders"),
        ("topic describe order", "orders"),
        ("subscription describe orders mailr", "mailer"),
        ("subscription describe ordres mailer", "orders"),
        ("group delete biling --yes", "billing"),
    ] {
        cluster.run(command, "").await.assert_failed(1, &format!("Did you mean {meant:?}?"));
    }
    for command in ["read ordres --follow", "work ordres mailer -- cat"] {
        let waiting = Process::spawn(&mut cluster.command(command));
        wait_until(command, async || waiting.stderr().contains("Did you mean \"orders\"?")).await;
    }
}
