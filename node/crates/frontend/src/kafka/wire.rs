//! The protocol's numbers, strings and arrays, in the versions that have no tagged fields.
//!
//! No length or count is trusted. A length must lie within the request, and nothing is reserved by a count.

use std::collections::{HashMap, HashSet};
use std::hash::Hash;
use std::sync::Arc;

use bytes::{Buf, BufMut, Bytes, TryGetError};
use raftlog_broker::TopicPartition;
use raftlog_broker::types::MAX_PARTITIONS;

use crate::kafka::codes::{Code, KafkaError};

/// In all the arrays of one request. That is enough to name every topic and partition of a cluster.
pub const MAX_ITEMS: usize = 1 << 18;
const _: () = assert!(MAX_ITEMS >= 2 * MAX_PARTITIONS);
/// What one item of an array takes in memory, decoded and answered.
pub const ITEM_BYTES: usize = 384;
/// An error's message is cut to this length.
const MAX_MESSAGE_BYTES: usize = 1000;
const NULL_LENGTH: i16 = -1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Malformed(pub &'static str);

pub const CUT_SHORT: Malformed = Malformed("it ends in the middle of a field");
pub const TOO_MANY_ITEMS: Malformed = Malformed("its arrays have more than 262,144 items");
const UNEXPECTED_NULL: Malformed = Malformed("a field that must be present is null");

impl From<TryGetError> for Malformed {
    fn from(_: TryGetError) -> Self {
        CUT_SHORT
    }
}

/// What most requests and answers are made of: something for each of some partitions of each of some topics.
pub type ByTopic<T> = Vec<(Arc<str>, Vec<(TopicPartition, T)>)>;

/// As in Kafka, bytes that are not UTF-8 are replaced. librdkafka lets a commit's metadata have any.
pub fn text_of(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

pub struct Reader<'a> {
    frame: &'a Bytes,
    rest: &'a [u8],
    pub version: i16,
    /// How many items of arrays have been read so far.
    pub items: usize,
}

impl<'a> Reader<'a> {
    pub fn new(frame: &'a Bytes) -> Self {
        Self { frame, rest: frame, version: 0, items: 0 }
    }

    /// How many bytes have been read so far.
    pub fn position(&self) -> usize {
        self.frame.len() - self.rest.len()
    }

    pub fn bool(&mut self) -> Result<bool, Malformed> {
        Ok(self.i8()? != 0)
    }

    pub fn i8(&mut self) -> Result<i8, Malformed> {
        Ok(self.rest.try_get_i8()?)
    }

    pub fn i16(&mut self) -> Result<i16, Malformed> {
        Ok(self.rest.try_get_i16()?)
    }

    pub fn i32(&mut self) -> Result<i32, Malformed> {
        Ok(self.rest.try_get_i32()?)
    }

    /// A size or a time. A negative number counts as zero.
    pub fn amount(&mut self) -> Result<u32, Malformed> {
        Ok(self.i32()?.max(0) as u32)
    }

    pub fn i64(&mut self) -> Result<i64, Malformed> {
        Ok(self.rest.try_get_i64()?)
    }

    /// Reads a field that came with version `first`. Before that, it has its type's default.
    pub fn since<T: Default>(
        &mut self,
        first: i16,
        read: impl FnOnce(&mut Self) -> Result<T, Malformed>,
    ) -> Result<T, Malformed> {
        if self.version >= first { read(self) } else { Ok(T::default()) }
    }

    /// A negative length stands for null.
    fn take(&mut self, length: i32) -> Result<Option<&'a [u8]>, Malformed> {
        let Ok(length) = usize::try_from(length) else { return Ok(None) };
        self.rest.split_off(..length).map(Some).ok_or(CUT_SHORT)
    }

    pub fn nullable_string(&mut self) -> Result<Option<String>, Malformed> {
        let length = self.i16()?;
        Ok(self.take(length.into())?.map(text_of))
    }

    pub fn string(&mut self) -> Result<String, Malformed> {
        self.nullable_string()?.ok_or(UNEXPECTED_NULL)
    }

    /// The bytes keep the whole request in memory. Null is taken for empty.
    pub fn bytes(&mut self) -> Result<Bytes, Malformed> {
        let length = self.i32()?;
        Ok(self.frame.slice_ref(self.take(length)?.unwrap_or_default()))
    }

    /// For bytes that outlive the request.
    pub fn copied_bytes(&mut self) -> Result<Bytes, Malformed> {
        Ok(Bytes::copy_from_slice(&self.bytes()?))
    }

    pub fn nullable_array<T>(
        &mut self,
        mut read: impl FnMut(&mut Self) -> Result<T, Malformed>,
    ) -> Result<Option<Vec<T>>, Malformed> {
        let Ok(count) = usize::try_from(self.i32()?) else { return Ok(None) };
        self.items += count;
        if self.items > MAX_ITEMS {
            return Err(TOO_MANY_ITEMS);
        }
        (0..count).map(|_| read(self)).collect::<Result<_, _>>().map(Some)
    }

    /// Null is taken for empty.
    pub fn array<T>(
        &mut self,
        read: impl FnMut(&mut Self) -> Result<T, Malformed>,
    ) -> Result<Vec<T>, Malformed> {
        Ok(self.nullable_array(read)?.unwrap_or_default())
    }

    /// `read` takes what follows a partition's number.
    pub fn nullable_by_topic<T>(
        &mut self,
        mut read: impl FnMut(&mut Self) -> Result<T, Malformed>,
    ) -> Result<Option<ByTopic<T>>, Malformed> {
        self.nullable_array(|body| {
            let topic = Arc::<str>::from(body.string()?);
            let partitions = body.array(|body| {
                // A negative number wraps to a number that no partition has, and wraps back in the answer.
                let partition = TopicPartition { topic: topic.clone(), number: body.i32()? as u32 };
                Ok((partition, read(body)?))
            })?;
            Ok((topic, partitions))
        })
    }

    pub fn by_topic<T>(
        &mut self,
        read: impl FnMut(&mut Self) -> Result<T, Malformed>,
    ) -> Result<ByTopic<T>, Malformed> {
        Ok(self.nullable_by_topic(read)?.unwrap_or_default())
    }
}

