//! The ports, and which front end serves each.
//!
//! The three ports for clients share one limit on connections, and one budget of memory. The peer
//! port has its own limit and no budget, so that no crowd of clients can cut a node off from its
//! cluster.

use std::convert::Infallible;
use std::io::ErrorKind;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use futures_util::future::OptionFuture;
use futures_util::{Stream, StreamExt};
use raftlog_broker::Broker;
use raftlog_broker::peer_port::service as peer_service;
use raftlog_frontend::calls::Service;
use raftlog_frontend::grpc::Api;
use raftlog_frontend::http::serve as serve_http;
use raftlog_frontend::kafka::serve as serve_kafka;
use raftlog_frontend::rocketmq::Messaging;
use raftlog_runtime::budgets::ClientQuota;
use raftlog_runtime::config::{Config, Secrets, UsageError};
use raftlog_runtime::env::{Env, Listener};
use raftlog_runtime::net::{
    Acceptor, Connections, MemoryPool, Metered, Port, STREAM_WINDOW_BYTES, Slots,
};
use tokio_stream::wrappers::ReceiverStream;
use tonic::transport::Server;

use crate::server::addresses::BoundPorts;
use crate::server::open_files::PortLimits;

/// How many calls of one connection may be cancelled before this node has even looked at them.
const MAX_CANCELLED_UNSEEN: usize = 1 << 16;

pub(super) struct Ports {
    clients: Box<dyn Listener>,
    peers: Box<dyn Listener>,
    http: Box<dyn Listener>,
    http_env: Env,
    kafka: Option<Box<dyn Listener>>,
    rocketmq: Option<Box<dyn Listener>>,
}

impl Ports {
    /// The peer port is served by the threads of `env`, the HTTP port by those of `http_env`, and
    /// the others by those of `client_env`. Blocks.
    pub(super) fn bind(
        env: &Env,
        client_env: &Env,
        http_env: &Env,
        config: &Config,
    ) -> Result<Self> {
        let bind_if_given = |flag, address: &Option<String>| {
            address.as_deref().map(|address| bind(client_env, flag, address, config)).transpose()
        };
        Ok(Self {
            clients: bind(client_env, "--listen", &config.listen, config)?,
            peers: bind(env, "--peer-listen", &config.peer_listen, config)?,
            http: bind(http_env, "--http-listen", &config.http_listen, config)?,
            http_env: http_env.clone(),
            kafka: bind_if_given("--kafka-listen", &config.kafka_listen)?,
            rocketmq: bind_if_given("--rocketmq-listen", &config.rocketmq_listen)?,
        })
    }

    pub(super) fn http_address(&self) -> SocketAddr {
        self.http.address()
    }

    pub(super) fn bound(&self) -> BoundPorts {
        BoundPorts {
            clients: self.clients.address().port(),
            peers: self.peers.address().port(),
            kafka: self.kafka.as_ref().map(|kafka| kafka.address().port()),
        }
    }

