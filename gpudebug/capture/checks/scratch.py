"""The checks' own work on a GPU, which must take nothing from the user's pools."""

import sys
from contextlib import AbstractContextManager
from typing import Any

from gpudebug.capture.calls.device import Cuda
from gpudebug.capture.checks.log import CheckLog


class Scratch:
    """A private CuPy pool, and the rules for when a check may launch or wait."""

    def __init__(self, log: CheckLog, cuda: Cuda) -> None:
        self._log = log
        self._cuda = cuda
        self._pool: Any = None

    def is_usable(self) -> bool:
        """If it is not, the closing line says why."""
        if self._cuda.can_read():
            return True
        is_broken = self._cuda.broken
        self._log.leave_out(
            "CuPy's calls after the CUDA error" if is_broken else "calls captured in a CUDA graph"
        )
        return False

    def allocating(self) -> AbstractContextManager[object]:
        """In this block, CuPy takes this thread's memory from the private pool."""
        cuda = sys.modules["cupy"].cuda
        if self._pool is None:
            self._pool = cuda.MemoryPool()
        using: AbstractContextManager[object] = cuda.using_allocator(self._pool.malloc)
        return using

    def close(self) -> None:
        """The pool gives its memory back once its last array has gone."""
        self._pool = None
