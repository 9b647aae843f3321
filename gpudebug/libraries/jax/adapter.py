"""JAX in the running process."""

import os
from collections.abc import Iterable, Iterator

import numpy as np

from gpudebug.heap.graph import Graph
from gpudebug.heap.handle import Handle
from gpudebug.libraries.jax import devices, handles
from gpudebug.libraries.jax.probe import JaxProbe
from gpudebug.libraries.library import (
    Adapter,
    PoolCounters,
    Row,
    SearchResult,
    bytes_by_space,
    pool_state,
)


class JaxAdapter(Adapter):
    memory_probe = JaxProbe
    holds_its_own_arrays = True  # those for the shards of a larger one

    def handles(self, graph: Graph) -> Iterable[Handle]:
        return handles.jax_handles(graph)

    def origins(self) -> Iterable[Row]:
        return handles.origins()

    def counters(self) -> Iterable[PoolCounters]:
        return [
            PoolCounters(each.device, each.used_bytes, each.reserved_bytes)
            for each in devices.counters()
        ]

    def uses_gpu(self) -> bool:
        return any(name.startswith("cuda:") for name in devices.accelerators())

    def pool_states(self, found: SearchResult) -> Iterator[Row]:
        uncounted = bytes_by_space(found.buffers[found.buffers["allocator"] == "jax"])
        for each in devices.counters():
            uncounted.pop((each.device, "device"), None)
            if each.reserved_bytes:
                yield _counted_pool(each)
        for (device, memory), nbytes in uncounted.items():
            yield pool_state(device, "jax", memory, nbytes, nbytes) | {"counted": False}

    def allocate_for_trial(self, nbytes: int) -> object:
        # The trial has a process of its own, which should leave the GPU to the user's.
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        import jax

        return jax.device_put(np.zeros(nbytes, np.uint8), jax.local_devices(backend="gpu")[0])


def _counted_pool(counters: devices.Counters) -> Row:
    used, reserved = counters.used_bytes, counters.reserved_bytes
    return pool_state(counters.device, "jax", "device", used, reserved) | {
        "size_unknown": counters.pool_bytes is None,
        "preallocated": counters.is_preallocated,
        "limit_bytes": counters.limit_bytes,
        # A preallocated pool is one piece, so what is idle in it is room under the limit.
        "limited_bytes": used if counters.is_preallocated else reserved,
    }
