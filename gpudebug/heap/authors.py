"""Tells the objects of libraries' classes from those of the user's."""

import sys
from types import FrameType, FunctionType
from typing import Any

from gpudebug.heap import inert
from gpudebug.store.filenames import is_user_file

USER = "__main__"
_HEAP_TYPE = 1 << 9


def author(value: Any) -> str:
    """The package that defines its class or its code; USER; or "" for a list and the like."""
    kind = type(value)
    if kind is FunctionType or kind is FrameType:
        code = value.__code__ if kind is FunctionType else value.f_code
        return USER if is_user_file(code.co_filename) else ""
    name = inert.field(type, "__module__", kind) if _has_module(kind) else USER
    if type(name) is not str or name == "builtins":
        return USER if inert.field(type, "__flags__", kind) & _HEAP_TYPE else ""
    package = name.partition(".")[0]
    file = inert.attributes(sys.modules.get(package)).get("__file__")
    if name == USER or (type(file) is str and is_user_file(file)):
        return USER
    return package


def _has_module(kind: type) -> bool:
    is_made = inert.field(type, "__flags__", kind) & _HEAP_TYPE
    return not is_made or "__module__" in inert.field(type, "__dict__", kind)
