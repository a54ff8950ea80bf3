//! The handlers of the calls that manage subscriptions.

use raftlog_broker::types::{Details, StuckKey, SubscriptionSettings};
use raftlog_broker::{Listing, Start, SubscriptionPlan};
use raftlog_core::Offset;
use raftlog_proto::v1::reset_subscription_request::To;
use raftlog_proto::{Failure, message, v1};
use tonic::{Request, Response};

use crate::grpc::services::generated::subscription_service_server::SubscriptionService;
use crate::grpc::services::{Answer, Handlers, caller_and_message};
use crate::grpc::topics::empty;

fn settings_message(topic: &str, name: &str, settings: SubscriptionSettings) -> v1::Subscription {
    message(|it: &mut v1::Subscription| {
        (it.topic, it.name) = (topic.to_owned(), name.to_owned());
        SubscriptionSettings {
            tags: it.tags,
            ordered_by_key: it.ordered_by_key,
            lease_ms: it.lease_ms,
            max_attempts: it.max_attempts,
            backoff_ms: it.backoff_ms,
            dead_letter_topic: it.dead_letter_topic,
        } = settings;
    })
}

fn stuck_key_message(stuck: StuckKey) -> v1::StuckKey {
    message(|it: &mut v1::StuckKey| {
        (it.key, it.partition, it.offset) = (stuck.key, stuck.partition, stuck.offset.0);
        (it.attempts, it.waiting) = (stuck.attempts, stuck.waiting);
        it.reason = stuck.reason.as_deref().unwrap_or_default().to_owned();
    })
}

impl Handlers {
    fn details_message(&self, details: Details) -> v1::SubscriptionDetails {
        let Details { subscription, figures, oldest_timestamp_ms, positions, stuck_keys } = details;
        let now_ms = self.broker.env().unix_ms();
        message(|it: &mut v1::SubscriptionDetails| {
            let settings = SubscriptionSettings::clone(&subscription.settings);
            it.settings = Some(settings_message(&subscription.topic, &subscription.name, settings));
            (it.backlog, it.in_flight, it.retrying) =
                (figures.backlog, figures.in_flight, figures.retrying);
            (it.dead_letters, it.missed) = (figures.dead_letters, figures.missed);
            (it.is_full, it.blocked_keys) = (figures.is_full, figures.blocked_keys);
            it.oldest_age_ms =
                oldest_timestamp_ms.map(|ms| now_ms.saturating_sub(ms).max(0) as u64);
            it.positions = positions.into_iter().map(|offset| offset.0).collect();
            it.stuck_keys = stuck_keys.into_iter().map(stuck_key_message).collect();
        })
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
            ..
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
            Some(v1::subscription::Start::StartAtLatest(true)) => Start::Last(0),
            Some(v1::subscription::Start::StartAtTimeMs(time)) => Start::TimestampMs(time),
            _ => Start::Earliest,
        };
        let plan = self
            .broker
            .subscriptions
            .put_subscription(
                &caller,
                SubscriptionPlan { settings, start, ..SubscriptionPlan::new(&topic, &name) },
            )
            .await?;
        let mut response = settings_message(&plan.topic, &plan.name, plan.settings);
        response.start = asked;
        Ok(Response::new(response))
    }

    async fn list_subscriptions(
        &self,
        request: Request<v1::ListSubscriptionsRequest>,
    ) -> Answer<v1::ListSubscriptionsResponse> {
        let (caller, request) = caller_and_message(request);
        let Listing { items, next_page_token } = self
            .broker
            .subscriptions
            .list_subscriptions(&caller, request.topic, &request.page_token, request.page_size)
            .await?;
        Ok(Response::new(message(|it: &mut v1::ListSubscriptionsResponse| {
            it.subscriptions = items.into_iter().map(|it| self.details_message(it)).collect();
            it.next_page_token = next_page_token;
        })))
    }

    async fn describe_subscription(
        &self,
        request: Request<v1::SubscriptionName>,
    ) -> Answer<v1::SubscriptionDetails> {
        let (caller, request) = caller_and_message(request);
        let details = self
            .broker
            .subscriptions
            .describe_subscription(&caller, &request.topic, &request.name)
            .await?;
        Ok(Response::new(self.details_message(details)))
    }

    async fn reset_subscription(
        &self,
        request: Request<v1::ResetSubscriptionRequest>,
    ) -> Answer<v1::ResetSubscriptionResponse> {
        let (caller, v1::ResetSubscriptionRequest { topic, name, partition, to, .. }) =
            caller_and_message(request);
        let to = match to {
            Some(To::Offset(offset)) => Start::Offset(Offset(offset)),
            Some(To::TimestampMs(time)) => Start::TimestampMs(time),
            Some(To::Earliest(_)) => Start::Earliest,
            Some(To::Latest(_)) => Start::Last(0),
            _ => return Err(Failure::invalid("to", "is missing").into()),
        };
        empty(
            self.broker
                .subscriptions
                .reset_subscription(&caller, &topic, &name, partition, to)
                .await?,
        )
    }

    async fn redrive(&self, request: Request<v1::SubscriptionName>) -> Answer<v1::RedriveResponse> {
        let (caller, request) = caller_and_message(request);
        let records =
            self.broker.subscriptions.redrive(&caller, &request.topic, &request.name).await?;
        Ok(Response::new(message(|it: &mut v1::RedriveResponse| it.records = records)))
    }

    async fn delete_subscription(
        &self,
        request: Request<v1::SubscriptionName>,
    ) -> Answer<v1::DeleteSubscriptionResponse> {
        let (caller, request) = caller_and_message(request);
        empty(
            self.broker
                .subscriptions
                .delete_subscription(&caller, &request.topic, &request.name)
                .await?,
        )
    }
}
