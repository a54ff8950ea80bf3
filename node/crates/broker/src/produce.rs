//! Appending: one batch, or a stream of batches that stay in order.
//!
//! A front end takes each batch through three steps: [`Broker::admit`] makes room for it,
//! [`Broker::validate`] checks it, and [`Broker::append`] commits it here or through the leader.

use std::sync::Arc;

use futures_util::future::{self, BoxFuture};
use futures_util::{FutureExt, Stream, StreamExt, TryFutureExt};
use raftlog_core::Offset;
use raftlog_proto::limits;
use raftlog_proto::v1::{AppendResponse, Timings};
use raftlog_runtime::env::MAX_SKEW_MS;
use raftlog_runtime::error::Error;
use raftlog_shard::peers::{ForwardError, Peer};
use raftlog_shard::raft::Leader;
use raftlog_shard::{Class, Committed, Pending, Proposal};
use raftlog_state::Applied;
use raftlog_state::delays::is_held;
use raftlog_state::entry::command::AppendCommand;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::time::timeout;
use tokio_stream::wrappers::ReceiverStream;

use crate::forward::{ForwardStream, LeaderRequest, LeaderResolver, Route};
use crate::{Broker, ValidatedBatch};

/// Past this many batches whose answers the client has not taken, no more of its stream is read.
pub(crate) const MAX_UNANSWERED: usize = 1024;

#[derive(Clone)]
pub struct Appended {
    /// `None` for a delayed batch, and for one that was answered from the page cache.
    pub first_offset: Option<Offset>,
    pub is_duplicate: bool,
    /// It is on the disks of a majority, the leader's among them.
    pub is_flushed: bool,
    pub timings: Timings,
    /// Where clients reach the leader.
    pub leader: String,
}

impl Appended {
    pub(crate) fn new(
        Committed { applied, timings, is_flushed }: Committed,
        leader: String,
    ) -> Self {
        let (first_offset, is_duplicate) = match applied {
            Some(Applied::New(_, batch)) => (Some(batch.first), false),
            Some(Applied::Duplicate(first)) => (Some(first), true),
            Some(Applied::Delayed { is_duplicate }) => (None, is_duplicate),
            Some(_) | None => (None, false),
        };
        Self { first_offset, is_duplicate, is_flushed, timings, leader }
    }
}

/// Nodes tell each other the result in the public API's message.
impl From<AppendResponse> for Appended {
    fn from(response: AppendResponse) -> Self {
        Self {
            first_offset: response.first_offset.map(Offset),
            is_duplicate: response.duplicate,
            is_flushed: response.flushed,
            timings: response.timings.unwrap_or_default(),
            leader: response.leader,
        }
    }
}

impl From<Appended> for AppendResponse {
    fn from(appended: Appended) -> Self {
        Self {
            first_offset: appended.first_offset.map(|offset| offset.0),
            duplicate: appended.is_duplicate,
            flushed: appended.is_flushed,
            timings: Some(appended.timings),
            leader: appended.leader,
        }
    }
}

impl LeaderRequest for ValidatedBatch {
    type Response = Appended;

    async fn execute(self, broker: &Broker, route: Route) -> Result<Appended, Error> {
        let committed = broker.propose(self, route).await?.committed().await?;
        Ok(Appended::new(committed, broker.address.clone()))
    }

    async fn forward(&self, leader: &Peer) -> Result<Appended, ForwardError> {
        leader.forward_append(AppendCommand::request_of(&self.body)).await.map(Appended::from)
    }
}

impl Broker {
    pub async fn append(&self, batch: ValidatedBatch) -> Result<Appended, Error> {
        self.on_leader(batch).await
    }

    /// Appends batches in order, without waiting for earlier answers. The first error ends it.
    ///
    /// Two halves run side by side. One reads and submits, and the other awaits each answer in turn.
    pub fn append_in_order<E, S>(
        self: &Arc<Self>,
        batches: S,
    ) -> impl Stream<Item = Result<Appended, E>> + use<E, S>
    where
        E: From<Error> + Send + 'static,
        S: Stream<Item = Result<ValidatedBatch, E>> + Send + 'static,
    {
        let (submitted, mut pending) = mpsc::channel(MAX_UNANSWERED);
        let (answers, untaken) = mpsc::channel(MAX_UNANSWERED);
        let submitter = Submitter::new(self.clone());
        self.env.spawn(async move {
            let submit_all = async {
                submitter.run(batches, submitted).await;
                future::pending().await
            };
            // Each answer has its slot, so this never waits for the client, and a client that does
            // not read holds no share of the memory budget.
            let answer_all = async {
                while let Some((answer, slot)) = pending.recv().await {
                    let answer: Result<Appended, E> = answer.await;
                    let has_failed = answer.is_err();
                    if answers.send((answer, slot)).await.is_err() || has_failed {
                        break;
                    }
                }
            };
            tokio::select! {
                biased;
                () = answer_all => {}
                () = answers.closed() => {}
                () = submit_all => {}
            }
        });
        ReceiverStream::new(untaken).map(|(answer, _slot)| answer)
    }

