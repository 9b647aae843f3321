"""Leaves out the calls into other libraries that gave no array and changed nothing."""

from collections.abc import Collection
from dataclasses import replace

from gpudebug.replay.scenario import Scenario, keeping
from gpudebug.replay.steps import defined_by, used_by
from gpudebug.store.calls import Bind, Build, Call, Release, Step, refs


def without_idle_calls(whole: Scenario, wanted: Collection[str] = ()) -> Scenario:
    """Keeps those that failed the cell, have a `wanted` id, or made what a later step needs."""
    log = whole.log
    if not any(type(step) is Call and step.is_idle for step in log.steps):
        return whole
    needed = {final.object for final in log.finals if final.checksum is not None}
    needed.update(refs(log.containers))
    dropped: set[int] = set()
    kept: list[Step] = []
    for step in reversed(log.steps):
        is_optional = type(step) is Build and not step.snapshot
        if type(step) is Call:
            is_optional = step.is_idle and step is not whole.failure and str(step.id) not in wanted
        if is_optional and needed.isdisjoint(new := defined_by(step, log)):
            dropped.update(new)
        else:
            kept.append(step)
            needed.update(used_by(step))
    kept = [x for x in kept[::-1] if not (isinstance(x, Bind | Release) and x.object in dropped)]
    return replace(whole, log=replace(keeping(log, kept, set()), unchecked=log.unchecked))
