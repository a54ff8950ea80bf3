//! The calls on consumer groups' positions.

use std::sync::Arc;

use raftlog_proto::v1::{
    CommitOffsetRequest, FetchOffsetRequest, FetchOffsetResponse, ListGroupsRequest,
    ListGroupsResponse,
};
use raftlog_proto::{Failure, limits};
use tokio::sync::watch;
use tonic::Status;

use super::admission::{Admitted, WhenFull};
use super::describe::page_size;
use super::orders;
use super::propose::submit;
use super::read::read_barrier;
use super::validate::ValidatedBatch;
use crate::auth::Access;
use crate::raft::{LeaderState, Replica};
use crate::server::Node;
use crate::state::command::control_body;
use crate::types::pb::peer::order;
use crate::types::pb::stored::{CommittedOffset, control};
use crate::types::trace::Stage;

fn check(group: &str, topic: &str) -> Result<(), Failure> {
    limits::check_name("group", group).and(limits::check_name("topic", topic))
}

pub async fn commit(
    node: &Arc<Node>,
    CommitOffsetRequest { group, topic, offset }: CommitOffsetRequest,
) -> Result<(), Status> {
    check(&group, &topic)?;
    orders::give(node, order::Kind::Commit(CommittedOffset { group, topic, offset })).await
}

/// On the leader. A position takes the same way as a batch, with the same bounds and deadlines.
pub async fn store(
    node: &Arc<Node>,
    replica: &Arc<Replica>,
    view: watch::Receiver<LeaderState>,
    position: CommittedOffset,
) -> Result<(), Failure> {
    let (topic, body) = (position.topic.clone(), control_body(control::Kind::Commit(position)));
    let Admitted { permit, arrived, .. } = node.admission.adopt(&body, WhenFull::Refuse).await?;
    let valid =
        ValidatedBatch { body, topic, goal: Stage::Apply, deliver_at_ms: None, permit, arrived };
    submit(node, replica, view, valid).await?.answer().await.map(drop)
}

pub async fn fetch(
    node: &Node,
    FetchOffsetRequest { group, topic }: FetchOffsetRequest,
) -> Result<FetchOffsetResponse, Failure> {
    check(&group, &topic)?;
    let offset = read_barrier(node).await?.state().position(&group, &topic);
    Ok(FetchOffsetResponse { offset: offset.map(|offset| offset.0) })
}

/// A page's token is its last group and topic, on two lines.
pub async fn list(
    node: &Node,
    access: &Access,
    request: ListGroupsRequest,
) -> Result<ListGroupsResponse, Failure> {
    let state = read_barrier(node).await?.state();

    let last = request
        .page_token
        .split_once('\n')
        .filter(|(_, topic)| access.shows_groups_of(topic))
        .and_then(|(group, topic)| Some((group.to_owned(), state.topic(topic)?.id)));
    if last.is_none() && !request.page_token.is_empty() {
        return Err(Failure::invalid("page_token", "is not one that this call has returned"));
    }
    let mut later = state.positions_after(last).filter(|it| access.shows_groups_of(&it.topic));
    let positions: Vec<_> = later.by_ref().take(page_size(request.page_size)).collect();
    let last = later.next().and(positions.last());
    let next_page_token = last.map(|it| format!("{}\n{}", it.group, it.topic)).unwrap_or_default();
    Ok(ListGroupsResponse { positions, next_page_token })
}
