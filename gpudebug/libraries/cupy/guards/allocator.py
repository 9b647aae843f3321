"""Keeps a `PaddingAllocator` in front of whichever allocator CuPy is told to use."""

import functools
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from gpudebug.capture import _recorder
from gpudebug.capture.checks.log import CheckLog
from gpudebug.libraries.cupy import pools
from gpudebug.libraries.cupy.guards.hooks import Hooks


@functools.cache
def memory_type() -> type:
    class GuardedMemory(sys.modules["cupy"].cuda.UnownedMemory):  # type: ignore[misc]
        """The part of a block that lies between its guards. `_owner` is a `Padded`."""

        bands = blank = None  # what each check knows of it

        def __getattr__(self, name: str) -> Any:  # such as managed memory's `prefetch`
            return getattr(self._owner.outer.mem, name)

    return GuardedMemory


def guarded_memory(array: Any) -> Any:
    """The `GuardedMemory` of an array or a `MemoryPointer`, or None."""
    memory = getattr(getattr(array, "data", array), "mem", None)
    return memory if type(memory) is memory_type() else None


class Padding:
    """While it is installed, every allocation has room for guards."""

    def __init__(self, log: CheckLog) -> None:
        self.is_retired = False
        self._log: CheckLog | None = log
        self._memory = sys.modules["cupy"].cuda.memory

    def install(self, hooks: Hooks) -> None:
        memory, change = self._memory, hooks.safely(lambda: self._replace(self._wrapped))

        def changed(result: None) -> None:
            change()

        hooks.add(memory, "get_allocator", lambda *_: _unwrapped, even_if_muted=True)
        hooks.add(memory, "set_allocator", lambda *_: changed)
        hooks.add(memory, "_set_thread_local_allocator", lambda *_: changed)
        change()

    def remove(self) -> None:
        """An allocator that a thread or a `using_allocator` block keeps will pad no more."""
        self.is_retired, self._log = True, None
        self._replace(_unwrapped)

    def _replace(self, change: Callable[[Any], Any]) -> None:
        memory = self._memory
        local = memory._get_thread_local_allocator()
        memory._set_thread_local_allocator(None)  # or CuPy refuses to touch the global one
        try:
            memory.set_allocator(change(memory.get_allocator()))
        finally:
            memory._set_thread_local_allocator(None if local is None else change(local))

    def _wrapped(self, allocator: Any) -> Any:
        plain = _unwrapped(allocator)
        if self.is_retired:
            return plain
        return _recorder.PaddingAllocator(plain, memory_type(), self._memory.MemoryPointer, self)

    # The allocator calls these.

    def lift_limit(self, allocator: Any, padding: int) -> Callable[[], None] | None:
        """Raises the pool's limit by all of its guards, and returns what puts it back."""
        with suppress(AttributeError, RuntimeError):
            owner = pools.pool_behind(allocator)
            device = sys.modules["cupy"].cuda.runtime.getDevice()
            for part in pools.device_pools(owner):
                if part.device_id == device and (limit := part.limit_bytes):
                    padding += _recorder.padding_in(weakref.ref(part.pool), device)
                    part.pool.set_limit(size=limit + padding)
                    return functools.partial(part.pool.set_limit, size=limit)
        return None

    def had_no_room(self) -> None:
        if self._log:
            self._log.leave_out("arrays for whose guards the allocator had no room")


def _unwrapped(allocator: Any) -> Any:
    return allocator.__wrapped__ if type(allocator) is _recorder.PaddingAllocator else allocator
