//! Tells a gRPC client without TLS that the port needs TLS.
//!
//! Such a connection is never handed to `h2`, so the two frames are written here. gRPC libraries turn the code
//! into `PERMISSION_DENIED`, which they do not retry.

use crate::net::http2::frames::{GOAWAY, SETTINGS, frame};

const INADEQUATE_SECURITY: u32 = 0xc;
/// A GOAWAY names the last stream that the server has acted on.
const NO_STREAM: u32 = 0;

/// The empty SETTINGS frame with which a server must begin, and then a GOAWAY.
pub fn inadequate_security(cause: &str) -> Vec<u8> {
    let payload = [&NO_STREAM.to_be_bytes(), &INADEQUATE_SECURITY.to_be_bytes(), cause.as_bytes()];
    [frame(SETTINGS, &[]), frame(GOAWAY, &payload.concat())].concat()
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncWriteExt, duplex};

    use super::*;
    use crate::net::http2::testing::{WIDE_BYTES, begin_call};

    #[tokio::test]
    async fn the_call_of_an_h2_client_fails_with_the_cause() {
        let (client, mut server) = duplex(WIDE_BYTES);
        let (response, _upload) = begin_call(client).await;
        server.write_all(&inadequate_security("this port needs TLS")).await.unwrap();
        server.shutdown().await.unwrap();

        let error = response.await.unwrap_err();
        assert!(error.is_go_away() && error.is_remote(), "{error}");
        assert_eq!(error.reason(), Some(h2::Reason::INADEQUATE_SECURITY));
        assert!(error.to_string().contains("this port needs TLS"), "{error}");
    }
}
