"""The vitals' history cut to what a sparkline shows, in the same room however long the run."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from gpudebug.analysis.vitals import KEY, as_number, history
from gpudebug.store.trace import Trace

BUCKETS = 160
MAX_SERIES = 600


@dataclass
class Series:
    """One vital's latest value, and its history in buckets of time."""

    worker: str
    name: str
    attr: str
    sampled: bool
    value: str = ""
    type: str = "str"
    is_older: bool = False  # it was set before this run, and not since
    # By bucket, in order: the least, greatest and last number. All are NaN if none was finite.
    buckets: dict[int, tuple[float, float, float]] = field(default_factory=dict)

    def add(self, bucket: int, low: float, high: float, last: float) -> None:
        if known := self.buckets.get(bucket):
            # Written so that a number is chosen over a NaN on either side.
            low = known[0] if known[0] < low or math.isnan(low) else low
            high = known[1] if known[1] > high or math.isnan(high) else high
        self.buckets[bucket] = (low, high, last)


class Board:
    """The history of all vitals, in a fixed number of buckets.

    When time outgrows the buckets, pairs of them are joined, and their extremes are kept.
    """

    def __init__(self) -> None:
        self.series: dict[tuple[str, str, str], Series] = {}
        self.bucket_ns = 1
        self.end_ns = 0
        self.overflowed = False  # there were more than MAX_SERIES

    def add(
        self, time_ns: int, name: str, attr: str, value: str, type: str, sampled: bool, worker: str
    ) -> None:
        self.advance(time_ns)
        if series := self._series(worker, name, attr, sampled):
            series.value, series.type, series.is_older = value, type, False
            number = as_number(value)
            number = number if math.isfinite(number) else math.nan
            if series.buckets or not math.isnan(number):
                series.add(self.end_ns // self.bucket_ns, number, number, number)

    def advance(self, time_ns: int) -> None:
        self.end_ns = max(self.end_ns, time_ns)
        factor = 1 << (self.end_ns // (self.bucket_ns * BUCKETS)).bit_length()
        if factor == 1:
            return
        self.bucket_ns *= factor
        for series in self.series.values():
            finer, series.buckets = series.buckets, {}
            for bucket, numbers in finer.items():
                series.add(bucket // factor, *numbers)

    def _series(self, worker: str, name: str, attr: str, sampled: bool) -> Series | None:
        key = (worker, name, attr)
        if key not in self.series:
            if len(self.series) >= MAX_SERIES:
                self.overflowed = True
                return None
            self.series[key] = Series(*key, sampled)
        return self.series[key]


@dataclass(frozen=True)
class Cursor:
    """A moment, and the value and type that each vital had then."""

    time_ns: int
    values: dict[tuple[str, str, str], tuple[str, str]]


def values_at(trace: Trace, time_ns: int) -> Cursor:
    """From the rows themselves, since a bucket also holds later values."""
    rows = history(trace)
    rows = rows.iloc[: rows["time_ns"].searchsorted(time_ns, "right")]
    latest = rows.drop_duplicates(KEY, keep="last")[[*KEY, "value", "type"]].to_numpy().tolist()
    return Cursor(time_ns, {tuple(row[:3]): tuple(row[3:]) for row in latest})


def board_of(trace: Trace) -> Board:
    rows, board = history(trace), Board()
    if rows.empty:
        return board
    board.advance(max(int(rows["time_ns"].max()), trace.meta.get("duration_ns", 0)))
    buckets = rows["time_ns"].to_numpy().clip(0) // board.bucket_ns
    numbers = np.where(np.isfinite(rows["number"].to_numpy()), rows["number"], np.nan)
    sampled, values, types = (rows[name].array for name in ("sampled", "value", "type"))
    keys = [rows[name].array for name in KEY]
    for where in _alike(keys):
        worker, name, attr = (texts[where[0]] for texts in keys)
        if not (series := board._series(worker, name, attr, bool(sampled[where[-1]]))):
            break
        series.value, series.type = values[where[-1]], types[where[-1]]
        own = numbers[where]
        if np.isnan(own).all():
            continue
        used, starts = np.unique(buckets[where], return_index=True)
        lasts = own[np.append(starts[1:], len(own)) - 1]
        reduced = np.stack([np.fmin.reduceat(own, starts), np.fmax.reduceat(own, starts), lasts], 1)
        series.buckets = dict(zip(used.tolist(), map(tuple, reduced.tolist()), strict=True))
    return board


def _alike(keys: list[Any]) -> list[Any]:
    """The positions of each key's rows, as `groupby` would give them with far more ado."""
    codes = np.zeros(len(keys[0]), np.int64)
    for column in keys:
        codes = pd.factorize(codes * len(codes) + column.factorize()[0])[0]
    return np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1])
