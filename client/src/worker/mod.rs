//! A worker: it leases a subscription's records, has a handler run for each, and settles them.
//!
//! A worker leases no more records than it can start at once, so no record waits here while another worker
//! is idle. One `Receive` and one `Settle` are under way at a time. Each `Settle` takes all the settlements
//! and renewals that have gathered, so a busy worker makes few calls.
//!
//! A record that crashes the process would take every job beside it along, and use up their attempts too.
//! The cluster marks a record that may have done so as a *suspect*, and the worker tries to run it alone.

mod verdict;

use std::collections::{BTreeMap, VecDeque};
use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::{Fuse, FusedFuture};
use raftlog_proto::v1::ReceiveRequest;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};
pub use verdict::{Job, Verdict};

use crate::{Action, Client, Delivery, Error, Reason, Settlement};

/// The lease of a subscription which the first `Receive` creates.
const DEFAULT_LEASE_MS: u32 = 30_000;
/// A stop waits for the last `Receive`, since whatever that has leased would otherwise lie idle.
const RECEIVE_WAIT_MS: u32 = 1000;
const LAST_RECEIVE_TIMEOUT: Duration = Duration::from_secs(3);
/// So many settlements fit into a request, even with the longest reasons.
const SETTLEMENTS_PER_CALL: usize = 900;
/// A lease is renewed when between one and two of so many parts of it have passed.
const LEASE_PARTS: u32 = 4;
/// A suspect waits this long for the other jobs to end, and new jobs this long for the suspect.
const QUARANTINE: Duration = Duration::from_secs(10);

/// Shares the records of a subscription with any number of other workers.
///
/// ```
/// # use raftlog_client::{Client, Job, Record};
/// # cluster_tests::run_example(async |endpoints| {
/// # let client = Client::new(endpoints)?;
/// client.producer("orders")?.send(Record { value: "one".into(), ..Record::default() }).await?.await?;
///
/// let (done, mut seen) = tokio::sync::mpsc::channel(1);
/// let handler = |job: Job| {
///     let done = done.clone();
///     async move { done.send(job.record.value).await } // an error would retry the job
/// };
/// let stop = async { assert_eq!(seen.recv().await.unwrap(), "one") };
/// client.worker("orders", "billing").with_concurrency(8).run_until(stop, handler).await?;
/// # Ok(()) });
/// ```
#[derive(Clone)]
#[must_use]
pub struct Worker {
    client: Client,
    topic: String,
    subscription: String,
    concurrency: usize,
}

impl Client {
    /// A worker for a subscription, which is created with the defaults if it has never existed.
    pub fn worker(&self, topic: &str, subscription: &str) -> Worker {
        Worker {
            client: self.clone(),
            topic: topic.to_owned(),
            subscription: subscription.to_owned(),
            concurrency: 1,
        }
    }
}

impl Worker {
    /// Sets how many jobs it handles at once. The default, and the least, is one.
    pub fn with_concurrency(self, concurrency: usize) -> Self {
        Self { concurrency: concurrency.max(1), ..self }
    }

    /// As [`Worker::run_until`], but only an error ends it.
    pub async fn run<F>(self, handler: impl FnMut(Job) -> F) -> Result<(), Error>
    where
        F: Future<Output: Into<Verdict>> + Send + 'static,
    {
        self.run_until(std::future::pending::<()>(), handler).await
    }

    /// Runs the handler for each job, as a task of its own, and renews the job's lease meanwhile. A
    /// handler that panics has its job retried. A job that may have killed a worker is run alone,
    /// unless that would keep it or other jobs waiting for more than 10 s.
    ///
    /// Once `stop` completes, it takes no more jobs, and returns when it has finished and settled those
    /// that it has. It does the same if the cluster refuses it, or is out of reach for the client's
    /// timeout, and then returns the error. Dropping the future cancels the handlers.
    pub async fn run_until<F>(
        self,
        stop: impl Future,
        mut handler: impl FnMut(Job) -> F,
    ) -> Result<(), Error>
    where
        F: Future<Output: Into<Verdict>> + Send + 'static,
    {
        let mut stop = pin!(stop.map(drop).fuse());
        let lease_ms = tokio::select! {
            biased;
            () = &mut stop => return Ok(()),
            lease_ms = self.lease_ms() => lease_ms?,
        };
        let mut jobs = Jobs::new(lease_ms);
        // Each of these three is terminated while nothing of its kind is under way.
        let mut receiving = pin!(Fuse::terminated());
        let mut settling = pin!(Fuse::terminated());
        let mut giving_up = pin!(Fuse::terminated());
        let mut outcome = Ok(());
        loop {
            if settling.is_terminated() {
                let settlements = jobs.take_settlements();
                if !settlements.is_empty() {
                    settling.set(self.client.settle(settlements).fuse());
                }
            }
            while let Some(delivery) = jobs.next_to_start(settling.is_terminated()) {
                let client = self.client.clone();
                let lease = delivery.lease.clone();
                let handled =
                    AssertUnwindSafe(handler(Job::new(delivery)).map(Into::into)).catch_unwind();
                jobs.running.spawn(async move {
                    let verdict =
                        handled.await.unwrap_or_else(|_| Verdict::retry("the handler panicked"));
                    (verdict.into_settlement(&client, lease.clone()).await, lease)
                });
            }
            let takes_more = !stop.is_terminated() && outcome.is_ok();
            let room = jobs.room(self.concurrency);
            if receiving.is_terminated() && takes_more && room > 0 {
                receiving.set(self.client.lease(self.request(room, lease_ms)).fuse());
            } else if receiving.is_terminated()
                && settling.is_terminated()
                && jobs.leases.is_empty()
            {
                return outcome;
            }

            let quarantine_ends = jobs.quarantine_ends.unwrap_or(jobs.next_renewal);
            let may_renew = settling.is_terminated() && !jobs.leases.is_empty();
            tokio::select! {
                biased;
                () = &mut stop, if !stop.is_terminated() => {
                    giving_up.set(sleep(LAST_RECEIVE_TIMEOUT).fuse());
                }
                () = &mut giving_up, if !giving_up.is_terminated() => {
                    receiving.set(Fuse::terminated());
                }
                settled = &mut settling, if !settling.is_terminated() => {
                    outcome = outcome.and(settled.map(drop));
                }
                received = &mut receiving, if !receiving.is_terminated() => match received {
                    Ok(deliveries) => jobs.add(deliveries),
                    Err(error) => outcome = outcome.and(Err(error)),
                },
                Some(ended) = jobs.running.join_next() => {
                    jobs.end(ended.map_err(|_| Error::Stopped)?)?;
                }
                () = sleep_until(quarantine_ends), if jobs.quarantine_ends.is_some() => {
                    jobs.quarantine_ends = None;
                }
                () = sleep_until(jobs.next_renewal), if may_renew => {}
            }
        }
    }

