"""Records, their limits, and the partitions that they belong to."""

import struct
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from datetime import datetime, timedelta
from typing import Self

from ._durations import Duration
from ._errors import Error, Outcome, Reason, Timings
from .v1 import log_pb2

MAX_BATCH_BYTES = 8 << 20
MAX_BATCH_RECORDS = 10_000
MAX_VALUE_BYTES = 4 << 20
_MAX_KEY_BYTES = 1 << 10
_MAX_TAG_BYTES = 255
_MAX_HEADERS_BYTES = 64 << 10

Headers = Sequence[tuple[str, bytes]]
# A message, or its fields. A request is built from fields in a quarter of the time.
Encoded = log_pb2.Record | dict[str, bytes]


@dataclass(slots=True)
class Record:
    value: bytes
    key: bytes = b""
    tag: str = ""
    headers: Headers = ()


@dataclass(slots=True, kw_only=True)
class StoredRecord(Record):
    partition: int
    offset: int
    timestamp_ms: int


@dataclass(slots=True)
class Batch:
    """Records for `transact`, with the options that `append` takes."""

    records: Iterable[Record]
    _: KW_ONLY
    partition: int | None = None
    expected_offset: int | None = None
    deliver_at: datetime | timedelta | None = None
    delay: Duration | None = None

    def __post_init__(self) -> None:
        self.records = list(self.records)
        if self.deliver_at is not None and self.delay is not None:
            raise ValueError("give at most one of deliver_at and delay")


@dataclass(frozen=True, slots=True)
class Position:
    """The next offset that a group will read in one partition."""

    group: str
    topic: str
    offset: int
    partition: int = 0


@dataclass(frozen=True, slots=True)
class Appended:
    """An acknowledgement."""

    offset: int | None
    """That of the first record. A delayed batch has none yet."""
    timings: Timings
    flushed: bool
    """False only if the cluster runs in the async flush mode."""
    partition: int = 0
    """That of the first record."""


@dataclass(frozen=True, slots=True)
class Start:
    """Where reading begins in each partition. With no field set, that is the oldest record."""

    offset: int | None = None
    timestamp_ms: int | None = None
    last: int | None = None
    """So many records before the end. With 0, only new records are read."""

    def __post_init__(self) -> None:
        if [self.offset, self.timestamp_ms, self.last].count(None) < 2:
            raise ValueError("give at most one of offset, timestamp_ms and last")

    @classmethod
    def latest(cls) -> Self:
        return cls(last=0)


def check_size(field: str, size: int, limit: int) -> None:
    if size > limit:
        details = {"field": field, "limit": str(limit)}
        message = f"the size of {field} is {size}, and the limit is {limit}"
        raise Error(message, Reason.TOO_LARGE, Outcome.NOT_WRITTEN, details)


def encode(value: bytes, key: bytes, tag: str, headers: Headers) -> Encoded:
    """Refuses a record here, where the refusal cannot take the rest of its batch with it."""
    is_plain = type(value) is bytes and type(key) is bytes and tag == "" and not headers
    if is_plain and len(value) <= MAX_VALUE_BYTES and len(key) <= _MAX_KEY_BYTES:
        return {"value": value, "key": key}
    record = log_pb2.Record(value=value, key=key, tag=tag)
    for name, content in headers:
        record.headers.add(name=name, value=content)
    check_size("value", len(value), MAX_VALUE_BYTES)
    check_size("key", len(key), _MAX_KEY_BYTES)
    check_size("tag", len(tag.encode()), _MAX_TAG_BYTES)
    sizes = (max(1, len(name.encode()) + len(content)) for name, content in headers)
    check_size("headers", sum(sizes), _MAX_HEADERS_BYTES)
    return record


def decode(stored: log_pb2.StoredRecord, partition: int) -> StoredRecord:
    record = stored.record
    return StoredRecord(
        record.value,
        record.key,
        record.tag,
        tuple((header.name, header.value) for header in record.headers),
        partition=partition,
        offset=stored.offset,
        timestamp_ms=stored.timestamp_ms,
    )


def appended(answer: log_pb2.AppendResponse, partition: str) -> Appended:
    stages = {field.name: value for field, value in answer.timings.ListFields()}
    offset = answer.first_offset if answer.HasField("first_offset") else None
    return Appended(offset, Timings(**stages), answer.flushed, partition_number(partition))


def partition_name(topic: str, partition: int) -> str:
    if partition < 0:
        raise ValueError(f"partitions count from 0, and this is {partition}")
    return f"{topic}#{partition}" if partition else topic


def partition_number(name: str) -> int:
    _, mark, number = name.rpartition("#")
    return int(number) if mark and number.isascii() and number.isdecimal() else 0


def partition_for_key(key: bytes, partitions: int) -> int:
    """The partition of a key, by the same rule as in the Rust crate and Kafka's Java client."""
    return (_murmur2(key) & 0x7FFF_FFFF) % partitions


def _murmur2(data: bytes) -> int:
    factor, mask = 0x5BD1_E995, 0xFFFF_FFFF
    whole = len(data) - len(data) % 4
    state = 0x9747_B28C ^ len(data)
    for (word,) in struct.iter_unpack("<I", data[:whole]):
        word = word * factor & mask
        state = (state * factor ^ (word ^ word >> 24) * factor) & mask
    if whole < len(data):
        state = (state ^ int.from_bytes(data[whole:], "little")) * factor & mask
    state = (state ^ state >> 13) * factor & mask
    return state ^ state >> 15
