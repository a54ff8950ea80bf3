//! A batch is stored and fetched as its producer packed it, and every feature sees its records.

use std::ops::Range;

use bytes::Bytes;
use cluster_tests::faults::flip;
use cluster_tests::kafka::code::*;
use cluster_tests::kafka::*;
use cluster_tests::queue::Queue;
use cluster_tests::{Cluster, NO_LIMIT, Node, wait_until};
use kafka_protocol::messages::produce_request::PartitionProduceData;
use kafka_protocol::records::Record;

use super::{EARLIEST, offset_at, start};

/// From here on, a fetched batch is the same as the one that was sent.
const CHECKSUM_POSITION: usize = 17;

fn value_of(number: i64) -> String {
    format!("{{\"reading\":{number},\"unit\":\"{}\"}}", "degrees ".repeat(20))
}

/// Each record's key is the last digit of its number, and its event time is the number.
fn readings(numbers: Range<i64>, codec: Codec) -> Bytes {
    let reading = |number: i64| Record {
        key: Some((number % 10).to_string().into()),
        timestamp: number,
        ..record(value_of(number))
    };
    packed(&batch(NO_PRODUCER, numbers.map(reading)), codec).into()
}

/// The topic `t` has 50 records, whose numbers are their offsets: a batch of ten in each codec.
async fn with_each_codec(size: usize) -> (Cluster, Connection) {
    let (cluster, mut node) = start(size).await;
    for (first, codec) in (0..).step_by(10).zip(Codec::ALL) {
        assert_eq!(node.produce("t", readings(first..first + 10, codec)).await, Ok(first as u64));
    }
    (cluster, node)
}

async fn fetch_from(node: &mut Connection, offset: i64) -> Bytes {
    node.fetch(&fetch_request("t", &[offset])).await.remove(0).records.unwrap()
}

/// The offsets that a Kafka consumer gets from `t`. Each record must have the value for its offset.
async fn fetched_offsets(node: &mut Connection, from: i64) -> Vec<i64> {
    let fetched = records(&node.fetch(&fetch_request("t", &[from])).await[0]);
    for record in &fetched {
        assert_eq!(
            (record.value.clone(), record.timestamp),
            (Some(value_of(record.offset).into()), record.offset)
        );
    }
    fetched.iter().map(|record| record.offset).collect()
}

/// The same for a gRPC client.
async fn read_offsets(node: &Node) -> Vec<i64> {
    let checked = |stored: raftlog_client::StoredRecord| {
        assert_eq!(stored.record.unwrap().value, value_of(stored.offset as i64));
        stored.offset as i64
    };
    node.records("t").await.into_iter().map(checked).collect()
}

#[tokio::test]
async fn every_node_serves_a_batch_as_it_was_sent_also_after_a_restart_and_a_move() {
    let (mut cluster, _) = with_each_codec(3).await;
    for step in ["status", "clean"] {
        cluster.run(step, "").await.ok();
        for node in &cluster.nodes {
            let mut node = Connection::to(node).await;
            for (first, codec) in (0..).step_by(10).zip(Codec::ALL) {
                let sent = readings(first..first + 10, codec);
                let fetched = fetch_from(&mut node, first + 3).await;
                assert_eq!(fetched[..8], first.to_be_bytes());
                assert_eq!(
                    fetched[CHECKSUM_POSITION..sent.len()],
                    sent[CHECKSUM_POSITION..],
                    "{codec:?}"
                );
            }
        }
        cluster.kill_all();
        cluster.start_all().await;
    }
}

#[tokio::test]
async fn every_kind_of_reader_sees_the_records_of_packed_batches() {
    let (cluster, mut node) = with_each_codec(1).await;
    assert_eq!(read_offsets(&cluster.nodes[0]).await, Vec::from_iter(0..50));
    assert_eq!(cluster.run("read t --last 1", "").await.ok(), value_of(49) + "\n");
    assert_eq!(offset_at(&mut node, 43).await, (43, 43));
    let found = cluster.client().find("t", "7", None, NO_LIMIT).await.unwrap();
    assert_eq!(Vec::from_iter(found.iter().map(|stored| stored.offset)), [47, 37, 27, 17, 7]);
    let queue = Queue::put(cluster.client(), |_| {}).await;
    let delivered = queue
        .next(100)
        .await
        .into_iter()
        .map(|delivery| delivery.record.unwrap().record.unwrap().value);
    assert_eq!(Vec::from_iter(delivered), Vec::from_iter((0..50).map(value_of)));
}

