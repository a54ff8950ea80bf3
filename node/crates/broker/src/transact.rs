//! `Transact`: appends, positions and acknowledgements in one entry.
//!
//! A worker that reads one topic and writes another must store its output and its progress
//! together, or a crash between the two would repeat or lose work. A transaction is one entry of
//! the log, so the state applies all of it or none, and no coordinator is needed.
//!
//! Each part passes the checks that it would pass alone. A follower forwards the client's request
//! as it came, and only the leader goes through its records.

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
use raftlog_shard::{Class, Committed, LocalLeader, Proposal, Shard};
use raftlog_state::Applied;
use raftlog_state::entry::batches::{BatchesWriter, Purpose};
use raftlog_state::entry::request::AppendView;
use raftlog_state::entry::transaction::{TransactView, Transaction};
use raftlog_state::stored::{Codec, CommittedOffset, Effects};
use raftlog_state::version::Version;

use crate::groups::Groups;
use crate::produce::{
    AdmittedRequest, Appended, Appender, PartitionCounts, Summarised, check_delay, check_fields,
    pack,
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

/// A transaction that is fit for the log if its records are, from a caller who may do all that it does.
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
        let class = if batches.is_empty() { Class::Position } else { Class::Append };
        // A refusal names its part by number: first the batches, then the positions.
        let mut partitions = Vec::from_iter(batches.iter().map(|batch| batch.partition.clone()));
        partitions.extend(effects.positions.iter().map(|position| position.partition.clone()));
        let body = body_of(&shard, batches, effects).await?;
        let proposal = Proposal {
            subject: partitions.first().cloned().unwrap_or_default(),
            arrived,
            in_term: Some(leader.term()),
            permit,
            ..Proposal::of_job(class, body)
        };

        let pending = leader.propose(proposal)?;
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

/// Checks the batches' records, and packs each batch as its topic asks.
async fn body_of(shard: &Shard, batches: Vec<Batch>, effects: Effects) -> Result<Bytes, Failure> {
    let state = shard.state().clone();
    let now_ms = shard.client_env().unix_ms();
    let mut checked = Vec::with_capacity(batches.len());
    let mut bytes_to_pack = 0;
    for Batch { partition, request, .. } in batches {
        let codec = state
            .partition(&partition)
            .map_or(Codec::None, |partition| partition.topic.settings.codec());
        bytes_to_pack += if codec == Codec::None { 0 } else { request.len() };
        checked.push((Summarised::of(&AppendView::parse(&request)?)?, request, codec));
    }
    if state.version() < Version::THIRD {
        let requests =
            checked.iter().map(|(summarised, request, _)| (summarised.fingerprint(), &request[..]));
        return Ok(Transaction::body(now_ms, &Vec::from_iter(requests), &effects));
    }
    let build = move || {
        let mut writer = BatchesWriter::new(&Purpose::Transact(effects), now_ms);
        for (summarised, request, codec) in checked {
            let (append, payload) = summarised.into_batch(&request, codec);
            writer.add(append, payload);
        }
        writer.finish()
    };
    Ok(pack(&shard.budgets().work, bytes_to_pack, build).await)
}
