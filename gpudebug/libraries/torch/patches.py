"""Replaces attributes of PyTorch's classes and modules for a while."""

from collections.abc import Callable
from typing import Any

# `Module.__call__` goes through this attribute unless it is None, and the compiler ignores it.
DETOUR = "_compiled_call_impl"
_INHERITED = object()


class Detour:
    """A base for the attribute DETOUR. It is no `property`, which TorchScript would compile."""

    def __set__(self, module: Any, compiled: Any) -> None:  # as `module.compile()` does
        module.__dict__[DETOUR] = compiled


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
