//! The handlers of the calls that manage topics, delayed batches and groups.

use std::sync::Arc;

use raftlog_broker::{
    Change, Listing, NamedProducer, ProducerInfo, Selection, SettingsChange, Start,
};
use raftlog_core::Offset;
use raftlog_proto::v1::reset_group_request::To;
use raftlog_proto::{Failure, message, v1};
use tonic::{Request, Response};

use crate::grpc::services::generated::group_service_server::GroupService;
use crate::grpc::services::generated::topic_service_server::TopicService;
use crate::grpc::services::{Answer, Handlers, caller_and_message, consistency, partition_message};

fn settings_change(settings: Option<v1::TopicSettings>) -> SettingsChange {
    let v1::TopicSettings {
        partitions,
        max_age_ms,
        max_bytes,
        compact,
        keep_tombstones_ms,
        node_retention,
        ..
    } = settings.unwrap_or_default();
    SettingsChange {
        partitions,
        max_age_ms,
        max_bytes,
        compact,
        keep_tombstones_ms,
        node_retention,
    }
}

fn producer_message(NamedProducer { id, partitions }: NamedProducer) -> v1::NamedProducer {
    let progress = |(partition, info): (Arc<str>, ProducerInfo)| {
        message(|progress: &mut v1::ProducerProgress| {
            progress.topic = partition.to_string();
            progress.next_sequence = info.next_sequence;
            progress.values_crc32c = info.values_crc32c;
        })
    };
    message(|producer: &mut v1::NamedProducer| {
        producer.id = id.to_string();
        producer.partitions = partitions.into_iter().map(progress).collect();
    })
}

pub(super) fn empty<T: Default>((): ()) -> Answer<T> {
    Ok(Response::new(T::default()))
}

#[tonic::async_trait]
impl TopicService for Handlers {
    async fn create_topic(
        &self,
        request: Request<v1::CreateTopicRequest>,
    ) -> Answer<v1::CreateTopicResponse> {
        let (caller, request) = caller_and_message(request);
        empty(
            self.broker
                .topics
                .create_topic(&caller, request.topic, settings_change(request.settings))
                .await?,
        )
    }

    async fn get_topic(&self, request: Request<v1::GetTopicRequest>) -> Answer<v1::TopicDetails> {
        let (caller, request) = caller_and_message(request);
        let partitions = self
            .broker
            .topics
            .partitions(&caller, &request.topic, consistency(request.consistency)?)
            .await?;
        Ok(Response::new(message(|it: &mut v1::TopicDetails| {
            let first = &partitions[0];
            (it.name, it.id, it.revision) =
                (first.name.to_string(), first.id.0, first.topic.revision);
            it.settings = Some(first.topic.settings.into());
            it.partitions = partitions.into_iter().map(partition_message).collect();
        })))
    }

    async fn update_topic(
        &self,
        request: Request<v1::UpdateTopicRequest>,
    ) -> Answer<v1::UpdateTopicResponse> {
        let (caller, request) = caller_and_message(request);
        let change = Change::Update(settings_change(request.settings));
        empty(
            self.broker
                .topics
                .change_topic(&caller, &request.topic, request.revision, change)
                .await?,
        )
    }

    async fn measure_topic(&self, request: Request<v1::MeasureTopicRequest>) -> Answer<v1::Amount> {
        let (caller, v1::MeasureTopicRequest { topic, partition, before_offset, key, .. }) =
            caller_and_message(request);
        let selection = Selection { partition, before: before_offset.map(Offset), key };
        let (amount, delayed) =
            self.broker.topics.measure_topic(&caller, &topic, selection).await?;
        Ok(Response::new(message(|it: &mut v1::Amount| {
            (it.records, it.bytes, it.delayed_batches) = (amount.records, amount.bytes, delayed);
        })))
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
        empty(
            self.broker
                .topics
                .change_topic(&caller, &request.topic, request.revision, change)
                .await?,
        )
    }

