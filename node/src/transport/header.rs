//! What every call between nodes says of itself, and the check of it.
//!
//! Raft's own messages name no recipient. A node that lost its data and came back at the old
//! address would vote and acknowledge for the node that it used to be. So every call names the
//! cluster and the node id that it is for, and [`PeerInterceptor`] refuses the rest before Raft sees them.

use std::sync::Arc;

use raftlog_proto::CLUSTER_ID_KEY;
use tokio::sync::SetOnce;
use tonic::metadata::{AsciiMetadataValue, MetadataMap};
use tonic::service::Interceptor;
use tonic::{Request, Status};

use crate::types::version::{SharedVersion, Version};

const RECIPIENT_KEY: &str = "raftlog-recipient";
/// The cluster version that is active on the caller. A binary of version 1 refuses any other.
const ACTIVE_VERSION_KEY: &str = "raftlog-peer-version";
/// The newest version that the caller supports. A binary of version 1 does not send it.
const MAX_VERSION_KEY: &str = "raftlog-max-version";

/// On a caller, names its versions.
#[derive(Clone, Debug)]
pub struct Versioned(pub SharedVersion);

impl Interceptor for Versioned {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        request.metadata_mut().insert(ACTIVE_VERSION_KEY, self.0.get().number().into());
        request.metadata_mut().insert(MAX_VERSION_KEY, Version::MAX.number().into());
        Ok(request)
    }
}

fn version_in(metadata: &MetadataMap, key: &str) -> Option<Version> {
    metadata.get(key)?.to_str().ok()?.parse().ok().map(Version::from_field)
}

/// Refuses a caller whose binary does not support `version`.
pub fn check_caller_supports(metadata: &MetadataMap, version: Version) -> Result<(), Status> {
    let theirs = version_in(metadata, MAX_VERSION_KEY).unwrap_or(Version::FIRST);
    if theirs >= version {
        return Ok(());
    }
    Err(Status::failed_precondition(format!(
        "the cluster is at version {version}, and the caller supports only version {theirs}: run \
         a newer raftlog"
    )))
}

/// Lets a call in only if each end supports the version that is active at the other.
#[derive(Clone, Default)]
pub struct VersionCheck(pub SharedVersion);

impl Interceptor for VersionCheck {
    fn call(&mut self, request: Request<()>) -> Result<Request<()>, Status> {
        let theirs = version_in(request.metadata(), ACTIVE_VERSION_KEY).ok_or_else(|| {
            Status::failed_precondition("the caller names no peer protocol version")
        })?;
        if theirs > Version::MAX {
            return Err(Status::failed_precondition(format!(
                "the caller has peer protocol version {theirs}, and the node at that address knows \
                 {}: run a newer raftlog there",
                Version::MAX
            )));
        }
        check_caller_supports(request.metadata(), self.0.get())?;
        Ok(request)
    }
}

/// Whom a call is for.
#[derive(Clone, Debug)]
pub struct PeerHeader {
    cluster_id: AsciiMetadataValue,
    node_id: AsciiMetadataValue,
    pub(super) versioned: Versioned,
}

impl PeerHeader {
    pub fn new(cluster_id: &str, node_id: u64, active_version: SharedVersion) -> Self {
        // Ids are hexadecimal. One that is not cannot be any node's, and neither can "?".
        let cluster_id = cluster_id.parse().unwrap_or(AsciiMetadataValue::from_static("?"));
        Self { cluster_id, node_id: node_id.into(), versioned: Versioned(active_version) }
    }

    pub fn cluster_id(&self) -> &AsciiMetadataValue {
        &self.cluster_id
    }
}

impl Interceptor for PeerHeader {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        request.metadata_mut().insert(CLUSTER_ID_KEY, self.cluster_id.clone());
        request.metadata_mut().insert(RECIPIENT_KEY, self.node_id.clone());
        self.versioned.call(request)
    }
}

/// Lets in only the calls that are for this node. `own` is set once the node is in a cluster.
#[derive(Clone, Default)]
pub struct PeerInterceptor {
    pub own: Arc<SetOnce<PeerHeader>>,
    pub versions: VersionCheck,
}

impl Interceptor for PeerInterceptor {
    fn call(&mut self, request: Request<()>) -> Result<Request<()>, Status> {
        let request = self.versions.call(request)?;
        let own =
            self.own.get().ok_or_else(|| Status::unavailable("it is not in a cluster yet"))?;
        if request.metadata().get(CLUSTER_ID_KEY) != Some(&own.cluster_id) {
            Err(Status::permission_denied("the node at that address is of another cluster"))
        } else if request.metadata().get(RECIPIENT_KEY) != Some(&own.node_id) {
            Err(Status::permission_denied("the node at that address has another node id"))
        } else {
            Ok(request)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn addressee(cluster_id: &str, node_id: u64) -> PeerHeader {
        PeerHeader::new(cluster_id, node_id, SharedVersion::default())
    }

    #[test]
    fn a_call_for_another_cluster_or_node_is_refused() {
        let mut doorman = PeerInterceptor::default();
        let call = |cluster, node| addressee(cluster, node).call(Request::new(())).unwrap();
        assert!(doorman.call(call("abc", 7)).is_err());
        doorman.own.set(addressee("abc", 7)).unwrap();
        assert!(doorman.call(call("abc", 7)).is_ok());
        let unaddressed = Versioned(SharedVersion::default()).call(Request::new(())).unwrap();
        for stranger in [call("abd", 7), call("abc", 8), unaddressed] {
            assert_eq!(doorman.call(stranger).unwrap_err().code(), tonic::Code::PermissionDenied);
        }
    }

    #[test]
    fn a_binary_of_version_1_is_let_in_only_while_version_1_is_active() {
        let old_call = || {
            let mut request = Request::new(());
            request.metadata_mut().insert(ACTIVE_VERSION_KEY, 1.into());
            request
        };
        let mut check = VersionCheck::default();
        assert!(check.call(old_call()).is_ok());
        check.0.raise_to(Version::MAX);
        assert!(check.call(old_call()).unwrap_err().message().contains("run a newer raftlog"));
        let not_yet_applied = Versioned(SharedVersion::default()).call(Request::new(())).unwrap();
        assert!(check.call(not_yet_applied).is_ok());
    }
}
