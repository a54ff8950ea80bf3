//! Hands proposals to Raft in their order, and puts the appends that wait at the same time into one entry.
//!
//! Much of what an entry costs does not depend on its size: Raft's bookkeeping, a frame in the log, a part of a
//! message to each follower. So proposals go through a queue, and one task takes all that has gathered there
//! since it last ran. Nothing waits for a timer. A lone append gets an entry to itself at once, and entries grow
//! with the load, as flush groups do.
//!
//! Each append keeps its own tracker. The state applies each by itself, so each has its own answer and timings.

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;
use raftlog_core::Flush;
use raftlog_state::entry::batches::{Room, joined};
use tokio::sync::Notify;

use crate::raft::Replica;
use crate::raft::tracker::{Abort, ProposalTracker};

/// Copying a larger append would cost more than an entry of its own does.
const MAX_JOINED_BYTES: usize = 128 << 10;

pub(crate) struct Submission {
    pub body: Bytes,
    /// Only for an append that may share its entry: what its payload unpacks to.
    pub unpacked_bytes: Option<usize>,
    pub flush: Flush,
    pub in_term: Option<u64>,
    pub tracker: Arc<ProposalTracker>,
}

/// The limit on proposals in flight bounds the queue.
#[derive(Default)]
pub(crate) struct Submissions {
    queue: Mutex<Queue>,
    wake: Notify,
}

#[derive(Default)]
struct Queue {
    waiting: VecDeque<Submission>,
    /// How many [`Burst`]s there are.
    bursts: usize,
    is_closed: bool,
}

/// While this lives, more proposals are about to follow, and new ones wake nobody. Never hold it across an `await`.
pub struct Burst(Arc<Submissions>);

impl Drop for Burst {
    fn drop(&mut self) {
        let mut queue = self.0.queue.lock();
        queue.bursts -= 1;
        if !queue.waiting.is_empty() {
            self.0.wake.notify_one();
        }
    }
}

/// Closes the queue, however the task that empties it ends.
struct CloseOnDrop(Arc<Submissions>);

impl Drop for CloseOnDrop {
    fn drop(&mut self) {
        let mut queue = self.0.queue.lock();
        queue.is_closed = true;
        queue.waiting.drain(..).for_each(|submission| submission.tracker.abort(Abort::NotLeader));
    }
}

impl Submissions {
    /// Whatever becomes of the proposal is marked on its tracker.
    pub fn push(&self, submission: Submission) {
        let mut queue = self.queue.lock();
        if queue.is_closed {
            return submission.tracker.abort(Abort::NotLeader);
        }
        queue.waiting.push_back(submission);
        if queue.bursts == 0 {
            self.wake.notify_one();
        }
    }

    pub fn begin_burst(self: &Arc<Self>) -> Burst {
        self.queue.lock().bursts += 1;
        Burst(self.clone())
    }

    /// `room` is that of an empty entry. It never returns.
    pub fn submit_to(
        self: Arc<Self>,
        replica: Arc<Replica>,
        room: Room,
    ) -> impl Future<Output = ()> {
        let submissions = CloseOnDrop(self);
        async move {
            let Self { queue, wake } = &*submissions.0;
            loop {
                let sharing = take_entry(&mut queue.lock().waiting, room);
                let Some(&Submission { flush, in_term, .. }) = sharing.first() else {
                    wake.notified().await;
                    continue;
                };
                let body = match &sharing[..] {
                    [only] => only.body.clone(),
                    several => joined(several.iter().map(|submission| &submission.body[..])),
                };
                let trackers = sharing.into_iter().map(|submission| submission.tracker).collect();
                replica.submit(body, flush, in_term, trackers).await;
            }
        }
    }
}

/// Takes the proposals of the next entry.
fn take_entry(waiting: &mut VecDeque<Submission>, mut room: Room) -> Vec<Submission> {
    let Some(first) = waiting.front() else { return Vec::new() };
    let shares = |next: &&Submission| {
        let fits = |unpacked_bytes| {
            next.body.len() <= MAX_JOINED_BYTES && room.take(next.body.len(), unpacked_bytes)
        };
        (next.flush, next.in_term) == (first.flush, first.in_term)
            && next.unpacked_bytes.is_some_and(fits)
    };
    let count = waiting.iter().take_while(shares).count();
    waiting.drain(..count.max(1)).collect()
}

#[cfg(test)]
mod tests {
    use raftlog_runtime::env::Instant;
    use raftlog_runtime::stage::Stage;

    use super::*;

    const SMALL: (usize, Option<usize>) = (100, Some(0));
    const NO_APPEND: (usize, Option<usize>) = (100, None);

    /// How many proposals each entry gets. A proposal is its size, and what it unpacks to.
    fn entries_of(proposals: &[(usize, Option<usize>)]) -> Vec<usize> {
        let submission = |&(bytes, unpacked_bytes): &(usize, _)| Submission {
            body: vec![0; bytes].into(),
            unpacked_bytes,
            flush: Flush::Now,
            in_term: None,
            tracker: ProposalTracker::new(Instant::now(), Stage::Apply, None),
        };
        let mut waiting = proposals.iter().map(submission).collect();
        let counts = std::iter::repeat_with(|| take_entry(&mut waiting, Room::new(1 << 30)).len());
        counts.take_while(|&count| count > 0).collect()
    }

    #[test]
    fn appends_share_an_entry_and_overtake_no_other_proposal() {
        assert_eq!(entries_of(&[SMALL, SMALL, NO_APPEND, NO_APPEND, SMALL]), [2, 1, 1, 1]);
    }

    #[test]
    fn a_large_append_is_not_copied() {
        assert_eq!(entries_of(&[SMALL, (MAX_JOINED_BYTES + 1, Some(0)), SMALL, SMALL]), [1, 1, 2]);
    }

    #[test]
    fn an_entry_is_bounded_both_as_it_is_and_unpacked() {
        assert_eq!(entries_of(&[(100 << 10, Some(0)); 25]), [10, 10, 5]);
        assert_eq!(entries_of(&[(100, Some(3 << 20)); 3]), [2, 1]);
    }
}
