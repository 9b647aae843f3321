"""Describes the values that can be written out as code: dtypes, scalars, ranges, dates."""

import datetime
import decimal
import fractions
import zoneinfo
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from gpudebug.capture.calls.borrowed import Unreadable, host_bytes
from gpudebug.capture.calls.names import module_of, public_name
from gpudebug.store.calls import Made, Named, Scalar, Value

SIMPLE_TYPES = (type(None), type(...), bool, int, float, complex, str, bytes)
_DTYPE = Named("numpy", "dtype")
_X87_BYTES = 10 if np.finfo(np.longdouble).nmant == 63 else None


class NotCode(Exception):
    """A value cannot be put in a replay. The message says what it is: "a callback"."""


@contextmanager
def as_not_code() -> Iterator[None]:
    try:
        yield
    except Unreadable as error:
        raise NotCode(f"an array that could not be read {error}") from None


def dtype_spec(dtype: np.dtype[Any]) -> Value:
    """A value that `numpy.dtype` turns into this dtype."""
    if dtype.subdtype:
        return Made(_DTYPE, ((dtype_spec(dtype.subdtype[0]), dtype.subdtype[1]),))
    if dtype.names is not None:
        fields: list[Any] = [dtype.fields[name] for name in dtype.names]  # type: ignore[index]
        spec: Any = {
            "names": list(dtype.names),
            "formats": [dtype_spec(field[0]) for field in fields],
            "offsets": [field[1] for field in fields],
            "itemsize": dtype.itemsize,
        }
        if any(len(field) > 2 for field in fields):
            spec["titles"] = [str(field[2]) if len(field) > 2 else None for field in fields]
        if dtype.isalignedstruct:
            spec["aligned"] = True
        is_record = dtype.type is np.record
        return Made(_DTYPE, ((Named("numpy", "record"), spec) if is_record else spec,))
    if dtype.kind == "T":
        options = {"coerce": dtype.coerce}  # type: ignore[attr-defined]
        if hasattr(dtype, "na_object"):
            options["na_object"] = literal(dtype.na_object)
        return Made(Named("numpy.dtypes", "StringDType"), (), tuple(options.items()))
    if module_of(dtype.type) == "numpy":  # a dtype need not have a type
        return dtype.str
    if name := public_name(dtype.type):
        return name
    raise NotCode(f"the dtype {dtype}")


def _is_laid_out_as_scalar(kind: Any) -> bool:
    """`class Text(str, np.generic)` is not, and NumPy's methods would write over its fields."""
    while kind is not None and module_of(kind) != "numpy":
        kind = kind.__base__
    return kind is not None


def scalar_bytes(scalar: np.generic) -> bytes:
    if not _is_laid_out_as_scalar(type(scalar)):
        raise NotCode(describe(scalar))
    if isinstance(scalar, np.void) and scalar.base is not None:  # a view of one record
        with as_not_code():
            return b"".join(host_bytes(np.asarray(scalar)))
    data = scalar.tobytes()
    if _X87_BYTES and isinstance(scalar, np.longdouble | np.clongdouble):
        size = np.dtype(np.longdouble).itemsize  # what follows the number is left-over memory
        parts = [data[start : start + _X87_BYTES] for start in range(0, len(data), size)]
        return b"".join(part.ljust(size, b"\0") for part in parts)
    return data


def literal(value: Any) -> Value:
    """Describes a value that holds no other objects. Raises NotCode for any other value."""
    kind = type(value)
    if kind in SIMPLE_TYPES:
        return value
    if isinstance(value, np.dtype):
        spec = dtype_spec(value)
        return spec if isinstance(spec, Made) else Made(_DTYPE, (spec,))
    if kind in (np.str_, np.bytes_):
        return _made(kind, value.item())
    if isinstance(value, np.generic) and not value.dtype.hasobject:
        return Scalar(dtype_spec(value.dtype), scalar_bytes(value))
    if kind is range:
        return _made(kind, value.start, value.stop, value.step)
    if kind is bytearray:
        return _made(kind, bytes(value))
    if kind is fractions.Fraction:
        return _made(kind, value.numerator, value.denominator)
    if kind is decimal.Decimal:
        return _made(kind, str(value))
    if kind is datetime.timedelta:
        return _made(kind, value.days, value.seconds, value.microseconds)
    if kind is datetime.date:
        return _made(kind, *value.timetuple()[:3])
    if kind is datetime.datetime and value.tzinfo is None:
        return _made(kind, *value.timetuple()[:6], value.microsecond)
    if kind is datetime.timezone:
        return _made(kind, literal(value.utcoffset(None)))
    if kind is zoneinfo.ZoneInfo and value.key:
        return _made(kind, value.key)
    if name := public_name(value):
        return name
    raise NotCode(describe(value))


def describe(value: Any) -> str:
    """A short description that, unlike `repr`, runs none of the value's own code."""
    kind = type(value)
    if kind.__name__ in ("function", "method", "partial"):
        return "a callback"
    if isinstance(value, type):
        return f"the class {value.__qualname__}"
    if hasattr(kind, "__next__") and not hasattr(kind, "read"):
        return "an iterator"
    if hasattr(kind, "read") or hasattr(kind, "write") or hasattr(kind, "__fspath__"):
        return "a file"
    if "Pointer" in kind.__name__ or "Memory" in kind.__name__ or "ctypes" in kind.__module__:
        return "a raw pointer"
    return f"an object of class {kind.__qualname__}"


def _made(kind: type, *args: Value) -> Made:
    return Made(Named(kind.__module__, kind.__name__), args)
