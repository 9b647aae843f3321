"""Finds what the user's code calls a tensor, or one element of it."""

import itertools
import re
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from gpudebug.capture.tensors.user_frames import user_frames
from gpudebug.heap import inert

MAX_ITEMS = 64  # of one container


def has_own_values(tensor: Any) -> bool:
    """Whether it is dense, and reading it runs nobody's Python code."""
    return bool(
        issubclass(type(tensor), torch.Tensor)
        and type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_meta)
        and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)
        and not torch._is_functional_tensor(tensor)
    )


class Variables:
    """The tensors in the user's running code. Those that `expression` mentions come first."""

    def __init__(self, expression: str) -> None:
        frames = list(user_frames(sys._getframe()))
        named = [pair for frame in frames for pair in inert.frame_variables(frame)]
        named += list(frames[0].f_globals.items()) if frames else []
        words = set(re.findall(r"\w+", expression))
        found = [
            (path, tensor)
            for name, value in named
            if isinstance(name, str) and (name in words or not name.startswith("_"))
            for path, tensor in [(name, value), *_parts(name, value)]
            if has_own_values(tensor)
        ]
        self._tensors = sorted(found, key=lambda each: not words >= {*re.findall(r"\w+", each[0])})

    def name_of(self, tensor: Any) -> str:
        return next((name for name, each in self._tensors if each is tensor), "")

    def locate(self, tensor: Any, position: list[int]) -> tuple[str, list[int]]:
        """An operator often gets a view. The answer is in terms of the variable beneath that."""
        is_element = len(position) == tensor.dim()
        steps = zip(position, tensor.stride(), strict=False)
        offset = tensor.storage_offset() + sum(at * stride for at, stride in steps)
        for name, each in self._tensors:
            if each is tensor:
                return name, position
            is_alias = each.dtype == tensor.dtype and torch._C._is_alias_of(each, tensor)
            if is_element and is_alias and (found := _position_in(each, offset)) is not None:
                return name, found
        return "", position


def _parts(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """As in `batch['labels']`, `batch[1]` and `self.positions`."""
    kind = type(value)
    parts: Iterator[tuple[str, Any]] = iter(())
    if issubclass(kind, dict):
        parts = ((f"{name}[{inert.literal(key)}]", each) for key, each in dict.items(value))
    elif kind in (list, tuple):
        parts = ((f"{name}[{at}]", each) for at, each in enumerate(value))
    elif issubclass(kind, torch.nn.Module):
        own = inert.attributes(value)
        held = {**own.get("_parameters", {}), **own.get("_buffers", {}), **own}
        parts = ((f"{name}.{key}", each) for key, each in held.items())
    return itertools.islice(parts, MAX_ITEMS)


def _position_in(tensor: Any, offset: int) -> list[int] | None:
    rest, position = offset - tensor.storage_offset(), [0] * tensor.dim()
    if rest < 0 or not tensor.numel():
        return None
    for axis in np.argsort(tensor.stride())[::-1].tolist():
        if stride := tensor.stride(axis):
            position[axis] = min(rest // stride, tensor.shape[axis] - 1)
            rest -= position[axis] * stride
    return None if rest else position
