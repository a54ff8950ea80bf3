//! Managing subscriptions, and the two calls that a [`Worker`](crate::Worker) is made of.

use std::sync::Arc;
use std::time::Duration;

use raftlog_proto::v1::reset_subscription_request::To;
use raftlog_proto::v1::{
    ListSubscriptionsRequest, ReceiveRequest, ResetSubscriptionRequest, SettleRequest,
    SubscriptionName,
};

use crate::endpoints::Node;
use crate::millis::millis;
use crate::{
    Client, Delivery, Error, Reason, Settlement, Start, Subscription, SubscriptionDetails,
};

fn named(topic: &str, name: &str) -> SubscriptionName {
    SubscriptionName { topic: topic.to_owned(), name: name.to_owned() }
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

    /// The subscriptions of one topic or of all, sorted by topic and name. They lack their positions and
    /// stuck keys.
    pub async fn subscriptions(
        &self,
        topic: Option<&str>,
    ) -> Result<Vec<SubscriptionDetails>, Error> {
        let request = |page_token| ListSubscriptionsRequest {
            topic: topic.unwrap_or_default().to_owned(),
            page_token,
            ..ListSubscriptionsRequest::default()
        };
        let call = |node: Arc<Node>, request| async move {
            node.subscriptions().list_subscriptions(request).await
        };
        self.list_all(request, call, |page| (page.subscriptions, page.next_page_token)).await
    }

    /// A subscription's settings, how it is doing, and the keys that hold records up.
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
        let to = match to.checked_for_reset()? {
            Start::Oldest => To::Earliest(true),
            Start::Offset(offset) => To::Offset(offset),
            Start::TimestampMs(time) => To::TimestampMs(time),
            Start::Last(_) => To::Latest(true),
        };
        let request = ResetSubscriptionRequest {
            topic: topic.to_owned(),
            name: name.to_owned(),
            partition,
            to: Some(to),
        };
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

    /// Deletes a subscription. Its workers then fail with [`Reason::SubscriptionNotFound`], and its
    /// dead-letter topic stays.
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
        let request = ReceiveRequest {
            topic: topic.to_owned(),
            subscription: subscription.to_owned(),
            max_records,
            wait_ms: millis(wait),
            ..ReceiveRequest::default()
        };
        self.lease(request).await
    }

    pub(crate) async fn lease(&self, mut request: ReceiveRequest) -> Result<Vec<Delivery>, Error> {
        request.id = rand::random();
        let wait = Duration::from_millis(request.wait_ms.into());
        let call =
            |node: Arc<Node>, request| async move { node.subscriptions().receive(request).await };
        Ok(self.call_and_wait(wait, request, call).await?.deliveries)
    }

    /// Says what became of leased records. Returns false for each record whose lease was lost.
    pub async fn settle(&self, settlements: Vec<Settlement>) -> Result<Vec<bool>, Error> {
        let request = SettleRequest { settlements };
        let call =
            |node: Arc<Node>, request| async move { node.subscriptions().settle(request).await };
        Ok(self.call(request, call).await?.settled)
    }
}
