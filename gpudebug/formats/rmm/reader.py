"""RMM logs of every version, alone or as a set of per-device files.

These all load:

- RMM 0.13 and later, with or without `Thread`, and `rmm.csv_log()`, whose `Location` is the line.
- A header that is missing, repeated, in any letter case or order, or has further columns.
- A title, other output between the rows, or a logger's prefix before them.
- UTF-8 with or without a BOM, and any kind of line ending.
- A spreadsheet's separators, quotes, grouped digits and times (layout.py and values.py).
- A file whose last line or gzip stream is cut, up to the cut.

A file whose name has no `.dev<N>` is taken to be of cuda:0. Sizes are those that RMM was asked for.
"""

import itertools
import os
import re
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from gpudebug.analysis.memory.ledger import ledger
from gpudebug.errors import FormatError
from gpudebug.formats import large_file
from gpudebug.formats.rmm import clock, layout, names, values
from gpudebug.formats.rmm.scan import Scan, line_at
from gpudebug.store.events import Action, Events
from gpudebug.store.merge import merge_traces
from gpudebug.store.tables.context import NOTES
from gpudebug.store.tables.memory import LANES, POOLS, SPACE, STACKS
from gpudebug.store.trace import Trace
from gpudebug.units import format_count

DESCRIPTION = "RMM logs"
MAX_FILES = 10_000
MAX_PREAMBLE_BYTES = 64 << 20  # of other output, such as Spark's, before the first row

_CLUE = re.compile(
    rb"(?:alloc(?:ate)?|free|failure|action|pointer|event type)\"? *(?:[,;\t|]|\r?\n)"
)
_MAX_CLUES = 200

Note = tuple[str, str]


def claims(path: Path, head: bytes) -> bool:
    return any(map(_is_log, names.candidates(path)))


def read(path: Path) -> Trace:
    files = list(filter(_is_log, names.candidates(path)))
    if len(files) > MAX_FILES:
        raise FormatError(f"{path} stands for more than {MAX_FILES:,} logs, which is the limit.")
    notes: list[Note] = []
    parts, starts, periods, lost = [], [], set(), 0
    for file, worker in zip(files, _workers(files), strict=True):
        scan = Scan(file)
        notes += _skipped(scan)
        lost += scan.damaged.count + scan.cut_short
        part, start = _trace(scan, worker, notes)
        parts.append(part)
        starts.append(start)
        if len(part.events):
            periods.add(None if start is None else scan.period_ns)
    meta: dict[str, Any] = {"origin": "rmm", "title": path.name or str(path)}
    if lost:
        meta["dropped_events"] = lost
    if len(periods) == 1 and (period := next(iter(periods))) is not None:
        first = clock.earliest([start for start in starts if start is not None], period)
        offsets = [0 if s is None else (s - first) % (period or 2**63) for s in starts]
        meta["clock_start_ns"] = first % values.DAY_NS
    else:
        offsets = list(itertools.accumulate((len(part.events) for part in parts[:-1]), initial=0))
        parts = [_untimed(part) for part in parts]
        meta["timed"] = not periods
    trace = parts[0] if len(parts) == 1 else merge_traces(parts, offsets)
    trace.meta = meta | {"duration_ns": int(trace.events.read("time_ns", -1).sum())}
    trace.inputs = files
    notes += _unpaired(trace) + _unread_siblings(path)
    rows = [{"kind": kind, "text": text} for kind, text in notes]
    trace.tables = {**trace.tables, NOTES.name: NOTES.build(rows)}
    return trace


def _is_log(file: Path) -> bool:
    seen, clues, rest = 0, 0, b""
    with closing(large_file.pieces(file, 2**62)) as pieces, suppress(large_file.CutShortError):
        for piece in pieces:
            data, seen = rest + piece, seen + len(piece)
            # Only a program's own output runs on for this long, and it spells rows as RMM does.
            promising = not rest or b",allocate," in data or b",Action," in data
            for clue in _CLUE.finditer(data.lower() if promising else b""):
                start = max(data.rfind(end, 0, clue.start()) for end in b"\r\n") + 1
                if _begins_log(line_at(data, start)):
                    return True
                if (clues := clues + 1) > _MAX_CLUES:
                    return False
            if seen > MAX_PREAMBLE_BYTES or b"\0" in piece:
                break
            rest = data[-1000:]
    return False


