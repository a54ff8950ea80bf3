"""A producer's queue: it gathers records into batches, and appends those in order.

Each *lane* has one batch on its way while the next fills. So a lone record goes at once, and the faster
records come, the larger the batches are. A lane is one partition. A named producer has one lane for
all its partitions, and sends each batch as a transaction. What it has stored is then always the first
so many of its records, and one number says where it is to resume.

Any thread may add records or wait for them, and so may a signal handler that has interrupted it. So
there is no lock: a caller only appends to a list, and the event loop alone takes from it.
"""

import asyncio
import contextlib
import itertools
from _queue import Empty, SimpleQueue
from collections.abc import Awaitable, Callable, Generator, Iterator
from dataclasses import dataclass, field
from typing import Any

from . import _exit, _process
from ._appends import Appends
from ._durations import Duration, optional_seconds
from ._errors import Error, Outcome
from ._loop import check_not_on
from ._node import forget_cancellation, is_being_cancelled
from ._nodes import TOPIC_ID, Attempts, Nodes
from ._records import (
    MAX_BATCH_RECORDS,
    Appended,
    Encoded,
    Headers,
    encode,
    partition_for_key,
    partition_name,
    partition_number,
)
from ._routing import Destination
from .v1.log_pb2 import AppendRequest

_BATCH_BYTES = 1 << 20
_MAX_UNANSWERED_BYTES = 32 << 20
# Counted for each record, so that empty ones fill the outbox too.
_RECORD_OVERHEAD_BYTES = 256
# A named producer's records with no key go to one partition after another, so many at a time.
_KEYLESS_RUN = 100
# A failure is logged unless the program hears of it within this time.
_LOG_DELAY_S = 0.1
_EXIT_POLL_S = 0.5


class Receipt:
    """Where a record has gone. Call `result`, or `await` the receipt."""

    __slots__ = ("_answer", "_bytes", "_outbox", "_place", "_record", "partition")

    def __init__(self, outbox: "Outbox", record: Encoded, size: int, partition: int) -> None:
        self._outbox = outbox
        self._record: Encoded | None = record
        self._bytes = size
        # That of its batch, in which it has this place.
        self._answer: Appended | Error | None = None
        self._place = 0
        self.partition = partition

    def result(self, timeout: Duration | None = None) -> Appended:
        """Blocks until the record is acknowledged. Raises `Error` if it has failed."""
        self._outbox.wait_for(self, optional_seconds(timeout))
        batch = self._answer
        if isinstance(batch, Error):
            raise self._outbox.reported(batch)
        assert batch is not None
        return Appended((batch.offset or 0) + self._place, batch.timings, batch.flushed, batch.partition)

    def __await__(self) -> Generator[Any, None, Appended]:
        yield from self._outbox.answered(self).__await__()
        return self.result()


@dataclass
class Name:
    """A named producer's id, and how many records it has stored in each partition."""

    id: str
    sequences: dict[str, int]


@dataclass(eq=False)
class _Lane:
    unanswered: list[Receipt] = field(default_factory=list)
    # Only the event loop sets it.
    sender: asyncio.Task[None] | None = None


