"""The Python client of raftlog. These classes block; `raftlog.aio` has the same ones for asyncio."""

from ._blocking import Client, Consumer, Producer, Worker
from ._errors import Error, Outcome, Reason, Timings
from ._outbox import Receipt
from ._records import Appended, Batch, Position, Record, Start, StoredRecord, partition_for_key
from ._worker import Job, Reject, Retry

__version__ = "0.1.0"

__all__ = [
    "Appended",
    "Batch",
    "Client",
    "Consumer",
    "Error",
    "Job",
    "Outcome",
    "Position",
    "Producer",
    "Reason",
    "Receipt",
    "Record",
    "Reject",
    "Retry",
    "Start",
    "StoredRecord",
    "Timings",
    "Worker",
    "partition_for_key",
]
