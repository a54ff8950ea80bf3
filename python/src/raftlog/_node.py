"""The connection to one node, and the decision that an answer from it is not coming.

gRPC hands over only whole messages, so a slow transfer cannot be watched. What is known is whether the
connection stands: its pings end it within seconds once no byte arrives. So a call that may be moving
many bytes outlasts its deadline while the connection stands, by their time on the slowest supported link.

A frozen leader is left sooner than that. The other nodes know as soon as they have elected a successor,
so a node that falls silent is asked who leads, and so are the others. It is left if it does not answer,
while another node names a leader that it has never named.
"""

import asyncio
import time
from collections.abc import Sequence
from enum import Enum, auto
from types import TracebackType
from typing import Self

import grpc

from . import _process
from ._errors import Unanswered, error_of
from .v1.cluster_pb2 import FindLeaderRequest, FindLeaderResponse

Metadata = tuple[tuple[str, str], ...]

MAX_MESSAGE_BYTES = 16 << 20
# The payload that a link of 0.5 Mbit/s carries, with a margin.
_SLOWEST_BYTES_PER_S = 50_000
# A node keeps no more than this waiting for its readers.
_MAX_DOWNLOAD_BYTES = 64 << 20
_TICK_S = 0.1
# Nobody is asked about an answer that is less late than this. It is also the pause between calls.
_OVERDUE_S = 0.2
# A silent node's head start on the others, and its last chance once they have answered.
_GRACE_S = 0.1


class Traffic(Enum):
    """Each has a connection of its own, so that it never queues behind the others' bytes."""

    CALLS = auto()
    STREAMS = auto()
    PROBES = auto()


def transfer_time(size: int) -> float:
    """How long so many bytes may take on the slowest supported link."""
    return size / _SLOWEST_BYTES_PER_S


def _channel_options(timeout_s: float) -> list[tuple[str, int]]:
    return [
        ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
        # `https_proxy` is for the web, and gRPC would obey it even for loopback.
        ("grpc.enable_http_proxy", 0),
        # A connection carries only so many calls, so each client has its own.
        ("grpc.use_local_subchannel_pool", 1),
        # Any byte that arrives counts as the answer to such a ping.
        ("grpc.keepalive_time_ms", 1000),
        ("grpc.keepalive_timeout_ms", round(1000 * min(max(timeout_s / 3, 3), 10))),
        ("grpc.keepalive_permit_without_calls", 1),
        ("grpc.http2.max_pings_without_data", 0),
        # The ping's own answer may wait behind minutes of data.
        ("grpc.http2.ping_timeout_ms", 24 * 3600 * 1000),
        # By default, gRPC may ignore a restarted node for two minutes.
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 1000),
    ]


