//! Creating, listing, changing and deleting topics.

use std::sync::Arc;

use raftlog_proto::v1::{
    CreateTopicRequest, DeleteTopicRequest, DescribeTopicRequest, EraseKeyRequest, GetTopicRequest,
    ListTopicsRequest, MeasureTopicRequest, TruncateTopicRequest, UpdateTopicRequest,
};

use crate::endpoints::Node;
use crate::{Amount, Client, Consistency, Error, Reason, Topic, TopicDetails, TopicSettings};

/// Which of a topic's records to count. The default is all of them. Start from it and set fields.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Selection {
    /// Only this partition.
    pub partition: Option<u32>,
    /// Only the records below this offset. That needs a partition, if there are several.
    pub before: Option<u64>,
    /// Only the records with this key.
    pub key: Option<Vec<u8>>,
    /// A large partition's erased records may count until they have been cleaned. That is quicker. What
    /// would need the bucket is estimated.
    pub is_rough: bool,
    /// Also find what the selected partitions take on each node's disk, and in the bucket.
    pub with_stored_bytes: bool,
}

impl Client {
    /// Creates a topic, or fails with [`Reason::TopicExists`].
    ///
    /// ```
    /// # use raftlog_client::{Client, Record, Start, TopicSettings};
    /// # cluster_tests::run_example(async |endpoints| {
    /// # let client = Client::new(endpoints)?;
    /// let settings = TopicSettings { compact: Some(true), ..TopicSettings::default() };
    /// client.create_topic("people", settings).await?;
    ///
    /// let people = ["ann", "bo"].map(|key| Record { key: key.into(), ..Record::default() });
    /// client.producer("people")?.send_batch(people.into()).await?.await?;
    /// client.erase_key("people", "ann").await?;
    /// assert_eq!(client.read("people", Start::Oldest, 0).await?.records[0].offset, 1);
    /// # Ok(()) });
    /// ```
    pub async fn create_topic(&self, topic: &str, settings: TopicSettings) -> Result<(), Error> {
        self.check_settings_are_known(&settings).await?;
        let request = CreateTopicRequest { topic: topic.to_owned(), settings: Some(settings) };
        let call =
            |node: Arc<Node>, request| async move { node.topics().create_topic(request).await };
        self.call_until_done(request, Reason::TopicExists, call).await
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
        let request = |page_token| ListTopicsRequest { page_token, ..ListTopicsRequest::default() };
        let call = |node: Arc<Node>, request| async move { node.log().list_topics(request).await };
        self.list_all(request, call, |page| (page.topics, page.next_page_token)).await
    }

    /// The settings and the partitions of a topic, given its name or that of one of its partitions.
    pub async fn topic_details(&self, topic: &str) -> Result<TopicDetails, Error> {
        let request =
            GetTopicRequest { topic: topic.to_owned(), consistency: self.consistency.into() };
        let call = |node: Arc<Node>, request| async move { node.topics().get_topic(request).await };
        self.call_for_page(request, call).await
    }

    /// Counts records. That takes longer the more batches there are. If a count needs the bucket and
    /// that does not answer, the amount says that it is an estimate.
    pub async fn measure_topic(&self, topic: &str, selection: Selection) -> Result<Amount, Error> {
        let request = MeasureTopicRequest {
            topic: topic.to_owned(),
            partition: selection.partition,
            before_offset: selection.before,
            key: selection.key.map(Into::into),
            rough: selection.is_rough,
            with_stored_bytes: selection.with_stored_bytes,
        };
        let call =
            |node: Arc<Node>, request| async move { node.topics().measure_topic(request).await };
        self.call(request, call).await
    }

    /// Changes the settings that are present.
    pub async fn update_topic(&self, topic: &str, settings: TopicSettings) -> Result<(), Error> {
        self.check_settings_are_known(&settings).await?;
        let call =
            |node: Arc<Node>, request| async move { node.topics().update_topic(request).await };
        let update = |revision| {
            let request =
                UpdateTopicRequest { topic: topic.to_owned(), revision, settings: Some(settings) };
            self.call(request, call)
        };
        self.change_topic(topic, None, update).await
    }

    /// Removes the records below an offset. It needs a partition if there are several.
    pub async fn truncate_topic(
        &self,
        topic: &str,
        partition: Option<u32>,
        before: u64,
    ) -> Result<(), Error> {
        let call =
            |node: Arc<Node>, request| async move { node.topics().truncate_topic(request).await };
        let truncate = |revision| {
            let request = TruncateTopicRequest {
                topic: topic.to_owned(),
                revision,
                partition,
                before_offset: before,
            };
            self.call(request, call)
        };
        self.change_topic(topic, None, truncate).await
    }

    /// Removes every record that has the key now, in all partitions and among the delayed batches.
    /// [`Client::start_cleaning`] takes them off the disks.
    pub async fn erase_key(&self, topic: &str, key: impl AsRef<[u8]>) -> Result<(), Error> {
        let key = key.as_ref();
        let call = |node: Arc<Node>, request| async move { node.topics().erase_key(request).await };
        let erase = |revision| {
            let request =
                EraseKeyRequest { topic: topic.to_owned(), revision, key: key.to_vec().into() };
            self.call(request, call)
        };
        self.change_topic(topic, None, erase).await
    }

    /// Removes a topic with its partitions, producers, positions and delayed batches.
    pub async fn delete_topic(&self, topic: &str) -> Result<(), Error> {
        let call =
            |node: Arc<Node>, request| async move { node.topics().delete_topic(request).await };
        let delete = |revision| {
            let request = DeleteTopicRequest { topic: topic.to_owned(), revision };
            self.call(request, call)
        };
        self.change_topic(topic, Some(Reason::TopicNotFound), delete).await
    }

    /// Makes a change to the topic that has the name now. Each attempt names a revision, so an attempt
    /// that arrives after this has returned has no effect. A refusal with `once_done` counts
    /// as a success.
    async fn change_topic<A, F: Future<Output = Result<A, Error>>>(
        &self,
        topic: &str,
        once_done: Option<Reason>,
        attempt: impl Fn(Option<u64>) -> F,
    ) -> Result<(), Error> {
        let client = self.clone().with_consistency(Consistency::Linearizable);
        let mut retry = self.retry();
        let TopicDetails { id, mut revision, .. } = client.topic_details(topic).await?;
        let changed = async {
            loop {
                match attempt(Some(revision)).await {
                    Err(error) if error.reason() == Some(Reason::TopicChanged) => {
                        retry.pause_after(error).await?
                    }
                    outcome => return outcome.map(drop),
                }
                let now = client.topic_details(topic).await?;
                if now.id != id {
                    return Err(Error::topic_deleted(topic));
                }
                revision = now.revision;
            }
        };
        match changed.await {
            Err(error) if once_done.is_some() && error.reason() == once_done => Ok(()),
            outcome => outcome,
        }
    }
}
