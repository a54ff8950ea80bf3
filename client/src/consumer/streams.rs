//! The two calls that follow a topic: `Follow` for one partition, and `FollowPartitions` for many.

use std::collections::BTreeMap;
use std::sync::Arc;

use raftlog_proto::TOPIC_ID_KEY;
use raftlog_proto::v1::{
    FollowPartitionsRequest, FollowPartitionsResponse, PartitionPage, PartitionStart, ReadRequest,
    partition_start,
};
use tonic::metadata::AsciiMetadataValue;
use tonic::{Request, Response, Streaming};

use crate::consumer::resume::{Resumable, next_message};
use crate::endpoints::Node;
use crate::{Client, Error, ReadResponse, Start, partition_name};

/// What a consumer reads.
#[derive(Clone)]
pub(super) struct Source {
    pub(super) client: Client,
    pub(super) topic: String,
    pub(super) tags: Vec<String>,
}

/// Where the next stream begins in a partition.
#[derive(Clone, Copy)]
pub(super) struct Cursor {
    pub(super) start: Start,
    /// Known once a node has named it. Each request has it, because a topic that was deleted and made again has
    /// other records at the same offsets.
    pub(super) topic_id: Option<u32>,
}

/// By the partitions' numbers.
pub(super) type Cursors = BTreeMap<u32, Cursor>;

impl Cursor {
    pub(super) fn at(start: Start) -> Self {
        Self { start, topic_id: None }
    }

    pub(super) fn after(page: &PartitionPage) -> Self {
        let next = page.page.as_ref().map_or(0, |page| page.next_offset);
        Self { start: Start::Offset(next), topic_id: page.topic_id }
    }

    pub(super) fn offset(self) -> Option<u64> {
        match self.start {
            Start::Offset(offset) => Some(offset),
            _ => None,
        }
    }
}

/// Either kind, for a consumer of all partitions.
pub(super) enum Stream {
    One(Follow),
    Many(FollowPartitions),
}

impl Stream {
    /// The pages that have come together, if any.
    pub(super) async fn next_pages(&mut self) -> Result<Vec<PartitionPage>, Error> {
        match self {
            Self::One(follow) => {
                let page = Some(follow.next_page().await?);
                Ok(vec![PartitionPage {
                    partition: follow.partition,
                    topic_id: follow.cursor.topic_id,
                    page,
                }])
            }
            Self::Many(follow) => next_message(&follow.source.client.clone(), follow).await,
        }
    }
}

/// Follows one partition, and waits for it if it does not exist yet.
pub(super) struct Follow {
    pub(super) source: Source,
    partition: u32,
    pub(super) cursor: Cursor,
    open: Option<(Arc<Node>, Streaming<ReadResponse>)>,
}

impl Follow {
    pub(super) fn new(source: Source, partition: u32, cursor: Cursor) -> Self {
        Self { source, partition, cursor, open: None }
    }

    pub(super) async fn next_page(&mut self) -> Result<ReadResponse, Error> {
        next_message(&self.source.client.clone(), self).await
    }

    async fn open_on(&mut self, node: &Node) -> Result<Streaming<ReadResponse>, Error> {
        let Source { client, topic, tags } = &self.source;
        let request =
            self.cursor.start.request(&partition_name(topic, self.partition), client.consistency);
        let mut request = Request::new(ReadRequest { tags: tags.clone(), ..request });
        let id = self.cursor.topic_id.map_or(AsciiMetadataValue::from_static("?"), Into::into);
        request.metadata_mut().insert(TOPIC_ID_KEY, id);
        let answer = node.log().follow(request).await;
        let headers = answer.as_ref().ok().map(Response::metadata);
        let id = headers.and_then(|headers| headers.get(TOPIC_ID_KEY)?.to_str().ok()?.parse().ok());
        let stream = client.endpoints.accept(node, answer)?;
        self.cursor.topic_id = self.cursor.topic_id.or(id);
        Ok(stream)
    }
}

impl Resumable for Follow {
    type Message = ReadResponse;

    fn node(&self) -> Option<&Arc<Node>> {
        self.open.as_ref().map(|(node, _)| node)
    }

    async fn receive(&mut self, node: &Arc<Node>) -> Result<ReadResponse, Error> {
        loop {
            let is_new = self.open.is_none();
            let (_, stream) = match &mut self.open {
                Some(open) => open,
                None => {
                    let stream = self.open_on(node).await?;
                    self.open.insert((node.clone(), stream))
                }
            };
            match stream.message().await.map_err(|status| node.error(&status))? {
                Some(page) => {
                    self.cursor.start = Start::Offset(page.next_offset);
                    return Ok(page);
                }
                // The topic has been created, and the next stream will name it.
                None if self.cursor.topic_id.is_none() && !is_new => self.close(),
                None => return Err(Error::unavailable(&node.address, "the stream ended")),
            }
        }
    }

    fn close(&mut self) {
        self.open = None;
    }
}

/// Follows any number of partitions that exist.
pub(super) struct FollowPartitions {
    pub(super) source: Source,
    pub(super) cursors: Cursors,
    open: Option<(Arc<Node>, Streaming<FollowPartitionsResponse>)>,
}

impl FollowPartitions {
    pub(super) fn new(source: Source, cursors: Cursors) -> Self {
        Self { source, cursors, open: None }
    }

    /// The next message then comes from a new call.
    pub(super) fn add(&mut self, partitions: Cursors) {
        if !partitions.is_empty() {
            self.cursors.extend(partitions);
            self.close();
        }
    }

    fn request(&self) -> FollowPartitionsRequest {
        let partition_start = |(&partition, cursor): (&u32, &Cursor)| {
            let start = match cursor.start {
                Start::Oldest => None,
                Start::Offset(offset) => Some(partition_start::Start::Offset(offset)),
                Start::TimestampMs(time) => Some(partition_start::Start::TimestampMs(time)),
                Start::Last(count) => Some(partition_start::Start::Last(count)),
            };
            PartitionStart { partition, start, topic_id: cursor.topic_id }
        };
        FollowPartitionsRequest {
            topic: self.source.topic.clone(),
            partitions: self.cursors.iter().map(partition_start).collect(),
            tags: self.source.tags.clone(),
            consistency: self.source.client.consistency.into(),
            ..FollowPartitionsRequest::default()
        }
    }
}

impl Resumable for FollowPartitions {
    type Message = Vec<PartitionPage>;

    fn node(&self) -> Option<&Arc<Node>> {
        self.open.as_ref().map(|(node, _)| node)
    }

    async fn receive(&mut self, node: &Arc<Node>) -> Result<Vec<PartitionPage>, Error> {
        let (_, stream) = match &mut self.open {
            Some(open) => open,
            None => {
                let request = self.request();
                let answer = node.log().follow_partitions(request).await;
                self.open.insert((node.clone(), self.source.client.endpoints.accept(node, answer)?))
            }
        };
        let response = stream.message().await.map_err(|status| node.error(&status))?;
        let pages =
            response.ok_or_else(|| Error::unavailable(&node.address, "the stream ended"))?.pages;
        self.cursors.extend(pages.iter().map(|page| (page.partition, Cursor::after(page))));
        Ok(pages)
    }

    fn close(&mut self) {
        self.open = None;
    }
}
