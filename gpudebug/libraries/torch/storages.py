"""Follows PyTorch's storages without keeping them alive, and reads the tensors in them."""

import functools
import weakref
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from gpudebug.analysis.tensors import _statistics
from gpudebug.analysis.tensors.nonfinite.calls import Buffer, HostValues, Tensor, Values
from gpudebug.analysis.tensors.statistics import KINDS, is_numeric
from gpudebug.capture.calls.borrowed import OUT_OF_BOUNDS, Unreadable
from gpudebug.capture.session_writer import SessionWriter
from gpudebug.capture.tensors.borrowed_values import MAX_HOST_COPY_BYTES, BorrowedValues
from gpudebug.capture.tensors.kernels import DeviceArray
from gpudebug.capture.tensors.log import TensorLog
from gpudebug.libraries.torch._operators import Watch, is_mapped
from gpudebug.libraries.torch.driver import TorchDriver
from gpudebug.libraries.torch.naming import short_name
from gpudebug.libraries.torch.objects import PLAIN
from gpudebug.store.tensors.dtypes import parse_dtype

Layout = tuple[int, np.dtype[Any], tuple[int, ...], tuple[int, ...]]  # strides count items
# Python has one weak reference without a callback to a storage, so its id stands for the storage.
InMemory = tuple["weakref.ref[Any]", Layout]


@functools.cache
def numpy_dtype(dtype: Any) -> np.dtype[Any] | None:
    try:
        found = parse_dtype(short_name(dtype))
    except ValueError:
        return None
    if dtype is torch.bfloat16:  # only now, as the user's code can see that NumPy has learnt of it
        _USUAL_DTYPES[dtype] = found
    return found if is_numeric(found) else None


# Those that a row of fixed size can name.
_USUAL_DTYPES = {
    dtype: numpy_dtype(dtype)
    for dtype in (
        *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
        *(torch.float16, torch.float32, torch.float64),
        *(torch.complex64, torch.complex128),
    )
}
_MEASURE_BFLOAT16 = (_statistics.measure, KINDS.index("bfloat16"), b"")


class Storage(Buffer):
    """Stands for a storage that the log has met."""

    __slots__ = ("forget", "real", "why_zero")

    def __init__(self, real: Any, forget: Callable[[Any], object]) -> None:
        super().__init__()
        self.real, self.forget = weakref.ref(real), weakref.ref(real, forget)
        self.why_zero: Callable[[], str] | None = None  # see zeros.py


class Storages:
    """Gives tensors in the form that the log takes."""

    def __init__(self, session: SessionWriter, log: TensorLog) -> None:
        self._session, self._meter = session, log.meter
        self._known: dict[int, Storage] = {}  # by id
        origin_ns = session.recorder.origin_ns
        tensors = (*PLAIN, _USUAL_DTYPES, _MEASURE_BFLOAT16)
        self.watch = Watch(*tensors, self._known, MAX_HOST_COPY_BYTES, log.counts, origin_ns)

    def has_seen(self, tensor: Any) -> bool:
        return is_plain(tensor) and id(tensor.untyped_storage()) in self._known

    def note_write(self, tensor: Any) -> None:
        if is_plain(tensor):
            self.watch.note_write(tensor.untyped_storage())

    def tensor(self, tensor: Any, written: bool = False, is_output: bool = False) -> Tensor | None:
        if not (layout := layout_of(tensor)):
            if tensor.device.type != "meta":
                self._session.note(
                    "unseen",
                    "PyTorch tensors that are sparse, nested, quantised, of a subclass, or on "
                    "neither CPU nor CUDA have no statistics.",
                )
            return None
        is_counted = not (is_output or tensor.is_inference())  # an output's count is not yet final
        counter = tensor._version if is_counted else -1
        return self.at(tensor.untyped_storage(), layout, written, counter)

    def at(self, real: Any, layout: Layout, written: bool = False, counter: int = -1) -> Tensor:
        array = device_array(layout)
        try:
            values, note = self._values(real, array)
        except Unreadable as error:
            values, note = None, self._meter.unreadable(error)
        device = "host" if real.device.type == "cpu" else str(real.device)
        version, whole = (self.watch.stamp(real, counter), layout), array.nbytes >= real.nbytes()
        storage = self._known.get(id(real)) or self._add(real)
        return Tensor(
            array.dtype, array.shape, device, storage, version, values, whole, written, note
        )

    def _values(self, real: Any, array: DeviceArray) -> tuple[Values | None, str]:
        start, end = real.data_ptr(), real.data_ptr() + real.nbytes()
        if array.size and start == end:
            return None, "not measured: its storage has been freed"
        if array.size and not (start <= array.address and array.span[1] <= end):
            raise Unreadable(OUT_OF_BOUNDS)
        borrowed = not real.resizable()  # as from `from_numpy`, `frombuffer` and DLPack
        if real.device.type == "cpu":
            is_risky = borrowed and not is_mapped(*array.span)
            return (BorrowedValues if is_risky else HostValues)(_host_view(array)), ""
        try:
            return self._meter.on_device(TorchDriver, real.device.index, array, borrowed)
        except ImportError:
            self._session.note(
                "unseen", "PyTorch's CUDA tensors have no statistics: pip install cuda-bindings"
            )
            return None, "not measured: cuda-bindings is not installed"

    def _add(self, real: Any) -> Storage:
        # A callback written in Python would swallow an interrupt that arrived in it.
        gone = functools.partial(self._known.pop, id(real))
        return self._known.setdefault(id(real), Storage(real, gone))


def is_plain(tensor: Any) -> bool:
    return (
        type(tensor) in PLAIN
        and (tensor.is_cpu or tensor.is_cuda)
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor._is_zerotensor() or torch._is_functional_tensor(tensor))
    )


def layout_of(tensor: Any) -> Layout | None:
    dtype = numpy_dtype(tensor.dtype)
    if dtype is None or not is_plain(tensor):
        return None
    return tensor.data_ptr(), dtype, tensor.shape, tensor.stride()


def place_in_memory(tensor: Tensor) -> tuple[Storage, Layout]:
    """Of one that `Storages` has made."""
    version: Any = tensor.version
    storage: Any = tensor.buffer
    return storage, version[1]


def device_array(layout: Layout) -> DeviceArray:
    address, dtype, shape, strides = layout
    return DeviceArray(address, dtype, tuple(shape), tuple(n * dtype.itemsize for n in strides))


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


def tensors_in(value: Any) -> Iterator[Any]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)
