"""Statistics, kept values and the first NaN of traced CuPy and NumPy calls."""

from typing import TYPE_CHECKING

from gpudebug.capture.probe import Probe

if TYPE_CHECKING:
    from gpudebug.capture.calls.observer import Observer
    from gpudebug.capture.tensors.log import TensorLog


class TensorProbe(Probe):
    observer: "Observer | None" = None  # the probe of calls calls it
    log: "TensorLog | None" = None  # the PyTorch probe adds to it too

    def prepare(self) -> None:
        if self.session.options.tensors:
            from gpudebug.capture.tensors import arrays, log  # noqa: F401

    def start(self) -> None:
        if self.session.options.tensors:
            from gpudebug.capture.tensors.arrays import ArrayObserver
            from gpudebug.capture.tensors.log import TensorLog

            self.log = TensorLog(self.session)
            self.observer = ArrayObserver(self.log)

    def flush(self) -> None:
        if self.log:
            self.log.flush()

    def stop(self, error: BaseException | None) -> None:
        log, self.log, self.observer = self.log, None, None
        if log:
            log.close(error)
