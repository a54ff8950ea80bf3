//! The calls that show the cluster version and raise it. `version.rs` has the idea.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use raftlog_proto::v1::{DescribeClusterResponse, FinishUpgradeResponse, MemberVersions};
use raftlog_proto::{Failure, Reason};

use super::orders;
use crate::raft::Replica;
use crate::server::Node;
use crate::types::format::listed;
use crate::types::pb::peer::{DescribeRequest, Marker, Versions, order};
use crate::types::pb::stored::Member;
use crate::types::version::Version;

/// Two syncs, and well within the time that an order has.
const MARKER_TIMEOUT: Duration = Duration::from_secs(3);

/// What each member said of its versions, sorted by name. `None` for one that did not answer.
struct Survey(Vec<(String, Option<Versions>)>);

impl Survey {
    async fn of(node: &Node, replica: &Replica, members: &[Member]) -> Self {
        let ask = async |member: &Member| {
            let versions = if member.node_id == node.member.node_id {
                Some(node.versions())
            } else {
                let peer = replica.peers.get(member);
                let description = peer.describe(DescribeRequest::default()).await;
                // A binary of version 1 says nothing of versions.
                description.map(|description| description.versions.unwrap_or_default())
            };
            (member.name.clone(), versions)
        };
        let mut answers = join_all(members.iter().map(ask)).await;
        answers.sort_by(|a, b| a.0.cmp(&b.0));
        Self(answers)
    }

    /// Of the members as this node knows them. It needs no leader, so it can say who is missing.
    async fn from_here(node: &Node) -> Result<Self, Failure> {
        let starting = || Failure::new(Reason::NoLeader, "this node is starting");
        let replica = node.replica.get().ok_or_else(starting)?;
        let members = replica.report().members;
        if members.is_empty() {
            return Err(starting());
        }
        Ok(Self::of(node, replica, &members).await)
    }

    /// A member that is behind may not have applied the entry that raised it.
    fn active_version(&self) -> Version {
        let answers = self.0.iter().filter_map(|(_, versions)| *versions);
        answers.map(|versions| Version::from_field(versions.active)).max().unwrap_or_default()
    }

    fn check_all_support(&self, version: Version) -> Result<(), Failure> {
        let (mut too_old, mut silent, mut rejoining) = (Vec::new(), Vec::new(), Vec::new());
        let answers = |name| self.0.iter().any(|(other, it)| other == name && it.is_some());
        for (name, versions) in &self.0 {
            match versions {
                Some(versions) if Version::from_field(versions.max) >= version => {}
                Some(_) => too_old.push(name.as_str()),
                // Its former self, which it replaces once it has caught up.
                None if answers(name) => rejoining.push(name.as_str()),
                None => silent.push(name.as_str()),
            }
        }
        let mut problems = Vec::new();
        if !too_old.is_empty() {
            problems.push(format!("the binary of {} is too old: replace it", listed(&too_old)));
        }
        if !silent.is_empty() {
            let names = listed(&silent);
            problems.push(format!("there is no answer from {names}: start or remove what is down"));
        }
        if !rejoining.is_empty() {
            problems.push(format!("wait until {} has caught up and votes", listed(&rejoining)));
            silent.append(&mut rejoining);
        }
        if problems.is_empty() {
            return Ok(());
        }
        let message =
            format!("cannot raise the cluster version to {version}: {}", problems.join("; "));
        let refusal = Failure::new(Reason::ChangeRefused, message);
        Err(refusal.with("too_old", too_old.join(",")).with("unheard", silent.join(",")))
    }
}

pub async fn describe(node: &Node) -> Result<DescribeClusterResponse, Failure> {
    let survey = Survey::from_here(node).await?;
    let mut response = DescribeClusterResponse::default();
    response.cluster_version = survey.active_version().number();
    // A node that is replacing its former self is listed once.
    let mut answers = survey.0;
    answers.sort_by_key(|(name, versions)| (name.clone(), versions.is_none()));
    answers.dedup_by(|later, first| later.0 == first.0);
    for (name, versions) in answers {
        let mut member = MemberVersions::default();
        member.name = name;
        member.min_version = versions.map(|it| Version::from_field(it.marker).number());
        member.max_version = versions.map(|it| Version::from_field(it.max).number());
        response.members.push(member);
    }
    Ok(response)
}

/// On any node.
pub async fn finish(node: &Arc<Node>) -> Result<FinishUpgradeResponse, Failure> {
    // The leader checks again, but one with an old binary could not say what is wrong.
    let survey = Survey::from_here(node).await?;
    let previous = survey.active_version();
    if previous < Version::MAX {
        survey.check_all_support(Version::MAX)?;
        let order = order::Kind::RaiseVersion(Version::MAX.number());
        orders::give(node, order)
            .await
            .map_err(|status| Failure::from_status(&status).unwrap_or_else(changed_meanwhile))?;
    }
    let mut response = FinishUpgradeResponse::default();
    response.previous_version = previous.number();
    response.cluster_version = previous.max(Version::MAX).number();
    Ok(response)
}

/// On the leader. If it is cut short, some members have the marker, and it is safe to repeat.
pub async fn raise(node: &Node, replica: &Replica, version: Version) -> Result<(), Failure> {
    if replica.topics.state().version() >= version {
        return Ok(());
    }
    let fixed = replica.fix_members().ok_or_else(changed_meanwhile)?;
    Survey::of(node, replica, &fixed.members).await.check_all_support(version)?;

    // This node first, since its marker is what turns away an old binary that asks to join.
    let own = replica.store_marker(version).await;
    own.map_err(|error| no_marker(&node.member.name, version, &error.to_string()))?;
    let others = fixed.members.iter().filter(|member| member.node_id != node.member.node_id);
    let store = async |member: &Member| {
        let mut relay = replica.peers.get(member).urgent_relay();
        let call = relay.store_marker(Marker { version: version.number() });
        let answer = crate::seeds::answer(MARKER_TIMEOUT, call).await;
        answer.map(drop).map_err(|cause| no_marker(&member.name, version, &cause))
    };
    join_all(others.map(store)).await.into_iter().collect::<Result<(), _>>()?;

    if !replica.raise_version(version).await {
        return Err(changed_meanwhile());
    }
    tracing::info!(%version, "raised the cluster version");
    Ok(())
}

fn no_marker(name: &str, version: Version, cause: &str) -> Failure {
    let message = format!(
        "cannot raise the cluster version to {version}: {name} could not mark its folder ({cause}). \
         Other nodes may have, and then refuse the old binary: cure {name}, and run this again"
    );
    Failure::new(Reason::ChangeRefused, message)
}

fn changed_meanwhile() -> Failure {
    Failure::new(Reason::LeaderChanged, "the leader or the members changed meanwhile: try again")
}
