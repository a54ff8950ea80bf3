//! The handlers of the calls that manage topics, delayed batches and groups.

use std::sync::Arc;

use raftlog_broker::{
    Change, Listing, NamedProducer, ProducerInfo, Selection, SettingsChange, Start,
};
use raftlog_core::Offset;
use raftlog_proto::v1::reset_group_request::To;
use raftlog_proto::{Failure, v1};
use raftlog_runtime::error::Error;
use tonic::{Request, Response};

use crate::grpc::request_fields::{AT_THE_END, consistency};
use crate::grpc::services::generated::group_service_server::GroupService;
use crate::grpc::services::generated::topic_service_server::TopicService;
use crate::grpc::services::{Answer, Handlers, caller_and_message, empty, partition_message};

fn settings_change(settings: Option<v1::TopicSettings>) -> Result<SettingsChange, Error> {
    let settings = settings.unwrap_or_default();
    let compression = v1::Compression::try_from(settings.compression);
    Ok(SettingsChange {
        partitions: settings.partitions,
        max_age_ms: settings.max_age_ms,
        max_bytes: settings.max_bytes,
        compact: settings.compact,
        keep_tombstones_ms: settings.keep_tombstones_ms,
        node_retention: settings.node_retention,
        compression: compression.map_err(|_| Error::unsupported("compression"))?,
        compact_within_ms: settings.compact_within_ms,
        local_age_ms: settings.local_age_ms,
    })
}

fn producer_message(NamedProducer { id, partitions }: NamedProducer) -> v1::NamedProducer {
    let progress = |(partition, info): (Arc<str>, ProducerInfo)| v1::ProducerProgress {
        topic: partition.to_string(),
        next_sequence: info.next_sequence,
        values_crc32c: info.values_crc32c,
    };
    v1::NamedProducer {
        id: id.to_string(),
        partitions: partitions.into_iter().map(progress).collect(),
    }
}

#[tonic::async_trait]
impl TopicService for Handlers {
    async fn create_topic(
        &self,
        request: Request<v1::CreateTopicRequest>,
    ) -> Answer<v1::CreateTopicResponse> {
        let (caller, request) = caller_and_message(request);
        let settings = settings_change(request.settings)?;
        self.broker.topics.create(&caller, request.topic, settings).await?;
        empty()
    }

    async fn get_topic(&self, request: Request<v1::GetTopicRequest>) -> Answer<v1::TopicDetails> {
        let (caller, request) = caller_and_message(request);
        let consistency = consistency(request.consistency)?;
        let partitions =
            self.broker.topics.partitions(&caller, &request.topic, consistency).await?;
        // Partition 0 has the topic's name and id.
        let first = &partitions[0];
        Ok(Response::new(v1::TopicDetails {
            name: first.name.to_string(),
            id: first.id.0,
            revision: first.topic.revision,
            settings: Some(first.topic.settings.into()),
            partitions: partitions.into_iter().map(partition_message).collect(),
            has_bucket: self.broker.topics.has_bucket(),
        }))
    }

    async fn update_topic(
        &self,
        request: Request<v1::UpdateTopicRequest>,
    ) -> Answer<v1::UpdateTopicResponse> {
        let (caller, request) = caller_and_message(request);
        let change = Change::Update(settings_change(request.settings)?);
        self.broker.topics.change(&caller, &request.topic, request.revision, change).await?;
        empty()
    }

    async fn measure_topic(&self, request: Request<v1::MeasureTopicRequest>) -> Answer<v1::Amount> {
        let (caller, request) = caller_and_message(request);
        let selection = Selection {
            partition: request.partition,
            before: request.before_offset.map(Offset),
            key: request.key,
            is_rough: request.rough,
            wants_stored_bytes: request.with_stored_bytes,
        };
        let measured = self.broker.topics.measure(&caller, &request.topic, selection).await?;
        Ok(Response::new(v1::Amount {
            records: measured.amount.records,
            bytes: measured.amount.bytes,
            delayed_batches: measured.delayed_batches,
            local_bytes: measured.stored.local_bytes,
            bucket_bytes: measured.stored.bucket_bytes,
            is_estimate: measured.is_estimate,
        }))
    }

