//! Each missing or wrong credential is refused, on every port.

mod changed_files;
mod kafka_tokens;
mod owners;
mod rights;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;

use cluster_tests::{Cluster, raftlog, run};
use raftlog_client::{Client, Credentials};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_rustls::rustls::pki_types::CertificateDer;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::{ClientConfig, RootCertStore, crypto};
use tonic::codegen::http::uri::PathAndQuery;
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Identity};

const WRITER: &str = "the-writers-own-secret";
const READER: &str = "the-readers-own-secret";

/// Beside the admin's, it has a token that appends to `orders.` and one that reads there.
async fn start(size: usize) -> Cluster {
    let mut cluster = Cluster::of(size).set("log.level=debug").build();
    cluster.secure().await;
    let grant = |right, secret| {
        format!("[[token]]\nname = '{right}er'\nsecret = '{secret}'\n{right} = ['orders.']\n")
    };
    let tokens = read(&cluster, "tokens.toml") + &grant("append", WRITER) + &grant("read", READER);
    fs::write(cluster.secret("tokens.toml"), tokens).unwrap();
    cluster.start_all().await;
    cluster
}

fn read(cluster: &Cluster, name: &str) -> String {
    fs::read_to_string(cluster.secret(name)).unwrap()
}

fn client(cluster: &Cluster, node: usize, token: Option<&str>) -> Client {
    let credentials = Credentials::default().with_ca(read(cluster, "ca.pem")).unwrap();
    let credentials =
        token.map_or(credentials.clone(), |token| credentials.with_token(token).unwrap());
    Client::with_credentials([&cluster.nodes[node].address], credentials).unwrap()
}

/// The whole answer, and the certificate that the node showed.
async fn https(cluster: &Cluster, path: &str, token: Option<&str>) -> (String, Vec<u8>) {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(
        CertificateDer::pem_file_iter(cluster.secret("ca.pem")).unwrap().flatten(),
    );
    #[expect(deprecated, reason = "it is what the node uses")]
    let config = ClientConfig::builder_with_provider(crypto::ring::default_provider().into());
    let config = config
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_root_certificates(roots)
        .with_no_client_auth();
    let stream = TcpStream::connect(&cluster.nodes[0].http_address).await.unwrap();
    let connector = tokio_rustls::TlsConnector::from(Arc::new(config));
    let mut stream = connector.connect("localhost".try_into().unwrap(), stream).await.unwrap();
    let header = token
        .map(|token| format!("authorization: bearer {}\r\n", token.trim()))
        .unwrap_or_default();
    stream.write_all(format!("GET {path} HTTP/1.0\r\n{header}\r\n").as_bytes()).await.unwrap();
    let mut answer = String::new();
    stream.read_to_string(&mut answer).await.unwrap();
    (answer, stream.get_ref().1.peer_certificates().unwrap()[0].to_vec())
}

#[tokio::test]
async fn the_peer_port_takes_only_a_nodes_certificate_from_its_own_authority() {
    let cluster = start(1).await;
    let mut foreign = Cluster::of(1).build();
    foreign.secure().await;
    let hello = async |identity: Option<Identity>| {
        let tls =
            ClientTlsConfig::new().ca_certificate(Certificate::from_pem(read(&cluster, "ca.pem")));
        let tls = identity.into_iter().fold(tls, ClientTlsConfig::identity);
        let endpoint =
            Channel::from_shared(format!("https://{}", cluster.nodes[0].peer_address)).unwrap();
        let mut peer = tonic::client::Grpc::new(endpoint.tls_config(tls).unwrap().connect_lazy());
        let mut request = tonic::Request::new(());
        request.metadata_mut().insert("raftlog-peer-version", 2.into());
        request.metadata_mut().insert("raftlog-max-version", u16::MAX.into());
        peer.ready().await.unwrap();
        let path = PathAndQuery::from_static("/raftlog.peer.Discovery/Hello");
        peer.unary(request, path, tonic_prost::ProstCodec::<(), ()>::default()).await.is_ok()
    };
    let of_node =
        |cluster| Some(Identity::from_pem(read(cluster, "n1.pem"), read(cluster, "n1.key")));
    let authority = rcgen::KeyPair::from_pem(&read(&cluster, "ca.key")).unwrap();
    let authority = rcgen::Issuer::from_ca_cert_pem(&read(&cluster, "ca.pem"), authority).unwrap();
    let key = rcgen::KeyPair::generate().unwrap();
    let of_client = rcgen::CertificateParams::new(["localhost".into()])
        .unwrap()
        .signed_by(&key, &authority)
        .unwrap();

    assert!(!hello(Some(Identity::from_pem(of_client.pem(), key.serialize_pem()))).await);
    cluster.nodes[0].expect_warning("its certificate is not a node's").await;
    assert_eq!(
        [hello(None).await, hello(of_node(&foreign)).await, hello(of_node(&cluster)).await],
        [false, false, true]
    );
}

