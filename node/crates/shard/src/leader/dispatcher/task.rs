//! The leader's task for one subscription. It runs while workers call.
//!
//! The dispatcher commits one *lease batch* at a time. A lease batch is one entry, with all the
//! settlements that have come since the last batch, and a *choice* of records for all the workers that
//! wait. So the busier the subscription is, the more each commit carries.
//!
//! A record would take two commits to reach an idle worker: its own, and its lease's. So a dispatcher
//! with nothing to do *guesses*: it chooses from an append while that is still being proposed. The state
//! checks each choice, so a wrong guess leases nothing.
//!
//! Records that no worker can get, because of their tags or their keys, only move the cursors. Such a
//! choice is kept as a *draft*, and is logged with the next lease batch, or after a few seconds.

use std::num::NonZeroU64;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use raftlog_proto::Failure;
use raftlog_runtime::budgets::PagePermit;
use raftlog_runtime::env::Instant;
use raftlog_runtime::error::Error;
use raftlog_state::entry::command::lease_batch_body;
use raftlog_state::stored::{Choice, LeaseBatch};
use raftlog_state::subscriptions::{RecordId, Subscription};
use raftlog_state::{Applied, LeaseBatchOutcome, Refusal};
use raftlog_store::Subject;
use raftlog_store::queue::{self, Assigned, AssignmentInput, Chosen, Lookahead};
use tokio::sync::Notify;
use tokio::time::sleep_until;

use crate::Shard;
use crate::leader::Leadership;
use crate::leader::dispatcher::inbox::{PendingAck, PendingRequests, Waiter};
use crate::propose::{Class, Proposal};

const WORKERS_PER_BATCH: usize = 256;
const RECORD_BYTES_PER_BATCH: usize = 4 << 20;
const SETTLEMENT_BYTES_PER_BATCH: usize = 256 << 10;
/// A worker waits so much longer than it asked to, while the search for its records goes on.
pub const OVERTIME: Duration = Duration::from_secs(2);
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
/// A guess fails when other appends are in flight, and then only delays the real choice.
const PAUSE_AFTER_WRONG_GUESS: Duration = Duration::from_millis(200);
const DRAFT_LIFETIME: Duration = Duration::from_secs(5);
const DEAD_LETTER_BACKOFF: Duration = Duration::from_secs(1);

pub(super) struct Dispatcher {
    leadership: Arc<Leadership>,
    shard: Arc<Shard>,
    /// The subscription's id.
    id: u32,
    wake: Arc<Notify>,
    requests: PendingRequests,
    /// The settlements whose lease batch has been proposed, and may take effect.
    proposed_acks: Vec<PendingAck>,
    lookahead: Arc<Mutex<Lookahead>>,
    draft: Option<Draft>,
    /// Each choice begins with the next partition, so that none starves.
    choices_made: usize,
    /// No guess is made before this time.
    guesses_from: Instant,
    /// No dead letter is appended before this time.
    dead_letters_from: Instant,
    has_dead_lettering_failed: bool,
}

struct Draft {
    choice: Arc<Choice>,
    /// When the choice is to be logged, even with nothing else.
    due: Instant,
}

impl Dispatcher {
    pub fn new(leadership: Arc<Leadership>, id: u32, wake: Arc<Notify>) -> Self {
        Self {
            shard: leadership.shard.clone(),
            leadership,
            id,
            wake,
            requests: PendingRequests::default(),
            proposed_acks: Vec::new(),
            lookahead: Arc::default(),
            draft: None,
            choices_made: 0,
            guesses_from: Instant::now(),
            dead_letters_from: Instant::now(),
            has_dead_lettering_failed: false,
        }
    }

    /// Serves until the dispatcher is idle, fails, or its term ends. Unless it has failed, the requests
    /// that it has not acted on get no answer, and so are tried again.
    pub async fn run(mut self) {
        let ended = self.leadership.ended.clone();
        let failure = tokio::select! {
            biased;
            served = self.serve() => served.err(),
            () = ended.cancelled() => None,
        };
        let mut late = self.leadership.dispatchers.close(self.id);
        for ack in self.proposed_acks.drain(..) {
            ack.reply.send(Err(Error::LeaderChanged)).ok();
        }
        if let Some(error) = failure {
            self.requests.waiters.append(&mut late.waiters);
            self.proposed_acks.extend(self.requests.acks.drain(..).chain(late.acks));
            self.fail(error);
        }
    }

