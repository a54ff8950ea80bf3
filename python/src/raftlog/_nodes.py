"""The connections to a cluster's nodes, and the rule by which a call moves from one to the next."""

import asyncio
import os
import random
import time
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

import grpc
from google.protobuf.message import Message

from ._errors import Error, Outcome, error_of, is_transient

Answer = TypeVar("Answer", bound=Message)
Metadata = tuple[tuple[str, str], ...]

# The header that ties a call to one topic of its name.
TOPIC_ID = "raftlog-topic-id"

_DEFAULT_ENDPOINTS = "127.0.0.1:7400,127.0.0.1:7401,127.0.0.1:7402"
_CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", 16 << 20),
    # Only an unanswered ping gives a frozen node away.
    ("grpc.keepalive_time_ms", 5000),
    ("grpc.keepalive_timeout_ms", 3000),
    ("grpc.http2.max_pings_without_data", 0),
    # By default, gRPC may ignore a restarted node for two minutes.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
]
_FIRST_PAUSE_S = 0.005
_LONGEST_PAUSE_S = 0.5


class Node:
    def __init__(self, address: str, tls: grpc.ChannelCredentials | None) -> None:
        self.address = address.removeprefix("http://").removeprefix("https://").rstrip("/")
        host, _, port = self.address.rpartition(":")
        if not host or not port.isdecimal():
            raise ValueError(f"{address!r} is not an address: write HOST:PORT")
        if tls is None:
            self.channel = grpc.aio.insecure_channel(self.address, _CHANNEL_OPTIONS)
        else:
            self.channel = grpc.aio.secure_channel(self.address, tls, _CHANNEL_OPTIONS)


class Attempts:
    """The attempts at one request: jittered back-off within the client's timeout."""

    def __init__(self, nodes: "Nodes") -> None:
        self._nodes = nodes
        self._deadline = time.monotonic() + nodes.timeout
        self._pause_s = _FIRST_PAUSE_S
        self._cause: Error | None = None
        self.failures = 0
        self.has_lost_an_answer = False

    def timeout(self) -> float:
        """The first attempts are cut short, so that a frozen node cannot use up the whole time."""
        left = self._deadline - time.monotonic()
        is_early = self.failures < len(self._nodes) - 1
        return min(left, self._nodes.timeout / (2 * len(self._nodes))) if is_early else left

    async def after(self, node: Node, error: Error) -> None:
        """Waits until it is time for the next attempt, or raises the error to give up with."""
        outcome = Outcome.UNKNOWN if self.has_lost_an_answer else error.outcome
        if not is_transient(error):
            raise Error(str(error), error.reason, outcome, error.details) from None
        self.failures += 1
        self.has_lost_an_answer = outcome is Outcome.UNKNOWN
        self._nodes.leave(node)
        # A node's own word says more than a refused connection.
        if self._cause is None or error.reason or not self._cause.reason:
            self._cause = error
        await asyncio.sleep(self._pause_s * random.uniform(0.5, 1))
        self._pause_s = min(2 * self._pause_s, _LONGEST_PAUSE_S)
        if time.monotonic() >= self._deadline:
            message = f"gave up after {self._nodes.timeout:g} s: {self._cause}"
            raise Error(message, self._cause.reason, outcome, self._cause.details) from None


class Nodes:
    def __init__(
        self,
        endpoints: str | Sequence[str] | None,
        ca: str | os.PathLike[str] | None,
        token: str | None,
        timeout: float,
    ) -> None:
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
        self._nodes = deque(Node(address, tls) for address in addresses)
        self._cluster_id: str | bytes | None = None
        self._is_closed = False

    def __len__(self) -> int:
        return len(self._nodes)

    def current(self) -> Node:
        if self._is_closed:
            raise Error("this client is closed")
        return self._nodes[0]

    def leave(self, node: Node) -> None:
        """Moves on from a node that has failed, unless another call has done so already."""
        if node is self._nodes[0]:
            self._nodes.rotate(-1)

    def prefer(self, leader: str) -> None:
        """Goes to the leader from now on, once there is a connection to it. That saves a hop."""
        for place, node in enumerate(self._nodes):
            if place and node.address == leader:
                if node.channel.get_state(try_to_connect=True) is grpc.ChannelConnectivity.READY:
                    self._nodes.rotate(-place)
                return

    def check_cluster(self, node: Node, headers: grpc.aio.Metadata) -> None:
        cluster_id = headers.get("raftlog-cluster-id")
        self._cluster_id = self._cluster_id or cluster_id
        if cluster_id and cluster_id != self._cluster_id:
            raise Error(f"{node.address} belongs to another cluster than the one this client has used")

    async def call(
        self,
        method: str,
        request: Message,
        answer: type[Answer],
        *,
        attempts: Attempts | None = None,
        wait_s: float = 0,
        metadata: Metadata = (),
    ) -> Answer:
        """Makes a call that is safe to repeat. The node may take `wait_s` longer than usual."""
        attempts = attempts or Attempts(self)
        encoded = request.SerializeToString()
        while True:
            node = self.current()
            send: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes]
            send = node.channel.unary_unary(f"/raftlog.v1.{method}")
            call = send(encoded, timeout=attempts.timeout() + wait_s, metadata=self.metadata + metadata)
            try:
                reply = await call
            except grpc.aio.AioRpcError as failure:
                await attempts.after(node, error_of(node.address, failure))
            else:
                self.check_cluster(node, await call.initial_metadata())
                return answer.FromString(reply)

    async def close(self) -> None:
        self._is_closed = True
        await asyncio.gather(*(node.channel.close(None) for node in self._nodes))
