"""Reads the user's arrays without faulting on memory that they do not own.

An array over a mapped file, shared memory or a raw pointer outlives that memory, and `as_strided`
can reach past it. Such an array is only borrowing. Its host bytes are copied by the kernel, which
returns an error where we would crash, and CUDA is asked whether its device bytes are there.

Memory that was freed but is still mapped, as after most calls of C's `free`, reads as whatever is
there. A mapped file or a broadcast view of over VAST_BYTES is never read whole, so it has no
statistics and no checksum.
"""

import errno
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpudebug.capture.calls import _taps
from gpudebug.capture.calls.memory import CHUNK_BYTES, Extent, place_of
from gpudebug.store.tensors.pieces import views

GONE = "because its memory is gone"
OUT_OF_BOUNDS = "because it reaches outside its buffer"
VAST = "in fair time, because it is a mapped file or a broadcast view of over 1 GiB"
VAST_BYTES = 1 << 30
_COPIED_WITH_GAPS_BYTES = 64 << 10
_DEVICE_PAGE_BYTES = 2 << 20  # CUDA maps and unmaps no less at a time
_CUPY_OWNERS = frozenset(
    {"PooledMemory", "Memory", "ManagedMemory", "MemoryAsync", "SystemMemory"}
    | {"CFunctionAllocatorMemory", "PythonFunctionAllocatorMemory", "GuardedMemory"}
)


class Unreadable(Exception):
    """An array cannot be read now. The message goes on from "it could not be read"."""


def buffer_bytes(array: NDArray[Any], part: Extent) -> Iterator[memoryview]:
    """A part of the buffer that a NumPy array lies in, in chunks."""
    place = place_of(array)
    if place.is_released:
        raise Unreadable(GONE)
    if place.is_mapped and part.nbytes > VAST_BYTES:
        raise Unreadable(VAST)
    if _is_lasting(place.owner) and place.buffer.holds(part):
        yield _taps.memory(*part)
        return
    for low in range(part.low, part.high, CHUNK_BYTES):
        yield _copy_of(Extent(low, min(low + CHUNK_BYTES, part.high))).data


def host_bytes(array: NDArray[Any]) -> Iterator[memoryview]:
    """The array's bytes in C order, in chunks of whole items."""
    array = np.asarray(array)
    refuse_if_vast(array)
    borrowed = is_borrowed(array)
    if array.flags.c_contiguous and not borrowed:
        yield _taps.memory(*_taps.span(array)[1:])
        return
    for piece in views(array, max(CHUNK_BYTES // max(array.itemsize, 1), 1)):
        yield memoryview((copy_of(piece) if borrowed else piece).tobytes())


def refuse_if_vast(array: NDArray[Any]) -> None:
    """Such an array takes no memory, so it may be of any size while the user reads one item."""
    if array.nbytes > VAST_BYTES:
        place = place_of(array)
        if place.is_mapped or array.nbytes > place.span.nbytes:
            raise Unreadable(VAST)


def is_borrowed(array: NDArray[Any]) -> bool:
    """Whether a NumPy array must be read with `copy_of`. Raises if that is known to be in vain.

    Other data may lie where the array points by now, which a copy cannot tell.
    """
    if _taps.is_owned(array) or not array.nbytes:
        return False
    place = place_of(array)
    if place.span != _taps.span(array)[1:]:
        raise Unreadable(OUT_OF_BOUNDS)
    if place.is_released:
        raise Unreadable(GONE)
    return not _is_lasting(place.owner)


def _is_lasting(owner: Any) -> bool:
    return bool(owner.flags.owndata) or type(owner.base) is bytes


def copy_of(array: NDArray[Any]) -> NDArray[Any]:
    """A C-ordered copy of a borrowed array."""
    if array.flags.c_contiguous:
        return np.ndarray(array.shape, array.dtype, _copy_of(Extent(*_taps.span(array)[1:])))
    copy = np.empty(array.shape, array.dtype)
    _gather(array, copy)
    return copy


def _gather(array: NDArray[Any], copy: NDArray[Any]) -> None:
    """Halves the array until a part can be copied with few gaps between its items."""
    first, low, high = _taps.span(array)
    if high - low <= max(
        _COPIED_WITH_GAPS_BYTES, min(8 * array.nbytes, CHUNK_BYTES), array.itemsize
    ):
        data = _copy_of(Extent(low, high))
        copy[...] = np.ndarray(array.shape, array.dtype, data, first - low, array.strides)
        return
    axis = max(range(array.ndim), key=lambda at: (array.shape[at] - 1) * abs(array.strides[at]))
    middle = array.shape[axis] // 2
    for half in (slice(middle), slice(middle, None)):
        index = (*[slice(None)] * axis, half)
        _gather(array[index], copy[index])


def _copy_of(extent: Extent) -> NDArray[np.uint8]:
    data = np.empty(extent.nbytes, np.uint8)
    try:
        _taps.copy_memory(extent.low, data)
    except OSError as error:
        raise Unreadable(GONE if error.errno == errno.EFAULT else f"({error.strerror})") from None
    return data


def is_borrowed_on_device(array: Any) -> bool:
    """Whether a CuPy array needs `check_mapped`. Raises if it is known to be unreadable."""
    memory = array.data.mem
    if type(memory).__name__ not in _CUPY_OWNERS:
        return True
    is_plainly_inside = array.flags.forc and (
        memory.ptr <= array.data.ptr <= memory.ptr + memory.size - array.nbytes
    )
    if array.size and not is_plainly_inside and place_of(array).buffer.nbytes > memory.size:
        raise Unreadable(OUT_OF_BOUNDS)
    return False


def check_mapped(low: int, high: int, is_mapped: Callable[[int], bool]) -> None:
    """A kernel that read a missing page would leave the user's CUDA context unusable."""
    if not (is_mapped(high - 1) and all(map(is_mapped, range(low, high, _DEVICE_PAGE_BYTES)))):
        raise Unreadable(GONE)
