"""Names the loaded libraries whose memory no probe follows."""

import sys

from gpudebug.capture.probe import Probe

# Module -> library.
UNTRACED = {
    "jax": "JAX",
    "numba.cuda": "Numba's CUDA arrays",
    "pycuda": "PyCUDA",
    "tensorflow": "TensorFlow",
    "warp": "Warp",
}


class UnseenProbe(Probe):
    def stop(self, error: BaseException | None) -> None:
        loaded = [library for module, library in UNTRACED.items() if module in sys.modules]
        if loaded and self.session.options.allocations:
            self.session.note("unseen", f"Not traced: {', '.join(loaded)}.")
