//! What nodes of cluster version 2 would get wrong without saying so.

use crate::{Client, Compression, Error, Failure, Reason, TopicSettings};

/// The first cluster version whose nodes all know a topic's `compression`, `compact_within_ms` and `local_age_ms`.
const WITH_ALL_SETTINGS: u32 = 3;

/// The name of a setting that asks for more than version 2 does.
fn newer_setting(settings: &TopicSettings) -> Option<&'static str> {
    if !matches!(settings.compression(), Compression::Unspecified | Compression::Producer) {
        Some("compression")
    } else if settings.compact_within_ms() > 0 {
        Some("a compaction deadline")
    } else if settings.local_age_ms() > 0 {
        Some("a local age")
    } else {
        None
    }
}

impl Client {
    /// An older node would ignore a setting that it does not know, and make the rest of the change.
    pub(crate) async fn check_settings_are_known(
        &self,
        settings: &TopicSettings,
    ) -> Result<(), Error> {
        let Some(setting) = newer_setting(settings) else { return Ok(()) };
        let version = self.describe_cluster().await?.cluster_version;
        if version >= WITH_ALL_SETTINGS {
            return Ok(());
        }
        let message = format!(
            "{setting} needs cluster version {WITH_ALL_SETTINGS}, and the cluster has version {version}: run `raftlog upgrade finish`"
        );
        Err(Failure::new(Reason::UpgradeRequired, message).into())
    }
}
