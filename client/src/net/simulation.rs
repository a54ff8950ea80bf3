//! Lets a simulation put its own network under the clients of its thread.

use std::cell::Cell;
use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::io::{AsyncRead, AsyncWrite};

pub trait Socket: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Socket for T {}

pub type Connector = fn(SocketAddr, Duration) -> BoxFuture<'static, io::Result<Box<dyn Socket>>>;

thread_local! {
    pub static CONNECTOR: Cell<Option<Connector>> = const { Cell::new(None) };
}

pub(crate) async fn connect(
    mut addresses: impl Iterator<Item = SocketAddr>,
    timeout: Duration,
) -> io::Result<Box<dyn Socket>> {
    match CONNECTOR.get() {
        Some(connect) => connect(addresses.next().ok_or(io::ErrorKind::NotFound)?, timeout).await,
        None => Ok(Box::new(super::connect(addresses, timeout).await?)),
    }
}
