"""The log, call and tensor tables of the HTML page."""

from typing import Any

import pandas as pd

from gpudebug.analysis.tensors.table import public_rows
from gpudebug.replay.table import calls_table
from gpudebug.store.calls import has_calls
from gpudebug.store.tables.logs import LOGS
from gpudebug.store.tables.tensors import measured_rows, tensor_count
from gpudebug.store.trace import Trace
from gpudebug.views.columns import PAGE_CALL_COLUMNS, PAGE_LOG_COLUMNS, shown_logs
from gpudebug.views.paging import Column, Pager

MAX_ROWS = 5000

_TENSOR_COLUMNS = [
    *[Column(name, name.title()) for name in ("step", "op", "io", "slot", "dtype", "shape")],
    *[Column(name, name.title()) for name in ("min", "max", "mean")],
    *[Column("nan_count", "NaN"), Column("posinf_count", "+inf"), Column("neginf_count", "-inf")],
    Column("source", "Source", style="code wide"),
]


def tables(trace: Trace) -> list[dict[str, Any]]:
    """The first rows of each table that has any, as text, with the rank of every cell."""
    logs, tensors = trace.table(LOGS), tensor_count(trace)
    found = [_table("Logs", shown_logs(logs), len(logs), PAGE_LOG_COLUMNS)]
    if has_calls(trace):
        calls = calls_table(trace)
        rows = calls.head(MAX_ROWS).assign(call_id=calls.index[:MAX_ROWS])
        found.append(_table("Calls", rows, len(calls), PAGE_CALL_COLUMNS))
    if tensors:
        rows = public_rows(trace, measured_rows(trace, range(min(tensors, MAX_ROWS))))
        tones = (rows["nan_count"].fillna(0) > 0).map({True: "error", False: ""})
        found.append(_table("Tensors", rows.assign(tone=tones), tensors, _TENSOR_COLUMNS))
    return [table for table in found if table["count"]]


def _table(title: str, frame: pd.DataFrame, count: int, columns: list[Column]) -> dict[str, Any]:
    frame = frame.head(MAX_ROWS)
    columns = [c for c in columns if c.name in frame and (frame[c.name] != "").any()]
    page = Pager(frame, columns, MAX_ROWS, "tone" if "tone" in frame else None).page()
    ranks = [pd.factorize(frame[column.name], sort=True)[0].tolist() for column in columns]
    fields = {name: page[name] for name in ("columns", "rows", "tones")}
    if "call_id" in frame:
        is_input = frame.get("io", "") == "input"  # a block is what a call returned
        fields["calls"] = frame["call_id"].where(~(frame["call_id"].isna() | is_input), -1).tolist()
    return {"title": title, "count": count, "ranks": ranks, **fields}
