//! Addresses that lead nowhere, forgetful firewalls and slow name servers only delay.

use std::fs;
use std::net::Ipv4Addr;
use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;
use std::time::Duration;

use cluster_tests::grpc::*;
use cluster_tests::namespace::Namespace;
use cluster_tests::{Cluster, raftlog, wait_until};
use raftlog_proto::v1::ListTopicsRequest;
use tokio::net::UdpSocket;
use tokio::time::sleep;

#[tokio::test]
async fn a_client_that_cannot_reach_the_leaders_address_keeps_to_the_node_that_it_has() {
    let namespace = Namespace::enter().await;
    namespace.drop_packets_to("127.0.9.1");
    let cluster = Cluster::of(3).set("advertise=127.0.9.1:7400").start().await;
    let follower = &cluster.nodes[cluster.follower().await];
    // Shorter than the client's wait for a connection, so a record that waited for that would fail.
    let producer =
        follower.client().with_timeout(Duration::from_millis(1900)).producer("t").unwrap();
    for offset in 0..50 {
        assert_eq!(producer.send(record("x")).await.unwrap().await.unwrap().offset, Some(offset));
        sleep(Duration::from_millis(100)).await;
    }
}

#[tokio::test]
async fn connections_that_a_firewall_has_forgotten_are_replaced_before_a_failover() {
    let namespace = Namespace::enter().await;
    let mut cluster = Cluster::of(3).start().await;
    let (leader, term) = cluster.leader_and_term().await;
    for follower in cluster.others(leader) {
        // To ask the others for their status, it connects to them.
        cluster.nodes[follower].client().status().await.unwrap();
    }
    let [quiet, other] = cluster.others(leader)[..] else { unreachable!() };
    assert!(namespace.forget_connections_to(&cluster.nodes[quiet].peer_address) > 0);
    sleep(Duration::from_secs(15)).await;
    assert_eq!(cluster.leader_and_term().await, (leader, term));

    cluster.nodes[leader].kill();
    // One call with no retry: it waits for a leader for less time than a dead connection takes to
    // notice.
    let mut log = connect(&cluster.nodes[other]);
    let listed = log.list_topics(ListTopicsRequest::default()).await.unwrap().into_inner();
    assert_eq!(listed.topics, []);
}

/// Answers each query for `N.test` with host N of `subnet`, 5 s late.
async fn slow_name_server(socket: UdpSocket, subnet: Ipv4Addr) {
    const HEADER_BYTES: usize = 12;
    const ADDRESS_QUERY: [u8; 4] = [0, 1, 0, 1];
    let socket = Arc::new(socket);
    loop {
        let mut message = Vec::with_capacity(512);
        let (_, caller) = socket.recv_buf_from(&mut message).await.unwrap();
        let has_answer = message.ends_with(&ADDRESS_QUERY);
        message[2..8].copy_from_slice(&[0x81, 0x80, 0, 1, 0, u8::from(has_answer)]);
        if has_answer {
            let mut address = subnet.octets();
            address[3] = message[HEADER_BYTES + 1] - b'0';
            let same_name = [0xc0, HEADER_BYTES as u8];
            let lifetime = [0; 4];
            let length = [0, 4];
            message.extend([&same_name[..], &ADDRESS_QUERY, &lifetime, &length, &address].concat());
        }
        let socket = socket.clone();
        tokio::spawn(async move {
            sleep(Duration::from_secs(5)).await;
            socket.send_to(&message, caller).await.unwrap();
        });
    }
}

#[tokio::test]
async fn a_cluster_whose_name_server_takes_five_seconds_still_fails_over() {
    let _namespace = Namespace::enter().await;
    let mut cluster = Cluster::of(3).build();
    let (subnet, port) = cluster.nodes[0].peer_address.split_once(':').unwrap();
    let socket = UdpSocket::bind("127.0.0.1:53").await.unwrap();
    tokio::spawn(slow_name_server(socket, subnet.parse().unwrap()));
    let founders = format!("n1=1.test:{port},n2=2.test:{port},n3=3.test:{port}");

    // Each node gets a mount namespace, in which it sees this file as /etc/resolv.conf.
    let [resolver, launcher] = ["resolv.conf", "launch"].map(|name| cluster.root.path().join(name));
    fs::write(&resolver, "nameserver 127.0.0.1\noptions timeout:10\n").unwrap();
    let launch = format!("mount --bind {resolver:?} /etc/resolv.conf && exec \"$0\" \"$@\"");
    let binary = raftlog().get_program().to_owned();
    let script = format!("#!/bin/sh\nexec unshare --mount sh -c '{launch}' {binary:?} \"$@\"\n");
    fs::write(&launcher, script).unwrap();
    fs::set_permissions(&launcher, fs::Permissions::from_mode(0o755)).unwrap();
    for node in &mut cluster.nodes {
        node.binary = Some(launcher.clone());
        node.founders = founders.clone();
    }
    cluster.start_all().await;

    let leader = cluster.leader().await;
    cluster.nodes[leader].kill();
    let survivor = connect(&cluster.nodes[cluster.others(leader)[0]]);
    wait_until("a failover", async || append(&survivor, batch("t", "x")).await.is_ok()).await;
}
