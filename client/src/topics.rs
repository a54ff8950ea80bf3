//! Creating, changing and deleting topics.

use std::sync::Arc;

use raftlog_proto::message;
use raftlog_proto::v1::{
    CreateTopicRequest, DeleteTopicRequest, DescribeTopicRequest, EraseKeyRequest, GetTopicRequest,
    ListTopicsRequest, MeasureTopicRequest, TruncateTopicRequest, UpdateTopicRequest,
};

use crate::endpoints::Node;
use crate::{
    Amount, Client, Consistency, Error, Failure, Reason, Topic, TopicDetails, TopicSettings,
};

/// Which of a topic's records to count. The default is all of them. Start from it and set fields.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Selection {
    /// Only this partition.
    pub partition: Option<u32>,
    /// Only those below this offset. It needs a partition, if there are several.
    pub before: Option<u64>,
    /// Only those with this key.
    pub key: Option<Vec<u8>>,
}

impl Client {
    /// Creates a topic, or fails with [`Reason::TopicExists`].
    ///
    /// ```
    /// # use raftlog_client::{Client, Record, Start, TopicSettings};
    /// # cluster_tests::run_example(async |endpoints| {
    /// # let client = Client::new(endpoints)?;
    /// let mut settings = TopicSettings::default();
    /// settings.compact = Some(true);
    /// client.create_topic("people", settings).await?;
    ///
    /// let people = ["ann", "bo"].map(|key| Record { key: key.into(), ..Record::default() });
    /// client.producer("people")?.send_batch(people.into()).await?.await?;
    /// client.erase_key("people", "ann").await?;
    /// assert_eq!(client.read("people", Start::Oldest, 0).await?.records[0].offset, 1);
    /// # Ok(()) });
    /// ```
    pub async fn create_topic(&self, topic: &str, settings: TopicSettings) -> Result<(), Error> {
        let request = message(|it: &mut CreateTopicRequest| {
            (it.topic, it.settings) = (topic.to_owned(), Some(settings))
        });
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

    /// The settings and the partitions of a topic, given its name or that of one of its partitions.
    pub async fn topic_details(&self, topic: &str) -> Result<TopicDetails, Error> {
        let request = message(|it: &mut GetTopicRequest| {
            (it.topic, it.consistency) = (topic.to_owned(), self.consistency.into());
        });
        self.call_for_page(request, |node, request| async move {
            node.topics().get_topic(request).await
        })
        .await
    }

    /// Counts records. That takes longer the more batches there are.
    pub async fn measure_topic(&self, topic: &str, selection: Selection) -> Result<Amount, Error> {
        let request = message(|it: &mut MeasureTopicRequest| {
            (it.topic, it.key) = (topic.to_owned(), selection.key.map(Into::into));
            (it.partition, it.before_offset) = (selection.partition, selection.before);
        });
        self.call(
            request,
            |node, request| async move { node.topics().measure_topic(request).await },
        )
        .await
    }

    /// Changes the settings that are present.
    pub async fn update_topic(&self, topic: &str, settings: TopicSettings) -> Result<(), Error> {
        let update = |revision| {
            let request = message(|it: &mut UpdateTopicRequest| {
                (it.topic, it.revision, it.settings) = (topic.to_owned(), revision, Some(settings));
            });
            self.call(
                request,
                |node, request| async move { node.topics().update_topic(request).await },
            )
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
        let truncate = |revision| {
            let request = message(|it: &mut TruncateTopicRequest| {
                (it.topic, it.revision) = (topic.to_owned(), revision);
                (it.partition, it.before_offset) = (partition, before);
            });
            self.call(request, |node, request| async move {
                node.topics().truncate_topic(request).await
            })
        };
        self.change_topic(topic, None, truncate).await
    }

    /// Removes every record that has the key now, in all partitions and among the delayed batches.
    /// [`Client::start_cleaning`] takes them off the disks.
    pub async fn erase_key(&self, topic: &str, key: impl AsRef<[u8]>) -> Result<(), Error> {
        let key = key.as_ref();
        let erase = |revision| {
            let request = message(|it: &mut EraseKeyRequest| {
                (it.topic, it.revision, it.key) = (topic.to_owned(), revision, key.to_vec().into());
            });
            self.call(
                request,
                |node, request| async move { node.topics().erase_key(request).await },
            )
        };
        self.change_topic(topic, None, erase).await
    }

    /// Removes a topic with its partitions, producers, positions and delayed batches.
    pub async fn delete_topic(&self, topic: &str) -> Result<(), Error> {
        let delete = |revision| {
            let request = message(|it: &mut DeleteTopicRequest| {
                (it.topic, it.revision) = (topic.to_owned(), revision)
            });
            self.call(
                request,
                |node, request| async move { node.topics().delete_topic(request).await },
            )
        };
        self.change_topic(topic, Some(Reason::TopicNotFound), delete).await
    }

    /// Makes a change to the topic that has the name now. Each attempt names a revision, so one that
    /// arrives after this has returned has no effect. A refusal with `once_done` counts as a success.
    async fn change_topic<A, F: Future<Output = Result<A, Error>>>(
        &self,
        topic: &str,
        once_done: Option<Reason>,
        attempt: impl Fn(Option<u64>) -> F,
    ) -> Result<(), Error> {
        let (client, mut retry) =
            (self.clone().with_consistency(Consistency::Linearizable), self.retry());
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
                    return Err(Failure::new(
                        Reason::TopicNotFound,
                        format!("topic {topic:?} has been deleted"),
                    )
                    .into());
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
