"""What a report says before its numbers: the verdict, warnings and remarks."""

from dataclasses import dataclass, field
from enum import IntEnum

import pandas as pd

from gpudebug.plugins import resolve_all
from gpudebug.store.trace import Trace

# Each is a function from a Trace to a list of Findings.
FINDERS = [
    "analysis.diagnosis.verdict:findings",
    "analysis.tensors.nonfinite:findings",
    "analysis.diagnosis.growth:findings",
    "analysis.memory.cluster:findings",
    "analysis.memory.segments:findings",
    "analysis.calls:findings",
    "analysis.tensors.table:findings",
    "analysis.vitals:findings",
    "analysis.logs:findings",
]


class Severity(IntEnum):
    """Remarks come after the report's numbers, the rest before them."""

    ERROR = 0
    WARNING = 1
    SUMMARY = 2  # neutral, but the main answer
    REMARK = 3


@dataclass(frozen=True, eq=False)
class Finding:
    """All plain text; `table` holds strings. A detail indented by four spaces is source code."""

    severity: Severity
    headline: str
    details: list[str] = field(default_factory=list)
    table: pd.DataFrame | None = None
    next_step: str = ""


def findings(trace: Trace) -> list[Finding]:
    found = [finding for finder in resolve_all(FINDERS) for finding in finder(trace)]
    return sorted(found, key=lambda finding: finding.severity)
