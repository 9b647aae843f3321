"""Values as source code that evaluates to exactly the same."""

import ast
import math
import pickle
import struct
import sys
from typing import Any

import numpy as np

from gpudebug.errors import FormatError
from gpudebug.replay import prelude
from gpudebug.replay.data_file import DataFile
from gpudebug.replay.names import Names
from gpudebug.replay.text import dotted_name, is_name, string_literal, tuple_items
from gpudebug.store.calls import Made, Named, Pickled, Ref, Saved, Scalar, Value

MAX_INLINE_ITEMS = 200
MAX_INLINE_CHARACTERS = 20_000

_ALIASES = {"numpy": "np", "cupy": "cp"}
_IMPORTED_WITH_PARENT = {"cuda", "fft", "linalg", "ma", "polynomial", "random"}
_NAN_BITS = 0x7FF8 << 48
_ATOMS = (type(None), bool, int, float, complex, str, bytes)


class Literals:
    """Writes values as code, and collects the imports, helpers and data that the code needs."""

    def __init__(self, names: Names, data: DataFile) -> None:
        self._names, self._data = names, data
        self._paths: dict[tuple[str, str], str] = {}
        self._imports = {"import numpy as np"}
        self._helpers: set[str] = set()

    def value(self, value: Value) -> str:
        kind = type(value)
        if kind is Ref:
            return self._names[value.id]
        if kind is int:
            return repr(value) if value.bit_length() < 1000 else hex(value)
        if kind is float:
            return _float(value)
        if value is None or kind is bool:
            return repr(value)
        if kind in (tuple, list, dict, str, bytes):
            return self._stored(value) if _is_bulk(value) else self._collection(value)
        return self._other(value)

    def operand(self, value: Value) -> str:
        """A value that an operator or a dot can follow."""
        text = self.value(value)
        return f"({text})" if text[0] == "-" else text

    def subscript(self, key: Value) -> str:
        if type(key) is tuple and key:
            return tuple_items([self._index(item) for item in key])
        return self._index(key)

    def arguments(self, args: tuple[Value, ...], kwargs: tuple[tuple[str, Value], ...] = ()) -> str:
        parts = [self.value(argument) for argument in args]
        for name, value in kwargs:
            text = self.value(value)
            parts.append(f"{name}={text}" if is_name(name) else f"**{{{self.value(name)}: {text}}}")
        return ", ".join(parts)

    def dtype(self, dtype: Value) -> str:
        return self.value(_readable_dtype(dtype))

    def path(self, module: str, name: str) -> str:
        if (module, name) not in self._paths:
            prefix = "" if module == "builtins" else self._import(dotted_name(module)) + "."
            self._paths[module, name] = prefix + dotted_name(name)
        return self._paths[module, name]

    def helper(self, name: str, *args: Value, **kwargs: Value) -> str:
        """A call of a function of `runtime`. Keywords that are None are left out."""
        self._helpers.add(name)
        given = tuple(item for item in kwargs.items() if item[1] is not None)
        return f"{name}({self.arguments(args, given)})"

    def offset(self, data: Saved | bytes) -> int:
        self._helpers.add("find_data")
        return self._data.add(data)

    def set_up(self) -> str:
        """The imports and helper functions of all that was written."""
        imports, functions = prelude.helper_source({"find_data", *self._helpers})
        ordered = sorted(self._imports.union(imports), key=lambda line: (line[0] == "f", line))
        standard = [x for x in ordered if x.split()[1].split(".")[0] in sys.stdlib_module_names]
        others = [line for line in ordered if line not in standard]
        return "\n\n\n".join(["\n".join([*standard, "", *others]), *functions])

    def _import(self, module: str) -> str:
        package, dot, rest = module.partition(".")
        if package in _ALIASES:
            self._imports.add(f"import {package} as {_ALIASES[package]}")
            if rest and rest not in _IMPORTED_WITH_PARENT:
                self._imports.add(f"import {module}")
            return _ALIASES[package] + dot + rest
        if package in self._names.of_user:
            alias = self._names.fresh(module.replace(".", "_"))
            self._imports.add(f"import {module} as {alias}")
            return alias
        self._imports.add(f"import {module}")
        return module

    def _collection(self, value: Any) -> str:
        kind = type(value)
        if kind is str:
            return string_literal(value)
        if kind is bytes:
            return repr(value)
        if kind is dict:
            pairs = (f"{self.value(key)}: {self.value(item)}" for key, item in value.items())
            return f"{{{', '.join(pairs)}}}"
        items = [self.value(item) for item in value]
        return f"[{', '.join(items)}]" if kind is list else f"({tuple_items(items)})"

    def _stored(self, value: Value) -> str:
        data = pickle.dumps(value, protocol=4)
        return self.helper("load_object", self.offset(data), len(data))

    def _other(self, value: Value) -> str:
        match value:
            case Code():
                return str(value)
            case complex():
                return _complex(value)
            case slice():
                bounds = (value.start, value.stop, value.step)
                return f"slice({self.arguments(bounds[: 2 if value.step is None else 3])})"
            case Named(module, name):
                return self.path(module, name)
            case Made(Named("numpy", "dtype"), (str() as code,), ()):
                return f"np.dtype({self.dtype(code)})"
            case Made(function, args, kwargs):
                return f"{self.value(function)}({self.arguments(args, kwargs)})"
            case Scalar():
                return (
                    _number(value) or f"np.frombuffer({value.data!r}, {self.dtype(value.dtype)})[0]"
                )
            case Pickled(data, parts):
                return self.helper("load_object", self.offset(data), data.nbytes, *parts)
        if value is Ellipsis:
            return "..."
        raise FormatError(f"The recording is damaged: {value!r:.80} cannot be an argument.")

    def _index(self, key: Value) -> str:
        if type(key) is not slice:
            return self.value(key)
        bounds = ["" if x is None else self.value(x) for x in (key.start, key.stop, key.step)]
        return ":".join(bounds).removesuffix(":" if key.step is None else "")


