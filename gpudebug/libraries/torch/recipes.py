"""Describes an operator's call as data, from which `replay/torch_code.py` writes code.

The form is explained at RECIPES.
"""

import functools
import json
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from gpudebug.analysis.tensors.nonfinite.calls import MeasuredCall, Role
from gpudebug.capture.session_writer import SessionWriter
from gpudebug.libraries.torch.naming import short_name
from gpudebug.libraries.torch.storages import Layout, layout_of, place_in_memory
from gpudebug.store.tensors.dtypes import dtype_name

if TYPE_CHECKING:
    from gpudebug.libraries.torch.forwards import Derivative

MOST_REFUSED = 64 << 20  # bytes of a refused operator's tensors
_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)


class Slot(NamedTuple):
    """A tensor among an operator's arguments."""

    argument: str
    layout: Layout | None
    device: str
    requires_grad: bool


class Invocation(NamedTuple):
    """An operator's call, with a `Slot` in place of each tensor."""

    function: Any
    args: list[Any]
    kwargs: dict[str, Any]
    slots: list[Slot]
    autocast: Any  # its dtype, if it was on for the tensors' device

    @property
    def name(self) -> str:
        return str(self.function._opname)


def invocation(function: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Invocation, list[Any]]:
    """Also gives the tensor of each slot."""
    slots: list[Slot] = []
    tensors: list[Any] = []
    names = _argument_names(function)
    given = [_emptied(*pair, slots, tensors) for pair in zip(names, args, strict=False)]
    named = {name: _emptied(name, value, slots, tensors) for name, value in kwargs.items()}
    device = "cuda" if any(slot.device != "host" for slot in slots) else "cpu"
    return Invocation(function, given, named, slots, _autocast(device)), tensors


def _emptied(name: str, value: Any, slots: list[Slot], tensors: list[Any]) -> Any:
    if isinstance(value, torch.Tensor):
        device = "host" if value.is_cpu else str(value.device)
        slots.append(Slot(name, layout_of(value), device, value.requires_grad))
        tensors.append(value)
        return slots[-1]
    if isinstance(value, list | tuple):
        return [_emptied(name, item, slots, tensors) for item in value]
    if isinstance(value, torch.UntypedStorage | torch.Generator):  # neither may be kept alive
        return None
    return value


@functools.cache
def _argument_names(function: Any) -> list[str]:
    return [argument.name for argument in function._schema.arguments]


def _autocast(device: str) -> Any:
    # Beneath autocast it counts as off, so this asks how it was when the user made the call.
    with suppress(RuntimeError), torch._C._RestorePythonTLSSnapshot():
        return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
    return None


def write(
    call: MeasuredCall,
    called: Invocation | None,
    results: list[Any],
    names: list[str],
    derivative: "Derivative | None",
) -> None:
    """Sets the call's `recipe` and `extras`. Without an operator, its outputs were only loaded.

    `results` says for each output where the operator leaves it: in a slot, or at a position among
    what it returns. `names` are the user's for its inputs.
    """
    recipe = _Recipe(call, names)
    try:
        if called is None:
            first = len(call.inputs)
            slots = [Slot("data", place_in_memory(t)[1], t.device, False) for t in call.outputs]
            outputs = [recipe.tensor(slot, first + n) for n, slot in enumerate(slots)]
            recipe.data["outputs"] = outputs
        else:
            recipe.add_operator(called, results)
        if derivative:
            with suppress(TypeError):
                recipe.add_forward(derivative)
    except TypeError:  # an argument that has no code
        return
    call.recipe, call.extras = json.dumps(recipe.data), recipe.extras


def of_refused(session: SessionWriter, function: Any, args: Any, kwargs: Any) -> dict[str, str]:
    """The `recipe` and `kept` of an operator that has not run, whose tensors are saved for it.

    Integers come first and then the smallest, since weights do not make an index wrong.
    """
    called, tensors = invocation(function, args, kwargs)
    recipe = _Recipe(MeasuredCall(-1, called.name, Role.COMPUTE, "", 0, []), [])
    try:
        for position, slot in enumerate(called.slots):
            recipe.tensor(slot._replace(requires_grad=False), position, id(slot))
        recipe.data["operator"] = recipe.operator(called)
    except TypeError:  # an argument that has no code
        return {}
    blob, room = f"refused-{session.now_ns()}.bin", min(session.options.tensor_budget, MOST_REFUSED)
    kept: list[Any] = [None] * len(tensors)
    with suppress(OSError), session.blob_path(blob).open("wb", buffering=0) as file:
        for at, tensor in sorted(enumerate(tensors), key=lambda x: _cost(x[1])):
            start = file.tell()
            if start + tensor.nbytes <= room and session.disk.spend(tensor.nbytes):
                plain = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(
                    tensor.data
                )
                if file.write(plain.view(-1).view(torch.uint8).numpy().data) == tensor.nbytes:
                    kept[at] = blob, start
    return {"recipe": json.dumps(recipe.data), "kept": json.dumps(kept)}


