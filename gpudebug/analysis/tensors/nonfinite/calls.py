"""A call and its tensors, in the same form for CuPy, NumPy, PyTorch and dumps."""

import cmath
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from gpudebug.analysis.tensors.statistics import Statistics, host_statistics

if TYPE_CHECKING:
    from gpudebug.analysis.tensors.nonfinite.blanks import Blank
    from gpudebug.analysis.tensors.nonfinite.taints import Taint

NAN, INF = "NaN", "inf"
IS_KIND = {NAN: np.isnan, INF: np.isinf}
CHUNK_ELEMENTS = 2**18


def is_number_of(kind: str, value: complex) -> bool:
    return not isinstance(value, int) and (cmath.isnan if kind == NAN else cmath.isinf)(value)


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

    def addresses(self, marks: NDArray[np.bool_] | None = None) -> range:
        """The bytes that the elements lie within, or those of them that are marked."""
        low = high = self.array.__array_interface__["data"][0]
        for axis, step in enumerate(self.array.strides):
            used: Any = range(self.array.shape[axis])
            if marks is not None:
                used = np.flatnonzero(
                    np.moveaxis(marks, axis, 0).reshape(len(used), -1).any(axis=1)
                )
            ends = int(used[0]) * step, int(used[-1]) * step
            low, high = low + min(ends), high + max(ends)
        return range(low, high + self.array.itemsize)

    def copy(self) -> "HostValues":
        return HostValues(self.array.copy(), is_copy=True)


@dataclass(slots=True)
class Reading:
    """What is known of one version of an array. Every call that uses that version shares it."""

    statistics: Statistics | None = None  # None until fetched, or if it was not measured
    kept: tuple[str, int] | None = None  # blob and offset
    record: int = 0  # on a device: where its statistics wait to be fetched
    copy: Any = None  # and our copy of it there


def fingerprint(found: Statistics | None) -> str:
    """The statistics that depend neither on the order of the elements nor on rounding."""
    if found is None:
        return ""
    counts = (found.nan_count, found.posinf_count, found.neginf_count, found.zero_count)
    return repr((found.min, found.max, *counts))


class Buffer:
    """Stands for one allocation, which all its views share. It is dropped when that is freed."""

    __slots__ = ("blank", "indexings", "is_older", "readings", "stamp", "suspicion", "taints")

    def __init__(self) -> None:
        self.taints: dict[str, Taint] = {}  # by kind
        self.blank: Blank | None = None
        self.stamp: Hashable = None  # of the contents that `readings` are of
        self.readings: dict[Hashable, Reading] = {}  # by layout
        self.indexings = 0
        self.suspicion: Any = None  # that it holds integers that wrapped around
        self.is_older = False  # it is from before the recording, and may just have been changed

    @property
    def is_followed(self) -> bool:
        """Whether the taps must show Python the calls that write to it."""
        return bool(self.taints or self.blank or self.suspicion)


class Labels(Protocol):
    """How a container, such as a DataFrame or a sparse matrix, names the elements of a tensor."""

    def text(self, position: tuple[int, ...], with_name: bool = False) -> str:
        """`time=2020-01-02, lat=30.0`, or `[3, 4]`. The name of a series is that of its column."""

    def around(self, position: tuple[int, ...]) -> list[tuple[str, int, list[str]]]:
        """For each axis, as `axes` of TENSORS has it, the labels near this position."""

    @property
    def has_rows(self) -> bool:
        """Whether it is of a table or a series."""

    @property
    def has_keyed_columns(self) -> bool:
        """Whether it is of a table whose axis of columns has a name."""

    def has_row(self, other: "Labels", row: int) -> bool:
        """False only if it lacks the label of that row of another table."""

    def matches(self, other: "Labels") -> bool:
        """Whether the two need no aligning."""

    def columns(self) -> list[Hashable]:
        """The names of a table's columns, or the one of a series; otherwise none."""

    def summarised(self, other: "Labels", marks: NDArray[np.bool_]) -> NDArray[np.bool_] | None:
        """If this sums up some axes of `other`: which elements stand for any that is marked."""

    def blank_rows(self) -> NDArray[np.bool_] | None:
        """Which rows of a table lack a value in its columns of text and the like, if it has any."""

    def find(self, other: "Labels", position: tuple[int, ...]) -> tuple[int, ...] | None:
        """Where this has the element that is at `position` of `other`. May raise KeyError."""


