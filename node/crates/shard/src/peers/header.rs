//! What every call between nodes says of itself, and the checks of that.
//!
//! Raft's own messages name no recipient. A node that lost its data and came back at the old
//! address would vote and acknowledge for the node that it used to be. So a call names the cluster
//! and the node id that it is for, and any other node refuses it before Raft sees it. A call also
//! names the caller's versions, so that no node is sent what it cannot understand.

use std::fmt;

use http::{HeaderMap, HeaderValue};
use raftlog_proto::CLUSTER_ID_KEY;
use raftlog_state::version::{SharedVersion, Version};
use tonic::service::Interceptor;
use tonic::{Request, Status};

const RECIPIENT_KEY: &str = "raftlog-recipient";
/// The cluster version that is active on the caller.
const ACTIVE_VERSION_KEY: &str = "raftlog-peer-version";
/// The newest version that the caller supports.
const MAX_VERSION_KEY: &str = "raftlog-max-version";

/// A cluster's id, which is known to be fit for a header.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ClusterId {
    text: String,
    header: HeaderValue,
}

impl ClusterId {
    pub fn parse(text: &str) -> anyhow::Result<Self> {
        let is_hexadecimal = !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_hexdigit());
        anyhow::ensure!(is_hexadecimal, "{text:?} is not a cluster id");
        Ok(Self { text: text.to_owned(), header: text.parse()? })
    }

    pub fn as_str(&self) -> &str {
        &self.text
    }

    pub fn to_header(&self) -> HeaderValue {
        self.header.clone()
    }
}

impl fmt::Display for ClusterId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.text.fmt(f)
    }
}

/// Adds the caller's versions to a call.
#[derive(Clone, Debug)]
pub struct VersionHeader(pub SharedVersion);

impl Interceptor for VersionHeader {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        request.metadata_mut().insert(ACTIVE_VERSION_KEY, self.0.get().number().into());
        request.metadata_mut().insert(MAX_VERSION_KEY, Version::MAX.number().into());
        Ok(request)
    }
}

/// Adds the recipient to a call, and the caller's versions.
#[derive(Clone, Debug)]
pub(crate) struct PeerHeader {
    pub cluster_id: HeaderValue,
    pub node_id: u64,
    pub versions: VersionHeader,
}

impl Interceptor for PeerHeader {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        let headers = request.metadata_mut().as_mut();
        headers.insert(CLUSTER_ID_KEY, self.cluster_id.clone());
        headers.insert(RECIPIENT_KEY, self.node_id.into());
        self.versions.call(request)
    }
}

fn number_in<T: std::str::FromStr>(headers: &HeaderMap, key: &str) -> Option<T> {
    headers.get(key)?.to_str().ok()?.parse().ok()
}

/// Refuses a caller whose binary does not support `version`. A binary of version 1 names no newest
/// version, and is always refused.
pub fn check_caller_supports(headers: &HeaderMap, version: Version) -> Result<(), Status> {
    let Some(theirs) = number_in(headers, MAX_VERSION_KEY).map(Version::from_field) else {
        return Err(Status::failed_precondition(
            "the caller runs a raftlog of version 1, which cannot be upgraded node by node: stop \
             all nodes, and start them with the new binary",
        ));
    };
    if theirs >= version {
        return Ok(());
    }
    Err(Status::failed_precondition(format!(
        "the cluster is at version {version}, and the caller supports only version {theirs}: run \
         a newer raftlog"
    )))
}

/// Lets a call in only if each end supports the version that is active at the other.
pub fn check_versions(headers: &HeaderMap, active: Version) -> Result<(), Status> {
    let theirs = number_in(headers, ACTIVE_VERSION_KEY)
        .map(Version::from_field)
        .ok_or_else(|| Status::failed_precondition("the caller names no peer protocol version"))?;
    if theirs > Version::MAX {
        return Err(Status::failed_precondition(format!(
            "the caller has peer protocol version {theirs}, and the node at that address knows \
             {}: run a newer raftlog there",
            Version::MAX
        )));
    }
    check_caller_supports(headers, active)
}

/// Lets a call in only if it is for this node of this cluster.
pub fn check_recipient(
    headers: &HeaderMap,
    cluster_id: &ClusterId,
    node_id: u64,
) -> Result<(), Status> {
    if headers.get(CLUSTER_ID_KEY) != Some(&cluster_id.header) {
        Err(Status::permission_denied("the node at that address is of another cluster"))
    } else if number_in(headers, RECIPIENT_KEY) != Some(node_id) {
        Err(Status::permission_denied("the node at that address has another node id"))
    } else {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn headers_from(mut caller: impl Interceptor) -> HeaderMap {
        caller.call(Request::new(())).unwrap().metadata().clone().into_headers()
    }

    fn call_for(cluster_id: &'static str, node_id: u64) -> HeaderMap {
        let versions = VersionHeader(SharedVersion::default());
        headers_from(PeerHeader {
            cluster_id: HeaderValue::from_static(cluster_id),
            node_id,
            versions,
        })
    }

    #[test]
    fn a_call_for_another_cluster_or_node_is_refused() {
        let own = ClusterId::parse("abc").unwrap();
        assert!(check_recipient(&call_for("abc", 7), &own, 7).is_ok());
        for stranger in [call_for("abd", 7), call_for("abc", 8), HeaderMap::new()] {
            let refusal = check_recipient(&stranger, &own, 7).unwrap_err();
            assert_eq!(refusal.code(), tonic::Code::PermissionDenied);
        }
    }

    #[test]
    fn a_binary_of_version_1_is_refused_with_the_upgrade_step() {
        let mut old_call = HeaderMap::new();
        old_call.insert(ACTIVE_VERSION_KEY, 1.into());
        let refusal = check_versions(&old_call, Version::OLDEST_SERVED).unwrap_err();
        assert!(refusal.message().contains("stop all nodes"));
    }

    #[test]
    fn a_new_binary_is_let_in_before_it_has_applied_the_new_version() {
        let call = headers_from(VersionHeader(SharedVersion::default()));
        assert!(check_versions(&call, Version::MAX).is_ok());
    }

    #[test]
    fn a_cluster_id_that_is_not_hexadecimal_is_refused() {
        for text in ["", "?", "abc\n"] {
            assert!(ClusterId::parse(text).is_err(), "{text:?}");
        }
    }
}
