"""Finds the models and optimizers that a run uses, and numbers their layers and parameters."""

import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from gpudebug.libraries.torch.naming import Names, variable_name
from gpudebug.libraries.torch.objects import (
    graph_leaves,
    instances,
    modules_among,
    optimized_by,
    optimizers_among,
    unwrapped,
    user_variables,
)
from gpudebug.libraries.torch.training.copying import clones, is_record
from gpudebug.libraries.torch.training.log import StepLog
from gpudebug.libraries.torch.training.measuring import is_plain, unseen

# Code that makes new modules on each step must not pay for a search of the heap each time.
FREE_SEARCHES = 16
SEARCH_INTERVAL_NS = 1_000_000_000
MAX_BUFFER_BYTES = 64 << 10  # a larger one is a mask or a table, which a step does not change


class Layer(NamedTuple):
    module: "weakref.ref[Any]"
    output: int  # the series


class Parameter(NamedTuple):
    tensor: "weakref.ref[Any]"
    gradient: int  # the series
    weight: int
    owner: range  # the series of the outputs of its module's layers, and last its own


class Models:
    """What is being trained. It keeps none of it alive."""

    def __init__(self, log: StepLog) -> None:
        self.names = Names()
        self.optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self.gpus: set[int] = set()
        self._log = log
        self._layers: dict[int, Layer] = {}  # by the id of the module
        self._parameters: dict[int, Parameter] = {}  # by the id of the tensor
        self._loose: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        # Each buffer's module and series, by the series of the module's output and its own name.
        self._buffers: dict[tuple[int, str], tuple[weakref.ref[Any], int]] = {}
        self._users_modules: list[weakref.ref[Any]] = []
        self._searches = self._search_due_ns = 0

    @property
    def has_layers(self) -> bool:
        return bool(self._layers)

    @property
    def has_buffers(self) -> bool:
        return bool(self._buffers)

    @property
    def parameter_count(self) -> int:
        return len(self._parameters)

    def name_of(self, series: int) -> str:
        return self._log.names[series]

    def layer(self, module: Any) -> int | None:
        found = self._layers.get(id(module))
        return found.output if found and found.module() is module else None

    def parameter(self, tensor: Any) -> Parameter | None:
        found = self._parameters.get(id(tensor))
        return found if found and found.tensor() is tensor else None

    def parameters(self) -> list[tuple[Parameter, Any]]:
        pairs = ((each, each.tensor()) for each in self._parameters.values())
        return [pair for pair in pairs if pair[1] is not None]

    def parameters_of(self, optimizer: Any) -> list[tuple[Parameter, Any]]:
        tensors = optimized_by(optimizer)
        found = list(map(self.parameter, tensors))
        if None in found or optimizer not in self.optimizers:
            self._add_optimizer(optimizer)
            self._search([t for t, known in zip(tensors, found, strict=True) if not known])
            found = list(map(self.parameter, tensors))
        return [(known, tensor) for known, tensor in zip(found, tensors, strict=True) if known]

    def gradients_of_others(self, optimizer: Any) -> list[int]:
        """The series of the parameters that only other optimizers update."""
        if optimizer is None:
            return []
        own = set(map(id, optimized_by(optimizer)))
        held = (tensor for each in self.optimizers for tensor in optimized_by(each))
        return [known.gradient for t in held if id(t) not in own and (known := self.parameter(t))]

    def meet(self, module: Any) -> bool:
        """Takes note of an outermost call's module. Returns whether it is part of a model."""
        module = unwrapped(module)
        if self.layer(module) is not None:
            return True
        if not (tensors := list(module.parameters())):
            return False
        self.names.add_model(module)
        self._search(tensors)
        return True

    def meet_graph(self, roots: Iterable[Any]) -> bool:
        """Finds what a loss depends on, even if no module was seen to be called.

        Returns whether an optimizer holds any of the parameters.
        """
        leaves = graph_leaves(roots)
        unknown = [leaf for leaf in leaves if not self.parameter(leaf)]
        # An optimizer may have been made since the model's first call.
        if unknown or not self.optimizers:
            self._search(leaves)
        for number, leaf in enumerate(unknown):
            is_weight = isinstance(leaf, torch.nn.Parameter) or len(unknown) == len(leaves)
            if is_weight and not self.parameter(leaf):
                self._loose[variable_name(leaf) or f"tensor {number}"] = leaf
        if unknown:
            self._number()
        return bool(self.optimizers)

    def statistics(self) -> list[tuple[int, Any]]:
        """The series and the tensor of each buffer that a forward pass may change."""
        return [(series, buffer) for series, _, _, buffer in self._changing_buffers()]

    def _changing_buffers(self) -> Iterator[tuple[int, Any, str, Any]]:
        for (_, key), (reference, series) in self._buffers.items():
            module = reference()
            if module is None or not module.training or key not in module._buffers:
                continue
            buffer = module._buffers[key]
            is_dense = buffer is not None and is_plain(buffer) and buffer.layout is torch.strided
            if is_dense and buffer.nbytes <= MAX_BUFFER_BYTES:
                yield series, module, key, buffer

    @unseen
    def copy_buffers(self) -> dict[tuple[int, str, int], Any]:
        """By the id of the module, the name and the series."""
        found = {
            (id(m), key, series): buffer for series, m, key, buffer in self._changing_buffers()
        }
        return dict(zip(found, clones(list(found.values())), strict=True))

    @unseen
    def restore_buffers(self, copies: dict[tuple[int, str, int], Any]) -> None:
        for series, module, key, buffer in self._changing_buffers():
            copy = copies.get((id(module), key, series))
            if copy is not None and copy.shape == buffer.shape:
                buffer.copy_(copy)

    def copy_numbers(self) -> dict[int, dict[str, Any]]:
        """The plain numbers, such as counters, in the modules that the user wrote, by their ids."""
        return {
            id(module): {k: v for k, v in vars(module).items() if type(v) in (int, float, bool)}
            for module in (each() for each in self._users_modules)
            if module is not None
        }

    def _add_optimizer(self, optimizer: Any) -> None:
        self.optimizers.add(optimizer)
        self.names.add_optimizer(optimizer)

    def _search(self, tensors: list[Any]) -> None:
        """Adds the whole models and the optimizers that hold these tensors."""
        now_ns = self._log.session.now_ns()
        if self._searches >= FREE_SEARCHES and now_ns < self._search_due_ns:
            return
        self._searches, self._search_due_ns = self._searches + 1, now_ns + SEARCH_INTERVAL_NS
        if tensors and not self._add_owners(tensors, _nearby()):
            self._add_owners(tensors, instances(torch.nn.Module, torch.optim.Optimizer))
        self._number()

    def _add_owners(self, tensors: list[Any], candidates: list[Any]) -> bool:
        """Returns whether it found an optimizer, and a model for all that it updates."""
        modules = modules_among(candidates)
        wanted, in_models, updated = set(map(id, tensors)), set(), set()
        inner = {id(child) for module in modules for child in module._modules.values()}
        layers = {id(module): module for _, module in self.names.modules()}
        outermost = set(layers) - {id(x) for each in layers.values() for x in each.children()}
        known = {id(each) for module in layers.values() for each in module._parameters.values()}
        for model in (module for module in modules if id(module) not in inner):
            if not wanted.isdisjoint(held := set(map(id, torch.nn.Module.parameters(model)))):
                # A second view of a known model, such as a slice of it, would only blur the names.
                if not held <= known or not outermost.isdisjoint(map(id, model.modules())):
                    self.names.add_model(model)
                in_models |= held
        for optimizer in optimizers_among(candidates):
            if not (wanted | in_models).isdisjoint(held := set(map(id, optimized_by(optimizer)))):
                self._add_optimizer(optimizer)
                updated |= held
        return bool(updated) and updated <= in_models

    def _number(self) -> None:
        """Gives each a series. A name changes once a second model would share it."""
        series, layers, parameters = self._log.series, {}, {}
        owners: dict[int, range] = {}
        firsts: dict[int, int] = {}
        modules, buffers = self.names.modules(), {}
        for name, module in _children_first(modules):
            output = series(name, "output", module, self.layer(module))
            layers[id(module)] = Layer(weakref.ref(module), output)
            first = min([output, *(firsts.get(id(x), output) for x in module._modules.values())])
            firsts[id(module)] = first
            for tensor in module._parameters.values():
                owners.setdefault(id(tensor), range(first, output + 1))  # a tied one's first use
            for key, _ in module._buffers.items():
                was = self._buffers.get((output, key))
                number = series(f"{name}.{key}", "buffer", module, was and was[1])
                buffers[output, key] = weakref.ref(module), number
        for name, tensor in [*self.names.parameters(), *self._loose.items()]:
            if id(tensor) not in parameters:
                old = self.parameter(tensor)
                parameters[id(tensor)] = Parameter(
                    weakref.ref(tensor),
                    series(name, "gradient", tensor, old and old.gradient),
                    series(name, "weight", tensor, old and old.weight),
                    owners.get(id(tensor), range(0)),
                )
                self.gpus |= {tensor.device.index} if tensor.is_cuda else set()
        self._layers, self._parameters, self._buffers = layers, parameters, buffers
        self._users_modules = [weakref.ref(m) for _, m in modules if is_record(m.__class__)]


def _children_first(modules: list[tuple[str, Any]]) -> list[tuple[str, Any]]:
    """In the order in which they give their outputs, if they are called as they are listed."""
    done: list[tuple[str, Any]] = []
    parents: list[tuple[str, Any]] = []
    for name, module in modules:
        while parents and not any(child is module for child in parents[-1][1]._modules.values()):
            done.append(parents.pop())
        parents.append((name, module))
    return done + parents[::-1]


def _nearby() -> list[Any]:
    """The user's variables, and what their own objects hold, such as `self.optimizer`."""
    values = [value for _, value in user_variables()]
    return values + [each for x in values if is_record(type(x)) for each in vars(x).values()]  # type: ignore[arg-type]
