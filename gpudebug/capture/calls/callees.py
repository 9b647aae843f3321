"""Decides which types and callables are traced, and what the taps must know about each."""

import enum
import inspect
import random
import sys
from contextlib import suppress
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from gpudebug.capture.calls import _taps, effects
from gpudebug.capture.calls.codes import Action, Kind, Scope
from gpudebug.capture.calls.memory import is_array
from gpudebug.capture.calls.names import (
    LIBRARIES,
    is_importable_in_replay,
    is_installed,
    module_of,
    package_of,
    public_name,
)
from gpudebug.capture.calls.randomness import global_generator
from gpudebug.heap.inert import members_of
from gpudebug.store.calls import Form, Target
from gpudebug.store.filenames import is_entered, is_user_file

# Code from these modules never writes to an array that it is given.
_QUIET_PACKAGES = frozenset(
    {"builtins", "math", "cmath", "itertools", "collections", "_collections", "fractions", "abc"}
    | {"decimal", "datetime", "re", "types", "typing", "dataclasses", "enum", "string", "_bisect"}
)
_QUIET_FUNCTIONS = frozenset(("time", name) for name in ("time", "perf_counter", "monotonic"))
_WRITABLE_BUILTINS = (memoryview, bytearray, type(object().__str__))
_HEAP_TYPE = 1 << 9
_RUNS_OTHER_CODE = ("exec", "eval", "__import__")
_BUILTINS_ON_ARRAYS = frozenset(
    {"abs", "bool", "int", "float", "complex", "round", "pow", "divmod", "sum", "min", "max"}
    | {"any", "all", "iter", "next", "getattr", "setattr"}
)
# Parts of the traced libraries that compute nothing, or that run the user's code as their job.
_UNTRACED_MODULES = (
    *("cupy.cuda.memory", "cupy.cuda.pinned_memory", "cupy.cuda.nvtx", "cupy_backends.cuda.libs"),
    *("cupyx.profiler", "numpy.ctypeslib", "numpy.f2py", "numpy._core._internal", "numpy._typing"),
)
_UNTRACED_NAMES = ("get_default_memory_pool", "get_default_pinned_memory_pool", "get_array_module")
_CONSTANT_TYPES = ("ufunc", "_ArrayFunctionDispatcher", "finfo", "iinfo", "fortran")


class Callee(NamedTuple):
    """How the taps should treat calls of one callable."""

    scope: Scope
    action: Action
    target: Target | None = None  # for untraced code, only what to call it
    written: int = 0  # a bit for each positional operand
    special: bool = False  # if quiet: it is Python's own, and may run a callable that it is given
    takes_self: bool = False


def kind_of_type(kind: type) -> Kind:
    if issubclass(kind, np.generic):
        if issubclass(kind, np.flexible):
            return Kind.LIBRARY if issubclass(kind, np.void) else Kind.PLAIN
        return Kind.SCALAR
    if issubclass(kind, np.dtype | type | ModuleType | BaseException | enum.Enum):
        return Kind.PLAIN
    if _is_traced(kind) or kind.__name__ == "SuperLU":  # which does not say that it is SciPy's
        is_plain = kind.__name__ in _CONSTANT_TYPES or is_named_tuple(kind)
        return Kind.PLAIN if is_plain else Kind.LIBRARY
    if any(base.__name__ == "ndarray" and _is_traced(base) for base in kind.__mro__ or ()):
        return Kind.LIBRARY
    if package_of(kind) == "builtins" and kind.__flags__ & _HEAP_TYPE:  # an extension's, unlabelled
        return Kind.FOREIGN
    if package_of(kind) in _QUIET_PACKAGES and kind not in _WRITABLE_BUILTINS:
        return Kind.PLAIN
    if _is_users_class(kind):
        return Kind.USER
    if is_installed(kind) and all(map(is_importable_in_replay, kind.__mro__)):
        return Kind.PLAIN if is_named_tuple(kind) else Kind.INSTALLED
    return Kind.FOREIGN


def inherits_from_a_library(kind: type) -> bool:
    """As a user's own estimator does, or a class that `--into` has made the user's."""
    return any(kind_of_type(base) in (Kind.LIBRARY, Kind.INSTALLED) for base in kind.__mro__[1:])


