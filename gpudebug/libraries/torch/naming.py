"""Names PyTorch's modules and tensors as their user does, such as `h.3.mlp.weight.grad`."""

import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from gpudebug.libraries.torch.objects import (
    PLAIN,
    extent,
    instances,
    modules_among,
    unwrapped,
    user_variables,
)

GRAD = "grad"


class TensorName(NamedTuple):
    """A parameter, a buffer or a variable, or the gradient or optimizer state of one."""

    owner: str  # as in `named_parameters()` or `named_buffers()`
    part: str = ""  # GRAD, or a key of the optimizer's state
    optimizer: str = ""  # the class of the optimizer that holds `part`

    def __str__(self) -> str:
        if self.optimizer:
            return f"{self.optimizer}'s `{self.part}` of `{self.owner}`"
        return f"`{self.owner}.{self.part}`" if self.part else f"`{self.owner}`"


class Names:
    """The names within the models and optimizers that it is told of. It keeps none of them alive.

    A name starts with its model's only where two models would otherwise share it. Each look-up
    walks the models, so it is meant for a finding and not for every operator.
    """

    def __init__(self) -> None:
        self._models: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._optimizers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def add_model(self, model: Any) -> None:
        model = unwrapped(model)
        self._models[id(model)] = model

    def add_optimizer(self, optimizer: Any) -> None:
        self._optimizers[id(optimizer)] = optimizer

    def find_owners(self) -> None:
        """Searches the heap for the models that hold the optimizers' parameters or known models.

        It finds those that were never called as a whole, or only inside `torch.compile`.
        """
        known = {id(each) for model in self._models.values() for each in model.parameters()}
        known |= {id(each) for _, each in self._optimized()}
        for model in _outermost(modules_among(instances(torch.nn.Module))):
            if any(id(each) in known for each in model.parameters()):
                self.add_model(model)

    def modules(self) -> list[tuple[str, Any]]:
        """Each module with its name. A model itself has that of its variable or its class."""
        return self._named("named_modules")

    def parameters(self) -> list[tuple[str, Any]]:
        """Each parameter with its name, those that only an optimizer holds included."""
        named = self._named("named_parameters")
        seen = {id(parameter) for _, parameter in named}
        for position, parameter in self._optimized():
            if id(parameter) not in seen:
                seen.add(id(parameter))
                named.append((variable_name(parameter) or position, parameter))
        return named

    def of_tensor(self, tensor: Any) -> TensorName | None:
        """The name of the tensor, or of the one that it is a view of."""
        return self.of_tensors([tensor])[0]

    def of_tensors(self, tensors: list[Any]) -> list[TensorName | None]:
        return [found and found[0] for found in self.holders(list(map(_span, tensors)))]

    def holders(self, spans: "list[Span | None]") -> list[tuple[TensorName, Any] | None]:
        """For each stretch of memory, the tensor that it lies in, with its name."""
        known = [(name, each, span) for name, each in self._tensors() if (span := _span(each))]
        return [
            next(((name, each) for name, each, whole in known if span and whole.holds(span)), None)
            for span in spans
        ]

    def states(self, state: Any) -> list[tuple[TensorName, Any]] | None:
        """What is in this `state` of an optimizer, or None if it is not that of a known one."""
        for optimizer in self._optimizers.values():
            if optimizer.state is state:
                named = self.parameters()
                return [pair for name, each in named for pair in _states(optimizer, name, each)]
        return None

    def _tensors(self) -> Iterator[tuple[TensorName, Any]]:
        for name, parameter in self.parameters():
            yield TensorName(name), parameter
            if parameter.is_leaf:
                yield TensorName(name, GRAD), parameter.grad
            for optimizer in self._optimizers.values():
                yield from _states(optimizer, name, parameter)
        for name, buffer in self._named("named_buffers"):
            yield TensorName(name), buffer

    def _named(self, method: str) -> list[tuple[str, Any]]:
        models = _outermost(list(self._models.values()))
        listings = [dict(getattr(model, method)()) for model in models]
        named = []
        for model, title, own in zip(models, _titles(models), listings, strict=True):
            others = {
                name
                for other in models
                if other is not model
                for name, _ in other.named_parameters()
            }
            is_ambiguous = any(name in others for name, _ in model.named_parameters())
            prefix = f"{title}." if is_ambiguous else ""
            named += [(prefix + name if name else title, each) for name, each in own.items()]
        return named

    def _optimized(self) -> Iterator[tuple[str, Any]]:
        for optimizer in self._optimizers.values():
            for number, group in enumerate(optimizer.param_groups):
                for index, parameter in enumerate(group["params"]):
                    yield f"param_groups[{number}]['params'][{index}]", parameter


def short_name(constant: Any) -> str:
    """Of a dtype, a layout or a memory format: "float32" for `torch.float32`."""
    return str(constant).removeprefix("torch.")


def variable_name(value: Any) -> str:
    """The name of a variable that holds it in the user's running code, outermost first."""
    names = (name for name, each in user_variables() if each is value)
    return next((name for name in names if name != "self" and not name.startswith("_")), "")


def _states(optimizer: Any, name: str, parameter: Any) -> Iterator[tuple[TensorName, Any]]:
    state = optimizer.state.get(parameter)
    for key, value in state.items() if isinstance(state, dict) else ():
        yield TensorName(name, str(key), type(optimizer).__name__), value


def _outermost(modules: list[Any]) -> list[Any]:
    inner = {id(each) for module in modules for each in module.modules() if each is not module}
    return [module for module in modules if id(module) not in inner]


def _titles(models: list[Any]) -> list[str]:
    """A distinct name for each model."""
    titles: list[str] = []
    for model in models:
        title = variable_name(model) or type(model).__name__
        titles.append(f"{title}#{len(titles) + 1}" if title in titles else title)
    return titles


class Span(NamedTuple):
    """The memory that a tensor reaches. Several parameters may lie in one storage."""

    device: str
    start: int
    end: int

    def holds(self, other: "Span") -> bool:
        return self.device == other.device and self.start <= other.start and other.end <= self.end


def _span(tensor: Any) -> Span | None:
    if type(tensor) not in PLAIN or tensor.is_nested:
        return None
    if tensor.layout is not torch.strided or not (tensor.numel() and torch._C._has_storage(tensor)):
        return None
    start = tensor.data_ptr()
    end = start + extent(tensor) * tensor.itemsize
    return Span(str(tensor.device), start, end) if start else None
