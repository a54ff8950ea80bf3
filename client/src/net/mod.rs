//! Sockets for links that may be slow. The node shares this code. It is no part of this crate's
//! interface, and may change in any release.
//!
//! The rule throughout is that only a lack of progress is a failure. No transfer is ended for
//! taking long while it keeps up the slowest supported rate.
#![allow(missing_docs)]

#[cfg(feature = "unstable-simulation")]
pub mod simulation;
mod stall;
mod traffic;

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

pub use stall::{NO_PING_TIMEOUT, StallGuard};
use tokio::net::TcpStream;
pub use traffic::Traffic;

/// The payload that a link of 0.5 Mbit/s carries, with a margin.
const SLOWEST_BYTES_PER_SECOND: f64 = 50_000.0;
/// The kernel would otherwise queue megabytes for a slow reader. Pings would wait behind them, and
/// the writer would see no progress for a long time.
#[cfg(target_os = "linux")]
const MAX_UNSENT_BYTES: u32 = 128 << 10;

/// How long so many bytes may take on the slowest supported link.
pub fn transfer_time(bytes: usize) -> Duration {
    Duration::from_secs_f64(bytes as f64 / SLOWEST_BYTES_PER_SECOND)
}

/// Connects to the first of a host's addresses that answers within `timeout`.
pub async fn connect(
    addresses: impl Iterator<Item = SocketAddr>,
    timeout: Duration,
) -> io::Result<TcpStream> {
    let mut failure = io::Error::new(io::ErrorKind::NotFound, "the host has no address");
    for address in addresses {
        match tokio::time::timeout(timeout, TcpStream::connect(address)).await {
            Ok(Ok(stream)) => return configured(stream),
            Ok(Err(error)) => failure = error,
            Err(_) => failure = io::Error::new(io::ErrorKind::TimedOut, "the host does not answer"),
        }
    }
    Err(failure)
}

pub fn configured(stream: TcpStream) -> io::Result<TcpStream> {
    // With Nagle's algorithm, the end of each message would wait for the other side's delayed ACK.
    stream.set_nodelay(true)?;
    #[cfg(target_os = "linux")]
    socket2::SockRef::from(&stream).set_tcp_notsent_lowat(MAX_UNSENT_BYTES)?;
    Ok(stream)
}
