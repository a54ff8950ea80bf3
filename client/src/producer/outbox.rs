//! The bounded buffer between a producer's callers and its sender. It gathers records in batches.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use futures_util::FutureExt;
use futures_util::future::Shared;
use parking_lot::Mutex;
use raftlog_proto::limits;
use tokio::sync::{AcquireError, Notify, Semaphore, SemaphorePermit, SetOnce, oneshot};

use super::Receipt;
use crate::{Appended, Error, Record};

const BUFFER_BYTES: usize = 16 << 20;
/// A batch takes no more records past this size. Larger batches would only pipeline worse.
const FULL_BATCH_BYTES: usize = 256 << 10;
/// How much a caller queues for each unit of its task's cooperative budget.
const BYTES_PER_WAIT: usize = 4 << 10;

pub(super) type SharedAnswer = Shared<oneshot::Receiver<Result<Appended, Error>>>;

pub(super) struct Batch {
    pub(super) records: Vec<Record>,
    pub(super) reply: Reply,
    bytes: usize,
    answer: SharedAnswer,
}

/// What is needed to answer the callers of a batch, and to free its room in the buffer.
pub(super) struct Reply {
    sender: oneshot::Sender<Result<Appended, Error>>,
    records: u64,
    buffer_bytes: usize,
}

impl Reply {
    /// About the size of its batch.
    pub(super) fn bytes(&self) -> usize {
        self.buffer_bytes - self.records as usize * size_of::<Record>()
    }
}

/// Which batch a sender is ready for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Ready {
    ForAny,
    /// Only for a batch that can take no more records, because another has been begun behind it.
    ForFull,
}

pub(super) struct Outbox {
    state: Mutex<State>,
    room: Semaphore,
    /// All that has ever been reserved, wrapping around.
    reserved_bytes: AtomicUsize,
    changed: Notify,
    failure: Arc<SetOnce<Error>>,
}

#[derive(Default)]
struct State {
    unsent: VecDeque<Batch>,
    latest: Option<SharedAnswer>,
    acknowledged: u64,
    closed: bool,
}

impl Outbox {
    pub(super) fn new(failure: Arc<SetOnce<Error>>) -> Self {
        Self {
            state: Mutex::default(),
            room: Semaphore::new(BUFFER_BYTES),
            reserved_bytes: AtomicUsize::new(0),
            changed: Notify::new(),
            failure,
        }
    }

    /// tokio makes a task yield after 128 waits, even if none had to wait. Were each record a wait,
    /// a caller with short records would give way to the sender long before a batch is full.
    async fn reserve(&self, bytes: usize) -> Result<SemaphorePermit<'_>, AcquireError> {
        let before = self.reserved_bytes.fetch_add(bytes, Ordering::Relaxed);
        let must_use_budget = before % BYTES_PER_WAIT + bytes >= BYTES_PER_WAIT;
        if !must_use_budget && let Ok(permit) = self.room.try_acquire_many(bytes as u32) {
            return Ok(permit);
        }
        self.room.acquire_many(bytes as u32).await
    }

    /// Adds records of `bytes` encoded bytes, all to the same batch.
    pub(super) async fn push(
        &self,
        records: impl ExactSizeIterator<Item = Record>,
        bytes: usize,
    ) -> Result<Receipt, Error> {
        let count = records.len();
        let buffer_bytes = bytes + count * size_of::<Record>();
        let permit = self.reserve(buffer_bytes).await;
        let mut state = self.state.lock();
        if let Some(error) = self.failure.get() {
            return Err(error.clone());
        }
        permit.map_err(|_| Error::Stopped)?.forget();

        let fits = |batch: &mut Batch| {
            batch.bytes + bytes <= FULL_BATCH_BYTES
                && batch.records.len() + count <= limits::BATCH_RECORDS
        };
        let mut batch = state.unsent.pop_back_if(fits).unwrap_or_else(|| {
            let (sender, receiver) = oneshot::channel();
            let answer = receiver.shared();
            state.latest = Some(answer.clone());
            self.changed.notify_one();
            let reply = Reply { sender, records: 0, buffer_bytes: 0 };
            Batch { records: Vec::new(), reply, bytes: 0, answer }
        });
        let receipt = Receipt { answer: batch.answer.clone(), position: batch.reply.records };
        batch.records.extend(records);
        batch.bytes += bytes;
        batch.reply.records += count as u64;
        batch.reply.buffer_bytes += buffer_bytes;
        state.unsent.push_back(batch);
        Ok(receipt)
    }

    /// Waits for the next batch. `None` once the producer has been dropped and nothing is left. Cancel-safe.
    pub(super) async fn pop(&self, ready: Ready) -> Option<Batch> {
        let left_to_fill = usize::from(ready == Ready::ForFull);
        loop {
            {
                let mut state = self.state.lock();
                if state.closed || state.unsent.len() > left_to_fill {
                    return state.unsent.pop_front();
                }
            }
            self.changed.notified().await;
        }
    }

    pub(super) fn acknowledge(&self, reply: Reply, appended: Appended) {
        self.state.lock().acknowledged += reply.records;
        self.room.add_permits(reply.buffer_bytes);
        // This fails only if every receipt was dropped, which callers may do.
        reply.sender.send(Ok(appended)).ok();
    }

    /// Ends the producer, and fails the batches in `sent` and all that are waiting.
    pub(super) fn fail(&self, sent: impl Iterator<Item = Reply>, error: &Error) {
        let mut state = self.state.lock();
        self.failure.set(error.clone()).ok();
        self.room.close();
        for reply in sent.chain(state.unsent.drain(..).map(|batch| batch.reply)) {
            reply.sender.send(Err(error.clone())).ok();
        }
    }

    pub(super) fn latest(&self) -> Option<Receipt> {
        self.state.lock().latest.clone().map(|answer| Receipt { answer, position: 0 })
    }

    pub(super) fn acknowledged(&self) -> u64 {
        self.state.lock().acknowledged
    }

    pub(super) fn close(&self) {
        self.state.lock().closed = true;
        self.changed.notify_one();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_short_record_does_not_take_the_room_that_a_long_one_waits_for() {
        let outbox = Outbox::new(Arc::default());
        let held = outbox.reserve(BUFFER_BYTES - 1000).await.unwrap();
        let mut long = std::pin::pin!(outbox.reserve(2000));
        assert!((&mut long).now_or_never().is_none());
        assert!(outbox.reserve(1).now_or_never().is_none());
        drop(held);
        assert_eq!(long.await.unwrap().num_permits(), 2000);
    }

    #[tokio::test]
    async fn a_caller_that_never_has_to_wait_still_lets_the_sender_run() {
        let outbox = Outbox::new(Arc::default());
        let sender = tokio::spawn(async {});
        let mut queued_bytes = 0;
        while !sender.is_finished() {
            outbox.reserve(100).await.unwrap().forget();
            queued_bytes += 100;
        }
        assert!((FULL_BATCH_BYTES..4 * FULL_BATCH_BYTES).contains(&queued_bytes), "{queued_bytes}");
    }
}
