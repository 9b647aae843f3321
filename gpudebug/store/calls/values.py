"""Arguments and results of traced calls.

A value is None, Ellipsis, a bool, int, float (to the bit), complex, str, bytes or slice, a tuple,
list or dict of values, or one of the classes here. Values are shared: do not change them.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

Value = Any


@dataclass(frozen=True, slots=True)
class Ref:
    """The traced object `CallLog.objects[id]`."""

    id: int


@dataclass(frozen=True, slots=True)
class Named:
    """What an import gives: a function, class, enum member, or an object such as `numpy.r_`."""

    module: str  # "numpy.linalg", "builtins"
    name: str  # may have dots: "norm", "add.reduce", "Color.RED"

    def __str__(self) -> str:
        return self.name if self.module == "builtins" else f"{self.module}.{self.name}"


@dataclass(frozen=True, slots=True)
class Made:
    """`function(*args, **dict(kwargs))`: a dtype, range, set, date, stream or kernel."""

    function: Named
    args: tuple[Value, ...] = ()
    kwargs: tuple[tuple[str, Value], ...] = ()


@dataclass(frozen=True, slots=True)
class Scalar:
    """A NumPy scalar: `numpy.frombuffer(data, dtype)[0]`."""

    dtype: Value  # what `numpy.dtype` takes: a str such as "<f4", a `Named` or a `Made`
    data: bytes


@dataclass(frozen=True, slots=True)
class Saved:
    """A stretch of the saved bytes: `CallLog.read(saved)`."""

    offset: int
    nbytes: int


@dataclass(frozen=True, slots=True)
class Pickled:
    """A library's object, for the replay to unpickle. Persistent id `n` stands for `parts[n]`."""

    data: Saved
    parts: tuple[Ref, ...] = ()


@dataclass(frozen=True, slots=True)
class Opaque:
    """A value that cannot be written as code. Only calls with a `skipped` reason have one."""

    description: str  # "<function f>"


def refs(value: Value) -> Iterator[int]:
    """The ids of the traced objects in a value, in order."""
    kind = type(value)
    if kind is Ref:
        yield value.id
    elif kind is tuple or kind is list:
        for item in value:
            yield from refs(item)
    elif kind is dict:
        yield from refs(tuple(value.items()))
    elif kind is slice:
        yield from refs((value.start, value.stop, value.step))
    elif kind is Made:
        yield from refs((value.args, value.kwargs))
    elif kind is Pickled:
        yield from refs(value.parts)
