//! A producer on the RocketMQ port. It repeats its calls on any node, and leaves some transactions open
//! until a node asks about them.

use std::time::Duration;

use raftlog_client::{Error, Start, TopicSettings};
use rand::RngExt;
use rand::rngs::StdRng;
use tokio::time::{sleep, timeout};

use super::applications::{Applications, NO_RECORD_LIMIT, number, padded};
use super::history::Messages;
use crate::rocketmq::pb::Code;
use crate::rocketmq::pb::transaction_end::Resolution;
use crate::rocketmq::{self, RocketMq, code, in_transaction, next_check};

pub(super) const TOPIC: &str = "messages";
const PAUSE: Duration = Duration::from_millis(50);
/// Longer than the pause between a node's first two questions.
const CHECK_TIMEOUT: Duration = Duration::from_secs(6);

pub struct MessageProducer {
    pub shared: Applications,
    pub nodes: Vec<RocketMq>,
    pub rng: StdRng,
}

impl MessageProducer {
    fn any_node(&mut self) -> RocketMq {
        self.nodes[self.rng.random_range(0..self.nodes.len())].clone()
    }

    fn note<T>(&self, change: impl FnOnce(&mut Messages) -> T) -> T {
        change(&mut self.shared.history.lock().messages)
    }

    pub async fn run(mut self) -> Result<(), Error> {
        let kept_for_ever = TopicSettings { max_age_ms: Some(0), ..Default::default() };
        self.shared.client.create_topic(TOPIC, kept_for_ever).await?;
        let mut serial = 0;
        while self.shared.pace.goes_on(&mut self.rng, 15).await {
            serial += 1;
            // The smallest limit that a simulation has is six.
            let is_transaction =
                self.rng.random_bool(0.7) && self.note(|messages| messages.open.len()) < 4;
            let is_wanted = !is_transaction || self.rng.random_bool(0.7);
            self.note(|messages| {
                messages.wanted.extend(is_wanted.then_some(serial));
                messages.open.extend(is_transaction.then_some(serial));
                messages.transactions += usize::from(is_transaction);
            });
            let transaction_id = self.send(serial, is_transaction).await;
            if self.rng.random_bool(0.3) {
                self.read().await?;
            }
            if is_transaction && self.rng.random_bool(0.95) {
                self.end(serial, &transaction_id).await;
            } else if self.note(|messages| messages.open.len()) >= 4 {
                self.answer_checks().await;
            }
        }
        while self.note(|messages| !messages.open.is_empty()) {
            self.answer_checks().await;
        }
        self.read().await
    }

    /// Some answers are dropped, to force a retry.
    async fn send(&mut self, serial: u64, is_transaction: bool) -> String {
        let adjust = if is_transaction { in_transaction } else { |_: &mut _| () };
        let message = rocketmq::message(TOPIC, &serial.to_string(), padded(serial), adjust);
        let mut first = None;
        loop {
            match self.any_node().send(vec![message.clone()]).await {
                Ok(mut receipts) if code(&receipts.status) == Code::Ok => {
                    let receipt = receipts.entries.remove(0);
                    if *first.get_or_insert(receipt.clone()) != receipt {
                        self.note(|messages| {
                            messages.faults.push(format!("{first:?} was followed by {receipt:?}"))
                        });
                    }
                    if self.rng.random_bool(0.9) {
                        return receipt.transaction_id;
                    }
                }
                _ => sleep(PAUSE).await,
            }
        }
    }

    async fn end(&mut self, serial: u64, transaction_id: &str) {
        self.note(|messages| messages.open.remove(&serial));
        let resolution = if self.note(|messages| messages.wanted.contains(&serial)) {
            Resolution::Commit
        } else {
            Resolution::Rollback
        };
        loop {
            match self.any_node().end(TOPIC, &serial.to_string(), transaction_id, resolution).await
            {
                Ok(Code::Ok) if self.rng.random_bool(0.9) => return,
                Ok(Code::InvalidTransactionId) => {
                    return self.note(|messages| {
                        messages
                            .faults
                            .push(format!("the transaction of {serial} was refused {resolution:?}"))
                    });
                }
                _ => sleep(PAUSE).await,
            }
        }
    }

    /// Ends the open transactions that one node asks about.
    async fn answer_checks(&mut self) {
        let Ok(Ok(mut stream)) = timeout(CHECK_TIMEOUT, self.any_node().telemetry(&[TOPIC])).await
        else {
            return sleep(PAUSE).await;
        };
        while self.note(|messages| !messages.open.is_empty()) {
            let Ok(Some((serial, transaction_id))) =
                timeout(CHECK_TIMEOUT, next_check(&mut stream)).await
            else {
                return sleep(PAUSE).await;
            };
            self.end(serial.parse().unwrap(), &transaction_id).await;
        }
    }

    async fn read(&self) -> Result<(), Error> {
        loop {
            let from = Start::Offset(self.note(|messages| messages.seen.len() as u64));
            let page = self.shared.client.read(TOPIC, from, NO_RECORD_LIMIT).await?;
            if page.records.is_empty() {
                return Ok(());
            }
            for serial in page.records.iter().map(number) {
                self.note(|messages| {
                    messages.faults.extend(
                        messages
                            .open
                            .contains(&serial)
                            .then(|| format!("{serial} was read before its commit")),
                    );
                    messages.seen.push(serial);
                });
            }
        }
    }
}
