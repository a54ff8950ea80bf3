//! What the console's pages hold. `clients/test_console.py` uses them in a browser.

use std::pin::pin;
use std::time::Duration;

use cluster_tests::grpc::*;
use cluster_tests::http::{exchange, get, secure};
use cluster_tests::queue::subscription;
use cluster_tests::{Cluster, Node};
use futures_util::future::{join_all, try_join_all};
use raftlog_client::{Header, Record};
use raftlog_proto::v1::AppendRequest;
use tokio::net::TcpStream;
use tokio::time::timeout;

/// Far more than an append takes on a busy machine, and far less than the crowd's pages would.
const LONGEST_APPEND: Duration = Duration::from_secs(5);

/// The offsets of the records that a page shows, in its order.
async fn offsets(node: &Node, path: &str) -> Vec<u64> {
    let page = node.http(path).await;
    let number = |article: &str| article.split_once("offset ")?.1.split('<').next()?.parse().ok();
    page.split("<article>").skip(1).map(|article| number(article).unwrap()).collect()
}

async fn answer(node: &Node, path: &str) -> String {
    get(TcpStream::connect(&node.http_address).await.unwrap(), path).await
}

/// Appends 120 records to `t`. Record `n` has the key `n % 40` and the tag `n % 100`.
async fn append_events(cluster: &Cluster) {
    let event = |number| format!("{{\"key\": {}, \"tag\": {}}}\n", number % 40, number % 100);
    let events = String::from_iter((0..120).map(event));
    cluster.run("append t --key-field key --tag-field tag", events).await.ok();
}

async fn assert_refused(node: &Node, path: &str, status: u16, says: &str) {
    let answer = answer(node, path).await;
    assert!(answer.starts_with(&format!("HTTP/1.0 {status}")) && answer.contains(says), "{answer}");
}

#[tokio::test]
async fn every_search_finds_its_records_on_a_follower_after_a_failover() {
    let mut cluster = Cluster::of(3).start().await;
    append_events(&cluster).await;
    let old_leader = cluster.leader().await;
    cluster.nodes[old_leader].kill();
    cluster.run("append t", "later").await.ok();
    let leader = cluster.leader().await;
    let node = &cluster.nodes[3 - old_leader - leader];

    assert_eq!(offsets(node, "/topics/t").await, Vec::from_iter((71..=120).rev()));
    assert_eq!(offsets(node, "/topics/t?offset=10&key=&tag=").await, Vec::from_iter(10..60));
    assert_eq!(offsets(node, "/topics/t?key=7").await, [87, 47, 7]);
    assert_eq!(offsets(node, "/topics/t?tag=7").await, [7, 107]);
    assert_eq!(offsets(node, "/topics/t?key=7&tag=47").await, [47]);
    let last_ms = node.records("t").await[120].timestamp_ms as u64;
    let time =
        humantime::format_rfc3339_millis(std::time::UNIX_EPOCH + Duration::from_millis(last_ms));
    assert_eq!(offsets(node, &format!("/topics/t?since={time}")).await, [120]);
    assert!(node.http("/topics").await.contains("<td>121</td>"));
}

#[tokio::test]
async fn an_erased_record_is_shown_on_no_page() {
    let cluster = Cluster::of(1).start().await;
    let node = &cluster.nodes[0];
    append_events(&cluster).await;
    cluster.run("topic erase t --key 7 --yes", "").await.ok();
    assert_eq!(offsets(node, "/topics/t?key=7").await, Vec::<u64>::new());
    assert_refused(node, "/record?topic=t&offset=7", 404, "has been erased").await;
}

#[tokio::test]
async fn a_bad_search_is_answered_with_its_mistake() {
    let cluster = Cluster::of(1).start().await;
    append_events(&cluster).await;
    for (path, status, says) in [
        ("/topics/t?offset=x", 400, "whole number"),
        ("/topics/t?since=01/02/2026", 400, "ambiguous"),
        ("/topics/t?partition=18446744073709551615", 400, "below 1"),
        ("/topics/tt", 404, "Did you mean"),
    ] {
        assert_refused(&cluster.nodes[0], path, status, says).await;
    }
}

