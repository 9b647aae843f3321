"""A CuPy call with its operands copied to the host, to be run there any number of times."""

import math
import sys
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpudebug.capture.calls import effects
from gpudebug.capture.calls.device import Cuda
from gpudebug.capture.calls.memory import is_array, is_device_array, place_of
from gpudebug.capture.checks.calls import CheckedCall
from gpudebug.capture.checks.scratch import Scratch
from gpudebug.libraries.cupy.against import equivalents, twins
from gpudebug.libraries.cupy.against.twins import NO_COUNTERPART, REFUSED, NotCompared
from gpudebug.replay.counterparts import DEVICE_KEYWORDS
from gpudebug.store.calls import Form
from gpudebug.units import format_bytes

MOST_BYTES = 256 << 20  # of a call's operands, and of its results; the host needs ten times that
SAMPLED_ELEMENTS = 1 << 20
TOO_LARGE = f"on more than {format_bytes(MOST_BYTES).replace('.0', '')}"
_PLAIN = (int, float, complex, str, bytes, range, np.generic, np.dtype, type(None), type(...))

Change = Callable[[Any], Any]  # gives a new array for an array, and may replace a dtype


def is_sparse(value: Any) -> bool:
    module = type(value).__module__
    return module.startswith(("cupyx.scipy.sparse", "scipy.sparse")) and hasattr(value, "nnz")


def is_on_device(value: Any) -> bool:
    return is_device_array(value) or (is_sparse(value) and hasattr(value, "get"))


def is_basic(key: Any) -> bool:
    parts = key if isinstance(key, tuple) else (key,)
    return all(
        x is None or x is ... or type(x) in (int, slice) or isinstance(x, np.integer) for x in parts
    )


