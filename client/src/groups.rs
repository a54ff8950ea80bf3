//! Consumer groups' positions.

use std::sync::Arc;

use raftlog_proto::v1::{CommitOffsetRequest, FetchOffsetRequest, ListGroupsRequest};

use crate::endpoints::Node;
use crate::{Client, Error, GroupPosition};

impl Client {
    /// Stores the next offset that a group will read, as durably as a record.
    pub async fn commit_offset(&self, group: &str, topic: &str, offset: u64) -> Result<(), Error> {
        let request =
            CommitOffsetRequest { group: group.to_owned(), topic: topic.to_owned(), offset };
        self.call(request, |node, request| async move { node.log().commit_offset(request).await })
            .await
            .map(drop)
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
