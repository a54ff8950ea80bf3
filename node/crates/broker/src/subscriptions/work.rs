//! Receiving and settling. The node that a worker calls checks its rights, and the leader does the rest.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use raftlog_cluster::Shutdown;
use raftlog_cluster::router::{Consistency, LeaderRequest, ShardId, Target};
use raftlog_proto::{Reason, limits};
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
use crate::subscriptions::settings::{check_lease, check_pause};
use crate::subscriptions::{SubscriptionPlan, Subscriptions, require_worker};

/// A longer wait is made of several, and the caller's rights are checked again for each.
const MAX_LEASE_WAIT: Duration = Duration::from_secs(5);
/// How many subscriptions' settlements of one call are on their way at once.
const CONCURRENT_SUBSCRIPTIONS: usize = 32;

#[derive(Clone, Copy)]
pub struct ReceiveRequest<'a> {
    /// What the subscription is created with, if it has never existed.
    pub plan: &'a SubscriptionPlan,
    pub max_records: u32,
    pub wait: Duration,
    /// 0 means the subscription's.
    pub lease_ms: u32,
    /// The worker handles other records beside these.
    pub is_concurrent: bool,
    /// Unless it is 0, a repeat gets the same leases again, on any node. The answer with them may have been lost.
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

/// Both requests come to `None` if the dispatcher has ended without acting on them.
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

impl Subscriptions {
    /// Leases records to the caller. It creates a subscription that has never existed.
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
        let known = self
            .router
            .for_read(Target::Partition(topic), Consistency::Local)
            .await?
            .state()
            .subscriptions
            .named(topic, name)
            .cloned();
        let mut known = known.filter(|it| plan.is_met_by(it)).map(|it| it.id);
        loop {
            let subscription = match known {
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
            let security = self.node.security();
            let leased = tokio::select! {
                biased;
                refusal = security.revocation(caller, |access| require_worker(access, topic, name)) => Err(refusal),
                leased = self.lease(self.router.shard_of(Target::Partition(topic)), request) => leased,
            };
            match leased {
                Ok(none) if none.is_empty() && wait > MAX_LEASE_WAIT => known = Some(subscription),
                // It may have been put again since this node heard of it.
                Err(error) if error.reason() == Reason::SubscriptionNotFound => known = None,
                outcome => return outcome,
            }
        }
    }

    /// The caller's rights have been checked, here or by the node that forwarded it.
    pub(crate) async fn lease(
        &self,
        shard: ShardId,
        mut request: LeaseRequest,
    ) -> Result<Vec<Delivery>, Error> {
        let crowded =
            |_| Error::Overloaded(format!("{MAX_WAITING_WORKERS} workers are waiting for records"));
        let _place = self.places.try_acquire().map_err(crowded)?;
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
        tokio::select! {
            biased;
            answer = timeout(wait + OVERTIME + self.node.timing().leader_request, answered) => {
                answer.unwrap_or(Err(Error::LeaderChanged))
            }
            () = self.node.reaches(Shutdown::Draining) => Err(Error::Stopping),
        }
    }

    /// Returns whether each one counted.
    pub async fn settle(
        &self,
        caller: &Caller,
        verdicts: Vec<Settlement>,
    ) -> Result<Vec<bool>, Error> {
        limits::check_size("settlements", verdicts.len(), limits::SETTLEMENTS, "settlements")?;
        for Settlement { action, duration_ms, .. } in &verdicts {
            match (action, *duration_ms) {
                (Action::Extend, Some(ms)) => check_lease("duration_ms", ms)?,
                (Action::Retry | Action::Postpone, Some(ms)) => check_pause("duration_ms", ms)?,
                _ => {}
            }
        }
        let leases = self
            .open_leases(caller, &Vec::from_iter(verdicts.iter().map(|it| &it.token[..])))
            .await?;
        let mut settled = vec![false; verdicts.len()];
        let mut by_subscription = BTreeMap::<u32, (Vec<usize>, Vec<stored::Settlement>)>::new();
        for (place, (verdict, lease)) in verdicts.into_iter().zip(leases).enumerate() {
            let Settlement { action, mut duration_ms, mut reason, .. } = verdict;
            let Some(lease) = lease else { continue };
            duration_ms.take_if(|ms| action == Action::Extend && *ms == 0);
            reason.truncate(reason.floor_char_boundary(limits::REASON_BYTES));
            let (places, settlements) = by_subscription.entry(lease.subscription).or_default();
            places.push(place);
            settlements.push(stored::Settlement {
                lease: Some(lease),
                action: action.into(),
                duration_ms,
                reason,
            });
        }
        let commit = |(subscription, (places, settlements))| async move {
            (
                places,
                self.commit_settlements(
                    ShardId::Catalog,
                    &Settlements { subscription, settlements },
                )
                .await,
            )
        };
        let mut answers =
            stream::iter(by_subscription).map(commit).buffered(CONCURRENT_SUBSCRIPTIONS);
        while let Some((places, answer)) = answers.next().await {
            match answer {
                Err(error) if error.reason() == Reason::SubscriptionNotFound => {}
                answer => {
                    places.into_iter().zip(answer?).for_each(|(place, it)| settled[place] = it)
                }
            }
        }
        Ok(settled)
    }

    /// The leases and the caller's rights have been checked, here or by the node that forwarded it.
    pub(crate) async fn commit_settlements(
        &self,
        shard: ShardId,
        settlements: &Settlements,
    ) -> Result<Vec<bool>, Error> {
        loop {
            if let Some(settled) = self.router.on_leader_in_time(shard, Settle(settlements)).await?
            {
                return Ok(settled);
            }
        }
    }
}

impl Subscriptions {
    /// The lease that each token names. Fails if the caller may not work for its subscription.
    pub(crate) async fn open_leases(
        &self,
        caller: &Caller,
        tokens: &[&[u8]],
    ) -> Result<Vec<Option<stored::Lease>>, Error> {
        let access = self.node.authenticate(caller)?;
        let known = self.router.for_read(ShardId::Catalog, Consistency::Local).await?;
        let leases = open_all(&known, &access, tokens)?;
        if leases.iter().all(Option::is_some) {
            return Ok(leases);
        }
        // This node may not have heard of the epoch yet.
        open_all(&*self.router.latest(ShardId::Catalog).await?, &access, tokens)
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