#[tokio::test]
async fn a_client_that_cannot_read_zstd_gets_the_records_unpacked() {
    let (_cluster, mut node) = with_each_codec(1).await;
    let fetched = node
        .call(9, &fetch_request("t", &[40]))
        .await
        .unwrap()
        .responses
        .remove(0)
        .partitions
        .remove(0);
    assert_eq!(
        (Codec::of(fetched.records.as_ref().unwrap()), records(&fetched).len()),
        (Codec::None, 10)
    );
}

#[tokio::test]
async fn other_producers_records_are_fetched_in_order_among_packed_batches() {
    let (cluster, mut node) = start(1).await;
    for first in [0, 3] {
        cluster.run("append t", value_of(first)).await.ok();
        node.produce("t", readings(first + 1..first + 3, Codec::Lz4)).await.unwrap();
    }
    cluster.run("append t", value_of(6)).await.ok();
    let fetched = records(&node.fetch(&fetch_request("t", &[0])).await[0]);
    let found =
        Vec::from_iter(fetched.into_iter().map(|record| (record.offset, record.value.unwrap())));
    assert_eq!(found, Vec::from_iter((0..7).map(|offset| (offset, value_of(offset).into()))));
}

#[tokio::test]
async fn a_truncation_inside_a_packed_batch_hides_the_records_before_it() {
    let (cluster, mut node) = with_each_codec(1).await;
    cluster.run("topic truncate t --before 45 --yes", "").await.ok();
    for step in ["status", "clean"] {
        cluster.run(step, "").await.ok();
        assert_eq!(fetched_offsets(&mut node, 45).await, Vec::from_iter(45..50));
    }
}

#[tokio::test]
async fn an_erased_record_is_served_from_no_packed_batch_and_restored_from_no_backup() {
    let (cluster, mut node) = with_each_codec(1).await;
    cluster.run("topic erase t --key 4 --yes", "").await.ok();
    let left = Vec::from_iter((0..50).filter(|offset| offset % 10 != 4));
    for step in ["status", "clean"] {
        cluster.run(step, "").await.ok();
        assert_eq!(fetched_offsets(&mut node, 0).await, left);
        assert_eq!(read_offsets(&cluster.nodes[0]).await, left);
    }
    let backup = cluster.run("backup -", "").await.stdout;
    let restored = Cluster::of(1).with_kafka().restore(&backup).await;
    let mut node = Connection::to(&restored.nodes[0]).await;
    assert_eq!(fetched_offsets(&mut node, 0).await, left);
    for (first, codec) in (0..).step_by(10).zip(Codec::ALL) {
        assert_eq!(Codec::of(&fetch_from(&mut node, first).await), codec);
    }
}

#[tokio::test]
async fn compaction_packs_what_is_left_of_a_batch_in_its_codec() {
    let (cluster, mut node) = with_each_codec(1).await;
    node.produce("t", readings(50..55, Codec::Gzip)).await.unwrap();
    cluster.run("topic update t --compact --yes", "").await.ok();
    cluster.run("clean", "").await.ok();
    assert_eq!(fetched_offsets(&mut node, 0).await, Vec::from_iter(45..55));
    assert_eq!(Codec::of(&fetch_from(&mut node, 0).await), Codec::Zstd);
}

