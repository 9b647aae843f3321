"""The part of a report that every recording gets: peaks, the lines behind them, and coverage."""

from typing import Any

import numpy as np
import pandas as pd

from gpudebug import libraries
from gpudebug.analysis.findings import Finding, Severity
from gpudebug.analysis.memory.ledger import ledger
from gpudebug.analysis.memory.lines import NO_LINE, OLDER, lines, source_line
from gpudebug.analysis.memory.usage import churn, usage
from gpudebug.store.events import Action
from gpudebug.store.tables.cluster import WORKERS
from gpudebug.store.tables.context import NOTES
from gpudebug.store.tables.memory import POOLS
from gpudebug.store.trace import Trace
from gpudebug.units import format_bytes, format_count, format_duration, format_line

MAX_SPACES = 6
MAX_LINES = 5
MIN_SHARE = 0.01  # of a space's peak, for a line to be listed; of the largest peak, for a table
PEAK_LOOKBACK = 10_000
MIN_CHURN = 10_000
MAX_SOURCE_WIDTH = 70


def space_name(space: Any) -> str:
    """`cuda:0 (CuPy)`, `host (CuPy, pinned)`; in a cluster, after the worker's name."""
    kinds = [libraries.named(space.allocator).title]
    kinds += [space.memory] if space.memory not in ("device", "host") else []
    return f"{space.worker} {space.device} ({', '.join(kinds)})".strip()


def memory_findings(trace: Trace) -> list[Finding]:
    spaces = usage(trace).groups
    if WORKERS.name in trace.tables:  # analysis.cluster tells of those
        spaces = spaces[spaces["worker"] == ""]
    shown = spaces.loc[sorted(spaces["peak_bytes"].nlargest(MAX_SPACES).index)]
    found = [
        _describe_space(trace, space, position == 0 or space.peak_bytes >= MIN_SHARE * largest)
        for largest in [spaces["peak_bytes"].max()]
        for position, space in enumerate(shown.itertuples())
    ]
    if len(spaces) > len(shown):
        more = format_count(len(spaces) - len(shown), "smaller memory space")
        found.append(Finding(Severity.REMARK, f"summary() lists {more}."))
    return found + _churn(trace)


def ending(trace: Trace) -> list[Finding]:
    """How a recording ended, where no traceback beside it tells."""
    if trace.meta.get("status") != "unfinished":
        return []
    title = trace.meta.get("title") or "This recording"
    headline = f"{title} did not finish: its process died."
    book = ledger(trace)
    requests = np.flatnonzero(book.action != Action.FREE)
    if not len(requests):
        return [Finding(Severity.ERROR, headline)]
    line = lines(trace).table.iloc[book.line_id[requests[-1]]]
    live = format_bytes(usage(trace).groups["end_bytes"].sum())
    details = [f"Its last allocation was at {line['label']}, and it ended with {live} live."]
    return [
        Finding(
            Severity.ERROR, headline, details + [f"    {line['source']}"] * bool(line["source"])
        )
    ]


def error_line(trace: Trace) -> list[str]:
    error = trace.meta.get("error")
    if not error:
        return []
    place = error.get("filename", ""), error.get("lineno", 0)
    where = f" at {format_line(*place)}" if place[0] else ""
    source = _shorten(source_line(trace, *place))
    return [f"Ended by {error.get('type')}{where}{f': {source}' if source else '.'}"]


def losses(trace: Trace) -> list[Finding]:
    notes = trace.table(NOTES)
    found = [Finding(Severity.WARNING, text) for text in notes["text"][notes["kind"] == "dropped"]]
    if cause := trace.meta.get("write_error"):
        count = trace.meta.get("dropped_events")
        lost = format_count(count, "later event") if count else "later vitals, records or tensors"
        headline = f"The recording stops early ({cause}): {lost} could not be written."
        fix = "make room on the disk, or set GPUDEBUG_CACHE_DIR to another one"
        found.insert(0, Finding(Severity.WARNING, headline, next_step=fix))
    return found


