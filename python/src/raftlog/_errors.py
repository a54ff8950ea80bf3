"""Why a call failed, whether it wrote anything, and where its time went."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from enum import StrEnum

import grpc
from google.rpc.error_details_pb2 import ErrorInfo
from google.rpc.status_pb2 import Status


class Reason(StrEnum):
    """What `Error.reason` is compared with. A later release of the nodes may have more reasons."""

    INVALID_REQUEST = "INVALID_REQUEST"
    TOO_LARGE = "TOO_LARGE"
    TOPIC_NOT_FOUND = "TOPIC_NOT_FOUND"
    OFFSET_OUT_OF_RANGE = "OFFSET_OUT_OF_RANGE"
    OFFSET_MISMATCH = "OFFSET_MISMATCH"
    SEQUENCE_MISMATCH = "SEQUENCE_MISMATCH"
    SEQUENCE_TOO_OLD = "SEQUENCE_TOO_OLD"
    LIMIT_REACHED = "LIMIT_REACHED"
    OVERLOADED = "OVERLOADED"
    DISK_FULL = "DISK_FULL"
    NO_LEADER = "NO_LEADER"
    LEADER_CHANGED = "LEADER_CHANGED"
    STORAGE_FAILED = "STORAGE_FAILED"
    PAGE_CACHE_TIMEOUT = "PAGE_CACHE_TIMEOUT"
    FLUSH_TIMEOUT = "FLUSH_TIMEOUT"
    QUORUM_TIMEOUT = "QUORUM_TIMEOUT"
    APPLY_TIMEOUT = "APPLY_TIMEOUT"
    DATA_DAMAGED = "DATA_DAMAGED"
    UNAUTHENTICATED = "UNAUTHENTICATED"
    PERMISSION_DENIED = "PERMISSION_DENIED"
    MEMBER_NOT_FOUND = "MEMBER_NOT_FOUND"
    CHANGE_REFUSED = "CHANGE_REFUSED"
    UPGRADE_REQUIRED = "UPGRADE_REQUIRED"
    TOPIC_EXISTS = "TOPIC_EXISTS"
    TOPIC_CHANGED = "TOPIC_CHANGED"
    GROUP_NOT_FOUND = "GROUP_NOT_FOUND"
    LEASE_LOST = "LEASE_LOST"
    SUBSCRIPTION_NOT_FOUND = "SUBSCRIPTION_NOT_FOUND"


class Outcome(StrEnum):
    NOT_WRITTEN = "not_written"
    UNKNOWN = "unknown"


@dataclass(frozen=True, slots=True)
class Timings:
    """Where an append spent its time on the leader, in microseconds. The stages add up to the whole."""

    queue_us: int = 0
    page_cache_us: int = 0
    flush_us: int = 0
    quorum_us: int = 0
    apply_us: int = 0


class Error(Exception):
    """A call that the cluster refused, or that no node answered within the client's timeout."""

    def __init__(
        self,
        message: str,
        reason: str | None = None,
        outcome: Outcome = Outcome.UNKNOWN,
        details: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.reason = reason
        """One of `Reason`, or None if no node gave one."""
        self.outcome = outcome
        """For a write, over all of its attempts. `UNKNOWN` means that the write may still commit."""
        self.details = dict(details or {})
        """What else the node said, such as `end_offset` or `lagging`."""

    @property
    def timings(self) -> Timings | None:
        """The time that each stage had taken when an append timed out."""
        stages = {it.name: int(self.details[it.name]) for it in fields(Timings) if it.name in self.details}
        return Timings(**stages) if stages else None


_TRANSIENT_REASONS = {
    Reason.OVERLOADED,
    Reason.DISK_FULL,
    Reason.NO_LEADER,
    Reason.LEADER_CHANGED,
    Reason.STORAGE_FAILED,
    Reason.PAGE_CACHE_TIMEOUT,
    Reason.FLUSH_TIMEOUT,
    Reason.QUORUM_TIMEOUT,
    Reason.APPLY_TIMEOUT,
}
_TRANSIENT_CODES = {
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.UNKNOWN,
    grpc.StatusCode.CANCELLED,
    grpc.StatusCode.INTERNAL,
    grpc.StatusCode.DEADLINE_EXCEEDED,
}


class Unanswered(Error):
    """The connection broke, or the node was silent."""


class NodeTooOld(Error):
    """The node runs a release from before the call was added."""


def is_node_local(error: Error) -> bool:
    """Whether the fault may be one node's alone, so that each other node is worth one try."""
    return isinstance(error, NodeTooOld) or error.reason == Reason.DATA_DAMAGED


def is_transient(error: Error) -> bool:
    """Whether another node, or the same node later, may succeed."""
    return isinstance(error, Unanswered) or error.reason in _TRANSIENT_REASONS


def error_of(address: str, failure: grpc.aio.AioRpcError) -> Error:
    encoded = dict(tuple(failure.trailing_metadata() or ())).get("grpc-status-details-bin")
    for detail in Status.FromString(encoded).details if isinstance(encoded, bytes) else ():
        info = ErrorInfo()
        if detail.Unpack(info) and info.domain == "raftlog":
            outcome = Outcome(info.metadata.get("outcome", Outcome.UNKNOWN))
            return Error(failure.details() or "", info.reason, outcome, info.metadata)
    if failure.code() is grpc.StatusCode.UNIMPLEMENTED:
        return NodeTooOld(f"{address} is not raftlog, or is too old for this call: {failure.details()}")
    kind = Unanswered if failure.code() in _TRANSIENT_CODES else Error
    return kind(f"{address}: {failure.code().name}: {failure.details()}")
