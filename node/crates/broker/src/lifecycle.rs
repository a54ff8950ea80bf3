//! Creating, changing and deleting topics.
//!
//! The node that is called checks a change against its own copy of the topic, and the leader logs it
//! with that copy's revision. So it has no effect on a topic that has changed since.

use std::sync::Arc;

use bytes::Bytes;
use raftlog_core::Offset;
use raftlog_proto::{Failure, Reason, limits};
use raftlog_runtime::auth::{Caller, Right};
use raftlog_runtime::error::Error;
use raftlog_shard::Shard;
use raftlog_shard::peer_api::leader_request;
use raftlog_shard::peers::{ForwardError, Peer};
use raftlog_state::entry::command::version_of_control;
use raftlog_state::erasures::hash_key;
use raftlog_state::stored::{
    Control, ErasedBytes, TopicChange, TopicConfigs, TopicSettings, Truncation, control,
    topic_change,
};
use raftlog_state::version::Version;
use raftlog_state::{Partition, Refusal};
use raftlog_store::read::seek::{self, Amount};
use raftlog_store::{Store, expiry};

use crate::consume::check_key;
use crate::forward::{LeaderRequest, Route};
use crate::validate::MAX_KEY_BYTES;
use crate::{Broker, Consistency, SettingsChange};

/// How often a change that names no revision is tried, while other changes keep coming first.
pub(crate) const MAX_ATTEMPTS: usize = 100;

pub enum Change {
    Update(SettingsChange),
    /// All the settings, checked against the revision that the change names, and Kafka's values for them.
    Replace(TopicSettings, Option<TopicConfigs>),
    Truncate {
        partition: Option<u32>,
        before: Offset,
    },
    Erase(Bytes),
    Delete,
}

/// Which of a topic's records to count.
pub struct Selection {
    pub partition: Option<u32>,
    pub before: Option<Offset>,
    pub key: Option<Bytes>,
}

/// An operator's change to topics, groups, subscriptions or delayed batches.
struct Administration(control::Kind);

impl LeaderRequest for Administration {
    type Response = ();

    async fn execute(self, _: &Broker, route: Route) -> Result<(), Error> {
        let subject = match &self.0 {
            control::Kind::ChangeTopic(TopicChange { name, .. })
            | control::Kind::DeleteGroup(name) => name.clone(),
            control::Kind::ChangeSubscription(change) => change.topic.clone(),
            control::Kind::TakeOwnership(ownership) => ownership.topic.clone(),
            control::Kind::Cancel(_) => String::new(),
            _ => return Err(Error::unsupported("kind")),
        };
        route.shard.administer(subject, self.0).await
    }

    async fn forward(&self, leader: &Peer) -> Result<(), ForwardError> {
        let control = Control { kind: Some(self.0.clone()) };
        leader.forward_request(leader_request::Kind::Administer(control)).await
    }
}

impl Broker {
    /// The caller's rights have been checked, here or by the node that forwarded it.
    pub async fn administer(&self, change: control::Kind) -> Result<(), Error> {
        // An older leader would drop the fields that it does not know.
        let required = version_of_control(&change);
        if required > self.node.active_version() {
            return Err(Error::UpgradeRequired(required));
        }
        self.on_leader_in_time(Administration(change)).await
    }

    pub async fn create_topic(
        &self,
        caller: &Caller,
        name: String,
        settings: SettingsChange,
    ) -> Result<(), Error> {
        let settings = self.check_settings(caller, &name, settings, TopicSettings::default())?;
        self.create(name, settings, None).await
    }

    /// For settings that [`Broker::check_settings`] has returned, with Kafka's values for them.
    pub async fn create_checked_topic(
        &self,
        caller: &Caller,
        name: String,
        settings: TopicSettings,
        configs: Option<TopicConfigs>,
    ) -> Result<(), Error> {
        self.require(caller, Right::Admin)?;
        self.create(name, settings, configs).await
    }

