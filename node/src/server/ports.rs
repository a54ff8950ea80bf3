//! The three ports, and which front end serves each.

use std::convert::Infallible;
use std::io::ErrorKind;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use futures_util::{Stream, StreamExt};
use tokio_stream::wrappers::ReceiverStream;
use tonic::transport::Server;

use crate::broker::{Broker, ClientQuota};
use crate::cluster::Addresses;
use crate::config::{Config, ConnectionLimits, UsageError};
use crate::env::{Env, Listener};
use crate::frontend::grpc::ClientService;
use crate::frontend::http::serve as serve_http;
use crate::frontend::peer::service as peer_service;
use crate::transport::{Acceptor, ClientSlot, Connection, Connections, Port};

/// On the peer port, and on the HTTP port.
const OTHER_PORT_LIMITS: ConnectionLimits = ConnectionLimits { in_all: 256, per_client: 128 };
/// For the log's files, and for calls to other nodes.
const RESERVED_DESCRIPTORS: usize = 256;
const MIN_CLIENT_CONNECTIONS: usize = 64;

pub struct Ports {
    clients: Box<dyn Listener>,
    peers: Box<dyn Listener>,
    http: Box<dyn Listener>,
}

impl Ports {
    /// Blocks.
    pub fn bind(env: &Env, config: &Config) -> Result<Self> {
        let may_leave_loopback = config.insecure || config.secrets.cert.is_some();
        Ok(Self {
            clients: bind(env, "--listen", &config.listen, may_leave_loopback)?,
            peers: bind(env, "--peer-listen", &config.peer_listen, may_leave_loopback)?,
            http: bind(env, "--http-listen", &config.http_listen, may_leave_loopback)?,
        })
    }

    pub fn http_address(&self) -> SocketAddr {
        self.http.address()
    }

    pub fn advertised(&self, config: &Config) -> Addresses {
        let listed = config.cluster.get(&config.name).cloned();
        let port = self.peers.address().port();
        if let (Some(listed), None) = (&listed, &config.peer_advertise)
            && !listed.ends_with(&format!(":{port}"))
        {
            tracing::warn!(
                "the others are told {listed}, from --cluster, but this node listens on port \
                 {port}: is --peer-advertise missing?"
            );
        }
        let peers = config.peer_advertise.clone().or(listed);
        Addresses {
            peers: peers.unwrap_or_else(|| as_bound(&config.peer_listen, &*self.peers)),
            clients: config
                .advertise
                .clone()
                .unwrap_or_else(|| as_bound(&config.listen, &*self.clients)),
        }
    }

    /// Starts serving. Calls that need the shard wait for it, or are turned away. The future that
    /// is returned completes only if a server fails.
    pub fn serve(
        self,
        broker: &Arc<Broker>,
    ) -> Result<impl Future<Output = anyhow::Error> + use<>> {
        let node = broker.node();
        let env = node.env();
        let security = || node.security().clone();

        let limits = within_descriptors(env, node.config().connections)?;
        let connections =
            Acceptor::start::<ClientQuota>(env, Port::Clients, self.clients, security(), limits);
        let clients = grpc_server()
            .max_concurrent_streams(1024)
            .initial_stream_window_size(1 << 20)
            .serve_with_incoming(ClientService::new(broker.clone())?, incoming(connections));
        let clients = env.spawn(clients);

        let connections =
            Acceptor::start::<()>(env, Port::Peers, self.peers, security(), OTHER_PORT_LIMITS);
        let peers = grpc_server()
            .max_concurrent_streams(1 << 16)
            .initial_stream_window_size(16 << 20)
            .serve_with_incoming(peer_service(broker.clone()), incoming(connections));
        let peers = env.spawn(peers);

        let connections =
            Acceptor::start(env, Port::Http, self.http, security(), OTHER_PORT_LIMITS);
        env.spawn(serve_http(broker.clone(), connections));

        Ok(async move {
            tokio::select! {
                biased;
                Ok(Some(Err(error))) = clients => anyhow!("cannot serve clients: {error}"),
                Ok(Some(Err(error))) = peers => anyhow!("cannot serve peers: {error}"),
                else => anyhow!("the servers have stopped"),
            }
        })
    }
}

fn bind(
    env: &Env,
    flag: &str,
    address: &str,
    may_leave_loopback: bool,
) -> Result<Box<dyn Listener>> {
    let context = || format!("cannot listen on {address} ({flag})");
    let resolved = env.resolve(address).with_context(context)?;
    let is_loopback = resolved.iter().all(|address| address.ip().to_canonical().is_loopback());
    if !is_loopback && !may_leave_loopback {
        bail!(UsageError(format!(
            "{flag} {address} is not a loopback address, and traffic is neither encrypted nor \
             authenticated: set up TLS with `raftlog certs`, or add --insecure if everyone on \
             that network may read and write"
        )));
    }
    match env.listen(&resolved) {
        Err(error) if error.kind() == ErrorKind::AddrInUse => {
            bail!("{address} is already in use: stop what listens there, or change {flag}")
        }
        bound => bound.with_context(context),
    }
}

/// The listening address as it was given, with the port that the system chose for port 0.
fn as_bound(given: &str, listener: &dyn Listener) -> String {
    let host = given.rsplit_once(':').map_or(given, |(host, _)| host);
    format!("{host}:{}", listener.address().port())
}

fn incoming<Q>(
    connections: Connections<Q>,
) -> impl Stream<Item = Result<Connection<ClientSlot<Q>>, Infallible>> {
    ReceiverStream::new(connections).map(Ok)
}

fn grpc_server() -> Server {
    Server::builder()
        // Far above any one stream's window, so that streams that wait do not stall the others.
        .initial_connection_window_size(256 << 20)
        .max_frame_size(1 << 20)
        // A client that has vanished must not keep its streams for ever.
        .http2_keepalive_interval(Some(Duration::from_secs(30)))
        .http2_keepalive_timeout(Some(Duration::from_secs(30)))
}

/// Leaves descriptors for the node's own needs, whoever connects.
fn within_descriptors(env: &Env, wanted: ConnectionLimits) -> Result<ConnectionLimits> {
    let limit = env.raise_open_files_limit().context("cannot raise the limit on open files")?;
    let reserved = 2 * OTHER_PORT_LIMITS.in_all + RESERVED_DESCRIPTORS;
    let spare = limit.map_or(usize::MAX, |limit| (limit as usize).saturating_sub(reserved));
    let in_all = wanted.in_all.min(spare.max(MIN_CLIENT_CONNECTIONS));
    if in_all < wanted.in_all {
        tracing::warn!("the limit on open files leaves room for only {in_all} connections");
    }
    Ok(ConnectionLimits { in_all, per_client: wanted.per_client.min(in_all / 2) })
}
