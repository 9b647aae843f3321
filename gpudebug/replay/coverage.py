"""What a replay can vouch for: which final values it compares, and which calls it leaves out."""

from dataclasses import dataclass, field

from gpudebug.replay.effects import may_hold_arrays, never_written
from gpudebug.replay.scenario import Scenario
from gpudebug.replay.sources import Sources
from gpudebug.replay.steps import used_by, written_by
from gpudebug.replay.text import one_line
from gpudebug.store.calls import (
    INPUTS,
    Build,
    Call,
    CallLog,
    Final,
    Form,
    Load,
    Object,
    Overwrite,
    Step,
)

INTERMEDIATE = "an intermediate value"

Snapshot = Load | Build | Overwrite | Call


@dataclass
class Coverage:
    """Sorts the final values. Each key is a variable's name, or a path such as `pair[0]`."""

    compared: dict[str, Final] = field(default_factory=dict)
    unchecked: dict[str, str] = field(default_factory=dict)  # each with the reason
    unwritten: list[str] = field(default_factory=list)  # they have no value to compare


def coverage(scenario: Scenario, variables: dict[int, str], sources: Sources) -> Coverage:
    """`variables` names the objects that are alive at the replay's end."""
    log, found, seen = scenario.log, Coverage(), set()
    unwritten, loaded = never_written(log), _only_loaded(log)
    for final in log.finals:
        if final.object in seen or final.object not in variables:
            continue
        seen.add(final.object)
        label = one_line(final.name or variables[final.object], 80)
        if label in found.compared:  # a call's results may share one description
            label = variables[final.object]
        item = log.objects[final.object]
        if final.object in unwritten:
            found.unwritten.append(label)
        elif snapshot := loaded.get(_storage(item)):
            found.unchecked[label] = f"it is a snapshot, {describe_snapshot(snapshot, sources)}"
        elif final.crc32 is not None or (final.checksum is not None and scenario.exact):
            found.compared[label] = final
            if item.type.name == "MaskedArray" and (final.checksum is None or not scenario.exact):
                found.unchecked[f"the mask of {label}"] = "it was not compared"
        elif final.checksum is not None:
            found.unchecked[label] = "it can be compared only bit for bit"
        elif final.layout is not None or (log.unchecked is None and may_hold_arrays(item)):
            found.unchecked[label] = "its contents were not recorded"
    for i in scenario.unrecorded_targets:
        found.unchecked[scenario.targets[i]] = "only samples of it were recorded"
    for name, reason in (log.unchecked or {}).items():
        found.unchecked[one_line(str(name), 80)] = one_line(str(reason))
    if log.stopped:
        found.unchecked["the final values"] = "tracing stopped early"
    return found


def describe_snapshot(step: Snapshot, sources: Sources) -> str:
    """The reason with the call and its line: `a callback, in numpy.apply_along_axis (line 3)`."""
    calls = [f"{one_line(x.op, 80)} ({sources.place(x.site)})" for x in step.origins]
    if not calls:
        return one_line(step.snapshot)
    where = "in" if step.origins[0].is_suspect else "perhaps in"
    return f"{one_line(step.snapshot)}, {where} {' or '.join(calls)}"


def as_snapshot(step: Step) -> Snapshot | None:
    return step if isinstance(step, Snapshot) and step.snapshot else None


def _only_loaded(log: CallLog) -> dict[int, Snapshot]:
    """The storages that end as a snapshot left them, and so could only equal themselves."""
    loaded: dict[int, Snapshot] = {}
    for step in log.steps:
        # An array of objects is refilled from a snapshot by an assignment of the tracer's.
        is_refill = type(step) is Call and step.id < 0 and step.target.form is Form.SETITEM
        source = loaded.get(log.objects[used_by(step)[-1]].storage) if is_refill else None
        for i in written_by(step) if loaded else ():
            loaded.pop(log.objects[i].storage, None)
            if source:
                loaded[log.objects[i].storage] = source
        if (snapshot := as_snapshot(step)) and snapshot.snapshot not in (*INPUTS, INTERMEDIATE):
            saved = snapshot.writes if isinstance(snapshot, Call) else (snapshot.object,)
            loaded.update((_storage(log.objects[i]), snapshot) for i in saved)
    return loaded


def _storage(item: Object) -> int:
    return item.storage if item.storage >= 0 else ~item.id
