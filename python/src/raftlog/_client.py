"""The client for asyncio, which the blocking client runs on a thread of its own."""

import asyncio
import math
import os
import time
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime, timedelta
from functools import partial
from typing import Self

from . import _exit, _process
from ._admin import Admin
from ._appends import Appends
from ._cluster_clock import ClusterClock
from ._consumer import Consumer
from ._durations import Duration, milliseconds, seconds
from ._errors import Error, Outcome, Reason
from ._nodes import Nodes
from ._outbox import Name, Outbox, Receipt, reaches_the_program
from ._producer import Producer
from ._records import (
    Appended,
    Batch,
    Position,
    Record,
    Start,
    StoredRecord,
    decode,
    encode,
    partition_name,
)
from ._routing import Destination, Router
from ._worker import Job, Worker
from .v1 import log_pb2, subscription_pb2

OLDEST = Start()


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
        timeout: Duration = 30,
    ) -> None:
        self._nodes = Nodes(endpoints, ca, token, seconds(timeout))
        self._appends = Appends(self._nodes)
        self._router = Router(self)
        self._clock = ClusterClock(self._nodes)

    async def append(
        self,
        topic: str,
        records: Iterable[Record],
        *,
        partition: int | None = None,
        expected_offset: int | None = None,
        deliver_at: datetime | timedelta | None = None,
        delay: Duration | None = None,
    ) -> Appended:
        """Appends one batch, exactly once and all or nothing.

        Each record goes to its key's partition, unless `partition` or the topic's name chooses one.
        Records with no key stay with the first record that has one, or else go to partition 0.

        With `expected_offset`, it fails with `OFFSET_MISMATCH` unless the first record gets that offset.
        With `deliver_at` or `delay`, the batch is stored now, and readers see it then.
        """
        batch = Batch(
            records, partition=partition, expected_offset=expected_offset, deliver_at=deliver_at, delay=delay
        )
        return (await self._write({topic: batch}))[0]

    async def transact(
        self,
        appends: Mapping[str, Iterable[Record] | Batch],
        *,
        positions: Iterable[Position] = (),
        acknowledge: Iterable[Job] = (),
    ) -> list[Appended]:
        """Appends a batch to each of some topics, stores positions and acknowledges jobs, all or nothing.

        It fails with `LEASE_LOST` if a job is settled or with another worker, so a job's output is
        written once however often the job is handled.
        """
        effects = subscription_pb2.TransactRequest(acks=[job.lease for job in acknowledge])
        for position in positions:
            partition = partition_name(position.topic, position.partition)
            effects.positions.add(group=position.group, topic=partition, offset=position.offset)
        batches = {
            topic: batch if isinstance(batch, Batch) else Batch(batch) for topic, batch in appends.items()
        }
        return await self._write(batches, effects)

    async def describe_producer(
        self, topic: str, name: str, *, partition: int | None = None
    ) -> log_pb2.DescribeProducerResponse:
        """`next_sequence` is how many records a named producer has stored, in all the partitions together."""
        progress = await self._progress(await self._router.look_up(topic, partition), name)
        if len(progress) == 1:
            return next(iter(progress.values()))
        return log_pb2.DescribeProducerResponse(
            next_sequence=sum(known.next_sequence for known in progress.values())
        )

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
        page = await self._nodes.call_for_page("LogService/Read", request, log_pb2.ReadResponse)
        return [decode(record, partition) for record in page.records]

    async def find(self, topic: str, key: bytes) -> list[StoredRecord]:
        """All retained records that have a key, partition by partition and the newest first."""
        found: list[StoredRecord] = []
        for partition in range(await self.partition_count(topic)):
            request = log_pb2.FindByKeyRequest(topic=partition_name(topic, partition), key=key)
            while True:
                page = await self._nodes.call_for_page(
                    "LogService/FindByKey", request, log_pb2.FindByKeyResponse
                )
                if not page.records:
                    break
                found += (decode(record, partition) for record in page.records)
                request.before_offset = page.records[-1].offset
        return found

    async def producer(
        self, topic: str, *, partition: int | None = None, name: str | None = None, sequence: int = 0
    ) -> Producer:
        """A producer for the partitions that a topic has now. Its first record creates a missing topic.

        It fails with `TOPIC_NOT_FOUND` once the topic that it began with has been deleted.

        With a `name`, it goes on after the `sequence` records that have been stored under that name, as
        `describe_producer` tells. If that is no longer so, it fails with `SEQUENCE_MISMATCH`.
        """
        return Producer(await self._outbox(topic, partition, name, sequence))

    def consumer(
        self, topic: str, *, group: str | None = None, start: Start = OLDEST, tags: Sequence[str] = ()
    ) -> Consumer:
        """Its first read begins at the group's position, or else at `start`. It waits for a missing topic."""
        return Consumer(self, self._nodes, topic, group, start, tags)

    def worker(self, topic: str, subscription: str, *, concurrency: int = 1) -> Worker:
        """A worker for a subscription, which is created with the defaults if it has never existed."""
        return Worker(self, self._nodes, topic, subscription, concurrency)

    async def close(self) -> None:
        """Stops its workers, waits for queued records, and ends all calls. Raises if a record has failed."""
        if _process.is_forked():
            return
        try:
            workers = [
                worker
                for worker in _exit.workers.copy()
                if isinstance(worker, Worker) and worker._nodes is self._nodes
            ]
            await asyncio.gather(*(worker._finish() for worker in workers))
            while queued := self._queued():
                for outbox, receipt in queued:
                    await outbox.answered(receipt)
        finally:
            await self._nodes.close()
        losses = _exit.losses_of(self._nodes)
        for loss in losses:
            loss.is_reported = reaches_the_program()
        if losses:
            cause = losses[0].cause
            raise Error("; ".join(map(str, losses)), cause.reason, cause.outcome, cause.details)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def _queued(self) -> list[tuple[Outbox, Receipt]]:
        outboxes = (
            outbox
            for outbox in _exit.busy_outboxes.copy()
            if isinstance(outbox, Outbox) and outbox.nodes is self._nodes
        )
        return [(outbox, receipt) for outbox in outboxes for receipt in outbox.latest()]

    async def _outbox(self, topic: str, partition: int | None, name: str | None, sequence: int) -> Outbox:
        look_up = partial(self._router.look_up, topic, partition)
        destination = await look_up()
        if name is None:
            if sequence:
                raise ValueError("only a producer with a name has a sequence")
            return Outbox(self._nodes, look_up, self._appends, destination, None)
        progress = await self._progress(destination, name)
        sequences = {partition: known.next_sequence for partition, known in progress.items()}
        if (stored := sum(sequences.values())) != sequence:
            message = f"producer {name!r} has stored {stored} records in {topic!r}, and not {sequence}"
            raise Error(
                message, Reason.SEQUENCE_MISMATCH, Outcome.NOT_WRITTEN, {"next_sequence": str(stored)}
            )
        return Outbox(self._nodes, look_up, self._appends, destination, Name(name, sequences))

    async def _progress(
        self, destination: Destination, name: str
    ) -> dict[str, log_pb2.DescribeProducerResponse]:
        """By partition, and all as of one moment: a transaction may arrive between two calls."""
        partitions = destination.partition_names()

        async def describe(partition: str) -> log_pb2.DescribeProducerResponse:
            request = log_pb2.DescribeProducerRequest(topic=partition, producer_id=name)
            return await self._nodes.call(
                "LogService/DescribeProducer", request, log_pb2.DescribeProducerResponse
            )

        deadline, earlier = time.monotonic() + self._nodes.timeout, None
        while True:
            progress = await asyncio.gather(*map(describe, partitions))
            if len(partitions) == 1 or progress == earlier:
                return dict(zip(partitions, progress, strict=True))
            if earlier is not None and time.monotonic() > deadline:
                message = f"another producer with the name {name!r} keeps writing"
                raise Error(message, Reason.SEQUENCE_MISMATCH, Outcome.NOT_WRITTEN)
            earlier = progress

    async def _write(
        self, batches: Mapping[str, Batch], effects: subscription_pb2.TransactRequest | None = None
    ) -> list[Appended]:
        requests = [(await self._request(topic, batch), batch.partition) for topic, batch in batches.items()]
        while True:
            routed = await self._router.route(requests)
            try:
                written = await self._appends.write(routed.batches, effects, first_metadata=routed.metadata())
            except Error as error:
                if error.reason != Reason.TOPIC_CHANGED or not routed.conditions:
                    raise
                self._router.forget()
            else:
                return [written[first] for first in routed.firsts]

    async def _request(self, topic: str, batch: Batch) -> log_pb2.AppendRequest:
        records = [encode(record.value, record.key, record.tag, record.headers) for record in batch.records]
        request = log_pb2.AppendRequest(topic=topic, records=records, expected_offset=batch.expected_offset)
        when = batch.delay if batch.deliver_at is None else batch.deliver_at
        if isinstance(when, datetime):
            request.deliver_at_ms = math.ceil(when.timestamp() * 1000)
        elif when is not None:
            request.deliver_at_ms = await self._clock.ms_after(milliseconds(max(seconds(when), 0)))
        return request
