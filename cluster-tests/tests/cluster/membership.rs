//! Members come, go, move and take the lead, while appends go on.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use cluster_tests::grpc::*;
use cluster_tests::{Cluster, Node, wait_until};
use raftlog_client::Client;
use tokio::task::JoinHandle;

/// Appends 0, 1, 2 and so on, one at a time, and panics at the first failure.
struct Counting {
    count: Arc<AtomicU64>,
    is_stopping: Arc<AtomicBool>,
    task: JoinHandle<()>,
}

impl Counting {
    fn start<F: Future<Output = Option<u64>> + Send>(
        append: impl Fn(u64) -> F + Send + 'static,
    ) -> Self {
        let count = Arc::<AtomicU64>::default();
        let is_stopping = Arc::<AtomicBool>::default();
        let counted = count.clone();
        let stopping = is_stopping.clone();
        let task = tokio::spawn(async move {
            while !stopping.load(Ordering::Relaxed) {
                let next = counted.load(Ordering::Relaxed);
                assert_eq!(append(next).await, Some(next));
                counted.fetch_add(1, Ordering::Relaxed);
            }
        });
        Self { count, is_stopping, task }
    }

    fn through_the_crate(client: Client) -> Self {
        let producer = Arc::new(client.producer("t").unwrap());
        Self::start(move |next| {
            let producer = producer.clone();
            async move {
                let receipt = producer.send(record(next.to_string())).await.unwrap();
                receipt.await.unwrap().offset
            }
        })
    }

    async fn goes_on(&self) {
        let before = self.count.load(Ordering::Relaxed);
        wait_until("appends", async || {
            self.task.is_finished() || self.count.load(Ordering::Relaxed) > before + 10
        })
        .await;
    }

    async fn finish(self) -> usize {
        self.goes_on().await;
        self.is_stopping.store(true, Ordering::Relaxed);
        self.task.await.unwrap();
        self.count.load(Ordering::Relaxed) as usize
    }
}

async fn members(cluster: &Cluster) -> Vec<String> {
    let listed = cluster.run("member list --json", "").await.json();
    listed
        .as_array()
        .unwrap()
        .iter()
        .map(|member| member["name"].as_str().unwrap().to_owned())
        .collect()
}

#[tokio::test]
async fn growing_to_five_nodes_and_shrinking_to_another_one_fails_no_append() {
    let mut cluster = Cluster::of(1).start().await;
    let counting = Counting::through_the_crate(cluster.client());
    // Each joins through the one before it, which is mostly not the leader.
    for through in 0..4 {
        cluster.grow(through).await;
        counting.goes_on().await;
    }
    assert_eq!(members(&cluster).await, ["n1", "n2", "n3", "n4", "n5"]);

    // The counter's client has learnt of the others only from answers that name the leader.
    cluster.run("leader transfer n5", "").await.ok();
    counting.goes_on().await;
    for node in 0..4 {
        cluster.run(&format!("leader transfer n{}", node + 1), "").await.ok();
        cluster.run(&format!("member remove n{}", node + 1), "").await.ok();
        cluster.nodes[node].process().finish().await.ok();
    }
    let count = counting.finish().await;
    assert_eq!(
        (members(&cluster).await, cluster.nodes[4].records("t").await.len()),
        (vec!["n5".to_owned()], count)
    );

    cluster.nodes[4].stop().await;
    cluster.nodes[4].start();
    assert_eq!(cluster.nodes[4].records("t").await.len(), count);
}

#[tokio::test]
async fn a_removed_member_cannot_start_again() {
    let mut cluster = Cluster::of(1).start().await;
    cluster.grow(0).await;
    cluster.run("member remove n1", "").await.ok();
    cluster.nodes[0].process().finish().await.ok();

    cluster.nodes[0].founders =
        format!("n1={},n2={}", cluster.nodes[0].peer_address, cluster.nodes[1].peer_address);
    cluster.nodes[0].start();
    cluster.nodes[0].process().finish().await.assert_failed(1, "n1 has been removed");
}

#[tokio::test]
async fn a_change_that_names_no_member_is_refused() {
    let cluster = Cluster::of(1).start().await;
    cluster.run("member remove n9", "").await.assert_failed(1, "MEMBER_NOT_FOUND");
    cluster.run("leader transfer n9", "").await.assert_failed(1, "MEMBER_NOT_FOUND");
}

#[tokio::test]
async fn a_change_that_would_lose_the_quorum_is_refused() {
    let mut cluster = Cluster::of(3).start().await;
    let leader = cluster.leader().await;
    let [dead, alive] = cluster.others(leader)[..] else { unreachable!() };
    cluster.nodes[dead].kill();
    let run = async |words: &str, node: usize| {
        cluster.run(&format!("{words} {}", cluster.nodes[node].name), "").await
    };
    run("member remove", alive).await.assert_failed(1, "would lose its quorum");
    run("leader transfer", dead).await.assert_failed(1, "does not answer");
    run("member remove", dead).await.ok();
    run("member remove", alive).await.ok();
    run("member remove", leader).await.assert_failed(1, "is the only voter");
    cluster.run("append t", "x").await.ok();
}

