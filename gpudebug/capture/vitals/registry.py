"""The registry of vitals. `import gpudebug` imports this module, so it stays light."""

import atexit
import math
import numbers
import os
import sys
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from gpudebug.errors import UsageTypeError


class Vital(NamedTuple):
    """A row of the vitals table, without its time."""

    name: str
    attr: str
    value: str
    type: str
    sampled: bool = False
    worker: str = ""


Listener = Callable[[Vital], None]

# Spelled as PyTorch spelled them.
CUDA_UNUSED = Vital("CUDA", "used", "False", "str")
CUDA_USED = Vital("CUDA", "used", "true", "str")

_lock = threading.RLock()
_current = {("CUDA", "used"): CUDA_UNUSED}
_listeners: tuple[Listener, ...] = ()
_environment_seen = False


def set_vital(name: str, attr: str, value: Any, force: bool = False) -> bool:
    """Sets the vital `name.attr`, and returns whether the value was kept.

    Parameters
    ----------
    name, attr
        The vital's group and its own name, such as "Train" and "loss".
    value
        A string, a number or a one-element array.
    force
        Keep the value even while vitals are off. See `vitals_enabled`.
    """
    if not (_listeners or force or _on_by_environment()):
        return False
    if not (isinstance(name, str) and isinstance(attr, str)):
        raise UsageTypeError(
            f"A vital's name and attr must be strings, not {name!r} and {attr!r}. "
            'Call it like set_vital("Train", "loss", 0.25).'
        )
    _store(Vital(name, attr, *describe(value, f"{name}.{attr}")))
    return True


def read_vitals() -> str:
    """A `[TORCH_VITAL]` line for each vital, or "" while vitals are off.

    As in PyTorch, two tabs and a space come before the value, and the built-in `CUDA.used` is
    `False` until the process has a CUDA context, and then `true`. Samples are not included.
    """
    if not vitals_enabled():
        return ""
    notice_cuda(ask_driver=True)
    return _lines()


def _lines() -> str:
    return "".join(f"[TORCH_VITAL] {v.name}.{v.attr}\t\t {v.value}\n" for v in current())


def vitals_enabled() -> bool:
    """True in a recording, under a live panel, or once GPUDEBUG_VITAL or TORCH_VITAL is set."""
    return _on_by_environment() or bool(_listeners)


def current() -> list[Vital]:
    with _lock:
        return list(_current.values())


def cuda_used() -> Vital:
    return _current["CUDA", "used"]


def subscribe(listener: Listener) -> None:
    """Turns vitals on until `unsubscribe`. The listener is called in the thread that sets one."""
    global _listeners
    with _lock:
        _listeners += (listener,)


def unsubscribe(listener: Listener) -> None:
    global _listeners
    with _lock:
        _listeners = tuple(other for other in _listeners if other != listener)


def publish(vital: Vital) -> None:
    """Tells the listeners of a value that is not the registry's: a sample, or a worker's."""
    with _lock:
        for listener in _listeners:
            listener(vital)


def notice_cuda(ask_driver: bool) -> None:
    """Turns `CUDA.used` true if a GPU has been used. Background threads do not ask the driver."""
    if cuda_used() == CUDA_UNUSED:
        from gpudebug import libraries

        if libraries.any_uses_gpu() or (ask_driver and _has_cuda_context()):
            mark_cuda_used()


def _has_cuda_context() -> bool:
    from gpudebug.heap import cuda_driver

    return bool(cuda_driver.devices_with_context())


def mark_cuda_used() -> None:
    with _lock:
        if cuda_used() == CUDA_UNUSED:
            _store(CUDA_USED)


def describe(value: Any, label: str) -> tuple[str, str]:
    """The `value` and `type` columns."""
    if hasattr(value, "shape") and hasattr(value, "item"):
        value = _only_element(value, label)
    if isinstance(value, str):
        return str(value), "str"
    if isinstance(value, bool):
        return str(value), "bool"
    if isinstance(value, int):
        return str(int(value)), "int"
    if isinstance(value, complex):
        return str(value), "str"
    if isinstance(value, float | numbers.Number):
        return repr(float(value)), "float"  # type: ignore[arg-type]
    raise UsageTypeError(
        f"The vital {label} cannot be a {type(value).__name__}. "
        "Give a string, a number or an array of one element."
    )


def _only_element(array: Any, label: str) -> Any:
    from gpudebug.capture import _recorder

    if math.prod(array.shape) != 1:
        raise UsageTypeError(
            f"The vital {label} cannot be an array of shape {tuple(array.shape)}. "
            "Reduce it to one element first, with .mean() for example."
        )
    _recorder.mute()  # the copy to the host happens only while vitals are on
    try:
        return array.item()
    finally:
        _recorder.unmute()


def _store(vital: Vital) -> None:
    with _lock:
        _current[vital.name, vital.attr] = vital
        publish(vital)


def _on_by_environment() -> bool:
    global _environment_seen
    if not _environment_seen and (
        os.environ.get("GPUDEBUG_VITAL") or os.environ.get("TORCH_VITAL")
    ):
        _environment_seen = True
    return _environment_seen


def _print_at_exit() -> None:
    if _on_by_environment() and sys.stdout and not sys.stdout.closed:
        if _has_cuda_context():  # it is too late to import the libraries' adapters
            mark_cuda_used()
        print(_lines(), end="", flush=True)


def _leave_the_parents_recordings() -> None:
    global _lock, _listeners
    _lock, _listeners = threading.RLock(), ()


atexit.register(_print_at_exit)
os.register_at_fork(after_in_child=_leave_the_parents_recordings)
