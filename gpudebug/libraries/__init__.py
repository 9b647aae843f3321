"""The array libraries that gpudebug knows, each in a folder of its own.

A folder's `__init__` holds a `Library`, which is plain data and may be imported anywhere. Its
`adapter` module looks at the running process, and is imported only when that is needed.
"""

import sys

from gpudebug.libraries import cupy, jax, numpy, rmm, torch
from gpudebug.libraries.library import Adapter, Library

# RMM comes last, because the others may allocate through it.
LIBRARIES = [numpy.LIBRARY, cupy.LIBRARY, torch.LIBRARY, jax.LIBRARY, rmm.LIBRARY]


def named(allocator: str) -> Library:
    """The library behind a value of the `allocator` column. A file may name one that we lack."""
    known = (library for library in LIBRARIES if library.name == allocator)
    return next(known, None) or Library(name=allocator, title=allocator)


def adapters() -> list[Adapter]:
    return [library.adapter() for library in LIBRARIES]


def any_uses_gpu() -> bool:
    """It makes no CUDA call, and loads nothing for a library that the user has not imported."""
    imported = [each for each in LIBRARIES if each.needs_gpu and each.name in sys.modules]
    return any(library.adapter().uses_gpu() for library in imported)