def is_foreign_context(kind: type) -> bool:
    """Whether this is a context manager of a class that the traced libraries borrow."""
    return package_of(kind) in ("contextlib", "uarray") and hasattr(kind, "__enter__")


def is_named_tuple(kind: type) -> bool:
    """Whether this is a plain named tuple.

    A SciPy result that can have attributes beyond its items is not one, and is traced like any
    other object.
    """
    has_fields = issubclass(kind, tuple) and hasattr(kind, "_fields")
    return has_fields and not (kind.__dictoffset__ and _is_traced(kind))


def users_function(callee: Any) -> FunctionType | None:
    function = callee.__func__ if type(callee) is MethodType else callee
    if type(function) is not FunctionType:
        return None
    filename = function.__code__.co_filename
    return (
        function
        if is_entered(filename) or (is_user_file(filename) and not _is_traced(function))
        else None
    )


def classify(callee: Any) -> Callee:
    """Decides how to treat a callable that is not a function of the user's."""
    found = _classify(callee)
    is_untraced = found.action is Action.FOREIGN and not found.target
    return found._replace(target=label(callee)) if is_untraced else found


def label(callee: Any) -> Target:
    """What to call untraced code. Finding that out runs none of it."""
    is_named = issubclass(type(callee), type | FunctionType | BuiltinFunctionType)
    if type(callee) is MethodType:
        return Target(Form.FUNCTION, label(callee.__func__).name)
    named = callee if is_named else type(callee)
    module = module_of(named).lstrip("_")
    return Target(Form.FUNCTION, named.__qualname__, "" if module == "main__" else module)


def _classify(callee: Any) -> Callee:
    # Even asking for its name would run the user's code.
    if kind_of_type(type(callee)) is Kind.USER:
        return Callee(Scope.SHARED, Action.FOREIGN)
    receiver = callee.__self__ if isinstance(callee, MethodType | BuiltinFunctionType) else None
    if receiver is not None and not isinstance(receiver, ModuleType):
        return _method(callee, receiver)
    if isinstance(callee, type) and (issubclass(callee, BaseException) or _is_users_class(callee)):
        return Callee(Scope.OBJECT, Action.QUIET)
    name = public_name(callee)
    if name and name.module.partition(".")[0] in LIBRARIES:
        if module_of(callee).startswith(_UNTRACED_MODULES) or name.name in _UNTRACED_NAMES:
            return Callee(Scope.OBJECT, Action.FOREIGN)
        return _traced(Scope.OBJECT, Target(Form.FUNCTION, name.name, name.module), callee)
    if name:
        target = Target(Form.FUNCTION, name.name, name.module)
        if is_installed(callee):
            return Callee(Scope.OBJECT, Action.IF_ADMITTED, target)
        return _standard_function(target)
    if kind_of_type(type(callee)) is Kind.INSTALLED:
        target = Target(Form.METHOD, "__call__")
        return Callee(Scope.SHARED, Action.IF_ADMITTED, target, takes_self=True)
    if kind_of_type(type(callee)) is Kind.LIBRARY:
        return _traced(Scope.SHARED, Target(Form.METHOD, "__call__"), callee, callee)
    if _is_traced(callee) or _is_traced(type(callee)):  # a closure, or a ufunc made by the user
        return _traced(Scope.NONE, Target(Form.METHOD, "__call__"), callee, callee)
    if type(callee) is FunctionType and "__wrapped__" in vars(callee):
        return Callee(Scope.NONE, Action.FOREIGN)  # its code may also wrap a public function
    return Callee(
        Scope.OBJECT if isinstance(callee, type | BuiltinFunctionType) else Scope.SHARED,
        Action.FOREIGN,
    )


def _standard_function(target: Target) -> Callee:
    module, name = target.module, target.name
    if module in ("operator", "copy") or (module == "builtins" and name in _BUILTINS_ON_ARRAYS):
        written = int(name in effects.WRITING_OPERATORS)
        return Callee(Scope.OBJECT, Action.IF_GIVEN_ARRAYS, target, written)
    is_quiet = module in _QUIET_PACKAGES or (module, name.removesuffix("_ns")) in _QUIET_FUNCTIONS
    if is_quiet and name not in _RUNS_OTHER_CODE:
        return Callee(Scope.OBJECT, Action.QUIET, special=True)
    return Callee(Scope.OBJECT, Action.FOREIGN)


