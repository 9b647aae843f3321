"""Says whether a replay, run in a fresh process, did what the original did.

Final arrays are compared by CRC-32, and a sample of each shows how they differ. Other objects that
hold numbers are compared by a CRC-32 of what pickling them would save. Each call's shapes, its
Python results and a sample of its host arrays are compared too. Device arrays are read only after
custom kernels and random draws, and at the end.
"""

import re
import signal
import tempfile
from dataclasses import dataclass
from pathlib import Path

from gpudebug.cuda_errors import sticky_in
from gpudebug.replay import process
from gpudebug.replay.documents import Document
from gpudebug.replay.effects import Effects
from gpudebug.replay.program import Program
from gpudebug.replay.scenario import Scenario, error_name, sticky_error_of
from gpudebug.replay.sources import Sources
from gpudebug.replay.steps import callee, defined_by, written_by
from gpudebug.replay.text import one_line
from gpudebug.store.calls import Call, CallLog
from gpudebug.units import format_count

SAME_RESULTS, SAME_IN_PART, SAME_FAILURE = "same results", "same in part", "same failure"
DIFFERS, UNDECIDED = "differs", "undecided"
MOST_NAMED = 5


@dataclass(frozen=True)
class Verdict:
    """`status` is "same results", "same in part", "same failure", "differs" or "undecided".

    `call_id` is the call that failed or the first that differs, where that is known. `unchecked`
    names the values that keep the status from being "same results".
    """

    status: str
    text: str
    call_id: int | None = None
    unchecked: tuple[str, ...] = ()

    @property
    def reproduced(self) -> bool:
        return self.status in (SAME_RESULTS, SAME_IN_PART, SAME_FAILURE)

    @property
    def headline(self) -> str:
        if self.status == SAME_IN_PART:
            return "Verified in part"
        return "Verified" if self.reproduced else "Not verified"


def verify(
    scenario: Scenario, program: Program, document: Document, sources: Sources, timeout: float
) -> tuple[Verdict, bool]:
    """Also says whether any value differed, which the verdict on a failure does not."""
    with tempfile.TemporaryDirectory(prefix="gpudebug-verify-") as folder:
        outcome = process.run(scenario, document, Path(folder), timeout)
    return Judge(scenario, program, sources, outcome).verdict(timeout), outcome.has_differences