@dataclass(slots=True, eq=False)
class Tensor:
    """One input or output of a call."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    device: str
    buffer: Buffer
    version: tuple[Hashable, Hashable] | None  # a stamp of the buffer's contents, and a layout
    values: Values | None
    whole: bool = True  # it spans its buffer
    written: bool = False  # an input that the call may overwrite, or an output written in place
    note: str = ""
    reading: Reading = field(default_factory=Reading)
    position: int = -1  # of the operand that it is; -1 if it is inside one, or an output
    labels: Labels | None = None
    axes: str = ""  # see TENSORS
    # Without `values`: the elements that went into some flat indices of the result.
    samples: dict[int, Any] | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def is_nonfinite(self) -> bool:
        found = self.reading.statistics
        return found is not None and bool(
            found.nan_count or found.posinf_count or found.neginf_count
        )

    def count(self, kind: str) -> int:
        found = self.reading.statistics
        return 0 if found is None else found.nan_count if kind == NAN else found.inf_count

    def first(self, kind: str) -> int:
        """The flat index, or -1."""
        found = self.reading.statistics
        return -1 if found is None else found.first_nan if kind == NAN else found.first_inf


class Role(Enum):
    """How a call's outputs depend on its inputs."""

    COMPUTE = auto()
    ELEMENTWISE = auto()  # each output element depends on the inputs' at the same index only
    KERNEL = auto()  # the user's own, which may read or write any argument
    ALLOCATE = auto()  # `empty`
    LOAD = auto()  # brings in data from outside


class Wording(NamedTuple):
    """A call as the user wrote it. Whatever the source does not show is empty."""

    expression: str = ""
    operands: tuple[str, ...] = ()  # by position
    target: str = ""  # what its result is assigned to
    variables: frozenset[str] = frozenset()  # that its statement assigns to
    callee: str = ""  # `np.log`
    is_beneath: bool = False  # the operator is only a part of what the expression calls
    is_derived: bool = False  # it is in the backward pass of the expression

    @property
    def own_expression(self) -> str:
        return "" if self.is_beneath or self.is_derived else self.expression


class Surroundings(Protocol):
    """What can be learnt about a call only while the user's code waits for it."""

    def callers(self) -> tuple[tuple[str, int], ...]:
        """The function and line of each of the user's frames."""

    def remarks(self, kind: str, with_warning: bool) -> list[str]:
        """Sentences on the library's warning, and on the callback that made the call."""

    @property
    def has_warned(self) -> bool: ...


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
    ordinal: int = 0  # among all calls, in the order in which they began
    step: int = 0  # how often a call of this name ran on this line before
    run: int = 0  # how often this very expression ran before
    time_ns: int = 0
    ended_ns: int = 0
    listed: bool = True  # it gets rows even if nothing is wrong with it
    selected: bool = False  # the user asked to keep its tensors
    wording: Callable[[], Wording] = Wording
    surroundings: Surroundings | None = None
    module: str = ""  # PyTorch's
    package: str = ""  # what `--into` would take to look inside it
    scopes: tuple[str, ...] = ()  # the modules of its callee and its caller, and that function
    lines: tuple[int, ...] = ()  # the first and last of its statement
    is_entered: bool = False  # it is in a package that `--into` names
    reads_a_source: bool = False  # such as a file
    applies_arithmetic: bool = False  # it is given a ufunc or a formula: `table.apply(np.log)`
    indexing: bool = False  # it only picks elements
    has_windows: bool = False  # it is a method of a rolling window, so it does more than pick
    only_wraps: bool = False  # it gives an object that holds its table, such as a grouping
    constants: Sequence[Any] = ()  # Python numbers among the arguments
    # For an elementwise call that is given a list: each argument that is made of Python numbers.
    constant_arrays: Sequence[NDArray[Any]] = ()
    spelled: bool = False  # its source text says "nan" or "inf"
    hidden: Sequence[Tensor] = ()  # inside the objects that it is given; they get no rows
    # Others that may explain its result: of Python numbers, and of what its callbacks returned.
    sources: Sequence[Buffer] = ()
    # Of the call that it is a part of, which may explain an input that has no history.
    around: Sequence[Buffer] = ()
    # For the last loops of NumPy's in it that divided 0 by 0: where they first did, and their size.
    divisions: Sequence[tuple[int, int]] = ()
    follows_last: bool = False  # it is given a tensor of the call before, as by `loss.item()`
    escapes: bool = False  # it gives a Python number, whose arithmetic is not seen
    # Set within a formula that computes NaN or inf and then masks it. Equal for all its calls.
    formula: Hashable = None
    private_from: int | None = None  # outputs from this slot on are the library's working data
    foreign: bool = False  # it also takes data that is not measured, such as a JAX array
    inputs_known: bool = True  # false in a dump of outputs only
    review: "Callable[[MeasuredCall], None] | None" = None  # once its statistics are known
    is_routine: bool = False  # it has been judged, and told nothing new
    needs_values: bool = False  # for that review
    # Adds what only its library knows to the origins that it turns out to be, and may set the rest.
    explain: "Callable[[MeasuredCall, list[Any]], None] | None" = None
    recipe: str = ""  # see RECIPES
    extras: Sequence[Tensor] = ()  # that the recipe needs; they are kept with it, and get no rows

    @property
    def has_warned(self) -> bool:
        """Whether NumPy saw it make NaN or inf. Arithmetic on an existing one sets off nothing."""
        return bool(self.surroundings and self.surroundings.has_warned)

    def name_of(self, tensor: Tensor) -> str:
        """The source text of an input."""
        names = self.wording().operands
        return names[tensor.position] if 0 <= tensor.position < len(names) else ""

    def name_of_output(self, tensor: Tensor) -> str:
        """What it is assigned to, unless it is one of several results."""
        return self.wording().target * (len(self.outputs) == 1 or tensor.labels is not None)