def coverage(trace: Trace) -> list[str]:
    """What was seen and what was not, a sentence each."""
    sentences = []
    allocators = sorted(set(trace.table(POOLS)["allocator"]))
    if allocators:
        titles = ", ".join(libraries.named(name).title for name in allocators)
        events = format_count(len(trace.events), "event")
        if trace.meta.get("origin") != "capture":
            sentences.append(f"Read: {titles}, {events}.")
        else:
            took = format_duration(trace.meta.get("duration_ns", 0))
            dropped = trace.meta.get("dropped_events")
            lost = f"{dropped:,} dropped" if dropped else "none dropped"
            sentences.append(f"Traced: {titles}; {events} in {took}, {lost}.")
    notes = trace.table(NOTES)
    for kind, text in zip(notes["kind"], notes["text"], strict=True):
        if kind != "dropped":
            sentences.append(f"A fault in gpudebug: {text}" if kind == "fault" else text)
    return list(dict.fromkeys(sentences))


def _describe_space(trace: Trace, space: Any, with_lines: bool) -> Finding:
    headline = f"{space_name(space)}: peak {format_bytes(space.peak_bytes)}"
    if (line_id := _peak_line_id(trace, space)) != NO_LINE:
        headline += f" at {lines(trace).table['label'].iloc[line_id]}"
    facts = [
        f"start {format_bytes(space.start_bytes)}",
        f"end {format_bytes(space.end_bytes)}",
        format_count(space.allocations, "allocation"),
    ]
    if space.failures:
        facts.append(f"{space.failures:,} failed")
    if not pd.isna(space.reserved_bytes):
        facts.append(f"{format_bytes(space.reserved_bytes)} reserved")
    if not pd.isna(space.unattributed_bytes) and space.unattributed_bytes:
        facts.append(f"{format_bytes(space.unattributed_bytes)} unattributed")
    table = _top_lines(trace, space) if with_lines else None
    return Finding(Severity.REMARK, headline, [", ".join(facts)], table)


def _peak_line_id(trace: Trace, space: Any) -> int:
    """The line of the last sizeable block in the peak; a scalar often adds the very last bytes."""
    if space.peak_seq < 0:
        return NO_LINE
    book = ledger(trace)
    recent = slice(max(0, space.peak_seq - PEAK_LOOKBACK), space.peak_seq + 1)
    in_space = usage(trace).group_of_pool[book.pool_of_lane[book.lane_id[recent]]] == space.Index
    stays = (book.partner[recent] < 0) | (book.partner[recent] > space.peak_seq)
    sizeable = book.delta_bytes[recent] >= MIN_SHARE * (space.peak_bytes - space.start_bytes)
    candidates = book.line_id[recent][in_space & stays & sizeable]
    return int(candidates[-1] if len(candidates) else book.line_id[space.peak_seq])


def _top_lines(trace: Trace, space: Any) -> pd.DataFrame | None:
    rows = usage(trace).lines
    rows = rows[rows["group_id"] == space.Index].join(lines(trace).table, on="line_id")
    rows = rows.assign(weight=rows[["peak_bytes", "end_bytes"]].max(axis=1))
    rows = rows[(rows["weight"] > 0) & (rows["weight"] >= MIN_SHARE * rows["weight"].max())]
    if rows["line_id"].isin([NO_LINE, OLDER]).all():
        return None
    rows = rows.nlargest(MAX_LINES, "weight")
    return pd.DataFrame(
        {
            "At peak": rows["peak_bytes"].map(format_bytes),
            "Still live": rows["end_bytes"].map(format_bytes),
            "Allocations": rows["allocations"].map(lambda count: f"{count:,}" if count else ""),
            "Line": rows["label"],
            "Source": rows["source"].map(_shorten),
        }
    )


def _churn(trace: Trace) -> list[Finding]:
    if usage(trace).lines["short_lived"].sum() < MIN_CHURN:
        return []
    busiest = churn(trace).head(1)
    return [
        Finding(
            Severity.REMARK,
            f"Churn: {format_line(row['filename'], row['lineno'])} made {row['short_lived']:,} "
            f"short-lived blocks, {format_bytes(row['short_lived_bytes'])} in all; see churn().",
        )
        for _, row in busiest.iterrows()
        if row["short_lived"] >= MIN_CHURN and row["filename"]
    ]


def _shorten(source: str) -> str:
    return source if len(source) <= MAX_SOURCE_WIDTH else f"{source[: MAX_SOURCE_WIDTH - 1]}…"