#[tokio::test]
async fn huge_binary_and_deeply_nested_records_leave_a_page_small() {
    let cluster = Cluster::of(1).start().await;
    let node = &cluster.nodes[0];
    let headers = vec![Header { name: "h".into(), value: "".into() }; 5000];
    for record in [
        record(vec![b'<'; 4 << 20]),
        record(vec![0xff; 4 << 20]),
        record("[".repeat(100_000) + &"]".repeat(100_000)),
        Record { headers, key: vec![0; 1024].into(), ..record(r#"{"n":1.10}"#) },
    ] {
        append(&connect(node), AppendRequest { records: vec![record], ..batch("t", "") })
            .await
            .unwrap();
    }
    let page = node.http("/topics/t").await;
    assert!(page.len() < 32 << 10, "{}", page.len());
    assert_eq!(offsets(node, "/topics/t").await, [3, 2, 1, 0]);
    assert!(page.contains("ff ff ff") && page.contains("{\n  &quot;n&quot;: 1.10\n}"), "{page}");
    assert!(node.http("/record?topic=t&offset=0").await.len() < 2 << 20);
}

#[tokio::test]
async fn a_large_topics_size_is_estimated_closely() {
    let cluster = Cluster::of(1).start().await;
    cluster.run("bench --topic t --writers 4 --batch 10 --size 100 --records 20000", "").await.ok();
    let described = cluster.run("topic describe t --json", "").await.json();
    let exact_mib = described["partitions"][0]["bytes"].as_f64().unwrap() / f64::from(1 << 20);
    let page = cluster.nodes[0].http("/topics").await;
    assert!(page.contains(&format!("<td>20,000</td><td>about {exact_mib:.1} MiB</td>")), "{page}");
}

#[tokio::test]
async fn an_open_node_on_loopback_shows_no_records_under_another_sites_name() {
    let cluster = Cluster::of(1).start().await;
    for (host, status) in [("localhost:1", 200), ("[::1]:1", 200), ("example.com", 403)] {
        let answer =
            answer(&cluster.nodes[0], &format!("/topics HTTP/1.0\r\nhost: {host}\r\nx:")).await;
        assert!(answer.starts_with(&format!("HTTP/1.0 {status}")), "{answer}");
    }
}

async fn exchange_securely(cluster: &Cluster, request: &[u8]) -> String {
    let stream = TcpStream::connect(&cluster.nodes[0].http_address).await.unwrap();
    exchange(secure(stream, &cluster.secret("ca.pem")).await, request).await
}

/// Starts a secured cluster, and returns it with its admin's cookie, as `NAME=VALUE`.
async fn signed_in() -> (Cluster, String) {
    let mut cluster = Cluster::of(1).build();
    cluster.secure().await;
    cluster.start_all().await;
    let form = format!("token={}", std::fs::read_to_string(cluster.secret("admin.token")).unwrap());
    let request = format!(
        "POST /sign-in HTTP/1.0\r\ncontent-type: application/x-www-form-urlencoded\r\n\
         content-length: {}\r\n\r\n{form}",
        form.len()
    );
    let answer = exchange_securely(&cluster, request.as_bytes()).await;
    let cookie = answer.split_once("set-cookie: ").unwrap().1.split(';').next().unwrap();
    (cluster, cookie.to_owned())
}

#[tokio::test]
async fn no_other_cookie_on_the_host_breaks_a_session() {
    let (cluster, own) = signed_in().await;
    let (_, of_another_cluster) = signed_in().await;
    let (name, _) = own.split_once('=').unwrap();
    let (other_name, other_value) = of_another_cluster.split_once('=').unwrap();
    assert_ne!(name, other_name, "a browser would keep only one of them");

    let is_let_in = async |cookies: &[u8]| {
        let request = [b"GET /topics HTTP/1.0\r\ncookie: ", cookies, b"\r\n\r\n"].concat();
        exchange_securely(&cluster, &request).await.starts_with("HTTP/1.0 200")
    };
    for foreign in [
        "city=Zürich".as_bytes(),
        b"latin1=\xfc",
        of_another_cluster.as_bytes(),
        format!("{name}={other_value}").as_bytes(),
        format!("large={}", "x".repeat(50_000)).as_bytes(),
    ] {
        assert!(!is_let_in(foreign).await);
        assert!(is_let_in(&[foreign, b"; ", own.as_bytes()].concat()).await);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn appends_go_on_while_a_crowd_looks_at_many_subscriptions() {
    let cluster = Cluster::of(1).start().await;
    let client = cluster.client();
    let put = |number| {
        client.put_subscription(subscription(move |made| made.name = format!("s{number}")))
    };
    try_join_all((0..500).map(put)).await.unwrap();
    cluster.run("topic create t --partitions 1000", "").await.ok();
    let node = &cluster.nodes[0];
    let log = connect(node);

    let paths = ["/", "/", "/", "/metrics"].into_iter().cycle().take(100);
    let looks = paths.chain(["/topics", "/groups", "/subscriptions"]).map(|path| node.http(path));
    let mut looking = pin!(join_all(looks));
    let appending = async {
        loop {
            let appended = timeout(LONGEST_APPEND, append(&log, batch("other", "x"))).await;
            appended.expect("no append waits for the pages").unwrap();
        }
    };
    let pages = tokio::select! {
        pages = &mut looking => pages,
        never = appending => never,
    };
    assert!(pages[0].contains("healthy") && pages[3].contains("subscription=\"s499\""));
}
