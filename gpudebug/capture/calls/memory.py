"""Where an array's bytes lie, on the host or on a device."""

import mmap
import sys
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpudebug.capture.calls import _taps
from gpudebug.capture.tensors.kernels import DeviceArray

CHUNK_BYTES = 16 << 20
_WRITEABLE = 0x400  # NPY_ARRAY_WRITEABLE


class Extent(NamedTuple):
    """Addresses from `low` up to `high`."""

    low: int
    high: int

    @property
    def nbytes(self) -> int:
        return self.high - self.low

    def holds(self, other: "Extent") -> bool:
        return self.low <= other.low and other.high <= self.high


class Place(NamedTuple):
    """Where an array lies: its whole `buffer`, and the `span` of it that its items cover."""

    key: int  # the same for all arrays in one buffer
    buffer: Extent
    first: int  # the address of the first item
    span: Extent
    owner: Any  # the array that all others in the buffer are views of
    is_released: bool = False  # the object that lent the buffer has been closed
    is_mapped: bool = False  # the buffer is a mapped file or shared memory


def is_device_array(value: Any) -> bool:
    array_type = getattr(sys.modules.get("cupy"), "ndarray", None)
    return array_type is not None and isinstance(value, array_type)


def is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) or is_device_array(value)


def is_writeable(array: NDArray[Any] | np.generic) -> bool:
    """Not `flags.writeable`, which warns for a result of `broadcast_arrays`."""
    return bool(array.flags.num & _WRITEABLE)


def holds_only_bytes(dtype: np.dtype[Any]) -> bool:
    return not dtype.hasobject and dtype.kind != "T"


def place_of(array: Any) -> Place:
    return _host_place(array) if isinstance(array, np.ndarray) else _device_place(array)


def _host_place(array: NDArray[Any]) -> Place:
    owner, exporter, link = array, None, array.base
    while link is not None:
        if isinstance(link, np.ndarray):
            owner, exporter, link = link, None, link.base
        elif isinstance(link, memoryview):
            try:
                link = link.obj
            except ValueError:  # it has been released
                exporter, link = link, None
        elif isinstance(link, np.void) or type(link).__name__ == "DummyArray":  # from `as_strided`
            link = link.base
        else:
            exporter, link = link, None
    first, low, high = _taps.span(array)
    key, buffer = id(owner), Extent(*_taps.span(owner)[1:])
    is_released = False
    if exporter is not None:
        try:
            key, buffer = id(exporter), Extent(*_taps.span(np.frombuffer(exporter, np.uint8))[1:])
        except (TypeError, ValueError, BufferError):  # a tensor, say, has no buffer
            if is_released := isinstance(exporter, mmap.mmap) and exporter.closed:
                key = id(exporter)
    low = min(max(low, buffer.low), buffer.high)
    span = Extent(low, max(low, min(high, buffer.high)))
    return Place(key, buffer, first, span, owner, is_released, isinstance(exporter, mmap.mmap))


def _device_place(array: Any) -> Place:
    memory, first = array.data.mem, array.data.ptr
    located = DeviceArray(first, array.dtype, array.shape, array.strides)
    span = Extent(*located.span) if array.size else Extent(first, first)
    # Memory that another library owns may come without a size.
    buffer = Extent(min(memory.ptr, span.low), max(memory.ptr + memory.size, span.high))
    return Place(id(memory), buffer, first, span, array if array.base is None else array.base)
