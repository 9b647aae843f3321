"""Finds PyTorch's modules, optimizers and tensors in the running process."""

import gc
import inspect
import itertools
import sys
from collections.abc import Iterable
from typing import Any

import torch

from gpudebug.store.filenames import is_user_file

PLAIN = (torch.Tensor, torch.nn.Parameter)


def unwrapped(model: Any) -> Any:
    """The user's model inside `torch.compile`, DataParallel and DistributedDataParallel."""
    parallel = (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)
    while True:
        key = "module" if isinstance(model, parallel) else "_orig_mod"
        if key not in model._modules:  # which under TorchScript is no dictionary
            return model
        model = model._modules[key]


def optimized_by(optimizer: Any) -> list[Any]:
    return [tensor for group in optimizer.param_groups for tensor in group["params"]]


def modules_among(values: Iterable[Any]) -> list[Any]:
    return _of_kind(values, torch.nn.Module, "_modules")


def optimizers_among(values: Iterable[Any]) -> list[Any]:
    return _of_kind(values, torch.optim.Optimizer, "param_groups")


def _of_kind(values: Iterable[Any], kind: type, attribute: str) -> list[Any]:
    """One without the attribute is still being made."""
    return [each for each in values if issubclass(type(each), kind) and attribute in vars(each)]


def user_variables() -> list[tuple[str, Any]]:
    """Those of the user's running code, outermost first."""
    found: list[tuple[str, Any]] = []
    frame = sys._getframe().f_back
    while frame:
        if is_user_file(frame.f_code.co_filename):
            own = frame.f_locals
            found[:0] = [*list(frame.f_globals.items()), *list(own.items())]
            # Before Python 3.13 the frame keeps this copy, and with it what the variables hold now.
            is_copy = type(own) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED
            if is_copy and sys.getrefcount(own) <= 3:  # so nobody else has asked for it
                own.clear()
        frame = frame.f_back
    return found


def subclasses(*bases: type) -> list[type]:
    """These classes, and all that derive from them."""
    found = list(bases)
    for kind in found:
        found += type.__subclasses__(kind)
    return found


def instances(*bases: type) -> list[Any]:
    """Searches the whole heap."""
    kinds, everything = set(map(id, subclasses(*bases))), gc.get_objects()
    is_wanted = map(kinds.__contains__, map(id, map(type, everything)))
    return list(itertools.compress(everything, is_wanted))


def graph_leaves(roots: Iterable[Any]) -> list[Any]:
    """The tensors whose `grad` a backward pass from these would write."""
    pending = [root.grad_fn for root in roots if isinstance(root, torch.Tensor)]
    seen = {}  # holding the nodes keeps their ids apart
    while pending:
        if (node := pending.pop()) is not None and id(node) not in seen:
            seen[id(node)] = node
            pending += [following for following, _ in node.next_functions]
    return [node.variable for node in seen.values() if type(node).__name__ == "AccumulateGrad"]


def extent(tensor: Any) -> int:
    """The elements from its first to its last. A transposed tensor has no gaps among them."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return int(1 + sum((length - 1) * stride for length, stride in steps))
