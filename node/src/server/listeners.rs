//! The three ports, and what is served on each.

use std::io::ErrorKind;
use std::net::{SocketAddr, TcpListener, ToSocketAddrs};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use futures_util::{Stream, StreamExt};
use tokio::net::TcpStream;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;

use super::discovery::DiscoveryService;
use super::{Node, http};
use crate::api::{ClientService, RelayService};
use crate::config::{Config, UsageError};
use crate::pb::peer::consensus_server::ConsensusServer;
use crate::pb::peer::discovery_server::DiscoveryServer;
use crate::pb::peer::relay_server::RelayServer;
use crate::peers::{MESSAGE_BYTES, check_version};
use crate::raft::ConsensusService;

const ACCEPT_ERROR_PAUSE: Duration = Duration::from_millis(100);

pub struct Listeners {
    pub clients: TcpListener,
    pub peers: TcpListener,
    pub http: TcpListener,
}

impl Listeners {
    pub fn bind(config: &Config) -> Result<Self> {
        Ok(Self {
            clients: bind("--listen", &config.listen, config.insecure)?,
            peers: bind("--peer-listen", &config.peer_listen, config.insecure)?,
            http: bind("--http-listen", &config.http_listen, config.insecure)?,
        })
    }

    /// Serves until the process ends. Calls that need Raft wait for it, or are turned away.
    pub fn serve(self, node: &Arc<Node>) -> Result<()> {
        let clients = server()
            .max_concurrent_streams(1024)
            .initial_stream_window_size(1 << 20)
            .serve_with_incoming(ClientService(node.clone()), incoming(self.clients)?);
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
                check_version,
            ))
            .add_service(InterceptedService::new(consensus, node.doorman.clone()))
            .add_service(InterceptedService::new(relay, node.doorman.clone()))
            .serve_with_incoming(incoming(self.peers)?);
        spawn(node, "peers", peers);

        let listener = tokio::net::TcpListener::from_std(self.http)?;
        spawn(node, "HTTP", axum::serve(listener, http::routes(node.clone())).into_future());
        Ok(())
    }
}

fn bind(flag: &str, address: &str, insecure: bool) -> Result<TcpListener> {
    let context = || format!("cannot listen on {address} ({flag})");
    let resolved: Vec<SocketAddr> = address.to_socket_addrs().with_context(context)?.collect();
    if !insecure && resolved.iter().any(|address| !address.ip().to_canonical().is_loopback()) {
        bail!(UsageError(format!(
            "{flag} {address} is not a loopback address, and traffic is neither encrypted nor \
             authenticated: add --insecure if everyone on that network may read and write"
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

fn incoming(listener: TcpListener) -> Result<impl Stream<Item = std::io::Result<TcpStream>>> {
    // tonic sets this only on listeners that it binds itself. Without it a call takes 44 ms.
    let incoming = TcpIncoming::from(tokio::net::TcpListener::from_std(listener)?);
    Ok(incoming.with_nodelay(Some(true)).filter_map(|accepted| async {
        if let Err(error) = &accepted {
            // Out of descriptors, most likely, and an immediate retry would spin.
            tracing::warn!(%error, "cannot accept a connection");
            tokio::time::sleep(ACCEPT_ERROR_PAUSE).await;
        }
        accepted.ok().map(Ok)
    }))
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
