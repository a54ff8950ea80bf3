//! RocketMQ's messages to our records and back.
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
use raftlog_broker::types::{RecordView, TIME_HEADER, time_in};
use raftlog_proto::v1::{Header, Record};
use raftlog_proto::{KEY_HEADER, ORDER_KEY_HEADER, dead_letter, limits};
use twox_hash::XxHash3_128;

use crate::rocketmq::batching::{Hold, Message};
use crate::rocketmq::codes::RocketMqError;
use crate::rocketmq::pb::system_properties::{self, Encoding, Origin, digest};
use crate::rocketmq::pb::{self, Code, MessageType, SystemProperties};
use crate::system_headers::{SYSTEM_PREFIX, USER_PREFIX};

const ID_HEADER: &str = "raftlog:message-id";
const BORN_HOST_HEADER: &str = "raftlog:born-host";
const TRACE_HEADER: &str = "raftlog:trace-context";
const DELIVERY_TIME_HEADER: &str = "raftlog:delivery-time";
/// It has no value.
const GZIP_HEADER: &str = "raftlog:gzip";
/// Its value is how many milliseconds pass before producers are asked about it.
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
    /// After the message's arrival.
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
    check(!message.body.is_empty(), Code::BadRequest, "the body is empty")?;
    check_size(
        Code::MessageBodyTooLarge,
        "body",
        message.body.len(),
        limits::VALUE_BYTES,
        "bytes",
    )?;
    limits::check_name("message_id", &system.message_id)
        .map_err(|it| RocketMqError::with_code(Code::IllegalMessageId, it))?;
    check_size(Code::IllegalMessageTag, "tag", system.tag().len(), limits::TAG_BYTES, "bytes")?;
    check(
        !system.tag().contains('|'),
        Code::IllegalMessageTag,
        "a tag cannot have a |, which parts the tags of a filter",
    )?;
    check_size(Code::IllegalMessageKey, "keys", system.keys.len(), MAX_KEYS, "keys")?;
    for key in &system.keys {
        check(!key.is_empty(), Code::IllegalMessageKey, "a key is empty")?;
        check_size(Code::IllegalMessageKey, "key", key.len(), limits::KEY_BYTES, "bytes")?;
    }
    check_size(
        Code::IllegalMessageGroup,
        "message_group",
        system.message_group().len(),
        limits::KEY_BYTES,
        "bytes",
    )?;
    let properties = &message.user_properties;
    check(!properties.contains_key(""), Code::IllegalMessagePropertyKey, "a property has no name")?;
    check_size(
        Code::MessagePropertiesTooLarge,
        "properties",
        properties.len(),
        MAX_PROPERTIES,
        "properties",
    )?;
    check(
        Encoding::try_from(system.body_encoding).is_ok(),
        Code::BadRequest,
        "the body's encoding is unknown",
    )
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
    match (kind, !system.message_group().is_empty(), system.delivery_timestamp) {
        (MessageType::Fifo, false, _) => Err(RocketMqError::new(
            Code::IllegalMessageGroup,
            "a FIFO message needs a message group",
        )),
        (MessageType::Delay, _, None) => Err(RocketMqError::new(
            Code::IllegalDeliveryTime,
            "a delayed message needs a delivery time",
        )),
        (MessageType::Transaction, false, None) => {
            let first_check = system
                .orphaned_transaction_recovery_duration
                .and_then(|it| Duration::try_from(it).ok());
            Ok(Hold::Open(
                first_check
                    .filter(|it| !it.is_zero())
                    .unwrap_or(FIRST_CHECK_AFTER)
                    .min(LATEST_FIRST_CHECK),
            ))
        }
        (MessageType::Transaction, ..) => {
            conflict("a transactional message can have no message group or delivery time")
        }
        (_, true, Some(_)) => {
            conflict("a message cannot have both a message group and a delivery time")
        }
        (_, _, time) => Ok(time.map_or(Hold::No, |time| Hold::Until(unix_ms(time)))),
    }
}

