//! The three ports, and what is served on each.

use std::io::ErrorKind;
use std::net::{SocketAddr, TcpListener, ToSocketAddrs};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio_stream::wrappers::ReceiverStream;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::Server;

use super::discovery::DiscoveryService;
use super::listener::{Acceptor, Port};
use super::{Node, http};
use crate::api::{ClientService, RelayService};
use crate::config::{Config, Connections, UsageError};
use crate::raft::ConsensusService;
use crate::transport::MESSAGE_BYTES;
use crate::types::pb::peer::consensus_server::ConsensusServer;
use crate::types::pb::peer::discovery_server::DiscoveryServer;
use crate::types::pb::peer::relay_server::RelayServer;

/// On the peer port, and on the HTTP port.
const MAX_OTHER_CONNECTIONS: usize = 256;

pub struct Listeners {
    pub clients: TcpListener,
    pub peers: TcpListener,
    pub http: TcpListener,
}

impl Listeners {
    pub fn bind(config: &Config) -> Result<Self> {
        let may_leave_loopback = config.insecure || config.secrets.cert.is_some();
        Ok(Self {
            clients: bind("--listen", &config.listen, may_leave_loopback)?,
            peers: bind("--peer-listen", &config.peer_listen, may_leave_loopback)?,
            http: bind("--http-listen", &config.http_listen, may_leave_loopback)?,
        })
    }

    /// Serves until the process ends. Calls that need Raft wait for it, or are turned away.
    pub fn serve(self, node: &Arc<Node>) -> Result<()> {
        let open = |port, listener, limits| -> Result<_> {
            Ok(Acceptor::open(
                port,
                tokio::net::TcpListener::from_std(listener)?,
                node.security.clone(),
                limits,
            ))
        };
        let few =
            Connections { in_all: MAX_OTHER_CONNECTIONS, per_client: MAX_OTHER_CONNECTIONS / 2 };
        let connections =
            open(Port::Clients, self.clients, within_descriptors(node.config.connections)?)?;
        let clients = server()
            .max_concurrent_streams(1024)
            .initial_stream_window_size(1 << 20)
            .serve_with_incoming(
                ClientService::new(node.clone())?,
                ReceiverStream::new(connections),
            );
        spawn(node, "clients", clients);

        let consensus = ConsensusServer::new(ConsensusService(node.replica.clone()));
        let consensus = consensus.max_decoding_message_size(MESSAGE_BYTES);
        let relay = RelayServer::new(RelayService(node.clone()));
        let relay = relay.max_decoding_message_size(MESSAGE_BYTES);
        let peers = server()
            .max_concurrent_streams(1 << 16)
            .initial_stream_window_size(16 << 20)
            .add_service(DiscoveryServer::with_interceptor(
                DiscoveryService(node.clone()),
                node.doorman.versions.clone(),
            ))
            .add_service(InterceptedService::new(consensus, node.doorman.clone()))
            .add_service(InterceptedService::new(relay, node.doorman.clone()))
            .serve_with_incoming(ReceiverStream::new(open(Port::Peers, self.peers, few)?));
        spawn(node, "peers", peers);

        tokio::spawn(http::serve(node.clone(), open(Port::Http, self.http, few)?));
        Ok(())
    }
}

fn bind(flag: &str, address: &str, may_leave_loopback: bool) -> Result<TcpListener> {
    let context = || format!("cannot listen on {address} ({flag})");
    let resolved: Vec<SocketAddr> = address.to_socket_addrs().with_context(context)?.collect();
    if !may_leave_loopback
        && resolved.iter().any(|address| !address.ip().to_canonical().is_loopback())
    {
        bail!(UsageError(format!(
            "{flag} {address} is not a loopback address, and traffic is neither encrypted nor \
             authenticated: set up TLS with `raftlog certs`, or add --insecure if everyone on \
             that network may read and write"
        )));
    }
    let listener = match TcpListener::bind(&resolved[..]) {
        Err(error) if error.kind() == ErrorKind::AddrInUse => {
            bail!("{address} is already in use: stop what listens there, or change {flag}")
        }
        bound => bound.with_context(context)?,
    };
    listener.set_nonblocking(true)?;
    // The standard library's backlog of 128 is short for clients that all come back at once.
    rustix::net::listen(&listener, 1024)?;
    Ok(listener)
}

fn server() -> Server {
    Server::builder()
        // Far above any one stream's window, so that streams that wait do not stall the others.
        .initial_connection_window_size(256 << 20)
        .max_frame_size(1 << 20)
        // A client that has vanished must not keep its streams for ever.
        .http2_keepalive_interval(Some(Duration::from_secs(30)))
        .http2_keepalive_timeout(Some(Duration::from_secs(30)))
}

/// Leaves descriptors for the log's files and for calls to other nodes, whoever connects.
fn within_descriptors(wanted: Connections) -> Result<Connections> {
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })
        .context("cannot raise the limit on open files")?;
    let spare = maximum
        .map_or(usize::MAX, |most| (most as usize).saturating_sub(2 * MAX_OTHER_CONNECTIONS + 256));
    let in_all = wanted.in_all.min(spare.max(64));
    if in_all < wanted.in_all {
        tracing::warn!("the limit on open files leaves room for only {in_all} connections");
    }
    Ok(Connections { in_all, per_client: wanted.per_client.min(in_all / 2) })
}

fn spawn<E: std::fmt::Display>(
    node: &Node,
    what: &'static str,
    serving: impl Future<Output = Result<(), E>> + Send + 'static,
) {
    let alarm = node.telemetry.alarm.clone();
    tokio::spawn(async move {
        if let Err(error) = serving.await {
            alarm.raise(format!("cannot serve {what}: {error}"));
        }
    });
}
