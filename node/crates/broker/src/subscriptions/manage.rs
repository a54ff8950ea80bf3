//! Creating, describing, resetting and deleting subscriptions.
//!
//! A start such as "the last 100" or a time may take a search of the log, which the state cannot
//! do. So the node that is called turns the start into an offset for each partition, and the entry
//! holds those.

use std::sync::Arc;

use bytes::Bytes;
use raftlog_cluster::router::{ShardId, Target};
use raftlog_proto::{Reason, limits};
use raftlog_runtime::auth::{Access, Caller, Right};
use raftlog_runtime::budgets::Resource;
use raftlog_runtime::error::Error;
use raftlog_shard::Shard;
use raftlog_state::stored::subscription_change::Kind;
use raftlog_state::stored::{self, SubscriptionChange, SubscriptionSettings, control};
use raftlog_state::subscriptions::{RecordId, Subscription};
use raftlog_state::{Partition, default_dead_letter_topic};
use raftlog_store::Store;
use raftlog_store::queue::{self, Details};

use crate::changes::administer;
use crate::consume::{Start, resolve_retained_start};
use crate::listing::{Listing, bad_page_token};
use crate::metadata::{partitions_of_topic, select_partitions};
use crate::ownership::{Consumers, Purpose, owner_for, require_owner};
use crate::subscriptions::settings::SubscriptionPlan;
use crate::subscriptions::{Subscriptions, require_worker};

/// So that a page fits into a message, whatever its subscriptions' tags.
const MAX_PAGE_SIZE: u32 = 100;

impl Subscriptions {
    /// Creates a subscription, or replaces its settings. Returns the plan with its defaults.
    pub async fn put(
        &self,
        caller: &Caller,
        mut plan: SubscriptionPlan,
    ) -> Result<SubscriptionPlan, Error> {
        let shard = self.check_plan(caller, &mut plan).await?;
        let starts = starts_of(&shard, &plan).await?;
        self.log_change(caller, &plan, Kind::Put(plan.settings.clone()), starts).await?;
        Ok(plan)
    }

    /// Creates a worker's subscription, unless it exists or has been deleted. The plan may replace
    /// the tags of a subscription that exists.
    pub(super) async fn ensure(
        &self,
        caller: &Caller,
        mut plan: SubscriptionPlan,
    ) -> Result<Arc<Subscription>, Error> {
        let shard = self.router.latest(Target::Partition(&plan.topic)).await?;
        let was_deleted = shard.state().subscriptions.was_deleted(&plan.topic, &plan.name);
        match find(&shard, &plan.topic, &plan.name) {
            Err(_) if !was_deleted => {}
            Ok(found) if !plan.is_met_by(&found) => {}
            found => return found,
        }
        self.check_plan(caller, &mut plan).await?;
        let starts = starts_of(&shard, &plan).await?;
        self.log_change(caller, &plan, Kind::Ensure(plan.settings.clone()), starts).await?;
        self.find_latest(&plan.topic, &plan.name).await
    }

    /// Moves a subscription in one partition of its topic, or in all.
    pub async fn reset(
        &self,
        caller: &Caller,
        topic: &str,
        name: &str,
        partition_number: Option<u32>,
        to: Start,
    ) -> Result<(), Error> {
        require_manager(&self.node.authenticate(caller)?, topic, name)?;
        let shard = self.router.latest(Target::Partition(topic)).await?;
        find(&shard, topic, name)?;
        let partitions =
            select_partitions(&partitions_of_topic(&shard, topic)?, partition_number, to.offset())?;
        let starts = starts_in(&shard, partitions, to).await?;
        self.log_change(caller, &SubscriptionPlan::new(topic, name), Kind::Reset(true), starts)
            .await
    }

