//! Asks producers about the transactions that have been left open. RocketMQ calls that a *check-back*.
//!
//! A producer may die between sending a transactional message and committing it. Another producer of the topic
//! can then look the outcome up in the application's own database. So each node asks the producers whose
//! telemetry streams end at it, one after another. A producer answers with `EndTransaction`, which any node
//! takes. A transaction that has no producer at this node costs the node nothing.
//!
//! A question shows the message, and lets the producer commit it or roll it back. So it goes only to a producer
//! with the sender's token, or with a token that could read the message anyway.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use raftlog_broker::types::Due;
use raftlog_broker::{Broker, HeldMessage};
use raftlog_proto::Failure;
use raftlog_runtime::auth::{Access, Right};
use raftlog_runtime::env::Instant;
use raftlog_runtime::error::Error;
use tokio::time::sleep;

use crate::calls::framing::Framed;
use crate::rocketmq::codes::ok;
use crate::rocketmq::message::{CheckBack, FIRST_CHECK_AFTER, Place, from_record};
use crate::rocketmq::pb::{self, command};
use crate::rocketmq::produce::{handle_of, short_of_memory};
use crate::rocketmq::telemetry::{Producer, Streams};

const TICK: Duration = Duration::from_secs(1);
/// The pause after a question doubles each time, up to the longest.
const FIRST_PAUSE: Duration = Duration::from_secs(4);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

/// What this node remembers of an open transaction.
struct OpenTransaction {
    first_seen: Instant,
    /// `None` until the message has been read.
    check_back: Option<CheckBack>,
    times_asked: u32,
    pause_ends: Instant,
}

impl OpenTransaction {
    fn new() -> Self {
        let now = Instant::now();
        Self { first_seen: now, check_back: None, times_asked: 0, pause_ends: now }
    }

    /// The node that took the message may have had a wall clock that was far ahead. So a question is also
    /// due once this node itself has seen the transaction open for long enough.
    async fn is_due(&mut self, broker: &Broker, producer: &Producer, held: &HeldMessage) -> bool {
        let waited = self.first_seen.elapsed();
        if self.check_back.is_none() && (held.is_overdue || waited >= FIRST_CHECK_AFTER) {
            // After an error, the next tick reads it again. The shard has logged a fault of the disk.
            let record = broker.appender.read_held(&producer.caller, held).await.ok().flatten();
            self.check_back = record.and_then(CheckBack::of);
        }
        self.check_back.as_ref().is_some_and(|check| held.is_overdue || waited >= check.first_after)
    }

    /// The next of the producers that may see the message, and whose stream has room for a question.
    fn next_to_ask<'a>(
        &self,
        message: &HeldMessage,
        producers: &'a [(Producer, Access)],
    ) -> Option<&'a Producer> {
        let trusted =
            producers.iter().filter(|(_, access)| self.may_be_shown_to(access, &message.topic));
        let trusted = Vec::from_iter(trusted.map(|(producer, _)| producer));
        // The message's id spreads the first questions over the producers.
        let turn = (message.due.id as usize).wrapping_add(self.times_asked as usize);
        let (earlier, later) = trusted.split_at(turn % trusted.len().max(1));
        later.iter().chain(earlier).copied().find(|producer| producer.checks.capacity() > 0)
    }

    fn note_asked(&mut self) {
        let pause = FIRST_PAUSE.saturating_mul(2_u32.saturating_pow(self.times_asked));
        self.times_asked += 1;
        self.pause_ends = Instant::now() + pause.min(LONGEST_PAUSE);
    }

    fn may_be_shown_to(&self, access: &Access, topic: &str) -> bool {
        let sender = self.check_back.as_ref().and_then(|check| check.sender.as_deref());
        sender.is_none() || sender == access.token_name() || access.allows(Right::Read(topic))
    }
}

/// The producers of the messages' topics that may still append there, each with its rights.
fn producers_by_topic<'a>(
    broker: &Broker,
    streams: &Streams,
    held: &'a [HeldMessage],
) -> BTreeMap<&'a str, Vec<(Producer, Access)>> {
    let with_rights = |(topic, producers): (&'a str, Vec<Producer>)| {
        let allowed = producers.into_iter().filter_map(|producer| {
            let access = broker.authenticate(&producer.caller).ok()?;
            access.allows(Right::Append(topic)).then_some((producer, access))
        });
        (topic, allowed.collect())
    };
    let producers = streams.producers_of(held.iter().map(|message| &*message.topic));
    producers.into_iter().map(with_rights).collect()
}

pub async fn ask_about_open_transactions(broker: Arc<Broker>, streams: Arc<Streams>) {
    let mut all_open = BTreeMap::<Due, OpenTransaction>::new();
    loop {
        sleep(TICK).await;
        let held = broker.appender.held_messages().await;
        all_open.retain(|due, _| held.binary_search_by_key(due, |message| message.due).is_ok());
        let producers = producers_by_topic(&broker, &streams, &held);
        for message in &held {
            let open = all_open.entry(message.due).or_insert_with(OpenTransaction::new);
            let producers = &producers[&*message.topic];
            if producers.is_empty()
                || open.pause_ends > Instant::now()
                || !open.is_due(&broker, &producers[0].0, message).await
            {
                continue;
            }
            let Some(producer) = open.next_to_ask(message, producers) else { continue };
            if let Err(error) = ask(&broker, producer, message).await {
                // The shard has logged the error, if it is a fault of the disk.
                tracing::debug!(error = %Failure::from(error), "cannot ask about an open transaction");
            }
            open.note_asked();
        }
    }
}

async fn ask(broker: &Broker, producer: &Producer, held: &HeldMessage) -> Result<(), Error> {
    let charge = producer.meter.try_charge(held.bytes).ok_or_else(short_of_memory)?;
    let Some(record) = broker.appender.read_held(&producer.caller, held).await? else {
        return Ok(());
    };
    let topic = producer.topic.clone();
    let transaction_id = handle_of(held.due);
    let encode = move || {
        let has_system_headers = true;
        // The message has no offset yet. It has an id, so it needs no place to make one from.
        let no_place = Place::default();
        let message = Some(from_record(topic, &record, has_system_headers, no_place));
        let check = command::Check { message, transaction_id };
        let command = Some(command::Command::RecoverOrphanedTransactionCommand(check));
        Framed::new(&pb::Command { status: ok(), command })
    };
    let question = broker.budgets().work.spawn_cpu(encode).await.holding(charge);
    if producer.checks.try_send(question).is_ok() {
        broker.node().metrics().counters.transaction_checks.inc();
    }
    Ok(())
}
