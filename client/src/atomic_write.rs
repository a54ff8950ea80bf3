//! Atomic writes that are one call: an append with a condition or a time of its own, and a transaction.
//!
//! A write takes three steps. `routing` splits its batches by partition. Each batch then borrows a producer
//! id, so that the cluster recognises a retry. Last, one `Append` or `Transact` carries them all.
//!
//! What a failure leads to depends on whether anything can have been written. If the only attempt was
//! refused, nothing was: the write may be routed anew or given new ids, and its ids can be used again. Once
//! an attempt has gone unanswered, the write is only ever repeated as it is, and if it fails,
//! its ids are dropped.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::SystemTime;

use prost::Message;
use raftlog_proto::PARTITION_COUNTS_KEY;
use raftlog_proto::v1::{AppendRequest, TransactRequest};
use tonic::Request;
use tonic::metadata::AsciiMetadataValue;

use crate::client::Answer;
use crate::endpoints::Node;
use crate::layout::partition_number;
use crate::producer_ids::new_producer_after;
use crate::routing::Routed;
use crate::{Appended, Client, Error, Reason, Record, Transaction};

/// Refusals after which the ids can be used again.
const NOTHING_TAKEN: [Reason; 3] =
    [Reason::OffsetMismatch, Reason::LeaseLost, Reason::TopicChanged];

/// Which gRPC call carries a write.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Call {
    Transact,
    /// For a write that has only batches.
    AppendIfPossible,
}

impl Client {
    /// Appends a batch, exactly once, only if its first record would get `expected_offset`.
    /// Otherwise it fails with [`Reason::OffsetMismatch`]. The offset is one of the partition that the
    /// records' keys choose, so they must all choose the same.
    ///
    /// ```
    /// # use raftlog_client::{Client, Reason, Record};
    /// # cluster_tests::run_example(async |endpoints| {
    /// # let client = Client::new(endpoints)?;
    /// client.append_if("seat-14a", 0, vec![Record::default()]).await?;
    /// let late = client.append_if("seat-14a", 0, vec![Record::default()]).await;
    /// assert_eq!(late.unwrap_err().reason(), Some(Reason::OffsetMismatch));
    /// # Ok(()) });
    /// ```
    pub async fn append_if(
        &self,
        topic: &str,
        expected_offset: u64,
        records: Vec<Record>,
    ) -> Result<Appended, Error> {
        self.append_once(Transaction::new().append_if(topic, expected_offset, records)).await
    }

    /// Appends a batch exactly once, and all or nothing. Each record goes to its key's partition.
    ///
    /// Records with no key stay with the first record that has one, or else go to partition 0. To choose
    /// the partition yourself, name it: `orders#3`, or `orders#0`.
    pub async fn append(&self, topic: &str, records: Vec<Record>) -> Result<Appended, Error> {
        self.append_once(Transaction::new().append(topic, records)).await
    }

    /// As [`Client::append`], but the batch is only stored now. It gets its offsets when the leader's
    /// clock shows `time`.
    pub async fn append_at(
        &self,
        topic: &str,
        time: SystemTime,
        records: Vec<Record>,
    ) -> Result<Appended, Error> {
        self.append_once(Transaction::new().append_at(topic, time, records)).await
    }

    /// Carries out a transaction, exactly once, and returns what each of its appends came to.
    ///
    /// It fails with [`Reason::LeaseLost`], and does nothing, if a record that
    /// it acknowledges is out to another worker or is settled. If an attempt went unanswered first,
    /// that attempt may still take effect, in place of the other worker's. With no append, it may
    /// already have.
    ///
    /// ```
    /// # use raftlog_client::{Client, Record, Transaction};
    /// # cluster_tests::run_example(async |endpoints| {
    /// # let client = Client::new(endpoints)?;
    /// let both = Transaction::new()
    ///     .append("debits", vec![Record::default()])
    ///     .append("credits", vec![Record::default()]);
    /// assert_eq!(client.transact(both).await?[1].offset, Some(0));
    /// # Ok(()) });
    /// ```
    pub async fn transact(&self, transaction: Transaction) -> Result<Vec<Appended>, Error> {
        self.write(transaction.0, Call::Transact).await
    }

