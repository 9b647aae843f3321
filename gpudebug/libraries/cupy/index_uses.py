"""Which indices a CuPy call uses, and for which axes. It reads no device memory to find out."""

import operator
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpudebug.capture.calls.callees import kind_of_type
from gpudebug.capture.calls.codes import Kind
from gpudebug.capture.calls.memory import is_device_array


class Index(NamedTuple):
    """Integers that choose along one axis."""

    given: Any  # the operand, or the part of one, that the user's code names
    values: Any  # a CuPy or a NumPy array
    axis: int | None  # None for the flattened array
    size: int
    from_end: bool = True  # negative ones count from the end


class Assignment(NamedTuple):
    """Values that are stored through indices, which may repeat."""

    values: Any
    read_back: Callable[[], Any]  # what the indexed elements hold
    first_axis: int = 0  # of that result, where the axes of the indices begin
    cycles: bool = False  # the values repeat as often as needed, instead of broadcasting


class Use(NamedTuple):
    array: Any
    indices: list[Index]
    writes: bool = False
    assignment: Assignment | None = None
    may_wrap: bool = False  # the call has asked for that


def use_of(name: str, args: list[Any], kwargs: dict[str, Any]) -> Use | None:
    """None if there is nothing to check, or if CuPy will refuse the arguments itself."""
    try:
        use = RULES[name](*args, **kwargs)
    except (TypeError, ValueError, IndexError, AttributeError, OverflowError):
        return None
    if not (use and use.indices and all(index.values.size for index in use.indices)):
        return None
    return use if use.writes or all(use.array.shape) else None


def _as_array(given: Any) -> Any:
    if is_device_array(given):
        return given
    if kind_of_type(type(given)) is Kind.USER:
        raise TypeError("converting it would run the user's code")
    try:
        return np.asarray(given)
    except TypeError:  # a list of device arrays, or another library's
        return sys.modules["cupy"].asarray(given)


def _along(array: Any, given: Any, axis: Any, from_end: bool = True) -> list[Index]:
    if not is_device_array(array) or (values := _as_array(given)).dtype.kind not in "iu":
        return []
    if axis is None or not array.ndim:
        return [Index(given, values, None, array.size, from_end)]
    axis = range(array.ndim)[operator.index(axis)]
    return [Index(given, values, axis, array.shape[axis], from_end)]


def _in_key(array: Any, key: Any) -> tuple[list[Index], int | None]:
    """Also gives where their axes begin in the result, unless a mask has a say in its shape."""
    parts = []  # each with its values, if it is an array, and the number of axes that it takes
    for part in key if isinstance(key, tuple) else (key,):
        if part is None or part is Ellipsis:
            parts.append((part, None, 0))
        elif type(part) in (slice, int) or isinstance(part, np.integer):  # CuPy checks a number
            parts.append((part, None, 1))
        else:
            values = _as_array(part)
            parts.append((part, values, values.ndim if values.dtype.kind == "b" else 1))
    spare = len(array.shape) - sum(taken for _, _, taken in parts)
    indices: list[Index] = []
    starts: set[int] = set()
    axis, kept, has_mask = 0, 0, False
    for part, values, taken in parts if spare >= 0 else ():
        if values is not None and values.dtype.kind == "b":
            has_mask = True
        elif values is not None:
            if values.dtype.kind not in "iu":
                return [], None
            indices.append(Index(part, values, axis, array.shape[axis]))
        if part is Ellipsis:
            axis, kept = axis + spare, kept + spare
        elif part is None or type(part) is slice:
            kept += 1
        else:
            starts.add(kept)
        axis += taken
    # Indices that a slice separates put their axes first.
    return indices, None if has_mask else starts.pop() if len(starts) == 1 else 0


def _is_indexable(array: Any) -> bool:
    return is_device_array(array) or type(array).__module__.startswith(SPARSE)


def _getitem(a: Any, key: Any) -> Use | None:
    return Use(a, _in_key(a, key)[0]) if _is_indexable(a) else None


def _setitem(a: Any, key: Any, value: Any) -> Use | None:
    if not _is_indexable(a):
        return None
    indices, first_axis = _in_key(a, key)
    if first_axis is None or not is_device_array(a):
        return Use(a, indices, True)
    return Use(a, indices, True, Assignment(value, lambda: a[key], first_axis))


def _scatter(a: Any, slices: Any, value: Any) -> Use | None:
    return Use(a, _in_key(a, slices)[0], True) if is_device_array(a) else None


def _at(a: Any, indices: Any, b: Any = None) -> Use | None:
    return _scatter(a, indices, b)


def _take(a: Any, indices: Any, axis: Any = None, out: Any = None) -> Use:
    return Use(a, _along(a, indices, axis))


def _take_along_axis(a: Any, indices: Any, axis: Any = -1) -> Use:
    return _take(a, indices, axis)


def _put(a: Any, ind: Any = None, v: Any = None, mode: Any = None, **named: Any) -> Use | None:
    """The method calls its arguments `indices` and `values`."""
    ind, v = named.get("indices", ind), named.get("values", v)
    if mode not in (None, "wrap"):
        return None
    assignment = Assignment(v, lambda: a.take(ind), cycles=True)
    return Use(a, _along(a, ind, None), True, assignment, may_wrap=mode == "wrap")


def _put_along_axis(arr: Any, indices: Any, values: Any, axis: Any) -> Use | None:
    if axis is None:
        return _put(arr, indices, values)
    take = sys.modules["cupy"].take_along_axis
    assignment = Assignment(values, lambda: take(arr, indices, axis))
    return Use(arr, _along(arr, indices, axis), True, assignment)


def _delete(arr: Any, indices: Any, axis: Any = None) -> Use | None:
    is_checked_by_cupy = isinstance(indices, slice | int | np.integer)
    return None if is_checked_by_cupy else Use(arr, _along(arr, indices, axis))


def _reduceat(array: Any, indices: Any, axis: Any = 0, *_: Any, **__: Any) -> Use:
    return Use(array, _along(array, indices, axis, from_end=False))


def _compress(condition: Any, a: Any, axis: Any = None, out: Any = None) -> Use | None:
    """A condition that is too long wraps around too."""
    values = _as_array(condition)
    if not is_device_array(a) or values.size <= (a.size if axis is None else a.shape[axis]):
        return None
    return Use(a, _along(a, values.ravel().nonzero()[0], axis))


SPARSE = "cupyx.scipy.sparse"
# By the name of a function or method. A method's array comes first, and a ufunc is left out.
RULES: dict[str, Callable[..., Use | None]] = {
    **dict.fromkeys(("getitem", "__getitem__"), _getitem),
    **dict.fromkeys(("setitem", "__setitem__"), _setitem),
    **dict.fromkeys(("scatter_add", "scatter_max", "scatter_min"), _scatter),
    "at": _at,
    "reduceat": _reduceat,
    "take": _take,
    "take_along_axis": _take_along_axis,
    "put": _put,
    "put_along_axis": _put_along_axis,
    "delete": _delete,
    "extract": _compress,
    "compress": _compress,
}
