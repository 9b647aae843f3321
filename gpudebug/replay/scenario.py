"""What one export replays, and how it is meant to end."""

from dataclasses import dataclass, field, replace
from typing import Any

from gpudebug.cuda_errors import Sticky, sticky_in
from gpudebug.replay.effects import Effects, may_hold_arrays
from gpudebug.replay.steps import defined_by, used_by
from gpudebug.store.calls import (
    Call,
    CallLog,
    Form,
    Named,
    Raised,
    Site,
    Step,
    Target,
    read_calls,
    refs,
)
from gpudebug.store.tables.endings import CUDA_FAULTS
from gpudebug.store.trace import Trace


@dataclass(frozen=True)
class Finding:
    """A row of CHECK_FINDINGS."""

    kind: str
    headline: str
    evidence: dict[str, Any]
    call_id: int | None
    site: Site
    time_ns: int


@dataclass(frozen=True, eq=False)
class Scenario:
    """The call log to replay, and the ending that the replay should reproduce."""

    log: CallLog
    failure: Call | None = None  # the call that raised the cell's error, or that it died in
    finding: Finding | None = None  # what the checks found in its last call
    nonfinite: tuple[int, ...] = ()  # objects of which one must end up with a NaN or inf
    # What a reduced replay is for: each object, with the name by which the user knows it.
    targets: dict[int, str] = field(default_factory=dict)
    exact: bool = True  # False: another library computes, so rounding may differ
    synchronize: bool = False
    notes: tuple[str, ...] = ()  # sentences for the header and the summary

    @property
    def unrecorded_targets(self) -> list[int]:
        """The targets that the log has nothing to compare with in full."""
        known = {final.object for final in self.log.finals}
        items = (self.log.objects[i] for i in self.targets if i not in known)
        return [x.id for x in items if x.scalar is None and (x.layout or may_hold_arrays(x))]

    def noting(self, note: str) -> "Scenario":
        return replace(self, notes=(*self.notes, note))


def as_recorded(trace: Trace) -> Scenario:
    """Every call, and the one that failed."""
    log, error = read_calls(trace), trace.meta.get("error") or {}
    failure = find_failure(log, trace.meta)
    if not sticky_in(error.get("message", "")):
        # The code may have caught a kernel's fault, or never noticed it.
        faults = trace.table(CUDA_FAULTS).to_dict("records")
        error = faults[0] if faults and failure is None else {}
    if not error or log.stopped:
        return Scenario(log, failure)
    calls = log.calls
    first = next(filter(sticky_error_of, calls), None)
    if first is not None and not first.skipped:
        return Scenario(log, first)
    # Whatever noticed the fault cannot be replayed, but waiting for the device notices it too.
    wait = Target(Form.FUNCTION, "deviceSynchronize", "cupy.cuda.runtime")
    site = Site(str(error.get("filename")), int(error.get("lineno") or 0))
    raised = Raised(Named("cupy.cuda.runtime", "CUDARuntimeError"), str(error["message"]))
    failure = Call(len(calls), wait, site=site, raised=raised)
    steps = [*log.steps, failure]
    if first is not None:
        failure.id, failure.site = first.id, first.site
        steps = [failure if step is first else step for step in log.steps]
    return Scenario(replace(log, steps=steps), failure)


def find_failure(log: CallLog, meta: dict[str, Any]) -> Call | None:
    """The call that ended the cell.

    None if the cell succeeded, or failed outside a traced call, as in an `assert`.
    """
    calls = (step for step in reversed(log.steps) if type(step) is Call and not step.skipped)
    if meta.get("status") == "unfinished" and not log.stopped:
        return next((call for call in calls if not call.finished), None)
    if meta.get("status") != "error":
        return None
    error = meta.get("error") or {}
    call = next((call for call in calls if call.raised), None)
    if call is None or call.raised is None or not call.raised.type.module:
        return call
    same_type = error_name(call.raised) == str(error.get("type")).rpartition(".")[2]
    said = call.raised.message[:100] == str(error.get("message"))[:100]
    return call if same_type and said else None


def error_name(raised: Raised) -> str:
    return raised.type.name.rpartition(".")[2]


def sticky_error_of(call: Call | None) -> Sticky | None:
    return sticky_in(call.raised.message) if call and call.raised else None


def position_of(log: CallLog, wanted: Step) -> int:
    return next(position for position, step in enumerate(log.steps) if step is wanted)


def ending_at(log: CallLog, last: Step) -> CallLog:
    return cut_short(log, position_of(log, last) + 1)


def until_failure(whole: Scenario) -> Scenario:
    return replace(whole, log=ending_at(whole.log, whole.failure)) if whole.failure else whole


def cut_short(log: CallLog, length: int) -> CallLog:
    """The log's first steps, with the final values that the later steps do not change."""
    stale: set[int] = set()
    if later := [step for step in log.steps[length:] if used_by(step)]:
        effects = Effects(log)
        changed = set().union(*map(effects.changed, later))
        stale = {final.object for final in log.finals if effects.state(final.object) in changed}
    return keeping(log, log.steps[:length], stale)


def keeping(log: CallLog, kept: list[Step], stale: set[int]) -> CallLog:
    """A log of these steps alone, with the final values that they make, except `stale` ones."""
    made = {i for step in kept for i in defined_by(step, log)} - stale
    finals = [final for final in log.finals if final.object in made]
    containers = {name: v for name, v in log.containers.items() if made.issuperset(refs(v))}
    names = {final.name for final in finals}
    unchecked = log.unchecked and {k: v for k, v in log.unchecked.items() if k in names}
    return replace(log, steps=kept, finals=finals, containers=containers, unchecked=unchecked)
