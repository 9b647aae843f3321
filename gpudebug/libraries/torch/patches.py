"""The way into the calls of all of PyTorch's modules."""

from typing import Any

# `Module.__call__` goes through this attribute unless it is None, and the compiler ignores it.
DETOUR = "_compiled_call_impl"


class Detour:
    """A base for the attribute DETOUR. It is no `property`, which TorchScript would compile."""

    def __set__(self, module: Any, compiled: Any) -> None:  # as `module.compile()` does
        module.__dict__[DETOUR] = compiled
