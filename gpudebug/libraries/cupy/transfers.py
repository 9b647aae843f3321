"""CuPy's copies and waits. capture/_recorder_src/cupy_transfers.c records them."""

import os
import sys

from gpudebug.capture.probe import Probe


class CupyTransferProbe(Probe):
    library = "cupy"

    def start(self) -> None:
        if not self.session.options.allocations:
            return
        cupy = sys.modules["cupy"]
        try:
            runtime = sys.modules["cupy_backends.cuda.api.runtime"]
            # As a prefix, the package's folder also covers cupyx and cupy_backends.
            folder = os.fsencode(cupy.__path__[0])
            unseen = self.session.recorder.watch_cupy_transfers(
                folder, runtime.__pyx_capi__, vars(runtime)
            )
        except (AttributeError, LookupError) as error:
            text = f"The copies and waits of CuPy {cupy.__version__} are not traced: {error}."
            self.session.note("unseen", text)
            return
        if unseen:
            names = ", ".join(f"runtime.{name}" for name in unseen)
            self.session.note("unseen", f"Calls of CuPy's {names} from Python are not traced.")

    def stop(self, error: BaseException | None) -> None:
        self.session.recorder.unwatch_cupy_transfers()
