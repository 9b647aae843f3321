"""The transfers of a running recording, as capture/_recorder_src/transfers.c writes them."""

from pathlib import Path

import numpy as np
import pyarrow as pa

from gpudebug.store.recorder_files import read_records
from gpudebug.store.tables.transfers import KINDS

FILE = "transfers.bin"
_NUMBERS = ("time_ns", "end_time_ns", "count", "nbytes", "wait_ns", "longest_ns")
ROW = np.dtype(
    [*((name, "i8") for name in _NUMBERS), ("stack_id", "i4"), ("library", "u1"), ("kind", "u1")],
    align=True,
)
_LIBRARIES = ("cupy", "torch")


def read(folder: Path) -> pa.Table | None:
    """The rows of TRANSFERS, if there are any. An earlier release's folder has no such file."""
    if not (folder / FILE).exists() or not len(rows := read_records(folder / FILE, ROW)):
        return None
    columns = {name: rows[name].astype(np.int64) for name in (*_NUMBERS, "stack_id")}
    library = pa.array(_LIBRARIES).take(rows["library"].astype(np.int64))
    kind = pa.array(KINDS).take(rows["kind"].astype(np.int64) - 1)
    return pa.table({**columns, "library": library, "kind": kind})
