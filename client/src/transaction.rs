//! Appends, positions and acknowledgements that take effect all or none.

use std::sync::Arc;

use bytes::Bytes;
use raftlog_proto::v1::{AppendRequest, CommitOffsetRequest, TransactRequest};

use crate::endpoints::Node;
use crate::{Appended, Client, Error, Record};

/// What [`Client::transact`] or [`Verdict::transact`](crate::Verdict::transact) does at once.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Transaction(TransactRequest);

impl Transaction {
    /// One that does nothing yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Appends a batch to a topic, or to one [partition](crate::partition_name). Its keys do not choose the
    /// partition: [`partition_for_key`](crate::partition_for_key) says where they belong.
    pub fn append(mut self, topic: &str, records: Vec<Record>) -> Self {
        self.0.appends.push(AppendRequest {
            topic: topic.to_owned(),
            records,
            ..AppendRequest::default()
        });
        self
    }

    /// Stores the next offset that a group will read.
    pub fn commit_offset(mut self, group: &str, topic: &str, offset: u64) -> Self {
        self.0.positions.push(CommitOffsetRequest {
            group: group.to_owned(),
            topic: topic.to_owned(),
            offset,
        });
        self
    }

    /// Acknowledges the record of a [`Delivery`](crate::Delivery)'s lease.
    pub fn ack(mut self, lease: Bytes) -> Self {
        self.0.acks.push(lease);
        self
    }
}

impl Client {
    /// Carries out a transaction, exactly once, and returns what each of its appends came to.
    ///
    /// It fails with [`Reason::LeaseLost`](crate::Reason::LeaseLost), and does nothing, if a record that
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
        let call =
            |node: Arc<Node>, request| async move { node.subscriptions().transact(request).await };
        let answer = self.call_once(transaction.0, |it| &mut it.appends, call).await?;
        Ok(answer.appends.iter().map(Appended::of).collect())
    }
}
