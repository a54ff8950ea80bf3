//! A Kafka consumer that reads the main topic and the table in one fetch session.
//!
//! Like a real client, it names only the partitions whose offsets have moved, and drops the records of
//! a batch that lie before its offset. Now and then it seeks back, pauses a partition or reconnects.
//! Once the run stops it does none of that, so a session that overlooks new records never lets it end.

use std::io;
use std::sync::atomic::Ordering;
use std::time::Duration;

use bytes::Buf;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic, ForgottenTopic};
use kafka_protocol::messages::fetch_response::PartitionData;
use kafka_protocol::messages::{FetchRequest, FetchResponse};
use rand::RngExt;
use rand::rngs::StdRng;
use tokio::sync::SetOnce;
use tokio::time::{sleep, timeout};

use super::clients;
use super::history::table::{self, PARTITIONS, Page};
use super::history::{Read, Value};
use super::kafka::KafkaClient;
use crate::kafka::{self, Codec, Connection, code, text};

const MAX_WAIT_MS: i32 = 200;
const ANSWER_TIMEOUT: Duration = Duration::from_secs(4);
const RETRY_PAUSE: Duration = Duration::from_millis(20);
const NO_SESSION: i32 = 0;

pub(super) struct SessionReader {
    kafka: KafkaClient,
    rng: StdRng,
    /// The table's partitions in their order, and then the main topic.
    cursors: Vec<Cursor>,
}

struct Cursor {
    topic: &'static str,
    partition: i32,
    offset: u64,
    /// The offset that the node has, if the partition is in the session.
    in_session: Option<u64>,
}

#[derive(Default)]
struct Session {
    id: i32,
    epoch: i32,
}

/// The codec of each of a partition's batches, and the offset after it.
fn batch_headers(partition: &PartitionData) -> Vec<(Codec, u64)> {
    let mut rest = partition.records.as_deref().unwrap_or_default();
    let mut headers = Vec::new();
    while !rest.is_empty() {
        let base_offset = (&rest[..8]).get_u64();
        let length = (&rest[8..12]).get_u32();
        let last_offset_delta = (&rest[23..27]).get_u32();
        headers.push((Codec::of(rest), base_offset + u64::from(last_offset_delta) + 1));
        rest.advance(12 + length as usize);
    }
    headers
}

impl SessionReader {
    pub fn new(kafka: KafkaClient, rng: StdRng) -> Self {
        let table = (0..PARTITIONS as i32).map(|partition| (table::TOPIC, partition));
        let cursor = |(topic, partition)| Cursor { topic, partition, offset: 0, in_session: None };
        Self { kafka, rng, cursors: table.chain([(clients::TOPIC, 0)]).map(cursor).collect() }
    }

    /// Reads until it has reached `ends` in the table.
    pub async fn run(mut self, ends: &SetOnce<[u64; PARTITIONS]>) {
        while !self.has_reached(ends) {
            let connecting = (self.kafka.dial)(self.kafka.clients.any_node(&mut self.rng));
            if let Ok(Ok(mut node)) = timeout(ANSWER_TIMEOUT, connecting).await {
                // A broken connection is the end of its session, and no more.
                _ = self.follow(&mut node, ends).await;
            }
            sleep(RETRY_PAUSE).await;
        }
    }

    fn has_reached(&self, ends: &SetOnce<[u64; PARTITIONS]>) -> bool {
        let is_there = |(cursor, end): (&Cursor, &u64)| cursor.offset >= *end;
        ends.get().is_some_and(|ends| self.cursors.iter().zip(ends).all(is_there))
    }

    async fn follow(
        &mut self,
        node: &mut Connection,
        ends: &SetOnce<[u64; PARTITIONS]>,
    ) -> io::Result<()> {
        let mut session = Session::default();
        while !self.has_reached(ends) {
            let mut paused = None;
            if self.kafka.clients.pace.goes_on(&mut self.rng, 8).await {
                let place = self.rng.random_range(0..self.cursors.len());
                match self.rng.random_range(0..100) {
                    0..2 => break,
                    2..8 => paused = Some(place),
                    8..20 => self.seek_back(place),
                    _ => {}
                }
            }
            let request = self.request(&session, paused);
            let began = self.kafka.clients.now();
            let answer = timeout(ANSWER_TIMEOUT, node.call(11, &request)).await??;
            if answer.error_code != code::NONE {
                let code = answer.error_code;
                self.kafka.clients.complain(format!("a fetch session got error {code}"));
                break;
            }
            let is_incremental = session.id != NO_SESSION;
            self.kafka.clients.history.lock().table.incremental_fetches +=
                usize::from(is_incremental);
            // The last release opens no session.
            let epoch = if answer.session_id == NO_SESSION { 0 } else { session.epoch + 1 };
            session = Session { id: answer.session_id, epoch };
            if !self.take_answer(answer, began) {
                sleep(RETRY_PAUSE).await;
            }
        }
        Ok(())
    }

