//! Health, reflection, JSON logs, and the bounds on a careless client.

use cluster_tests::grpc::*;
use cluster_tests::{Cluster, Node, wait_until};
use hyper_util::rt::TokioIo;
use raftlog_proto::v1::log_service_client::LogServiceClient;
use tokio::io::AsyncReadExt;
use tokio::net::{TcpSocket, TcpStream};
use tonic::transport::{Channel, Endpoint};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;

#[tokio::test]
async fn health_is_serving_only_while_there_is_a_quorum() {
    let mut cluster = Cluster::of(2).start().await;
    let mut health = HealthClient::new(channel(&cluster.nodes[0]));
    let mut changes = health.watch(HealthCheckRequest::default()).await.unwrap().into_inner();
    assert_eq!(changes.message().await.unwrap().unwrap().status(), ServingStatus::Serving);
    assert_eq!(cluster.nodes[0].http("/readyz").await, "ready\n");
    cluster.nodes[1].kill();
    assert_eq!(changes.message().await.unwrap().unwrap().status(), ServingStatus::NotServing);
    let request = HealthCheckRequest { service: "raftlog.v1.LogService".into() };
    let answer = health.check(request).await.unwrap();
    assert_eq!(answer.get_ref().status(), ServingStatus::NotServing);
}

#[tokio::test]
async fn the_health_of_an_unknown_service_is_not_found() {
    let cluster = Cluster::of(1).start().await;
    let mut health = HealthClient::new(channel(&cluster.nodes[0]));
    let request = HealthCheckRequest { service: "other".into() };
    assert_eq!(health.check(request).await.unwrap_err().code(), tonic::Code::NotFound);
}

#[tokio::test]
async fn both_versions_of_reflection_list_the_services() {
    let cluster = Cluster::of(1).start().await;
    macro_rules! check {
        ($version:ident) => {{
            use tonic_reflection::pb::$version::server_reflection_client::ServerReflectionClient;
            use tonic_reflection::pb::$version::server_reflection_request::MessageRequest;
            let message_request = Some(MessageRequest::ListServices(String::new()));
            let request = tonic_reflection::pb::$version::ServerReflectionRequest {
                host: String::new(),
                message_request,
            };
            let mut client = ServerReflectionClient::new(channel(&cluster.nodes[0]));
            let answers = client.server_reflection_info(tokio_stream::once(request)).await;
            let listed = format!("{:?}", answers.unwrap().into_inner().message().await.unwrap());
            assert!(
                ["LogService", "AdminService", "Health"]
                    .iter()
                    .all(|service| listed.contains(service)),
                "{listed}"
            );
        }};
    }
    check!(v1);
    check!(v1alpha);
}

#[tokio::test]
async fn with_json_logs_every_line_is_an_object() {
    let mut cluster = Cluster::of(1).set("log.format=json").start().await;
    cluster.nodes[0].stop().await;
    let lines: Vec<serde_json::Value> =
        cluster.nodes[0].log().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(
        lines.iter().any(|line| line["message"] == "serving" && line["name"] == "n1"),
        "{lines:?}"
    );
}

/// As another client, which on loopback takes another source address.
fn from_elsewhere(node: &Node) -> Log {
    let address: std::net::SocketAddr = node.address.parse().unwrap();
    let connect = tower::service_fn(move |_| async move {
        let socket = TcpSocket::new_v4()?;
        socket.bind((address.ip(), 0).into())?;
        socket.connect(address).await.map(TokioIo::new)
    });
    LogServiceClient::<Channel>::new(
        Endpoint::from_static("http://node").connect_with_connector_lazy(connect),
    )
}

/// Opens 100 connections to the client port and one to each other port, and sends nothing.
async fn silent_connections(node: &Node) -> Vec<TcpStream> {
    let mut silent = Vec::new();
    for address in [&node.address; 100].into_iter().chain([&node.peer_address, &node.http_address])
    {
        silent.push(TcpStream::connect(address).await.unwrap());
    }
    silent
}

#[tokio::test]
async fn a_client_that_takes_all_the_connections_and_memory_that_it_can_stops_no_other() {
    let cluster = Cluster::of(1).set("limits.connections=64").start().await;
    let node = &cluster.nodes[0];
    let greedy = connect(node);
    let mut stalled = Vec::new();
    for _ in 0..16 {
        stalled.push(begin_append(node, (4 << 20) - 2048).await);
    }
    wait_until("the budget to be spent", async || append(&greedy, batch("t", "x")).await.is_err())
        .await;
    let _silent = silent_connections(node).await;
    node.expect_warning("limits.connections_per_client").await;
    append(&from_elsewhere(node), batch("t", "x")).await.unwrap();
}

#[tokio::test]
async fn a_silent_connection_is_closed_on_every_port() {
    let cluster = Cluster::of(1).set("limits.connections=64").start().await;
    for mut connection in silent_connections(&cluster.nodes[0]).await {
        let read =
            tokio::time::timeout(cluster_tests::TEST_TIMEOUT, connection.read(&mut [0])).await;
        assert_eq!(read.unwrap().unwrap(), 0);
    }
}
