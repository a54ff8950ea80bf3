//! Listing and cancelling delayed batches.

use std::sync::Arc;

use raftlog_proto::limits;
use raftlog_proto::v1::{CancelDelayedRequest, ListDelayedRequest};

use crate::endpoints::Node;
use crate::{Client, DelayedBatch, Error};

impl Client {
    /// The pending delayed batches of a topic with all its partitions, or of every topic. Soonest first.
    pub async fn delayed(&self, topic: Option<&str>) -> Result<Vec<DelayedBatch>, Error> {
        topic.map(|topic| limits::check_name("topic", topic)).transpose()?;
        let request = |page_token| ListDelayedRequest {
            topic: topic.unwrap_or_default().to_owned(),
            page_token,
            ..ListDelayedRequest::default()
        };
        let call =
            |node: Arc<Node>, request| async move { node.topics().list_delayed(request).await };
        self.list_all(request, call, |page| (page.batches, page.next_page_token)).await
    }

    /// Cancels delayed batches of a topic, and returns the ids of those that it did cancel.
    ///
    /// The others were not pending: they had been delivered or cancelled, maybe by an attempt of this
    /// very call whose answer was lost.
    pub async fn cancel_delayed(&self, topic: &str, ids: &[u64]) -> Result<Vec<u64>, Error> {
        let mut cancelled = Vec::new();
        for ids in ids.chunks(limits::CANCELLED_BATCHES) {
            let request = CancelDelayedRequest { topic: topic.to_owned(), ids: ids.to_vec() };
            let call = |node: Arc<Node>, request| async move {
                node.topics().cancel_delayed(request).await
            };
            cancelled.extend(self.call(request, call).await?.ids);
        }
        Ok(cancelled)
    }
}
