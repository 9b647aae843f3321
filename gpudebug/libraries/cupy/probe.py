"""CuPy's allocators. The hooks are in _recorder_src/cupy_hooks.c; this names what they find."""

import gc
import sys
import weakref
from dataclasses import dataclass
from typing import Any

from gpudebug.capture._recorder import padding_in
from gpudebug.capture.interrupts import uninterrupted
from gpudebug.capture.probe import Probe
from gpudebug.cuda_errors import OUT_OF_MEMORY
from gpudebug.libraries.cupy import pools

PINNED = -1  # in place of a device

# The type of a block that no pool made -> its pool's label and its kind of memory.
UNPOOLED = {
    "Memory": ("unpooled", "device"),
    "MemoryAsync": ("async", "device"),
    "ManagedMemory": ("unpooled", "managed"),
    "SystemMemory": ("system", "managed"),
    "CFunctionAllocatorMemory": ("C function", "device"),
    "PythonFunctionAllocatorMemory": ("Python function", "device"),
}


@dataclass(frozen=True)
class _Pool:
    key: Any  # kept alive, because the hooks know it by its address
    device: int
    counter: "weakref.ref[Any] | None" = None
    async_counter: Any = None  # cannot be weakly referenced, and holds no memory itself


class CupyProbe(Probe):
    """Installs the hooks, which call back when they meet a new pool, a failure or a release."""

    library = "cupy"

    def start(self) -> None:
        self._pools: dict[int, _Pool] = {}
        self._custom_pools = 0
        if not self.session.options.allocations:
            return
        self._cupy = sys.modules["cupy"]
        self._memory, self._pinned = self._cupy.cuda.memory, self._cupy.cuda.pinned_memory
        self.session.meta["versions"]["cupy"] = self._cupy.__version__
        try:
            stream = sys.modules["cupy_backends.cuda.stream"].__pyx_capi__["get_current_stream_ptr"]
            self.session.recorder.watch_cupy(self, self._targets(), self._memory.BaseMemory, stream)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            version = self._cupy.__version__
            self.session.note("unseen", f"CuPy {version} is not traced: {error}.")
            return
        self._look_at_allocators()

    def stop(self, error: BaseException | None) -> None:
        if self.session.options.allocations:
            self._look_at_allocators()
        self.session.recorder.unwatch_cupy()
        for pool_id, pool in self._pools.items():
            if (counter := self._counter(pool, error)) is not None:
                used = counter.used_bytes() - padding_in(pool.key, pool.device)
                counts = {"counted_end_bytes": used, **_limit(counter)}
                self.session.update_pool(pool_id, **counts)
                self.session.recorder.record_reserved(pool_id, counter.total_bytes())

    # Called by the hooks.

    @uninterrupted
    def pool_found(
        self, pool_id: int, key: Any, device: int, counter: Any, kind: str | None, start_bytes: int
    ) -> None:
        """`kind` is CuPy's `identity` of the block that led to the pool, or None if none did."""
        with self.session.guard("Naming a CuPy pool"):
            self._pools[pool_id] = _Pool(key, device)
            row: dict[str, Any] = {"allocator": "cupy", "device": f"cuda:{device}"}
            if device == PINNED:
                row |= {"device": "host", "memory": "pinned", "pool": self._label(key)}
            elif isinstance(key, type):
                row["pool"], row["memory"] = UNPOOLED[key.__name__]
                self._pools[pool_id] = _Pool(key, device, async_counter=counter)
            else:
                row |= {"pool": self._label(key), "memory": self._memory_kind(counter, kind)}
                if counter is not None:
                    recorder = self.session.recorder
                    gone = uninterrupted(lambda _: recorder.record_reserved(pool_id, 0))
                    self._pools[pool_id] = _Pool(key, device, weakref.ref(counter, gone))
            if start_bytes >= 0:
                row |= {"start_bytes": start_bytes - padding_in(key, device), **_limit(counter)}
            self.session.add_pool(pool_id, **row)
            if start_bytes >= 0 and kind is None:
                self.session.recorder.record_reserved(pool_id, counter.total_bytes())

    @uninterrupted
    def allocation_failed(self, allocator: Any, size: int, error: BaseException) -> None:
        status = getattr(error, "status", None)
        if not isinstance(error, MemoryError) and status != OUT_OF_MEMORY:
            return
        pool_id = None
        with self.session.guard("Recording a failed CuPy allocation"):
            key, device, counter = self._identify(allocator)
            stream = 0 if device == PINNED else self._cupy.cuda.get_current_stream().ptr
            pool_id = self.session.recorder.cupy_pool_id(key, device, counter)
            if counter is not None:
                self.session.update_pool(pool_id, **_limit(counter))
                self.session.recorder.record_reserved(pool_id, counter.total_bytes())
        if pool_id is not None:
            self.session.record_failure(pool_id, min(int(size), sys.maxsize), stream, allocator)

    @uninterrupted
    def blocks_released(self, allocator: Any) -> None:
        with self.session.guard("Recording a CuPy pool's reserved bytes"):
            key, device, counter = self._identify(allocator)
            for pool_id, pool in list(self._pools.items()):
                if pool.key is key and pool.device == device:
                    self.session.recorder.record_reserved(pool_id, counter.total_bytes())

    def _targets(self) -> list[tuple[str, object]]:
        memory, pinned = self._memory, self._pinned
        kinds = [memory.MemoryPool, memory.SingleDeviceMemoryPool, memory.MemoryAsyncPool]
        unpooled = [getattr(memory, name) for name in UNPOOLED if hasattr(memory, name)]
        return [
            *[("pool_malloc", pool.malloc) for pool in [*kinds, pinned.PinnedMemoryPool]],
            *[("pool_release", pool.free_all_blocks) for pool in kinds],
            *[(role, kind) for kind in unpooled for role in ("unpooled_init", "unpooled_dealloc")],
            ("pooled_free", memory.PooledMemory.free),
            ("pooled_dealloc", memory.PooledMemory),
            ("chunk_dealloc", memory._Chunk),
            ("pinned_init", pinned.PinnedMemory.__init__),
            ("pinned_del", pinned.PinnedMemory.__del__),
            ("pooled_pinned_free", pinned.PooledPinnedMemory.free),
        ]

    def _look_at_allocators(self) -> None:
        """Lists the pools in reach even if the code never touches them, as they hold memory."""
        allocator = self._memory.get_allocator()
        current = getattr(allocator, "__self__", None)
        for owner in (self._cupy.get_default_memory_pool(), current):
            for device, pool in self._device_pools(owner).items():
                if pool.total_bytes():
                    self.session.recorder.cupy_pool_id(weakref.ref(pool), device, pool)
        if isinstance(current, self._memory.MemoryAsyncPool) and not self._pools_include(current):
            self.session.recorder.cupy_pool_id(*self._identify(current))
        home = getattr(allocator, "__module__", None) or type(current).__module__
        if home.partition(".")[0] not in ("cupy", "rmm"):
            name = getattr(allocator, "__qualname__", type(allocator).__name__)
            self.session.note(
                "unseen",
                f"CuPy's allocator is {name}: what it takes from outside CuPy is not traced.",
            )

    def _pools_include(self, async_pool: Any) -> bool:
        return any(pool.async_counter is async_pool for pool in self._pools.values())

    def _device_pools(self, owner: Any) -> dict[int, Any]:
        """A MemoryPool's pools by device. Its own methods reach the current device's only."""
        if not isinstance(owner, self._memory.MemoryPool):
            return {}
        return {part.device_id: part.pool for part in pools.device_pools(owner)}

    def _identify(self, allocator: Any) -> tuple[Any, int, Any]:
        """The key, device and counter of the pool that this thread's requests go to."""
        if isinstance(allocator, self._pinned.PinnedMemoryPool):
            return weakref.ref(allocator), PINNED, None
        if isinstance(allocator, type) and issubclass(allocator, self._pinned.PinnedMemory):
            return allocator, PINNED, None
        device = self._cupy.cuda.runtime.getDevice()
        if isinstance(allocator, type):
            return allocator, device, None
        if isinstance(allocator, self._memory.MemoryAsyncPool):
            return self._memory.MemoryAsync, device, allocator
        pool = self._device_pools(allocator).get(device, allocator)
        return weakref.ref(pool), device, pool

    def _label(self, key: Any) -> str:
        if isinstance(key, type):
            return "unpooled"
        defaults = self._device_pools(self._cupy.get_default_memory_pool())
        if key() in [*defaults.values(), self._cupy.get_default_pinned_memory_pool()]:
            return "default"
        self._custom_pools += 1
        return f"custom {self._custom_pools}"

    def _memory_kind(self, pool: Any, block_kind: str | None) -> str:
        managed = [self._memory.malloc_managed, getattr(self._memory, "malloc_system", ...)]
        by_block = block_kind in ("ManagedMemory", "SystemMemory")
        by_upstream = any(
            part is upstream for part in gc.get_referents(pool) for upstream in managed
        )
        return "managed" if by_block or by_upstream else "device"

    def _counter(self, pool: _Pool, error: BaseException | None) -> Any:
        if pool.async_counter is None:
            return pool.counter and pool.counter()
        # Reading it is a CUDA call: not after a CUDA error, and never by switching device.
        if type(error).__name__ in ("CUDARuntimeError", "CUDADriverError"):
            return None
        return pool.async_counter if self._cupy.cuda.runtime.getDevice() == pool.device else None


def _limit(counter: Any) -> dict[str, int]:
    limit = counter.get_limit()
    return {"limit_bytes": limit} if 0 < limit < sys.maxsize else {}
