//! Metadata and FindCoordinator. One node leads every partition, coordinates every group and is the controller.
//!
//! A node that finds no leader closes the connection, and does not answer with an error. It may be the only
//! node that is cut off, and a client that got an answer would go on asking it.

use std::collections::BTreeSet;
use std::sync::Arc;

use raftlog_broker::{Brokers, Endpoint, MetadataView};
use raftlog_proto::Reason;
use raftlog_runtime::error::Error;

use crate::kafka::codes::{Code, Context, KafkaError};
use crate::kafka::topics::{check_name, check_new_name, is_internal};
use crate::kafka::wire::{Malformed, Reader, Writer};
use crate::kafka::{Call, Request};

/// One request creates no more topics than this. The client asks again for the others.
const MAX_CREATED_AT_ONCE: usize = 100;
/// An answer that lists more is built on another thread.
const QUICK_PARTITIONS: u32 = 1000;
/// There are no ACLs, so the node never lists the operations that a client may use.
pub const OPERATIONS_NOT_TOLD: i32 = i32::MIN;
/// FindCoordinator's other type of key is a transactional id.
const GROUP_KEY: i8 = 0;

/// The id depends on the node's name alone, so every node gives the same id, and it never changes.
fn broker_id(name: &str) -> i32 {
    (crc32c::crc32c(name.as_bytes()) >> 2) as i32
}

fn write_endpoint(out: &mut Writer, Endpoint { name, address }: &Endpoint) {
    let (host, port) = address.rsplit_once(':').unwrap_or_default();
    out.i32(broker_id(name));
    out.string(host.trim_matches(['[', ']']));
    out.i32(port.parse().unwrap_or_default());
}

pub async fn brokers(call: &Call) -> Result<Brokers, Error> {
    call.broker.cluster.brokers(|protocols| &protocols.kafka).await
}

pub struct Metadata {
    /// `None` asks for all.
    names: Option<BTreeSet<String>>,
    may_create: bool,
}

/// A topic's name, and its count of partitions.
type Listed = (Arc<str>, Result<u32, Code>);

fn list_all(metadata: &MetadataView) -> Vec<Listed> {
    metadata.topics().map(|topic| (topic.name.clone(), Ok(topic.settings.partitions))).collect()
}

async fn look_up(
    call: &Call,
    metadata: &MetadataView,
    names: BTreeSet<String>,
    may_create: bool,
) -> Vec<Listed> {
    let mut listed = Vec::new();
    let mut created = 0;
    for name in names {
        let partitions = match metadata.topic(&name) {
            Ok(topic) => Ok(topic.settings.partitions),
            Err(Error::TopicNotFound(_)) if may_create => {
                created += 1;
                if created > MAX_CREATED_AT_ONCE {
                    Err(Code::LeaderNotAvailable)
                } else {
                    create(call, &name).await
                }
            }
            Err(Error::TopicNotFound(_)) if check_name(&name).is_err() => Err(Code::InvalidTopic),
            Err(error) => Err(call.code(Context::Metadata, error)),
        };
        listed.push((name.into(), partitions));
    }
    listed
}

/// Returns the topic's count of partitions.
async fn create(call: &Call, name: &str) -> Result<u32, Code> {
    check_new_name(name).map_err(|error| error.code)?;
    match call.broker.topics.auto_create(&call.caller, name.to_owned()).await {
        Ok(()) => Ok(1),
        // Another client came first, and may have asked for any number of partitions.
        Err(error) if error.reason() == Reason::TopicExists => {
            let count = |metadata: MetadataView| Ok(metadata.topic(name)?.settings.partitions);
            let partitions = call.metadata().await.and_then(count);
            partitions.map_err(|error| call.code(Context::Metadata, error))
        }
        // Consumers get this routinely, so the metrics do not count it as a refusal.
        Err(error @ Error::PermissionDenied { .. }) => Err(Code::of(Context::AutoCreate, &error)),
        Err(error) => Err(call.code(Context::AutoCreate, error)),
    }
}

