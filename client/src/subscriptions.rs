//! Managing subscriptions, and the two calls that a [`Worker`](crate::Worker) is made of.

use std::sync::Arc;
use std::time::Duration;

use raftlog_proto::message;
use raftlog_proto::v1::reset_subscription_request::To;
use raftlog_proto::v1::{
    ListSubscriptionsRequest, ReceiveRequest, ResetSubscriptionRequest, SettleRequest,
    SubscriptionName,
};

use crate::endpoints::Node;
use crate::millis::millis;
use crate::{
    Client, Delivery, Error, Failure, Reason, Settlement, Start, Subscription, SubscriptionDetails,
};

fn named(topic: &str, name: &str) -> SubscriptionName {
    message(|it: &mut SubscriptionName| (it.topic, it.name) = (topic.to_owned(), name.to_owned()))
}

impl Client {
    /// Creates a subscription, or replaces its settings. Returns them with the defaults filled in.
    pub async fn put_subscription(
        &self,
        subscription: Subscription,
    ) -> Result<Subscription, Error> {
        let call = |node: Arc<Node>, request| async move {
            node.subscriptions().put_subscription(request).await
        };
        self.call(subscription, call).await
    }

    /// Those of one topic or of all, by topic and name. They lack their positions and stuck keys.
    pub async fn subscriptions(
        &self,
        topic: Option<&str>,
    ) -> Result<Vec<SubscriptionDetails>, Error> {
        let (mut all, mut request) = (Vec::new(), ListSubscriptionsRequest::default());
        request.topic = topic.unwrap_or_default().to_owned();
        loop {
            let call = |node: Arc<Node>, request| async move {
                node.subscriptions().list_subscriptions(request).await
            };
            let page = self.call_for_page(request.clone(), call).await?;
            all.extend(page.subscriptions);
            request.page_token = page.next_page_token;
            if request.page_token.is_empty() {
                return Ok(all);
            }
        }
    }

    /// Its settings, how it is doing, and the keys that hold records up.
    pub async fn describe_subscription(
        &self,
        topic: &str,
        name: &str,
    ) -> Result<SubscriptionDetails, Error> {
        let call = |node: Arc<Node>, request| async move {
            node.subscriptions().describe_subscription(request).await
        };
        self.call_for_page(named(topic, name), call).await
    }

    /// Moves a subscription in one partition or in all, and ends all its leases and back-offs.
    ///
    /// `Start::Last(0)` is the end, and no other count is taken. An offset needs a partition, if there
    /// are several.
    pub async fn reset_subscription(
        &self,
        topic: &str,
        name: &str,
        partition: Option<u32>,
        to: Start,
    ) -> Result<(), Error> {
        let to = match to {
            Start::Oldest => To::Earliest(true),
            Start::Offset(offset) => To::Offset(offset),
            Start::TimestampMs(time) => To::TimestampMs(time),
            Start::Last(0) => To::Latest(true),
            Start::Last(_) => {
                return Err(Failure::invalid("to", "cannot be a count of records").into());
            }
        };
        let request = message(|it: &mut ResetSubscriptionRequest| {
            (it.topic, it.name, it.partition, it.to) =
                (topic.to_owned(), name.to_owned(), partition, Some(to));
        });
        let call = |node: Arc<Node>, request| async move {
            node.subscriptions().reset_subscription(request).await
        };
        self.call(request, call).await.map(drop)
    }

    /// Gives a subscription its dead letters again, and returns how many it had.
    pub async fn redrive(&self, topic: &str, name: &str) -> Result<u64, Error> {
        let call =
            |node: Arc<Node>, request| async move { node.subscriptions().redrive(request).await };
        Ok(self.call(named(topic, name), call).await?.records)
    }

    /// Its workers then fail with [`Reason::SubscriptionNotFound`]. Its dead-letter topic stays.
    pub async fn delete_subscription(&self, topic: &str, name: &str) -> Result<(), Error> {
        let call = |node: Arc<Node>, request| async move {
            node.subscriptions().delete_subscription(request).await
        };
        self.call_until_done(named(topic, name), Reason::SubscriptionNotFound, call).await
    }

    /// Leases up to `max_records` records, and waits up to `wait` for the first. Each must be
    /// [settled](Client::settle) before its lease runs out. A [`Worker`](crate::Worker) sees to that.
    pub async fn receive(
        &self,
        topic: &str,
        subscription: &str,
        max_records: u32,
        wait: Duration,
    ) -> Result<Vec<Delivery>, Error> {
        self.lease(message(|it: &mut ReceiveRequest| {
            (it.topic, it.subscription) = (topic.to_owned(), subscription.to_owned());
            (it.max_records, it.wait_ms) = (max_records, millis(wait));
        }))
        .await
    }

    pub(crate) async fn lease(&self, mut request: ReceiveRequest) -> Result<Vec<Delivery>, Error> {
        request.id = rand::random();
        let wait = Duration::from_millis(request.wait_ms.into());
        let call =
            |node: Arc<Node>, request| async move { node.subscriptions().receive(request).await };
        Ok(self.call_and_wait(wait, request, call).await?.deliveries)
    }

    /// Says what became of leased records. Returns false for each whose lease was lost.
    pub async fn settle(&self, settlements: Vec<Settlement>) -> Result<Vec<bool>, Error> {
        let request = message(|it: &mut SettleRequest| it.settlements = settlements);
        let call =
            |node: Arc<Node>, request| async move { node.subscriptions().settle(request).await };
        Ok(self.call(request, call).await?.settled)
    }
}
