//! Appends that stay in order, without waiting for each other's answers.
//!
//! A pipeline has two halves. The [`Submitter`] hands each batch to the leader, and [`Answers`]
//! awaits their answers in the same order. What a failure ends is up to the owner:
//! [`Appender::append_in_order`] stops at the first, and a Kafka connection goes on.
//!
//! Each batch takes a [`Slot`] first, so only so many are unanswered. Some task must always be
//! awaiting the answers, even if the client takes none, because a batch keeps its share of the
//! memory budget until then.

use std::sync::Arc;

use futures_util::future::{self, BoxFuture};
use futures_util::{FutureExt, Stream, StreamExt, TryFutureExt};
use raftlog_cluster::router::{ForwardStream, Router, Routes, Target};
use raftlog_runtime::error::Error;
use raftlog_shard::Route;
use raftlog_shard::raft::Leader;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::time::timeout;
use tokio_stream::wrappers::ReceiverStream;

use crate::produce::Appender;
use crate::produce::append::Appended;
use crate::produce::batch::ValidatedBatch;

/// Past this many batches whose answers the client has not taken, no more of its stream is read.
pub(super) const MAX_UNANSWERED: usize = 1024;

/// A batch's place in a pipeline. Dropping it lets another batch in.
pub struct Slot {
    _permit: Option<OwnedSemaphorePermit>,
}

type Answer<E> = BoxFuture<'static, Result<Appended, E>>;

/// The sending half of a pipeline. `T` is what the owner wants back with each answer, and `E` is
/// the owner's error.
pub struct Submitter<T, E = Error> {
    router: Router,
    slots: Arc<Semaphore>,
    submitted: mpsc::Sender<(Answer<E>, T, Slot)>,
    /// Where the last batch went.
    leader: Leader,
    /// Open while that leader is another node.
    to_leader: Option<ForwardStream>,
}

impl Appender {
    pub fn pipeline<T, E>(&self) -> (Submitter<T, E>, Answers<T, E>) {
        let (submitted, answers) = mpsc::channel(MAX_UNANSWERED);
        let submitter = Submitter {
            router: self.router.clone(),
            slots: Arc::new(Semaphore::new(MAX_UNANSWERED)),
            submitted,
            leader: Leader::Unknown,
            to_leader: None,
        };
        (submitter, Answers(answers))
    }

    /// Runs work that submits several batches. Those that it submits without having to wait for anything in
    /// between share an entry, as far as they fit.
    pub async fn in_one_burst<T>(&self, work: impl Future<Output = T>) -> T {
        // Otherwise tokio would interrupt the work after a few dozen batches.
        let mut work = std::pin::pin!(tokio::task::unconstrained(work));
        future::poll_fn(|context| {
            let _bursts =
                Vec::from_iter(self.router.local_shards().map(|shard| shard.begin_burst()));
            work.as_mut().poll(context)
        })
        .await
    }

    /// Runs a pipeline that ends at the first error, be it the broker's or that of `batches`.
    pub fn append_in_order<E, S>(
        &self,
        batches: S,
    ) -> impl Stream<Item = Result<Appended, E>> + use<E, S>
    where
        E: From<Error> + Send + 'static,
        S: Stream<Item = Result<ValidatedBatch, E>> + Send + 'static,
    {
        let (submitter, mut answers) = self.pipeline();
        let (to_client, untaken) = mpsc::channel(MAX_UNANSWERED);
        self.node.client_env().spawn(async move {
            let submit_all = async {
                submitter.submit_until_an_error(batches).await;
                future::pending().await
            };
            // Each answer has its slot, so this never waits for the client.
            let answer_all = async {
                while let Some((answer, (), slot)) = answers.next().await {
                    let has_failed = answer.is_err();
                    if to_client.send((answer, slot)).await.is_err() || has_failed {
                        break;
                    }
                }
            };
            tokio::select! {
                biased;
                () = answer_all => {}
                () = to_client.closed() => {}
                () = submit_all => {}
            }
        });
        ReceiverStream::new(untaken).map(|(answer, _slot)| answer)
    }
}

