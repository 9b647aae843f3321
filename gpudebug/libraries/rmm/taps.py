"""Puts a recording resource on top of each device's RMM resource, out of Python's sight.

RMM's own allocations go through the tap, while `rmm.mr`'s functions go on taking and returning the
user's resources. So `rmm.statistics`, `isinstance` checks and pools built on the current resource
behave as they do untraced, and a resource that the code sets is tapped in turn.

C++ may go on using a tap after Python has dropped it, and up to RMM 26.04 it does not own it. So a
tap is never destroyed. It retires instead, and lets go of the user's resource once the blocks that
will come back to it are freed.
"""

import ctypes
import functools
import os
import re
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import MethodType
from typing import Any

import wrapt

from gpudebug.capture._recorder import RmmTap
from gpudebug.heap import nvml
from gpudebug.libraries.rmm import resources

# Functions that read or replace the table of current resources, by module.
_GETTERS = ["get_current_device_resource", "get_per_device_resource"]
_TABLE_USERS = {
    "rmm.mr": [
        *_GETTERS,
        *["set_current_device_resource", "set_per_device_resource"],
        *["get_current_device_resource_type", "get_per_device_resource_type"],
        *["enable_logging", "disable_logging", "get_log_filenames"],
    ],
    "rmm": ["enable_logging", "disable_logging", "get_log_filenames"],
    "rmm.rmm": ["_initialize"],
}
# What RMM puts before a message on each crossing from C++ to Python.
_FAILURE_PREFIXES = ("std::bad_alloc: out_of_memory: ", "std::bad_alloc: ")
_FIRST_SAFE_CUML = (25, 10)

Watcher = Callable[[int, RmmTap], None]  # told of each tap, with its device

_lock = threading.RLock()
_watchers: list[Watcher] = []
_replaced: list[tuple[Any, str, Any]] = []
_installed: dict[int, Any] = {}  # device -> the tapping resource
_resources: "weakref.WeakValueDictionary[tuple[int, int], Any]" = weakref.WeakValueDictionary()


def watch(watcher: Watcher) -> None:
    with _lock:
        if not _watchers:
            _wrap_table_users()
        _watchers.append(watcher)
        _tap_devices()
        for (device, _), resource in list(_resources.items()):
            if not resource.tap.retired:
                watcher(device, resource.tap)


def unwatch(watcher: Watcher) -> list[int]:
    """Returns the devices whose tap had been replaced without our knowledge."""
    with _lock:
        bypassed = [
            d for d, ours in _installed.items() if _table().get_per_device_resource(d) is not ours
        ]
        _watchers.remove(watcher)
        if not _watchers:
            _untap_devices()
            while _replaced:
                setattr(*_replaced.pop())
        return bypassed


def unsafe_cuml() -> str | None:
    """The imported cuML's version, if it would deadlock on a tap.

    It holds the GIL while OpenMP threads fit a forest, and their allocations would wait for it.
    """
    version: str = getattr(sys.modules.get("cuml._version"), "__version__", "")
    numbers = tuple(map(int, re.findall(r"\d+", version)))
    return version if numbers and numbers < _FIRST_SAFE_CUML else None


def _table() -> Any:
    return sys.modules["rmm.pylibrmm.memory_resource"]


def _wrap_table_users() -> None:
    for module_name, names in _TABLE_USERS.items():
        module = sys.modules[module_name]
        for name in names:
            if function := getattr(module, name, None):
                _replaced.append((module, name, function))
                wrap = _seeing_through if name in _GETTERS else _untapped()
                setattr(module, name, wrap(function))


def _seeing_through(getter: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(getter)
    def get(*arguments: Any, **keywords: Any) -> Any:
        resource = getter(*arguments, **keywords)
        return resource.tap.upstream if isinstance(resource, _resource_type()) else resource

    return get


@contextmanager
def _untapped() -> Iterator[None]:
    with _lock:
        _untap_devices()
        try:
            yield
        finally:
            if _watchers:
                _tap_devices()


def _tap_devices() -> None:
    if unsafe_cuml():
        return
    table = _table()
    _find_torch_allocator()
    for device in {0, *table.get_log_filenames(), *range(len(nvml.gpus()))}:
        resource = table.get_per_device_resource(device)
        if not isinstance(resource, _resource_type()):
            known = _resources.get((device, id(resource)))
            resource = known if known and not known.tap.retired else _new_resource(device, resource)
            table.set_per_device_resource(device, resource)
        _installed[device] = resource


def _untap_devices() -> None:
    while _installed:
        device, ours = _installed.popitem()
        if _table().get_per_device_resource(device) is ours:
            _table().set_per_device_resource(device, ours.tap.upstream)


def _find_torch_allocator() -> None:
    library = Path(sys.modules["rmm"].__path__[0], "librmm", "_torch_allocator.so")
    with suppress(OSError):  # PyTorch has not loaded it
        allocate = ctypes.CDLL(str(library), mode=os.RTLD_NOLOAD).allocate
        RmmTap.set_torch_allocate(ctypes.cast(allocate, ctypes.c_void_p).value or 0)


@functools.cache
def _resource_type() -> Any:
    class TappedResource(_table().CallbackMemoryResource):  # type: ignore[misc]
        # No Python code runs on the way to `retire`, so an interrupt cannot skip it.
        __del__ = property(functools.partial(MethodType, RmmTap.retire))

        def allocate(self, *arguments: Any, **keywords: Any) -> Any:
            # A caller in Python either holds this resource, or frees through another.
            self.tap.disown(address := super().allocate(*arguments, **keywords))
            return address

    return TappedResource


def _new_resource(device: int, upstream: Any) -> Any:
    stack = resources.stack(upstream)
    pool_size = next((r.pool_size for r in stack if hasattr(r, "pool_size")), None)
    revive = functools.partial(_seeing_through(_table().get_per_device_resource), device)
    tap = RmmTap(upstream, pool_size, _failed, revive)
    resource = _resources[device, id(upstream)] = _resource_type()(tap.allocate, tap.deallocate)
    resource.tap = tap
    for watcher in _watchers:
        watcher(device, tap)
    return resource


def _failed(tap: RmmTap, nbytes: int, stream: int, error: BaseException) -> None:
    if isinstance(error, MemoryError):
        for _, pool_id, session in list(tap.listeners):
            session.record_failure(pool_id, min(nbytes, sys.maxsize), stream, tap.upstream)
        prefix = next((prefix for prefix in _FAILURE_PREFIXES if str(error).startswith(prefix)), "")
        error.args = (str(error).removeprefix(prefix),)


def _tap_again(imported: object) -> None:
    with _untapped():
        pass


# Each changes what `_tap_devices` does, and may be imported during a recording.
wrapt.register_post_import_hook(_tap_again, "cuml._version")
wrapt.register_post_import_hook(_tap_again, "rmm.allocators.torch")
