//! Setting and showing a topic's compression.

use cluster_tests::grpc::*;
use cluster_tests::{Cluster, NO_LIMIT};
use raftlog_client::{Compression, Reason, Selection, Start, TopicSettings};

async fn described(cluster: &Cluster) -> serde_json::Value {
    cluster.run("topic describe t --json", "").await.json()["compression"].clone()
}

#[tokio::test]
async fn the_commands_set_a_compression_that_lasts_until_it_is_changed() {
    let cluster = Cluster::of(1).start().await;
    cluster.run("topic create t", "").await.ok();
    assert_eq!(described(&cluster).await, "producer");
    for setting in ["none", "lz4", "producer", "zstd"] {
        cluster.run(&format!("topic update t --compression {setting}"), "").await.ok();
        assert_eq!(described(&cluster).await, setting);
    }
    cluster.run("topic update t --partitions 2", "").await.ok();
    assert!(cluster.run("topic describe t", "").await.ok().contains("compression: zstd"));
    assert!(cluster.nodes[0].http("/topic?name=t").await.contains("compression: zstd"));
    cluster.run("topic update t --compression brotli", "").await.assert_failed(2, "brotli");
}

#[tokio::test]
async fn a_topic_with_a_codec_takes_less_room_and_gives_the_same_records() {
    let cluster = Cluster::of(1).start().await;
    let client = cluster.client();
    let records = vec![record("again ".repeat(100)); 100];
    for compression in [Compression::Lz4, Compression::Zstd] {
        let topic = compression.as_str_name();
        let settings =
            TopicSettings { compression: compression.into(), ..TopicSettings::default() };
        client.create_topic(topic, settings).await.unwrap();
        assert_eq!(
            client.topic_details(topic).await.unwrap().settings.unwrap().compression(),
            compression
        );

        client.producer(topic).unwrap().send_batch(records.clone()).await.unwrap().await.unwrap();
        let read = client.read(topic, Start::Oldest, NO_LIMIT).await.unwrap().records;
        assert_eq!(Vec::from_iter(read.into_iter().filter_map(|stored| stored.record)), records);
        let bytes = client.measure_topic(topic, Selection::default()).await.unwrap().bytes;
        assert!(bytes < 6_000, "60,000 bytes take {bytes} in {topic}");
    }
}

#[tokio::test]
async fn an_unknown_compression_is_refused() {
    let cluster = Cluster::of(1).start().await;
    let settings = TopicSettings { compression: 99, ..TopicSettings::default() };
    let refusal = cluster.client().create_topic("t", settings).await.unwrap_err();
    assert_eq!(refusal.reason(), Some(Reason::InvalidRequest));
    assert_eq!(cluster.client().topics().await.unwrap(), []);
}

#[tokio::test]
async fn a_lower_size_limit_warns_of_all_the_small_packed_records_that_it_deletes() {
    let cluster = Cluster::of(1).start().await;
    let log = connect(&cluster.nodes[0]);
    let values = || vec![vec![b'x'; 1000].into(); 100];
    cluster.run("topic create t --compression zstd", "").await.ok();
    for _ in 0..9 {
        append(&log, batch_of("t", values())).await.unwrap();
    }
    cluster.run("topic update t --compression none", "").await.ok();
    append(&log, batch_of("t", values())).await.unwrap();
    let updated = cluster.run("topic update t --max-size 64KiB --yes", "").await;
    assert!(updated.stderr.contains("deletes about 934 of the 1000 records"), "{updated:?}");
    let first = async || cluster.client().describe_topic("t").await.unwrap().first_offset;
    cluster_tests::wait_until("the trim", async || first().await == 934).await;
}

#[tokio::test]
async fn a_large_packed_topic_is_counted_without_its_erased_records() {
    let cluster = Cluster::of(1).start().await;
    cluster.run("topic create t --compression lz4", "").await.ok();
    let client = cluster.client();
    let records =
        Vec::from_iter((0..10_000).map(|number| keyed(&(number % 1000).to_string(), "value")));
    let fill = async || client.append("t", records.clone()).await.unwrap();
    fill().await;
    for key in ["0", "31", "999"] {
        client.erase_key("t", key).await.unwrap();
        fill().await;
    }
    let erased = 10 + 20 + 30;
    assert_eq!(
        client.measure_topic("t", Selection::default()).await.unwrap().records,
        40_000 - erased
    );
    let deleted = cluster.run("topic delete t --yes", "").await;
    assert!(deleted.stderr.contains("with 40000 records"), "{deleted:?}");
}
