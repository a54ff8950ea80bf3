"""Follows all of a topic's partitions, over two streams.

Partition 0 has a `Follow` of its own, since only that call can wait for a topic that does not exist yet. All
other partitions share one `FollowPartitions`.
"""

import asyncio
import contextlib
from collections import deque
from collections.abc import Coroutine, Sequence
from typing import Any, Self

from . import _v2
from ._admin import Admin
from ._durations import Duration, optional_seconds
from ._errors import Error
from ._node import Metadata
from ._nodes import TOPIC_ID, Nodes
from ._records import Position, Start, StoredRecord, decode, partition_name
from ._streams import Follow, Follower, FollowPartitions, Pages, Source
from ._tasks import call_for_each
from .v1 import log_pb2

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
        self._source = Source(topic, [tags] if isinstance(tags, str) else list(tags))
        self._tasks: list[asyncio.Task[None]] = []
        self._pages: asyncio.Queue[Pages | Exception] = asyncio.Queue(1)
        self._failure: Exception | None = None
        self._arrived: deque[tuple[int, log_pb2.ReadResponse]] = deque()
        self._buffered: deque[StoredRecord] = deque()
        self._page_end = 0
        # These two are by partition.
        self._positions: dict[int, int] = {}
        self._committed: dict[int, int] = {}
        # The partitions whose position may differ from the committed one.
        self._moved: set[int] = set()

    async def poll(self, timeout: Duration | None = None) -> list[StoredRecord]:
        """Waits for records, and returns those that have come together. After `timeout` seconds, none."""
        await self._fill_within(timeout)
        return self._take_all()

    async def commit(self) -> None:
        """Stores the group's position, just after the records that have been yielded."""
        self._required_group()
        await call_for_each(self._moved.copy(), self._commit)

    def positions(self) -> list[Position]:
        """What `commit` would store. Give them to `transact` to store them along with the results."""
        group = self._required_group()
        positions = self._positions.copy().items()
        return [Position(group, self._topic, offset, partition) for partition, offset in positions]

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

    def _required_group(self) -> str:
        if self._group is None:
            raise ValueError("only a consumer with a group has positions to commit")
        return self._group

    def _move(self, partition: int, offset: int) -> None:
        self._positions[partition] = offset
        self._moved.add(partition)

    def _take(self) -> StoredRecord:
        record = self._buffered.popleft()
        self._move(record.partition, record.offset + 1 if self._buffered else self._page_end)
        return record

    def _take_all(self) -> list[StoredRecord]:
        """The position moves last and in one step, so an interruption leaves it before all the records."""
        records = list(self._buffered)
        if records:
            self._buffered = deque()
            self._move(records[0].partition, self._page_end)
        return records

    async def _fill_within(self, timeout: Duration | None) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(optional_seconds(timeout)):
                await self._fill()

    async def _fill(self) -> None:
        while not self._buffered:
            if self._failure is not None:
                raise self._failure
            if self._arrived:
                partition, page = self._arrived.popleft()
                self._buffered.extend(decode(record, partition) for record in page.records)
                self._page_end = page.next_offset
            else:
                await self._receive()

    async def _receive(self) -> None:
        if not self._tasks:
            self._spawn(self._discover())
        pages = await self._pages.get()
        if isinstance(pages, Exception):
            self._failure = pages
            await self.close()
            return
        for partition, page in pages.items():
            if page.records:
                self._arrived.append((partition, page))
            else:
                self._move(partition, page.next_offset)

    async def _commit(self, partition: int) -> None:
        offset = self._positions[partition]
        if offset != self._committed.get(partition):
            topic = partition_name(self._topic, partition)
            request = log_pb2.CommitOffsetRequest(group=self._group, topic=topic, offset=offset)
            # With the id, a topic that was deleted and made again gets no position of the old one.
            known = self._source.topic_ids.get(partition)
            metadata: Metadata = () if known is None else ((TOPIC_ID, str(known)),)
            answer = log_pb2.CommitOffsetResponse
            await self._nodes.call("LogService/CommitOffset", request, answer, metadata=metadata)
            self._committed[partition] = offset
        # In this order, a record that another thread takes meanwhile is not missed.
        self._moved.discard(partition)
        if self._positions[partition] != offset:
            self._moved.add(partition)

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
        follower = Follower(self._nodes, self._source, self._pages.put)
        shared = FollowPartitions(self._source)
        start = self._start
        while True:
            found = range(len(self._source.starts), await self._admin.partition_count(self._topic))
            self._source.starts.update(dict.fromkeys(found, start))
            if self._group is not None:
                await call_for_each(found, self._load_position)
            if 0 in found:
                self._spawn(follower.run(Follow(self._source, partition=0)))
            if further := [partition for partition in found if partition > 0]:
                if not shared.partitions:
                    self._spawn(_v2.follow_together_or_each(follower, shared))
                shared.add(further)
            # All the records of a partition that is added later are new.
            start = Start()
            await asyncio.sleep(_DISCOVERY_INTERVAL_S)

    async def _load_position(self, partition: int) -> None:
        stored = await self._admin.position(self._required_group(), partition_name(self._topic, partition))
        if stored is not None:
            self._source.starts[partition] = Start(offset=stored)
            self._committed[partition] = stored
