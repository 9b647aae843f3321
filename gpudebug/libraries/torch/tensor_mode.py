"""Turns eager PyTorch operators, forward and backward, into calls for the tensor log."""

import cmath
import functools
import itertools
import sys
import traceback
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from gpudebug.analysis.tensors.nonfinite.calls import (
    Buffer,
    HostValues,
    MeasuredCall,
    Role,
    Tensor,
    Values,
)
from gpudebug.analysis.tensors.statistics import is_numeric
from gpudebug.capture.calls import _taps
from gpudebug.capture.calls.borrowed import OUT_OF_BOUNDS, Unreadable
from gpudebug.capture.interrupts import uninterrupted
from gpudebug.capture.muting import muted
from gpudebug.capture.session_writer import SessionWriter
from gpudebug.capture.tensors.borrowed_values import BorrowedValues
from gpudebug.capture.tensors.codes import TAINTED
from gpudebug.capture.tensors.kernels import DeviceArray
from gpudebug.capture.tensors.log import Held, TensorLog
from gpudebug.capture.tensors.pending import around
from gpudebug.errors import NonFiniteError
from gpudebug.libraries.torch.driver import TorchDriver
from gpudebug.libraries.torch.operator_sites import OperatorSites
from gpudebug.libraries.torch.operator_words import OperatorWords
from gpudebug.libraries.torch.operators import MASKING_NODES, describe
from gpudebug.store.tensors.dtypes import parse_dtype
from gpudebug.units import format_line

_PLAIN = (torch.Tensor, torch.nn.Parameter)


@functools.cache
def _numpy_dtype(dtype: Any) -> np.dtype[Any] | None:
    try:
        found = parse_dtype(str(dtype).removeprefix("torch."))
    except ValueError:
        return None
    return found if is_numeric(found) else None


class _Storage(Buffer):
    """Stands for a storage, and counts the writes to it."""

    __slots__ = ("counter", "writes")

    def __init__(self) -> None:
        super().__init__()
        self.writes = 0
        self.counter: int | None = None  # PyTorch's own, which tells of writes that we did not see


