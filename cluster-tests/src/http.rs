//! Just enough HTTP to read a node's pages.

use std::path::Path;
use std::sync::Arc;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_rustls::rustls::pki_types::CertificateDer;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::{ClientConfig, RootCertStore};

use crate::TEST_TIMEOUT;

/// Asks for a page, and returns the whole answer, with its status line and headers.
pub async fn get(stream: impl AsyncRead + AsyncWrite + Unpin, path: &str) -> String {
    exchange(stream, format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).await
}

/// Sends any request, and returns the whole answer.
pub async fn exchange(mut stream: impl AsyncRead + AsyncWrite + Unpin, request: &[u8]) -> String {
    stream.write_all(request).await.unwrap();
    let mut answer = String::new();
    tokio::time::timeout(TEST_TIMEOUT, stream.read_to_string(&mut answer)).await.unwrap().unwrap();
    answer
}

/// Begins TLS on a connection, and trusts only the certificate in the file `authority`.
pub async fn secure(stream: TcpStream, authority: &Path) -> TlsStream<TcpStream> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(CertificateDer::pem_file_iter(authority).unwrap().flatten());
    #[expect(deprecated, reason = "ring is the provider that the node itself uses")]
    let provider = Arc::new(tokio_rustls::rustls::crypto::ring::default_provider());
    let config = ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_root_certificates(roots)
        .with_no_client_auth();
    let host = stream.peer_addr().unwrap().ip().into();
    TlsConnector::from(Arc::new(config)).connect(host, stream).await.unwrap()
}
