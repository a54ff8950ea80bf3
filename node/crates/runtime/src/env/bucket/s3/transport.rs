//! Carries `object_store`'s requests, judges the answers, and tries again after a passing failure.
//!
//! The bucket's caller has its own timeouts and retries. The few here only hide a connection that the
//! store had closed, or a moment of overload. Every request of a bucket is safe to repeat.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{Method, Response, StatusCode};
use object_store::ClientOptions;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService,
};
use tokio::time::{Instant, sleep};

use crate::env::bucket::s3::failure::{Cause, Failure, Refusal};
use crate::env::bucket::s3::pool::Pool;

const RETRY_PAUSES: [Duration; 2] = [Duration::from_millis(50), Duration::from_millis(200)];
/// A request that took longer than this to fail is not tried again.
const RETRY_WITHIN: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub(super) struct Transport(Arc<Pool>);

impl Transport {
    pub(super) fn new(pool: Pool) -> Self {
        Self(Arc::new(pool))
    }

    async fn attempt(&self, request: &HttpRequest) -> Result<Response<Bytes>, Cause> {
        let answer = self.0.send(request.clone()).await?;
        let status = answer.status();
        if !status.is_success() {
            return Err(Refusal::parse(&answer).map_or(Cause::Foreign(status), Cause::Refused));
        }
        if is_for_store(request) && !is_from_s3(request, &answer) {
            return Err(Cause::Foreign(status));
        }
        Ok(answer)
    }
}

/// Only requests to the store are signed. The others ask for keys.
fn is_for_store(request: &HttpRequest) -> bool {
    request.headers().contains_key("x-amz-content-sha256")
}

/// Whether a success has the shape that S3 gives it. Some web servers answer anything with 200 and a page,
/// which the library would take for an empty listing, or for a deletion.
fn is_from_s3(request: &HttpRequest, answer: &Response<Bytes>) -> bool {
    let body = answer.body();
    match *request.method() {
        Method::PUT => answer.headers().contains_key(http::header::ETAG) && body.is_empty(),
        Method::DELETE => body.is_empty(),
        _ if request.headers().contains_key(http::header::RANGE) => {
            answer.status() == StatusCode::PARTIAL_CONTENT
        }
        _ => String::from_utf8_lossy(body).contains("<ListBucketResult"),
    }
}

#[async_trait::async_trait]
impl HttpService for Transport {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let start = Instant::now();
        let mut pauses = RETRY_PAUSES.into_iter();
        let cause = loop {
            let cause = match self.attempt(&request).await {
                Ok(answer) => return Ok(answer.map(Into::into)),
                Err(cause) => cause,
            };
            match pauses.next() {
                Some(pause) if cause.may_pass() && start.elapsed() < RETRY_WITHIN => {
                    sleep(pause).await;
                }
                _ => break cause,
            }
        };
        let failure = Failure::new(request.uri(), is_for_store(&request), cause);
        Err(HttpError::new(HttpErrorKind::Unknown, failure))
    }
}

impl HttpConnector for Transport {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(self.clone()))
    }
}

impl fmt::Debug for Transport {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("Transport")
    }
}
