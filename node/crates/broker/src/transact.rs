//! `Transact`: appends, positions and acknowledgements in one entry.

use std::sync::Arc;

use bytes::Bytes;
use prost::Message;
use raftlog_cluster::Node;
use raftlog_cluster::router::{LeaderRequest, Router, ShardId, Target};
use raftlog_proto::v1::{CommitOffsetRequest, TransactResponse};
use raftlog_proto::{Failure, limits, message};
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

struct Batch {
    topic: String,
    fingerprint: u64,
    deliver_at_ms: Option<i64>,
    request: Bytes,
}

/// A transaction that is fit for the log, from a caller who may do all that it does.
struct Validated {
    /// The `TransactRequest`.
    request: Bytes,
    batches: Vec<Batch>,
    effects: Effects,
    permit: Option<Permit>,
    arrived: Instant,
}

impl LeaderRequest for Validated {
    type Response = TransactResponse;

    async fn execute(self, leader: LocalLeader) -> Result<TransactResponse, Error> {
        let Self { batches, mut effects, permit, arrived, .. } = self;
        let shard = leader.shard().clone();
        batches.iter().try_for_each(|it| check_delay(&shard, it.deliver_at_ms))?;
        effects.clock_ms = (!effects.acks.is_empty()).then(|| shard.clock_ms());
        let requests = Vec::from_iter(batches.iter().map(|it| (it.fingerprint, &it.request[..])));
        let body = Transaction::body(shard.client_env().unix_ms(), &requests, &effects);
        let class = if batches.is_empty() { Class::Position } else { Class::Append };
        let mut topics = Vec::from_iter(batches.into_iter().map(|it| it.topic));
        topics.extend(effects.positions.into_iter().map(|it| it.topic));
        let topic = topics.first().cloned().unwrap_or_default();
        let proposal = Proposal {
            topic,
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
            Some(Applied::Parts(parts)) => Ok(message(|it: &mut TransactResponse| {
                it.appends = parts.iter().map(answer).collect()
            })),
            Some(Applied::PartRefused(part, refusal)) => {
                Err(Error::Refused { refusal, topic: topics.swap_remove(part) })
            }
            _ => Err(Error::LeaderChanged),
        }
    }

    async fn forward(&self, leader: &Peer) -> Result<TransactResponse, ForwardError> {
        leader.forward_transaction(self.request.clone()).await
    }
}

pub struct Transactions {
    pub(crate) node: Arc<Node>,
    pub(crate) router: Router,
    pub(crate) appender: Appender,
    pub(crate) groups: Groups,
    pub(crate) subscriptions: Arc<Subscriptions>,
}

impl Transactions {
    /// The request is an encoded `TransactRequest`.
    pub async fn transact(
        &self,
        caller: &Caller,
        admitted: AdmittedRequest,
        counts: &PartitionCounts,
    ) -> Result<TransactResponse, Error> {
        let AdmittedRequest { buffer, permit, waited } = admitted;
        let (arrived, request) = (Instant::now() - waited, buffer.into_request());
        let view = TransactView::parse(&request)?;
        let (mut batches, mut records) = (Vec::new(), 0);
        for encoded in view.appends {
            let append = AppendView::parse(encoded)?;
            append.check_public()?;
            if check_fields(&append)? != Stage::Apply {
                return Err(
                    Failure::invalid("ack", "cannot be ACK_PAGE_CACHE in a transaction").into()
                );
            }
            records += append.record_count;
            limits::check_record_count(records)?;
            self.node.require(caller, Right::Append(append.topic))?;
            self.appender.check_topics_limit(&append)?;
            batches.push(Batch {
                topic: append.topic.to_owned(),
                fingerprint: check_records(&append)?,
                deliver_at_ms: append.deliver_at_ms,
                request: request.slice_ref(encoded),
            });
        }
        let partitions = Vec::from_iter(batches.iter().map(|batch| batch.topic.as_str()));
        self.appender.check_partition_counts(counts, &partitions).await?;
        let mut effects = Effects::default();
        for encoded in view.positions {
            let malformed = |error| Failure::invalid("positions", format!("is malformed: {error}"));
            let CommitOffsetRequest { group, topic, offset } =
                CommitOffsetRequest::decode(encoded).map_err(malformed)?;
            self.groups.check_work_for_group(caller, &group, &topic).await?;
            effects.positions.push(CommittedOffset {
                group,
                topic,
                offset,
                ..CommittedOffset::default()
            });
        }
        // The state refuses a lease that names nothing, but only once it knows that this is no retry.
        let leases = self.subscriptions.open_leases(caller, &view.acks).await?;
        effects.acks = leases.into_iter().map(Option::unwrap_or_default).collect();
        // One entry is of one shard, which the first partition stands for.
        let names = batches.iter().map(|batch| &batch.topic);
        let first = names.chain(effects.positions.iter().map(|position| &position.topic)).next();
        let shard =
            first.map_or(ShardId::Catalog, |name| self.router.shard_of(Target::Partition(name)));
        self.router.on_leader(shard, Validated { request, batches, effects, permit, arrived }).await
    }
}