/// Builds one answer, with its length and its request's id.
#[derive(Default)]
pub struct Writer {
    pub version: i16,
    /// The answer up to its last page. Each page is a piece of its own, and so is never copied.
    pieces: Vec<Bytes>,
    /// The bytes since the last page.
    open: Vec<u8>,
}

impl Writer {
    pub fn new(correlation_id: i32, version: i16) -> Self {
        let mut writer = Self { version, pieces: Vec::new(), open: Vec::with_capacity(128) };
        writer.i32(correlation_id);
        writer
    }

    pub fn finish(mut self) -> Vec<Bytes> {
        self.pieces.push(self.open.into());
        let length = self.pieces.iter().map(Bytes::len).sum::<usize>() as u32;
        self.pieces.insert(0, length.to_be_bytes().to_vec().into());
        self.pieces
    }

    /// How many bytes have been written since the last page.
    pub fn bytes_copied(&self) -> usize {
        self.open.len()
    }

    /// Writes fields that came with version `first`.
    pub fn since(&mut self, first: i16, write: impl FnOnce(&mut Self)) {
        if self.version >= first {
            write(self);
        }
    }

    /// No client is ever throttled.
    pub fn throttle_time_since(&mut self, first: i16) {
        let throttle_time_ms = 0;
        self.since(first, |out| out.i32(throttle_time_ms));
    }

    pub fn bool(&mut self, value: bool) {
        self.i8(value.into());
    }

    pub fn i8(&mut self, value: i8) {
        self.open.put_i8(value);
    }

    pub fn i16(&mut self, value: i16) {
        self.open.put_i16(value);
    }

    pub fn i32(&mut self, value: i32) {
        self.open.put_i32(value);
    }

    pub fn i64(&mut self, value: i64) {
        self.open.put_i64(value);
    }

    pub fn code(&mut self, code: Code) {
        self.i16(code as i16);
    }

