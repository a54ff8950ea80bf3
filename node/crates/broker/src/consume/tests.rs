//! Polls and streams that follow a partition, on a node in memory.

use std::ops::Range;
use std::pin::pin;

use futures_util::StreamExt;
use futures_util::future::{join, ready};
use prost::Message;
use raftlog_proto::partition_name;
use raftlog_proto::v1::Record;
use raftlog_runtime::net::{MemoryPool, Meter};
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

fn named(number: u32) -> TopicPartition {
    TopicPartition { topic: TOPIC.into(), number }
}

fn from(offset: u64) -> Wanted {
    Wanted { from: Offset(offset), max_bytes: 1000, ..Wanted::default() }
}

fn meter() -> Arc<Meter> {
    MemoryPool::unlimited().meter([127, 0, 0, 1].into())
}

/// These partitions, from their starts.
fn set_of(numbers: Range<u32>) -> PollSet {
    let mut set = PollSet::new(meter().charge(0));
    numbers.for_each(|number| set.set(&named(number), from(0)));
    set
}

/// It waits for one byte, and has room for all.
fn usual() -> Poll {
    Poll {
        query: Query::Kafka { reads_zstd: true },
        min_bytes: 1,
        max_bytes: 1000,
        max_wait: LONG,
        reports_gaps: false,
        waits_past_the_end: false,
        has_other_format: |_| false,
        meter: meter(),
    }
}

fn at_once() -> Poll {
    Poll { max_wait: Duration::ZERO, ..usual() }
}

/// For each partition that is answered for, its page as text, or else its error's reason.
async fn pages(broker: &Broker, set: &mut PollSet, poll: Poll) -> Vec<String> {
    let metadata = broker.topics.metadata(&Caller::Anonymous).await.unwrap();
    let polled = broker
        .reader
        .poll::<Values, Values>(&Caller::Anonymous, metadata, set, &poll)
        .await
        .unwrap();
    let shown = |polled: Result<Polled<Vec<u8>>, Error>| match polled {
        Ok(polled) => String::from_utf8(polled.page.unwrap_or_default()).unwrap(),
        Err(error) => error.reason().as_str().to_owned(),
    };
    polled.into_values().map(shown).collect()
}

#[tokio::test]
async fn an_append_to_any_partition_ends_the_wait() {
    let broker = Broker::for_test(3).await;
    let last = partition_name(TOPIC, 2);
    let (pages, ()) =
        join(pages(&broker, &mut set_of(0..3), usual()), append(&broker, &last, &["c"])).await;
    assert_eq!(pages, ["", "", "c"]);
}

#[tokio::test]
async fn a_later_poll_answers_only_for_the_partitions_that_have_changed() {
    let broker = Broker::for_test(3).await;
    let set = &mut set_of(0..3);
    assert_eq!(pages(&broker, set, at_once()).await, ["", "", ""]);
    append(&broker, &partition_name(TOPIC, 1), &["b"]).await;
    assert_eq!(pages(&broker, set, usual()).await, ["b"]);
    // The reader has not moved on, and so gets the page again.
    assert_eq!(pages(&broker, set, usual()).await, ["b"]);
    set.set(&named(1), from(1));
    assert_eq!(pages(&broker, set, at_once()).await, [""; 0]);
}

#[tokio::test]
async fn a_partition_that_has_been_removed_ends_no_wait() {
    let broker = Broker::for_test(2).await;
    let set = &mut set_of(0..2);
    pages(&broker, set, at_once()).await;
    set.remove(&named(0));
    append(&broker, TOPIC, &["a"]).await;
    let second = partition_name(TOPIC, 1);
    let (pages, ()) = join(pages(&broker, set, usual()), append(&broker, &second, &["b"])).await;
    assert_eq!(pages, ["b"]);
}

#[tokio::test]
async fn a_poll_waits_until_its_partitions_have_enough_between_them() {
    let broker = Broker::for_test(2).await;
    let values = ["a", "b", "c"].map(|letter| letter.repeat(300));
    append(&broker, TOPIC, &[&values[0]]).await;
    let more = async {
        append(&broker, &partition_name(TOPIC, 1), &[&values[1]]).await;
        append(&broker, TOPIC, &[&values[2]]).await;
    };
    let (pages, ()) =
        join(pages(&broker, &mut set_of(0..2), Poll { min_bytes: 900, ..usual() }), more).await;
    assert_eq!(pages, [[&values[0][..], &values[2]].concat(), values[1].clone()]);
}

#[tokio::test]
async fn at_its_deadline_a_poll_returns_what_there_is() {
    let broker = Broker::for_test(1).await;
    append(&broker, TOPIC, &["a"]).await;
    let poll = Poll { min_bytes: 900, max_wait: Duration::from_millis(20), ..usual() };
    assert_eq!(pages(&broker, &mut set_of(0..1), poll).await, ["a"]);
}

#[tokio::test]
async fn one_partitions_error_costs_the_others_nothing() {
    let broker = Broker::for_test(2).await;
    append(&broker, TOPIC, &["a"]).await;
    let set = &mut set_of(0..3);
    set.set(&named(1), from(7));
    let poll = Poll { min_bytes: 900, ..usual() };
    assert_eq!(pages(&broker, set, poll).await, ["a", "OFFSET_OUT_OF_RANGE", "TOPIC_NOT_FOUND"]);
}

#[tokio::test]
async fn only_the_first_record_may_exceed_the_limit() {
    let broker = Broker::for_test(2).await;
    append(&broker, TOPIC, &["large", "second"]).await;
    append(&broker, &partition_name(TOPIC, 1), &["other"]).await;
    assert_eq!(
        pages(&broker, &mut set_of(0..2), Poll { max_bytes: 2, ..usual() }).await,
        ["large", ""]
    );
}

#[tokio::test]
async fn partitions_take_turns_to_get_the_room() {
    let broker = Broker::for_test(2).await;
    append(&broker, TOPIC, &["a"]).await;
    append(&broker, &partition_name(TOPIC, 1), &["b"]).await;
    let set = &mut set_of(0..2);
    for expected in ["a", "b", "a"] {
        assert_eq!(pages(&broker, set, Poll { max_bytes: 1, ..usual() }).await.concat(), expected);
    }
}

#[tokio::test]
async fn deleting_the_topic_ends_the_wait() {
    let broker = Broker::for_test(2).await;
    let delete = broker.topics.change(&Caller::Anonymous, TOPIC, None, Change::Delete);
    let (pages, deleted) = join(pages(&broker, &mut set_of(1..2), usual()), delete).await;
    assert_eq!((pages, deleted), (vec!["TOPIC_NOT_FOUND".to_owned()], Ok(())));
}

#[tokio::test]
async fn a_poll_goes_on_with_a_topic_that_is_made_again_unseen() {
    let broker = Broker::for_test(1).await;
    let set = &mut set_of(0..1);
    let mut waiting = pin!(pages(&broker, set, usual()));
    // The poll runs only as far as its wait, and then not until the new topic exists.
    assert!(timeout(Duration::from_millis(50), &mut waiting).await.is_err());
    broker.topics.change(&Caller::Anonymous, TOPIC, None, Change::Delete).await.unwrap();
    let settings = SettingsChange::default();
    broker.topics.create(&Caller::Anonymous, TOPIC.into(), settings).await.unwrap();
    let (pages, ()) = join(timeout(LONG / 10, waiting), append(&broker, TOPIC, &["new"])).await;
    assert_eq!(pages.unwrap(), ["new"]);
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
