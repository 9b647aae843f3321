"""Chooses the rows that a long run keeps, in memory that depends only on the number of series."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpudebug.store.step_rows import ROW

Rows = NDArray[Any]  # records of ROW

FULL_STEPS = 1000
SPIKE = 2.0  # times a series' usual highest value
JUMP = 1.5  # times its value in the step before


def stride(step: int, full_steps: int = FULL_STEPS) -> int:
    """The length of the stretch that has this step. It doubles whenever the run's length does."""
    return 1 << (step // full_steps).bit_length()


def highest_of_each(rows: Rows) -> Rows:
    """One row for each series, in the order in which they first appear. NaN is the highest."""
    series = rows["series"]
    if len(set(series.tolist())) == len(rows):
        return rows
    ordered = rows[np.lexsort((rows["value"], series))]
    highest: Rows = ordered[np.append(np.diff(ordered["series"]) != 0, True)]
    return highest[np.argsort(np.unique(series, return_index=True)[1])]


def _grown(array: NDArray[Any], length: int, fill: Any) -> NDArray[Any]:
    """The array, filled up to at least this length."""
    if len(array) >= length:
        return array
    return np.concatenate([array, np.full(length - len(array), fill, array.dtype)])


class Thinning:
    """Of each stretch of steps it keeps each series' highest row, and besides that every spike."""

    def __init__(self) -> None:
        self.full_steps = FULL_STEPS
        self._stretch_end = 0
        self._held, self._latest = np.zeros(0, ROW), np.zeros(0, ROW)
        self._highest = np.zeros(0)  # of this stretch, or -1
        self._earlier = np.zeros((2, 0))  # the same, of the two stretches before

    def add(self, step: int, rows: Rows) -> Rows:
        """Takes a row each of some series, and gives the rows to write now."""
        if step < self.full_steps - 2 or not len(rows):
            return rows
        series = rows["series"]
        self._make_room(int(series.max()) + 1)
        ended = rows[:0]
        if step >= self._stretch_end:
            ended = self._held[self._highest >= 0]
            self._earlier = np.stack([self._earlier[1], self._highest])
            self._highest = np.full(len(self._highest), -1.0)
            self._stretch_end = step + stride(step, self.full_steps)
        size, before = _size(rows), _size(self._latest[series])
        with np.errstate(over="ignore"):
            is_spike = (size > SPIKE * self._earlier.min(0)[series]) & (size > JUMP * before)
        is_spike |= np.isnan(rows["value"]) > np.isnan(self._latest["value"][series])
        is_spike |= step < self.full_steps
        is_highest = (size > self._highest[series]) & (~is_spike | (step < self.full_steps))
        self._held[series[is_highest]] = rows[is_highest]
        self._highest[series[is_highest]] = size[is_highest]
        self._latest[series] = rows
        return np.concatenate([ended, rows[is_spike]])

    def rest(self) -> Rows:
        """What is held of the stretch that has not ended, and each series' last row."""
        return np.concatenate([self._held[self._highest >= 0], self._latest[self._highest >= 0]])

    def _make_room(self, length: int) -> None:
        if length > len(self._held):
            blank = np.zeros((), ROW)
            self._held = _grown(self._held, length, blank)
            self._latest = _grown(self._latest, length, blank)
            self._highest = _grown(self._highest, length, -1)
            self._earlier = np.stack([_grown(each, length, np.inf) for each in self._earlier])


def _size(rows: Rows) -> NDArray[np.float64]:
    return np.where(np.isnan(rows["value"]), np.inf, np.abs(rows["value"]))
