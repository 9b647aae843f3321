"""A finding of `%%check_gpu` as the target of a replay.

Such a bug gives no error by itself, so the replay is verified by running it under the same checks.
"""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from gpudebug.analysis.checks import found_rows
from gpudebug.analysis.findings import Kind
from gpudebug.errors import FormatError, UsageError
from gpudebug.replay import documents
from gpudebug.replay.program import Line, Program
from gpudebug.replay.reduce import Goal
from gpudebug.replay.scenario import Finding, Scenario, cut_short, ending_at, find_failure
from gpudebug.replay.steps import defined_by
from gpudebug.replay.targets import Choice
from gpudebug.replay.text import one_line
from gpudebug.replay.verify import DIFFERS, SAME_FAILURE, UNDECIDED, Verdict, timed_out
from gpudebug.store import archive
from gpudebug.store.calls import Call, Form, Ref, Release, Site, Target, read_calls
from gpudebug.store.trace import Trace

KINDS = (Kind.INDEX, Kind.OUT_OF_BOUNDS_WRITE, Kind.UNINITIALISED, Kind.DIVERGENCE)
_RECIPE_KEYS = ("recipe", "kept")


def chosen_finding(trace: Trace, choice: Choice | None) -> Finding | None:
    """The one that `--reduce` means: by its kind, by its call, or as what went wrong."""
    if choice is None or (rows := found_rows(trace)).empty:
        return None
    rows = rows[~rows["ignored"]].sort_values("severity", key=_seriousness, kind="stable")
    if choice in KINDS:
        rows = rows[rows["kind"] == choice]
    else:
        rows = rows[rows["severity"] != "note"]
        if choice is not True and choice != "error":
            rows = rows[rows["call_id"].astype("string").isin([str(choice)])]
        elif message := (trace.meta.get("error") or {}).get("message"):
            raised = rows[rows["raised"] == message]
            has_failure = find_failure(read_calls(trace), trace.meta) is not None
            rows = raised if len(raised) or has_failure else rows
    return next(map(_finding, rows.to_dict("records")), None)


def _seriousness(severities: "pd.Series[str]") -> "pd.Series[int]":
    return severities.map({"error": 0, "warning": 1}).fillna(2)


def _finding(row: dict[Any, Any]) -> Finding:
    try:
        evidence = dict(json.loads(row["evidence"] or "{}"))
    except (ValueError, TypeError, RecursionError) as error:
        raise FormatError("The recording is damaged: a finding cannot be read.") from error
    call_id = None if pd.isna(row["call_id"]) else int(row["call_id"])
    site = Site(row["filename"], row["lineno"], row["lineno"], row["lineno"])
    return Finding(row["kind"], row["headline"], evidence, call_id, site, row["time_ns"])


def at_finding(whole: Scenario, finding: Finding) -> tuple[Scenario, Goal]:
    """The scenario up to the finding's call. Its results are not compared: a bug made them."""
    calls: dict[Any, Call] = {call.id: call for call in whole.log.calls}
    call, source = calls.get(finding.call_id), calls.get(finding.evidence.get("empty_call_id"))
    if call and not call.skipped and not call.raised:
        log = ending_at(whole.log, call)
    elif source and (made := defined_by(source, whole.log)):
        # The memory was printed or saved, which no replay does. Printing it shows the same.
        steps = whole.log.steps
        later = (n for n, x in enumerate(steps) if type(x) is Call and x.time_ns > finding.time_ns)
        log = cut_short(whole.log, next(later, len(steps)))
        show = Target(Form.FUNCTION, "print", "builtins")
        call = Call(max(calls) + 1, show, (Ref(made[0]),), site=finding.site)
        log.steps = [x for x in log.steps if not (type(x) is Release and x.object == made[0])]
        log.steps.append(call)
        finding = replace(finding, call_id=call.id, evidence={})
    else:
        why = f" ({call.skipped})" if call and call.skipped else ""
        raise UsageError(
            f"No replayed call is behind this finding{why}: {one_line(finding.headline, 300)} "
            "A replay lacks Numba's and cupyx.jit's kernels, callbacks, and calls past --max-calls."
        )
    log = replace(log, finals=[], containers={}, unchecked=None)
    return replace(whole, log=log, failure=None, finding=finding), Goal(calls={call.id})


