//! The client crate sends each key to its partition. `client/tests/cases.toml` has the plain cases.

use std::time::Duration;

use cluster_tests::grpc::{keyed, words};
use cluster_tests::{Cluster, NO_LIMIT, wait_until};
use raftlog_client::{
    Client, ProducerOptions, Reason, Start, Transaction, partition_for_key, partition_name,
};

async fn with_partitions(count: u32) -> (Cluster, Client) {
    let cluster = Cluster::of(1).start().await;
    cluster.run(&format!("topic create t --partitions {count}"), "").await.ok();
    let client = cluster.client();
    (cluster, client)
}

async fn values_beside(client: &Client, key: &str, partitions: u32) -> String {
    let partition = partition_name("t", partition_for_key(key.as_bytes(), partitions));
    words(&client.read(&partition, Start::Oldest, NO_LIMIT).await.unwrap().records)
}

async fn records_in_all_partitions(client: &Client) -> u64 {
    client.topics().await.unwrap().iter().map(|partition| partition.end_offset).sum()
}

#[tokio::test]
async fn a_write_never_goes_by_a_count_of_partitions_that_has_just_changed() {
    let (cluster, client) = with_partitions(1).await;
    let ann = || vec![keyed("ann", "x")];
    for count in [1, 4, 7] {
        cluster.run(&format!("topic update t --partitions {count}"), "").await.ok();
        assert_eq!(
            client.append("t", ann()).await.unwrap().partition,
            partition_for_key(b"ann", count)
        );
    }
    cluster.run("topic delete t --yes", "").await.ok();
    cluster.run("topic create t --partitions 4", "").await.ok();
    let both = Transaction::new().append("other", ann()).append("t", ann());
    assert_eq!(client.transact(both).await.unwrap()[1].partition, partition_for_key(b"ann", 4));
}

#[tokio::test]
async fn a_batch_that_spans_partitions_keeps_its_place_among_a_producers_records() {
    let (_cluster, client) = with_partitions(4).await;
    let producer = client.producer("t").unwrap();
    producer.send(keyed("ann", "1")).await.unwrap();
    producer.send_batch(vec![keyed("a", "2"), keyed("ann", "3")]).await.unwrap();
    let last = producer.send(keyed("ann", "4")).await.unwrap().await.unwrap();
    assert_eq!((last.partition, last.offset, producer.acknowledged()), (2, Some(2), 4));
    assert_eq!(values_beside(&client, "ann", 4).await, "1 3 4");
    assert_eq!(values_beside(&client, "a", 4).await, "2");
}

#[tokio::test]
async fn a_delayed_batch_that_spans_partitions_is_delivered_to_each() {
    let (_cluster, client) = with_partitions(4).await;
    let mut options = ProducerOptions::default();
    options.delay = Some(Duration::from_millis(300));
    let delayed = client.producer_with("t", options).unwrap();
    let receipt = delayed.send_batch(vec![keyed("a", "5"), keyed("ann", "6")]).await.unwrap();
    assert_eq!(receipt.await.unwrap().offset, None);
    wait_until("the delivery", async || values_beside(&client, "ann", 4).await == "6").await;
    wait_until("the delivery", async || values_beside(&client, "a", 4).await == "5").await;
}

#[tokio::test]
async fn a_conditional_append_refuses_keys_of_several_partitions() {
    let (_cluster, client) = with_partitions(4).await;
    let spanning = client.append_if("t", 0, vec![keyed("a", "x"), keyed("ann", "x")]).await;
    assert_eq!(spanning.unwrap_err().reason(), Some(Reason::InvalidRequest));
    assert_eq!(records_in_all_partitions(&client).await, 0);
}

#[tokio::test]
async fn a_named_producer_takes_another_partitions_key_only_if_it_was_given_its_partition() {
    let (_cluster, client) = with_partitions(4).await;
    let mut options = ProducerOptions::default();
    options.name = Some("p".into());
    let named = client.producer_with("t", options.clone()).unwrap();
    let refusal = named.send(keyed("ann", "x")).await.err().unwrap();
    assert_eq!(refusal.reason(), Some(Reason::InvalidRequest));

    options.partition = Some(0);
    let placed = client.producer_with("t", options).unwrap().send(keyed("ann", "placed")).await;
    assert_eq!(placed.unwrap().await.unwrap().partition, 0);
    assert_eq!(client.describe_producer("t#0", "p").await.unwrap().next_sequence, 1);
    assert_eq!(records_in_all_partitions(&client).await, 1);
}

#[tokio::test]
async fn producers_are_listed_by_prefix_over_several_pages() {
    let (_cluster, client) = with_partitions(2).await;
    for name in
        (0..120).map(|number| format!("web/{number:03}")).chain(["other".into(), "x".into()])
    {
        let mut options = ProducerOptions::default();
        options.name = Some(name);
        options.partition = Some(1);
        let producer = client.producer_with("t", options).unwrap();
        producer.send(keyed("", "x")).await.unwrap().await.unwrap();
    }
    let listed = client.producers("t", "web/", usize::MAX).await.unwrap();
    assert!(
        listed
            .iter()
            .map(|producer| producer.id.clone())
            .eq((0..120).map(|number| format!("web/{number:03}")))
    );
    assert_eq!(
        (&*listed[0].partitions[0].topic, listed[0].partitions[0].next_sequence),
        ("t#1", 1)
    );
    assert_eq!(client.producers("t", "", 3).await.unwrap().len(), 3);
}
