"""A cluster's nodes, and the rule by which a call moves from one to the next."""

import asyncio
import os
import random
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import TypeVar

import grpc
from google.protobuf.message import Message

from . import _process
from ._errors import Error, NodeTooOld, Outcome, Reason, Unanswered, is_node_local, is_transient
from ._node import MAX_MESSAGE_BYTES, Metadata, Node, forget_cancellation, transfer_time

Answer = TypeVar("Answer", bound=Message)
T = TypeVar("T")

# The header that ties a call to one topic of its name.
TOPIC_ID = "raftlog-topic-id"

_DEFAULT_ENDPOINTS = "127.0.0.1:7400,127.0.0.1:7401,127.0.0.1:7402"
_FIRST_PAUSE_S = 0.005
_LONGEST_PAUSE_S = 0.5


class Attempts:
    """The attempts at one request: jittered back-off within the client's timeout."""

    def __init__(self, nodes: "Nodes", timeout_s: float | None = None, *, is_shielded: bool = False) -> None:
        self.is_shielded = is_shielded
        """It goes on if its task is cancelled, as `asyncio.run` cancels all tasks when it ends."""
        self._nodes = nodes
        self._timeout_s = nodes.timeout if timeout_s is None else timeout_s
        self._deadline = time.monotonic() + self._timeout_s
        self._pause_s = _FIRST_PAUSE_S
        self._cause: Error | None = None
        self._other_copies = len(nodes) - 1
        # The time that the request has been given for its way to a quorum, which the deadline includes.
        self._replication_s: float | None = None
        self.request_bytes = 0
        self.failures = 0
        self.has_lost_an_answer = False

    def timeout(self) -> float:
        """The first attempts are cut short, so that a frozen node cannot use up the whole time."""
        left = self._deadline - time.monotonic()
        is_early = self.failures < len(self._nodes) - 1
        return min(left, self._timeout_s / (2 * len(self._nodes))) if is_early else left

    async def after(self, node: Node, error: Error) -> None:
        """Waits until it is time for the next attempt, or raises the error to give up with."""
        outcome = Outcome.UNKNOWN if self.has_lost_an_answer else error.outcome
        if is_node_local(error) and self._other_copies > 0:
            self._other_copies -= 1
        elif not is_transient(error):
            kind = NodeTooOld if isinstance(error, NodeTooOld) else Error
            raise kind(str(error), error.reason, outcome, error.details) from None
        self.failures += 1
        self.has_lost_an_answer = outcome is Outcome.UNKNOWN
        self._nodes.leave(node)
        self._allow_for_replication(error)
        # A node's own word says more than a refused connection.
        if self._cause is None or error.reason or not self._cause.reason:
            self._cause = error
        await asyncio.sleep(min(self._pause_s * random.uniform(0.5, 1), self._deadline - time.monotonic()))
        self._pause_s = min(2 * self._pause_s, _LONGEST_PAUSE_S)
        if time.monotonic() >= self._deadline:
            message = f"gave up after {self._timeout_s:g} s: {self._cause}"
            raise Error(message, self._cause.reason, outcome, self._cause.details) from None

    def _allow_for_replication(self, error: Error) -> None:
        """A batch gets more time only while a leader with a quorum is sending it to its followers."""
        if (error.reason, error.outcome) != (Reason.QUORUM_TIMEOUT, Outcome.UNKNOWN):
            self._deadline -= self._replication_s or 0
            self._replication_s = None
        elif self._replication_s is None:
            # Its way to the leader may have used the whole timeout.
            overrun_s = max(time.monotonic() - self._deadline, 0)
            self._replication_s = overrun_s + transfer_time(self.request_bytes)
            self._deadline += self._replication_s


