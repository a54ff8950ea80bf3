//! What takes a scripted server. `cluster-tests` has the tests against a real store.

use std::io;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpListener;
use tokio::runtime::Handle;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::pki_types::PrivateKeyDer;

use super::failure::{Cause, Failure};
use super::*;
use crate::env::{Socket, open_bucket_on};

const KEYS: [(&str, &str); 2] = [("AWS_ACCESS_KEY_ID", "id"), ("AWS_SECRET_ACCESS_KEY", "hunter2")];
const DELETED: &str = "HTTP/1.1 204 No Content\r\nconnection: close\r\n\r\n";

fn open(endpoint: &str, variables: &[(&str, &str)]) -> Result<Arc<dyn Bucket>, String> {
    let config = BucketConfig {
        url: Some("s3://records/prefix".parse().unwrap()),
        endpoint: Some(endpoint.parse().unwrap()),
        ..BucketConfig::default()
    };
    let get = |name: &str| variables.iter().find(|(known, _)| *known == name);
    open_bucket_on(Handle::current(), &config, &|name| get(name).map(|(_, text)| text.to_string()))
}

fn answer(status: &str, body: &str) -> String {
    let length = body.len();
    format!("HTTP/1.1 {status}\r\nconnection: close\r\ncontent-length: {length}\r\n\r\n{body}")
}

fn refusal(status: &str, code: &str, more: &str) -> String {
    answer(status, &format!("<?xml version=\"1.0\"?>\n<Error><Code>{code}</Code>{more}</Error>"))
}

/// Gives its answers in turn, and then the last one for ever.
struct Server {
    endpoint: String,
    /// The head of each request so far.
    requests: Arc<Mutex<Vec<String>>>,
}

impl Server {
    async fn start(answers: Vec<String>, tls: Option<TlsAcceptor>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let scheme = if tls.is_some() { "https" } else { "http" };
        let endpoint = format!("{scheme}://{}", listener.local_addr().unwrap());
        let requests = Arc::<Mutex<Vec<String>>>::default();
        let server = Self { endpoint, requests: requests.clone() };
        tokio::spawn(async move {
            for answer in answers.iter().chain(std::iter::repeat(answers.last().unwrap())) {
                let (stream, _) = listener.accept().await.unwrap();
                let socket: Box<dyn Socket> = match &tls {
                    None => Box::new(stream),
                    Some(tls) => match tls.accept(stream).await {
                        Ok(stream) => Box::new(stream),
                        Err(_) => continue,
                    },
                };
                let mut socket = BufReader::new(socket);
                let mut head = String::new();
                while socket.read_line(&mut head).await.unwrap() > "\r\n".len() {}
                requests.lock().push(head);
                socket.write_all(answer.as_bytes()).await.unwrap();
                socket.flush().await.unwrap();
            }
        });
        server
    }

    async fn plain(answers: Vec<String>) -> Self {
        Self::start(answers, None).await
    }

    /// Also returns a file with the server's certificate.
    async fn with_tls(answers: Vec<String>) -> (Self, tempfile::NamedTempFile) {
        let made = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, made.cert.pem()).unwrap();
        let key = PrivateKeyDer::Pkcs8(made.signing_key.serialize_der().into());
        #[expect(deprecated, reason = "ring is the only provider in this build")]
        let config = ServerConfig::builder().with_no_client_auth();
        let config = config.with_single_cert(vec![made.cert.der().clone()], key).unwrap();
        (Self::start(answers, Some(Arc::new(config).into())).await, file)
    }

    fn bucket(&self) -> Arc<dyn Bucket> {
        open(&self.endpoint, &KEYS).unwrap()
    }
}

#[tokio::test]
async fn missing_or_mangled_keys_are_refused_with_the_cure() {
    let server = Server::plain(vec![DELETED.into()]).await;
    let container = [
        ("AWS_CONTAINER_CREDENTIALS_FULL_URI", server.endpoint.as_str()),
        ("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", "token"),
    ];
    let plain_sts = [
        ("AWS_WEB_IDENTITY_TOKEN_FILE", "token"),
        ("AWS_ROLE_ARN", "role"),
        ("AWS_ENDPOINT_URL_STS", server.endpoint.as_str()),
    ];
    for (variables, expected) in [
        (&[][..], "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"),
        (&[("AWS_ACCESS_KEY_ID", ""), ("AWS_SECRET_ACCESS_KEY", "")], "has no keys"),
        (&container, "turn bucket.instance_credentials on"),
        (&KEYS[..1], "needs AWS_SECRET_ACCESS_KEY"),
        (&KEYS[1..], "needs AWS_ACCESS_KEY_ID"),
        (&[("AWS_ACCESS_KEY_ID", "a\nb"), KEYS[1]], "copy it again"),
        (&plain_sts[..1], "needs AWS_ROLE_ARN"),
        (&plain_sts, "must be https://"),
    ] {
        let error = open(&server.endpoint, variables).err().unwrap();
        assert!(error.contains(expected) && !error.contains("hunter2"), "{error}");
    }
}

