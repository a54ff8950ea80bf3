//! On the Kafka port too, a token is held to what it has made, and to the tokens file as it is now.

use std::fs;

use cluster_tests::Cluster;
use cluster_tests::grpc::record;
use cluster_tests::kafka::{Connection, fetch_request, records, text};
use kafka_protocol::messages::SaslHandshakeRequest;
use raftlog_client::Credentials;

const GROUP_AUTHORIZATION_FAILED: i16 = 30;

fn secret_of(name: &str) -> String {
    format!("the-own-secret-of-{name}")
}

/// Each token may append to the topic `t` and read it.
fn write_tokens(cluster: &Cluster, names: &[&str]) -> String {
    let token = |name: &&str| {
        let secret = secret_of(name);
        format!("[[token]]\nname = '{name}'\nsecret = '{secret}'\nappend = ['t']\nread = ['t']\n")
    };
    let path = cluster.root.path().join("tokens.toml");
    fs::write(&path, String::from_iter(names.iter().map(token))).unwrap();
    path.display().to_string()
}

async fn start() -> Cluster {
    let mut cluster = Cluster::of(1).with_kafka().build();
    let path = write_tokens(&cluster, &["team", "stranger"]);
    cluster.nodes[0].settings.push(format!("auth.tokens={path}"));
    cluster.nodes[0].credentials = Credentials::default().with_token(&secret_of("team")).unwrap();
    cluster.start_all().await;
    cluster
}

async fn log_in(cluster: &Cluster, name: &str) -> Connection {
    let mut node = Connection::to(&cluster.nodes[0]).await;
    node.call(0, &SaslHandshakeRequest::default().with_mechanism(text("PLAIN"))).await.unwrap();
    node.send_frame(format!("\0{name}\0{}", secret_of(name)).as_bytes()).await.unwrap();
    node.receive_frame().await.unwrap();
    node.metadata("t").await.unwrap();
    node
}

#[tokio::test]
async fn a_stranger_can_neither_join_a_group_nor_commit_for_it() {
    let cluster = start().await;
    let mut team = log_in(&cluster, "team").await;
    let mut stranger = log_in(&cluster, "stranger").await;
    let no_member = (text(""), -1);
    assert_eq!(team.commit("g", &no_member, "t", 1).await.unwrap(), 0);
    assert_eq!(stranger.commit("g", &no_member, "t", 9).await.unwrap(), GROUP_AUTHORIZATION_FAILED);
    assert_eq!(stranger.join("g", text("")).await.unwrap(), Err(GROUP_AUTHORIZATION_FAILED));
    assert_eq!(team.committed("g", "t").await.unwrap(), Ok(1));
    assert_eq!(stranger.commit("its-own", &no_member, "t", 9).await.unwrap(), 0);
}

#[tokio::test]
async fn a_fetch_that_waits_gets_nothing_once_its_token_is_revoked() {
    let mut cluster = start().await;
    let mut stranger = log_in(&cluster, "stranger").await;
    let waiting = fetch_request("t", &[0]).with_min_bytes(1).with_max_wait_ms(60_000);
    stranger.send(11, &waiting).await.unwrap();
    // A linearizable read on another connection gives the fetch time to begin its wait.
    log_in(&cluster, "team").await.fetch(&fetch_request("t", &[0]).with_max_wait_ms(0)).await;
    write_tokens(&cluster, &["team"]);
    cluster.nodes[0].configure("").await;
    cluster.client().append_if("t", 0, vec![record("private")]).await.unwrap();

    let answer = stranger.receive::<kafka_protocol::messages::FetchRequest>(11).await;
    let topics = answer.into_iter().flat_map(|answer| answer.responses);
    let partitions = topics.flat_map(|topic| topic.partitions);
    assert_eq!(partitions.flat_map(|partition| records(&partition)).count(), 0);
}
