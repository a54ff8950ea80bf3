//! Renews the leases of push consumers, which never do so themselves.
//!
//! A push consumer expects to keep a message for as long as its listener runs, and expects the server to notice
//! if it dies. A long lease would delay the redelivery after a crash, and a short lease would run out under a
//! slow listener. So the node takes a lease of 20 s, and extends it every 5 s while the consumer shows signs of
//! life: a receive, a settlement or a heartbeat.
//!
//! Heartbeats may be far apart, so a consumer whose connection is open may be silent for minutes. A closed
//! connection most often means that the process has died, so renewals then stop after 25 s of silence. They
//! resume if the consumer calls again before its leases run out.
//!
//! None of this is stored. If the node dies, the leases run out, unless they are settled through another node.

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

use crate::rocketmq::retry::retry_until;

const LEASE_MS: u32 = 20_000;
const RENEWAL_INTERVAL: Duration = Duration::from_secs(5);
/// With the lease that follows, this outlasts the 30 s between the slowest client's heartbeats.
const MAX_SILENCE_WHILE_DISCONNECTED: Duration = Duration::from_secs(25);
/// A consumer that sends heartbeats, but whose listener has hung, loses its message after this long.
const MAX_RENEWED_FOR: Duration = Duration::from_secs(3 * 3600);
const MAX_CONSUMERS: usize = 10_000;
const MAX_LEASES: usize = 100_000;
const CONCURRENT_RENEWALS: usize = 64;

/// A client chooses its own name, so its token is part of its id. Otherwise it could release another's leases.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct ConsumerId {
    pub caller: Caller,
    pub name: String,
}

struct Consumer {
    seen: Instant,
    /// The connection on which the consumer was last seen. Its meter lives for as long as it is open.
    connection: Weak<Meter>,
    /// How long the consumer may be silent while that connection is open.
    max_silence: Duration,
    /// Each lease's token, and when the consumer received it.
    leases: BTreeMap<Bytes, Instant>,
    /// The consumer's waiting receives end when this sender is dropped.
    presence: watch::Sender<()>,
}

impl Consumer {
    fn note_alive(&mut self, connection: &Arc<Meter>) {
        self.seen = Instant::now();
        self.connection = Arc::downgrade(connection);
    }

    /// For how long the consumer's leases have not been renewed, if it has been silent for too long.
    fn time_since_given_up(&self) -> Option<Duration> {
        let is_connected = self.connection.strong_count() > 0;
        let limit = if is_connected { self.max_silence } else { MAX_SILENCE_WHILE_DISCONNECTED };
        self.seen.elapsed().checked_sub(limit)
    }
}

#[derive(Default)]
struct Consumers {
    by_id: BTreeMap<ConsumerId, Consumer>,
    /// How many leases all the consumers have.
    leases: usize,
}

impl Consumers {
    /// Notes a consumer that is about to receive. The channel closes when the consumer is forgotten.
    fn admit(
        &mut self,
        id: &ConsumerId,
        connection: &Arc<Meter>,
        max_silence: Duration,
    ) -> Result<watch::Receiver<()>, Error> {
        if self.leases >= MAX_LEASES
            || (self.by_id.len() >= MAX_CONSUMERS && !self.by_id.contains_key(id))
        {
            return Err(Error::Overloaded("this node renews as many leases as it can".into()));
        }
        let consumer = self.by_id.entry(id.clone()).or_insert_with(|| Consumer {
            seen: Instant::now(),
            connection: Weak::new(),
            max_silence,
            leases: BTreeMap::new(),
            presence: watch::Sender::new(()),
        });
        consumer.note_alive(connection);
        Ok(consumer.presence.subscribe())
    }

    fn keep(&mut self, id: &ConsumerId, deliveries: &[Delivery]) {
        if let Some(Consumer { leases, .. }) = self.by_id.get_mut(id) {
            let before = leases.len();
            let now = Instant::now();
            // A copy, since a slice would keep the whole answer in memory.
            let tokens = deliveries.iter().map(|delivery| Bytes::copy_from_slice(&delivery.lease));
            leases.extend(tokens.map(|token| (token, now)));
            self.leases += leases.len() - before;
        }
    }

    fn forget(&mut self, id: &ConsumerId, token: &[u8]) {
        let forgotten = self.by_id.get_mut(id).and_then(|consumer| consumer.leases.remove(token));
        self.leases -= usize::from(forgotten.is_some());
    }

    /// Forgets the consumers whose leases have run out, and returns the leases to renew now.
    fn due_renewals(&mut self) -> Vec<(ConsumerId, Vec<Bytes>)> {
        let lease = Duration::from_millis(LEASE_MS.into());
        self.by_id
            .retain(|_, consumer| consumer.time_since_given_up().is_none_or(|time| time < lease));
        let mut due = Vec::new();
        for (id, consumer) in &mut self.by_id {
            consumer.leases.retain(|_, since| since.elapsed() < MAX_RENEWED_FOR);
            if consumer.time_since_given_up().is_some() {
                continue;
            }
            let older =
                consumer.leases.iter().filter(|(_, since)| since.elapsed() >= RENEWAL_INTERVAL / 2);
            let tokens = Vec::from_iter(older.map(|(token, _)| token.clone()));
            let batches = tokens.chunks(limits::SETTLEMENTS);
            due.extend(batches.map(|batch| (id.clone(), batch.to_vec())));
        }
        self.leases = self.by_id.values().map(|consumer| consumer.leases.len()).sum();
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
    consumers: Mutex<Consumers>,
}

impl LeaseRenewer {
    pub fn start(broker: Arc<Broker>) -> Arc<Self> {
        let renewer = Arc::new(Self { broker, consumers: Mutex::default() });
        renewer.broker.env().spawn(renewer.clone().run());
        renewer
    }

