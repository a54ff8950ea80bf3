"""Where gRPC cannot run. It would hang there, so each call first checks, and raises instead."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_FORK_SUPPORT = "GRPC_ENABLE_FORK_SUPPORT"

# The process that first used gRPC through this package.
_owner: int | None = None
_has_made_a_channel = False


def claim() -> None:
    """Call it before gRPC is used or a thread is started."""
    global _owner
    check()
    check_threads()
    _owner = os.getpid()


@contextmanager
def without_fork_handlers() -> Iterator[None]:
    """Surrounds the making of a channel, since the first one starts gRPC, which then reads its settings.

    By default gRPC restarts its threads in a forked child. They go on with the parent's work, and crash
    the child if that was to connect. The setting is taken back, so that no other program inherits it.
    """
    global _has_made_a_channel
    if _has_made_a_channel or _FORK_SUPPORT in os.environ:
        yield
        return
    os.environ[_FORK_SUPPORT] = "0"
    try:
        yield
        _has_made_a_channel = True
    finally:
        os.environ.pop(_FORK_SUPPORT, None)


def is_forked() -> bool:
    """Whether all that the package holds belongs to a parent process."""
    return _owner is not None and _owner != os.getpid()


def check() -> None:
    if is_forked():
        raise RuntimeError(
            "a forked process cannot use raftlog once its parent has: make the first call after the "
            "fork, or start the process with spawn"
        )
    if sys.is_finalizing():
        raise RuntimeError("raftlog cannot be used while the interpreter shuts down")


def check_threads() -> None:
    gevent, eventlet = sys.modules.get("gevent.monkey"), sys.modules.get("eventlet.patcher")
    if (gevent and gevent.is_module_patched("threading")) or (
        eventlet and eventlet.is_monkey_patched("thread")
    ):
        raise RuntimeError(
            "raftlog needs real threads, and gevent or eventlet has replaced them: patch with thread=False"
        )
