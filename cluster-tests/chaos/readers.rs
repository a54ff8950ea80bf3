//! The readers of the main topic: single reads, look-ups by key, and a consumer that follows the end.
//! They note what they see, and leave judging it to the validators.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use raftlog_client::{Client, Start};
use raftlog_proto::v1::{Consistency, ReadRequest};
use raftlog_proto::{Failure, Reason};
use rand::RngExt;
use rand::rngs::StdRng;
use tokio::time::timeout;

use super::clients::{ATTEMPT_TIMEOUT, Clients, TOPIC, values};
use super::history::{Find, KEYS, Read};
use crate::grpc;

impl Clients {
    /// Mostly at the end of the topic, where things go wrong, and sometimes anywhere.
    pub(super) async fn read(self: Arc<Self>, mut rng: StdRng) {
        while self.goes_on(&mut rng).await {
            let length = self.length.load(Ordering::Relaxed);
            let from = if rng.random_bool(0.1) { rng.random_range(0..=length) } else { length };
            let is_local = rng.random_bool(0.3);
            let consistency = if is_local { Consistency::Local } else { Consistency::Linearizable };
            self.read_once(self.any_node(&mut rng), from, consistency).await;
        }
    }

    /// A linearizable read of the topic's last records.
    pub async fn read_the_end(&self, node: usize) {
        let length = self.length.load(Ordering::Relaxed);
        self.read_once(node, length, Consistency::Linearizable).await;
    }

    async fn read_once(&self, node: usize, from: u64, consistency: Consistency) {
        let request = ReadRequest {
            max_records: 30,
            consistency: consistency.into(),
            ..grpc::from(TOPIC, from)
        };
        let mut node = self.nodes[node].clone();
        let began = self.now();
        let (records, end) = match timeout(ATTEMPT_TIMEOUT, node.read(request)).await {
            Ok(Ok(page)) => {
                (self.values_of_read(&page.get_ref().records), page.get_ref().end_offset)
            }
            // A stale node would show itself in these refusals.
            Ok(Err(status)) => match Failure::from_status(&status) {
                Some(failure) if failure.reason() == Reason::TopicNotFound => (Vec::new(), 0),
                Some(failure) if failure.reason() == Reason::OffsetOutOfRange => {
                    (Vec::new(), failure.get("end_offset").unwrap().parse().unwrap())
                }
                _ => return,
            },
            Err(_) => return,
        };
        let end = (consistency == Consistency::Linearizable).then_some(end);
        self.history.lock().reads.push(Read { during: began..self.now(), from, records, end });
    }

    pub(super) async fn find(self: Arc<Self>, client: Client, mut rng: StdRng) {
        while self.pace.goes_on(&mut rng, 20).await {
            let key = rng.random_range(0..KEYS);
            let known_length = self.length.load(Ordering::Relaxed);
            if let Ok(records) = client.find(TOPIC, [key], None, rng.random_range(1..30)).await {
                self.history.lock().finds.push(Find {
                    key,
                    known_length,
                    records: values(&records),
                });
            }
        }
    }

    pub(super) async fn consume(self: Arc<Self>, client: Client) {
        let mut consumer = client.consumer(TOPIC, Start::Offset(0));
        let mut from = 0;
        loop {
            let began = self.now();
            let records = match consumer.next_page().await {
                Ok(records) => self.values_of_read(&records),
                Err(raftlog_client::Error::Refused(failure))
                    if failure.reason() == Reason::OffsetOutOfRange =>
                {
                    from = failure.get("first_offset").unwrap().parse().unwrap();
                    consumer = client.consumer(TOPIC, Start::Offset(from));
                    continue;
                }
                Err(error) => return self.complain(format!("the consumer failed: {error}")),
            };
            let count = records.len() as u64;
            self.history.lock().reads.push(Read {
                during: began..self.now(),
                from,
                records,
                end: None,
            });
            from += count;
        }
    }
}
