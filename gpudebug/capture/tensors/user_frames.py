"""Finds the user's line in the running stack."""

import functools
import itertools
import linecache
import re
import sys
from types import CodeType, FrameType

from gpudebug.store.filenames import is_user_file

_NONFINITE_WORD = re.compile(r"(?<![a-z])(n?inf(inity|ty)?|nan)(?![a-z])", re.IGNORECASE)


def user_frame(frame: FrameType | None) -> FrameType | None:
    while frame and not is_user_file(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


def line_spells_nonfinite(start: int | None = None) -> bool:
    """Whether the running expression contains `nan` or `inf`, so that one is intended.

    A tap gives the line on which the expression starts, because it stands at its last operand.
    """
    if (frame := user_frame(sys._getframe())) is None:
        return False
    return _spells(frame.f_code, frame.f_code.co_filename, frame.f_lasti, start)


@functools.lru_cache(maxsize=256)
def _spells(code: CodeType, filename: str, offset: int, start: int | None) -> bool:
    first, last, _, _ = next(itertools.islice(code.co_positions(), offset // 2, None))
    lines = linecache.getlines(filename)[min(start or first or 1, first or 1) - 1 : last or 0]
    return any(_NONFINITE_WORD.search(line.partition("#")[0]) for line in lines)
