"""Live bytes in a few bands, with an index that makes any range of events quick to sum up."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gpudebug.analysis.memory.ledger import Ledger
from gpudebug.analysis.timeline import _scan

SIZE_CLASSES = 64  # a size's class is the position of its highest bit
EVENTS_PER_CHUNK_AND_BAND = 32  # which keeps the index under 2 bytes an event

Ints = NDArray[np.int64]


@dataclass(frozen=True)
class Banding:
    """Assigns blocks to bands.

    A block's band is the sum of the entries for its lane, its line and its size. A block is
    left out if the entry for its lane is -1.
    """

    of_lane: NDArray[np.int32]
    of_line: NDArray[np.int32]
    of_size: NDArray[np.int32]
    start_bytes: Ints  # by band
    least_bytes: int = 0
    by_origin: bool = False  # whether lanes of one pool differ, so a free needs its allocation's

    def band(self, lane_id: NDArray[Any], line_id: NDArray[Any], nbytes: NDArray[Any]) -> Ints:
        size_class = np.searchsorted(1 << np.arange(1, SIZE_CLASSES - 1), nbytes, "right")
        band = self.of_lane[lane_id] + self.of_line[line_id] + self.of_size[size_class]
        kept = (self.of_lane[lane_id] >= 0) & (nbytes >= self.least_bytes)
        return np.where(kept, band, -1).astype(np.int64)


@dataclass(frozen=True)
class Totals:
    """Each band's figures over the whole recording, in arrays indexed by band."""

    peak_seq: int  # -1: at the start
    peak_bytes: Ints  # live at the peak of all bands together
    most_bytes: Ints  # the band's own peak
    end_bytes: Ints
    mean_bytes: NDArray[np.float64]  # over events


@dataclass(frozen=True)
class Columns:
    """The highs and lows of each stretch of events that a column of the chart covers."""

    high_seq: Ints  # the event that left the most bytes live, or -1 if the stretch has none
    low_bytes: Ints
    band_highs: Ints  # by stretch and band, counting what was live as the stretch began


def totals(book: Ledger, banding: Banding) -> Totals:
    end, most, at_peak = (banding.start_bytes.copy() for _ in range(3))
    area, peak_seq = np.zeros(len(end)), np.zeros(1, np.int64)
    _call(_scan.totals, book, banding, 1, end, most, at_peak, area, peak_seq)
    mean = banding.start_bytes + area / max(len(book.action), 1)
    return Totals(int(peak_seq[0]), at_peak, most, end, mean)


class Curve:
    """Gives the live bytes of each band after any event, from sums kept per chunk of events."""

    def __init__(self, book: Ledger, banding: Banding) -> None:
        self.book, self.banding = book, banding
        self._bands = len(banding.start_bytes)
        self._chunk = EVENTS_PER_CHUNK_AND_BAND * max(self._bands, 2)
        chunks = len(book.action) // self._chunk + 1
        self._index = [
            np.empty((chunks, width), np.int64) for width in (5, self._bands, self._bands)
        ]
        self._scan(_scan.build, banding.start_bytes.copy())

    def columns(self, edges: ArrayLike) -> Columns:
        """Stretch i holds the events in `range(edges[i], edges[i + 1])`."""
        bounds = np.maximum.accumulate(self._clipped(edges, 0))
        count = len(bounds) - 1
        high_seq, low = np.empty(count, np.int64), np.empty(count, np.int64)
        highs = np.empty((count, self._bands), np.int64)
        self._scan(_scan.columns, bounds, np.empty(self._bands, np.int64), high_seq, low, highs)
        return Columns(high_seq, low, highs)

    def after(self, seqs: ArrayLike) -> Ints:
        """Bytes by event and band, just after each of these events; -1 is the start."""
        wanted = self._clipped(seqs, -1)
        live = np.empty((len(wanted), self._bands), np.int64)
        self._scan(_scan.states, wanted, live)
        return live

    def largest_alive(self, first: int, stop: int, count: int) -> Ints:
        """The allocations of the largest blocks that are alive throughout these events."""
        found = np.full(count, -1, np.int64)
        self._scan(_scan.largest, self._clipped([first, stop], 0), found)
        return found[found >= 0]

    def _clipped(self, seqs: ArrayLike, first: int) -> Ints:
        return np.clip(np.asarray(seqs, np.int64), first, len(self.book.action) + first)

    def _scan(self, function: Callable[..., None], *arrays: NDArray[Any]) -> None:
        _call(function, self.book, self.banding, self._chunk, *self._index, *arrays)


def _call(
    function: Callable[..., None], book: Ledger, banding: Banding, chunk: int, *arrays: NDArray[Any]
) -> None:
    events = (book.lane_id, book.line_id, book.partner, book.delta_bytes)
    lookups = (banding.of_lane, banding.of_line, banding.of_size)
    function(banding.least_bytes, banding.by_origin, chunk, (*events, *lookups, *arrays))
