//! Nodes die, hang and come back, and no acknowledged record is lost, moved or doubled.

use std::collections::BTreeMap;
use std::io::{ErrorKind, Read};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use bytes::Bytes;
use cluster_tests::grpc::*;
use cluster_tests::{
    Cluster, Network, Node, TEST_TIMEOUT, WRITE_PATHS, seed, wait_for, wait_until,
};
use raftlog_client::{Client, Consistency, Error, Outcome, Reason, Start};
use raftlog_proto::v1::cluster_service_client::ClusterServiceClient;
use raftlog_proto::v1::{FindLeaderRequest, ReadRequest};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

#[derive(Default)]
struct Load {
    acknowledged: AtomicU64,
    stop: AtomicBool,
}

/// Sends bursts of records until told to stop. Returns each one's offset and value, in order.
async fn produce(client: Client, name: u64, seed: u64, load: Arc<Load>) -> Vec<(u64, Bytes)> {
    let producer = client.producer("t").unwrap();
    let mut rng = StdRng::seed_from_u64(seed ^ name);
    let mut appended = Vec::new();
    while !load.stop.load(Ordering::Relaxed) {
        let mut receipts = Vec::new();
        for number in appended.len()..appended.len() + rng.random_range(1..60) {
            let padding = ".".repeat(if rng.random_bool(0.01) { 200_000 } else { 10 });
            let value = Bytes::from(format!("{name}-{number}{padding}"));
            receipts.push((producer.send(record(value.clone())).await.unwrap(), value));
            if rng.random_bool(0.2) {
                tokio::task::yield_now().await;
            }
        }
        for (receipt, value) in receipts {
            appended.push((receipt.await.unwrap().offset.unwrap(), value));
            load.acknowledged.fetch_add(1, Ordering::Relaxed);
        }
    }
    appended
}

#[tokio::test(flavor = "multi_thread")]
async fn each_record_is_delivered_exactly_once_through_repeated_leader_kills() {
    for write_path in WRITE_PATHS {
        kill_leaders(Cluster::of(3).set(write_path).start().await).await;
    }
}

async fn kill_leaders(mut cluster: Cluster) {
    let seed = seed();
    let load = Arc::<Load>::default();
    let mut rng = StdRng::seed_from_u64(seed);
    let start = |name| tokio::spawn(produce(cluster.client(), name, seed, load.clone()));
    let producers: Vec<_> = (0..4).map(start).collect();
    let mut consumer = cluster.client().consumer("t", Start::Oldest);
    let consumed = tokio::spawn(async move {
        let mut records = Vec::new();
        loop {
            records.extend(consumer.next_page().await.unwrap());
            if words(&records[records.len() - 1..]) == "end" {
                return records;
            }
        }
    });

    let mut progress = async || {
        let target = load.acknowledged.load(Ordering::Relaxed) + rng.random_range(200..1500);
        wait_until("progress", async || load.acknowledged.load(Ordering::Relaxed) >= target).await;
    };
    for round in 0..10 {
        progress().await;
        let leader = cluster.leader().await;
        cluster.nodes[leader].kill();
        // Every other time the node comes back at once, before the others have elected anyone.
        if round % 2 == 0 {
            progress().await;
        }
        cluster.nodes[leader].start();
    }
    progress().await;
    load.stop.store(true, Ordering::Relaxed);

    let mut acknowledged = BTreeMap::new();
    for producer in producers {
        let appended = producer.await.unwrap();
        assert!(appended.is_sorted_by_key(|(offset, _)| *offset), "a producer's order was changed");
        for (offset, value) in appended {
            assert!(
                acknowledged.insert(offset, value).is_none(),
                "offset {offset} was given twice"
            );
        }
    }
    let end = cluster.client().producer("t").unwrap().send(record("end")).await.unwrap();
    acknowledged.insert(end.await.unwrap().offset.unwrap(), "end".into());

    let consumed = consumed.await.unwrap();
    let pairs =
        consumed.iter().map(|stored| (&stored.offset, &stored.record.as_ref().unwrap().value));
    assert!(pairs.eq(&acknowledged), "the consumer did not see exactly what was acknowledged");
    assert!(consumed.iter().zip(0..).all(|(stored, offset)| stored.offset == offset));
    assert!(consumed.is_sorted_by_key(|stored| stored.timestamp_ms));
    for node in &cluster.nodes {
        assert!(node.records("t").await == consumed, "{} differs", node.name);
    }
}