fn relocate(node: &mut Node) {
    for address in [&mut node.address, &mut node.peer_address] {
        let (host, port) = address.rsplit_once(':').unwrap();
        *address = format!("{host}:{}", port.parse::<u16>().unwrap() + 10);
    }
    node.settings.push(format!("peer_advertise={}", node.peer_address));
}

#[tokio::test]
async fn a_majority_comes_back_at_new_addresses_that_no_flag_of_the_others_lists() {
    let mut cluster = Cluster::of(3).start().await;
    cluster.run("append t", "before").await.ok();
    for round in 0..2 {
        cluster.kill_all();
        // In the second round, each must find one that only the membership has told it of.
        cluster.nodes[round..round + 2].iter_mut().for_each(relocate);
        cluster.start_all().await;
        wait_until("the addresses to be recorded", async || {
            let members = cluster.client().members().await.unwrap();
            let recorded = members.iter().map(|member| (&member.address, &member.peer_address));
            let knows_them = |node: &Node| {
                let identity = std::fs::read(node.data_dir.join("identity")).unwrap();
                cluster
                    .nodes
                    .iter()
                    .all(|other| String::from_utf8_lossy(&identity).contains(&other.peer_address))
            };
            recorded.eq(cluster.nodes.iter().map(|node| (&node.address, &node.peer_address)))
                && cluster.nodes.iter().all(knows_them)
        })
        .await;
    }
    assert_eq!(words(&cluster.nodes[1].records("t").await), "before");
}

#[tokio::test]
async fn a_copy_of_a_live_nodes_folder_at_another_address_is_refused() {
    let mut cluster = Cluster::of(3).start().await;
    let copy = cluster.nodes[0].copy_folder().await;
    cluster.start_all().await;
    let founders = cluster.nodes[0].founders.clone();
    let twin = cluster.add();
    twin.name = "n1".into();
    twin.founders = founders;
    twin.data_dir = copy.path().into();
    twin.settings.push(format!("peer_advertise={}", twin.peer_address));
    twin.start();
    twin.process().finish().await.assert_failed(1, "is this folder a copy?");
    assert_eq!(cluster.client().members().await.unwrap()[0].address, cluster.nodes[0].address);
}

#[tokio::test]
async fn a_transfer_fails_no_append_even_from_a_client_that_never_retries() {
    let cluster = Cluster::of(3).start().await;
    let log = connect(&cluster.nodes[0]);
    let counting = Counting::start(move |_| {
        let log = log.clone();
        async move { append(&log, batch("t", "x")).await.unwrap().first_offset }
    });
    for node in [1, 2, 0, 2, 1, 1, 0] {
        counting.goes_on().await;
        cluster.run(&format!("leader transfer n{}", node + 1), "").await.ok();
        assert_eq!(cluster.leader().await, node);
    }
    counting.finish().await;
}

#[tokio::test]
async fn a_leader_hands_over_before_it_stops() {
    let mut cluster = Cluster::of(3).start().await;
    let counting = Counting::through_the_crate(cluster.client());
    counting.goes_on().await;
    let leader = cluster.leader().await;
    let [first, second] = cluster.others(leader)[..] else { unreachable!() };
    let fast_failovers = async |cluster: &Cluster| {
        cluster.nodes[first].count("fast_failovers").await
            + cluster.nodes[second].count("fast_failovers").await
    };
    let before = fast_failovers(&cluster).await;
    cluster.nodes[leader].stop().await;
    assert_ne!(cluster.leader().await, leader);
    assert_eq!(fast_failovers(&cluster).await, before, "the others had to find the leader gone");
    counting.finish().await;
}

#[tokio::test]
async fn a_preferred_node_takes_the_lead_back_without_failing_an_append() {
    let mut cluster = Cluster::of(3).set("leader.preferred=n3").start().await;
    let counting = Counting::through_the_crate(cluster.client());
    wait_until("n3 to lead", async || cluster.leader().await == 2).await;
    cluster.nodes[2].stop().await;
    assert_ne!(cluster.leader().await, 2);
    counting.goes_on().await;
    cluster.start_all().await;
    wait_until("n3 to lead again", async || cluster.leader().await == 2).await;
    counting.finish().await;
}

#[tokio::test]
async fn a_node_with_join_never_founds_a_cluster() {
    let mut cluster = Cluster::of(2).build();
    for (node, other) in [(0, 1), (1, 0)] {
        cluster.nodes[node].join = Some(cluster.nodes[other].peer_address.clone());
        cluster.nodes[node].start();
    }
    cluster.nodes[0].expect_warning("the nodes in --join are in no cluster").await;
    assert_eq!(cluster.client().status().await.unwrap().cluster_id, "");
}

#[tokio::test]
async fn a_learner_that_lacks_few_but_large_entries_does_not_vote_yet() {
    let mut cluster = Cluster::of(3).start().await;
    cluster.run("bench --writers 2 --size 4000000 --records 60", "").await.ok();
    cluster.grow(0).await;
    // Of the 60 entries, only the last two can still be on the leader's heap.
    let stored = cluster.nodes[3].metric("raftlog_log_bytes").await.unwrap();
    assert!(stored >= 57.0 * 4e6, "{stored}");
}
