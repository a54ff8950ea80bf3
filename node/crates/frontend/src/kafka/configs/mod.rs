//! A topic's settings as Kafka has them: DescribeConfigs, AlterConfigs and IncrementalAlterConfigs.
//!
//! Kafka's tools expect to read back every value that they have set, as they gave it. But only some of Kafka's
//! settings (`table.rs`) mean anything here, and not one for one. So a topic stores two things: the values as
//! text, and the [`TopicSettings`] that follow from them (`values.rs`). For example, with
//! `cleanup.policy=compact` and `retention.ms=5000`, both values are described as set. The topic's settings say
//! that it is compacted and has no age limit, because the policy lacks `delete`.
//!
//! Retention and the cleaner read only the settings. The values that concern only Kafka's batches, such as
//! `message.timestamp.type`, are enforced in this port (`rules.rs`).

mod rules;
mod table;
mod v2;
mod values;

use raftlog_broker::types::{TopicConfigs, TopicSettings};
use raftlog_broker::{Change, MetadataView, SettingsChange, retry_on_conflict};
use raftlog_proto::limits;
use raftlog_runtime::error::Error;
pub use rules::{Rules, may_be_truncated, uses_append_time};
use table::{
    LOCAL_RETENTION_MS, MAX_MESSAGE_BYTES, MIN_INSYNC_REPLICAS, REMOTE_STORAGE_ENABLE,
    RETENTION_BYTES, RETENTION_MS, SETTINGS, Setting,
};
pub use values::Edit;
use values::{NO_LIMIT, Operation, Values, is_age_left_off, is_size_left_off};

use crate::kafka::codes::{Code, Context, KafkaError};
use crate::kafka::wire::{Malformed, Reader, Writer, repeated};
use crate::kafka::{Call, Request};

/// The kinds of resource that have settings.
const TOPIC: i8 = 2;
const BROKER: i8 = 4;
/// Where a described value comes from.
const SET_ON_TOPIC: i8 = 1;
const DEFAULT: i8 = 5;

impl Edit {
    pub fn decode(body: &mut Reader<'_>, has_operation: bool) -> Result<Self, Malformed> {
        const OPERATIONS: [Operation; 4] =
            [Operation::Set, Operation::Delete, Operation::Append, Operation::Subtract];
        let name = body.string()?;
        let operation =
            if has_operation { OPERATIONS.get(body.i8()? as usize) } else { Some(&Operation::Set) };
        let operation = *operation.ok_or(Malformed("an operation on a setting is unknown"))?;
        Ok(Self { name, operation, value: body.nullable_string()? })
    }
}

/// What to store for a topic that has the settings `before`, when `edits` are applied to `values`.
fn plan(
    call: &Call,
    before: &TopicSettings,
    values: Values,
    edits: &[Edit],
) -> Result<(TopicSettings, Option<TopicConfigs>), KafkaError> {
    if v2::is_active(call) {
        let edits = v2::edits(edits)?;
        let settings = values.edited(&edits)?.to_settings(before, &edits);
        return Ok((v2::settings(settings), None));
    }
    let values = values.edited(edits)?;
    values.check_remote_storage(edits, call.broker.topics.has_bucket())?;
    Ok((values.to_settings(before, edits), Some(values.to_configs())))
}

/// What to store for a new topic. The caller has yet to set the count of partitions.
pub fn for_new_topic(
    call: &Call,
    edits: &[Edit],
) -> Result<(TopicSettings, Option<TopicConfigs>), KafkaError> {
    plan(call, &TopicSettings::default(), Values::default(), edits)
}

#[derive(PartialEq, Eq, Hash)]
struct Resource {
    kind: i8,
    name: String,
}

impl Resource {
    fn decode(body: &mut Reader<'_>) -> Result<Self, Malformed> {
        Ok(Self { kind: body.i8()?, name: body.string()? })
    }

    fn write<T>(&self, out: &mut Writer, outcome: &Result<T, KafkaError>) {
        out.code_and_message_since(0, outcome);
        out.i8(self.kind);
        out.string(&self.name);
    }
}

struct Described {
    name: &'static str,
    value: String,
    is_set: bool,
}

fn describe(
    call: &Call,
    metadata: &MetadataView,
    resource: &Resource,
) -> Result<Vec<Described>, KafkaError> {
    let dynamic = call.broker.node().dynamic().clone();
    let nodes_age_ms = dynamic.retention.max_age.map_or(NO_LIMIT, |age| age.as_millis() as i64);
    let nodes_bytes = dynamic.retention.max_bytes.map_or(NO_LIMIT, |bytes| bytes as i64);
    let has_bucket = call.broker.topics.has_bucket();
    let majority = metadata.cluster_size() / 2 + 1;
    let unset =
        |name, value: &dyn ToString| Described { name, value: value.to_string(), is_set: false };
    if resource.kind == BROKER {
        return Ok(vec![
            unset("auto.create.topics.enable", &dynamic.auto_create),
            unset("default.replication.factor", &metadata.cluster_size()),
            unset("log.retention.bytes", &nodes_bytes),
            unset("log.retention.ms", &nodes_age_ms),
            unset("message.max.bytes", &limits::BATCH_BYTES),
            unset(MIN_INSYNC_REPLICAS, &majority),
            unset("num.partitions", &1),
        ]);
    } else if resource.kind != TOPIC {
        return Err(KafkaError::new(Code::InvalidRequest, "only topics and brokers have settings"));
    }
    let topic =
        metadata.topic(&resource.name).map_err(|error| call.kafka_error(Context::Admin, error))?;
    let values = Values::of(&topic.settings, topic.configs.as_deref());
    let describe = |&Setting { name, default, .. }| match (values.get(name), name) {
        (Some(value), _) => Described { name, value: value.to_owned(), is_set: true },
        (None, RETENTION_MS) if is_age_left_off(&topic.settings) => unset(name, &NO_LIMIT),
        (None, RETENTION_MS) => unset(name, &nodes_age_ms),
        (None, RETENTION_BYTES) if is_size_left_off(&topic.settings) => unset(name, &NO_LIMIT),
        (None, RETENTION_BYTES) => unset(name, &nodes_bytes),
        (None, MAX_MESSAGE_BYTES) => unset(name, &limits::BATCH_BYTES),
        (None, MIN_INSYNC_REPLICAS) => unset(name, &majority),
        (None, REMOTE_STORAGE_ENABLE) => unset(name, &has_bucket),
        (None, LOCAL_RETENTION_MS) if has_bucket => unset(name, &dynamic.local_age.as_millis()),
        (None, _) => unset(name, &default.unwrap_or_default()),
    };
    Ok(SETTINGS.iter().map(describe).collect())
}

