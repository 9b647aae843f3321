"""Finds what does on the host what a CuPy call does, or the reason why nothing is compared."""

import functools
import inspect
import operator
import pkgutil
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from gpudebug.capture.calls import effects
from gpudebug.capture.calls.memory import is_device_array
from gpudebug.capture.calls.names import module_of, public_name
from gpudebug.capture.checks.calls import CheckedCall
from gpudebug.capture.tensors.codes import Trait
from gpudebug.capture.tensors.places import Place
from gpudebug.replay.counterparts import counterpart
from gpudebug.replay.steps import is_cupy
from gpudebug.store.calls import Form, Named

# Each completes "3 calls ...".
NO_COUNTERPART = "with no counterpart in NumPy or SciPy"
RANDOM = "that drew random numbers"
ITERATIVE = "of iterative solvers"
REFUSED = "whose arguments NumPy or SciPy does not take"

# These compute nothing: they allocate, view, read or move memory.
_IDLE = frozenset(
    {"empty", "empty_like", "ndarray", "as_strided", "from_dlpack", "toDlpack", "may_share_memory"}
    | {"get", "set", "asnumpy", "item", "tolist", "tobytes", "shares_memory", "shape", "ndim"}
    | {"size", "reshape", "transpose", "view", "squeeze", "swapaxes", "moveaxis", "expand_dims"}
    | {"broadcast_to", "result_type", "can_cast", "iscomplexobj", "isrealobj", "isscalar"}
    | {"array_repr", "array_str", "array2string", "get_array_module", "issparse", "frombuffer"}
)
_UPLOADS = ("array", "asarray", "asanyarray", "ascontiguousarray", "asfortranarray")
_COMPUTING_BUILTINS = ("abs", "pow", "divmod", "round", "sum", "min", "max")
_HOST_PACKAGES = ("numpy", "scipy", "operator", "builtins")
_ELEMENTWISE = ("astype", "round", "around", "clip", "where", "nan_to_num", "copy", "isclose")


class NotCompared(Exception):
    """Its argument is the reason."""


def computes(place: Place) -> bool:
    """Whether the calls there may have a result to compare."""
    target, name = place.target, effects.short_name(place.target)
    if target.form in (Form.GETATTR, Form.SETATTR, Form.DELITEM) or place.traits & Trait.SHOWS:
        return False
    if target.module in ("builtins", "copy"):
        return name in _COMPUTING_BUILTINS
    is_function = target.form is Form.FUNCTION
    return name not in _IDLE and not (is_function and effects.skip_reason(target, (), {}))


def is_upload(call: CheckedCall) -> bool:
    return call.place.target.name in _UPLOADS and not any(map(is_device_array, call.operands))


def is_elementwise(call: CheckedCall) -> bool:
    """Whether each element of the result comes from the operands' elements at its own position."""
    target, function = call.place.target, call.function
    if target.form is Form.OPERATOR:
        return target.name not in ("matmul", "imatmul", "contains")
    if type(function).__name__ == "ufunc":
        return not getattr(function, "signature", None)
    return target.name in _ELEMENTWISE and (target.name, len(call.operands)) != ("where", 1)


def twin_of(call: CheckedCall) -> Callable[..., Any]:
    """It takes the host's copies of the call's operands."""
    target, (module, *_) = call.place.target, call.place.scopes
    if module.startswith(("cupy.random", "cupy.testing")):
        raise NotCompared(RANDOM if "random" in f"{module}.{target.name}" else NO_COUNTERPART)
    if not call.is_traced:
        raise NotCompared(NO_COUNTERPART)
    if target.form is Form.FUNCTION:
        return _function(Named(target.module, target.name))
    if target.form is Form.METHOD:
        return functools.partial(_call_method, target.name)
    function: Callable[..., Any] = getattr(operator, target.name)
    return function


def twin_of_value(value: Any) -> Any:
    """For an operand that is one of the library's own, such as a ufunc or `cupy.r_`."""
    name = public_name(value) if is_cupy(module_of(value) or module_of(type(value))) else None
    if name is None:  # a function of the user's must not run twice
        raise NotCompared(NO_COUNTERPART)
    return _function(name)


def _call_method(name: str, receiver: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not hasattr(receiver, name):
        raise NotCompared(NO_COUNTERPART)
    return getattr(receiver, name)(*args, **kwargs)


def _function(name: Named) -> Callable[..., Any]:
    found = _function_or_reason(name)
    if isinstance(found, str):
        raise NotCompared(found)
    return found


@functools.cache
def _function_or_reason(name: Named) -> Callable[..., Any] | str:
    theirs = counterpart(name)
    if theirs.module.partition(".")[0] not in _HOST_PACKAGES:
        return NO_COUNTERPART
    if theirs.module.startswith("numpy.random"):
        return RANDOM
    function: Callable[..., Any] = pkgutil.resolve_name(f"{theirs.module}:{theirs.name}")
    with suppress(TypeError, ValueError):
        parameters = inspect.signature(function).parameters.keys()
        if parameters & {"maxiter", "iter_lim"}:  # two right answers agree only to its tolerance
            return ITERATIVE
        if parameters & {"rng", "random_state", "seed"}:
            return RANDOM
    return function
