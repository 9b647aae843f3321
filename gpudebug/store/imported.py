"""Events that reach a running recording late and in batches, such as PyTorch's history.

They are staged as a trace of their own, with its own ids, and merged in whenever the recording's
folder is read. A saved recording holds only the result.
"""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gpudebug.store.events import COLUMNS, Events
from gpudebug.store.merge import merge_traces
from gpudebug.store.schema import Schema
from gpudebug.store.tables.memory import LANES, OLDER_BLOCKS, POOLS, RESERVED, STACKS
from gpudebug.store.tables.segments import DEVICE_FREE, SEGMENT_CHANGES
from gpudebug.store.trace import Trace

TABLES = (POOLS, LANES, STACKS, OLDER_BLOCKS, RESERVED, SEGMENT_CHANGES, DEVICE_FREE)
STAGED = {table: Schema(f"imported_{table.name}", **table.columns) for table in TABLES}

# Written after each batch: how long every table then was. Files are read one after another while
# they grow, and a process can die between two of them, so only a whole batch counts.
BATCHES = Schema(
    "imported_batches",
    events="int64",
    dropped_events="int64",
    **{table.name: "int64" for table in TABLES},
)

EVENTS_BLOB = "imported_events.log"
EVENT = np.dtype(
    [
        (name, COLUMNS[name])
        for name in ("time_ns", "action", "lane_id", "address", "nbytes", "stack_id")
    ]
)


def merge(trace: Trace) -> Trace:
    """Merges the staged events into the trace, and drops the staging tables."""
    own, imported = split(trace)
    return merge_traces([own, imported], [0, 0]) if imported.tables else own


def split(trace: Trace) -> tuple[Trace, Trace]:
    """Separates what the recorder wrote from what was staged. Each only grows at its end."""
    staging = {BATCHES.name, *(staged.name for staged in STAGED.values())}
    own = Trace(
        trace.meta,
        trace.events,
        {name: table for name, table in trace.tables.items() if name not in staging},
        {name: blob for name, blob in trace.blobs.items() if name != EVENTS_BLOB},
    )
    batches = trace.table(BATCHES)
    data = trace.blob(EVENTS_BLOB) if EVENTS_BLOB in trace.blobs else np.empty(0, np.uint8)
    tables: dict[str, pa.Table] = {
        table.name: trace.stored_table(staged.name) or table.build([])
        for table, staged in STAGED.items()
    }
    present = {"events": len(data) // EVENT.itemsize} | {n: len(t) for n, t in tables.items()}
    whole = batches[(batches[list(present)] <= list(present.values())).all(axis=1)]
    if whole.empty:
        return own, Trace()
    lengths = whole.iloc[-1]
    records = data[: lengths["events"] * EVENT.itemsize].view(EVENT)
    meta = trace.meta | {"dropped_events": int(lengths["dropped_events"])}
    return own, Trace(meta, events_of(records), {n: t[: lengths[n]] for n, t in tables.items()})


def events_of(records: NDArray[Any]) -> Events:
    return Events.from_arrays(**{name: records[name] for name in EVENT.names or ()})
