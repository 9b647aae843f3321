"""`--fail-on`, which turns a report's findings into the exit status of `run` and `report`."""

import argparse
from collections.abc import Callable, Sequence

from gpudebug.analysis.findings import Kind, Severity
from gpudebug.analysis.report import report
from gpudebug.store.trace import Trace
from gpudebug.views.text import terminal_safe

FAILED_STATUS = 3  # 1 is an error of gpudebug's, and 2 a bad option
_GAPS = (Kind.NOT_CHECKED, Kind.LOST_DATA, Kind.INTERNAL_ERROR)


def add_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--fail-on",
        choices=[Severity.ERROR.label, Severity.WARNING.label],
        help=f"exit with status {FAILED_STATUS} if a finding is this severe, or worse",
    )


def exit_status(
    trace: Trace, level: str | None, tell: Callable[[str], None], unchecked: Sequence[str] = ()
) -> int:
    """Tells each finding that fails the run or, if it passes, what was not looked at."""
    if level is None:
        return 0
    findings = report(trace).findings
    failing = [f for f in findings if f.severity <= Severity[level.upper()]]
    for finding in failing:
        what = f"{finding.severity.label} ({finding.kind}): {terminal_safe(finding.headline)}"
        tell(f"gpudebug: failed by --fail-on {level}: {what}")
    if failing:
        return FAILED_STATUS
    for gap in [*(f.headline for f in findings if f.kind in _GAPS), *unchecked]:
        tell(f"gpudebug: passed --fail-on {level}, with a gap: {terminal_safe(gap)}")
    return 0
