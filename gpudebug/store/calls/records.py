"""A decoded call log: the traced objects, and the steps that made, used and dropped them."""

from dataclasses import dataclass, field
from enum import StrEnum

import numpy as np

from gpudebug.store.calls.values import Named, Saved, Value
from gpudebug.store.trace import Bytes

# A call or a type belongs to CuPy if its module is in one of these packages.
CUPY_PACKAGES = ("cupy", "cupyx", "cupy_backends")
READS_A_FILE, WRITES_A_FILE = "reads a file", "writes a file"  # reasons for skipping a call
# These reasons leave no computation out: what such a call gives is an input.
INPUTS = (READS_A_FILE, "reads the clock", "measures the device")


@dataclass(frozen=True, slots=True)
class Site:
    """Where a call was made. The text is in the `sources` table."""

    filename: str = ""
    lineno: int = 0
    first_line: int = 0  # of the statement; of its header, if it is compound
    last_line: int = 0
    function: str = "<module>"


@dataclass(frozen=True, slots=True)
class Origin:
    """A call that a replay does not make, and that a snapshot stands for."""

    op: str  # "random.shuffle"
    site: Site
    is_suspect: bool = True  # False: it is only the latest call that could have been the cause


class Form(StrEnum):
    """How a call is written. `args[0]` is the receiver in all but FUNCTION."""

    FUNCTION = "function"  # module.name(*args, **kwargs)
    METHOD = "method"  # args[0].name(*args[1:], **kwargs); "__call__", "__enter__", "__exit__" too
    OPERATOR = "operator"  # `name` is from the operator module: "add", "iadd", "neg", "contains"
    GETITEM = "getitem"  # args[0][args[1]]; also each step of iterating or unpacking an array
    SETITEM = "setitem"  # args[0][args[1]] = args[2]
    DELITEM = "delitem"
    GETATTR = "getattr"  # args[0].name
    SETATTR = "setattr"  # args[0].name = args[1]


@dataclass(frozen=True, slots=True)
class Target:
    """What a call called: a function, a method, an operator or an attribute."""

    form: Form
    name: str  # "norm", "add.reduce", "sum", "iadd", "getitem", "T"
    module: str = ""  # for FUNCTION: "numpy.linalg", "builtins"

    def __str__(self) -> str:
        return str(Named(self.module, self.name)) if self.module else self.name


@dataclass(frozen=True, slots=True)
class Layout:
    """An array's or a scalar's form when it was first seen."""

    dtype: Value  # what `numpy.dtype` takes: a str such as "<f4", a `Named` or a `Made`
    dtype_name: str  # "float32"
    shape: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    device: str = "host"  # or "cuda:0"
    writeable: bool = True


@dataclass(slots=True)
class Object:
    """An array, a NumPy scalar, or another object of a traced library. Ids are never reused."""

    id: int
    type: Named  # numpy.ndarray, cupy.ndarray, numpy.float64, cupy.cuda.Stream
    layout: Layout | None = None  # arrays and scalars
    # Objects with the same storage may share memory: a write to one is a write to all. Scalars
    # have -1. An array inside another object (a sparse matrix's `data`) has a storage of its own.
    storage: int = -1
    made_by: int = -1  # the call that returned it; -1 if a Load, ArrayView or Build brought it in
    scalar: bytes | None = None  # a scalar's value
    digest: int | None = None  # `digests.quick_digest` of a host array as its call returned it


@dataclass(frozen=True, slots=True)
class Raised:
    """The exception that a call raised."""

    type: Named  # the module is "" if the exception was not seen
    message: str


@dataclass(slots=True)
class Call:
    """One traced call.

    `result` has a `Ref` for each object. The object is new if its `made_by` is this call, and
    otherwise existed before. Plain results, as of `float(x)`, are there as values; those that are
    too big or cannot be described are `Opaque`.
    """

    id: int  # `call_id` in the events; -1 for set-up that the tracer adds, such as `set_state`
    target: Target
    args: tuple[Value, ...] = ()
    kwargs: tuple[tuple[str, Value], ...] = ()
    result: Value = None
    site: Site = Site()
    writes: tuple[int, ...] = ()  # objects that it changes, or may
    raised: Raised | None = None
    finished: bool = True  # False: the process died in it, or tracing stopped meanwhile
    # Why a replay must not run it: "a callback", "reads a file", "writes a file", "a raw
    # pointer"... What it returned or changed is brought in by the snapshot steps that follow.
    skipped: str = ""
    # What NumPy drew from the system during the call, through `numpy.random.bit_generator.
    # randbits`. `default_rng()` with entropy (n,) is `default_rng(n)`.
    entropy: tuple[int, ...] = ()
    uses_global_random: bool = False  # it reads and advances a library's global generator
    # For calls that NumPy cannot stand in for (custom kernels, CuPy's random numbers): the
    # contents in C order, after the call, of each array that it made or wrote. None: not saved.
    outputs: tuple[tuple[int, Saved], ...] | None = None
    time_ns: int = 0
    duration_ns: int = 0
    thread: int = 0
    # A call into an installed library that gave no array and changed nothing. A replay makes it
    # only if a later call needs an object that it returned.
    is_idle: bool = False
    # As in the steps below, for a call of the tracer's that restores a generator's saved state.
    snapshot: str = ""
    origins: tuple[Origin, ...] = ()