/// `topic` is its name here, and `sender` is the name of the caller's token.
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
        add(
            &if name.starts_with(SYSTEM_PREFIX) { format!("{USER_PREFIX}{name}") } else { name },
            value,
        );
    }
    let mut keys = system.keys.into_iter();
    let key = keys.next().unwrap_or_default().into();
    keys.for_each(|key| add(KEY_HEADER, key));
    add(ID_HEADER, system.message_id);
    system
        .message_group
        .filter(|it| !it.is_empty())
        .into_iter()
        .for_each(|group| add(ORDER_KEY_HEADER, group));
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

    // A retry may differ in these.
    let born_ms = system.born_timestamp.map(|time| unix_ms(time).to_string());
    for (name, value) in [
        (TIME_HEADER, born_ms),
        (BORN_HOST_HEADER, Some(system.born_host)),
        (TRACE_HEADER, system.trace_context),
        (SENDER_HEADER, sender.filter(|_| matches!(hold, Hold::Open(_))).map(str::to_owned)),
    ] {
        let value = value.filter(|it| !it.is_empty());
        record
            .headers
            .extend(value.map(|value| Header { name: name.to_owned(), value: value.into() }));
    }
    let bytes =
        record.headers.iter().map(|it| limits::header_bytes(it.name.len(), it.value.len())).sum();
    check_size(
        Code::MessagePropertiesTooLarge,
        "properties",
        bytes,
        limits::HEADERS_BYTES,
        "bytes",
    )?;
    Ok(Message { id, record, hold })
}

/// Nodes of different releases must agree on it, so it never changes.
fn identify(topic: &str, Record { value, key, tag, headers }: &Record) -> u128 {
    let headers = headers.iter().flat_map(|it| [it.name.as_bytes(), &it.value]);
    let mut hasher = XxHash3_128::new();
    for part in [topic.as_bytes(), value, key, tag.as_bytes()].into_iter().chain(headers) {
        hasher.write(&(part.len() as u32).to_le_bytes());
        hasher.write(part);
    }
    hasher.finish_128()
}

pub fn has_id(record: &[u8], id: &str) -> bool {
    let mut has_it = false;
    RecordView::parse(record, |name, value| has_it |= name == ID_HEADER && value == id.as_bytes())
        .is_ok()
        && has_it
}

/// A stored record as a message of `topic`. One that has no id gets one from its place and its bytes.
pub fn from_record(
    topic: pb::Resource,
    record: &Bytes,
    has_system_headers: bool,
    place: (u32, u64),
) -> pb::Message {
    let mut message = pb::Message { topic: Some(topic), ..pb::Message::default() };
    let mut system = SystemProperties {
        body_encoding: Encoding::Identity.into(),
        ..SystemProperties::default()
    };
    let (mut kind, mut origin) = (MessageType::Normal, None);
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    let parsed = RecordView::parse(record, |name, value| match name {
        _ if !has_system_headers || !name.starts_with(SYSTEM_PREFIX) => {
            message.user_properties.insert(name.to_owned(), text(value));
        }
        KEY_HEADER if !value.is_empty() => system.keys.push(text(value)),
        ID_HEADER => system.message_id = text(value),
        ORDER_KEY_HEADER if !value.is_empty() => {
            (kind, system.message_group) = (MessageType::Fifo, Some(text(value)))
        }
        TIME_HEADER => system.born_timestamp = time_in(name, value).map(timestamp),
        BORN_HOST_HEADER => system.born_host = text(value),
        TRACE_HEADER => system.trace_context = Some(text(value)),
        DELIVERY_TIME_HEADER => {
            (kind, system.delivery_timestamp) =
                (MessageType::Delay, text(value).parse().ok().map(timestamp))
        }
        GZIP_HEADER => system.body_encoding = Encoding::Gzip.into(),
        TRANSACTION_HEADER => kind = MessageType::Transaction,
        dead_letter::TOPIC => origin = Some(text(value)),
        _ => message
            .user_properties
            .extend(name.strip_prefix(USER_PREFIX).map(|name| (name.to_owned(), text(value)))),
    });
    let RecordView { value, key, tag } =
        parsed.expect("a record that has been applied has been parsed");
    if !key.is_empty() {
        system.keys.insert(0, text(key));
    }
    if system.message_id.is_empty() {
        let seed = place.1 ^ u64::from(place.0).reverse_bits();
        system.message_id = format!("{:032X}", XxHash3_128::oneshot_with_seed(seed, record));
    }
    system.tag = (!tag.is_empty()).then(|| tag.to_owned());
    system.message_type = kind.into();
    system.dead_letter_queue =
        origin.map(|topic| Origin { topic, message_id: system.message_id.clone() });
    // The one kind of digest that all clients write alike.
    let checksum = hex::encode_upper(Md5::digest(value));
    system.body_digest =
        Some(system_properties::Digest { r#type: digest::Type::Md5.into(), checksum });
    pb::Message { body: record.slice_ref(value), system_properties: Some(system), ..message }
}
