//! How far named producers have got, so that a program can resume where it stopped.

use std::sync::Arc;

use raftlog_proto::v1::{DescribeProducerRequest, ListProducersRequest};

use crate::endpoints::Node;
use crate::{Client, DescribeProducerResponse, Error, NamedProducer};

impl Client {
    /// How far a named producer has got, and a checksum of its values so far.
    pub async fn describe_producer(
        &self,
        topic: &str,
        name: &str,
    ) -> Result<DescribeProducerResponse, Error> {
        let topic = self.name_for_calls(topic).await?;
        let request = DescribeProducerRequest { topic, producer_id: name.to_owned() };
        let call =
            |node: Arc<Node>, request| async move { node.log().describe_producer(request).await };
        self.call(request, call).await
    }

    /// The first `limit` of a topic's producers whose names begin with `prefix`, sorted by name. Each
    /// comes with its progress in all the partitions that it has appended to.
    pub async fn producers(
        &self,
        topic: &str,
        prefix: &str,
        limit: usize,
    ) -> Result<Vec<NamedProducer>, Error> {
        let mut producers = Vec::new();
        let mut request = ListProducersRequest {
            topic: topic.to_owned(),
            prefix: prefix.to_owned(),
            ..ListProducersRequest::default()
        };
        while producers.len() < limit {
            request.page_size = (limit - producers.len()).try_into().unwrap_or(u32::MAX);
            let call = |node: Arc<Node>, request| async move {
                node.topics().list_producers(request).await
            };
            let page = self.call_for_page(request.clone(), call).await?;
            producers.extend(page.producers);
            request.page_token = page.next_page_token;
            if request.page_token.is_empty() {
                break;
            }
        }
        Ok(producers)
    }
}
