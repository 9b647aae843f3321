"""Tells which batch of a DataLoader a NaN or inf came in with."""

import functools
import sys
import traceback
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils.data.dataloader import _BaseDataLoaderIter

from gpudebug.analysis.tensors.nonfinite.calls import MeasuredCall, Role, Wording
from gpudebug.analysis.tensors.nonfinite.origins import Cause, Origin
from gpudebug.capture.tensors.log import TensorLog
from gpudebug.libraries.torch import recipes
from gpudebug.libraries.torch.operator_sites import OperatorSite
from gpudebug.libraries.torch.storages import Storages, is_plain

NEXT = _BaseDataLoaderIter.__next__.__code__
_DEPTH = 4


def is_fetching() -> bool:
    return any(frame.f_code is NEXT for frame, _ in traceback.walk_stack(sys._getframe(1)))


class Batches:
    """Looks at a batch as its loader hands it over, since workers send theirs in any order."""

    def __init__(self, log: TensorLog, storages: Storages) -> None:
        self._log, self._storages = log, storages
        self._passes: dict[int, tuple[weakref.ref[Any] | None, int]] = {}  # by the sampler's id

    def hand_over(self, iterator: Any, batch: Any, site: OperatorSite) -> None:
        number, has_workers = iterator._num_yielded - 1, iterator._num_workers > 0
        passes = self._count_pass(iterator._index_sampler, number)
        parts = [
            (path, found)
            for path, tensor in _tensors(batch, "batch", _DEPTH)
            if is_plain(tensor)
            and tensor.is_cpu
            and (tensor.is_floating_point() or tensor.is_complex())
            if (found := self._storages.tensor(tensor))
        ]
        self._log.meter.read_host([tensor for _, tensor in parts])
        for path, tensor in parts:
            taints = tensor.buffer.taints
            is_made_here = any(taint.origin.cause is not Cause.INPUT for taint in taints.values())
            if tensor.is_nonfinite and not is_made_here and (tensor.whole or not taints):
                taints.clear()
                call = self._log.new_call("DataLoader", Role.LOAD, site.filename, site.lineno)
                call.outputs, call.scopes = [tensor], ("torch", "", "")
                call.wording = functools.partial(Wording, target=path)
                call.explain = functools.partial(_explain, number, passes, has_workers)
                self._log.after(call)

    def _count_pass(self, sampler: Any, number: int) -> int:
        """How many passes over its loader have begun. A loader has a sampler of its own."""
        known, passes = self._passes.get(id(sampler), (None, 0))
        passes = (passes if known and known() is sampler else 0) + (number == 0)
        if number == 0 and type(sampler).__weakrefoffset__:
            forget = functools.partial(self._passes.pop, id(sampler))
            self._passes[id(sampler)] = weakref.ref(sampler, forget), passes
        return passes


def _explain(
    number: int, passes: int, has_workers: bool, call: MeasuredCall, origins: list[Origin]
) -> None:
    for origin in origins:
        batch = f"batch {number:,}" + f", in epoch {passes - 1:,}," * (passes > 1)
        origin.expression, origin.reason = "the DataLoader", batch
        if origin.cause is Cause.ASKED:  # -inf alone, which is told without a reason
            origin.expression = f"{batch} of the DataLoader"
        remark = f"Batches {'and epochs ' * (passes > 1)}count from 0."
        if has_workers:
            remark += (
                " A worker process prepared it, and workers are not checked. To look inside the "
                "dataset and its transforms, run it again with `num_workers=0`."
            )
        origin.remarks += (remark,)
    recipes.write(call, None, [], [], None)


def _tensors(value: Any, path: str, depth: int) -> Iterator[tuple[str, Any]]:
    """It runs no code of the user's, so a mapping of another kind is read by its attributes."""
    if issubclass(type(value), torch.Tensor):
        yield path, value
        return
    items: Any = ()
    if issubclass(type(value), dict):
        items = ((f"[{key!r}]", x) for key, x in dict.items(value) if type(key) in (str, int))
    elif issubclass(type(value), list | tuple):
        kind: Any = list if issubclass(type(value), list) else tuple
        items = ((f"[{n}]", x) for n, x in enumerate(kind.__iter__(value)))
    elif type(value).__dictoffset__:
        attributes = object.__getattribute__(value, "__dict__")
        is_wrapper = issubclass(type(value), Mapping)
        items = (("" if is_wrapper else f".{name}", x) for name, x in attributes.items())
    for step, item in items if depth else ():
        yield from _tensors(item, path + step, depth - 1)
