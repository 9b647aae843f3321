"""NumPy in the running process. The search of the heap reads its arrays itself, in C."""

import numpy as np

from gpudebug.libraries.library import Adapter
from gpudebug.libraries.numpy.probe import NumpyProbe


class NumpyAdapter(Adapter):
    memory_probe = NumpyProbe

    def untracked_types(self) -> tuple[type, ...]:
        return (np.ndarray,)

    def allocate_for_trial(self, nbytes: int) -> object:
        return np.empty(nbytes, np.uint8)
