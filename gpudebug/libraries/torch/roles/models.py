"""Finds the process's models and optimizers, and names their modules. It keeps none alive."""

import functools
import itertools
import sys
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from gpudebug.libraries.torch.objects import (
    instances,
    modules_among,
    optimizers_among,
    subclasses,
    unwrapped,
    user_variables,
)

_KINDS = (torch.nn.Module, torch.optim.Optimizer)


@dataclass(eq=False)
class Model:
    """An outermost module. It lasts as long as any of its modules with tensors."""

    title: str
    layers: list[tuple[str, "weakref.ref[Any]"]] = field(default_factory=list)

    def tensors(self, kind: str = "_parameters") -> list[tuple[str, Any]]:
        """Each with its module's name. A tied one comes once for each of them."""
        return [
            (name, tensor)
            for name, reference in self.layers
            if (module := reference()) is not None
            for tensor in module.__dict__[kind].values()
            if tensor is not None
        ]


class Models:
    """A module keeps the first name that it gets, since stacks have that name in them."""

    def __init__(self) -> None:
        self.names: dict[int, str] = {}  # by id; "" for a module that belongs to no model
        self.models: dict[str, Model] = {}  # by title
        self.optimizers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._by_hooks: dict[int, str] = {}  # the names, by the id of each one's `_forward_hooks`
        self._forgetters: dict[int, tuple[Any, Any]] = {}

    def name_if_plain(self, module: Any) -> str | None:
        """Of an unknown module that brings no new parameters, such as a loss or a wrapper."""
        if vars(module).get("_is_replica"):  # of DataParallel; it shares its original's attributes
            return self._name(module, self._by_hooks.get(id(module._forward_hooks), ""))
        if any(each._parameters for each in self._unnamed(module)):
            return None
        return self._name(module, self.names.get(id(unwrapped(module)), ""))

    def search(
        self, namespace: dict[str, Any], called: Any = None, heap: bool = True
    ) -> list[Model]:
        """Names what is new, and returns the models that have grown."""
        variables = [*user_variables(), *list(namespace.items())]
        found = [called, *(value for _, value in variables), *(_HEAP.search() if heap else ())]
        for each in optimizers_among(found):
            self.optimizers[id(each)] = each
        titles: dict[int, str] = {}
        for name, value in variables:
            if modules_among([value]) and _is_title(name):
                titles.setdefault(id(unwrapped(value)), name)
        modules = {id(x): x for x in map(unwrapped, modules_among(found))}
        inner = {id(child) for module in modules.values() for child in module._modules.values()}
        # The compiler's own graphs hold the user's parameters too.
        roots = [
            (module, list(_walk(module)))
            for key, module in modules.items()
            if key not in inner and (key in titles or not isinstance(module, torch.fx.GraphModule))
        ]
        self.models = {
            t: m for t, m in self.models.items() if any(r() is not None for _, r in m.layers)
        }
        # The largest first, or a slice of a model would name its layers.
        roots.sort(key=lambda root: (-len(root[1]), id(root[0]) not in titles))
        grown = [self._add(root, walk, titles.get(id(root))) for root, walk in roots]
        if called is not None and id(called) not in self.names:
            self._name(called, self.names.get(id(unwrapped(called)), ""))
        return [model for model in grown if model]

    def _add(self, root: Any, walk: list[tuple[str, Any]], title: str | None) -> Model | None:
        new = [(path, module) for path, module in walk if not self.names.get(id(module))]
        if not any(_has_tensors(module) for _, module in new):
            return None
        if not (prefix := self.names.get(id(root))):
            title = title or type(root).__name__.replace(".", "_")
            numbered = (f"{title}#{number}" for number in itertools.count(2))
            prefix = next(x for x in itertools.chain([title], numbered) if x not in self.models)
        model = self.models.setdefault(title := prefix.partition(".")[0], Model(title))
        for path, module in new:
            name = self._name(module, f"{prefix}{path}".replace("\n", " "))
            self._by_hooks[id(vars(module).get("_forward_hooks"))] = name
            if module is root or module._parameters or module._buffers:
                model.layers.append((name, weakref.ref(module)))
        return model

    def _name(self, module: Any, name: str) -> str:
        key = id(module)
        # A callback written in Python would swallow an interrupt that arrived in it.
        first, second = (
            weakref.ref(module, functools.partial(known.pop, key))
            for known in (self.names, self._forgetters)
        )
        self.names[key], self._forgetters[key] = name, (first, second)
        return name

    def _unnamed(self, module: Any) -> Iterator[Any]:
        return (each for _, each in _walk(module) if not self.names.get(id(each)))


class _Heap:
    """Searches only if a module or an optimizer may have been made since the last time.

    Each instance holds a reference to its class, so the classes' counts tell.
    """

    def __init__(self) -> None:
        self._counts: list[int] = []
        self._found: list[weakref.ref[Any]] = []

    def search(self) -> list[Any]:
        counts = list(map(sys.getrefcount, subclasses(*_KINDS)))
        found = [each() for each in self._found]
        if counts != self._counts or any(each is None for each in found):
            found = instances(*_KINDS)
            self._counts, self._found = counts, list(map(weakref.ref, found))
        return found


_HEAP = _Heap()


def _walk(root: Any) -> Iterator[tuple[str, Any]]:
    """As `named_modules()`, with a dot before each name, and without running the user's code."""
    seen, pending = {}, [("", root)]
    while pending:
        path, module = pending.pop()
        if id(module) not in seen and modules_among([module]):
            seen[id(module)] = module
            yield path, module
            children = reversed(list(module._modules.items()))
            pending += [(path if k == "_orig_mod" else f"{path}.{k}", x) for k, x in children]


def _has_tensors(module: Any) -> bool:
    held = (*module._parameters.values(), *module._buffers.values())
    return any(each is not None and type(each).__name__ != "FakeTensor" for each in held)


def _is_title(variable: Any) -> bool:
    return (
        isinstance(variable, str)
        and variable.isidentifier()
        and variable[0] != "_"
        and variable != "self"
    )
