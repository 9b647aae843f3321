"""Python hooks around compiled code, which change no object and show in no traceback."""

from collections.abc import Callable
from types import FrameType
from typing import Any

# Takes the calling frame and `self`, and for `__call__` the arguments and keywords. It may return a
# function, which gets the result of a call that succeeds and returns what the caller gets.
_Hook = Callable[[FrameType | None, Any, Any, Any], Callable[[Any], Any] | None]

def add(owner: object, name: str, hook: _Hook, even_if_muted: bool = ..., /) -> int:
    """`name` is a function, a getter, `__call__`, `__repr__`, `__str__` or `__int__`.

    Raises TypeError if it is not compiled in a known way, and ValueError if it has a hook.
    """

def remove(shim: int, /) -> None: ...