# In the next steps `snapshot` says why the value could not be code ("written by untraced code"),
# and is "" for what merely predates the cell. `name` is the user's name for it, if one is known.
# `origins` are the calls that may have made or changed it.


@dataclass(frozen=True, slots=True)
class Load:
    """A new buffer of `buffer_nbytes` gets `data` at `start`; the array begins at `offset`."""

    object: int
    data: Saved
    buffer_nbytes: int
    start: int = 0
    offset: int = 0
    name: str = ""
    snapshot: str = ""
    origins: tuple[Origin, ...] = ()


@dataclass(frozen=True, slots=True)
class ArrayView:
    """An array in the buffer of the live array `of`, `delta` bytes after that one's first item."""

    object: int
    of: int
    delta: int = 0
    name: str = ""


@dataclass(frozen=True, slots=True)
class Fill:
    """Adds bytes to a partly loaded buffer, `delta` bytes after the first item of `of`."""

    of: int
    delta: int
    data: Saved


@dataclass(frozen=True, slots=True)
class Build:
    """An object that is no plain array, from a `Made` or a `Pickled`."""

    object: int
    value: Value
    name: str = ""
    snapshot: str = ""
    origins: tuple[Origin, ...] = ()


@dataclass(frozen=True, slots=True)
class Overwrite:
    """`array[...] = data`, which is in C order. The array may be marked read-only."""

    object: int
    data: Saved
    dtype: Value
    shape: tuple[int, ...]
    snapshot: str
    origins: tuple[Origin, ...] = ()


@dataclass(slots=True)
class Bind:
    """The user's code gave the object a name. It follows the call that made the object."""

    object: int
    name: str
    is_global: bool = True


@dataclass(slots=True)
class Release:
    """The object died. An array outlives its last variable while NumPy views of it remain."""

    object: int
    crc32: int | None = None  # of a host array that a local variable held, as in `Final`


Step = Call | Load | ArrayView | Fill | Build | Overwrite | Bind | Release


@dataclass(frozen=True, slots=True)
class Final:
    """A global that the cell bound or changed, as the cell left it."""

    name: str  # "" for an array that is only inside one of `CallLog.containers`
    object: int
    layout: Layout | None = None
    crc32: int | None = None  # of the bytes in C order; None if they were not or cannot be read
    sample: Saved | None = None  # the items at `digests.sample_indices(size, FINAL_SAMPLE)`
    checksum: int | None = None  # `digests.checksum_of` what is more than its bytes, such as a mask


@dataclass(eq=False)
class CallLog:
    """The steps of a traced cell, in the order in which they began. Running them replays it."""

    steps: list[Step] = field(default_factory=list)
    objects: dict[int, Object] = field(default_factory=dict)
    finals: list[Final] = field(default_factory=list)
    # Globals that ended as tuples, lists or dicts with traced objects in them.
    containers: dict[str, Value] = field(default_factory=dict)
    # Globals with arrays in them that `finals` cannot vouch for, each with the reason.
    # None: the log does not say, and its `finals` have no `checksum`.
    unchecked: dict[str, str] | None = None
    data: Bytes = field(default_factory=lambda: np.empty(0, np.uint8))
    complete: bool = True  # False: cut by a crash, a cap or a full disk, or still being written
    stopped: str = ""  # why tracing ended before the cell did
    environment: dict[str, str] = field(default_factory=dict)  # "numpy": "2.4.6", "cuda:0": name

    @property
    def calls(self) -> list[Call]:
        """The user's calls, by id."""
        return [step for step in self.steps if type(step) is Call and step.id >= 0]

    def read(self, saved: Saved) -> Bytes:
        return self.data[saved.offset : saved.offset + saved.nbytes]
