"""Notes the names of threads. The recorder knows only the system's ids."""

import threading
from typing import Any

from gpudebug.capture.muting import muted
from gpudebug.capture.patching import replace
from gpudebug.capture.probe import Probe
from gpudebug.store.tables.memory import THREADS

MAX_THREADS = 1000


class ThreadsProbe(Probe):
    """A thread may be gone before the next poll, so a new one gives its name as it starts."""

    def start(self) -> None:
        self._count = 0
        self._is_on = self.session.options.allocations

        def wrap(original: Any) -> Any:
            def starting(thread: threading.Thread) -> None:
                original(thread)
                with muted(), self.session.guard("Naming a thread"):
                    self._note(thread)

            return starting

        self._undo = replace(threading.Thread, "_set_native_id", wrap)
        for thread in threading.enumerate():
            self._note(thread)

    def stop(self, error: BaseException | None) -> None:
        self._is_on = False
        self._undo()
        del self._undo  # it refers to this probe, and a cycle would keep the recording open

    def _note(self, thread: threading.Thread) -> None:
        if self._is_on and thread.native_id and self._count < MAX_THREADS:
            self._count += 1
            self.session.append(THREADS, thread=thread.native_id, name=thread.name[:100])
