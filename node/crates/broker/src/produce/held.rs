//! What a producer can do with a message that is pending: commit it, or cancel it. Both are safe to repeat.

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
use raftlog_state::entry::batch::AppendView;
use raftlog_state::entry::command::{control_body, delivery_body};
use raftlog_state::stored::{Ending, control};
use raftlog_store::Store;
use raftlog_store::delayed::Delayed;

use crate::produce::Appender;

/// A message that waits for its commit.
pub struct HeldMessage {
    pub due: Due,
    pub topic: Arc<str>,
    pub bytes: usize,
    /// By the wall clocks, it is time to ask about it.
    pub is_overdue: bool,
}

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
        let bytes = shard.state().schedule.get(due).map_or(0, |it| it.bytes as usize);
        let cancel = move || control::Kind::Cancel([due].into_iter().collect());
        let resolved = if resolution.ending() == Ending::Committed && is_held(due.at_ms) {
            let deliver = move |store: &Arc<Store>| {
                Ok(match store.delayed(due)? {
                    Delayed::Gone => None,
                    Delayed::Void => Some(control_body(cancel())),
                    Delayed::Pending { request, .. } => {
                        Some(delivery_body(&request, due.id, store.storage.env.unix_ms()))
                    }
                })
            };
            shard
                .copy(
                    deliver,
                    Some(shard.budgets().admission.reserve(None, bytes, WhenFull::Refuse).await?),
                )
                .await
        } else if resolution.ending() == Ending::Cancelled {
            shard.administer(String::new(), cancel()).await
        } else {
            Err(Error::unsupported("ending"))
        };
        match resolved {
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

impl Appender {
    /// Commits or cancels a pending message of a topic. `is_meant` is shown its encoded record.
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
        let mut shard = self.router.for_read(Target::Partition(topic), Consistency::Local).await?;
        if shard.state().schedule.get(due).is_none() {
            shard = self.router.latest(Target::Partition(topic)).await?;
        }
        match self.pending_record(&shard, topic, due).await? {
            Some(record) if is_meant(&record) => {
                self.resolve_pending(
                    self.router.shard_of(Target::Partition(topic)),
                    Resolution { deliver_at_ms: due.at_ms, id: due.id, ending: ending.into() },
                )
                .await
            }
            Some(_) => Err(has_ended(None)),
            None => match shard.state().ending_in(topic, due) {
                Some(earlier) if earlier == ending => Ok(()),
                earlier => Err(has_ended(earlier)),
            },
        }
    }

    /// The caller's rights have been checked, here or by the node that forwarded it.
    pub(crate) async fn resolve_pending(
        &self,
        shard: ShardId,
        resolution: Resolution,
    ) -> Result<(), Error> {
        self.router.on_leader_in_time(shard, Resolve(resolution)).await
    }

    /// The first record of a pending batch, if that is of the topic.
    async fn pending_record(
        &self,
        shard: &Shard,
        topic: &str,
        due: Due,
    ) -> Result<Option<Bytes>, Error> {
        let Delayed::Pending { partition, request, .. } =
            shard.search(move |store| store.delayed(due)).await?
        else {
            return Ok(None);
        };
        let is_of_topic =
            shard.state().topic(topic).is_some_and(|topic| topic.id == partition.topic.id);
        let record = AppendView::parse(&request)?.records().next().filter(|_| is_of_topic);
        Ok(record.map(|record| request.slice_ref(record)))
    }

    /// Those that this node knows of, the oldest first.
    pub async fn held_messages(&self) -> Vec<HeldMessage> {
        let Some(shard) =
            self.router.local(ShardId::Catalog).filter(|it| it.state().schedule.held_count() > 0)
        else {
            return Vec::new();
        };
        let now_ms = self.node.client_env().unix_ms();
        let list = move || {
            let state = shard.state().clone();
            let held = state.schedule.held().filter_map(|(due, place)| {
                let whole = &state.topics.get(place.partition?)?.topic;
                Some(HeldMessage {
                    due,
                    topic: whole.name.clone(),
                    bytes: place.bytes as usize,
                    is_overdue: due.asked_from_ms() <= now_ms,
                })
            });
            held.collect()
        };
        self.node.budgets().work.spawn_cpu(list).await
    }

    /// Its encoded record, for a producer of its topic. `None` if it is no longer held.
    pub async fn read_held(
        &self,
        caller: &Caller,
        held: &HeldMessage,
    ) -> Result<Option<Bytes>, Error> {
        self.node.require(caller, Right::Append(&held.topic))?;
        self.pending_record(
            &*self.router.for_read(Target::Partition(&held.topic), Consistency::Local).await?,
            &held.topic,
            held.due,
        )
        .await
    }
}