    /// As `Subscriptions::receive`, but this node renews the leases until the consumer has been silent for
    /// `max_silence`.
    pub async fn receive(
        &self,
        id: &ConsumerId,
        connection: &Arc<Meter>,
        max_silence: Duration,
        request: ReceiveRequest<'_>,
    ) -> Result<Vec<Delivery>, Error> {
        let caller = &id.caller;
        let plan = request.plan;
        require_worker(&self.broker.authenticate(caller)?, &plan.topic, &plan.name)?;
        limits::check_name("client id", &id.name)?;
        let mut presence = self.consumers.lock().admit(id, connection, max_silence)?;
        let request = ReceiveRequest { lease_ms: LEASE_MS, ..request };
        let deliveries = tokio::select! {
            biased;
            deliveries = self.broker.subscriptions.receive(caller, request) => deliveries?,
            _ = presence.changed() => Vec::new(),
        };
        self.consumers.lock().keep(id, &deliveries);
        Ok(deliveries)
    }

    pub fn note_alive(&self, id: &ConsumerId, connection: &Arc<Meter>) {
        if let Some(consumer) = self.consumers.lock().by_id.get_mut(id) {
            consumer.note_alive(connection);
        }
    }

    /// Stops renewing leases that have been settled or lost.
    pub fn forget<'a>(&self, id: &ConsumerId, tokens: impl Iterator<Item = &'a Bytes>) {
        let mut consumers = self.consumers.lock();
        tokens.for_each(|token| consumers.forget(id, token));
    }

    /// For a consumer that is shutting down. Other consumers get its messages at once.
    pub async fn release_all(&self, id: &ConsumerId, deadline: Instant) -> Result<(), Error> {
        let tokens = {
            let mut consumers = self.consumers.lock();
            let leases =
                consumers.by_id.remove(id).map(|consumer| consumer.leases).unwrap_or_default();
            consumers.leases -= leases.len();
            Vec::from_iter(leases.into_keys())
        };
        let no_pause_ms = 0;
        for batch in tokens.chunks(limits::SETTLEMENTS) {
            let releases = settlements(batch, Action::Release, no_pause_ms);
            let attempt = || self.broker.subscriptions.settle(&id.caller, releases.clone());
            retry_until(deadline, attempt).await?;
        }
        Ok(())
    }

    async fn run(self: Arc<Self>) {
        loop {
            sleep(RENEWAL_INTERVAL).await;
            let due = self.consumers.lock().due_renewals();
            let renew = |(id, tokens)| self.renew(id, tokens);
            stream::iter(due).for_each_concurrent(CONCURRENT_RENEWALS, renew).await;
        }
    }

    async fn renew(&self, id: ConsumerId, tokens: Vec<Bytes>) {
        let extensions = settlements(&tokens, Action::Extend, LEASE_MS);
        match self.broker.subscriptions.settle(&id.caller, extensions).await {
            Ok(renewed) => {
                let lost = tokens.iter().zip(renewed).filter(|(_, is_renewed)| !is_renewed);
                self.forget(&id, lost.map(|(token, _)| token));
            }
            // Two more renewals are due before the leases run out.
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

    const NO_HEARTBEATS: u64 = u64::MAX;

    #[derive(PartialEq)]
    enum Connection {
        StaysOpen,
        ClosesAfterEachCall,
    }

    /// The second at which a consumer's lease runs out, if it does within ten minutes.
    async fn lease_end(connection: Connection, heartbeat_seconds: u64) -> Option<u64> {
        let connect = || MemoryPool::unlimited().meter([127, 0, 0, 1].into());
        let connection = (connection == Connection::StaysOpen).then(connect);
        let current_connection = || connection.clone().unwrap_or_else(connect);
        let id = ConsumerId { caller: Caller::Anonymous, name: "worker".into() };
        let mut consumers = Consumers::default();
        consumers.admit(&id, &current_connection(), MAX_SILENCE).unwrap();
        consumers.keep(&id, &[Delivery { lease: "lease".into(), ..Delivery::default() }]);

        let lease_seconds = u64::from(LEASE_MS / 1000);
        let mut end = lease_seconds;
        for second in (0..600).step_by(RENEWAL_INTERVAL.as_secs() as usize).skip(1) {
            tokio::time::advance(RENEWAL_INTERVAL).await;
            if second >= end {
                return Some(end);
            }
            if !consumers.due_renewals().is_empty() {
                end = second + lease_seconds;
            }
            if second % heartbeat_seconds == 0 {
                consumers.by_id.get_mut(&id).unwrap().note_alive(&current_connection());
            }
        }
        None
    }

    #[tokio::test(start_paused = true)]
    async fn a_consumer_with_slow_heartbeats_keeps_its_lease() {
        assert_eq!(lease_end(Connection::StaysOpen, 30).await, None);
        assert_eq!(lease_end(Connection::StaysOpen, 115).await, None);
        assert_eq!(lease_end(Connection::ClosesAfterEachCall, 30).await, None);
    }

    #[tokio::test(start_paused = true)]
    async fn a_silent_consumer_loses_its_lease_sooner_if_its_connection_has_closed() {
        assert_eq!(lease_end(Connection::ClosesAfterEachCall, NO_HEARTBEATS).await, Some(40));
        assert_eq!(lease_end(Connection::StaysOpen, NO_HEARTBEATS).await, Some(135));
    }
}
