"""How the recorded code ended, if it did not end well."""

import textwrap
from typing import Any

from gpudebug.analysis import checks
from gpudebug.analysis.cuda_failure import is_cuda_error
from gpudebug.analysis.findings import Finding, Kind, Severity
from gpudebug.analysis.memory.lines import source_line
from gpudebug.analysis.overview import shorten_source
from gpudebug.errors import NonFiniteError
from gpudebug.store.calls import has_calls, read_calls
from gpudebug.store.trace import Trace
from gpudebug.units import format_line

MESSAGE_WIDTH = 200


def ended_by(trace: Trace, alerts: list[Finding]) -> list[Finding]:
    """The exception that ended the code. It is only a note if an alert reports the same error."""
    error = trace.meta.get("error")
    if not error or trace.meta.get("cut_off"):  # which death.py reports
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
        if checks.raised_it(trace, error):
            causes.add(Kind.INDEX)
        reported = any(a.severity == Severity.ERROR and a.kind in causes for a in alerts)
        severity, kind = Severity.REMARK if reported else Severity.ERROR, Kind.EXCEPTION
    message = textwrap.shorten(str(error.get("message") or ""), MESSAGE_WIDTH, placeholder=" ...")
    details = [message] if message and severity == Severity.ERROR else []
    return [Finding(severity, kind, headline, details, filename=filename, lineno=lineno)]


def call_that_raised(trace: Trace) -> int | None:
    """The last traced call that raised the error which ended the code. It reads the whole log."""
    error = trace.meta.get("error") or {}
    if not has_calls(trace):
        return None
    ending = tuple(error.get(key) for key in ("type", "message", "filename", "lineno"))
    for call in reversed(read_calls(trace).calls):
        raised, site = call.raised, call.site
        if raised and (raised.type.name, raised.message, site.filename, site.lineno) == ending:
            return call.id
    return None


def _at(error: dict[str, Any]) -> str:
    filename = error.get("filename")
    return f" at {format_line(filename, error.get('lineno', 0))}" if filename else ""
