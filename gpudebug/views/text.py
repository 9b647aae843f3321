"""The report as plain text."""

import re

import pandas as pd

from gpudebug.analysis.findings import Finding
from gpudebug.analysis.next_steps import Reader
from gpudebug.store.trace import Trace
from gpudebug.views.reader import report_for

_NUMBER = re.compile(r"([-+]?[\d.,]+( \w+|%)?)?")
# A loaded file's text must not be able to drive the terminal.
_CONTROLS = dict.fromkeys(
    {*range(32), *range(127, 160)} - {ord("\n"), ord("\t")}, "\N{REPLACEMENT CHARACTER}"
)


def report_text(trace: Trace, reader: Reader | None = None) -> str:
    parts = report_for(trace, reader)
    paragraphs = [finding_text(finding) for finding in [*parts.alerts, *parts.memory]]
    paragraphs += ["\n".join(map(finding_text, lines)) for lines in (parts.remarks, parts.closing)]
    return "\n\n".join(filter(None, paragraphs))


def finding_text(finding: Finding) -> str:
    next_step = f"\nNext: {finding.next_step}" if finding.next_step else ""
    return finding_message(finding) + terminal_safe(next_step)


def finding_message(finding: Finding) -> str:
    """All that a finding says, apart from its next step."""
    rows = [finding.headline, *(f"  {detail}" for detail in finding.details)]
    if finding.table is not None and len(finding.table):
        rows += [f"  {row}" for row in table_rows(finding.table)]
    return terminal_safe("\n".join(rows))


def terminal_safe(text: str) -> str:
    return text.translate(_CONTROLS)


def table_rows(table: pd.DataFrame) -> list[str]:
    columns = []
    for name, values in table.items():
        cells = [str(name), *map(str, values)]
        width = max(map(len, cells))
        columns.append([c.rjust(width) if is_numeric(values) else c.ljust(width) for c in cells])
    return ["  ".join(row).rstrip() for row in zip(*columns, strict=True)]


def is_numeric(values: "pd.Series[str]") -> bool:
    """Counts and sizes, which line up on the right."""
    return any(map(str, values)) and all(_NUMBER.fullmatch(str(value)) for value in values)
