"""Writes a PyTorch operator that gave NaN or inf, or was refused, as a replay of its own.

A NaN that was made from an inf gets both operators, a foreach or fused optimizer only the one
parameter, and a DataLoader's batch only its data. A tensor that was not kept is replaced by ones.
On CUDA, a backward operator gets its forward one only if the failure was noticed at once, as it is
with `--stop-on-nan`.
"""

import json
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gpudebug.analysis.findings import Severity
from gpudebug.analysis.tensors.nonfinite import findings, first_nonfinite
from gpudebug.analysis.tensors.nonfinite.origins import describe_place
from gpudebug.errors import FormatError, UsageError
from gpudebug.replay import documents, prelude
from gpudebug.replay.data_file import DataFile, data_path
from gpudebug.replay.program import Program
from gpudebug.replay.scenario import Finding
from gpudebug.replay.targets import Choice
from gpudebug.replay.text import one_line
from gpudebug.replay.torch_code import OperatorCode
from gpudebug.replay.verify import DIFFERS, SAME_FAILURE, UNDECIDED, Verdict, timed_out
from gpudebug.store.calls import read_calls
from gpudebug.store.tables.tensors import RECIPES, TENSORS, records
from gpudebug.store.trace import Trace
from gpudebug.units import format_count

# Runs the cells that it is given. The set-up comes first, and status 3 is for a failure in that.
_RUNNER = """
import json, sys
sys.modules["gpudebug"] = None
path, (set_up, *cells) = sys.argv[1], json.load(sys.stdin)
namespace = {"__name__": "__main__", "__file__": path}
try:
    exec(set_up, namespace)
except Exception as error:
    print(f"{type(error).__name__}: {error}", file=sys.stderr)
    sys.exit(3)
try:
    for cell in cells:
        exec(cell, namespace)
except Exception as error:
    name = "" if type(error) is AssertionError else f"It raises {type(error).__name__}: "
    sys.exit(name + " ".join(str(error).split()))
"""
_CANNOT_START = 3


def chosen_calls(trace: Trace, choice: Choice | None) -> list[int]:
    """The operators that an export to this target is of, or none if it is of the traced calls.

    Without a target, they are chosen if they raised the alarm or nothing else can be replayed.
    """
    known = set(trace.table(RECIPES)["call_id"].tolist())
    if known and re.fullmatch(r"-\d+", str(choice)):
        return [int(str(choice))] if int(str(choice)) in known else []
    if not known or choice not in (None, True, "error", "nan"):
        return []
    if (first := first_nonfinite(trace)) is None:
        return []
    leading = sorted(findings(trace), key=lambda finding: finding.severity)[:1]
    if choice != "nan" and (calls := read_calls(trace).calls):
        has_failed = choice is not None and any(call.raised for call in calls)
        if has_failed or not any(finding.severity <= Severity.WARNING for finding in leading):
            return []
    ids = dict.fromkeys([int(first["call_id"]), *(finding.call_id for finding in leading)])
    return [each for each in ids if each and each in known] if first["call_id"] < 0 else []


class OperatorReplay:
    """The replay of some calls that have recipes."""

    def __init__(self, trace: Trace, call_ids: list[int]) -> None:
        self._trace, self._call_ids = trace, call_ids
        self._data, self._names = DataFile(read_calls(trace)), {"DEVICE", *prelude.global_names()}
        self._codes: list[OperatorCode] = []
        with _damage_reported():
            self._cells = [cell for call_id in call_ids for cell in self._cells_of(call_id)]
        self.operators = sum(code.operators for code in self._codes)
        self._gpus = sorted({each for code in self._codes for each in code.devices} - {"host"})

    def write(self, path: Path, origin: str) -> tuple[documents.Document, list[str]]:
        """Also gives the summary's lines. `origin` completes "2 operators from ..."."""
        count = format_count(self.operators, "PyTorch operator") if self.operators else "the data"
        remarks = list(dict.fromkeys(each for code in self._codes for each in code.remarks))
        told = [each for each in findings(self._trace) if each.call_id in self._call_ids][:1]
        header = [
            f"{count[0].upper()}{count[1:]} from {origin}.",
            f"Versions: torch {self._codes[0].version}. Device: {', '.join(self._gpus) or 'host'}.",
            "",
            *(line for each in told for line in (each.headline, *each.details)),
            *remarks,
        ]
        *groups, ending = self._cells
        program = Program(_set_up(self._gpus, "check"), groups, ending, self._data)
        document = documents.write(program, header, path, data_path(path))
        return document, [f"{document.written(count)} It needs only PyTorch.", *remarks]

    def verify(self, document: documents.Document, timeout: float) -> Verdict:
        """Runs the file as it is on disk, in a fresh process that cannot import gpudebug."""
        path, call_id = document.path.resolve(), self._call_ids[-1]
        try:
            done = subprocess.run(
                [sys.executable, "-P", "-c", _RUNNER, str(path)],
                input=json.dumps(documents.cell_texts(document)),
                capture_output=True,
                text=True,
                errors="replace",
                cwd=path.parent,
                timeout=timeout,
            )
        except subprocess.TimeoutExpired:
            return timed_out(timeout)
        if not done.returncode:
            said = " ".join(done.stdout.split())
            return Verdict(SAME_FAILURE, f"The same failure in a fresh process. {said}", call_id)
        said = one_line(done.stderr.strip().rpartition("\n")[2], 400)
        if done.returncode == _CANNOT_START:
            return Verdict(UNDECIDED, f"The replay cannot run here: {said}")
        return Verdict(DIFFERS, said or f"It exits with status {done.returncode}.", call_id)

    def _cells_of(self, call_id: int) -> list[Any]:
        recipes, tensors = self._trace.table(RECIPES), self._trace.table(TENSORS)
        recipe = recipes[recipes["call_id"] == call_id].iloc[-1].to_dict()
        rows = records(tensors[tensors["call_id"].fillna(0) == call_id])
        op, filename, lineno, module = (rows[0][k] for k in ("op", "filename", "lineno", "module"))
        place = describe_place(op, filename, lineno, module, "")
        self._codes.append(OperatorCode(self._trace, recipe, self._data, self._names))
        return self._codes[-1].cells(f"{place}.", rows)


def write_refused(
    trace: Trace, finding: Finding, path: Path, header: list[str]
) -> tuple[documents.Document, list[str]]:
    """Writes the operator that a check refused to run. Also gives its remarks."""
    data = DataFile(read_calls(trace))
    with _damage_reported():
        code = OperatorCode(trace, finding.evidence, data, {"DEVICE", *prelude.global_names()})
        *groups, ending = code.cells("The operator's arguments.", [])
    gpus = sorted(code.devices - {"host"})
    program = Program(_set_up(gpus), groups, ending, data)
    versions = f"Versions: torch {code.version}. Device: {', '.join(gpus) or 'host'}."
    header = [header[0], versions, *header[1:], *code.remarks]
    return documents.write(program, header, path, data_path(path)), code.remarks


@contextmanager
def _damage_reported() -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        if isinstance(error, UsageError | FormatError):
            raise
        raise FormatError("The recording is damaged: an operator cannot be read.") from error


def _set_up(gpus: list[str], *more: str) -> str:
    helpers = ["find_data", "load_tensor", *more, *["gpu_or_cpu"] * bool(gpus)]
    imports, definitions = prelude.helper_source(helpers, "torch_runtime")
    index = int("0" + re.sub(r"\D", "", gpus[0])[:3]) if gpus else 0
    device = [f"DEVICE = gpu_or_cpu({index})"] * bool(gpus)
    return "\n\n\n".join(["\n".join(imports), *definitions, *device])