    pub fn code_of<T>(&mut self, outcome: &Result<T, Code>) {
        self.code(outcome.as_ref().err().copied().unwrap_or(Code::None));
    }

    pub fn error_code<T>(&mut self, outcome: &Result<T, KafkaError>) {
        self.code(outcome.as_ref().err().map_or(Code::None, |error| error.code));
    }

    /// A code and, from version `first` on, its message.
    pub fn code_and_message_since<T>(&mut self, first: i16, outcome: &Result<T, KafkaError>) {
        self.error_code(outcome);
        self.since(first, |out| out.message(outcome));
    }

    pub fn message<T>(&mut self, outcome: &Result<T, KafkaError>) {
        let message = outcome.as_ref().err().map(|error| &error.message);
        self.nullable_string(
            message.map(|text| &text[..text.floor_char_boundary(MAX_MESSAGE_BYTES)]),
        );
    }

    pub fn string(&mut self, text: &str) {
        let text = &text[..text.floor_char_boundary(i16::MAX as usize)];
        self.i16(text.len() as i16);
        self.open.extend_from_slice(text.as_bytes());
    }

    pub fn nullable_string(&mut self, text: Option<&str>) {
        match text {
            Some(text) => self.string(text),
            None => self.i16(NULL_LENGTH),
        }
    }

    pub fn bytes(&mut self, bytes: &[u8]) {
        self.i32(bytes.len() as i32);
        self.open.extend_from_slice(bytes);
    }

    /// As [`Self::bytes`], with no copy.
    pub fn page(&mut self, page: Bytes) {
        self.i32(page.len() as i32);
        self.pieces.extend([std::mem::take(&mut self.open).into(), page]);
    }

    pub fn array<I: IntoIterator<IntoIter: ExactSizeIterator>>(
        &mut self,
        items: I,
        mut write: impl FnMut(&mut Self, I::Item),
    ) {
        let items = items.into_iter();
        self.i32(items.len() as i32);
        items.for_each(|item| write(self, item));
    }

    pub fn empty_array(&mut self) {
        let count = 0;
        self.i32(count);
    }

    /// `write` adds what follows a partition's number.
    pub fn by_topic<T>(
        &mut self,
        topics: ByTopic<T>,
        mut write: impl FnMut(&mut Self, &TopicPartition, T),
    ) {
        self.array(topics, |out, (topic, partitions)| {
            out.string(&topic);
            out.array(partitions, |out, (partition, item)| {
                out.i32(partition.number as i32);
                write(out, &partition, item);
            });
        });
    }
}

/// Every partition of a request, in order.
pub fn partitions<T>(topics: &ByTopic<T>) -> impl Iterator<Item = &(TopicPartition, T)> {
    topics.iter().flat_map(|(_, partitions)| partitions)
}

/// The items that come more than once. Kafka refuses such items, since their changes could contradict each other.
pub fn repeated<T: Clone + Eq + Hash>(items: impl IntoIterator<Item = T>) -> HashSet<T> {
    let mut seen = HashSet::new();
    items.into_iter().filter(|item| !seen.insert(item.clone())).collect()
}

/// Keeps only the first mention of each partition.
///
/// Each repetition of a partition would cost a read again, for a few bytes of the request.
pub fn without_repeats<T>(mut topics: ByTopic<T>) -> ByTopic<T> {
    let mut seen = HashMap::<_, HashSet<_>>::new();
    for (name, partitions) in &mut topics {
        let seen = seen.entry(name.clone()).or_default();
        partitions.retain(|(partition, _)| seen.insert(partition.number));
    }
    topics
}

/// The same partitions, each with the next of `items` in place of its old item.
pub fn with_items<T, U>(topics: ByTopic<T>, items: impl IntoIterator<Item = U>) -> ByTopic<U> {
    let mut items = items.into_iter();
    let replace = |(topic, partitions): (_, Vec<_>)| {
        (topic, partitions.into_iter().map(|(partition, _)| partition).zip(&mut items).collect())
    };
    topics.into_iter().map(replace).collect()
}
