"""Decides whether the GPU's result differs from NumPy's, and whether rounding explains it.

Rounding explains an error that is no larger than NumPy's own against a float64 run, or than what
that run does when the last digit of each input is changed. The latter also works for float64.
"""

import enum
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpudebug.analysis.tensors.compare.tolerance import MAX_ACCUMULATED_RTOL, Precision, precision
from gpudebug.capture.calls import effects
from gpudebug.libraries.cupy.against.host_call import Change, HostCall, is_sparse
from gpudebug.libraries.cupy.against.twins import NO_COUNTERPART, REFUSED, NotCompared

Array = NDArray[Any]
ROOM = 16  # times the error that one rounding of the inputs or of the largest value causes
NUMPYS_ROOM = 4  # times NumPy's own error
NUDGED_RUNS = 2
PLAINLY_ROUNDING = 1e-3  # as a share of the largest value
_NARROW = {"float16": "f8", "bfloat16": "f8", "float32": "f8", "complex64": "c16"}


class How(enum.IntEnum):
    """How two results differ, from the least serious on."""

    ROUNDING = enum.auto()
    FORM = enum.auto()  # the same values in another dtype or shape
    EQUIVALENT = enum.auto()
    VALUES = enum.auto()
    SHAPE = enum.auto()
    RAISES = enum.auto()


@dataclass(frozen=True)
class Difference:
    """`gpu` and `host` are the worst element, or else text that stands for the whole."""

    how: How
    gpu: Any = ""
    host: Any = ""
    output: int = 0  # among the results, which the operands that were written follow
    index: tuple[int, ...] = ()
    count: int = 0
    size: int = 0
    share: float = 0.0  # the worst element's error, as a part of its value or of the largest
    wide: Callable[[], Any] = lambda: None  # that element in a float64 run, if that is wider


