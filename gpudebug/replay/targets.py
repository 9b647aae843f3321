"""What the user asks a reduced replay to keep: the failure, the first NaN, a call or a variable."""

import difflib
from dataclasses import replace

from gpudebug.errors import UsageError
from gpudebug.replay.effects import changes_form
from gpudebug.replay.reduce import Goal
from gpudebug.replay.scenario import Scenario, cut_short, ending_at, error_name, position_of
from gpudebug.replay.steps import defined_by, used_by
from gpudebug.store.calls import Bind, Call, CallLog, Final, Release, refs
from gpudebug.store.trace import Trace

Choice = bool | int | str


def aim(whole: Scenario, choice: Choice, trace: Trace) -> tuple[Scenario, Goal]:
    """The scenario cut short at the chosen point, and what must be right there."""
    if choice is True or choice == "error":
        return at_failure(whole)
    if choice == "nan":
        return _at_first_nonfinite(whole, trace)
    if isinstance(choice, str) and not choice.lstrip("-").isdecimal():
        return _at_variable(whole, choice)
    return _at_call(whole, find_call(whole.log, int(choice)))


def find_call(log: CallLog, call_id: int) -> Call:
    calls = log.calls
    found = next((call for call in calls if call.id == call_id), None)
    if found is None:
        known = f"{calls[0].id} to {calls[-1].id}" if calls else "none"
        raise UsageError(f"There is no call {call_id}. The calls to choose from: {known}.")
    return found


def at_failure(whole: Scenario) -> tuple[Scenario, Goal]:
    failure = whole.failure
    if failure is None:
        raise UsageError(
            'No traced call failed. Say what to reduce to: a variable, a call id or "nan".'
        )
    log = ending_at(whole.log, failure)
    present: set[int] = set()
    if failure.raised and error_name(failure.raised).endswith("MemoryError"):
        present = {i for step in log.steps for i in defined_by(step, log) if log.objects[i].layout}
        present -= {step.object for step in log.steps if type(step) is Release}
    return replace(whole, log=log), Goal(calls={failure.id}, present=present)


def _at_call(whole: Scenario, call: Call) -> tuple[Scenario, Goal]:
    if call.skipped:
        raise UsageError(f"Call {call.id} is not replayed ({call.skipped}). Choose another.")
    if call.raised or call is whole.failure:
        return at_failure(replace(whole, failure=call))
    steps = whole.log.steps
    start = end = position_of(whole.log, call) + 1
    while end < len(steps) and type(steps[end]) is Bind:
        end += 1
    log = cut_short(whole.log, end)
    bound = {step.object: step.name for step in steps[start:end] if type(step) is Bind}
    made = dict.fromkeys((*defined_by(call, log), *call.writes), f"the result of call {call.id}")
    names = {i: bound.get(i, name) for i, name in made.items()}
    return replace(whole, log=log, failure=None, targets=names), Goal({call.id}, names)


def _at_first_nonfinite(whole: Scenario, trace: Trace) -> tuple[Scenario, Goal]:
    from gpudebug.analysis.tensors.nonfinite import first_nonfinite

    row = first_nonfinite(trace)
    if row is None:
        raise UsageError(
            "The recording shows no NaN or inf. They are looked for by %%trace_tensors, "
            "%%gpudebug and `gpudebug run --tensors`."
        )
    if row["call_id"] < 0:
        raise UsageError(
            "The first NaN or inf is in a call that is not replayed: one in a callback, one that "
            "cannot be repeated, one past --max-calls, or one of PyTorch's whose tensors were not "
            "kept. Its inputs are the rows before it in `rec.tensors`."
        )
    call = find_call(whole.log, int(row["call_id"]))
    scenario, goal = _at_call(whole, call)
    involved = used_by(call) if row["io"] == "input" else (*refs(call.result), *call.writes)
    layouts = ((i, whole.log.objects[i].layout) for i in dict.fromkeys(involved))
    kinds = ("float", "complex", "bfloat")
    arrays = tuple(i for i, layout in layouts if layout and layout.dtype_name.startswith(kinds))
    return replace(scenario, nonfinite=() if scenario.failure else arrays), goal


def _at_variable(whole: Scenario, name: str) -> tuple[Scenario, Goal]:
    log = whole.log
    wanted = [final.object for final in log.finals if final.name == name]
    wanted += refs(log.containers.get(name))
    wanted += [x.object for x in log.finals if x.name.startswith((f"{name}[", f"{name}."))]
    end, release = len(log.steps), None
    if not wanted:
        binds = [step for step in log.steps if type(step) is Bind]
        wanted = [bind.object for bind in binds if bind.name == name][-1:]
        if not wanted:
            known = {*log.containers, *(x.name for x in binds), *(x.name for x in log.finals)}
            close = difflib.get_close_matches(name, known, n=1)
            hint = f" Did you mean {close[0]!r}?" if close else ""
            raise UsageError(f"The traced code bound no array to {name!r}.{hint}")
        ends = (
            (i, x) for i, x in enumerate(log.steps) if type(x) is Release and x.object in wanted
        )
        end, release = next(ends, (end, None))
    log = cut_short(log, end)
    if release and release.crc32 is not None and not any(map(changes_form, log.steps)):
        last = Final(name, release.object, log.objects[release.object].layout, release.crc32)
        log.finals.append(last)
    if reason := (whole.log.unchecked or {}).get(name):
        log.unchecked = {**(log.unchecked or {}), name: reason}
    aimed = replace(whole, log=log, failure=None, targets=dict.fromkeys(wanted, name))
    return aimed, Goal(contents=wanted)


def with_checksums(scenario: Scenario, checksums: dict[int, int]) -> Scenario:
    """Has the replay check its targets against these, which a run of all the calls gave."""
    summed = (i for i in scenario.unrecorded_targets if i in checksums)
    finals = [Final(scenario.targets[i], i, checksum=checksums[i]) for i in summed]
    if not finals:
        return scenario
    log = replace(scenario.log, finals=[*scenario.log.finals, *finals])
    return replace(scenario, log=log).noting(
        f"The recording has only samples of {finals[0].name}, so it is compared in full with its "
        "value in a run of all the calls, which agreed with the recording."
    )
