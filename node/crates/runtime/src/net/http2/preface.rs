//! Reads a client's preface ahead of the library, which would wait for it for ever.
//!
//! The listener does this within the timeout of its handshake, and then replays the bytes to `h2`, which
//! checks them. From then on, HTTP/2's pings find a client that has gone.

use std::io;

use tokio::io::{AsyncRead, AsyncReadExt};

use crate::net::http2::frames::PREFACE_BYTES;

/// Takes no byte beyond the preface, so the socket is left at the start of a frame.
pub async fn read(socket: &mut (impl AsyncRead + Unpin)) -> io::Result<Vec<u8>> {
    let mut preface = vec![0; PREFACE_BYTES];
    socket.read_exact(&mut preface).await?;
    Ok(preface)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use tokio::io::{AsyncWriteExt, duplex};
    use tokio::time::timeout;

    use super::*;
    use crate::net::connection::Connection;
    use crate::net::http2::testing::{LAST, WIDE_BYTES, accept_call, begin_call, chunks_of};

    #[tokio::test(start_paused = true)]
    async fn h2_alone_waits_for_ever_for_the_rest_of_a_preface() {
        let (mut client, server) = duplex(WIDE_BYTES);
        client.write_all(b"PRI").await.unwrap();
        let day = Duration::from_secs(24 * 3600);
        assert!(timeout(day, h2::server::handshake(server)).await.is_err());
    }

    #[tokio::test]
    async fn h2_takes_a_preface_that_is_replayed_to_it() {
        let (client, mut server) = duplex(WIDE_BYTES);
        let (_response, mut upload) = begin_call(client).await;
        upload.send_data("one".into(), LAST).unwrap();

        let preface = read(&mut server).await.unwrap();
        assert_eq!(preface, b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n");
        let replaying = Connection::new(Box::new(server)).starting_with(preface);
        let (body, _responder) = accept_call(replaying).await;
        assert_eq!(chunks_of(body).await, ["one"]);
    }
}
