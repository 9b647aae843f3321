"""Fingerprints of results, by which a replay is checked."""

import struct
from typing import Any

import numpy as np
from numpy.typing import NDArray

QUICK_SAMPLE = 32
FINAL_SAMPLE = 1024


def sample_indices(size: int, limit: int) -> NDArray[np.int64]:
    """At most `limit` evenly spaced positions in C order, starting at 0."""
    count = min(size, limit)
    return np.arange(count, dtype=np.int64) * (size // max(count, 1))


def quick_digest(array: NDArray[Any]) -> int:
    """What the tracer works out in C for each host array that a call returns."""
    data = np.asarray(array).flat[sample_indices(array.size, QUICK_SAMPLE)].tobytes()
    digest = array.size
    for (word,) in struct.iter_unpack("<Q", data + bytes(-len(data) % 8)):
        digest = (digest ^ word) * 0x9E3779B97F4A7C15 % 2**64
        digest ^= digest >> 32
    return digest
