//! One bound on the memory that clients' connections hold.
//!
//! Appends and pages have budgets, and wait or shrink when those are spent. Most of what a connection
//! holds cannot be refused like that, because it has arrived or been answered already: data in HTTP/2
//! windows, open calls, and answers that the client has not taken. So that memory is counted, on a [`Meter`]
//! for each connection. When all the meters together pass the limit, the client that holds the
//! most loses its largest connection, and can come back.
//!
//! Say that one address holds 10 MiB on each of nine connections, and another asks for 20 MiB on its only
//! one. With a limit of 100 MiB, one of the nine is closed, although it is neither the largest connection
//! nor the one that asked last. So a client cannot hide behind many small connections.

use std::collections::{BTreeMap, HashMap};
use std::future::poll_fn;
use std::io;
use std::net::IpAddr;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use futures_util::task::AtomicWaker;
use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use raftlog_client::net::{Traffic, transfer_time};

use crate::env::Instant;

/// What it takes to keep one piece of an answer queued, beyond its bytes.
const PIECE_OVERHEAD_BYTES: usize = 384;
/// A smaller answer is not worth closing a connection for.
const LARGE_ANSWER_BYTES: usize = 32 << 10;
/// How long a client gets to begin taking a large answer.
const STALL_TIMEOUT: Duration = Duration::from_secs(3);
/// A slow link excuses a connection for holding so much in large answers: a quarter of what all
/// readers share.
const MAX_EXCUSED_BYTES: usize = 16 << 20;

pub struct MemoryPool {
    limit_bytes: usize,
    used_bytes: AtomicUsize,
    /// What closed connections still hold, until their tasks have run.
    closing_bytes: AtomicUsize,
    meters: Mutex<HashMap<u64, Weak<Meter>>>,
    next_id: AtomicU64,
    closed_connections: Counter,
}

impl MemoryPool {
    pub fn new(limit_bytes: usize, closed_connections: Counter) -> Arc<Self> {
        Arc::new(Self {
            limit_bytes,
            used_bytes: AtomicUsize::new(0),
            closing_bytes: AtomicUsize::new(0),
            meters: Mutex::default(),
            next_id: AtomicU64::new(0),
            closed_connections,
        })
    }

    /// For the other nodes, which bound what they send themselves.
    pub fn unlimited() -> Arc<Self> {
        Self::new(usize::MAX, Counter::default())
    }

    pub fn used_bytes(&self) -> usize {
        self.used_bytes.load(Ordering::Relaxed)
    }

    pub fn meter(self: &Arc<Self>, from: IpAddr) -> Arc<Meter> {
        let meter = Arc::new(Meter {
            id: self.next_id.fetch_add(1, Ordering::Relaxed),
            from,
            pool: self.clone(),
            account: Mutex::default(),
            connection_task: AtomicWaker::new(),
            received: Arc::default(),
            sent: Traffic::default(),
        });
        self.meters.lock().insert(meter.id, Arc::downgrade(&meter));
        meter
    }

    /// Counts memory that is in use for clients, and is no one connection's.
    pub(crate) fn add_unmetered(&self, bytes: usize) {
        self.used_bytes.fetch_add(bytes, Ordering::Relaxed);
        self.enforce_limit();
    }

    pub(crate) fn remove_unmetered(&self, bytes: usize) {
        self.used_bytes.fetch_sub(bytes, Ordering::Relaxed);
    }

    /// Closes the connections that hold large answers and have stopped taking them.
    pub(crate) fn close_stalled(&self) {
        for meter in self.meters().iter().filter(|meter| meter.is_stalled()) {
            meter.close("it has stopped reading, and other readers need the memory of its pages");
        }
    }

    fn enforce_limit(&self) {
        while self.used_bytes() > self.limit_bytes {
            let Some(largest) = self.largest_of_the_largest_client() else { return };
            // Another thread may have made room meanwhile.
            if self.used_bytes() > self.limit_bytes {
                largest.close("the memory for clients is spent, and it holds the most");
            }
        }
    }

    fn largest_of_the_largest_client(&self) -> Option<Arc<Meter>> {
        let held = |meter: Arc<Meter>| (meter.bytes(), meter);
        let meters = Vec::from_iter(self.meters().into_iter().map(held));
        let mut by_client = HashMap::<IpAddr, usize>::new();
        for (bytes, meter) in &meters {
            *by_client.entry(meter.from).or_default() += bytes;
        }
        let largest =
            meters.into_iter().max_by_key(|(bytes, meter)| (by_client[&meter.from], *bytes));
        largest.map(|(_, meter)| meter)
    }

    fn meters(&self) -> Vec<Arc<Meter>> {
        self.meters.lock().values().filter_map(Weak::upgrade).collect()
    }
}

