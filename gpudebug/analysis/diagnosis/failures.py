"""Picks the failed allocations that a report explains, and gathers the evidence for each."""

import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from gpudebug import libraries
from gpudebug.analysis.diagnosis.balance import Sheet
from gpudebug.analysis.diagnosis.checks import Check, check_between, final_check
from gpudebug.analysis.diagnosis.holders import records
from gpudebug.analysis.memory import segments
from gpudebug.analysis.memory.ledger import ledger
from gpudebug.analysis.memory.lines import lines
from gpudebug.store.events import Action
from gpudebug.store.tables.diagnosis import HOLDERS, POOL_STATES
from gpudebug.store.tables.folded import FOLDED_TOTALS
from gpudebug.store.tables.memory import LANES, POOLS, RESERVED
from gpudebug.store.tables.segments import DEVICE_FREE, SEGMENT_CHANGES
from gpudebug.store.trace import Trace
from gpudebug.units import parse_bytes

MAX_FAILURES = 3
_STRETCH = 1 << 16  # events at a time, so that a long recording needs no more memory
_OUT_OF_MEMORY = re.compile(
    r"^\w*MemoryError:|out.of.memory|_ALLOC_FAILED|bad_alloc|ErrorMemoryAllocation"
    r"|can't allocate memory",
    re.IGNORECASE,
)
_ON_HOST = re.compile(r"^_?(Array)?MemoryError: ($|Unable to allocate)|CPUAllocator")
_SIZE_IN_MESSAGE = re.compile(r"allocat\w+ (\d[\d,]*\.?\d*) ?(?:bytes|([KMGTP]iB))")


@dataclass(frozen=True)
class Failure:
    """One failed allocation, with the state of its pool and its device at that time."""

    seq: int | None  # None: no traced allocator saw it, and it is known only from the error
    worker: str
    task: str
    device: str
    allocator: str
    memory: str
    requested_bytes: int | None
    filename: str
    lineno: int
    fatal: bool
    count: int = 1  # of failures in this pool
    retried: bool = False  # a later request of this size or more succeeded
    live_bytes: int = 0  # in this pool, then
    peak_bytes: int = 0  # in this pool, at any time
    check: Check | None = None
    pool: Any = None  # a row of POOL_STATES
    free_bytes: int | None = None  # on the device

    @property
    def sheet(self) -> Sheet | None:
        return self.check.sheets.get(self.device) if self.check else None

    @property
    def holders(self) -> pd.DataFrame:
        if self.check is None:
            return HOLDERS.frame(None)
        rows = self.check.holders
        rows = rows[(rows["device"] == self.device) & (rows["memory"] == self.memory)]
        if self.check.row.moment == "end":  # by now, the frames that were running are a traceback
            rows = rows.assign(releasable=rows["releasable"] & (rows["kind"] != "traceback"))
        return rows


def is_out_of_memory(error: dict[str, Any] | None) -> bool:
    """`error` is as in a trace's metadata."""
    return bool(error and _OUT_OF_MEMORY.search(error_text(error)))


def error_text(error: dict[str, Any] | None) -> str:
    return f"{error.get('type')}: {error.get('message', '')}" if error else ""


def failures(trace: Trace) -> list[Failure]:
    """The failure that ended the code, if any, and then the first of each other pool."""
    book, error, end = ledger(trace), trace.meta.get("error"), final_check(trace)
    seqs = np.flatnonzero(book.action == Action.FAILURE)
    pool_ids = book.pool_of_lane[book.lane_id[seqs]]
    found = []
    if is_out_of_memory(error) or (end and end.row.out_of_memory):
        last = _examine(trace, seqs, int(seqs[-1]), fatal=True) if len(seqs) else None
        found.append(last if last and _explains(last, error or {}) else _unseen(error or {}, end))
    elif len(seqs) and _may_have_ended_at(trace, int(seqs[-1])):
        found.append(_examine(trace, seqs, int(seqs[-1]), fatal=True))
    told = pool_ids[-1] if found and found[0].seq is not None else -1
    for first in np.sort(np.unique(pool_ids, return_index=True)[1]):
        if pool_ids[first] != told and len(found) < MAX_FAILURES:
            found.append(_examine(trace, seqs, int(seqs[first]), fatal=False))
    return found


def _may_have_ended_at(trace: Trace, seq: int) -> bool:
    """Whether the ending was not recorded and no allocation came after this failure."""
    told = trace.meta.get("origin") == "capture" and trace.meta.get("status") != "unfinished"
    return not told and not (ledger(trace).action[seq:] == Action.ALLOCATE).any()


def _explains(failure: Failure, error: dict[str, Any]) -> bool:
    """Whether this failure raised `error`. Code may survive one and die of an untraced one."""
    elsewhere = (failure.filename, failure.lineno) != (error.get("filename"), error.get("lineno"))
    on_host = bool(_ON_HOST.search(error_text(error)))
    if failure.worker or not elsewhere:
        return True
    return not failure.retried and on_host == (failure.memory == "host")


def _unseen(error: dict[str, Any], check: Check | None) -> Failure:
    text = error_text(error)
    size = _SIZE_IN_MESSAGE.search(text)
    gpus = [sheet for sheet in check.sheets.values() if sheet.device != "host"] if check else []
    only_gpu = gpus[0].device if len(gpus) == 1 else ""  # the error does not say which GPU
    device = "host" if _ON_HOST.search(text) else only_gpu
    sheet = check.sheets.get(device) if check else None
    return Failure(
        seq=None,
        worker="",
        task="",
        device=device,
        allocator="",
        memory="host" if device == "host" else "device",
        requested_bytes=size and parse_bytes(size[1].replace(",", "") + (size[2] or "")),
        filename=error.get("filename", ""),
        lineno=error.get("lineno", 0),
        fatal=True,
        check=check,
        pool=_failed_pool(check, device, "numpy") if device == "host" else None,
        free_bytes=sheet.free_bytes if sheet else None,
    )


