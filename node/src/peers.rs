//! Connections to other nodes, and the address that every call to one carries.
//!
//! Raft's own messages name no recipient. A node that lost its data and came back at the old
//! address would vote and acknowledge for the node that it used to be. So every call names the
//! cluster and the node id that it is for, and [`Doorman`] refuses the rest before Raft sees them.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use raftlog_proto::v1::Disk;
use raftlog_proto::{CLUSTER_ID_KEY, limits};
use tokio::sync::SetOnce;
use tonic::metadata::AsciiMetadataValue;
use tonic::service::Interceptor;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::{Channel, Endpoint};
use tonic::{Request, Response, Status};

use crate::pb::peer::consensus_client::ConsensusClient;
use crate::pb::peer::relay_client::RelayClient;
use crate::pb::stored::Member;

/// Long enough for one heartbeat to be late.
const DISK_NEWS_LIFE: Duration = Duration::from_millis(300);
const RECIPIENT_KEY: &str = "raftlog-recipient";
pub const MESSAGE_BYTES: usize = limits::MESSAGE_BYTES;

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
        Ok(request)
    }
}

/// Lets in only the calls that are for this node. It is set once the node is in a cluster.
#[derive(Clone, Default)]
pub struct Doorman(pub Arc<SetOnce<Addressee>>);

impl Interceptor for Doorman {
    fn call(&mut self, request: Request<()>) -> Result<Request<()>, Status> {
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

/// A channel that connects, and looks the host up, on first use and after each break.
pub fn channel(address: &str) -> Channel {
    // Addresses are checked when they are configured. A bad one that got here fails every call.
    let endpoint = Endpoint::from_shared(format!("http://{address}"));
    endpoint
        .unwrap_or_else(|_| Endpoint::from_static("no-such-scheme://invalid"))
        .connect_timeout(Duration::from_secs(1))
        .http2_keep_alive_interval(Duration::from_secs(1))
        .keep_alive_timeout(Duration::from_secs(3))
        .connect_lazy()
}

/// The innermost cause of a failed call. The outer ones say only "transport error".
pub fn cause_of(status: &Status) -> String {
    let causes = std::iter::successors(std::error::Error::source(status), |error| error.source());
    causes.last().map_or_else(|| status.message().to_owned(), ToString::to_string)
}

type Addressed = InterceptedService<Channel, Addressee>;

/// One other member.
#[derive(Clone, Debug)]
pub struct Peer(Arc<Link>);

#[derive(Debug)]
pub struct Link {
    pub id: u64,
    pub name: String,
    pub address: String,
    addressee: Addressee,
    /// Two connections, so that a heartbeat or a vote never waits behind megabytes of entries.
    control: Channel,
    bulk: Channel,
    in_reach: AtomicBool,
    /// It has been found to lack entries that it had flushed. It is no longer the node that it was.
    pub has_lost_data: AtomicBool,
    differs: AtomicBool,
    /// From its latest answer to a heartbeat, and when that came.
    disk: Mutex<Option<(Instant, Disk)>>,
}

impl std::ops::Deref for Peer {
    type Target = Link;

    fn deref(&self) -> &Link {
        &self.0
    }
}

impl PartialEq for Peer {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Peer {}

impl Link {
    pub fn control(&self) -> ConsensusClient<Addressed> {
        ConsensusClient::with_interceptor(self.control.clone(), self.addressee.clone())
    }

    pub fn bulk(&self) -> ConsensusClient<Addressed> {
        ConsensusClient::with_interceptor(self.bulk.clone(), self.addressee.clone())
    }

    pub fn relay(&self) -> RelayClient<Addressed> {
        RelayClient::with_interceptor(self.bulk.clone(), self.addressee.clone())
    }

    /// For small calls that must get through while the bulk connection is full.
    pub fn urgent_relay(&self) -> RelayClient<Addressed> {
        RelayClient::with_interceptor(self.control.clone(), self.addressee.clone())
    }

    /// Whether its digest was not this node's, when they were last compared.
    pub fn differs(&self) -> bool {
        self.differs.load(Ordering::Relaxed)
    }

    pub fn set_differs(&self, differs: bool, entry: u64) {
        if !self.differs.swap(differs, Ordering::Relaxed) && differs {
            let advice = "keep both folders, and compare what the two nodes read with --local";
            tracing::error!(peer = %self.name, entry, "the replicas differ: {advice}");
        }
    }

    pub fn set_disk(&self, disk: Disk) {
        *self.disk.lock() = Some((Instant::now(), disk));
    }

    /// What it said of its disk, if it is still answering heartbeats.
    pub fn disk(&self) -> Option<Disk> {
        self.disk.lock().filter(|(at, _)| at.elapsed() < DISK_NEWS_LIFE).map(|(_, disk)| disk)
    }

    /// Unwraps an answer, and logs when the peer goes out of reach or comes back.
    pub fn note<T>(&self, answer: Result<Response<T>, Status>) -> Result<T, Status> {
        if self.in_reach.swap(answer.is_ok(), Ordering::Relaxed) != answer.is_ok() {
            self.disk.lock().take_if(|_| answer.is_err());
            let (peer, address) = (&self.name, &self.address);
            match answer.as_ref().map_err(cause_of) {
                Ok(_) => tracing::info!(%peer, %address, "peer is in reach"),
                Err(cause) => tracing::warn!(%peer, %address, cause, "peer is out of reach"),
            }
        }
        answer.map(Response::into_inner)
    }
}

pub struct Peers {
    cluster_id: String,
    /// Addresses from `--cluster`, by name. They say how *this* node reaches the founders.
    listed: BTreeMap<String, String>,
    known: Mutex<HashMap<u64, Peer>>,
}

impl Peers {
    pub fn new(cluster_id: &str, listed: BTreeMap<String, String>) -> Self {
        Self { cluster_id: cluster_id.to_owned(), listed, known: Mutex::default() }
    }

    pub fn is_any_full(&self) -> bool {
        self.known.lock().values().any(|peer| peer.disk().is_some_and(|disk| disk.is_full))
    }

    pub fn get(&self, member: &Member) -> Peer {
        let address = self.listed.get(&member.name).unwrap_or(&member.peer_address);
        let mut known = self.known.lock();
        if let Some(peer) = known.get(&member.node_id).filter(|peer| peer.address == *address) {
            return peer.clone();
        }
        let peer = Peer(Arc::new(Link {
            id: member.node_id,
            name: member.name.clone(),
            address: address.clone(),
            addressee: Addressee::new(&self.cluster_id, member.node_id),
            control: channel(address),
            bulk: channel(address),
            in_reach: AtomicBool::new(true),
            has_lost_data: AtomicBool::new(false),
            differs: AtomicBool::new(false),
            disk: Mutex::default(),
        }));
        // The links of replaced members go once nobody uses them.
        known.retain(|_, other| other.name != member.name || Arc::strong_count(&other.0) > 1);
        known.insert(member.node_id, peer.clone());
        peer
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
        for stranger in [call("abd", 7), call("abc", 8), Request::new(())] {
            assert_eq!(doorman.call(stranger).unwrap_err().code(), tonic::Code::PermissionDenied);
        }
    }
}
