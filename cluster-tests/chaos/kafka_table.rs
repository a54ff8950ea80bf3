//! A Kafka producer whose requests have batches for several partitions of a compacted topic.
//!
//! The batches of a request share an entry. Most of their records are soon superseded and a few never
//! are, so the cleaner has to pack what is left of a batch again.

use std::time::Duration;

use kafka_protocol::messages::produce_request::PartitionProduceData;
use kafka_protocol::records::Record;
use raftlog_client::{Error, TopicSettings};
use rand::RngExt;
use rand::rngs::StdRng;
use tokio::sync::SetOnce;
use tokio::time::sleep;

use super::applications::{Applications, padded};
use super::history::Value;
use super::history::table::{PARTITIONS, Row, TOPIC};
use super::kafka::{FORGOTTEN, KafkaClient, RETRIABLE, in_any_codec};
use super::kafka_reader::SessionReader;
use crate::kafka::{self, code};

/// Each other key is used once.
const BUSY_KEYS: u64 = 3;
const NO_ROOM: &str = "no room for a new producer";

pub(super) struct TableProducer {
    pub shared: Applications,
    pub kafka: KafkaClient,
    pub rng: StdRng,
}

enum Sent {
    All,
    /// The cluster's table of producers is full, so it refuses a new one.
    NoRoom,
}

struct Batch {
    data: PartitionProduceData,
    /// Its records' places in the history.
    rows: Vec<usize>,
}

impl TableProducer {
    /// Writes until the run stops, and lets the reader go on until it has all that was acknowledged.
    pub async fn run_beside(mut self, reader: SessionReader) -> Result<(), Error> {
        let settings = TopicSettings {
            partitions: Some(PARTITIONS as u32),
            compact: Some(true),
            max_age_ms: Some(0),
            ..Default::default()
        };
        self.shared.client.create_topic(TOPIC, settings).await?;
        let ends = SetOnce::new();
        let produce = async {
            self.produce().await;
            ends.set(self.acknowledged_ends()).unwrap();
        };
        futures_util::future::join(produce, reader.run(&ends)).await;
        Ok(())
    }

    fn acknowledged_ends(&self) -> [u64; PARTITIONS] {
        let rows = &self.shared.history.lock().table.rows;
        std::array::from_fn(|partition| {
            let rows = rows.iter().filter(|row| row.partition == partition);
            rows.filter_map(|row| row.offset).max().map_or(0, |last| last + 1)
        })
    }

    async fn produce(&mut self) {
        while let Some(id) = self.kafka.new_producer_id(&mut self.rng).await {
            let mut sequences = [0; PARTITIONS];
            loop {
                if !self.shared.pace.goes_on(&mut self.rng, 25).await {
                    return;
                }
                let left_out = self.rng.random_range(0..2 * PARTITIONS);
                let partitions = (0..PARTITIONS).filter(|&partition| partition != left_out);
                let batches = partitions
                    .map(|partition| self.batch(id, partition, &mut sequences[partition]))
                    .collect();
                match self.send_until_acknowledged(batches).await {
                    Ok(Sent::All) => {}
                    Ok(Sent::NoRoom) => break,
                    Err(code) if FORGOTTEN.contains(&code) => break,
                    Err(code) => {
                        let problem = format!("the table's producer got error {code}");
                        return self.kafka.clients.complain(problem);
                    }
                }
            }
            self.shared.history.lock().forgotten_producers += 1;
        }
    }

    /// Enters the batch's records in the history, and moves `sequence` past them.
    fn batch(&mut self, id: i64, partition: usize, sequence: &mut i32) -> Batch {
        let rows = &mut self.shared.history.lock().table.rows;
        let places = rows.len()..rows.len() + self.rng.random_range(1..=4);
        let records = Vec::from_iter(places.clone().map(|serial| {
            let serial = serial as u64;
            let is_lasting = self.rng.random_bool(0.05);
            let key = if is_lasting { BUSY_KEYS + serial } else { serial % BUSY_KEYS };
            let value = padded(serial);
            rows.push(Row { partition, key, value: Value::of(value.as_bytes()), offset: None });
            Record { key: Some(key.to_string().into()), ..kafka::record(value) }
        }));
        let epoch = 0;
        let batch = kafka::batch((id, epoch, *sequence), records);
        *sequence += places.len() as i32;
        let data = PartitionProduceData::default()
            .with_index(partition as i32)
            .with_records(Some(in_any_codec(&batch, &mut self.rng)));
        Batch { data, rows: places.collect() }
    }

    /// Each partition has its own answer. Some answers are dropped, so that a retry shares its request
    /// with batches that are new to the log.
    async fn send_until_acknowledged(&mut self, mut batches: Vec<Batch>) -> Result<Sent, i16> {
        while !batches.is_empty() {
            let mut request = kafka::produce_request(TOPIC, Default::default());
            request.topic_data[0].partition_data =
                batches.iter().map(|batch| batch.data.clone()).collect();
            let answer = self
                .kafka
                .on_any_node(&mut self.rng, async move |node| node.call(8, &request).await);
            let Some(mut answer) = answer.await else { continue };
            for answer in answer.responses.remove(0).partition_responses {
                match answer.error_code {
                    code::NONE if self.rng.random_bool(0.95) => {
                        let place =
                            batches.iter().position(|batch| batch.data.index == answer.index);
                        let batch = batches.remove(place.expect("an answer is for a batch"));
                        let rows = &mut self.shared.history.lock().table.rows;
                        for (offset, row) in (answer.base_offset as u64..).zip(batch.rows) {
                            rows[row].offset = Some(offset);
                        }
                    }
                    code::NONE => {}
                    // Nothing in a run is sure to make room, and the caller goes on only while the run does.
                    _ if answer.error_message.is_some_and(|text| text.contains(NO_ROOM)) => {
                        return Ok(Sent::NoRoom);
                    }
                    code if RETRIABLE.contains(&code) => sleep(Duration::from_millis(20)).await,
                    code => return Err(code),
                }
            }
        }
        Ok(Sent::All)
    }
}
