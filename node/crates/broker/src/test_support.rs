//! A broker for tests, on a node in memory that has no port.

use std::sync::Arc;

use prost::Message;
use raftlog_cluster::Node;
use raftlog_proto::v1::{AppendRequest, Record};
use raftlog_runtime::auth::Caller;
use raftlog_runtime::budgets::WhenFull;
use raftlog_runtime::error::Error;

use crate::{Broker, PartitionCounts, SettingsChange, TopicPin, ValidatedBatch};

/// The topic that every test's broker has.
pub const TOPIC: &str = "t";

/// A request with one record for each value.
pub fn append_request(partition: &str, values: &[&str]) -> AppendRequest {
    let record = |value: &&str| Record { value: value.to_string().into(), ..Record::default() };
    let records = values.iter().map(record).collect();
    AppendRequest { topic: partition.to_owned(), records, ..AppendRequest::default() }
}

impl Broker {
    /// A broker whose [`TOPIC`] is empty, and has so many partitions.
    pub async fn for_test(partitions: u32) -> Arc<Self> {
        let broker = Self::start(Node::for_test().await);
        let settings = SettingsChange { partitions: Some(partitions), ..SettingsChange::default() };
        broker.topics.create(&Caller::Anonymous, TOPIC.into(), settings).await.unwrap();
        broker
    }

    /// Admits and validates a request, as a front end would.
    pub async fn validated(&self, request: &AppendRequest) -> Result<ValidatedBatch, Error> {
        let encoded = request.encode_to_vec();
        let mut admitted = self.appender.admit(None, encoded.len(), WhenFull::Wait).await?;
        admitted.extend(&encoded);
        let any_count = PartitionCounts::default();
        self.appender.validate_pinned(&Caller::Anonymous, admitted, TopicPin::Any, &any_count).await
    }
}