#[tokio::test]
async fn a_retry_after_the_leader_died_gets_the_original_offset() {
    let mut cluster = Cluster::of(3).start().await;
    let leader = cluster.leader().await;
    let request = produced("p", 0, batch("t", "once"));
    append(&connect(&cluster.nodes[leader]), batch("t", "before")).await.unwrap();
    append(&connect(&cluster.nodes[leader]), request.clone()).await.unwrap();
    cluster.nodes[leader].kill();

    let successor = &cluster.nodes[cluster.leader().await];
    let retried = append(&connect(successor), request).await.unwrap();
    assert_eq!((retried.first_offset, retried.duplicate), (Some(1), true));
    assert_eq!(words(&successor.records("t").await), "before once");
}

#[tokio::test]
async fn a_frozen_leader_is_replaced_without_losing_a_record() {
    let mut cluster = Cluster::of(3).start().await;
    let leader = cluster.leader().await;
    let client = cluster.client();
    let producer = client.producer("t").unwrap();
    let mut consumer = client.consumer("t", Start::Oldest);
    for (offset, value) in (0..).zip(["a", "b", "c", "d"]) {
        if value == "c" {
            cluster.nodes[leader].pause();
        }
        assert_eq!(producer.send(record(value)).await.unwrap().await.unwrap().offset, Some(offset));
        assert_eq!(words(&[consumer.next().await.unwrap()]), value);
    }
    cluster.nodes[leader].resume();
    assert_eq!(words(&cluster.nodes[leader].records("t").await), "a b c d");
}

async fn find_leader(node: &Node, other_than: &str) -> Result<String, tonic::Status> {
    let request = FindLeaderRequest { other_than: other_than.to_owned() };
    let answer = ClusterServiceClient::new(channel(node)).find_leader(request).await?;
    Ok(answer.into_inner().leader)
}

#[tokio::test]
async fn every_node_names_the_leader() {
    let cluster = Cluster::of(2).start().await;
    let leader = &cluster.nodes[cluster.leader().await];
    for node in &cluster.nodes {
        assert_eq!(find_leader(node, "").await.unwrap(), leader.address);
    }
}

#[tokio::test]
async fn a_node_that_is_asked_for_another_leader_names_one_only_after_a_failover() {
    let mut cluster = Cluster::of(3).start().await;
    let leader = cluster.leader().await;
    let address = cluster.nodes[leader].address.clone();
    let survivor = cluster.others(leader)[0];
    let refusal = failure(find_leader(&cluster.nodes[survivor], &address).await);
    assert_eq!(refusal.reason(), Reason::NoLeader);

    cluster.nodes[leader].kill();
    let found = async || find_leader(&cluster.nodes[survivor], &address).await.ok();
    let successor = wait_for("a successor", found).await;
    assert_eq!(successor, cluster.nodes[cluster.leader().await].address);
}

#[tokio::test]
async fn a_producer_leaves_a_replaced_leader_that_keeps_its_connection_and_its_batch() {
    let mut cluster = Cluster::of(3).set("timeouts.quorum=10m").build();
    let network = Network::between(&mut cluster).await;
    cluster.start_all().await;
    let leader = cluster.leader().await;
    let mut endpoints = cluster.endpoints();
    endpoints.rotate_left(leader);
    let producer =
        Client::new(endpoints).unwrap().with_timeout(TEST_TIMEOUT).producer("t").unwrap();
    producer.send(record("a")).await.unwrap().await.unwrap();
    network.isolate(leader);
    assert_eq!(producer.send(record("b")).await.unwrap().await.unwrap().offset, Some(1));
    network.heal();
    assert_eq!(words(&cluster.nodes[leader].records("t").await), "a b");
}