    async fn erase_key(
        &self,
        request: Request<v1::EraseKeyRequest>,
    ) -> Answer<v1::EraseKeyResponse> {
        let (caller, request) = caller_and_message(request);
        let change = Change::Erase(request.key);
        empty(
            self.broker
                .topics
                .change_topic(&caller, &request.topic, request.revision, change)
                .await?,
        )
    }

    async fn delete_topic(
        &self,
        request: Request<v1::DeleteTopicRequest>,
    ) -> Answer<v1::DeleteTopicResponse> {
        let (caller, request) = caller_and_message(request);
        empty(
            self.broker
                .topics
                .change_topic(&caller, &request.topic, request.revision, Change::Delete)
                .await?,
        )
    }

    async fn list_producers(
        &self,
        request: Request<v1::ListProducersRequest>,
    ) -> Answer<v1::ListProducersResponse> {
        let (caller, v1::ListProducersRequest { topic, prefix, page_size, page_token, .. }) =
            caller_and_message(request);
        let Listing { items, next_page_token } = self
            .broker
            .topics
            .list_producers(&caller, &topic, prefix, page_token, page_size)
            .await?;
        Ok(Response::new(message(|answer: &mut v1::ListProducersResponse| {
            answer.producers = items.into_iter().map(producer_message).collect();
            answer.next_page_token = next_page_token;
        })))
    }

    async fn list_delayed(
        &self,
        request: Request<v1::ListDelayedRequest>,
    ) -> Answer<v1::ListDelayedResponse> {
        let (caller, request) = caller_and_message(request);
        let listing = self
            .broker
            .topics
            .list_delayed(&caller, &request.topic, &request.page_token, request.page_size)
            .await?;
        let mut response = v1::ListDelayedResponse::default();
        response.next_page_token = listing.next_page_token;
        for batch in listing.items {
            response.batches.push(message(|it: &mut v1::DelayedBatch| {
                (it.id, it.deliver_at_ms, it.topic) =
                    (batch.due.id, batch.due.at_ms, batch.topic.to_string());
                (it.records, it.bytes) = (batch.records as u32, batch.bytes as u64);
            }));
        }
        Ok(Response::new(response))
    }

    async fn cancel_delayed(
        &self,
        request: Request<v1::CancelDelayedRequest>,
    ) -> Answer<v1::CancelDelayedResponse> {
        let (caller, request) = caller_and_message(request);
        let ids = self.broker.topics.cancel_delayed(&caller, &request.topic, request.ids).await?;
        Ok(Response::new(message(|it: &mut v1::CancelDelayedResponse| it.ids = ids)))
    }
}

#[tonic::async_trait]
impl GroupService for Handlers {
    async fn reset_group(
        &self,
        request: Request<v1::ResetGroupRequest>,
    ) -> Answer<v1::ResetGroupResponse> {
        let (caller, v1::ResetGroupRequest { group, topic, partition, to, .. }) =
            caller_and_message(request);
        let to = match to {
            Some(To::Offset(offset)) => Start::Offset(Offset(offset)),
            Some(To::TimestampMs(time)) => Start::TimestampMs(time),
            Some(To::Earliest(_)) => Start::Earliest,
            Some(To::Latest(_)) => Start::Last(0),
            _ => return Err(Failure::invalid("to", "is missing").into()),
        };
        let positions =
            self.broker.groups.reset_group(&caller, &group, &topic, partition, to).await?;
        let offsets = positions.into_iter().map(|(name, offset)| (name.to_string(), offset.0));
        Ok(Response::new(message(|it: &mut v1::ResetGroupResponse| it.offsets = offsets.collect())))
    }

    async fn delete_group(
        &self,
        request: Request<v1::DeleteGroupRequest>,
    ) -> Answer<v1::DeleteGroupResponse> {
        let (caller, request) = caller_and_message(request);
        empty(self.broker.groups.delete_group(&caller, request.group).await?)
    }
}
