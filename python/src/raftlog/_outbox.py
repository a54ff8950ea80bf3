"""The producer: it gathers records into batches, and appends those in order.

Each partition has one batch on its way while the next fills. So a lone record goes at once, and the
faster records come, the larger the batches are. Any thread may add records.
"""

import asyncio
import itertools
import threading
from collections import deque
from collections.abc import Generator
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Self

from ._admin import Admin
from ._appends import Appends
from ._errors import Error, Outcome
from ._nodes import TOPIC_ID
from ._records import (
    MAX_BATCH_RECORDS,
    Appended,
    Headers,
    encode,
    partition_for_key,
    partition_name,
)
from .v1.log_pb2 import AppendRequest

_BATCH_BYTES = 1 << 20
_MAX_UNANSWERED_BYTES = 32 << 20
# Counted for each record, so that empty ones fill the outbox too.
_RECORD_OVERHEAD_BYTES = 64


class _Batch:
    def __init__(self, topic: str) -> None:
        self.request = AppendRequest(topic=topic)
        self.records = 0
        self.bytes = 0
        self.answer: Future[Appended] = Future()
        # From now on, a cancelled waiter cannot cancel it for the others.
        self.answer.set_running_or_notify_cancel()


@dataclass
class _Partition:
    name: str
    waiting: deque[_Batch] = field(default_factory=deque)
    is_sending: bool = False


class Receipt:
    """Where a record has gone. Call `result`, or `await` the receipt."""

    __slots__ = ("_answer", "_place", "partition")

    def __init__(self, answer: Future[Appended], place: int, partition: int) -> None:
        self._answer = answer
        self._place = place
        self.partition = partition

    def result(self, timeout: float | None = None) -> Appended:
        """Blocks until the record is acknowledged. Raises `Error` if it has failed."""
        batch = self._answer.result(timeout)
        return replace(batch, offset=(batch.offset or 0) + self._place)

    def __await__(self) -> Generator[Any, None, Appended]:
        yield from asyncio.wrap_future(self._answer).__await__()
        return self.result()


class Outbox:
    def __init__(
        self, admin: Admin, appends: Appends, topic: str, topic_id: int | None, partitions: int
    ) -> None:
        self._admin = admin
        self._appends = appends
        self._topic_id = topic_id
        self._loop = asyncio.get_running_loop()
        self._partitions = [_Partition(partition_name(topic, it)) for it in range(partitions)]
        self._turns = itertools.cycle(range(partitions))
        self._lock = threading.Lock()
        # An ordered set, the oldest first.
        self._unanswered: dict[_Batch, None] = {}
        self._bytes = 0
        self._failure: Error | None = None
        self._senders: set[asyncio.Task[None]] = set()

    def blocker(self) -> Future[Appended] | None:
        """What to wait for before adding a record, while the outbox is full."""
        if self._bytes < _MAX_UNANSWERED_BYTES:
            return None
        with self._lock:
            return next((batch.answer for batch in self._unanswered), None)

    def unanswered(self) -> list[Future[Appended]]:
        with self._lock:
            return [batch.answer for batch in self._unanswered]

    def raise_failure(self) -> None:
        if self._failure is not None:
            raise self._failure.with_traceback(None)

    def add(self, value: bytes, key: bytes, tag: str, headers: Headers) -> Receipt:
        record = encode(value, key, tag, headers)
        size = (record.ByteSize() if headers else len(value) + len(key) + len(tag)) + _RECORD_OVERHEAD_BYTES
        count = len(self._partitions)
        number = partition_for_key(key, count) if key and count > 1 else next(self._turns)
        partition = self._partitions[number]
        with self._lock:
            if self._failure is not None:
                raise self._stopped(self._failure)
            batch = partition.waiting[-1] if partition.waiting else None
            if batch is None or batch.bytes + size > _BATCH_BYTES or batch.records == MAX_BATCH_RECORDS:
                batch = self._open_batch(partition)
            batch.request.records.append(record)
            batch.records += 1
            batch.bytes += size
            self._bytes += size
            return Receipt(batch.answer, batch.records - 1, number)

    def _open_batch(self, partition: _Partition) -> _Batch:
        if not partition.is_sending:
            self._loop.call_soon_threadsafe(self._start_sending, partition)
            partition.is_sending = True
        batch = _Batch(partition.name)
        partition.waiting.append(batch)
        self._unanswered[batch] = None
        return batch

    def _start_sending(self, partition: _Partition) -> None:
        # The loop itself keeps only a weak reference to a task.
        sender = self._loop.create_task(self._send(partition))
        self._senders.add(sender)
        sender.add_done_callback(self._senders.discard)

    async def _send(self, partition: _Partition) -> None:
        while True:
            with self._lock:
                if not partition.waiting:
                    partition.is_sending = False
                    return
                batch = partition.waiting.popleft()
            try:
                answer = await self._append(batch.request)
            except Error as error:
                self._fail(batch, error)
            except BaseException:
                self._fail(batch, Error("the client was closed while a batch was on its way"))
                raise
            else:
                with self._lock:
                    self._forget(batch)
                batch.answer.set_result(answer)

    async def _append(self, request: AppendRequest) -> Appended:
        if self._topic_id is not None:
            return await self._appends.append(request, ((TOPIC_ID, str(self._topic_id)),))
        answer = await self._appends.append(request)
        # The batch has created the topic. If this call fails, the next batch tries again.
        with suppress(Error):
            self._topic_id = (await self._admin.topic(request.topic)).id
        return answer

    def _forget(self, batch: _Batch) -> None:
        del self._unanswered[batch]
        self._bytes -= batch.bytes

    def _fail(self, failed: _Batch, error: Error) -> None:
        """No later record may overtake a failed one, so all that wait fail too."""
        with self._lock:
            self._failure = self._failure or error
            unsent = [batch for partition in self._partitions for batch in partition.waiting]
            for partition in self._partitions:
                partition.waiting.clear()
            for batch in [failed, *unsent]:
                self._forget(batch)
        failed.answer.set_exception(error)
        for batch in unsent:
            batch.answer.set_exception(self._stopped(error))

    @staticmethod
    def _stopped(cause: Error) -> Error:
        message = f"this producer has stopped, since an earlier batch failed: {cause}"
        return Error(message, cause.reason, Outcome.NOT_WRITTEN)


class Producer:
    """Appends records to a topic exactly once, in order within each partition.

    After a batch has failed, the producer refuses all further records. Make a new producer then.
    """

    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox

    async def send(
        self, value: bytes, *, key: bytes | None = None, tag: str = "", headers: Headers = ()
    ) -> Receipt:
        """Queues a record. It waits only while 32 MiB are unacknowledged."""
        while blocker := self._outbox.blocker():
            await asyncio.gather(asyncio.wrap_future(blocker), return_exceptions=True)
        return self._outbox.add(value, b"" if key is None else key, tag, headers)

    async def flush(self) -> None:
        """Waits until all records sent so far are acknowledged. Raises `Error` if any has failed."""
        await asyncio.gather(*map(asyncio.wrap_future, self._outbox.unanswered()), return_exceptions=True)
        self._outbox.raise_failure()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.flush()
