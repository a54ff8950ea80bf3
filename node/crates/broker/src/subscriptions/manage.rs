//! Creating, describing, resetting and deleting subscriptions.

use std::sync::Arc;

use bytes::Bytes;
use raftlog_cluster::router::{ShardId, Target};
use raftlog_core::Offset;
use raftlog_proto::{Reason, limits};
use raftlog_runtime::auth::{Access, Caller, Right};
use raftlog_runtime::error::Error;
use raftlog_shard::Shard;
use raftlog_state::stored::subscription_change::Kind;
use raftlog_state::stored::{self, SubscriptionChange, SubscriptionSettings, control};
use raftlog_state::subscriptions::{RecordId, Subscription};
use raftlog_state::{Partition, default_dead_letter_topic};
use raftlog_store::Store;
use raftlog_store::queue::{self, Details};

use crate::changes::administer;
use crate::consume::{Start, resolve_start};
use crate::listing::{Listing, bad_page_token};
use crate::metadata::{partitions_of_topic, select};
use crate::ownership::{Consumers, Purpose, owner_for, require_owner};
use crate::subscriptions::{SubscriptionPlan, Subscriptions, require_worker};

/// So that a page fits into a message, whatever its subscriptions' tags.
const MAX_PAGE_SIZE: u32 = 100;

fn find(shard: &Shard, topic: &str, name: &str) -> Result<Arc<Subscription>, Error> {
    let found = shard.state().subscriptions.named(topic, name).cloned();
    found.ok_or_else(|| Error::SubscriptionNotFound {
        topic: topic.to_owned(),
        name: name.to_owned(),
    })
}

/// Its workers may manage a subscription, and so may an administrator.
fn require_manager(access: &Access, topic: &str, name: &str) -> Result<(), Error> {
    if !access.allows(Right::Admin) {
        require_worker(access, topic, name)?;
    }
    limits::check_name("topic", topic)?;
    Ok(limits::check_name("name", name)?)
}

/// Otherwise a reader could fill any topic with dead letters.
fn require_dead_letter_topic(
    access: &Access,
    topic: &str,
    name: &str,
    dead_letter_topic: &str,
) -> Result<(), Error> {
    let is_default = dead_letter_topic == default_dead_letter_topic(topic, name);
    if is_default || access.allows(Right::Admin) {
        Ok(())
    } else {
        access.require(Right::Append(dead_letter_topic))
    }
}

impl Subscriptions {
    /// Creates a subscription, or replaces its settings. Returns the plan with its defaults.
    pub async fn put(
        &self,
        caller: &Caller,
        mut plan: SubscriptionPlan,
    ) -> Result<SubscriptionPlan, Error> {
        let shard = self.check_plan(caller, &mut plan).await?;
        let starts = self.starts_of(&shard, &plan).await?;
        self.log_change(caller, &plan, Kind::Put(plan.settings.clone()), starts).await?;
        Ok(plan)
    }

