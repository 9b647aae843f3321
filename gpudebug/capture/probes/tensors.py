"""Statistics, kept values and the first NaN of the calls that the user's code makes."""

import os
import threading
from typing import TYPE_CHECKING

from gpudebug.capture.probe import Probe
from gpudebug.heap import children

if TYPE_CHECKING:
    from gpudebug.capture.tensors.checker import Checker
    from gpudebug.capture.tensors.log import TensorLog

LEAST_CHILD_SECONDS = 0.02
_THREADED = ("threading", "concurrent.futures.thread", "multiprocessing.dummy", "joblib", "dask")


class TensorProbe(Probe):
    checker: "Checker | None" = None  # the probe of calls starts it
    log: "TensorLog | None" = None  # the PyTorch probe adds to it too
    is_tapped = False  # not inside another recording that traces calls

    def prepare(self) -> None:
        if self.session.options.tensors:
            import gpudebug.capture.tensors.checker  # noqa: F401

    def start(self) -> None:
        if self.session.options.tensors:
            from gpudebug.capture.tensors.checker import Checker
            from gpudebug.capture.tensors.log import TensorLog

            self.log = TensorLog(self.session)
            self.checker = Checker(self.session, self.log)

    def flush(self) -> None:
        if self.log:
            self.log.flush()

    def stop(self, error: BaseException | None) -> None:
        log, self.log, self.checker = self.log, None, None
        if log:
            log.close(error)


class ResultsProbe(Probe):
    """Looks at what the code leaves, and says where else it ran.

    It starts after the other probes of calls and tensors, so that it stops while they still run.
    """

    def start(self) -> None:
        if self.session.options.tensors:
            self._children = _seconds_of_children()
            self._older_threads = set(threading.enumerate())

    def stop(self, error: BaseException | None) -> None:
        tensors = self.session.probe(TensorProbe)
        if not (tensors and tensors.log and tensors.checker and tensors.is_tapped):
            return
        tensors.log.note_error(error)
        tensors.checker.results.examine(error)
        tensors.log.has_seen_results = True
        unseen = []
        new_threads = set(threading.enumerate()) - self._older_threads
        has_threads = any(not thread.name.startswith("gpudebug") for thread in new_threads)
        if has_threads or any(module.startswith(_THREADED) for module in tensors.checker.modules):
            unseen.append("other threads, apart from the NumPy and CuPy calls of your functions")
        if _seconds_of_children() - self._children > LEAST_CHILD_SECONDS:
            unseen.append("worker processes")
        if unseen:
            self.session.note("unseen", f"Not checked for NaN or inf: {'; '.join(unseen)}.")


def _seconds_of_children() -> float:
    """The processor time of the children that have ended, and of those that run."""
    return sum(os.times()[2:4]) + sum(child.cpu_s for child in children.descendants())