    /// That mostly lands inside a batch, and in the table often among records that have been compacted.
    fn seek_back(&mut self, place: usize) {
        let cursor = &mut self.cursors[place];
        let is_far = cursor.topic == table::TOPIC && self.rng.random_bool(0.3);
        let most = if is_far { cursor.offset } else { cursor.offset.min(10) };
        cursor.offset -= self.rng.random_range(0..=most);
    }

    fn request(&mut self, session: &Session, paused: Option<usize>) -> FetchRequest {
        let mut request = FetchRequest::default()
            .with_session_id(session.id)
            .with_session_epoch(session.epoch)
            .with_min_bytes(1)
            .with_max_wait_ms(MAX_WAIT_MS)
            // A small limit leaves partitions for the next fetch, which does not name them again.
            .with_max_bytes([500, 1 << 20][self.rng.random_range(0..2)]);
        for (place, cursor) in self.cursors.iter_mut().enumerate() {
            let wanted = (paused != Some(place)).then_some(cursor.offset);
            let known = std::mem::replace(&mut cursor.in_session, wanted);
            if wanted == known.filter(|_| session.id != NO_SESSION) {
                continue;
            }
            let topic = text(cursor.topic).into();
            let Some(offset) = wanted else {
                let forgotten = ForgottenTopic::default().with_topic(topic);
                request
                    .forgotten_topics_data
                    .push(forgotten.with_partitions(vec![cursor.partition]));
                continue;
            };
            if request.topics.last().is_none_or(|last| last.topic != topic) {
                request.topics.push(FetchTopic::default().with_topic(topic));
            }
            let partition = FetchPartition::default()
                .with_partition(cursor.partition)
                .with_fetch_offset(offset as i64)
                .with_partition_max_bytes(1 << 20);
            request.topics.last_mut().unwrap().partitions.push(partition);
        }
        request
    }

    /// Returns false if a partition had an error.
    fn take_answer(&mut self, answer: FetchResponse, began: Duration) -> bool {
        let mut is_well = true;
        for topic in answer.responses {
            for partition in topic.partitions {
                let is_named = |cursor: &Cursor| {
                    cursor.topic == topic.topic.as_str()
                        && cursor.partition == partition.partition_index
                        && cursor.in_session.is_some()
                };
                let place = self.cursors.iter().position(is_named);
                self.take_page(place.expect("an answer is for what was asked"), &partition, began);
                is_well &= partition.error_code == code::NONE;
            }
        }
        is_well
    }

    fn take_page(&mut self, place: usize, partition: &PartitionData, began: Duration) {
        let clients = &self.kafka.clients;
        let cursor = &mut self.cursors[place];
        let from = cursor.offset;
        if partition.error_code == code::OFFSET_OUT_OF_RANGE {
            match cursor.topic {
                // Retention has overtaken the reader.
                clients::TOPIC => cursor.offset = clients.length.load(Ordering::Relaxed),
                _ => clients.complain(format!("{from} is out of range in the table")),
            }
        }
        let headers = batch_headers(partition);
        let Some(&(_, next)) = headers.last() else { return };
        if next <= from {
            return clients.complain(format!("a fetch from {from} ended at {next}"));
        }
        cursor.offset = next;
        let records = kafka::records(partition).into_iter();
        let records = records
            .filter(|record| !record.control && record.offset as u64 >= from)
            .map(|record| (record.offset as u64, Value::of(&record.value.unwrap_or_default())))
            .collect();
        let mut history = clients.history.lock();
        history.table.packed_batches +=
            headers.iter().filter(|(codec, _)| *codec != Codec::None).count();
        if cursor.topic == clients::TOPIC {
            history.reads.push(Read { during: began..clients.now(), from, records, end: None });
        } else {
            history.table.pages.push(Page { partition: place, offsets: from..next, records });
        }
    }
}
