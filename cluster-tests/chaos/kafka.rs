//! The clients on the Kafka port: idempotent producers, and a member of a group.
//!
//! The producers write to the same topic as the others, so the same validators judge their records.
//! Each batch is in a codec of its own.

use std::collections::{BTreeSet, VecDeque};
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use kafka_protocol::messages::{InitProducerIdRequest, ProduceRequest};
use kafka_protocol::records::Record;
use rand::RngExt;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use tokio::time::{sleep, timeout};

use super::clients::{Clients, TOPIC};
use super::history::Fate;
use crate::kafka::{self, Codec, Connection, MemberIdentity, text};

/// Connects to a node, by its number.
pub type Dial = Arc<dyn Fn(usize) -> BoxFuture<'static, io::Result<Connection>> + Send + Sync>;

pub(super) const GROUP: &str = "kafka";
const MAX_IN_FLIGHT: usize = 5;
const UNKNOWN_MEMBER: i16 = 25;
/// The codes on which a real producer retries its oldest batch. Any other would end it.
pub(super) const RETRIABLE: [i16; 5] = [3, 6, 7, 19, 56];
/// The codes that tell a producer that it or its batch is forgotten, and that it needs a new id.
pub(super) const FORGOTTEN: [i16; 2] = [-1, 45];

#[derive(Clone)]
pub(super) struct KafkaClient {
    pub clients: Arc<Clients>,
    pub dial: Dial,
}

pub(super) fn in_any_codec(batch: &[u8], rng: &mut StdRng) -> Bytes {
    kafka::packed(batch, *Codec::ALL.choose(rng).unwrap()).into()
}

impl KafkaClient {
    /// Runs `attempt` on a connection to any node, and gives it up after a while.
    pub async fn on_any_node<T>(
        &self,
        rng: &mut StdRng,
        attempt: impl AsyncFnOnce(&mut Connection) -> io::Result<T>,
    ) -> Option<T> {
        let limit = Duration::from_millis(rng.random_range(500..4000));
        let connecting = (self.dial)(self.clients.any_node(rng));
        let outcome = timeout(limit, async { attempt(&mut connecting.await?).await }).await;
        let outcome = outcome.ok().and_then(Result::ok);
        if outcome.is_none() {
            sleep(Duration::from_millis(20)).await;
        }
        outcome
    }

    /// `None` if the run ends first.
    pub async fn new_producer_id(&self, rng: &mut StdRng) -> Option<i64> {
        loop {
            let answer = self.on_any_node(rng, async |node| {
                node.call(1, &InitProducerIdRequest::default().with_transactional_id(None)).await
            });
            if let Some(answer) = answer.await.filter(|answer| answer.error_code == 0) {
                return Some(answer.producer_id.0);
            }
            self.clients.pace.goes_on(rng, 10).await.then_some(())?;
        }
    }

    /// It often takes a new id or epoch, since a first batch has rules of its own.
    pub async fn produce(self, mut rng: StdRng) {
        let mut id = 0;
        let mut epoch = 0;
        let mut sequence = 0;
        let mut end = 0;
        let mut needs_an_id = true;
        while self.clients.pace.goes_on(&mut rng, 30).await {
            if std::mem::take(&mut needs_an_id) || rng.random_bool(0.1) {
                let Some(new_id) = self.new_producer_id(&mut rng).await else { return };
                id = new_id;
                epoch = 0;
                sequence = 0;
            } else if rng.random_bool(0.1) {
                epoch += 1;
                sequence = 0;
            }
            let mut unanswered = VecDeque::new();
            for _ in 0..rng.random_range(1..=MAX_IN_FLIGHT) {
                let records = self.clients.batch(&mut rng);
                let converted = records.iter().map(|record| Record {
                    key: Some(record.key.clone()),
                    ..kafka::record(record.value.clone())
                });
                let batch = kafka::batch((id, epoch, sequence), converted);
                let request = kafka::produce_request(TOPIC, in_any_codec(&batch, &mut rng));
                unanswered.push_back((self.clients.begin(&records), request));
                sequence += records.len() as i32;
            }
            while !unanswered.is_empty() {
                let requests =
                    Vec::from_iter(unanswered.iter().map(|(_, request)| request.clone()));
                let mut answers = Vec::new();
                self.on_any_node(&mut rng, async |node| {
                    send_all(node, &requests, &mut answers).await
                })
                .await;
                // Some answers are dropped, to force a retry.
                for answer in answers.into_iter().take_while(|_| rng.random_bool(0.97)) {
                    match answer {
                        Ok(first) if first >= end => {
                            self.clients
                                .end(unanswered.pop_front().unwrap().0, Fate::Acknowledged(first));
                            end = first + 1;
                        }
                        Ok(first) => {
                            return self
                                .clients
                                .complain(format!("a Kafka batch was reordered to {first}"));
                        }
                        Err(code) if RETRIABLE.contains(&code) => {
                            sleep(Duration::from_millis(20)).await;
                            break;
                        }
                        Err(code) if FORGOTTEN.contains(&code) => {
                            self.clients.history.lock().forgotten_producers += 1;
                            unanswered.clear();
                            needs_an_id = true;
                            break;
                        }
                        Err(code) => {
                            return self
                                .clients
                                .complain(format!("a Kafka producer got error {code}"));
                        }
                    }
                }
            }
        }
    }

    /// What it reads back must be its last commit, or one whose answer it never got.
    pub async fn commit(self, mut rng: StdRng) {
        let mut identity: MemberIdentity = (text(""), -1);
        // Past the end, so that retention never passes the position.
        let mut offset = 1 << 40;
        let mut last = -1;
        let mut in_doubt = BTreeSet::new();
        let mut last_sent = Instant::now();
        while self.clients.pace.goes_on(&mut rng, 100).await {
            offset += 1;
            let sent = identity.clone();
            let sent_at = Instant::now();
            match self
                .on_any_node(&mut rng, async move |node| {
                    node.commit(GROUP, &sent, TOPIC, offset).await
                })
                .await
            {
                Some(0) if identity.1 >= 0 && rng.random_bool(0.95) => last = offset,
                Some(code @ (0 | 22 | UNKNOWN_MEMBER | 27)) => {
                    last = if code == 0 { offset } else { last };
                    let id = if code == UNKNOWN_MEMBER { text("") } else { identity.0.clone() };
                    if let Some(Ok(joined)) = self
                        .on_any_node(&mut rng, async move |node| node.join(GROUP, id).await)
                        .await
                    {
                        identity = joined;
                    }
                }
                _ => _ = in_doubt.insert(offset),
            }
            if last == offset {
                last_sent = sent_at;
            }
            if let Some(Ok(found)) =
                self.on_any_node(&mut rng, async |node| node.committed(GROUP, TOPIC).await).await
                && found != last
                && !in_doubt.contains(&found)
            {
                if found >= 0 {
                    let problem = format!("a Kafka group committed {last}, and read back {found}");
                    return self.clients.complain(problem);
                }
                self.clients.history.lock().kafka_groups.dropped_after.push(last_sent.elapsed());
                last = found;
            }
        }
    }
}

async fn send_all(
    node: &mut Connection,
    requests: &[ProduceRequest],
    answers: &mut Vec<Result<u64, i16>>,
) -> io::Result<()> {
    for request in requests {
        node.send(8, request).await?;
    }
    for _ in requests {
        answers.push(kafka::produced(&node.receive::<ProduceRequest>(8).await?));
    }
    Ok(())
}
