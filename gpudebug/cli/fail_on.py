"""`--fail-on`, which turns a report's findings into the exit status of `run` and `report`."""

import argparse
from collections.abc import Callable

from gpudebug.analysis.findings import Severity
from gpudebug.analysis.report import report
from gpudebug.store.trace import Trace
from gpudebug.views.text import terminal_safe

FAILED_STATUS = 3  # 1 is an error of gpudebug's, and 2 a bad option


def add_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--fail-on",
        choices=[Severity.ERROR.label, Severity.WARNING.label],
        help=f"exit with status {FAILED_STATUS} if a finding is this severe, or worse",
    )


def exit_status(trace: Trace, level: str | None, tell: Callable[[str], None]) -> int:
    """Names each finding that fails the run, through `tell`."""
    if level is None:
        return 0
    failing = [f for f in report(trace).findings if f.severity <= Severity[level.upper()]]
    for finding in failing:
        what = f"{finding.severity.label} ({finding.kind}): {terminal_safe(finding.headline)}"
        tell(f"gpudebug: failed by --fail-on {level}: {what}")
    return FAILED_STATUS if failing else 0
