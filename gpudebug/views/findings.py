"""The report as a table: `rec.findings`."""

from typing import Any

import pandas as pd

from gpudebug.analysis.ending import call_that_raised
from gpudebug.analysis.findings import Finding, Kind
from gpudebug.store.calls import has_calls, read_calls
from gpudebug.store.schema import Schema
from gpudebug.store.trace import Trace
from gpudebug.views.reader import report_for
from gpudebug.views.text import finding_message, terminal_safe

FINDINGS = Schema(
    "findings",
    severity="str",
    kind="str",
    message="str",
    next_step="str",
    filename="str",
    lineno="Int64",
    op="str",
    call_id="Int64",
    step="Int64",
)


def findings_table(trace: Trace) -> pd.DataFrame:
    rows = [_row(trace, finding) for finding in report_for(trace).findings]
    return FINDINGS.frame(FINDINGS.build(rows))


def _row(trace: Trace, finding: Finding) -> dict[str, Any]:
    call_id = call_that_raised(trace) if finding.kind == Kind.EXCEPTION else finding.call_id
    texts = {
        "severity": finding.severity.label,
        "kind": finding.kind.value,
        "message": finding_message(finding),
        "next_step": terminal_safe(finding.next_step),
        "filename": finding.filename,
        "op": finding.op or _op_of_call(trace, call_id),
    }
    # A file name may hold lone surrogates, which a string column cannot.
    row = {name: text.encode(errors="backslashreplace").decode() for name, text in texts.items()}
    lineno = finding.lineno if finding.filename else None
    return {**row, "lineno": lineno, "call_id": call_id, "step": finding.step}


def _op_of_call(trace: Trace, call_id: int | None) -> str:
    """Looked up here, not by the finders, so that a report need not read a long call log."""
    if call_id is None or not has_calls(trace):
        return ""
    return next((str(call.target) for call in read_calls(trace).calls if call.id == call_id), "")
