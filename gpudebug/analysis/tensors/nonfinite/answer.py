"""`Recording.first_nonfinite` and the report's findings."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from gpudebug.analysis import next_steps
from gpudebug.analysis.findings import Finding, Kind, Severity
from gpudebug.analysis.memory.lines import source_line
from gpudebug.analysis.tensors.nonfinite.calls import NAN
from gpudebug.analysis.tensors.nonfinite.dumps import DumpSearch
from gpudebug.analysis.tensors.nonfinite.origins import (
    Cause,
    Origin,
    facts,
    from_rows,
    headline,
    route,
    source,
)
from gpudebug.analysis.tensors.table import public_rows
from gpudebug.store.calls import read_calls
from gpudebug.store.calls.summary import summarize_calls
from gpudebug.store.tables.nonfinite import ORIGINS
from gpudebug.store.tables.tensors import TENSORS, measured_rows, tensor_listing
from gpudebug.store.trace import Trace

# A report reads at most this much of a folder of dumps. `first_nonfinite` reads it all.
REPORT_BYTES = 2**30
REPORT_TENSORS = 5_000
_OTHERS_SHOWN = 5


def first_nonfinite(trace: Trace) -> "pd.Series[Any] | None":
    """The row where NaN or inf was first produced, or else the input that first held one."""
    origins = _origins(trace, whole=True)
    story = _story(origins) or _came_in(origins)[:1]
    label = _label(trace, story[0]) if story else None
    if label is None:
        return None
    row: pd.Series[Any] = public_rows(trace, measured_rows(trace, [label])).iloc[0]
    evidence = {
        "first_index": story[0].first_index,
        "input_values": tuple(map(_number, story[0].input_values)),
        "explanation": "\n".join(_tell(trace, story)),
    }
    return pd.Series(row.to_dict() | evidence, name=label, dtype=object)


def findings(trace: Trace) -> list[Finding]:
    if TENSORS.name not in trace.tables:
        return []
    origins, found = _origins(trace, whole=False), []
    if story := _story(origins):
        title, *lines = _tell(trace, story)
        told = {origin.site for origin in story}
        produced = {o.site: o for o in origins if o.cause is Cause.PRODUCED}
        others = [origin for site, origin in produced.items() if site not in told]
        first = Finding(
            Severity.ERROR, _kind(story[-1]), title, lines, _table(others), _next(trace, story[0])
        )
        found.append(_located(trace, first, story[-1]))
    for origin in _came_in(origins)[:1]:
        if not (story and story[-1].parent is origin):
            worrying = origin.spread or not _captured(trace)
            title, *lines = _tell(trace, [origin])
            severity = Severity.WARNING if worrying else Severity.REMARK
            found.append(_located(trace, Finding(severity, _kind(origin), title, lines), origin))
    for origin in [o for o in origins if o.cause is Cause.UNINITIALISED and o.spread][:1]:
        remark = Finding(Severity.REMARK, Kind.UNINITIALISED, headline(origin))
        found.append(_located(trace, remark, origin))
    if not _captured(trace):
        search = trace.derived(DumpSearch)
        if search.rows_read < search.row_count and not search.lineage.found_nan:
            title = (
                f"Only the first {search.rows_read:,} of {search.row_count:,} tensors were "
                "searched for NaN and inf."
            )
            step = next_steps.on_recording("first_nonfinite()", "searches them all")
            found.append(Finding(Severity.REMARK, Kind.NOT_CHECKED, title, next_step=step))
    return found


def _kind(origin: Origin) -> Kind:
    return Kind.NAN if origin.kind == NAN else Kind.INF


def _located(trace: Trace, finding: Finding, origin: Origin) -> Finding:
    """Adds the origin's line and call and, in a framework's dump, its iteration."""
    step = None
    if not _captured(trace) and origin.module and (label := _label(trace, origin)) is not None:
        step = int(tensor_listing(trace)["step"].iloc[label])
    call_id = None if origin.call_id == -1 else origin.call_id  # PyTorch's count down from -2
    return replace(
        finding,
        filename=origin.filename,
        lineno=origin.lineno,
        op=origin.op,
        call_id=call_id,
        step=step,
    )


def _captured(trace: Trace) -> bool:
    return trace.meta.get("origin") == "capture"


def _origins(trace: Trace, whole: bool) -> list[Origin]:
    if _captured(trace):
        return from_rows(list(trace.table(ORIGINS).to_dict("records")))
    search, listing = trace.derived(DumpSearch), tensor_listing(trace)
    stop = len(listing)
    if not whole:
        unread = listing["nan_count"].isna() & (listing["blob"] != "")
        within = (unread.cumsum() <= REPORT_TENSORS) & (
            listing["nbytes"].where(unread, 0).cumsum() <= REPORT_BYTES
        )
        stop = int(within.sum())
    search.run(trace, stop)
    return sorted(search.lineage.origins.values(), key=lambda origin: origin.origin_id)


def _story(origins: list[Origin]) -> list[Origin]:
    """The first value produced and, if that was an inf, the first NaN."""
    produced = [origin for origin in origins if origin.cause is Cause.PRODUCED]
    nan = next((origin for origin in produced if origin.kind == NAN), None)
    if nan is None:
        return produced[:1]
    return [nan] if produced[0].call_id == nan.call_id else [produced[0], nan]


def _came_in(origins: list[Origin]) -> list[Origin]:
    came_in = [origin for origin in origins if origin.cause is Cause.INPUT]
    return sorted(came_in, key=lambda origin: not origin.spread)


def _tell(trace: Trace, story: list[Origin]) -> list[str]:
    """The lines of the finding. The NaN comes first, since the user saw it, and then its inf."""
    *earlier, last = story
    lines = [headline(last), *_evidence(trace, last, not earlier), source(last)]
    if earlier and last.parent is earlier[0]:  # `source` has just named it
        lines += [line for line in _evidence(trace, earlier.pop()) if line not in lines]
    lines.append(route(last))
    for origin in earlier:
        lines += [headline(origin), *_evidence(trace, origin)]
    return [line for line in lines if line]


def _evidence(trace: Trace, origin: Origin, with_step: bool = True) -> list[str]:
    text = source_line(trace, origin.filename, origin.lineno)
    lines = [f"    {text}" if text else "", facts(origin)]
    if (label := _label(trace, origin)) is not None:
        row = tensor_listing(trace).iloc[label]
        if not _captured(trace):
            where = f"Step {row['step']}, rank {row['rank']}: " if row["module"] else "In "
            lines.insert(1, f"{where}{row['file']}")
        elif with_step and row["step"]:
            turn = f"That was call {row['step'] + 1:,} of `{origin.op}` on that line."
            lines[1] = f"{lines[1]} {turn}".lstrip()
    return lines


def _table(others: list[Origin]) -> pd.DataFrame | None:
    rows = [(origin.kind, origin.place, origin.reason) for origin in others[:_OTHERS_SHOWN]]
    return pd.DataFrame(rows, columns=["Also", "Produced by", "From"]) if rows else None


def _next(trace: Trace, origin: Origin) -> str:
    if (label := _label(trace, origin)) is None:
        return ""
    if _is_replayed(trace, origin.call_id):
        return next_steps.export_replay("nan.ipynb", "the fewest calls that reproduce it", "nan")
    if tensor_listing(trace)["blob"].iloc[label]:
        purpose = "its values; its inputs are the rows before it"
        return next_steps.on_recording(f"tensor({label})", purpose)
    return ""


def _is_replayed(trace: Trace, call_id: int) -> bool:
    if call_id < 0 or (summary := summarize_calls(trace)) is None:
        return False
    if not (summary.stopped or summary.skipped.total()):  # so a long log need not be read
        return True
    return any(call.id == call_id and not call.skipped for call in read_calls(trace).calls)


def _label(trace: Trace, origin: Origin) -> int | None:
    listing = tensor_listing(trace)
    of_call = (listing["call_id"].fillna(-1) == origin.call_id).to_numpy(bool)
    labels = np.flatnonzero(of_call & ((listing["io"] == "input") == (origin.io == "input")))
    return int(labels[origin.slot]) if 0 <= origin.slot < len(labels) else None


def _number(text: str | None) -> complex | None:
    if text is None or text in ("True", "False"):
        return None if text is None else text == "True"
    return complex(text) if "j" in text else float(text)
