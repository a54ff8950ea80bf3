//! Converts RocketMQ's messages to the log's records and back.
//!
//! A message is stored as an ordinary record, which every protocol can read. What a message has and a record
//! lacks goes in system headers. A record that another protocol wrote lacks those, and is given a message id.
//!
//! | In RocketMQ | In the log |
//! | --- | --- |
//! | The body, the tag and the first key | The value, the tag and the key |
//! | Each further key | `raftlog:key` |
//! | A property | A header, behind `raftlog:user:` if its name begins with `raftlog:` |
//! | The message group | `raftlog:order-key` |
//! | The born time | `raftlog:time` |
//! | The rest | The system headers that are named below |

use std::time::Duration;

use bytes::Bytes;
use md5::{Digest, Md5};
use prost_types::Timestamp;
use raftlog_broker::types::RecordView;
use raftlog_broker::types::system_headers::{SYSTEM_PREFIX, TIME_HEADER, USER_PREFIX, time_in};
use raftlog_proto::v1::{Header, Record};
use raftlog_proto::{KEY_HEADER, ORDER_KEY_HEADER, dead_letter, limits};
use twox_hash::XxHash3_128;

use crate::rocketmq::batching::{Hold, Message};
use crate::rocketmq::codes::RocketMqError;
use crate::rocketmq::pb::system_properties::{self, Encoding, Origin, digest};
use crate::rocketmq::pb::{self, Code, MessageType, SystemProperties};

const ID_HEADER: &str = "raftlog:message-id";
const BORN_HOST_HEADER: &str = "raftlog:born-host";
const TRACE_HEADER: &str = "raftlog:trace-context";
const DELIVERY_TIME_HEADER: &str = "raftlog:delivery-time";
/// Marks a compressed body. The header has no value.
const GZIP_HEADER: &str = "raftlog:gzip";
/// Marks a transactional message. The value is how many milliseconds pass before producers are asked about it.
const TRANSACTION_HEADER: &str = "raftlog:transaction";
/// The name of the token that sent a transactional message.
const SENDER_HEADER: &str = "raftlog:sender";

const MAX_KEYS: usize = 128;
const MAX_PROPERTIES: usize = 128;
pub const FIRST_CHECK_AFTER: Duration = Duration::from_secs(6);
const LATEST_FIRST_CHECK: Duration = Duration::from_secs(24 * 3600);

pub fn timestamp(unix_ms: i64) -> Timestamp {
    Timestamp {
        seconds: unix_ms.div_euclid(1000),
        nanos: unix_ms.rem_euclid(1000) as i32 * 1_000_000,
    }
}

fn unix_ms(Timestamp { seconds, nanos }: Timestamp) -> i64 {
    seconds.saturating_mul(1000).saturating_add((nanos / 1_000_000).into())
}

/// When producers are first asked about an open transaction, and which of them.
pub struct CheckBack {
    /// Counted from the message's arrival.
    pub first_after: Duration,
    /// `None` if the node that took the message had no tokens.
    pub sender: Option<String>,
}

impl CheckBack {
    pub fn of(encoded_record: Bytes) -> Option<Self> {
        let headers = <Record as prost::Message>::decode(encoded_record).ok()?.headers;
        let text = |name| {
            let header = headers.iter().find(|header| header.name == name)?;
            str::from_utf8(&header.value).ok()
        };
        Some(Self {
            first_after: Duration::from_millis(text(TRANSACTION_HEADER)?.parse().ok()?),
            sender: text(SENDER_HEADER).map(str::to_owned),
        })
    }
}

fn check(is_fine: bool, code: Code, problem: &str) -> Result<(), RocketMqError> {
    if is_fine { Ok(()) } else { Err(RocketMqError::new(code, problem)) }
}

fn check_size(
    code: Code,
    field: &str,
    size: usize,
    limit: usize,
    unit: &str,
) -> Result<(), RocketMqError> {
    limits::check_size(field, size, limit, unit)
        .map_err(|failure| RocketMqError::with_code(code, failure))
}

