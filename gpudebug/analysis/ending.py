"""How the recorded code ended, if it did not end well."""

from typing import Any

import numpy as np

from gpudebug.analysis.cuda_failure import is_cuda_error
from gpudebug.analysis.findings import Finding, Kind, Severity
from gpudebug.analysis.memory.ledger import ledger
from gpudebug.analysis.memory.lines import lines, source_line
from gpudebug.analysis.memory.usage import usage
from gpudebug.analysis.overview import shorten_source
from gpudebug.errors import NonFiniteError
from gpudebug.store.events import Action
from gpudebug.store.trace import Trace
from gpudebug.units import format_bytes, format_line


def findings(trace: Trace) -> list[Finding]:
    return [_crash(trace)] if trace.meta.get("status") == "unfinished" else []


def ended_by(trace: Trace, alerts: list[Finding]) -> list[Finding]:
    """The exception that ended the code. It is only a note if an alert reports the same error."""
    error = trace.meta.get("error")
    if not error:
        return []
    filename, lineno = error.get("filename", ""), error.get("lineno", 0)
    source = shorten_source(source_line(trace, filename, lineno))
    headline = f"Ended by {error.get('type')}{_at(error)}{f': {source}' if source else '.'}"
    if trace.meta.get("status") == "interrupted":
        severity, kind = Severity.WARNING, Kind.INTERRUPTED
    else:
        causes = {Kind.CUDA_ERROR if is_cuda_error(error) else Kind.OUT_OF_MEMORY}
        if error.get("type") == NonFiniteError.__name__:
            causes |= {Kind.NAN, Kind.INF}
        reported = any(a.severity == Severity.ERROR and a.kind in causes for a in alerts)
        severity, kind = Severity.REMARK if reported else Severity.ERROR, Kind.EXCEPTION
    return [Finding(severity, kind, headline, filename=filename, lineno=lineno)]


def _crash(trace: Trace) -> Finding:
    title = trace.meta.get("title") or "This recording"
    headline = f"{title} did not finish: its process died."
    book = ledger(trace)
    requests = np.flatnonzero(book.action != Action.FREE)
    if not len(requests):
        return Finding(Severity.ERROR, Kind.CRASH, headline)
    line = lines(trace).table.iloc[book.line_id[requests[-1]]]
    live = format_bytes(usage(trace).groups["end_bytes"].sum())
    details = [f"Its last allocation was at {line['label']}, and it ended with {live} live."]
    if line["source"]:
        details.append(f"    {line['source']}")
    filename, lineno = line["filename"], line["lineno"]
    return Finding(Severity.ERROR, Kind.CRASH, headline, details, filename=filename, lineno=lineno)


def _at(error: dict[str, Any]) -> str:
    filename = error.get("filename")
    return f" at {format_line(filename, error.get('lineno', 0))}" if filename else ""
