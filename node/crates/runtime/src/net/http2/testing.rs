//! Runs the real `h2` over sockets in memory.

use std::net::Ipv4Addr;
use std::sync::Arc;

use bytes::Bytes;
use h2::client::ResponseFuture;
use h2::server::SendResponse;
use h2::{RecvStream, SendStream};
use http::Request;

use crate::config::ConnectionLimits;
use crate::env::Socket;
use crate::net::connection::Connection;
use crate::net::memory::MemoryPool;
use crate::net::metered::Metered;
use crate::net::port::Port;
use crate::net::slots::Slots;

/// More than any test sends, so that flow control plays no part.
pub const WIDE_BYTES: usize = 1 << 26;
/// The argument `end_of_stream` of `h2`.
pub const MORE_FOLLOWS: bool = false;
pub const LAST: bool = true;

/// The socket as the server on the client port gets it.
pub fn metered(socket: impl Socket + 'static, pool: &Arc<MemoryPool>) -> Metered<()> {
    let from = Ipv4Addr::LOCALHOST.into();
    let slot = Slots::new(ConnectionLimits { in_all: 1, per_client: 1 }).take(from).unwrap();
    Metered::new(Connection::new(Box::new(socket)), Port::Clients, slot, pool.meter(from))
}

/// Starts an `h2` client, and has it begin one call.
pub async fn begin_call(socket: impl Socket + 'static) -> (ResponseFuture, SendStream<Bytes>) {
    let (mut client, connection) = h2::client::handshake(socket).await.unwrap();
    let request = Request::post("http://node/").body(()).unwrap();
    let call = client.send_request(request, MORE_FOLLOWS).unwrap();
    tokio::spawn(connection);
    call
}

/// Starts an `h2` server, and returns the first call that it accepts.
pub async fn accept_call(socket: impl Socket + 'static) -> (RecvStream, SendResponse<Bytes>) {
    let mut builder = h2::server::Builder::new();
    builder.max_frame_size(1 << 20);
    builder.initial_window_size(WIDE_BYTES as u32);
    builder.initial_connection_window_size(WIDE_BYTES as u32);
    let mut server = builder.handshake(socket).await.unwrap();
    let (request, responder) = server.accept().await.unwrap().unwrap();
    tokio::spawn(async move { while let Some(Ok(_)) = server.accept().await {} });
    (request.into_body(), responder)
}

/// The chunks of a body, up to its end.
pub async fn chunks_of(mut body: RecvStream) -> Vec<Bytes> {
    let mut chunks = Vec::new();
    while let Some(chunk) = body.data().await {
        chunks.push(chunk.unwrap());
    }
    chunks
}
