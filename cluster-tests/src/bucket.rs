//! A real object store: a MinIO process on a loopback address of its own, with one bucket.
//!
//! ```text
//! let minio = Minio::start().await;
//! let cluster = Cluster::of(3).with_bucket(&minio.access).start().await;
//! assert!(!minio.holds("an erased value").await);
//! ```
//!
//! The test's own calls go straight to MinIO. To slow or count those of the nodes, give the nodes the
//! access of a [`BucketRelay`](crate::bucket_relay::BucketRelay) instead.

use std::path::Path;
use std::process::Command;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::TryStreamExt;
use object_store::aws::{AwsAuthorizer, AwsCredential};
use object_store::client::{HttpRequest, HttpRequestBody};
use raftlog_runtime::config::BucketConfig;
use raftlog_runtime::env::{Bucket, BucketError, Object, open_bucket_on};
use tempfile::TempDir;
use tokio::net::TcpStream;
use tokio::runtime::Handle;

use crate::http::exchange;
use crate::{Process, wait_until};

const PROGRAM: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../target/tools/conda/bin/minio");
const INSTALL: &str = r#"micromamba create --yes --prefix "$PWD/target/tools/conda" -c conda-forge grpcurl minio-server"#;
const BUCKET: &str = "records";
/// Not the default, so that a client which ignores `bucket.region` fails.
const REGION: &str = "eu-test-1";

/// All that a client needs to reach a bucket. A test of a mistake changes one field.
#[derive(Clone)]
pub struct BucketAccess {
    pub url: String,
    pub endpoint: String,
    pub region: String,
    pub key_id: String,
    pub secret: String,
}

impl BucketAccess {
    /// For [`Node::settings`](crate::Node::settings).
    pub fn settings(&self) -> Vec<String> {
        vec![
            format!("bucket.url={}", self.url),
            format!("bucket.endpoint={}", self.endpoint),
            format!("bucket.region={}", self.region),
        ]
    }

    /// For [`Node::variables`](crate::Node::variables).
    pub fn variables(&self) -> Vec<(String, String)> {
        vec![
            ("AWS_ACCESS_KEY_ID".to_owned(), self.key_id.clone()),
            ("AWS_SECRET_ACCESS_KEY".to_owned(), self.secret.clone()),
        ]
    }

    /// The client that a node would have, on the test's own threads.
    pub fn open(&self) -> Arc<dyn Bucket> {
        let config = BucketConfig {
            url: Some(self.url.parse().unwrap()),
            endpoint: Some(self.endpoint.parse().unwrap()),
            region: Some(self.region.clone()),
            instance_credentials: false,
        };
        let variable = |name: &str| {
            self.variables().into_iter().find_map(|(known, text)| (known == name).then_some(text))
        };
        open_bucket_on(Handle::current(), &config, &variable).unwrap()
    }
}

pub struct Minio {
    /// Its URL has a prefix, to which the names of objects are relative.
    pub access: BucketAccess,
    /// `HOST:PORT`
    pub address: String,
    client: Arc<dyn Bucket>,
    process: Option<Process>,
    /// Declared after `process`, so that MinIO is dead before its folder goes.
    folder: TempDir,
}

impl Minio {
    /// Starts MinIO, and makes an empty bucket.
    pub async fn start() -> Self {
        let host = format!("127.{}.{}.250", rand::random_range(1..255), rand::random::<u8>());
        // Below the ports that the system hands out, so that it is still free at a restart.
        let address = format!("{host}:{}", rand::random_range(10_000..20_000));
        let access = BucketAccess {
            url: format!("s3://{BUCKET}/tests"),
            endpoint: format!("http://{address}"),
            region: REGION.to_owned(),
            key_id: format!("{:016x}", rand::random::<u64>()),
            secret: format!("{:032x}", rand::random::<u128>()),
        };
        let folder = tempfile::tempdir().unwrap();
        let mut minio = Self { client: access.open(), access, address, process: None, folder };
        minio.spawn();
        minio.wait_for_success("PUT").await;
        minio
    }

