"""NumPy's data allocator, in all threads, as the device `host`."""

import importlib

import numpy as np

from gpudebug.capture.probe import Probe

_MULTIARRAY = "numpy.core.multiarray" if np.__version__[:2] == "1." else "numpy._core.multiarray"


class NumpyProbe(Probe):
    def start(self) -> None:
        if not self.session.options.allocations:
            return
        space = {"device": "host", "allocator": "numpy", "memory": "host"}
        self.session.recorder.watch_numpy(self.session.add_pool(pool="default", **space))
        self._check_handler()

    def stop(self, error: BaseException | None) -> None:
        self.session.recorder.unwatch_numpy()
        if self.session.options.allocations:
            self._check_handler()

    def _check_handler(self) -> None:
        name = importlib.import_module(_MULTIARRAY).get_handler_name()
        if name != "default_allocator":
            self.session.note("unseen", f"NumPy arrays from the allocator {name!r} are not traced.")
