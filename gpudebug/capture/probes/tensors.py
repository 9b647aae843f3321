"""Statistics, kept values and the first NaN of the calls that the user's code makes."""

import os
import sys
from contextlib import suppress
from typing import TYPE_CHECKING

import psutil

from gpudebug.capture.calls import _taps
from gpudebug.capture.probe import Probe

if TYPE_CHECKING:
    from gpudebug.capture.tensors.checker import Checker
    from gpudebug.capture.tensors.log import TensorLog

LEAST_CHILD_SECONDS = 0.02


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
            self._threads_started = _taps.threads_started()

    def stop(self, error: BaseException | None) -> None:
        tensors = self.session.probe(TensorProbe)
        if not (tensors and tensors.log and tensors.checker and tensors.is_tapped):
            return
        tensors.log.note_error(error)
        tensors.checker.results.examine(error)
        tensors.log.has_seen_results = True
        unseen = []
        if _taps.threads_started() > self._threads_started:
            theirs = "PyTorch's operators and " * ("torch" in sys.modules)
            unseen.append(f"{theirs}what libraries do in other threads (your functions there were)")
        if _seconds_of_children() - self._children > LEAST_CHILD_SECONDS:
            unseen.append("worker processes")
        if unseen:
            self.session.note("unseen", f"Not checked for NaN or inf: {'; '.join(unseen)}.")


def _seconds_of_children() -> float:
    """The processor time of the children that have ended, and of those that run."""
    seconds = sum(os.times()[2:4])
    with suppress(psutil.Error, OSError):
        seconds += sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children(True))
    return seconds