/// A node that is frozen never closes a connection, and the client's own check of one takes
/// seconds. So a connection that is still open shows that the client has left on the other nodes'
/// word.
#[tokio::test]
async fn every_call_leaves_a_replaced_leader_before_its_connection_is_given_up() {
    let mut cluster = Cluster::of(3).start().await;
    let leader = cluster.leader().await;
    cluster.nodes[leader].pause();
    let survivor = cluster.nodes[cluster.others(leader)[0]].client();
    survivor.append("t", vec![record("a")]).await.unwrap();

    // This listener stands in for the frozen node, so that the test can see its side of each
    // connection.
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let mut endpoints = vec![silent.local_addr().unwrap().to_string()];
    endpoints
        .extend(cluster.others(leader).iter().map(|&node| cluster.nodes[node].address.clone()));
    for call in ["describe", "consume", "produce", "receive"] {
        let client = Client::new(&endpoints).unwrap().with_timeout(100 * TEST_TIMEOUT);
        match call {
            "describe" => drop(client.describe_topic("t").await.unwrap()),
            "consume" => drop(client.consumer("t", Start::Oldest).next().await.unwrap()),
            "produce" => {
                client.producer("u").unwrap().send(record("b")).await.unwrap().await.unwrap();
            }
            _ => drop(client.receive("t", "s", 1, Duration::ZERO).await.unwrap()),
        }
        let (mut connection, _) = silent.accept().unwrap();
        connection.set_nonblocking(true).unwrap();
        let ending = connection.read_to_end(&mut Vec::new());
        assert_eq!(ending.map_err(|error| error.kind()), Err(ErrorKind::WouldBlock), "{call}");
    }
}

/// A cluster whose topic `t` has the record `kept`, and in which an append soon gives up on a
/// quorum.
async fn with_a_short_quorum_timeout() -> Cluster {
    let cluster = Cluster::of(3).set("timeouts.quorum=300ms").start().await;
    cluster.client().producer("t").unwrap().send(record("kept")).await.unwrap().await.unwrap();
    cluster
}

/// Appends the record `lost` until the leader no longer logs it.
async fn wait_for_the_lease_to_run_out(log: &Log) {
    wait_until("the lease to run out", async || {
        failure(append(log, batch("t", "lost")).await).outcome() == Outcome::NotWritten
    })
    .await;
}

#[tokio::test]
async fn a_leader_without_a_majority_acknowledges_nothing() {
    let mut cluster = with_a_short_quorum_timeout().await;
    let leader = cluster.leader().await;
    let log = connect(&cluster.nodes[leader]);
    let followers = cluster.others(leader);
    followers.iter().for_each(|&follower| cluster.nodes[follower].kill());

    let refusal = failure(append(&log, batch("t", "lost")).await);
    assert_eq!(refusal.reason(), Reason::QuorumTimeout);
    let names: Vec<&str> =
        followers.iter().map(|&node| cluster.nodes[node].name.as_str()).collect();
    assert_eq!(refusal.get("lagging"), Some(names.join(",").as_str()));
    wait_for_the_lease_to_run_out(&log).await;

    cluster.nodes[leader].kill();
    followers.iter().for_each(|&follower| cluster.nodes[follower].start());
    cluster.client().producer("t").unwrap().send(record("later")).await.unwrap().await.unwrap();
    cluster.start_all().await;
    for node in &cluster.nodes {
        assert_eq!(words(&node.records("t").await), "kept later");
    }
}

