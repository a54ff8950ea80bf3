//! The handle to a cluster, and its one-shot calls.

use std::sync::Arc;
use std::time::Duration;

use raftlog_proto::v1::{DescribeTopicRequest, ListTopicsRequest};
use tokio::time::timeout_at;
use tonic::{Response, Status};

use crate::endpoints::{Endpoints, Node};
use crate::retry::Retry;
use crate::{Ack, Consistency, Consumer, Error, Producer, ReadResponse, Start, Topic};

/// A handle to one cluster. Clones share their connections.
#[derive(Clone)]
pub struct Client {
    pub(crate) endpoints: Arc<Endpoints>,
    timeout: Duration,
    pub(crate) consistency: Consistency,
    pub(crate) ack: Ack,
}

impl Client {
    /// A client of the nodes at these `HOST:PORT` addresses. It connects on first use.
    ///
    /// One live node is enough, but list them all, so that there is one when others are down.
    pub fn new(endpoints: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self, Error> {
        let endpoints = Arc::new(Endpoints::new(endpoints.into_iter())?);
        let (timeout, consistency) = (Duration::from_secs(30), Consistency::Linearizable);
        Ok(Self { endpoints, timeout, consistency, ack: Ack::Committed })
    }

    /// Sets how long each request may take, retries included. The default is 30 s.
    pub fn with_timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Sets the consistency of reads. The default is [`Consistency::Linearizable`].
    pub fn with_consistency(self, consistency: Consistency) -> Self {
        Self { consistency, ..self }
    }

    /// Sets what its producers wait for. The default is [`Ack::Committed`].
    ///
    /// With [`Ack::PageCache`], a receipt has no offset, and a failover may lose acknowledged
    /// records or repeat unacknowledged ones.
    pub fn with_ack(self, ack: Ack) -> Self {
        Self { ack, ..self }
    }

    /// A new producer for a topic. It must be called on a tokio runtime.
    pub fn producer(&self, topic: &str) -> Result<Producer, Error> {
        Producer::start(self.clone(), topic)
    }

    /// A consumer that follows a topic, and waits for it if it does not exist yet.
    pub fn consumer(&self, topic: &str, start: Start) -> Consumer {
        Consumer::new(self.clone(), topic, start)
    }

    /// Reads one page, of at most `max_records` records. With 0, the node chooses.
    ///
    /// ```
    /// # use raftlog_client::{Client, Record, Start};
    /// # cluster_tests::run_example(async |endpoints| {
    /// # let client = Client::new(endpoints)?;
    /// # client.producer("orders")?.send_batch(vec![Record::default(); 3]).await?.await?;
    /// let page = client.read("orders", Start::Offset(1), 0).await?;
    /// assert_eq!((page.records.len(), page.next_offset, page.end_offset), (2, 3, 3));
    /// # Ok(()) });
    /// ```
    pub async fn read(
        &self,
        topic: &str,
        start: Start,
        max_records: u32,
    ) -> Result<ReadResponse, Error> {
        let mut request = start.request(topic, self.consistency);
        request.max_records = max_records;
        self.call(request, |node, request| async move { node.log().read(request).await }).await
    }

    /// A topic's first and end offsets.
    pub async fn describe_topic(&self, topic: &str) -> Result<Topic, Error> {
        let request =
            DescribeTopicRequest { topic: topic.to_owned(), consistency: self.consistency.into() };
        let call =
            |node: Arc<Node>, request| async move { node.log().describe_topic(request).await };
        Ok(self.call(request, call).await?.topic.unwrap_or_default())
    }

    /// Every topic, sorted by name.
    pub async fn topics(&self) -> Result<Vec<Topic>, Error> {
        let (mut topics, mut page_token) = (Vec::new(), String::new());
        loop {
            let request = ListTopicsRequest { page_token, ..ListTopicsRequest::default() };
            let call =
                |node: Arc<Node>, request| async move { node.log().list_topics(request).await };
            let page = self.call(request, call).await?;
            topics.extend(page.topics);
            page_token = page.next_page_token;
            if page_token.is_empty() {
                return Ok(topics);
            }
        }
    }

    pub(crate) fn retry(&self) -> Retry {
        Retry::new(self.timeout, self.endpoints.len())
    }

    /// Makes a call that is safe to repeat, on one node after another.
    pub(crate) async fn call<Q: Clone, A, F: Future<Output = Result<Response<A>, Status>>>(
        &self,
        request: Q,
        send: impl Fn(Arc<Node>, Q) -> F,
    ) -> Result<A, Error> {
        let mut retry = self.retry();
        loop {
            let node = self.endpoints.current();
            let error =
                match timeout_at(retry.attempt_deadline(), send(node.clone(), request.clone()))
                    .await
                {
                    Ok(answer) => match self.endpoints.accept(&node, answer) {
                        Ok(answer) => return Ok(answer),
                        Err(error) => error,
                    },
                    Err(_) => node.silent(),
                };
            self.endpoints.failed(&node, &error);
            retry.after(error).await?;
        }
    }
}
