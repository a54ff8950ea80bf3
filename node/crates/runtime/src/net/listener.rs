//! Accepts one port's connections: within their limits, through TLS, and only if they speak soon.
//!
//! A *client* is an IP address. No client can take all of a node's connections, calls or memory.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::{Semaphore, mpsc};

use crate::auth::{Security, Tls, is_peer};
use crate::config::ConnectionLimits;
use crate::env::{Env, Instant, Listener, Socket};
use crate::net::connection::{Client, ClientSlot, Connection};
use crate::net::http2::authority::LenientAuthority;
use crate::net::http2::frames;
use crate::net::{MemoryPool, Metered};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
const ACCEPT_ERROR_BACKOFF: Duration = Duration::from_millis(100);
const WARNING_INTERVAL: Duration = Duration::from_secs(5);
/// Connections that have shaken hands, and that the server has yet to take.
const MAX_WAITING: usize = 64;
const MAX_DISCARDED_BYTES: u64 = 1 << 20;

/// The first byte of a TLS handshake.
const TLS_HANDSHAKE: u8 = 0x16;
const HTTP1_BAD_REQUEST: &[u8] = b"HTTP/1.1 400 Bad Request\r\nconnection: close\r\n\r\n";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Port {
    Clients,
    Peers,
    Http,
    Kafka,
    RocketMq,
}

impl Port {
    pub(crate) fn speaks_http2(self) -> bool {
        self == Self::Peers || self.serves_clients_calls()
    }

    /// Whether it serves gRPC to others than the nodes.
    pub(crate) fn serves_clients_calls(self) -> bool {
        matches!(self, Self::Clients | Self::RocketMq)
    }
}

/// A port's connections, as they become ready.
pub type Connections<Q> = mpsc::Receiver<Metered<Q>>;

pub struct Acceptor {
    env: Env,
    port: Port,
    security: Arc<Security>,
    memory: Arc<MemoryPool>,
    warned_at: Mutex<Option<Instant>>,
}

impl Acceptor {
    pub fn start<Q: Clone + Default + Send + Sync + 'static>(
        env: &Env,
        port: Port,
        listener: Box<dyn Listener>,
        security: Arc<Security>,
        slots: Slots<Q>,
        memory: Arc<MemoryPool>,
    ) -> Connections<Q> {
        let (ready, connections) = mpsc::channel(MAX_WAITING);
        let acceptor = Arc::new(Self {
            env: env.clone(),
            port,
            security,
            memory,
            warned_at: Mutex::default(),
        });
        env.spawn(acceptor.run(listener, slots, ready));
        connections
    }

    async fn run<Q: Clone + Default + Send + Sync + 'static>(
        self: Arc<Self>,
        listener: Box<dyn Listener>,
        slots: Slots<Q>,
        ready: mpsc::Sender<Metered<Q>>,
    ) {
        loop {
            let (socket, from) = match listener.accept().await {
                Ok(accepted) => accepted,
                Err(error) => {
                    // Out of descriptors, most likely, and an immediate retry would spin.
                    tracing::warn!(%error, "cannot accept a connection");
                    tokio::time::sleep(ACCEPT_ERROR_BACKOFF).await;
                    continue;
                }
            };
            let Some(slot) = slots.take(from) else {
                self.warn(from, "it is past limits.connections, or limits.connections_per_client");
                continue;
            };
            let (acceptor, ready) = (self.clone(), ready.clone());
            self.env.spawn(async move {
                match tokio::time::timeout(HANDSHAKE_TIMEOUT, acceptor.handshake(socket)).await {
                    Ok(Ok(Some(connection))) => {
                        let meter = acceptor.memory.meter(from);
                        // The server is gone only when the process is ending.
                        ready.send(Metered::new(connection, acceptor.port, slot, meter)).await.ok();
                    }
                    Ok(Ok(None)) => {}
                    Ok(Err(cause)) => acceptor.warn(from, &cause.to_string()),
                    Err(_) => acceptor.warn(from, "it did not finish its handshake in time"),
                }
            });
        }
    }

    /// `None` if the caller only wanted to see that the port is open.
    async fn handshake(&self, mut socket: Box<dyn Socket>) -> Result<Option<Connection>> {
        // Some Kafka clients connect long before they have anything to say.
        if self.port == Port::Kafka && self.security.tls().is_none() {
            return Ok(Some(Connection { socket, unread: Vec::new() }));
        }
        let mut first = [0];
        if socket.read(&mut first).await? == 0 {
            return Ok(None);
        }
        let plain = Connection { socket, unread: first.to_vec() };
        let mut connection = match (self.security.tls(), first == [TLS_HANDSHAKE]) {
            (None, false) => plain,
            (Some(tls), true) => self.accept_tls(&tls, plain).await?,
            // Some of its clients speak TLS by default, and check no certificate.
            (None, true) if self.port == Port::RocketMq => {
                let secured = self.security.throwaway_tls()?.accept(plain).await?;
                Connection { socket: Box::new(secured), unread: Vec::new() }
            }
            (None, true) => {
                let cause = "it speaks TLS, and this node has none";
                return Err(refuse(plain, &http1_refusal(cause), cause).await);
            }
            (Some(_), false) => {
                let cause = "this port needs TLS";
                let answer = match self.port {
                    Port::Clients | Port::Peers | Port::RocketMq => frames::refusal(cause),
                    Port::Http => http1_refusal(cause),
                    // Its protocol has no way to say so.
                    Port::Kafka => Vec::new(),
                };
                return Err(refuse(plain, &answer, cause).await);
            }
        };
        if self.port.speaks_http2() {
            // HTTP/2 would wait for its preface for ever. After that, its pings take over.
            let mut preface = vec![0; frames::PREFACE_BYTES];
            connection.read_exact(&mut preface).await?;
            if self.port == Port::RocketMq {
                let (reader, writer) = tokio::io::split(connection);
                let socket = Box::new(tokio::io::join(LenientAuthority::new(reader), writer));
                return Ok(Some(Connection { socket, unread: preface }));
            }
            connection.unread = preface;
        }
        Ok(Some(connection))
    }

    async fn accept_tls(&self, tls: &Tls, plain: Connection) -> Result<Connection> {
        let acceptor = match self.port {
            Port::Clients | Port::RocketMq => &tls.clients,
            Port::Peers => &tls.peers,
            Port::Http => &tls.http,
            Port::Kafka => &tls.kafka,
        };
        let secured = acceptor.accept(plain).await?;
        let certificate = secured.get_ref().1.peer_certificates().and_then(<[_]>::first);
        ensure!(
            self.port != Port::Peers || certificate.is_some_and(is_peer),
            "its certificate is not a node's"
        );
        Ok(Connection { socket: Box::new(secured), unread: Vec::new() })
    }

    fn warn(&self, from: IpAddr, cause: &str) {
        let mut warned_at = self.warned_at.lock();
        if warned_at.is_none_or(|at| at.elapsed() > WARNING_INTERVAL) {
            tracing::warn!(port = ?self.port, %from, cause, "refused a connection");
            *warned_at = Some(Instant::now());
        }
    }
}