    /// Creates a subscription, unless it exists or has been deleted. It may replace the tags of one that exists.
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
        let starts = self.starts_of(&shard, &plan).await?;
        self.log_change(caller, &plan, Kind::Ensure(plan.settings.clone()), starts).await?;
        find(&*self.router.latest(Target::Partition(&plan.topic)).await?, &plan.topic, &plan.name)
    }

    async fn check_plan(
        &self,
        caller: &Caller,
        plan: &mut SubscriptionPlan,
    ) -> Result<Arc<Shard>, Error> {
        let access = self.node.authenticate(caller)?;
        require_manager(&access, &plan.topic, &plan.name)?;
        plan.complete()?;
        if !plan.is_conventional {
            require_dead_letter_topic(
                &access,
                &plan.topic,
                &plan.name,
                &plan.settings.dead_letter_topic,
            )?;
        }
        let shard = self.router.latest(Target::Partition(&plan.topic)).await?;
        let state = shard.state().clone();
        plan.check_against(&state)?;
        Ok(shard)
    }

    async fn starts_of(
        &self,
        shard: &Shard,
        plan: &SubscriptionPlan,
    ) -> Result<Vec<stored::RecordId>, Error> {
        let partitions = Vec::from_iter(shard.state().partitions_named(&plan.topic).cloned());
        self.resolve_all(shard, partitions, plan.start).await
    }

    async fn resolve_all(
        &self,
        shard: &Shard,
        partitions: Vec<Partition>,
        start: Start,
    ) -> Result<Vec<stored::RecordId>, Error> {
        let mut starts = Vec::with_capacity(partitions.len());
        for topic in partitions {
            let offset: Offset = resolve_start(shard, &topic, start).await?;
            if offset < topic.first {
                return Err(Error::out_of_range(&topic, offset));
            }
            starts.push(RecordId { partition: topic.id, offset }.into());
        }
        Ok(starts)
    }

    async fn log_change(
        &self,
        caller: &Caller,
        SubscriptionPlan { topic, name, replaces_tags, .. }: &SubscriptionPlan,
        kind: Kind,
        starts: Vec<stored::RecordId>,
    ) -> Result<(), Error> {
        let access = self.node.authenticate(caller)?;
        // A RocketMQ worker brings its tags along.
        let purpose = if matches!(kind, Kind::Ensure(_)) { Purpose::Work } else { Purpose::Manage };
        require_owner(&self.router, &access, Consumers::Subscription { topic, name }, purpose)
            .await?;
        let (topic, name) = (topic.clone(), name.clone());
        let change = SubscriptionChange {
            topic: topic.clone(),
            name: name.clone(),
            epoch: self.node.client_env().random(),
            starts,
            kind: Some(kind),
            replaces_tags: *replaces_tags,
            owner: owner_for(&self.node, &access).unwrap_or_default().to_owned(),
        };
        match administer(
            &self.router,
            self.router.shard_of(Target::Partition(&topic)),
            control::Kind::ChangeSubscription(change),
        )
        .await
        {
            Err(error) if error.reason() == Reason::SubscriptionNotFound => {
                Err(Error::SubscriptionNotFound { topic, name })
            }
            outcome => outcome,
        }
    }

    pub async fn reset(
        &self,
        caller: &Caller,
        topic: &str,
        name: &str,
        partition: Option<u32>,
        to: Start,
    ) -> Result<(), Error> {
        require_manager(&self.node.authenticate(caller)?, topic, name)?;
        let shard = self.router.latest(Target::Partition(topic)).await?;
        find(&shard, topic, name)?;
        let offset = if let Start::Offset(offset) = to { Some(offset) } else { None };
        let partitions = select(&partitions_of_topic(&shard, topic)?, partition, offset)?;
        let starts = self.resolve_all(&shard, partitions, to).await?;
        self.log_change(caller, &SubscriptionPlan::new(topic, name), Kind::Reset(true), starts)
            .await
    }

    /// Returns how many dead letters the subscription had.
    pub async fn redrive(&self, caller: &Caller, topic: &str, name: &str) -> Result<u64, Error> {
        require_manager(&self.node.authenticate(caller)?, topic, name)?;
        let before = find(&*self.router.latest(Target::Partition(topic)).await?, topic, name)?;
        self.log_change(
            caller,
            &SubscriptionPlan::new(topic, name),
            Kind::Redrive(true),
            Vec::new(),
        )
        .await?;
        Ok(before.counts.dead_letters)
    }

    pub async fn delete(&self, caller: &Caller, topic: &str, name: &str) -> Result<(), Error> {
        let access = self.node.authenticate(caller)?;
        access.require(Right::Admin)?;
        require_manager(&access, topic, name)?;
        self.router.latest(Target::Partition(topic)).await?;
        self.log_change(caller, &SubscriptionPlan::new(topic, name), Kind::Delete(true), Vec::new())
            .await
    }

    /// As far as this node knows them now, and the caller may.
    pub fn known_settings(
        &self,
        access: &Access,
        topic: &str,
        name: &str,
    ) -> Option<Arc<SubscriptionSettings>> {
        let shard = self
            .router
            .local(Target::Partition(topic))
            .filter(|_| access.shows_position(name, topic))?;
        Some(find(&shard, topic, name).ok()?.settings.clone())
    }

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
        let missing =
            || Error::SubscriptionNotFound { topic: topic.to_owned(), name: name.to_owned() };
        let subscription = state.subscriptions.named(topic, name).cloned().ok_or_else(missing)?;
        let describe = move |store: &Arc<Store>| queue::details(store, &state, &subscription, true);
        let mut details = shard.search(describe).await?;
        if !access.allows(Right::Read(topic)) {
            for stuck in &mut details.stuck_keys {
                (stuck.key, stuck.reason) = (Bytes::new(), None);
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
        let (last_topic, last_name) =
            last.map(|(a, b)| (a.to_owned(), b.to_owned())).ok_or_else(bad_page_token)?;
        let page_size = if page_size == 0 { MAX_PAGE_SIZE } else { page_size.min(MAX_PAGE_SIZE) };
        let shard = self.router.latest(ShardId::Catalog).await?;
        let list = move |store: &Arc<Store>| {
            let state = store.state().clone();
            let later = state.subscriptions.after(&last_topic, &last_name);
            let shown = later
                .take_while(|it| topic.is_empty() || *it.topic == topic)
                .filter(|it| access.shows_position(&it.name, &it.topic));
            let Listing { items, next_page_token } =
                Listing::take(shown, page_size, |it| format!("{}\n{}", it.topic, it.name));
            let items = items.into_iter().map(|it| queue::details(store, &state, it, false));
            Ok(Listing { items: items.collect::<Result<_, _>>()?, next_page_token })
        };
        shard.search_for_listing(list).await
    }
}
