"""Where every check puts its findings, and says what it has and has not looked at."""

import json
import sys
import threading
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from gpudebug.analysis.findings import Kind, Severity
from gpudebug.analysis.tensors.nonfinite.calls import Wording
from gpudebug.capture.session_writer import SessionWriter
from gpudebug.capture.tensors.expected import Expected
from gpudebug.capture.tensors.user_frames import user_frame, user_frames
from gpudebug.store.tables.checks import CHECK_COVERAGE, CHECK_FINDINGS
from gpudebug.units import format_count, format_line

MAX_OF_A_KIND = 200


@dataclass(frozen=True, slots=True)
class Where:
    """The user's line that a finding is about, and the call there. It keeps no array alive."""

    filename: str
    lineno: int
    op: str = ""
    call_id: int | None = None
    # The rest is for --ignore, as a `CallPlace`.
    wording: Callable[[], Wording] = Wording
    lines: tuple[int, ...] = ()
    scopes: tuple[str, ...] = ()
    module: str = ""

    def __str__(self) -> str:
        return format_line(self.filename, self.lineno)


@dataclass(slots=True)
class Tally:
    """How many of something were checked. Add to `count`."""

    count: int = 0


class CheckLog:
    """Any thread may use it, with allocations muted."""

    def __init__(self, session: SessionWriter, expected: Expected) -> None:
        self._session = session
        self._expected = expected
        self._lock = threading.RLock()
        self._rows: dict[Hashable, dict[str, Any]] = {}
        self._tallies: dict[tuple[str, str], Tally] = {}
        self._gaps: dict[str, None] = {}

    def here(self, op: str = "") -> Where:
        """The user's line that this thread is running, for what is found outside a call."""
        if not (frame := user_frame(sys._getframe())):
            return Where("", 0, op)
        filename = self._session.sources.display_name(frame.f_code.co_filename)
        scopes = ("", str(frame.f_globals.get("__name__")), frame.f_code.co_qualname)
        return Where(filename, frame.f_lineno, op, scopes=scopes)

    def has(self, kind: Kind, where: Where, topic: Hashable = None) -> bool:
        return (kind, where.filename, where.lineno, topic) in self._rows

    def repeats(self, kind: Kind, where: Where, topic: Hashable = None) -> bool:
        """Counts one more time, if the line has this finding already. That saves describing it."""
        with self._lock:
            row = self._rows.get((kind, where.filename, where.lineno, topic))
            if row:
                row["times"] += 1
            return bool(row)

    def report(
        self,
        severity: Severity,
        kind: Kind,
        where: Where,
        headline: str,
        details: Iterable[str] = (),
        advice: str = "",
        *,
        arrays: Iterable[str] = (),
        topic: Hashable = None,
        evidence: Mapping[str, Any] | None = None,
        raised: str = "",
        time_ns: int | None = None,
    ) -> None:
        """Writes a finding to disk, once for each line, kind and `topic`.

        The report adds the line's source. `arrays` are the variables that it is about, which
        --ignore may name. `evidence` has plain numbers and text, for a replay to compare with.
        `time_ns` is when it happened, if that was earlier.
        """
        with self._lock:
            if self.repeats(kind, where, topic):
                return
            ignored = self.is_ignored(where, arrays)
            alike = (r for r in self._rows.values() if r["kind"] == kind)
            if sum(r["severity"] == severity.label for r in alike) >= MAX_OF_A_KIND:
                return self.leave_out(f"further findings of the kind {kind}, after {MAX_OF_A_KIND}")
            self._rows[kind, where.filename, where.lineno, topic] = row = {
                "finding_id": len(self._rows),
                "kind": str(kind),
                "severity": severity.label,
                "ignored": ignored,
                "headline": headline,
                "details": json.dumps(list(filter(None, details))),
                "advice": advice,
                "evidence": json.dumps(evidence or {}),
                "times": 1,
                "raised": "" if ignored else raised,
                "time_ns": self._session.now_ns() if time_ns is None else time_ns,
                "call_id": where.call_id,
                "op": where.op,
                "filename": where.filename,
                "lineno": where.lineno,
            }
            self._session.append(CHECK_FINDINGS, True, **row)

    def is_ignored(self, where: Where, arrays: Iterable[str] = ()) -> bool:
        """Whether --ignore names this line, its call, its function or one of these variables."""
        expected = self._expected
        callers = (frame.f_code.co_qualname for frame in user_frames(sys._getframe(1)))
        return any([expected.is_place(where, callers), *map(expected.is_variable, arrays)])

    def tally(self, phrase: str, noun: str) -> Tally:
        """For the closing line: ("the indices of {}", "call") gives "the indices of 3 calls"."""
        return self._tallies.setdefault((phrase, noun), Tally())

    def leave_out(self, what: str) -> None:
        """For the closing line: something that was not checked, in words that follow a colon."""
        self._gaps[what] = None

    def close(self) -> None:
        with self._lock:
            for row in self._rows.values():
                if row["times"] > 1:
                    self._session.append(CHECK_FINDINGS, True, **row)
            checked = [
                phrase.format(format_count(tally.count, noun))
                for (phrase, noun), tally in self._tallies.items()
                if tally.count
            ]
            for text in checked or [""]:  # an empty row still says that the checks ran
                self._session.append(CHECK_COVERAGE, True, checked=True, text=text)
            for text in list(self._gaps):
                self._session.append(CHECK_COVERAGE, True, checked=False, text=text)
