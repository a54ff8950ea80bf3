//! Commits one batch, here or through the leader.

use raftlog_cluster::router::{LeaderRequest, Target};
use raftlog_core::Offset;
use raftlog_proto::limits;
use raftlog_proto::v1::{AppendResponse, Timings};
use raftlog_runtime::env::MAX_SKEW_MS;
use raftlog_runtime::error::Error;
use raftlog_shard::peers::{ForwardError, Peer};
use raftlog_shard::{Class, Committed, LocalLeader, Pending, Proposal, Shard};
use raftlog_state::Applied;
use raftlog_state::delays::is_held;
use raftlog_state::entry::append::AppendCommand;

use crate::produce::Appender;
use crate::produce::batch::{Fields, ValidatedBatch};

/// The answer to an append.
#[derive(Clone)]
pub struct Appended {
    /// `None` for a delayed batch, and for one that was answered from the page cache.
    pub first_offset: Option<Offset>,
    pub is_duplicate: bool,
    /// The batch is on the disks of a majority, the leader's among them.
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
        let first_offset = match &applied {
            Some(Applied::New(_, batch)) => Some(batch.first),
            Some(Applied::Duplicate(first)) => Some(*first),
            Some(_) | None => None,
        };
        let is_duplicate = matches!(
            applied,
            Some(Applied::Duplicate(_) | Applied::Delayed { is_duplicate: true })
        );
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

impl Appender {
    pub async fn append(&self, batch: ValidatedBatch) -> Result<Appended, Error> {
        let shard = self.router.shard_of(Target::Partition(&batch.fields.partition));
        self.router.on_leader(shard, batch).await
    }
}

impl LeaderRequest for ValidatedBatch {
    type Response = Appended;

    async fn execute(self, leader: LocalLeader) -> Result<Appended, Error> {
        let address = leader.shard().member().client_address.clone();
        let committed = self.propose(leader)?.committed().await?;
        Ok(Appended::new(committed, address))
    }

    async fn forward(&self, leader: &Peer) -> Result<Appended, ForwardError> {
        leader.forward_append(self.to_forwarded()).await.map(Appended::from)
    }
}

impl ValidatedBatch {
    pub(super) fn propose(self, leader: LocalLeader) -> Result<Pending, Error> {
        let Self { body, unpacked_bytes, fields, permit, arrived } = self;
        let Fields { partition, producer_batch, goal, deliver_at_ms, is_extended, .. } = fields;
        let shard = leader.shard();
        // A held batch has no real time to check. Only a node may make one, and only a node's batch
        // is extended.
        let is_held_by_a_node = is_extended && deliver_at_ms.is_some_and(is_held);
        if !is_held_by_a_node {
            check_delay(shard, deliver_at_ms)?;
        }
        // The batch may have been stamped before this node had compared its clock with the others'.
        let body = AppendCommand::stamped_near(body, shard.client_env().unix_ms(), MAX_SKEW_MS);
        if deliver_at_ms.is_none() {
            leader.announce(&partition, &body, unpacked_bytes.unwrap_or_default());
        }
        let proposal = Proposal {
            class: Class::Append,
            producer_batch,
            unpacked_bytes,
            body,
            subject: partition,
            goal,
            arrived,
            in_term: None,
            permit,
        };
        leader.propose(proposal)
    }
}

/// Refuses a time of delivery that is too far ahead. Call it on the leader, whose clock decides.
pub(crate) fn check_delay(shard: &Shard, deliver_at_ms: Option<i64>) -> Result<(), Error> {
    let Some(at_ms) = deliver_at_ms else { return Ok(()) };
    let delay_ms = at_ms.saturating_sub(shard.client_env().unix_ms()).max(0) as usize;
    Ok(limits::check_size("deliver_at_ms", delay_ms, limits::DELAY_MS, "ms ahead")?)
}