def _examine(trace: Trace, seqs: Any, seq: int, fatal: bool) -> Failure:
    book = ledger(trace)
    lane = trace.table(LANES).iloc[book.lane_id[seq]]
    pool_id, pools = int(lane["pool_id"]), trace.table(POOLS)
    space, line = pools.iloc[pool_id], lines(trace).table.iloc[book.line_id[seq]]
    requested = int(trace.events.take("nbytes", [seq])[0])
    own_lanes = book.pool_of_lane == pool_id
    live, peak, largest_since = _levels(trace, own_lanes, int(book.start_bytes[pool_id]), seq)

    workers = pools["worker"].to_numpy()[book.pool_of_lane[book.lane_id[seqs]]]
    later = seqs[(seqs > seq) & (workers == space["worker"])]
    until = int(later[0]) if len(later) else len(book.action)
    check = check_between(trace, space["worker"], seq, until)
    if check is None and (fatal or space["device"] == "host"):
        check = final_check(trace, space["worker"])
    failure = Failure(
        seq=seq,
        worker=space["worker"],
        task=lane["task"],
        device=space["device"],
        allocator=space["allocator"],
        memory=space["memory"],
        requested_bytes=requested,
        filename=line["filename"],
        lineno=int(line["lineno"]),
        fatal=fatal,
        count=int(own_lanes[book.lane_id[seqs]].sum()) + _folded_failures(trace, pool_id),
        retried=largest_since >= max(requested, 1),
        live_bytes=live,
        peak_bytes=peak,
        check=check,
    )
    pool = _failed_pool(check, failure.device, failure.allocator)
    if pool is None or libraries.named(failure.allocator).records_segments:
        pool = _pool_from_events(trace, failure, pool_id, int(lane["stream"]), pool)
    noted = trace.table(DEVICE_FREE)
    noted = noted[noted["seq"] == seq]
    free_bytes = failure.sheet.free_bytes if failure.sheet else None
    if check and check.row.moment == "end" and not fatal:
        free_bytes = None  # the code went on, so this is no longer what it was
    if len(noted):
        free_bytes = int(noted["free_bytes"].iloc[0])
    return replace(failure, pool=pool, free_bytes=free_bytes)


def _folded_failures(trace: Trace, pool_id: int) -> int:
    totals = trace.table(FOLDED_TOTALS)
    return int(totals["failures"][totals["pool_id"] == pool_id].sum())


def _levels(trace: Trace, own_lanes: Any, start_bytes: int, seq: int) -> tuple[int, int, int]:
    """A pool's live bytes at `seq`, its peak, and its largest allocation after `seq`."""
    book = ledger(trace)
    live = level = peak = start_bytes
    largest_since = 0
    for first in range(0, len(book.action), _STRETCH):
        part = slice(first, first + _STRETCH)
        changes = np.where(own_lanes[book.lane_id[part]], book.delta_bytes[part], 0)
        levels = level + np.cumsum(changes)
        if first <= seq < part.stop:
            live = int(levels[seq - first])
        largest_since = int(changes[max(seq - first, 0) :].max(initial=largest_since))
        level, peak = int(levels[-1]), max(peak, int(levels.max()))
    return live, peak, largest_since


def _failed_pool(check: Check | None, device: str, allocator: str) -> Any:
    if check is None:
        return None
    pools = check.pools[(check.pools["device"] == device) & (check.pools["allocator"] == allocator)]
    if libraries.named(allocator).has_several_pools:
        pools = pools[pools["failed"]]
    room = (pools["limit_bytes"] - pools["limited_bytes"]).fillna(np.iinfo(np.int64).max)
    return records(pools.loc[[room.idxmin()]])[0] if len(pools) else None


def _pool_from_events(trace: Trace, failure: Failure, pool_id: int, stream: int, seen: Any) -> Any:
    """What the recording itself says about the pool, in the shape of a row of POOL_STATES."""
    reserved = trace.table(RESERVED)
    reserved = reserved[(reserved["pool_id"] == pool_id) & (reserved["seq"] <= failure.seq)]
    if reserved.empty:
        return seen
    held = int(reserved.sort_values("seq", kind="stable")["reserved_bytes"].iloc[-1])
    limit = seen.limit_bytes if seen else trace.table(POOLS)["limit_bytes"].iloc[pool_id]
    row: dict[str, Any] = {
        "allocator": failure.allocator,
        "used_bytes": min(failure.live_bytes, held),
        "reserved_bytes": held,
        "limited_bytes": held,
        "limit_bytes": None if pd.isna(limit) else int(limit),
        "counted": not pd.isna(trace.table(POOLS)["start_bytes"].iloc[pool_id]),
    }
    if SEGMENT_CHANGES.name in trace.tables:
        table = segments.segments_table(trace, failure.seq)
        if len(table := table[table["pool_id"] == pool_id]):
            others = table[(table["stream"] != stream) & (table["free_bytes"] > 0)]
            row |= {
                "used_bytes": held - int(table["free_bytes"].sum()),
                "counted": True,
                "other_stream_bytes": int(others["free_bytes"].sum()),
                "other_streams": others["stream"].nunique(),
            }
    return records(POOL_STATES.frame(POOL_STATES.build([row])))[0]
