"""Integer arithmetic that wrapped around, and casts that lost the value.

The minima and maxima of the operands clear most calls. The rest are worked out again in float64.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpudebug.analysis.tensors.nonfinite.calls import CHUNK_ELEMENTS, Buffer, HostValues, Tensor
from gpudebug.analysis.tensors.statistics import host_statistics
from gpudebug.capture.calls import _taps
from gpudebug.capture.tensors.codes import Arithmetic
from gpudebug.store.calls import Form, Target

MAX_FETCHED_BYTES = 256 << 20  # from a device, or widened to float64 at once
_NAMES = {
    Arithmetic.ADD: "add iadd",
    Arithmetic.SUBTRACT: "subtract sub isub",
    Arithmetic.MULTIPLY: "multiply mul imul",
    Arithmetic.DIVIDE: "divide truediv itruediv",
    Arithmetic.NEGATE: "negative neg",
    Arithmetic.ABSOLUTE: "absolute abs",
    Arithmetic.SQUARE: "square",
    Arithmetic.POWER: "power pow ipow",
    Arithmetic.SHIFT: "left_shift lshift ilshift",
    Arithmetic.SUM: "sum cumsum nansum nancumsum cumulative_sum trace",
    Arithmetic.PRODUCT: "prod cumprod nanprod nancumprod cumulative_prod",
    Arithmetic.DOT: "dot matmul imatmul inner vdot outer tensordot convolve correlate kron",
    Arithmetic.DIFFERENCE: "diff ediff1d",
    Arithmetic.CAST: "astype array asarray asanyarray ascontiguousarray setitem copyto",
}
_BY_NAME = {name: arithmetic for arithmetic, names in _NAMES.items() for name in names.split()}
_BINARY = (
    *(Arithmetic.ADD, Arithmetic.SUBTRACT, Arithmetic.MULTIPLY, Arithmetic.DIVIDE),
    *(Arithmetic.POWER, Arithmetic.SHIFT, Arithmetic.DOT),
)
_ELEMENTWISE: dict[Arithmetic, Any] = {
    Arithmetic.ADD: np.add,
    Arithmetic.SUBTRACT: np.subtract,
    Arithmetic.MULTIPLY: np.multiply,
    Arithmetic.NEGATE: np.negative,
    Arithmetic.ABSOLUTE: np.absolute,
    Arithmetic.SQUARE: np.square,
    Arithmetic.POWER: np.power,
    Arithmetic.SHIFT: lambda value, bits: value * np.exp2(bits),
    Arithmetic.CAST: np.trunc,
}
_PACKAGES = ("numpy", "cupy", "builtins", "operator", "pandas", "xarray")

Operand = Tensor | int | float


class Wrong(NamedTuple):
    """The elements of a result that are not what the arithmetic gives."""

    how_many: int  # 0 if that is not known
    of: int
    position: tuple[int, ...] | None  # of the first, if the values were there
    exact: float | None


def arithmetic_of(target: Target, function: Any, module: str) -> Arithmetic:
    if isinstance(function, type) and issubclass(function, np.integer):
        return Arithmetic.CAST
    is_known = target.form is Form.OPERATOR or module.partition(".")[0] in _PACKAGES
    if not is_known or target.form is Form.GETATTR or "random" in module:
        return Arithmetic.NONE
    return _BY_NAME.get(target.name, Arithmetic.NONE)


def operand_count(arithmetic: Arithmetic) -> int:
    return 2 if arithmetic in _BINARY else 1


def stacked(tensors: Sequence[Tensor]) -> Tensor | None:
    """The items that Python's `sum` adds up, as one tensor."""
    is_small = 8 * sum(tensor.size for tensor in tensors) <= MAX_FETCHED_BYTES
    arrays: list[Any] = [_on_host(tensor) for tensor in tensors if is_small]
    if not arrays or any(each is None or each.shape != tensors[0].shape for each in arrays):
        return None
    values = HostValues(np.stack(arrays), is_copy=True)
    whole = Tensor(values.array.dtype, values.array.shape, "host", Buffer(), None, values)
    whole.reading.statistics = values.statistics()
    return whole


def is_sure_to_fit(
    arithmetic: Arithmetic, operands: Sequence[Operand], dtype: np.dtype[Any]
) -> bool:
    """Also true if there are no statistics to go by."""
    ranges: list[tuple[float, float, float]] = []
    for operand in operands:
        if not isinstance(operand, Tensor):
            ranges.append((float(np.clip(operand, -1e300, 1e300)),) * 2 + (1,))
        elif found := operand.reading.statistics:
            ranges.append((np.nan if operand.is_nonfinite else found.min, found.max, operand.size))
        else:
            return True
    return _taps.fits(arithmetic, ranges[0], ranges[-1], dtype.num)


