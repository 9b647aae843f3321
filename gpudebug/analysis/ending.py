"""How the recorded code ended, if it did not end well."""

import re
from typing import Any

import numpy as np

from gpudebug.analysis.diagnosis.failures import error_text, is_out_of_memory
from gpudebug.analysis.findings import Finding, Kind, Severity
from gpudebug.analysis.memory.ledger import ledger
from gpudebug.analysis.memory.lines import lines, source_line
from gpudebug.analysis.memory.usage import usage
from gpudebug.analysis.overview import shorten_source
from gpudebug.errors import NonFiniteError
from gpudebug.store.calls import has_calls, read_calls
from gpudebug.store.events import Action
from gpudebug.store.trace import Trace
from gpudebug.units import format_bytes, format_line

# Libraries wrap CUDA's errors in types of their own, but pass on the name of the status
# (cudaErrorIllegalAddress, CUDA_ERROR_LAUNCH_FAILED, CUBLAS_STATUS_...) or say "CUDA error".
_CUDA_ERROR = re.compile(r"\bcudaError[A-Z]|\bCUDA_ERROR_|\bCU[A-Z]+_STATUS_|\bCUDA error\b")


def findings(trace: Trace) -> list[Finding]:
    if trace.meta.get("status") == "unfinished":
        return [_crash(trace)]
    error = trace.meta.get("error")
    if error and _CUDA_ERROR.search(error_text(error)) and not is_out_of_memory(error):
        return [_cuda_error(trace, error)]
    return []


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
        causes = {Kind.OUT_OF_MEMORY, Kind.CUDA_ERROR}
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


def _cuda_error(trace: Trace, error: dict[str, Any]) -> Finding:
    message = _first_line(error.get("message", ""))
    calls = read_calls(trace).calls if has_calls(trace) else []
    raised = [call for call in calls if call.raised and _first_line(call.raised.message) == message]
    return Finding(
        Severity.ERROR,
        Kind.CUDA_ERROR,
        f"A CUDA error was raised{_at(error)}: {message}",
        ["Kernels run asynchronously, so the cause may be an earlier line."],
        next_step="run it in a new process with CUDA_LAUNCH_BLOCKING=1, to stop at the cause",
        filename=error.get("filename", ""),
        lineno=error.get("lineno", 0),
        call_id=raised[-1].id if raised else None,
    )


def _at(error: dict[str, Any]) -> str:
    filename = error.get("filename")
    return f" at {format_line(filename, error.get('lineno', 0))}" if filename else ""


def _first_line(text: str) -> str:
    return text.partition("\n")[0][:200]
