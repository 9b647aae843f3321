"""Follows PyTorch's storages without keeping them alive, and reads the tensors in them."""

import functools
import math
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from gpudebug.analysis.tensors.nonfinite.calls import Buffer, HostValues, Reading, Tensor, Values
from gpudebug.analysis.tensors.statistics import Statistics, host_statistics, is_numeric
from gpudebug.capture.calls.borrowed import OUT_OF_BOUNDS, Unreadable
from gpudebug.capture.session_writer import SessionWriter
from gpudebug.capture.tensors.borrowed_values import BorrowedValues
from gpudebug.capture.tensors.kernels import DeviceArray
from gpudebug.capture.tensors.meter import MAX_READINGS, RATIONED_BYTES, Meter
from gpudebug.libraries.torch._operators import host_view
from gpudebug.libraries.torch.driver import TorchDriver
from gpudebug.store.tensor_rows import MOST_AXES
from gpudebug.store.tensors.dtypes import parse_dtype

PLAIN = (torch.Tensor, torch.nn.Parameter)

# Plain tuples, as they are made for every operator. The strides count elements.
Layout = tuple[int, np.dtype[Any], tuple[int, ...], tuple[int, ...]]  # address first
Seen = tuple["Storage", Layout, Statistics]


@functools.cache
def numpy_dtype(dtype: Any) -> np.dtype[Any] | None:
    try:
        found = parse_dtype(str(dtype).removeprefix("torch."))
    except ValueError:
        return None
    return found if is_numeric(found) else None


# Those that a row of fixed size can name.
_USUAL_DTYPES = {
    dtype: numpy_dtype(dtype)
    for dtype in (
        *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
        *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
        *(torch.complex64, torch.complex128),
    )
}


class Storage(Buffer):
    """Stands for a storage, and counts the writes to it."""

    __slots__ = ("counter", "real", "why_zero", "writes")

    def __init__(self, real: "weakref.ref[Any]") -> None:
        super().__init__()
        self.real = real
        self.writes = self.stamp = 0
        self.counter: int | None = None  # PyTorch's own, which tells of writes that we did not see
        self.why_zero: Callable[[], str] | None = None  # see zeros.py

    def note_write(self) -> None:
        self.writes = self.stamp = self.writes + 1
        self.readings, self.counter, self.why_zero = {}, None, None

    def note_counter(self, counter: int) -> None:
        if self.counter is not None and self.counter != counter:
            self.note_write()
        self.counter = counter

    def host_view(self, layout: Layout) -> NDArray[Any] | None:
        """Not `Tensor.numpy()`, which forbids resizing the storage from then on."""
        real = self.real()
        return None if real is None else host_view(layout, real.data_ptr() + real.nbytes())


class Storages:
    """Gives a tensor as `Seen` if it is plainly healthy, and any tensor as the log's `Tensor`."""

    def __init__(self, session: SessionWriter, meter: Meter) -> None:
        self._session, self._meter = session, meter
        self._known: dict[int, Storage] = {}  # by id

    def of(self, tensor: Any) -> Storage:
        real = tensor.untyped_storage()
        return self._known.get(id(real)) or self._add(real)

    def has_seen(self, tensor: Any) -> bool:
        return is_plain(tensor) and id(tensor.untyped_storage()) in self._known

    def look(self, tensor: Any, is_output: bool, indexing: bool = False) -> Seen | None:
        """None for all but a finite tensor in memory of its own on the host, with no history."""
        if type(tensor) not in PLAIN or not tensor.is_cpu:
            return None
        try:
            real = tensor.untyped_storage()
            layout: Any = (
                tensor.data_ptr(),
                _USUAL_DTYPES[tensor.dtype],
                tensor.shape,
                tensor.stride(),
            )
        except (RuntimeError, KeyError):  # sparse, nested, quantised and the like
            return None
        storage = self._known.get(id(real)) or self._add(real)
        if storage.taints or storage.blank or storage.why_zero:
            return None
        if not (is_output or tensor.is_inference()):  # an output's count is not yet final
            storage.note_counter(tensor._version)
        reading = storage.readings.get(layout)
        if reading is None:
            if len(layout[2]) > MOST_AXES or not real.resizable():
                return None
            view = host_view(layout, real.data_ptr() + real.nbytes())
            if view is None or (indexing and view.nbytes > RATIONED_BYTES):
                return None
            if len(storage.readings) > MAX_READINGS:
                storage.readings = {}
            reading = storage.readings[layout] = Reading(host_statistics(view))
        found = reading.statistics
        if found is None or found[4] or found[5] or found[6] or len(layout[2]) > MOST_AXES:
            return None
        return storage, layout, found

    def tensor(self, tensor: Any, written: bool = False, is_output: bool = False) -> Tensor | None:
        if not (layout := layout_of(tensor)):
            if tensor.device.type != "meta":
                self._session.note(
                    "unseen",
                    "PyTorch tensors that are sparse, nested, quantised, of a subclass, or on "
                    "neither CPU nor CUDA have no statistics.",
                )
            return None
        storage = self.of(tensor)
        if not (is_output or tensor.is_inference()):
            storage.note_counter(tensor._version)
        return self.at(storage, layout, written)

    def at(self, storage: Storage, layout: Layout, written: bool = False) -> Tensor | None:
        """None once the storage is gone."""
        if (real := storage.real()) is None:
            return None
        array = device_array(layout)
        try:
            values, note = self._values(real, layout, array)
        except Unreadable as error:
            values, note = None, self._meter.unreadable(error)
        device = "host" if real.device.type == "cpu" else str(real.device)
        version, whole = (storage.writes, layout), array.nbytes >= real.nbytes()
        return Tensor(
            array.dtype, array.shape, device, storage, version, values, whole, written, note
        )

    def _values(self, real: Any, layout: Layout, array: DeviceArray) -> tuple[Values | None, str]:
        start, end = real.data_ptr(), real.data_ptr() + real.nbytes()
        if array.size and start == end:
            return None, "not measured: its storage has been freed"
        if array.size and not (start <= array.address and array.span[1] <= end):
            raise Unreadable(OUT_OF_BOUNDS)
        borrowed = not real.resizable()  # as from `from_numpy`, `frombuffer` and DLPack
        if real.device.type == "cpu":
            view: Any = host_view(layout, end)
            return (BorrowedValues if borrowed else HostValues)(view), ""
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
        return self._known.setdefault(id(real), Storage(weakref.ref(real, gone)))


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


def nbytes_of(layout: Layout) -> int:
    return math.prod(layout[2]) * layout[1].itemsize


def tensors_in(value: Any) -> Iterator[Any]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)
