//! Appends of one batch that have a condition or a time of their own.
//!
//! Each borrows a producer id, so that its retries are recognised. Ids are used again, because the
//! cluster remembers only so many.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::SystemTime;

use parking_lot::Mutex;
use raftlog_proto::v1::{self, AppendRequest};

use crate::endpoints::Node;
use crate::producer::{epoch_ms, new_producer};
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
        let mut borrowed = {
            let mut idle = self.idle_producers.lock();
            idle.iter()
                .rposition(|(topic, _)| *topic == request.topic)
                .and_then(|at| idle.remove(at))
        };
        loop {
            let mut producer = borrowed.take().map_or_else(new_producer, |(_, producer)| producer);
            let attempts = AtomicU32::new(0);
            let call = |node: Arc<Node>, request| {
                attempts.fetch_add(1, Ordering::Relaxed);
                async move { node.log().append(request).await }
            };
            let answer = self
                .call(AppendRequest { producer: Some(producer.clone()), ..request.clone() }, call)
                .await;
            match (answer.as_ref().map_err(Error::reason), attempts.into_inner()) {
                (Ok(_), _) => producer.sequence += request.records.len() as u64,
                // The cluster has forgotten the id, and so has not taken the batch.
                (Err(Some(Reason::SequenceTooOld)), 1) => continue,
                (Err(Some(Reason::OffsetMismatch)), 1) => {}
                // An attempt may still be on its way, so the id's next sequence is unknown.
                (Err(_), _) => return answer.map(|answer| Appended::of(&answer)),
            }
            let mut idle = self.idle_producers.lock();
            if idle.len() == MAX_IDLE {
                idle.pop_front();
            }
            idle.push_back((request.topic, producer));
            return answer.map(|answer| Appended::of(&answer));
        }
    }
}
