"""Two runs compared: the lines that grew and the tensors that differ."""

from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from gpudebug.analysis.findings import Finding, Kind, Severity
from gpudebug.analysis.gaps import gaps, unmeasured_results
from gpudebug.analysis.memory.diff import diff_lines, diff_spaces
from gpudebug.analysis.overview import space_name
from gpudebug.analysis.tensors.compare import compare_tensors, describe, differs
from gpudebug.store.tables.memory import SPACE
from gpudebug.store.trace import Trace
from gpudebug.units import format_bytes, format_count, format_line
from gpudebug.views.text import finding_text

MAX_SPACES = 6
MAX_LINES = 10
MAX_SOURCE_WIDTH = 60
_NOTHING = "Neither run has allocations or tensors."


@dataclass(frozen=True, eq=False, repr=False)
class Diff:
    """Two runs compared. Printing it gives the verdict, and two tables have the details.

    `lines` has a row per memory space and line, and `tensors` a row per pair of tensors.

    Columns of lines
    ----------------
    worker, device, allocator, memory
        The memory space, such as "", "cuda:0", "cupy" and "device".
    filename, lineno, source, filename_before, lineno_before
        The line in the later run, if it has it, and in the earlier one.
    status
        "new", "gone", "grew", "shrank" or "same".
    peak_bytes_before, peak_bytes_after, peak_bytes_change
        What the line held at the space's peak.
    end_bytes_before, end_bytes_after, end_bytes_change
        What it held at the end.
    total_bytes_before, total_bytes_after, total_bytes_change
        All the bytes that it allocated.
    allocations_before, allocations_after, allocations_change
        How often it allocated.

    Columns of tensors
    ------------------
    op, io, slot, step, shape, filename, lineno, module, rank
        The tensor, as in `Recording.tensors`.
    verdict
        "same", "rounding", "different", "only before", "only after" or "not compared".
    basis
        What was compared: "values", "statistics", "shape" or "index".
    max_abs_error, max_rel_error, cosine
        The largest differences, and the cosine similarity.
    mismatches, first_index
        How many values are out of tolerance, and the first of them.
    inputs
        For an output, the worst verdict of its call's inputs.
    against_float64
        How each run compares with the same call worked out in float64.
    rtol, atol, detail
        The tolerances that were used, and the difference in words.
    dtype_before, dtype_after, label_before, label_after
        Each side's dtype, and its label for `Recording.tensor`.
    """

    lines: pd.DataFrame
    tensors: pd.DataFrame
    _spaces: pd.DataFrame = field(default_factory=pd.DataFrame)
    _gaps: list[str] = field(default_factory=list)

    def __repr__(self) -> str:
        findings = _memory(self._spaces, self.lines)
        if len(self.tensors):
            verdict = describe(self.tensors, has_gaps=bool(self._gaps))
            findings.insert(0, Finding(Severity.REMARK, Kind.TENSORS, verdict))
        if not findings:
            findings = [Finding(Severity.REMARK, Kind.MEMORY, _NOTHING)]
        if self._gaps:
            findings.append(Finding(Severity.REMARK, Kind.NOT_CHECKED, "Not compared:", self._gaps))
        return "\n\n".join(map(finding_text, findings))


def diff(
    before: Trace, after: Trace, *, rtol: float | None = None, atol: float | None = None
) -> Diff:
    tensors = compare_tensors(before, after, rtol, atol)
    # A long call log is slow to read, and a divergence stands whatever else went unmeasured.
    ours, theirs = (
        gaps(trace) + ([] if differs(tensors) else unmeasured_results(trace))
        for trace in (before, after)
    )
    unseen = [
        text if text in ours and text in theirs else f"{side}: {text}"
        for side, texts in (("Before", ours), ("After", theirs))
        for text in texts
    ]
    spaces = diff_spaces(before, after)
    return Diff(diff_lines(before, after), tensors, spaces, list(dict.fromkeys(unseen)))


def _memory(spaces: pd.DataFrame, lines: pd.DataFrame) -> list[Finding]:
    moved = spaces[["peak_bytes_change", "end_bytes_change"]].abs().max(axis=1)
    shown = spaces.loc[sorted(moved.astype(float).nlargest(MAX_SPACES).index)]
    found = []
    for space in shown.itertuples():
        own = (lines[SPACE] == [getattr(space, name) for name in SPACE]).all(axis=1)
        found.append(_space(space, lines[own & (lines["status"] != "same")]))
    if len(spaces) > len(shown):
        more = format_count(len(spaces) - len(shown), "memory space")
        found.append(Finding(Severity.REMARK, Kind.MEMORY, f"{more} changed less."))
    return found


def _space(space: Any, changed: pd.DataFrame) -> Finding:
    def change(measure: str, formatter: Any = format_bytes) -> str:
        old, new = (getattr(space, f"{measure}_{side}") for side in ("before", "after"))
        if old == new:
            return f"{formatter(new)}, unchanged"
        return f"{formatter(old)} -> {formatter(new)} ({_signed(new - old, formatter)})"

    only = (
        "" if space.in_before == space.in_after else ", only " + ("before", "after")[space.in_after]
    )
    facts = [f"start {change('start_bytes')}"] if space.start_bytes_change else []
    facts += [f"end {change('end_bytes')}", f"allocations {change('allocations', _count)}"]
    if space.failures_before or space.failures_after:
        facts.append(f"failures {change('failures', _count)}")
    details = ["; ".join(facts)]
    headline = f"{space_name(space)}{only}: peak {change('peak_bytes')}"
    if not (changed["filename"] != "").any():
        return Finding(Severity.REMARK, Kind.MEMORY, headline, details)
    size = changed[["peak_bytes_change", "end_bytes_change", "total_bytes_change"]].abs()
    weight = size.iloc[:, :2].max(axis=1) + size.iloc[:, 2] / (size.iloc[:, 2].max() + 1)
    rows = changed.loc[sorted(weight.nlargest(MAX_LINES).index)]
    if len(changed) > len(rows):
        details.append(f"The {len(rows)} largest changes, of {len(changed):,} lines:")
    table = {
        "At peak": rows["peak_bytes_change"].map(_signed),
        "Still live": rows["end_bytes_change"].map(_signed),
        "Allocated": rows["total_bytes_change"].map(_signed),
        "Allocations": [_signed(count, _count) for count in rows["allocations_change"]],
        "Line": list(map(_label, rows.itertuples())),
        "Source": rows["source"].str[:MAX_SOURCE_WIDTH],
    }
    return Finding(Severity.REMARK, Kind.MEMORY, headline, details, pd.DataFrame(table))


def _label(line: Any) -> str:
    status = f" ({line.status})" if line.status in ("new", "gone") else ""
    return format_line(line.filename, line.lineno) + status


def _count(number: int) -> str:
    return f"{number:,}"


def _signed(change: int, formatter: Any = format_bytes) -> str:
    return f"{'+' if change > 0 else ''}{formatter(change)}" if change else ""
