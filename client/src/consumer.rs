//! Follows a topic.
//!
//! Offsets are the same on every node. So the consumer remembers only the next offset, and after any failure
//! opens a stream from there on the next node. Each request also names the topic's id, because a topic that
//! was deleted and made again has other records at the same offsets.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use raftlog_proto::TOPIC_ID_KEY;
use raftlog_proto::v1::ReadRequest;
use tokio::time::Instant;
use tonic::metadata::AsciiMetadataValue;
use tonic::{Request, Response, Streaming};

use crate::connection::PING_INTERVAL;
use crate::endpoints::Node;
use crate::{Client, Error, ReadResponse, Start, StoredRecord, failover};

/// An idle stream gets an empty page every two seconds, so this much silence means a dead stream.
const SILENCE: Duration = Duration::from_secs(10);

/// Yields a topic's committed records in order, each once, for as long as you ask.
///
/// Its methods are cancel-safe, and may be called again after an error. Once the topic is deleted they
/// fail with [`Reason::TopicNotFound`](crate::Reason::TopicNotFound), even if it is made again.
///
/// ```
/// # use raftlog_client::{Client, Record, Start};
/// # cluster_tests::run_example(async |endpoints| {
/// # let client = Client::new(endpoints)?;
/// # client.producer("orders")?.send_batch(vec![Record::default(); 5]).await?.await?;
/// let mut consumer = client.consumer("orders", Start::Offset(3));
/// assert_eq!(consumer.next().await?.offset, 3);
/// assert_eq!(consumer.next().await?.offset, 4);
/// # Ok(()) });
/// ```
pub struct Consumer {
    client: Client,
    topic: String,
    /// Known once the topic exists.
    topic_id: Option<AsciiMetadataValue>,
    tags: Vec<String>,
    /// Where the next stream begins: just after the buffered records.
    resume: Start,
    buffered: VecDeque<StoredRecord>,
    stream: Option<(Arc<Node>, Streaming<ReadResponse>)>,
}

impl Client {
    /// A consumer that follows a topic, and waits for it if it does not exist yet.
    pub fn consumer(&self, topic: &str, start: Start) -> Consumer {
        Consumer {
            client: self.clone(),
            topic: topic.to_owned(),
            topic_id: None,
            tags: Vec::new(),
            resume: start,
            buffered: VecDeque::new(),
            stream: None,
        }
    }
}

impl Consumer {
    /// Yields only the records that have one of these tags.
    pub fn with_tags(self, tags: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { tags: tags.into_iter().map(Into::into).collect(), stream: None, ..self }
    }

    /// The offset before which every record has been yielded, or skipped by the filter. It is what
    /// to [commit](Client::commit_offset) once those are dealt with. `None` until it is known.
    pub fn position(&self) -> Option<u64> {
        match (self.buffered.front(), self.resume) {
            (Some(next), _) => Some(next.offset),
            (None, Start::Offset(offset)) => Some(offset),
            (None, _) => None,
        }
    }

    /// As [`Client::commit_offset`], but it fails if the topic has been deleted and made again.
    pub fn commit(
        &self,
        group: &str,
        offset: u64,
    ) -> impl Future<Output = Result<(), Error>> + use<> {
        let client = self.client.clone();
        let topic = self.topic.clone();
        let id = self.topic_id.clone();
        let group = group.to_owned();
        async move { client.commit_in(&group, &topic, id.as_ref(), offset).await }
    }

    /// As [`Consumer::next_page`], but it also returns with no record: when the filter has skipped
    /// some, and every few seconds while the topic is idle.
    pub async fn poll(&mut self) -> Result<Vec<StoredRecord>, Error> {
        if self.buffered.is_empty() {
            self.fill().await?;
        }
        Ok(std::mem::take(&mut self.buffered).into())
    }

    /// Waits for the next record. It fails if no node can serve for the client's whole timeout.
    pub async fn next(&mut self) -> Result<StoredRecord, Error> {
        loop {
            match self.buffered.pop_front() {
                Some(record) => return Ok(record),
                None => self.fill().await?,
            }
        }
    }

    /// Waits for the next record, and returns it with all that arrived together with it.
    pub async fn next_page(&mut self) -> Result<Vec<StoredRecord>, Error> {
        while self.buffered.is_empty() {
            self.fill().await?;
        }
        Ok(std::mem::take(&mut self.buffered).into())
    }

    async fn fill(&mut self) -> Result<(), Error> {
        // The timeout runs from the first failure. Waiting on a healthy stream is no failure.
        let mut retry = None;
        loop {
            let node = self.stream.as_ref().map(|(node, _)| node.clone());
            let node = node.unwrap_or_else(|| self.client.endpoints.current());
            let mut deadline = Instant::now() + SILENCE;
            if self.stream.is_none() {
                let retry = retry.get_or_insert_with(|| self.client.retry());
                deadline = deadline.min(retry.attempt_deadline());
            }
            let silence = if self.stream.is_some() { PING_INTERVAL } else { Duration::ZERO };
            let endpoints = self.client.endpoints.clone();
            let page = node.connection.wait_for_page(deadline, self.receive(&node));
            let page = failover::unless_passed_over(&endpoints, &node, silence, page).await;
            match page.unwrap_or_else(|| Err(node.silent())) {
                Ok(page) => {
                    self.resume = Start::Offset(page.next_offset);
                    self.buffered = page.records.into();
                    return Ok(());
                }
                Err(error) => {
                    self.stream = None;
                    self.client.endpoints.failed(&node, &error);
                    retry.get_or_insert_with(|| self.client.retry()).after(error).await?;
                }
            }
        }
    }

    async fn receive(&mut self, node: &Arc<Node>) -> Result<ReadResponse, Error> {
        loop {
            let is_new = self.stream.is_none();
            let (_, stream) = match &mut self.stream {
                Some(open) => open,
                closed => {
                    let request = self.resume.request(&self.topic, self.client.consistency);
                    let mut request =
                        Request::new(ReadRequest { tags: self.tags.clone(), ..request });
                    let id = self.topic_id.clone().unwrap_or(AsciiMetadataValue::from_static("?"));
                    request.metadata_mut().insert(TOPIC_ID_KEY, id);
                    let answer = node.log().follow(request).await;
                    let headers = answer.as_ref().ok().map(Response::metadata);
                    let id = headers.and_then(|headers| headers.get(TOPIC_ID_KEY).cloned());
                    let stream = self.client.endpoints.accept(node, answer)?;
                    self.topic_id = self.topic_id.take().or(id);
                    closed.insert((node.clone(), stream))
                }
            };
            match stream.message().await.map_err(|status| node.error(&status))? {
                Some(page) => return Ok(page),
                // The topic has been created, and the next stream will name it.
                None if self.topic_id.is_none() && !is_new => self.stream = None,
                None => return Err(Error::unavailable(&node.address, "the stream ended")),
            }
        }
    }
}
