"""Lets a replay start in the middle, by running its first part once and saving the values.

It saves arrays, with their sharing of memory, and the state of NumPy's generators. Other objects,
such as sparse matrices and CuPy's generators, keep the calls that made them.
"""

import pickle
import tempfile
from dataclasses import dataclass, field, fields, replace
from pathlib import Path

import numpy as np

from gpudebug.errors import GpudebugError
from gpudebug.replay import documents, process
from gpudebug.replay.coverage import INTERMEDIATE
from gpudebug.replay.generate import generate
from gpudebug.replay.reduce import GLOBAL_RANDOM, Goal, Slicer
from gpudebug.replay.scenario import Scenario
from gpudebug.replay.sources import Sources
from gpudebug.replay.verify import Judge
from gpudebug.store.calls import (
    ArrayView,
    Build,
    Call,
    CallLog,
    Form,
    Load,
    Pickled,
    Saved,
    Step,
    Target,
)
from gpudebug.store.trace import Bytes, map_file


@dataclass(eq=False)
class _ExtendedLog(CallLog):
    """A call log whose saved bytes are `data` followed by `more`, without copying either."""

    more: Bytes = field(default_factory=lambda: np.empty(0, np.uint8))

    def read(self, saved: Saved) -> Bytes:
        start = saved.offset - len(self.data)
        return self.more[start : start + saved.nbytes] if start >= 0 else super().read(saved)


def start_from(log: CallLog, goal: Goal, cut: int, sources: Sources, timeout: float) -> CallLog:
    """Loads the values that exist at position `cut`, then keeps the steps that the goal needs."""
    slicer = Slicer(log)
    found = slicer.slice(goal, cut)
    if not found.saved:
        return slicer.reduced(found)
    early = replace(log, steps=log.steps[:cut], finals=[], containers={}, unchecked={})
    if GLOBAL_RANDOM not in found.saved:
        early_slicer = Slicer(early)
        early = early_slicer.reduced(early_slicer.slice(Goal(contents=found.saved)))
    scenario = Scenario(early)
    program = generate(scenario, sources)
    names = {i: "" if i == GLOBAL_RANDOM else program.variables[i] for i in sorted(found.saved)}
    with tempfile.TemporaryDirectory(prefix="gpudebug-start-") as name:
        folder = Path(name)
        document = documents.write(program, [], folder / "start.py", folder / "start.py.bin")
        outcome = process.run(scenario, document, folder, timeout, save=names)
        if not (folder / "values.pickle").exists() or outcome.first_different is not None:
            verdict = Judge(scenario, program, sources, outcome).verdict(timeout)
            raise GpudebugError(f"Cannot compute the values to start from. {verdict.text}")
        buffers, pickled = pickle.loads((folder / "values.pickle").read_bytes())
        more = map_file(folder / "values.bin")

    objects, base = dict(log.objects), len(log.data)
    restored: list[Step] = []
    for buffer in buffers:
        size, first = buffer["high"] - buffer["low"], None
        for i, offset, shape, strides, writeable in buffer["arrays"]:
            layout = objects[i].layout
            assert layout is not None
            layout = replace(layout, shape=shape, strides=strides, writeable=writeable)
            objects[i] = replace(objects[i], layout=layout, made_by=-1)
            if first is None:
                data, first = Saved(base + buffer["offset"], size), (i, offset)
                restored.append(Load(i, data, size, offset=offset, snapshot=INTERMEDIATE))
            else:
                restored.append(ArrayView(i, first[0], offset - first[1]))
    for i, (offset, nbytes) in pickled.items():
        value = Pickled(Saved(base + offset, nbytes))
        if i == GLOBAL_RANDOM:
            restored.append(Call(-1, Target(Form.FUNCTION, "set_state", "numpy.random"), (value,)))
        else:
            restored.append(Build(i, value, snapshot=INTERMEDIATE))
    reduced = replace(slicer.reduced(found, restored), objects=objects)
    return _ExtendedLog(**{f.name: getattr(reduced, f.name) for f in fields(CallLog)}, more=more)