/// What one connection holds, and how its bytes are moving.
pub struct Meter {
    id: u64,
    from: IpAddr,
    pool: Arc<MemoryPool>,
    account: Mutex<Account>,
    /// Woken when the pool closes the connection.
    connection_task: AtomicWaker,
    pub received: Arc<Traffic>,
    pub sent: Traffic,
}

#[derive(Default)]
struct Account {
    bytes: usize,
    is_closed: bool,
    large_answer_bytes: usize,
    /// When each large answer that is still held was ready, by its number.
    large_answers: BTreeMap<u64, Instant>,
}

impl Meter {
    pub fn client_address(&self) -> IpAddr {
        self.from
    }

    /// Returns once the pool has closed the connection. Await it in the task that reads and writes.
    pub async fn closed(&self) {
        poll_fn(|context| match self.check_open(context) {
            Ok(()) => Poll::Pending,
            Err(_) => Poll::Ready(()),
        })
        .await;
    }

    /// For memory that is in use already. If the pool then passes its limit, some connection is closed.
    pub fn charge(self: &Arc<Self>, bytes: usize) -> Charge {
        let mut charge = Charge { meter: self.clone(), bytes: 0 };
        charge.resize(bytes);
        charge
    }

    /// For memory that can be refused. Such a charge leaves an eighth of the pool free, and so closes
    /// no connection.
    pub fn try_charge(self: &Arc<Self>, bytes: usize) -> Option<Charge> {
        let has_room = self.pool.used_bytes() + bytes <= self.pool.limit_bytes / 8 * 7;
        has_room.then(|| self.charge(bytes))
    }

    /// Counts a piece of an answer until its last byte has gone to the socket.
    pub fn until_sent(self: &Arc<Self>, piece: Bytes) -> Bytes {
        let number = (piece.len() >= LARGE_ANSWER_BYTES).then(|| {
            let mut account = self.account.lock();
            let number = account.large_answers.last_key_value().map_or(0, |(last, _)| last + 1);
            account.large_answers.insert(number, Instant::now());
            account.large_answer_bytes += piece.len();
            number
        });
        let charge = self.charge(piece.len() + PIECE_OVERHEAD_BYTES);
        Bytes::from_owner(Unsent { piece, charge, number })
    }

    /// Whether the pool is within its limit only by what closed connections are about to free.
    pub(crate) fn is_pool_overdrawn(&self) -> bool {
        let closing_bytes = self.pool.closing_bytes.load(Ordering::Relaxed);
        self.pool.used_bytes() + closing_bytes > self.pool.limit_bytes
    }

    /// Zero once the connection is closed, since closing it again would free nothing.
    fn bytes(&self) -> usize {
        let account = self.account.lock();
        if account.is_closed { 0 } else { account.bytes }
    }

    /// Fails once the pool has closed the connection. Until then, it has the caller woken by a closing.
    pub(crate) fn check_open(&self, context: &Context<'_>) -> io::Result<()> {
        self.connection_task.register(context.waker());
        if self.account.lock().is_closed { Err(io::ErrorKind::OutOfMemory.into()) } else { Ok(()) }
    }

    /// Whether a large answer has waited too long for the client to take it.
    ///
    /// Bytes that keep moving may be those of the large answers, or of other calls. They earn the connection
    /// the time in which the slowest supported link would carry the answers, unless those are too large.
    fn is_stalled(&self) -> bool {
        let account = self.account.lock();
        let bytes = account.large_answer_bytes;
        let is_excused = self.sent.is_flowing() && bytes <= MAX_EXCUSED_BYTES;
        let allowance = if is_excused { transfer_time(bytes) } else { Duration::ZERO };
        let oldest = account.large_answers.first_key_value();
        oldest.is_some_and(|(_, ready_at)| ready_at.elapsed() > STALL_TIMEOUT + allowance)
    }

    fn close(&self, cause: &str) {
        let mut account = self.account.lock();
        if std::mem::replace(&mut account.is_closed, true) {
            return;
        }
        let bytes = account.bytes;
        self.pool.closing_bytes.fetch_add(bytes, Ordering::Relaxed);
        self.pool.used_bytes.fetch_sub(bytes, Ordering::Relaxed);
        drop(account);
        self.pool.closed_connections.inc();
        tracing::warn!(from = %self.from, bytes, cause, "closed a client's connection");
        self.connection_task.wake();
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        self.pool.meters.lock().remove(&self.id);
    }
}

/// Bytes on a meter. Dropping the charge takes them off.
pub struct Charge {
    meter: Arc<Meter>,
    bytes: usize,
}

impl Charge {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn grow(&mut self, bytes: usize) {
        self.resize(self.bytes + bytes);
    }