#[tokio::test]
async fn stray_variables_override_no_setting() {
    let server = Server::plain(vec![DELETED.into()]).await;
    let other = Server::plain(vec![DELETED.into()]).await;
    let stray = [
        ("AWS_ENDPOINT_URL", other.endpoint.as_str()),
        ("AWS_ENDPOINT_URL_S3", other.endpoint.as_str()),
        ("AWS_REGION", "eu-stray-1"),
        ("AWS_SKIP_SIGNATURE", "true"),
        ("SSL_CERT_FILE", "no such file"),
    ];
    open(&server.endpoint, &[&KEYS[..], &stray].concat()).unwrap().delete("a").await.unwrap();
    let request = server.requests.lock().concat();
    assert!(request.starts_with("DELETE /records/prefix/a "), "{request}");
    assert!(request.contains("/us-east-1/s3/aws4_request"), "{request}");
}

#[tokio::test]
async fn an_upload_is_signed_with_its_hash_and_the_session_token() {
    let server = Server::plain(vec!["HTTP/1.1 200 OK\r\netag: \"1\"\r\n\r\n".into()]).await;
    let bucket = open(&server.endpoint, &[KEYS[0], KEYS[1], ("AWS_SESSION_TOKEN", "session\n")]);
    bucket.unwrap().put("a", "abc".into()).await.unwrap();
    let request = server.requests.lock().concat();
    assert!(request.contains("x-amz-content-sha256: ba7816bf8f01cfea414140de"), "{request}");
    assert!(request.contains("x-amz-security-token: session\r\n"), "{request}");
}

#[tokio::test]
async fn a_web_identity_is_traded_for_keys_and_never_shown() {
    let keys = "<AssumeRoleWithWebIdentityResponse><AssumeRoleWithWebIdentityResult><Credentials>\
        <AccessKeyId>traded</AccessKeyId><SecretAccessKey>s</SecretAccessKey>\
        <SessionToken>t</SessionToken><Expiration>2999-01-01T00:00:00Z</Expiration>\
        </Credentials></AssumeRoleWithWebIdentityResult></AssumeRoleWithWebIdentityResponse>";
    let denial = "<ErrorResponse><Error><Code>InvalidIdentityToken</Code></Error></ErrorResponse>";
    let answers = vec![answer("400 Bad Request", denial), answer("200 OK", keys)];
    let (sts, certificate) = Server::with_tls(answers).await;
    let store = Server::plain(vec![DELETED.into()]).await;
    let token = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&token, "hunter2").unwrap();
    let variables = [
        ("AWS_WEB_IDENTITY_TOKEN_FILE", token.path().to_str().unwrap()),
        ("AWS_ROLE_ARN", "role"),
        ("AWS_ENDPOINT_URL_STS", &sts.endpoint),
        ("SSL_CERT_FILE", certificate.path().to_str().unwrap()),
    ];
    let bucket = open(&store.endpoint, &variables).unwrap();

    let error = bucket.delete("a").await.unwrap_err().to_string();
    assert!(error.contains("cannot get keys") && error.contains("InvalidIdentityToken"), "{error}");
    assert!(!error.contains("hunter2"), "{error}");
    bucket.delete("a").await.unwrap();
    assert!(sts.requests.lock()[1].starts_with("POST /?Action=AssumeRoleWithWebIdentity"));
    assert!(store.requests.lock()[0].contains("Credential=traded/"));
}

#[tokio::test]
async fn a_certificate_is_trusted_only_by_its_authority() {
    let (server, certificate) = Server::with_tls(vec![DELETED.into()]).await;
    let error = server.bucket().delete("a").await.unwrap_err().to_string();
    assert!(error.contains("SSL_CERT_FILE"), "{error}");
    let trust = ("SSL_CERT_FILE", certificate.path().to_str().unwrap());
    open(&server.endpoint, &[KEYS[0], KEYS[1], trust]).unwrap().delete("a").await.unwrap();
}

