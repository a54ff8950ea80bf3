//! Leases that a node renews for a worker that never does so itself, for as long as that shows signs of life.
//!
//! None of this is stored. If the node dies, the leases run out unless they are settled through another.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use raftlog_proto::{Failure, limits};
use tokio::sync::watch;
use tokio::time::sleep;

use super::{ReceiveRequest, Verdict, require_worker};
use crate::auth::Caller;
use crate::broker::Broker;
use crate::env::Instant;
use crate::types::error::Error;
use crate::types::pb::peer::Delivery;
use crate::types::pb::stored::Action;

const LEASE_MS: u32 = 20_000;
const RENEWAL_INTERVAL: Duration = Duration::from_secs(5);
/// More than two of the heartbeats that such workers send.
const MAX_SILENCE: Duration = Duration::from_secs(25);
/// A worker that lives but has hung gives its record up in the end.
const MAX_CUSTODY: Duration = Duration::from_secs(3 * 3600);
const MAX_WORKERS: usize = 10_000;
const MAX_LEASES: usize = 100_000;
const CONCURRENT_RENEWALS: usize = 64;

/// Whom leases are kept for. The name is the worker's own choice, so its token is part of this.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Custodian {
    pub caller: Caller,
    pub name: String,
}

struct Worker {
    seen: Instant,
    /// With the time since when each is kept.
    leases: BTreeMap<Bytes, Instant>,
    /// The worker's receives end when this is dropped.
    presence: watch::Sender<()>,
}

#[derive(Default)]
pub(super) struct Custody {
    workers: BTreeMap<Custodian, Worker>,
    leases: usize,
}

impl Custody {
    fn admit(&mut self, custodian: &Custodian) -> Result<watch::Receiver<()>, Error> {
        if self.leases >= MAX_LEASES
            || (self.workers.len() >= MAX_WORKERS && !self.workers.contains_key(custodian))
        {
            return Err(Error::Overloaded("this node renews as many leases as it can".into()));
        }
        let seen = Instant::now();
        let new = || Worker { seen, leases: BTreeMap::new(), presence: watch::Sender::new(()) };
        let worker = self.workers.entry(custodian.clone()).or_insert_with(new);
        worker.seen = seen;
        Ok(worker.presence.subscribe())
    }

    fn keep(&mut self, custodian: &Custodian, deliveries: &[Delivery]) {
        if let Some(Worker { leases, .. }) = self.workers.get_mut(custodian) {
            let (before, now) = (leases.len(), Instant::now());
            // A copy, since a slice would keep the whole answer in memory.
            leases.extend(deliveries.iter().map(|it| (Bytes::copy_from_slice(&it.lease), now)));
            self.leases += leases.len() - before;
        }
    }

    fn forget(&mut self, custodian: &Custodian, token: &[u8]) {
        let forgotten = self.workers.get_mut(custodian).and_then(|it| it.leases.remove(token));
        self.leases -= usize::from(forgotten.is_some());
    }
}

fn verdicts(tokens: &[Bytes], action: Action, duration_ms: u32) -> Vec<Verdict> {
    let verdict = |token: &Bytes| Verdict {
        token: token.clone(),
        action,
        duration_ms: Some(duration_ms),
        reason: String::new(),
    };
    tokens.iter().map(verdict).collect()
}

impl Broker {
    /// As [`Broker::receive`], but this node keeps the leases alive.
    pub async fn receive_into_custody(
        &self,
        custodian: &Custodian,
        request: ReceiveRequest<'_>,
    ) -> Result<Vec<Delivery>, Error> {
        let (caller, plan) = (&custodian.caller, request.plan);
        require_worker(&self.authenticate(caller)?, &plan.topic, &plan.name)?;
        limits::check_name("client id", &custodian.name)?;
        let mut presence = self.queues.custody.lock().admit(custodian)?;
        let deliveries = tokio::select! {
            biased;
            deliveries = self.receive(caller, ReceiveRequest { lease_ms: LEASE_MS, ..request }) => deliveries?,
            _ = presence.changed() => Vec::new(),
        };
        self.queues.custody.lock().keep(custodian, &deliveries);
        Ok(deliveries)
    }

    pub fn note_alive(&self, custodian: &Custodian) {
        self.queues
            .custody
            .lock()
            .workers
            .entry(custodian.clone())
            .and_modify(|it| it.seen = Instant::now());
    }

    /// The worker has settled these.
    pub fn end_custody<'a>(&self, custodian: &Custodian, tokens: impl Iterator<Item = &'a Bytes>) {
        let mut custody = self.queues.custody.lock();
        tokens.for_each(|token| custody.forget(custodian, token));
    }

    /// The worker is leaving, so others get its records at once.
    pub async fn release_custody(&self, custodian: &Custodian) -> Result<(), Error> {
        let tokens = {
            let mut custody = self.queues.custody.lock();
            let leases = custody.workers.remove(custodian).map(|it| it.leases).unwrap_or_default();
            custody.leases -= leases.len();
            Vec::from_iter(leases.into_keys())
        };
        for some in tokens.chunks(limits::SETTLEMENTS) {
            self.settle(&custodian.caller, verdicts(some, Action::Release, 0)).await?;
        }
        Ok(())
    }

    pub(in crate::broker) async fn renew_leases_in_custody(self: Arc<Self>) {
        loop {
            sleep(RENEWAL_INTERVAL).await;
            let mut due = Vec::new();
            {
                let mut custody = self.queues.custody.lock();
                custody.workers.retain(|_, worker| worker.seen.elapsed() < MAX_SILENCE);
                for (custodian, Worker { leases, .. }) in &mut custody.workers {
                    leases.retain(|_, since| since.elapsed() < MAX_CUSTODY);
                    let older =
                        leases.iter().filter(|(_, since)| since.elapsed() >= RENEWAL_INTERVAL / 2);
                    let tokens = Vec::from_iter(older.map(|(token, _)| token.clone()));
                    due.extend(
                        tokens
                            .chunks(limits::SETTLEMENTS)
                            .map(|some| (custodian.clone(), some.to_vec())),
                    );
                }
                custody.leases = custody.workers.values().map(|it| it.leases.len()).sum();
            }
            stream::iter(due)
                .for_each_concurrent(CONCURRENT_RENEWALS, |(custodian, tokens)| {
                    self.renew(custodian, tokens)
                })
                .await;
        }
    }

    async fn renew(&self, custodian: Custodian, tokens: Vec<Bytes>) {
        match self.settle(&custodian.caller, verdicts(&tokens, Action::Extend, LEASE_MS)).await {
            Ok(renewed) => self.end_custody(
                &custodian,
                tokens.iter().zip(renewed).filter(|it| !it.1).map(|it| it.0),
            ),
            // There are two more turns before they run out.
            Err(error) => {
                tracing::debug!(error = %Failure::from(error), "cannot renew a worker's leases")
            }
        }
    }
}
