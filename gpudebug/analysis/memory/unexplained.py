"""What a report says of memory that no traced allocator explains: how much, where and whose.

The process's memory is its anonymous resident pages on the host, and NVML's figure on a GPU. The
lines are those of the thread that runs the cell. Compiling and starting CUDA get only a note.
"""

import re
from collections import Counter
from dataclasses import dataclass

import numpy as np
import pandas as pd

from gpudebug.analysis.diagnosis import syntax
from gpudebug.analysis.findings import Finding, Kind, Severity
from gpudebug.analysis.memory.inside import package_of
from gpudebug.analysis.memory.lines import lines, source_line
from gpudebug.analysis.memory.remainder import WARNING_BYTES, Remainder, last_figure, remainders
from gpudebug.analysis.memory.untraced import NEW_CONTEXT_BYTES
from gpudebug.analysis.overview import shorten_source
from gpudebug.store.tables.diagnosis import OUTER_LINES
from gpudebug.store.tables.process import CHILD_PROCESSES, LINE_CALLEES
from gpudebug.store.trace import Trace
from gpudebug.units import first_few, format_bytes, format_count, format_line

MAX_LINES = 5
MIN_SHARE = 0.05  # of the growth, for a line to be listed
MIN_PART_SHARE = 0.2  # for a source to be named
MIN_PASSING_SHARE = 0.5  # of the traced peak, for memory that came and went to be an alarm
STEADY_RISES = 8  # more steps than CUDA takes to start
MAX_CHILD_GROUPS = 3
MAX_PIDS = 4
_ALLOCATOR = re.compile(
    r"(?<!de)(?<!trace_)(?<!tracem)alloc(?!at(?:or|ion|ed))|^(?:to_device|device_array)", re.I
)

Line = tuple[str, int]


@dataclass(frozen=True)
class Suspect:
    """One of the user's lines, how much was added while it ran, and what it was inside."""

    line: Line
    nbytes: int
    callee: str = ""
    package: str = ""  # of `callee`
    inner_package: str = ""


def findings(trace: Trace) -> list[Finding]:
    found = []
    for remainder in remainders(trace):
        if remainder.peak_bytes >= WARNING_BYTES:
            found.append(_growth(trace, remainder))
        if remainder.compiler_bytes >= WARNING_BYTES:
            text = f"Compiling took about {format_bytes(remainder.compiler_bytes)} on host."
            found.append(Finding(Severity.REMARK, Kind.INFO, text))
    return found + _children(trace)


def alarming_devices(trace: Trace) -> set[str]:
    return {
        each.curve.device
        for each in remainders(trace)
        if each.peak_bytes >= WARNING_BYTES and not _excuse(trace, each)
    }


def _growth(trace: Trace, remainder: Remainder) -> Finding:
    curve, peak, end = remainder.curve, remainder.peak_bytes, int(remainder.nbytes[-1])
    suspects = _suspects(trace, remainder)
    allocating = _direct_allocation(trace, suspects) if _is_native(remainder) else None
    if not allocating and curve.device != "host" and suspects and not suspects[0].package:
        allocating = _direct_allocation(trace, [])  # NVML is asked seldom, and so a line too late
    line = allocating[0] if allocating else suspects[0].line if suspects else ("", 0)
    has_grown = curve.rise_bytes >= 0.9 * peak  # or it took the place of traced memory that went
    headline = (
        f"{curve.device}: the process {'grew by' if has_grown else 'took'} {format_bytes(peak)}"
    )
    headline += " that no traced allocator explains"
    is_most = suspects and suspects[0].nbytes >= peak / 2
    if allocating:
        headline += f", probably at {format_line(*line)}"
    elif suspects:
        headline += f", {'mostly' if is_most else 'partly'} at {format_line(*line)}"

    sizes = curve.column("nbytes")
    is_over = trace.meta.get("status") not in ("running", "unfinished")
    when = "at the end" if is_over else "at the last sample"
    left = f"{format_bytes(end)} of it was" if end < 0.95 * peak else "It was"
    rose = (
        f"It went from {format_bytes(sizes[0])} to {format_bytes(sizes.max())}, while traced "
        f"memory rose by {format_bytes(max(remainder.traced_bytes, 0))} at most. "
    )
    details = [
        (rose if has_grown else "Traced memory that was freed made room for it. ")
        + (f"{left} still there {when}." if end >= MIN_SHARE * peak else f"It was gone {when}."),
        f"Likely source: {_source(trace, remainder, suspects, allocating)}.",
    ]
    if any("jax" in (each.package, each.inner_package) for each in suspects):
        details.append("NumPy arrays from `jax.device_get` keep JAX's memory, and are not traced.")
    if not (suspects or allocating):
        details.append("No sample caught one of your lines as it grew.")
    if excuse := _excuse(trace, remainder):
        details.append(excuse)
    return Finding(
        Severity.REMARK if excuse else Severity.WARNING,
        Kind.UNEXPLAINED_MEMORY,
        f"{headline}.",
        details,
        _table(trace, suspects) if suspects and not excuse else None,
        "" if excuse else _next_step(remainder, allocating),
        filename=line[0],
        lineno=line[1],
    )