    /// Creates a topic as an append to it would, for a protocol that has its clients ask first.
    pub async fn auto_create_topic(&self, caller: &Caller, name: String) -> Result<(), Error> {
        self.require(caller, Right::Append(&name))?;
        let refusal =
            self.shard_at(Consistency::Linearizable).await?.state().refusal_to_create(&name);
        match refusal {
            Some(refusal) => Err(Error::Refused { refusal, topic: name }),
            None => {
                limits::check_name("topic", &name)?;
                let settings = TopicSettings { partitions: 1, ..TopicSettings::default() };
                self.create(name, settings, None).await
            }
        }
    }

    async fn create(
        &self,
        name: String,
        settings: TopicSettings,
        configs: Option<TopicConfigs>,
    ) -> Result<(), Error> {
        self.shard_at(Consistency::Linearizable).await?;
        let kind = Some(topic_change::Kind::Create(settings));
        let change = TopicChange { name, kind, configs, ..TopicChange::default() };
        self.administer(control::Kind::ChangeTopic(change)).await
    }

    /// What the caller's change would make of a topic that has the settings `before`. Nothing changes.
    pub fn check_settings(
        &self,
        caller: &Caller,
        name: &str,
        settings: SettingsChange,
        before: TopicSettings,
    ) -> Result<TopicSettings, Error> {
        self.require(caller, Right::Admin)?;
        limits::check_name("topic", name)?;
        Ok(settings.applied_to(name, before)?)
    }

    /// All the partitions of the topic that has this name, or of which it is one.
    pub async fn partitions(
        &self,
        caller: &Caller,
        name: &str,
        consistency: Consistency,
    ) -> Result<Vec<Partition>, Error> {
        let access = self.authenticate(caller)?;
        access.require(Right::See(name))?;
        limits::check_name("topic", name)?;
        let partitions = partitions_of(&*self.shard_at(consistency).await?, name)?;
        access.require(Right::See(&partitions[0].name))?;
        Ok(partitions)
    }

    pub async fn change_topic(
        &self,
        caller: &Caller,
        name: &str,
        revision: Option<u64>,
        change: Change,
    ) -> Result<(), Error> {
        self.require(caller, Right::Admin)?;
        limits::check_name("topic", name)?;
        let mut attempts = 0;
        loop {
            let shard = self.shard_at(Consistency::Linearizable).await?;
            let partitions = whole_topic(&shard, name)?;
            let whole = &partitions[0].topic;
            if revision.is_some_and(|revision| revision != whole.revision) {
                return Err(Error::Refused {
                    refusal: Refusal::TopicChanged,
                    topic: name.to_owned(),
                });
            }
            let mut configs = None;
            let mut erased = Vec::new();
            let kind = match &change {
                Change::Update(change) => {
                    topic_change::Kind::Update(change.applied_to(name, whole.settings)?)
                }
                Change::Replace(settings, values) => {
                    configs.clone_from(values);
                    topic_change::Kind::Update(*settings)
                }
                Change::Truncate { partition, before } => {
                    let partition = select(&partitions, *partition, Some(*before))?[0].number;
                    topic_change::Kind::Truncate(Truncation { partition, before: before.0 })
                }
                Change::Erase(key) => {
                    check_key(key, MAX_KEY_BYTES)?;
                    erased = self.measure_erasure(&shard, partitions.clone(), key).await?;
                    topic_change::Kind::Erase(hash_key(key).to_vec().into())
                }
                Change::Delete => topic_change::Kind::Delete(true),
            };
            let change = TopicChange {
                name: name.to_owned(),
                revision: whole.revision,
                kind: Some(kind),
                configs,
                erased,
            };
            attempts += 1;
            match self.administer(control::Kind::ChangeTopic(change)).await {
                Err(error) if error.reason() == Reason::TopicChanged && attempts < MAX_ATTEMPTS => {
                }
                outcome => return outcome,
            }
        }
    }

