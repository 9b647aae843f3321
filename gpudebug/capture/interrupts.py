"""Keeps the user's interrupts out of our code, and hands them on afterwards.

An interrupt is anything that Python may run or raise between two steps of a thread: Ctrl-C, any
other signal's handler, or an exception from `PyThreadState_SetAsyncExc`. Inside our code it could
leave work half done, or be taken for a fault of ours. So all of our code that catches errors on
the user's thread runs with interrupts held back, and they take effect as soon as it has ended.
Only Ctrl-C gets through, and only once our code has run for `PATIENCE_S`, in case it hangs.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from gpudebug.capture._interrupts import (
    PATIENCE_S,
    as_method,
    call_uninterrupted,
    deliver,
    held_back,
)

__all__ = ["PATIENCE_S", "deliver", "held_back", "uninterrupted"]

F = TypeVar("F", bound=Callable[..., Any])


def uninterrupted(function: F) -> F:
    """Holds interrupts back from before a function's first step, and hides it from debuggers."""
    held = functools.partial(call_uninterrupted, function)
    return cast(F, as_method(functools.update_wrapper(held, function)))