    /// Starts serving. Calls that need the shard wait for it, or are turned away. The future that
    /// is returned completes only if a server fails.
    pub(super) fn serve(
        self,
        broker: &Arc<Broker>,
        limits: PortLimits,
    ) -> Result<impl Future<Output = anyhow::Error> + use<>> {
        let node = broker.node();
        let client_env = broker.env();
        let security = || node.security().clone();
        let memory = || broker.budgets().memory.clone();

        let client_slots = Slots::<ClientQuota>::new(limits.clients);
        let accept_clients = |port, listener| {
            Acceptor::start(client_env, port, listener, security(), client_slots.clone(), memory())
        };
        if let Some(listener) = self.kafka {
            let connections = accept_clients(Port::Kafka, listener);
            client_env.spawn(serve_kafka(broker.clone(), connections));
        }
        let rocketmq = self.rocketmq.map(|listener| {
            let service = Service::new(broker.clone(), Messaging::start(broker.clone()));
            let connections = incoming(accept_clients(Port::RocketMq, listener));
            client_env.spawn(client_server().serve_with_incoming(service, connections))
        });
        let service = Service::new(broker.clone(), Api::new(broker)?);
        let connections = incoming(accept_clients(Port::Clients, self.clients));
        let clients = client_env.spawn(client_server().serve_with_incoming(service, connections));

        let env = node.env();
        let slots = Slots::<()>::new(limits.others);
        let no_budget = MemoryPool::unlimited();
        let connections =
            Acceptor::start(env, Port::Peers, self.peers, security(), slots, no_budget);
        let service = peer_service(broker.clone());
        let peers = env.spawn(peer_server().serve_with_incoming(service, incoming(connections)));

        let http_env = &self.http_env;
        let slots = Slots::new(limits.others);
        let connections =
            Acceptor::start(http_env, Port::Http, self.http, security(), slots, memory());
        http_env.spawn(serve_http(broker.clone(), http_env.clone(), connections));

        Ok(async move {
            tokio::select! {
                biased;
                Ok(Some(Err(error))) = clients => anyhow!("cannot serve clients: {error}"),
                Ok(Some(Err(error))) = peers => anyhow!("cannot serve peers: {error}"),
                Some(Ok(Some(Err(error)))) = OptionFuture::from(rocketmq) => anyhow!("cannot serve RocketMQ clients: {error}"),
                else => anyhow!("the servers have stopped"),
            }
        })
    }
}

fn bind(env: &Env, flag: &str, address: &str, config: &Config) -> Result<Box<dyn Listener>> {
    let context = || format!("cannot listen on {address} ({flag})");
    let resolved = env.resolve(address).with_context(context)?;
    let is_loopback = resolved.iter().all(|address| address.ip().to_canonical().is_loopback());
    if !is_loopback
        && !config.insecure
        && let Some(problem) = missing_protection(&config.secrets)
    {
        bail!(UsageError(format!(
            "{flag} {address} is not a loopback address, and {problem}, or add --insecure if \
             everyone on that network may read, write and delete"
        )));
    }
    let _entered = env.enter();
    match env.listen(&resolved) {
        Err(error) if error.kind() == ErrorKind::AddrInUse => {
            bail!("{address} is already in use: stop what listens there, or change {flag}")
        }
        bound => bound.with_context(context),
    }
}

/// What a node lacks to be safe on a network, and how to supply that. TLS identifies no client, and
/// tokens neither hide the traffic nor guard the peer port, so the node needs both.
fn missing_protection(secrets: &Secrets) -> Option<&'static str> {
    match (&secrets.cert, &secrets.tokens) {
        (Some(_), Some(_)) => None,
        (Some(_), None) => Some(
            "TLS alone lets every client in: set auth.tokens to the tokens.toml from `raftlog certs`",
        ),
        (None, Some(_)) => Some(
            "tokens would travel in the clear, and the peer port takes none: set up TLS with `raftlog certs`",
        ),
        (None, None) => Some(
            "traffic is neither encrypted nor authenticated: set up TLS and tokens with `raftlog certs`",
        ),
    }
}

fn incoming<Q>(connections: Connections<Q>) -> impl Stream<Item = Result<Metered<Q>, Infallible>> {
    ReceiverStream::new(connections).map(Ok)
}

fn client_server() -> Server {
    grpc_server().max_concurrent_streams(1024).initial_stream_window_size(STREAM_WINDOW_BYTES)
}

fn peer_server() -> Server {
    grpc_server().max_concurrent_streams(1 << 16).initial_stream_window_size(16 << 20)
}

fn grpc_server() -> Server {
    Server::builder()
        // Far above any one stream's window, so that streams that wait do not stall the others.
        .initial_connection_window_size(1 << 30)
        // Clients are asked for less: see `http2::frame_size`.
        .max_frame_size(1 << 20)
        // Calls that are given up on, however many, must not take their connection's others with
        // them.
        .http2_max_pending_accept_reset_streams(Some(MAX_CANCELLED_UNSEEN))
        .http2_max_local_error_reset_streams(None)
        // A client that has vanished must not keep its streams for ever.
        .http2_keepalive_interval(Some(Duration::from_secs(30)))
        // On a thin link the ping waits behind whatever the kernel has buffered.
        .http2_keepalive_timeout(Some(Duration::from_secs(180)))
}
