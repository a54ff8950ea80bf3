//! Appending *messages*: records whose producers give each an id, and count no sequence.
//!
//! The state knows a message by a hash of its id together with its content. So a retry is
//! recognised, and a producer that uses an id twice loses nothing.

use raftlog_cluster::router::{LeaderRequest, Target};
use raftlog_proto::v1::AppendRequest;
use raftlog_runtime::auth::Caller;
use raftlog_runtime::budgets::{ClientQuota, WhenFull};
use raftlog_runtime::env::Instant;
use raftlog_runtime::error::Error;
use raftlog_shard::LocalLeader;
use raftlog_shard::peer_api::{ForwardedAppend, Sending};
use raftlog_shard::peers::{ForwardError, Peer};
use raftlog_state::dedup::Sent;
use raftlog_state::entry::request::MessageId;
use raftlog_state::entry::request_writer::with_message_ids;

use crate::produce::Appender;
use crate::produce::batch::ValidatedBatch;
use crate::produce::validate::Origin;

impl Appender {
    /// Appends one batch, with an id for each record, and returns where the first record went.
    ///
    /// The call is safe to repeat. If only some of the records are repeats, it fails with a
    /// sequence mismatch.
    pub async fn append_messages(
        &self,
        caller: &Caller,
        quota: &ClientQuota,
        request: &AppendRequest,
        ids: &[MessageId],
        deadline: Instant,
    ) -> Result<Sent, Error> {
        let buffer = with_message_ids(request, ids);
        let admitted = self.admit_built(quota, buffer, WhenFull::Refuse).await?;
        let batch = self.validate_from(caller, admitted, Origin::Node).await?;
        self.append_validated_messages(batch, deadline).await
    }

    /// The batch has been built by this node or by another.
    pub(crate) async fn append_validated_messages(
        &self,
        batch: ValidatedBatch,
        deadline: Instant,
    ) -> Result<Sent, Error> {
        let shard = self.router.shard_of(Target::Partition(&batch.fields.partition));
        self.router.on_leader(shard, AppendMessages { batch, deadline }).await
    }
}

struct AppendMessages {
    batch: ValidatedBatch,
    deadline: Instant,
}

impl LeaderRequest for AppendMessages {
    /// Where the first message went.
    type Response = Sent;

    async fn execute(self, leader: LocalLeader) -> Result<Sent, Error> {
        let first_id =
            self.batch.fields.first_message_id.ok_or_else(|| Error::unsupported("request"))?;
        let shard = leader.shard().clone();
        self.batch.propose(leader)?.answered_by(self.deadline).committed().await?;
        // The message is missing only if its topic has been deleted since.
        shard.state().sent(first_id).ok_or(Error::LeaderChanged)
    }

    async fn forward(&self, leader: &Peer) -> Result<Sent, ForwardError> {
        let timeout_ms = (self.deadline - Instant::now()).as_millis() as u32;
        let ForwardedAppend { request, body, .. } = self.batch.to_forwarded();
        leader.forward_messages(Sending { request, timeout_ms, body }).await.map(Sent::from)
    }
}