class Judge:
    """Of one call, once it has run on the GPU. It runs on the host as often as that takes."""

    def __init__(self, call: HostCall, result: Any) -> None:
        self._call, self._result = call, result
        self._fetched = call.fetch(result)
        self.written: list[int] = []  # positions in the call's `arrays`
        self.results = len(_flat(self._fetched))
        self._terms = max((copy.size for copy in call.copies.values()), default=1)

    def difference(self) -> Difference | None:
        """The most serious one."""
        call = self._call
        try:
            result, left = call.run()
        except (NotCompared, MemoryError):
            raise
        except Exception as error:
            if not self._blames_the_data(error):
                raise NotCompared(REFUSED) from None
            return Difference(How.RAISES, host=f"{type(error).__name__}: {error}")
        self.written = call.written(self._result, left)
        on_gpu = [call.fetch(x) if i in self.written else None for i, x in enumerate(call.arrays)]

        def plain(result: Any, left: list[Any]) -> list[Any]:
            return [*_flat(result), *(left[position] for position in self.written)]

        found = self._compare(plain(self._fetched, on_gpu), plain(result, left), plain)
        # Where the result is not unique, a rerun may also differ, and so excuse any difference.
        if found and found.share > PLAINLY_ROUNDING * (found.how is How.ROUNDING):
            if not (theirs := call.invariants(result, left)):
                return found
            ours = call.invariants(self._fetched, on_gpu)
            common = self._compare(ours, theirs, call.invariants) if ours else found
            is_right = ours and (not common or common.how < How.VALUES)
            return replace(found, how=How.EQUIVALENT if is_right else How.VALUES)
        return found

    def _blames_the_data(self, error: Exception) -> bool:
        """Or else NumPy lacks an option or a dtype that CuPy has, which is no difference."""
        if isinstance(error, IndexError | np.linalg.LinAlgError):
            return True
        for harmless in (np.ones_like, np.zeros_like):
            try:
                self._call.run(functools.partial(_filled, harmless))
            except Exception:
                continue
            return True
        return False

    def _compare(
        self, gpu: list[Any], host: list[Any], outputs: Callable[..., Any]
    ) -> Difference | None:
        if len(gpu) != len(host):
            raise NotCompared(NO_COUNTERPART)

        @functools.cache
        def rerun(change: Change) -> list[Any]:
            try:
                found = outputs(*self._call.run(change)) or []
            except MemoryError:
                raise
            except Exception:  # a nudge can take an input out of the function's domain
                return []
            return found if len(found) == len(host) else []

        differences = []
        for output, (ours, theirs) in enumerate(zip(gpu, host, strict=True)):
            pair = _Pair(ours, theirs, lambda change, at=output: rerun(change)[at : at + 1])  # type: ignore[misc]
            if found := self._compare_pair(pair):
                differences.append(replace(found, output=output))
        return max(differences, key=lambda each: (each.how, each.share), default=None)

    def _compare_pair(self, pair: "_Pair") -> Difference | None:
        if (mismatch := pair.mismatch) and mismatch.how is How.SHAPE:
            return mismatch
        gpu, host = pair.gpu, pair.host
        at = np.flatnonzero(_unequal(gpu, host))
        if not at.size:
            return mismatch
        is_discrete = gpu.dtype.kind not in "fc" and host.dtype.kind not in "fc"
        how = How.ROUNDING
        real = self._unexplained_integers(pair, at) if is_discrete else self._unexplained(pair, at)
        if real.size:
            how, at = How.VALUES, real
        elif mismatch:
            return mismatch
        errors = _distance(gpu[at], host[at])
        worst, error = int(at[errors.argmax()]), float(errors.max())
        scale = _largest(host) or _largest(gpu) or 1.0
        return Difference(
            *(how, gpu[worst], host[worst], 0, pair.index(worst), at.size, gpu.size),
            share=min(error / scale, 1.0),
            wide=functools.partial(self._wide_element, pair, worst),
        )

    def _wide_element(self, pair: "_Pair", at: int) -> Any:
        is_narrow = any(dtype.name in _NARROW for dtype in self._dtypes(pair))
        wide = pair.again(_widened) if is_narrow else None
        return None if wide is None else wide[at]

    def _dtypes(self, pair: "_Pair") -> list[np.dtype[Any]]:
        return [*pair.dtypes, *(copy.dtype for copy in self._call.copies.values())]

    def _coarsest(self, pair: "_Pair") -> Precision:
        return max(precision("float64"), *(precision(dtype.name) for dtype in self._dtypes(pair)))

    def _unexplained(self, pair: "_Pair", at: Array) -> Array:
        """Those of these floats that rounding does not explain."""
        rtol, epsilon, smallest = self._coarsest(pair)
        is_elementwise, terms = self._call.is_elementwise, max(self._terms, pair.host.size)
        room: Any = smallest / epsilon  # a GPU flushes what is below the normal numbers to zero
        if not is_elementwise:
            # The errors of n additions grow as sqrt(n), and follow the largest of the values.
            growth = max(ROOM, math.sqrt(terms)) * epsilon
            room += min(growth, MAX_ACCUMULATED_RTOL) * _largest(pair.host)

        def beyond(reference: Array, room: Any) -> Array:
            values = reference[at]
            allowed = room + rtol * np.nan_to_num(abs(values * np.float64(1)), posinf=0.0)
            return at.compress(_distance(pair.gpu[at], values) > allowed)

        if not (at := beyond(pair.host, room)).size:
            return at
        wide = pair.again(_widened)
        wide = pair.host if wide is None else wide
        errors = _finite(_distance(pair.host, wide)) * NUMPYS_ROOM
        for nudge in _nudges(epsilon):
            if (nudged := pair.again(nudge)) is None:
                continue
            moved = _finite(_distance(nudged, wide))
            if is_elementwise:  # a jump, as of `floor`, would excuse anything
                moved[moved > math.sqrt(epsilon) * np.maximum(abs(wide), 1)] = 0
            errors = np.maximum(
                errors, moved * max(ROOM, math.sqrt(terms) / 8 * (not is_elementwise))
            )
        return beyond(wide, room + (errors[at] if is_elementwise else errors.max()))

    def _unexplained_integers(self, pair: "_Pair", at: Array) -> Array:
        """Floats can be behind integers, as in a histogram or in a filter of an 8-bit image."""
        call, gpu = self._call, pair.gpu[at]
        if call.name == "astype" or (wide := pair.again(_widened)) is None:
            return at
        is_explained = gpu == wide[at]
        if call.is_elementwise or call.name.startswith(("arg", "nanarg")):
            return at.compress(~is_explained)
        if any(dtype.kind == "f" for dtype in self._dtypes(pair)):
            runs = (pair.again(nudge) for nudge in _nudges(self._coarsest(pair).epsilon))
            moved = max((_distance(run, wide).max() for run in runs if run is not None), default=0)
            is_explained |= _distance(gpu, wide[at]) <= min(moved, ROOM) * (gpu.dtype != bool)
        exact = None if is_explained.all() else pair.again(_as_floats)
        if exact is not None and exact.dtype.kind == "f":
            # Each pass over an axis truncates once. An exact function gives whole numbers.
            passes = max(len(pair.shape), 1)
            if (exact % 1).any():
                is_explained |= _distance(gpu, exact[at]) <= passes
        return at.compress(~is_explained)