def _method(callee: Any, receiver: Any) -> Callee:
    owner = receiver if isinstance(receiver, type) else type(receiver)
    name = _method_name(callee, owner)
    if receiver is global_generator() and vars(np.random).get(name) is callee:
        return _traced(Scope.OBJECT, Target(Form.FUNCTION, name, "numpy.random"), callee)
    if is_foreign_context(owner):
        is_followed = _taps.find(receiver)
        return (
            _traced(Scope.NONE, Target(Form.METHOD, name), callee, receiver)
            if is_followed
            else Callee(Scope.NONE, Action.FOREIGN)
        )
    kind = kind_of_type(owner)
    scope = Scope.METHOD if type(callee) is MethodType else Scope.SHARED
    if kind is Kind.INSTALLED:
        return Callee(scope, Action.IF_ADMITTED, Target(Form.METHOD, name), takes_self=True)
    if kind >= Kind.SCALAR or (owner.__name__ == "ufunc" and _is_traced(owner)):
        # `numpy.random.rand` is a method of a RandomState too, so no answer can be shared.
        scope = Scope.NONE if isinstance(receiver, np.random.RandomState) else scope
        return _traced(scope, Target(Form.METHOD, name), callee, receiver)
    if kind is Kind.USER and type(callee) is MethodType and inherits_from_a_library(owner):
        return Callee(scope, Action.FOREIGN, Target(Form.METHOD, name), takes_self=True)
    is_quiet = kind is Kind.PLAIN or (owner is random.Random and name != "shuffle")
    return Callee(scope, Action.QUIET if is_quiet else Action.FOREIGN, special=is_quiet)


def _method_name(callee: Any, owner: type) -> str:
    name, function = getattr(callee, "__name__", ""), getattr(callee, "__func__", None)
    if function is None or inspect.getattr_static(owner, name, None) is function:
        return name
    members = ((key, value) for base in owner.__mro__ for key, value in vars(base).items())
    return next((key for key, value in members if value is function), name)


def _traced(scope: Scope, target: Target, callee: Any, receiver: Any = None) -> Callee:
    takes_self = target.form is Form.METHOD
    positions = [position + takes_self for position in _output_positions(callee, target, receiver)]
    if takes_self and _changes_receiver(target.name, receiver):
        positions.append(0)
    written = sum(1 << position for position in set(positions) if position < 32)
    is_host_ufunc = isinstance(callee, np.ufunc)
    special = not is_host_ufunc and effects.is_special(target, receiver)
    return Callee(scope, Action.TRACED, target, written, special, takes_self)


def _changes_receiver(name: str, receiver: Any) -> bool:
    if is_array(receiver):
        return name in effects.WRITING_METHODS
    return not isinstance(receiver, np.number)


def _output_positions(callee: Any, target: Target, receiver: Any) -> list[int]:
    """Which positional arguments the call writes to, if they are given."""
    name = effects.short_name(target)
    if type(callee).__name__ == "ufunc":
        return list(range(callee.nin, callee.nin + callee.nout))
    is_unbound_method = target.name.startswith("ndarray.") and name in effects.WRITING_METHODS
    if (name in effects.WRITING_FUNCTIONS and not is_array(receiver)) or is_unbound_method:
        return [0]
    if isinstance(receiver, np.random.RandomState):
        return []
    with suppress(TypeError, ValueError):
        parameters = inspect.signature(callee).parameters.values()
        return [
            position
            for position, parameter in enumerate(parameters)
            if parameter.name in ("out", "output")
            and parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
        ]
    return []


def _is_traced(thing: Any) -> bool:
    return package_of(thing) in LIBRARIES and not module_of(thing).startswith(_UNTRACED_MODULES)


def _is_users_class(kind: type) -> bool:
    module = module_of(kind)
    if module.partition(".")[0] in sys.stdlib_module_names:
        return False
    filename = members_of(module).get("__file__")
    return module == "__main__" or (isinstance(filename, str) and is_user_file(filename))
