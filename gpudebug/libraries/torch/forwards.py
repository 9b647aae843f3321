"""Remembers forward operators until their backward pass, for the replay of a failure there.

Nothing of the user's is kept alive. What a derivative needs is alive anyway, since autograd has
saved it. Where autograd saves something else instead, such as the result, the inputs are copied.
"""

import functools
import weakref
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch

from gpudebug.analysis.tensors.nonfinite.calls import Buffer, HostValues, MeasuredCall, Tensor
from gpudebug.capture.calls.borrowed import Unreadable
from gpudebug.libraries.torch.operator_runs import Run
from gpudebug.libraries.torch.recipes import Invocation, Slot, invocation
from gpudebug.libraries.torch.storages import (
    InMemory,
    Storages,
    layout_of,
    place_in_memory,
)

MAX_FORWARDS = 10_000
MAX_COPIED_BYTES = 64 << 20
_saving_hooks = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", lambda _: None)


@dataclass(slots=True)
class Forward:
    invocation: Invocation
    needs_copies: bool
    # For each of its slots: the storage, its stamp at that time, and our copy.
    inputs: list[tuple["weakref.ref[Any]", int, HostValues | None]]
    copied_bytes: int = 0
    results: list[InMemory | None] = field(default_factory=list)


@dataclass(slots=True)
class Derivative:
    """A forward operator with what is left of its inputs, and the gradients that it was handed."""

    invocation: Invocation
    inputs: list[Tensor | None]
    gradients: dict[int, tuple[Slot, Tensor | None]]  # by the position of their result


class Forwards:
    """The forward operators by the number of their node, and what the running node has read."""

    def __init__(self, storages: Storages) -> None:
        self._storages = storages
        self._waiting: OrderedDict[int, Forward] = OrderedDict()
        self._copied_bytes = 0
        self.node: int | None = None  # that is running, or ran last
        self.current: Forward | None = None
        # Its operators so far, each with what gives the places of its inputs and outputs.
        self.formula: list[tuple[str, Callable[[], Any]]] = []

    def remember(self, node: int, run: Run) -> Forward | None:
        called, tensors = invocation(run.place.function, run.args, run.kwargs)
        if not all(slot.layout for slot in called.slots):
            return None
        forward = Forward(called, _loses_inputs(run.place.function), [])
        is_copied = forward.needs_copies or _saving_hooks(True)  # as under a checkpoint
        for tensor in tensors:
            real, copy = tensor.untyped_storage(), self._copy(tensor) if is_copied else None
            forward.copied_bytes += copy.array.nbytes if copy else 0
            forward.inputs.append((weakref.ref(real), self._storages.watch.stamp(real), copy))
        self._waiting[node], self.node = forward, None
        self._copied_bytes += forward.copied_bytes
        while len(self._waiting) > MAX_FORWARDS or self._copied_bytes > MAX_COPIED_BYTES:
            self._copied_bytes -= self._waiting.popitem(last=False)[1].copied_bytes
        return forward

    def add_results(self, forward: Forward, result: Any) -> None:
        for item in result if isinstance(result, list | tuple) else (result,):
            layout = layout_of(item) if isinstance(item, torch.Tensor) else None
            forward.results.append(
                (weakref.ref(item.untyped_storage()), layout) if layout else None
            )

    def enter(self, node: int) -> None:
        self.node, self.current, self.formula = node, self._waiting.get(node), []
        if self.current and not torch._C._autograd._get_current_graph_task_keep_graph():
            self._copied_bytes -= self._waiting.pop(node).copied_bytes

    def derivative(self, call: MeasuredCall) -> Derivative | None:
        """Of the running node, if this operator of its formula can be traced back that far."""
        forward, node = self.current, call.op.partition(".")[0]
        if not (forward and _is_node_of(node, forward.invocation.name)):
            return None
        inputs = list(map(self._input, forward.invocation.slots, forward.inputs))
        gradients = self._gradients(forward, call)
        if not gradients and (first := next(iter(forward.results), None)):
            # The formula went wrong before it had read its gradient, so any will do.
            gradients = {0: (Slot("gradient", first[1], call.outputs[0].device, False), None)}
        if not gradients or (forward.needs_copies and None in inputs):
            return None
        return Derivative(forward.invocation, inputs, gradients)

    def clear(self) -> None:
        self._waiting.clear()
        self.current, self.formula, self._copied_bytes = None, [], 0

    def _copy(self, tensor: Any) -> HostValues | None:
        """A parameter outlives the backward pass, and needs none."""
        is_wanted = type(tensor) is torch.Tensor and tensor.is_cpu
        if is_wanted and tensor.nbytes <= MAX_COPIED_BYTES // 4:
            found = self._storages.tensor(tensor)
            with suppress(Unreadable):
                return (
                    found.values.copy() if found and isinstance(found.values, HostValues) else None
                )
        return None

    def _input(self, slot: Slot, kept: tuple[Any, int, HostValues | None]) -> Tensor | None:
        reference, stamp, copy = kept
        if copy:
            return Tensor(copy.array.dtype, copy.array.shape, "host", Buffer(), None, copy)
        if (real := reference()) is None or self._storages.watch.stamp(real) != stamp:
            return None
        found = slot.layout and self._storages.at(real, slot.layout)
        return found if found and found.values else None

    def _gradients(self, forward: Forward, call: MeasuredCall) -> dict[int, Any]:
        """They are what the formula reads that neither it nor the forward operator has made."""
        others = {id(each[0]) for each in (*forward.inputs, *forward.results) if each}
        wanted = {n: each[1][1:3] for n, each in enumerate(forward.results) if each}
        steps: list[Any] = [(op, *places()) for op, places in self.formula]
        steps.append((call.op, *places_of(call)))
        found = {}
        for op, inputs, outputs in steps:
            # Autograd detaches what it has saved as it unpacks it.
            for reference, layout in () if op.endswith(".detach") else inputs:
                position = next((n for n, form in wanted.items() if form == layout[1:3]), None)
                if position is not None and id(reference) not in others and reference() is not None:
                    tensor = self._storages.at(reference(), layout)
                    found[position] = Slot("gradient", layout, tensor.device, False), tensor
                    others.add(id(reference))
                    del wanted[position]
            others.update(id(reference) for reference, _ in outputs)
        return found


def places_of(call: MeasuredCall) -> list[list[InMemory]]:
    groups = (map(place_in_memory, group) for group in (call.inputs, call.outputs))
    return [[(storage.real, layout) for storage, layout in group] for group in groups]


def _is_node_of(node: str, operator: str) -> bool:
    """`LogSoftmaxBackward0` is that of `_log_softmax`."""
    plain = operator.replace("_", "").removesuffix("forward")
    return node.rpartition("Backward")[0].lower() == plain


@functools.cache
def _loses_inputs(function: Any) -> bool:
    """Whether its derivative depends on an input that autograd does not keep as it is."""
    operator, schema = str(function._opname), function._schema
    name = "".join(map(str.capitalize, operator.split("_")))
    saved = dir(getattr(torch._C._functions, f"{name}Backward0", None))
    if any(f"_saved_{each.name}" in saved for each in schema.arguments[:1]):
        return operator.endswith("_")
    results = tuple(f"_saved_{each.name or 'result'}" for each in schema.returns)
    return any(each.startswith(("_saved_result", *results)) for each in saved)
