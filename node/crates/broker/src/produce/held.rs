//! Messages that wait for their producer's word.
//!
//! A *pending* message is in the log, but in no partition yet. It is either delayed until a time,
//! or *held* until its producer commits it. A producer can cancel either kind, and commit a held
//! one.
//!
//! Both calls are safe to repeat, because the state remembers how the latest pending batches ended.
//! A second commit succeeds, and a commit after a cancellation fails and says so.

use std::sync::Arc;

use bytes::Bytes;
use raftlog_cluster::router::{Consistency, LeaderRequest, ShardId, Target};
use raftlog_proto::limits;
use raftlog_runtime::auth::{Caller, Right};
use raftlog_runtime::budgets::WhenFull;
use raftlog_runtime::error::Error;
use raftlog_shard::peer_api::{Resolution, forward_request};
use raftlog_shard::peers::{ForwardError, Peer};
use raftlog_shard::{LocalLeader, Shard};
use raftlog_state::Refusal;
use raftlog_state::delays::{Due, is_held};
use raftlog_state::stored::{Ending, control};
use raftlog_store::Store;
use raftlog_store::delayed::{Again, Delayed, DelayedReader};
use raftlog_store::unreadable::Unreadable;

use crate::produce::Appender;

/// A message that waits for its commit.
pub struct HeldMessage {
    pub due: Due,
    pub topic: Arc<str>,
    pub bytes: usize,
    /// By the wall clock, it is time to ask a producer whether to commit the message.
    pub is_overdue: bool,
}

impl Appender {
    /// Commits or cancels a pending message of a topic. `is_meant` is shown the encoded record, and
    /// says whether that is the message which the caller means.
    pub async fn end_pending(
        &self,
        caller: &Caller,
        topic: &str,
        due: Due,
        ending: Ending,
        is_meant: impl Fn(&[u8]) -> bool,
    ) -> Result<(), Error> {
        self.node.require(caller, Right::Append(topic))?;
        limits::check_name("topic", topic)?;
        let target = Target::Partition(topic);
        let mut shard = self.router.for_read(target, Consistency::Local).await?;
        if shard.state().schedule.get(due).is_none() {
            shard = self.router.latest(target).await?;
        }
        match pending_record(&shard, topic, due).await? {
            Some(record) if is_meant(&record) => {
                let resolution =
                    Resolution { deliver_at_ms: due.at_ms, id: due.id, ending: ending.into() };
                self.resolve_pending(self.router.shard_of(target), resolution).await
            }
            Some(_) => Err(has_ended(None)),
            None => match shard.state().ending_in(topic, due) {
                Some(earlier) if earlier == ending => Ok(()),
                earlier => Err(has_ended(earlier)),
            },
        }
    }

    /// The caller's rights have been checked, here or by the node that forwarded the resolution.
    pub(crate) async fn resolve_pending(
        &self,
        shard: ShardId,
        resolution: Resolution,
    ) -> Result<(), Error> {
        self.router.on_leader_in_time(shard, Resolve(resolution)).await
    }

    /// The held messages that this node knows of, the oldest first.
    pub async fn held_messages(&self) -> Vec<HeldMessage> {
        let holds_any = |shard: &Arc<Shard>| shard.state().schedule.held_count() > 0;
        let Some(shard) = self.router.local(ShardId::Catalog).filter(holds_any) else {
            return Vec::new();
        };
        let now_ms = self.node.client_env().unix_ms();
        let list = move || {
            let state = shard.state().clone();
            let messages = state.schedule.held().filter_map(|(due, batch)| {
                let partition = state.topics.get(batch.partition?)?;
                Some(HeldMessage {
                    due,
                    topic: partition.topic.name.clone(),
                    bytes: batch.extent.bytes as usize,
                    is_overdue: due.asked_from_ms() <= now_ms,
                })
            });
            messages.collect()
        };
        self.node.budgets().work.spawn_cpu(list).await
    }

    /// The message's encoded record, for a producer of its topic. `None` if it is no longer held.
    pub async fn read_held(
        &self,
        caller: &Caller,
        held: &HeldMessage,
    ) -> Result<Option<Bytes>, Error> {
        self.node.require(caller, Right::Append(&held.topic))?;
        let shard =
            self.router.for_read(Target::Partition(&held.topic), Consistency::Local).await?;
        pending_record(&shard, &held.topic, held.due).await
    }
}

/// The first record of a pending batch, if the batch is of this topic.
async fn pending_record(shard: &Arc<Shard>, topic: &str, due: Due) -> Result<Option<Bytes>, Error> {
    let Some(id) = shard.state().topic(topic).map(|topic| topic.id) else { return Ok(None) };
    let read = move |store: &Arc<Store>| match DelayedReader::new(store).read(due)? {
        Delayed::Pending(batch) if batch.partition.topic.id == id => {
            Ok(batch.records(store)?.into_iter().next())
        }
        _ => Ok(None),
    };
    shard.search(read).await
}

/// `ending` is `None` if it is not known how the message ended.
fn has_ended(ending: Option<Ending>) -> Error {
    Error::Refused { refusal: Refusal::Ended(ending), topic: String::new() }
}

struct Resolve(Resolution);

impl LeaderRequest for Resolve {
    type Response = ();

    async fn execute(self, leader: LocalLeader) -> Result<(), Error> {
        let Self(resolution) = self;
        let due = Due { at_ms: resolution.deliver_at_ms, id: resolution.id };
        let shard = leader.shard();
        // A new leader may not have applied the batch yet.
        if shard.state().schedule.get(due).is_none() {
            shard.read_barrier().await?;
        }
        let bytes = shard.state().schedule.get(due).map_or(0, |batch| batch.extent.bytes as usize);
        let resolved = match resolution.ending() {
            Ending::Committed if is_held(due.at_ms) => {
                let permit =
                    shard.budgets().admission.reserve(None, bytes, WhenFull::Refuse).await?;
                shard.commit_rewrite(move |store| commit_body(store, due), Some(permit)).await
            }
            Ending::Cancelled => shard.administer(String::new(), cancellation(due)).await,
            _ => Err(Error::unsupported("ending")),
        };
        match resolved {
            // The batch has ended before, and perhaps in the way that is asked for now.
            Err(Error::Refused { refusal: Refusal::NotPending, .. }) => {}
            resolved => resolved?,
        }
        let ending = shard.state().messages.ending_of(due);
        if ending == Some(resolution.ending()) { Ok(()) } else { Err(has_ended(ending)) }
    }

    async fn forward(&self, leader: &Peer) -> Result<(), ForwardError> {
        leader.forward_request(forward_request::Kind::Resolve(self.0)).await
    }
}

/// The entry that delivers a held batch, or cancels one that can no longer be delivered. Blocks.
fn commit_body(store: &Store, due: Due) -> Result<Option<Bytes>, Unreadable> {
    Ok(store.append_again(&[due], Again::ToDeliver, store.storage.env.unix_ms())?.pop())
}

fn cancellation(due: Due) -> control::Kind {
    control::Kind::Cancel([due].into_iter().collect())
}
