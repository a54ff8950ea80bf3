//! Consumer groups' positions.

use std::collections::BTreeMap;
use std::sync::Arc;

use raftlog_proto::v1::reset_group_request::To;
use raftlog_proto::v1::{
    CommitOffsetRequest, DeleteGroupRequest, FetchOffsetRequest, ListGroupsRequest,
    ResetGroupRequest,
};
use raftlog_proto::{TOPIC_ID_KEY, message};
use tonic::Request;
use tonic::metadata::AsciiMetadataValue;

use crate::endpoints::Node;
use crate::{Client, Error, Failure, GroupPosition, Reason, Start};

impl Client {
    /// Stores the next offset that a group will read, as durably as a record.
    pub async fn commit_offset(&self, group: &str, topic: &str, offset: u64) -> Result<(), Error> {
        self.commit_in(group, topic, None, offset).await
    }

    /// With an id, it fails if the topic has been deleted and made again.
    pub(crate) async fn commit_in(
        &self,
        group: &str,
        topic: &str,
        topic_id: Option<&AsciiMetadataValue>,
        offset: u64,
    ) -> Result<(), Error> {
        let request =
            CommitOffsetRequest { group: group.to_owned(), topic: topic.to_owned(), offset };
        let call = |node: Arc<Node>, request| async move {
            let mut request = Request::new(request);
            if let Some(id) = topic_id {
                request.metadata_mut().insert(TOPIC_ID_KEY, id.clone());
            }
            node.log().commit_offset(request).await
        };
        self.call(request, call).await.map(drop)
    }

    /// Sets a group's position in one partition or in all, and returns each by its partition's name.
    ///
    /// `Start::Last(0)` is the end, and no other count is taken. An offset needs a partition, if there
    /// are several. Stop the group's readers first, or their next commit undoes it.
    pub async fn reset_group(
        &self,
        group: &str,
        topic: &str,
        partition: Option<u32>,
        to: Start,
    ) -> Result<BTreeMap<String, u64>, Error> {
        let to = match to {
            Start::Oldest => To::Earliest(true),
            Start::Offset(offset) => To::Offset(offset),
            Start::TimestampMs(time) => To::TimestampMs(time),
            Start::Last(0) => To::Latest(true),
            Start::Last(_) => {
                return Err(Failure::invalid("to", "cannot be a count of records").into());
            }
        };
        let request = message(|it: &mut ResetGroupRequest| {
            (it.group, it.topic, it.partition, it.to) =
                (group.to_owned(), topic.to_owned(), partition, Some(to));
        });
        let call =
            |node: Arc<Node>, request| async move { node.groups().reset_group(request).await };
        Ok(self.call(request, call).await?.offsets)
    }

    /// Forgets all of a group's positions, or fails with [`Reason::GroupNotFound`].
    pub async fn delete_group(&self, group: &str) -> Result<(), Error> {
        let request = message(|it: &mut DeleteGroupRequest| it.group = group.to_owned());
        let call =
            |node: Arc<Node>, request| async move { node.groups().delete_group(request).await };
        self.call_until_done(request, Reason::GroupNotFound, call).await
    }

    /// What a group last committed for a topic, if anything.
    pub async fn fetch_offset(&self, group: &str, topic: &str) -> Result<Option<u64>, Error> {
        let request = FetchOffsetRequest { group: group.to_owned(), topic: topic.to_owned() };
        Ok(self
            .call(request, |node, request| async move { node.log().fetch_offset(request).await })
            .await?
            .offset)
    }

    /// Every group's position and lag in every topic, sorted by group and topic.
    pub async fn groups(&self) -> Result<Vec<GroupPosition>, Error> {
        let (mut positions, mut request) = (Vec::new(), ListGroupsRequest::default());
        loop {
            let call =
                |node: Arc<Node>, request| async move { node.admin().list_groups(request).await };
            let page = self.call_for_page(request.clone(), call).await?;
            positions.extend(page.positions);
            request.page_token = page.next_page_token;
            if request.page_token.is_empty() {
                positions.sort_by(|a, b| (&a.group, &a.topic).cmp(&(&b.group, &b.topic)));
                return Ok(positions);
            }
        }
    }
}