def _excuse(trace: Trace, remainder: Remainder) -> str:
    """Why this is no alarm, or ""."""
    peak, device = remainder.peak_bytes, remainder.curve.device
    if remainder.nbytes[-1] < WARNING_BYTES and peak < MIN_PASSING_SHARE * remainder.traced_bytes:
        return "That is little beside the traced peak."
    if peak < NEW_CONTEXT_BYTES and last_figure(trace, device, "new_context"):
        is_steady = device != "host" and (np.diff(remainder.course) > 0).sum() >= STEADY_RISES
        if not (is_steady or (device != "host" and _direct_allocation(trace, []))):
            return "The code started CUDA, which takes memory of its own."
    return ""


def _peak_row(remainder: Remainder) -> int:
    """The last sample that is about as high as any, so that what stayed comes before what went."""
    return int(np.flatnonzero(remainder.nbytes >= 0.98 * remainder.peak_bytes)[-1])


def _suspects(trace: Trace, remainder: Remainder) -> list[Suspect]:
    """Each rise up to the peak counts for its sample's line, and a fall undoes the latest rises."""
    rises: list[tuple[int, int]] = []  # a sample, and the level from which it rose
    level = 0
    for row, height in enumerate(remainder.course[: _peak_row(remainder) + 1].clip(0).tolist()):
        if height > level:
            rises.append((row, level))
        while rises and rises[-1][1] >= height:
            rises.pop()
        level = height
    bounds = np.array([*(start for _, start in rises), level]).clip(None, remainder.peak_bytes)
    samples = remainder.curve.samples
    rows = samples.iloc[[row for row, _ in rises]].assign(rise=np.diff(bounds))
    found = []
    for (filename, lineno), group in rows[rows["filename"] != ""].groupby(["filename", "lineno"]):
        if (nbytes := int(group["rise"].sum())) >= MIN_SHARE * remainder.peak_bytes:
            line = (str(filename), int(str(lineno)))
            found.append(Suspect(line, nbytes, *_inside(trace, line, group, samples)))
    return sorted(found, key=lambda suspect: -suspect.nbytes)[:MAX_LINES]


def _inside(
    trace: Trace, line: Line, rises: pd.DataFrame, samples: pd.DataFrame
) -> tuple[str, str, str]:
    """The callee, its package, and the innermost package."""
    calls: Counter[tuple[str, str, str]] = Counter()
    for row in rises.to_dict("records"):
        package, inner = _package(row["callee_filename"]), _package(row["inner_filename"])
        calls[row["callee"] if package else "", package, inner] += row["rise"]
    if (call := calls.most_common(1)[0][0])[1]:
        is_wrapper = "<locals>" in call[0] or call[0].rpartition(".")[2].startswith("_w")
        return ("", *call[1:]) if is_wrapper else call
    for callee, package in _at(trace.table(LINE_CALLEES), line)[["callee", "package"]].to_numpy():
        return callee, package, call[2]
    compilers = _at(samples[samples["compiling"]], line)["callee_filename"]
    return "", next(map(_package, compilers), ""), call[2]


def _at(table: pd.DataFrame, line: Line) -> pd.DataFrame:
    return table[(table["filename"] == line[0]) & (table["lineno"] == line[1])]


def _package(filename: str) -> str:
    return "" if (package := package_of(filename)) == "gpudebug" else package


