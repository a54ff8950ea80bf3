//! Leases that a node renews for a worker that never does so itself, for as long as that shows signs of life.
//!
//! A worker's heartbeats may be far apart, so a worker whose connection is open may be silent for long. A
//! closed connection most often means that its process has died, so renewals then stop much sooner. They
//! resume if the worker calls again before its leases run out.
//!
//! None of this is stored. If the node dies, the leases run out unless they are settled through another.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use raftlog_broker::types::{Action, Delivery};
use raftlog_broker::{Broker, ReceiveRequest, Settlement, require_worker};
use raftlog_proto::{Failure, limits};
use raftlog_runtime::auth::Caller;
use raftlog_runtime::env::Instant;
use raftlog_runtime::error::Error;
use raftlog_runtime::net::Meter;
use tokio::sync::watch;
use tokio::time::sleep;

const LEASE_MS: u32 = 20_000;
const RENEWAL_INTERVAL: Duration = Duration::from_secs(5);
/// With the lease that follows, it outlasts the 30 s between the slowest client's heartbeats.
const MAX_SILENCE_WHILE_DISCONNECTED: Duration = Duration::from_secs(25);
/// A worker that lives but has hung gives its record up in the end.
const MAX_RENEWED_FOR: Duration = Duration::from_secs(3 * 3600);
const MAX_WORKERS: usize = 10_000;
const MAX_LEASES: usize = 100_000;
const CONCURRENT_RENEWALS: usize = 64;

/// Whom leases are kept for. The name is the worker's own choice, so its token is part of this.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct ConsumerId {
    pub caller: Caller,
    pub name: String,
}

struct Worker {
    seen: Instant,
    /// The one on which it was last seen.
    connection: Weak<Meter>,
    /// While that connection is open.
    max_silence: Duration,
    /// With the time since when each is kept.
    leases: BTreeMap<Bytes, Instant>,
    /// The worker's receives end when this is dropped.
    presence: watch::Sender<()>,
}

impl Worker {
    fn note_alive(&mut self, connection: &Arc<Meter>) {
        self.seen = Instant::now();
        self.connection = Arc::downgrade(connection);
    }

    /// For how long its leases have not been renewed, if it counts as dead.
    fn time_since_given_up(&self) -> Option<Duration> {
        let is_connected = self.connection.strong_count() > 0;
        let limit = if is_connected { self.max_silence } else { MAX_SILENCE_WHILE_DISCONNECTED };
        self.seen.elapsed().checked_sub(limit)
    }
}

#[derive(Default)]
struct Workers {
    by_id: BTreeMap<ConsumerId, Worker>,
    leases: usize,
}

impl Workers {
    fn admit(
        &mut self,
        consumer: &ConsumerId,
        connection: &Arc<Meter>,
        max_silence: Duration,
    ) -> Result<watch::Receiver<()>, Error> {
        if self.leases >= MAX_LEASES
            || (self.by_id.len() >= MAX_WORKERS && !self.by_id.contains_key(consumer))
        {
            return Err(Error::Overloaded("this node renews as many leases as it can".into()));
        }
        let worker = self.by_id.entry(consumer.clone()).or_insert_with(|| Worker {
            seen: Instant::now(),
            connection: Weak::new(),
            max_silence,
            leases: BTreeMap::new(),
            presence: watch::Sender::new(()),
        });
        worker.note_alive(connection);
        Ok(worker.presence.subscribe())
    }

    fn keep(&mut self, consumer: &ConsumerId, deliveries: &[Delivery]) {
        if let Some(Worker { leases, .. }) = self.by_id.get_mut(consumer) {
            let (before, now) = (leases.len(), Instant::now());
            // A copy, since a slice would keep the whole answer in memory.
            leases.extend(deliveries.iter().map(|it| (Bytes::copy_from_slice(&it.lease), now)));
            self.leases += leases.len() - before;
        }
    }

    fn forget(&mut self, consumer: &ConsumerId, token: &[u8]) {
        let forgotten = self.by_id.get_mut(consumer).and_then(|it| it.leases.remove(token));
        self.leases -= usize::from(forgotten.is_some());
    }

    /// Forgets the workers whose leases have run out, and returns the leases to renew now.
    fn due_renewals(&mut self) -> Vec<(ConsumerId, Vec<Bytes>)> {
        let lease = Duration::from_millis(LEASE_MS.into());
        self.by_id.retain(|_, worker| worker.time_since_given_up().is_none_or(|time| time < lease));
        let mut due = Vec::new();
        for (consumer, worker) in &mut self.by_id {
            worker.leases.retain(|_, since| since.elapsed() < MAX_RENEWED_FOR);
            if worker.time_since_given_up().is_some() {
                continue;
            }
            let older =
                worker.leases.iter().filter(|(_, since)| since.elapsed() >= RENEWAL_INTERVAL / 2);
            let tokens = Vec::from_iter(older.map(|(token, _)| token.clone()));
            let batches = tokens.chunks(limits::SETTLEMENTS);
            due.extend(batches.map(|batch| (consumer.clone(), batch.to_vec())));
        }
        self.leases = self.by_id.values().map(|worker| worker.leases.len()).sum();
        due
    }
}

fn settlements(tokens: &[Bytes], action: Action, duration_ms: u32) -> Vec<Settlement> {
    let settlement = |token: &Bytes| Settlement {
        token: token.clone(),
        action,
        duration_ms: Some(duration_ms),
        reason: String::new(),
    };
    tokens.iter().map(settlement).collect()
}

