"""RMM's device buffers, and the memory that each keeps alive."""

import ctypes
import gc
from collections.abc import Iterator
from typing import Any

from gpudebug.heap import cuda_driver, inert
from gpudebug.heap.graph import Graph
from gpudebug.heap.handle import Handle
from gpudebug.libraries.rmm import resources


def rmm_handles(graph: Graph) -> Iterator[Handle]:
    kinds = inert.loaded("rmm", "DeviceBuffer")
    for node in graph.nodes_of(kinds):
        buffer = graph.objects[node]
        stack = [part for held in gc.get_referents(buffer) for part in resources.stack(held)]
        if not stack or not _is_built(buffer, stack[0], kinds[0]):
            continue
        address, nbytes = inert.field(kinds[0], "ptr", buffer), kinds[0].capacity(buffer)
        memory = resources.memory_kind(stack)
        device = "host" if memory == "pinned" else _device_of(address)
        pooled = any(map(resources.is_pool, stack))
        yield Handle(node, address, nbytes, nbytes, (device, "rmm", memory), True, pooled)


def _is_built(buffer: Any, resource: Any, kind: type) -> bool:
    """While its allocation runs or fails, a DeviceBuffer has no C++ object, and asking crashes.

    The pointer to that object is the field before the resource.
    """
    size = kind.__basicsize__ // ctypes.sizeof(ctypes.c_size_t)
    words = list((ctypes.c_size_t * size).from_address(id(buffer)))
    return id(resource) in words and words[words.index(id(resource)) - 1] != 0


def _device_of(address: int) -> str:
    """RMM does not tell. The driver does, and needs no context for it."""
    return f"cuda:{cuda_driver.pointer_attribute(address, cuda_driver.DEVICE_ORDINAL) or 0}"
