"""How much of a range of addresses is in memory."""

import ctypes
import mmap

import numpy as np

_PAGES_PER_CALL = 1 << 20
_mincore = ctypes.CDLL(None).mincore
_mincore.argtypes = (ctypes.c_size_t, ctypes.c_size_t, ctypes.c_void_p)


def untouched_bytes(address: int, nbytes: int) -> int:
    """Of the whole pages in this range. Pages that are no longer mapped do not count."""
    first, end = -(-address // mmap.PAGESIZE), (address + nbytes) // mmap.PAGESIZE
    absent = 0
    for page in range(first, end, _PAGES_PER_CALL):
        flags = np.empty(min(end - page, _PAGES_PER_CALL), np.uint8)
        if _mincore(page * mmap.PAGESIZE, len(flags) * mmap.PAGESIZE, flags.ctypes.data) == 0:
            absent += len(flags) - int(np.count_nonzero(flags & 1))
    return absent * mmap.PAGESIZE
