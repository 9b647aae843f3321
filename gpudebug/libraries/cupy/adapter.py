"""CuPy in the running process."""

import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from gpudebug.heap import inert
from gpudebug.heap.graph import Graph
from gpudebug.heap.handle import Handle
from gpudebug.libraries.cupy import free_lists, pools, releasing, states
from gpudebug.libraries.cupy.against.probe import AgainstNumpyProbe
from gpudebug.libraries.cupy.guards.probe import GuardsProbe
from gpudebug.libraries.cupy.handles import cupy_handles
from gpudebug.libraries.cupy.index_probe import IndexProbe
from gpudebug.libraries.cupy.probe import CupyProbe
from gpudebug.libraries.cupy.transfers import CupyTransferProbe
from gpudebug.libraries.library import Adapter, PoolCounters, ReleaseSteps, Row, SearchResult


class CupyAdapter(Adapter):
    memory_probe = CupyProbe
    check_probes = (IndexProbe, GuardsProbe, AgainstNumpyProbe)
    transfer_probe = CupyTransferProbe

    def untracked_types(self) -> tuple[type, ...]:
        return inert.loaded("cupy.cuda.memory", "BaseMemory")

    def caches(self) -> dict[str, tuple[type, ...]]:
        return {"cuFFT plan cache": inert.loaded("cupy.fft._cache", "PlanCache", "_LinkedList")}

    def handles(self, graph: Graph) -> Iterable[Handle]:
        return cupy_handles(graph)

    def counters(self) -> Iterable[PoolCounters]:
        return [
            PoolCounters(pool.device, pool.used_bytes, pool.reserved_bytes)
            for pool in pools.cupy_pools()
        ]

    def pool_states(self, found: SearchResult) -> Iterable[Row]:
        return states.all_pools(found.buffers, _memory_pools(found.graph), found.failed)

    def scattered_pools(self, least_idle_bytes: int) -> Iterable[Row]:
        return [
            states.of_pool(pool)
            for pool in pools.cupy_pools()
            if pool.reserved_bytes - pool.used_bytes >= least_idle_bytes
            and len(free_lists.arenas(pool.pool)) > 2
        ]

    def device_memory(self, device: str) -> tuple[int, int] | None:
        if device == pools.current_device():  # switching devices could create a context
            with suppress(RuntimeError):
                free, total = sys.modules["cupy"].cuda.runtime.memGetInfo()
                return free, total
        return None

    def prepare_release(self, graph: Graph, stale_caches: list[Any]) -> ReleaseSteps:
        kinds = inert.loaded("cupy.fft._cache", "PlanCache")
        plan_caches = [cache for cache in stale_caches if inert.is_a(cache, kinds)]
        memory_pools = _memory_pools(graph)
        return ReleaseSteps(
            lambda: releasing.clear_plan_caches(plan_caches),
            lambda: releasing.return_idle_blocks(memory_pools),
        )

    def allocate_for_trial(self, nbytes: int) -> object:
        import cupy

        return cupy.empty(nbytes, "u1")


def _memory_pools(graph: Graph) -> list[Any]:
    return graph.instances(inert.loaded("cupy.cuda.memory", "MemoryPool"))