class Outbox:
    def __init__(
        self,
        nodes: Nodes,
        look_up: Callable[[], Awaitable[Destination]],
        appends: Appends,
        destination: Destination,
        name: Name | None,
    ) -> None:
        self.nodes = nodes
        self._look_up = look_up
        self._appends = appends
        self._destination = destination
        self._first_partition = 0 if destination.is_whole_topic else partition_number(destination.name)
        self._name = name
        self._loop = asyncio.get_running_loop()
        self._lanes = [_Lane() for _ in range(1 if name else destination.partitions)]
        self._numbers = itertools.count(sum(name.sequences.values()) if name else 0)
        self._bytes = 0
        self._busy_lanes = 0
        self._wakers: dict[Receipt, list[Callable[[], object]]] = {}
        self._loss: _exit.Loss | None = None
        self.needs_look_up = destination.topic_id is None
        """The topic was missing, and may since have been created with several partitions."""

    async def look_up(self) -> None:
        destination = await self._look_up()
        if self._destination.topic_id is None:
            if self._name is None:
                self._lanes += [_Lane() for _ in range(len(self._lanes), destination.partitions)]
            self._destination = destination
        self.needs_look_up = False

    def add(self, value: bytes, key: bytes, tag: str, headers: Headers) -> Receipt:
        record = encode(value, key, tag, headers)
        size = len(value) + len(key) if isinstance(record, dict) else record.ByteSize()
        size += _RECORD_OVERHEAD_BYTES
        count, number = self._destination.partitions, next(self._numbers)
        if count == 1:
            partition = 0
        elif key:
            partition = partition_for_key(key, count)
        else:
            partition = (number // _KEYLESS_RUN if self._name else number) % count
        if self._loss is not None:
            raise self.reported(_stopped(self._loss.cause))
        _process.check()
        self.nodes.check_open()
        lane = self._lanes[0 if self._name else partition]
        receipt = Receipt(self, record, size, self._first_partition + partition)
        if lane.sender is None:
            _exit.note_busy(self)
        self._bytes += size
        lane.unanswered.append(receipt)
        if lane.sender is None:
            self._wake(lane)
        return receipt

    def blocker(self) -> Receipt | None:
        """What to wait for before adding a record, while the outbox is full."""
        if self._bytes < _MAX_UNANSWERED_BYTES:
            return None
        return next((oldest for lane in self._lanes for oldest in lane.unanswered[:1]), None)

    def latest(self) -> list[Receipt]:
        """Once these have been answered, all the records so far have."""
        return [newest for lane in self._lanes for newest in lane.unanswered[-1:]]

    def raise_failure(self) -> None:
        if self._loss is not None:
            raise self.reported(self._loss.cause)

    def reported(self, error: Error) -> Error:
        """For an error that is about to be raised to the program."""
        if self._loss is not None:
            self._loss.is_reported |= reaches_the_program()
        return error.with_traceback(None)

    def wait_for(self, receipt: Receipt, timeout_s: float | None = None) -> None:
        """Blocks until the record has been answered, or raises `TimeoutError`."""
        if receipt._answer is not None:
            return
        wakeups: SimpleQueue[None] = SimpleQueue()
        with self._waking(receipt, lambda: wakeups.put(None)), contextlib.suppress(Empty):
            if receipt._answer is None and (timeout_s is None or timeout_s > 0):
                check_not_on(self._loop)
                wakeups.get(timeout=timeout_s)
        if receipt._answer is None:
            raise TimeoutError("the record has not been acknowledged yet")

    async def answered(self, receipt: Receipt) -> None:
        if receipt._answer is not None:
            return
        loop, has_answer = asyncio.get_running_loop(), asyncio.Event()
        wake = has_answer.set if loop is self._loop else lambda: loop.call_soon_threadsafe(has_answer.set)
        with self._waking(receipt, wake):
            if receipt._answer is None:
                await has_answer.wait()

    def finish_before_exit(self) -> None:
        for receipt in self.latest():
            while receipt._answer is None and self._loop.is_running():
                with contextlib.suppress(TimeoutError):
                    self.wait_for(receipt, _EXIT_POLL_S)
        if not self._loop.is_running():
            self._wakers.clear()
            for lane in self._lanes:
                self._fail(lane, _LOOP_ENDED)

    @contextlib.contextmanager
    def _waking(self, receipt: Receipt, wake: Callable[[], object]) -> Iterator[None]:
        _process.check()
        wakers = self._wakers.setdefault(receipt, [])
        wakers.append(wake)
        try:
            # The call that added the record may have been interrupted before it woke the lane.
            lane = self._lanes[0 if self._name else receipt.partition - self._first_partition]
            if lane.sender is None:
                self._wake(lane)
            yield
        finally:
            wakers.remove(wake)
            if receipt._answer is not None:
                self._wakers.pop(receipt, None)

    def _wake(self, lane: _Lane) -> None:
        if asyncio._get_running_loop() is self._loop:
            self._start_sender(lane)
        else:
            self._loop.call_soon_threadsafe(self._start_sender, lane)

    def _start_sender(self, lane: _Lane) -> None:
        if lane.sender is None and lane.unanswered:
            self._busy_lanes += 1
            _exit.busy_outboxes.add(self)
            lane.sender = self._loop.create_task(self._send(lane))
            lane.sender.add_done_callback(lambda sender: self._end_sender(lane, sender))

    def _end_sender(self, lane: _Lane, sender: asyncio.Task[None]) -> None:
        # Only a sender that has not begun can be cancelled, and the next one takes its place.
        if not sender.cancelled() and (error := sender.exception()):
            self._fail(lane, error if isinstance(error, Error) else Error(f"a batch has failed: {error!r}"))
        lane.sender = None
        self._busy_lanes -= 1
        if not self._busy_lanes:
            _exit.busy_outboxes.discard(self)
            # An interrupted call may have counted a record that it never added.
            self._bytes = max(self._bytes, 0) if self.latest() else 0
        # A caller that saw this sender has not woken the lane.
        self._start_sender(lane)

    async def _send(self, lane: _Lane) -> None:
        while receipts := _next_batch(lane.unanswered):
            if self._loss is not None:
                raise _stopped(self._loss.cause)
            shares: dict[int, list[Receipt]] = {}
            for receipt in receipts:
                shares.setdefault(receipt.partition, []).append(receipt)
            try:
                answers = await self._write(shares)
            except Error as error:
                self._fail(lane, error, len(receipts))
                return
            for share, answer in zip(shares.values(), answers, strict=True):
                for place, receipt in enumerate(share):
                    receipt._place = place
                    receipt._answer = answer
            self._remove(lane, receipts)

    async def _write(self, shares: dict[int, list[Receipt]]) -> list[Appended]:
        topic_id = self._destination.topic_id
        metadata = () if topic_id is None else ((TOPIC_ID, str(topic_id)),)
        batches = [
            AppendRequest(
                topic=partition_name(self._destination.name, partition - self._first_partition),
                records=[receipt._record for receipt in share if receipt._record is not None],
            )
            for partition, share in shares.items()
        ]
        if (name := self._name) is None:
            answers = await self._appends.write(batches, metadata=metadata, is_shielded=True)
        else:
            for batch in batches:
                batch.producer.id, batch.producer.sequence = name.id, name.sequences.get(batch.topic, 0)
            attempts = Attempts(self.nodes, is_shielded=True)
            answers = await self._appends.send(batches, attempts=attempts, metadata=metadata)
            name.sequences |= {batch.topic: batch.producer.sequence + len(batch.records) for batch in batches}
        if topic_id is None:
            # The batch has created the topic. If this call fails, the next batch tries again.
            with contextlib.suppress(Error, asyncio.CancelledError):
                await self.look_up()
            forget_cancellation()
        return answers

    def _remove(self, lane: _Lane, answered: list[Receipt]) -> None:
        del lane.unanswered[: len(answered)]
        size = 0
        for receipt in answered:
            receipt._record = None
            size += receipt._bytes
        self._bytes -= size
        if self._wakers:
            for receipt in answered:
                for wake in self._wakers.pop(receipt, [])[:]:
                    # The waiter's event loop may have been closed.
                    with contextlib.suppress(RuntimeError):
                        wake()

    def _fail(self, lane: _Lane, error: Error, sent: int | None = None) -> None:
        """No later record may overtake a failed one, so all that wait behind the `sent` ones fail too."""
        receipts = lane.unanswered[:]
        if not receipts:
            return
        if self._loss is None:
            self._loss = _exit.Loss(self.nodes, self._destination.name, error)
            _exit.note(self._loss)
            if self._loop.is_running():
                self._loop.call_later(_LOG_DELAY_S, self._loss.log)
        self._loss.records += len(receipts)
        unsent = _stopped(error)
        for place, receipt in enumerate(receipts):
            receipt._answer = error if sent is None or place < sent else unsent
        self._remove(lane, receipts)


_LOOP_ENDED = Error("the event loop ended first: await the producer's flush, or close its client")


def reaches_the_program() -> bool:
    """What a cancelled task raises may end in asyncio's log, and leave the exit status at 0."""
    return not (asyncio._get_running_loop() and is_being_cancelled())


def _stopped(cause: Error) -> Error:
    message = f"this producer has stopped, since an earlier batch failed: {cause}"
    return Error(message, cause.reason, Outcome.NOT_WRITTEN)


def _next_batch(waiting: list[Receipt]) -> list[Receipt]:
    receipts, size = waiting[:MAX_BATCH_RECORDS], 0
    for count, receipt in enumerate(receipts):
        size += receipt._bytes - _RECORD_OVERHEAD_BYTES
        if size > _BATCH_BYTES:
            return receipts[: max(count, 1)]
    return receipts
