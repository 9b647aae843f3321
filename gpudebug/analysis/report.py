"""Everything that a report says, in order, before it is drawn as text or HTML."""

from dataclasses import dataclass

from gpudebug.analysis import overview
from gpudebug.analysis.findings import Finding, Severity, findings
from gpudebug.store.trace import Trace


@dataclass(frozen=True)
class Report:
    alerts: list[Finding]
    memory: list[Finding]
    remarks: list[Finding]
    footer: list[str]


def report(trace: Trace) -> Report:
    return trace.derived(_compose)


def _compose(trace: Trace) -> Report:
    found = [*overview.ending(trace), *findings(trace), *overview.losses(trace)]
    alerts = [finding for finding in found if finding.severity != Severity.REMARK]
    remarks = [finding for finding in found if finding.severity == Severity.REMARK]
    memory = overview.memory_findings(trace)
    if not (found or memory):
        memory = [Finding(Severity.REMARK, "No allocations were recorded.")]
    return Report(alerts, memory, remarks, overview.error_line(trace) + overview.coverage(trace))
