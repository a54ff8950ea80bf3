//! A transaction's message stays hidden until it is committed, and is never lost meanwhile.

use cluster_tests::rocketmq::pb::Code;
use cluster_tests::rocketmq::pb::transaction_end::Resolution::{
    Commit, Rollback, TransactionResolutionUnspecified,
};
use cluster_tests::rocketmq::{RocketMq, in_transaction, message, next_check};
use cluster_tests::{Cluster, NO_LIMIT, TEST_TIMEOUT, grpc, wait_until};
use raftlog_client::Start;

use super::{send, start};

/// Opens a transaction for each name, which is its message's id and body, and has the cleaner move
/// their messages. Returns the ids of the transactions.
async fn open_and_clean(cluster: &Cluster, port: &RocketMq, names: &[&'static str]) -> Vec<String> {
    let mut ids = Vec::new();
    for &name in names {
        ids.push(send(port, message("t", name, name, in_transaction)).await.transaction_id);
    }
    cluster.run("clean", "").await.ok();
    ids
}

#[tokio::test]
async fn a_transaction_ends_once_whichever_node_is_asked() {
    let (cluster, ports) = start(3).await;
    let ids = open_and_clean(&cluster, &ports[0], &["committed", "rolled-back", "open"]).await;
    assert_eq!(cluster.nodes[0].records("t").await, []);
    for (node, topic, name, id, resolution, expected) in [
        (1, "t", "committed", &*ids[0], TransactionResolutionUnspecified, Code::Ok),
        (1, "other", "committed", &ids[0], Rollback, Code::InvalidTransactionId),
        (1, "t", "open", &ids[0], Rollback, Code::InvalidTransactionId),
        (1, "t", "committed", "made up", Commit, Code::InvalidTransactionId),
        (1, "t", "committed", &ids[0], Commit, Code::Ok),
        (2, "t", "committed", &ids[0], Commit, Code::Ok),
        (2, "other", "committed", &ids[0], Commit, Code::InvalidTransactionId),
        (2, "t", "committed", &ids[0], Rollback, Code::InvalidTransactionId),
        (2, "t", "rolled-back", &ids[1], Rollback, Code::Ok),
        (0, "t", "rolled-back", &ids[1], Rollback, Code::Ok),
        (0, "t", "rolled-back", &ids[1], Commit, Code::InvalidTransactionId),
    ] {
        assert_eq!(
            ports[node].end(topic, name, id, resolution).await.unwrap(),
            expected,
            "{name} {resolution:?}"
        );
    }
    assert_eq!(grpc::words(&cluster.nodes[0].records("t").await), "committed");
}

/// A node with one transaction that was committed, one that was rolled back, and one that is open.
async fn with_one_transaction_left_open() -> Cluster {
    let (cluster, ports) = start(1).await;
    let ids = open_and_clean(&cluster, &ports[0], &["committed", "rolled-back", "open"]).await;
    ports[0].end("t", "committed", &ids[0], Commit).await.unwrap();
    ports[0].end("t", "rolled-back", &ids[1], Rollback).await.unwrap();
    cluster
}

#[tokio::test]
async fn an_open_transaction_is_shown_by_the_command_and_the_metrics() {
    let cluster = with_one_transaction_left_open().await;
    assert!(cluster.run("delayed list", "").await.ok().contains("when it is committed"));
    assert_eq!(cluster.nodes[0].metric("raftlog_open_transactions").await, Some(1.0));
}

#[tokio::test]
async fn an_open_transaction_outlives_a_cleaning_and_a_restore() {
    let cluster = with_one_transaction_left_open().await;
    let backup = cluster.run("backup -", "").await.stdout;
    let restored = Cluster::of(1).with_rocketmq().restore(&backup).await;
    let port = RocketMq::connect(&restored.nodes[0]);
    let mut stream = port.telemetry(&["t"]).await.unwrap();
    let (name, id) =
        tokio::time::timeout(TEST_TIMEOUT, next_check(&mut stream)).await.unwrap().unwrap();
    assert_eq!(port.end("t", &name, &id, Commit).await.unwrap(), Code::Ok);
    assert_eq!(grpc::words(&restored.nodes[0].records("t").await), "committed open");
}

#[tokio::test]
async fn a_transaction_that_nobody_ends_is_kept_in_a_topic_where_an_erasure_reaches_it() {
    let cluster = Cluster::of(1).with_rocketmq().set("transactions.max_age=1ms").start().await;
    let port = RocketMq::connect(&cluster.nodes[0]);
    let client = cluster.client();
    let held = message("t", "m", "orphan", |system| {
        in_transaction(system);
        system.keys = vec!["ann".into()];
    });
    let id = send(&port, held).await.transaction_id;
    wait_until("the copy", async || client.describe_topic("t%UNRESOLVED").await.is_ok()).await;
    assert_eq!(grpc::words(&cluster.nodes[0].records("t%UNRESOLVED").await), "orphan");
    assert_eq!(port.end("t", "m", &id, Commit).await.unwrap(), Code::InvalidTransactionId);
    client.erase_key("t", "ann").await.unwrap();
    assert_eq!(client.read("t%UNRESOLVED", Start::Oldest, NO_LIMIT).await.unwrap().records, []);
}

/// Each token's name, its rights beyond appending, and the HMAC-SHA1 of `now` under its secret.
const SIGNED_TOKENS: [(&str, &str, &str); 3] = [
    ("sender", "", "f47a42d029e0a0c7cee8f14417d74a5df5dbd474"),
    ("stranger", "", "bd6c3b6df3f30f1b1a4419537542bb703b1228bd"),
    ("reader", "read = ['']", "be8cd519ee2d6a90d5752411324bc6fb284ed0d0"),
];

fn tokens_file(tokens: &[(&str, &str, &str)]) -> String {
    let entry = |(name, rights, _): &(&str, &str, &str)| {
        format!(
            "[[token]]\nname = '{name}'\nsecret = 'the-secret-of-{name}'\nappend = ['']\n{rights}\n"
        )
    };
    tokens.iter().map(entry).collect()
}

#[tokio::test]
async fn a_token_that_only_appends_is_never_shown_anothers_open_transaction() {
    let mut cluster = Cluster::of(1).with_rocketmq().build();
    let file = cluster.root.path().join("tokens.toml");
    std::fs::write(&file, tokens_file(&SIGNED_TOKENS)).unwrap();
    let node = &mut cluster.nodes[0];
    node.settings.push(format!("auth.tokens={}", file.display()));
    node.credentials = node.credentials.clone().with_token("the-secret-of-reader").unwrap();
    cluster.start_all().await;
    let [sender, stranger, reader] = SIGNED_TOKENS.map(|(name, _, signature)| {
        let authorization = format!("MQv2-HMAC-SHA1 Credential={name}, Signature={signature}");
        let headers = vec![("authorization", authorization), ("x-mq-date-time", "now".into())];
        RocketMq { headers, ..RocketMq::connect(&cluster.nodes[0]) }
    });

    let mut strangers_stream = stranger.telemetry(&["t"]).await.unwrap();
    send(&sender, message("t", "senders", "private", in_transaction)).await;
    send(&stranger, message("t", "strangers", "own", in_transaction)).await;
    assert_eq!(next_check(&mut strangers_stream).await.unwrap().0, "strangers");
    let mut readers_stream = reader.telemetry(&["t"]).await.unwrap();
    let shown = async { while next_check(&mut readers_stream).await.unwrap().0 != "senders" {} };
    tokio::time::timeout(TEST_TIMEOUT, shown).await.unwrap();

    std::fs::write(&file, tokens_file(&SIGNED_TOKENS[..1])).unwrap();
    cluster.nodes[0].configure("").await;
    let ended = async {
        while let Some((id, _)) = next_check(&mut strangers_stream).await {
            assert_eq!(id, "strangers");
        }
    };
    tokio::time::timeout(TEST_TIMEOUT, ended).await.unwrap();
}
