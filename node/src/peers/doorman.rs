//! What every call between nodes says of itself, and the check of it.
//!
//! Raft's own messages name no recipient. A node that lost its data and came back at the old
//! address would vote and acknowledge for the node that it used to be. So every call names the
//! cluster and the node id that it is for, and [`Doorman`] refuses the rest before Raft sees them.

use std::sync::Arc;

use raftlog_proto::CLUSTER_ID_KEY;
use tokio::sync::SetOnce;
use tonic::metadata::AsciiMetadataValue;
use tonic::service::Interceptor;
use tonic::{Request, Status};

const RECIPIENT_KEY: &str = "raftlog-recipient";
const VERSION_KEY: &str = "raftlog-peer-version";
/// Raised whenever an older build would misread a call, or an entry that it carries.
const VERSION: u32 = 1;

/// On a caller, says which version of the protocol it speaks.
#[derive(Clone)]
pub struct Versioned;

impl Interceptor for Versioned {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        request.metadata_mut().insert(VERSION_KEY, VERSION.into());
        Ok(request)
    }
}

pub fn check_version(request: Request<()>) -> Result<Request<()>, Status> {
    let theirs = request.metadata().get(VERSION_KEY).and_then(|it| it.to_str().ok()).unwrap_or("?");
    if theirs.parse().is_ok_and(|theirs: u32| theirs <= VERSION) {
        return Ok(request);
    }
    Err(Status::failed_precondition(format!(
        "the caller has peer protocol version {theirs}, and the node at that address knows \
         {VERSION}: run a newer raftlog there"
    )))
}

/// Whom a call is for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Addressee {
    cluster_id: AsciiMetadataValue,
    node_id: AsciiMetadataValue,
}

impl Addressee {
    pub fn new(cluster_id: &str, node_id: u64) -> Self {
        // Ids are hexadecimal. One that is not cannot be any node's, and neither can "?".
        let cluster_id = cluster_id.parse().unwrap_or(AsciiMetadataValue::from_static("?"));
        Self { cluster_id, node_id: node_id.into() }
    }

    pub fn cluster_id(&self) -> &AsciiMetadataValue {
        &self.cluster_id
    }
}

impl Interceptor for Addressee {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        request.metadata_mut().insert(CLUSTER_ID_KEY, self.cluster_id.clone());
        request.metadata_mut().insert(RECIPIENT_KEY, self.node_id.clone());
        Versioned.call(request)
    }
}

/// Lets in only the calls that are for this node. It is set once the node is in a cluster.
#[derive(Clone, Default)]
pub struct Doorman(pub Arc<SetOnce<Addressee>>);

impl Interceptor for Doorman {
    fn call(&mut self, request: Request<()>) -> Result<Request<()>, Status> {
        let request = check_version(request)?;
        let own = self.0.get().ok_or_else(|| Status::unavailable("it is not in a cluster yet"))?;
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

    #[test]
    fn a_call_for_another_cluster_or_node_is_refused() {
        let mut doorman = Doorman::default();
        let call = |cluster, node| Addressee::new(cluster, node).call(Request::new(())).unwrap();
        assert!(doorman.call(call("abc", 7)).is_err());
        doorman.0.set(Addressee::new("abc", 7)).unwrap();
        assert!(doorman.call(call("abc", 7)).is_ok());
        for stranger in [call("abd", 7), call("abc", 8), Versioned.call(Request::new(())).unwrap()]
        {
            assert_eq!(doorman.call(stranger).unwrap_err().code(), tonic::Code::PermissionDenied);
        }
    }
}
