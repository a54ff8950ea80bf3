//! Raises the cluster version. The crate `raftlog-state` explains the versions, in its `version.rs`.
//!
//! No binary may ever meet an entry that it cannot apply. So the leader takes three steps. It asks
//! every member which version its binary supports. It has every member store the *marker*, which keeps
//! older binaries out of that member's directory. Only then does it log the entry that raises the
//! version. The members cannot change meanwhile.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use raftlog_runtime::error::Error;
use raftlog_runtime::format::listed;
use raftlog_state::stored::Member;
use raftlog_state::upgrade::raise_to;
use raftlog_state::version::Version;

use crate::peer_api::{DescribeRequest, Versions};
use crate::{Shard, v1};

const RETRY_BACKOFF: Duration = Duration::from_millis(50);

impl Shard {
    /// Asks the members, as this node knows them. That needs no leader, so the survey can say
    /// who is missing.
    pub async fn survey_versions(&self) -> Result<VersionSurvey, Error> {
        let members = self.report().members;
        if members.is_empty() {
            return Err(Error::Starting);
        }
        Ok(self.survey(&members).await)
    }

    async fn survey(&self, members: &[Member]) -> VersionSurvey {
        let ask = async |member: &Member| {
            let versions = if member.node_id == self.member.node_id {
                let active = self.peers.active_version().get();
                Some(Versions::of_this_build(active, self.storage.identity.marker()))
            } else {
                let description = self.peers.get(member).describe(DescribeRequest::default()).await;
                description.and_then(|description| description.versions)
            };
            (member.name.clone(), versions)
        };
        let mut answers = join_all(members.iter().map(ask)).await;
        answers.sort_by_key(|(name, versions)| (name.clone(), versions.is_none()));
        VersionSurvey(answers)
    }

    /// Keeps binaries that are older than `version` out of this node's directory.
    pub async fn store_marker(&self, version: Version) -> raftlog_core::Result<()> {
        self.storage.store_marker(version).await
    }

    /// Runs on the leader. A call that is cut short leaves some members with the marker, and is safe
    /// to repeat.
    pub async fn raise_version(self: &Arc<Self>, version: Version) -> Result<(), Error> {
        if self.state().version() >= version {
            return Ok(());
        }
        let _no_new_members =
            self.changing_members.try_lock().map_err(|_| Error::ChangeInterrupted)?;
        let settled = self.replica.settled_membership().ok_or(Error::ChangeInterrupted)?;
        let members = settled.membership.members;
        self.survey(&members).await.check_all_support(version)?;

        // This node first, since its marker is what turns away an old binary that asks to join.
        let stored = self.store_marker(version).await;
        stored.map_err(|error| no_marker(&self.member.name, version, &error.to_string()))?;
        let others = members.iter().filter(|member| member.node_id != self.member.node_id);
        let store = async |member: &Member| {
            let stored = self.peers.get(member).store_marker(version).await;
            stored.map_err(|cause| no_marker(&member.name, version, &cause))
        };
        join_all(others.map(store)).await.into_iter().collect::<Result<(), _>>()?;

        let committed = self.commit_control(raise_to(version)).await;
        committed.map_err(|_| Error::ChangeInterrupted)?;
        tracing::info!(%version, "raised the cluster version");
        Ok(())
    }

    /// Has a leader log the version that the cluster begins at, before it serves. That falls to the first
    /// leader of a new cluster, and to the first that finds a log of version 1.
    pub(crate) async fn log_initial_version(self: Arc<Self>) {
        while self.replica.must_log_initial_version().await {
            if let Err(error) = self.try_to_log_initial_version().await {
                tracing::debug!(%error, "cannot log the cluster version yet");
                tokio::time::sleep(RETRY_BACKOFF).await;
            }
        }
    }

    /// Only this node stores the marker beforehand. A follower stores it when the entry arrives.
    async fn try_to_log_initial_version(self: &Arc<Self>) -> Result<(), Error> {
        let version = self.peers.active_version().get();
        self.store_marker(version).await.map_err(|error| Error::WriteFailed(error.into()))?;
        v1::trim_rescued_log(self).await?;
        self.commit_control(raise_to(version)).await?;
        tracing::info!(%version, "set the cluster version");
        Ok(())
    }
}

fn no_marker(name: &str, version: Version, cause: &str) -> Error {
    Error::ChangeRefused(format!(
        "cannot raise the cluster version to {version}: {name} could not mark its folder ({cause}). \
         Other nodes may have, and then refuse the old binary: cure {name}, and run this again"
    ))
}

/// What each member said of its versions, sorted by name. `None` for one that did not answer.
pub struct VersionSurvey(Vec<(String, Option<Versions>)>);

impl VersionSurvey {
    /// A node that is replacing its former self is listed once.
    pub fn by_name(mut self) -> Vec<(String, Option<Versions>)> {
        self.0.dedup_by(|later, first| later.0 == first.0);
        self.0
    }

    /// The highest that any member reports, since a member that is behind may not have applied the
    /// entry that raised the version.
    pub fn active_version(&self) -> Version {
        let answers = self.0.iter().filter_map(|(_, versions)| *versions);
        answers.map(|versions| Version::from_field(versions.active)).max().unwrap_or_default()
    }

    pub fn check_all_support(&self, version: Version) -> Result<(), Error> {
        let mut too_old = Vec::new();
        let mut unheard = Vec::new();
        let mut rejoining = Vec::new();
        let has_answered =
            |name| self.0.iter().any(|(other, versions)| other == name && versions.is_some());
        for (name, versions) in &self.0 {
            match versions {
                Some(versions) if Version::from_field(versions.max) >= version => {}
                Some(_) => too_old.push(name.clone()),
                // This is the old id of a node that has come back, and has yet to replace it.
                None if has_answered(name) => rejoining.push(name.clone()),
                None => unheard.push(name.clone()),
            }
        }
        let mut problems = Vec::new();
        if !too_old.is_empty() {
            problems.push(format!("the binary of {} is too old: replace it", listed(&too_old)));
        }
        if !unheard.is_empty() {
            let names = listed(&unheard);
            problems.push(format!("there is no answer from {names}: start or remove what is down"));
        }
        if !rejoining.is_empty() {
            problems.push(format!("wait until {} has caught up and votes", listed(&rejoining)));
            unheard.append(&mut rejoining);
        }
        if problems.is_empty() {
            return Ok(());
        }
        let problem =
            format!("cannot raise the cluster version to {version}: {}", problems.join("; "));
        Err(Error::UpgradeRefused { problem, too_old, unheard })
    }
}
