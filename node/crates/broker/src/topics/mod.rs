//! Creating, changing, describing and deleting topics.
//!
//! A change is checked against this node's copy of the topic, and logged with that copy's revision.
//! Say that two operators change `orders` at once, one its age limit and the other its partitions.
//! Both start from revision 7, and each entry holds all of the settings. The state applies the
//! first, and refuses the second, which would undo it. The second change is then made again from
//! the newer copy.
//!
//! A caller that has shown a revision to a person can name it. Its change is then refused, and not
//! made again, if the topic has changed since.

mod delayed;
mod describe;
pub mod kafka_times;
mod measure;
mod overview;
mod settings;

use std::sync::Arc;

use bytes::Bytes;
pub use describe::{NamedProducer, ProducerInfo};
pub use measure::{Measurement, Selection};
pub use overview::{Figures, Overview};
use raftlog_cluster::Node;
use raftlog_cluster::router::{Router, ShardId};
use raftlog_core::{KeyHash, Offset};
use raftlog_proto::limits;
use raftlog_runtime::auth::{Caller, Right};
use raftlog_runtime::error::Error;
use raftlog_shard::Shard;
use raftlog_state::erasures::hash_key;
use raftlog_state::limits::MAX_KEY_BYTES;
use raftlog_state::stored::{
    ErasedBytes, TopicChange, TopicConfigs, TopicSettings, Truncation, control, topic_change,
};
use raftlog_state::version::Version;
use raftlog_state::{Partition, Refusal};
use raftlog_store::expiry;
pub use settings::{DEFAULT_KEEP_TOMBSTONES_MS, SettingsChange};

use crate::changes::{administer, retry_on_conflict};
use crate::keys::check_key;
use crate::metadata::{partitions_of_topic, select_partitions};

pub struct TopicAdmin {
    node: Arc<Node>,
    router: Router,
}

pub enum Change {
    Update(SettingsChange),
    /// All the settings, and Kafka's values for them. The caller has checked them against the
    /// revision that it names.
    Replace(TopicSettings, Option<TopicConfigs>),
    Truncate {
        partition: Option<u32>,
        before: Offset,
    },
    Erase(Bytes),
    Delete,
}

impl TopicAdmin {
    pub(crate) fn new(node: Arc<Node>) -> Self {
        Self { router: Router::new(node.clone()), node }
    }

    /// Whether this node has a bucket for old records to go to.
    pub fn has_bucket(&self) -> bool {
        self.node.config().bucket.url.is_some()
    }

    /// What the caller's change would make of a topic that has the settings `before`. Nothing
    /// changes.
    pub fn check_settings(
        &self,
        caller: &Caller,
        name: &str,
        settings: SettingsChange,
        before: TopicSettings,
    ) -> Result<TopicSettings, Error> {
        self.node.require(caller, Right::Admin)?;
        limits::check_name("topic", name)?;
        Ok(settings.applied_to(name, before)?)
    }

    pub async fn create(
        &self,
        caller: &Caller,
        name: String,
        settings: SettingsChange,
    ) -> Result<(), Error> {
        let settings = self.check_settings(caller, &name, settings, TopicSettings::default())?;
        self.log_creation(name, settings, None).await
    }

    /// Creates a topic with settings that [`Self::check_settings`] has returned, and Kafka's values
    /// for them.
    pub async fn create_checked(
        &self,
        caller: &Caller,
        name: String,
        settings: TopicSettings,
        configs: Option<TopicConfigs>,
    ) -> Result<(), Error> {
        self.node.require(caller, Right::Admin)?;
        self.log_creation(name, settings, configs).await
    }

    /// Creates a topic as an append to it would, for a protocol that has its clients ask first.
    pub async fn auto_create(&self, caller: &Caller, name: String) -> Result<(), Error> {
        self.node.require(caller, Right::Append(&name))?;
        let refusal = self.router.latest(ShardId::Catalog).await?.state().refusal_to_create(&name);
        if let Some(refusal) = refusal {
            return Err(Error::Refused { refusal, topic: name });
        }
        limits::check_name("topic", &name)?;
        let settings = TopicSettings { partitions: 1, ..TopicSettings::default() };
        self.log_creation(name, settings, None).await
    }

