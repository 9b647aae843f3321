"""What the code was doing when its process ended under it, and when and where that was."""

import signal
from typing import Any, NamedTuple

import numpy as np

from gpudebug.analysis.findings import Finding, Kind, Severity
from gpudebug.analysis.memory.ledger import ledger
from gpudebug.analysis.memory.lines import lines, source_line
from gpudebug.analysis.memory.usage import usage
from gpudebug.analysis.overview import shorten_source
from gpudebug.store.events import Action
from gpudebug.store.meta import where_it_ran
from gpudebug.store.tables.endings import DEATHS, LAST_STACK
from gpudebug.store.tables.memory import LANES
from gpudebug.store.trace import Trace
from gpudebug.units import format_bytes, format_duration, format_line, format_time

MAX_CALLERS = 5


class Line(NamedTuple):
    filename: str = ""
    lineno: int = 0


class Allocation(NamedTuple):
    line: Line
    time_ns: int
    thread: int


def findings(trace: Trace) -> list[Finding]:
    if trace.meta.get("status") == "unfinished":
        return [_crash(trace)]
    return [_restart(trace)] if trace.meta.get("cut_off") else []


def _crash(trace: Trace) -> Finding:
    death = next(iter(trace.table(DEATHS).to_dict("records")), {})
    allocation = _last_allocation(trace)
    line, stack = _last_stack(trace)
    headline = f"{_title(trace)} did not finish: its process died{_cause(death.get('cause', ''))}"
    if death.get("at_death"):
        headline, details = f"{headline} at {format_line(*line)}.", stack
    else:
        seen_ns = death.get("seen_ns", 0)
        is_own = allocation and trace.meta.get("thread") in (None, allocation.thread)
        if allocation and (not line.filename or (is_own and allocation.time_ns > seen_ns)):
            line, seen_ns = allocation.line, allocation.time_ns
            stack = _source(trace, line)
        headline += f". It was last seen at {format_line(*line)}." if line.filename else "."
        details = [*stack, _age(trace, death, seen_ns)] if line.filename else []
        if death and not death["cause"]:
            details.append(
                "No signal was caught, as after kill -9, the out-of-memory killer or os._exit()."
            )
    if allocation:
        live = format_bytes(usage(trace).groups["end_bytes"].sum())
        place = format_line(*allocation.line)
        details.append(f"Its last allocation was at {place}, and it ended with {live} live.")
    details += _when_and_where(trace)
    return Finding(
        Severity.ERROR, Kind.CRASH, headline, details, filename=line.filename, lineno=line.lineno
    )


def _restart(trace: Trace) -> Finding:
    error = trace.meta.get("error", {})
    line, stack = _last_stack(trace)
    place = f"It was last seen at {format_line(*line)}." if line.filename else ""
    if error.get("filename"):
        line = Line(error["filename"], error.get("lineno", 0))
        place, stack = f"It was interrupted at {format_line(*line)}.", _source(trace, line)
    elif not line.filename and (allocation := _last_allocation(trace)):  # it was in an `await`
        line, stack = allocation.line, _source(trace, allocation.line)
        place = f"No line of it was running. Its last allocation was at {format_line(*line)}."
    headline = f"{_title(trace)} did not finish, and its kernel was restarted or shut down. {place}"
    return Finding(
        Severity.WARNING,
        Kind.INTERRUPTED,
        headline.rstrip(),
        [*stack, *_when_and_where(trace)],
        filename=line.filename,
        lineno=line.lineno,
    )


def _title(trace: Trace) -> str:
    return trace.meta.get("title") or "This recording"


def _cause(cause: str) -> str:
    if cause in signal.Signals.__members__:
        return f" of {cause} ({signal.strsignal(signal.Signals[cause])})"
    return " when native code called exit()" if cause == "exit" else ""


def _last_allocation(trace: Trace) -> Allocation | None:
    book = ledger(trace)
    requests = np.flatnonzero(book.action != Action.FREE)
    if not len(requests):
        return None
    seq = int(requests[-1])
    line = lines(trace).table.iloc[book.line_id[seq]]
    return Allocation(
        Line(line["filename"], line["lineno"]),
        int(trace.events.read("time_ns", seq, seq + 1)[0]),
        trace.table(LANES)["thread"].iloc[book.lane_id[seq]],
    )


def _last_stack(trace: Trace) -> tuple[Line, list[str]]:
    """The innermost line of the user's, and details with its source, callee and callers."""
    frames = trace.table(LAST_STACK).to_dict("records")[::-1]
    if not frames:
        return Line(), []
    own = [frame for frame in frames if frame["user"]] or frames[:1]
    line, *callers = (Line(frame["filename"], frame["lineno"]) for frame in own)
    details = _source(trace, line)
    if (inner := frames[0]) is not own[0]:
        place = format_line(inner["filename"], inner["lineno"])
        details.append(f"That line was inside {inner['function']} ({place}).")
    for caller in callers[:MAX_CALLERS]:
        source = shorten_source(source_line(trace, *caller))
        details.append(f"Called from {format_line(*caller)}{f': {source}' if source else '.'}")
    return line, details


def _source(trace: Trace, line: Line) -> list[str]:
    return [f"    {source}"] if (source := source_line(trace, *line)) else []


def _age(trace: Trace, death: dict[Any, Any], seen_ns: int) -> str:
    when = f"That was {format_duration(seen_ns)} into the run"
    if not death:
        return f"{when}. Its stack was not sampled, so a later line may have been running."
    pause = format_duration(death["pause_ns"])
    age_ns = max(death["alive_ns"], trace.meta.get("duration_ns", 0)) - seen_ns
    age = f"{format_duration(age_ns)} before" if age_ns > 0 else "and was"
    sampling = f"Samples were {pause} apart, and miss a line that began after the last."
    return f"{when}, {age} its last sign of life. {sampling}"


def _when_and_where(trace: Trace) -> list[str]:
    meta = trace.meta
    if "started_ns" not in meta:
        return []
    host = f", on {meta['host']}" if meta.get("host") else ""
    started = format_time(meta["started_ns"])
    return [f"It started on {started}, in {where_it_ran(meta)}{host}."]