fn check_parts(message: &pb::Message, system: &SystemProperties) -> Result<(), RocketMqError> {
    use Code::{
        BadRequest, IllegalMessageGroup, IllegalMessageId, IllegalMessageKey,
        IllegalMessagePropertyKey, IllegalMessageTag, MessageBodyTooLarge,
        MessagePropertiesTooLarge,
    };
    let body = &message.body;
    check(!body.is_empty(), BadRequest, "the body is empty")?;
    check_size(MessageBodyTooLarge, "body", body.len(), limits::VALUE_BYTES, "bytes")?;

    limits::check_name("message_id", &system.message_id)
        .map_err(|failure| RocketMqError::with_code(IllegalMessageId, failure))?;

    let tag = system.tag();
    check_size(IllegalMessageTag, "tag", tag.len(), limits::TAG_BYTES, "bytes")?;
    let problem = "a tag cannot have a |, which parts the tags of a filter";
    check(!tag.contains('|'), IllegalMessageTag, problem)?;

    check_size(IllegalMessageKey, "keys", system.keys.len(), MAX_KEYS, "keys")?;
    for key in &system.keys {
        check(!key.is_empty(), IllegalMessageKey, "a key is empty")?;
        check_size(IllegalMessageKey, "key", key.len(), limits::KEY_BYTES, "bytes")?;
    }

    let group = system.message_group();
    check_size(IllegalMessageGroup, "message_group", group.len(), limits::KEY_BYTES, "bytes")?;

    let properties = &message.user_properties;
    check(!properties.contains_key(""), IllegalMessagePropertyKey, "a property has no name")?;
    let count = properties.len();
    check_size(MessagePropertiesTooLarge, "properties", count, MAX_PROPERTIES, "properties")?;

    let is_known = Encoding::try_from(system.body_encoding).is_ok();
    check(is_known, BadRequest, "the body's encoding is unknown")
}

fn first_check_after(system: &SystemProperties) -> Duration {
    let asked = system.orphaned_transaction_recovery_duration;
    let asked = asked.and_then(|duration| Duration::try_from(duration).ok());
    let asked = asked.filter(|duration| !duration.is_zero());
    asked.unwrap_or(FIRST_CHECK_AFTER).min(LATEST_FIRST_CHECK)
}

fn hold_of(system: &SystemProperties) -> Result<Hold, RocketMqError> {
    let unknown = |_| {
        RocketMqError::new(
            Code::Unsupported,
            "only normal, FIFO, delayed and transactional messages are served",
        )
    };
    let kind = MessageType::try_from(system.message_type).map_err(unknown)?;
    let conflict =
        |problem| Err(RocketMqError::new(Code::MessagePropertyConflictWithType, problem));
    let has_group = !system.message_group().is_empty();
    match (kind, has_group, system.delivery_timestamp) {
        (MessageType::Fifo, false, _) => Err(RocketMqError::new(
            Code::IllegalMessageGroup,
            "a FIFO message needs a message group",
        )),
        (MessageType::Delay, _, None) => Err(RocketMqError::new(
            Code::IllegalDeliveryTime,
            "a delayed message needs a delivery time",
        )),
        (MessageType::Transaction, false, None) => Ok(Hold::Open(first_check_after(system))),
        (MessageType::Transaction, ..) => {
            conflict("a transactional message can have no message group or delivery time")
        }
        (_, true, Some(_)) => {
            conflict("a message cannot have both a message group and a delivery time")
        }
        (_, _, time) => Ok(time.map_or(Hold::No, |time| Hold::Until(unix_ms(time)))),
    }
}

/// `topic` is the topic's name in the cluster, and `sender` is the name of the caller's token.
pub fn to_record(
    topic: &str,
    sender: Option<&str>,
    mut message: pb::Message,
) -> Result<Message, RocketMqError> {
    let system = message.system_properties.take().unwrap_or_default();
    check_parts(&message, &system)?;
    let hold = hold_of(&system)?;
    let is_gzip = system.body_encoding() == Encoding::Gzip;

    let mut headers = Vec::new();
    let mut add = |name: &str, value: String| {
        headers.push(Header { name: name.to_owned(), value: value.into() })
    };
    for (name, value) in message.user_properties {
        let name =
            if name.starts_with(SYSTEM_PREFIX) { format!("{USER_PREFIX}{name}") } else { name };
        add(&name, value);
    }
    let mut keys = system.keys.into_iter();
    let key = keys.next().unwrap_or_default().into();
    keys.for_each(|key| add(KEY_HEADER, key));
    add(ID_HEADER, system.message_id);
    if let Some(group) = system.message_group.filter(|group| !group.is_empty()) {
        add(ORDER_KEY_HEADER, group);
    }
    match hold {
        Hold::No => {}
        Hold::Until(at_ms) => add(DELIVERY_TIME_HEADER, at_ms.to_string()),
        Hold::Open(first_check) => add(TRANSACTION_HEADER, first_check.as_millis().to_string()),
    }
    if is_gzip {
        add(GZIP_HEADER, String::new());
    }
    let mut record =
        Record { value: message.body, key, tag: system.tag.unwrap_or_default(), headers };
    let id = identify(topic, &record);

    // A retry may differ in these headers, so they are not part of the id.
    let born_ms = system.born_timestamp.map(|time| unix_ms(time).to_string());
    for (name, value) in [
        (TIME_HEADER, born_ms),
        (BORN_HOST_HEADER, Some(system.born_host)),
        (TRACE_HEADER, system.trace_context),
        (SENDER_HEADER, sender.filter(|_| matches!(hold, Hold::Open(_))).map(str::to_owned)),
    ] {
        if let Some(value) = value.filter(|value| !value.is_empty()) {
            record.headers.push(Header { name: name.to_owned(), value: value.into() });
        }
    }
    let size_of = |header: &Header| limits::header_bytes(header.name.len(), header.value.len());
    let bytes = record.headers.iter().map(size_of).sum();
    let too_large = Code::MessagePropertiesTooLarge;
    check_size(too_large, "properties", bytes, limits::HEADERS_BYTES, "bytes")?;
    Ok(Message { id, record, hold })
}

