"""Looking at objects without running their code.

`isinstance`, attribute access, `repr` and even hashing a class can all call into the user's code.
"""

import sys
from collections.abc import Iterator
from types import FrameType, ModuleType
from typing import Any

from gpudebug.heap import _graph

_MAX_KEY_LENGTH = 60


def is_a(value: Any, kind: type | tuple[type, ...]) -> bool:
    return issubclass(type(value), kind)


def derives(kind: type, bases: tuple[type, ...]) -> bool:
    """For bases that may be abstract: `issubclass` would hash `kind`, by its metaclass's method."""
    return any(type.__subclasscheck__(base, kind) for base in bases)


def field(owner: type, name: str, value: Any) -> Any:
    """`value.name` as `owner` defines it, whatever a subclass puts in its place."""
    return vars(owner)[name].__get__(value)


def type_name(value: Any) -> str:
    return str(field(type, "__name__", type(value)))


def class_dicts(value: Any) -> list[Any]:
    return [field(type, "__dict__", kind) for kind in field(type, "__mro__", type(value))]


def attributes(value: Any) -> dict[Any, Any]:
    """A copy of the instance's own attributes."""
    own = field(type, "__dict__", value) if is_a(value, type) else _graph.attributes(value)
    items = dict.items(own) if is_a(own, dict) else own.items()
    return {name: item for name, item in list(items) if type(name) is str}


def members_of(module: str) -> dict[str, Any]:
    """Of a loaded module. Any `getattr` on one that is loaded lazily would import it."""
    found: dict[str, Any] = _graph.attributes(sys.modules.get(module))
    return found


def loaded(module: str, *names: str) -> tuple[Any, ...]:
    """Those of a module's classes that exist, if the user has imported it."""
    found = members_of(module)
    return tuple(found[name] for name in names if name in found)


def module_dicts() -> dict[str, dict[str, Any]]:
    modules = list(sys.modules.items())
    return {name: _graph.attributes(module) for name, module in modules if is_a(module, ModuleType)}


def frame_variables(frame: FrameType) -> Iterator[tuple[str, Any]]:
    code = frame.f_code
    for name in dict.fromkeys(code.co_varnames + code.co_cellvars + code.co_freevars):
        if (value := _graph.frame_variable(frame, name)) is not None:
            yield name, value


def literal(key: Any, depth: int = 0) -> str:
    """A dictionary key as one would type it, or else the name of its type."""
    kind = type(key)
    if kind is int:
        return repr(key) if key.bit_length() < 128 else "<int>"
    if kind is str or kind is bytes:
        return f"{key[:_MAX_KEY_LENGTH]!r}…" if len(key) > _MAX_KEY_LENGTH else repr(key)
    if kind is float or kind is bool or key is None:
        return repr(key)
    if kind is tuple and len(key) <= 6 and depth < 2:
        parts = [literal(part, depth + 1) for part in key]
        return f"({parts[0]},)" if len(parts) == 1 else f"({', '.join(parts)})"
    if field(type, "__module__", kind) == "numpy" and is_a(key, sys.modules["numpy"].generic):
        return literal(key.item(), depth + 1)
    return f"<{type_name(key)}>"
