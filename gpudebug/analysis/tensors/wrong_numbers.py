"""What a report says about wrong numbers that are not NaN, and about surprising ones."""

from gpudebug.analysis.findings import Finding, Kind, Severity
from gpudebug.analysis.memory.lines import source_line
from gpudebug.store.tables.nonfinite import NUMBERS
from gpudebug.store.trace import Trace
from gpudebug.units import format_count

MAX_OF_A_KIND = 5
_HARMLESS = "Those values were then left out, or used only as bits."
_SEVERITIES = {
    Kind.NAN: Severity.WARNING,  # in a Python number, or inside a library
    Kind.INF: Severity.WARNING,
    Kind.INTEGER_OVERFLOW: Severity.WARNING,
    Kind.LOSSY_CAST: Severity.WARNING,
    Kind.NOT_CHECKED: Severity.REMARK,
    Kind.PROMOTION: Severity.REMARK,
    Kind.CHANGED_IN_PLACE: Severity.REMARK,
}


def findings(trace: Trace) -> list[Finding]:
    if NUMBERS.name not in trace.tables:
        return []
    rows = trace.table(NUMBERS).drop_duplicates(["call_id", "kind", "headline"], keep="last")
    found = []
    for kind, severity in _SEVERITIES.items():
        of_kind = rows[rows["kind"] == kind].sort_values("harmless", kind="stable")
        for row in of_kind.head(MAX_OF_A_KIND).to_dict("records"):
            is_alarm = severity is Severity.WARNING and not row["harmless"]
            text = source_line(trace, row["filename"], row["lineno"]) if is_alarm else ""
            harmless = _HARMLESS if row["harmless"] else ""
            found.append(
                Finding(
                    severity if is_alarm else Severity.REMARK,
                    kind,
                    row["headline"],
                    list(filter(None, [text and f"    {text}", row["detail"], harmless])),
                    next_step="" if row["harmless"] else row["advice"],
                    filename=row["filename"],
                    lineno=row["lineno"],
                    op=row["op"],
                    call_id=None if row["call_id"] == -1 else row["call_id"],
                )
            )
        if (more := len(of_kind) - MAX_OF_A_KIND) > 0:
            found[-1].details.append(f"{format_count(more, 'other line')} did the like.")
    return found
