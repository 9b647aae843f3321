"""A call and its tensors, in the same form for CuPy, NumPy, PyTorch and dumps."""

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from gpudebug.analysis.tensors.statistics import Statistics, host_statistics

NAN, INF = "NaN", "inf"
CHUNK_ELEMENTS = 2**18


class Values(Protocol):
    """A tensor's elements, wherever they are."""

    @property
    def is_copy(self) -> bool:
        """Whether the values are our own copy, which stays the same when the user's changes."""

    def chunks(self) -> Iterator[NDArray[Any]]:
        """In C order, CHUNK_ELEMENTS at a time. Each is valid until more values are read."""

    def at(self, index: int) -> Any: ...
    def statistics(self) -> Statistics: ...


class HostValues:
    """The `Values` of a NumPy array."""

    __slots__ = ("array", "is_copy")

    def __init__(self, array: NDArray[Any], is_copy: bool = False) -> None:
        self.array = array
        self.is_copy = is_copy

    def chunks(self) -> Iterator[NDArray[Any]]:
        flat = self.array.reshape(-1) if self.array.flags.c_contiguous else self.array.flat
        for start in range(0, self.array.size, CHUNK_ELEMENTS):
            yield flat[start : start + CHUNK_ELEMENTS]

    def at(self, index: int) -> Any:
        return self.array.flat[index]

    def statistics(self) -> Statistics:
        return host_statistics(self.array)

    def copy(self) -> "HostValues":
        return HostValues(self.array.copy(), is_copy=True)


@dataclass(slots=True)
class Reading:
    """What is known of one version of an array. Every call that uses that version shares it."""

    statistics: Statistics | None = None  # None until fetched, or if it was not measured
    kept: tuple[str, int] | None = None  # blob and offset


def fingerprint(found: Statistics | None) -> str:
    """The statistics that depend neither on the order of the elements nor on rounding."""
    if found is None:
        return ""
    counts = (found.nan_count, found.posinf_count, found.neginf_count, found.zero_count)
    return repr((found.min, found.max, *counts))


@dataclass(slots=True, eq=False)
class Tensor:
    """One input or output of a call."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    device: str
    buffer: Hashable  # the same for all views of one allocation, and never reused
    version: Hashable  # equal only for the same elements with the same contents
    values: Values | None
    whole: bool = True  # it spans its buffer
    written: bool = False  # an input that the call may overwrite, or an output written in place
    note: str = ""
    reading: Reading = field(default_factory=Reading)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def count(self, kind: str) -> int:
        found = self.reading.statistics
        return 0 if found is None else found.nan_count if kind == NAN else found.inf_count


class Role(Enum):
    """How a call's outputs depend on its inputs."""

    COMPUTE = auto()
    ELEMENTWISE = auto()  # each output element depends on the inputs' at the same index only
    KERNEL = auto()  # the user's own, which may read or write any argument
    ALLOCATE = auto()  # `empty`
    LOAD = auto()  # brings in data from outside


@dataclass(slots=True)
class MeasuredCall:
    """One call with its tensors, as `Lineage` examines it."""

    call_id: int
    op: str
    role: Role
    filename: str
    lineno: int
    inputs: list[Tensor]  # what it reads, so not a mere destination
    outputs: list[Tensor] = field(default_factory=list)
    constants: Sequence[Any] = ()  # Python numbers among the arguments
    # For an elementwise call that is given a list: each argument that is made of Python numbers.
    constant_arrays: Sequence[NDArray[Any]] = ()
    spelled: bool = False  # its source text says "nan" or "inf"
    module: str = ""
    # Set within a formula that computes NaN or inf and then masks it. Equal for all its calls.
    formula: Hashable = None
    private_from: int | None = None  # outputs from this slot on are the library's working data
    foreign: bool = False  # it also takes data that is not measured, such as a pandas Series
    inputs_known: bool = True  # false in a dump of outputs only
    time_ns: int = 0
    step: int = 0
    listed: bool = True  # it gets rows even if nothing is wrong with it
    selected: bool = False  # the user asked to keep its tensors
