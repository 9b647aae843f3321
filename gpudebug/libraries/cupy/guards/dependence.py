"""Finds out whether a call's result depends on blanks, by repeating it with others in their place.

That is exact where a rule for each routine would not be: `where(filled, buffer, 0)` and
`buffer[filled]` do not depend on them, and `buffer.argmax()` does, though it shows no NaN.
"""

import enum
import operator
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from gpudebug.capture.calls import effects
from gpudebug.capture.calls.memory import is_array, is_device_array
from gpudebug.capture.checks.calls import CheckedCall
from gpudebug.cuda_errors import sticky_raised
from gpudebug.libraries.cupy.guards import patterns
from gpudebug.store.calls import Form

_PLAIN = (int, float, complex, str, slice, range, type, np.dtype, np.generic, np.ndarray)
_OPERATORS: dict[str, Callable[..., Any]] = {"divmod": divmod, "bool": bool}


class Use(enum.Enum):
    NONE = enum.auto()
    MOVES = enum.auto()  # blanks are in what it gives, unchanged
    SPREADS = enum.auto()  # it gives NaN for each blank, and nothing else depends on them
    DEPENDS = enum.auto()
    DEPENDS_IN_PART = enum.auto()  # some elements of what it gives do


def function_of(call: CheckedCall) -> Callable[..., Any] | None:
    """What takes the call's operands; None if it cannot be repeated without harm."""
    target, operands = call.place.target, call.operands
    if not call.is_traced or "random" in call.place.scopes[0]:
        return None
    if target.name == "__call__":
        is_pure = effects.is_kernel(operands[0]) and not effects.is_raw(operands[0])
        return operator.call if is_pure else None
    is_ufuncs = target.form is Form.METHOD and type(operands[0]).__name__ == "ufunc"
    if not all(map(_is_plain, effects.leaves(operands[is_ufuncs:]))):
        return None
    if target.form is Form.METHOD:
        return lambda receiver, *args, **kwargs: getattr(receiver, target.name)(*args, **kwargs)
    if target.form is Form.FUNCTION:
        return call.function  # type: ignore[no-any-return]
    return _OPERATORS.get(target.name) or getattr(operator, target.name, None)


def use_of(
    call: CheckedCall, function: Callable[..., Any], partial: Any, written: list[Any]
) -> Use:
    """`partial` is the operand that has blanks. The call runs on copies only."""

    def run(choice: int | None) -> list[Any] | None:
        copies: dict[int, Any] = {}
        operands = _copied(call.operands, copies)
        if choice is not None:
            patterns.replace_blanks(copies[id(partial)], _stand_ins(partial.dtype)[choice])
        args = operands[: len(call.args)]
        try:
            result = function(*args, **dict(zip(call.keywords, operands[len(args) :], strict=True)))
        except Exception as error:
            if isinstance(error, MemoryError) or sticky_raised(error):
                raise
            return None
        given = [*effects.leaves(result), *(copies[id(array)] for array in written)]
        return [_Fetched(each.get()) if is_device_array(each) else each for each in given]

    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        found, base = Use.NONE, run(None)
        for choice in range(3) if base is not None else ():
            if (use := _compare(base, run(choice))) is Use.MOVES:
                found = use
            elif use is not Use.NONE:  # unless no two runs agree
                return use if _compare(base, run(None)) is Use.NONE else found
    return found


class _Fetched:
    """A result that stays on the device, where its blanks can be followed."""

    def __init__(self, values: Any) -> None:
        self.values = values


def _is_plain(value: Any) -> bool:
    return value is None or value is ... or is_device_array(value) or isinstance(value, _PLAIN)


def _copied(value: Any, copies: dict[int, Any]) -> Any:
    if isinstance(value, tuple | list):
        return (list if isinstance(value, list) else tuple)(_copied(x, copies) for x in value)
    if isinstance(value, dict):
        return {key: _copied(item, copies) for key, item in value.items()}
    if is_array(value) and id(value) not in copies:
        copies[id(value)] = value.copy(order="K")
    return copies.get(id(value), value)


def _stand_ins(dtype: np.dtype[Any]) -> tuple[Any, ...]:
    if dtype.kind in "fc":
        large = np.finfo(dtype).max / 4
        return 0, large, -large
    return 0, 1, 0 if dtype.kind == "b" else np.iinfo(dtype).max // 2


def _compare(base: Any, other: list[Any] | None) -> Use:
    if other is None:
        return Use.NONE
    if len(base) != len(other):
        return Use.DEPENDS
    uses = set(map(_compare_one, base, other))
    order = Use.DEPENDS, Use.DEPENDS_IN_PART, Use.SPREADS, Use.MOVES
    return next((use for use in order if use in uses), Use.NONE)


def _compare_one(base: Any, other: Any) -> Use:
    if is_followed := isinstance(base, _Fetched) and isinstance(other, _Fetched):
        base, other = base.values, other.values
    if not (isinstance(base, np.ndarray) and isinstance(other, np.ndarray)):
        return Use.NONE if repr(base) == repr(other) else Use.DEPENDS
    if (base.shape, base.dtype) != (other.shape, other.dtype):
        return Use.DEPENDS
    is_followed &= base.ndim > 0  # a sum that is the pattern has not just moved it
    base, other = np.atleast_1d(base, other)
    if base.dtype.kind in "fc":  # atomic additions round differently each time
        differs = ~np.isclose(base, other, rtol=1e-3, atol=0, equal_nan=True)
    else:
        differs = base != other
    if not differs.any():
        return Use.NONE
    spreads = is_followed and base.dtype.kind in "fc" and (differs == np.isnan(base)).all()
    if is_followed and (pattern := patterns.pattern_of(base.dtype)):
        for part in patterns.bits(base):
            differs &= part != pattern.blank
    if not differs.any():
        return Use.MOVES
    if differs.all():
        return Use.DEPENDS
    return Use.SPREADS if spreads else Use.DEPENDS_IN_PART
