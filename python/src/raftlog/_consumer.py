"""Follows all of a topic's partitions.

Offsets are the same on every node, so after any failure the next node is asked for the next offset.
"""

import asyncio
import contextlib
from collections import deque
from collections.abc import Coroutine, Sequence
from typing import Any, Self

import grpc

from ._admin import Admin
from ._durations import Duration, optional_seconds
from ._errors import Error, Unanswered
from ._node import Metadata, Node, Traffic
from ._nodes import TOPIC_ID, Attempts, Nodes
from ._records import MAX_VALUE_BYTES, Position, Start, StoredRecord, decode, partition_name
from .v1 import log_pb2

# An idle stream gets an empty page every two seconds, so this much silence means a dead stream, unless
# a page is on its way.
_SILENCE_S = 10
# After this much, the node is asked whether it is still there.
_QUIET_S = 1
# A page is of use only once it is whole, and on a thin link this takes five seconds.
_PAGE_BYTES = 256 << 10
_DISCOVERY_INTERVAL_S = 2


class Consumer:
    """Yields a topic's committed records, each once, and those of each partition in order."""

    def __init__(
        self, admin: Admin, nodes: Nodes, topic: str, group: str | None, start: Start, tags: Sequence[str]
    ) -> None:
        self._admin = admin
        self._nodes = nodes
        self._topic = topic
        self._group = group
        self._start = start
        self._tags = [tags] if isinstance(tags, str) else list(tags)
        self._tasks: list[asyncio.Task[None]] = []
        self._pages: asyncio.Queue[tuple[int, log_pb2.ReadResponse] | Exception] = asyncio.Queue(1)
        self._failure: Exception | None = None
        self._buffered: deque[StoredRecord] = deque()
        self._page_end = 0
        # These three are by partition.
        self._positions: dict[int, int] = {}
        self._committed: dict[int, int] = {}
        self._topic_ids: dict[int, str] = {}

    async def poll(self, timeout: Duration | None = None) -> list[StoredRecord]:
        """Waits for records, and returns those that have come together. After `timeout` seconds, none."""
        await self._fill_within(timeout)
        return self._take_all()

    async def commit(self) -> None:
        """Stores the group's position, just after the records that have been yielded."""
        offsets = {position.partition: position.offset for position in self.positions()}
        moved = offsets.items() - self._committed.items()
        await asyncio.gather(*(self._commit(partition, offset) for partition, offset in moved))

    def positions(self) -> list[Position]:
        """What `commit` would store. Give them to `transact` to store them along with the results."""
        if self._group is None:
            raise ValueError("only a consumer with a group has positions to commit")
        positions = self._positions.copy().items()
        return [Position(self._group, self._topic, offset, partition) for partition, offset in positions]

    async def close(self) -> None:
        """It does not commit."""
        self._failure = self._failure or Error("this consumer is closed")
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        if self._pages.empty():
            self._pages.put_nowait(self._failure)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> StoredRecord:
        await self._fill()
        return self._take()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def _take(self) -> StoredRecord:
        record = self._buffered.popleft()
        self._positions[record.partition] = record.offset + 1 if self._buffered else self._page_end
        return record

    def _take_all(self) -> list[StoredRecord]:
        """The position moves last and in one step, so an interruption leaves it before all the records."""
        records = list(self._buffered)
        if records:
            self._buffered = deque()
            self._positions[records[0].partition] = self._page_end
        return records

    async def _fill_within(self, timeout: Duration | None) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(optional_seconds(timeout)):
                await self._fill()

    async def _fill(self) -> None:
        while not self._buffered:
            if self._failure is not None:
                raise self._failure
            if not self._tasks:
                self._spawn(self._discover())
            item = await self._pages.get()
            if isinstance(item, Exception):
                self._failure = item
                await self.close()
                continue
            partition, page = item
            self._buffered.extend(decode(record, partition) for record in page.records)
            self._page_end = page.next_offset
            if not page.records:
                self._positions[partition] = page.next_offset

    async def _commit(self, partition: int, offset: int) -> None:
        topic = partition_name(self._topic, partition)
        request = log_pb2.CommitOffsetRequest(group=self._group, topic=topic, offset=offset)
        # With the id, a topic that was deleted and made again gets no position of the old one.
        known = self._topic_ids.get(partition)
        metadata: Metadata = ((TOPIC_ID, known),) if known else ()
        answer = log_pb2.CommitOffsetResponse
        await self._nodes.call("LogService/CommitOffset", request, answer, metadata=metadata)
        self._committed[partition] = offset

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        async def report() -> None:
            try:
                await work
            except Exception as error:
                await self._pages.put(error)

        task = asyncio.create_task(report())
        task.add_done_callback(lambda _: work.close())
        self._tasks.append(task)

    async def _discover(self) -> None:
        followed, start = 0, self._start
        while True:
            count = await self._admin.partition_count(self._topic)
            for partition in range(followed, count):
                self._spawn(self._follow(partition, start))
            # All the records of a partition that is added later are new.
            followed, start = max(followed, count), Start()
            await asyncio.sleep(_DISCOVERY_INTERVAL_S)

    async def _follow(self, partition: int, start: Start) -> None:
        topic = partition_name(self._topic, partition)
        if self._group is not None:
            stored = await self._admin.position(self._group, topic)
            start = start if stored is None else Start(offset=stored)
        request = log_pb2.ReadRequest(
            topic=topic,
            tags=self._tags,
            offset=start.offset,
            timestamp_ms=start.timestamp_ms,
            last=start.last,
            max_bytes=_PAGE_BYTES,
        )
        attempts = Attempts(self._nodes)
        while True:
            node = self._nodes.current()
            pages, error = await self._stream(node, partition, request, min(attempts.timeout(), _SILENCE_S))
            if pages:
                # The timeout runs from the first failure, since waiting on a healthy stream is none.
                attempts = Attempts(self._nodes)
            await attempts.after(node, error)

    async def _stream(
        self, node: Node, partition: int, request: log_pb2.ReadRequest, first_wait_s: float
    ) -> tuple[int, Error]:
        """Passes pages on, and moves `request` past them. Returns their number, and what ended them."""
        follow: grpc.aio.UnaryStreamMultiCallable[bytes, bytes]
        follow = node.channel(Traffic.STREAMS).unary_stream("/raftlog.v1.LogService/Follow")
        # With "?", a stream on a missing topic ends once the topic exists, and the next stream has its id.
        metadata = (*self._nodes.metadata, (TOPIC_ID, self._topic_ids.get(partition, "?")))
        call = follow(request.SerializeToString(), metadata=metadata)
        pages, is_behind = 0, True
        try:
            async with node.wait(first_wait_s, Traffic.STREAMS):
                headers = await call.initial_metadata()
            self._nodes.check_cluster(node, headers)
            if topic_id := headers.get(TOPIC_ID):
                self._topic_ids.setdefault(partition, str(topic_id))
            while True:
                async with node.wait(_SILENCE_S, Traffic.STREAMS, silence_s=_QUIET_S) as wait:
                    wait.download_bytes, wait.is_download_under_way = MAX_VALUE_BYTES, is_behind
                    encoded = await call.read()
                if not isinstance(encoded, bytes):
                    return pages, Unanswered(f"{node.address}: the stream ended")
                page = log_pb2.ReadResponse.FromString(encoded)
                await self._pages.put((partition, page))
                request.offset = page.next_offset
                pages += 1
                is_behind = page.next_offset < page.end_offset
        except Error as error:
            return pages, error
        finally:
            call.cancel()
