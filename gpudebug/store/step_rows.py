"""The steps of a running recording: fixed-size records, written a step at a time."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from gpudebug.store.schema import Schema

FILE = "steps.bin"
ROW = np.dtype(
    [
        *[("step", "<i8"), ("time_ns", "<i8"), ("series", "<i4"), ("skipped", "?")],
        *[("value", "<f8"), ("rms", "<f4"), ("abs_max", "<f4")],
    ]
)
SERIES = Schema("step_series", name="str", kind="str")  # a row's position is its id


def count(folder: Path) -> int:
    file = folder / FILE
    return file.stat().st_size // ROW.itemsize if file.exists() else 0


def read(folder: Path, length: int, series: list[dict[str, Any]]) -> pa.Table:
    """The first `length` records as rows of STEPS, by step and then in the order of the series."""
    rows = np.fromfile(folder / FILE, ROW, length)
    rows = rows[np.lexsort((rows["series"], rows["step"]))]
    columns = {name: np.ascontiguousarray(rows[name]) for name in ROW.names or ()}
    named = SERIES.build(series).take(columns.pop("series"))
    return pa.table({**columns, "name": named["name"], "kind": named["kind"]})
