//! Loads a certificate with its key, and refuses one that callers would refuse, for the true reason.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use tokio_rustls::rustls::client::verify_server_name;
use tokio_rustls::rustls::crypto::CryptoProvider;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use tokio_rustls::rustls::server::ParsedCertificate;
use tokio_rustls::rustls::sign::{CertifiedKey, SingleCertAndKey};
use x509_parser::certificate::X509Certificate;
use x509_parser::extensions::GeneralName;
use x509_parser::oid_registry::{OID_PKCS1_MD5WITHRSAENC, OID_PKCS1_SHA1WITHRSA};

use crate::config::sources::read_text;

/// The DNS name that makes a certificate a node's. It is in a domain that nobody can register.
pub const PEER_NAME: &str = "peer.raftlog.invalid";
pub const ADVICE: &str = "`raftlog certs` makes a fit one";
const ECDSA_WITH_SHA1: &str = "1.2.840.10045.4.1";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Use {
    /// Shown to clients.
    Server,
    /// Shown to other nodes, both when this node calls and when it answers.
    Peer,
}

/// A certificate, with the certificates that issued it and its private key.
pub struct Credential {
    pub chain: Vec<CertificateDer<'static>>,
    pub signer: Arc<SingleCertAndKey>,
    /// In seconds since the Unix epoch.
    pub expires_at: i64,
}

impl Credential {
    /// Blocks.
    pub fn load(cert: &Path, key: &Path, used_as: Use, provider: &CryptoProvider) -> Result<Self> {
        let chain = certificates(cert)?;
        let unfit = |problem| anyhow!("{} is unfit: {problem}; {ADVICE}", cert.display());
        let (_, leaf) = x509_parser::parse_x509_certificate(&chain[0])
            .map_err(|_| unfit(anyhow!("it is not X.509")))?;
        let expires_at = leaf.validity().not_after.timestamp();
        // Reported only after the key has loaded, so a key that cannot be used is named first.
        let fitness = check_fitness(&leaf, used_as);

        let signing_key = provider.key_provider.load_private_key(private_key(key)?).map_err(|_| {
            anyhow!(
                "{} is of a kind or size that cannot be used: take ECDSA on P-256 or P-384, Ed25519, or RSA of 2048 to 4096 bits",
                key.display()
            )
        })?;
        let certified = CertifiedKey::new(chain.clone(), signing_key);
        fitness.map_err(unfit)?;
        if let Some(problem) = problem_for_most_clients(&leaf).filter(|_| used_as == Use::Server) {
            tracing::warn!("most clients will refuse {}: {problem}; {ADVICE}", cert.display());
        }
        ensure!(
            certified.keys_match().is_ok(),
            "{} cannot be the key of {}: give the key that it was issued for, and put the node's own certificate first in its file",
            key.display(),
            cert.display()
        );
        Ok(Self { chain, signer: Arc::new(certified.into()), expires_at })
    }
}

pub fn is_peer(certificate: &CertificateDer<'_>) -> bool {
    let parsed = ParsedCertificate::try_from(certificate).ok();
    let name = ServerName::try_from(PEER_NAME).ok();
    parsed.zip(name).is_some_and(|(parsed, name)| verify_server_name(&parsed, &name).is_ok())
}

fn check_fitness(certificate: &X509Certificate<'_>, used_as: Use) -> Result<()> {
    let validity = certificate.validity();
    let now = UnixTime::now().as_secs() as i64;
    if now > validity.not_after.timestamp() {
        bail!("it expired on {}", validity.not_after);
    } else if now < validity.not_before.timestamp() {
        bail!("it is not valid before {}, so check this host's clock", validity.not_before);
    }
    ensure!(
        certificate.subject_alternative_name()?.is_some(),
        "it names no host, for it has no subjectAltName"
    );
    let signature = certificate.signature_algorithm.oid();
    ensure!(
        ![OID_PKCS1_SHA1WITHRSA, OID_PKCS1_MD5WITHRSAENC].contains(signature)
            && signature.to_id_string() != ECDSA_WITH_SHA1,
        "it is signed with SHA-1 or MD5"
    );
    if let Some(usage) = certificate.extended_key_usage()? {
        ensure!(usage.value.server_auth, "its extended key usage lacks serverAuth");
        ensure!(
            usage.value.client_auth || used_as == Use::Server,
            "its extended key usage lacks clientAuth, which calls to other nodes need"
        );
    }
    Ok(())
}

/// Such a problem only earns a warning, since a client that pins the certificate or overrides the name
/// can still connect.
fn problem_for_most_clients(certificate: &X509Certificate<'_>) -> Option<&'static str> {
    let names = certificate.subject_alternative_name().ok()??;
    if certificate.is_ca() {
        Some("it is an authority's (CA:TRUE), and not a server's")
    } else if names.value.general_names == [GeneralName::DNSName(PEER_NAME)] {
        Some("it names no host that they could call")
    } else {
        None
    }
}

pub fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let pem = read_text(path).with_context(|| format!("cannot read {}", path.display()))?;
    // Files that were joined have a byte order mark at the start of each.
    let pem = pem.replace('\u{feff}', "");
    let found = CertificateDer::pem_slice_iter(pem.as_bytes()).collect::<Result<Vec<_>, _>>().ok();
    found.filter(|found| !found.is_empty()).with_context(|| {
        format!(
            "{} holds no certificate in PEM: `openssl x509` converts other forms",
            path.display()
        )
    })
}

fn private_key(path: &Path) -> Result<PrivateKeyDer<'static>> {
    // The library's own error may quote the file.
    PrivateKeyDer::from_pem_slice(super::read_secret(path)?.as_bytes()).map_err(|_| {
        anyhow!("{} holds no unencrypted private key in PEM: `openssl pkey` removes a passphrase, and converts other forms", path.display())
    })
}
