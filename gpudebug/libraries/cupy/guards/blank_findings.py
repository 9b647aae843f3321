"""What is known of a block with uninitialised memory, and the findings about its uses."""

import weakref
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gpudebug.analysis.findings import Kind, Severity
from gpudebug.capture.checks.calls import CheckedCall, variable_of
from gpudebug.capture.checks.log import CheckLog, Where
from gpudebug.capture.tensors.places import Place
from gpudebug.libraries.cupy.guards.patterns import Census
from gpudebug.units import format_count

_ADVICE = "write every element before it is used, use only the written part, or start from `zeros`"


@dataclass(frozen=True, slots=True)
class Origin:
    """The call of `empty`. It may outlive its recording, so it holds only text and numbers."""

    place: str
    expression: str
    name: str
    call_id: int | None


@dataclass(eq=False, slots=True)
class Blank:
    """A block that may hold blanks."""

    origin: Origin
    dtype: np.dtype[Any]
    is_copy: bool = False
    spread_by: "Account | None" = None  # the call that computed these blanks from others
    looks: dict[Place | None, int] = field(default_factory=dict)


class Account:
    """One use of blanks, in words. `verb` has a place for what was used.

    The sentence is about the call as it was written, unless a `subject` is given.
    """

    def __init__(
        self,
        log: CheckLog,
        call: CheckedCall | None,
        verb: str,
        array: Any,
        blank: Blank,
        counts: Census | None,
        subject: str = "",
    ) -> None:
        subject = subject or (f"`{call.expression}`" if call else "The code")
        self.where: Where = call.where if call else log.here()
        self.is_told = False
        self.heirs: weakref.WeakSet[Any] = weakref.WeakSet()  # memory with what it has spread
        self._log, self._subject, self._source = log, subject, blank.spread_by
        origin = blank.origin
        name = (call.name_of(array) if call else variable_of(array)) or origin.name
        used = f"uninitialised memory of {f'`{name}`' if name else 'an array'}"
        self._headline = f"{subject} {verb.format(used)}, at {self.where}."
        self._arrays = [each for each in (name, origin.name) if each]
        self._evidence = {"blanks": counts and counts.blank, "empty_call_id": origin.call_id}
        self._details = [_extent(array, counts, bool(self._source))]
        if source := self._source:
            self._details.append(f"They came through {source._subject} at {source.where}.")
        came = "was copied from" if blank.is_copy and not self._source else "comes from"
        self._details.append(f"The memory {came} `{origin.expression}` at {origin.place}.")

    def tell(self, severity: Severity, *remarks: str) -> Severity:
        """Returns the severity. What was computed from blanks is a wrong result, even in print."""
        if self._source and severity <= Severity.WARNING:
            severity, self._source.is_told = Severity.ERROR, True
        is_alarm = severity <= Severity.WARNING
        self._log.report(
            *(severity, Kind.UNINITIALISED, self.where, self._headline),
            *([*self._details, *remarks], _ADVICE if is_alarm else ""),
            arrays=self._arrays,
            topic=None if is_alarm else "note",
            evidence=self._evidence,
        )
        return severity

    def conclude(self) -> None:
        """For a call that spread blanks: it is an error if the code leaves that result unused."""
        blanks = (memory.blank for memory in self.heirs)
        if self.is_told:
            return
        if any(blank and blank.spread_by is self and not blank.looks for blank in blanks):
            self.tell(Severity.ERROR)
        else:
            self.tell(Severity.REMARK, "Nothing was seen to use those elements of its result.")


def _extent(array: Any, counts: Census | None, is_computed: bool) -> str:
    if not counts:
        return "It used elements before it wrote them, as `+=` and `atomicAdd` do."
    index = ", ".join(map(str, np.unravel_index(counts.first_blank, array.shape)))
    total, first = format_count(array.size, "element"), f"; the first is at [{index}]"
    what = "Computed from it" if is_computed else "Never written"
    return f"{what}: {counts.blank:,} of its {total}{first * bool(index)}."
