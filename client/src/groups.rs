//! Consumer groups' positions.

use std::collections::BTreeMap;
use std::sync::Arc;

use raftlog_proto::TOPIC_ID_KEY;
use raftlog_proto::v1::reset_group_request::To;
use raftlog_proto::v1::{
    CommitOffsetRequest, DeleteGroupRequest, FetchOffsetRequest, ListGroupsRequest,
    ResetGroupRequest,
};
use tonic::Request;

use crate::endpoints::Node;
use crate::{Client, Error, GroupPosition, Reason, Start};

impl Client {
    /// Stores the next offset that a group will read, as durably as a record.
    pub async fn commit_offset(&self, group: &str, topic: &str, offset: u64) -> Result<(), Error> {
        self.commit_in(group, topic, None, offset).await
    }

    /// With an id, the commit fails if the topic has been deleted and made again.
    pub(crate) async fn commit_in(
        &self,
        group: &str,
        topic: &str,
        topic_id: Option<u32>,
        offset: u64,
    ) -> Result<(), Error> {
        let request =
            CommitOffsetRequest { group: group.to_owned(), topic: topic.to_owned(), offset };
        let call = |node: Arc<Node>, request| async move {
            let mut request = Request::new(request);
            if let Some(id) = topic_id {
                request.metadata_mut().insert(TOPIC_ID_KEY, id.into());
            }
            node.log().commit_offset(request).await
        };
        self.call(request, call).await.map(drop)
    }

    /// Sets a group's position in one partition or in all, and returns each by its partition's name.
    ///
    /// `Start::Last(0)` is the end, and no other count is taken. An offset needs a partition, if there
    /// are several. Stop the group's readers first, or their next commit undoes the reset.
    pub async fn reset_group(
        &self,
        group: &str,
        topic: &str,
        partition: Option<u32>,
        to: Start,
    ) -> Result<BTreeMap<String, u64>, Error> {
        let to = match to.checked_for_reset()? {
            Start::Oldest => To::Earliest(true),
            Start::Offset(offset) => To::Offset(offset),
            Start::TimestampMs(time) => To::TimestampMs(time),
            Start::Last(_) => To::Latest(true),
        };
        let request = ResetGroupRequest {
            group: group.to_owned(),
            topic: topic.to_owned(),
            partition,
            to: Some(to),
        };
        let call =
            |node: Arc<Node>, request| async move { node.groups().reset_group(request).await };
        Ok(self.call(request, call).await?.offsets)
    }

    /// Forgets all of a group's positions, or fails with [`Reason::GroupNotFound`].
    pub async fn delete_group(&self, group: &str) -> Result<(), Error> {
        let request = DeleteGroupRequest { group: group.to_owned() };
        let call =
            |node: Arc<Node>, request| async move { node.groups().delete_group(request).await };
        self.call_until_done(request, Reason::GroupNotFound, call).await
    }

    /// What a group last committed for a topic, if anything.
    pub async fn fetch_offset(&self, group: &str, topic: &str) -> Result<Option<u64>, Error> {
        let request = FetchOffsetRequest { group: group.to_owned(), topic: topic.to_owned() };
        let call = |node: Arc<Node>, request| async move { node.log().fetch_offset(request).await };
        Ok(self.call(request, call).await?.offset)
    }

    /// Every group's position and lag in every topic, sorted by group and topic.
    pub async fn groups(&self) -> Result<Vec<GroupPosition>, Error> {
        self.list_positions("").await
    }

    /// One group's position and lag in every topic, sorted by topic.
    pub async fn group(&self, group: &str) -> Result<Vec<GroupPosition>, Error> {
        let mut positions = self.list_positions(group).await?;
        // During an upgrade, an older node lists every group.
        positions.retain(|position| position.group == group);
        Ok(positions)
    }

    async fn list_positions(&self, group: &str) -> Result<Vec<GroupPosition>, Error> {
        let request = |page_token| ListGroupsRequest {
            page_token,
            group: group.to_owned(),
            ..ListGroupsRequest::default()
        };
        let call =
            |node: Arc<Node>, request| async move { node.admin().list_groups(request).await };
        let mut positions =
            self.list_all(request, call, |page| (page.positions, page.next_page_token)).await?;
        positions
            .sort_by(|left, right| (&left.group, &left.topic).cmp(&(&right.group, &right.topic)));
        Ok(positions)
    }
}