class Node:
    def __init__(
        self, address: str, tls: grpc.ChannelCredentials | None, metadata: Metadata, timeout_s: float
    ) -> None:
        self.address = address.removeprefix("http://").removeprefix("https://").rstrip("/")
        host, _, port = self.address.rpartition(":")
        if not host or not port.isdecimal():
            raise ValueError(f"{address!r} is not an address: write HOST:PORT")
        self.others: Sequence[Node] = ()
        self._tls = tls
        self._metadata = metadata
        self._timeout_s = timeout_s
        self._channels: dict[Traffic, grpc.aio.Channel] = {}
        self._waits: set[Wait] = set()
        self._ticker: asyncio.TimerHandle | None = None
        self._heard_at = 0.0
        # The leader's address when this node last named it.
        self._leader: str | None = None
        self._probe: asyncio.Task[None] | None = None
        self._inquiry: asyncio.Task[None] | None = None

    def channel(self, traffic: Traffic = Traffic.CALLS) -> grpc.aio.Channel:
        """It is made on first use, so a client that has made no call survives a fork."""
        if traffic not in self._channels:
            _process.claim()
            options = _channel_options(self._timeout_s)
            with _process.without_fork_handlers():
                if self._tls is None:
                    self._channels[traffic] = grpc.aio.insecure_channel(self.address, options)
                else:
                    self._channels[traffic] = grpc.aio.secure_channel(self.address, self._tls, options)
        return self._channels[traffic]

    def is_connected(self, traffic: Traffic = Traffic.CALLS, *, try_to_connect: bool = False) -> bool:
        return self.channel(traffic).get_state(try_to_connect) is grpc.ChannelConnectivity.READY

    def wait(
        self,
        timeout_s: float,
        traffic: Traffic = Traffic.CALLS,
        *,
        silence_s: float = 0,
        upload_bytes: int = 0,
    ) -> "Wait":
        """`silence_s` is how long the call may keep a healthy node from answering."""
        return Wait(self, timeout_s, traffic, silence_s, upload_bytes)

    async def close(self) -> None:
        tasks = [task for task in (self._probe, self._inquiry) if task]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await asyncio.gather(*(channel.close(None) for channel in self._channels.values()))

    def _add(self, wait: "Wait") -> None:
        if self._probe is None:
            # It connects before a thin link is full.
            self._start_probe()
        self._waits.add(wait)
        if self._ticker is None:
            self._ticker = asyncio.get_running_loop().call_later(_TICK_S, self._tick)

    def _note_life(self) -> None:
        self._heard_at = time.monotonic()
        if self._inquiry is not None:
            self._inquiry.cancel()
            self._inquiry = None

    def _tick(self) -> None:
        self._ticker = None
        if not self._waits:
            return
        self._ticker = asyncio.get_running_loop().call_later(_TICK_S, self._tick)
        now = time.monotonic()
        upload_bytes = sum(wait.upload_bytes for wait in self._waits)
        download_bytes = min(sum(wait.download_bytes for wait in self._waits), _MAX_DOWNLOAD_BYTES)
        is_link_busy = any(wait.is_download_under_way for wait in self._waits)
        is_overdue = False
        for wait in self._waits:
            # All calls share the link.
            shared_bytes = upload_bytes + (download_bytes if wait.download_bytes or is_link_busy else 0)
            wait.allowance_s = max(wait.allowance_s, transfer_time(shared_bytes))
            is_late = now >= wait.deadline
            if is_late and not (now < wait.deadline + wait.allowance_s and self.is_connected(wait.traffic)):
                wait.expire()
            is_overdue |= now > max(wait.began, self._heard_at) + wait.silence_s + _OVERDUE_S
        if is_overdue:
            self._start_probe()
            if self.others and (self._inquiry is None or self._inquiry.done()):
                self._inquiry = asyncio.create_task(self._leave_once_replaced())

    def _start_probe(self) -> None:
        if self._probe is None or self._probe.done():
            self._probe = asyncio.create_task(self._ask_who_leads())

    async def _ask_who_leads(self) -> None:
        try:
            self._leader = await self._find_leader(other_than="")
        except grpc.aio.AioRpcError as failure:
            if isinstance(error_of(self.address, failure), Unanswered):
                return
        self._note_life()

    async def _leave_once_replaced(self) -> None:
        """Any sign of life cancels it."""
        await asyncio.sleep(_GRACE_S)
        leader: str | None = await self._successor_to(self._leader or "")
        while leader == self.address:
            leader = await self._successor_to(self.address)
        if leader is not None:
            await asyncio.sleep(_GRACE_S)
            for wait in self._waits:
                wait.expire()

    async def _successor_to(self, leader: str) -> str | None:
        """All are asked at once, since more than one may be down. `None` once no call is waiting."""

        async def ask(other: Node) -> str | None:
            while self._waits:
                try:
                    return await other._find_leader(other_than=leader)
                except grpc.aio.AioRpcError:
                    await asyncio.sleep(_OVERDUE_S)
            return None

        asked = [asyncio.create_task(ask(other)) for other in self.others]
        try:
            answered, _ = await asyncio.wait(asked, return_when=asyncio.FIRST_COMPLETED)
            return answered.pop().result()
        finally:
            for task in asked:
                task.cancel()

    async def _find_leader(self, other_than: str) -> str:
        find: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes]
        find = self.channel(Traffic.PROBES).unary_unary("/raftlog.v1.ClusterService/FindLeader")
        request = FindLeaderRequest(other_than=other_than).SerializeToString()
        return FindLeaderResponse.FromString(await find(request, metadata=self._metadata)).leader


class Wait:
    """Surrounds the wait for one message from a node, and raises `Error` if that fails or is not coming."""

    def __init__(
        self, node: Node, timeout_s: float, traffic: Traffic, silence_s: float, upload_bytes: int
    ) -> None:
        self.traffic = traffic
        self.began = time.monotonic()
        self.deadline = self.began + timeout_s + silence_s
        self.silence_s = silence_s
        self.upload_bytes = upload_bytes
        self.download_bytes = 0
        """Set it once an answer of up to this size may be on its way."""
        self.is_download_under_way = False
        """It is known to be, so the answers to other calls may have to queue behind it."""
        self.allowance_s = 0.0
        self._node = node
        self._timeout = asyncio.timeout(None)

    def expire(self) -> None:
        if self._timeout.when() is None:
            self._timeout.reschedule(0)

    async def __aenter__(self) -> Self:
        await self._timeout.__aenter__()
        self._node._add(self)
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        node = self._node
        node._waits.discard(self)
        try:
            await self._timeout.__aexit__(kind, error, traceback)
        except TimeoutError:
            raise Unanswered(f"{node.address}: no answer in time") from None
        if error is None:
            node._note_life()
        elif isinstance(error, grpc.aio.AioRpcError):
            raise error_of(node.address, error) from None
        elif isinstance(error, asyncio.CancelledError) and not is_being_cancelled():
            # That is how gRPC ends the calls of a channel that is closed.
            raise Unanswered(f"{node.address}: the call was cut off") from None


def is_being_cancelled() -> bool:
    task = asyncio.current_task()
    return task is not None and task.cancelling() > 0


def forget_cancellation() -> None:
    while (task := asyncio.current_task()) and task.cancelling():
        task.uncancel()
