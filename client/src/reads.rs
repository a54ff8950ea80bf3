//! Reads that take one call: a page from some place in a topic, or the records that have a key.

use raftlog_proto::v1::{FindByKeyRequest, ReadRequest, read_request};

use crate::{Client, Consistency, Error, ReadResponse, StoredRecord};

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
        let (topic, consistency) = (topic.to_owned(), consistency.into());
        ReadRequest { topic, start, consistency, ..ReadRequest::default() }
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
}
