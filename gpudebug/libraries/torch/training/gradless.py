"""Follows what is computed without gradients, such as a teacher's output, into a step.

Such calls are only noted. They become part of a step once it has failed on one of their results.
"""

import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from gpudebug.libraries.torch.training.copying import tensors_in
from gpudebug.libraries.torch.training.lines import Line, route
from gpudebug.libraries.torch.training.measuring import Sizes, nonfinite_kind
from gpudebug.libraries.torch.training.tape import (
    MAX_VIEWS,
    Call,
    Link,
    Tape,
    identity_of,
    leading_to,
)

# These give an index or a mask, in which a NaN leaves no trace.
_CHOOSING = frozenset(
    ("argmax", "argmin", "argsort", "max", "min", "sort", "topk", "gt", "ge", "lt", "le")
)


class GradlessTape(Tape):
    """These tensors have no node of autograd's, so it knows them by their identity."""

    max_calls = 256

    def __init__(self, max_bytes: int, is_parameter: Callable[[Any], object]) -> None:
        super().__init__(max_bytes, is_parameter)
        self._tensors: dict[tuple[int, int], weakref.ref[Any]] = {}
        self._visits: Counter[object] = Counter()
        self._choices: dict[Call, Sizes] = {}  # with the size of what each chose from

    def admits(self, stack: tuple[Line, ...]) -> bool:
        """False once a line has called models too often for one loss, as an evaluation does."""
        self._visits[route(stack)] += 1
        return self._visits[route(stack)] <= MAX_VIEWS

    def feeds(self, args: Any, kwargs: Any) -> bool:
        """Whether one of its results is among these arguments."""
        return any(map(self.link_to, tensors_in((args, kwargs))))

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

    def measure_choice(self, call: Call, function: Any, args: Any) -> None:
        if args and getattr(function, "__name__", "").strip("_") in _CHOOSING:
            self._choices[call] = Sizes()
            self._choices[call].add_output(0, args[0])

    def take_choices(self, calls: Iterable[Call]) -> dict[Call, Sizes]:
        """Those that went into these calls, as hard labels do, and not into an evaluation."""
        if not self._choices:
            return {}
        makers = (given.made_by for call in calls for given in call.inputs)
        behind = leading_to(link.call for link in makers if link)
        return {call: self._choices.pop(call) for call in behind if call in self._choices}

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
        self._choices.pop(call, None)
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
