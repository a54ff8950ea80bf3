//! Appends of one batch that have a condition or a time of their own.
//!
//! Each borrows a producer id, so that its retries are recognised. Ids are used again, because the
//! cluster remembers only so many.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::SystemTime;

use parking_lot::Mutex;
use prost::Message;
use raftlog_proto::v1::{self, AppendRequest};

use crate::client::Answer;
use crate::endpoints::Node;
use crate::producer::{epoch_ms, new_producer, new_producer_after};
use crate::{Appended, Client, Error, Reason, Record};

const MAX_IDLE: usize = 1024;

/// Each with its topic, the longest idle first.
pub(crate) type IdleProducers = Mutex<VecDeque<(String, v1::Producer)>>;

impl Client {
    /// Appends a batch, exactly once, only if its first record would get `expected_offset`.
    /// Otherwise it fails with [`Reason::OffsetMismatch`].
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
        let expected_offset = Some(expected_offset);
        self.append_once(AppendRequest {
            topic: topic.to_owned(),
            records,
            expected_offset,
            ..AppendRequest::default()
        })
        .await
    }

    /// Stores a batch now, exactly once. It gets its offsets when the leader's clock shows `time`.
    pub async fn append_at(
        &self,
        topic: &str,
        time: SystemTime,
        records: Vec<Record>,
    ) -> Result<Appended, Error> {
        let deliver_at_ms = Some(epoch_ms(time));
        self.append_once(AppendRequest {
            topic: topic.to_owned(),
            records,
            deliver_at_ms,
            ..AppendRequest::default()
        })
        .await
    }

    async fn append_once(&self, request: AppendRequest) -> Result<Appended, Error> {
        let call = |node: Arc<Node>, request| async move { node.log().append(request).await };
        Ok(Appended::of(&self.call_once(request, std::slice::from_mut, call).await?))
    }

    /// Gives a producer id to each of the request's batches, and makes the call.
    pub(crate) async fn call_once<Q: Message + Clone, A, F: Future<Output = Answer<A>>>(
        &self,
        mut request: Q,
        batches_of: fn(&mut Q) -> &mut [AppendRequest],
        send: impl Fn(Arc<Node>, Q) -> F,
    ) -> Result<A, Error> {
        for batch in batches_of(&mut request) {
            let mut idle = self.idle_producers.lock();
            let borrowed = idle
                .iter()
                .rposition(|(topic, _)| *topic == batch.topic)
                .and_then(|at| idle.remove(at));
            batch.producer = Some(borrowed.map_or_else(new_producer, |(_, producer)| producer));
        }
        loop {
            let attempts = AtomicU32::new(0);
            let counted = |node, request| {
                attempts.fetch_add(1, Ordering::Relaxed);
                send(node, request)
            };
            let answer = self.call(request.clone(), counted).await;
            let is_only_attempt = attempts.into_inner() == 1;
            let has_reason = |error: &Error, reasons: &[Reason]| {
                is_only_attempt && error.reason().is_some_and(|reason| reasons.contains(&reason))
            };
            match &answer {
                Ok(_) => {}
                Err(error) if has_reason(error, &[Reason::OffsetMismatch, Reason::LeaseLost]) => {}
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
            let mut idle = self.idle_producers.lock();
            for AppendRequest { topic, records, producer, .. } in batches_of(&mut request) {
                let mut producer = producer.take().unwrap_or_default();
                producer.sequence += if answer.is_ok() { records.len() as u64 } else { 0 };
                if idle.len() == MAX_IDLE {
                    idle.pop_front();
                }
                idle.push_back((std::mem::take(topic), producer));
            }
            return answer;
        }
    }
}
