"""The client for asyncio. Records, errors and the other plain types are in `raftlog`."""

from ._client import Client
from ._consumer import Consumer
from ._producer import Producer
from ._worker import Worker

__all__ = ["Client", "Consumer", "Producer", "Worker"]
