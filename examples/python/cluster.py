"""Connections to the nodes, and the retry rule that the producer and the consumer share."""

import os
import random
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import grpc

from raftlog.v1.log_pb2_grpc import LogServiceStub

T = TypeVar("T")

PATIENCE_SECONDS = 60
OPTIONS = [
    ("grpc.max_receive_message_length", 16 << 20),
    # Only an unanswered ping gives a frozen node away.
    ("grpc.keepalive_time_ms", 5000),
    ("grpc.keepalive_timeout_ms", 3000),
    ("grpc.http2.max_pings_without_data", 0),
]
# Another node, or the same one later, may succeed.
TRANSIENT = {
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.DEADLINE_EXCEEDED,
    grpc.StatusCode.RESOURCE_EXHAUSTED,
    grpc.StatusCode.DATA_LOSS,
    grpc.StatusCode.INTERNAL,
}


def connect(address: str) -> LogServiceStub:
    if ca := os.environ.get("RAFTLOG_CA"):
        tls = grpc.ssl_channel_credentials(Path(ca).read_bytes())
        return LogServiceStub(grpc.secure_channel(address, tls, OPTIONS))
    return LogServiceStub(grpc.insecure_channel(address, OPTIONS))


class Cluster:
    def __init__(self) -> None:
        default = "127.0.0.1:7400,127.0.0.1:7401,127.0.0.1:7402"
        self.nodes = [connect(it) for it in os.environ.get("RAFTLOG_ENDPOINTS", default).split(",")]
        path = os.environ.get("RAFTLOG_TOKEN_FILE")
        token = Path(path).read_text() if path else os.environ.get("RAFTLOG_TOKEN")
        self.metadata = (("authorization", f"Bearer {token.strip()}"),) if token else ()

    def retry(self, call: Callable[[LogServiceStub], T]) -> T:
        """Makes a call that is safe to repeat, on one node after another."""
        deadline, pause = time.monotonic() + PATIENCE_SECONDS, 0.01
        while True:
            try:
                return call(self.nodes[0])
            except grpc.RpcError as error:
                if error.code() not in TRANSIENT or time.monotonic() > deadline:
                    raise
            self.nodes.append(self.nodes.pop(0))
            time.sleep(pause * random.uniform(0.5, 1))
            pause = min(pause * 2, 1)
