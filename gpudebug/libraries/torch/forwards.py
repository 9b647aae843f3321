"""Remembers forward operators until their backward pass, for the replay of a failure there.

Nothing of the user's is kept alive. What a derivative needs is alive anyway, since autograd has
saved it. Where autograd saves something else instead, such as the result, the inputs are copied.
"""

import functools
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Any

import torch
from numpy.typing import NDArray

from gpudebug.analysis.tensors.nonfinite.calls import HostValues, MeasuredCall, Tensor
from gpudebug.libraries.torch.operator_runs import Run
from gpudebug.libraries.torch.recipes import Invocation, Slot, invocation
from gpudebug.libraries.torch.storages import (
    Layout,
    Storage,
    Storages,
    layout_of,
    nbytes_of,
    place_in_memory,
)

MAX_FORWARDS = 10_000
MAX_COPIED_BYTES = 64 << 20
_saving_hooks = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", lambda _: None)


@dataclass(slots=True)
class Forward:
    invocation: Invocation
    needs_copies: bool
    # For each of its slots: the storage, how often that had been written, and our copy.
    inputs: list[tuple[Storage, int, NDArray[Any] | None]]
    copied_bytes: int = 0
    results: list[tuple[Storage, Layout] | None] = field(default_factory=list)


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
        self._number: int | None = None
        self._current: Forward | None = None
        self._formula: list[tuple[str, list[Any], list[Any]]] = []

    def remember(self, node: int, run: Run) -> Forward | None:
        called, tensors = invocation(run.place.function, run.args, run.kwargs)
        if not all(slot.layout for slot in called.slots):
            return None
        forward = Forward(called, _loses_inputs(run.operator.name, run.operator.arguments[:1]), [])
        is_copied = forward.needs_copies or _saving_hooks(True)  # as under a checkpoint
        for slot, tensor in zip(called.slots, tensors, strict=True):
            storage, copy = self._storages.of(tensor), None
            if is_copied and slot.layout and tensor.is_cpu and type(tensor) is torch.Tensor:
                fits = nbytes_of(slot.layout) <= MAX_COPIED_BYTES // 4
                if fits and (view := storage.host_view(slot.layout)) is not None:
                    copy = view.copy("K") if tensor.untyped_storage().resizable() else None
                    forward.copied_bytes += 0 if copy is None else copy.nbytes
            if not tensor.is_inference():
                storage.note_counter(tensor._version)
            forward.inputs.append((storage, storage.writes, copy))
        self._waiting[node] = forward
        self._copied_bytes += forward.copied_bytes
        while len(self._waiting) > MAX_FORWARDS or self._copied_bytes > MAX_COPIED_BYTES:
            self._copied_bytes -= self._waiting.popitem(last=False)[1].copied_bytes
        return forward

    def add_results(self, forward: Forward, result: Any) -> None:
        for item in result if isinstance(result, list | tuple) else (result,):
            layout = layout_of(item) if isinstance(item, torch.Tensor) else None
            forward.results.append((self._storages.of(item), layout) if layout else None)

    def enter(self, node: int) -> None:
        """An operator is about to run for this node."""
        if node == self._number:
            return
        self._number, self._current, self._formula = node, self._waiting.get(node), []
        if self._current and not torch._C._autograd._get_current_graph_task_keep_graph():
            self._copied_bytes -= self._waiting.pop(node).copied_bytes

    def add_to_formula(self, op: str, inputs: list[Any], outputs: list[Any]) -> None:
        """Each tensor is a tuple that begins with its storage and its layout."""
        if self._current:
            self._formula.append((op, inputs, outputs))

    def derivative(self, call: MeasuredCall) -> Derivative | None:
        """Of the running node, if this operator of its formula can be traced back that far."""
        forward, node = self._current, call.op.partition(".")[0]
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
        self._current, self._formula, self._copied_bytes = None, [], 0

    def _input(self, slot: Slot, kept: tuple[Storage, int, NDArray[Any] | None]) -> Tensor | None:
        storage, writes, copy = kept
        if copy is not None:
            values = HostValues(copy, is_copy=True)
            return Tensor(copy.dtype, copy.shape, "host", storage, None, values)
        if storage.writes != writes or not slot.layout:
            return None
        found = self._storages.at(storage, slot.layout)
        return found if found and found.values else None

    def _gradients(self, forward: Forward, call: MeasuredCall) -> dict[int, Any]:
        """They are what the formula reads that neither it nor the forward operator has made."""
        others = {each[0] for each in (*forward.inputs, *forward.results) if each}
        wanted = {n: each[1][1:3] for n, each in enumerate(forward.results) if each}
        found = {}
        last: Any = (call.op, [place_in_memory(each) for each in call.inputs], [])
        for op, inputs, outputs in (*self._formula, last):
            # Autograd detaches what it has saved as it unpacks it.
            for storage, layout, *_ in () if op.endswith(".detach") else inputs:
                position = next((n for n, form in wanted.items() if form == layout[1:3]), None)
                tensor = self._storages.at(storage, layout) if storage not in others else None
                if position is not None and tensor:
                    found[position] = Slot("gradient", layout, tensor.device, False), tensor
                    others.add(storage)
                    del wanted[position]
            others.update(each[0] for each in outputs)
        return found


def _is_node_of(node: str, operator: str) -> bool:
    """`LogSoftmaxBackward0` is that of `_log_softmax`."""
    plain = operator.replace("_", "").removesuffix("forward")
    return node.rpartition("Backward")[0].lower() == plain


@functools.cache
def _loses_inputs(operator: str, first_argument: tuple[str, ...]) -> bool:
    """Whether its derivative depends on an input that autograd does not keep as it is."""
    name = "".join(map(str.capitalize, operator.split("_")))
    saved = dir(getattr(torch._C._functions, f"{name}Backward0", None))
    if any(f"_saved_{each}" in saved for each in first_argument):
        return operator.endswith("_")
    return any(each.startswith("_saved_result") for each in saved)
