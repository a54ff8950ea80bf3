//! Accepts one port's connections: within their limits, through TLS, and only if they speak soon.
//!
//! Each handshake runs in a task of its own and has a timeout, so a caller that stays silent holds up
//! nobody. The first byte shows whether the caller speaks TLS. A caller that has that wrong is told so in
//! its own protocol, because a connection that merely closes looks like a node that is down.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::mpsc;

use crate::auth::{Security, Tls, is_peer};
use crate::env::{Env, Instant, Listener, Socket};
use crate::net::connection::Connection;
use crate::net::http2::{authority, goaway, preface};
use crate::net::memory::MemoryPool;
use crate::net::metered::Metered;
use crate::net::port::Port;
use crate::net::slots::Slots;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
const ACCEPT_ERROR_BACKOFF: Duration = Duration::from_millis(100);
const WARNING_INTERVAL: Duration = Duration::from_secs(5);
/// Connections that have finished their handshake, and that the server has yet to take.
const MAX_WAITING: usize = 64;
/// How much is read from a refused caller, so that the caller gets to read the refusal.
const MAX_DISCARDED_BYTES: u64 = 1 << 20;

/// The first byte of a TLS handshake.
const TLS_HANDSHAKE: u8 = 0x16;
const HTTP1_BAD_REQUEST: &[u8] = b"HTTP/1.1 400 Bad Request\r\nconnection: close\r\n\r\n";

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
            let acceptor = self.clone();
            let ready = ready.clone();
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
            return Ok(Some(Connection::new(socket)));
        }
        let mut first = [0];
        if socket.read(&mut first).await? == 0 {
            return Ok(None);
        }
        let plain = Connection::new(socket).starting_with(first.to_vec());
        let caller_speaks_tls = first == [TLS_HANDSHAKE];
        let mut connection = match (self.security.tls(), caller_speaks_tls) {
            (None, false) => plain,
            (Some(tls), true) => self.accept_tls(&tls, plain).await?,
            // Some RocketMQ clients speak TLS by default, and check no certificate.
            (None, true) if self.port == Port::RocketMq => {
                let secured = self.security.throwaway_tls()?.accept(plain).await?;
                Connection::new(Box::new(secured))
            }
            (None, true) => {
                let cause = "it speaks TLS, and this node has none";
                return Err(refuse(plain, &http1_refusal(cause), cause).await);
            }
            (Some(_), false) => {
                let cause = "this port needs TLS";
                let answer = match self.port {
                    Port::Clients | Port::Peers | Port::RocketMq => {
                        goaway::inadequate_security(cause)
                    }
                    Port::Http => http1_refusal(cause),
                    // Kafka's protocol has no way to say so.
                    Port::Kafka => Vec::new(),
                };
                return Err(refuse(plain, &answer, cause).await);
            }
        };
        if self.port.speaks_http2() {
            let preface = preface::read(&mut connection).await?;
            if self.port == Port::RocketMq {
                connection = Connection::new(Box::new(authority::lenient(connection)));
            }
            connection = connection.starting_with(preface);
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
        let (_, session) = secured.get_ref();
        let certificate = session.peer_certificates().and_then(<[_]>::first);
        ensure!(
            self.port != Port::Peers || certificate.is_some_and(is_peer),
            "its certificate is not a node's"
        );
        Ok(Connection::new(Box::new(secured)))
    }

    fn warn(&self, from: IpAddr, cause: &str) {
        let mut warned_at = self.warned_at.lock();
        if warned_at.is_none_or(|at| at.elapsed() > WARNING_INTERVAL) {
            tracing::warn!(port = ?self.port, %from, cause, "refused a connection");
            *warned_at = Some(Instant::now());
        }
    }
}

/// Answers in the caller's own protocol, so that the caller need not guess or retry.
/// Returns what to log.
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
