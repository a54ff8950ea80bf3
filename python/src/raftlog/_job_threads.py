"""The threads on which a blocking worker's handlers run.

A `ThreadPoolExecutor` refuses work as soon as the main thread has ended, though a worker on another
thread may still be running. These go on for as long as their worker does.
"""

import asyncio
import inspect
import threading
from _queue import SimpleQueue
from collections.abc import Callable
from typing import Self

from . import _process
from ._worker import Job, settlement_after
from .v1.subscription_pb2 import ACTION_ACK, ACTION_RELEASE, Settlement

NEEDS_ASYNCIO = "a coroutine function needs the worker of raftlog.aio"


class JobThreads:
    def __init__(
        self, handler: Callable[[Job], object], count: int, fail: Callable[[Exception], None]
    ) -> None:
        self._handler = handler
        self._count = count
        self._fail = fail
        self._jobs: SimpleQueue[tuple[Job, asyncio.Future[Settlement]] | None] = SimpleQueue()

    def __enter__(self) -> Self:
        _process.check_threads()
        try:
            for number in range(self._count):
                threading.Thread(target=self._serve, name=f"raftlog-job-{number}", daemon=True).start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        for _thread in range(self._count):
            self._jobs.put(None)

    async def run(self, job: Job) -> Settlement:
        settlement: asyncio.Future[Settlement] = asyncio.get_running_loop().create_future()
        self._jobs.put((job, settlement))
        return await settlement

    def _serve(self) -> None:
        while (item := self._jobs.get()) is not None:
            job, future = item
            future.get_loop().call_soon_threadsafe(_resolve, future, self._handle(job))

    def _handle(self, job: Job) -> Settlement:
        try:
            result = self._handler(job)
        except BaseException as error:
            return settlement_after(job, error)
        if inspect.isawaitable(result):
            self._fail(TypeError(NEEDS_ASYNCIO))
            return Settlement(lease=job.lease, action=ACTION_RELEASE)
        return Settlement(lease=job.lease, action=ACTION_ACK)


def _resolve(future: asyncio.Future[Settlement], settlement: Settlement) -> None:
    if not future.cancelled():
        future.set_result(settlement)
