//! Leases that a node renews for a worker that never does so itself, for as long as that shows signs of life.
//!
//! None of this is stored. If the node dies, the leases run out unless they are settled through another.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use raftlog_proto::{Failure, limits};
use tokio::time::sleep;

use super::{ReceiveRequest, Verdict, require_worker};
use crate::auth::Caller;
use crate::broker::Broker;
use crate::env::Instant;
use crate::store::queue;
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

struct Kept {
    since: Instant,
    /// A hash of the request that it was leased for, if the worker gave that an id.
    request: Option<u128>,
}

struct Worker {
    seen: Instant,
    leases: BTreeMap<Bytes, Kept>,
}

#[derive(Default)]
pub(super) struct Custody {
    workers: BTreeMap<Custodian, Worker>,
    leases: usize,
}

impl Custody {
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
    ///
    /// A worker that has not got the answer repeats its `request_id`, and gets the same leases again.
    pub async fn receive_into_custody(
        &self,
        custodian: &Custodian,
        request: ReceiveRequest<'_>,
        request_id: &str,
    ) -> Result<Vec<Delivery>, Error> {
        let (caller, plan) = (&custodian.caller, request.plan);
        require_worker(&self.authenticate(caller)?, &plan.topic, &plan.name)?;
        limits::check_name("client id", &custodian.name)?;
        let named = [&plan.topic, &plan.name, request_id].join("\n");
        let request_id =
            (!request_id.is_empty()).then(|| twox_hash::XxHash3_128::oneshot(named.as_bytes()));
        let unanswered = {
            let mut custody = self.queues.custody.lock();
            if custody.leases >= MAX_LEASES
                || (custody.workers.len() >= MAX_WORKERS
                    && !custody.workers.contains_key(custodian))
            {
                return Err(Error::Overloaded("this node renews as many leases as it can".into()));
            }
            let worker = custody
                .workers
                .entry(custodian.clone())
                .or_insert(Worker { seen: Instant::now(), leases: BTreeMap::new() });
            worker.seen = Instant::now();
            let same = worker
                .leases
                .iter()
                .filter(|(_, kept)| request_id.is_some() && kept.request == request_id);
            Vec::from_iter(same.map(|(token, _)| token.clone()))
        };
        let repeated = self.deliver_again(caller, &unanswered).await?;
        if !repeated.is_empty() {
            return Ok(repeated);
        }

        let deliveries =
            self.receive(caller, ReceiveRequest { lease_ms: LEASE_MS, ..request }).await?;
        let (mut custody, now) = (self.queues.custody.lock(), Instant::now());
        let worker = custody
            .workers
            .entry(custodian.clone())
            .or_insert(Worker { seen: now, leases: BTreeMap::new() });
        // A copy, since a slice would keep the whole answer in memory.
        let kept = |it: &Delivery| {
            (Bytes::copy_from_slice(&it.lease), Kept { since: now, request: request_id })
        };
        let before = worker.leases.len();
        worker.leases.extend(deliveries.iter().map(kept));
        custody.leases += worker.leases.len() - before;
        Ok(deliveries)
    }

    /// The records of those leases that are still live.
    async fn deliver_again(
        &self,
        caller: &Caller,
        tokens: &[Bytes],
    ) -> Result<Vec<Delivery>, Error> {
        if tokens.is_empty() {
            return Ok(Vec::new());
        }
        let shard = self.read_barrier().await?;
        let leases =
            self.open_leases(caller, &Vec::from_iter(tokens.iter().map(|it| &it[..]))).await?;
        let (leases, seal) = (Vec::from_iter(leases.into_iter().flatten()), self.seal());
        let found = self.search(&shard, move |store| queue::leased(store, &leases)).await?;
        Ok(found.into_iter().map(|(lease, dealt)| seal.delivery(&lease, dealt)).collect())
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
            self.settle(&custodian.caller, verdicts(some, Action::Postpone, 0)).await?;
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
                    leases.retain(|_, kept| kept.since.elapsed() < MAX_CUSTODY);
                    let older = leases
                        .iter()
                        .filter(|(_, kept)| kept.since.elapsed() >= RENEWAL_INTERVAL / 2);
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
