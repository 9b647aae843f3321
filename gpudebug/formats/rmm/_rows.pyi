from typing import Any

import numpy as np
from numpy.typing import NDArray

def parse(
    data: bytes,
    offset: int,
    roles: bytes,
    separator: bytes,
    known_lanes: NDArray[Any],
    rows: NDArray[Any],
    /,
) -> tuple[int, int, int, int, int]:
    """Reads lines from `offset` until `rows` is full or the data ends.

    Returns the rows filled, the next offset, the lines read, how many of those were foreign, and
    the index of the first foreign one. Blank and foreign lines fill no row.
    """

def format(events: NDArray[np.uint64], lanes: list[tuple[bytes, bytes]], /) -> bytes:
    """`lanes` holds, by lane id, what comes before the time and after the size."""
