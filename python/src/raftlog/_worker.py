"""A worker: it leases a subscription's records, has a handler run for each, and settles them.

It leases no more than it can start at once, so no record waits here while another worker is idle.
However it ends, it gives back the jobs whose handler has not begun, and those keep their attempts.
"""

import asyncio
import contextlib
import inspect
import logging
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from . import _exit
from ._admin import Admin
from ._durations import Duration, optional_seconds
from ._errors import Error, Reason
from ._loop import run
from ._node import is_being_cancelled
from ._nodes import Attempts, Nodes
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
# A cancelled worker tries for this long to give its jobs back, which outlasts an election.
_WIND_UP_S = 5
# So many fit into a request, even with the longest reasons.
_SETTLEMENTS_PER_CALL = 200

_log = logging.getLogger("raftlog")


@dataclass(frozen=True, slots=True)
class Job:
    record: StoredRecord
    attempt: int
    """From 1."""
    lease: bytes = field(repr=False)


class Retry(Exception):
    """Raised by a handler to have its job again, after that long or after the subscription's pause."""

    def __init__(self, reason: str = "", *, after: Duration | None = None) -> None:
        super().__init__(reason)
        self.after = optional_seconds(after)


class Reject(Exception):
    """Raised by a handler to make its job a dead letter at once."""