    /// `kill -9`. Connections are then refused.
    pub fn stop(&mut self) {
        self.process = None;
    }

    /// Starts MinIO at the same address and with the same objects, and waits until it serves.
    pub async fn start_again(&mut self) {
        assert!(self.process.is_none(), "MinIO is running already");
        self.spawn();
        self.wait_for_success("HEAD").await;
    }

    /// Every object, by name.
    pub async fn objects(&self) -> Vec<Object> {
        let mut objects: Vec<Object> = self.client.list("").try_collect().await.unwrap();
        objects.sort_by(|first, second| first.name.cmp(&second.name));
        objects
    }

    /// `None` if there is no such object.
    pub async fn read(&self, name: &str) -> Option<Bytes> {
        match self.client.get(name, 0..u64::MAX).await {
            Err(BucketError::NotFound) => None,
            content => Some(content.unwrap()),
        }
    }

    /// Creates or overwrites an object.
    pub async fn write(&self, name: &str, content: impl Into<Bytes>) {
        self.client.put(name, content.into()).await.unwrap();
    }

    pub async fn delete(&self, name: &str) {
        self.client.delete(name).await.unwrap();
    }

    /// Whether any object contains `text`, as it is stored. Text in a compressed block may not be found.
    pub async fn holds(&self, text: &str) -> bool {
        for object in self.objects().await {
            let content = self.read(&object.name).await.unwrap_or_default();
            if memchr::memmem::find(&content, text.as_bytes()).is_some() {
                return true;
            }
        }
        false
    }

    fn spawn(&mut self) {
        assert!(
            Path::new(PROGRAM).exists(),
            "this test needs MinIO. In the repository's root, run:\n{INSTALL}"
        );
        let mut command = Command::new(PROGRAM);
        command.args(["server", "--quiet", "--address", &self.address]);
        command.arg(self.folder.path().join("data"));
        command.env_clear().env("HOME", self.folder.path()).envs([
            ("MINIO_ROOT_USER", self.access.key_id.as_str()),
            ("MINIO_ROOT_PASSWORD", &self.access.secret),
            ("MINIO_SITE_REGION", REGION),
            ("MINIO_UPDATE", "off"),
            // The console would listen on every interface.
            ("MINIO_BROWSER", "off"),
        ]);
        self.process = Some(Process::spawn(&mut command));
    }

    /// Repeats a request for the bucket itself until MinIO is ready for it.
    async fn wait_for_success(&mut self, method: &str) {
        let request = self.signed_request(method);
        let process = self.process.as_mut().unwrap();
        wait_until("MinIO to serve", async || {
            assert!(
                process.is_running(),
                "MinIO has ended: {}{}",
                process.stdout(),
                process.stderr()
            );
            let Ok(stream) = TcpStream::connect(&self.address).await else { return false };
            let answer = exchange(stream, request.as_bytes()).await;
            let is_starting = answer.starts_with("HTTP/1.0 503");
            assert!(is_starting || answer.starts_with("HTTP/1.0 200"), "{answer}");
            !is_starting
        })
        .await;
    }

    fn signed_request(&self, method: &str) -> String {
        let BucketAccess { key_id, secret, .. } = self.access.clone();
        let keys = AwsCredential { key_id, secret_key: secret, token: None };
        let mut request = HttpRequest::new(HttpRequestBody::empty());
        *request.method_mut() = method.parse().unwrap();
        *request.uri_mut() = format!("http://{}/{BUCKET}", self.address).parse().unwrap();
        AwsAuthorizer::new(&keys, "s3", REGION).try_authorize(&mut request, None).unwrap();
        let headers = request.headers().iter();
        let headers: String = headers
            .map(|(name, value)| format!("{name}: {}\r\n", value.to_str().unwrap()))
            .collect();
        let host = &self.address;
        format!("{method} /{BUCKET} HTTP/1.0\r\nhost: {host}\r\ncontent-length: 0\r\n{headers}\r\n")
    }
}
