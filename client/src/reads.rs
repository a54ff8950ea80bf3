//! Reads that take one call: a page from some place in a topic, or the records that have a key.

use std::sync::Arc;

use raftlog_proto::v1::{FindByKeyRequest, ReadRequest, read_request};

use crate::endpoints::Node;
use crate::{Client, Consistency, Error, Failure, ReadResponse, StoredRecord};

/// Where reading begins.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Start {
    /// At the oldest record that is retained.
    Oldest,
    /// At this offset.
    Offset(u64),
    /// At the first record of this time or later, in milliseconds since the Unix epoch. If there
    /// is none, at the end.
    TimestampMs(i64),
    /// So many records before the end, counted before any filter.
    Last(u64),
}

impl Start {
    pub(crate) fn request(self, topic: &str, consistency: Consistency) -> ReadRequest {
        let start = match self {
            Self::Oldest => None,
            Self::Offset(offset) => Some(read_request::Start::Offset(offset)),
            Self::TimestampMs(time) => Some(read_request::Start::TimestampMs(time)),
            Self::Last(count) => Some(read_request::Start::Last(count)),
        };
        ReadRequest {
            topic: topic.to_owned(),
            start,
            consistency: consistency.into(),
            ..ReadRequest::default()
        }
    }

    /// A reset takes `Last(0)` for the end, and no other count.
    pub(crate) fn checked_for_reset(self) -> Result<Self, Error> {
        match self {
            Self::Last(1..) => Err(Failure::invalid("to", "cannot be a count of records").into()),
            _ => Ok(self),
        }
    }
}

impl Client {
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
        let request = ReadRequest { max_records, ..start.request(topic, self.consistency) };
        let call = |node: Arc<Node>, request| async move { node.log().read(request).await };
        self.call_for_page(request, call).await
    }

    /// One page of the retained records that have a key, newest first. For the next page, pass the
    /// last record's offset as `before`. Only an empty page is the end.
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
        let request = FindByKeyRequest {
            topic: topic.to_owned(),
            key: key.as_ref().to_vec().into(),
            max_records,
            before_offset: before,
            consistency: self.consistency.into(),
        };
        let call = |node: Arc<Node>, request| async move { node.log().find_by_key(request).await };
        Ok(self.call_for_page(request, call).await?.records)
    }
}
