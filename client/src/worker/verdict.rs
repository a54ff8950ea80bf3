//! What a handler is given, and what it answers.

use std::fmt::Display;
use std::time::Duration;

use bytes::Bytes;
use raftlog_proto::{limits, message};

use crate::millis::millis;
use crate::{Action, Client, Delivery, Reason, Record, Settlement, Transaction};

/// A record that has been leased to a worker.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Job {
    /// As it was appended.
    pub record: Record,
    /// Of the subscription's topic.
    pub partition: u32,
    /// In that partition.
    pub offset: u64,
    /// When it was appended or, if it has been redriven, when it became a dead letter.
    pub timestamp_ms: i64,
    /// From 1.
    pub attempt: u32,
}

impl Job {
    pub(super) fn new(Delivery { record, partition, attempt, .. }: Delivery) -> Self {
        let stored = record.unwrap_or_default();
        let (offset, timestamp_ms) = (stored.offset, stored.timestamp_ms);
        Self { record: stored.record.unwrap_or_default(), partition, offset, timestamp_ms, attempt }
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
    /// It is done.
    pub fn ack() -> Self {
        Self { action: Action::Ack, pause: None, reason: String::new(), transaction: None }
    }

    /// It comes again after the subscription's back-off. After its last attempt it is a dead letter.
    pub fn retry(reason: impl Display) -> Self {
        let mut reason = reason.to_string();
        reason.truncate(reason.floor_char_boundary(limits::REASON_BYTES));
        Self { action: Action::Retry, reason, ..Self::ack() }
    }

    /// The same with a pause of its own, of up to 30 days.
    pub fn retry_after(pause: Duration, reason: impl Display) -> Self {
        Self { pause: Some(pause), ..Self::retry(reason) }
    }

    /// It is a dead letter at once.
    pub fn reject(reason: impl Display) -> Self {
        Self { action: Action::Reject, ..Self::retry(reason) }
    }

    /// The handler has not begun on it. It comes again at once, and keeps its attempts.
    pub fn release() -> Self {
        Self { action: Action::Release, ..Self::ack() }
    }

    /// It is acknowledged in the same entry as the transaction, which so takes effect once however
    /// often the job is handled. If the cluster refuses the transaction, the job is retried.
    pub fn transact(transaction: Transaction) -> Self {
        Self { transaction: Some(transaction), ..Self::ack() }
    }

    /// Carries out its transaction, if it has one. Returns what is left to be said of the lease.
    pub(super) async fn into_settlement(
        mut self,
        client: &Client,
        lease: Bytes,
    ) -> Option<Settlement> {
        if let Some(transaction) = self.transaction.take() {
            let error = client.transact(transaction.ack(lease.clone())).await.err();
            self = Self::retry(error.filter(|it| it.reason() != Some(Reason::LeaseLost))?);
        }
        Some(message(|it: &mut Settlement| {
            (it.lease, it.action, it.reason) = (lease, self.action.into(), self.reason);
            it.duration_ms = self.pause.map(|pause| millis(pause).min(limits::DELAY_MS as u32));
        }))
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
