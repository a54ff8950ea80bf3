//! The handle to a cluster, and the loop that makes one call.
//!
//! Each other module adds its own methods to [`Client`], and all of them but the two streams go through
//! [`Client::call`] or a variant of it. A caller gives a request and a function that sends it to one node. The
//! loop then asks three others what to do: [`Endpoints`] which node to try, [`Retry`] how long to wait and
//! whether to try again, and [`failover`] whether a silent node has been replaced.
//!
//! The request may be sent any number of times, so it must be safe to repeat.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use prost::Message;
use tokio::time::Instant;
use tonic::{Response, Status};

use crate::connection::PING_INTERVAL;
use crate::credentials::Credentials;
use crate::endpoints::{Endpoints, Node};
use crate::error::Error;
use crate::layout::Destinations;
use crate::producer_ids::IdleProducers;
use crate::retry::Retry;
use crate::uploads::Uploads;
use crate::{Ack, Consistency, Failure, Outcome, Reason, failover, net};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);

/// A handle to one cluster. Clones share their connections.
#[derive(Clone)]
pub struct Client {
    pub(crate) endpoints: Arc<Endpoints>,
    timeout: Duration,
    pub(crate) consistency: Consistency,
    pub(crate) ack: Ack,
    pub(crate) idle_producers: Arc<IdleProducers>,
    pub(crate) destinations: Arc<Destinations>,
    pub(crate) uploads: Uploads,
}

impl Client {
    /// A client of the nodes at these `HOST:PORT` addresses. It connects on first use.
    ///
    /// One live node is enough, but list them all, so that there is one when others are down.
    pub fn new(endpoints: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self, Error> {
        Self::with_credentials(endpoints, Credentials::default())
    }

    /// As [`Client::new`], for a cluster with TLS or tokens. Without a CA, an address that begins
    /// with `https://` turns TLS on for all, with the system's authorities.
    ///
    /// ```no_run
    /// # use raftlog_client::{Client, Credentials};
    /// let credentials = Credentials::default().with_ca(std::fs::read("ca.pem")?)?;
    /// let credentials = credentials.with_token(&std::fs::read_to_string("admin.token")?)?;
    /// let client = Client::with_credentials(["n1.example.net:7400"], credentials)?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn with_credentials(
        endpoints: impl IntoIterator<Item = impl AsRef<str>>,
        credentials: Credentials,
    ) -> Result<Self, Error> {
        let endpoints = Arc::new(Endpoints::new(&Vec::from_iter(endpoints), credentials)?);
        Ok(Self {
            endpoints,
            timeout: DEFAULT_TIMEOUT,
            consistency: Consistency::Linearizable,
            ack: Ack::Committed,
            idle_producers: Arc::default(),
            destinations: Arc::default(),
            uploads: Uploads::default(),
        })
    }

    /// Sets how long each request may take, retries included. The default is 30 s.
    ///
    /// A slow link or a slow look-up of a name does not use it up. A page is waited for while it
    /// keeps arriving, and a batch gets the time that it would need at 0.5 Mbit/s on top.
    pub fn with_timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Sets the consistency of reads. The default is [`Consistency::Linearizable`].
    pub fn with_consistency(self, consistency: Consistency) -> Self {
        Self { consistency, ..self }
    }

    /// Sets what its producers wait for. The default is [`Ack::Committed`].
    ///
    /// With [`Ack::PageCache`], a receipt has no offset, and a failover may lose acknowledged
    /// records or repeat unacknowledged ones.
    pub fn with_ack(self, ack: Ack) -> Self {
        Self { ack, ..self }
    }

    pub(crate) fn retry(&self) -> Retry {
        Retry::new(self.timeout, self.endpoints.len())
    }

    /// Makes a call that is safe to repeat, on one node after another.
    pub(crate) async fn call<Q: Message + Clone, A, F: Future<Output = Answer<A>>>(
        &self,
        request: Q,
        send: impl Fn(Arc<Node>, Q) -> F,
    ) -> Result<A, Error> {
        self.call_expecting(AnswerSize::Small, request, send).await
    }

