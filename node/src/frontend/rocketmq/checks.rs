//! Asks producers about the transactions that have been left open.
//!
//! Each node asks the producers whose streams end at it, one after another. A producer answers with
//! `EndTransaction`, which any node takes. A transaction that has no producer here costs nothing.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use raftlog_proto::Failure;
use tokio::time::sleep;

use super::message::from_record;
use super::pb::{self, command};
use super::produce::handle_of;
use super::telemetry::{Producer, Streams};
use crate::broker::{Broker, HeldMessage};
use crate::env::Instant;
use crate::frontend::calls::framing::Framed;
use crate::state::delays::Due;
use crate::types::error::Error;

const TICK: Duration = Duration::from_secs(1);
/// The pause after a question doubles from the first of these to the second.
const FIRST_PAUSE: Duration = Duration::from_secs(4);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

#[derive(Clone, Copy)]
struct Asked {
    times: u32,
    next: Instant,
}

pub async fn ask_about_open_transactions(broker: Arc<Broker>, streams: Arc<Streams>) {
    let mut asked = BTreeMap::<Due, Asked>::new();
    loop {
        sleep(TICK).await;
        let held = broker.held_messages().await;
        asked.retain(|due, _| held.binary_search_by_key(due, |it| it.due).is_ok());
        let producers = streams.producers_of(held.iter().map(|it| &*it.topic));
        for message in &held {
            let Asked { times, next } = asked
                .get(&message.due)
                .copied()
                .unwrap_or(Asked { times: 0, next: Instant::now() });
            let producers = &producers[&*message.topic];
            if producers.is_empty() || next > Instant::now() {
                continue;
            }
            let turn = (message.due.id as usize).wrapping_add(times as usize) % producers.len();
            let Some(producer) = producers[turn..]
                .iter()
                .chain(&producers[..turn])
                .find(|it| it.checks.capacity() > 0)
            else {
                continue;
            };
            if let Err(error) = ask(&broker, producer, message).await {
                // The shard has logged it, if it is a fault of the disk.
                tracing::debug!(error = %Failure::from(error), "cannot ask about an open transaction");
            }
            let pause = FIRST_PAUSE.saturating_mul(2_u32.saturating_pow(times)).min(LONGEST_PAUSE);
            asked.insert(message.due, Asked { times: times + 1, next: Instant::now() + pause });
        }
    }
}

async fn ask(broker: &Broker, producer: &Producer, held: &HeldMessage) -> Result<(), Error> {
    let charge = producer.meter.try_charge(held.bytes);
    let charge = charge.ok_or_else(|| Error::Overloaded("clients hold too much memory".into()))?;
    let Some(record) = broker.read_held(&producer.caller, held).await? else { return Ok(()) };
    let (topic, transaction_id) = (producer.topic.clone(), handle_of(held.due));
    let encode = move || {
        let check = command::Check {
            message: Some(from_record(topic, &record, true, (0, 0))),
            transaction_id,
        };
        let command = Some(command::Command::RecoverOrphanedTransactionCommand(check));
        Framed::new(&pb::Command { status: super::codes::ok(), command })
    };
    if producer.checks.try_send(broker.compute(encode).await.holding(charge)).is_ok() {
        broker.node().metrics().counters.transaction_checks.inc();
    }
    Ok(())
}
