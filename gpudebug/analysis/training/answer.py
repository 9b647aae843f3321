"""What a report says about a training run."""

from dataclasses import replace
from typing import Any

import pandas as pd

from gpudebug.analysis import next_steps
from gpudebug.analysis.findings import Finding, Kind, Severity
from gpudebug.analysis.memory.lines import source_line
from gpudebug.analysis.tensors import nonfinite, table
from gpudebug.analysis.training.steps import alerts, bad_step
from gpudebug.store.tables.training import REPRODUCED, STEPS, TRACED
from gpudebug.store.trace import Trace
from gpudebug.units import format_line

_KINDS = {
    "explosion": Kind.EXPLOSION,
    "near_limit": Kind.NEAR_LIMIT,
    "no_gradient": Kind.NO_GRADIENT,
    "standstill": Kind.NO_GRADIENT,
    "lost_update": Kind.LOST_UPDATE,
}
_LOOK_AT = (
    ("bad_step.batch", "what went into that step"),
    ("steps", "the sizes of the weights and gradients before it"),
)


def findings(trace: Trace) -> list[Finding]:
    """Those on NaN and inf from the tensor tracer too: its operator is part of the bad step."""
    traced = nonfinite.findings(trace)
    found = [_alert(trace, row) for _, row in alerts(trace).iterrows()]
    if (bad := bad_step(trace)) is not None:
        alarms = [each for each in traced if each.severity <= Severity.WARNING]
        operator = alarms[0] if alarms and bad["rerun"] in (REPRODUCED, TRACED) else None
        others = [each for each in traced if each is not operator and bad["rerun"] == TRACED]
        return [_failure(trace, bad, operator), *others, *found]
    if trace.meta.get("training") and STEPS.name not in trace.tables:
        headline = (
            "No training step was seen: no `backward()` of PyTorch's was followed by an update."
        )
        found.append(Finding(Severity.REMARK, Kind.NOT_CHECKED, headline))
    return [*traced, *found]


def tensor_findings(trace: Trace) -> list[Finding]:
    """The summary of the table of tensors, which may be of one step only."""
    prefix = "In the rerun of the bad step: " * _was_rerun(trace)
    return [replace(each, headline=prefix + each.headline) for each in table.findings(trace)]


def coverage(trace: Trace) -> list[Finding]:
    """How many calls were checked says nothing of a run of which one step was traced."""
    return [] if _was_rerun(trace) else nonfinite.coverage(trace)


def _was_rerun(trace: Trace) -> bool:
    return (bad := bad_step(trace)) is not None and bad["rerun"] != TRACED


def _failure(trace: Trace, bad: "pd.Series[Any]", operator: Finding | None) -> Finding:
    filename, lineno, details = bad["filename"], int(bad["lineno"]), bad["detail"].splitlines()
    failure = Finding(
        Severity.ERROR,
        Kind.NAN if bad["kind"] == "NaN" else Kind.INF,
        bad["headline"],
        next_step=next_steps.on_recording(*_LOOK_AT[bad["phase"] == "update"]),
        filename=filename,
        lineno=lineno,
        step=int(bad["step"]),
    )
    if operator is None or bad["phase"] == "batch":
        if source := source_line(trace, filename, lineno):
            details = [f"On {format_line(filename, lineno)}:", f"    {source}", *details]
        if bad["phase"] != "batch" and bad["rerun"] not in ("", REPRODUCED, TRACED):
            details.append(bad["rerun"])
        return replace(failure, details=details)
    found_by = "Running the step again on a copy reproduced it. " * (bad["rerun"] == REPRODUCED)
    return replace(
        failure,
        details=[*details, found_by + operator.headline, *operator.details],
        table=operator.table,
        next_step=operator.next_step or failure.next_step,
        filename=operator.filename or filename,
        lineno=operator.lineno or lineno,
        op=operator.op,
        call_id=operator.call_id,
    )


def _alert(trace: Trace, row: "pd.Series[Any]") -> Finding:
    headline = row["headline"]
    if row["topic"] == "summary" and bad_step(trace) is None:
        headline += " No NaN or inf reached a loss or the weights."
    return Finding(
        Severity.WARNING if row["is_warning"] else Severity.REMARK,
        _KINDS.get(row["topic"], Kind.TRAINING),
        headline,
        row["detail"].splitlines(),
        next_step=row["advice"],
        filename=row["filename"],
        lineno=int(row["lineno"]),
        step=None if pd.isna(row["step"]) else int(row["step"]),
    )
