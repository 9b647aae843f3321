"""The files of a job with a process per rank, and their merging into one recording.

Rank 0 writes the path that was asked for, and rank N writes `NAME.rankN.gpudebug` beside it.
"""

import glob
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from gpudebug.store.merge import merge_traces
from gpudebug.store.schema import Schema
from gpudebug.store.tables import context, diagnosis, folded, logs, memory, segments, vitals
from gpudebug.store.tables.training import STEPS
from gpudebug.store.tables.transfers import TRANSFERS
from gpudebug.store.trace import Trace

# The other tables and the blobs refer to call ids, which each process counts for itself.
_FROM_EVERY_RANK = {STEPS.name, TRANSFERS.name} | {
    schema.name
    for module in (context, diagnosis, folded, logs, memory, segments, vitals)
    for schema in vars(module).values()
    if isinstance(schema, Schema)
}


def worker_of(rank: int) -> str:
    return f"rank {rank}"


def is_rank(worker: str) -> bool:
    return worker.startswith("rank ")


def file_of(path: Path, rank: int, restart: int = 0) -> Path:
    """A restarted job gets other names, so that it leaves the evidence of its failure alone."""
    if not (path.name and (rank or restart)):
        return path
    stem = f"{path.stem}.restart{restart}" if restart else path.stem
    is_named = re.search(rf"rank[-_]?0*{rank}(?!\d)", path.name, re.IGNORECASE)
    return path.with_name(stem + (f".rank{rank}" if rank and not is_named else "") + path.suffix)


def files_beside(path: Path) -> list[Path]:
    """Those of the ranks above 0."""
    pattern = re.compile(rf"{re.escape(path.stem)}\.rank\d+{re.escape(path.suffix)}")
    beside = path.parent.glob(f"{glob.escape(path.stem)}.rank*")
    return sorted(file for file in beside if pattern.fullmatch(file.name) and file.is_file())


def merge(ranks: Mapping[int, Trace], lead: int) -> Trace:
    """Memory, vitals, log records, steps and transfers are all ranks'; the rest is `lead`'s."""
    order = sorted(ranks)
    parts = [ranks[rank] if rank == lead else _without_calls(ranks[rank]) for rank in order]
    starts = [part.meta.get("started_ns", 0) for part in parts]
    offsets = [start - min(starts) for start in starts]
    merged = merge_traces(parts, offsets, [worker_of(rank) for rank in order])
    own = {key: value for key, value in ranks[lead].meta.items() if key != "ready_ns"}
    summed = {key: merged.meta[key] for key in {"duration_ns", "dropped_events"} & {*merged.meta}}
    meta = own | summed | {"started_ns": min(starts)}
    return replace(merged, meta=meta, ranks={rank: ranks[rank] for rank in order})


def _without_calls(trace: Trace) -> Trace:
    tables = {name: table for name, table in trace.tables.items() if name in _FROM_EVERY_RANK}
    return Trace(trace.meta, trace.events.without_calls(), tables)
