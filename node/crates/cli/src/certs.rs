//! `raftlog certs`: a certificate authority, the nodes' certificates, and a first token.
//!
//! A second run keeps the authority and the tokens, and so adds or renews nodes.

use std::collections::BTreeMap;
use std::fs::{DirBuilder, Permissions};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use clap::Args;
use raftlog_runtime::auth::PEER_NAME;
use raftlog_runtime::config::sources::read_text;
use raftlog_runtime::config::values;
use rcgen::ExtendedKeyUsagePurpose::{ClientAuth, ServerAuth};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, ServerName};

use crate::output::say;

const DAY: Duration = Duration::from_secs(24 * 3600);
const CA_DAYS: u32 = 3650;
const PUBLIC: u32 = 0o644;
const PRIVATE: u32 = 0o600;

#[derive(Args)]
pub struct Options {
    /// Where to put the files
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// For how long a node's certificate is valid
    #[arg(long, default_value_t = 730, value_parser = clap::value_parser!(u32).range(1..=CA_DAYS.into()))]
    days: u32,
    /// Each node, with the names or IP addresses by which clients reach it. Loopback is added
    #[arg(required = true, value_name = "NAME=HOST,...", value_parser = node)]
    nodes: Vec<(String, Vec<String>)>,
}

fn node(text: &str) -> Result<(String, Vec<String>), String> {
    let (name, hosts) = text.split_once('=').ok_or("write NAME=HOST, such as n1=10.0.0.1")?;
    if name == "ca" || name.contains('/') {
        return Err("the name becomes a file's, so it cannot be ca or hold a slash".into());
    }
    let host = |host: &str| {
        let host = host.trim().trim_matches(['[', ']']);
        let checked = ServerName::try_from(host.strip_prefix("*.").unwrap_or(host));
        checked.map(|_| host.to_owned()).map_err(|_| {
            format!("{host:?} is not a host name or an IP address: leave out any port")
        })
    };
    Ok((values::node_name(name)?, hosts.split(',').map(host).collect::<Result<_, _>>()?))
}

pub fn run(Options { out, days, nodes }: Options) -> Result<()> {
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(&out)
        .with_context(|| format!("cannot create {}", out.display()))?;
    let authority = authority(&out)?;
    let mut hosts_by_name = BTreeMap::<String, Vec<String>>::new();
    for (name, hosts) in nodes {
        hosts_by_name.entry(name).or_default().extend(hosts);
    }
    for (name, mut hosts) in hosts_by_name {
        say!("{name}.pem and {name}.key are for {}, for {days} days", hosts.join(", "));
        hosts.extend(["localhost", "127.0.0.1", "::1", PEER_NAME].map(String::from));
        let mut params = params(&name, hosts, days)?;
        let key = KeyPair::generate()?;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ServerAuth, ClientAuth];
        params.use_authority_key_identifier_extension = true;
        write(&out, &format!("{name}.key"), &key.serialize_pem(), PRIVATE)?;
        write(&out, &format!("{name}.pem"), &params.signed_by(&key, &authority)?.pem(), PUBLIC)?;
    }
    if !out.join("tokens.toml").exists() {
        write_first_token(&out)?;
    }
    say!(
        "Give each node its two files, ca.pem and tokens.toml. Keep {} away from them.",
        out.join("ca.key").display()
    );
    Ok(())
}

fn write_first_token(out: &Path) -> Result<()> {
    let secret = format!("{:032x}{:032x}", rand::random::<u128>(), rand::random::<u128>());
    write(out, "admin.token", &format!("{secret}\n"), PRIVATE)?;
    let rights = "append = [\"\"]\nread = [\"\"]\nadmin = true";
    let tokens = format!("[[token]]\nname = \"admin\"\nsecret = \"{secret}\"\n{rights}\n");
    write(out, "tokens.toml", &tokens, PRIVATE)?;
    say!("tokens.toml has one token, admin.token, with every right");
    Ok(())
}

fn params(name: &str, hosts: Vec<String>, days: u32) -> Result<CertificateParams> {
    let mut params = CertificateParams::new(hosts)?;
    let now = SystemTime::now();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, name);
    // A day early, for clocks that are behind.
    params.not_before = (now - DAY).into();
    params.not_after = (now + DAY * days).into();
    Ok(params)
}

/// The certificate authority in `out`, which is made if there is none.
fn authority(out: &Path) -> Result<Issuer<'static, KeyPair>> {
    let cert = out.join("ca.pem");
    let key = out.join("ca.key");
    if cert.exists() {
        ensure!(
            key.exists(),
            "signing takes the authority's key: put it back at {}",
            key.display()
        );
        return load_authority(&cert, &key);
    }
    ensure!(
        !key.exists(),
        "{} is there without ca.pem: put that back, or give another --out",
        key.display()
    );
    create_authority(out)
}

fn load_authority(cert: &Path, key: &Path) -> Result<Issuer<'static, KeyPair>> {
    let read =
        |path: &Path| read_text(path).with_context(|| format!("cannot read {}", path.display()));
    let key =
        KeyPair::from_pem(&read(key)?).with_context(|| format!("cannot use {}", key.display()))?;
    // While an authority is being replaced, the file holds two certificates.
    let pem = read(cert)?;
    let has_the_key =
        |der: &CertificateDer<'_>| memchr::memmem::find(der, key.public_key_raw()).is_some();
    let own = CertificateDer::pem_slice_iter(pem.as_bytes()).flatten().find(has_the_key);
    let own =
        own.with_context(|| format!("no certificate in {} goes with ca.key", cert.display()))?;
    Issuer::from_ca_cert_der(&own, key).with_context(|| format!("cannot use {}", cert.display()))
}

fn create_authority(out: &Path) -> Result<Issuer<'static, KeyPair>> {
    let name = format!("raftlog CA {:08x}", rand::random::<u32>());
    let mut params = params(&name, Vec::new(), CA_DAYS)?;
    let key = KeyPair::generate()?;
    let max_intermediates = 0;
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(max_intermediates));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    write(out, "ca.key", &key.serialize_pem(), PRIVATE)?;
    write(out, "ca.pem", &params.self_signed(&key)?.pem(), PUBLIC)?;
    say!("ca.pem is a new certificate authority, which nodes and clients must trust");
    Ok(Issuer::new(params, key))
}

/// Replaces a file whole, since a node may be reloading it.
fn write(folder: &Path, name: &str, content: &str, mode: u32) -> Result<()> {
    let replace = || -> Result<()> {
        let mut draft = tempfile::NamedTempFile::new_in(folder)?;
        draft.write_all(content.as_bytes())?;
        draft.as_file().set_permissions(Permissions::from_mode(mode))?;
        draft.as_file().sync_all()?;
        Ok(draft.persist(folder.join(name)).map(drop)?)
    };
    replace().with_context(|| format!("cannot write {}", folder.join(name).display()))
}
