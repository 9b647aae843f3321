"""What a report says about the checks of `%%check_gpu`."""

import json
from collections import defaultdict
from typing import Any

import pandas as pd

from gpudebug.analysis.findings import Finding, Kind, Severity
from gpudebug.analysis.memory.lines import source_line
from gpudebug.errors import FormatError
from gpudebug.store.tables.checks import CHECK_COVERAGE, CHECK_FINDINGS
from gpudebug.store.trace import Trace
from gpudebug.units import first_few, format_count, format_line

MAX_OF_A_KIND = 10
MAX_LINES_NAMED = 10
_SEVERITIES = {"error": Severity.ERROR, "warning": Severity.WARNING}
_KINDS = [kind.value for kind in Kind]


def found_rows(trace: Trace) -> pd.DataFrame:
    """The rows of CHECK_FINDINGS that stand, in the order in which they were found."""
    if not len(rows := trace.table(CHECK_FINDINGS)):
        return rows
    rows = rows.drop_duplicates("finding_id", keep="last")
    return rows[rows["kind"].isin(_KINDS)].sort_values("finding_id")


def findings(trace: Trace) -> list[Finding]:
    if CHECK_FINDINGS.name not in trace.tables:
        return []
    found: list[Finding] = []
    alike: defaultdict[object, list[Finding]] = defaultdict(list)
    for row in found_rows(trace).to_dict("records"):
        finding = _finding(trace, row)
        group = alike[finding.kind, finding.severity]
        group.append(finding)
        if len(group) <= MAX_OF_A_KIND:
            found.append(finding)
    for group in alike.values():
        if rest := group[MAX_OF_A_KIND:]:
            lines = [format_line(each.filename, each.lineno) for each in rest]
            named = first_few(lines, MAX_LINES_NAMED)
            more = f"{format_count(len(rest), 'other line')} had such a finding: {named}."
            group[MAX_OF_A_KIND - 1].details.append(more)
    return found


def coverage(trace: Trace) -> list[Finding]:
    """The closing lines: what was checked, and what was not."""
    if CHECK_COVERAGE.name not in trace.tables:
        return []
    rows = trace.table(CHECK_COVERAGE).drop_duplicates()
    rows = rows[rows["text"] != ""]
    checked, left_out = (list(rows["text"][rows["checked"] == side]) for side in (True, False))
    is_clean = CHECK_FINDINGS.name not in trace.tables
    if checked:
        sentence = f"Checked: {'; '.join(checked)}.{' Nothing was found.' * is_clean}"
    else:
        nothing = "Nothing" if is_clean else "Nothing else"
        sentence = f"{nothing} that the checks look at was seen in CuPy or PyTorch."
    found = [Finding(Severity.REMARK, Kind.COVERAGE, sentence)]
    if left_out:
        gaps = f"Not checked: {'; '.join(left_out)}."
        found.append(Finding(Severity.REMARK, Kind.NOT_CHECKED, gaps))
    return found


def raised_it(trace: Trace, error: dict[str, Any]) -> bool:
    """Whether a check raised this error, so that its finding has reported it."""
    if CHECK_FINDINGS.name not in trace.tables or not error.get("message"):
        return False
    rows = found_rows(trace)
    return bool((rows["raised"] == error["message"]).any())


def _finding(trace: Trace, row: dict[Any, Any]) -> Finding:
    severity = Severity.REMARK if row["ignored"] else _SEVERITIES.get(row["severity"])
    severity = Severity.REMARK if severity is None else severity
    source = source_line(trace, row["filename"], row["lineno"])
    details = [f"    {source}"] * bool(source) + _sentences(row["details"])
    if row["times"] > 1:
        details.append(f"It happened {row['times']:,} times on this line; this was the first.")
    return Finding(
        severity,
        Kind(row["kind"]),
        f"Ignored, as asked: {row['headline']}" if row["ignored"] else row["headline"],
        [] if row["ignored"] else details,
        next_step="" if row["ignored"] else row["advice"],
        filename=row["filename"],
        lineno=row["lineno"],
        op=row["op"],
        call_id=None if pd.isna(row["call_id"]) else int(row["call_id"]),
    )


def _sentences(stored: str) -> list[str]:
    try:
        return [str(each) for each in json.loads(stored or "[]")]
    except (ValueError, TypeError, RecursionError) as error:
        raise FormatError(
            f"The recording is damaged: its {CHECK_FINDINGS.name} table has unreadable details."
        ) from error
