"""The two calls that follow a topic: `Follow` for one partition, and `FollowPartitions` for many.

Offsets are the same on every node, so after any failure the next node is asked for the next offsets.
"""

from collections.abc import Awaitable, Callable
from typing import Protocol

import grpc

from ._errors import Error, Unanswered
from ._node import Metadata, Node, Traffic
from ._nodes import TOPIC_ID, Attempts, Nodes
from ._records import MAX_VALUE_BYTES, Start, partition_name
from .v1 import log_pb2

# An idle stream gets a message every two seconds, so this much silence means a dead stream, unless
# a page is on its way.
_SILENCE_S = 10
# After this much, the node is asked whether it is still there.
_QUIET_S = 1
# A message is of use only once it is whole, and on a thin link this takes five seconds.
_MESSAGE_BYTES = 256 << 10

# The pages that have come together, by partition.
Pages = dict[int, log_pb2.ReadResponse]


class Source:
    """What a consumer reads, and where its next stream begins in each partition."""

    def __init__(self, topic: str, tags: list[str]) -> None:
        self.topic = topic
        self.tags = tags
        self.starts: dict[int, Start] = {}
        self.topic_ids: dict[int, int] = {}
        """Each request has these, since a topic that is made again has other records at the same offsets."""


class Stream(Protocol):
    method: str
    is_outdated: bool
    """The open call no longer asks for all that is wanted."""

    def request(self) -> tuple[bytes, Metadata]: ...

    def note_headers(self, headers: grpc.aio.Metadata) -> None: ...

    def parse(self, message: bytes) -> Pages: ...


class Follow:
    """Follows one partition, and waits for it if it does not exist yet."""

    method = "Follow"
    is_outdated = False

    def __init__(self, source: Source, partition: int) -> None:
        self._source = source
        self._partition = partition

    def request(self) -> tuple[bytes, Metadata]:
        start = self._source.starts[self._partition]
        request = log_pb2.ReadRequest(
            topic=partition_name(self._source.topic, self._partition),
            tags=self._source.tags,
            offset=start.offset,
            timestamp_ms=start.timestamp_ms,
            last=start.last,
            max_bytes=_MESSAGE_BYTES,
        )
        # With "?", a stream on a missing topic ends once the topic exists, and the next stream has its id.
        topic_id = self._source.topic_ids.get(self._partition, "?")
        return request.SerializeToString(), ((TOPIC_ID, str(topic_id)),)

    def note_headers(self, headers: grpc.aio.Metadata) -> None:
        if topic_id := headers.get(TOPIC_ID):
            self._source.topic_ids.setdefault(self._partition, int(topic_id))

    def parse(self, message: bytes) -> Pages:
        return {self._partition: log_pb2.ReadResponse.FromString(message)}


class FollowPartitions:
    """Follows any number of partitions that exist."""

    method = "FollowPartitions"

    def __init__(self, source: Source) -> None:
        self._source = source
        self.partitions: list[int] = []
        self.is_outdated = False

    def add(self, partitions: list[int]) -> None:
        """They join in after the next message."""
        self.partitions += partitions
        self.is_outdated = True

    def request(self) -> tuple[bytes, Metadata]:
        self.is_outdated = False
        request = log_pb2.FollowPartitionsRequest(
            topic=self._source.topic, tags=self._source.tags, max_bytes=_MESSAGE_BYTES
        )
        for partition in self.partitions:
            start = self._source.starts[partition]
            request.partitions.add(
                partition=partition,
                offset=start.offset,
                timestamp_ms=start.timestamp_ms,
                last=start.last,
                topic_id=self._source.topic_ids.get(partition),
            )
        return request.SerializeToString(), ()

    def note_headers(self, headers: grpc.aio.Metadata) -> None:
        """The ids come with the pages."""

    def parse(self, message: bytes) -> Pages:
        pages = log_pb2.FollowPartitionsResponse.FromString(message).pages
        self._source.topic_ids.update((page.partition, page.topic_id) for page in pages)
        return {page.partition: page.page for page in pages}


class Follower:
    """Keeps a consumer's streams going through failures, and passes their pages to `deliver`."""

    def __init__(self, nodes: Nodes, source: Source, deliver: Callable[[Pages], Awaitable[None]]) -> None:
        self._nodes = nodes
        self.source = source
        self._deliver = deliver

    async def run(self, stream: Stream) -> None:
        """It ends only with an error."""
        attempts = Attempts(self._nodes)
        while True:
            node = self._nodes.current()
            messages, error = await self._call(node, stream, min(attempts.timeout(), _SILENCE_S))
            if messages:
                # The timeout runs from the first failure, since waiting on a healthy stream is none.
                attempts = Attempts(self._nodes)
            if error is not None:
                await attempts.after(node, error)

    async def _call(self, node: Node, stream: Stream, first_wait_s: float) -> tuple[int, Error | None]:
        """Returns the number of messages, and the error that ended them, if one did."""
        follow: grpc.aio.UnaryStreamMultiCallable[bytes, bytes]
        follow = node.channel(Traffic.STREAMS).unary_stream(f"/raftlog.v1.LogService/{stream.method}")
        request, metadata = stream.request()
        call = follow(request, metadata=self._nodes.metadata + metadata)
        messages, is_behind = 0, True
        try:
            async with node.wait(first_wait_s, Traffic.STREAMS):
                headers = await call.initial_metadata()
            self._nodes.check_cluster(node, headers)
            stream.note_headers(headers)
            while not (messages and stream.is_outdated):
                async with node.wait(_SILENCE_S, Traffic.STREAMS, silence_s=_QUIET_S) as wait:
                    wait.download_bytes, wait.is_download_under_way = MAX_VALUE_BYTES, is_behind
                    message = await call.read()
                if not isinstance(message, bytes):
                    return messages, Unanswered(f"{node.address}: the stream ended")
                pages = stream.parse(message)
                await self._deliver(pages)
                for partition, page in pages.items():
                    self.source.starts[partition] = Start(offset=page.next_offset)
                messages += 1
                is_behind = any(page.next_offset < page.end_offset for page in pages.values())
            return messages, None
        except Error as error:
            return messages, error
        finally:
            call.cancel()