def _parts(remainder: Remainder) -> list[tuple[str, int]]:
    """Those that matter at the peak, largest first."""
    row = _peak_row(remainder)
    if not remainder.curve.samples["counted"].iloc[row]:
        return []
    sizes = [(name, int(values[row])) for name, values in remainder.parts.items()]
    # They can add up to more, as some of it reused pages that were resident before.
    total = max(sum(max(nbytes, 0) for _, nbytes in sizes), remainder.peak_bytes)
    sizes = [(name, nbytes * remainder.peak_bytes // total) for name, nbytes in sizes]
    least = MIN_PART_SHARE * remainder.peak_bytes
    return sorted((part for part in sizes if part[1] >= least), key=lambda part: -part[1])


def _is_native(remainder: Remainder) -> bool:
    return [name for name, _ in _parts(remainder)][:1] != ["python"]


def _direct_allocation(trace: Trace, suspects: list[Suspect]) -> tuple[Line, str] | None:
    """A call of an allocator that made no traced block. It is too quick for samples to catch."""
    if suspects:
        filename, lineno = suspects[0].line
        span = syntax.innermost_loop(trace, filename, lineno) or range(lineno, lineno + 1)
    elif len(outer := trace.table(OUTER_LINES)):
        filename = outer["filename"].iloc[0]
        span = syntax.with_block(trace, filename, int(outer["lineno"].iloc[0]))
    else:
        filename, span = trace.meta.get("filename", ""), range(1, 1 << 30)
    for lineno, name in syntax.called_names(trace, filename, span):
        is_traced = len(_at(lines(trace).table, (filename, lineno)))
        if _ALLOCATOR.search(name.rpartition(".")[2]) and not is_traced:
            return (filename, lineno), name
    return None


def _source(
    trace: Trace, remainder: Remainder, suspects: list[Suspect], allocating: tuple[Line, str] | None
) -> str:
    if allocating:
        return f"{allocating[1]}(), which goes past the traced allocators"
    packages = [name for each in suspects for name in (each.package, each.inner_package) if name]
    named = " and ".join(list(dict.fromkeys(packages))[:3])
    if remainder.curve.device != "host":
        whose = named or "a library"
        return f"{whose}, which takes memory straight from the driver, as for a handle or a plan"
    arrow_bytes = last_figure(trace, "host", "arrow_bytes")
    described = []
    for name, nbytes in (parts := _parts(remainder)):
        if name == "python":
            text = "Python objects"
        elif name == "malloc":
            native = f"compiled code in {named}" if named else "compiled code"
            text = f"malloc, from {native}" + (
                "" if named else " or large bytes, strings and lists"
            )
        elif arrow_bytes >= nbytes / 2 or "pyarrow" in packages:
            text = "Arrow's memory pool"
        else:
            text = f"memory that {named or 'a library'} maps for itself"
        described.append(f"{text} ({format_bytes(nbytes)})" if len(parts) > 1 else text)
    return "; ".join(described) or (
        f"compiled code in {named}" if named else "compiled code or Python objects"
    )


def _table(trace: Trace, suspects: list[Suspect]) -> pd.DataFrame:
    inside = [f"{s.callee} ({s.package})" if s.callee else s.package for s in suspects]
    table = {
        "Grew by": [format_bytes(each.nbytes) for each in suspects],
        "While running": [format_line(*each.line) for each in suspects],
        **({"Calls": inside} if any(inside) else {}),
        "Source": [shorten_source(source_line(trace, *each.line)) for each in suspects],
    }
    return pd.DataFrame(table)


def _next_step(remainder: Remainder, allocating: tuple[Line, str] | None) -> str:
    if allocating:
        return f"free each block that {allocating[1]}() returns, or take it from a traced pool"
    if remainder.nbytes[-1] < WARNING_BYTES:
        return "allow for it on top of the traced peak, or work on smaller pieces"
    if not _is_native(remainder):
        return "keep fewer Python objects, or put their values in arrays"
    return "allow for it on top of the traced memory, and delete those results when you are done"


def _children(trace: Trace) -> list[Finding]:
    if (rows := trace.table(CHILD_PROCESSES)).empty:
        return []
    rows = rows[rows["worker"] == ""].drop_duplicates("pid", keep="last")
    alive, ended = rows[rows["end_bytes"] > 0], rows[rows["end_bytes"] == 0]
    sentences = []
    if (held := int(alive["end_bytes"].sum())) >= WARNING_BYTES:
        sentences.append(f"Child processes hold {format_bytes(held)}: {_named(alive)}.")
    if (alive["peak_bytes"] - alive["end_bytes"]).sum() >= WARNING_BYTES:
        most = format_bytes(alive["peak_bytes"].max())
        named = "" if sentences else f": {_named(alive)}"
        sentences.append(f"While they worked, child processes held up to {most} each{named}.")
    if ended["peak_bytes"].sum() >= WARNING_BYTES:
        most = format_bytes(ended["peak_bytes"].max())
        sentences.append(
            f"Child processes that have ended held up to {most} each: {_named(ended)}."
        )
    if not sentences:
        return []
    headline = " ".join([*sentences, "Their allocations are not traced."])
    step = ""
    if held >= WARNING_BYTES and (alive["name"] == "joblib").any():
        step = (
            "joblib keeps its workers for the next call; `from joblib.externals import loky; "
            "loky.get_reusable_executor().shutdown()` ends them"
        )
    return [Finding(Severity.REMARK, Kind.UNEXPLAINED_MEMORY, headline, next_step=step)]


def _named(children: pd.DataFrame) -> str:
    largest = children.sort_values("peak_bytes", ascending=False)
    groups = []
    for name, group in list(largest.groupby("name", sort=False))[:MAX_CHILD_GROUPS]:
        pids = first_few(group["pid"].tolist(), MAX_PIDS)
        noun = "forked" if name == "fork" else str(name) or "unnamed"
        count = format_count(len(group), f"{noun} process", f"{noun} processes")
        groups.append(f"{count} (pid {pids})")
    return ", ".join(groups)
