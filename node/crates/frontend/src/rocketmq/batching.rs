//! Groups the messages of one SendMessage call into batches, and appends the batches in order.
//!
//! A batch goes to one partition, and a delayed or transactional message needs a batch to itself. So a batch is
//! a run of neighbours that can go together: messages for partitions 0, 0, 1 and 0 make three batches. Each is
//! committed before the next is sent. After a failure, the messages that were sent are therefore a prefix of
//! the call's, and the receipts can say which.
//!
//! The state recognises a retry by its [`MessageId`], and takes a batch only if it is all new or all repeated. A
//! client may retry old messages together with new ones. The messages of such a batch then go one at a time.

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

/// Messages share a batch only up to this size.
const MAX_BATCH_BYTES: usize = 1 << 20;

/// For how long a message is kept from consumers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Hold {
    No,
    /// Until its delivery time, in milliseconds since the Unix epoch.
    Until(i64),
    /// Until its transaction is committed. After this long, producers are asked about the transaction.
    Open(Duration),
}

/// A client's message, checked and converted to a record.
pub struct Message {
    pub id: MessageId,
    pub record: Record,
    pub hold: Hold,
}

impl Message {
    /// A FIFO message goes by its message group, and any other by its key or else by its id. So a retry goes
    /// where its original went.
    fn partition(&self, count: u32) -> u32 {
        let order_key = self.record.headers.iter().rfind(|header| header.name == ORDER_KEY_HEADER);
        match order_key.map_or(&self.record.key, |header| &header.value) {
            key if key.is_empty() => (self.id % u128::from(count)) as u32,
            key => partition_for_key(key, count),
        }
    }
}

/// Appends messages to a topic in order, through any election that ends before the deadline.
/// Returns where each message went, up to the first that failed, and the error of that message.
pub async fn append_all(
    call: &Call,
    topic: &str,
    messages: &[Message],
    deadline: Instant,
) -> (Vec<Sent>, Result<(), Error>) {
    let mut sent = Vec::with_capacity(messages.len());
    let send_all = async {
        let count_partitions = || call.broker.appender.partition_count(&call.caller, topic);
        let partitions = retry_until(deadline, count_partitions).await?;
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
                // Some of the batch's messages are retries, and some are new.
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
        // The latest times mark transactional messages, so a delivery time must stay below them.
        Hold::Until(at_ms) => {
            let unix_epoch_ms = 0;
            Some(at_ms.min(held_until_asked(unix_epoch_ms) - 1))
        }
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
    let partition = first.partition(partitions);
    let mut ids = BTreeSet::new();
    let mut bytes = 0;
    let fits = |message: &&Message| {
        bytes += prost::Message::encoded_len(&message.record);
        message.hold == Hold::No
            && message.partition(partitions) == partition
            && ids.insert(message.id)
            && bytes <= MAX_BATCH_BYTES
    };
    messages.iter().take_while(fits).count().max(1)
}