Handler = Callable[[Job], Awaitable[object]]
# Runs a job's handler, and says what is to become of the job.
Runner = Callable[[Job], Awaitable[pb.Settlement]]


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
        self._task: asyncio.Task[None] | None = None
        self._running: set[asyncio.Task[None]] = set()
        # By lease: what the cluster must still be told if the worker ends now.
        self._owed: dict[bytes, pb.Settlement] = {}
        self._is_receiving = False
        self._is_stopping = False
        self._failure: BaseException | None = None

    def stop(self) -> None:
        """Makes `run` take no more jobs, and return once it has settled those that it has."""
        self._is_stopping = True

    async def run(self, handler: Handler) -> None:
        """Runs the handler for each job, and renews the job's lease meanwhile.

        A job is acknowledged when its handler returns, and retried if that raises anything but `Reject`.
        If the cluster refuses the worker or is out of reach, it finishes its jobs and raises `Error`.
        `SystemExit` and `KeyboardInterrupt` may come from a signal, so they end it in the same way.
        """
        check_handler(handler)

        async def run_handler(job: Job) -> pb.Settlement:
            try:
                if inspect.isawaitable(work := handler(job)):
                    await work
            except BaseException as error:
                if isinstance(error, SystemExit | KeyboardInterrupt):
                    self._fail(error)
                elif isinstance(error, asyncio.CancelledError) and is_being_cancelled():
                    raise
                return settlement_after(job, error)
            return pb.Settlement(lease=job.lease, action=pb.ACTION_ACK)

        await self._run(run_handler)

    def finish_before_exit(self) -> None:
        if self._task is not None and (loop := self._task.get_loop()).is_running():
            run(self._finish(), loop)

    async def _finish(self) -> None:
        """Stops it, and cancels it if its jobs outlast the client's timeout."""
        self.stop()
        if (task := self._task) is not None:
            await asyncio.wait([task], timeout=self._nodes.timeout)
            task.cancel()
            await asyncio.wait([task])

    async def _run(self, runner: Runner) -> None:
        if self._task is not None:
            raise RuntimeError("this worker is running already")
        # A task of its own, so that `_finish` cancels nothing of the caller's.
        self._task = asyncio.create_task(self._work(runner))
        _exit.workers.add(self)
        try:
            await self._task
        except asyncio.CancelledError:
            if is_being_cancelled():
                raise
            self._fail(Error("the client was closed while handlers were running"))
        finally:
            self._task = None
            _exit.workers.discard(self)
        if self._failure is not None:
            raise self._failure

    async def _work(self, runner: Runner) -> None:
        self._request.lease_ms = await self._lease_ms()
        try:
            while not self._is_stopping:
                if len(self._running) >= self._concurrency:
                    await asyncio.wait(self._running, return_when=asyncio.FIRST_COMPLETED)
                    continue
                for delivery in await self._receive():
                    others = set(self._running) if delivery.is_suspect else set()
                    task = asyncio.create_task(self._handle(delivery, runner, others))
                    self._running.add(task)
                    task.add_done_callback(self._end_job)
                    if delivery.is_suspect:
                        await asyncio.wait([task], timeout=2 * _QUARANTINE_S if others else _QUARANTINE_S)
            if self._running:
                await asyncio.wait(self._running)
        finally:
            await self._wind_up()

    def _end_job(self, task: asyncio.Task[None]) -> None:
        self._running.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self._fail(error)

    def _fail(self, error: BaseException) -> None:
        self._failure = self._failure or error
        self.stop()

    async def _wind_up(self) -> None:
        """Unless the worker was cancelled, nothing is left to do."""
        for task in self._running:
            task.cancel()
        if self._running:
            await asyncio.wait(self._running)
        timeout_s = min(self._nodes.timeout, _WIND_UP_S)
        try:
            if self._is_receiving:
                # With the same id, it gets whatever the interrupted call has leased.
                await self._lease(wait_ms=0, attempts=Attempts(self._nodes, timeout_s))
            owed = list(self._owed.values())
            for start in range(0, len(owed), _SETTLEMENTS_PER_CALL):
                await self._settle(
                    owed[start : start + _SETTLEMENTS_PER_CALL], Attempts(self._nodes, timeout_s)
                )
        except Error as error:
            _log.error(
                "the worker could not give back its jobs, which wait for their leases to end: %s", error
            )
        finally:
            self._owed.clear()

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
        self._request.id = secrets.randbits(64)
        try:
            return await self._lease(_RECEIVE_WAIT_MS, Attempts(self._nodes))
        except Error as error:
            self._is_receiving = False
            self._fail(error)
            return []

    async def _lease(self, wait_ms: int, attempts: Attempts) -> list[pb.Delivery]:
        self._request.wait_ms = wait_ms
        self._is_receiving = True
        answer = await self._nodes.call_for_page(
            "SubscriptionService/Receive",
            self._request,
            pb.ReceiveResponse,
            attempts=attempts,
            wait_s=wait_ms / 1000,
        )
        for delivery in answer.deliveries:
            self._owed[delivery.lease] = pb.Settlement(lease=delivery.lease, action=pb.ACTION_RELEASE)
        self._is_receiving = False
        return list(answer.deliveries)

    async def _handle(self, delivery: pb.Delivery, runner: Runner, after: set[asyncio.Task[None]]) -> None:
        """A suspect may be what killed its last worker, so it starts only `after` the other jobs."""
        job = Job(decode(delivery.record, delivery.partition), delivery.attempt, delivery.lease)
        renewal = asyncio.create_task(self._renew(job))
        try:
            if after:
                await asyncio.wait(after, timeout=_QUARANTINE_S)
            self._owed.pop(job.lease, None)
            self._owed[job.lease] = settlement = await runner(job)
        finally:
            renewal.cancel()
        try:
            await self._settle([settlement])
        except Error as error:
            self._fail(error)
        self._owed.pop(job.lease, None)

    async def _renew(self, job: Job) -> None:
        lease_ms = self._request.lease_ms
        extension = pb.Settlement(lease=job.lease, action=pb.ACTION_EXTEND, duration_ms=lease_ms)
        while True:
            await asyncio.sleep(lease_ms / 1000 / _RENEWALS_PER_LEASE)
            # The next receive or settlement reports a cluster that stays out of reach.
            with contextlib.suppress(Error):
                if not all(await self._settle([extension])):
                    return

    async def _settle(self, settlements: list[pb.Settlement], attempts: Attempts | None = None) -> list[bool]:
        request = pb.SettleRequest(settlements=settlements)
        answer = await self._nodes.call(
            "SubscriptionService/Settle", request, pb.SettleResponse, attempts=attempts
        )
        return list(answer.settled)


def check_handler(handler: object) -> None:
    """A call of a generator function runs none of its code, and the job would count as done."""
    if not callable(handler) or inspect.isgeneratorfunction(handler) or inspect.isasyncgenfunction(handler):
        raise TypeError("a handler is a function that takes a job, and does not yield")


def settlement_after(job: Job, error: BaseException) -> pb.Settlement:
    """For a job whose handler has raised."""
    settlement = pb.Settlement(lease=job.lease, action=pb.ACTION_RETRY)
    if isinstance(error, Reject):
        settlement.action, reason = pb.ACTION_REJECT, str(error)
    elif isinstance(error, Retry):
        reason = str(error)
        if error.after is not None:
            settlement.duration_ms = round(min(max(error.after * 1000, 0), _LONGEST_PAUSE_MS))
    else:
        _log.error(
            "the handler failed at offset %d, attempt %d", job.record.offset, job.attempt, exc_info=error
        )
        try:
            reason = f"{type(error).__name__}: {error}"
        except Exception:
            reason = type(error).__name__
    # A file name in an error's text can have surrogates, which protobuf refuses.
    settlement.reason = reason[:_MAX_REASON_CHARACTERS].encode(errors="replace").decode()
    return settlement
