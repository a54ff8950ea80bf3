//! HTTP/1.1 connections, with or without TLS, that are kept between requests.
//!
//! A request owns its connection until the whole answer has come. So dropping the request closes the
//! socket at once, even in the middle of an upload.

use std::collections::HashMap;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::HOST;
use http::uri::{Authority, Scheme};
use http::{HeaderValue, Response, Uri};
use http_body_util::{BodyExt, Limited};
use hyper::client::conn::http1::{self, SendRequest};
use hyper_util::rt::TokioIo;
use object_store::client::{HttpRequest, HttpRequestBody};
use parking_lot::Mutex;
use raftlog_client::net;
use tokio::time::{Instant, timeout};
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::pki_types::ServerName;
use tokio_rustls::rustls::{ClientConfig, RootCertStore};
use tokio_util::task::AbortOnDropHandle;

use crate::env::Socket;
use crate::env::bucket::Variables;
use crate::env::bucket::s3::failure::Cause;

/// For one of a host's addresses. It lets a lost SYN be sent again, which happens after a second.
const ADDRESS_TIMEOUT: Duration = Duration::from_millis(1200);
/// For all of a host's addresses together.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// Amazon closes a connection that has been idle for about 20 s.
const MAX_IDLE_TIME: Duration = Duration::from_secs(15);
const MAX_IDLE_CONNECTIONS: usize = 64;
/// Far above any object of the archive. It bounds what a server that is not S3 can make a node hold.
const MAX_ANSWER_BYTES: usize = 256 << 20;

/// The authorities in `SSL_CERT_FILE`, or else the machine's. A machine with none, such as the project's
/// own image, gets Mozilla's. Blocks.
pub(super) fn authorities(variables: Variables) -> Result<RootCertStore, String> {
    let file = variables("SSL_CERT_FILE").filter(|file| !file.is_empty());
    let found = match &file {
        Some(file) => rustls_native_certs::load_certs_from_paths(Some(Path::new(file)), None),
        None => rustls_native_certs::load_native_certs(),
    };
    for error in &found.errors {
        tracing::warn!("cannot read an authority for the bucket's TLS: {error}");
    }
    let mut authorities = RootCertStore::empty();
    authorities.add_parsable_certificates(found.certs);
    if authorities.is_empty() {
        if let Some(file) = file {
            return Err(format!("no certificate can be read from {file}: fix SSL_CERT_FILE"));
        }
        authorities.extend(webpki_roots::TLS_SERVER_ROOTS.iter().cloned());
    }
    Ok(authorities)
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Origin {
    has_tls: bool,
    authority: Authority,
}

struct Connection {
    requests: SendRequest<HttpRequestBody>,
    last_used: Instant,
    /// The task that has the socket. Its errors reach the request.
    _driver: AbortOnDropHandle<hyper::Result<()>>,
}

pub(super) struct Pool {
    tls: TlsConnector,
    idle: Mutex<HashMap<Origin, Vec<Connection>>>,
}

impl Pool {
    pub(super) fn new(authorities: RootCertStore) -> Self {
        #[expect(deprecated, reason = "ring is the provider of the node's own ports")]
        let provider = Arc::new(tokio_rustls::rustls::crypto::ring::default_provider());
        let config = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .expect("ring has the default versions")
            .with_root_certificates(authorities)
            .with_no_client_auth();
        Self { tls: Arc::new(config).into(), idle: Mutex::default() }
    }

    /// Sends one request, and reads its whole answer.
    pub(super) async fn send(&self, mut request: HttpRequest) -> Result<Response<Bytes>, Cause> {
        let uri = std::mem::take(request.uri_mut());
        let authority = uri.authority().ok_or(Cause::BadAddress)?.clone();
        let host = HeaderValue::from_str(authority.as_str()).map_err(|_| Cause::BadAddress)?;
        request.headers_mut().entry(HOST).or_insert(host);
        *request.uri_mut() = uri.path_and_query().cloned().map(Uri::from).unwrap_or_default();

        let origin = Origin { has_tls: uri.scheme() != Some(&Scheme::HTTP), authority };
        let mut connection = match self.take_idle(&origin) {
            Some(connection) => connection,
            None => self.connect(&origin).await?,
        };
        let (head, body) = connection.requests.send_request(request).await?.into_parts();
        let body = Limited::new(body, MAX_ANSWER_BYTES).collect().await.map_err(Cause::Broken)?;
        // A refusal may come in the middle of an upload, whose rest must not be sent.
        if head.status.is_success() {
            self.keep(origin, connection);
        }
        Ok(Response::from_parts(head, body.to_bytes()))
    }

    fn take_idle(&self, origin: &Origin) -> Option<Connection> {
        let mut idle = self.idle.lock();
        let connections = idle.get_mut(origin)?;
        connections.retain(|idle| idle.last_used.elapsed() < MAX_IDLE_TIME);
        connections.retain(|idle| !idle.requests.is_closed());
        let newest = connections.iter().rposition(|idle| idle.requests.is_ready())?;
        Some(connections.remove(newest))
    }

    fn keep(&self, origin: Origin, connection: Connection) {
        let mut idle = self.idle.lock();
        let connections = idle.entry(origin).or_default();
        if connections.len() < MAX_IDLE_CONNECTIONS {
            connections.push(Connection { last_used: Instant::now(), ..connection });
        }
    }

    async fn connect(&self, origin: &Origin) -> Result<Connection, Cause> {
        let host = origin.authority.host().trim_matches(['[', ']']);
        let port = origin.authority.port_u16().unwrap_or(if origin.has_tls { 443 } else { 80 });
        let addresses = tokio::net::lookup_host((host, port)).await.map_err(Cause::Lookup)?;
        let connected = timeout(CONNECT_TIMEOUT, net::connect(addresses, ADDRESS_TIMEOUT)).await;
        let stream = connected.map_err(io::Error::from).flatten().map_err(Cause::Connect)?;
        let socket: Box<dyn Socket> = if origin.has_tls {
            let name = ServerName::try_from(host.to_owned()).map_err(|_| Cause::BadAddress)?;
            Box::new(self.tls.connect(name, stream).await.map_err(Cause::Handshake)?)
        } else {
            Box::new(stream)
        };
        let (requests, driver) = http1::handshake(TokioIo::new(socket)).await?;
        let _driver = AbortOnDropHandle::new(tokio::spawn(driver));
        Ok(Connection { requests, last_used: Instant::now(), _driver })
    }
}
