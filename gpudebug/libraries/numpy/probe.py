"""NumPy's data allocator, in all threads, as the device `host`."""

from gpudebug.capture._recorder import numpy_allocator_name
from gpudebug.capture.probe import Probe


class NumpyProbe(Probe):
    def start(self) -> None:
        if self.session.options.allocations:
            space = {"device": "host", "allocator": "numpy", "memory": "host"}
            self.session.recorder.watch_numpy(self.session.add_pool(pool="default", **space))
            self._check_allocator()

    def stop(self, error: BaseException | None) -> None:
        self.session.recorder.unwatch_numpy()
        if self.session.options.allocations:
            self._check_allocator()

    def _check_allocator(self) -> None:
        if (name := numpy_allocator_name()) != "default_allocator":
            self.session.note("unseen", f"NumPy arrays from the allocator {name!r} are not traced.")
