//! What a handler is given, and what it answers.

use std::fmt::Display;
use std::time::Duration;

use bytes::Bytes;
use raftlog_proto::limits;

use crate::millis::millis;
use crate::{Action, Client, Delivery, Reason, Record, Settlement, Transaction};

/// A record that has been leased to a worker.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Job {
    /// The record as it was appended.
    pub record: Record,
    /// The record's partition of the subscription's topic.
    pub partition: u32,
    /// The record's offset in that partition.
    pub offset: u64,
    /// When the record was appended or, if it has been redriven, when it became a dead letter.
    pub timestamp_ms: i64,
    /// Which delivery this is, counted from 1.
    pub attempt: u32,
}

impl Job {
    pub(super) fn new(Delivery { record, partition, attempt, .. }: Delivery) -> Self {
        let stored = record.unwrap_or_default();
        Self {
            record: stored.record.unwrap_or_default(),
            partition,
            offset: stored.offset,
            timestamp_ms: stored.timestamp_ms,
            attempt,
        }
    }
}

/// What is to become of a job. A handler may also return `()`, which acknowledges it, or a `Result`,
/// whose error retries it.
#[derive(Clone, Debug)]
#[must_use]
pub struct Verdict {
    action: Action,
    pause: Option<Duration>,
    reason: String,
    transaction: Option<Transaction>,
}

impl Verdict {
    /// The job is done.
    pub fn ack() -> Self {
        Self { action: Action::Ack, pause: None, reason: String::new(), transaction: None }
    }

    /// The job comes again after the subscription's back-off. After its last attempt it is a dead letter.
    pub fn retry(reason: impl Display) -> Self {
        let mut reason = reason.to_string();
        reason.truncate(reason.floor_char_boundary(limits::REASON_BYTES));
        Self { action: Action::Retry, reason, ..Self::ack() }
    }

    /// The same with a pause of its own, of up to 30 days.
    pub fn retry_after(pause: Duration, reason: impl Display) -> Self {
        Self { pause: Some(pause), ..Self::retry(reason) }
    }

    /// The job is a dead letter at once.
    pub fn reject(reason: impl Display) -> Self {
        Self { action: Action::Reject, ..Self::retry(reason) }
    }

    /// The handler has not begun on the job. The job comes again at once, and keeps its attempts.
    pub fn release() -> Self {
        Self { action: Action::Release, ..Self::ack() }
    }

    /// The job is acknowledged in the same entry as the transaction, which so takes effect once however
    /// often the job is handled. If the cluster refuses the transaction, the job is retried.
    pub fn transact(transaction: Transaction) -> Self {
        Self { transaction: Some(transaction), ..Self::ack() }
    }

    /// Runs the verdict's transaction, if it has one. `None` if that has settled the job, or has found the
    /// lease lost.
    pub(super) async fn into_settlement(
        mut self,
        client: &Client,
        lease: Bytes,
    ) -> Option<Settlement> {
        if let Some(transaction) = self.transaction.take() {
            match client.transact(transaction.ack(lease.clone())).await {
                Err(error) if error.reason() != Some(Reason::LeaseLost) => {
                    self = Self::retry(error)
                }
                _ => return None,
            }
        }
        Some(Settlement {
            lease,
            action: self.action.into(),
            duration_ms: self.pause.map(|pause| millis(pause).min(limits::DELAY_MS as u32)),
            reason: self.reason,
        })
    }
}

impl From<()> for Verdict {
    fn from((): ()) -> Self {
        Self::ack()
    }
}

impl<T: Into<Verdict>, E: Display> From<Result<T, E>> for Verdict {
    fn from(result: Result<T, E>) -> Self {
        result.map_or_else(Self::retry, T::into)
    }
}
