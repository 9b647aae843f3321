"""What `empty` is filled with, and how to find it again on the device."""

import functools
import sys
from typing import Any, NamedTuple

import numpy as np


class Pattern(NamedTuple):
    """In bits. Arithmetic on `blank` gives x with `0 <= (x & mask) - low <= width`."""

    blank: int
    mask: int
    low: int
    width: int
    infinity: int  # `x & mask` is greater for a NaN


def _float(blank: int, quiet: int, infinity: int) -> Pattern:
    """A signalling NaN, which no arithmetic gives, and which arithmetic makes quiet."""
    return Pattern(blank, infinity | (2 * quiet - 1), blank | quiet, 0, infinity)


def _integer(blank: int, nbytes: int, reach: int = 0) -> Pattern:
    ones = 256**nbytes - 1
    return Pattern(blank, ones, blank - (reach >> 8), reach, ones)


_FLOATS = {
    2: _float(0x7DA5, 1 << 9, 0x7C00),
    4: _float(0x7FA5C3D2, 1 << 22, 0x7F800000),
    8: _float(0x7FF5C3D2E1B4A596, 1 << 51, 0x7FF << 52),
}
_INTEGERS = {
    1: _integer(0xA5, 1),
    2: _integer(0xA5C3, 2),
    4: _integer(0xA5C3D2E1, 4, 1 << 18),
    8: _integer(0xA5C3D2E1B4968778, 8, 1 << 36),
}
_CENSUS = """
if (x == blank) {
    atomicAdd(&counts[0], 1ULL);
    unsigned long long from_end = _ind.size() - i;
    if (from_end > counts[4]) atomicMax(&counts[4], from_end);
} else if ((U)((x & mask) - low) <= width) {
    atomicAdd(&counts[1], 1ULL);
} else if ((x & mask) > infinity) {
    atomicAdd(&counts[x == mask ? 2 : 3], 1ULL);
}
"""


class Census(NamedTuple):
    """Counts of an array's elements."""

    blank: int
    derived: int  # computed from a blank
    bare_nans: int  # as a GPU's arithmetic gives in 16 and 32 bits, from a blank or not
    other_nans: int
    first_blank: int  # a flat index


def pattern_of(dtype: np.dtype[Any]) -> Pattern | None:
    if dtype.kind in "fc":
        return _FLOATS.get(dtype.itemsize // (2 if dtype.kind == "c" else 1))
    return _INTEGERS.get(dtype.itemsize) if dtype.kind in "biu" else None


def is_ambiguous(dtype: np.dtype[Any]) -> bool:
    """Whether ordinary data often holds the pattern."""
    return dtype.kind in "iu" and dtype.itemsize < 4


def bits(array: Any) -> list[Any]:
    """Unsigned views of a NumPy or CuPy array: one, or for complex numbers two."""
    parts = (array.real, array.imag) if array.dtype.kind == "c" else (array,)
    return [part.view(f"u{part.itemsize}") for part in parts]


def fill(array: Any, pattern: Pattern) -> None:
    """`array` is all of its block."""
    flat = sys.modules["cupy"].ndarray(array.size, array.dtype, array.data)
    unsigned = flat.view(f"u{array.itemsize // (2 if array.dtype.kind == 'c' else 1)}")
    unsigned.fill(unsigned.dtype.type(pattern.blank))


def census(array: Any) -> Census:
    """Launches on the current stream, and waits for it."""
    pattern, parts = pattern_of(array.dtype), bits(array)
    assert pattern is not None
    counts = sys.modules["cupy"].zeros((len(parts), len(Census._fields)), np.uint64)
    parameters = "U x, U blank, U mask, U low, U width, U infinity"
    kernel = _kernel("census", parameters, "raw uint64 counts", _CENSUS)
    for index, part in enumerate(parts):
        kernel(part, *map(part.dtype.type, pattern), counts[index])
    *totals, from_end = counts.get().max(axis=0).tolist()
    if array.dtype.kind in "iu" and array.itemsize == 4 and totals[0] <= array.size >> 22:
        totals[0] = 0  # no more than random data may hold
    return Census._make((*totals, array.size - from_end))


def replace_blanks(array: Any, value: Any) -> None:
    pattern = pattern_of(array.dtype)
    assert pattern is not None
    kernel = _kernel("replace", "U blank, U value", "U x", "if (x == blank) x = value;")
    for part in bits(array):
        kernel(part.dtype.type(pattern.blank), bits(np.array([value], array.dtype))[0][0], part)


def blank_out_nans(array: Any) -> None:
    """So that what was computed from blanks is followed as they are."""
    pattern = pattern_of(array.dtype)
    assert pattern is not None
    kernel = _kernel("nans", "U blank, U mask, U top", "U x", "if ((x & mask) > top) x = blank;")
    for part in bits(array):
        kernel(*map(part.dtype.type, (pattern.blank, pattern.mask, pattern.infinity)), part)


@functools.cache
def _kernel(name: str, inputs: str, outputs: str, code: str) -> Any:
    return sys.modules["cupy"].ElementwiseKernel(inputs, outputs, code, f"gpudebug_{name}")
