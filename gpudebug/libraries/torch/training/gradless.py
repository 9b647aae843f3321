"""Follows what is computed without gradients, such as a teacher's output, into a step.

Such calls are only noted. They become part of a step once it has failed on one of their results.
"""

import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any

from gpudebug.libraries.torch.training.lines import Line, route
from gpudebug.libraries.torch.training.measuring import nonfinite_kind
from gpudebug.libraries.torch.training.tape import (
    MAX_VIEWS,
    Call,
    Link,
    Tape,
    identity_of,
    leading_to,
)


class GradlessTape(Tape):
    """These tensors have no node of autograd's, so it knows them by their identity."""

    max_calls = 256

    def __init__(self, max_bytes: int, is_parameter: Callable[[Any], object]) -> None:
        super().__init__(max_bytes, is_parameter)
        self._tensors: dict[tuple[int, int], weakref.ref[Any]] = {}
        self._visits: Counter[object] = Counter()

    def admits(self, stack: tuple[Line, ...]) -> bool:
        """False once a line has called models too often for one loss, as an evaluation does."""
        self._visits[route(stack)] += 1
        return self._visits[route(stack)] <= MAX_VIEWS

    def note_backward(self) -> None:
        self._visits.clear()

    def begin(self, target: Callable[[], Any], stack: tuple[Line, ...], arguments: Any) -> Call:
        call: Call = super().begin(target, stack, arguments)
        call.is_gradless = True
        return call

    def end(self, call: Call, results: list[Any]) -> None:
        for position, tensor in enumerate(results):
            if not self.link_to(tensor):
                key = identity_of(tensor)
                self._links[key], self._tensors[key] = Link(call, position), weakref.ref(tensor)
                call.keys.append(key)

    def link_to(self, tensor: Any) -> Link | None:
        key = identity_of(tensor) if self._links else None
        return self._links[key] if key in self._tensors and self._tensors[key]() is tensor else None

    def _is_stale(self, call: Call) -> bool:
        return False

    def _forget(self, call: Call) -> None:
        # A later tensor may have got the same identity.
        call.keys = [
            key for key in call.keys if key in self._links and self._links[key].call is call
        ]
        for key in call.keys:
            del self._tensors[key]
        super()._forget(call)


def calls_behind(calls: list[Call]) -> list[Call]:
    """Those that gave NaN or inf to these calls. It marks the inputs that they stand for."""
    found: list[Call] = []
    for given in (given for call in calls for given in call.inputs):
        if given.made_by and given.copy is not None and nonfinite_kind(given.copy):
            behind = leading_to([given.made_by.call])
            given.is_remade = all(call.arguments is not None for call in behind)
            found += behind * given.is_remade
    return leading_to(found)
