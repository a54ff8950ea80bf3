//! Kafka's batches until `upgrade finish`. Cluster version 2 stores only the API's records, and none packed.

use raftlog_runtime::auth::Caller;
use raftlog_runtime::budgets::{ClientQuota, WhenFull};
use raftlog_runtime::error::Error;
use raftlog_state::Partition;
use raftlog_state::entry::batch::Payload;
use raftlog_state::entry::request::ProducerView;
use raftlog_state::entry::request_writer::for_partition;

use crate::produce::Appender;
use crate::produce::batch::ValidatedBatch;
use crate::produce::packing::pack;
use crate::produce::validate::{KafkaPayload, Origin};

impl Appender {
    pub(super) async fn validate_converted(
        &self,
        caller: &Caller,
        quota: &ClientQuota,
        partition: &Partition,
        producer: Option<ProducerView<'_>>,
        KafkaPayload { bytes, summary, .. }: KafkaPayload,
    ) -> Result<ValidatedBatch, Error> {
        let work_bytes = summary.bytes_to_open();
        let unpacking = self.node.budgets().unpacking.clone();
        let convert = move || {
            let _memory = unpacking.reserve(work_bytes);
            Payload { summary, bytes: bytes[..].into() }.open().map(|records| records.into_owned())
        };
        let records = pack(&self.node.budgets().work, work_bytes, convert).await?;
        let buffer = for_partition(&records, &partition.name, partition.id, producer);
        drop(records);
        let admitted = self.admit_built(quota, buffer, WhenFull::Wait).await?;
        self.validate_from(caller, admitted, Origin::Node).await
    }
}
