//! Receiving and settling.
//!
//! The node that a worker calls checks its rights, and turns its tokens into the leases that they
//! name. The leader's dispatcher does the rest. A dispatcher ends with its term, and a request that
//! it has not acted on by then goes to the next.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use raftlog_cluster::Shutdown;
use raftlog_cluster::router::{Consistency, LeaderRequest, ShardId, Target};
use raftlog_proto::{Failure, Reason, limits};
use raftlog_runtime::auth::{Access, Caller};
use raftlog_runtime::env::Instant;
use raftlog_runtime::error::Error;
use raftlog_shard::peer_api::{Delivery, LeaseRequest, Settlements};
use raftlog_shard::peers::{ForwardError, Peer};
use raftlog_shard::{LocalLeader, OVERTIME, Shard};
use raftlog_state::limits::MAX_WAITING_WORKERS;
use raftlog_state::stored::{self, Action};
use tokio::time::timeout;

use crate::ownership::{Consumers, Purpose, require_owner};
use crate::subscriptions::settings::{SubscriptionPlan, check_lease, check_pause};
use crate::subscriptions::{Subscriptions, require_worker};

/// The longest that the leader is asked to wait for records. A worker's longer wait is made of
/// several, and its rights are checked again for each.
const MAX_LEASE_WAIT: Duration = Duration::from_secs(5);
/// How many subscriptions' settlements of one call are on their way at once.
const CONCURRENT_SUBSCRIPTIONS: usize = 32;

#[derive(Clone, Copy)]
pub struct ReceiveRequest<'a> {
    /// What the subscription is created with, if it has never existed.
    pub plan: &'a SubscriptionPlan,
    pub max_records: u32,
    pub wait: Duration,
    /// 0 asks for the subscription's own length of lease.
    pub lease_ms: u32,
    /// The worker handles other records beside these.
    pub is_concurrent: bool,
    /// Unless this is 0, a repeat with the same id gets the same leases again, on any node. That is
    /// for a worker whose answer was lost.
    pub id: u64,
}

/// What a worker says of a leased record.
#[derive(Clone)]
pub struct Settlement {
    pub token: Bytes,
    pub action: Action,
    pub duration_ms: Option<u32>,
    pub reason: String,
}

impl Settlement {
    fn check(&self) -> Result<(), Failure> {
        match (self.action, self.duration_ms) {
            (Action::Extend, Some(ms)) => check_lease("duration_ms", ms),
            (Action::Retry | Action::Postpone, Some(ms)) => check_pause("duration_ms", ms),
            _ => Ok(()),
        }
    }

    fn into_stored(self, lease: stored::Lease) -> stored::Settlement {
        let Self { action, duration_ms, mut reason, .. } = self;
        // An extension by zero asks for the default, as one with no duration does.
        let duration_ms = duration_ms.filter(|&ms| action != Action::Extend || ms != 0);
        reason.truncate(reason.floor_char_boundary(limits::REASON_BYTES));
        stored::Settlement { lease: Some(lease), action: action.into(), duration_ms, reason }
    }
}

impl Subscriptions {
    /// Leases records to the caller. A subscription that has never existed is created first.
    pub async fn receive(
        &self,
        caller: &Caller,
        request: ReceiveRequest<'_>,
    ) -> Result<Vec<Delivery>, Error> {
        let ReceiveRequest { plan, max_records, wait, lease_ms, is_concurrent, id } = request;
        let SubscriptionPlan { topic, name, .. } = plan;
        require_worker(&self.node.authenticate(caller)?, topic, name)?;
        limits::check_name("topic", topic)?;
        limits::check_name("subscription", name)?;
        check_lease("lease_ms", lease_ms)?;
        let deadline = Instant::now() + wait;
        let mut known_id = self.id_if_met(plan).await?;
        loop {
            let subscription = match known_id {
                Some(id) => id,
                None => self.ensure(caller, plan.clone()).await?.id,
            };
            let consumers = Consumers::Subscription { topic, name };
            require_owner(&self.router, &self.node.authenticate(caller)?, consumers, Purpose::Work)
                .await?;
            let wait = deadline.saturating_duration_since(Instant::now());
            let wait_ms = wait.min(MAX_LEASE_WAIT).as_micros().div_ceil(1000) as u32;
            let request =
                LeaseRequest { subscription, max_records, wait_ms, lease_ms, is_concurrent, id };
            let shard = self.router.shard_of(Target::Partition(topic));
            let may_work = |access: &Access| require_worker(access, topic, name);
            let leased = tokio::select! {
                biased;
                refusal = self.node.security().revocation(caller, may_work) => Err(refusal),
                leased = self.lease(shard, request) => leased,
            };
            match leased {
                Ok(deliveries) if deliveries.is_empty() && wait > MAX_LEASE_WAIT => {
                    known_id = Some(subscription)
                }
                // The subscription may have been put again, under a new id, since this node heard
                // of it.
                Err(error) if error.reason() == Reason::SubscriptionNotFound => known_id = None,
                outcome => return outcome,
            }
        }
    }

    /// The id of the plan's subscription, if this node knows one that a worker can use as it is.
    async fn id_if_met(&self, plan: &SubscriptionPlan) -> Result<Option<u32>, Error> {
        let shard =
            self.router.for_read(Target::Partition(&plan.topic), Consistency::Local).await?;
        let known = shard.state().subscriptions.named(&plan.topic, &plan.name).cloned();
        Ok(known.filter(|known| plan.is_met_by(known)).map(|known| known.id))
    }

