//! Showing the cluster version, and raising it. [`raftlog_state::version`] explains the versions.

use raftlog_cluster::router::ShardId;
use raftlog_runtime::auth::{Caller, Right};
use raftlog_runtime::error::Error;
use raftlog_shard::VersionSurvey;
use raftlog_state::version::Version;

use crate::admin::{ClusterAdmin, ClusterChange};

pub struct Upgraded {
    pub from: Version,
    pub to: Version,
}

impl ClusterAdmin {
    pub async fn survey_versions(&self, caller: &Caller) -> Result<VersionSurvey, Error> {
        self.node.authenticate(caller)?;
        self.router.local(ShardId::Catalog).ok_or(Error::Starting)?.survey_versions().await
    }

    /// Raises the cluster version to the newest that this build supports.
    pub async fn finish_upgrade(&self, caller: &Caller) -> Result<Upgraded, Error> {
        self.node.require(caller, Right::Admin)?;
        // The leader checks again, but a leader with an old binary could not say what is wrong.
        let survey = self.survey_versions(caller).await?;
        let from = survey.active_version();
        if from < Version::MAX {
            survey.check_all_support(Version::MAX)?;
            self.change(caller, ClusterChange::RaiseVersion(Version::MAX)).await?;
        }
        Ok(Upgraded { from, to: from.max(Version::MAX) })
    }
}
