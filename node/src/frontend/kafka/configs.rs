//! Kafka's settings of a topic, as ours.
//!
//! In Kafka, `retention.*` has an effect only if `cleanup.policy` has `delete`, and `delete.retention.ms`
//! only if it has `compact`. So a topic keeps what a Kafka client gave, beside the settings that it came to.

use raftlog_proto::{Reason, limits};

use super::{Call, Code, Context, Malformed, Reader, Refusal, Request, Writer};
use crate::broker::{Catalog, Change, DEFAULT_KEEP_TOMBSTONES_MS, SettingsChange};
use crate::types::error::Error;
use crate::types::limits::MIN_RETAINED_BYTES;
use crate::types::pb::stored::{KafkaSettings, TopicSettings};

const TOPIC: i8 = 2;
const BROKER: i8 = 4;
/// Where a described value comes from.
const SET_ON_TOPIC: i8 = 1;
const DEFAULT: i8 = 5;
const NO_LIMIT: i64 = -1;
/// While other changes of the topic keep coming first.
const MAX_ATTEMPTS: usize = 10;

const UNSET: KafkaSettings = KafkaSettings {
    deletes: true,
    compacts: false,
    retention_ms: None,
    retention_bytes: None,
    delete_retention_ms: None,
};

/// They tune what raftlog does otherwise or always, and tools send them unasked.
const IGNORED: &[&str] = &[
    "compression.type",
    "file.delete.delay.ms",
    "flush.messages",
    "flush.ms",
    "index.interval.bytes",
    "max.compaction.lag.ms",
    "max.message.bytes",
    "min.cleanable.dirty.ratio",
    "min.insync.replicas",
    "preallocate",
    "segment.bytes",
    "segment.index.bytes",
    "segment.jitter.ms",
    "segment.ms",
    "unclean.leader.election.enable",
];
/// These can have only one value.
const FIXED: &[(&str, &str)] =
    &[("message.timestamp.type", "CreateTime"), ("min.compaction.lag.ms", "0")];

#[derive(Clone, Copy, PartialEq, Eq)]
enum Operation {
    Set,
    Unset,
    Append,
    Subtract,
}

/// A change to one setting.
pub struct Config {
    name: String,
    operation: Operation,
    value: String,
}

impl Config {
    pub fn decode(body: &mut Reader<'_>, has_operation: bool) -> Result<Self, Malformed> {
        const OPERATIONS: [Operation; 4] =
            [Operation::Set, Operation::Unset, Operation::Append, Operation::Subtract];
        let name = body.string()?;
        let operation =
            if has_operation { OPERATIONS.get(body.i8()? as usize) } else { Some(&Operation::Set) };
        let operation = *operation.ok_or(Malformed("an operation on a setting is unknown"))?;
        Ok(match body.nullable_string()? {
            Some(value) => Self { name, operation, value },
            None => Self { name, operation: Operation::Unset, value: String::new() },
        })
    }

    fn refuse(&self, problem: &str) -> Refusal {
        Refusal::new(Code::InvalidConfig, format!("{} {problem}", self.name))
    }

    fn number(&self, lowest: i64) -> Result<Option<i64>, Refusal> {
        match (self.operation, self.value.trim().parse()) {
            (Operation::Unset, _) => Ok(None),
            (Operation::Set, Ok(number)) if number >= lowest => Ok(Some(number)),
            _ => Err(self.refuse(&format!("must be set to a whole number of at least {lowest}"))),
        }
    }

    fn apply_policy(&self, settings: &mut KafkaSettings) -> Result<(), Refusal> {
        if let Operation::Set | Operation::Unset = self.operation {
            (settings.deletes, settings.compacts) = (self.operation == Operation::Unset, false);
        }
        for word in self.value.split(',').filter(|_| self.operation != Operation::Unset) {
            *match word.trim() {
                "delete" => &mut settings.deletes,
                "compact" => &mut settings.compacts,
                _ => {
                    return Err(
                        self.refuse("must be delete, compact, or both with a comma between")
                    );
                }
            } = self.operation != Operation::Subtract;
        }
        Ok(())
    }

    fn apply(&self, settings: &mut KafkaSettings) -> Result<(), Refusal> {
        match self.name.as_str() {
            "cleanup.policy" => self.apply_policy(settings)?,
            "retention.ms" => settings.retention_ms = self.number(NO_LIMIT)?,
            "retention.bytes" => settings.retention_bytes = self.number(NO_LIMIT)?,
            "delete.retention.ms" => settings.delete_retention_ms = self.number(0)?,
            name if IGNORED.contains(&name) => {}
            name => match FIXED.iter().find(|(fixed, _)| *fixed == name) {
                Some((_, only)) if self.value == *only || self.operation == Operation::Unset => {}
                Some((_, only)) => return Err(self.refuse(&format!("can only be {only}"))),
                None => return Err(self.refuse("is not a setting that raftlog has")),
            },
        }
        Ok(())
    }
}

