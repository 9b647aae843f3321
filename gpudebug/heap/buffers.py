"""Finds the objects that stand for memory, and joins those that share it into buffers."""

import ctypes
import gc
import mmap
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from gpudebug.heap import inert
from gpudebug.heap.graph import Graph
from gpudebug.heap.handle import Handle
from gpudebug.heap.roots import Tier
from gpudebug.libraries.rmm import resources as rmm_resources
from gpudebug.libraries.torch.handles import torch_handles

_NUMPY = ("host", "numpy", "host")
_OURS = 1  # the place of the second of two NumPy spaces: that of arrays which gpudebug made
_CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL = 9


@dataclass(frozen=True)
class Buffers:
    # By buffer, largest first: address, nbytes, device, allocator, memory, on_gpu, is_ours, pooled,
    # shown_bytes (by the arrays that are held for their own sake), and of its nearest holder:
    # node, tier, step.
    table: pd.DataFrame
    handle_node: NDArray[np.int64]
    handle_buffer: NDArray[np.int64]

    def nodes(self, buffers: Any) -> NDArray[np.int64]:
        return self.handle_node[np.isin(self.handle_buffer, buffers)]


def find_buffers(graph: Graph) -> Buffers:
    """Host and devices share one address space, so ranges that overlap are one buffer."""
    handles, spaces, steps = _all_handles(graph)
    node, address, nbytes = handles["node"], handles["address"], handles["nbytes"]
    order = np.argsort(address)
    ends = np.maximum.accumulate((address + nbytes)[order])
    is_first = np.append(True, address[order][1:] >= ends[:-1])[: len(order)]
    firsts = np.flatnonzero(is_first)
    starts = address[order][firsts]
    sizes = np.append(ends[firsts[1:] - 1], ends[-1:]) - starts
    by_size = np.argsort(-sizes, kind="stable")
    place = np.empty(len(sizes), np.int64)
    place[by_size] = np.arange(len(sizes))
    buffer = np.empty(len(order), np.int64)
    buffer[order] = place[np.cumsum(is_first) - 1]

    def best(rank: NDArray[np.int64]) -> NDArray[np.int64]:
        lowest = np.minimum.reduceat((rank << 32 | np.arange(len(rank)))[order], firsts)
        return np.asarray(lowest[by_size] & 0xFFFFFFFF)

    # PyTorch's C++ side holds the Python objects of bases and gradients, so "held from outside"
    # says little about a tensor.
    tier = graph.tier[node].astype(np.int64)
    of_torch = np.array([space[1] == "torch" for space in spaces])[handles["space"]]
    rank = np.where(of_torch & (tier == Tier.OUTSIDE), Tier.GARBAGE + 1, tier)
    distance = np.minimum(graph.depth[node], 0xFFFF) + (handles["step"] > 0) * 0x10000
    holder = best(rank << 20 | distance)
    owner = best((1 - handles["owns"]) << 8 | handles["space"].clip(max=255))
    names, space = np.array(spaces, object), handles["space"][owner]
    shown = np.where(_held_for_itself(graph, handles, buffer), handles["shown_bytes"], 0)
    columns = {
        "address": starts[by_size].astype(np.uint64),
        "nbytes": sizes[by_size],
        "device": pd.Series(names[:, 0][space], dtype=object, copy=False),
        "allocator": pd.Series(names[:, 1][space], dtype=object, copy=False),
        "memory": pd.Series(names[:, 2][space], dtype=object, copy=False),
        "on_gpu": (names[:, 0] != "host")[space],
        "is_ours": space == _OURS,
        "pooled": handles["pooled"][owner] > 0,
        "shown_bytes": np.bincount(buffer, shown, len(sizes)).astype(np.int64),
        "node": node[holder],
        "tier": tier[holder],
        "step": pd.Series(np.array(steps, object)[handles["step"][holder]], dtype=object),
    }
    return Buffers(pd.DataFrame(columns, copy=False), node, buffer)


def _held_for_itself(
    graph: Graph, handles: dict[str, NDArray[np.int64]], buffer: NDArray[np.int64]
) -> NDArray[np.bool_]:
    """Handles that live code refers to, other than as the base of another handle."""
    node, own = handles["node"], handles["step"] == 0
    buffer_of = np.full(graph.size, -1, np.int32)
    buffer_of[node[own]] = buffer[own]
    into = np.flatnonzero(buffer_of[graph.targets] >= 0)
    sources, targets = graph.sources[into], graph.targets[into]
    counts = (buffer_of[sources] != buffer_of[targets]) & (graph.tier[sources] <= Tier.MODULE)
    held = np.zeros(graph.size, np.bool_)
    held[targets[counts]] = True
    return held[node]