    /// Returns once nobody has called for a while.
    async fn serve(&mut self) -> Result<(), Error> {
        // A new leader has yet to apply the lease batches of the last leader.
        self.shard.read_barrier().await?;
        let mut changes =
            self.shard.watch([Subject::Subscriptions(self.subscription()?.topic.clone())]);
        let mut last_called = Instant::now();
        loop {
            let first_new_waiter = self.requests.waiters.len();
            self.leadership.dispatchers.collect(self.id, &mut self.requests);
            let subscription = self.subscription()?;
            if !self.requests.waiters.is_empty() || !self.requests.acks.is_empty() {
                last_called = Instant::now();
            }
            self.answer_repeats(&subscription, first_new_waiter).await?;
            self.requests.waiters.retain(|waiter| !waiter.reply.is_closed());
            self.dead_letter().await;
            let may_have_more = self.dispatch(&subscription).await.unwrap_or_else(|error| {
                self.fail(error);
                true
            });
            let overtime = if may_have_more { OVERTIME } else { Duration::ZERO };
            self.dismiss(|waiter| waiter.deadline + overtime <= Instant::now());
            if may_have_more {
                continue;
            }

            let is_awaited = !self.requests.waiters.is_empty();
            let next = self.next_timer(&subscription);
            drop(subscription);
            let idle_at = last_called + IDLE_TIMEOUT;
            tokio::select! {
                biased;
                () = self.wake.notified() => {}
                _ = changes.changed(), if is_awaited => {}
                () = sleep_until(next.map_or(idle_at, |at| at.min(idle_at))) => {
                    if !is_awaited && Instant::now() >= idle_at {
                        return Ok(());
                    }
                }
            }
        }
    }

    /// The next time at which there is something to do, even if nobody calls and nothing is appended.
    fn next_timer(&self, subscription: &Subscription) -> Option<Instant> {
        let is_awaited = !self.requests.waiters.is_empty();
        let deadlines = self.requests.waiters.iter().map(|waiter| waiter.deadline);
        let redelivery_ms = subscription.next_redelivery_ms().filter(|_| is_awaited);
        let exhaustion_ms = subscription.next_exhaustion_ms();
        let dead_letter =
            exhaustion_ms.map(|due_ms| self.instant_of(due_ms).max(self.dead_letters_from));
        let redelivery = redelivery_ms.map(|due_ms| self.instant_of(due_ms));
        let draft = self.draft.as_ref().map(|draft| draft.due);
        deadlines.chain(redelivery).chain(dead_letter).chain(draft).min()
    }

    fn subscription(&self) -> Result<Arc<Subscription>, Error> {
        let gone = || Error::Refused { refusal: Refusal::NoSuchSubscription, topic: String::new() };
        self.shard.state().subscriptions.get(self.id).cloned().ok_or_else(gone)
    }

    /// When the retention clock will show `due_ms`, but at least a millisecond from now.
    fn instant_of(&self, due_ms: u64) -> Instant {
        let now = Instant::now();
        let wait_ms = due_ms.saturating_sub(self.shard.clock_ms()).max(1);
        now + Duration::from_millis(wait_ms)
    }

    /// A worker repeats a request whose answer was lost. This answers each new waiter that is such a
    /// repeat, with the leases that its request was granted and that are still live.
    async fn answer_repeats(
        &mut self,
        subscription: &Subscription,
        first_new_waiter: usize,
    ) -> Result<(), Error> {
        for place in (first_new_waiter..self.requests.waiters.len()).rev() {
            let request_id = NonZeroU64::new(self.requests.waiters[place].limits.request_id);
            let leases = request_id.map_or(Vec::new(), |id| subscription.leases_for(id));
            if leases.is_empty() {
                continue;
            }
            let live = self.shard.search(move |store| queue::leased(store, &leases)).await?;
            if !live.is_empty()
                && let Some(waiter) = self.requests.waiters.remove(place)
            {
                let signer = self.shard.token_signer();
                let deliveries = live
                    .into_iter()
                    .map(|(lease, assigned)| signer.delivery(subscription, &lease, assigned));
                waiter.reply.send(Ok(deliveries.collect())).ok();
            }
        }
        Ok(())
    }

