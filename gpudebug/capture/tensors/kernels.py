"""The Python side of statistics.cu: its source per dtype, its argument and its result.

calls/_taps_src/lane.h has the same layouts.
"""

import functools
import math
import struct
from importlib import resources
from typing import Any, NamedTuple

import numpy as np

from gpudebug.analysis.tensors.statistics import Statistics, byte_values

MEASURE, GATHER, KEEP = "gpudebug_measure", "gpudebug_gather", "gpudebug_keep"
THREADS = 256
MAX_BLOCKS = 2048
MAX_AXES = 16
RECORD = struct.Struct("8Q6d")
_JOB_HEAD = struct.Struct("4Q")
_KEEP_HEAD = struct.Struct("9Q")
_KEEPING_BLOCKS = 128  # nearly always they find nothing to do

_AXES_BYTES = 8 + 24 * MAX_AXES
_KEEP_BYTES = _KEEP_HEAD.size + 4 * (_JOB_HEAD.size + _AXES_BYTES)
_SCALE = 2.0**600

_FLOAT32, _FLOAT64 = "Plain<float, float, double>", "Plain<double, double, double>"
_ELEMENTS = {
    "bool": "Bool",
    "int8": "Plain<signed char, int, int>",
    "uint8": "Plain<unsigned char, int, int>",
    "int16": "Plain<short, int, i64>",
    "uint16": "Plain<unsigned short, int, i64>",
    "int32": "Plain<int, double, double>",
    "uint32": "Plain<unsigned, double, double>",
    "int64": "Plain<i64, double, double>",
    "uint64": "Plain<u64, double, double>",
    "float16": "Half",
    "bfloat16": "BFloat",
    "float32": _FLOAT32,
    "float64": _FLOAT64,
    "complex64": f"Complex<{_FLOAT32}>",
    "complex128": f"Complex<{_FLOAT64}>",
}


class DeviceArray(NamedTuple):
    """The address and layout of a device array. It does not keep the memory alive."""

    address: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def span(self) -> tuple[int, int]:
        """The address of its lowest byte, and the end of its highest."""
        reaches = [(n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True)]
        low = self.address + sum(reach for reach in reaches if reach < 0)
        return low, low + sum(map(abs, reaches)) + self.dtype.itemsize

    @property
    def contiguous(self) -> bool:
        return _walk(self.shape, self.strides, False)[1] in (None, self.dtype.itemsize)

    def broadcast_to(self, shape: tuple[int, ...]) -> "DeviceArray | None":
        added = len(shape) - len(self.shape)
        axes = list(zip(self.shape, self.strides, shape[max(added, 0) :], strict=False))
        if added < 0 or any(length not in (1, full) for length, _, full in axes):
            return None
        strides = [0] * added + [stride * (length == full) for length, stride, full in axes]
        return self._replace(shape=shape, strides=tuple(strides))

    @property
    def walkable(self) -> bool:
        """Whether the array has few enough axes for a kernel, once neighbouring ones are merged."""
        return len(self.shape) <= MAX_AXES or all(
            len(_walk(self.shape, self.strides, order)[0]) == _AXES_BYTES for order in (False, True)
        )


class Launch(NamedTuple):
    """One launch of a kernel in statistics.cu. `job` is its packed argument."""

    name: str
    dtype: np.dtype[Any]
    blocks: int
    job: bytes


def source(dtype: np.dtype[Any]) -> str:
    if dtype.name in _ELEMENTS:
        prelude = f"#define ELEMENT {_ELEMENTS[dtype.name]}\n"
    else:
        values = ",".join(f"{bits}u" for (bits,) in struct.iter_unpack("I", byte_values(dtype)))
        prelude = f"#define ELEMENT ByteCoded\n#define BYTE_VALUES {values}\n"
    return prelude + resources.files(__package__).joinpath("statistics.cu").read_text()


def measure(array: DeviceArray, record: int) -> Launch:
    """Merges the statistics of a non-empty array into the zeroed record at this address."""
    size = array.size
    job = _JOB_HEAD.pack(array.address, record, 0, size)
    job += _walk(array.shape, array.strides, True)[0]
    return Launch(MEASURE, array.dtype, _blocks(size * array.dtype.itemsize // 64), job)


def gather(array: DeviceArray, start: int, stop: int, out: int) -> Launch:
    """Copies the elements with these flat indices to `out`."""
    job = _JOB_HEAD.pack(array.address, out, start, stop)
    job += _walk(array.shape, array.strides, False)[0]
    return Launch(GATHER, array.dtype, _blocks(stop - start), job)


def keep(
    array: DeviceArray, out: int, claim: int, guard: tuple[int, int, int, int], only_firsts: bool
) -> Launch:
    """For one array and one slot. `guard` is a record, a ticket, and the usual counts."""
    count = 2 if only_firsts else array.size
    job = _KEEP_HEAD.pack(claim, 1, 0, *guard, only_firsts, 1)
    job += _JOB_HEAD.pack(array.address, out, array.dtype.itemsize, count)
    job += _walk(array.shape, array.strides, False)[0]
    blocks = min(_blocks(count), _KEEPING_BLOCKS)
    return Launch(KEEP, array.dtype, blocks, job.ljust(_KEEP_BYTES, b"\0"))


def decode(record: tuple[Any, ...], size: int) -> Statistics:
    low, high, first_nan, first_inf, nans, posinfs, neginfs, zeros = record[:8]
    total, huge_total, squares, huge_squares, tiny_squares, checksum = record[8:]
    measures = (math.nan,) * 4
    if finite := size - nans - posinfs - neginfs:
        norms = squares**0.5, huge_squares**0.5 * _SCALE, tiny_squares**0.5 / _SCALE
        mean = total / finite + huge_total / finite * _SCALE
        measures = (_from_key(low ^ (2**64 - 1)), _from_key(high), mean, math.hypot(*norms))
    firsts = (2**64 - 1 - first if first else -1 for first in (first_nan, first_inf))
    return Statistics._make((*measures, nans, posinfs, neginfs, zeros, *firsts, checksum))


def _from_key(key: int) -> float:
    bits = key ^ (2**63 if key >> 63 else 2**64 - 1)
    value: float = struct.unpack("d", struct.pack("Q", bits))[0]
    return value


def _blocks(threads: int) -> int:
    return min(MAX_BLOCKS, threads // THREADS + 1)


@functools.lru_cache(maxsize=1024)
def _walk(
    shape: tuple[int, ...], strides: tuple[int, ...], in_memory_order: bool
) -> tuple[bytes, int | None]:
    """Returns `Job.axes`, `Job.axis` and the array's stride.

    The stride is 0 if there are several, and None if there is none.
    """
    weights = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    axes = [axis for axis in zip(shape, strides, weights, strict=True) if axis[0] != 1][::-1]
    if in_memory_order:
        axes.sort(key=lambda axis: abs(axis[1]))
    merged = axes[:1] or [(1, 0, 0)]
    for length, stride, weight in axes[1:]:
        inner_length, inner_stride, inner_weight = merged[-1]
        if (stride, weight) == (inner_length * inner_stride, inner_length * inner_weight):
            merged[-1] = (inner_length * length, inner_stride, inner_weight)
        else:
            merged.append((length, stride, weight))
    packed = struct.pack("Q", len(merged)) + b"".join(struct.pack("QqQ", *axis) for axis in merged)
    only_stride = None if not axes else merged[0][1] if len(merged) == 1 else 0
    return packed.ljust(_AXES_BYTES, b"\0"), only_stride
