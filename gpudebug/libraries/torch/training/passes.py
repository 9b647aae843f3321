"""One backward pass, with the forward calls that led to it."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from gpudebug.analysis.training.thinning import Rows
from gpudebug.libraries.torch.training.lines import Line
from gpudebug.libraries.torch.training.measuring import Scalars, Sizes
from gpudebug.libraries.torch.training.models import Parameter
from gpudebug.libraries.torch.training.tape import Call, Link
from gpudebug.store.step_rows import ROW

HUGE_SCALE = 2.0**40  # the square of a gradient that is scaled so much may overflow in float32


@dataclass(eq=False)
class Pass:
    """The numbers are there once `waiting` has been read."""

    calls: list[Call]
    stack: tuple[Line, ...]  # of `backward()`
    roots: list[tuple[Link, Any]]  # what it started from, each with the gradient that it was given
    losses: Scalars
    number: int = 0  # among the run's backward passes
    scales: Scalars = field(default_factory=Scalars)  # a GradScaler's, if one was used
    is_loss_scaled: bool = False
    gradients: Sizes = field(default_factory=Sizes)  # as summed so far, in this step
    buffers: Sizes = field(default_factory=Sizes)  # such as running statistics
    stale: Sizes | None = None  # the gradients before it, where they may hold NaN or inf
    choices: dict[Call, Sizes] = field(default_factory=dict)  # the scores behind hard labels
    refused_by: str = ""  # the call that raised an error when it was given this pass's NaN

    @classmethod
    def of_gradients(
        cls, parameters: list[tuple[Parameter, Any]], stack: tuple[Line, ...]
    ) -> "Pass":
        """Stands in where gradients were set by hand."""
        made = cls([], stack, [], Scalars())
        made.measure_gradients(parameters)
        return made

    def measure_gradients(self, parameters: list[tuple[Parameter, Any]], scale: float = 1) -> None:
        """`scale` is about the one that they have."""
        self.gradients.add_all(_gradients_of(parameters), scale > HUGE_SCALE)

    def measure_stale(self, parameters: list[tuple[Parameter, Any]]) -> None:
        self.stale = Sizes()
        self.stale.add_all(_gradients_of(parameters))

    @property
    def may_overflow(self) -> bool:
        """Whether its scale could overflow a gradient of an ordinary size."""
        measured = [self.gradients, *(call.outputs for call in self.calls if call.outputs)]
        is_cast = any(torch.half in each for call in self.calls for each in call.autocast)
        return is_cast or self.scale > HUGE_SCALE or any(each.half_peaks() for each in measured)

    def unscaled(self) -> "Pass":
        """The same pass as it would be without a GradScaler."""
        roots = [
            (link, given if given is None else given / self.scale) for link, given in self.roots
        ]
        return replace(self, roots=roots)

    def gradient_rows(self) -> Rows:
        return self.gradients.rows(self.scale)

    @property
    def waiting(self) -> list[Scalars]:
        outputs = [call.outputs for call in self.calls if call.outputs is not None]
        rare = [*self.choices.values(), *([self.stale] if self.stale else ())]
        return [self.losses, self.scales, self.gradients, self.buffers, *outputs, *rare]

    @property
    def scale(self) -> float:
        return float(self.scales.values[0]) if len(self.scales.values) else 1.0

    @cached_property
    def loss(self) -> float | None:
        if not len(self.losses.values):
            return None
        total = sum(self.losses.values.tolist())
        return float(total / self.scale if self.is_loss_scaled and self.scale else total)

    def outputs(self) -> Rows:
        return joined([call.outputs.rows() for call in self.calls if call.outputs is not None])


def _gradients_of(parameters: list[tuple[Parameter, Any]]) -> Iterator[tuple[int, Any]]:
    found = ((known.gradient, tensor.grad) for known, tensor in parameters if tensor.is_leaf)
    return (pair for pair in found if pair[1] is not None)


def joined(parts: list[Rows]) -> Rows:
    # `np.concatenate` takes long over the fields of records.
    return (
        parts[0]
        if len(parts) == 1
        else np.frombuffer(bytearray().join(p.tobytes() for p in parts), ROW)
    )