    /// The worker names this length in each request, so that a change of the setting cannot make a lease
    /// end before the worker renews it.
    async fn lease_ms(&self) -> Result<u32, Error> {
        match self.client.describe_subscription(&self.topic, &self.subscription).await {
            Err(error) if error.reason() == Some(Reason::SubscriptionNotFound) => {
                Ok(DEFAULT_LEASE_MS)
            }
            details => Ok(details?.settings.map_or(DEFAULT_LEASE_MS, |settings| settings.lease_ms)),
        }
    }

    fn request(&self, records: usize, lease_ms: u32) -> ReceiveRequest {
        ReceiveRequest {
            topic: self.topic.clone(),
            subscription: self.subscription.clone(),
            max_records: records.try_into().unwrap_or(u32::MAX),
            wait_ms: RECEIVE_WAIT_MS,
            lease_ms,
            is_concurrent: self.concurrency > 1,
            ..ReceiveRequest::default()
        }
    }
}

/// The settlement of a job, unless a transaction has settled it, and its lease.
type Ended = (Option<Settlement>, Bytes);

/// The jobs that a worker holds.
struct Jobs {
    lease_ms: u32,
    /// The leases of the jobs that wait or run, each with the time of its last renewal.
    leases: BTreeMap<Bytes, Instant>,
    waiting: VecDeque<Delivery>,
    running: JoinSet<Ended>,
    /// Until then, a suspect waits to be alone, or runs alone.
    quarantine_ends: Option<Instant>,
    unsent: VecDeque<Settlement>,
    next_renewal: Instant,
}

impl Jobs {
    fn new(lease_ms: u32) -> Self {
        Self {
            lease_ms,
            leases: BTreeMap::new(),
            waiting: VecDeque::new(),
            running: JoinSet::new(),
            quarantine_ends: None,
            unsent: VecDeque::new(),
            next_renewal: Instant::now(),
        }
    }

    fn room(&self, concurrency: usize) -> usize {
        if self.quarantine_ends.is_some() {
            0
        } else {
            concurrency.saturating_sub(self.leases.len() + self.unsent.len())
        }
    }

    fn add(&mut self, deliveries: Vec<Delivery>) {
        let now = Instant::now();
        for delivery in deliveries {
            if delivery.is_suspect {
                self.quarantine_ends = Some(now + QUARANTINE);
            }
            self.leases.insert(delivery.lease.clone(), now);
            self.waiting.push_back(delivery);
        }
    }

    /// A suspect starts only when it can take no other job with it, not even an unsettled one.
    fn next_to_start(&mut self, is_all_settled: bool) -> Option<Delivery> {
        let is_alone = self.running.is_empty() && self.unsent.is_empty() && is_all_settled;
        let may_start = is_alone || self.quarantine_ends.is_none();
        let next = self.waiting.pop_front_if(|delivery| may_start || !delivery.is_suspect)?;
        if next.is_suspect {
            self.quarantine_ends = Some(Instant::now() + QUARANTINE);
        }
        Some(next)
    }

    /// Notes that a job has ended, and takes in all the other jobs that have ended too.
    fn end(&mut self, first: Ended) -> Result<(), Error> {
        let mut next = Some(first);
        while let Some((settlement, lease)) = next {
            self.leases.remove(&lease);
            self.unsent.extend(settlement);
            next = self.running.try_join_next().transpose().map_err(|_| Error::Stopped)?;
        }
        self.quarantine_ends.take_if(|_| self.leases.is_empty());
        Ok(())
    }

    /// The settlements for the next `Settle`, with the renewals that are due.
    fn take_settlements(&mut self) -> Vec<Settlement> {
        let now = Instant::now();
        let part = Duration::from_millis((self.lease_ms / LEASE_PARTS).into());
        if now >= self.next_renewal && self.unsent.len() <= SETTLEMENTS_PER_CALL {
            self.next_renewal = now + part;
            let due = self.leases.iter_mut().filter(|(_, renewed)| now - **renewed >= part);
            for (lease, renewed) in due {
                *renewed = now;
                self.unsent.push_back(Settlement {
                    lease: lease.clone(),
                    action: Action::Extend.into(),
                    duration_ms: Some(self.lease_ms),
                    ..Settlement::default()
                });
            }
        }
        self.unsent.drain(..self.unsent.len().min(SETTLEMENTS_PER_CALL)).collect()
    }
}