/// The hash by which the state recognises a retry. Nodes of different releases must agree on the hash, so this
/// function never changes.
fn identify(topic: &str, Record { value, key, tag, headers }: &Record) -> u128 {
    let headers = headers.iter().flat_map(|header| [header.name.as_bytes(), &header.value]);
    let mut hasher = XxHash3_128::new();
    for part in [topic.as_bytes(), value, key, tag.as_bytes()].into_iter().chain(headers) {
        hasher.write(&(part.len() as u32).to_le_bytes());
        hasher.write(part);
    }
    hasher.finish_128()
}

pub fn has_id(record: &[u8], id: &str) -> bool {
    let mut is_found = false;
    let parsed = RecordView::parse(record, |name, value| {
        is_found |= name == ID_HEADER && value == id.as_bytes();
    });
    parsed.is_ok() && is_found
}

/// Where a record is in its topic.
#[derive(Clone, Copy, Default)]
pub struct Place {
    pub partition: u32,
    pub offset: u64,
}

/// A stored record as a message of `topic`. A record with no message id gets a hash of its place and its bytes.
pub fn from_record(
    topic: pb::Resource,
    record: &Bytes,
    has_system_headers: bool,
    place: Place,
) -> pb::Message {
    let mut message = pb::Message { topic: Some(topic), ..pb::Message::default() };
    let mut system = SystemProperties {
        body_encoding: Encoding::Identity.into(),
        ..SystemProperties::default()
    };
    let mut kind = MessageType::Normal;
    let mut origin = None;
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    let parsed = RecordView::parse(record, |name, value| match name {
        _ if !has_system_headers || !name.starts_with(SYSTEM_PREFIX) => {
            message.user_properties.insert(name.to_owned(), text(value));
        }
        KEY_HEADER if !value.is_empty() => system.keys.push(text(value)),
        ID_HEADER => system.message_id = text(value),
        ORDER_KEY_HEADER if !value.is_empty() => {
            kind = MessageType::Fifo;
            system.message_group = Some(text(value));
        }
        TIME_HEADER => system.born_timestamp = time_in(name, value).map(timestamp),
        BORN_HOST_HEADER => system.born_host = text(value),
        TRACE_HEADER => system.trace_context = Some(text(value)),
        DELIVERY_TIME_HEADER => {
            kind = MessageType::Delay;
            system.delivery_timestamp = text(value).parse().ok().map(timestamp);
        }
        GZIP_HEADER => system.body_encoding = Encoding::Gzip.into(),
        TRANSACTION_HEADER => kind = MessageType::Transaction,
        dead_letter::TOPIC => origin = Some(text(value)),
        _ => {
            if let Some(name) = name.strip_prefix(USER_PREFIX) {
                message.user_properties.insert(name.to_owned(), text(value));
            }
        }
    });
    let RecordView { value, key, tag } =
        parsed.expect("a record that has been applied has been parsed");
    if !key.is_empty() {
        system.keys.insert(0, text(key));
    }
    if system.message_id.is_empty() {
        let seed = place.offset ^ u64::from(place.partition).reverse_bits();
        system.message_id = format!("{:032X}", XxHash3_128::oneshot_with_seed(seed, record));
    }
    system.tag = (!tag.is_empty()).then(|| tag.to_owned());
    system.message_type = kind.into();
    system.dead_letter_queue =
        origin.map(|topic| Origin { topic, message_id: system.message_id.clone() });
    // The only kind of digest that all clients write alike.
    let checksum = hex::encode_upper(Md5::digest(value));
    system.body_digest =
        Some(system_properties::Digest { r#type: digest::Type::Md5.into(), checksum });
    pb::Message { body: record.slice_ref(value), system_properties: Some(system), ..message }
}
