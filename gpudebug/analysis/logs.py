"""The log records as a table, and a line about them for the report."""

import textwrap

import pandas as pd

from gpudebug.analysis.findings import Finding, Kind, Severity
from gpudebug.store.tables.logs import LOGS, SEVERITY, WARNINGS_SUBMODULE
from gpudebug.store.trace import Trace
from gpudebug.units import format_count, format_line


def logs_table(trace: Trace) -> pd.DataFrame:
    return trace.table(LOGS).copy()


def severities(records: pd.DataFrame) -> "pd.Series[int]":
    ranks = [SEVERITY.get(level, 0) for level in records["level"].tolist()]
    return pd.Series(ranks, records.index, int)


def filter_logs(
    records: pd.DataFrame, level: str = "DEBUG", submodule: str | None = None, text: str = ""
) -> pd.DataFrame:
    """Records of this level or above, whose message, file or function holds `text` in any case."""
    records = records[severities(records) >= SEVERITY[level]]
    if submodule is not None:
        records = records[(records["submodule"] + ".").str.startswith(f"{submodule}.")]
    if text:
        fields = [records[name] for name in ("message", "filename", "function", "worker")]
        hits = [field.str.contains(text, case=False, regex=False) for field in fields]
        records = records[pd.concat(hits, axis=1).any(axis=1)]
    return records


def findings(trace: Trace) -> list[Finding]:
    records = trace.table(LOGS)
    if records.empty:
        return []
    ranks = severities(records)
    captured = trace.meta.get("origin", "capture") == "capture"
    is_news = (ranks >= SEVERITY["WARNING"]) & (records["submodule"] != WARNINGS_SUBMODULE)
    if captured and not is_news.any():  # Python has shown its own warnings already
        return []
    counts = records["level"].value_counts()
    levels = sorted(counts.index, key=lambda level: -SEVERITY.get(level, 0))
    tally = ", ".join(f"{counts[level]:,} {level}" for level in levels)
    headline = f"{format_count(len(records), 'log record')} ({tally})."
    if ranks.max() < SEVERITY["ERROR"]:
        return [Finding(Severity.REMARK, Kind.LOGS, headline)]
    first = records[ranks >= SEVERITY["ERROR"]].iloc[0]
    place = format_line(first["filename"], first["lineno"])
    worker = f" on worker {first['worker']}" if first["worker"] else ""
    message = textwrap.shorten(first["message"][:1000].partition("\n")[0], 200, placeholder=" …")
    detail = f"The first error, from {first['submodule']} at {place}{worker}: {message}"
    return [
        Finding(
            Severity.WARNING,
            Kind.LOGS,
            headline,
            [detail],
            filename=first["filename"],
            lineno=first["lineno"],
        )
    ]