/// With the names of the settings to describe. An empty list asks for all.
pub struct DescribeConfigs(Vec<(Resource, Vec<String>)>);

impl Request for DescribeConfigs {
    fn decode(body: &mut Reader<'_>) -> Result<Self, Malformed> {
        body.array(|body| Ok((Resource::decode(body)?, body.array(Reader::string)?))).map(Self)
    }

    async fn answer(self, call: &Call, out: &mut Writer) -> Result<(), Error> {
        let metadata = call.metadata().await?;
        let mut charge = call.meter.charge(0);
        out.throttle_time_since(0);
        out.i32(self.0.len() as i32);
        for (resource, names) in self.0 {
            let described = describe(call, &metadata, &resource);
            resource.write(out, &described);
            let mut described = described.unwrap_or_default();
            described.retain(|setting| {
                names.is_empty() || names.iter().any(|name| name == setting.name)
            });
            out.array(described, |out, Described { name, value, is_set }| {
                let is_read_only = resource.kind == BROKER;
                let is_sensitive = false;
                out.string(name);
                out.string(&value);
                out.bool(is_read_only);
                match out.version {
                    0 => out.bool(!is_set),
                    _ => out.i8(if is_set { SET_ON_TOPIC } else { DEFAULT }),
                }
                out.bool(is_sensitive);
                // Its synonyms.
                out.since(1, Writer::empty_array);
            });
            // The answer can be a hundred times as large as the request.
            charge.resize(out.bytes_copied());
            tokio::task::consume_budget().await;
        }
        Ok(())
    }
}

/// Unless the request is incremental, the settings that it leaves out go back to their defaults.
pub struct AlterConfigs<const IS_INCREMENTAL: bool> {
    resources: Vec<(Resource, Vec<Edit>)>,
    only_validates: bool,
}

fn check_alteration(call: &Call, resource: &Resource, edits: &[Edit]) -> Result<(), KafkaError> {
    let lacks_value = |edit: &Edit| edit.value.is_none() && edit.operation != Operation::Delete;
    let problem = if resource.kind != TOPIC {
        "only a topic's settings can be altered: a node's are in its configuration file"
    } else if v2::is_active(call) {
        return Ok(());
    } else if !repeated(edits.iter().map(|edit| &edit.name)).is_empty() {
        "a setting is named twice"
    } else if edits.iter().any(lacks_value) {
        "a setting's value is null"
    } else {
        return Ok(());
    };
    Err(KafkaError::new(Code::InvalidRequest, problem))
}

impl<const IS_INCREMENTAL: bool> AlterConfigs<IS_INCREMENTAL> {
    async fn alter(
        &self,
        call: &Call,
        resource: &Resource,
        edits: &[Edit],
    ) -> Result<(), KafkaError> {
        check_alteration(call, resource, edits)?;
        let name = &resource.name;
        let Call { broker, caller, .. } = call;
        // The inner error is a refusal of Kafka's own, which no further attempt would change.
        let attempt = || async {
            let topic = call.metadata().await?.topic(name)?.clone();
            let values = match IS_INCREMENTAL {
                true => Values::of(&topic.settings, topic.configs.as_deref()),
                false => Values::default(),
            };
            let (settings, configs) = match plan(call, &topic.settings, values, edits) {
                Ok(planned) => planned,
                Err(error) => return Ok(Err(error)),
            };
            broker.topics.check_settings(caller, name, SettingsChange::default(), settings)?;
            if !self.only_validates {
                let change = Change::Replace(settings, configs);
                broker.topics.change(caller, name, Some(topic.revision), change).await?;
            }
            Ok(Ok(()))
        };
        retry_on_conflict(attempt).await.map_err(|error| call.kafka_error(Context::Admin, error))?
    }
}

impl<const IS_INCREMENTAL: bool> Request for AlterConfigs<IS_INCREMENTAL> {
    fn decode(body: &mut Reader<'_>) -> Result<Self, Malformed> {
        let resources = body.array(|body| {
            Ok((Resource::decode(body)?, body.array(|body| Edit::decode(body, IS_INCREMENTAL))?))
        })?;
        Ok(Self { resources, only_validates: body.bool()? })
    }

    async fn answer(self, call: &Call, out: &mut Writer) -> Result<(), Error> {
        let repeated = repeated(self.resources.iter().map(|(resource, _)| resource));
        let mut outcomes = Vec::new();
        for (resource, edits) in &self.resources {
            let outcome = match repeated.contains(resource) {
                true => Err(KafkaError::named_twice()),
                false => self.alter(call, resource, edits).await,
            };
            outcomes.push((resource, outcome));
        }
        out.throttle_time_since(0);
        out.array(outcomes, |out, (resource, outcome)| resource.write(out, &outcome));
        Ok(())
    }
}
