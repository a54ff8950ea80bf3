//! The TLS settings of the three ports, and of calls to other nodes.
//!
//! Between nodes, both ends must show a certificate from the CA that is valid for [`PEER_NAME`]. So
//! any other certificate from the same CA, such as a client's, does not pass. Nor does a node need a
//! new one when it moves: which node it is, each call says for itself.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use tokio_rustls::rustls::client::verify_server_name;
use tokio_rustls::rustls::crypto::ring;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use tokio_rustls::rustls::server::{ParsedCertificate, WebPkiClientVerifier};
use tokio_rustls::rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use crate::config::Secrets;

/// In a domain that nobody can register.
pub const PEER_NAME: &str = "peer.raftlog.invalid";

pub struct Tls {
    pub clients: TlsAcceptor,
    pub http: TlsAcceptor,
    /// It checks the chain. The name is left to [`is_peer`].
    pub peers: TlsAcceptor,
    pub dialer: TlsConnector,
    /// When the first of this node's certificates expires, in seconds since the Unix epoch.
    pub expires_at: i64,
}

pub fn is_peer(certificate: &CertificateDer<'_>) -> bool {
    let parsed =
        ParsedCertificate::try_from(certificate).ok().zip(ServerName::try_from(PEER_NAME).ok());
    parsed.is_some_and(|(certificate, name)| verify_server_name(&certificate, &name).is_ok())
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let pem = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    let found = CertificateDer::pem_slice_iter(&pem).collect::<Result<Vec<_>, _>>().ok();
    found
        .filter(|found| !found.is_empty())
        .with_context(|| format!("{} holds no certificate in PEM", path.display()))
}

fn expiry(path: &Path) -> Result<i64> {
    Ok(x509_parser::parse_x509_certificate(&certificates(path)?[0])?
        .1
        .validity()
        .not_after
        .timestamp())
}

fn private_key(path: &Path) -> Result<PrivateKeyDer<'static>> {
    // The library's own error may quote the file.
    PrivateKeyDer::from_pem_slice(&super::read_secret(path)?)
        .map_err(|_| anyhow!("{} holds no unencrypted private key in PEM", path.display()))
}

impl Tls {
    /// Blocks.
    pub(super) fn load(secrets: &Secrets) -> Result<Option<Self>> {
        let Secrets { ca: Some(ca), cert: Some(cert), key: Some(key), .. } = secrets else {
            return Ok(None);
        };
        let (peer_cert, peer_key) =
            (secrets.peer_cert.as_ref().unwrap_or(cert), secrets.peer_key.as_ref().unwrap_or(key));
        let mismatch = |key: &Path, cert: &Path| {
            format!("{} cannot be the key of {}", key.display(), cert.display())
        };

        let mut roots = RootCertStore::empty();
        for authority in certificates(ca)? {
            roots
                .add(authority)
                .with_context(|| format!("{} is not a CA's certificate", ca.display()))?;
        }
        #[expect(
            deprecated,
            reason = "ring has no post-quantum key exchange, but is small and quick to build"
        )]
        let provider = Arc::new(ring::default_provider());
        let server = || {
            ServerConfig::builder_with_provider(provider.clone())
                .with_safe_default_protocol_versions()
        };
        let client = ClientConfig::builder_with_provider(provider.clone())
            .with_safe_default_protocol_versions()?;
        let verifier =
            WebPkiClientVerifier::builder_with_provider(roots.clone().into(), provider.clone())
                .build()?;
        let (chain, own_key) = (certificates(peer_cert)?, private_key(peer_key)?);
        let unfit = || format!("the other nodes would refuse {}", peer_cert.display());
        verifier.verify_client_cert(&chain[0], &chain[1..], UnixTime::now()).with_context(unfit)?;
        ensure!(is_peer(&chain[0]), "{}: it lacks the DNS name {PEER_NAME}", unfit());

        let peers = server()?.with_client_cert_verifier(verifier);
        let peers = peers
            .with_single_cert(chain.clone(), own_key.clone_key())
            .with_context(|| mismatch(peer_key, peer_cert))?;
        let mut dialer =
            client.with_root_certificates(roots).with_client_auth_cert(chain, own_key)?;
        dialer.alpn_protocols = vec![b"h2".into()];
        let public = server()?.with_no_client_auth();
        let public = public
            .with_single_cert(certificates(cert)?, private_key(key)?)
            .with_context(|| mismatch(key, cert))?;
        let speaking = |protocol: &[u8], mut config: ServerConfig| {
            config.alpn_protocols = vec![protocol.into()];
            TlsAcceptor::from(Arc::new(config))
        };
        Ok(Some(Self {
            clients: speaking(b"h2", public.clone()),
            http: speaking(b"http/1.1", public),
            peers: speaking(b"h2", peers),
            dialer: Arc::new(dialer).into(),
            expires_at: expiry(cert)?.min(expiry(peer_cert)?),
        }))
    }
}
