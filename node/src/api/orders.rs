//! The calls, other than appends, that only the leader can carry out. Each is safe to repeat.

use std::sync::Arc;
use std::time::Duration;

use raftlog_proto::Failure;
use tonic::Status;

use super::append::{LeaderResolver, Resolved};
use super::{failures, forward, groups, members, upgrade};
use crate::raft::Leader;
use crate::server::Node;
use crate::types::pb::peer::{Order, order};
use crate::types::version::Version;

const TIMEOUT: Duration = Duration::from_secs(6);

pub async fn give(node: &Arc<Node>, order: order::Kind) -> Result<(), Status> {
    let Resolved { replica, route, mut view } = LeaderResolver::new(node).next().await?;
    let carried_out = async {
        match (route, order) {
            (Leader::Remote(leader), order) => {
                let outlasts_the_leader = !matches!(order, order::Kind::Commit(_));
                let mut relay = leader.urgent_relay();
                let call = relay.carry_out(Order { kind: Some(order) });
                let answer = if outlasts_the_leader {
                    Some(call.await)
                } else {
                    forward::while_it_leads(&leader, &mut view, call).await
                };
                let failure =
                    |status| Failure::from_status(&status).unwrap_or_else(failures::leader_changed);
                answer.ok_or_else(failures::leader_changed)?.map(drop).map_err(failure)
            }
            (_, order::Kind::Commit(position)) => {
                groups::store(node, replica, view, position).await
            }
            (_, order::Kind::RaiseVersion(number)) => {
                upgrade::raise(node, replica, Version::from_field(number)).await
            }
            (_, order::Kind::Remove(name)) => members::remove(node, replica, &name).await,
            (_, order::Kind::TransferTo(name)) => members::transfer(node, replica, &name).await,
        }
    };
    Ok(tokio::time::timeout(TIMEOUT, carried_out)
        .await
        .map_err(|_| failures::leader_changed())??)
}
