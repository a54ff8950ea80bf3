//! `Transact`: appends, positions and acknowledgements in one entry.
//!
//! A worker that reads one topic and writes another must store its output and its progress
//! together, or a crash between the two would repeat or lose work. A transaction is one entry of
//! the log, so the state applies all of it or none, and no coordinator is needed.
//!
//! Each part passes the checks that it would pass alone. A follower forwards the client's request
//! as it came, and the leader checks and builds the transaction again.

use std::sync::Arc;

use bytes::Bytes;
use prost::Message;
use raftlog_cluster::Node;
use raftlog_cluster::router::{LeaderRequest, Router, ShardId, Target};
use raftlog_proto::v1::{CommitOffsetRequest, TransactResponse};
use raftlog_proto::{Failure, limits};
use raftlog_runtime::auth::{Caller, Right};
use raftlog_runtime::budgets::Permit;
use raftlog_runtime::env::Instant;
use raftlog_runtime::error::Error;
use raftlog_runtime::stage::Stage;
use raftlog_shard::peers::{ForwardError, Peer};
use raftlog_shard::{Class, Committed, LocalLeader, Proposal};
use raftlog_state::Applied;
use raftlog_state::entry::batch::AppendView;
use raftlog_state::entry::transaction::{TransactView, Transaction};
use raftlog_state::stored::{CommittedOffset, Effects};

use crate::groups::Groups;
use crate::produce::{
    AdmittedRequest, Appended, Appender, PartitionCounts, check_delay, check_fields, check_records,
};
use crate::subscriptions::Subscriptions;

pub struct Transactions {
    node: Arc<Node>,
    router: Router,
    appender: Appender,
    groups: Groups,
    subscriptions: Arc<Subscriptions>,
}

impl Transactions {
    pub(crate) fn new(
        node: Arc<Node>,
        appender: Appender,
        groups: Groups,
        subscriptions: Arc<Subscriptions>,
    ) -> Self {
        Self { router: Router::new(node.clone()), node, appender, groups, subscriptions }
    }

    /// `admitted` holds an encoded `TransactRequest`.
    pub async fn transact(
        &self,
        caller: &Caller,
        admitted: AdmittedRequest,
        counts: &PartitionCounts,
    ) -> Result<TransactResponse, Error> {
        let AdmittedRequest { buffer, permit, waited } = admitted;
        let arrived = Instant::now() - waited;
        let request = buffer.into_request();
        let view = TransactView::parse(&request)?;

        let batches = self.check_appends(caller, &request, view.appends)?;
        let partitions = Vec::from_iter(batches.iter().map(|batch| batch.partition.as_str()));
        self.appender.check_partition_counts(counts, &partitions).await?;
        let mut effects = Effects::default();
        for encoded in view.positions {
            effects.positions.push(self.check_position(caller, encoded).await?);
        }
        // The state refuses a lease that names nothing, but only once it knows that this is no
        // retry.
        let leases = self.subscriptions.open_leases(caller, &view.acks).await?;
        effects.acks = leases.into_iter().map(Option::unwrap_or_default).collect();

        // An entry is of one shard, and the first partition decides which.
        let first_position = effects.positions.first().map(|position| position.partition.as_str());
        let shard = match partitions.first().copied().or(first_position) {
            Some(partition) => self.router.shard_of(Target::Partition(partition)),
            None => ShardId::Catalog,
        };
        let transaction = ValidatedTransaction { request, batches, effects, permit, arrived };
        self.router.on_leader(shard, transaction).await
    }

    /// Each of `appends` is a slice of `request`.
    fn check_appends(
        &self,
        caller: &Caller,
        request: &Bytes,
        appends: Vec<&[u8]>,
    ) -> Result<Vec<Batch>, Error> {
        let mut batches = Vec::new();
        let mut record_count = 0;
        for encoded in appends {
            let append = AppendView::parse(encoded)?;
            append.check_public()?;
            if check_fields(&append)? != Stage::Apply {
                let problem = "cannot be ACK_PAGE_CACHE in a transaction";
                return Err(Failure::invalid("ack", problem).into());
            }
            record_count += append.record_count;
            limits::check_record_count(record_count)?;
            self.node.require(caller, Right::Append(append.partition))?;
            self.appender.check_max_message_bytes(&append)?;
            batches.push(Batch {
                partition: append.partition.to_owned(),
                fingerprint: check_records(&append)?,
                deliver_at_ms: append.deliver_at_ms,
                request: request.slice_ref(encoded),
            });
        }
        Ok(batches)
    }

    async fn check_position(
        &self,
        caller: &Caller,
        encoded: &[u8],
    ) -> Result<CommittedOffset, Error> {
        let malformed = |error| Failure::invalid("positions", format!("is malformed: {error}"));
        let CommitOffsetRequest { group, topic: partition, offset } =
            CommitOffsetRequest::decode(encoded).map_err(malformed)?;
        self.groups.check_may_commit(caller, &group, &partition).await?;
        Ok(CommittedOffset { group, partition, offset, ..CommittedOffset::default() })
    }
}

/// A transaction that is fit for the log, from a caller who may do all that it does.
struct ValidatedTransaction {
    /// The encoded `TransactRequest`.
    request: Bytes,
    batches: Vec<Batch>,
    effects: Effects,
    permit: Option<Permit>,
    arrived: Instant,
}

struct Batch {
    partition: String,
    fingerprint: u64,
    deliver_at_ms: Option<i64>,
    /// The encoded `AppendRequest`.
    request: Bytes,
}

impl LeaderRequest for ValidatedTransaction {
    type Response = TransactResponse;

    async fn execute(self, leader: LocalLeader) -> Result<TransactResponse, Error> {
        let Self { batches, mut effects, permit, arrived, .. } = self;
        let shard = leader.shard().clone();
        for batch in &batches {
            check_delay(&shard, batch.deliver_at_ms)?;
        }
        effects.clock_ms = (!effects.acks.is_empty()).then(|| shard.clock_ms());
        let requests =
            Vec::from_iter(batches.iter().map(|batch| (batch.fingerprint, &batch.request[..])));
        let body = Transaction::body(shard.client_env().unix_ms(), &requests, &effects);
        let class = if batches.is_empty() { Class::Position } else { Class::Append };
        // A refusal names its part by number: first the batches, then the positions.
        let mut partitions = Vec::from_iter(batches.into_iter().map(|batch| batch.partition));
        partitions.extend(effects.positions.into_iter().map(|position| position.partition));
        let proposal = Proposal {
            subject: partitions.first().cloned().unwrap_or_default(),
            arrived,
            in_term: Some(leader.term()),
            permit,
            ..Proposal::of_job(class, body)
        };

        let pending = leader.propose(proposal).await?;
        let Committed { applied, timings, is_flushed } = pending.committed().await?;
        let answer = |part: &Applied| {
            let committed = Committed { applied: Some(part.clone()), timings, is_flushed };
            Appended::new(committed, shard.member().client_address.clone()).into()
        };
        match applied {
            Some(Applied::Parts(parts)) => {
                Ok(TransactResponse { appends: parts.iter().map(answer).collect() })
            }
            Some(Applied::PartRefused(part, refusal)) => {
                Err(Error::Refused { refusal, topic: partitions.swap_remove(part) })
            }
            _ => Err(Error::LeaderChanged),
        }
    }

    async fn forward(&self, leader: &Peer) -> Result<TransactResponse, ForwardError> {
        leader.forward_transaction(self.request.clone()).await
    }
}