def _all_handles(
    graph: Graph,
) -> tuple[dict[str, NDArray[np.int64]], list[tuple[str, str, str]], list[str]]:
    """A column per field of Handle, with spaces and steps as places in the two lists."""
    arrays = graph.numpy_arrays
    lent = np.flatnonzero(arrays[:, 4] >= 0)
    mapped = [row for row in lent if _is_mapping(graph.objects[arrays[row, 4]])]
    arrays = np.delete(arrays, mapped, axis=0) if mapped else arrays

    spaces: dict[Any, int] = {_NUMPY: 0, None: _OURS}
    steps = {"": 0}
    rows = [
        handle._replace(
            space=spaces.setdefault(handle.space, len(spaces)),  # type: ignore[arg-type]
            step=steps.setdefault(handle.step, len(steps)),  # type: ignore[arg-type]
        )
        for handle in [*_cupy_handles(graph), *_rmm_handles(graph), *torch_handles(graph)]
        if handle.address and handle.nbytes
    ]
    table = np.zeros((len(Handle._fields), len(arrays) + len(rows)), np.int64)
    table[:4, : len(arrays)] = arrays[:, :4].T
    table[Handle._fields.index("space"), : len(arrays)] = arrays[:, 5] * _OURS
    table[Handle._fields.index("owns"), : len(arrays)] = arrays[:, 4] < 0
    table[:, len(arrays) :] = np.array(rows, np.int64).reshape(-1, len(Handle._fields)).T
    return (
        dict(zip(Handle._fields, table, strict=True)),
        [key or _NUMPY for key in spaces],
        list(steps),
    )


def _is_mapping(base: Any) -> bool:
    with suppress(ValueError):  # a released memoryview
        base = base.obj if type(base) is memoryview else base
    return inert.is_a(base, mmap.mmap)


def _cupy_handles(graph: Graph) -> Iterator[Handle]:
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
            yield _cupy_block(node, block, None)
    for node in graph.nodes_of((memory.MemoryPointer,)):
        if (block := inert.field(memory.MemoryPointer, "mem", graph.objects[node])) is not None:
            yield _cupy_block(node, block, None)
    for node in graph.nodes_of(arrays):
        pointer = inert.field(arrays[0], "data", graph.objects[node])
        if pointer is not None and pointer.mem is not None:  # else it is still being made
            shown_bytes = inert.field(arrays[0], "nbytes", graph.objects[node])
            yield _cupy_block(node, pointer.mem, shown_bytes)
    for node in graph.nodes_of(inert.loaded("cupy.cuda.pinned_memory", "PinnedMemoryPointer")):
        block = inert.attributes(graph.objects[node].mem)
        address, nbytes = block.get("ptr", 0), block.get("size", 0)
        yield Handle(node, address, nbytes, nbytes, ("host", "cupy", "pinned"), True, False)


def _cupy_block(node: int, block: Any, shown_bytes: int | None) -> Handle:
    memory = sys.modules["cupy.cuda.memory"]
    address, nbytes, device_id = (
        inert.field(memory.BaseMemory, name, block) for name in ("ptr", "size", "device_id")
    )
    pooled = type(block) is memory.PooledMemory
    kind = getattr(block, "identity", "") if pooled else inert.type_name(block)
    where = "managed" if kind in ("ManagedMemory", "SystemMemory") else "device"
    owns = pooled or kind not in ("UnownedMemory", "DLPackMemory")
    shown_bytes = nbytes if shown_bytes is None else shown_bytes
    space = (f"cuda:{device_id}", "cupy", where)
    return Handle(node, address, nbytes, shown_bytes, space, owns, pooled)


def _rmm_handles(graph: Graph) -> Iterator[Handle]:
    kinds = inert.loaded("rmm", "DeviceBuffer")
    for node in graph.nodes_of(kinds):
        buffer = graph.objects[node]
        stack = [part for held in gc.get_referents(buffer) for part in rmm_resources.stack(held)]
        if not stack or not _is_built(buffer, stack[0], kinds[0]):
            continue
        address, nbytes = inert.field(kinds[0], "ptr", buffer), kinds[0].capacity(buffer)
        memory = rmm_resources.memory_kind(stack)
        device = "host" if memory == "pinned" else _device_of(address)
        pooled = any(map(rmm_resources.is_pool, stack))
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
    ordinal = ctypes.c_int(0)
    with suppress(OSError):
        ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD).cuPointerGetAttribute(
            ctypes.byref(ordinal), _CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, ctypes.c_uint64(address)
        )
    return f"cuda:{ordinal.value}"
