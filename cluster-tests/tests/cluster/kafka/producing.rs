//! Produce: what is stored once, what is refused, and what the producer is told.

use cluster_tests::kafka::code::*;
use cluster_tests::kafka::*;
use kafka_protocol::records::Record;

use super::{LATEST, offset_at, start, words};

#[tokio::test]
async fn a_producers_sequence_wraps_around() {
    let (cluster, mut node) = start(2).await;
    let before_the_wrap = words((7, 0, i32::MAX), "a");
    assert_eq!(node.produce("t", before_the_wrap.clone()).await, Ok(0));
    assert_eq!(node.produce("t", words((7, 0, 0), "b c")).await, Ok(1));
    assert_eq!(node.produce("t", before_the_wrap).await, Ok(0));
    assert_eq!(cluster.run("read t", "").await.ok(), "a\nb\nc\n");
}

#[tokio::test]
async fn a_batch_that_skips_a_sequence_is_refused_even_in_a_new_epoch() {
    let (cluster, mut node) = start(2).await;
    assert_eq!(node.produce("t", words((7, 0, 0), "a b")).await, Ok(0));
    assert_eq!(
        node.produce("t", words((7, 0, 3), "skips")).await,
        Err(OUT_OF_ORDER_SEQUENCE_NUMBER)
    );
    assert_eq!(
        node.produce("t", words((7, 1, 2), "not at 0")).await,
        Err(OUT_OF_ORDER_SEQUENCE_NUMBER)
    );
    assert_eq!(cluster.run("read t", "").await.ok(), "a\nb\n");
}

#[tokio::test]
async fn a_new_epoch_fences_the_old_one_through_a_cleaning_and_a_restart() {
    let (mut cluster, mut node) = start(3).await;
    assert_eq!(node.produce("t", words((7, 0, 0), "a b")).await, Ok(0));
    assert_eq!(node.produce("t", words((7, 1, 0), "c")).await, Ok(2));

    cluster.run("clean", "").await.ok();
    cluster.kill_all();
    cluster.start_all().await;
    let mut node = Connection::to(&cluster.nodes[0]).await;
    assert_eq!(node.produce("t", words((7, 0, 2), "fenced")).await, Err(INVALID_PRODUCER_EPOCH));
    assert_eq!(node.produce("t", words((7, 1, 0), "c")).await, Ok(2));
    assert_eq!(cluster.run("read t", "").await.ok(), "a\nb\nc\n");
}

#[tokio::test]
async fn a_retry_that_is_too_old_to_recognise_ends_its_producers_epoch() {
    let (_cluster, mut node) = start(1).await;
    for sequence in 0..=raftlog_proto::limits::PRODUCER_BATCHES as i32 {
        node.produce("t", words((7, 0, sequence), "a")).await.unwrap();
    }
    assert_eq!(node.produce("t", words((7, 0, 0), "a")).await, Err(UNKNOWN_SERVER_ERROR));
    assert_eq!(
        node.produce("t", words((7, 0, 0), "the next batch")).await,
        Err(OUT_OF_ORDER_SEQUENCE_NUMBER)
    );
}

#[tokio::test]
async fn no_batch_overtakes_a_new_producers_first_one() {
    let (cluster, mut node) = start(1).await;
    let mut mangled = words((7, 0, 0), "a").to_vec();
    *mangled.last_mut().unwrap() ^= 1;
    assert_eq!(node.produce("t", mangled.into()).await, Err(CORRUPT_MESSAGE));
    assert_eq!(node.produce("t", words((7, 0, 1), "b")).await, Err(OUT_OF_ORDER_SEQUENCE_NUMBER));
    assert_eq!(node.produce("t", words((7, 0, 0), "a")).await, Ok(0));
    assert_eq!(node.produce("t", words((7, 0, 1), "b")).await, Ok(1));
    assert_eq!(cluster.nodes[0].metric("raftlog_append_seconds_count").await, Some(2.0));
}

#[tokio::test]
async fn a_batch_that_can_never_be_stored_is_refused_without_stopping_its_producer() {
    let (_cluster, mut node) = start(1).await;
    let long_key = Record { key: Some(vec![0; 40_000].into()), ..record("a") };
    let transactional = Record { transactional: true, ..record("a") };
    for (bad, code) in [
        (batch((2, 0, 0), [long_key]), INVALID_RECORD),
        (batch(NO_PRODUCER, [record(vec![0; 5 << 20])]), MESSAGE_TOO_LARGE),
        (batch((1, 0, 0), [transactional]), TRANSACTIONAL_ID_AUTHORIZATION_FAILED),
    ] {
        assert_eq!(node.produce("t", bad).await, Err(code));
    }
    assert_eq!(node.produce("t", words((2, 0, 1), "a")).await, Ok(0));
}

#[tokio::test]
async fn a_batch_creates_no_topic() {
    let (cluster, mut node) = start(1).await;
    assert_eq!(
        node.produce("absent", words(NO_PRODUCER, "a")).await,
        Err(UNKNOWN_TOPIC_OR_PARTITION)
    );
    assert_eq!(cluster.client().topics().await.unwrap().len(), 1);
}

#[tokio::test]
async fn with_acks_0_a_batch_is_stored_with_no_answer() {
    let (_cluster, mut node) = start(1).await;
    node.send(8, &produce_request("t", words(NO_PRODUCER, "a")).with_acks(0)).await.unwrap();
    assert_eq!(offset_at(&mut node, LATEST).await.0, 1);
}

#[tokio::test]
async fn with_acks_0_an_error_closes_the_connection() {
    let (cluster, mut node) = start(1).await;
    node.send(8, &produce_request("absent", words(NO_PRODUCER, "a")).with_acks(0)).await.unwrap();
    assert!(node.is_closed().await);
    assert_eq!(cluster.client().topics().await.unwrap().len(), 1);
}