    /// What a size limit is no longer to count once the key is erased.
    async fn measure_erasure(
        &self,
        shard: &Shard,
        partitions: Vec<Partition>,
        key: &[u8],
    ) -> Result<Vec<ErasedBytes>, Error> {
        if self.node.active_version() < Version::THIRD
            || !shard.limits_size_of(&partitions[0].topic)
        {
            return Ok(Vec::new());
        }
        let hash = hash_key(key);
        self.search(shard, move |store| expiry::measure_erasure(store, &partitions, hash)).await
    }

    /// With the count of those partitions' pending delayed batches.
    pub async fn measure_topic(
        &self,
        caller: &Caller,
        name: &str,
        selection: Selection,
    ) -> Result<(Amount, u64), Error> {
        let (access, Selection { partition, before, key }) =
            (self.authenticate(caller)?, selection);
        // A count tells whether a key is there.
        let needs_reading = key.is_some() && !access.allows(Right::Admin);
        access.require(if needs_reading { Right::Read(name) } else { Right::See(name) })?;
        limits::check_name("topic", name)?;
        key.as_deref().map(|key| check_key(key, MAX_KEY_BYTES)).transpose()?;
        let shard = self.shard_at(Consistency::Linearizable).await?;
        let partitions = select(&whole_topic(&shard, name)?, partition, before)?;
        let count = move |store: &Arc<Store>| {
            let mut amount = Amount::default();
            for topic in &partitions {
                let end = before.unwrap_or(topic.end);
                amount += match &key {
                    Some(key) => seek::measure_key(store, topic, key, end)?,
                    None => seek::measure(store, topic, topic.first..end)?,
                };
            }
            let schedule = store.state().schedule.clone();
            let is_selected = |id| partitions.binary_search_by_key(&id, |topic| topic.id).is_ok();
            Ok((
                amount,
                schedule
                    .pending()
                    .filter(|(_, held)| held.partition.is_some_and(is_selected))
                    .count() as u64,
            ))
        };
        self.search(&shard, count).await
    }
}

/// In order, which is also that of their ids.
pub(crate) fn partitions_of(shard: &Shard, name: &str) -> Result<Vec<Partition>, Error> {
    let topics = shard.state().topics.clone();
    let named =
        topics.partition_named(name).ok_or_else(|| Error::TopicNotFound(name.to_owned()))?;
    Ok(topics.partitions_of(&named.topic).cloned().collect())
}

/// The same, but the name must not be that of a further partition.
pub(crate) fn whole_topic(shard: &Shard, name: &str) -> Result<Vec<Partition>, Error> {
    let partitions = partitions_of(shard, name)?;
    let whole = &partitions[0].name;
    if **whole != *name {
        return Err(Failure::invalid(
            "topic",
            format!("{name:?} is a partition of {whole:?}: name that"),
        )
        .into());
    }
    Ok(partitions)
}

/// One partition, or all. An offset is of one, and must not be past its end.
pub(crate) fn select(
    partitions: &[Partition],
    partition: Option<u32>,
    offset: Option<Offset>,
) -> Result<Vec<Partition>, Error> {
    let (name, count) = (&partitions[0].name, partitions.len());
    let selected = match partition {
        Some(number) => partitions.get(number as usize..=number as usize).ok_or_else(|| {
            Failure::invalid(
                "partition",
                format!("must be below {count}, the count that topic {name:?} has"),
            )
        })?,
        None if offset.is_some() && count > 1 => {
            let problem = format!("is needed with an offset, since topic {name:?} has {count}");
            return Err(Failure::invalid("partition", problem).into());
        }
        None => partitions,
    };
    match offset.filter(|&offset| offset > selected[0].end) {
        Some(offset) => Err(Error::out_of_range(&selected[0], offset)),
        None => Ok(selected.to_vec()),
    }
}
