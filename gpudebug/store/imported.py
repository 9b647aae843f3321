"""Events that reach a running recording late and in batches, such as PyTorch's history.

They are staged as a trace of their own, with its own ids, and merged in whenever the recording's
folder is read. A saved recording holds only the result.
"""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gpudebug.store import recorder_files
from gpudebug.store.event_file import EventFile
from gpudebug.store.events import COLUMNS, Events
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
STAGING = {BATCHES.name, *(staged.name for staged in STAGED.values())}

EVENTS_FILE = "imported.bin"
# Where a folder of the first release has the events, as records of EVENT.
EVENTS_BLOB = "imported_events.log"
EVENT = np.dtype(
    [
        (name, COLUMNS[name])
        for name in ("time_ns", "action", "lane_id", "address", "nbytes", "stack_id")
    ]
)


def split(trace: Trace, log: EventFile | None) -> tuple[Trace, Trace]:
    """Separates what the recorder wrote from what was staged, whose events are in `log`."""
    if STAGING.isdisjoint(trace.tables):
        return trace, Trace()
    own = Trace(
        trace.meta,
        trace.events,
        {name: table for name, table in trace.tables.items() if name not in STAGING},
        {name: blob for name, blob in trace.blobs.items() if name != EVENTS_BLOB},
    )
    batches = trace.table(BATCHES)
    data = trace.blob(EVENTS_BLOB) if EVENTS_BLOB in trace.blobs else np.empty(0, np.uint8)
    tables: dict[str, pa.Table] = {
        table.name: trace.stored_table(staged.name) or table.build([])
        for table, staged in STAGED.items()
    }
    present = {name: len(table) for name, table in tables.items()}
    present["events"] = log.recorded_count if log else len(data) // EVENT.itemsize
    whole = batches[(batches[list(present)] <= list(present.values())).all(axis=1)]
    if whole.empty:
        return own, Trace()
    lengths = whole.iloc[-1]
    tables = {name: table[: lengths[name]] for name, table in tables.items()}
    meta = trace.meta | {"dropped_events": int(lengths["dropped_events"])}
    if log is None:
        records = data[: lengths["events"] * EVENT.itemsize].view(EVENT)
        return own, Trace(meta, events_of(records), tables)
    tables = {name: log.renumbered(table) for name, table in tables.items()}
    folded = log.folded_tables(LANES.frame(tables[LANES.name])["pool_id"].to_numpy())
    return own, Trace(meta, log.events(int(lengths["events"])), tables | folded)


def as_recorded(records: NDArray[Any]) -> NDArray[np.uint8]:
    """Records of EVENT as the bytes that `Recorder.import_events` takes."""
    recorded = np.zeros(len(records), recorder_files.EVENT)
    recorded[list(EVENT.names or ())] = records
    recorded["requested_bytes"], recorded["call_id"] = records["nbytes"], -1
    return recorded.view(np.uint8)


def events_of(records: NDArray[Any]) -> Events:
    return Events.from_arrays(**{name: records[name] for name in EVENT.names or ()})