    /// The caller's rights have been checked, here or by the node that forwarded the request.
    pub(crate) async fn lease(
        &self,
        shard: ShardId,
        mut request: LeaseRequest,
    ) -> Result<Vec<Delivery>, Error> {
        let overloaded =
            |_| Error::Overloaded(format!("{MAX_WAITING_WORKERS} workers are waiting for records"));
        let _permit = self.receive_permits.try_acquire().map_err(overloaded)?;
        let wait = Duration::from_millis(request.wait_ms.into());
        let deadline = Instant::now() + wait;
        let answered = async {
            loop {
                if let Some(deliveries) = self.router.on_leader(shard, Lease(request)).await? {
                    return Ok(deliveries);
                }
                request.wait_ms =
                    deadline.saturating_duration_since(Instant::now()).as_millis() as u32;
            }
        };
        let limit = wait + OVERTIME + self.node.timing().leader_request;
        tokio::select! {
            biased;
            answer = timeout(limit, answered) => answer.unwrap_or(Err(Error::LeaderChanged)),
            () = self.node.reaches(Shutdown::Draining) => Err(Error::Stopping),
        }
    }

    /// Returns whether each settlement has counted. One whose lease was lost has not.
    pub async fn settle(
        &self,
        caller: &Caller,
        settlements: Vec<Settlement>,
    ) -> Result<Vec<bool>, Error> {
        limits::check_size("settlements", settlements.len(), limits::SETTLEMENTS, "settlements")?;
        settlements.iter().try_for_each(Settlement::check)?;
        let tokens = Vec::from_iter(settlements.iter().map(|settlement| &settlement.token[..]));
        let leases = self.open_leases(caller, &tokens).await?;
        drop(tokens);

        let mut settled = vec![false; settlements.len()];
        // Each subscription's settlements, after their indexes in the call.
        let mut by_subscription = BTreeMap::<u32, (Vec<usize>, Vec<stored::Settlement>)>::new();
        for (index, (settlement, lease)) in settlements.into_iter().zip(leases).enumerate() {
            let Some(lease) = lease else { continue };
            let (indexes, settlements) = by_subscription.entry(lease.subscription).or_default();
            indexes.push(index);
            settlements.push(settlement.into_stored(lease));
        }

        let commit = |(subscription, (indexes, settlements))| async move {
            let settlements = Settlements { subscription, settlements };
            (indexes, self.commit_settlements(ShardId::Catalog, &settlements).await)
        };
        let mut answers =
            stream::iter(by_subscription).map(commit).buffered(CONCURRENT_SUBSCRIPTIONS);
        while let Some((indexes, answer)) = answers.next().await {
            let outcomes = match answer {
                Err(error) if error.reason() == Reason::SubscriptionNotFound => continue,
                answer => answer?,
            };
            for (index, has_counted) in indexes.into_iter().zip(outcomes) {
                settled[index] = has_counted;
            }
        }
        Ok(settled)
    }

    /// The leases and the caller's rights have been checked, here or by the node that forwarded the
    /// settlements.
    pub(crate) async fn commit_settlements(
        &self,
        shard: ShardId,
        settlements: &Settlements,
    ) -> Result<Vec<bool>, Error> {
        loop {
            let answer = self.router.on_leader_in_time(shard, Settle(settlements)).await?;
            if let Some(settled) = answer {
                return Ok(settled);
            }
        }
    }

    /// The lease that each token names, or `None` for a token that names none. Fails if the caller
    /// may not work for a lease's subscription.
    pub(crate) async fn open_leases(
        &self,
        caller: &Caller,
        tokens: &[&[u8]],
    ) -> Result<Vec<Option<stored::Lease>>, Error> {
        let access = self.node.authenticate(caller)?;
        let shard = self.router.for_read(ShardId::Catalog, Consistency::Local).await?;
        let leases = open_all(&shard, &access, tokens)?;
        if leases.iter().all(Option::is_some) {
            return Ok(leases);
        }
        // This node may not have heard of the subscription's epoch yet.
        let shard = self.router.latest(ShardId::Catalog).await?;
        open_all(&shard, &access, tokens)
    }
}

fn open_all(
    shard: &Shard,
    access: &Access,
    tokens: &[&[u8]],
) -> Result<Vec<Option<stored::Lease>>, Error> {
    let signer = shard.token_signer();
    let subscriptions = shard.state().subscriptions.clone();
    let open = |token: &&[u8]| {
        let Some((subscription, lease)) = signer.open(&subscriptions, token) else {
            return Ok(None);
        };
        require_worker(access, &subscription.topic, &subscription.name)?;
        Ok(Some(lease))
    };
    tokens.iter().map(open).collect()
}

/// The response is `None` if the dispatcher has ended without acting on the request.
struct Lease(LeaseRequest);

impl LeaderRequest for Lease {
    type Response = Option<Vec<Delivery>>;

    async fn execute(self, leader: LocalLeader) -> Result<Self::Response, Error> {
        leader.lease(self.0).await
    }

    async fn forward(&self, leader: &Peer) -> Result<Self::Response, ForwardError> {
        leader.forward_lease_request(self.0).await.map(Some)
    }
}

/// The response is `None` if the dispatcher has ended without acting on the settlements.
struct Settle<'a>(&'a Settlements);

impl LeaderRequest for Settle<'_> {
    type Response = Option<Vec<bool>>;

    async fn execute(self, leader: LocalLeader) -> Result<Self::Response, Error> {
        leader.settle(self.0).await
    }

    async fn forward(&self, leader: &Peer) -> Result<Self::Response, ForwardError> {
        leader.forward_settlements(self.0.clone()).await.map(Some)
    }
}
