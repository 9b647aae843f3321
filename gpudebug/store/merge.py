"""Merges several traces into one, on one clock."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from gpudebug.errors import FormatError
from gpudebug.store.events import COLUMNS, MAX_EVENTS, Events
from gpudebug.store.tables.context import LIBRARY_LINES, NOTES, SOURCES
from gpudebug.store.tables.memory import LANES, OLDER_BLOCKS, POOLS, RESERVED, STACKS
from gpudebug.store.trace import Trace

# A column with one of these names holds row positions in that table; negative means none.
_ID_COLUMNS = {"pool_id": POOLS, "lane_id": LANES, "stack_id": STACKS, "caller_id": STACKS}
_WITHOUT_WORKER = {
    table.name for table in (LANES, STACKS, RESERVED, OLDER_BLOCKS, SOURCES, LIBRARY_LINES, NOTES)
}
_UNIQUE_BY = {SOURCES.name: "filename", NOTES.name: "text"}


@dataclass(frozen=True)
class _Part:
    """One of the traces being merged, and how its ids and times change."""

    trace: Trace
    offset_ns: int
    worker: str
    first_ids: dict[str, int]  # by id column: what the part's id 0 becomes
    positions: NDArray[np.int32]  # the merged `seq` of each of its events


def merge_traces(
    parts: Sequence[Trace], offsets_ns: Sequence[int], workers: Sequence[str] | None = None
) -> Trace:
    """Events in time order, each part's own order kept, and ties going to the earlier part.

    Tables are concatenated. Their `time_ns` and `*_time_ns` columns move by the part's offset;
    `seq`, `pool_id`, `lane_id`, `stack_id` and `caller_id` are renumbered. A worker that is not ""
    becomes the `worker` column of its part's tables. `meta` is the first part's, with the longest
    duration and all dropped events. Call ids and blobs stay as they are, so at most one part may
    have calls. The parts are read lazily, and must stay readable.
    """
    if sum(len(part.events) for part in parts) > MAX_EVENTS:
        raise FormatError(f"Together these recordings have more than {MAX_EVENTS:,} events.")
    time_ns, positions = _interleave(parts, offsets_ns)
    placed: list[_Part] = []
    next_ids = dict.fromkeys(_ID_COLUMNS, 0)
    pieces: dict[str, list[pa.Table]] = defaultdict(list)
    for trace, offset_ns, worker, seqs in zip(
        parts, offsets_ns, workers or [""] * len(parts), positions, strict=True
    ):
        part = _Part(trace, int(offset_ns), worker, dict(next_ids), seqs)
        placed.append(part)
        tables = {name: trace.stored_table(name) for name in trace.tables}
        for name, table in tables.items():
            pieces[name].append(_moved(name, table, part, time_ns))
        for column, schema in _ID_COLUMNS.items():
            next_ids[column] += len(tables.get(schema.name) or ())
    return Trace(
        _meta(placed),
        Events(len(time_ns), partial(_read, placed)),
        {name: _joined(name, tables) for name, tables in pieces.items()},
        {name: blob for part in parts[::-1] for name, blob in part.blobs.items()},
    )


def _interleave(
    parts: Sequence[Trace], offsets_ns: Sequence[int]
) -> tuple[NDArray[np.int64], list[NDArray[np.int32]]]:
    time_ns = np.concatenate(
        [
            np.maximum.accumulate(part.events.read("time_ns")) + int(offset)
            for part, offset in zip(parts, offsets_ns, strict=True)
        ]
    )
    order = np.argsort(time_ns, kind="stable")  # timsort, which only merges the sorted runs
    positions = np.empty(len(order), np.int32)
    positions[order] = np.arange(len(order), dtype=np.int32)
    ends = np.cumsum([len(part.events) for part in parts])
    return time_ns[order], np.split(positions, ends[:-1])


def _read(parts: list[_Part], name: str, start: int, stop: int) -> NDArray[Any]:
    merged = np.empty(stop - start, COLUMNS[name])
    for part in parts:
        first, last = np.searchsorted(part.positions, np.array([start, stop], np.int32))
        values = part.trace.events.read(name, int(first), int(last))
        if name == "time_ns":
            values += part.offset_ns
        elif part.first_ids.get(name):
            np.add(values, part.first_ids[name], out=values, where=values >= 0)
        merged[part.positions[first:last] - start] = values
    return merged


def _moved(name: str, table: pa.Table, part: _Part, merged_time_ns: NDArray[np.int64]) -> pa.Table:
    columns = dict(zip(table.column_names, table.columns, strict=True))
    for column, values in columns.items():
        if column == "time_ns" or column.endswith("_time_ns"):
            columns[column] = pc.add(values, part.offset_ns)
        elif part.first_ids.get(column):
            renumbered = pc.add(values, part.first_ids[column])
            columns[column] = pc.if_else(pc.less(values, 0), values, renumbered)
    if "seq" in columns:
        columns["seq"] = _merged_seqs(columns["seq"], columns.get("time_ns"), part, merged_time_ns)
    if part.worker and name not in _WITHOUT_WORKER:
        columns["worker"] = pa.repeat(part.worker, len(table))
    return pa.table(columns)


def _merged_seqs(seqs: Any, times: Any, part: _Part, merged_time_ns: NDArray[np.int64]) -> Any:
    """The new `seq` of each row.

    A row stays between the same two events of its own part, and its time places it among the events
    of the other parts.
    """
    own = seqs.fill_null(-1).to_numpy()
    bounds = np.concatenate([[-1], part.positions, [len(merged_time_ns)]])
    index = np.clip(own, 0, len(part.positions))
    merged = bounds[index + 1]
    if times is not None:
        time_ns = times.fill_null(0).to_numpy()
        earlier = np.maximum(np.searchsorted(merged_time_ns, time_ns), bounds[index] + 1)
        at_its_event = np.searchsorted(merged_time_ns, time_ns, "right") > merged
        merged = np.where(at_its_event, merged, np.minimum(earlier, merged))
    return pa.array(np.where(own < 0, own, merged), pa.int64(), mask=seqs.is_null().to_numpy())


def _joined(name: str, tables: list[pa.Table]) -> pa.Table:
    table = pa.concat_tables(tables, promote_options="permissive")
    if _UNIQUE_BY.get(name) in table.column_names:
        keys = table[_UNIQUE_BY[name]].to_pandas()
        # If a part has several rows for a file, the last counts, as it does in a single trace.
        source = np.repeat(np.arange(len(tables)), [len(piece) for piece in tables])
        first_source = (
            keys.to_frame().assign(source=source).groupby(keys)["source"].transform("min")
        )
        table = table.filter(pa.array(source == first_source.to_numpy()))
    return table


def _meta(parts: list[_Part]) -> dict[str, Any]:
    meta = dict(parts[0].trace.meta)
    timed = [part for part in parts if "duration_ns" in part.trace.meta]
    if timed:
        meta["duration_ns"] = max(part.trace.meta["duration_ns"] + part.offset_ns for part in timed)
    if dropped := sum(part.trace.meta.get("dropped_events", 0) for part in parts):
        meta["dropped_events"] = dropped
    return meta
