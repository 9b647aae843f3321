"""Leaves what recovery needs: where the code runs, its stack, and a mark if it is cut off."""

import threading
from asyncio import CancelledError

from gpudebug.capture import _watcher
from gpudebug.capture.probe import Probe
from gpudebug.capture.whereabouts import whereabouts
from gpudebug.store import last_stack

# To restart or shut down a kernel, Jupyter interrupts it, and ends it within five seconds.
RESTART_WITHIN_S = 10


class EndingProbe(Probe):
    _watch: int | None = None

    def prepare(self) -> None:
        self.session.meta.update(whereabouts(), thread=threading.get_native_id())

    def start(self) -> None:
        session = self.session
        # A worker's tasks run in other threads than the one that starts its recording.
        if "dask_worker" in session.meta or not session.recorder.spend(_watcher.FILE_BYTES, True):
            return
        recorder = session.recorder
        with (session.entry.path / last_stack.FILE).open("x+b") as file:
            self._watch = _watcher.start(file.fileno(), recorder.origin_ns, recorder.boundary)

    def stop(self, error: BaseException | None) -> None:
        if self._watch is not None:
            _watcher.stop(self._watch)
        if "kernel" not in self.session.meta:
            return
        is_exiting = not threading.main_thread().is_alive()
        if is_exiting and not error:
            self.session.meta["status"] = "interrupted"
        if is_exiting or _comes_from_interrupt(error):
            unmark = self.session.entry.mark_cut_off()
            if not is_exiting:
                timer = threading.Timer(RESTART_WITHIN_S, unmark)
                timer.name, timer.daemon = "gpudebug-restart", True
                timer.start()


def _comes_from_interrupt(error: BaseException | None) -> bool:
    """Libraries wrap an interrupt in errors of their own."""
    seen = set()
    while error is not None and id(error) not in seen:
        if isinstance(error, KeyboardInterrupt | CancelledError):
            return True
        seen.add(id(error))
        error = error.__context__
    return False
