"""How far traced memory stood above its start at given times, to compare with samples."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from gpudebug.analysis.memory.folded import true_levels
from gpudebug.analysis.memory.ledger import ledger
from gpudebug.analysis.memory.lines import lines
from gpudebug.analysis.memory.usage import reserved_levels, usage
from gpudebug.analysis.timeline.curve import SIZE_CLASSES, Banding, Curve
from gpudebug.store.trace import Trace

Ints = NDArray[np.int64]


class TracedLevels:
    """Adds up some groups of `usage(trace, "pool")`. Ranges of time include both their ends."""

    end_ns = 2**62  # later than any event

    def __init__(self, trace: Trace, group_ids: Iterable[int]) -> None:
        self._trace, self._book, self._usage = trace, ledger(trace), usage(trace, "pool")
        self._group_ids = list(group_ids)
        self._time_ns = np.maximum.accumulate(self._book.time_ns)
        band_of_pool = np.full(len(self._book.start_bytes), -1, np.int32)
        for band, group_id in enumerate(self._group_ids):
            band_of_pool[self._usage.group_of_pool == group_id] = band
        unused = np.zeros(len(lines(trace).table), np.int32), np.zeros(SIZE_CLASSES, np.int32)
        start = np.zeros(max(len(self._group_ids), 1), np.int64)
        self._curve = Curve(
            self._book, Banding(band_of_pool[self._book.pool_of_lane], *unused, start)
        )

    def at(self, time_ns: Ints) -> Ints:
        """Live bytes, without folded blocks."""
        levels = self._curve.after(np.searchsorted(self._time_ns, time_ns, "right") - 1)
        total: Ints = levels.sum(axis=1)
        return total

    def highest(self, from_ns: Ints, to_ns: Ints) -> Ints:
        """The most live bytes."""
        total: Ints = self._highest_by_group(from_ns, to_ns).sum(axis=1)
        return total

    def most_held(self, from_ns: Ints, to_ns: Ints) -> Ints:
        """The most bytes taken from the driver. A pool that does not tell may keep all it took."""
        held = self._highest_by_group(np.zeros_like(to_ns), to_ns)
        reserved = reserved_levels(self._trace, self._usage.group_of_pool)
        for band, group_id in enumerate(self._group_ids):
            rows = reserved[reserved["group_id"] == group_id]
            if rows.empty:
                continue
            times = np.maximum.accumulate(rows["time_ns"].to_numpy(np.int64))
            levels = rows["reserved_bytes"].to_numpy(np.int64)
            start = levels[0] if times[0] <= self._trace.meta.get("ready_ns", 0) else 0
            start = max(start, self._usage.groups["start_bytes"][group_id])
            firsts, lasts = (np.searchsorted(times, ns, "right") for ns in (from_ns, to_ns))
            held[:, band] = _range_highs(np.append(start, levels), firsts, lasts + 1) - start
        total: Ints = held.sum(axis=1)
        return total

    def _highest_by_group(self, from_ns: Ints, to_ns: Ints) -> Ints:
        firsts = np.searchsorted(self._time_ns, from_ns)
        stops = np.maximum(np.searchsorted(self._time_ns, to_ns, "right"), firsts)
        edges = np.unique([firsts, stops])
        between = self._curve.columns(np.append(edges, edges[-1])).band_highs
        highs: Ints = self._curve.after(firsts - 1)
        busy = stops > firsts
        ranges = (np.searchsorted(edges, seqs[busy]) for seqs in (firsts, stops))
        highs[busy] = _range_highs(between, *ranges).reshape(-1, highs.shape[1])
        for band, group_id in enumerate(self._group_ids):
            if folded := true_levels(self._trace, self._usage.group_of_pool == group_id):
                early = from_ns <= folded.until_ns
                first, last = (
                    (np.searchsorted(folded.start_ns, ns[early], "right") - 1).clip(0)
                    for ns in (from_ns, to_ns)
                )
                true_highs = _range_highs(folded.high_bytes, first, last + 1)
                highs[early, band] = np.maximum(highs[early, band], true_highs)
        return highs


def _range_highs(values: Ints, firsts: Ints, stops: Ints) -> Ints:
    ranges = zip(firsts.tolist(), stops.tolist(), strict=True)
    return np.array([values[a : max(b, a + 1)].max(axis=0) for a, b in ranges], np.int64)
