"""Memory that piles up: with every pass of a loop, or with every run of a cell."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpudebug import libraries
from gpudebug.analysis.diagnosis import advice, syntax
from gpudebug.analysis.diagnosis.checks import final_check
from gpudebug.analysis.diagnosis.holders import (
    SAVED_FOR_BACKWARD,
    grouped,
    held_by,
    in_words,
    listed,
    place,
    printable,
    records,
)
from gpudebug.analysis.findings import Finding, Kind, Severity
from gpudebug.analysis.memory.blocks import allocation_seqs
from gpudebug.analysis.memory.folded import folded_event_count
from gpudebug.analysis.memory.ledger import ledger
from gpudebug.analysis.memory.lines import OLDER, lines, stack
from gpudebug.store.events import Action
from gpudebug.store.tables.diagnosis import HOLDERS, OUTER_LINES
from gpudebug.store.tables.folded import FOLDED_RUNS
from gpudebug.store.tables.memory import POOLS
from gpudebug.store.trace import Trace
from gpudebug.units import format_bytes, format_count

MIN_BYTES = 1 << 20
MIN_PASSES = 6
# Below ALWAYS_BYTES, a line must also have this share of what the recording leaves alive.
MIN_SHARE = 0.02
ALWAYS_BYTES = 16 << 20
MAX_LINES = 3
_CANDIDATES = 16
_SELF_UPDATE = re.compile(r"(?:.*: )?([\w.]+) *= *(?:.*\W)?\1\b|.*\.resize\(")
_ORDINALS = {2: "second", 3: "third", 4: "fourth", 5: "fifth"}


@dataclass(frozen=True)
class Growth:
    """A line in a loop whose live memory kept rising, and by how much."""

    worker: str
    device: str
    line_id: int
    nbytes: int
    blocks: int


@dataclass(frozen=True)
class Floors:
    """A line's floor after each of its allocations: the least that is live from then on.

    Temporaries do not raise it, and a cache that fills up, a window that slides or a list that is
    emptied each epoch stops raising it.
    """

    nbytes: NDArray[np.int64]
    first_bytes: int
    places: NDArray[np.int64]  # among all `count` allocations, of which some may be folded
    count: int
    middle_bytes: int  # halfway through those


def findings(trace: Trace) -> list[Finding]:
    loops = growing_lines(trace)
    if not loops and HOLDERS.name not in trace.tables:
        return []
    return [_loop_finding(trace, growth) for growth in loops] + _rerun_findings(trace)


def growing_lines(trace: Trace) -> list[Growth]:
    """Lines in a loop whose live memory rose from its first pass to its last, and stayed."""
    book, seqs = ledger(trace), allocation_seqs(trace)
    left = seqs[book.partner[seqs] < 0]
    left_bytes = book.delta_bytes[left]
    if len(seqs) + folded_event_count(trace) // 2 < MIN_PASSES or left_bytes.sum() < MIN_BYTES:
        return []
    line_count = len(lines(trace).table)
    keys = book.pool_of_lane[book.lane_id[left]].astype(np.int64) * line_count + book.line_id[left]
    keys, key_of, counts = np.unique(keys, return_inverse=True, return_counts=True)
    totals = np.bincount(key_of, left_bytes)
    enough = max(MIN_BYTES, min(ALWAYS_BYTES, MIN_SHARE * totals.sum()))
    found = []
    for at in np.argsort(-totals)[:_CANDIDATES]:
        pool_id, line_id = divmod(int(keys[at]), line_count)
        if totals[at] < enough or line_id <= OLDER:
            continue
        # A single block that gets larger counts only if it is built from the previous one.
        # Otherwise the loop is just trying several sizes.
        if counts[at] < MIN_PASSES and not _SELF_UPDATE.match(
            lines(trace).table["source"][line_id]
        ):
            continue
        own = np.flatnonzero(book.line_id == line_id)
        own = own[book.pool_of_lane[book.lane_id[own]] == pool_id]
        stacks = trace.events.take("stack_id", left[key_of == at])
        floors = _floors(trace, own, pool_id, stacks)
        nbytes = _steady_rise(floors, trace.meta.get("status") != "ok")
        last_stack = int(stacks[-1])
        if nbytes >= enough and _in_a_loop(trace, last_stack):
            pool = trace.table(POOLS).iloc[pool_id]
            where = (pool["worker"], pool["device"], line_id)
            found.append(Growth(*where, nbytes, int(counts[at])))
    return found[:MAX_LINES]


def _floors(trace: Trace, own: NDArray[np.intp], pool_id: int, live_stacks: NDArray[Any]) -> Floors:
    """`own` are a line's events, and `live_stacks` those of the blocks that it left alive."""
    book, runs = ledger(trace), trace.table(FOLDED_RUNS)
    runs = runs[(runs["pool_id"] == pool_id) & runs["stack_id"].isin(live_stacks)]
    if len(runs):  # only these stacks tell where their folded allocations lay
        origin = np.where(book.action[own] == Action.FREE, book.partner[own], own)
        own = own[np.isin(trace.events.take("stack_id", origin), live_stacks)]
    changes = book.delta_bytes[own]
    made = np.flatnonzero(changes > 0)
    folded = np.append(0, runs["allocations"].cumsum())
    places = np.arange(len(made)) + folded[np.searchsorted(runs["seq"], own[made], "right")]
    count = len(made) + int(folded[-1])
    if len(runs) and len(live_stacks) < MIN_PASSES:
        # One block that replaces itself: those that were kept are samples of its size.
        sizes = _least_from_then_on(changes[made])
        middle = sizes[min(int(np.searchsorted(places, count // 2)), len(made) - 1)]
        return Floors(sizes, 0, np.arange(len(made)), len(made), middle)
    floor = _least_from_then_on(np.cumsum(changes))
    nbytes = floor[np.append(made[1:] - 1, len(changes) - 1)]
    middle = nbytes[max(np.searchsorted(places, (count - 1) // 2, "right") - 1, 0)]
    return Floors(nbytes, min(floor[0], 0), places, count, middle)


def _least_from_then_on(levels: NDArray[np.int64]) -> NDArray[np.int64]:
    return np.minimum.accumulate(levels[::-1])[::-1]


def _steady_rise(floors: Floors, cut_short: bool) -> int:
    """How far the floor rose; 0 unless it did so often, and from the first pass to the last."""
    rises = floors.places[np.diff(floors.nbytes, prepend=floors.first_bytes) > 0]
    if len(rises) < MIN_PASSES:
        return 0
    gaps, last_bytes = np.diff(rises), int(floors.nbytes[-1])
    usual = np.quantile(gaps, 0.9)  # allocations in a pass
    to_the_end = floors.count - 1 - rises[-1] < usual * (2 if cut_short else 1)
    throughout = max(rises[0], gaps.max()) <= 3 * usual
    keeps_pace = last_bytes - floors.middle_bytes >= last_bytes / 4
    return last_bytes if to_the_end and throughout and keeps_pace else 0


def _in_a_loop(trace: Trace, stack_id: int) -> bool:
    """Whether the stack is in a `for` or `while` of the user's.

    Comprehensions and constructors do not count, because they collect arrays on purpose.
    """
    frames, outer = stack(trace, stack_id), trace.table(OUTER_LINES)
    for frame in records(frames[frames["user"] & ~frames["function"].str.endswith("__init__")]):
        loop = syntax.innermost_loop(trace, frame.filename, frame.lineno)
        # A loop that encloses the whole recording does not count: only one pass was recorded.
        if loop and not outer["lineno"][outer["filename"] == frame.filename].isin(loop).any():
            return True
    return False


def _loop_finding(trace: Trace, growth: Growth) -> Finding:
    line = lines(trace).table.iloc[growth.line_id]
    where = place(line["filename"], line["lineno"], trace.meta.get("filename", ""))
    device = f"{growth.worker} {growth.device}".strip()
    headline = (
        f"Memory grows with every pass of a loop: {where} has added {format_bytes(growth.nbytes)} "
        f"in {format_count(growth.blocks, 'array')} on {device}."
    )
    details, step = (
        [f"    {line['source']}"],
        "if you do not need them all, keep only what you use of each",
    )
    if check := final_check(trace, growth.worker):
        rows = check.holders[check.holders["device"] == growth.device]
        rows = rows[(rows["filename"] == line["filename"]) & (rows["lineno"] == line["lineno"])]
        for row in records(rows.head(1)):
            details.append(f"Held by {held_by(row)}.")
            if row.kind == "view":
                shown, kept = format_bytes(row.view_bytes), format_bytes(row.nbytes)
                copy = libraries.named(row.allocator).copy_method
                step = f"keep a {copy} of each view: they show {shown} and keep {kept} alive"
            elif row.kind == "cycle":
                step = "break the cycle, or call gc.collect() in the loop"
            elif row.path.endswith(SAVED_FOR_BACKWARD):
                step = "keep .item() or .detach() of each result: it holds its whole autograd graph"
    return Finding(
        Severity.WARNING,
        Kind.GROWTH,
        headline,
        details,
        next_step=step,
        filename=line["filename"],
        lineno=line["lineno"],
    )


def _rerun_findings(trace: Trace) -> list[Finding]:
    check = final_check(trace)
    if check is None:
        return []
    run, cell = check.row.run, trace.meta.get("filename", "")
    left = check.holders[check.holders["run"].between(1, run - 1)]
    if left["nbytes"].sum() < MIN_BYTES:
        return []
    runs = [str(number) for number in sorted(set(left["run"]))]
    which = f"runs {in_words(runs)}" if len(runs) > 1 else f"run {runs[0]}"
    which = f"{len(runs)} earlier runs" if len(runs) > 4 else which
    left = grouped(left.assign(run=0))
    what = "cell" if "execution_count" in trace.meta else "code"
    headline = (
        f"This is {f'the {_ORDINALS[run]} run' if run in _ORDINALS else f'run {run}'} of this "
        f"{what}, and {format_bytes(left['nbytes'].sum())} that {which} made is still held by "
        f"{listed(list(left['path']))}."
    )
    details = []
    new = check.holders[check.holders["run"] == run]
    for row in records(new.head(1)):
        added = f"+{format_bytes(row.nbytes)} in {format_count(row.buffers, 'array')}"
        details.append(
            f"Since the last run: {added} "
            f"from {place(row.filename, row.lineno, cell)}, held by {row.path}."
        )
    kept = left[~left["releasable"]]
    if 2 * kept["nbytes"].sum() > left["nbytes"].sum():
        step = advice.clear(kept, new)
    else:
        stale = check.holders[check.holders["releasable"]]
        step = advice.release(int(stale["nbytes"].sum()), check.row.ends_debug, "between the runs")
    filename, lineno = left.iloc[0][["filename", "lineno"]]  # where most of it was made
    return [
        Finding(
            Severity.WARNING,
            Kind.GROWTH,
            headline,
            details,
            printable(left, cell),
            step,
            filename=filename,
            lineno=lineno,
        )
    ]