#[tokio::test]
async fn a_damaged_packed_batch_is_repaired_and_not_served() {
    let (mut cluster, _) = with_each_codec(3).await;
    cluster.settle().await;
    let node = &mut cluster.nodes[0];
    node.stop().await;
    let sent = readings(40..50, Codec::Zstd);
    let segment = node.files("commitlog", "seg").remove(0);
    let position =
        memchr::memmem::find(&std::fs::read(&segment).unwrap(), &sent[CHECKSUM_POSITION..])
            .unwrap();
    flip(&segment, position as u64 + 60);
    node.start();
    node.wait_until_it_votes().await;
    assert_eq!(fetched_offsets(&mut Connection::to(node).await, 0).await, Vec::from_iter(0..50));
}

#[tokio::test]
async fn a_retry_in_another_codec_is_a_duplicate() {
    let (_cluster, mut node) = start(1).await;
    let first = batch((7, 0, 0), (0..3).map(|number| record(value_of(number))));
    for codec in Codec::ALL {
        assert_eq!(node.produce("t", packed(&first, codec).into()).await, Ok(0));
    }
    assert_eq!(node.fetch(&fetch_request("t", &[0])).await[0].high_watermark, 3);
}

#[tokio::test]
async fn a_topics_codec_replaces_a_producers() {
    let (cluster, mut node) = start(1).await;
    for (first, setting, expected) in
        [(0, "zstd", Codec::Zstd), (10, "lz4", Codec::Lz4), (20, "none", Codec::None)]
    {
        cluster.run(&format!("topic update t --compression {setting}"), "").await.ok();
        node.produce("t", readings(first..first + 10, Codec::Snappy)).await.unwrap();
        assert_eq!(Codec::of(&fetch_from(&mut node, first).await), expected);
    }
    assert_eq!(fetched_offsets(&mut node, 0).await, Vec::from_iter(0..30));
}

#[tokio::test]
async fn a_size_limit_counts_packed_bytes_and_keeps_at_least_so_many() {
    const LIMIT: usize = 64 << 10;
    let (cluster, mut node) = start(1).await;
    cluster.run("topic update t --max-size 64KiB --yes", "").await.ok();
    let sent = readings(0..1000, Codec::Zstd);
    let batches_kept = LIMIT.div_ceil(sent.len());
    for _ in 0..batches_kept + 5 {
        node.produce("t", sent.clone()).await.unwrap();
    }
    wait_until("the trim", async || offset_at(&mut node, EARLIEST).await.0 >= 5000).await;
    cluster.run("clean", "").await.ok();
    assert_eq!(offset_at(&mut node, EARLIEST).await.0, 5000);
}

#[tokio::test]
async fn the_partitions_of_a_request_share_an_entry_and_are_each_answered() {
    const PARTITIONS: i32 = 200;
    const OUT_OF_SEQUENCE: i32 = 77;
    let (cluster, mut node) = start(1).await;
    cluster.run(&format!("topic update t --partitions {PARTITIONS}"), "").await.ok();
    let request = |sequence_of: fn(i32) -> i32| {
        let partition = |number| {
            let records = batch((7, 0, sequence_of(number)), [record(value_of(number.into()))]);
            PartitionProduceData::default()
                .with_index(number)
                .with_records(Some(packed(&records, Codec::Zstd).into()))
        };
        let mut request = produce_request("t", Bytes::new());
        request.topic_data[0].partition_data = (0..PARTITIONS).map(partition).collect();
        request
    };
    node.call(8, &request(|_| 0)).await.unwrap();
    let applied = async || cluster.nodes[0].own_status().await.unwrap().applied_index.unwrap();
    let before = applied().await;
    let answer = node
        .call(8, &request(|number| if number == OUT_OF_SEQUENCE { 5 } else { 1 }))
        .await
        .unwrap();
    let entries = applied().await - before;
    assert!(entries < 10, "the request took {entries} entries");
    for (number, answer) in (0..PARTITIONS).zip(&answer.responses[0].partition_responses) {
        let expected =
            if number == OUT_OF_SEQUENCE { (OUT_OF_ORDER_SEQUENCE_NUMBER, -1) } else { (NONE, 1) };
        assert_eq!((answer.error_code, answer.base_offset), expected);
    }
    assert_eq!(
        cluster.run("read t --partition 123", "").await.ok(),
        (value_of(123) + "\n").repeat(2)
    );
}
