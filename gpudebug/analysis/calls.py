"""The row-per-call table, and what a report says about traced calls."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from gpudebug.analysis import next_steps
from gpudebug.analysis.findings import Finding, Kind, Severity
from gpudebug.analysis.memory.folded import folded_until_ns
from gpudebug.analysis.memory.lines import source_line
from gpudebug.store.calls import Call, CallLog, Layout, Value, read_calls, refs
from gpudebug.store.calls.summary import summarize_calls
from gpudebug.store.events import Action
from gpudebug.store.tables.checks import CHECK_COVERAGE
from gpudebug.store.tables.memory import POOLS
from gpudebug.store.tables.nonfinite import CHECKS
from gpudebug.store.trace import Trace
from gpudebug.units import first_few, format_count, format_line


def calls_table(trace: Trace) -> pd.DataFrame:
    """`shapes` and `dtypes` read "inputs -> outputs"; `duration_ns` is time on the host."""
    log = read_calls(trace)
    calls = log.calls
    ids = np.array([call.id for call in calls], np.int64)
    sites, site_rows = _distinct([call.site for call in calls])
    targets, target_rows = _distinct([call.target for call in calls])
    shapes, dtypes = _signatures(log, calls)
    durations = np.array([call.duration_ns for call in calls], np.int64)
    unfinished = np.array([not call.finished for call in calls], bool)
    columns = {
        "call_id": ids,
        "op": _labels([str(target) for target in targets], target_rows),
        "filename": _labels([site.filename for site in sites], site_rows),
        "lineno": np.array([site.lineno for site in sites], np.int64)[site_rows],
        "source": _labels([source_line(trace, s.filename, s.lineno) for s in sites], site_rows),
        "shapes": shapes,
        "dtypes": dtypes,
        "time_ns": np.array([call.time_ns for call in calls], np.int64),
        "duration_ns": pd.arrays.IntegerArray(durations, unfinished),
        "allocated_bytes": _allocated_bytes(trace, int(ids.max(initial=-1)) + 1)[ids],
        "exception": pd.array([_exception(call) for call in calls], "string"),
        "snapshot": pd.Categorical([call.skipped for call in calls]),
        "thread": np.array([call.thread for call in calls], np.int64),
    }
    table = pd.DataFrame(columns, index=ids)
    if (until_ns := folded_until_ns(trace)) >= 0:  # their events no longer add up
        allocated = table["allocated_bytes"].astype("Int64")
        table["allocated_bytes"] = allocated.mask(table["time_ns"] <= until_ns)
    return table


def why_no_call(trace: Trace, is_block: bool, line: tuple[str, int] | None) -> str:
    """Why no traced call made a block, ran on a line, or else had run by a moment."""
    if not (is_block or line):
        return "No call had been traced by that moment."
    what = "made this block" if is_block or not line else f"ran on {format_line(*line)}"
    why = "Only the array calls in your own code are traced."
    if any(pool.allocator == "torch" for pool in trace.rows(POOLS)):
        why += " PyTorch's operators are not among them."
    if (summary := summarize_calls(trace)) and summary.stopped:
        why += f" Tracing stopped after {format_count(summary.calls, 'call')}: {summary.stopped}."
    return f"No traced call {what}. {why}"


def why_counts_differ(trace: Trace, listed: int) -> str:
    """Why the report gives another number of calls than their table has, if it does."""
    if not (checks := trace.rows(CHECKS)) or checks[-1].calls == listed:
        return ""
    return (
        f"This table has the {format_count(listed, 'call')} traced for a replay. The report counts "
        f"the {checks[-1].calls:,} that took or gave an array, in any library."
    )


def findings(trace: Trace) -> list[Finding]:
    summary = summarize_calls(trace)
    if summary is None:
        return []
    calls = format_count(summary.calls, "call")
    found = []
    if summary.stopped:
        headline = f"Tracing stopped after {calls}: {summary.stopped}."
        details = ["The code ran on, but a replay ends there."]
        if "(--max-" in summary.stopped:  # a limit that the user can raise, so nothing went wrong
            found.append(Finding(Severity.SUMMARY, Kind.NOT_CHECKED, headline, details))
        else:
            found.append(Finding(Severity.WARNING, Kind.LOST_DATA, headline, details))
    if trace.meta.get("status") == "unfinished":
        found += [_died_in(trace, call) for call in read_calls(trace).calls if not call.finished]
    return found


def coverage(trace: Trace) -> list[Finding]:
    summary = summarize_calls(trace)
    if summary is None or {CHECKS.name, CHECK_COVERAGE.name} & trace.tables.keys():
        return []  # the checks give their own counts
    return [Finding(Severity.REMARK, Kind.CALLS, f"{format_count(summary.calls, 'call')} traced.")]


def _died_in(trace: Trace, call: Call) -> Finding:
    site = call.site
    place = f"{site.filename} line {site.lineno}"
    replay = next_steps.export_replay("crash.py", "a replay that ends with it")
    return Finding(
        Severity.ERROR,
        Kind.CRASH,
        f"The process died in {call.target} (call {call.id}), at {place}.",
        list(filter(None, [source_line(trace, site.filename, site.lineno)])),
        next_step="" if call.skipped else replay,
        filename=site.filename,
        lineno=site.lineno,
        op=str(call.target),
        call_id=call.id,
    )


def _exception(call: Call) -> str | None:
    return (
        f"{call.raised.type.name}: {call.raised.message}".removesuffix(": ")
        if call.raised
        else None
    )


def _distinct(items: list[Any]) -> tuple[list[Any], NDArray[np.intp]]:
    """The distinct items, and each item's index among them. Equal ones are the same object."""
    addresses = np.fromiter(map(id, items), np.int64, len(items))
    _, first, rows = np.unique(addresses, return_index=True, return_inverse=True)
    return [items[index] for index in first], rows


def _labels(values: list[str], rows: NDArray[np.intp]) -> Any:
    return pd.Categorical(values).take(rows)


def _signatures(log: CallLog, calls: list[Call]) -> tuple[Any, Any]:
    def layouts(value: Value) -> list[Layout]:
        return [layout for key in refs(value) if (layout := log.objects[key].layout)]

    rows: dict[tuple[int, ...], int] = {}
    shapes, dtypes, positions = [], [], []
    for call in calls:
        sides = (
            layouts((call.args, call.kwargs) if call.kwargs else call.args),
            layouts(call.result),
        )
        key = (*map(id, sides[0]), 0, *map(id, sides[1]))
        if key not in rows:
            rows[key] = len(rows)
            shapes.append(_arrow([[str(layout.shape) for layout in side] for side in sides]))
            dtypes.append(_arrow([[layout.dtype_name for layout in side] for side in sides]))
        positions.append(rows[key])
    chosen = np.array(positions, np.intp)
    return _labels(shapes, chosen), _labels(dtypes, chosen)


def _arrow(sides: list[list[str]]) -> str:
    inputs, outputs = (first_few(side, 8) for side in sides)
    return f"{inputs} -> {outputs}".strip() if outputs else inputs


def _allocated_bytes(trace: Trace, call_count: int) -> NDArray[np.int64]:
    read = trace.events.read
    call_id = read("call_id")
    counted = (read("action") == Action.ALLOCATE) & (call_id >= 0) & (call_id < call_count)
    totals = np.zeros(call_count, np.int64)
    np.add.at(totals, call_id[counted], read("nbytes")[counted])
    return totals
