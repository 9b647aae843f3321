"""Which installed package a name in the user's code stands for. None of the user's code runs."""

import inspect
import sys
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from gpudebug.store.filenames import is_user_file


def package_of_name(dotted_name: str, namespace: dict[str, Any]) -> str:
    """`numba` for a jitted function, `scipy` for `tree.query`; "" if that is not known."""
    first, *attributes = dotted_name.split(".")
    value = namespace.get(first)
    package = _package_of(value)
    for attribute in attributes:
        if (value := inspect.getattr_static(value, attribute, None)) is None:
            break
        package = _package_of(value) or package
    return package


def _package_of(value: Any) -> str:
    kind = type(value)
    if issubclass(kind, ModuleType):
        name = inspect.getattr_static(value, "__name__", None)
    elif kind in (FunctionType, BuiltinFunctionType):
        name = value.__module__
    else:
        name = type.__dict__["__module__"].__get__(value if issubclass(kind, type) else kind)
    package = name.partition(".")[0] if type(name) is str else ""
    file = inspect.getattr_static(sys.modules.get(package), "__file__", None)
    is_installed = type(file) is str and not is_user_file(file)
    return package if is_installed and package not in sys.stdlib_module_names else ""
