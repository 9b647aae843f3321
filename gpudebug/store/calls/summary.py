"""The counts in a report, kept apart so that a report need not decode a million calls."""

from collections import Counter
from dataclasses import dataclass, field

from gpudebug.store.calls.reader import has_calls, read_calls
from gpudebug.store.calls.records import Call, Step
from gpudebug.store.trace import Trace

META_KEY = "calls"


@dataclass
class CallSummary:
    """The numbers of calls, snapshots and skipped calls in a log."""

    calls: int = 0
    stopped: str = ""
    snapshots: Counter[str] = field(default_factory=Counter)  # by reason
    skipped: Counter[str] = field(default_factory=Counter)  # calls that a replay leaves out

    def count(self, step: Step) -> None:
        if type(step) is Call:
            self.calls += step.id >= 0
            if step.skipped:
                self.skipped[step.skipped] += 1
        if reason := getattr(step, "snapshot", ""):
            self.snapshots[reason] += 1


def summarize_calls(trace: Trace) -> CallSummary | None:
    """The summary, or None if calls were not traced.

    A recording that ended normally has it in its metadata.
    """
    if not has_calls(trace):
        return None
    if stored := trace.meta.get(META_KEY):
        snapshots, skipped = Counter(stored.get("snapshots")), Counter(stored.get("skipped"))
        return CallSummary(stored.get("calls", 0), stored.get("stopped", ""), snapshots, skipped)
    log = read_calls(trace)
    summary = CallSummary(stopped=log.stopped)
    for step in log.steps:
        summary.count(step)
    return summary