class Code(str):
    """An argument that is source code already."""

    __slots__ = ()


def is_plain(value: Value) -> bool:
    """Whether it is made of Python's own numbers, strings and containers alone."""
    kind = type(value)
    if kind is dict:
        return is_plain(list(value.items()))
    return all(map(is_plain, value)) if kind is tuple or kind is list else kind in _ATOMS


def _is_bulk(value: Any) -> bool:
    if type(value) is str:
        return len(value) > MAX_INLINE_CHARACTERS
    first = value[0] if value and type(value) in (list, tuple) else None
    row_length = len(first) if isinstance(first, list | tuple) else 1
    return len(value) * max(row_length, 1) > MAX_INLINE_ITEMS and is_plain(value)


def _float(number: float) -> str:
    if math.isfinite(number):
        return repr(number)
    sign = "-" if math.copysign(1, number) < 0 else ""
    if math.isinf(number):
        return f"{sign}np.inf"
    (bits,) = struct.unpack("<Q", struct.pack("<d", number))
    if bits % 2**63 == _NAN_BITS:
        return f"{sign}np.nan"
    return f"np.uint64({bits:#x}).view(np.float64).item()"


def _complex(number: complex) -> str:
    # A literal such as -1j is a sum or a negation, which can change the sign of a zero.
    finite = math.isfinite(number.real) and math.isfinite(number.imag)
    if finite and repr(complex(ast.literal_eval(repr(number)))) == repr(number):
        return repr(number)
    return f"complex({_float(number.real)}, {_float(number.imag)})"


def _numeric_dtype(dtype: Value) -> np.dtype[Any] | None:
    """The dtype, if it is one that a name such as "float32" gives on every platform."""
    try:
        parsed = np.dtype(dtype) if type(dtype) is str and len(dtype) < 12 else None
    except (TypeError, ValueError, SyntaxError):
        return None
    if parsed is None or parsed.char not in "?bhilBHILefdFD" or not parsed.isnative:
        return None
    return parsed


def _readable_dtype(dtype: Value) -> Value:
    parsed = _numeric_dtype(dtype)
    return dtype if parsed is None else parsed.name


def _number(scalar: Scalar) -> str | None:
    """`np.float32(0.1)`, where that is exact."""
    dtype = _numeric_dtype(scalar.dtype)
    if dtype is None or dtype.itemsize != len(scalar.data):
        return None
    number = np.frombuffer(scalar.data, dtype)[0]
    if dtype.kind == "b":
        return f"np.{bool(number)}_"
    if dtype.kind in "iu":
        return f"np.{dtype.name}({int(number)})"
    with np.errstate(all="ignore"):
        for candidate in (type(number.item())(str(number)), number.item()):
            if dtype.type(candidate).tobytes() == scalar.data:
                text = _float(candidate) if dtype.kind == "f" else _complex(candidate)
                return f"np.{dtype.name}" + (text if text[0] == "(" else f"({text})")
    return None