#[tokio::test]
async fn a_leader_without_a_majority_serves_only_local_reads() {
    let mut cluster = with_a_short_quorum_timeout().await;
    let leader = cluster.leader().await;
    let mut log = connect(&cluster.nodes[leader]);
    let mut following = log.follow(from("t", 1)).await.unwrap().into_inner();
    cluster.others(leader).iter().for_each(|&follower| cluster.nodes[follower].kill());
    wait_for_the_lease_to_run_out(&log).await;

    assert_eq!(failure(log.read(from("t", 0)).await).reason(), Reason::NoLeader);
    let local = ReadRequest { consistency: Consistency::Local.into(), ..from("t", 0) };
    assert_eq!(words(&log.read(local).await.unwrap().get_ref().records), "kept");
    let ending = wait_for("the open stream to end", async || {
        following.message().await.map(|page| assert_eq!(page.unwrap().records, [])).err()
    });
    assert_eq!(failure::<()>(Err(ending.await)).reason(), Reason::NoLeader);
}

#[tokio::test]
async fn a_restarted_leader_never_resumes_its_old_term() {
    let mut cluster = Cluster::of(3).start().await;
    let leader = cluster.leader().await;
    let before = cluster.client().status().await.unwrap().term;
    // With the others frozen, nobody else can raise the term.
    let followers = cluster.others(leader);
    followers.iter().for_each(|&follower| cluster.nodes[follower].pause());
    cluster.nodes[leader].kill();
    cluster.nodes[leader].start();
    let client = cluster.nodes[leader].client();
    let own_row = wait_for("the node to run Raft", async || {
        Some(client.status().await.ok()?.nodes.swap_remove(leader))
            .filter(|row| row.applied_index.is_some() || row.written_index.is_some())
    });
    assert_eq!(own_row.await.role(), raftlog_proto::v1::Role::Follower);

    followers.iter().for_each(|&follower| cluster.nodes[follower].resume());
    cluster.leader().await;
    assert!(cluster.client().status().await.unwrap().term > before);
}

#[tokio::test]
async fn a_client_notices_that_its_cluster_was_replaced() {
    let mut cluster = Cluster::of(1).start().await;
    let producer = cluster.client().producer("t").unwrap();
    producer.send(record("old")).await.unwrap().await.unwrap();
    cluster.nodes[0].wipe();
    cluster.start_all().await;

    let error = producer.send(record("new")).await.unwrap().await.unwrap_err();
    assert!(matches!(error, Error::ClusterChanged { .. }), "{error}");
    assert_eq!(cluster.client().topics().await.unwrap(), []);
}

#[tokio::test]
async fn a_producer_works_through_a_follower_when_the_leaders_address_is_out_of_its_reach() {
    let mut cluster = Cluster::of(3).build();
    for node in &mut cluster.nodes {
        // The node's own address, with a port that nothing listens on.
        let host = node.address.split(':').next().unwrap();
        node.settings.push(format!("advertise={host}:1"));
    }
    cluster.start_all().await;
    let follower = &cluster.nodes[cluster.follower().await];
    let producer = follower.client().producer("t").unwrap();
    for offset in 0..5 {
        assert_eq!(producer.send(record("x")).await.unwrap().await.unwrap().offset, Some(offset));
    }
}

#[tokio::test]
async fn a_node_keeps_committed_records_that_the_others_have_lost() {
    let mut cluster = Cluster::of(3).start().await;
    let leader = cluster.leader().await;
    let [rolled_back, absent] = cluster.others(leader)[..] else { unreachable!() };
    cluster.nodes[absent].kill();
    let copy = cluster.nodes[rolled_back].copy_folder().await;
    cluster.nodes[rolled_back].start();
    cluster.run("append t", "acknowledged").await.ok();
    // A hand-over would give the leader an entry of a later term, with which it could win the
    // election below. The other two would then be the ones to stop.
    cluster.nodes[rolled_back].kill();
    cluster.nodes[leader].stop().await;

    // With nobody up who knows better, the old copy passes for the node.
    cluster.nodes[rolled_back].put_back(copy);
    [rolled_back, absent].iter().for_each(|&node| cluster.nodes[node].start());
    cluster.run("append t", "other").await.ok();
    cluster.nodes[leader].start();
    cluster.nodes[leader].process().finish().await.assert_failed(1, "may hold the only copy");

    cluster.kill_all();
    cluster.nodes[leader].start();
    assert_eq!(words(&cluster.nodes[leader].local_records("t", 1).await), "acknowledged");
}
