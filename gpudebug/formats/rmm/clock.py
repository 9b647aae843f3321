"""From clock readings without a date to times that never decrease."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gpudebug.formats.rmm.values import SECOND_NS

# Threads read the clock and then wait for the file, so rows can be a little out of order.
JITTER_NS = 60 * SECOND_NS


@dataclass(frozen=True)
class Unwrapped:
    time_ns: NDArray[np.int64]  # may still step back by up to JITTER_NS
    stepped_back: NDArray[np.intp]  # rows that are a little earlier than the row before
    doubtful: NDArray[np.intp]  # rows taken as a new day, though a clock change would fit too


def unwrap(readings: NDArray[np.int64], period_ns: int) -> Unwrapped:
    """Makes the readings continue past midnight, in place.

    A missing one (-1) repeats its neighbour.
    """
    if readings.min() < 0:
        known = readings >= 0
        nearest = np.where(known, np.arange(len(readings)), np.argmax(known))
        readings[:] = readings[np.maximum.accumulate(nearest)]
    odd = readings[1:] < readings[:-1]
    if period_ns and odd.any():
        odd |= np.diff(readings) > period_ns - JITTER_NS
    rows = np.flatnonzero(odd) + 1
    steps = readings[rows] - readings[rows - 1]
    if not period_ns:
        return Unwrapped(readings, rows, rows[:0])
    # A long step forward is a row from just before midnight, written after one from just after.
    wraps = np.where(steps > 0, -1, steps < -JITTER_NS)
    if wraps.any():
        lengths = np.diff(rows, prepend=0, append=len(readings))
        readings += np.repeat(np.cumsum(np.append(0, wraps)) * period_ns, lengths)
    return Unwrapped(readings, rows[wraps <= 0], rows[(wraps > 0) & (steps > -period_ns // 2)])


def earliest(starts: Sequence[int], period_ns: int) -> int:
    """Which of several files' first readings came first.

    The readings have no date, so this is the one that makes them all lie closest together.
    """
    if not period_ns:
        return min(starts)
    ordered = np.sort(starts)
    gaps = np.diff(ordered, prepend=ordered[-1] - period_ns)
    return int(ordered[np.argmax(gaps)])