    async fn log_creation(
        &self,
        name: String,
        settings: TopicSettings,
        configs: Option<TopicConfigs>,
    ) -> Result<(), Error> {
        // The read brings this node up to date with the cluster version.
        self.router.latest(ShardId::Catalog).await?;
        let kind = Some(topic_change::Kind::Create(settings));
        let change = TopicChange { name, kind, configs, ..TopicChange::default() };
        administer(&self.router, ShardId::Catalog, control::Kind::ChangeTopic(change)).await
    }

    /// With a `revision`, the change is refused unless the topic is still at that revision.
    pub async fn change(
        &self,
        caller: &Caller,
        name: &str,
        revision: Option<u64>,
        change: Change,
    ) -> Result<(), Error> {
        self.node.require(caller, Right::Admin)?;
        limits::check_name("topic", name)?;
        let attempt = || async {
            let shard = self.router.latest(ShardId::Catalog).await?;
            let partitions = partitions_of_topic(&shard, name)?;
            if revision.is_some_and(|revision| revision != partitions[0].topic.revision) {
                return Ok(false);
            }
            let entry = self.entry_for(&shard, name, partitions, &change).await?;
            administer(&self.router, ShardId::Catalog, entry).await.map(|()| true)
        };
        // A revision that the caller has named stays outdated, however often the change is made
        // again.
        let was_current = retry_on_conflict(attempt).await?;
        let outdated = || Error::Refused { refusal: Refusal::TopicChanged, topic: name.to_owned() };
        was_current.then_some(()).ok_or_else(outdated)
    }

    async fn entry_for(
        &self,
        shard: &Arc<Shard>,
        name: &str,
        partitions: Vec<Partition>,
        change: &Change,
    ) -> Result<control::Kind, Error> {
        let topic = &partitions[0].topic;
        let mut configs = None;
        let mut erased = Vec::new();
        let mut key_crc32c = None;
        let kind = match change {
            Change::Update(change) => {
                let mut settings = change.applied_to(name, topic.settings)?;
                if let Some(before) = topic.configs.as_deref() {
                    let left = kafka_times::left_by(change, before);
                    settings = kafka_times::filled_in(settings, &left);
                    configs = (left != *before).then_some(left);
                }
                topic_change::Kind::Update(settings)
            }
            Change::Replace(settings, values) => {
                configs.clone_from(values);
                topic_change::Kind::Update(*settings)
            }
            Change::Truncate { partition, before } => {
                let selected = select_partitions(&partitions, *partition, Some(*before))?;
                topic_change::Kind::Truncate(Truncation {
                    partition: selected[0].number,
                    before: before.0,
                })
            }
            Change::Erase(key) => {
                check_key(key, MAX_KEY_BYTES)?;
                erased = self.measure_erasure(shard, partitions.clone(), key).await?;
                key_crc32c =
                    (self.node.active_version() >= Version::THIRD).then(|| KeyHash::of(key).0);
                topic_change::Kind::Erase(hash_key(key).to_vec().into())
            }
            Change::Delete => topic_change::Kind::Delete(true),
        };
        let change = TopicChange {
            name: name.to_owned(),
            revision: topic.revision,
            kind: Some(kind),
            configs,
            erased,
            key_crc32c,
        };
        Ok(control::Kind::ChangeTopic(change))
    }

    /// The bytes that a size limit is no longer to count once the key is erased.
    async fn measure_erasure(
        &self,
        shard: &Arc<Shard>,
        partitions: Vec<Partition>,
        key: &Bytes,
    ) -> Result<Vec<ErasedBytes>, Error> {
        let topic = &partitions[0].topic;
        if self.node.active_version() < Version::THIRD || !shard.limits_size_of(topic) {
            return Ok(Vec::new());
        }
        let key = key.clone();
        shard.search(move |store| expiry::measure_erasure(store, &partitions, &key)).await
    }
}
