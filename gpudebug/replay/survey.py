"""Runs all the calls once, to learn what each one writes and what a target holds.

Hashing every call's arguments would slow tracing too much, and on a GPU would make it wait. So a
recording may lack a write, as of `np.nan_to_num(y, copy=0)`, which matters only to reducing.
"""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from gpudebug.errors import UsageError
from gpudebug.replay import documents, process
from gpudebug.replay.generate import generate
from gpudebug.replay.on_numpy import on_numpy as convert_to_numpy
from gpudebug.replay.scenario import Scenario, until_failure
from gpudebug.replay.sources import Sources
from gpudebug.replay.verify import Judge
from gpudebug.store.calls import Call, Form, Ref, Step, Target


@dataclass(frozen=True)
class Survey:
    """What a run of all the calls showed."""

    writes: dict[int, list[int]] = field(default_factory=dict)  # call -> the objects it changed
    # Of the targets, by object. There are none unless the run agreed with the recording.
    checksums: dict[int, int] = field(default_factory=dict)

    def applied_to(self, whole: Scenario) -> Scenario:
        """The scenario with the writes that its recording lacked."""
        steps, failure = list(whole.log.steps), whole.failure
        for position, step in enumerate(steps):
            if type(step) is Call and step.id in self.writes:
                steps[position] = call = replace(step, writes=(*step.writes, *self.writes[step.id]))
                failure = call if step is whole.failure else failure
        return replace(whole, log=replace(whole.log, steps=steps), failure=failure)


def survey(
    whole: Scenario,
    targets: Sequence[int],
    position: int,
    sources: Sources,
    on_numpy: bool,
    timeout: float,
) -> Survey:
    """The `targets` are read just before the step at `position`."""
    steps: list[Step] = list(whole.log.steps)
    look_id = max((call.id for call in whole.log.calls), default=0) + 1
    if targets:
        look = Target(Form.FUNCTION, "tuple", "builtins")
        steps.insert(position, Call(look_id, look, ([Ref(i) for i in targets],)))
    scenario = until_failure(replace(whole, log=replace(whole.log, steps=steps)))
    try:
        scenario = convert_to_numpy(scenario, sources) if on_numpy else scenario
    except UsageError:  # a slice may well do without the call that NumPy lacks
        return Survey()
    program = generate(scenario, sources, with_operands=True)
    with tempfile.TemporaryDirectory(prefix="gpudebug-survey-") as name:
        folder = Path(name)
        document = documents.write(program, [], folder / "all.py", folder / "all.py.bin")
        outcome = process.run(scenario, document, folder, timeout, summed_call=look_id)
    agrees = Judge(scenario, program, sources, outcome).verdict(timeout).reproduced
    is_trusted = agrees and scenario.exact and not outcome.has_differences
    return Survey(dict(outcome.writes), dict(outcome.checksums) if is_trusted else {})