class Nodes:
    def __init__(
        self,
        endpoints: str | Sequence[str] | None,
        ca: str | os.PathLike[str] | None,
        token: str | None,
        timeout: float,
    ) -> None:
        _process.check()
        _process.check_threads()
        if endpoints is None:
            endpoints = os.environ.get("RAFTLOG_ENDPOINTS", _DEFAULT_ENDPOINTS)
        listed = endpoints.split(",") if isinstance(endpoints, str) else endpoints
        addresses = [address.strip() for address in listed]
        if not addresses:
            raise ValueError("give the address of at least one node")
        tls = None
        if ca := ca or os.environ.get("RAFTLOG_CA"):
            tls = grpc.ssl_channel_credentials(Path(ca).read_bytes())
        elif any(address.startswith("https://") for address in addresses):
            tls = grpc.ssl_channel_credentials()
        if token is None:
            path = os.environ.get("RAFTLOG_TOKEN_FILE")
            token = Path(path).read_text() if path else os.environ.get("RAFTLOG_TOKEN")
        self.metadata: Metadata = (("authorization", f"Bearer {token.strip()}"),) if token else ()
        self.timeout = timeout
        # The node in use comes first.
        self._nodes = deque(Node(address, tls, self.metadata, timeout) for address in addresses)
        for node in self._nodes:
            node.others = [other for other in self._nodes if other is not node]
        self._cluster_id: str | bytes | None = None
        self.is_used = False
        self.is_closed = False

    def __len__(self) -> int:
        return len(self._nodes)

    def check_open(self) -> None:
        if self.is_closed:
            raise Error("this client is closed", outcome=Outcome.NOT_WRITTEN)

    def current(self) -> Node:
        _process.check()
        self.check_open()
        self.is_used = True
        return self._nodes[0]

    def leave(self, node: Node) -> None:
        """Moves on from a node that has failed, unless another call has done so already."""
        if node is self._nodes[0]:
            self._nodes.rotate(-1)

    def prefer(self, leader: str) -> None:
        """Goes to the leader from now on, once there is a connection to it. That saves a hop."""
        for place, node in enumerate(self._nodes):
            if place and node.address == leader:
                if node.is_connected(try_to_connect=True):
                    self._nodes.rotate(-place)
                return

    def check_cluster(self, node: Node, headers: grpc.aio.Metadata) -> None:
        cluster_id = headers.get("raftlog-cluster-id")
        self._cluster_id = self._cluster_id or cluster_id
        if cluster_id and cluster_id != self._cluster_id:
            raise Error(f"{node.address} belongs to another cluster than the one this client has used")

    async def repeat(self, attempt: Callable[[Node], Awaitable[T]], attempts: Attempts) -> T:
        """Tries one node after another."""
        node = self.current()
        while True:
            try:
                try:
                    return await attempt(node)
                except Error as error:
                    await attempts.after(node, error)
            except asyncio.CancelledError:
                if not attempts.is_shielded:
                    raise
                forget_cancellation()
                attempts.failures += 1
                attempts.has_lost_an_answer = True
            if self.is_closed:
                raise Error("this client was closed while a call was on its way")
            node = self.current()

    async def call(
        self,
        method: str,
        request: Message,
        answer: type[Answer],
        *,
        attempts: Attempts | None = None,
        metadata: Metadata = (),
        first_metadata: Metadata = (),
    ) -> Answer:
        """Makes a call that is safe to repeat. Only its first attempt has `first_metadata`."""
        tries = attempts or Attempts(self)
        encoded = request.SerializeToString()
        tries.request_bytes = len(encoded)

        async def attempt(node: Node) -> Answer:
            send: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes]
            send = node.channel().unary_unary(f"/raftlog.v1.{method}")
            headers = self.metadata + metadata + (() if tries.failures else first_metadata)
            async with node.wait(tries.timeout(), upload_bytes=len(encoded)):
                call = send(encoded, metadata=headers)
                reply = await call
            self.check_cluster(node, await call.initial_metadata())
            return answer.FromString(reply)

        return await self.repeat(attempt, tries)

    async def call_for_page(
        self,
        method: str,
        request: Message,
        answer: type[Answer],
        *,
        attempts: Attempts | None = None,
        wait_s: float = 0,
    ) -> Answer:
        """The same for an answer that may be large, and that the node may hold back for `wait_s`."""
        tries = attempts or Attempts(self)
        encoded = request.SerializeToString()

        async def attempt(node: Node) -> Answer:
            # As a stream, the call shows its headers first, and so that the answer is on its way.
            send: grpc.aio.UnaryStreamMultiCallable[bytes, bytes]
            send = node.channel().unary_stream(f"/raftlog.v1.{method}")
            async with node.wait(tries.timeout(), silence_s=wait_s) as wait:
                call = send(encoded, metadata=self.metadata)
                try:
                    headers = await call.initial_metadata()
                    wait.download_bytes, wait.is_download_under_way = MAX_MESSAGE_BYTES, True
                    reply = await call.read()
                    await call.code()
                finally:
                    call.cancel()
            if not isinstance(reply, bytes):
                raise Unanswered(f"{node.address}: the answer was empty")
            self.check_cluster(node, headers)
            return answer.FromString(reply)

        return await self.repeat(attempt, tries)

    async def close(self) -> None:
        self.is_closed = True
        await asyncio.gather(*(node.close() for node in self._nodes))
