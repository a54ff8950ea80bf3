//! The handle to a cluster, and its one-shot calls.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use prost::Message;
use raftlog_proto::v1::{
    DescribeProducerRequest, DescribeTopicRequest, FindByKeyRequest, ListProducersRequest,
    ListTopicsRequest,
};
use tokio::time::Instant;
use tonic::{Response, Status};

use crate::append_once::IdleProducers;
use crate::connection::PING_INTERVAL;
use crate::endpoints::{Endpoints, Node};
use crate::producer::Uploads;
use crate::retry::Retry;
use crate::routing::Destinations;
use crate::{
    Ack, Consistency, Consumer, Credentials, DescribeProducerResponse, Error, Failure,
    NamedProducer, Outcome, Producer, ProducerOptions, ReadResponse, Reason, Start, StoredRecord,
    Topic, lookout, net,
};

/// A handle to one cluster. Clones share their connections.
#[derive(Clone)]
pub struct Client {
    pub(crate) endpoints: Arc<Endpoints>,
    timeout: Duration,
    pub(crate) consistency: Consistency,
    pub(crate) ack: Ack,
    pub(crate) idle_producers: Arc<IdleProducers>,
    pub(crate) destinations: Arc<Destinations>,
    pub(crate) uploads: Uploads,
}

impl Client {
    /// A client of the nodes at these `HOST:PORT` addresses. It connects on first use.
    ///
    /// One live node is enough, but list them all, so that there is one when others are down.
    pub fn new(endpoints: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self, Error> {
        Self::with_credentials(endpoints, Credentials::default())
    }

    /// As [`Client::new`], for a cluster with TLS or tokens. Without a CA, an address that begins
    /// with `https://` turns TLS on for all, with the system's authorities.
    ///
    /// ```no_run
    /// # use raftlog_client::{Client, Credentials};
    /// let credentials = Credentials::default().with_ca(std::fs::read("ca.pem")?)?;
    /// let credentials = credentials.with_token(&std::fs::read_to_string("admin.token")?)?;
    /// let client = Client::with_credentials(["n1.example.net:7400"], credentials)?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn with_credentials(
        endpoints: impl IntoIterator<Item = impl AsRef<str>>,
        credentials: Credentials,
    ) -> Result<Self, Error> {
        let endpoints = Arc::new(Endpoints::new(&Vec::from_iter(endpoints), credentials)?);
        let (timeout, consistency) = (Duration::from_secs(30), Consistency::Linearizable);
        Ok(Self {
            endpoints,
            timeout,
            consistency,
            ack: Ack::Committed,
            idle_producers: Arc::default(),
            destinations: Arc::default(),
            uploads: Uploads::default(),
        })
    }

    /// Sets how long each request may take, retries included. The default is 30 s.
    ///
    /// A slow link or a slow look-up of a name does not use it up. A page is waited for while it
    /// keeps arriving, and a batch gets the time that it would need at 0.5 Mbit/s on top.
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

    /// A new producer for a topic, or for one partition. It must be called on a tokio runtime.
    pub fn producer(&self, topic: &str) -> Result<Producer, Error> {
        self.producer_with(topic, ProducerOptions::default())
    }

    /// As [`Client::producer`], with a name, a condition or a delay.
    pub fn producer_with(&self, topic: &str, options: ProducerOptions) -> Result<Producer, Error> {
        Producer::start(self.clone(), topic, options)
    }

    /// How far a named producer has got, and a checksum of its values so far.
    pub async fn describe_producer(
        &self,
        topic: &str,
        name: &str,
    ) -> Result<DescribeProducerResponse, Error> {
        let topic = self.name_for_calls(topic).await?;
        let request = DescribeProducerRequest { topic, producer_id: name.to_owned() };
        self.call(
            request,
            |node, request| async move { node.log().describe_producer(request).await },
        )
        .await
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
        let mut request = ListProducersRequest::default();
        (request.topic, request.prefix) = (topic.to_owned(), prefix.to_owned());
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
        self.call_for_page(request, |node, request| async move { node.log().read(request).await })
            .await
    }