def remarks(finding: Finding, path: Path) -> list[str]:
    flags = _flag(finding)
    if path.suffix.lower() == ".py":
        how = f"run it with `gpudebug run {flags}`"
    else:
        how = f"put `%%check_gpu{f' {flags}' * (flags != '--check')}` above its calls"
    return [f"It ends with this finding: {finding.headline}", f"To see that again, {how}."]


def _flag(finding: Finding) -> str:
    return "--against-numpy" if finding.kind == Kind.DIVERGENCE else "--check"


def in_one_cell(program: Program) -> Program:
    """Only the arrays that a checked cell has made itself have guards."""
    lines = [line for group in program.groups for line in (Line(""), *group)]
    return replace(program, groups=[lines[1:]], ending=[Line("# The bug is in the last call.")])


def verify(finding: Finding, document: documents.Document, timeout: float) -> Verdict:
    """Runs the file as it is on disk, in a fresh process under the checks."""
    text = "\n".join(documents.cell_texts(document))
    with tempfile.TemporaryDirectory(prefix="gpudebug-verify-") as folder:
        script, recording = Path(folder, "replay.py"), Path(folder, "replay.gpudebug")
        script.write_text(text, encoding="utf-8")
        command = [sys.executable, "-P", "-m", "gpudebug", "run", "-q", _flag(finding)]
        places = {
            "GPUDEBUG_DUMP_PREFIX": document.path.resolve().parent,
            "GPUDEBUG_CACHE_DIR": folder,
        }
        try:
            done = subprocess.run(
                [*command, "-o", str(recording), str(script)],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                cwd=document.path.resolve().parent,
                env={**os.environ, **{name: str(place) for name, place in places.items()}},
                timeout=timeout,
            )
        except subprocess.TimeoutExpired:
            return timed_out(timeout)
        rows = found_rows(archive.read(recording)).to_dict("records") if recording.exists() else []
    first_line = _first_line(text, document, finding)
    alike = [x for x in map(_finding, rows) if x.kind == finding.kind]
    alike = [x for x in alike if x.site.lineno >= first_line]
    if any(_comparable(finding).items() <= each.evidence.items() for each in alike):
        said = f"The same finding ({finding.kind}) at its last call, in a fresh process."
        return Verdict(SAME_FAILURE, said, finding.call_id)
    if alike:
        said = f"The replay has another finding there: {one_line(alike[0].headline, 300)}"
        return Verdict(DIFFERS, said, finding.call_id)
    if done.returncode:
        said = one_line(done.stderr.strip().rpartition("\n")[2], 300)
        if said.startswith(("ModuleNotFoundError", "ImportError")) or "cudaErrorInsuff" in said:
            return Verdict(UNDECIDED, f"The replay cannot run here: {said}")
        return Verdict(DIFFERS, f"The replay ends early, with status {done.returncode}. {said}")
    return Verdict(DIFFERS, "The checks do not find it in the replay.", finding.call_id)


def _first_line(text: str, document: documents.Document, finding: Finding) -> int:
    """Where the finding's call begins in the script."""
    lines = (line for cell in document.cells for line in cell.lines)
    last = next((x for x in lines if x.call and x.call.id == finding.call_id), None)
    return text.count("\n", 0, text.rindex(last.code)) + 1 if last else 0


def _comparable(finding: Finding) -> dict[str, Any]:
    """Calls are numbered anew in a replay, and a tensor there is no part of a larger one."""
    own = (*_RECIPE_KEYS, "at") if "recipe" in finding.evidence else ()
    items = finding.evidence.items()
    return {key: value for key, value in items if key not in own and not key.endswith("call_id")}