def _cost(tensor: Any) -> tuple[bool, int]:
    return tensor.is_floating_point(), tensor.nbytes


class _Recipe:
    def __init__(self, call: MeasuredCall, names: list[str]) -> None:
        self._call, self._names = call, names
        self._encoded: dict[int, Any] = {}  # by the id of a slot
        self.extras: list[Any] = []
        self.data: dict[str, Any] = {
            "version": torch.__version__,
            "default_dtype": short_name(torch.get_default_dtype()),
            "tensors": [],
        }

    def add_operator(self, called: Invocation, results: list[Any]) -> None:
        layouts = [place_in_memory(tensor)[1] for tensor in self._call.inputs]
        for slot in called.slots:
            at = layouts.index(slot.layout) if slot.layout in layouts else None
            self.tensor(slot._replace(requires_grad=False), at, id(slot))
        self.data["operator"] = self.operator(called)
        self.data["private_from"] = self._call.private_from
        self.data["outputs"] = [
            self._encoded[id(each)] if type(each) is Slot else {"result": each} for each in results
        ]

    def add_forward(self, derivative: "Derivative") -> None:
        for slot, tensor in zip(derivative.invocation.slots, derivative.inputs, strict=True):
            self.tensor(slot, self._extra(tensor) if tensor else None, id(slot))
        gradients = [
            [position, self.tensor(slot, self._extra(tensor) if tensor else None)]
            for position, (slot, tensor) in derivative.gradients.items()
        ]
        self.data["forward"] = self.operator(derivative.invocation) | {"gradients": gradients}

    def tensor(self, slot: Slot, values: int | None, key: int = 0) -> Any:
        if slot.layout is None:
            raise TypeError
        _, dtype, shape, strides = slot.layout
        is_input = values is not None and values < len(self._names)
        described = {
            "argument": slot.argument,
            "name": self._names[values or 0] if is_input else "",
            "dtype": dtype_name(dtype),
            "shape": list(shape),
            "strides": list(strides),
            "device": slot.device,
            "requires_grad": slot.requires_grad,
            "values": values,
        }
        self._encoded[key] = {"tensor": len(self.data["tensors"])}
        self.data["tensors"].append(described)
        return self._encoded[key]

    def _extra(self, tensor: Any) -> int:
        self.extras.append(tensor)
        return len(self._call.inputs) + len(self._call.outputs) + len(self.extras) - 1

    def operator(self, called: Invocation) -> dict[str, Any]:
        function, returns = called.function, called.function._schema.returns
        return {
            "name": str(function),
            "args": self._value(called.args),
            "kwargs": {name: self._value(value) for name, value in called.kwargs.items()},
            "returns_many": len(returns) > 1 or any("List" in str(x.type) for x in returns),
            "is_random": torch.Tag.nondeterministic_seeded in function.tags,
            "autocast": called.autocast and short_name(called.autocast),
            "would_cast": _would_cast(called),
        }

    def _value(self, value: Any) -> Any:
        if type(value) is Slot:
            return self._encoded[id(value)]
        if isinstance(value, list):
            return list(map(self._value, value))
        if value is None or type(value) in (bool, int, str):
            return value
        if isinstance(value, float):
            return {"float": repr(float(value))}
        if isinstance(value, complex):
            return {"complex": repr(complex(value))}
        if isinstance(value, torch.device):
            return {"device": "host" if value.type == "cpu" else str(value)}
        if isinstance(value, _CONSTANTS):
            return {"constant": short_name(value)}
        raise TypeError


def _would_cast(called: Invocation) -> bool:
    """Whether autocast might change the operator if it were called with these very inputs.

    It had not in the original, where it had cast them already or had left them to a larger one.
    """
    if not called.autocast:
        return False
    key = "AutocastCUDA" if any(slot.device != "host" for slot in called.slots) else "AutocastCPU"
    dtypes = {dtype_name(slot.layout[1]) for slot in called.slots if slot.layout}
    is_wider = any("float" in name and name != short_name(called.autocast) for name in dtypes)
    return is_wider and torch._C._dispatch_has_kernel_for_dispatch_key(called.function.name(), key)
