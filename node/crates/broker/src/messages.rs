//! Appending *messages*: records whose producers give each an id, and count no sequence.
//!
//! The state knows a message by a hash of its id together with its content. So a retry is recognised,
//! and a producer that uses an id twice loses nothing.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use raftlog_client::partition_for_key;
use raftlog_proto::v1::{AppendRequest, Record};
use raftlog_proto::{ORDER_KEY_HEADER, Reason, limits, partition_name};
use raftlog_runtime::auth::{Caller, Right};
use raftlog_runtime::env::Instant;
use raftlog_runtime::error::Error;
use raftlog_shard::Shard;
use raftlog_shard::peer_api::Sending;
use raftlog_shard::peers::{ForwardError, Peer};
use raftlog_state::dedup::{MessageId, Sent};
use raftlog_state::delays::held_until_asked;
use raftlog_state::entry::batch_writer::with_message_ids;
use raftlog_state::entry::command::AppendCommand;

use crate::forward::{LeaderRequest, Route};
use crate::{AdmittedRequest, Broker, ClientQuota, Consistency, ValidatedBatch, WhenFull};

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

struct Messages {
    batch: ValidatedBatch,
    deadline: Instant,
}

impl LeaderRequest for Messages {
    /// Of the first message.
    type Response = Sent;

    async fn execute(self, broker: &Broker, route: Route) -> Result<Sent, Error> {
        let first = AppendCommand::parse(&self.batch.body)
            .ok()
            .and_then(|it| it.request.message_ids().next());
        let (first, shard) =
            (first.ok_or_else(|| Error::unsupported("request"))?, route.shard.clone());
        broker.propose(self.batch, route).await?.answered_by(self.deadline).committed().await?;
        // It is missing only if its topic has been deleted since.
        shard.state().sent(first).ok_or(Error::LeaderChanged)
    }

    async fn forward(&self, leader: &Peer) -> Result<Sent, ForwardError> {
        let timeout_ms = (self.deadline - Instant::now()).as_millis() as u32;
        let request = AppendCommand::request_of(&self.batch.body);
        leader.forward_messages(Sending { request, timeout_ms }).await.map(Sent::from)
    }
}

impl Broker {
    /// Appends messages to a topic in order, through any election that ends before the deadline.
    /// Returns where each went, up to the first that failed.
    pub async fn send(
        &self,
        caller: &Caller,
        quota: &ClientQuota,
        topic: &str,
        messages: &[Message],
        deadline: Instant,
    ) -> (Vec<Sent>, Result<(), Error>) {
        let mut sent = Vec::with_capacity(messages.len());
        let send_all = async {
            let partitions =
                self.retry_until(deadline, || self.partition_count(caller, topic)).await?;
            let mut goes_singly_until = 0;
            while let rest @ [first, ..] = &messages[sent.len()..] {
                let count =
                    if sent.len() < goes_singly_until { 1 } else { batch_length(rest, partitions) };
                let partition = partition_name(topic, first.partition(partitions));
                let attempt =
                    || self.send_batch(caller, quota, &partition, &rest[..count], deadline);
                match self.retry_until(deadline, attempt).await {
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

    /// A topic that an append creates has one.
    async fn partition_count(&self, caller: &Caller, topic: &str) -> Result<u32, Error> {
        self.require(caller, Right::Append(topic))?;
        limits::check_name("topic", topic)?;
        let count_in = |shard: Arc<Shard>| {
            shard.state().topics.partition(topic, 0).map(|it| it.topic.settings.partitions)
        };
        match count_in(self.shard_at(Consistency::Local).await?) {
            Some(count) => Ok(count),
            None => Ok(count_in(self.read_barrier().await?).unwrap_or(1)),
        }
    }

    async fn send_batch(
        &self,
        caller: &Caller,
        quota: &ClientQuota,
        partition: &str,
        messages: &[Message],
        deadline: Instant,
    ) -> Result<Sent, Error> {
        let deliver_at_ms = match messages[0].hold {
            Hold::No => None,
            // No time may pass for that of a held batch.
            Hold::Until(at_ms) => Some(at_ms.min(held_until_asked(0) - 1)),
            Hold::Open(first_check) => {
                Some(held_until_asked(self.env.unix_ms() + first_check.as_millis() as i64))
            }
        };
        let (ids, records): (Vec<_>, _) =
            messages.iter().map(|it| (it.id, it.record.clone())).unzip();
        let request = AppendRequest {
            topic: partition.to_owned(),
            records,
            deliver_at_ms,
            ..AppendRequest::default()
        };
        let buffer = with_message_ids(&request, &ids);
        let permit =
            self.admission.reserve(Some(quota), buffer.request().len(), WhenFull::Refuse).await?;
        let admitted = AdmittedRequest { buffer, permit: Some(permit), waited: Duration::ZERO };
        self.send_admitted(caller, admitted, deadline).await
    }

    /// The request has been built by this node or by another.
    pub async fn send_admitted(
        &self,
        caller: &Caller,
        admitted: AdmittedRequest,
        deadline: Instant,
    ) -> Result<Sent, Error> {
        let is_from_a_node = true;
        self.on_leader(Messages {
            batch: self.validate_from(caller, admitted, is_from_a_node)?,
            deadline,
        })
        .await
    }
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
