"""The running lines of the user's code, and calls that are made as if from one of them."""

import ast
import functools
import itertools
from collections.abc import Callable
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

from gpudebug.capture.tensors.user_frames import user_frames


class Line(NamedTuple):
    """An instruction of running code."""

    code: CodeType
    offset: int
    lineno: int
    scope: dict[str, Any]

    @classmethod
    def of(cls, frame: FrameType) -> "Line":
        return cls(frame.f_code, frame.f_lasti, frame.f_lineno or 0, frame.f_globals)

    def caller(self) -> Callable[[Any, Any, Any], Any]:
        """Makes the call `function(*args, **kwargs)` from a frame that stands at this instruction.

        So a warning, or the tensor tracer, names this line and not ours.
        """
        return FunctionType(
            _calling_code(self.code, self.code.co_filename, self.offset), self.scope
        )


def user_stack(frame: FrameType | None) -> tuple[Line, ...]:
    """Innermost first."""
    return tuple(map(Line.of, user_frames(frame)))


def route(stack: tuple[Line, ...]) -> tuple[tuple[str, int], ...]:
    """Is equal for two calls that were reached through the same lines."""
    return tuple((line.code.co_filename, line.lineno) for line in stack)


@functools.lru_cache(maxsize=512)
def _calling_code(code: CodeType, filename: str, offset: int) -> CodeType:
    """Code objects of different files may be equal, as when a cell is run again."""
    first, last, start, end = next(itertools.islice(code.co_positions(), offset // 2, None))
    tree = ast.parse("lambda function, args, kwargs: function(*args, **kwargs)", mode="eval")
    for node in ast.walk(tree):
        vars(node).update(
            lineno=first or 1, end_lineno=last or 1, col_offset=start or 0, end_col_offset=end or 0
        )
    made = compile(tree, filename, "eval").co_consts
    calling = next(each for each in made if isinstance(each, CodeType))
    return calling.replace(co_name=code.co_name, co_qualname=code.co_qualname)
