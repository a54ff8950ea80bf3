//! The handlers of the calls that manage subscriptions.

use raftlog_broker::types::{Details, StuckKey, SubscriptionSettings};
use raftlog_broker::{Listing, Start, SubscriptionPlan};
use raftlog_core::Offset;
use raftlog_proto::v1::reset_subscription_request::To;
use raftlog_proto::{Failure, v1};
use tonic::{Request, Response};

use crate::grpc::request_fields::AT_THE_END;
use crate::grpc::services::generated::subscription_service_server::SubscriptionService;
use crate::grpc::services::{Answer, Handlers, caller_and_message, empty};

fn settings_message(topic: &str, name: &str, settings: SubscriptionSettings) -> v1::Subscription {
    let SubscriptionSettings {
        tags,
        ordered_by_key,
        lease_ms,
        max_attempts,
        backoff_ms,
        dead_letter_topic,
    } = settings;
    v1::Subscription {
        topic: topic.to_owned(),
        name: name.to_owned(),
        tags,
        ordered_by_key,
        lease_ms,
        max_attempts,
        backoff_ms,
        dead_letter_topic,
        start: None,
    }
}

fn stuck_key_message(stuck: StuckKey) -> v1::StuckKey {
    v1::StuckKey {
        key: stuck.key,
        partition: stuck.partition,
        offset: stuck.offset.0,
        attempts: stuck.attempts,
        reason: stuck.reason.as_deref().unwrap_or_default().to_owned(),
        waiting: stuck.waiting,
    }
}

impl Handlers {
    fn details_message(&self, details: Details) -> v1::SubscriptionDetails {
        let Details { subscription, figures, oldest_timestamp_ms, positions, stuck_keys } = details;
        let now_ms = self.broker.env().unix_ms();
        let age_ms = |time_ms| now_ms.saturating_sub(time_ms).max(0) as u64;
        let settings = SubscriptionSettings::clone(&subscription.settings);
        v1::SubscriptionDetails {
            settings: Some(settings_message(&subscription.topic, &subscription.name, settings)),
            backlog: figures.backlog,
            in_flight: figures.in_flight,
            retrying: figures.retrying,
            dead_letters: figures.dead_letters,
            missed: figures.missed,
            oldest_age_ms: oldest_timestamp_ms.map(age_ms),
            is_full: figures.is_full,
            positions: positions.into_iter().map(|offset| offset.0).collect(),
            blocked_keys: figures.blocked_keys,
            stuck_keys: stuck_keys.into_iter().map(stuck_key_message).collect(),
        }
    }
}

#[tonic::async_trait]
impl SubscriptionService for Handlers {
    async fn put_subscription(
        &self,
        request: Request<v1::Subscription>,
    ) -> Answer<v1::Subscription> {
        let (caller, request) = caller_and_message(request);
        let v1::Subscription {
            topic,
            name,
            tags,
            ordered_by_key,
            lease_ms,
            max_attempts,
            backoff_ms,
            dead_letter_topic,
            start: asked,
        } = request;
        let settings = SubscriptionSettings {
            tags,
            ordered_by_key,
            lease_ms,
            max_attempts,
            backoff_ms,
            dead_letter_topic,
        };
        let start = match asked {
            Some(v1::subscription::Start::StartAtLatest(true)) => AT_THE_END,
            Some(v1::subscription::Start::StartAtTimeMs(time)) => Start::TimestampMs(time),
            _ => Start::Earliest,
        };
        let plan = SubscriptionPlan { settings, start, ..SubscriptionPlan::new(&topic, &name) };
        let plan = self.broker.subscriptions.put(&caller, plan).await?;
        let stored = settings_message(&plan.topic, &plan.name, plan.settings);
        Ok(Response::new(v1::Subscription { start: asked, ..stored }))
    }

    async fn list_subscriptions(
        &self,
        request: Request<v1::ListSubscriptionsRequest>,
    ) -> Answer<v1::ListSubscriptionsResponse> {
        let (caller, request) = caller_and_message(request);
        let Listing { items, next_page_token } = self
            .broker
            .subscriptions
            .list(&caller, request.topic, &request.page_token, request.page_size)
            .await?;
        let subscriptions =
            items.into_iter().map(|details| self.details_message(details)).collect();
        Ok(Response::new(v1::ListSubscriptionsResponse { subscriptions, next_page_token }))
    }

    async fn describe_subscription(
        &self,
        request: Request<v1::SubscriptionName>,
    ) -> Answer<v1::SubscriptionDetails> {
        let (caller, request) = caller_and_message(request);
        let details =
            self.broker.subscriptions.describe(&caller, &request.topic, &request.name).await?;
        Ok(Response::new(self.details_message(details)))
    }

    async fn reset_subscription(
        &self,
        request: Request<v1::ResetSubscriptionRequest>,
    ) -> Answer<v1::ResetSubscriptionResponse> {
        let (caller, v1::ResetSubscriptionRequest { topic, name, partition, to }) =
            caller_and_message(request);
        let to = match to {
            Some(To::Offset(offset)) => Start::Offset(Offset(offset)),
            Some(To::TimestampMs(time)) => Start::TimestampMs(time),
            Some(To::Earliest(_)) => Start::Earliest,
            Some(To::Latest(_)) => AT_THE_END,
            None => return Err(Failure::invalid("to", "is missing").into()),
        };
        self.broker.subscriptions.reset(&caller, &topic, &name, partition, to).await?;
        empty()
    }

    async fn redrive(&self, request: Request<v1::SubscriptionName>) -> Answer<v1::RedriveResponse> {
        let (caller, request) = caller_and_message(request);
        let records =
            self.broker.subscriptions.redrive(&caller, &request.topic, &request.name).await?;
        Ok(Response::new(v1::RedriveResponse { records }))
    }

    async fn delete_subscription(
        &self,
        request: Request<v1::SubscriptionName>,
    ) -> Answer<v1::DeleteSubscriptionResponse> {
        let (caller, request) = caller_and_message(request);
        self.broker.subscriptions.delete(&caller, &request.topic, &request.name).await?;
        empty()
    }
}