#[tokio::test]
async fn a_refusal_is_one_short_line_that_quotes_no_message() {
    let message = format!("<Message>hunter2\n{}</Message>", "long ".repeat(1000));
    let redirect = refusal("301 Moved Permanently", "PermanentRedirect", &message);
    let redirect = redirect.replacen("\r\n", "\r\nx-amz-bucket-region: eu-west-1\r\n", 1);
    for (answer, expected) in [
        (refusal("403 Forbidden", "RequestTimeTooSkewed", &message), "set both clocks"),
        (refusal("403 Forbidden", "AccessDenied", &message), "allow these keys s3:GetObject"),
        (refusal("400 Bad Request", "ExpiredToken", &message), "AWS_SESSION_TOKEN"),
        (refusal("400 Bad Request", "Unheard", &message), "refuses the request (Unheard)"),
        (refusal("400 Bad Request", &"hunter2".repeat(99), ""), "not as S3 would"),
        (redirect, "set bucket.region to eu-west-1"),
        ("SSH-2.0-OpenSSH\r\n".into(), "does not speak plain HTTP"),
    ] {
        let bucket = Server::plain(vec![answer]).await.bucket();
        let error = bucket.get("a", 0..1).await.unwrap_err().to_string();
        assert!(error.contains(expected) && error.len() < 200, "{error}");
        assert!(!error.contains("hunter2") && !error.contains(['<', '\n']), "{error}");
    }
}

#[test]
fn a_name_that_does_not_resolve_is_blamed_on_the_endpoint() {
    let uri = "https://store.invalid:9000/records?secret".parse().unwrap();
    let is_for_store = true;
    let failure = Failure::new(&uri, is_for_store, Cause::Lookup(io::Error::other("unknown")));
    let expected = "https://store.invalid:9000 has a name that does not resolve (unknown): \
                    check bucket.endpoint and bucket.region";
    assert_eq!(failure.to_string(), expected);
}

#[tokio::test]
async fn a_web_server_passes_neither_for_an_empty_bucket_nor_for_a_working_one() {
    for status in ["200 OK", "404 Not Found"] {
        let bucket = Server::plain(vec![answer(status, "<html>Hello</html>")]).await.bucket();
        for error in [
            bucket.put("a", Bytes::new()).await.unwrap_err(),
            bucket.get("a", 0..1).await.unwrap_err(),
            bucket.delete("a").await.unwrap_err(),
            bucket.list("").next().await.unwrap().unwrap_err(),
        ] {
            assert!(error.to_string().contains("not as S3 would"), "{error}");
        }
    }
}

#[tokio::test]
async fn overload_is_retried_twice_and_a_denial_never() {
    let slow_down = refusal("503 Slow Down", "SlowDown", "");
    for (answers, succeeds, requests) in [
        (vec![slow_down.clone(), String::new(), DELETED.into()], true, 3),
        (vec![slow_down], false, 3),
        (vec![refusal("403 Forbidden", "AccessDenied", "")], false, 1),
    ] {
        let server = Server::plain(answers).await;
        assert_eq!(server.bucket().delete("a").await.is_ok(), succeeds);
        assert_eq!(server.requests.lock().len(), requests);
    }
}

#[tokio::test]
async fn dropping_a_put_ends_its_upload() {
    const SIZE: usize = 32 << 20;
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let bucket = open(&format!("http://{}", listener.local_addr().unwrap()), &KEYS).unwrap();
    let begun = async {
        let (mut stream, _) = listener.accept().await.unwrap();
        stream.read_u8().await.unwrap();
        stream
    };
    let mut stream = tokio::select! {
        ended = bucket.put("a", vec![0; SIZE].into()) => panic!("{ended:?}"),
        stream = begun => stream,
    };
    let received = tokio::io::copy(&mut stream, &mut tokio::io::sink()).await.unwrap();
    assert!(received < SIZE as u64 / 2, "{received}");
}

#[tokio::test]
async fn the_callers_thread_does_no_io() {
    let bucket = Server::plain(vec![DELETED.into()]).await.bucket();
    let caller = tokio::task::spawn_blocking(move || {
        // This runtime has neither sockets nor timers, so it would panic on any work of the bucket's.
        let bare = tokio::runtime::Builder::new_current_thread().build().unwrap();
        bare.block_on(bucket.delete("a"))
    });
    assert_eq!(caller.await.unwrap(), Ok(()));
}