impl<T, E: From<Error> + 'static> Submitter<T, E> {
    /// Returns once the batch has its place in the order. `tag` then comes back with its answer. A
    /// batch that fails before that was not written, and gets no further answer.
    pub async fn submit(
        &mut self,
        batch: ValidatedBatch,
        tag: impl FnOnce() -> T,
    ) -> Result<(), Error> {
        let slot = self.slot().await;
        let answer = self.send_to_leader(batch).await?;
        // The other half goes only when the node stops, and the dropped tag then says so.
        self.submitted.send((answer, tag(), slot)).await.ok();
        Ok(())
    }

    async fn slot(&mut self) -> Slot {
        // The semaphore is never closed.
        Slot { _permit: self.slots.clone().acquire_owned().await.ok() }
    }

    /// Proposes or forwards a batch, and returns its answer to come. The caller must hold a slot.
    async fn send_to_leader(&mut self, batch: ValidatedBatch) -> Result<Answer<E>, Error> {
        let Self { router, slots, leader: last_leader, to_leader, .. } = self;
        let mut routes = router.routes(router.shard_of(Target::Partition(&batch.fields.partition)));
        loop {
            let route = routes.next().await?;
            let leader = match &route {
                Route::Local(_) => Leader::Local,
                Route::Remote(leader) => Leader::Remote(leader.peer.clone()),
            };
            let is_new_route =
                leader != *last_leader || to_leader.as_ref().is_some_and(ForwardStream::is_closed);
            if is_new_route {
                // A batch on the new route must overtake none on the old. Once every slot but the
                // caller's is free, all earlier batches have been answered.
                let all_earlier_answers = slots.acquire_many(MAX_UNANSWERED as u32 - 1);
                let limit = router.node().timing().leader_wait;
                drop(timeout(limit, all_earlier_answers).await.map_err(|_| Error::NoLeader)?);
                *last_leader = leader;
                *to_leader = None;
            }
            match route {
                Route::Local(leader) => {
                    let address = leader.shard().member().client_address.clone();
                    let committed = batch.propose(leader)?.committed();
                    let answer = committed.map_ok(|committed| Appended::new(committed, address));
                    return Ok(answer.err_into().boxed());
                }
                Route::Remote(leader) if to_leader.is_none() => {
                    *to_leader = ForwardStream::open(router, leader, MAX_UNANSWERED).await;
                }
                Route::Remote(_) => {}
            }
            if let Some(stream) = to_leader {
                let answer = stream.send(batch.to_forwarded()).await;
                let permit = batch.permit;
                return Ok(Box::pin(async move {
                    let _until_the_batch_is_answered = permit;
                    Ok(answer.await.map_err(Error::from)?.into())
                }));
            }
        }
    }
}

impl<E: From<Error> + Send + 'static> Submitter<(), E> {
    async fn submit_until_an_error(
        mut self,
        batches: impl Stream<Item = Result<ValidatedBatch, E>>,
    ) {
        let mut batches = std::pin::pin!(batches);
        loop {
            let slot = self.slot().await;
            let Some(batch) = batches.next().await else { return };
            let answer = match batch {
                Ok(batch) => self.send_to_leader(batch).await.map_err(E::from),
                Err(error) => Err(error),
            };
            let has_failed = answer.is_err();
            // The error takes its turn behind the answers to the earlier batches.
            let answer = answer.unwrap_or_else(|error| future::err(error).boxed());
            if self.submitted.send((answer, (), slot)).await.is_err() || has_failed {
                return;
            }
        }
    }
}

/// The receiving half of a pipeline.
pub struct Answers<T, E = Error>(mpsc::Receiver<(Answer<E>, T, Slot)>);

impl<T, E> Answers<T, E> {
    /// `None` once the submitter has gone, and all its batches have been answered.
    pub async fn next(&mut self) -> Option<(Result<Appended, E>, T, Slot)> {
        let (answer, tag, slot) = self.0.recv().await?;
        Some((answer.await, tag, slot))
    }
}
