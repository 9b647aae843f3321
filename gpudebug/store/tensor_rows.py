"""The table of tensors in a recording's folder.

The rows of healthy calls are fixed-size records, in a file for the taps and one for PyTorch's
operators. The rest go to a journal.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from gpudebug.store import recorder_files
from gpudebug.store.schema import Schema
from gpudebug.store.tables.tensors import (
    COUNTS,
    MEASURES,
    RATIONED,
    TENSORS,
    UNINITIALISED,
    shape_text,
)
from gpudebug.store.tensors.dtypes import parse_dtype

FILE = "tensors.bin"
_PLACE = {"op": "str", "expression": "str", "filename": "str", "lineno": "int64"}
# `names` is JSON: "", what the result is assigned to, and the text of each operand.
PLACES = Schema("tensor_places", **_PLACE, names="str")
OPERATORS_FILE = "operators.bin"
OPERATOR_PLACES = Schema("operator_places", **_PLACE, module="str")
FILES = {FILE: PLACES, OPERATORS_FILE: OPERATOR_PLACES}

MOST_AXES = 6
_STATISTICS = [*MEASURES, *COUNTS, "first_nan", "first_inf", "checksum"]
# `Row` of native/tensor_rows.h.
_ROW = np.dtype(
    [
        *[(name, "i8") for name in ("call_id", "step", "time_ns")],
        ("shape", "i8", MOST_AXES),
        *[(name, "i8" if TENSORS.columns[name] == "Int64" else "f8") for name in _STATISTICS],
        *[("place", "i4"), ("slot", "i4")],
        *[(name, "u1") for name in ("name", "type", "ndim", "is_measured", "note", "device", "io")],
    ],
    align=True,
)
_DTYPES: dict[int, np.dtype[Any]] = {
    np.dtype(code).num: np.dtype(code) for code in "?" + np.typecodes["AllInteger"] + "efdgFDG"
}
_BFLOAT16 = 255
_NOTES = ["", UNINITIALISED, RATIONED]


def _dtype(code: int) -> np.dtype[Any]:
    return parse_dtype("bfloat16") if code == _BFLOAT16 else _DTYPES[code]


def count(folder: Path) -> dict[str, int]:
    """How many records there are, in each of the FILES that has any."""
    counts = {}
    for name in (name for name in FILES if (folder / name).exists()):
        with (folder / name).open("rb", buffering=0) as file:
            counts[name] = recorder_files.count_records(file.fileno(), _ROW)
    return {name: count for name, count in counts.items() if count}


def read(
    folder: Path,
    counts: dict[str, int],
    places: dict[str, list[dict[str, Any]]],
    read_journal: Callable[[], pa.Table] | None,
) -> pa.Table:
    """The counted records and the journal's rows, in the order in which their calls began.

    A later row for the same tensor of a call replaces an earlier one.
    """
    parts = [read_journal()] if read_journal else []
    for name, count in counts.items():
        rows = np.fromfile(folder / name, _ROW, count)
        parts.append(_table(rows, FILES[name].build(places[name])))
    table = pa.concat_tables(parts, promote_options="default")
    is_output = pc.equal(table["io"], "output").to_numpy(zero_copy_only=False)
    keys = np.stack(
        [
            table["slot"].to_numpy(),
            is_output,
            table["call_id"].to_numpy(),
            table["time_ns"].to_numpy(),
        ]
    )
    order = np.lexsort(keys)
    is_last = np.append(np.diff(keys[:, order]).any(axis=0), True)[: len(order)]
    return table.take(order[is_last])


def _table(rows: NDArray[Any], places: pa.Table) -> pa.Table:
    rows = rows[rows["place"] < places.num_rows]  # a full disk may have refused the others
    columns = {name: rows[name].astype("i8") for name in ("call_id", "step", "time_ns", "slot")}
    columns |= {
        name: pa.array(rows[name].copy(), mask=rows["is_measured"] == 0) for name in _STATISTICS
    }
    if "names" in places.column_names:
        columns["name"] = _names(rows, places["names"].to_pylist())
        places = places.drop_columns("names")
    columns |= {name: places[name].take(rows["place"].copy()) for name in places.column_names}
    # Hashed, as sorting whole shapes would take longer than all the rest.
    weights = np.uint64(0x9E3779B97F4A7C15) ** np.arange(1, MOST_AXES + 1, dtype="u8")
    hashes = (rows["shape"].astype("u8") @ weights) * np.uint64(65537)
    hashes += rows["type"].astype("u8") * np.uint64(256) + rows["ndim"]
    _, firsts, form = np.unique(hashes, return_index=True, return_inverse=True)
    forms = [(_dtype(row["type"]), row["shape"][: row["ndim"]]) for row in rows[firsts]]
    return pa.table(
        columns
        | {
            "io": _texts(["", "input", "output"], rows["io"]),
            "device": _texts(["host", *(f"cuda:{index}" for index in range(255))], rows["device"]),
            "dtype": _texts([dtype.name for dtype, _ in forms], form),
            "shape": _texts([shape_text(shape) for _, shape in forms], form),
            "nbytes": np.array([shape.prod() * dtype.itemsize for dtype, shape in forms], "i8")[
                form
            ],
            "note": _texts(_NOTES, rows["note"]),
        }
    )


def _names(rows: NDArray[Any], by_place: list[str | None]) -> pa.Array:
    lists = [json.loads(text or '[""]') for text in by_place]
    lengths = np.array(list(map(len, lists)), "i8")
    own = np.where(rows["name"] < lengths[rows["place"]], rows["name"], 0)
    starts = np.cumsum(lengths) - lengths
    return _texts([name for names in lists for name in names], starts[rows["place"]] + own)


def _texts(choices: list[str], chosen: NDArray[Any]) -> pa.Array:
    return pa.array(choices, pa.string()).take(np.ascontiguousarray(chosen))