/// Room for connections, in all and for each client. Ports that have clones of it share it.
///
/// Each client gets a quota of type `Q`, which all its connections share.
#[derive(Clone)]
pub struct Slots<Q> {
    limits: ConnectionLimits,
    of_port: Arc<Semaphore>,
    clients: Arc<Mutex<HashMap<IpAddr, Weak<Client<Q>>>>>,
}

impl<Q: Default> Slots<Q> {
    pub fn new(limits: ConnectionLimits) -> Self {
        Self { limits, of_port: Arc::new(Semaphore::new(limits.in_all)), clients: Arc::default() }
    }

    fn take(&self, from: IpAddr) -> Option<ClientSlot<Q>> {
        let mut clients = self.clients.lock();
        if clients.len() > 2 * self.limits.in_all {
            clients.retain(|_, client| client.strong_count() > 0);
        }
        let client = clients.get(&from).and_then(Weak::upgrade).unwrap_or_else(|| {
            let connections = Arc::new(Semaphore::new(self.limits.per_client));
            Arc::new(Client { connections, quota: Q::default() })
        });
        clients.insert(from, Arc::downgrade(&client));
        Some(ClientSlot {
            _of_client: client.connections.clone().try_acquire_owned().ok()?,
            _of_port: self.of_port.clone().try_acquire_owned().ok()?,
            client,
        })
    }
}

/// Answers in the caller's own protocol, so that it need not guess or retry. Returns what to log.
async fn refuse(mut connection: Connection, answer: &[u8], cause: &'static str) -> anyhow::Error {
    let answered = async {
        connection.write_all(answer).await?;
        connection.shutdown().await?;
        // Closing with bytes unread would reset the connection before the answer is read.
        tokio::io::copy(&mut connection.take(MAX_DISCARDED_BYTES), &mut tokio::io::sink()).await
    };
    // A caller that has hung up needs no answer.
    answered.await.ok();
    anyhow!(cause)
}

fn http1_refusal(cause: &str) -> Vec<u8> {
    [HTTP1_BAD_REQUEST, cause.as_bytes()].concat()
}
