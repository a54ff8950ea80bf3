//! The nodes that a client knows, which of them it talks to, and the cluster they must belong to.
//!
//! All calls go to one node, the first of a list, and a failure there rotates the list. Any node will do,
//! because a follower forwards to the leader. A producer saves that hop by moving to the leader that its
//! answers name, so the list also gains addresses that the user did not give.
//!
//! The first answer fixes the cluster's id. Offsets and producer ids mean nothing in another cluster, so a
//! listed node with another id is an error. A learned address with another id is merely out of reach.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use raftlog_proto::v1::admin_service_client::AdminServiceClient;
use raftlog_proto::v1::cluster_service_client::ClusterServiceClient;
use raftlog_proto::v1::group_service_client::GroupServiceClient;
use raftlog_proto::v1::log_service_client::LogServiceClient;
use raftlog_proto::v1::subscription_service_client::SubscriptionServiceClient;
use raftlog_proto::v1::topic_service_client::TopicServiceClient;
use raftlog_proto::{CLUSTER_ID_KEY, limits};
use tonic::metadata::MetadataMap;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::{Channel, ClientTlsConfig};
use tonic::{Response, Status};

use crate::connection::Connection;
use crate::credentials::Bearer;
use crate::error::innermost;
use crate::{Credentials, Error, Reason};

/// For how long it counts that a node was, or was not, in reach.
const REACH_LIFETIME: Duration = Duration::from_secs(5);
const MAX_LEARNED: usize = 16;

type Authorised = InterceptedService<Channel, Bearer>;

pub(crate) struct Node {
    pub(crate) address: String,
    source: Source,
    endpoint: tonic::transport::Endpoint,
    bearer: Bearer,
    channel: OnceLock<Channel>,
    pub(crate) connection: Arc<Connection>,
    pub(crate) last_inquiry: tokio::sync::Mutex<LastInquiry>,
    reach: Mutex<Reach>,
}

/// How the client came to know a node.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Source {
    /// The user gave its address.
    Listed,
    /// Another node named it as the leader.
    Learned,
}

/// What `failover` last found out about a silent node. Calls hold its lock while they inquire, so all
/// the calls that wait for one node share one inquiry.
#[derive(Default)]
pub(crate) struct LastInquiry {
    /// The leader's address when the node last gave a sign of life. Empty if that is not known.
    pub(crate) leader: String,
    /// What the node had sent when it was passed over. Any further byte makes it count as alive again.
    pub(crate) passed_over_at_bytes: Option<u64>,
}

/// What is known of whether this client can talk to a node.
#[derive(Clone, Copy)]
enum Reach {
    Unknown,
    BeingProbed,
    Reached(Instant),
    Failed(Instant),
}

impl Node {
    fn new(address: &str, source: Source, credentials: &Credentials) -> Result<Arc<Self>, Error> {
        let bad = || Error::BadEndpoint { address: address.to_owned() };
        let address = address
            .trim()
            .trim_start_matches("http://")
            .trim_start_matches("https://")
            .trim_end_matches('/');
        let scheme = if credentials.tls.is_some() { "https" } else { "http" };
        let mut endpoint =
            Channel::from_shared(format!("{scheme}://{address}")).map_err(|_| bad())?;
        let uri = endpoint.uri();
        if uri.port().is_none() || uri.path() != "/" || uri.host().is_none_or(str::is_empty) {
            return Err(bad());
        }
        if let Some(tls) = &credentials.tls {
            let host = uri.host().unwrap_or_default().trim_matches(['[', ']']);
            let tls = tls.clone().domain_name(host);
            endpoint = endpoint
                .tls_config(tls)
                .map_err(|error| Error::BadCredentials { problem: innermost(&error) })?;
        }
        Ok(Arc::new(Self {
            address: address.to_owned(),
            source,
            endpoint,
            bearer: credentials.bearer.clone(),
            channel: OnceLock::new(),
            connection: Arc::default(),
            last_inquiry: Default::default(),
            reach: Mutex::new(Reach::Unknown),
        }))
    }

