"""`--ignore`: the lines, calls, modules and variables whose NaN and inf the user expects."""

import re
from collections.abc import Callable, Iterable
from typing import Protocol

from gpudebug.analysis.tensors.nonfinite.calls import Buffer, MeasuredCall, Tensor, Wording
from gpudebug.analysis.tensors.nonfinite.operations import spellings

_LINE = re.compile(r"(?:(.+?)(?::| line ))?(\d+)")
_PATH_STEP = re.compile(r"[.\[]")


class CallPlace(Protocol):
    """What `--ignore` may name of a call. The fields are explained at `MeasuredCall`."""

    @property
    def op(self) -> str: ...
    @property
    def filename(self) -> str: ...
    @property
    def lineno(self) -> int: ...
    @property
    def lines(self) -> tuple[int, ...]: ...
    @property
    def scopes(self) -> tuple[str, ...]: ...
    @property
    def module(self) -> str: ...
    @property
    def wording(self) -> Callable[[], Wording]: ...


class Expected:
    """Matches calls against the choices."""

    def __init__(self, choices: Iterable[str | int]) -> None:
        self.unmatched = dict.fromkeys(map(str, choices))
        self._lines = {
            choice: (match[1] or "", int(match[2]))
            for choice in self.unmatched
            if (match := _LINE.fullmatch(choice))
        }
        self._names = [choice for choice in self.unmatched if choice not in self._lines]
        self.buffers_of: Callable[[str], list[Buffer]] = lambda variable: []  # a global one

    def __call__(self, call: MeasuredCall, given: Tensor | None) -> bool:
        """Whether all that the call gives is expected, or else what this input of it holds."""
        if not (self._lines or self._names):
            return False
        if given is None:
            callers = call.surroundings.callers() if call.surroundings else ()
            return self.is_place(call, (name for name, _ in callers))
        name = call.name_of(given)
        return self._note(
            choice
            for choice in self._names
            if _is_part(name, choice) or given.buffer in self.buffers_of(choice)
        )

    def is_place(self, place: CallPlace, callers: Iterable[str]) -> bool:
        """`callers` are the user's functions that it runs beneath."""
        lines = place.lines or (place.lineno, place.lineno)
        named = self._of_call(place, callers) if self._names else []
        return self._note([*self._of_lines(place.filename, lines), *named])

    def is_variable(self, path: str) -> bool:
        return self._note(choice for choice in self._names if _is_part(path, choice))

    def is_line(self, filename: str, lineno: int) -> bool:
        return self._note(self._of_lines(filename, (lineno, lineno)))

    def _of_lines(self, filename: str, lines: tuple[int, ...]) -> list[str]:
        return [
            choice
            for choice, (file, lineno) in self._lines.items()
            if lines[0] <= lineno <= lines[1] and f"/{filename}".endswith(f"/{file}" * bool(file))
        ]

    def _of_call(self, call: CallPlace, callers: Iterable[str]) -> list[str]:
        wording = call.wording()
        functions = {
            part for name in (*callers, *call.scopes[2:]) for part in (name, *name.split("."))
        }
        exact = {
            *spellings(call.op),
            *wording.variables,
            *functions,
            wording.callee,
            wording.expression,
        }
        exact |= {
            wording.callee.rpartition(".")[2],
            call.filename,
            call.filename.rpartition("/")[2],
        }
        wholes = [call.module, call.module.partition(".")[2], *call.scopes[:2]]
        wholes += [f"{module}.{call.op}" for module in call.scopes[:1]]
        return [c for c in self._names if c in exact or any(_is_part(each, c) for each in wholes)]

    def _note(self, matches: Iterable[str]) -> bool:
        found = list(matches)
        for choice in found:
            self.unmatched.pop(choice, None)
        return bool(found)


def _is_part(path: str, whole: str) -> bool:
    """True of `a`, `a.b` and `a[0]`, for the whole `a`."""
    return path == whole or (path.startswith(whole) and bool(_PATH_STEP.match(path, len(whole))))
