"""The folded part of a timeline, where only the highest point of each stretch of time is known."""

from dataclasses import dataclass

import numpy as np

from gpudebug.analysis.memory.folded import true_levels
from gpudebug.analysis.timeline.curve import Curve, Ints
from gpudebug.analysis.timeline.scopes import Scope
from gpudebug.store.trace import Trace


@dataclass(frozen=True)
class Stretches:
    """Arrays with an entry for each stretch, from the recording's start to `until_ns`."""

    until_ns: int
    stretch_ns: int
    start_ns: Ints
    seq: Ints  # the event after which the kept blocks are at their highest
    high_bytes: Ints
    low_bytes: Ints
    missing_bytes: Ints  # how much of `high_bytes` is in folded blocks

    def in_columns(self, x0: float, x1: float, columns: int) -> tuple[Ints, Ints, Ints]:
        """For each of at most `columns` runs of stretches: its first, its highest, and its low."""
        first, last = np.maximum(np.searchsorted(self.start_ns, [x0, x1], "right") - 1, 0)
        width = -(-(last + 1 - first) // columns)
        firsts = np.arange(first, last + 1, width)
        rows = np.minimum(firsts[:, None] + np.arange(width), last)
        highest = firsts + self.high_bytes[rows].argmax(axis=1)
        return firsts, highest, self.low_bytes[rows].min(axis=1)


def folded_stretches(
    trace: Trace, scope: Scope, curve: Curve, unfiltered: bool
) -> Stretches | None:
    """None if the scope has nothing folded.

    The true levels are stored for whole memory spaces. A sum of spaces, or a filtered one, has only
    those of its kept blocks.
    """
    levels = true_levels(trace, scope.has_pool)
    if levels is None:
        return None
    edges = np.searchsorted(curve.book.time_ns, np.append(levels.start_ns, levels.until_ns + 1))
    carried, highest = edges[:-1] - 1, curve.columns(edges).high_seq
    highest = np.where(highest < 0, carried, highest)
    at_start, at_highest = (curve.after(seq).sum(axis=1) for seq in (carried, highest))
    seq, kept = np.where(at_highest > at_start, highest, carried), np.maximum(at_start, at_highest)
    high = low = kept
    if unfiltered and scope.urgency:
        start_bytes = curve.book.start_bytes[scope.has_pool].sum()
        high, low = (
            np.maximum(start_bytes + levels.high_bytes, kept),
            start_bytes + levels.low_bytes,
        )
    return Stretches(
        levels.until_ns, levels.stretch_ns, levels.start_ns, seq, high, low, high - kept
    )
