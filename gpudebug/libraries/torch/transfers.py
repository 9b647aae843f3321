"""PyTorch's copies and waits. capture/_recorder_src/torch_transfers.c records them."""

import sys

from gpudebug.capture.probe import Probe
from gpudebug.libraries.torch import counters

# The first must be hooked. Which calls the others make depends on the release.
LIBRARIES = ("libtorch_cuda.so", "libc10_cuda.so", "libtorch_python.so")


class TorchTransferProbe(Probe):
    library = "torch"
    _refusal = ""

    def start(self) -> None:
        if self.session.options.allocations:
            try:
                self.session.recorder.watch_torch_transfers(*LIBRARIES)
            except LookupError as error:
                self._refusal = str(error)

    def stop(self, error: BaseException | None) -> None:
        self.session.recorder.unwatch_torch_transfers()
        if self._refusal and counters.cuda_started():  # else there was nothing to miss
            version = sys.modules["torch"].__version__
            text = f"The copies and waits of PyTorch {version} are not traced: {self._refusal}."
            self.session.note("unseen", text)
