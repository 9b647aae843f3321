"""The vitals as a table, and the findings about them."""

from typing import Any

import numpy as np
import pandas as pd

from gpudebug.analysis import next_steps
from gpudebug.analysis.findings import Finding, Kind, Severity
from gpudebug.store.tables.tensors import TENSORS
from gpudebug.store.tables.training import VITALS_GROUP
from gpudebug.store.tables.vitals import VITALS
from gpudebug.store.trace import Trace
from gpudebug.units import format_bytes, format_count, format_duration, format_float

KEY = ["worker", "name", "attr"]
# Slowdowns that mean trouble. A busy GPU at its power cap is working as designed.
ALARMING_THROTTLES = "thermal|hardware slowdown|power brake"
FULL = 0.95
LISTED = 6
_UNITS = {"_percent": "{:.0f}%", "_c": "{:.0f} °C", "_w": "{:.0f} W"}


def vitals_table(trace: Trace) -> pd.DataFrame:
    """`value` is a str, int, float or bool, as it was set; `number` is NaN if it is no number."""
    rows = history(trace)
    values = rows["value"].to_numpy(object, copy=True)
    for kind, convert in (("float", float), ("int", int), ("bool", "True".__eq__)):
        chosen = (rows["type"] == kind).to_numpy()
        values[chosen] = [_converted(convert, text) for text in values[chosen]]
    table = rows.assign(value=pd.Series(values, rows.index, object))
    return table[["time_ns", *KEY, "value", "number", "sampled"]]


def history(trace: Trace) -> pd.DataFrame:
    """The stored rows in order of time, with `number`. It is shared: copy it before changing it."""
    return trace.derived(_history)


def format_number(number: float, attr: str, sampled: bool) -> str:
    if attr.endswith("_bytes") and np.isfinite(number):
        return format_bytes(number)
    if sampled and (unit := _UNITS.get(attr[attr.rfind("_") :])):
        return unit.format(number)
    is_whole = number.is_integer() and abs(number) < 1e15
    return f"{number:,.0f}" if is_whole else format_float(number, 4)


def format_value(value: str, kind: str, attr: str, sampled: bool) -> str:
    if kind in ("int", "float") and isinstance(number := _converted(float, value), float):
        return format_number(number, attr, sampled)
    return value


def findings(trace: Trace) -> list[Finding]:
    rows = history(trace)
    is_own = ~rows["sampled"].to_numpy()
    if trace.meta.get("origin", "capture") != "capture":
        return _listing(rows[is_own]) if is_own.any() else []
    is_own &= (rows["name"].to_numpy() != "CUDA") | (rows["attr"].to_numpy() != "used")
    found = _throttling(rows)
    if is_own.any():
        found += _not_finite(trace, rows[is_own]) + _latest(rows[is_own])
    return found + (_host_nearly_full(rows) if trace.meta.get("status") == "unfinished" else [])


def _history(trace: Trace) -> pd.DataFrame:
    if not (rows := trace.table(VITALS))["time_ns"].is_monotonic_increasing:
        rows = rows.sort_values("time_ns", kind="stable", ignore_index=True)
    codes, texts = pd.factorize(rows["value"])
    numbers = np.array([as_number(text) for text in texts.tolist()], np.float64)
    return rows.assign(number=numbers[codes])


def as_number(text: str) -> float:
    """PyTorch's vitals are all strings, so a string that spells a number counts as one."""
    try:
        return float(text)
    except ValueError:
        return float("nan")


def _converted(convert: Any, text: str) -> Any:
    try:
        return convert(text)
    except ValueError:
        return text


def _label(row: Any) -> str:
    return f"{row.name}.{row.attr}{_on_worker(row)}"


def _on_worker(row: Any) -> str:
    return f" on worker {row.worker}" if row.worker else ""


def _when(row: Any) -> str:
    return f"{format_duration(row.time_ns)} into the run"


def _shown(row: Any) -> str:
    return format_value(row.value, row.type, row.attr, row.sampled)


def _throttling(rows: pd.DataFrame) -> list[Finding]:
    if not (is_reason := rows["attr"] == "throttle_reasons").any():
        return []
    reasons = rows[rows["sampled"] & is_reason]
    slowed = reasons[reasons["value"].str.contains(ALARMING_THROTTLES)].drop_duplicates(KEY)
    return [
        Finding(
            Severity.WARNING,
            Kind.THROTTLING,
            f"{first.name}{_on_worker(first)} was slowed down ({first.value}) "
            f"{_when(first)}, so its timings are not typical.",
            next_step="Check the card's cooling and power supply.",
        )
        for first in slowed.head(LISTED).itertuples()
    ]


def _not_finite(trace: Trace, own: pd.DataFrame) -> list[Finding]:
    """The first vital that went from finite to NaN or inf, or was NaN from first to last.

    One that only starts so is normal, such as a best loss so far.
    """
    numeric = own[own["type"].isin(["int", "float"])]
    if trace.meta.get("training"):  # which has a finding of its own
        numeric = numeric[numeric["name"] != VITALS_GROUP]
    finite = np.isfinite(numeric["number"])
    if finite.all():
        return []
    again = next_steps.trace_tensors_again(trace.meta)
    vital = [numeric[name] for name in KEY]
    was_finite = finite.groupby(vital).cummax()
    always_nan = numeric["number"].isna().groupby(vital).transform("all")
    return [
        Finding(
            Severity.WARNING,
            Kind.NAN if pd.isna(first.number) else Kind.INF,
            f"The vital {_label(first)} became {first.value} {_when(first)}.",
            next_step=""
            if TENSORS.name in trace.tables
            else f"{again}, to find the call that made it",
        )
        for first in numeric[was_finite & ~finite | always_nan].head(1).itertuples()
    ]


def _latest(own: pd.DataFrame) -> list[Finding]:
    latest = own.groupby(KEY, sort=False, as_index=False).last()
    parts = [f"{_label(row)} = {_shown(row)[:40]}" for row in latest.head(LISTED).itertuples()]
    if len(latest) > LISTED:
        parts.append(f"and {len(latest) - LISTED:,} more")
    line = " ".join(", ".join(parts).split())
    return [Finding(Severity.REMARK, Kind.VITALS, f"Vitals: {line}.")] if parts else []


def _listing(own: pd.DataFrame) -> list[Finding]:
    latest = own.drop_duplicates(KEY, keep="last")
    listed = [(_label(row), _shown(row)) for row in latest.head(100).itertuples()]
    table = pd.DataFrame(listed, columns=["Vital", "Value"])
    more = ", the first 100 of them here" if len(latest) > len(table) else ""
    return [
        Finding(
            Severity.REMARK,
            Kind.VITALS,
            f"{format_count(len(latest), 'vital')}{more}:",
            table=table,
        )
    ]


def _host_nearly_full(rows: pd.DataFrame) -> list[Finding]:
    """When the system kills a process for lack of memory, the last sample is the only evidence."""
    samples = rows[rows["sampled"] & (rows["worker"] == "")]
    last = samples.groupby(["name", "attr"])["number"].last()
    used, total = (last.get(("host", f"memory_{part}_bytes"), np.nan) for part in ("used", "total"))
    rss = last.get(("process", "rss_bytes"))
    if rss is None or not used / total >= FULL:
        return []
    return [
        Finding(
            Severity.WARNING,
            Kind.LOW_MEMORY,
            f"The host's memory was nearly full at the last sample ({format_bytes(used)} of "
            f"{format_bytes(total)}; this process {format_bytes(rss)}), "
            "so the system may have killed the process.",
        )
    ]
