"""A background thread that the user's program does not notice."""

import _thread
import signal
import threading
from collections.abc import Callable

# A fault goes to the thread that met it, and would skip every handler if it were blocked.
_FAULTS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT}
_FROM_OUTSIDE = signal.valid_signals() - _FAULTS


class Poller:
    """Calls `poll` at intervals, from `start` until `stopping` is set.

    It is no `threading.Thread`, because scripts join all of those, or wait until one is left.
    It takes no signal, so one that the user's threads have blocked stays pending.
    """

    def __init__(self, poll: Callable[[], None], interval_s: float) -> None:
        self.stopping = threading.Event()
        self._poll, self._interval_s = poll, interval_s
        self._began, self._ended = threading.Event(), threading.Event()
        self._ident: int | None = None

    def start(self) -> None:
        before = signal.pthread_sigmask(signal.SIG_BLOCK, _FROM_OUTSIDE)  # the thread inherits it
        try:
            self._ident = _thread.start_new_thread(self._run, ())
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
        # Until it runs it has this thread's id, and would take an asynchronous exception for it.
        self._began.wait()

    def join(self) -> None:
        if self._ident not in (None, _thread.get_ident()):
            self._ended.wait()

    def _run(self) -> None:
        self._began.set()
        try:
            while not self.stopping.wait(self._interval_s):
                self._poll()
                # `current_thread()`, as `logging` calls it, lists a thread that it does not know.
                getattr(threading, "_active", {}).pop(_thread.get_ident(), None)
        finally:
            self._ended.set()
