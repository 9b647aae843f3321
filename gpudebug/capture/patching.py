"""Replaces an attribute of a class or a module for a while."""

from collections.abc import Callable
from typing import Any

_INHERITED = object()


def replace(owner: Any, name: str, wrap: Callable[[Any], Any]) -> Callable[[], None]:
    """Puts `wrap(original)` in its place, and returns what undoes that."""
    original = vars(owner).get(name, _INHERITED)
    setattr(owner, name, ours := wrap(original))

    def undo() -> None:
        if vars(owner)[name] is not ours:  # it was wrapped in turn, and stays idle
            return
        if original is _INHERITED:
            delattr(owner, name)
        else:
            setattr(owner, name, original)

    return undo