    /// Has the dead letters delivered again. Returns how many the subscription had.
    pub async fn redrive(&self, caller: &Caller, topic: &str, name: &str) -> Result<u64, Error> {
        require_manager(&self.node.authenticate(caller)?, topic, name)?;
        let before = self.find_latest(topic, name).await?;
        let plan = SubscriptionPlan::new(topic, name);
        self.log_change(caller, &plan, Kind::Redrive(true), Vec::new()).await?;
        Ok(before.counts.dead_letters)
    }

    pub async fn delete(&self, caller: &Caller, topic: &str, name: &str) -> Result<(), Error> {
        let access = self.node.authenticate(caller)?;
        access.require(Right::Admin)?;
        require_manager(&access, topic, name)?;
        self.router.latest(Target::Partition(topic)).await?;
        let plan = SubscriptionPlan::new(topic, name);
        self.log_change(caller, &plan, Kind::Delete(true), Vec::new()).await
    }

    /// A subscription's settings as this node knows them now, if the caller may see them.
    pub fn known_settings(
        &self,
        access: &Access,
        topic: &str,
        name: &str,
    ) -> Option<Arc<SubscriptionSettings>> {
        let shard = self.router.local(Target::Partition(topic))?;
        if !access.shows_position(name, topic) {
            return None;
        }
        Some(find(&shard, topic, name).ok()?.settings.clone())
    }

    /// Stuck keys and their reasons are shown only to a caller who may read the topic.
    pub async fn describe(
        &self,
        caller: &Caller,
        topic: &str,
        name: &str,
    ) -> Result<Details, Error> {
        let access = self.node.authenticate(caller)?;
        require_manager(&access, topic, name)?;
        let shard = self.router.latest(Target::Partition(topic)).await?;
        let state = shard.state().clone();
        let found = state.subscriptions.named(topic, name).cloned();
        let subscription = found.ok_or_else(|| not_found(topic, name))?;
        let in_full = true;
        let describe =
            move |store: &Arc<Store>| queue::details(store, &state, &subscription, in_full);
        let mut details = shard.search(describe).await?;
        if !access.allows(Right::Read(topic)) {
            for stuck in &mut details.stuck_keys {
                stuck.key = Bytes::new();
                stuck.reason = None;
            }
        }
        Ok(details)
    }

    /// An empty `topic` means all. A page's token is its last topic and name, on two lines.
    pub async fn list(
        &self,
        caller: &Caller,
        topic: String,
        page_token: &str,
        page_size: u32,
    ) -> Result<Listing<Details>, Error> {
        let access = self.node.authenticate(caller)?;
        let last =
            if page_token.is_empty() { Some((&*topic, "")) } else { page_token.split_once('\n') };
        let (last_topic, last_name) = last.ok_or_else(bad_page_token)?;
        let last_topic = last_topic.to_owned();
        let last_name = last_name.to_owned();
        let page_size = if page_size == 0 { MAX_PAGE_SIZE } else { page_size.min(MAX_PAGE_SIZE) };
        let shard = self.router.latest(ShardId::Catalog).await?;
        let list = move |store: &Arc<Store>| {
            let state = store.state().clone();
            let later = state.subscriptions.after(&last_topic, &last_name);
            let shown = later
                .take_while(|subscription| topic.is_empty() || *subscription.topic == topic)
                .filter(|subscription| {
                    access.shows_position(&subscription.name, &subscription.topic)
                });
            let Listing { items, next_page_token } =
                Listing::take(shown, page_size, |last| format!("{}\n{}", last.topic, last.name));
            let in_full = false;
            let describe = |subscription| queue::details(store, &state, subscription, in_full);
            let items = items.into_iter().map(describe).collect::<Result<_, _>>()?;
            Ok(Listing { items, next_page_token })
        };
        shard.search_aside(Resource::Listing, list).await
    }

    async fn find_latest(&self, topic: &str, name: &str) -> Result<Arc<Subscription>, Error> {
        let shard = self.router.latest(Target::Partition(topic)).await?;
        find(&shard, topic, name)
    }