fn write_metadata(out: &mut Writer, brokers: &Brokers, topics: Vec<Listed>) {
    let leader = broker_id(&brokers.preferred.name);
    let replicas = Vec::from_iter(brokers.members.iter().map(|name| broker_id(name)));
    let live = Vec::from_iter(brokers.endpoints.iter().map(|endpoint| broker_id(&endpoint.name)));
    let rack = None;
    let leader_epoch = -1;
    out.throttle_time_since(3);
    out.array(&brokers.endpoints, |out, endpoint| {
        write_endpoint(out, endpoint);
        out.since(1, |out| out.nullable_string(rack));
    });
    out.since(2, |out| out.string(&brokers.cluster_id));
    out.since(1, |out| out.i32(leader));
    out.array(topics, |out, (name, partitions)| {
        out.code_of(&partitions);
        out.string(&name);
        out.since(1, |out| out.bool(is_internal(&name)));
        out.array(0..partitions.unwrap_or(0) as i32, |out, number| {
            out.code(Code::None);
            out.i32(number);
            out.i32(leader);
            out.since(7, |out| out.i32(leader_epoch));
            out.array(replicas.iter().copied(), Writer::i32);
            out.array(live.iter().copied(), Writer::i32);
            // The replicas that are offline.
            out.since(5, Writer::empty_array);
        });
        out.since(8, |out| out.i32(OPERATIONS_NOT_TOLD));
    });
    out.since(8, |out| out.i32(OPERATIONS_NOT_TOLD));
}

impl Request for Metadata {
    fn decode(body: &mut Reader<'_>) -> Result<Self, Malformed> {
        let names = body.nullable_array(Reader::string)?;
        // Version 0 asks for all topics with an empty array.
        let names = names.filter(|names| body.version > 0 || !names.is_empty());
        let may_create = body.version < 4 || body.bool()?;
        Ok(Self { names: names.map(BTreeSet::from_iter), may_create })
    }

    async fn answer(self, call: &Call, out: &mut Writer) -> Result<(), Error> {
        let metadata = call.metadata().await?;
        let brokers = brokers(call).await?;
        let topics = match self.names {
            Some(names) => look_up(call, &metadata, names, self.may_create).await,
            None => call.broker.budgets().work.spawn_cpu(move || list_all(&metadata)).await,
        };
        let rows: u32 = topics.iter().map(|(_, partitions)| partitions.unwrap_or(1)).sum();
        if rows <= QUICK_PARTITIONS {
            write_metadata(out, &brokers, topics);
            return Ok(());
        }
        let mut taken = std::mem::take(out);
        let write = move || {
            write_metadata(&mut taken, &brokers, topics);
            taken
        };
        *out = call.broker.budgets().work.spawn_cpu(write).await;
        Ok(())
    }
}

pub struct FindCoordinator {
    is_for_group: bool,
}

impl Request for FindCoordinator {
    fn decode(body: &mut Reader<'_>) -> Result<Self, Malformed> {
        let _key = body.string()?;
        let key_type = body.since(1, Reader::i8)?;
        Ok(Self { is_for_group: key_type == GROUP_KEY })
    }

    async fn answer(self, call: &Call, out: &mut Writer) -> Result<(), Error> {
        let coordinator = match self.is_for_group {
            true => {
                // The metadata's read barrier shows that this node knows the leader.
                call.metadata().await?;
                Ok(brokers(call).await?.preferred)
            }
            false => Err(KafkaError::no_transactions()),
        };
        out.throttle_time_since(1);
        out.code_and_message_since(1, &coordinator);
        match coordinator {
            Ok(endpoint) => write_endpoint(out, &endpoint),
            Err(_) => {
                let no_node = -1;
                let no_port = -1;
                out.i32(no_node);
                out.string("");
                out.i32(no_port);
            }
        }
        Ok(())
    }
}