class Judge:
    """Compares the outcome of a replay's run with the recording, and gives the `Verdict`."""

    def __init__(
        self, scenario: Scenario, program: Program, sources: Sources, outcome: process.Outcome
    ) -> None:
        self._scenario, self._program, self._sources = scenario, program, sources
        self._outcome = outcome
        self._calls = {call.id: call for call in scenario.log.calls}

    def verdict(self, timeout: float) -> Verdict:
        outcome, failure = self._outcome, self._scenario.failure
        if same_failure := self._same_failure():
            return same_failure
        if outcome.first_different is not None:
            kernel, first = outcome.first_different_kernel, outcome.first_different
            first = first if kernel is None else min(first, kernel)
            text = f"The first call that differs is {self._describe(first)}."
            return Verdict(DIFFERS, " ".join([text, *self._differences()]), first)
        if outcome.status is None:
            return timed_out(timeout, self._during(outcome.last_call), self._id(outcome.last_call))
        if outcome.error or not outcome.finished:
            return self._other_failure()
        if failure is not None:
            was = f"raised {error_name(failure.raised)}" if failure.raised else "ended the process"
            text = f"The replay does not fail. In the original, {self._describe(failure.id)} {was}."
            return Verdict(DIFFERS, text, failure.id)
        if error := outcome.ending_error:
            return Verdict(DIFFERS, f"Reading the replay's results raises {_said(error)}")
        return self._compare_results()

    def _same_failure(self) -> Verdict | None:
        outcome, failure = self._outcome, self._scenario.failure
        if failure is None:
            return None
        if not failure.finished:
            if outcome.finished or outcome.status is None or outcome.last_call != failure.id:
                return None
            text = f"The same failure: {self._death()} in {self._describe(failure.id)}."
            return Verdict(SAME_FAILURE, text, failure.id)
        error, raised = outcome.error, failure.raised
        if error is None or raised is None or error["call_id"] < 0:
            return None
        where, name = self._describe(error["call_id"]), error_name(raised)
        if error["call_id"] == failure.id:
            alike = _gist(error["message"]).startswith(_gist(raised.message)[:100])
            if not raised.type.module or (
                error["type"] == name and (alike or not self._scenario.exact)
            ):
                return Verdict(
                    SAME_FAILURE, f"The same failure: {where} raises {_said(error)}", failure.id
                )
        if (original := sticky_error_of(failure)) and (met := sticky_in(error["message"])):
            text = f"The same failure: {where} raises {_said(error)}"
            if met != original:
                text += (
                    f" That is {met}, where the original had {original}; "
                    "one fault of a kernel can give either."
                )
            if error["call_id"] != failure.id:
                text += f" The original noticed it only in {self._describe(failure.id)}."
            return Verdict(SAME_FAILURE, text, error["call_id"])
        return None

    def _other_failure(self) -> Verdict:
        outcome, failure = self._outcome, self._scenario.failure
        if outcome.error is None:
            text = f"In the replay {self._death()}{self._during(outcome.last_call)}."
            last_words = one_line(outcome.output.rpartition("\n")[2])
            return Verdict(DIFFERS, f"{text} {last_words}".strip(), self._id(outcome.last_call))
        call_id = outcome.error["call_id"]
        if call_id < 0:
            return Verdict(UNDECIDED, f"The replay cannot run here: {_said(outcome.error)}")
        text = f"The first call that differs is {self._describe(call_id)}: it raises "
        text += _said(outcome.error)
        if failure is not None and failure.id == call_id and failure.raised:
            original = {"type": error_name(failure.raised), "message": failure.raised.message}
            text += f" The original raised {_said(original)}"
        return Verdict(DIFFERS, text, call_id)

    def _compare_results(self) -> Verdict:
        outcome = self._outcome
        if differences := self._differences():
            pairs = zip(self._program.checked, outcome.differences, strict=False)
            return self._blame([object_id for object_id, text in pairs if text], differences)
        objects = [self._scenario.log.objects[i] for i in self._program.checked]
        arrays = sum(item.layout is not None for item in objects)
        counts = [format_count(arrays, "final array")] if arrays else []
        if arrays < len(objects):
            counts.append(format_count(len(objects) - arrays, "final object"))
        if calls := outcome.checked_calls:
            counts.append(f"samples of the results of {format_count(calls, 'call')}")
        if self._scenario.nonfinite:
            counts.append("the NaN or inf")
        unchecked = tuple(self._program.unchecked)
        gaps = some_of([f"{name}, as {why}" for name, why in self._program.unchecked.items()])
        gaps = gaps and f" Not checked: {gaps}."
        if unwritten := some_of(self._program.unwritten):
            gaps += f" Never written, and so not compared: {unwritten}."
        if not counts:
            text = f"The replay runs, but the recording has no results to compare.{gaps}"
            return Verdict(UNDECIDED, text, unchecked=unchecked)
        compared = ", ".join(counts)
        compared += "" if self._scenario.exact else ", by samples and within rounding"
        if unchecked:
            text = f"No difference in what was compared: {compared}.{gaps}"
            return Verdict(SAME_IN_PART, text, unchecked=unchecked)
        if count := self._program.snapshots.total():
            gaps += f" It relies on {format_count(count, 'snapshot')}."
        return Verdict(SAME_RESULTS, f"The same results: compared {compared}.{gaps}")

    def _blame(self, objects: list[int], differences: list[str]) -> Verdict:
        """Names the earliest call that last wrote one of the differing arrays.

        Device arrays have no digest for each call, so the exact call is not known.
        """
        log = self._scenario.log
        effects, last_writers = Effects(log), {}
        for call in self._calls.values():
            for i in (*written_by(call), *defined_by(call, log)):
                if i in call.writes or effects.state(i) not in last_writers:
                    last_writers[effects.state(i)] = call.id
        call_id = min((last_writers.get(effects.state(i), -1) for i in objects), default=-1)
        if self._outcome.first_different_kernel is not None:
            call_id = self._outcome.first_different_kernel
            differences.append(f"The first kernel that differs is {self._describe(call_id)}.")
        elif call_id >= 0:
            differences.append(
                f"The earliest of these was last written by {self._describe(call_id)}."
            )
        origins = effects.uninitialised()
        if origin := next((origins[i] for i in objects if i in origins), None):
            differences.append(
                f"Memory from {self._describe(origin.id)} may have been left uninitialised."
            )
        elif all(log.objects[i].layout is None for i in objects):
            differences.append(
                "An object differs if anything in it does, even a timing or work space that its "
                "library never filled."
            )
        return Verdict(DIFFERS, " ".join(["The results differ:", *differences]), self._id(call_id))

    def _differences(self) -> list[str]:
        found = [f"{one_line(text)}." for text in self._outcome.differences if text]
        return found if len(found) <= 4 else [*found[:3], f"So do {len(found) - 3} more arrays."]

    def _describe(self, call_id: int) -> str:
        return describe_call(self._calls[call_id], self._scenario.log, self._sources)

    def _during(self, call_id: int) -> str:
        return f", in {self._describe(call_id)}" if call_id >= 0 else ""

    def _death(self) -> str:
        status = self._outcome.status or 0
        if status < 0:
            return f"the process dies ({signal.strsignal(-status)})"
        return f"the process exits with status {status}"

    @staticmethod
    def _id(call_id: int) -> int | None:
        return call_id if call_id >= 0 else None


def describe_call(call: Call, log: CallLog, sources: Sources) -> str:
    return f"call {call.id} ({callee(call, log)}, {sources.place(call.site)})"


def timed_out(timeout: float, during: str = "", call_id: int | None = None) -> Verdict:
    text = f"The replay was stopped after {timeout:g} s{during}. Give it a longer timeout."
    return Verdict(UNDECIDED, text, call_id)


def some_of(items: list[str]) -> str:
    rest = [f"{len(items) - MOST_NAMED:,} more"] if len(items) > MOST_NAMED else []
    return "; ".join([*items[:MOST_NAMED], *rest])


def _said(error: dict[str, str]) -> str:
    return one_line(f"{error['type']}: {error['message'].strip()}".rstrip(".: "), 300) + "."


def _gist(message: str) -> str:
    """A message without its addresses and byte counts, which change from run to run."""
    return re.sub(r"0x[0-9a-fA-F]+|[\d,]+ bytes", "", message)