    /// Makes a choice, and commits a lease batch if there is anything to log. Returns whether there may
    /// be more to do at once.
    async fn dispatch(&mut self, subscription: &Subscription) -> Result<bool, Error> {
        self.draft.take_if(|draft| draft.choice.revision != subscription.revision);
        let (Chosen { choice, epoch, assigned, is_cut_short, .. }, _permit) =
            self.choose(subscription).await?;
        // A guess that leases nothing saves no time.
        let choice = choice.filter(|choice| choice.after.is_none() || !choice.grants.is_empty());
        let draft = self.draft.take();
        let due = draft.as_ref().map_or(Instant::now() + DRAFT_LIFETIME, |draft| draft.due);
        let choice = choice.or_else(|| draft.map(|draft| Arc::unwrap_or_clone(draft.choice)));
        if self.requests.acks.is_empty() {
            let may_wait = |choice: &Choice| {
                !is_cut_short && Instant::now() < due && queue::may_wait(choice, subscription)
            };
            if choice.as_ref().is_none_or(may_wait) {
                self.draft = choice.map(|choice| Draft { choice: choice.into(), due });
                return Ok(is_cut_short);
            }
        }
        let is_guess = choice.as_ref().is_some_and(|choice| choice.after.is_some());
        let outcome =
            self.commit(subscription, LeaseBatch { choice, ..LeaseBatch::default() }).await?;
        match &outcome.attempts {
            Some(attempts) => self.deliver(&*self.subscription()?, epoch, assigned, attempts),
            None if is_guess => self.guesses_from = Instant::now() + PAUSE_AFTER_WRONG_GUESS,
            None => {}
        }
        // Before the answers, so that a worker that has rejected a record finds its dead letter.
        self.dead_letter().await;
        let mut settled = outcome.settled.iter().copied();
        for PendingAck { settlements, reply, .. } in self.proposed_acks.drain(..) {
            reply.send(Ok(settled.by_ref().take(settlements.len()).collect())).ok();
        }
        Ok(true)
    }

    /// Chooses records for the waiters. They come with their share of the readers' budget.
    async fn choose(&mut self, subscription: &Subscription) -> Result<(Chosen, PagePermit), Error> {
        let announced =
            self.requests.announced.take().filter(|_| Instant::now() >= self.guesses_from);
        if self.requests.waiters.is_empty() {
            return Ok(Default::default());
        }
        let has_work = self.has_work(subscription);
        // Records that are already in the log come before a guess.
        let announced = announced.filter(|_| !has_work);
        if !has_work && announced.is_none() {
            return Ok(Default::default());
        }
        self.choices_made += 1;
        let (permit, max_bytes) = self.shard.budgets.pages.take(RECORD_BYTES_PER_BATCH);
        let waiters = self.requests.waiters.iter().take(WORKERS_PER_BATCH);
        let input = AssignmentInput {
            subscription: self.id,
            workers: waiters.map(|waiter| waiter.limits).collect(),
            max_bytes,
            rotation: self.choices_made,
            draft: self.draft.as_ref().map(|draft| draft.choice.clone()),
        };
        let lookahead = self.lookahead.clone();
        let chosen = match announced {
            Some(body) => queue::choose_ahead(&self.shard.store, &input, &body)?,
            None => {
                let choose =
                    move |store: &Arc<_>| queue::choose(store, &input, &mut lookahead.lock());
                self.shard.search(choose).await?
            }
        };
        let permit = permit.shrink_to(chosen.bytes.min(max_bytes));
        Ok((chosen, permit))
    }

    /// Whether a choice could find anything beyond the draft.
    fn has_work(&self, subscription: &Subscription) -> bool {
        // The clock is read under the state's lock, so that the two belong together.
        let locked = self.shard.state();
        let state = locked.clone();
        let clock_ms = self.shard.clock_ms();
        drop(locked);
        let draft = self.draft.as_ref().map(|draft| &*draft.choice);
        queue::has_work(&state, subscription, draft, clock_ms)
    }