def _begins_log(line: str) -> bool:
    try:
        return bool(layout.from_header(line) or layout.from_row(line))
    except values.AmbiguousValueError:
        return True


def _workers(files: list[Path]) -> list[str]:
    """Files with different base names come from different processes, such as Dask's workers."""
    root = os.path.commonpath([file.absolute().parent for file in files])
    bases = [file.absolute().with_name(names.split(file)[0]).relative_to(root) for file in files]
    if len(set(bases)) == 1:
        return [""] * len(files)
    stems = [str(base.with_suffix("")) for base in bases]
    return stems if len(set(stems)) == len(set(bases)) else list(map(str, bases))


def _skipped(scan: Scan) -> list[Note]:
    foreign, damaged, name = scan.foreign, scan.damaged, scan.path.name
    if damaged.count > 1 and not len(scan.columns["action"]):
        raise FormatError(
            f"{scan.path} has no readable row. Line {damaged.line:,}: {damaged.cause}."
        )
    notes = []
    if foreign.count:
        skipped = format_count(foreign.count, "line")
        notes.append(f"{name}: skipped {skipped} of other text, first at line {foreign.line:,}.")
    if damaged.count:
        skipped = format_count(damaged.count, "damaged line")
        notes.append(f"{name}: skipped {skipped}, first at line {damaged.line:,}: {damaged.cause}.")
    if scan.cut_short:
        notes.append(f"{name} is cut short: its gzip data does not end. It was read up to the cut.")
    return [("dropped", text) for text in notes]


def _trace(scan: Scan, worker: str, notes: list[Note]) -> tuple[Trace, int | None]:
    """One file with times from its first row, and that row's clock reading if there is one."""
    lanes = pd.DataFrame(list(scan.lanes), columns=list(layout.Lane._fields), dtype=object)
    device = lanes["device"].replace("", names.split(scan.path)[1] or "cuda:0")
    lanes = lanes.assign(
        worker=lanes["worker"].replace("", worker),
        device=device,
        allocator=lanes["allocator"].replace("", "rmm"),
        memory=lanes["memory"].where(
            lanes["memory"] != "", np.where(device == "host", "host", "device")
        ),
    )
    lanes["pool_id"] = lanes.groupby(SPACE, sort=False).ngroup()
    tables = {
        POOLS.name: POOLS.build(lanes.drop_duplicates("pool_id").assign(pool="default")),
        LANES.name: LANES.build(lanes),
    }
    columns, pool_of_lane = scan.columns, lanes["pool_id"].to_numpy(np.int32)
    start = _settle_times(scan, pool_of_lane, notes)
    if len(columns["action"]) and columns["action"].max() == values.REALLOCATE:
        columns = _without_reallocations(scan, pool_of_lane, notes)
    if (lanes["location"] != "").any():
        stack_of_lane, locations = pd.factorize(lanes["location"].mask(lanes["location"] == ""))
        tables[STACKS.name] = STACKS.build([_frame(location) for location in locations])
        columns["stack_id"] = stack_of_lane.astype(np.int32)[columns["lane_id"]]
    return Trace({}, Events.from_arrays(**columns), tables), start


def _frame(location: str) -> dict[str, Any]:
    match = re.fullmatch(r"(.*):(\d{1,9})", location)
    filename, lineno = (match[1], int(match[2])) if match else (location, 0)
    return {"caller_id": -1, "filename": filename, "lineno": lineno, "user": True}


