//! What nodes of cluster version 2 would get wrong without saying so.

use crate::{Client, Compression, Error, Failure, Reason};

/// The first cluster version whose nodes all know a topic's `compression`.
const WITH_COMPRESSION: u32 = 3;

impl Client {
    /// An older node would ignore the setting, and make the rest of the change.
    pub(crate) async fn check_compression_is_known(
        &self,
        setting: Compression,
    ) -> Result<(), Error> {
        if matches!(setting, Compression::Unspecified | Compression::Producer) {
            return Ok(());
        }
        let version = self.describe_cluster().await?.cluster_version;
        if version >= WITH_COMPRESSION {
            return Ok(());
        }
        let message = format!(
            "compression needs cluster version {WITH_COMPRESSION}, and the cluster has version {version}: run `raftlog upgrade finish`"
        );
        Err(Failure::new(Reason::UpgradeRequired, message).into())
    }
}
