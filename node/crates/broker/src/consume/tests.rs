//! Polls and streams that follow a partition, on a node in memory.

use std::pin::pin;

use futures_util::StreamExt;
use futures_util::future::{join, ready};
use prost::Message;
use raftlog_proto::partition_name;
use raftlog_proto::v1::Record;
use raftlog_runtime::net::MemoryPool;
use raftlog_store::read::page::StoredRecord;
use tokio::time::timeout;

use super::*;
use crate::metadata::TopicPartition;
use crate::test_support::{TOPIC, append_request};
use crate::topics::Change;
use crate::{Broker, SettingsChange};

/// A test that waits so long has failed.
const LONG: Duration = Duration::from_secs(300);
const DEFAULT_LIMIT: u32 = 0;

/// A page is its records' values, one after another.
struct Values;

fn value_of(record: &StoredRecord) -> Bytes {
    Record::decode(record.encoded.clone()).unwrap().value
}

impl PageFormat for Values {
    type Encoded = Vec<u8>;

    fn size_of(record: &StoredRecord) -> usize {
        value_of(record).len()
    }

    fn encode(page: Page, _: PagePermit) -> Vec<u8> {
        page.records.iter().flat_map(value_of).collect()
    }
}

async fn append(broker: &Broker, partition: &str, values: &[&str]) {
    let batch = broker.validated(&append_request(partition, values)).await.unwrap();
    broker.appender.append(batch).await.unwrap();
}

/// A poll of so many partitions from their starts. It waits for one byte, and has room for all.
fn poll_of(partitions: u32) -> Poll {
    let from_the_start = |number| FetchPartition {
        partition: TopicPartition { topic: TOPIC.into(), number },
        from: Offset(0),
        max_bytes: 1000,
    };
    Poll {
        partitions: (0..partitions).map(from_the_start).collect(),
        turn: 0,
        min_bytes: 1,
        max_bytes: 1000,
        max_wait: LONG,
        reports_gaps: false,
        has_other_format: |_| false,
        meter: MemoryPool::unlimited().meter([127, 0, 0, 1].into()),
    }
}

/// Each partition's page as text, or else its error's reason.
async fn pages(broker: &Broker, poll: Poll) -> Vec<String> {
    let polled = broker.reader.poll::<Values, Values>(&Caller::Anonymous, poll).await.unwrap();
    let shown = |polled: Result<Polled<Vec<u8>>, Error>| match polled {
        Ok(polled) => String::from_utf8(polled.page.unwrap_or_default()).unwrap(),
        Err(error) => error.reason().as_str().to_owned(),
    };
    polled.into_iter().map(shown).collect()
}

#[tokio::test]
async fn an_append_to_any_partition_ends_the_wait() {
    let broker = Broker::for_test(3).await;
    let last = partition_name(TOPIC, 2);
    let (pages, ()) = join(pages(&broker, poll_of(3)), append(&broker, &last, &["c"])).await;
    assert_eq!(pages, ["", "", "c"]);
}

#[tokio::test]
async fn a_poll_waits_until_its_partitions_have_enough_between_them() {
    let broker = Broker::for_test(2).await;
    append(&broker, TOPIC, &["a"]).await;
    let more = async {
        append(&broker, &partition_name(TOPIC, 1), &["b"]).await;
        append(&broker, TOPIC, &["c"]).await;
    };
    let (pages, ()) = join(pages(&broker, Poll { min_bytes: 3, ..poll_of(2) }), more).await;
    assert_eq!(pages, ["ac", "b"]);
}

#[tokio::test]
async fn at_its_deadline_a_poll_returns_what_there_is() {
    let broker = Broker::for_test(1).await;
    append(&broker, TOPIC, &["a"]).await;
    let poll = Poll { min_bytes: 100, max_wait: Duration::from_millis(20), ..poll_of(1) };
    assert_eq!(pages(&broker, poll).await, ["a"]);
}

#[tokio::test]
async fn one_partitions_error_costs_the_others_nothing() {
    let broker = Broker::for_test(2).await;
    append(&broker, TOPIC, &["a"]).await;
    let mut poll = Poll { min_bytes: 100, ..poll_of(3) };
    poll.partitions[1].from = Offset(7);
    assert_eq!(pages(&broker, poll).await, ["a", "OFFSET_OUT_OF_RANGE", "TOPIC_NOT_FOUND"]);
}

#[tokio::test]
async fn only_the_first_record_may_exceed_the_limit() {
    let broker = Broker::for_test(2).await;
    append(&broker, TOPIC, &["large", "second"]).await;
    append(&broker, &partition_name(TOPIC, 1), &["other"]).await;
    assert_eq!(pages(&broker, Poll { max_bytes: 2, ..poll_of(2) }).await, ["large", ""]);
}

#[tokio::test]
async fn the_turn_decides_which_partition_gets_the_room() {
    let broker = Broker::for_test(2).await;
    append(&broker, TOPIC, &["a"]).await;
    append(&broker, &partition_name(TOPIC, 1), &["b"]).await;
    assert_eq!(pages(&broker, Poll { max_bytes: 1, turn: 1, ..poll_of(2) }).await, ["", "b"]);
}

#[tokio::test]
async fn deleting_the_topic_ends_the_wait() {
    let broker = Broker::for_test(2).await;
    let delete = broker.topics.change(&Caller::Anonymous, TOPIC, None, Change::Delete);
    let mut poll = poll_of(2);
    poll.partitions.remove(0);
    let (pages, deleted) = join(pages(&broker, poll), delete).await;
    assert_eq!((pages, deleted), (vec!["TOPIC_NOT_FOUND".to_owned()], Ok(())));
}

#[tokio::test]
async fn a_topic_that_is_made_again_unseen_ends_the_wait() {
    let broker = Broker::for_test(1).await;
    let mut waiting = pin!(pages(&broker, poll_of(1)));
    // The poll runs only as far as its wait, and then not until the new topic exists.
    assert!(timeout(Duration::from_millis(50), &mut waiting).await.is_err());
    broker.topics.change(&Caller::Anonymous, TOPIC, None, Change::Delete).await.unwrap();
    let settings = SettingsChange::default();
    broker.topics.create(&Caller::Anonymous, TOPIC.into(), settings).await.unwrap();
    assert_eq!(timeout(LONG / 10, waiting).await.unwrap(), [""]);
}

#[tokio::test]
async fn a_follower_of_a_topic_to_come_gets_each_append() {
    let broker = Broker::for_test(1).await;
    let request = ReadRequest {
        partition: "later".into(),
        start: Start::Earliest,
        tags: Vec::new(),
        limits: Limits::new(DEFAULT_LIMIT, DEFAULT_LIMIT),
        consistency: Consistency::Local,
    };
    let following = broker.reader.follow::<Values>(Caller::Anonymous, request, TopicPin::Any);
    let (_id, pages) = following.await.unwrap();
    let mut pages = Box::pin(pages);
    assert_eq!(pages.next().await, Some(Ok(Vec::new())));
    for value in ["a", "b"] {
        let with_records = pages.by_ref().filter(|page| ready(page != &Ok(Vec::new())));
        let ((page, _rest), ()) =
            join(with_records.into_future(), append(&broker, "later", &[value])).await;
        assert_eq!(page, Some(Ok(value.into())));
    }
}
