"""What a long recording folded, and what a report says about it.

Blocks of 1 MiB or more are kept whole, and that size doubles while too many have it. So are the
blocks that were live at each peak, at each pool's first and last failure, and at the end. Calls
in the folded part have no `allocated_bytes`.

The rest of a recording shares the bound on disk. Calls, their saved inputs and kept tensors stop
when a quarter of it is left, though the search for NaN goes on. A table has up to a sixteenth.
From half of that, vitals are sampled, log records are kept only from ERROR up, tensors are listed
only where a NaN or inf began, and PyTorch's segments are noted only by their net change.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from gpudebug import libraries
from gpudebug.analysis.findings import Finding, Kind, Severity
from gpudebug.analysis.memory.ledger import checked_ids
from gpudebug.analysis.memory.lines import lines
from gpudebug.errors import FormatError
from gpudebug.store.tables.folded import FOLDED_LEVELS, FOLDED_TOTALS, FOLDS
from gpudebug.store.tables.memory import POOLS, SPACE, STACKS
from gpudebug.store.trace import Trace
from gpudebug.units import format_bytes, format_count, format_duration

MAX_STRETCHES = 1 << 20  # far more than a recorder makes


@dataclass(frozen=True)
class Levels:
    """A memory space's live bytes in each folded stretch, less those at the recording's start."""

    until_ns: int
    stretch_ns: int
    start_ns: NDArray[np.int64]
    high_bytes: NDArray[np.int64]
    low_bytes: NDArray[np.int64]


def folded_until_ns(trace: Trace) -> int:
    """The time after which no event was folded; -1 if none was."""
    if FOLDS.name not in trace.tables:
        return -1
    return int(trace.table(FOLDS)["time_ns"].to_numpy().max(initial=-1))


def true_levels(trace: Trace, has_pool: NDArray[np.bool_]) -> Levels | None:
    """Those of these pools' space, or of the coarsest of their spaces. None if none was folded."""
    if FOLDS.name not in trace.tables:
        return None
    folds, spaces = trace.table(FOLDS), trace.table(POOLS)[SPACE]
    folds = folds[folds["pool_id"].isin(np.flatnonzero(has_pool))]
    if folds.empty:
        return None
    coarsest = folds.iloc[folds["stretch_ns"].to_numpy().argmax()]
    pool_id, stretch_ns = int(coarsest["pool_id"]), int(coarsest["stretch_ns"])
    until_ns = int(folds["time_ns"].max())
    rows = trace.table(FOLDED_LEVELS)
    same_space = spaces.index[(spaces == spaces.iloc[pool_id]).all(axis=1)]
    rows = rows[rows["pool_id"].isin(same_space)]
    if rows.empty or stretch_ns <= 0 or not 0 <= until_ns // stretch_ns <= MAX_STRETCHES:
        raise FormatError("The recording is damaged: its folded part has no usable levels.")
    times = rows["time_ns"].to_numpy()
    start_ns = np.arange(-(-times[0] % stretch_ns), until_ns + 1, stretch_ns)
    row = np.searchsorted(times, start_ns, "right") - 1
    carried = np.where(row < 0, 0, rows["end_bytes"].to_numpy()[row])
    high, low = (
        np.where(times[row] == start_ns, rows[name].to_numpy()[row], carried)
        for name in ("high_bytes", "low_bytes")
    )
    return Levels(until_ns, stretch_ns, start_ns, high, low)


def folded_totals(trace: Trace) -> pd.DataFrame:
    """The rows of FOLDED_TOTALS, with `frees` and `line_id`."""
    return trace.derived(_with_lines)


def folded_event_count(trace: Trace) -> int:
    if FOLDED_TOTALS.name not in trace.tables:
        return 0
    totals = trace.table(FOLDED_TOTALS)
    return 2 * int(totals["allocations"].sum()) + int(totals["failures"].sum())


def what_was_folded(trace: Trace) -> str:
    """A sentence, or "" if nothing was."""
    if not folded_event_count(trace):
        return ""
    totals = trace.table(FOLDED_TOTALS)
    what = format_count(int(totals["allocations"].sum()), "freed block")
    if failures := int(totals["failures"].sum()):
        what += f" and {format_count(failures, 'failure')}"
    until = format_duration(folded_until_ns(trace))
    return f"To save disk space, the first {until} were folded: of {what}, only totals remain."


def findings(trace: Trace) -> list[Finding]:
    if not (headline := what_was_folded(trace)):
        return []
    folds = trace.table(FOLDS)
    stretch_ns, large_bytes = (
        int(folds[name].to_numpy().max(initial=0)) for name in ("stretch_ns", "large_bytes")
    )
    extent = " up to where the recording stops" if trace.meta.get("dropped_events") else ""
    details = [
        "Counts and totals by line, each memory space's peak and what is still live "
        f"are exact{extent}.",
        f"That part of the timeline shows the highest point of every {format_duration(stretch_ns)}"
        f", and has every block of {format_bytes(large_bytes)} or more.",
    ]
    if len(inexact_devices(trace)):
        details.append("A device's peak over PyTorch and another allocator may be too low.")
    step = "to keep every event, raise --max-disk-bytes (max_disk_bytes=)"
    if spare_bytes := trace.meta.get("spare_disk_bytes"):
        details.append(f"The disk could spare only {format_bytes(spare_bytes)}.")
        step = "to keep every event, make room, or set GPUDEBUG_CACHE_DIR to another disk"
    return [Finding(Severity.REMARK, Kind.FOLDED, headline, details, next_step=step)]


def inexact_devices(trace: Trace) -> pd.DataFrame:
    """The worker, device and memory whose peak over all allocators may be too low.

    Imported events are folded apart from the recorder's, so no fold saw the sum of both.
    """
    pools, key = trace.table(POOLS), ["worker", "device", "memory"]
    pools = pools.assign(
        folded=pools.index.isin(trace.table(FOLDED_TOTALS)["pool_id"]),
        imported=(pools["memory"] != "host")
        & np.array([libraries.named(name).records_segments for name in pools["allocator"]], bool),
    )
    devices = pools.groupby(key, as_index=False).agg({"folded": "any", "imported": "nunique"})
    return devices.loc[devices["folded"] & (devices["imported"] > 1), key]


def _with_lines(trace: Trace) -> pd.DataFrame:
    totals = trace.table(FOLDED_TOTALS)
    checked_ids(totals["pool_id"].to_numpy(), 0, len(trace.table(POOLS)), "pool")
    stack_ids = checked_ids(totals["stack_id"].to_numpy(), -1, len(trace.table(STACKS)), "stack")
    return totals.assign(frees=totals["allocations"], line_id=lines(trace).of_stack[stack_ids])
