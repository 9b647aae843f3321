"""Finds the lines whose memory piles up in a loop, from the events and the source alone."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpudebug.analysis.diagnosis.keepers import collected_by_functions
from gpudebug.analysis.diagnosis.loops import Loop, Whose, is_model_call, lasts, loops_around
from gpudebug.analysis.memory.blocks import allocation_seqs
from gpudebug.analysis.memory.folded import folded_event_count
from gpudebug.analysis.memory.inside import first_alike, frames_of
from gpudebug.analysis.memory.ledger import ledger
from gpudebug.analysis.memory.lines import OLDER, lines
from gpudebug.store.events import Action
from gpudebug.store.tables.folded import FOLDED_RUNS
from gpudebug.store.tables.memory import POOLS
from gpudebug.store.trace import Trace

MIN_BYTES = 1 << 20
MIN_PASSES = 6
# Below ALWAYS_BYTES, a line must also have this share of what the recording leaves alive.
MIN_SHARE = 0.02
ALWAYS_BYTES = 16 << 20
MIN_REPLACED_SHARE = 0.45  # as the new blocks may have a wider dtype
_CANDIDATES = 16
_SELF_UPDATE = re.compile(r"""(?:.*: )?([\w.\[\]'"]+) *= *(?:.*\W)?\1(?!\w)|.*\.resize\(""")


@dataclass(frozen=True)
class Growth:
    """A line in a loop whose live memory kept rising, and by how much."""

    worker: str
    device: str
    line_id: int
    nbytes: int
    blocks: int
    loop: Loop = field(compare=False)
    stack_id: int = field(compare=False)  # that left most
    seqs: NDArray[np.int32] = field(compare=False)  # of the blocks that it left alive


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
    middle_seq: int


@dataclass(frozen=True)
class _Leftover:
    """The blocks of one pool that a line left alive."""

    pool_id: int
    line_id: int
    seqs: NDArray[np.int32]
    stack_ids: NDArray[Any]
    enough_bytes: float
    followed: NDArray[Any] | None = None  # the only stacks of the line that count, if not all

    def events(self, trace: Trace) -> NDArray[np.intp]:
        book = ledger(trace)
        own = np.flatnonzero(book.line_id == self.line_id)
        own = own[book.pool_of_lane[book.lane_id[own]] == self.pool_id]
        return own if self.followed is None else _from_stacks(trace, own, self.followed)

    def of_main_stack(self, trace: Trace) -> "_Leftover":
        own = first_alike(trace)[self.stack_ids] == self.main_stack(trace)
        return self._only(self.stack_ids[own])

    def without_setup(self, trace: Trace) -> "_Leftover | None":
        """Without the stacks that allocated only in the first pass, as a late import does."""
        seqs = self.events(trace)
        seqs = seqs[ledger(trace).delta_bytes[seqs] > 0]
        stack_ids, main = trace.events.take("stack_id", seqs), self.of_main_stack(trace)
        alike = first_alike(trace)[stack_ids]
        is_repeated = np.isin(alike, alike[seqs >= main.seqs[1:2].max(initial=0)])
        return None if is_repeated.all() else self._only(np.unique(stack_ids[is_repeated]))

    def _only(self, stack_ids: NDArray[Any]) -> "_Leftover":
        own = np.isin(self.stack_ids, stack_ids)
        return replace(self, seqs=self.seqs[own], stack_ids=self.stack_ids[own], followed=stack_ids)

    def main_stack(self, trace: Trace) -> int:
        """The stack that left most, among those that left many blocks if there are any."""
        alike = first_alike(trace)[self.stack_ids]
        ids, which, counts = np.unique(alike, return_inverse=True, return_counts=True)
        totals = np.bincount(which, ledger(trace).delta_bytes[self.seqs])
        return int(ids[np.lexsort((totals, counts >= MIN_PASSES))[-1]])

    def growth(self, trace: Trace, nbytes: int, blocks: int, loop: Loop) -> Growth:
        pool = trace.table(POOLS).iloc[self.pool_id]
        where = (pool["worker"], pool["device"], self.line_id)
        return Growth(*where, nbytes, blocks, loop, self.main_stack(trace), self.seqs)


def growing_lines(trace: Trace) -> list[Growth]:
    """Lines in a loop whose live memory rose from its first pass to its last, and stayed.

    Largest first. What holds the memory decides whether it is an alarm.
    """
    found = []
    for left in _leftovers(trace):
        growth = _growth_of(trace, left)
        if growth is None and len(left.seqs) >= MIN_PASSES:
            # A solver's workspace, which is freed at the end, hides the rise of the line's floor.
            loops = loops_around(trace, left.main_stack(trace))
            if loops and loops[0].whose != Whose.USER:
                growth = _growth_of(trace, left.of_main_stack(trace))
            elif loops and (steady := left.without_setup(trace)):
                growth = _growth_of(trace, steady)
        found += [growth] if growth else []
    return found


def swept_lines(trace: Trace) -> list[Growth]:
    """Lines in a loop that piled up blocks, lost many at once, and left some; at their highest.

    That is the collector's work if what they left is garbage.
    """
    book, found = ledger(trace), []
    for left in _leftovers(trace):
        if len(left.seqs) < 2:
            continue
        changes = book.delta_bytes[left.events(trace)]
        levels = np.cumsum(changes)
        top, made = int(levels.argmax()), np.append(np.flatnonzero(changes > 0), len(changes))
        if levels[top] >= ALWAYS_BYTES and np.diff(made).max(initial=0) > MIN_PASSES:
            blocks = int(np.sign(changes[: top + 1]).sum())
            for loop in loops_around(trace, left.main_stack(trace))[:1]:
                if loop.whose != Whose.LIBRARY:
                    found.append(left.growth(trace, int(levels[top]), blocks, loop))
    return found


def _growth_of(trace: Trace, left: _Leftover) -> Growth | None:
    stack_id = left.main_stack(trace)
    builds_on_itself = _builds_on_itself(trace, left.line_id, stack_id)
    if len(left.seqs) < MIN_PASSES and not builds_on_itself:
        return None
    loops = loops_around(trace, stack_id)
    loops = [each for each in loops if each.whose != Whose.LIBRARY or collected_by_functions(trace)]
    if not loops:
        return None
    floors = _floors(trace, left.events(trace), left.pool_id, left.stack_ids)
    nbytes = _steady_rise(floors, trace.meta.get("status") != "ok")
    if nbytes < left.enough_bytes or _replaced_bytes(trace, left) >= MIN_REPLACED_SHARE * nbytes:
        return None
    if len(left.seqs) < MIN_PASSES or np.mean(left.seqs <= floors.middle_seq) < 0.1:
        # Blocks that are replaced by larger ones count only if those are built from them.
        # Otherwise the loop is just trying several sizes.
        loop = loops[0] if builds_on_itself else None
    elif floors.middle_bytes < nbytes / 16:
        loop = None  # the last pass's result, on top of a trickle
    else:
        loop = next((each for each in loops if lasts(trace, each, left.seqs)), None)
    return left.growth(trace, nbytes, len(left.seqs), loop) if loop else None


def _leftovers(trace: Trace) -> Iterator[_Leftover]:
    """Of the lines that left most."""
    book, seqs = ledger(trace), allocation_seqs(trace)
    left = seqs[book.partner[seqs] < 0]
    left_bytes = book.delta_bytes[left]
    if len(seqs) + folded_event_count(trace) // 2 < MIN_PASSES or left_bytes.sum() < MIN_BYTES:
        return
    line_count = len(lines(trace).table)
    keys = book.pool_of_lane[book.lane_id[left]].astype(np.int64) * line_count + book.line_id[left]
    keys, key_of = np.unique(keys, return_inverse=True)
    totals = np.bincount(key_of, left_bytes)
    enough = max(MIN_BYTES, min(ALWAYS_BYTES, MIN_SHARE * totals.sum()))
    for at in np.argsort(-totals, kind="stable")[:_CANDIDATES]:
        pool_id, line_id = divmod(int(keys[at]), line_count)
        if totals[at] >= enough and line_id > OLDER:
            own = left[key_of == at]
            yield _Leftover(pool_id, line_id, own, trace.events.take("stack_id", own), enough)


def _builds_on_itself(trace: Trace, line_id: int, stack_id: int) -> bool:
    """As `x = np.append(x, more)` does. A model's cache of keys and values is meant to."""
    update = _SELF_UPDATE.match(lines(trace).table["source"][line_id])
    if not update or "cache" in (update[1] or "").lower():
        return False
    return not any(map(is_model_call, frames_of(trace, stack_id)))


def _replaced_bytes(trace: Trace, left: _Leftover) -> int:
    """What was there before these blocks, and went as they came, as in `d[k] = d[k] / 2`."""
    if len(left.seqs) < MIN_PASSES:
        return 0
    book, first, end = ledger(trace), left.seqs[0], left.seqs[-1]
    if updates_itself := _SELF_UPDATE.match(lines(trace).table["source"][left.line_id]):
        # A table's columns share a block, which goes only after the last has been replaced.
        later = allocation_seqs(trace)
        later = later[np.searchsorted(later, end) :]
        end = later[book.line_id[later] != left.line_id].min(initial=len(book.partner))
    frees = first + np.flatnonzero(book.partner[first:end] < first)
    frees = frees[(book.delta_bytes[frees] < 0) & (book.line_id[frees] != left.line_id)]
    frees = frees[book.pool_of_lane[book.lane_id[frees]] == left.pool_id]
    sizes = -book.delta_bytes[frees]
    if not updates_itself:  # one large temporary of the first pass is not what many blocks replace
        sizes = sizes.clip(None, 2 * book.delta_bytes[left.seqs].max())
    return int(sizes.sum())


def _floors(trace: Trace, own: NDArray[np.intp], pool_id: int, live_stacks: NDArray[Any]) -> Floors:
    """`own` are a line's events, and `live_stacks` those of the blocks that it left alive."""
    book, runs = ledger(trace), trace.table(FOLDED_RUNS)
    runs = runs[(runs["pool_id"] == pool_id) & runs["stack_id"].isin(live_stacks)]
    if len(runs):  # only these stacks tell where their folded allocations lay
        own = _from_stacks(trace, own, live_stacks)
    changes = book.delta_bytes[own]
    made = np.flatnonzero(changes > 0)
    folded = np.append(0, runs["allocations"].cumsum())
    places = np.arange(len(made)) + folded[np.searchsorted(runs["seq"], own[made], "right")]
    count = len(made) + int(folded[-1])
    if len(runs) and len(live_stacks) < MIN_PASSES:
        # One block that replaces itself: those that were kept are samples of its size.
        sizes = _least_from_then_on(changes[made])
        middle = min(int(np.searchsorted(places, count // 2)), len(made) - 1)
        return Floors(sizes, 0, np.arange(len(made)), len(made), sizes[middle], own[made[middle]])
    floor = _least_from_then_on(np.cumsum(changes))
    nbytes = floor[np.append(made[1:] - 1, len(changes) - 1)]
    middle = max(int(np.searchsorted(places, (count - 1) // 2, "right")) - 1, 0)
    return Floors(nbytes, min(floor[0], 0), places, count, nbytes[middle], own[made[middle]])


def _from_stacks(trace: Trace, seqs: NDArray[np.intp], stack_ids: NDArray[Any]) -> NDArray[np.intp]:
    """The events among these whose blocks those stacks made."""
    book = ledger(trace)
    origin = np.where(book.action[seqs] == Action.FREE, book.partner[seqs], seqs)
    return seqs[np.isin(trace.events.take("stack_id", origin), stack_ids)]


def _least_from_then_on(levels: NDArray[np.int64]) -> NDArray[np.int64]:
    return np.minimum.accumulate(levels[::-1])[::-1]


def _steady_rise(floors: Floors, cut_short: bool) -> int:
    """How far the floor rose; 0 unless it did so often, and from the first pass to the last."""
    rises = floors.places[np.diff(floors.nbytes, prepend=floors.first_bytes) > 0]
    if len(rises) < MIN_PASSES:
        return 0
    gaps, last_bytes = np.sort(np.diff(rises)), int(floors.nbytes[-1])
    # Allocations between rises. A pass through a model has many short gaps, and one long one.
    usual = max(np.quantile(gaps, 0.9), gaps[1 - MIN_PASSES])
    to_the_end = floors.count - 1 - rises[-1] < usual * (2 if cut_short else 1)
    throughout = max(rises[0], gaps[-1]) <= max(3 * usual, floors.count / 10)
    keeps_pace = last_bytes - floors.middle_bytes >= last_bytes / 4
    return last_bytes if to_the_end and throughout and keeps_pace else 0
