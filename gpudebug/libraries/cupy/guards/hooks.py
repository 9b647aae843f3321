"""Runs the checks' code from inside CuPy's, where the taps do not reach."""

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from gpudebug.capture import _shims
from gpudebug.capture.checks.calls import Inspector
from gpudebug.capture.interrupts import uninterrupted
from gpudebug.capture.muting import muted

P = ParamSpec("P")
R = TypeVar("R")


class Hooks:
    def __init__(self, inspector: Inspector) -> None:
        self._inspector: Inspector | None = inspector
        self._shims: list[int] = []

    def add(
        self, owner: object, name: str, hook: Callable[..., Any], even_if_muted: bool = False
    ) -> None:
        """See `_shims.add`. A hook that does real work must do it `safely`."""
        self._shims.append(_shims.add(owner, name, hook, even_if_muted))

    def safely(self, work: Callable[P, R]) -> Callable[P, R | None]:
        """As a `CallCheck`'s methods run. Once the hooks are removed, it does nothing."""

        @uninterrupted
        def run(*args: P.args, **kwargs: P.kwargs) -> R | None:
            if inspector := self._inspector:
                with muted():
                    try:
                        return work(*args, **kwargs)
                    except Exception as error:
                        inspector.failed(error)
            return None

        return run

    def remove(self) -> None:
        self._inspector = None
        while self._shims:
            _shims.remove(self._shims.pop())
