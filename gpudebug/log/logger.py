"""A logger that can also raise."""

import ast
import inspect
import linecache
import logging
import sys
from collections.abc import Callable
from types import FrameType
from typing import NoReturn, TypeVar

from gpudebug.errors import ErrorKind, Location
from gpudebug.log.layout import short_filename
from gpudebug.log.levels import EXCEPTION, parse

T = TypeVar("T")


class SubmoduleLogger(logging.Logger):
    """The logger that `get_logger` returns: a standard one, with checks that log and raise."""

    def setLevel(self, level: int | str) -> None:
        """As in `logging`, where 0 means "inherit"; it also knows EXCEPTION, and 1 to 4."""
        ours = level in (1, 2, 3, 4) or (isinstance(level, str) and level != "NOTSET")
        super().setLevel(parse(level) if ours else level)

    def fail(
        self, kind: ErrorKind | str | type[BaseException], message: object, *args: object
    ) -> NoReturn:
        """Logs `message % args` at EXCEPTION level and raises it as the kind's Python exception.

        The exception has the attributes `kind` and `location`.
        """
        raise self._logged_error(ErrorKind(kind), message, args)

    def check_not_none(self, value: T | None, name: str | None = None) -> T:
        """Returns `value`, or fails naming it: by `name`, else by the argument as it is written."""
        if value is None:
            name = name or _first_argument(sys._getframe(1)) or "A required value"
            raise self._logged_error(ErrorKind.NONE, "%s is None.", (name,))
        return value

    def debug_assert(
        self, condition: object | Callable[[], object], message: object = "", *args: object
    ) -> None:
        """At DEBUG level, fails unless `condition`, or what calling it returns, is true.

        At other levels it is neither called nor tested, so it makes no GPU wait.
        """
        if not self.isEnabledFor(logging.DEBUG):
            return
        if not (condition() if callable(condition) else condition):
            if not message:
                source = _first_argument(sys._getframe(1)) or "The condition"
                message, args = "%s is false.", (source.removeprefix("lambda: "),)
            raise self._logged_error(ErrorKind.ASSERTION_ERROR, message, args)

    def _logged_error(
        self, kind: ErrorKind, message: object, args: tuple[object, ...]
    ) -> BaseException:
        """Logs and returns the error, located at the caller of the public method."""
        filename, lineno, function, _ = self.findCaller(stacklevel=3)
        record = self.makeRecord(
            self.name, EXCEPTION, filename, lineno, message, args, None, function
        )
        text = record.getMessage()
        if kind.exception_type is RuntimeError and kind is not ErrorKind.NONE:
            text = f"{kind.value} {text}"
        record.msg, record.args = text, ()
        if self.isEnabledFor(EXCEPTION):
            self.handle(record)
        location = Location(short_filename(filename), lineno, function)
        error = kind.exception_type(f"{location}] {text}")
        vars(error).update(kind=kind, location=location)
        return error


def _first_argument(caller: FrameType) -> str | None:
    """The source of the first argument in the call that this frame is making."""
    place = inspect.getframeinfo(caller, context=0).positions
    if not (place and place.lineno and place.end_lineno):
        return None
    # The call alone is parsed, because a cell's other lines may be magics. Columns count bytes.
    source = linecache.getlines(caller.f_code.co_filename)[place.lineno - 1 : place.end_lineno]
    lines = [line.encode() for line in source] or [b""]
    lines[-1] = lines[-1][: place.end_col_offset]
    text = b"".join(lines)[place.col_offset :]
    try:
        call = ast.parse(b"(" + text + b")", mode="eval").body
    except (SyntaxError, ValueError):
        return None
    if not isinstance(call, ast.Call):
        return None
    arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
    return ast.unparse(arguments[0]) if arguments else None