    async fn append_once(&self, one_batch: Transaction) -> Result<Appended, Error> {
        Ok(self.write(one_batch.0, Call::AppendIfPossible).await?.swap_remove(0))
    }

    /// Splits the batches by their keys, and writes them. Returns one answer for each of the caller's batches.
    async fn write(
        &self,
        mut request: TransactRequest,
        call: Call,
    ) -> Result<Vec<Appended>, Error> {
        let batches = std::mem::take(&mut request.appends);
        loop {
            let Routed { batches, firsts, conditions } = self.route(batches.clone()).await?;
            let routed = TransactRequest { appends: batches, ..request.clone() };
            match self.write_as_named(routed, call, &conditions).await {
                Err(error)
                    if error.reason() == Some(Reason::TopicChanged) && !conditions.is_empty() =>
                {
                    self.destinations.forget();
                }
                written => {
                    let appended = written?;
                    return Ok(firsts.into_iter().map(|first| appended[first].clone()).collect());
                }
            }
        }
    }

    /// Writes each batch to the partition that it names.
    pub(crate) async fn write_as_named(
        &self,
        mut request: TransactRequest,
        call: Call,
        conditions: &[String],
    ) -> Result<Vec<Appended>, Error> {
        let partitions =
            Vec::from_iter(request.appends.iter().map(|batch| partition_number(&batch.topic)));
        let answers = if call == Call::AppendIfPossible && request.appends.len() == 1 {
            let append = |node: Arc<Node>, request| async move { node.log().append(request).await };
            let batch = request.appends.remove(0);
            vec![self.call_once(batch, std::slice::from_mut, conditions, append).await?]
        } else {
            let transact = |node: Arc<Node>, request| async move {
                node.subscriptions().transact(request).await
            };
            let answer =
                self.call_once(request, |request| &mut request.appends, conditions, transact);
            answer.await?.appends
        };
        let answers = answers.iter().zip(partitions);
        Ok(answers.map(|(answer, partition)| Appended::new(answer, partition)).collect())
    }

    /// Gives a producer id to each of the request's batches, and makes the call.
    async fn call_once<Q: Message + Clone, A, F: Future<Output = Answer<A>>>(
        &self,
        mut request: Q,
        batches_of: fn(&mut Q) -> &mut [AppendRequest],
        conditions: &[String],
        send: impl Fn(Arc<Node>, Request<Q>) -> F,
    ) -> Result<A, Error> {
        let conditions = AsciiMetadataValue::try_from(conditions.join(",")).ok();
        let conditions = conditions.filter(|text| !text.is_empty());
        for batch in batches_of(&mut request) {
            batch.producer = Some(self.idle_producers.lend(&batch.topic));
        }
        loop {
            let attempts = AtomicU32::new(0);
            let counted = |node, request| {
                let mut request = Request::new(request);
                // Once an attempt may have taken effect, the batches must not be split anew.
                let is_first = attempts.fetch_add(1, Ordering::Relaxed) == 0;
                if let Some(conditions) = conditions.as_ref().filter(|_| is_first) {
                    request.metadata_mut().insert(PARTITION_COUNTS_KEY, conditions.clone());
                }
                send(node, request)
            };
            let answer = self.call(request.clone(), counted).await;
            let is_only_attempt = attempts.into_inner() == 1;
            let has_reason = |error: &Error, reasons: &[Reason]| {
                is_only_attempt && error.reason().is_some_and(|reason| reasons.contains(&reason))
            };
            match &answer {
                Ok(_) => {}
                Err(error) if has_reason(error, &NOTHING_TAKEN) => {}
                // The cluster has forgotten an id, and so has taken nothing.
                Err(error) if has_reason(error, &[Reason::SequenceTooOld]) => {
                    for batch in batches_of(&mut request) {
                        batch.producer = Some(new_producer_after(error));
                    }
                    continue;
                }
                // An attempt may still be on its way, so the ids' next sequences are unknown.
                Err(_) => return answer,
            }
            let used_id = |batch: &mut AppendRequest| {
                let mut producer = batch.producer.take().unwrap_or_default();
                if answer.is_ok() {
                    producer.sequence += batch.records.len() as u64;
                }
                (std::mem::take(&mut batch.topic), producer)
            };
            self.idle_producers.take_back(batches_of(&mut request).iter_mut().map(used_id));
            return answer;
        }
    }
}
