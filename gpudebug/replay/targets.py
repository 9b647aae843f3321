"""What the user asks a reduced replay to keep: the failure, the first NaN, a call or a variable."""

import difflib
from dataclasses import replace

from gpudebug.errors import UsageError
from gpudebug.replay.reduce import Goal
from gpudebug.replay.scenario import Scenario, cut_short, ending_at, error_name, position_of
from gpudebug.replay.steps import defined_by, used_by
from gpudebug.store.calls import Bind, Call, CallLog, Release, refs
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
    end = position_of(whole.log, call) + 1
    while end < len(steps) and type(steps[end]) is Bind:
        end += 1
    log = cut_short(whole.log, end)
    return replace(whole, log=log, failure=None), Goal(calls={call.id})


def _at_first_nonfinite(whole: Scenario, trace: Trace) -> tuple[Scenario, Goal]:
    from gpudebug.analysis.tensors.nonfinite import first_nonfinite

    row = first_nonfinite(trace)
    if row is None:
        raise UsageError(
            "The recording shows no NaN or inf. They are looked for by %%trace_tensors, "
            "%%gpudebug and `gpudebug run --tensors`."
        )
    if row["call_id"] < 0:
        raise UsageError("The first NaN or inf is in a PyTorch call, and those are not replayed.")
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
    end = len(log.steps)
    if not wanted:
        binds = [step for step in log.steps if type(step) is Bind]
        wanted = [bind.object for bind in binds if bind.name == name][-1:]
        if not wanted:
            known = {*log.containers, *(x.name for x in binds), *(x.name for x in log.finals)}
            close = difflib.get_close_matches(name, known, n=1)
            hint = f" Did you mean {close[0]!r}?" if close else ""
            raise UsageError(f"The traced code bound no array to {name!r}.{hint}")
        end = next((i for i, step in enumerate(log.steps) if step == Release(wanted[0])), end)
    log = cut_short(log, end)
    return replace(whole, log=log, failure=None), Goal(contents=wanted)
