//! The gRPC producers of the main topic: one kind never retries, one retries by the API's rules,
//! and one leaves its retries to the client crate.

use std::sync::Arc;
use std::time::Duration;

use raftlog_client::Producer;
use raftlog_proto::v1::AppendRequest;
use raftlog_proto::{Outcome, Reason, made_up_producer_id};
use rand::RngExt;
use rand::rngs::StdRng;
use tokio::time::sleep;

use super::applications::Applications;
use super::clients::{Clients, TOPIC, now_ms};
use super::history::Fate;
use crate::grpc;

impl Clients {
    /// With no producer id and no retry, so that the answer's outcome is put to the test.
    pub async fn append_once(&self, node: usize, rng: &mut StdRng) -> Fate {
        let request = AppendRequest { records: self.batch(rng), ..grpc::batch(TOPIC, "") };
        let place = self.begin(&request.records);
        let fate = match self.send(node, request).await {
            Some(Ok(first)) => Fate::Acknowledged(first),
            Some(Err(failure)) if failure.outcome() == Outcome::NotWritten => Fate::NotWritten,
            _ => Fate::Unknown,
        };
        self.end(place, fate);
        fate
    }

    pub(super) async fn append_once_each(self: Arc<Self>, mut rng: StdRng) {
        while self.goes_on(&mut rng).await {
            self.append_once(self.any_node(&mut rng), &mut rng).await;
        }
    }

    /// As the API's docs tell a client's author to. Some answers are dropped, to force a retry.
    pub(super) async fn append_until_acknowledged(self: Arc<Self>, mut rng: StdRng) {
        let mut name = rng.random::<u64>().to_string();
        let mut sequence = 0;
        while self.goes_on(&mut rng).await {
            let batch = AppendRequest { records: self.batch(&mut rng), ..grpc::batch(TOPIC, "") };
            let place = self.begin(&batch.records);
            let request = grpc::produced(&name, sequence, batch);
            sequence += request.records.len() as u64;
            loop {
                match self.send(self.any_node(&mut rng), request.clone()).await {
                    Some(Ok(first)) if rng.random_bool(0.95) => {
                        break self.end(place, Fate::Acknowledged(first));
                    }
                    Some(Err(failure)) if failure.reason() == Reason::SequenceTooOld => {
                        self.history.lock().forgotten_producers += 1;
                        name = made_up_producer_id(now_ms(), rng.random());
                        sequence = 0;
                        break;
                    }
                    _ => sleep(Duration::from_millis(10) * self.load.slowness.min(10)).await,
                }
            }
        }
    }

    /// Through the client crate, several batches at a time.
    pub(super) async fn produce(
        self: Arc<Self>,
        shared: Applications,
        mut rng: StdRng,
    ) -> Result<(), raftlog_client::Error> {
        let mut producer = shared.client.producer(TOPIC)?;
        while self.goes_on(&mut rng).await {
            if shared.unless_forgotten(self.send_several(&producer, &mut rng).await)?.is_none() {
                producer = shared.client.producer(TOPIC)?;
            }
        }
        Ok(())
    }

    async fn send_several(
        &self,
        producer: &Producer,
        rng: &mut StdRng,
    ) -> Result<(), raftlog_client::Error> {
        let mut receipts = Vec::new();
        for _ in 0..rng.random_range(1..6) {
            let records = self.batch(rng);
            receipts.push((self.begin(&records), producer.send_batch(records).await?));
            tokio::task::yield_now().await;
        }
        for (place, receipt) in receipts {
            self.end(place, Fate::Acknowledged(receipt.await?.offset.unwrap()));
        }
        Ok(())
    }
}