    /// Adds the settlements that wait to the lease batch, and commits the batch.
    async fn commit(
        &mut self,
        subscription: &Subscription,
        mut batch: LeaseBatch,
    ) -> Result<Arc<LeaseBatchOutcome>, Error> {
        let has_reasons = |ack: &PendingAck| {
            ack.settlements.iter().any(|settlement| !settlement.reason.is_empty())
        };
        let mut removals_held = None;
        if self.requests.acks.iter().any(has_reasons) {
            removals_held = Some(self.shard.hold_back_removals().await);
        }
        let Ok(leader) = self.leadership.right_to_propose().await else {
            // `run` sees the end of the term too.
            return std::future::pending().await;
        };
        let mut bytes = 0;
        let mut permits = Vec::new();
        while bytes < SETTLEMENT_BYTES_PER_BATCH
            && let Some(ack) = self.requests.acks.pop_front()
        {
            bytes += ack.bytes;
            batch.settlements.extend_from_slice(&ack.settlements);
            permits.push(ack.permit.clone());
            self.proposed_acks.push(ack);
        }
        if removals_held.is_some() {
            drop_reasons_of_removed(&mut batch, &*self.subscription()?);
        }
        batch.subscription = self.id;
        batch.clock_ms = self.shard.clock_ms();
        let proposal = Proposal {
            subject: subscription.topic.to_string(),
            in_term: Some(leader.term()),
            permit: Some(Arc::new(permits)),
            ..Proposal::of_job(Class::Position, lease_batch_body(&batch))
        };
        let pending = leader.propose(proposal)?;
        drop(removals_held);
        match pending.committed().await?.applied {
            Some(Applied::LeaseBatch(outcome)) => Ok(outcome),
            _ => Err(Error::LeaderChanged),
        }
    }

    /// Answers the waiters that have been granted leases. `attempts` has a number for each assigned
    /// record, which is 0 if the state did not grant that lease.
    fn deliver(
        &mut self,
        subscription: &Subscription,
        epoch: u64,
        assigned: Vec<Assigned>,
        attempts: &[u32],
    ) {
        let signer = self.shard.token_signer();
        let waiters = assigned.iter().map(|record| record.worker + 1).max().unwrap_or(0);
        let mut deliveries_by_waiter = vec![Vec::new(); waiters];
        let granted = assigned.into_iter().zip(attempts).filter(|(_, attempt)| **attempt > 0);
        for (record, &attempt) in granted {
            let place = record.worker;
            let lease = record.id.lease(self.id, epoch, attempt);
            deliveries_by_waiter[place].push(signer.delivery(subscription, &lease, record));
        }
        // From the back, so that removing a waiter leaves the places before it as they are.
        for (place, deliveries) in deliveries_by_waiter.into_iter().enumerate().rev() {
            if !deliveries.is_empty()
                && let Some(waiter) = self.requests.waiters.remove(place)
            {
                // If the worker has gone, its leases run out.
                waiter.reply.send(Ok(deliveries)).ok();
            }
        }
    }

    /// Appends dead letters for the records whose attempts are used up, if there are any.
    async fn dead_letter(&mut self) {
        let next_ms = self.subscription().ok().and_then(|current| current.next_exhaustion_ms());
        if next_ms.is_none_or(|due_ms| due_ms > self.shard.clock_ms())
            || Instant::now() < self.dead_letters_from
        {
            return;
        }
        let id = self.id;
        let build = move |store: &Arc<_>| queue::dead_letter_entry(store, id);
        let appended = self.shard.commit_rewrite(build, None).await;
        let had_failed = std::mem::replace(&mut self.has_dead_lettering_failed, appended.is_err());
        if let Err(error) = appended {
            self.dead_letters_from = Instant::now() + DEAD_LETTER_BACKOFF;
            if !had_failed && let Ok(current) = self.subscription() {
                let topic = &*current.topic;
                let subscription = &*current.name;
                let error = Failure::from(error);
                tracing::warn!(topic, subscription, %error, "cannot append dead letters yet");
            }
        }
    }

    /// Tells some workers that there is nothing for them.
    fn dismiss(&mut self, is_done: impl Fn(&Waiter) -> bool) {
        if self.requests.waiters.iter().any(&is_done) {
            let (done, others) = self.requests.waiters.drain(..).partition(is_done);
            self.requests.waiters = others;
            for Waiter { reply, .. } in done {
                reply.send(Ok(Vec::new())).ok();
            }
        }
    }

    /// Answers all the workers that wait, and the settlements of the last lease batch.
    fn fail(&mut self, error: Error) {
        for ack in self.proposed_acks.drain(..) {
            ack.reply.send(Err(error.clone())).ok();
        }
        for waiter in self.requests.waiters.drain(..) {
            waiter.reply.send(Err(error.clone())).ok();
        }
    }
}

/// A reason often quotes its record, so it must not enter the log once the record has been erased.
fn drop_reasons_of_removed(batch: &mut LeaseBatch, subscription: &Subscription) {
    for settlement in &mut batch.settlements {
        let lease = settlement.lease.unwrap_or_default();
        let record = subscription.unsettled().get(&RecordId::new(lease.partition, lease.offset));
        if record.is_none_or(|record| record.is_removed) {
            settlement.reason.clear();
        }
    }
}