    /// One page of the retained records that have a key, newest first. For the next page, pass the
    /// last one's offset as `before`. Only an empty page is the end.
    ///
    /// ```
    /// # use raftlog_client::{Client, Record};
    /// # cluster_tests::run_example(async |endpoints| {
    /// # let client = Client::new(endpoints)?;
    /// let keyed = ["ann", "bo", "ann"].map(|key| Record { key: key.into(), ..Record::default() });
    /// client.producer("orders")?.send_batch(keyed.into()).await?.await?;
    /// let latest = client.find("orders", "ann", None, 1).await?;
    /// assert_eq!(latest[0].offset, 2);
    /// # Ok(()) });
    /// ```
    pub async fn find(
        &self,
        topic: &str,
        key: impl AsRef<[u8]>,
        before: Option<u64>,
        max_records: u32,
    ) -> Result<Vec<StoredRecord>, Error> {
        let (topic, key, consistency) =
            (topic.to_owned(), key.as_ref().to_vec().into(), self.consistency.into());
        let request =
            FindByKeyRequest { topic, key, max_records, before_offset: before, consistency };
        Ok(self
            .call_for_page(
                request,
                |node, request| async move { node.log().find_by_key(request).await },
            )
            .await?
            .records)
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
            let page = self.call_for_page(request, call).await?;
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
    pub(crate) async fn call<Q: Message + Clone, A, F: Future<Output = Answer<A>>>(
        &self,
        request: Q,
        send: impl Fn(Arc<Node>, Q) -> F,
    ) -> Result<A, Error> {
        self.call_expecting(AnswerSize::Small, request, send).await
    }

    /// The same for a call whose repetition is refused with `once_done`, and then counts as a success.
    pub(crate) async fn call_until_done<Q: Message + Clone, A, F: Future<Output = Answer<A>>>(
        &self,
        request: Q,
        once_done: Reason,
        send: impl Fn(Arc<Node>, Q) -> F,
    ) -> Result<(), Error> {
        let may_be_done = AtomicBool::new(false);
        let is_done = AtomicBool::new(false);
        let send = |node, request| {
            let is_repeated = may_be_done.swap(true, Ordering::Relaxed);
            let (answer, may_be_done, is_done) = (send(node, request), &may_be_done, &is_done);
            async move {
                let answer = answer.await;
                if let Some(failure) = answer.as_ref().err().and_then(Failure::from_status) {
                    is_done.store(is_repeated && failure.reason() == once_done, Ordering::Relaxed);
                    may_be_done.store(
                        is_repeated || failure.outcome() == Outcome::Unknown,
                        Ordering::Relaxed,
                    );
                }
                answer
            }
        };
        let answer = self.call(request, send).await;
        if is_done.into_inner() { Ok(()) } else { answer.map(drop) }
    }

    pub(crate) async fn call_for_page<Q: Message + Clone, A, F: Future<Output = Answer<A>>>(
        &self,
        request: Q,
        send: impl Fn(Arc<Node>, Q) -> F,
    ) -> Result<A, Error> {
        self.call_and_wait(Duration::ZERO, request, send).await
    }

    /// The same for a page that the node may hold back for `wait`, which does not count as a failure's time.
    pub(crate) async fn call_and_wait<Q: Message + Clone, A, F: Future<Output = Answer<A>>>(
        &self,
        wait: Duration,
        request: Q,
        send: impl Fn(Arc<Node>, Q) -> F,
    ) -> Result<A, Error> {
        self.call_expecting(AnswerSize::Page { wait }, request, send).await
    }

    async fn call_expecting<Q: Message + Clone, A, F: Future<Output = Answer<A>>>(
        &self,
        size: AnswerSize,
        request: Q,
        send: impl Fn(Arc<Node>, Q) -> F,
    ) -> Result<A, Error> {
        let mut retry = self.retry().for_request_of(request.encoded_len());
        let (began, mut excused) = (Instant::now(), Duration::ZERO);
        let wait = match size {
            AnswerSize::Small => Duration::ZERO,
            AnswerSize::Page { wait } => wait,
        };
        let silence = wait.min(PING_INTERVAL) + net::transfer_time(request.encoded_len());
        loop {
            let node = self.endpoints.current();
            let deadline = retry.call_deadline() + wait;
            let answer = send(node.clone(), request.clone());
            let answer = async {
                match size {
                    AnswerSize::Small => node.connection.wait_for(deadline, answer).await,
                    AnswerSize::Page { .. } => {
                        node.connection.wait_for_page(deadline, answer).await
                    }
                }
            };
            let answer = lookout::unless_passed_over(&self.endpoints, &node, silence, answer).await;
            let waited = began.elapsed().min(wait);
            retry.excuse(waited - std::mem::replace(&mut excused, waited));
            let answer = answer.ok_or_else(|| node.silent());
            match answer.and_then(|answer| self.endpoints.accept(&node, answer)) {
                Ok(answer) => return Ok(answer),
                Err(error) => {
                    self.endpoints.failed(&node, &error);
                    retry.after(error).await?;
                }
            }
        }
    }
}

pub(crate) type Answer<A> = Result<Response<A>, Status>;

#[derive(Clone, Copy)]
enum AnswerSize {
    Small,
    Page { wait: Duration },
}