    async fn truncate_topic(
        &self,
        request: Request<v1::TruncateTopicRequest>,
    ) -> Answer<v1::TruncateTopicResponse> {
        let (caller, request) = caller_and_message(request);
        let change = Change::Truncate {
            partition: request.partition,
            before: Offset(request.before_offset),
        };
        self.broker.topics.change(&caller, &request.topic, request.revision, change).await?;
        empty()
    }

    async fn erase_key(
        &self,
        request: Request<v1::EraseKeyRequest>,
    ) -> Answer<v1::EraseKeyResponse> {
        let (caller, request) = caller_and_message(request);
        let change = Change::Erase(request.key);
        self.broker.topics.change(&caller, &request.topic, request.revision, change).await?;
        empty()
    }

    async fn delete_topic(
        &self,
        request: Request<v1::DeleteTopicRequest>,
    ) -> Answer<v1::DeleteTopicResponse> {
        let (caller, request) = caller_and_message(request);
        let change = Change::Delete;
        self.broker.topics.change(&caller, &request.topic, request.revision, change).await?;
        empty()
    }

    async fn list_producers(
        &self,
        request: Request<v1::ListProducersRequest>,
    ) -> Answer<v1::ListProducersResponse> {
        let (caller, v1::ListProducersRequest { topic, prefix, page_size, page_token }) =
            caller_and_message(request);
        let Listing { items, next_page_token } = self
            .broker
            .topics
            .list_producers(&caller, &topic, prefix, page_token, page_size)
            .await?;
        let producers = items.into_iter().map(producer_message).collect();
        Ok(Response::new(v1::ListProducersResponse { producers, next_page_token }))
    }

    async fn list_delayed(
        &self,
        request: Request<v1::ListDelayedRequest>,
    ) -> Answer<v1::ListDelayedResponse> {
        let (caller, request) = caller_and_message(request);
        let Listing { items, next_page_token } = self
            .broker
            .topics
            .list_delayed(&caller, &request.topic, &request.page_token, request.page_size)
            .await?;
        let batches = items.into_iter().map(|batch| v1::DelayedBatch {
            id: batch.due.id,
            topic: batch.partition.to_string(),
            deliver_at_ms: batch.due.at_ms,
            records: batch.records as u32,
            bytes: batch.bytes as u64,
        });
        Ok(Response::new(v1::ListDelayedResponse { batches: batches.collect(), next_page_token }))
    }

    async fn cancel_delayed(
        &self,
        request: Request<v1::CancelDelayedRequest>,
    ) -> Answer<v1::CancelDelayedResponse> {
        let (caller, request) = caller_and_message(request);
        let ids = self.broker.topics.cancel_delayed(&caller, &request.topic, request.ids).await?;
        Ok(Response::new(v1::CancelDelayedResponse { ids }))
    }
}

#[tonic::async_trait]
impl GroupService for Handlers {
    async fn reset_group(
        &self,
        request: Request<v1::ResetGroupRequest>,
    ) -> Answer<v1::ResetGroupResponse> {
        let (caller, v1::ResetGroupRequest { group, topic, partition, to }) =
            caller_and_message(request);
        let to = match to {
            Some(To::Offset(offset)) => Start::Offset(Offset(offset)),
            Some(To::TimestampMs(time)) => Start::TimestampMs(time),
            Some(To::Earliest(_)) => Start::Earliest,
            Some(To::Latest(_)) => AT_THE_END,
            None => return Err(Failure::invalid("to", "is missing").into()),
        };
        let positions = self.broker.groups.reset(&caller, &group, &topic, partition, to).await?;
        let offsets = positions.into_iter().map(|(name, offset)| (name.to_string(), offset.0));
        Ok(Response::new(v1::ResetGroupResponse { offsets: offsets.collect() }))
    }

    async fn delete_group(
        &self,
        request: Request<v1::DeleteGroupRequest>,
    ) -> Answer<v1::DeleteGroupResponse> {
        let (caller, request) = caller_and_message(request);
        self.broker.groups.delete(&caller, request.group).await?;
        empty()
    }
}