pub struct LeaseRenewer {
    broker: Arc<Broker>,
    workers: Mutex<Workers>,
}

impl LeaseRenewer {
    pub fn start(broker: Arc<Broker>) -> Arc<Self> {
        let renewer = Arc::new(Self { broker, workers: Mutex::default() });
        renewer.broker.env().spawn(renewer.clone().run());
        renewer
    }

    /// As `Subscriptions::receive`, but this node keeps the leases alive, until the worker has been silent for
    /// `max_silence`.
    pub async fn receive(
        &self,
        consumer: &ConsumerId,
        connection: &Arc<Meter>,
        max_silence: Duration,
        request: ReceiveRequest<'_>,
    ) -> Result<Vec<Delivery>, Error> {
        let (caller, plan) = (&consumer.caller, request.plan);
        require_worker(&self.broker.authenticate(caller)?, &plan.topic, &plan.name)?;
        limits::check_name("client id", &consumer.name)?;
        let mut presence = self.workers.lock().admit(consumer, connection, max_silence)?;
        let deliveries = tokio::select! {
            biased;
            deliveries = self.broker.subscriptions.receive(caller, ReceiveRequest { lease_ms: LEASE_MS, ..request }) => deliveries?,
            _ = presence.changed() => Vec::new(),
        };
        self.workers.lock().keep(consumer, &deliveries);
        Ok(deliveries)
    }

    pub fn note_alive(&self, consumer: &ConsumerId, connection: &Arc<Meter>) {
        if let Some(worker) = self.workers.lock().by_id.get_mut(consumer) {
            worker.note_alive(connection);
        }
    }

    /// The worker has settled these.
    pub fn forget<'a>(&self, consumer: &ConsumerId, tokens: impl Iterator<Item = &'a Bytes>) {
        let mut workers = self.workers.lock();
        tokens.for_each(|token| workers.forget(consumer, token));
    }

    /// The worker is leaving, so others get its records at once.
    pub async fn release_all(&self, consumer: &ConsumerId) -> Result<(), Error> {
        let tokens = {
            let mut workers = self.workers.lock();
            let leases = workers.by_id.remove(consumer).map(|it| it.leases).unwrap_or_default();
            workers.leases -= leases.len();
            Vec::from_iter(leases.into_keys())
        };
        for some in tokens.chunks(limits::SETTLEMENTS) {
            self.broker
                .subscriptions
                .settle(&consumer.caller, settlements(some, Action::Release, 0))
                .await?;
        }
        Ok(())
    }

    async fn run(self: Arc<Self>) {
        loop {
            sleep(RENEWAL_INTERVAL).await;
            let due = self.workers.lock().due_renewals();
            stream::iter(due)
                .for_each_concurrent(CONCURRENT_RENEWALS, |(consumer, tokens)| {
                    self.renew(consumer, tokens)
                })
                .await;
        }
    }

    async fn renew(&self, consumer: ConsumerId, tokens: Vec<Bytes>) {
        match self
            .broker
            .subscriptions
            .settle(&consumer.caller, settlements(&tokens, Action::Extend, LEASE_MS))
            .await
        {
            Ok(renewed) => {
                self.forget(&consumer, tokens.iter().zip(renewed).filter(|it| !it.1).map(|it| it.0))
            }
            // There are two more turns before they run out.
            Err(error) => {
                tracing::debug!(error = %Failure::from(error), "cannot renew a worker's leases")
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use raftlog_runtime::net::MemoryPool;

    use super::*;

    const MAX_SILENCE: Duration = Duration::from_secs(120);

    /// The second at which the lease of a worker runs out, if it does within ten minutes.
    async fn lease_end(stays_connected: bool, heartbeat_seconds: u64) -> Option<u64> {
        let connect = || MemoryPool::unlimited().meter([127, 0, 0, 1].into());
        let connection = stays_connected.then(connect);
        let current_connection = || connection.clone().unwrap_or_else(connect);
        let consumer = ConsumerId { caller: Caller::Anonymous, name: "worker".into() };
        let mut workers = Workers::default();
        workers.admit(&consumer, &current_connection(), MAX_SILENCE).unwrap();
        workers.keep(&consumer, &[Delivery { lease: "lease".into(), ..Delivery::default() }]);

        let lease_seconds = u64::from(LEASE_MS / 1000);
        let mut end = lease_seconds;
        for second in (0..600).step_by(RENEWAL_INTERVAL.as_secs() as usize).skip(1) {
            tokio::time::advance(RENEWAL_INTERVAL).await;
            if second >= end {
                return Some(end);
            }
            if !workers.due_renewals().is_empty() {
                end = second + lease_seconds;
            }
            if second % heartbeat_seconds == 0 {
                workers.by_id.get_mut(&consumer).unwrap().note_alive(&current_connection());
            }
        }
        None
    }

    #[tokio::test(start_paused = true)]
    async fn a_worker_with_slow_heartbeats_keeps_its_lease() {
        assert_eq!(lease_end(true, 30).await, None);
        assert_eq!(lease_end(true, 115).await, None);
        assert_eq!(lease_end(false, 30).await, None);
    }

    #[tokio::test(start_paused = true)]
    async fn a_silent_worker_loses_its_lease_sooner_if_its_connection_has_closed() {
        assert_eq!(lease_end(false, u64::MAX).await, Some(40));
        assert_eq!(lease_end(true, u64::MAX).await, Some(135));
    }
}
