//! On the Kafka port too, a token is held to what it has made, and to the tokens file as it is now.

use std::fs;

use cluster_tests::Cluster;
use cluster_tests::grpc::record;
use cluster_tests::kafka::code::*;
use cluster_tests::kafka::{
    self, Connection, NO_PRODUCER, fetch_request, no_member, records, text,
};
use kafka_protocol::messages::{
    DeleteTopicsRequest, HeartbeatRequest, SaslAuthenticateRequest, SaslHandshakeRequest,
};
use raftlog_client::Credentials;

fn secret_of(name: &str) -> String {
    format!("the-own-secret-of-{name}")
}

/// Each token may append to the topic `t` and read it. Returns the path of the file.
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

fn handshake() -> SaslHandshakeRequest {
    SaslHandshakeRequest::default().with_mechanism(text("PLAIN"))
}

async fn log_in(cluster: &Cluster, name: &str) -> Connection {
    let mut node = Connection::to(&cluster.nodes[0]).await;
    node.call(0, &handshake()).await.unwrap();
    node.send_frame(format!("\0{name}\0{}", secret_of(name)).as_bytes()).await.unwrap();
    node.receive_frame().await.unwrap();
    node.metadata("t").await.unwrap();
    node
}

#[tokio::test]
async fn a_client_that_has_not_logged_in_is_cut_off() {
    let cluster = start().await;
    assert!(Connection::to(&cluster.nodes[0]).await.metadata("t").await.is_err());
}

#[tokio::test]
async fn a_wrong_secret_is_refused_with_the_end_of_its_connection() {
    let cluster = start().await;
    let mut node = Connection::to(&cluster.nodes[0]).await;
    node.call(1, &handshake()).await.unwrap();
    let wrong = SaslAuthenticateRequest::default().with_auth_bytes("\0team\0wrong".into());
    assert_eq!(node.call(1, &wrong).await.unwrap().error_code, SASL_AUTHENTICATION_FAILED);
    assert!(node.is_closed().await);
}

#[tokio::test]
async fn a_secret_logs_in_under_any_user_name() {
    let cluster = start().await;
    let mut node = Connection::to(&cluster.nodes[0]).await;
    node.call(0, &handshake()).await.unwrap();
    node.send_frame(format!("\0anyone\0{}", secret_of("team")).as_bytes()).await.unwrap();
    assert_eq!(node.receive_frame().await.unwrap(), "");
    assert_eq!(node.metadata("t").await.unwrap().topics[0].error_code, NONE);
}

#[tokio::test]
async fn a_client_has_only_the_rights_of_its_token() {
    let mut cluster = start().await;
    // The line adds to the one token of the file.
    let path = write_tokens(&cluster, &["team"]);
    fs::write(&path, fs::read_to_string(&path).unwrap() + "groups = ['g']\n").unwrap();
    cluster.nodes[0].configure("").await;
    let mut node = log_in(&cluster, "team").await;

    let batch = || kafka::batch(NO_PRODUCER, [kafka::record("a")]);
    assert_eq!(node.produce("t", batch()).await, Ok(0));
    assert_eq!(node.produce("other", batch()).await, Err(TOPIC_AUTHORIZATION_FAILED));
    assert_eq!(
        node.fetch(&fetch_request("other", &[0])).await[0].error_code,
        TOPIC_AUTHORIZATION_FAILED
    );
    assert_eq!(node.join("theirs", text("")).await.unwrap(), Err(GROUP_AUTHORIZATION_FAILED));
    assert_eq!(
        node.commit("theirs", &no_member(), "t", 1).await.unwrap(),
        GROUP_AUTHORIZATION_FAILED
    );
    let delete = DeleteTopicsRequest::default().with_topic_names(vec![text("t").into()]);
    assert_eq!(
        node.call(3, &delete).await.unwrap().responses[0].error_code,
        TOPIC_AUTHORIZATION_FAILED
    );
}

#[tokio::test]
async fn a_heartbeat_for_a_missing_group_does_not_make_its_token_the_owner() {
    let cluster = start().await;
    let heartbeat =
        HeartbeatRequest::default().with_group_id(text("g").into()).with_member_id(text("gone"));
    let answer = log_in(&cluster, "stranger").await.call(1, &heartbeat).await.unwrap();
    assert_eq!(answer.error_code, UNKNOWN_MEMBER_ID);

    let joined = log_in(&cluster, "team").await.join("g", text("")).await.unwrap();
    assert_eq!(joined.map(drop), Ok(()));
}

#[tokio::test]
async fn a_connection_ends_with_its_token() {
    let mut cluster = start().await;
    let mut node = log_in(&cluster, "stranger").await;
    let path = cluster.root.path().join("tokens.toml");
    let tokens = fs::read_to_string(&path).unwrap();
    fs::write(path, tokens.replace(&secret_of("stranger"), "another-secret-altogether")).unwrap();
    cluster.nodes[0].configure("").await;
    assert!(node.metadata("t").await.is_err());
}

#[tokio::test]
async fn a_stranger_can_neither_join_a_group_nor_commit_for_it() {
    let cluster = start().await;
    let mut team = log_in(&cluster, "team").await;
    let mut stranger = log_in(&cluster, "stranger").await;
    let no_member = no_member();
    assert_eq!(team.commit("g", &no_member, "t", 1).await.unwrap(), NONE);
    assert_eq!(stranger.commit("g", &no_member, "t", 9).await.unwrap(), GROUP_AUTHORIZATION_FAILED);
    assert_eq!(stranger.join("g", text("")).await.unwrap(), Err(GROUP_AUTHORIZATION_FAILED));
    assert_eq!(team.committed("g", "t").await.unwrap(), Ok(1));
    assert_eq!(stranger.commit("its-own", &no_member, "t", 9).await.unwrap(), NONE);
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
