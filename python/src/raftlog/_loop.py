"""The event loop behind the blocking API, on a thread of its own.

Python runs a signal handler on the main thread, in the middle of whatever that was doing, and the
handler may call this package again. So callers share no lock with the loop. They hand work over with
`call_soon_threadsafe`, and wait on a `SimpleQueue`, both of which can be interrupted at any point. The
queue is the interpreter's own, since gevent replaces the one in `queue`.
"""

import asyncio
import contextlib
import threading
from _queue import Empty, SimpleQueue
from collections.abc import Coroutine
from typing import Any, Generic, TypeVar

from . import _process

T = TypeVar("T")

# A signal that comes just before a wait begins, or to another thread, does not end that wait. Its handler
# runs when the main thread next wakes, and a worker's call has no end.
_SIGNAL_CHECK_INTERVAL_S = 0.5

_starting = threading.RLock()
_loop: asyncio.AbstractEventLoop | None = None


def check_not_on(loop: asyncio.AbstractEventLoop) -> None:
    if asyncio._get_running_loop() is loop:
        raise RuntimeError("this call blocks, and would wait for the event loop that it is called from")


def _running_loop() -> asyncio.AbstractEventLoop:
    global _loop
    _process.check()
    with _starting:
        if _loop is None:
            _process.claim()
            started: SimpleQueue[asyncio.AbstractEventLoop] = SimpleQueue()
            threading.Thread(target=_serve, args=[started], name="raftlog", daemon=True).start()
            loop = started.get()
            _loop = _loop or loop
    return _loop


def _serve(started: SimpleQueue[asyncio.AbstractEventLoop]) -> None:
    """Under gevent, a loop works only on the thread that has made it."""
    loop = asyncio.SelectorEventLoop()
    started.put(loop)
    loop.run_forever()


class Call(Generic[T]):
    """A coroutine that runs in an event loop, for a caller on another thread."""

    def __init__(self, work: Coroutine[Any, Any, T], loop: asyncio.AbstractEventLoop | None = None) -> None:
        try:
            self._loop = loop or _running_loop()
            check_not_on(self._loop)
        except BaseException:
            work.close()
            raise
        self._work = work
        self._task: asyncio.Task[T] | None = None
        self._wakeups: SimpleQueue[None] = SimpleQueue()
        self._is_done = False

    def start(self) -> None:
        """It may be repeated, if the first try may have been interrupted."""
        self._loop.call_soon_threadsafe(self._start)

    def cancel(self) -> None:
        self._loop.call_soon_threadsafe(lambda: self._task and self._task.cancel())

    def wait(self) -> None:
        while not self._is_done:
            with contextlib.suppress(Empty):
                self._wakeups.get(timeout=_SIGNAL_CHECK_INTERVAL_S)

    def result(self) -> T:
        self.wait()
        assert self._task is not None
        return self._task.result()

    def _start(self) -> None:
        if self._task is None:
            self._task = self._loop.create_task(self._work)
            self._task.add_done_callback(self._end)

    def _end(self, _: object) -> None:
        self._is_done = True
        self._wakeups.put(None)


def run(work: Coroutine[Any, Any, T], loop: asyncio.AbstractEventLoop | None = None) -> T:
    call = Call(work, loop)
    try:
        call.start()
        call.wait()
    except BaseException:
        # After Ctrl-C, the work must not go on unseen.
        call.cancel()
        raise
    return call.result()
