"""What is recorded about a tensor's values, and how it is computed in host memory."""

import functools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from gpudebug.analysis.tensors import _statistics

# The `Kind` enum of _statistics_src/blocks.h.
KINDS = [
    *["b1", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"],
    *["f2", "bfloat16", "f4", "f8", "g", "c8", "c16", "G", "byte-coded"],
]


class Statistics(NamedTuple):
    """What is measured of one tensor.

    The first four fields describe the finite values, or for complex numbers their magnitudes.
    """

    min: float
    max: float
    mean: float
    l2_norm: float
    nan_count: int
    posinf_count: int
    neginf_count: int
    zero_count: int
    first_nan: int  # a flat index in C order, or -1
    first_inf: int
    checksum: float  # see _statistics_src/checksum.h

    @property
    def inf_count(self) -> int:
        return self.posinf_count + self.neginf_count


def host_statistics(array: ArrayLike) -> Statistics:
    """One pass over an array of any strides and byte order, with 64 KiB of scratch memory."""
    array = np.asarray(array)
    loop = _loop(array.dtype)
    if loop is None:
        raise TypeError(f"An array of dtype {array.dtype} has no statistics.")
    return Statistics._make(_statistics.measure(array, *loop))


def is_numeric(dtype: np.dtype[Any]) -> bool:
    return _loop(dtype) is not None


def byte_values(dtype: np.dtype[Any]) -> bytes:
    """What each of the 256 codes of a one-byte type, such as float8, stands for, as float32."""
    with np.errstate(invalid="ignore"):
        return np.arange(256, dtype=np.uint8).view(dtype).astype(np.float32).tobytes()


@functools.lru_cache(maxsize=256)
def _loop(dtype: np.dtype[Any]) -> tuple[int, bytes] | None:
    if getattr(dtype.type, "__module__", "") == "ml_dtypes":  # a dtype need not have a type
        if dtype.itemsize == 1:
            return KINDS.index("byte-coded"), byte_values(dtype)
        name = dtype.name
    else:
        name = dtype.char if dtype.char in "gG" else f"{dtype.kind}{dtype.itemsize}"
    return (KINDS.index(name), b"") if name in KINDS else None
