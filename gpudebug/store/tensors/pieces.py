"""Goes through a large array with bounded memory."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

PIECE_VALUES = 1 << 16  # as float64, a few of these stay in the processor's cache
_RUN_VALUES = 32


def pieces(array: NDArray[Any]) -> Iterator[NDArray[Any]]:
    """The array in flat pieces, in row-major order. Arrays of one shape are cut alike."""
    return (view.reshape(-1) for view in views(array, PIECE_VALUES))


def views(array: NDArray[Any], most_items: int) -> Iterator[NDArray[Any]]:
    """Views that cover the array in row-major order."""
    if array.size <= most_items:
        yield array
    elif rows := most_items // (array.size // len(array)):
        yield from (array[start : start + rows] for start in range(0, len(array), rows))
    else:
        for row in array:
            yield from views(row, most_items)


def sample(array: NDArray[Any], count: int) -> NDArray[Any]:
    """All the values, or the same `count` of them each time.

    They are taken in short runs, to touch few pages.
    """
    if array.size <= count:
        return array.reshape(-1)
    starts = np.sort(np.random.default_rng(0).integers(0, array.size, count // _RUN_VALUES))
    chosen = np.add.outer(starts, np.arange(_RUN_VALUES)).reshape(-1) % array.size
    return array[np.unravel_index(chosen, array.shape)]


def widened(values: NDArray[Any]) -> NDArray[Any]:
    """As float64 or complex128."""
    with np.errstate(all="ignore"):
        return values.astype(np.complex128 if values.dtype.kind == "c" else np.float64)
