"""The tensors table that users see, and what a report says about tensors apart from NaN."""

import json

import pandas as pd

from gpudebug.analysis import next_steps
from gpudebug.analysis.findings import Finding, Kind, Severity
from gpudebug.analysis.memory.lines import source_line
from gpudebug.store.tables.nonfinite import CHECKS
from gpudebug.store.tables.tensors import (
    COUNTS,
    MEASURES,
    OVERFLOWS,
    TENSORS,
    parse_shape,
    tensor_listing,
)
from gpudebug.store.trace import Trace
from gpudebug.units import format_bytes, format_count

COLUMNS = [
    *["op", "io", "slot", "step", "lineno", "dtype", "shape", *MEASURES, *COUNTS, "kept"],
    *["call_id", "time_ns", "filename", "source", "module", "rank", "device", "nbytes", "layout"],
    *["file", "note"],
]
MAX_OVERFLOWS_SHOWN = 10


def tensors_table(trace: Trace) -> pd.DataFrame:
    return public_rows(trace, trace.table(TENSORS))


def public_rows(trace: Trace, rows: pd.DataFrame) -> pd.DataFrame:
    """Rows of TENSORS as `rec.tensors` shows them."""
    places = list(zip(rows["filename"].tolist(), rows["lineno"].tolist(), strict=True))
    sources = {place: source_line(trace, *place) for place in set(places)}
    return rows.assign(
        shape=pd.Series(list(map(parse_shape, rows["shape"].tolist())), rows.index, object),
        kept=rows["blob"] != "",
        source=pd.Series([sources[place] for place in places], rows.index, rows["op"].dtype),
    )[COLUMNS]


def overflows_table(trace: Trace) -> pd.DataFrame:
    overflows = trace.table(OVERFLOWS)
    records = [json.loads(record or "{}") for record in overflows["record"]]
    return overflows.assign(record=pd.Series(records, overflows.index, object))


def findings(trace: Trace) -> list[Finding]:
    return _overflows(trace) + _overview(trace)


def _overflows(trace: Trace) -> list[Finding]:
    overflows = trace.table(OVERFLOWS)
    if overflows.empty:
        return []
    shown = overflows.head(MAX_OVERFLOWS_SHOWN)
    first = shown.iloc[0]
    table = pd.DataFrame(
        {
            "Step": shown["step"].map(str),
            "Unit": shown["unit"],
            "Stream": shown["stream_id"].map(str),
            "Task": shown["task_id"].map(str),
            "Status": shown["status"].map(hex),
            "Operator": shown["module"].replace("", "(not dumped)"),
        }
    )
    where = first["module"] or f"task {first['task_id']} on stream {first['stream_id']}"
    headline = f"The device reported {format_count(len(overflows), 'overflow')}, first in {where}."
    next_step = next_steps.on_recording("overflows", "each record in full")
    return [
        Finding(
            Severity.WARNING,
            Kind.DEVICE_OVERFLOW,
            headline,
            table=table,
            next_step=next_step,
            op=first["module"],
            step=first["step"],
        )
    ]


def _overview(trace: Trace) -> list[Finding]:
    if CHECKS.name in trace.tables:  # the closing line then says how much was checked
        return []
    rows = tensor_listing(trace)
    if rows.empty:
        return []
    from_files = bool(rows["file"].iloc[0])
    headline = format_count(len(rows), "tensor") + " of "
    headline += format_count(rows["call_id"].nunique(), "operator run" if from_files else "call")
    for column in ("step", "rank") if from_files else ():
        if (count := rows[column].nunique()) > 1:
            headline += f", {count:,} {column}s"
    kept = rows[rows["blob"] != ""]
    nbytes = kept.drop_duplicates(["blob", "offset"])["nbytes"].sum()
    values = f"values of {len(kept):,} ({format_bytes(nbytes)})" if len(kept) else "statistics only"
    raw = rows.loc[rows["note"].str.startswith("raw"), "note"].value_counts().head(5)
    details = [f"{format_count(count, 'tensor')} left {note}." for note, count in raw.items()]
    return [Finding(Severity.REMARK, Kind.TENSORS, f"{headline}; {values}.", details)]
