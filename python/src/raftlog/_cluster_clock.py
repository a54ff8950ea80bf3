"""The leader's clock, as a client reckons it. Delays count on that one, so this host's may be wrong."""

import math
import time

import grpc

from ._errors import Unanswered
from ._node import Node
from ._nodes import Attempts, Nodes

_CLUSTER_TIME = "raftlog-cluster-time-ms"
# The leader's clock may be set meanwhile, or another node may lead.
_LIFETIME_S = 10
# A delay runs long by the time that asking took. After more than this, the clock is asked for once more.
_SLOW_READING_S = 0.05


class ClusterClock:
    def __init__(self, nodes: Nodes) -> None:
        self._nodes = nodes
        self._time_ms = 0
        # No later than the moment at which the clock showed that time, so that nothing is due early.
        self._asked_at = -math.inf

    async def ms_after(self, delay_ms: int) -> int:
        """What the clock will show that long from now."""
        start = time.monotonic()
        if start > self._asked_at + _LIFETIME_S:
            await self._ask()
            if time.monotonic() > self._asked_at + _SLOW_READING_S:
                await self._ask()
        return math.ceil(self._time_ms + (start - self._asked_at) * 1000) + delay_ms

    async def _ask(self) -> None:
        """A stream of no appends has the time in its headers.

        It stays open until they have come, since gRPC may drop the headers of a stream that has ended.
        """
        attempts = Attempts(self._nodes)

        async def attempt(node: Node) -> None:
            stream: grpc.aio.StreamStreamMultiCallable[bytes, bytes]
            stream = node.channel().stream_stream("/raftlog.v1.LogService/AppendStream")
            asked_at = time.monotonic()
            async with node.wait(attempts.timeout()):
                call = stream(metadata=(*self._nodes.metadata, (_CLUSTER_TIME, "?")))
                try:
                    headers = await call.initial_metadata()
                    await call.done_writing()
                    await call.read()
                finally:
                    call.cancel()
            if headers.get(_CLUSTER_TIME) is None:
                raise Unanswered(f"{node.address}: the stream ended without the cluster's time")
            self._nodes.check_cluster(node, headers)
            self._time_ms, self._asked_at = int(headers[_CLUSTER_TIME]), asked_at

        await self._nodes.repeat(attempt, attempts)
