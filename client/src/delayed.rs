//! Listing and cancelling delayed batches.

use std::sync::Arc;

use raftlog_proto::v1::{CancelDelayedRequest, ListDelayedRequest};
use raftlog_proto::{limits, message};

use crate::endpoints::Node;
use crate::{Client, DelayedBatch, Error};

impl Client {
    /// The pending delayed batches of a topic with all its partitions, or of every topic. Soonest first.
    pub async fn delayed(&self, topic: Option<&str>) -> Result<Vec<DelayedBatch>, Error> {
        topic.map(|topic| limits::check_name("topic", topic)).transpose()?;
        let mut request =
            message(|it: &mut ListDelayedRequest| it.topic = topic.unwrap_or_default().to_owned());
        let mut batches = Vec::new();
        loop {
            let call =
                |node: Arc<Node>, request| async move { node.topics().list_delayed(request).await };
            let page = self.call_for_page(request.clone(), call).await?;
            batches.extend(page.batches);
            request.page_token = page.next_page_token;
            if request.page_token.is_empty() {
                return Ok(batches);
            }
        }
    }

    /// Cancels delayed batches of a topic, and returns the ids of those that it did cancel.
    ///
    /// The others were not pending: they had been delivered or cancelled, maybe by an attempt of this
    /// very call whose answer was lost.
    pub async fn cancel_delayed(&self, topic: &str, ids: &[u64]) -> Result<Vec<u64>, Error> {
        let mut cancelled = Vec::new();
        for ids in ids.chunks(limits::CANCELLED_BATCHES) {
            let request = message(|it: &mut CancelDelayedRequest| {
                (it.topic, it.ids) = (topic.to_owned(), ids.to_vec())
            });
            let call = |node: Arc<Node>, request| async move {
                node.topics().cancel_delayed(request).await
            };
            cancelled.extend(self.call(request, call).await?.ids);
        }
        Ok(cancelled)
    }
}