def _settle_times(scan: Scan, pool_of_lane: NDArray[np.int32], notes: list[Note]) -> int | None:
    columns, name = scan.columns, scan.path.name
    timed = columns["time_ns"].max(initial=-1) >= 0
    if scan.untimed.count and {"time", "seconds"} & set(scan.layout.columns):
        rows = format_count(scan.untimed.count, "row")
        effect = "Each has the time of the row before" if timed else "Events are only numbered"
        cause = f"no readable time in {rows}, first at line {scan.untimed.line:,}"
        notes.append(("info", f"{name}: {cause}. {effect}."))
    if not timed:
        return None
    unwrapped = clock.unwrap(columns["time_ns"], scan.period_ns)
    time_ns, lane_id, back = unwrapped.time_ns, columns["lane_id"], unwrapped.stepped_back
    if len(unwrapped.doubtful):
        unit = "day" if scan.period_ns == values.DAY_NS else "hour"
        cause = f"the time jumps back, which is read as the next {unit}"
        other = "A clock change, a second run in the same file or sorted rows would look the same"
        notes.append(
            ("info", f"{name}, line {scan.line_of(unwrapped.doubtful[0]):,}: {cause}. {other}.")
        )
    if len(in_one_thread := back[lane_id[back] == lane_id[back - 1]]):
        cause = "the time steps back within one thread. Rows are taken in the file's order"
        effect = "if they were sorted, the results are wrong"
        notes.append(
            ("info", f"{name}, line {scan.line_of(in_one_thread[0]):,}: {cause}; {effect}.")
        )
    if len(back) and pool_of_lane.max() > 0:  # our own live log gets PyTorch's rows in batches
        own_order = pd.Series(time_ns).groupby(pool_of_lane[lane_id]).cummax().to_numpy()
        order = np.argsort(own_order, kind="stable")
        columns.update({column: array[order] for column, array in columns.items()})
    if len(back):
        np.maximum.accumulate(columns["time_ns"], out=columns["time_ns"])
    start = int(columns["time_ns"][0])
    columns["time_ns"] -= start
    return start


def _without_reallocations(
    scan: Scan, pool_of_lane: NDArray[np.int32], notes: list[Note]
) -> dict[str, NDArray[Any]]:
    """Turns `Realloc` rows into ordinary events.

    Such a row gives only the new address, so the old block is freed only if it had the same one.
    """
    columns = scan.columns
    action = pd.Series(columns["action"])
    previous = action.groupby([pool_of_lane[columns["lane_id"]], columns["address"]]).shift()
    reallocated = (action == values.REALLOCATE).to_numpy()
    in_place = reallocated & previous.isin([Action.ALLOCATE, values.REALLOCATE]).to_numpy()
    if len(moved := np.flatnonzero(reallocated & ~in_place)):
        cause = "a Realloc does not say which block it replaced, so that block is shown as live"
        notes.append(("info", f"{scan.path.name}, line {scan.line_of(moved[0]):,}: {cause}."))
    columns["action"][reallocated] = Action.ALLOCATE
    rows = np.flatnonzero(in_place)
    return {
        name: np.insert(array, rows, Action.FREE if name == "action" else array[rows])
        for name, array in columns.items()
    }


def _untimed(part: Trace) -> Trace:
    def read(name: str, start: int, stop: int) -> NDArray[Any]:
        return np.arange(start, stop) if name == "time_ns" else part.events.read(name, start, stop)

    return Trace(part.meta, Events(len(part.events), read), part.tables)


def _unpaired(trace: Trace) -> list[Note]:
    book, notes = ledger(trace), []
    if older := int((book.older["address"] != 0).sum()):
        notes.append(
            f"The log starts late: {format_count(older, 'block')} freed in it came from before. "
            "Older blocks that were never freed cannot be seen."
        )
    never_freed = np.flatnonzero((book.partner < 0) & (book.action == Action.ALLOCATE))
    if len(never_freed):
        address = trace.events.read("address")
        suspects = np.flatnonzero(pd.Series(address, copy=False).isin(address[never_freed]))
        suspects = suspects[(book.action[suspects] == Action.ALLOCATE) & (address[suspects] != 0)]
        pool_id = book.pool_of_lane[book.lane_id[suspects]]
        reused = pd.DataFrame({"pool": pool_id, "address": address[suspects]}).duplicated(
            keep="last"
        )
        if count := int((book.partner[suspects[reused]] < 0).sum()):
            notes.append(
                f"The address of {format_count(count, 'live block')} was allocated again: frees "
                "are missing, or the log holds several runs. Such blocks are shown as live."
            )
    return [("info", text) for text in notes]


def _unread_siblings(path: Path) -> list[Note]:
    if not path.is_file() or names.split(path)[1]:
        return []
    newer = [
        file.name for file in names.members(path) if file.stat().st_mtime > path.stat().st_mtime
    ]
    text = f"Only {path.name} was read. Newer per-device logs lie beside it: {', '.join(newer)}."
    return [("info", text)] if newer else []
