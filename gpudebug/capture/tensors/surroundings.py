"""What the stack and NumPy's warnings tell of a call that has just made NaN or inf."""

import linecache
import os
import sys
from collections.abc import Sequence
from types import CodeType, FrameType
from typing import Any

import numpy as np

from gpudebug.analysis.tensors.nonfinite.calls import NAN
from gpudebug.capture.calls.borrowed import Unreadable
from gpudebug.capture.tensors.borrowed_values import values_of
from gpudebug.capture.tensors.places import Place
from gpudebug.capture.tensors.user_frames import user_frames
from gpudebug.heap import inert
from gpudebug.store.filenames import is_user_file
from gpudebug.units import format_line

MAX_ARGUMENTS = 8
MAX_VALUES_SHOWN = 6
_INF_WARNINGS = ("divide by zero", "overflow")


class CallSurroundings:
    """The `Surroundings` of a call that the taps saw. `caller` is the call that it is beneath."""

    def __init__(self, events: Sequence[Any], caller: Place | None, caller_frame: int) -> None:
        warnings = [event for event in events if type(event) is tuple and type(event[0]) is str]
        self._warnings: list[tuple[str, CodeType, int]] = warnings
        self._caller, self._caller_frame = caller, caller_frame

    @property
    def has_warned(self) -> bool:
        return any(" encountered in " in text for text, _, _ in self._warnings)

    def callers(self) -> tuple[tuple[str, int], ...]:
        frames = list(user_frames(sys._getframe()))
        lines = [0] + [frame.f_lineno for frame in frames[1:]]  # the innermost stands at a tap
        return tuple(zip((frame.f_code.co_qualname for frame in frames), lines, strict=False))

    def remarks(self, kind: str, with_warning: bool) -> list[str]:
        return self._warning(kind) * with_warning + self._callback()

    def _warning(self, kind: str) -> list[str]:
        """The library's line, if NumPy has named one."""
        theirs = [each for each in self._warnings if not is_user_file(each[1].co_filename)]
        arithmetic = [each for each in theirs if " encountered in " in each[0]]
        fitting = [
            each for each in arithmetic if each[0].startswith(_INF_WARNINGS) != (kind == NAN)
        ]
        for text, code, lineno in (fitting or arithmetic or theirs)[:1]:
            place = f"{_short_path(code.co_filename)} line {lineno}, in {code.co_name}"
            source = linecache.getline(code.co_filename, lineno).strip()
            said = text.partition("\n")[0].rstrip(".")
            return [f'It warned "{said}" at {place}{":" if source else "."}'] + [
                f"    {source}"
            ] * bool(source)
        return []

    def _callback(self) -> list[str]:
        frame = callback_frame(sys._getframe(), self._caller_frame) if self._caller else None
        if not (frame and self._caller):
            return []
        code, values = frame.f_code, dict(inert.frame_variables(frame))
        names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount][:MAX_ARGUMENTS]
        given = ", ".join(f"{name}={_shown(values.get(name))}" for name in names if name != "self")
        library = self._caller.wording().callee or self._caller.op
        place = format_line(self._caller.filename, self._caller.info.lineno)
        return [f"`{library}` on {place} had called {code.co_name}({given})."]


def callback_frame(frame: FrameType | None, caller_frame: int) -> FrameType | None:
    """The user's function that is running because the call in that frame, by its id, called it."""
    found = None
    while frame and id(frame) != caller_frame:
        if is_user_file(frame.f_code.co_filename):
            found = frame
        elif found:
            break
        frame = frame.f_back
    return found if frame and found and found.f_code.co_name != "<module>" else None


def _short_path(path: str) -> str:
    folders = [folder for folder in sys.path if folder and path.startswith(folder + os.sep)]
    return os.path.relpath(path, max(folders, key=len)) if folders else path


def _shown(value: Any) -> str:
    """Without running any of the value's own code."""
    if type(value) is not np.ndarray or value.dtype.kind not in "biufc":
        return repr(value) if type(value) is complex else inert.literal(value)
    try:
        values = values_of(value)
        if value.size <= MAX_VALUES_SHOWN:
            items = np.array([values.at(index) for index in range(value.size)], value.dtype)
            return str(items.reshape(value.shape).tolist())
        found = values.statistics()
    except Unreadable:
        return "<ndarray>"
    return f"<{value.dtype} {list(value.shape)} from {found.min:.6g} to {found.max:.6g}>"
