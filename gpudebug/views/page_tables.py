"""The log, call and tensor tables of the HTML page."""

from typing import Any

import pandas as pd

from gpudebug.analysis.tensors.nonfinite import first_nonfinite
from gpudebug.analysis.tensors.table import public_rows
from gpudebug.replay.table import calls_table
from gpudebug.store.calls import has_calls
from gpudebug.store.tables.logs import LOGS
from gpudebug.store.tables.tensors import measured_rows, tensor_count
from gpudebug.store.trace import Trace
from gpudebug.views.columns import PAGE_CALL_COLUMNS, PAGE_LOG_COLUMNS, shown_logs, tensor_name
from gpudebug.views.paging import Column, Pager

MAX_ROWS = 5000
ROWS_AROUND = 10  # the first NaN

_TENSOR_COLUMNS = [
    *[Column(name, name.title()) for name in ("step", "op", "tensor", "dtype", "shape")],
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
        found.append(_tensor_table(trace, tensors))
    return [table for table in found if table["count"]]


def _tensor_table(trace: Trace, count: int) -> dict[str, Any]:
    """It has the first NaN or inf, however late that came, and opens there."""
    first = first_nonfinite(trace)
    label = -1 if first is None else int(str(first.name))
    around = (
        range(max(label - ROWS_AROUND, 0), min(label + ROWS_AROUND, count)) if label >= 0 else ()
    )
    early = range(min(count, MAX_ROWS - len(around) * (label + ROWS_AROUND > MAX_ROWS)))
    labels = sorted({*early, *around})
    stored = measured_rows(trace, labels)
    names = list(map(tensor_name, stored["io"], stored["slot"], stored["name"]))
    rows = public_rows(trace, stored).assign(tensor=names)
    tones = (rows["nan_count"].fillna(0) > 0).map({True: "error", False: ""})
    table = _table("Tensors", rows.assign(tone=tones), count, _TENSOR_COLUMNS)
    return table | {
        "sizes": rows["nbytes"].tolist(),
        "first": labels.index(label) if label >= 0 else -1,
    }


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
