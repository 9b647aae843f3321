"""Allocation events as columns, each read only when it is asked for."""

from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray


class Action(IntEnum):
    """What an event did."""

    ALLOCATE = 1
    FREE = 2
    FAILURE = 3


ACTION_NAMES = {Action.ALLOCATE: "allocate", Action.FREE: "free", Action.FAILURE: "failure"}

# An event's `seq` is its position. Times never decrease, and count from the recording's start.
# A free that has its allocation in the recording takes size and stack from there.
COLUMNS: dict[str, np.dtype[Any]] = {
    "time_ns": np.dtype(np.int64),
    "action": np.dtype(np.uint8),
    "lane_id": np.dtype(np.int32),
    "address": np.dtype(np.uint64),
    "nbytes": np.dtype(np.int64),
    "requested_bytes": np.dtype(np.int64),
    "stack_id": np.dtype(np.int32),  # -1: none
    "call_id": np.dtype(np.int32),  # -1: none
}
MAX_EVENTS = 2**31 - 1


class Events:
    """The allocation events of a trace, as columns.

    `read(name, start, stop)` makes a new array each time, so callers decide what stays in memory.
    """

    def __init__(
        self,
        length: int,
        read: Callable[[str, int, int], NDArray[Any]],
        read_together: Callable[[Sequence[str], int, int], list[NDArray[Any]]] | None = None,
    ) -> None:
        self._length = length
        self._read = read
        self._read_together = read_together

    def __len__(self) -> int:
        return self._length

    def read(self, name: str, start: int = 0, stop: int | None = None) -> NDArray[Any]:
        start, stop, _ = slice(start, stop).indices(self._length)
        if stop <= start:
            return np.empty(0, COLUMNS[name])
        return self._read(name, start, stop)

    def read_whole(self, *names: str) -> list[NDArray[Any]]:
        """Several columns; from a source that is stored by row, in one pass."""
        if self._read_together:
            return self._read_together(names, 0, self._length)
        return [self.read(name) for name in names]

    def take(self, name: str, seqs: ArrayLike) -> NDArray[Any]:
        """A column's values at these events, reading only the stretches that hold them."""
        wanted = np.asarray(seqs, np.int64)
        values = np.empty(len(wanted), COLUMNS[name])
        stretches = wanted >> 18
        for stretch in np.unique(stretches):
            here = stretches == stretch
            first = int(wanted[here].min())
            values[here] = self.read(name, first, int(wanted[here].max()) + 1)[wanted[here] - first]
        return values

    def without_calls(self) -> "Events":
        """The same events, with no `call_id`."""

        def read(name: str, start: int, stop: int) -> NDArray[Any]:
            if name == "call_id":
                return np.full(stop - start, -1, COLUMNS[name])
            return self.read(name, start, stop)

        return Events(self._length, read)

    @classmethod
    def from_arrays(cls, **columns: ArrayLike) -> "Events":
        """Events from whole columns.

        If they are not given, `requested_bytes` is `nbytes`, stack and call ids are -1, and other
        columns are 0.
        """
        arrays = {name: np.asarray(values, COLUMNS[name]) for name, values in columns.items()}
        if "nbytes" in arrays:
            arrays.setdefault("requested_bytes", arrays["nbytes"])

        def read(name: str, start: int, stop: int) -> NDArray[Any]:
            if name in arrays:
                return arrays[name][start:stop].copy()
            absent = -1 if name in ("stack_id", "call_id") else 0
            return np.full(stop - start, absent, COLUMNS[name])

        return cls(len(arrays.get("action", ())), read)
