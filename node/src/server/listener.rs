//! Accepts one port's connections: within their limits, through TLS, and only if they speak soon.
//!
//! A *client* is an IP address. No client can take all of a node's connections, calls or memory.

use std::collections::HashMap;
use std::io;
use std::net::IpAddr;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, mpsc};

use super::connection::{Connection, Io};
use crate::api::ClientQuota;
use crate::auth::{Security, is_peer};
use crate::config::Connections;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
const ACCEPT_ERROR_BACKOFF: Duration = Duration::from_millis(100);
const WARNING_INTERVAL: Duration = Duration::from_secs(5);
const HTTP2_PREFACE_BYTES: usize = 24;
/// The first byte of a TLS handshake.
const CLIENT_HELLO: u8 = 0x16;
const NEEDS_TLS: &str = "this port needs TLS";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Port {
    Clients,
    Peers,
    Http,
}

/// A stream, and what has been read from it too early.
type Greeted = (Box<dyn Io>, Vec<u8>);

pub struct Acceptor {
    port: Port,
    security: Arc<Security>,
    limits: Connections,
    complained_at: Mutex<Option<Instant>>,
}

/// One client's share of a port.
struct ClientSlots {
    connections: Arc<Semaphore>,
    visitor: ClientQuota,
}

impl Acceptor {
    pub fn open(
        port: Port,
        listener: TcpListener,
        security: Arc<Security>,
        limits: Connections,
    ) -> mpsc::Receiver<io::Result<Connection>> {
        let (ready, connections) = mpsc::channel(64);
        tokio::spawn(
            Arc::new(Self { port, security, limits, complained_at: Mutex::default() })
                .run(listener, ready),
        );
        connections
    }

    async fn run(
        self: Arc<Self>,
        listener: TcpListener,
        ready: mpsc::Sender<io::Result<Connection>>,
    ) {
        let (room, mut guests) = (
            Arc::new(Semaphore::new(self.limits.in_all)),
            HashMap::<IpAddr, Weak<ClientSlots>>::new(),
        );
        loop {
            let (stream, from) = match listener.accept().await {
                Ok((stream, from)) => (stream, from.ip()),
                Err(error) => {
                    // Out of descriptors, most likely, and an immediate retry would spin.
                    tracing::warn!(%error, "cannot accept a connection");
                    tokio::time::sleep(ACCEPT_ERROR_BACKOFF).await;
                    continue;
                }
            };
            if guests.len() > 2 * self.limits.in_all {
                guests.retain(|_, guest| guest.strong_count() > 0);
            }
            let guest = guests.get(&from).and_then(Weak::upgrade).unwrap_or_else(|| {
                let connections = Arc::new(Semaphore::new(self.limits.per_client));
                Arc::new(ClientSlots { connections, visitor: ClientQuota::default() })
            });
            guests.insert(from, Arc::downgrade(&guest));
            let (Ok(own), Ok(any)) =
                (guest.connections.clone().try_acquire_owned(), room.clone().try_acquire_owned())
            else {
                self.complain(
                    from,
                    "it is past limits.connections, or limits.connections_per_client",
                );
                continue;
            };
            let (door, ready) = (self.clone(), ready.clone());
            tokio::spawn(async move {
                match tokio::time::timeout(HANDSHAKE_TIMEOUT, door.greet(stream)).await {
                    Ok(Ok(Some((io, unread)))) => {
                        let (visitor, _held) = (guest.visitor.clone(), Box::new((guest, own, any)));
                        // The server is gone only when the process is ending.
                        ready.send(Ok(Connection { io, unread, visitor, _held })).await.ok();
                    }
                    Ok(Ok(None)) => {}
                    Ok(Err(cause)) => door.complain(from, &cause.to_string()),
                    Err(_) => door.complain(from, "it did not finish its handshake in time"),
                }
            });
        }
    }

    /// `None` if the caller only wanted to see that the port is open.
    async fn greet(&self, stream: TcpStream) -> Result<Option<Greeted>> {
        // Without it a call takes 44 ms.
        stream.set_nodelay(true)?;
        let mut first = [0];
        if stream.peek(&mut first).await? == 0 {
            return Ok(None);
        }
        let mut io: Box<dyn Io> = match (self.security.tls(), first == [CLIENT_HELLO]) {
            (None, false) => Box::new(stream),
            (None, true) => {
                return self.turn_away(stream, "it speaks TLS, and this node has none").await;
            }
            (Some(_), false) => return self.turn_away(stream, NEEDS_TLS).await,
            (Some(tls), true) => {
                let acceptor = match self.port {
                    Port::Clients => &tls.clients,
                    Port::Peers => &tls.peers,
                    Port::Http => &tls.http,
                };
                let stream = acceptor.accept(stream).await?;
                let certificate = stream.get_ref().1.peer_certificates().and_then(<[_]>::first);
                ensure!(
                    self.port != Port::Peers || certificate.is_some_and(is_peer),
                    "its certificate is not a node's"
                );
                Box::new(stream)
            }
        };
        if self.port == Port::Http {
            return Ok(Some((io, Vec::new())));
        }
        // HTTP/2 would wait for its preface for ever. After that, its pings take over.
        let mut preface = vec![0; HTTP2_PREFACE_BYTES];
        io.read_exact(&mut preface).await?;
        Ok(Some((io, preface)))
    }

    /// Says why in the caller's own protocol, so that it need not guess or retry.
    async fn turn_away(
        &self,
        mut stream: TcpStream,
        cause: &'static str,
    ) -> Result<Option<Greeted>> {
        // An empty SETTINGS frame, and a GOAWAY with the code INADEQUATE_SECURITY.
        let frames = [
            0,
            0,
            0,
            4,
            0,
            0,
            0,
            0,
            0,
            0,
            0,
            8 + cause.len() as u8,
            7,
            0,
            0,
            0,
            0,
            0,
            0,
            0,
            0,
            0,
            0,
            0,
            0,
            12,
        ];
        let http = b"HTTP/1.1 400 Bad Request\r\nconnection: close\r\n\r\n";
        let start = if self.port == Port::Http || cause != NEEDS_TLS { &http[..] } else { &frames };
        stream.write_all(&[start, cause.as_bytes()].concat()).await?;
        stream.shutdown().await?;
        // Closing with bytes unread would reset the connection before the answer is read.
        tokio::io::copy(&mut stream.take(1 << 20), &mut tokio::io::sink()).await.ok();
        bail!(cause)
    }

    fn complain(&self, from: IpAddr, cause: &str) {
        let mut last = self.complained_at.lock();
        if last.is_none_or(|at| at.elapsed() > WARNING_INTERVAL) {
            tracing::warn!(port = ?self.port, %from, cause, "refused a connection");
            *last = Some(Instant::now());
        }
    }
}
