"""Runs a written replay in a fresh process, and collects what happened there."""

import json
import pickle
import struct
import subprocess
import sys
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gpudebug.replay import runner
from gpudebug.replay.documents import Cell, Document
from gpudebug.replay.effects import Effects
from gpudebug.replay.literals import is_plain
from gpudebug.replay.scenario import Scenario
from gpudebug.replay.steps import is_cupy, used_by
from gpudebug.store.calls import Call, CallLog, Object, digests

_PADDED_DTYPES = ("float128", "complex256", "longdouble", "clongdouble", "void", "record", "[", "{")


@dataclass
class Outcome:
    """What happened in one run of a replay."""

    status: int | None  # the exit status, negative for a signal; None: stopped at the timeout
    last_call: int  # the call that was running at the end, or -1
    output: str  # the end of its standard error
    finished: bool = False
    error: dict[str, Any] | None = None  # `type`, `message` and `call_id`
    ending_error: dict[str, Any] | None = None
    first_different: int | None = None
    first_different_kernel: int | None = None  # it may merely leave some memory unwritten
    checked_calls: int = 0
    differences: list[str] = field(default_factory=list)  # per final check; "" where it passed
    # For lines with `operands`: each call that changed some, and the checksums of `summed_call`'s.
    writes: list[tuple[int, list[int]]] = field(default_factory=list)
    checksums: list[tuple[int, int]] = field(default_factory=list)

    @property
    def has_differences(self) -> bool:
        return self.first_different is not None or any(self.differences)


def run(
    scenario: Scenario,
    document: Document,
    folder: Path,
    timeout: float,
    save: dict[int, str] | None = None,
    summed_call: int | None = None,
) -> Outcome:
    """`folder` is for scratch files. `save` names variables for `runner.save_values`."""
    objects, values = _expectations(scenario, document.cells)
    lines = (line for cell in document.cells for line in cell.lines)
    plan = {
        "path": str(document.path.resolve()),
        "positions": [cell.position for cell in document.cells],
        "watched": [_watched_lines(cell) for cell in document.cells],
        "objects": objects,
        "values": values,
        "outputs": _kernel_outputs(scenario, document.cells),
        "failure": scenario.failure and scenario.failure.id,
        "digests": digests.__file__,
        "save": save,
        "operands": {x.call.id: x.operands for x in lines if x.call and x.operands},
        "summed_call": summed_call,
    }
    (folder / "plan.pickle").write_bytes(pickle.dumps(plan))
    (folder / "progress").write_bytes(struct.pack("<q", runner.NO_CALL))
    (folder / "outcome.json").write_text("{}")
    status = launch(folder, document.path.resolve().parent, timeout)
    (last_call,) = struct.unpack("<q", (folder / "progress").read_bytes())
    output = (folder / "stderr").read_bytes()[-1000:].decode(errors="replace").strip()
    outcome = json.loads((folder / "outcome.json").read_text() or "{}")
    return Outcome(status, last_call, output, **outcome)


def launch(folder: Path, working_folder: Path, timeout: float) -> int | None:
    command = [sys.executable, "-P", runner.__file__, str(folder)]
    with (folder / "stderr").open("wb") as errors:
        try:
            return subprocess.call(
                command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=errors,
                cwd=working_folder,
                timeout=timeout,
            )
        except subprocess.TimeoutExpired:
            return None


def _watched_lines(cell: Cell) -> dict[int, tuple[int, bool, bool]]:
    watched, lineno = {}, 1
    for line in cell.lines:
        if line.call is not None and line.call.id >= 0:
            watched[lineno] = (line.call.id, line.results is not None, bool(line.operands))
        lineno += 1 + line.code.count("\n")
    return watched


def _expectations(scenario: Scenario, cells: list[Cell]) -> tuple[dict[int, Any], dict[int, Any]]:
    """For each call, the shapes and digests of its new arrays, or the plain value it returned."""
    log, objects, values = scenario.log, {}, {}
    if not scenario.exact:
        return {}, {}
    unreliable = Effects(log).uninitialised()
    for line in (line for cell in cells for line in cell.lines):
        call = line.call
        if call is None or line.results is None or call.raised or call.id < 0:
            continue
        made = [(name, log.objects[i]) for i, name in line.results if i not in call.writes]
        expected = [
            (name, item.layout.shape, *_contents(item, item.id not in unreliable))
            for name, item in made
            if item.layout is not None
        ]
        if expected:
            objects[call.id] = expected
        elif _repeats(call, log) and unreliable.keys().isdisjoint(used_by(call)):
            values[call.id] = call.result
    return objects, values


def _kernel_outputs(scenario: Scenario, cells: list[Cell]) -> dict[int, list[tuple[str, int]]]:
    """By call: checksums of the device arrays that were saved after it."""
    found: dict[int, list[tuple[str, int]]] = {}
    if scenario.failure:
        return found  # reading them would wait for the device, and so move a delayed error
    for line in (line for cell in cells for line in cell.lines):
        if line.call and line.call.outputs and line.results:
            names, read = dict(line.results), scenario.log.read
            found[line.call.id] = [
                (names[i], zlib.crc32(read(data).data))
                for i, data in line.call.outputs
                if i in names
            ]
    return found


def _contents(item: Object, reliable: bool) -> tuple[int | None, bytes | None]:
    padded = item.layout is None or item.layout.dtype_name.startswith(_PADDED_DTYPES)
    return (item.digest, item.scalar) if reliable and not padded else (None, None)


def _repeats(call: Call, log: CallLog) -> bool:
    """Whether its plain result is the same in any run, unlike a timing or the free memory."""
    if call.result is None or not is_plain(call.result) or is_cupy(call.target.module):
        return False
    used = (log.objects[i] for i in used_by(call))
    return all(item.layout is not None or not is_cupy(item.type.module) for item in used)