/// A topic's settings in Kafka's terms, whoever made them.
fn view_of(settings: &TopicSettings) -> KafkaSettings {
    let limit = |limit: Option<u64>| limit.map(|limit| limit.try_into().unwrap_or(i64::MAX));
    let compacts = settings.keep_tombstones_ms.is_some();
    let deletes = !compacts || settings.max_age_ms.or(settings.max_bytes).is_some();
    settings.kafka.unwrap_or(KafkaSettings {
        deletes,
        compacts,
        retention_ms: limit(settings.max_age_ms)
            .or((settings.has_own_retention && deletes).then_some(NO_LIMIT)),
        retention_bytes: limit(settings.max_bytes),
        delete_retention_ms: limit(settings.keep_tombstones_ms),
    })
}

fn follows_the_nodes(view: &KafkaSettings) -> bool {
    view.deletes && !view.compacts && view.retention_ms.or(view.retention_bytes).is_none()
}

/// It replaces all of a topic's retention.
fn change_to(mut view: KafkaSettings, configs: &[Config]) -> Result<SettingsChange, Refusal> {
    configs.iter().try_for_each(|config| config.apply(&mut view))?;
    let change = SettingsChange { kafka: Some(view), ..SettingsChange::default() };
    if follows_the_nodes(&view) {
        return Ok(SettingsChange { node_retention: true, ..change });
    }
    // Kafka too keeps more than a tiny limit says, since it deletes whole segments.
    let limit = |limit: Option<i64>, lowest: u64| {
        let limit = limit.filter(|_| view.deletes).and_then(|limit| u64::try_from(limit).ok());
        Some(limit.map_or(0, |limit| limit.max(lowest)))
    };
    let keep_tombstones_ms =
        view.delete_retention_ms.map_or(DEFAULT_KEEP_TOMBSTONES_MS, |ms| ms.max(1) as u64);
    Ok(SettingsChange {
        max_age_ms: limit(view.retention_ms, 1),
        max_bytes: limit(view.retention_bytes, MIN_RETAINED_BYTES),
        compact: Some(view.compacts),
        keep_tombstones_ms: view.compacts.then_some(keep_tombstones_ms),
        ..change
    })
}

pub fn for_new_topic(configs: &[Config]) -> Result<SettingsChange, Refusal> {
    change_to(UNSET, configs)
}

struct Resource {
    kind: i8,
    name: String,
}

impl Resource {
    fn decode(body: &mut Reader<'_>) -> Result<Self, Malformed> {
        Ok(Self { kind: body.i8()?, name: body.string()? })
    }

    fn write<T>(&self, out: &mut Writer, outcome: &Result<T, Refusal>) {
        out.outcome(outcome, 0);
        out.i8(self.kind);
        out.string(&self.name);
    }
}

struct Described {
    name: &'static str,
    value: Option<String>,
    is_set: bool,
    is_read_only: bool,
}

fn describe(
    call: &Call,
    catalog: &Catalog,
    resource: &Resource,
) -> Result<Vec<Described>, Refusal> {
    let fixed = |name, value: &dyn ToString| Described {
        name,
        value: Some(value.to_string()),
        is_set: false,
        is_read_only: true,
    };
    let number = |name, set: Option<i64>, default: i64| Described {
        name,
        value: Some(set.unwrap_or(default).to_string()),
        is_set: set.is_some(),
        is_read_only: false,
    };
    let dynamic = call.broker.node().dynamic().clone();
    let nodes_age_ms = dynamic.retention.max_age.map_or(NO_LIMIT, |age| age.as_millis() as i64);
    let majority = catalog.cluster_size() / 2 + 1;
    if resource.kind == BROKER {
        return Ok(vec![
            fixed("auto.create.topics.enable", &dynamic.auto_create),
            fixed("default.replication.factor", &catalog.cluster_size()),
            fixed("log.retention.ms", &nodes_age_ms),
            fixed("message.max.bytes", &limits::BATCH_BYTES),
            fixed("min.insync.replicas", &majority),
            fixed("num.partitions", &1),
        ]);
    } else if resource.kind != TOPIC {
        return Err(Refusal::new(Code::InvalidRequest, "only topics and brokers have settings"));
    }
    let topic =
        catalog.topic(&resource.name).map_err(|error| call.refusal(Context::Admin, error))?;
    let view = view_of(&topic.settings);
    let policy = [view.compacts.then_some("compact"), view.deletes.then_some("delete")];
    let policy = Vec::from_iter(policy.into_iter().flatten()).join(",");
    let mut described = vec![
        Described {
            name: "cleanup.policy",
            is_set: policy != "delete",
            value: Some(policy),
            is_read_only: false,
        },
        number("delete.retention.ms", view.delete_retention_ms, DEFAULT_KEEP_TOMBSTONES_MS as i64),
        number("retention.bytes", view.retention_bytes, NO_LIMIT),
        number(
            "retention.ms",
            view.retention_ms,
            if follows_the_nodes(&view) { nodes_age_ms } else { NO_LIMIT },
        ),
    ];
    described.extend(IGNORED.iter().map(|&name| {
        let value = match name {
            "compression.type" => Some("uncompressed".to_owned()),
            "max.message.bytes" => Some(limits::BATCH_BYTES.to_string()),
            "min.insync.replicas" => Some(majority.to_string()),
            _ => None,
        };
        Described { name, value, is_set: false, is_read_only: false }
    }));
    described.extend(FIXED.iter().map(|(name, value)| fixed(name, value)));
    Ok(described)
}

