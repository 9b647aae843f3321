"""Writes a recording's calls as a notebook or script, and optionally proves that it reproduces."""

import datetime
import math
from dataclasses import dataclass, replace
from pathlib import Path

from gpudebug.errors import UsageError
from gpudebug.replay import documents, findings, targets
from gpudebug.replay.checkpoint import start_from
from gpudebug.replay.data_file import data_path
from gpudebug.replay.destination import check_destination
from gpudebug.replay.generate import generate
from gpudebug.replay.idle import without_idle_calls
from gpudebug.replay.on_numpy import on_numpy as convert_to_numpy
from gpudebug.replay.program import Program
from gpudebug.replay.reduce import Goal, Slicer
from gpudebug.replay.scenario import (
    Finding,
    Scenario,
    as_recorded,
    ending_at,
    error_name,
    position_of,
    sticky_error_of,
    until_failure,
)
from gpudebug.replay.sources import Sources
from gpudebug.replay.survey import survey
from gpudebug.replay.text import one_line
from gpudebug.replay.torch_export import OperatorReplay, chosen_calls, write_refused
from gpudebug.replay.verify import DIFFERS, Verdict, describe_call, some_of
from gpudebug.replay.verify import verify as run_and_compare
from gpudebug.store.calls import read_calls
from gpudebug.store.tables.tensors import OPERATORS_SEEN
from gpudebug.store.trace import Trace
from gpudebug.units import format_count

DEFAULT_TIMEOUT_S = 600.0
_NO_OPERATOR = (
    "There is nothing to replay. Of PyTorch's operators, only one that gave NaN or inf is "
    "exported, and only if its tensors were kept. If the report names one, run the code again "
    "with --keep-line and that line, or with a larger --tensor-budget."
)
_FOR_CALLS = (
    "--on-numpy, --synchronize and --start-at are for NumPy and CuPy calls, and the recording has "
    "none. Leave them out to export a PyTorch operator, which runs on the CPU if there is no GPU."
)


@dataclass(frozen=True, repr=False)
class ReplayExport:
    """What was written. `verdict` is None unless the replay was run."""

    path: Path
    data_path: Path
    calls: int
    snapshots: int
    verdict: Verdict | None
    summary: str

    def __repr__(self) -> str:
        return self.summary

    def __fspath__(self) -> str:
        return str(self.path)


def export_replay(
    trace: Trace,
    path: Path,
    *,
    verify: bool = False,
    on_numpy: bool = False,
    synchronize: bool = False,
    reduce: targets.Choice | None = None,
    start_at: int | None = None,
    timeout: float = DEFAULT_TIMEOUT_S,
) -> ReplayExport:
    """`reduce` and `start_at` imply `verify`. `timeout` is in seconds, for each run."""
    path = path.expanduser()
    check_destination(path, read_calls(trace).environment.keys() - {"python"})
    if not 0 < timeout < math.inf:
        raise UsageError(f"The timeout must be a positive number of seconds, not {timeout}.")
    if on_numpy and synchronize:
        raise UsageError("A replay on NumPy has no GPU to synchronise. Choose one of the two.")
    target = None if reduce is False else reduce
    is_for_calls = on_numpy or synchronize or start_at is not None
    finding = findings.chosen_finding(trace, target)
    if finding and on_numpy:
        if target in findings.KINDS:
            raise UsageError("Only CuPy shows that finding. Leave out --on-numpy.")
        finding = None
    if finding and "recipe" in finding.evidence:
        return _export_refused(trace, finding, path, timeout)
    if operators := [] if is_for_calls or finding else chosen_calls(trace, target):
        return _export_operators(trace, operators, path, verify or target is not None, timeout)
    if not read_calls(trace).calls:
        if trace.meta.get(OPERATORS_SEEN):
            raise UsageError(_FOR_CALLS if is_for_calls else _NO_OPERATOR)
        raise UsageError(
            "The recording has no NumPy or CuPy calls to replay. They are recorded by %%trace_api, "
            "%%gpudebug, record(api=True) and `gpudebug run --api`."
        )
    whole = replace(as_recorded(trace), synchronize=synchronize)
    whole = without_idle_calls(
        whole, {str(reduce), str(start_at), str(finding and finding.call_id)}
    )
    exporter = _Exporter(trace, whole, path, on_numpy, timeout)
    if target is None and start_at is None:
        return exporter.write(until_failure(whole), verify)
    if finding:
        return exporter.write_finding(finding, start_at)
    return exporter.write_reduced(target, start_at)


def _export_refused(trace: Trace, finding: Finding, path: Path, timeout: float) -> ReplayExport:
    header = [f"1 PyTorch operator from {_title(trace)}.", *findings.remarks(finding, path)]
    document, remarks = write_refused(trace, finding, path, header)
    verdict = findings.verify(finding, document, timeout)
    summary = [document.written("1 PyTorch operator"), *header[1:], *remarks]
    return _result(document, 1, 0, verdict, summary)


