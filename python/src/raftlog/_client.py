"""The client for asyncio, which the blocking client runs on a thread of its own."""

import asyncio
import os
import weakref
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import Self

from ._admin import Admin
from ._appends import Appends
from ._consumer import Consumer
from ._nodes import Nodes
from ._outbox import Outbox, Producer
from ._records import (
    Appended,
    Record,
    Start,
    StoredRecord,
    appended,
    decode,
    encode,
    partition_name,
)
from ._worker import Job, Worker
from .v1 import log_pb2, subscription_pb2

OLDEST = Start()


def _batch(topic: str, records: Iterable[Record]) -> log_pb2.AppendRequest:
    encoded = [encode(it.value, it.key, it.tag, it.headers) for it in records]
    return log_pb2.AppendRequest(topic=topic, records=encoded)


class Client(Admin):
    """A connection to a cluster. Make it in the event loop that will use it.

    A call goes on through elections and dead nodes for `timeout` seconds, and then raises `Error`.
    `endpoints`, `ca` and `token` default to the environment variables of the `raftlog` command.
    """

    def __init__(
        self,
        endpoints: str | Sequence[str] | None = None,
        *,
        ca: str | os.PathLike[str] | None = None,
        token: str | None = None,
        timeout: float = 30,
    ) -> None:
        self._nodes = Nodes(endpoints, ca, token, timeout)
        self._appends = Appends(self._nodes)
        self._outboxes: weakref.WeakSet[Outbox] = weakref.WeakSet()

    async def append(
        self,
        topic: str,
        records: Iterable[Record],
        *,
        expected_offset: int | None = None,
        deliver_at: datetime | None = None,
    ) -> Appended:
        """Appends one batch to one partition, exactly once and all or nothing.

        With `expected_offset`, it fails with `OFFSET_MISMATCH` unless the first record gets that offset.
        With `deliver_at`, the batch is stored now, and readers see it at that time.
        """
        request = _batch(topic, records)
        if expected_offset is not None:
            request.expected_offset = expected_offset
        if deliver_at is not None:
            request.deliver_at_ms = round(deliver_at.timestamp() * 1000)
        return await self._appends.append(request)

    async def transact(
        self, appends: Mapping[str, Iterable[Record]], *, acknowledge: Iterable[Job] = ()
    ) -> list[Appended]:
        """Appends a batch to each of some partitions and acknowledges jobs, all or nothing.

        It fails with `LEASE_LOST` if a job is settled or with another worker, so a job's output is
        written once however often the job is handled.
        """
        request = subscription_pb2.TransactRequest(
            appends=[_batch(topic, records) for topic, records in appends.items()],
            acks=[job.lease for job in acknowledge],
        )
        method, answer = "SubscriptionService/Transact", subscription_pb2.TransactResponse
        reply = await self._appends.call(method, request, request.appends, answer)
        return [appended(it) for it in reply.appends]

    async def read(
        self, topic: str, start: Start = OLDEST, *, partition: int = 0, max_records: int = 0
    ) -> list[StoredRecord]:
        """One page of a partition, with no wait for new records. It is empty only at the end."""
        request = log_pb2.ReadRequest(
            topic=partition_name(topic, partition),
            offset=start.offset,
            timestamp_ms=start.timestamp_ms,
            last=start.last,
            max_records=max_records,
        )
        page = await self._nodes.call("LogService/Read", request, log_pb2.ReadResponse)
        return [decode(record, partition) for record in page.records]

    async def find(self, topic: str, key: bytes) -> list[StoredRecord]:
        """All retained records that have a key, partition by partition and the newest first."""
        found: list[StoredRecord] = []
        for partition in range(await self.partition_count(topic)):
            request = log_pb2.FindByKeyRequest(topic=partition_name(topic, partition), key=key)
            while True:
                page = await self._nodes.call("LogService/FindByKey", request, log_pb2.FindByKeyResponse)
                if not page.records:
                    break
                found += (decode(record, partition) for record in page.records)
                request.before_offset = page.records[-1].offset
        return found

    async def producer(self, topic: str) -> Producer:
        """A producer for the partitions that a topic has now. Its first record creates a missing topic.

        It fails with `TOPIC_NOT_FOUND` once the topic that it began with has been deleted.
        """
        return Producer(await self._outbox(topic))

    def consumer(
        self, topic: str, *, group: str | None = None, start: Start = OLDEST, tags: Sequence[str] = ()
    ) -> Consumer:
        """Its first read begins at the group's position, or else at `start`. It waits for a missing topic."""
        return Consumer(self, self._nodes, topic, group, start, tags)

    def worker(self, topic: str, subscription: str, *, concurrency: int = 1) -> Worker:
        """A worker for a subscription, which is created with the defaults if it has never existed."""
        return Worker(self, self._nodes, topic, subscription, concurrency)

    async def close(self) -> None:
        """Waits for the records that producers have queued, and ends all calls. Raises if one fails."""
        queued = [asyncio.wrap_future(batch) for outbox in self._outboxes for batch in outbox.unanswered()]
        try:
            await asyncio.gather(*queued)
        finally:
            await self._nodes.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _outbox(self, topic: str) -> Outbox:
        outbox = Outbox(self, self._appends, topic, *await self._layout(topic))
        self._outboxes.add(outbox)
        return outbox