/// With the names of the settings to describe, or none for all.
pub struct DescribeConfigs(Vec<(Resource, Vec<String>)>);

impl Request for DescribeConfigs {
    fn decode(body: &mut Reader<'_>) -> Result<Self, Malformed> {
        body.array(|body| Ok((Resource::decode(body)?, body.array(Reader::string)?))).map(Self)
    }

    async fn answer(self, call: &Call, out: &mut Writer) -> Result<(), Error> {
        let catalog = call.catalog().await?;
        out.throttle_time_since(0);
        out.array(self.0, |out, (resource, names)| {
            let described = describe(call, &catalog, &resource);
            resource.write(out, &described);
            let mut described = described.unwrap_or_default();
            described.retain(|it| names.is_empty() || names.iter().any(|name| name == it.name));
            out.array(described, |out, Described { name, value, is_set, is_read_only }| {
                let is_sensitive = false;
                out.string(name);
                out.nullable_string(value.as_deref());
                out.bool(is_read_only);
                match out.version {
                    0 => out.bool(!is_set),
                    _ => out.i8(if is_set { SET_ON_TOPIC } else { DEFAULT }),
                }
                out.bool(is_sensitive);
                // Its synonyms.
                out.since(1, Writer::empty_array);
            });
        });
        Ok(())
    }
}

/// Unless it is incremental, the settings that it leaves out go back to their defaults.
pub struct AlterConfigs<const IS_INCREMENTAL: bool> {
    resources: Vec<(Resource, Vec<Config>)>,
    only_validates: bool,
}

impl<const IS_INCREMENTAL: bool> AlterConfigs<IS_INCREMENTAL> {
    async fn alter(
        &self,
        call: &Call,
        Resource { kind, name }: &Resource,
        configs: &[Config],
    ) -> Result<(), Refusal> {
        if *kind != TOPIC {
            let message =
                "only a topic's settings can be altered: a node's are in its configuration file";
            return Err(Refusal::new(Code::InvalidRequest, message));
        }
        let refuse = |error| call.refusal(Context::Admin, error);
        let mut attempts = 0;
        loop {
            let topic =
                call.catalog().await.and_then(|it| it.topic(name).cloned()).map_err(refuse)?;
            let change =
                change_to(if IS_INCREMENTAL { view_of(&topic.settings) } else { UNSET }, configs)?;
            call.broker
                .check_settings(&call.caller, name, change, topic.settings)
                .map_err(refuse)?;
            if self.only_validates {
                return Ok(());
            }
            attempts += 1;
            match call
                .broker
                .change_topic(&call.caller, name, Some(topic.revision), Change::Update(change))
                .await
            {
                Err(error) if error.reason() == Reason::TopicChanged && attempts < MAX_ATTEMPTS => {
                }
                outcome => return outcome.map_err(refuse),
            }
        }
    }
}

impl<const IS_INCREMENTAL: bool> Request for AlterConfigs<IS_INCREMENTAL> {
    fn decode(body: &mut Reader<'_>) -> Result<Self, Malformed> {
        let resources = body.array(|body| {
            Ok((Resource::decode(body)?, body.array(|body| Config::decode(body, IS_INCREMENTAL))?))
        })?;
        Ok(Self { resources, only_validates: body.bool()? })
    }

    async fn answer(self, call: &Call, out: &mut Writer) -> Result<(), Error> {
        let mut outcomes = Vec::new();
        for (resource, configs) in &self.resources {
            outcomes.push((resource, self.alter(call, resource, configs).await));
        }
        out.throttle_time_since(0);
        out.array(outcomes, |out, (resource, outcome)| resource.write(out, &outcome));
        Ok(())
    }
}
