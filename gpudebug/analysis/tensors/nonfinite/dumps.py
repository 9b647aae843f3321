"""Finds the origins in another tool's dumps, reading no further than the first NaN."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from gpudebug.analysis.tensors.nonfinite.calls import (
    Buffer,
    HostValues,
    MeasuredCall,
    Reading,
    Role,
    Tensor,
    fingerprint,
)
from gpudebug.analysis.tensors.nonfinite.lineage import Lineage
from gpudebug.analysis.tensors.nonfinite.operations import role_of
from gpudebug.analysis.tensors.statistics import Statistics
from gpudebug.errors import GpudebugError
from gpudebug.store.tables.tensors import MEASURES, measured_rows, parse_shape, tensor_listing
from gpudebug.store.tensors.arrays import row_array
from gpudebug.store.tensors.dtypes import parse_dtype
from gpudebug.store.trace import Trace

_COUNTS = ["nan_count", "posinf_count", "neginf_count"]
_MAX_BATCH_ROWS = 4096


class DumpSearch:
    """A search for NaN and inf that can be resumed where a report's limited one stopped."""

    def __init__(self, trace: Trace) -> None:
        listing = tensor_listing(trace)
        call_ids = listing["call_id"].fillna(-1).to_numpy(np.int64)
        self._ends = np.append(np.flatnonzero(np.diff(call_ids)) + 1, len(listing))
        self.lineage = Lineage()
        self._buffers: dict[Hashable, Buffer] = defaultdict(Buffer)
        self.rows_read = 0
        self.row_count = len(listing)

    def run(self, trace: Trace, stop: int) -> None:
        while self.rows_read < stop and not self.lineage.found_nan:
            wanted = min(stop, self.rows_read + min(16 + self.rows_read, _MAX_BATCH_ROWS))
            end = int(self._ends[np.searchsorted(self._ends, wanted)])
            rows = measured_rows(trace, range(self.rows_read, end))
            for call in _suspects(trace, rows, self._buffers):
                if not self.lineage.found_nan:
                    self.lineage.add(call)
            self.rows_read = end


def _suspects(
    trace: Trace, rows: pd.DataFrame, buffers: dict[Hashable, Buffer]
) -> Iterator[MeasuredCall]:
    """The calls with a non-finite tensor."""
    rows = rows.assign(call_id=rows["call_id"].fillna(-1))
    spoiled = (rows[_COUNTS].fillna(0) > 0).any(axis=1)
    rows = rows[rows["call_id"].isin(rows.loc[spoiled, "call_id"])]
    for _, group in rows.groupby("call_id", sort=False):
        records = group.to_dict("records")
        first = records[0]
        inputs = [_tensor(trace, row, buffers) for row in records if row["io"] == "input"]
        outputs = [_tensor(trace, row, buffers) for row in records if row["io"] != "input"]
        role = role_of(first["op"])
        if not (inputs or first["module"]):  # a plain array file
            role = Role.LOAD
        elif role is Role.ELEMENTWISE and group["first_nan"].isna().any():  # no exact counts
            role = Role.COMPUTE
        for output in outputs:
            output.written = True  # not a view, even if it looks just like an input
        place = (first["filename"], first["lineno"])
        call = MeasuredCall(first["call_id"], first["op"], role, *place, inputs, outputs)
        call.module, call.inputs_known = first["module"], bool(inputs)
        yield call


def _tensor(trace: Trace, row: Mapping[Any, Any], buffers: dict[Hashable, Buffer]) -> Tensor:
    statistics = None
    if not all(pd.isna(row[name]) for name in _COUNTS):
        counts = [_integer(row[name], 0) for name in (*_COUNTS, "zero_count")]
        firsts = [_integer(row[name], -1) for name in ("first_nan", "first_inf")]
        statistics = Statistics._make(
            [*(row[name] for name in MEASURES), *counts, *firsts, math.nan]
        )
    try:
        dtype = parse_dtype(row["dtype"])
    except ValueError:
        dtype = np.dtype(np.float32)
    try:
        values = HostValues(row_array(trace.blobs, row)) if row["blob"] else None
    except GpudebugError:  # the reader has reported this file
        values = None
    shape = parse_shape(row["shape"])
    # Dumps do not say which output an input was, but its statistics do.
    buffer = buffers[math.prod(shape), fingerprint(statistics)]
    return Tensor(dtype, shape, row["device"], buffer, None, values, reading=Reading(statistics))


def _integer(value: Any, missing: int) -> int:
    return missing if pd.isna(value) else int(value)
