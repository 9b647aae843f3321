"""Copies batches, models and optimizers without running any code of the user's.

`copy.deepcopy` would run their `__deepcopy__`, fail on a tensor that has a history, and copy
whatever a model refers to, such as its trainer and the data set.
"""

import copy
import dataclasses
import functools
import random
import sys
from collections import OrderedDict, UserDict, defaultdict, deque
from collections.abc import Callable
from types import MethodType, SimpleNamespace
from typing import Any

import numpy as np
import psutil
import torch

from gpudebug.libraries.torch.objects import unwrapped
from gpudebug.store.filenames import is_user_file

MAX_ITEMS = 10_000  # a longer container is data, and is shared
MAX_DEPTH = 200
_ATOMS = frozenset({type(None), bool, int, float, str, torch.dtype, torch.device, torch.Size})
_RECORDS = (torch.optim.Optimizer, UserDict)
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)


class Copier:
    """Copies containers and plain objects, and shares the rest.

    `replace(value, path)` gives what stands for each instance of `leaves` in the copy. The path is
    the keys and attributes that lead to it. A value that occurs twice is copied once.
    """

    def __init__(self, replace: Callable[[Any, tuple[Any, ...]], Any], *leaves: type) -> None:
        self.copies: dict[int, Any] = {}  # by the id of the original
        self._replace, self._leaves = replace, leaves
        self._originals: list[Any] = []  # so that their ids stay theirs

    def __call__(self, value: Any, path: tuple[Any, ...] = ()) -> Any:
        if type(value) in _ATOMS or len(path) > MAX_DEPTH:
            return value
        if id(value) not in self.copies:
            self._originals.append(value)
            self.copies[id(value)] = self._copy(value, path)
        return self.copies[id(value)]

    def _copy(self, value: Any, path: tuple[Any, ...]) -> Any:
        kind: Any = type(value)
        if issubclass(kind, self._leaves):
            return self._replace(value, path)
        if issubclass(kind, dict | list | tuple | set | deque):
            return value if len(value) > MAX_ITEMS else self._container(value, path)
        if issubclass(kind, torch.nn.Module):
            if (inner := unwrapped(value)) is not value:
                return self(inner, path)
            if isinstance(value, torch.jit.ScriptModule):  # its state is on the C++ side
                return copy.deepcopy(value)
            made = self._with_attributes(value, object.__new__(kind), path)
            vars(made).pop("_compiled_call_impl", None)
            return made
        if kind is MethodType:
            return MethodType(value.__func__, self(value.__self__, path))
        if kind is functools.partial:
            return kind(self(value.func, path), *self(value.args, path), **self(value.keywords))
        if kind is torch.Generator:
            return value.clone_state()
        if kind is SimpleNamespace:
            return self._with_attributes(value, kind(), path)
        if kind in _GENERATORS:
            return copy.deepcopy(value)
        return (
            self._with_attributes(value, object.__new__(kind), path) if is_record(kind) else value
        )

    def _container(self, value: Any, path: tuple[Any, ...]) -> Any:
        kind: Any = type(value)
        if isinstance(value, tuple):
            items = [self(item, (*path, at)) for at, item in enumerate(value)]
            is_native = kind.__module__ == "torch.return_types"
            if all(a is b for a, b in zip(items, value, strict=True)):
                return value
            return kind(items) if is_native else tuple.__new__(kind, items)
        made = self.copies[id(value)] = kind.__new__(kind)
        if isinstance(value, dict):
            base: Any = OrderedDict if isinstance(value, OrderedDict) else dict
            for key, item in list(base.items(value)):
                base.__setitem__(made, self(key, path), self(item, (*path, key)))
            if isinstance(value, defaultdict):
                made.default_factory = value.default_factory
        elif isinstance(value, set):
            set.update(made, value)
        else:
            items = [self(item, (*path, at)) for at, item in enumerate(value)]
            if isinstance(value, deque):
                deque.__init__(made, items, value.maxlen)
            else:
                list.extend(made, items)
        return self._with_attributes(value, made, path) if hasattr(value, "__dict__") else made

    def _with_attributes(self, value: Any, made: Any, path: tuple[Any, ...]) -> Any:
        self.copies[id(value)] = made
        for name, item in list(vars(value).items()):
            is_content = name == "data" and isinstance(value, UserDict)
            vars(made)[name] = self(item, path if is_content else (*path, name))
        return made


@functools.lru_cache(maxsize=256)
def is_record(kind: Any) -> bool:
    """Whether an instance is no more than its attributes, and the user's own or a mere holder."""
    if kind.__new__ is not object.__new__ or hasattr(kind, "__del__"):
        return False
    if not kind.__dictoffset__ or any(vars(base).get("__slots__") for base in kind.__mro__):
        return False
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    is_users = is_user_file(file) if file else kind.__module__ == "__main__"
    return is_users or issubclass(kind, _RECORDS) or dataclasses.is_dataclass(kind)


def cloned(tensor: Any, path: object = ()) -> Any:
    """A leaf with the tensor's values, strides and need for a gradient."""
    if isinstance(tensor, torch.nn.parameter.UninitializedTensorMixin):
        return copy.deepcopy(tensor)
    if tensor._python_dispatch:  # its values are behind Python code, so it can only be shared
        return tensor
    made = tensor.detach().clone()
    if isinstance(tensor, torch.nn.Parameter):
        return torch.nn.Parameter(made, tensor.requires_grad)
    return made.requires_grad_() if tensor.requires_grad else made


def clones(tensors: list[Any]) -> list[Any]:
    """With one call, where PyTorch has that."""
    if tensors and hasattr(torch, "_foreach_clone"):
        return list(torch._foreach_clone(tensors))
    return [each.clone() for each in tensors]


def tensors_in(value: Any, depth: int = 4) -> list[Any]:
    """Those of a call's result, in order."""
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, dict):
        value = list(dict.values(value))
    elif not isinstance(value, list | tuple):
        if isinstance(value, torch.distributions.Distribution) or is_record(value.__class__):
            value = list(vars(value).values())
        else:
            return []
    return [each for item in value[:MAX_ITEMS] if depth for each in tensors_in(item, depth - 1)]


def has_room(nbytes: int, device: Any) -> bool:
    """Whether a copy of this size leaves as much again for the user's code."""
    if device.type == "cuda":
        idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return bool(2 * nbytes <= idle or 2 * nbytes <= idle + torch.cuda.mem_get_info(device)[0])
    return bool(2 * nbytes <= psutil.virtual_memory().available)
