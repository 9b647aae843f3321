"""A helpful error for a mistyped keyword, for functions whose signatures list the real ones."""

import difflib
import functools
import inspect
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from gpudebug.errors import UsageTypeError

P = ParamSpec("P")
T = TypeVar("T")


def checked_keywords(method: Callable[P, T]) -> Callable[P, T]:
    """Makes an unknown keyword raise an error that is both a UsageError and a TypeError."""
    known = [name for name in inspect.signature(method).parameters if name != "self"]
    title = method.__qualname__.removesuffix(".__init__").rpartition(".")[2]

    @functools.wraps(method)
    def checked(*args: P.args, **kwargs: P.kwargs) -> T:
        __tracebackhide__ = True
        if unknown := next((name for name in kwargs if name not in known), None):
            close = difflib.get_close_matches(unknown, known, 1)
            hint = f" Did you mean {close[0]!r}?" if close else ""
            raise UsageTypeError(
                f"{title}() has no option {unknown!r}.{hint} It takes {', '.join(known)}."
            )
        return method(*args, **kwargs)

    return checked