    pub fn shrink(&mut self, bytes: usize) {
        self.resize(self.bytes.saturating_sub(bytes));
    }

    pub fn resize(&mut self, bytes: usize) {
        let before = std::mem::replace(&mut self.bytes, bytes);
        let pool = &self.meter.pool;
        let mut account = self.meter.account.lock();
        let total = if account.is_closed { &pool.closing_bytes } else { &pool.used_bytes };
        account.bytes = account.bytes + bytes - before;
        if bytes > before {
            total.fetch_add(bytes - before, Ordering::Relaxed);
            drop(account);
            pool.enforce_limit();
        } else {
            total.fetch_sub(before - bytes, Ordering::Relaxed);
        }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.resize(0);
    }
}

/// A piece of an answer, which stays on its meter until the last reference to its bytes is dropped.
struct Unsent {
    piece: Bytes,
    charge: Charge,
    /// The key in `Account::large_answers`. Only a large answer has one.
    number: Option<u64>,
}

impl AsRef<[u8]> for Unsent {
    fn as_ref(&self) -> &[u8] {
        &self.piece
    }
}

impl Drop for Unsent {
    fn drop(&mut self) {
        if let Some(number) = self.number {
            let mut account = self.charge.meter.account.lock();
            account.large_answer_bytes -= self.piece.len();
            account.large_answers.remove(&number);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;
    use std::task::Waker;

    use tokio::time::advance;

    use super::*;

    const MIB: usize = 1 << 20;

    fn pool_with<const N: usize>() -> (Arc<MemoryPool>, [Arc<Meter>; N]) {
        let pool = MemoryPool::new(100 * MIB, Counter::default());
        let meters = std::array::from_fn(|_| pool.meter(Ipv4Addr::LOCALHOST.into()));
        (pool, meters)
    }

    fn is_open(meter: &Arc<Meter>) -> bool {
        meter.check_open(&Context::from_waker(Waker::noop())).is_ok()
    }

    #[test]
    fn past_the_limit_the_largest_holder_is_closed_whoever_asked_last() {
        let (pool, meters) = pool_with::<3>();
        let charges =
            [(0, 30), (1, 60), (2, 20)].map(|(index, mib)| meters[index].charge(mib * MIB));
        assert_eq!(meters.each_ref().map(is_open), [true, false, true]);
        assert_eq!((pool.used_bytes(), pool.closed_connections.get()), (50 * MIB, 1));
        drop(charges);
        assert_eq!(pool.used_bytes(), 0);
    }

    #[test]
    fn a_client_with_many_small_connections_goes_before_one_with_a_large_one() {
        let (pool, many) = pool_with::<9>();
        let _charges = many.each_ref().map(|meter| meter.charge(10 * MIB));
        let other = pool.meter(Ipv4Addr::new(127, 0, 0, 2).into());
        let _charge = other.charge(20 * MIB);
        assert!(is_open(&other));
        assert_eq!(pool.closed_connections.get(), 1);
    }

    #[test]
    fn the_pool_is_overdrawn_until_a_closed_connection_has_let_go() {
        let (_pool, [large, small]) = pool_with();
        let closed = large.charge(90 * MIB);
        let _kept = small.charge(20 * MIB);
        assert!(!is_open(&large) && small.is_pool_overdrawn());
        drop(closed);
        assert!(!small.is_pool_overdrawn());
    }

    #[test]
    fn memory_that_can_be_refused_leaves_room_in_the_pool() {
        let (_pool, [meter]) = pool_with();
        let _held = meter.try_charge(87 * MIB).unwrap();
        assert!(meter.try_charge(MIB).is_none());
    }

    #[tokio::test(start_paused = true)]
    async fn a_live_call_does_not_excuse_the_many_stalled_ones_beside_it() {
        let (pool, [meter]) = pool_with();
        let answer = || meter.until_sent(vec![0; MIB].into());
        let _untaken: [Bytes; 20] = std::array::from_fn(|_| answer());
        advance(STALL_TIMEOUT * 2).await;
        drop(answer());
        meter.sent.count(MIB);
        pool.close_stalled();
        assert!(!is_open(&meter));
    }

    #[tokio::test(start_paused = true)]
    async fn only_a_connection_that_leaves_a_large_answer_untaken_is_stalled() {
        let (pool, meters) = pool_with::<4>();
        let [_stalled, slow, _with_small_answer, _idle] = &meters;
        let _answers = [(0, MIB), (1, MIB), (2, 100)]
            .map(|(index, bytes)| meters[index].until_sent(vec![0; bytes].into()));
        advance(STALL_TIMEOUT * 2).await;
        slow.sent.count(50_000);
        pool.close_stalled();
        assert_eq!(meters.each_ref().map(is_open), [false, true, true, true]);
    }
}
