"""The two guard bands of a block: painting them, and reading what has changed."""

import itertools
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpudebug.capture._recorder import FRONT_BYTES, Padded

# They differ from block to block, or a copy from beyond one array to beyond another would not show.
_COLOURS = itertools.cycle(range(0xA1, 0xB8))
_COPIED_WHOLE_BYTES = 32 << 10
_DEVICE_TO_HOST = 2


@dataclass(frozen=True, slots=True)
class Damage:
    """The changed elements of one band. Indices count from the block's first element."""

    is_past_end: bool
    count: int
    lowest: int
    highest: int
    nearest_value: str
    reaches_edge: bool  # so the writes may have gone on


class Bands:
    """Exists from when something other than CuPy's own code gets a block, until its free."""

    def __init__(self, block: Padded, array: Any, name: str) -> None:
        self.block = block
        self.name = name
        self.dtype: np.dtype[Any] = getattr(array, "dtype", np.dtype("u1"))
        is_whole = getattr(array, "nbytes", block.nbytes) == block.nbytes
        self.shape = getattr(array, "shape", ()) if is_whole else None  # None for a view's
        self.colour = 0  # until it is painted
        self.is_lent = False  # its address has been handed out
        self.checked_after = 0  # so many launches
        self.on_free: Callable[[Bands], object] | None = None

    def __del__(self) -> None:
        if self.on_free:
            self.on_free(self)

    @property
    def size(self) -> int:
        return self.block.nbytes // self.dtype.itemsize

    def distance_to(self, address: int) -> int:
        """0 for an address in the block."""
        start = self.block.address
        return max(start - address, address - start - self.block.nbytes, 0)

    def paint(self) -> None:
        """On the current stream. The block's device must be current, here and in `damage`."""
        cuda, block, colour = sys.modules["cupy"].cuda, self.block, next(_COLOURS)
        stream = cuda.get_current_stream().ptr
        cuda.runtime.memsetAsync(block.address - FRONT_BYTES, colour, FRONT_BYTES, stream)
        cuda.runtime.memsetAsync(block.address + block.nbytes, colour, block.rear, stream)
        self.colour = colour

    def damage(self) -> Iterator[Damage]:
        """The device must be idle."""
        block = self.block
        if block.nbytes <= _COPIED_WHOLE_BYTES:
            whole = _fetch(block.address - FRONT_BYTES, FRONT_BYTES + block.nbytes + block.rear)
            front, rear = whole[:FRONT_BYTES], whole[-block.rear :]
        else:
            front = _fetch(block.address - FRONT_BYTES, FRONT_BYTES)
            rear = _fetch(block.address + block.nbytes, block.rear)
        for band in (front, rear):
            if band.tobytes().count(self.colour) < len(band):
                yield from self._describe(band, band is rear)

    def _describe(self, band: NDArray[np.uint8], is_rear: bool) -> Iterator[Damage]:
        length, spare = divmod(len(band), self.dtype.itemsize)
        band = band[: len(band) - spare] if is_rear else band[spare:]
        changed = np.flatnonzero((band != self.colour).reshape(length, -1).any(axis=1)).tolist()
        if changed:
            start = self.size if is_rear else -length
            value = band.view(self.dtype)[changed[0 if is_rear else -1]]
            reaches_edge = changed[-1] == length - 1 if is_rear else changed[0] == 0
            places = start + changed[0], start + changed[-1]
            yield Damage(is_rear, len(changed), *places, str(value), reaches_edge)


def _fetch(address: int, nbytes: int) -> NDArray[np.uint8]:
    data = np.empty(nbytes, np.uint8)
    sys.modules["cupy"].cuda.runtime.memcpy(data.ctypes.data, address, nbytes, _DEVICE_TO_HOST)
    return data
