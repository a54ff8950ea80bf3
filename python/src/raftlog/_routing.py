"""Which partition each record of an atomic write goes to.

The gRPC calls write to the partition that they name, so the client shares a batch out by its keys. A
batch whose keys span partitions becomes several batches in one transaction.

The client remembers each topic's count of partitions, and sends the count along as a condition. So a
write takes one call, and still never goes by an outdated count.
"""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ._admin import Admin
from ._errors import Error, Outcome, Reason
from ._node import Metadata
from ._records import partition_for_key, partition_name
from .v1.log_pb2 import AppendRequest, Record

# Partition 0 has its topic's name. This after the name tells it from the whole topic.
_FIRST_PARTITION_SUFFIX = "#0"
# Bounds the table, and how long a node that does not check the condition is sent an outdated count.
_MEMORY_S = 5
# So many fit into a request's headers.
_MAX_CONDITIONS = 256


@dataclass(frozen=True)
class Destination:
    """What a name that a caller writes to stands for."""

    name: str
    """As the gRPC calls know it."""
    topic_id: int | None = None
    """None if it does not exist yet."""
    partitions: int = 1
    is_whole_topic: bool = False

    def only(self, partition: int) -> "Destination":
        """One of its partitions. An append to a missing one would create a topic of that name."""
        if partition >= self.partitions:
            message = f"there is no partition {partition} of topic {self.name!r}"
            raise Error(message, Reason.TOPIC_NOT_FOUND, Outcome.NOT_WRITTEN)
        return Destination(partition_name(self.name, partition), self.topic_id)

    def partition_names(self) -> list[str]:
        return [partition_name(self.name, number) for number in range(self.partitions)]


@dataclass
class Routed:
    """A write's batches, each for one partition."""

    batches: list[AppendRequest] = field(default_factory=list)
    firsts: list[int] = field(default_factory=list)
    """For each of the caller's batches, which of those has its first record."""
    conditions: list[str] = field(default_factory=list)

    def metadata(self) -> Metadata:
        return (("raftlog-partition-counts", ",".join(self.conditions)),) if self.conditions else ()


def share_out(records: Sequence[Record], partitions: int) -> dict[int, list[Record]]:
    """Begins with the first record's partition. Records with no key stay with the first that has one."""
    first = next((partition_for_key(record.key, partitions) for record in records if record.key), 0)
    shares: dict[int, list[Record]] = {first: []}
    for record in records:
        partition = partition_for_key(record.key, partitions) if record.key else first
        shares.setdefault(partition, []).append(record)
    return shares


class Router:
    def __init__(self, admin: Admin) -> None:
        self._admin = admin
        self._known: dict[str, Destination] = {}
        self._known_since = time.monotonic()

    def forget(self) -> None:
        self._known, self._known_since = {}, time.monotonic()

    async def look_up(self, name: str, partition: int | None = None) -> Destination:
        """As the cluster has it now."""
        if partition is not None:
            return (await self.look_up(name)).only(partition)
        found = await self._look_up_exactly(name)
        if found.topic_id is None and name.endswith(_FIRST_PARTITION_SUFFIX):
            topic = await self._look_up_exactly(name.removesuffix(_FIRST_PARTITION_SUFFIX))
            if topic.is_whole_topic:
                return Destination(topic.name, topic.topic_id)
        return found

    async def route(self, batches: Sequence[tuple[AppendRequest, int | None]]) -> Routed:
        """Each batch comes with the partition that the caller has chosen, if any."""
        routed = Routed()
        for batch, partition in batches:
            routed.firsts.append(len(routed.batches))
            name = batch.topic
            shares: Mapping[int, Sequence[Record]] = {partition or 0: batch.records}
            goes_by_key = partition is None and any(record.key for record in batch.records)
            if goes_by_key or partition or name.endswith(_FIRST_PARTITION_SUFFIX):
                destination = await self._destination(name, routed, partition or 0)
                name = destination.name
                if goes_by_key and destination.partitions > 1:
                    shares = share_out(batch.records, destination.partitions)
            if len(shares) > 1 and batch.HasField("expected_offset"):
                message = "expected_offset is for one partition, and the records' keys belong to several"
                raise Error(
                    message, Reason.INVALID_REQUEST, Outcome.NOT_WRITTEN, {"field": "expected_offset"}
                )
            routed.batches += (
                _part_of(batch, partition_name(name, number), share) for number, share in shares.items()
            )
        return routed

    async def _destination(self, name: str, routed: Routed, needed_partition: int) -> Destination:
        """One that is remembered adds its condition for the next of the routed batches."""
        if time.monotonic() > self._known_since + _MEMORY_S:
            self.forget()
        known = self._known.get(name)
        if known and needed_partition < known.partitions and len(routed.conditions) < _MAX_CONDITIONS:
            if known.is_whole_topic:
                routed.conditions.append(f"{len(routed.batches)}:{known.partitions}")
            return known
        destination = await self.look_up(name)
        if destination.topic_id is not None:
            self._known[name] = destination
        destination.only(needed_partition)
        return destination

    async def _look_up_exactly(self, name: str) -> Destination:
        try:
            details = await self._admin.topic(name)
        except Error as error:
            if error.reason == Reason.TOPIC_NOT_FOUND:
                return Destination(name)
            error.outcome = Outcome.NOT_WRITTEN
            raise
        if details.name != name:
            return Destination(name, details.id)
        return Destination(name, details.id, len(details.partitions), is_whole_topic=True)


def _part_of(batch: AppendRequest, partition: str, records: Sequence[Record]) -> AppendRequest:
    if partition == batch.topic and len(records) == len(batch.records):
        return batch
    part = AppendRequest(topic=partition, records=records)
    if batch.HasField("expected_offset"):
        part.expected_offset = batch.expected_offset
    if batch.HasField("deliver_at_ms"):
        part.deliver_at_ms = batch.deliver_at_ms
    return part
