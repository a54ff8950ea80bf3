//! A subscription `s` of the topic `t`, one call at a time.

use std::time::Duration;

use raftlog_client::{
    Action, Client, Delivery, Record, Settlement, Subscription, SubscriptionDetails,
};

use crate::{grpc, wait_for};

pub struct Queue(pub Client);

impl Queue {
    pub async fn put(client: Client, configure: impl FnOnce(&mut Subscription)) -> Self {
        client.put_subscription(subscription(configure)).await.unwrap();
        Self(client)
    }

    /// Appends a record for each word. A word such as `a1` has the key `a`.
    pub async fn append(&self, words: &str) {
        let record = |word: &str| grpc::keyed(word.trim_end_matches(char::is_numeric), word);
        self.append_records(words.split(' ').map(record).collect()).await;
    }

    pub async fn append_records(&self, records: Vec<Record>) {
        self.0.producer("t").unwrap().send_batch(records).await.unwrap().await.unwrap();
    }

    /// Receives the records that are ready now, if any.
    pub async fn take(&self, max_records: u32) -> Vec<Delivery> {
        self.0.receive("t", "s", max_records, Duration::ZERO).await.unwrap()
    }

    /// Waits until a record is ready, and receives those that are.
    pub async fn next(&self, max_records: u32) -> Vec<Delivery> {
        let receive =
            async || self.0.receive("t", "s", max_records, Duration::from_secs(1)).await.unwrap();
        wait_for("a delivery", async || {
            Some(receive().await).filter(|deliveries| !deliveries.is_empty())
        })
        .await
    }

    pub async fn settle(&self, deliveries: &[Delivery], action: Action) -> Vec<bool> {
        self.0
            .settle(deliveries.iter().map(|delivery| settlement(delivery, action)).collect())
            .await
            .unwrap()
    }

    /// Settles one delivery as a worker does that has failed, and says why.
    pub async fn fail(&self, delivery: &Delivery, action: Action, reason: &str) {
        let failure = Settlement { reason: reason.into(), ..settlement(delivery, action) };
        self.0.settle(vec![failure]).await.unwrap();
    }

    pub async fn details(&self) -> SubscriptionDetails {
        self.0.describe_subscription("t", "s").await.unwrap()
    }
}

pub fn subscription(configure: impl FnOnce(&mut Subscription)) -> Subscription {
    let mut subscription =
        Subscription { topic: "t".into(), name: "s".into(), ..Default::default() };
    configure(&mut subscription);
    subscription
}

pub fn settlement(delivery: &Delivery, action: Action) -> Settlement {
    Settlement { lease: delivery.lease.clone(), action: action.into(), ..Default::default() }
}

/// The values, as [`Queue::append`] takes them.
pub fn words(deliveries: &[Delivery]) -> String {
    grpc::words(&Vec::from_iter(deliveries.iter().flat_map(|delivery| delivery.record.clone())))
}