    /// Fills in the plan's defaults. Returns the shard that the plan was checked against.
    async fn check_plan(
        &self,
        caller: &Caller,
        plan: &mut SubscriptionPlan,
    ) -> Result<Arc<Shard>, Error> {
        let access = self.node.authenticate(caller)?;
        require_manager(&access, &plan.topic, &plan.name)?;
        plan.complete()?;
        require_dead_letter_right(&access, plan)?;
        let shard = self.router.latest(Target::Partition(&plan.topic)).await?;
        let state = shard.state().clone();
        plan.check_against(&state)?;
        Ok(shard)
    }

    /// Fails if the subscription belongs to another token.
    async fn log_change(
        &self,
        caller: &Caller,
        SubscriptionPlan { topic, name, replaces_tags, .. }: &SubscriptionPlan,
        kind: Kind,
        starts: Vec<stored::RecordId>,
    ) -> Result<(), Error> {
        let access = self.node.authenticate(caller)?;
        // A RocketMQ worker brings its tags along, so replacing them is part of its work.
        let purpose = if matches!(kind, Kind::Ensure(_)) { Purpose::Work } else { Purpose::Manage };
        let subscription = Consumers::Subscription { topic, name };
        require_owner(&self.router, &access, subscription, purpose).await?;
        let change = SubscriptionChange {
            topic: topic.clone(),
            name: name.clone(),
            epoch: self.node.client_env().random(),
            starts,
            kind: Some(kind),
            replaces_tags: *replaces_tags,
            owner: owner_for(&self.node, &access).unwrap_or_default().to_owned(),
        };
        let shard = self.router.shard_of(Target::Partition(topic));
        match administer(&self.router, shard, control::Kind::ChangeSubscription(change)).await {
            Err(error) if error.reason() == Reason::SubscriptionNotFound => {
                Err(not_found(topic, name))
            }
            outcome => outcome,
        }
    }
}

fn find(shard: &Shard, topic: &str, name: &str) -> Result<Arc<Subscription>, Error> {
    let found = shard.state().subscriptions.named(topic, name).cloned();
    found.ok_or_else(|| not_found(topic, name))
}

fn not_found(topic: &str, name: &str) -> Error {
    Error::SubscriptionNotFound { topic: topic.to_owned(), name: name.to_owned() }
}

/// A subscription's workers may manage it, and so may an administrator.
fn require_manager(access: &Access, topic: &str, name: &str) -> Result<(), Error> {
    if !access.allows(Right::Admin) {
        require_worker(access, topic, name)?;
    }
    limits::check_name("topic", topic)?;
    Ok(limits::check_name("name", name)?)
}

/// A caller who chooses a dead-letter topic must be allowed to append to it. Otherwise a reader
/// could fill any topic with dead letters.
fn require_dead_letter_right(access: &Access, plan: &SubscriptionPlan) -> Result<(), Error> {
    let dead_letter_topic = &plan.settings.dead_letter_topic;
    let is_chosen = !plan.is_conventional
        && *dead_letter_topic != default_dead_letter_topic(&plan.topic, &plan.name);
    if is_chosen && !access.allows(Right::Admin) {
        access.require(Right::Append(dead_letter_topic))?;
    }
    Ok(())
}

/// Where a new subscription begins in each partition of its topic.
async fn starts_of(
    shard: &Arc<Shard>,
    plan: &SubscriptionPlan,
) -> Result<Vec<stored::RecordId>, Error> {
    let partitions = Vec::from_iter(shard.state().partitions_named(&plan.topic).cloned());
    starts_in(shard, partitions, plan.start).await
}

async fn starts_in(
    shard: &Arc<Shard>,
    partitions: Vec<Partition>,
    start: Start,
) -> Result<Vec<stored::RecordId>, Error> {
    let mut starts = Vec::with_capacity(partitions.len());
    for partition in partitions {
        let offset = resolve_retained_start(shard, &partition, start).await?;
        starts.push(RecordId { partition: partition.id, offset }.into());
    }
    Ok(starts)
}
