"""What happens to queued records and running workers when the program ends.

Workers finish their jobs, and queued records are delivered. If a record has failed and the program was
never told, that is printed, and the exit status is not 0.
"""

import asyncio
import atexit
import logging
import os
import sys
import threading
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol, TextIO

from . import _process, _sigterm
from ._errors import Error

_MAX_LOSSES = 100

_log = logging.getLogger("raftlog")


class Unfinished(Protocol):
    def finish_before_exit(self) -> None: ...


@dataclass(eq=False)
class Loss:
    """The records of one producer that have failed."""

    client: object
    topic: str
    cause: Error
    records: int = 0
    is_reported: bool = False
    """An exception has told the program."""

    def __str__(self) -> str:
        records = "1 record" if self.records == 1 else f"{self.records} records"
        return f"{records} for topic {self.topic!r} may not have been stored: {self.cause}"

    def log(self) -> None:
        if not self.is_reported:
            _log.error("%s", self)


workers: set[Unfinished] = set()
busy_outboxes: set[Unfinished] = set()
is_exiting = False
_watches_child = False
_losses: list[Loss] = []


def note(loss: Loss) -> None:
    """Each loss is logged, so the oldest are not needed once there are many."""
    _losses[:] = [*unreported(_losses)[-_MAX_LOSSES:], loss]


def unreported(losses: Iterable[Loss]) -> list[Loss]:
    return [loss for loss in losses if not loss.is_reported]


def losses_of(client: object) -> list[Loss]:
    return [loss for loss in unreported(_losses) if loss.client is client]


def note_busy(outbox: Unfinished) -> None:
    """Call it on the thread that adds a record."""
    global _watches_child
    busy_outboxes.add(outbox)
    multiprocessing = sys.modules.get("multiprocessing")
    if not _watches_child and multiprocessing and multiprocessing.parent_process():
        _watches_child = True
        _watch_child_process()


def _watch_child_process() -> None:
    """A child of `multiprocessing` may end without running what `atexit` has.

    Leaving a pool's `with` block even sends it SIGTERM, and nobody sees that it died of that.
    """
    from multiprocessing.util import Finalize

    Finalize(None, _end_child_process, exitpriority=100)
    can_wait = threading.current_thread() is threading.main_thread() and not asyncio._get_running_loop()
    if can_wait:
        _sigterm.run_first(lambda: _finish(busy_outboxes))


def _end_child_process() -> None:
    if not _finish(busy_outboxes):
        for stream in filter(None, (sys.stdout, sys.stderr)):
            stream.flush()
        os._exit(1)


@atexit.register
def _end_program() -> None:
    has_delivered = False
    try:
        has_delivered = _finish(workers, busy_outboxes)
    finally:
        if not has_delivered:
            sys.stderr = _FailingAtExit(sys.stderr)


def _finish(*kinds: set[Unfinished]) -> bool:
    """Returns whether the program knows what became of every record."""
    global is_exiting
    if _process.is_forked():
        return True
    is_exiting = True
    try:
        for kind in kinds:
            for unfinished in kind.copy():
                unfinished.finish_before_exit()
    except BaseException:
        print(
            "raftlog: the exit was interrupted, so queued records may not have been stored", file=sys.stderr
        )
        raise
    losses = unreported(_losses)
    for loss in losses:
        print(f"raftlog: {loss}", file=sys.stderr)
    return not losses


class _FailingAtExit:
    """Python exits with status 120 if its last flush of a standard stream fails.

    That is the only way for `atexit` to set the status and still let the rest of the clean-up run.
    """

    closed = False

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def flush(self) -> None:
        self._stream.flush()
        if sys.is_finalizing():
            raise OSError("records were not delivered")

    def __getattr__(self, name: str) -> object:
        return getattr(self._stream, name)