#[tokio::test]
async fn a_caller_without_tls_is_told_so_on_every_port() {
    let cluster = start(1).await;
    let node = &cluster.nodes[0];
    for address in [&node.address, &node.peer_address] {
        run(raftlog().args(["topics", "--endpoints", address]), b"")
            .await
            .assert_failed(1, "this port needs TLS. Give --ca");
    }
    let mut stream = TcpStream::connect(&node.http_address).await.unwrap();
    let mut answer = String::new();
    stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").await.unwrap();
    stream.read_to_string(&mut answer).await.unwrap();
    assert!(answer.starts_with("HTTP/1.1 400") && answer.ends_with("needs TLS"), "{answer}");
}

#[tokio::test]
async fn a_caller_whose_tls_does_not_fit_the_node_is_told_why() {
    let cluster = start(1).await;
    let mut other = Cluster::of(1).start().await;
    // The other cluster's client now has an authority, though its node runs without TLS.
    other.secure().await;
    other.run("topics", "").await.assert_failed(1, "TLS failed");
    other
        .run(&format!("topics --endpoints {}", cluster.nodes[0].address), "")
        .await
        .assert_failed(1, "UnknownIssuer");
}

#[tokio::test]
async fn a_caller_without_a_token_is_told_where_one_comes_from() {
    let cluster = start(1).await;
    run(cluster.command("topics").env_remove("RAFTLOG_TOKEN_FILE"), b"")
        .await
        .assert_failed(1, "It comes from --token-file");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_reload_replaces_the_certificates_without_failing_an_append() {
    let mut cluster = start(3).await;
    let before = https(&cluster, "/healthz", None).await.1;
    let mut load = cluster_tests::Process::spawn(&mut cluster.command("bench --seconds 3 --json"));
    // As while an authority is being replaced.
    let mut foreign = Cluster::of(1).build();
    foreign.secure().await;
    fs::write(cluster.secret("ca.pem"), read(&foreign, "ca.pem") + &read(&cluster, "ca.pem"))
        .unwrap();
    cluster.secure().await;
    for node in &mut cluster.nodes {
        node.configure("").await;
    }
    let renewed = https(&cluster, "/healthz", None).await.1;
    assert_ne!(renewed, before);
    assert_eq!(load.finish().await.json()["errors"], 0);

    // New connections between nodes use the new certificates too.
    cluster.nodes[2].stop().await;
    cluster.start_all().await;
}

#[tokio::test]
async fn the_time_that_a_certificate_has_left_is_a_metric() {
    let mut cluster = start(1).await;
    cluster.secure().await;
    cluster.nodes[0].configure("").await;
    let metrics = https(&cluster, "/metrics", None).await.0;
    let left =
        metrics.lines().find_map(|line| line.strip_prefix("raftlog_certificate_valid_seconds "));
    assert_eq!((left.unwrap().parse::<f64>().unwrap() / 86_400.0).round(), 730.0);
}

#[tokio::test]
async fn a_reload_with_the_wrong_key_keeps_the_certificate() {
    let mut cluster = start(1).await;
    let before = https(&cluster, "/healthz", None).await.1;
    fs::write(cluster.secret("n1.key"), rcgen::KeyPair::generate().unwrap().serialize_pem())
        .unwrap();
    cluster.nodes[0].configure("").await;
    cluster.nodes[0].expect_warning("n1.key cannot be the key of").await;
    assert_eq!(https(&cluster, "/healthz", None).await.1, before);
}

#[tokio::test]
async fn data_and_keys_are_private_to_their_owner() {
    let cluster = start(1).await;
    cluster.run("append t", "x").await.ok();
    let mut paths = vec![cluster.nodes[0].data_dir.clone(), cluster.secret("")];
    while let Some(path) = paths.pop() {
        let is_public = path.metadata().unwrap().permissions().mode() & 0o077 != 0;
        assert_eq!(
            is_public,
            path.extension().is_some_and(|extension| extension == "pem"),
            "{}",
            path.display()
        );
        paths.extend(fs::read_dir(&path).into_iter().flatten().map(|entry| entry.unwrap().path()));
    }
}
