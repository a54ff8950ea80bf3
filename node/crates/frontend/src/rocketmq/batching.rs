//! Turns the messages of one call into batches, and appends those in order.

use std::collections::BTreeSet;
use std::time::Duration;

use raftlog_broker::types::{MessageId, Sent, held_until_asked};
use raftlog_client::partition_for_key;
use raftlog_proto::v1::{AppendRequest, Record};
use raftlog_proto::{ORDER_KEY_HEADER, Reason, partition_name};
use raftlog_runtime::env::Instant;
use raftlog_runtime::error::Error;

use crate::calls::Call;
use crate::rocketmq::retry::retry_until;

/// So many messages of one call share an entry at most.
const MAX_BATCH_BYTES: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Hold {
    No,
    /// In milliseconds since the Unix epoch.
    Until(i64),
    /// Until it is committed. After this long, its producers are asked about it.
    Open(Duration),
}

pub struct Message {
    pub id: MessageId,
    pub record: Record,
    pub hold: Hold,
}

impl Message {
    /// One that is ordered goes by its order key, and any other by its key, so that a retry goes where
    /// its original went.
    fn partition(&self, count: u32) -> u32 {
        let order_key = self.record.headers.iter().rfind(|it| it.name == ORDER_KEY_HEADER);
        match order_key.map_or(&self.record.key, |it| &it.value) {
            key if key.is_empty() => (self.id % u128::from(count)) as u32,
            key => partition_for_key(key, count),
        }
    }
}

/// Appends messages to a topic in order, through any election that ends before the deadline.
/// Returns where each went, up to the first that failed.
pub async fn append_all(
    call: &Call,
    topic: &str,
    messages: &[Message],
    deadline: Instant,
) -> (Vec<Sent>, Result<(), Error>) {
    let mut sent = Vec::with_capacity(messages.len());
    let send_all = async {
        let partitions =
            retry_until(deadline, || call.broker.appender.partition_count(&call.caller, topic))
                .await?;
        let mut goes_singly_until = 0;
        while let rest @ [first, ..] = &messages[sent.len()..] {
            let count =
                if sent.len() < goes_singly_until { 1 } else { batch_length(rest, partitions) };
            let partition = partition_name(topic, first.partition(partitions));
            let attempt = || append_batch(call, &partition, &rest[..count], deadline);
            match retry_until(deadline, attempt).await {
                Ok(Sent::At(offset)) => {
                    sent.extend((0..count as u32).map(|nth| Sent::At(offset.plus(nth))))
                }
                Ok(pending) => sent.push(pending),
                // Some of them are retries.
                Err(error) if count > 1 && error.reason() == Reason::SequenceMismatch => {
                    goes_singly_until = sent.len() + count;
                }
                Err(error) => return Err(error),
            }
        }
        Ok(())
    };
    let outcome = send_all.await;
    (sent, outcome)
}

async fn append_batch(
    call: &Call,
    partition: &str,
    messages: &[Message],
    deadline: Instant,
) -> Result<Sent, Error> {
    let deliver_at_ms = match messages[0].hold {
        Hold::No => None,
        // No time may pass for that of a held batch.
        Hold::Until(at_ms) => Some(at_ms.min(held_until_asked(0) - 1)),
        Hold::Open(first_check) => {
            Some(held_until_asked(call.broker.env().unix_ms() + first_check.as_millis() as i64))
        }
    };
    let ids = Vec::from_iter(messages.iter().map(|message| message.id));
    let request = AppendRequest {
        topic: partition.to_owned(),
        records: messages.iter().map(|message| message.record.clone()).collect(),
        deliver_at_ms,
        ..AppendRequest::default()
    };
    call.broker.appender.append_messages(&call.caller, &call.quota, &request, &ids, deadline).await
}

/// How many of the first messages can share a batch.
fn batch_length(messages: &[Message], partitions: u32) -> usize {
    let [first, _, ..] = messages else { return 1 };
    let (partition, mut ids, mut bytes) = (first.partition(partitions), BTreeSet::new(), 0);
    let fits = |it: &&Message| {
        bytes += prost::Message::encoded_len(&it.record);
        it.hold == Hold::No
            && it.partition(partitions) == partition
            && ids.insert(it.id)
            && bytes <= MAX_BATCH_BYTES
    };
    messages.iter().take_while(fits).count().max(1)
}
