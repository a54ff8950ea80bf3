"""Work that must be done before SIGTERM ends the process.

Python only notes a signal as it arrives, and runs the handler when the main thread next executes code.
If that thread was just about to block, or another one got the signal, that may be never: a pool's idle
worker would outlive its SIGTERM, and the pool would wait for it forever. So a thread hears of each signal
through the interpreter's wakeup descriptor, and interrupts the main thread until the handler has begun.
It does that with SIGURG, which programs ignore by default.
"""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable

_INTERRUPT_INTERVAL_S = 0.05
_NO_DESCRIPTOR = -1


def run_first(work: Callable[[], object]) -> None:
    """Call it on the main thread. It does nothing if the program handles SIGTERM itself."""
    if sys.platform == "win32" or signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL:
        return

    def terminate(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        try:
            work()
        finally:
            signal.raise_signal(signal.SIGTERM)

    def is_installed() -> bool:
        return signal.getsignal(signal.SIGTERM) is terminate

    def uninstall() -> None:
        if is_installed():
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    _watch_signals(is_installed)
    signal.signal(signal.SIGTERM, terminate)
    os.register_at_fork(after_in_child=uninstall)


def _watch_signals(is_installed: Callable[[], bool]) -> None:
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    previous = signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    if previous != _NO_DESCRIPTOR:
        # An event loop of the program's has the descriptor, and signals wake that.
        signal.set_wakeup_fd(previous)
        os.close(reader)
        os.close(writer)
        return

    def interrupt_main_thread(main_thread: int) -> None:
        while signal_numbers := os.read(reader, 64):
            while signal.SIGTERM in signal_numbers and is_installed():
                signal.pthread_kill(main_thread, signal.SIGURG)
                time.sleep(_INTERRUPT_INTERVAL_S)

    def stop_reporting() -> None:
        current = signal.set_wakeup_fd(_NO_DESCRIPTOR)
        if current != writer:
            signal.set_wakeup_fd(current)

    if signal.getsignal(signal.SIGURG) is signal.SIG_DFL:
        signal.signal(signal.SIGURG, lambda *_: None)
    os.register_at_fork(after_in_child=stop_reporting)
    threading.Thread(
        target=interrupt_main_thread, args=[threading.get_ident()], name="raftlog-signals", daemon=True
    ).start()