    pub(crate) fn channel(&self) -> Authorised {
        let open = || self.connection.channel(self.endpoint.clone(), &self.address);
        InterceptedService::new(self.channel.get_or_init(open).clone(), self.bearer.clone())
    }

    fn is_learned(&self) -> bool {
        self.source == Source::Learned
    }

    fn has_failed_lately(&self) -> bool {
        matches!(*self.reach.lock(), Reach::Failed(at) if at.elapsed() < REACH_LIFETIME)
    }

    pub(crate) fn log(&self) -> LogServiceClient<Authorised> {
        LogServiceClient::new(self.channel()).max_decoding_message_size(limits::MESSAGE_BYTES)
    }

    pub(crate) fn admin(&self) -> AdminServiceClient<Authorised> {
        AdminServiceClient::new(self.channel()).max_decoding_message_size(limits::MESSAGE_BYTES)
    }

    pub(crate) fn cluster(&self) -> ClusterServiceClient<Authorised> {
        ClusterServiceClient::new(self.channel())
    }

    pub(crate) fn topics(&self) -> TopicServiceClient<Authorised> {
        TopicServiceClient::new(self.channel()).max_decoding_message_size(limits::MESSAGE_BYTES)
    }

    pub(crate) fn groups(&self) -> GroupServiceClient<Authorised> {
        GroupServiceClient::new(self.channel())
    }

    pub(crate) fn subscriptions(&self) -> SubscriptionServiceClient<Authorised> {
        SubscriptionServiceClient::new(self.channel())
            .max_decoding_message_size(limits::MESSAGE_BYTES)
    }

    pub(crate) fn error(&self, status: &Status) -> Error {
        match Error::from_status(&self.address, status) {
            // The leader's certificate need not cover the address that it advertises.
            error @ Error::Handshake { .. } if self.is_learned() => {
                Error::unavailable(&self.address, &error.to_string())
            }
            error => error,
        }
    }

    pub(crate) fn silent(&self) -> Error {
        self.error(&Status::deadline_exceeded("no answer in time"))
    }
}

pub(crate) struct Endpoints {
    /// The node in use comes first.
    nodes: Mutex<Vec<Arc<Node>>>,
    /// The latest leader that is not among `nodes`. It joins them once it has answered.
    candidate: Mutex<Option<Arc<Node>>>,
    credentials: Credentials,
    cluster_id: OnceLock<String>,
}

impl Endpoints {
    pub(crate) fn new(
        addresses: &[impl AsRef<str>],
        mut credentials: Credentials,
    ) -> Result<Self, Error> {
        if addresses.iter().any(|address| address.as_ref().trim().starts_with("https://")) {
            credentials.tls.get_or_insert_with(|| ClientTlsConfig::new().with_native_roots());
        }
        let nodes = addresses
            .iter()
            .map(|address| Node::new(address.as_ref(), Source::Listed, &credentials));
        let nodes: Vec<_> = nodes.collect::<Result<_, _>>()?;
        if nodes.is_empty() {
            return Err(Error::BadEndpoint { address: String::new() });
        }
        Ok(Self {
            nodes: Mutex::new(nodes),
            candidate: Mutex::default(),
            credentials,
            cluster_id: OnceLock::new(),
        })
    }

    pub(crate) fn all(&self) -> Vec<Arc<Node>> {
        self.nodes.lock().clone()
    }

    pub(crate) fn len(&self) -> usize {
        self.nodes.lock().len()
    }

    pub(crate) fn current(&self) -> Arc<Node> {
        self.nodes.lock()[0].clone()
    }

    /// Moves on from a node that failed, unless another call has done so already.
    pub(crate) fn failed(&self, node: &Arc<Node>, error: &Error) {
        let has_answered = error.reason().is_some();
        if !has_answered {
            *node.reach.lock() = Reach::Failed(Instant::now());
        }
        let is_worth_another_node = error.is_transient() || error.is_node_local();
        let mut nodes = self.nodes.lock();
        if is_worth_another_node && Arc::ptr_eq(&nodes[0], node) {
            nodes.rotate_left(1);
            // A node that is only waiting for a leader is a better bet than one that is out of reach.
            if error.reason() == Some(Reason::NoLeader) {
                let next = nodes.iter().position(|node| !node.has_failed_lately());
                nodes.rotate_left(next.unwrap_or(0));
            }
        }
    }

