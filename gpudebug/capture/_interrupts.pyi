"""Holds back signal handlers and asynchronous exceptions. interrupts.py says why."""

from collections.abc import Callable
from typing import Any

PATIENCE_S: int

class held_back:
    """Interrupts take effect when this thread's outermost such block has ended.

    With `patience_s`, Ctrl-C gets through once this block has run for that long.
    """

    def __init__(self, patience_s: float = ...) -> None: ...
    def __enter__(self) -> None: ...
    def __exit__(self, *exception: object) -> None: ...

def deliver() -> None:
    """What has been held back so far takes effect here."""

def call_uninterrupted(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any: ...
def as_method(function: Callable[..., Any], /) -> Callable[..., Any]:
    """Makes any callable get `self` when it is an attribute of a class."""
