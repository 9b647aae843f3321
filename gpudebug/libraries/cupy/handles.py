"""CuPy's arrays, pointers and blocks, and the memory that each keeps alive."""

import sys
from collections.abc import Iterator
from typing import Any

from gpudebug.capture._recorder import unpadded
from gpudebug.heap import inert
from gpudebug.heap.graph import Graph
from gpudebug.heap.handle import Handle


def cupy_handles(graph: Graph) -> Iterator[Handle]:
    arrays = inert.loaded("cupy._core.core", "_ndarray_base")
    if not arrays:
        return
    memory = sys.modules["cupy.cuda.memory"]
    held = [(node, graph.objects[node]) for node in graph.nodes_of((memory.BaseMemory,))]
    # A pool's segments are not buffers. A block of managed memory has methods bound to its own.
    segments = {
        id(method.__self__)
        for _, block in held
        if type(block) is memory.PooledMemory and (method := getattr(block, "prefetch", None))
    }
    segments |= {id(chunk.mem) for chunk in graph.instances((memory._Chunk,))}  # CuPy 13
    for node, block in held:
        if id(block) not in segments:
            yield _block(node, block, None)
    for node in graph.nodes_of((memory.MemoryPointer,)):
        if (block := inert.field(memory.MemoryPointer, "mem", graph.objects[node])) is not None:
            yield _block(node, block, None)
    for node in graph.nodes_of(arrays):
        pointer = inert.field(arrays[0], "data", graph.objects[node])
        if pointer is not None and pointer.mem is not None:  # else it is still being made
            shown_bytes = inert.field(arrays[0], "nbytes", graph.objects[node])
            yield _block(node, pointer.mem, shown_bytes)
    for node in graph.nodes_of(inert.loaded("cupy.cuda.pinned_memory", "PinnedMemoryPointer")):
        block = inert.attributes(graph.objects[node].mem)
        address, nbytes = block.get("ptr", 0), block.get("size", 0)
        yield Handle(node, address, nbytes, nbytes, ("host", "cupy", "pinned"), True, False)


def _block(node: int, block: Any, shown_bytes: int | None) -> Handle:
    memory = sys.modules["cupy.cuda.memory"]
    if inert.type_name(block) == "GuardedMemory":
        block = block._owner.outer.mem
    address, nbytes, device_id = (
        inert.field(memory.BaseMemory, name, block) for name in ("ptr", "size", "device_id")
    )
    address, nbytes = unpadded(address, nbytes)
    pooled = type(block) is memory.PooledMemory
    kind = getattr(block, "identity", "") if pooled else inert.type_name(block)
    where = "managed" if kind in ("ManagedMemory", "SystemMemory") else "device"
    owns = pooled or kind not in ("UnownedMemory", "DLPackMemory")
    shown_bytes = nbytes if shown_bytes is None else shown_bytes
    space = (f"cuda:{device_id}", "cupy", where)
    return Handle(node, address, nbytes, shown_bytes, space, owns, pooled)
