"""CuPy's memory pools. They are read with no CUDA call, so any thread may do it at any time."""

import gc
import sys
import weakref
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from gpudebug.capture._recorder import padding_in
from gpudebug.heap import inert


@dataclass(frozen=True)
class CupyPool:
    """The part of a `cupy.cuda.MemoryPool` that serves one device."""

    owner: Any  # the MemoryPool
    pool: Any  # its SingleDeviceMemoryPool
    device_id: int
    memory: str  # "device" or "managed"

    @property
    def device(self) -> str:
        return f"cuda:{self.device_id}"

    @property
    def used_bytes(self) -> int:
        """Without the guards of `%%check_gpu`."""
        return int(self.pool.used_bytes()) - padding_in(weakref.ref(self.pool), self.device_id)

    @property
    def reserved_bytes(self) -> int:
        return int(self.pool.total_bytes())

    @property
    def limit_bytes(self) -> int | None:
        return int(self.pool.get_limit()) or None


def cupy_pools(others: Iterable[Any] = ()) -> list[CupyPool]:
    """The default pool, the current allocator's and `others`, on each device, used or not.

    Empty until the user has imported CuPy and used a pool.
    """
    cupy = sys.modules.get("cupy")
    if not hasattr(cupy, "get_default_memory_pool"):  # absent, or still being imported
        return []
    assert cupy is not None
    candidates = [cupy.get_default_memory_pool(), pool_behind(cupy.cuda.get_allocator()), *others]
    owners = {id(pool): pool for pool in candidates if isinstance(pool, cupy.cuda.MemoryPool)}
    return [part for owner in owners.values() for part in device_pools(owner)]


def pool_behind(allocator: Any) -> Any:
    """The object whose method `allocator` is, through any `__wrapped__`; else None."""
    while hasattr(allocator, "__wrapped__"):
        allocator = allocator.__wrapped__
    return getattr(allocator, "__self__", None)


def device_pools(owner: Any) -> list[CupyPool]:
    """A MemoryPool's own methods ask CUDA for the current device; its referents need not."""
    memory = sys.modules["cupy.cuda.memory"]
    referents = gc.get_referents(owner)
    managed = any(
        part is memory.malloc_managed or part is memory.malloc_system for part in referents
    )
    found: list[tuple[int, Any]] = []
    for part in referents:
        if isinstance(part, tuple):
            found += enumerate(part)
        elif isinstance(part, dict):  # CuPy 13
            found += list(part.items())
    return [
        CupyPool(owner, pool, device_id, "managed" if managed else "device")
        for device_id, pool in found
        if isinstance(pool, memory.SingleDeviceMemoryPool)
    ]


def current_device() -> str:
    """This thread's, or "" if CuPy cannot tell. Unlike the functions above, it calls CUDA."""
    if inert.loaded("cupy", "get_default_memory_pool"):
        with suppress(RuntimeError):  # no driver, or a sticky error
            return f"cuda:{sys.modules['cupy'].cuda.runtime.getDevice()}"
    return ""


def current_async_pool() -> Any:
    if not inert.loaded("cupy", "get_default_memory_pool"):
        return None
    cuda = sys.modules["cupy"].cuda
    pool = pool_behind(cuda.get_allocator())
    return pool if inert.is_a(pool, cuda.MemoryAsyncPool) else None
