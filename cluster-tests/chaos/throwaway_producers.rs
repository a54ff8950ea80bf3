//! Producers that send one batch each, and so fill the table of producers. They retry long afterwards.

use std::sync::Arc;

use raftlog_client::{Error, Reason, Start, TopicSettings};
use raftlog_proto::made_up_producer_id;
use raftlog_proto::v1::AppendRequest;
use rand::RngExt;
use rand::rngs::StdRng;

use super::applications::{Applications, NO_RECORD_LIMIT, number};
use super::clients::{Clients, now_ms};
use crate::grpc;

const TOPIC: &str = "throwaway";

pub struct ThrowawayProducers {
    pub shared: Applications,
    pub clients: Arc<Clients>,
    pub rng: StdRng,
}

impl ThrowawayProducers {
    pub async fn run(mut self) -> Result<(), Error> {
        if !self.shared.reaches_version_3(&mut self.rng).await {
            return Ok(());
        }
        let kept_for_ever = TopicSettings { max_age_ms: Some(0), ..Default::default() };
        self.shared.client.create_topic(TOPIC, kept_for_ever).await?;
        let share_of_names = [0.1, 0.5, 0.95][self.rng.random_range(0..3)];
        let mut sent = Vec::new();
        let mut serials = 0..;
        while self.shared.pace.goes_on(&mut self.rng, 4).await {
            let (serial, request) = if sent.is_empty() || self.rng.random_bool(0.7) {
                sent.push(self.first_batch(serials.next().unwrap(), share_of_names));
                &sent[sent.len() - 1]
            } else {
                &sent[self.rng.random_range(0..sent.len())]
            };
            let node = self.clients.any_node(&mut self.rng);
            let answer = match self.clients.send(node, request.clone()).await {
                Some(Ok(offset)) => Ok(offset),
                Some(Err(failure)) => Err(failure.reason()),
                None => continue,
            };
            match answer {
                // Forgotten names take up room for as long as the topic has their records.
                Err(Reason::Overloaded) => {
                    let end = self.read_all().await?;
                    self.shared.client.truncate_topic(TOPIC, None, end).await?;
                    sent.clear();
                }
                Ok(_) | Err(Reason::SequenceTooOld | Reason::SequenceMismatch) => {
                    let mut history = self.shared.history.lock();
                    history.forgotten_producers += usize::from(answer.is_err());
                    history.throwaways.answers.push((*serial, answer));
                }
                Err(_) => {}
            }
        }
        self.read_all().await.map(drop)
    }

    fn first_batch(&mut self, serial: u64, share_of_names: f64) -> (u64, AppendRequest) {
        let id = if self.rng.random_bool(share_of_names) {
            format!("name {serial}")
        } else {
            // Some come from a host whose clock is off.
            let skew_ms = [0, 0, 0, -5000, 5000][self.rng.random_range(0..5)];
            made_up_producer_id(now_ms() + skew_ms, self.rng.random())
        };
        (serial, grpc::produced(&id, 0, grpc::batch(TOPIC, &serial.to_string())))
    }

    /// Returns the topic's end.
    async fn read_all(&self) -> Result<u64, Error> {
        let mut start = Start::Oldest;
        let mut content = Vec::new();
        loop {
            let page = self.shared.client.read(TOPIC, start, NO_RECORD_LIMIT).await?;
            if page.records.is_empty() {
                self.shared.history.lock().throwaways.contents.push(content);
                return Ok(page.next_offset);
            }
            content.extend(page.records.iter().map(number));
            start = Start::Offset(page.next_offset);
        }
    }
}
