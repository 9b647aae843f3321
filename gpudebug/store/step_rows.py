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
# A later row renames an earlier one with the same id.
SERIES = Schema("step_series", series="int64", name="str", kind="str")


def count(folder: Path) -> int:
    file = folder / FILE
    return file.stat().st_size // ROW.itemsize if file.exists() else 0


def read(folder: Path, length: int, series: list[dict[str, Any]]) -> pa.Table:
    """The first `length` records as rows of STEPS, by step and then in the order of the series.

    Of a series that was measured several times in a step, the highest value counts.
    """
    rows = np.fromfile(folder / FILE, ROW, length)
    rows = rows[np.lexsort((rows["value"], rows["series"], rows["step"]))]
    rows = rows[np.append((np.diff(rows["step"]) != 0) | (np.diff(rows["series"]) != 0), True)]
    columns = {name: np.ascontiguousarray(rows[name]) for name in ROW.names or ()}
    latest = {row["series"]: row for row in series}
    named = SERIES.build([latest[at] for at in range(len(latest))]).take(columns.pop("series"))
    return pa.table({**columns, "name": named["name"], "kind": named["kind"]})