    /// On the leader.
    pub(crate) async fn propose(
        &self,
        batch: ValidatedBatch,
        route: Route,
    ) -> Result<Pending, Error> {
        let ValidatedBatch {
            body,
            topic,
            producer_batch,
            goal,
            deliver_at_ms,
            is_extended,
            permit,
            arrived,
        } = batch;
        // Only a node can make a held batch.
        self.check_delay(deliver_at_ms.filter(|&at_ms| !(is_extended && is_held(at_ms))))?;
        // It may have been stamped before this node had compared its clock with the others'.
        let body = AppendCommand::stamped_near(body, self.env.unix_ms(), MAX_SKEW_MS);
        if deliver_at_ms.is_none() {
            self.announce(&route.shard, route.term, &topic, &body);
        }
        let proposal = Proposal {
            class: Class::Append,
            producer_batch,
            body,
            topic,
            goal,
            arrived,
            in_term: None,
            permit,
        };
        route.shard.propose(proposal, route.leadership).await
    }

    /// On the leader, whose clock alone can say whether a time is too far ahead.
    pub(crate) fn check_delay(&self, deliver_at_ms: Option<i64>) -> Result<(), Error> {
        let Some(at_ms) = deliver_at_ms else { return Ok(()) };
        let delay_ms = at_ms.saturating_sub(self.env.unix_ms()).max(0) as usize;
        Ok(limits::check_size("deliver_at_ms", delay_ms, limits::DELAY_MS, "ms ahead")?)
    }

    /// The leader's wall clock, by which delayed batches are delivered.
    pub async fn cluster_time_ms(&self) -> Result<i64, Error> {
        match LeaderResolver::new(self).next().await?.leader {
            Leader::Remote(leader) => leader.unix_ms().await.ok_or(Error::NoLeader),
            Leader::Local | Leader::Unknown => Ok(self.env.unix_ms()),
        }
    }
}

pub(crate) type Answer<E> = BoxFuture<'static, Result<Appended, E>>;

/// The half of a stream that hands each batch to the leader.
pub(crate) struct Submitter {
    broker: Arc<Broker>,
    /// One for each batch whose answer the client has not taken.
    pub slots: Arc<Semaphore>,
    /// Where the last batch went.
    leader: Leader,
    to_leader: Option<ForwardStream>,
}

impl Submitter {
    pub fn new(broker: Arc<Broker>) -> Self {
        let slots = Arc::new(Semaphore::new(MAX_UNANSWERED));
        Self { broker, slots, leader: Leader::Unknown, to_leader: None }
    }

    async fn run<E: From<Error> + Send + 'static>(
        mut self,
        batches: impl Stream<Item = Result<ValidatedBatch, E>>,
        submitted: mpsc::Sender<(Answer<E>, OwnedSemaphorePermit)>,
    ) {
        let mut batches = std::pin::pin!(batches);
        while let Ok(slot) = self.slots.clone().acquire_owned().await
            && let Some(batch) = batches.next().await
        {
            let answer = match batch {
                Ok(batch) => self.submit(batch).await.map_err(E::from),
                Err(error) => Err(error),
            };
            let has_failed = answer.is_err();
            let answer = answer.unwrap_or_else(|error| future::err(error).boxed());
            if submitted.send((answer, slot)).await.is_err() || has_failed {
                break;
            }
        }
    }

    /// The caller must hold one of the slots.
    pub async fn submit<E: From<Error> + 'static>(
        &mut self,
        batch: ValidatedBatch,
    ) -> Result<Answer<E>, Error> {
        let broker = self.broker.clone();
        let mut resolver = LeaderResolver::new(&broker);
        loop {
            let route = resolver.next().await?;
            if route.leader != self.leader
                || self.to_leader.as_ref().is_some_and(ForwardStream::is_closed)
            {
                self.switch_to(route.leader.clone()).await?;
            }
            let Leader::Remote(leader) = route.leader else {
                let pending = broker.propose(batch, route).await?;
                let address = broker.address.clone();
                let answer =
                    pending.committed().map_ok(|committed| Appended::new(committed, address));
                return Ok(answer.err_into().boxed());
            };
            if self.to_leader.is_none() {
                self.to_leader =
                    ForwardStream::open(&broker, leader, route.leadership, MAX_UNANSWERED).await;
            }
            if let Some(stream) = &self.to_leader {
                let answer = stream.send(AppendCommand::request_of(&batch.body)).await;
                let permit = batch.permit;
                return Ok(Box::pin(async move {
                    let _until_it_is_answered = permit;
                    Ok(answer.await.map_err(Error::from)?.into())
                }));
            }
        }
    }

    /// Waits for all earlier answers first, so that a batch on the new way overtakes none on the old.
    async fn switch_to(&mut self, leader: Leader) -> Result<(), Error> {
        let all_other_slots = self.slots.acquire_many(MAX_UNANSWERED as u32 - 1);
        drop(
            timeout(self.broker.timing().leader_wait, all_other_slots)
                .await
                .map_err(|_| Error::NoLeader)?,
        );
        self.leader = leader;
        self.to_leader = None;
        Ok(())
    }
}
