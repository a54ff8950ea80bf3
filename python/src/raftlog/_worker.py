"""A worker: it leases a subscription's records, has a handler run for each, and settles them.

It leases no more than it can start at once, so no record waits here while another worker is idle.
"""

import asyncio
import contextlib
import inspect
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from ._admin import Admin
from ._errors import Error, Reason
from ._nodes import Nodes
from ._records import StoredRecord, decode
from .v1 import subscription_pb2 as pb

_DEFAULT_LEASE_MS = 30_000
_LONGEST_PAUSE_MS = 30 * 24 * 3600 * 1000
_MAX_REASON_CHARACTERS = 1024
# A stop waits for the last receive, since whatever that has leased would otherwise lie idle.
_RECEIVE_WAIT_MS = 1000
_RENEWALS_PER_LEASE = 4
# A suspect waits this long for the other jobs to end, and new jobs this long for the suspect.
_QUARANTINE_S = 10

_log = logging.getLogger("raftlog")


@dataclass(frozen=True, slots=True)
class Job:
    record: StoredRecord
    attempt: int
    """From 1."""
    lease: bytes = field(repr=False)


class Retry(Exception):
    """Raised by a handler to have its job again, after `after` seconds or the subscription's pause."""

    def __init__(self, reason: str = "", *, after: float | None = None) -> None:
        super().__init__(reason)
        self.after = after


class Reject(Exception):
    """Raised by a handler to make its job a dead letter at once."""


Handler = Callable[[Job], Awaitable[object]]


class Worker:
    """Shares the records of a subscription with any number of other workers."""

    def __init__(self, admin: Admin, nodes: Nodes, topic: str, subscription: str, concurrency: int) -> None:
        if concurrency < 1:
            raise ValueError("the concurrency must be at least 1")
        self._admin = admin
        self._nodes = nodes
        self._concurrency = concurrency
        self._request = pb.ReceiveRequest(
            topic=topic, subscription=subscription, wait_ms=_RECEIVE_WAIT_MS, is_concurrent=concurrency > 1
        )
        self._running: set[asyncio.Task[None]] = set()
        self._is_stopping = False
        self._failure: Error | None = None

    def stop(self) -> None:
        """Makes `run` take no more jobs, and return once it has settled those that it has."""
        self._is_stopping = True

    async def run(self, handler: Handler) -> None:
        """Runs the handler for each job, and renews the job's lease meanwhile.

        A job is acknowledged when its handler returns, and retried if that raises anything but `Reject`.
        If the cluster refuses the worker or is out of reach, it finishes its jobs and raises `Error`.
        """
        self._request.lease_ms = await self._lease_ms()
        async with asyncio.TaskGroup() as jobs:
            while not self._is_stopping:
                if len(self._running) >= self._concurrency:
                    await asyncio.wait(self._running, return_when=asyncio.FIRST_COMPLETED)
                    continue
                for delivery in await self._receive():
                    others = set(self._running) if delivery.is_suspect else set()
                    task = jobs.create_task(self._handle(delivery, handler, others))
                    self._running.add(task)
                    task.add_done_callback(self._running.discard)
                    if delivery.is_suspect:
                        await asyncio.wait([task], timeout=2 * _QUARANTINE_S if others else _QUARANTINE_S)
        if self._failure is not None:
            raise self._failure

    def _fail(self, error: Error) -> None:
        self._failure = self._failure or error
        self.stop()

    async def _lease_ms(self) -> int:
        """Each request names the length, so that a change of the setting cannot outrun the renewals."""
        try:
            details = await self._admin.subscription(self._request.topic, self._request.subscription)
        except Error as error:
            if error.reason != Reason.SUBSCRIPTION_NOT_FOUND:
                raise
            return _DEFAULT_LEASE_MS
        return details.settings.lease_ms

    async def _receive(self) -> list[pb.Delivery]:
        self._request.max_records = self._concurrency - len(self._running)
        try:
            answer = await self._nodes.call(
                "SubscriptionService/Receive",
                self._request,
                pb.ReceiveResponse,
                wait_s=_RECEIVE_WAIT_MS / 1000,
            )
        except Error as error:
            self._fail(error)
            return []
        return list(answer.deliveries)

    async def _handle(self, delivery: pb.Delivery, handler: Handler, after: set[asyncio.Task[None]]) -> None:
        """A suspect may be what killed its last worker, so it starts only `after` the other jobs."""
        job = Job(decode(delivery.record, delivery.partition), delivery.attempt, delivery.lease)
        renewal = asyncio.create_task(self._renew(job))
        try:
            if after:
                await asyncio.wait(after, timeout=_QUARANTINE_S)
            settlement = await _verdict(handler, job)
        finally:
            renewal.cancel()
        try:
            await self._settle(settlement)
        except Error as error:
            self._fail(error)

    async def _renew(self, job: Job) -> None:
        lease_ms = self._request.lease_ms
        extension = pb.Settlement(lease=job.lease, action=pb.ACTION_EXTEND, duration_ms=lease_ms)
        while True:
            await asyncio.sleep(lease_ms / 1000 / _RENEWALS_PER_LEASE)
            # The next receive or settlement reports a cluster that stays out of reach.
            with contextlib.suppress(Error):
                if not await self._settle(extension):
                    return

    async def _settle(self, settlement: pb.Settlement) -> bool:
        request = pb.SettleRequest(settlements=[settlement])
        answer = await self._nodes.call("SubscriptionService/Settle", request, pb.SettleResponse)
        return answer.settled[0]


async def _verdict(handler: Handler, job: Job) -> pb.Settlement:
    settlement = pb.Settlement(lease=job.lease, action=pb.ACTION_RETRY)
    reason = ""
    try:
        if inspect.isawaitable(work := handler(job)):
            await work
        settlement.action = pb.ACTION_ACK
    except Reject as rejection:
        settlement.action, reason = pb.ACTION_REJECT, str(rejection)
    except Retry as retry:
        reason = str(retry)
        if retry.after is not None:
            settlement.duration_ms = round(min(max(retry.after * 1000, 0), _LONGEST_PAUSE_MS))
    except Exception as error:
        _log.exception("the handler failed at offset %d, attempt %d", job.record.offset, job.attempt)
        reason = f"{type(error).__name__}: {error}"
    # A file name in an error's text can have surrogates, which protobuf refuses.
    settlement.reason = reason[:_MAX_REASON_CHARACTERS].encode(errors="replace").decode()
    return settlement