def find_wrong(
    arithmetic: Arithmetic,
    name: str,
    operands: Sequence[Operand],
    others: tuple[Sequence[Any], dict[str, Any]],
    output: Tensor,
) -> Wrong | None:
    """`others` are the further arguments of a reduction. None also if the values are gone."""
    given = [_on_host(operand) for operand in operands]
    if any(each is None or each.dtype.kind == "c" for each in given):
        return None
    is_cast = arithmetic is Arithmetic.CAST
    got = np.zeros((), output.dtype) if is_cast else _on_host(output)
    if got is None:
        return None
    with np.errstate(all="ignore"):
        try:
            if arithmetic in _ELEMENTWISE:
                return _compare(_ELEMENTWISE[arithmetic], given, got)
            if max(each.size for each in given) * 8 > MAX_FETCHED_BYTES:  # type: ignore[union-attr]
                return None
            args, kwargs = others
            kwargs = {key: value for key, value in kwargs.items() if key not in ("dtype", "out")}
            function = getattr(np, "matmul" if name == "imatmul" else name)
            exact = np.asarray(function(*(np.asarray(x, "f8") for x in given), *args, **kwargs))
            return _compare(np.positive, [exact], got) if exact.shape == got.shape else None
        except (TypeError, ValueError):  # a container's method, which NumPy spells otherwise
            return None


def infer_wrong(
    arithmetic: Arithmetic, operands: Sequence[Operand], output: Tensor
) -> Wrong | None:
    """The same from the statistics alone, for a call on a device whose values are gone.

    The extremes of one operand meet those of the other if that is constant, and the mean of a sum
    is off by a whole turn for each element that wrapped around.
    """
    limits, found = np.iinfo(output.dtype), output.reading.statistics
    given = [
        x.reading.statistics if isinstance(x, Tensor) else host_statistics(float(x))
        for x in operands
    ]
    known = [each for each in given if each]
    if arithmetic not in _ELEMENTWISE or len(known) < len(given) or not found:
        return None
    if sum(each.min != each.max for each in known) <= 1:
        ends = [
            np.array([each.min, each.max, np.nan if each.nan_count else each.max]) for each in known
        ]
        with np.errstate(all="ignore"):
            exact = _ELEMENTWISE[arithmetic](*ends)
        wrong = [x for x in exact if not limits.min <= x <= float(limits.max)]
        return Wrong(0, output.size, None, float(wrong[0])) if wrong else None
    if arithmetic in (Arithmetic.ADD, Arithmetic.SUBTRACT):
        error = found.mean - _ELEMENTWISE[arithmetic](known[0].mean, known[1].mean)
        if count := round(abs(error) * output.size / 2.0**limits.bits):
            return Wrong(count, output.size, None, None)
    return None


def _on_host(operand: Operand) -> NDArray[Any] | None:
    if not isinstance(operand, Tensor):
        return np.array(float(np.clip(operand, -1e300, 1e300)))
    if type(operand.values) is HostValues:
        return operand.values.array
    if operand.values is None or operand.nbytes > MAX_FETCHED_BYTES or not operand.size:
        return None
    return np.concatenate([chunk.copy() for chunk in operand.values.chunks()]).reshape(
        operand.shape
    )


def _compare(compute: Any, given: list[Any], got: NDArray[Any]) -> Wrong | None:
    limits, count, done, first = np.iinfo(got.dtype), 0, 0, None
    shape = np.broadcast_shapes(got.shape, *(each.shape for each in given))
    flags = ["external_loop", "buffered", "zerosize_ok"]
    wide = ["f8"] * (len(given) + 1)
    walk: Any = np.nditer(  # type: ignore[call-overload]
        [*given, got], flags, None, wide, "C", "unsafe", buffersize=CHUNK_ELEMENTS
    )
    for *values, result in walk:
        exact = compute(*values)
        # Near the ends of 64 bits a float64 is not exact, but then it is close to the result.
        is_wrong = ~((exact >= limits.min) & (exact < limits.max + 1))
        is_wrong &= ~(abs(exact - result) < abs(exact) * 2**-40)
        if first is None and is_wrong.any():
            first = done + int(is_wrong.argmax()), float(exact[is_wrong.argmax()])
        count, done = count + int(is_wrong.sum()), done + len(exact)
    if first is None:
        return None
    return Wrong(count, done, tuple(map(int, np.unravel_index(first[0], shape))), first[1])