    /// The node at a leader's address, if it is known to be in reach.
    ///
    /// That address may lead nowhere from here, as behind a container's ports. So the node is first probed
    /// in the background, and no record waits for the outcome.
    pub(crate) fn leader(self: &Arc<Self>, address: &str) -> Option<Arc<Node>> {
        let node = self.node_at(address)?;
        let mut reach = node.reach.lock();
        match *reach {
            Reach::Reached(at) if at.elapsed() < REACH_LIFETIME => return Some(node.clone()),
            Reach::Failed(at) if at.elapsed() < REACH_LIFETIME => {}
            Reach::BeingProbed => {}
            _ => {
                *reach = Reach::BeingProbed;
                tokio::spawn(self.clone().probe(node.clone()));
            }
        }
        None
    }

    fn node_at(&self, address: &str) -> Option<Arc<Node>> {
        let known = self.nodes.lock().iter().find(|node| node.address == address).cloned();
        known.or_else(|| {
            let mut candidate = self.candidate.lock();
            if candidate.as_ref().is_none_or(|node| node.address != address) {
                *candidate = Node::new(address, Source::Learned, &self.credentials).ok();
            }
            candidate.clone()
        })
    }

    /// Opens a stream of no appends. The connection's own timeouts bound the wait.
    async fn probe(self: Arc<Self>, node: Arc<Node>) {
        let answer = node.log().append_stream(tokio_stream::empty()).await;
        if self.accept(&node, answer).is_err() {
            *node.reach.lock() = Reach::Failed(Instant::now());
            return;
        }
        let mut nodes = self.nodes.lock();
        if nodes.iter().all(|known| !Arc::ptr_eq(known, &node)) {
            if nodes.iter().filter(|node| node.is_learned()).count() >= MAX_LEARNED
                && let Some(oldest) = nodes.iter().skip(1).position(|node| node.is_learned())
            {
                nodes.remove(oldest + 1);
            }
            nodes.push(node.clone());
        }
        *node.reach.lock() = Reach::Reached(Instant::now());
    }

    /// Sends the next calls to `node`.
    pub(crate) fn prefer(&self, node: &Arc<Node>) {
        let mut nodes = self.nodes.lock();
        if let Some(position) = nodes.iter().position(|known| Arc::ptr_eq(known, node)) {
            nodes.rotate_left(position);
        }
    }

    /// Unwraps an answer, once it is known to come from the same cluster as the first one did.
    pub(crate) fn accept<T>(
        &self,
        node: &Node,
        answer: Result<Response<T>, Status>,
    ) -> Result<T, Error> {
        self.check(node, answer.as_ref().map_or_else(Status::metadata, Response::metadata))?;
        answer.map(Response::into_inner).map_err(|status| node.error(&status))
    }

    fn check(&self, node: &Node, metadata: &MetadataMap) -> Result<(), Error> {
        let found = metadata.get(CLUSTER_ID_KEY).and_then(|id| id.to_str().ok());
        let Some(found) = found else { return Ok(()) };
        let expected = self.cluster_id.get_or_init(|| found.to_owned());
        if expected == found {
            Ok(())
        } else if node.is_learned() {
            // Seen from here, the leader's address leads somewhere else.
            Err(Error::unavailable(&node.address, "it belongs to another cluster"))
        } else {
            Err(Error::ClusterChanged {
                address: node.address.clone(),
                expected: expected.clone(),
                found: found.to_owned(),
            })
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_endpoint_needs_a_host_and_a_port() {
        for good in ["localhost:7400", " 10.0.0.1:1 ", "[::1]:7400", "http://db.example:7400/"] {
            assert!(Node::new(good, Source::Listed, &Credentials::default()).is_ok(), "{good}");
        }
        for bad in ["", "localhost", ":7400", "a b:1", "host:port", "ftp://host:1", "host:1/x"] {
            let node = Node::new(bad, Source::Listed, &Credentials::default());
            assert!(matches!(node, Err(Error::BadEndpoint { .. })), "{bad}");
        }
    }
}
