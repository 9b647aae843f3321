"""Failures, findings and log records, merged where they would be drawn on top of each other."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from gpudebug.analysis.checks import found_rows
from gpudebug.analysis.logs import severities
from gpudebug.analysis.memory.ledger import ledger
from gpudebug.analysis.memory.lines import lines
from gpudebug.analysis.timeline.chart import Axis, Chart, Floats
from gpudebug.store.events import Action
from gpudebug.store.ranks import worker_of
from gpudebug.store.tables.logs import LOGS, SEVERITY
from gpudebug.store.trace import Trace
from gpudebug.units import format_bytes


@dataclass(frozen=True)
class Mark:
    """A marker on the timeline, for one or several failures, findings or log records."""

    x: float
    count: int  # how many it stands for; `text` describes the most severe
    text: str
    severity: int = 0
    seq: int | None = None
    time_ns: int | None = None
    finding: int | None = None  # its row in `timed_findings`


class Marks:
    """Finds the markers to draw in a range of the timeline."""

    def __init__(self, chart: Chart, axis: Axis) -> None:
        self._book, self._labels = chart.book, lines(chart.trace).table["label"].tolist()
        seq, nbytes = chart.trace.derived(_failures)
        banded = chart.keys.book
        kept = chart.banding.band(banded.lane_id[seq], banded.line_id[seq], nbytes) >= 0
        self._seq, self._nbytes = seq[kept], nbytes[kept]
        self._failure_x = axis.of_events(self._seq)

        logs = chart.trace.derived(_timed_logs)
        if worker := chart.scope.space.get("worker"):
            logs = logs[logs["worker"].isin(["", worker])]
        self._log_time_ns = logs["time_ns"].to_numpy()
        self._log_x = axis.of_times(self._log_time_ns)
        self._log_texts = [logs[name].array for name in ("level", "submodule", "message")]
        self._severity = logs["severity"].to_numpy()

        found = chart.trace.derived(timed_findings)
        self._found = found[found["worker"].isin(["", worker])] if worker else found
        # One that was found as the recording ended lies just past it.
        self._found_x = np.clip(axis.of_times(self._found["time_ns"].to_numpy()), *axis.extent)

    def findings(self, x0: float, x1: float, most: int) -> list[Mark]:
        marks, severities = [], self._found["level"].to_numpy()
        for row, count in _gravest(self._found_x, severities, x0, x1, most):
            found = self._found.iloc[row]
            place = float(self._found_x[row]), count, found["headline"], int(found["level"])
            marks.append(Mark(*place, None, int(found["time_ns"]), int(self._found.index[row])))
        return marks

    def failures(self, x0: float, x1: float, most: int) -> list[Mark]:
        marks = []
        for row, count in _gravest(self._failure_x, self._nbytes, x0, x1, most):
            seq = int(self._seq[row])
            line = self._labels[self._book.line_id[seq]]
            text = f"{format_bytes(self._nbytes[row])} refused, {line}"
            marks.append(Mark(float(self._failure_x[row]), count, text, seq=seq))
        return marks

    def logs(self, x0: float, x1: float, most: int) -> list[Mark]:
        marks = []
        for row, count in _gravest(self._log_x, self._severity, x0, x1, most):
            level, submodule, message = (texts[row] for texts in self._log_texts)
            text = f"{level} {submodule}: {message}".partition("\n")[0]
            severity, time_ns = int(self._severity[row]), int(self._log_time_ns[row])
            marks.append(Mark(float(self._log_x[row]), count, text, severity, time_ns=time_ns))
        return marks


def timed_findings(trace: Trace) -> pd.DataFrame:
    """What the checks found, in all ranks and in the order of time. `level` is as for a log."""
    parts = [found_rows(trace).assign(worker="")] if not trace.ranks else []
    for rank, own in (trace.ranks or {}).items():
        rows = found_rows(own).assign(worker=worker_of(rank))
        rows["time_ns"] += own.meta.get("started_ns", 0) - trace.meta.get("started_ns", 0)
        parts.append(rows)
        if rank != trace.meta.get("rank"):  # the calls that are shown are another rank's
            rows["call_id"] = pd.Series(dtype="Int64")
    rows = pd.concat([part for part in parts if len(part)] or parts[:1])
    rows = rows[~rows["ignored"]].sort_values("time_ns", kind="stable", ignore_index=True)
    levels = [SEVERITY.get(name.upper(), SEVERITY["INFO"]) for name in rows["severity"].tolist()]
    return rows.assign(level=np.array(levels, np.int64))


def _timed_logs(trace: Trace) -> pd.DataFrame:
    rows = trace.table(LOGS).sort_values("time_ns", kind="stable")
    return rows.assign(severity=severities(rows))


def _failures(trace: Trace) -> tuple[NDArray[np.intp], NDArray[np.int64]]:
    seq = np.flatnonzero(ledger(trace).action == Action.FAILURE)
    return seq, trace.events.take("nbytes", seq)


def _gravest(
    x: Floats, gravity: NDArray[Any], x0: float, x1: float, most: int
) -> list[tuple[int, int]]:
    """The row and the count of each mark to draw: all, or else one for each of `most` columns."""
    edges = np.searchsorted(x, np.linspace(x0, np.nextafter(x1, np.inf), most + 1)).tolist()
    if edges[-1] - edges[0] <= most:
        return [(row, 1) for row in range(edges[0], edges[-1])]
    return [
        (first + int(gravity[first:stop].argmax()), stop - first)
        for first, stop in pairwise(edges)
        if stop > first
    ]
