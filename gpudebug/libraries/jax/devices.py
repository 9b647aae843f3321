"""The backends that the user has started, their devices, and the devices' counters.

`jax.devices()` and `jax.live_arrays()` would start every backend, and so take the GPU's memory.
"""

import os
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

Space = tuple[str, str, str]  # device, allocator, memory
HOST: Space = ("host", "jax", "host")
_PINNED: Space = ("host", "jax", "pinned")


class Counters(NamedTuple):
    """What an accelerator's allocator counts. The CPU's counts nothing."""

    device: str
    used_bytes: int  # arrays, and the temporaries of the computations that are running
    peak_bytes: int  # since the backend started
    pool_bytes: int | None  # None: this allocator does not say
    limit_bytes: int | None

    @property
    def reserved_bytes(self) -> int:
        return max(self.pool_bytes or 0, self.used_bytes)

    @property
    def is_preallocated(self) -> bool:
        if not self.pool_bytes:
            return False
        is_off = os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE") in ("false", "False", "0")
        # The variable may have been set too late. A pool that grows by doubling stays far smaller.
        is_whole = self.pool_bytes >= 0.99 * (self.limit_bytes or 0)
        return not is_off or (is_whole and self.pool_bytes > 4 * self.peak_bytes)


def backends() -> list[Any]:
    """It takes no lock, which the thread that is being sampled might hold."""
    started = getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", {})
    return list({id(backend): backend for backend in list(started.values())}.values())


def name_of(device: Any) -> str:
    """`host`, or a name like `cuda:0` that counts within this process, as CUDA does."""
    if device.platform == "cpu":
        return "host"
    platform = device.platform
    if platform == "gpu":
        platform = "rocm" if "rocm" in device.client.platform_version.lower() else "cuda"
    ordinal = device.local_hardware_id
    return f"{platform}:{device.id if ordinal is None else ordinal}"


def space_of(device: Any, memory_kind: str | None) -> Space:
    name = name_of(device)
    if name == "host" or memory_kind == "unpinned_host":
        return HOST
    return _PINNED if memory_kind == "pinned_host" else (name, "jax", "device")


def accelerators() -> dict[str, Any]:
    local = (device for backend in backends() for device in backend.local_devices())
    return {name: device for device in local if (name := name_of(device)) != "host"}


def counters() -> Iterator[Counters]:
    """The allocator keeps these itself, so reading them makes no CUDA call."""
    for name, device in accelerators().items():
        try:
            stats = device.memory_stats() or {}
        except RuntimeError:  # an allocator that counts nothing
            continue
        known = {key: value for key, value in stats.items() if value >= 0}
        if (used := known.get("bytes_in_use")) is not None:
            peak, limit = known.get("peak_bytes_in_use", used), known.get("bytes_limit") or None
            yield Counters(name, used, peak, known.get("pool_bytes"), limit)