def _export_operators(
    trace: Trace, call_ids: list[int], path: Path, verify: bool, timeout: float
) -> ReplayExport:
    replay = OperatorReplay(trace, call_ids)
    document, summary = replay.write(path, _title(trace))
    verdict = replay.verify(document, timeout) if verify else None
    return _result(document, replay.operators, 0, verdict, summary)


def _result(
    document: documents.Document,
    calls: int,
    snapshots: int,
    verdict: Verdict | None,
    summary: list[str],
) -> ReplayExport:
    lines = [*summary, f"{verdict.headline}. {verdict.text}"] if verdict else summary
    text = "\n".join(one_line(line, 2000) for line in lines)
    return ReplayExport(document.path, document.data_path, calls, snapshots, verdict, text)


def _title(trace: Trace) -> str:
    meta, when = trace.meta, ""
    if isinstance(meta.get("started_ns"), int):
        started = datetime.datetime.fromtimestamp(meta["started_ns"] // 10**9, datetime.UTC)
        when = f", recorded {started:%Y-%m-%d %H:%M} UTC"
    return f"{meta.get('title') or 'a recording'}{when}"


class _Exporter:
    """Writes one export, and may write it again with more calls until it reproduces."""

    def __init__(
        self, trace: Trace, whole: Scenario, path: Path, on_numpy: bool, timeout: float
    ) -> None:
        self._whole = whole
        self._trace, self._path, self._on_numpy, self._timeout = trace, path, on_numpy, timeout
        self._sources = Sources(trace)
        self._log = read_calls(trace)
        self._met_differences = False  # in the latest run

    def write(self, scenario: Scenario, verify: bool = True) -> ReplayExport:
        recorded = len(self._log.calls)
        if self._on_numpy:
            scenario = convert_to_numpy(scenario, self._sources)
        program = generate(scenario, self._sources)
        if scenario.finding:
            program = findings.in_one_cell(program)
        calls = sum(not call.skipped for call in scenario.log.calls)
        count = format_count(calls, "call")
        if calls < recorded:
            count += f" of {recorded:,}"
        remarks = self._remarks(scenario, program)
        header = [*self._origin(count), *remarks]
        document = documents.write(program, header, self._path, data_path(self._path))
        summary = [document.written(count), *remarks]
        verdict = None
        if scenario.finding:
            verdict = findings.verify(scenario.finding, document, self._timeout)
        elif verify:
            verdict, self._met_differences = run_and_compare(
                scenario, program, document, self._sources, self._timeout
            )
        return _result(document, calls, program.snapshots.total(), verdict, summary)

    def write_reduced(self, choice: targets.Choice | None, start_at: int | None) -> ReplayExport:
        """The recorded writes are tried first, if a mistake in them would be sure to show."""
        whole = self._whole
        scenario, goal = self._aim(whole, choice, start_at)
        if sticky_error_of(scenario.failure):
            return self._write_cuda_fault(scenario, goal, choice, start_at)
        lacking, first = scenario.unrecorded_targets, None
        if start_at is None and not lacking:
            first = self.write(self._sliced(scenario, goal, start_at))
            is_right = not self._met_differences and not _differs(first)
            if is_right or first.calls == sum(not call.skipped for call in whole.log.calls):
                return first
        end = len(scenario.log.steps)
        found = survey(whole, lacking, end, self._sources, self._on_numpy, self._timeout)
        if found.writes or first is None:
            scenario, goal = self._aim(found.applied_to(whole), choice, start_at)
            if not set(lacking).issuperset(scenario.unrecorded_targets):
                lacking = scenario.unrecorded_targets  # the writes have shown more of them
                found = survey(whole, lacking, end, self._sources, self._on_numpy, self._timeout)
            scenario = targets.with_checksums(scenario, found.checksums)
            first = self.write(self._sliced(scenario, goal, start_at))
        return self._widened(scenario, goal, start_at, first)

    def write_finding(self, finding: Finding, start_at: int | None) -> ReplayExport:
        scenario, goal = findings.at_finding(self._whole, finding)
        first = self.write(self._sliced(scenario, goal, start_at))
        return self._widened(scenario, goal, start_at, first)

    def _aim(
        self, whole: Scenario, choice: targets.Choice | None, start_at: int | None
    ) -> tuple[Scenario, Goal]:
        if choice is not None:
            return targets.aim(whole, choice, self._trace)
        scenario = until_failure(whole)
        return scenario, Goal(calls={x.id for x in scenario.log.calls if x.id >= (start_at or 0)})

    def _write_cuda_fault(
        self, scenario: Scenario, goal: Goal, choice: targets.Choice | None, start_at: int | None
    ) -> ReplayExport:
        if choice is not None and scenario.synchronize:
            full = self.write(scenario)
            if full.verdict is None or not full.verdict.reproduced:
                return _not_reduced(full)
            scenario, goal = self._pinned(scenario, goal, full.verdict)
        first = self.write(self._sliced(scenario, goal, start_at))
        return self._widened(scenario, goal, start_at, first)

    def _pinned(self, scenario: Scenario, goal: Goal, verdict: Verdict) -> tuple[Scenario, Goal]:
        """Moves a delayed CUDA error to the call after which a synchronised run meets it."""
        assert scenario.failure is not None
        if verdict.call_id is None or verdict.call_id == scenario.failure.id:
            return scenario, goal
        culprit = targets.find_call(scenario.log, verdict.call_id)
        noticed = describe_call(scenario.failure, self._log, self._sources)
        failure = replace(culprit, raised=scenario.failure.raised)
        log = ending_at(scenario.log, culprit)
        log.steps[-1] = failure
        moved = replace(scenario, log=log, failure=failure)
        return targets.at_failure(
            moved.noting(f"The original noticed the error only in {noticed}.")
        )

    def _widened(
        self, scenario: Scenario, goal: Goal, start_at: int | None, first: ReplayExport
    ) -> ReplayExport:
        """A failure can have causes that no argument shows, such as a write out of bounds.

        If all the calls together reproduce it, keeps ever more of those just before it.
        """
        ids = [call.id for call in scenario.log.calls if call.id >= (start_at or 0)]

        def attempt(last: int, noted: Scenario) -> ReplayExport:
            wider = replace(goal, calls={*goal.calls, *ids[-last:]})
            return self.write(self._sliced(noted, wider, start_at))

        if (
            not _differs(first)
            or not (scenario.failure or scenario.finding)
            or first.calls >= len(ids)
        ):
            return first
        if not _reproduced(full := attempt(len(ids), scenario)):
            if sticky_error_of(scenario.failure):  # the slice may lack the kernel
                return _not_reduced(full)
            said = full.verdict and full.verdict.text
            noted = scenario.noting(f"All the calls together do not reproduce it either. {said}")
            return self.write(self._sliced(noted, goal, start_at))
        noted = scenario.noting(
            "The failure also needs earlier calls that the failing one takes no input from."
        )
        last = 2
        while not _reproduced(result := attempt(last, noted)) and last < len(ids):
            last *= 2
        return result

    def _sliced(self, scenario: Scenario, goal: Goal, start_at: int | None) -> Scenario:
        log = scenario.log
        if start_at is None:
            slicer = Slicer(log)
            sliced = slicer.reduced(slicer.slice(goal))
        else:
            cut = position_of(log, targets.find_call(log, start_at))
            sliced = start_from(log, goal, cut, self._sources, self._timeout)
        wanted = scenario.targets.values()
        if gaps := {k: v for k, v in (log.unchecked or {}).items() if k in wanted or not wanted}:
            sliced.unchecked = (sliced.unchecked or {}) | gaps
        return replace(scenario, log=sliced)

    def _origin(self, count: str) -> list[str]:
        environment = {**self._trace.meta.get("versions", {}), **self._log.environment}
        devices = [f"{k} ({v})" for k, v in environment.items() if k.startswith("cuda:")]
        versions = [f"{k} {v}" for k, v in environment.items() if not k.startswith("cuda:")]
        return [
            f"{count} from {_title(self._trace)}.",
            f"Versions: {', '.join(versions)}.",
            f"Device: {', '.join(devices) or 'host'}.",
        ]

    def _remarks(self, scenario: Scenario, program: Program) -> list[str]:
        remarks, failure, log = list(scenario.notes), scenario.failure, scenario.log
        if total := program.snapshots.total():
            reasons = ", ".join(f"{why} ({n:,})" for why, n in program.snapshots.most_common(5))
            remarks.append(
                f"{format_count(total, 'value is a snapshot', 'values are snapshots')}: {reasons}."
            )
        if program.left_out:
            remarks.append(f"Left out: {some_of(program.left_out)}.")
        if log.stopped:
            remarks.append(
                f"Tracing stopped early, so the replay does too: {log.stopped.rstrip('.')}."
            )
        error, is_whole = self._trace.meta.get("error"), log is self._whole.log
        if scenario.finding:
            remarks += findings.remarks(scenario.finding, self._path)
        elif failure is not None:
            how = (
                f"raised {error_name(failure.raised)}" if failure.raised else "the process died in"
            )
            last = describe_call(failure, log, self._sources)
            remarks.append(f"It ends with {last}, which {how}.")
        elif self._trace.meta.get("status") == "unfinished" and is_whole:
            remarks.append("The original's process died, but not in a replayed call.")
        elif error and is_whole:
            remarks.append(
                f"The original ended with {error.get('type')}, which no replayed call raised."
            )
        return remarks


def _not_reduced(full: ReplayExport) -> ReplayExport:
    why = "It was not reduced, because all the calls together did not reproduce the failure."
    return replace(full, summary=f"{full.summary}\n{why}")


def _reproduced(result: ReplayExport) -> bool:
    return result.verdict is not None and result.verdict.reproduced


def _differs(result: ReplayExport) -> bool:
    return result.verdict is not None and result.verdict.status == DIFFERS