    /// As [`Client::call`], for a call that is refused with `once_done` if it has been done before. If an
    /// earlier attempt may have taken effect, that refusal counts as a success.
    pub(crate) async fn call_until_done<Q: Message + Clone, A, F: Future<Output = Answer<A>>>(
        &self,
        request: Q,
        once_done: Reason,
        send: impl Fn(Arc<Node>, Q) -> F,
    ) -> Result<(), Error> {
        let may_be_done = AtomicBool::new(false);
        let is_done = AtomicBool::new(false);
        let send = |node, request| {
            let is_repeated = may_be_done.swap(true, Ordering::Relaxed);
            let answer = send(node, request);
            let may_be_done = &may_be_done;
            let is_done = &is_done;
            async move {
                let answer = answer.await;
                if let Some(failure) = answer.as_ref().err().and_then(Failure::from_status) {
                    is_done.store(is_repeated && failure.reason() == once_done, Ordering::Relaxed);
                    may_be_done.store(
                        is_repeated || failure.outcome() == Outcome::Unknown,
                        Ordering::Relaxed,
                    );
                }
                answer
            }
        };
        let answer = self.call(request, send).await;
        if is_done.into_inner() { Ok(()) } else { answer.map(drop) }
    }

    /// As [`Client::call`], for an answer that may be large, and so is waited for while it keeps arriving.
    pub(crate) async fn call_for_page<Q: Message + Clone, A, F: Future<Output = Answer<A>>>(
        &self,
        request: Q,
        send: impl Fn(Arc<Node>, Q) -> F,
    ) -> Result<A, Error> {
        self.call_and_wait(Duration::ZERO, request, send).await
    }

    /// Gathers all the pages of a listing. `request_for` takes a page's token, and `unpack` returns a
    /// page's items and the next page's token.
    pub(crate) async fn list_all<Q: Message + Clone, A, T, F: Future<Output = Answer<A>>>(
        &self,
        request_for: impl Fn(String) -> Q,
        send: impl Fn(Arc<Node>, Q) -> F,
        unpack: impl Fn(A) -> (Vec<T>, String),
    ) -> Result<Vec<T>, Error> {
        let mut all = Vec::new();
        let mut page_token = String::new();
        loop {
            let page = self.call_for_page(request_for(page_token), &send).await?;
            let (items, next_page_token) = unpack(page);
            all.extend(items);
            if next_page_token.is_empty() {
                return Ok(all);
            }
            page_token = next_page_token;
        }
    }

    /// As [`Client::call_for_page`], for a page that the node may hold back for `wait`. That time does
    /// not count against the timeout.
    pub(crate) async fn call_and_wait<Q: Message + Clone, A, F: Future<Output = Answer<A>>>(
        &self,
        wait: Duration,
        request: Q,
        send: impl Fn(Arc<Node>, Q) -> F,
    ) -> Result<A, Error> {
        self.call_expecting(AnswerSize::Page { wait }, request, send).await
    }

    async fn call_expecting<Q: Message + Clone, A, F: Future<Output = Answer<A>>>(
        &self,
        size: AnswerSize,
        request: Q,
        send: impl Fn(Arc<Node>, Q) -> F,
    ) -> Result<A, Error> {
        let mut retry = self.retry().for_request_of(request.encoded_len());
        let began = Instant::now();
        let mut extended = Duration::ZERO;
        let wait = match size {
            AnswerSize::Small => Duration::ZERO,
            AnswerSize::Page { wait } => wait,
        };
        // A healthy node may send nothing while the request is on its way, or until the next ping.
        let silence = wait.min(PING_INTERVAL) + net::transfer_time(request.encoded_len());
        loop {
            let node = self.endpoints.current();
            let deadline = retry.call_deadline() + wait;
            let answer = send(node.clone(), request.clone());
            let answer = async {
                match size {
                    AnswerSize::Small => node.connection.wait_for(deadline, answer).await,
                    AnswerSize::Page { .. } => {
                        node.connection.wait_for_page(deadline, answer).await
                    }
                }
            };
            let answer =
                failover::unless_passed_over(&self.endpoints, &node, silence, answer).await;
            let waited = began.elapsed().min(wait);
            retry.extend(waited - extended);
            extended = waited;
            let answer = answer.ok_or_else(|| node.silent());
            match answer.and_then(|answer| self.endpoints.accept(&node, answer)) {
                Ok(answer) => return Ok(answer),
                Err(error) => {
                    self.endpoints.failed(&node, &error);
                    retry.after(error).await?;
                }
            }
        }
    }
}

pub(crate) type Answer<A> = Result<Response<A>, Status>;

#[derive(Clone, Copy)]
enum AnswerSize {
    Small,
    Page { wait: Duration },
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The futures are never polled, so nothing is called.
    #[test]
    fn a_listing_can_run_on_another_thread() {
        fn assert_send(_: impl Future + Send) {}
        let client = Client::new(["127.0.0.1:1"]).unwrap();
        assert_send(client.topics());
        assert_send(client.groups());
        assert_send(client.delayed(None));
        assert_send(client.subscriptions(None));
    }
}