class TensorMode(TorchDispatchMode):  # type: ignore[misc]
    """A dispatch mode that hands each operator's inputs and outputs to the tensor log."""

    supports_higher_order_operators = True

    def __init__(self, session: SessionWriter, log: TensorLog, first_note: str) -> None:
        super().__init__()
        self._first_note = first_note
        self._session = session
        self._log: TensorLog | None = log
        self._sites = OperatorSites(session.sources)
        self._storages: dict[int, tuple[_Storage, weakref.ref[Any]]] = {}  # by id
        self._steps: Counter[object] = Counter()
        log.parts_of = self._parts
        self.seen = 0

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise `torch.compile` would fall back to eager mode."""
        return True

    def retire(self) -> None:
        self._log = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        __tracebackhide__ = True
        kwargs = kwargs or {}
        log = self._log if self._session.running else None
        begun = log and self._guarded(self._before, log, func, args, kwargs)
        result = func(*args, **kwargs)
        if begun:
            try:
                self._guarded(self._after, log, *begun, result)
            except NonFiniteError as error:
                raise error.with_traceback(None) from None
        return result

    @uninterrupted
    def _guarded(self, step: Callable[..., Any], *arguments: Any) -> Any:
        try:
            with muted():
                return step(*arguments)
        except NonFiniteError:
            raise
        except Exception:
            self.retire()
            with self._session.guard("Looking at PyTorch's tensors"):
                raise

    def _before(
        self, log: TensorLog, func: Any, args: Any, kwargs: dict[str, Any]
    ) -> tuple[MeasuredCall, list[Any]] | None:
        if not (operator := describe(func)):
            return None
        given = dict(zip(operator.arguments, args, strict=False)) | kwargs
        inputs, written, constants = [], [], []
        for name, argument in given.items():
            is_written = name in operator.written
            for item in _flattened(argument):
                if isinstance(item, torch.Tensor):
                    written += [item] if is_written else []
                    if name not in operator.unread and (
                        found := self._tensor(log, item, is_written)
                    ):
                        inputs.append(found)
                elif isinstance(item, float | complex) or (type(item) is int and name == "other"):
                    constants.append(item)
        op, formula = operator.name, None
        if node := torch._C._current_autograd_node():
            place, node_name = self._sites.backward(node), node.name().rpartition("::")[2]
            op = f"{node_name}.{op}"
            if MASKING_NODES.fullmatch(node_name):
                formula = (torch._C._current_graph_task_id(), node._sequence_nr())
        else:
            place = self._sites.forward()
        call = log.new_call(op, operator.role, place.filename, place.lineno)
        call.inputs, call.indexing = inputs, operator.indexing
        call.wording = words = OperatorWords(self._session.sources, place, op, len(inputs))
        for position, tensor in enumerate(inputs):
            tensor.position = position
        call.step, call.run = self._steps[place[:3], op], self._steps[place, op]
        self._steps.update([(place[:3], op), (place, op)])
        call.scopes = ("torch", "", place.code.co_qualname if place.code else "")
        if operator.role is Role.LOAD and (outer := _taps.enclosing()):
            call.around = around(*outer[2:])
        call.constants, call.module, call.formula = constants, place.module, formula
        call.private_from = operator.private_from
        if operator.role is Role.LOAD or not all(map(cmath.isfinite, constants)):
            call.spelled = words.spells_nonfinite
        if not self.seen:
            self._session.note("info", self._first_note)
        self.seen += 1
        if op == "ones_like" and log.counts[TAINTED] and _begins_backward():
            log.flush()
            loss = self._tensor(log, args[0], False)
            where = f"on {format_line(place.filename, place.lineno)}" if place.filename else ""
            log.reach_if_held([loss] if loss and loss.buffer.taints else [], where, "loss")
        log.before(call)
        return call, written

    def _after(self, log: TensorLog, call: MeasuredCall, written: list[Any], result: Any) -> None:
        for tensor in filter(_is_plain, written):
            storage = self._storage(tensor)
            storage.writes, storage.counter = storage.writes + 1, None
        results = [item for item in _flattened(result) if isinstance(item, torch.Tensor)]
        overwritten = set(map(id, written))
        for tensor in {id(each): each for each in (*results, *written)}.values():
            if found := self._tensor(log, tensor, id(tensor) in overwritten, is_output=True):
                call.outputs.append(found)
        log.after(call)

    def _tensor(
        self, log: TensorLog, tensor: Any, written: bool, is_output: bool = False
    ) -> Tensor | None:
        dtype = _numpy_dtype(tensor.dtype)
        if dtype is None or not _is_plain(tensor):
            if tensor.device.type != "meta":
                self._session.note(
                    "unseen",
                    "PyTorch tensors that are sparse, nested, quantised, of a subclass, or on "
                    "neither CPU nor CUDA have no statistics.",
                )
            return None
        storage = self._storage(tensor)
        if not (is_output or tensor.is_inference()):  # an output's count is not yet final
            storage.writes += storage.counter not in (None, tensor._version)
            storage.counter = tensor._version
        strides = tuple(stride * dtype.itemsize for stride in tensor.stride())
        array = DeviceArray(tensor.data_ptr(), dtype, tuple(tensor.shape), strides)
        try:
            values, note = self._values(log, tensor, array)
        except Unreadable as error:
            values, note = None, log.meter.unreadable(error)
        device = f"cuda:{tensor.device.index}" if tensor.is_cuda else "host"
        whole = array.nbytes >= tensor.untyped_storage().nbytes()
        version = (storage.writes, array)
        return Tensor(dtype, array.shape, device, storage, version, values, whole, written, note)

    def _values(self, log: TensorLog, tensor: Any, array: DeviceArray) -> tuple[Values | None, str]:
        storage = tensor.untyped_storage()
        if array.size and not storage.nbytes():
            return None, "not measured: its storage has been freed"
        if array.size and array.span[1] > storage.data_ptr() + storage.nbytes():
            raise Unreadable(OUT_OF_BOUNDS)
        borrowed = not storage.resizable()  # as from `from_numpy`, `frombuffer` and DLPack
        if not tensor.is_cuda:
            return (BorrowedValues if borrowed else HostValues)(_host_view(array)), ""
        try:
            return log.meter.on_device(TorchDriver, tensor.device.index, array, borrowed)
        except ImportError:
            self._session.note(
                "unseen", "PyTorch's CUDA tensors have no statistics: pip install cuda-bindings"
            )
            return None, "not measured: cuda-bindings is not installed"

    def _storage(self, tensor: Any) -> _Storage:
        real = tensor.untyped_storage()
        if (key := id(real)) not in self._storages:
            # A callback written in Python would swallow an interrupt that arrived in it.
            gone = functools.partial(self._storages.pop, key)
            self._storages.setdefault(key, (_Storage(), weakref.ref(real, gone)))
        return self._storages[key][0]

    def _parts(self, value: Any) -> list[tuple[str, Held]] | None:
        """The tensors in a variable that an operator has seen, named as the user would."""
        if issubclass(type(value), torch.nn.Module):
            module = torch.nn.Module  # not the user's own methods
            named = [*module.named_parameters(value), *module.named_buffers(value)]
            return [
                (f".{name}{step}", held) for name, x in named for step, held in self._parts(x) or ()
            ]
        if not issubclass(type(value), torch.Tensor):
            return None
        found = [("", value, "weight" if type(value) is torch.nn.Parameter else "")]
        if type(value) in _PLAIN and value.is_leaf and value.grad is not None:
            found.append((".grad", value.grad, "gradient"))
        return [
            (step, Held(tensor, role))
            for step, each, role in found
            if self._log and _is_plain(each) and id(each.untyped_storage()) in self._storages
            if (tensor := self._tensor(self._log, each, False))
        ]


def _begins_backward() -> bool:
    """Whether autograd is making the first gradient, that of the loss."""
    frames = itertools.islice(traceback.walk_stack(sys._getframe()), 12)
    return any(frame.f_code.co_name == "_make_grads" for frame, _ in frames)


def _flattened(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        for item in value:
            yield from _flattened(item)
    else:
        yield value


def _is_plain(tensor: Any) -> bool:
    return (
        type(tensor) in _PLAIN
        and (tensor.is_cpu or tensor.is_cuda)
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor._is_zerotensor() or torch._is_functional_tensor(tensor))
    )


def _host_view(array: DeviceArray) -> Any:
    """Not `Tensor.numpy()`, which forbids resizing the storage from then on."""
    if not array.size:
        return np.empty(array.shape, array.dtype)
    interface = {
        "version": 3,
        "data": (array.address, True),
        "typestr": f"|V{array.dtype.itemsize}",
        "shape": array.shape,
        "strides": array.strides,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface)).view(array.dtype)