class HostCall:
    """Made before the call runs on the GPU, since that may overwrite its operands."""

    def __init__(self, call: CheckedCall, cuda: Cuda, scratch: Scratch) -> None:
        self._cuda, self._scratch = cuda, scratch
        self._function = twins.twin_of(call)
        self.name = effects.short_name(call.place.target)
        self.is_elementwise = twins.is_elementwise(call)
        args, given = call.args, call.kwargs
        if any(type(x) is str and x == "empty" for x in call.operands):  # a mode of `pad`
            raise NotCompared("that left memory unwritten")
        # Of a large array, an assignment to a slice needs only that slice.
        self.region = None
        if call.place.target.form is Form.SETITEM and is_device_array(args[0]):
            self.region = _view(args[0], args[1]) if is_basic(args[1]) else None
            if self.region is not None:
                args, self.is_elementwise = [self.region, ..., args[2]], True
        spoiling = [key for key in given if key.startswith("overwrite")]
        self._may_spoil = any(given[key] for key in spoiling)
        kwargs = {k: v for k, v in given.items() if k not in (*DEVICE_KEYWORDS, *spoiling)}
        found = (x for x in effects.leaves([args, kwargs], 32) if is_array(x) or is_sparse(x))
        self.arrays = list({id(x): x for x in found}.values())
        self.shape: tuple[int, ...] = ()  # of all the elements, if only a sample is compared
        self.steps: tuple[int, ...] = ()
        self._choose_sample()
        self._operands = _mapped([args, kwargs], _twin_unless_array)  # which may refuse
        self.copies = {id(x): self._fetch(x) for x in self.arrays}

    def run(self, change: Change | None = None) -> tuple[Any, list[Any]]:
        """On new copies. Gives the result, and the operands' arrays as the call left them."""
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            fresh = {key: _changed(copy, change or _same) for key, copy in self.copies.items()}

            def replaced(value: Any) -> Any:
                if id(value) in fresh:
                    return fresh[id(value)]
                return (
                    change(value) if change and isinstance(value, str | type | np.dtype) else value
                )

            args, kwargs = _mapped(self._operands, replaced)
            return self._function(*args, **kwargs), list(fresh.values())

    def written(self, result: Any, left: list[Any]) -> list[int]:
        """The operands to compare, by position in `arrays`. `left` is what NumPy left in them."""
        returned = set(map(id, effects.leaves(result)))
        positions = []
        for position, (array, after) in enumerate(zip(self.arrays, left, strict=True)):
            if id(array) in returned or not is_on_device(array):
                continue
            is_changed = is_array(array) and after.tobytes() != self.copies[id(array)].tobytes()
            if is_changed or (result is None and position == 0):
                positions.append(position)
            elif not (self.is_elementwise or self._may_spoil or self._is_shared(array)):
                positions.append(position)  # CuPy may have changed what NumPy leaves alone
        return positions

    def fetch(self, result: Any) -> Any:
        """A result of the GPU's, on the host."""
        found = [x for x in effects.leaves(result) if is_on_device(x)]
        if not self.steps and sum(map(_nbytes, found)) > MOST_BYTES:
            raise NotCompared(TOO_LARGE)
        return _mapped(result, lambda x: self._fetch(x) if is_on_device(x) else x)

    def invariants(self, result: Any, left: list[Any]) -> list[Any] | None:
        """What all right results have in common, if there is more than one of those."""
        args, kwargs = _mapped(self._operands, lambda x: self.copies.get(id(x), x))
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            outcome = left[0] if result is None and left else result
            return equivalents.invariants(self.name, outcome, args, kwargs)

    def _is_shared(self, array: Any) -> bool:
        others = (x for x in self.arrays if x is not array and is_device_array(x))
        return is_sparse(array) or any(x.data.mem is array.data.mem for x in others)

    def _choose_sample(self) -> None:
        """Evenly spaced elements stand for all those of a large elementwise call."""
        nbytes = sum(map(_nbytes, self.arrays))
        if self.is_elementwise and all(map(is_array, self.arrays)):
            try:
                shape = np.broadcast_shapes(*(array.shape for array in self.arrays))
            except ValueError:  # an assignment drops leading axes of length 1; else CuPy raises
                raise NotCompared(REFUSED) from None
            widest = max((array.itemsize for array in self.arrays), default=1)
            if max(nbytes, math.prod(shape) * widest) > MOST_BYTES:
                steps = [1] * len(shape)
                while math.prod(left := _lengths(shape, steps)) > SAMPLED_ELEMENTS:
                    axis = left.index(max(left))
                    steps[axis] = 2 * steps[axis] + 1  # odd, so as not to follow a tiling
                self.shape, self.steps = shape, tuple(steps)
        elif nbytes > MOST_BYTES:
            raise NotCompared(TOO_LARGE)

    def _fetch(self, array: Any) -> Any:
        if is_sparse(array):
            return self._fetch_sparse(array)
        if self.steps and array.ndim:
            array = array[tuple(slice(None, None, step) for step in self.steps[-array.ndim :])]
        if isinstance(array, np.ndarray):
            return array.copy("K")
        if place_of(array).span.nbytes > max(4 * array.nbytes, 1 << 20):  # such as a column
            with array.device, self._scratch.allocating():
                self._cuda.wait()
                array = array.copy()
        return self._cuda.to_host(array)

    def _fetch_sparse(self, matrix: Any) -> Any:
        if not is_on_device(matrix):
            return matrix.copy()
        if "scipy.sparse" not in sys.modules or not self._cuda.wait():
            raise NotCompared(NO_COUNTERPART)
        try:
            copy = matrix.get()
            if hasattr(copy, "check_format"):  # SciPy would follow a bad index out of bounds
                copy.check_format(full_check=True)
        except ValueError:
            raise NotCompared(REFUSED) from None
        return copy


def _view(array: Any, key: Any) -> Any:
    try:
        return array[key]
    except (IndexError, TypeError, ValueError):  # the user's call will raise it
        return None


def _lengths(shape: tuple[int, ...], steps: list[int]) -> list[int]:
    return [-(-length // step) for length, step in zip(shape, steps, strict=True)]


def _nbytes(array: Any) -> int:
    return int(array.nbytes if is_array(array) else 2 * getattr(array, "data", np.empty(0)).nbytes)


def _mapped(value: Any, function: Callable[[Any], Any]) -> Any:
    if isinstance(value, tuple | list):
        items = [_mapped(item, function) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, slice):
        return slice(*map(function, (value.start, value.stop, value.step)))
    if isinstance(value, dict):
        return {key: _mapped(item, function) for key, item in value.items()}
    return function(value)


def _twin_unless_array(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.dtype.hasobject:
        raise NotCompared(NO_COUNTERPART)
    is_dtype = isinstance(value, type) and issubclass(value, np.generic | int | float | complex)
    is_plain = is_dtype or isinstance(value, _PLAIN) or is_array(value) or is_sparse(value)
    return value if is_plain else twins.twin_of_value(value)


def _same(array: NDArray[Any]) -> NDArray[Any]:
    return array.copy("K")


def _changed(array: Any, change: Change) -> Any:
    if not is_sparse(array):
        return change(array)
    matrix = array.copy()
    matrix.data = change(matrix.data)
    return matrix