class _Pair:
    """One output of the GPU's beside NumPy's, as flat arrays."""

    def __init__(self, gpu: Any, host: Any, rerun: Callable[[Change], list[Any]]) -> None:
        self._rerun = rerun
        self._stored: Any = None  # of sparse matrices: the rows and columns that either one stores
        has_dtypes = hasattr(gpu, "dtype") and hasattr(host, "dtype")
        gpu, host = (x if is_sparse(x) else np.asarray(x) for x in (gpu, host))
        self.dtypes, self.shape = (gpu.dtype, host.dtype), host.shape
        forms = f"{gpu.dtype} of shape {gpu.shape}", f"{host.dtype} of shape {host.shape}"
        self.mismatch = None
        if [n for n in gpu.shape if n != 1] != [n for n in host.shape if n != 1]:
            self.mismatch = Difference(How.SHAPE, *forms)
            return
        if gpu.shape != host.shape:
            self.mismatch = Difference(How.FORM, *forms)
        elif has_dtypes and gpu.dtype != host.dtype:
            self.mismatch = Difference(How.FORM, str(gpu.dtype), str(host.dtype))
        if is_sparse(gpu) and is_sparse(host):
            self._stored = ((gpu != 0) + (host != 0)).nonzero()
        self.gpu, self.host = self._numbers(gpu), self._numbers(host)

    def again(self, change: Change) -> Array | None:
        """NumPy's output from changed inputs, if that has the same shape."""
        found = (x for x in self._rerun(change) if np.shape(x) == self.shape)
        return next(map(self._numbers, found), None)

    def index(self, at: int) -> tuple[int, ...]:
        if self._stored:
            return tuple(int(axis[at]) for axis in self._stored)
        return tuple(map(int, np.unravel_index(at, self.shape)))

    def _numbers(self, value: Any) -> Array:
        if self._stored:
            value = value.tocsr()[self._stored] if self._stored[0].size else np.empty(0)
        array = np.asarray(value.toarray() if is_sparse(value) else value).ravel()
        if array.dtype.kind in "biufc":
            return array
        if not precision(array.dtype.name).epsilon:  # an object, such as a spline
            raise NotCompared(NO_COUNTERPART)
        return array.astype(np.float32)


def _flat(result: Any) -> list[Any]:
    """A list of numbers counts as one array, as the two libraries differ in that."""
    leaves = [leaf for leaf in effects.leaves(result) if leaf is not None]
    is_numbers = all(isinstance(x, np.ndarray | np.number | int | float) for x in leaves)
    if len(leaves) > 1 and is_numbers and not any(map(np.ndim, leaves)):
        return [np.array(leaves)]
    return leaves


def _unequal(a: Array, b: Array) -> Array:
    unequal: Array = a != b
    return unequal & ~((a != a) & (b != b)) if unequal.any() else unequal


def _distance(a: Array, b: Array) -> Array:
    """Infinite where only one is NaN."""
    wide = complex if "c" in (a.dtype.kind, b.dtype.kind) else float
    found = np.nan_to_num(abs(a.astype(wide) - b.astype(wide)), nan=np.inf, posinf=np.inf)
    return np.where(_unequal(a, b), found, 0.0)


def _finite(values: Array) -> Array:
    return np.where(np.isfinite(values), values, 0)


def _largest(values: Array) -> float:
    return float(abs(_finite(values) * 1.0).max(initial=0))


def _widened(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.astype(_NARROW.get(value.dtype.name, value.dtype))
    is_dtype = not isinstance(value, str) or value in (*_NARROW, "f2", "f4", "c8", "f")
    return _NARROW.get(np.dtype(value).name, value) if is_dtype else value


def _as_floats(value: Any) -> Any:
    is_integers = isinstance(value, np.ndarray) and value.dtype.kind in "iu"
    return value.astype(float) if is_integers else _widened(value)


def _filled(like: Callable[[Array], Array], value: Any) -> Any:
    return like(value) if isinstance(value, np.ndarray) else value


@functools.cache
def _nudges(epsilon: float) -> list[Change]:
    return [functools.partial(_nudged, epsilon, seed) for seed in range(NUDGED_RUNS)]


def _nudged(epsilon: float, seed: int, value: Any) -> Any:
    wide = _widened(value)
    if isinstance(wide, np.ndarray) and wide.dtype.kind in "fc":
        # Seeded by the values too, or the two sides of a difference would move together.
        entropy = [seed, *wide.flat[:4].tobytes()]
        signs = np.random.default_rng(entropy).integers(0, 2, wide.shape) * 2 - 1
        wide *= 1 + epsilon * signs
    return wide
