"""Finds the objects that stand for memory, and joins those that share it into buffers."""

import io
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from gpudebug import libraries
from gpudebug.heap import lenders
from gpudebug.heap.graph import Graph
from gpudebug.heap.handle import Handle
from gpudebug.heap.roots import RELEASABLE, Tier

_NUMPY = ("host", "numpy", "host")
# The places of two more host spaces: arrays that gpudebug made, and owners that lend to NumPy.
_OURS, _LENDER = 1, 2


@dataclass(frozen=True)
class Buffers:
    """The live ranges of memory, and for each handle its node in the graph and its buffer."""

    # By buffer, largest first: address, nbytes, device, allocator, memory, on_gpu, is_ours, pooled,
    # lent (host memory that no array owns), owner_unknown, has_stale_handle,
    # shown_bytes (by the arrays that are held for their own sake), and of its nearest holder:
    # holders_bytes, node, tier, step.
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

    def has(flag: NDArray[np.bool_]) -> NDArray[np.bool_]:
        return np.bincount(buffer, flag, len(sizes)) > 0

    tier = graph.tier[node].astype(np.int64)
    self_held = [libraries.named(space[1]).adapter().holds_its_own_arrays for space in spaces]
    rank = np.where(
        np.array(self_held)[handles["space"]] & (tier == Tier.OUTSIDE), Tier.GARBAGE + 1, tier
    )
    distance = np.minimum(graph.depth[node], 0xFFFF) + np.where(handles["step"] > 0, 0x10000, 0)
    holder = best(rank << 20 | distance)
    owner = best((1 - handles["owns"]) << 8 | handles["space"].clip(max=255))
    names, space = np.array(spaces, object), handles["space"][owner]
    shown = np.where(_held_for_itself(graph, handles, buffer), handles["shown_bytes"], 0)
    lent = (names[:, 0] == "host")[space] & (handles["owns"][owner] == 0)
    recorded_as = handles["recorded_as"][owner]
    columns = {
        "address": np.where(recorded_as, recorded_as, starts[by_size]).astype(np.uint64),
        "nbytes": sizes[by_size],
        "device": pd.Series(names[:, 0][space], dtype=object, copy=False),
        "allocator": pd.Series(names[:, 1][space], dtype=object, copy=False),
        "memory": pd.Series(names[:, 2][space], dtype=object, copy=False),
        "on_gpu": (names[:, 0] != "host")[space],
        "is_ours": space == _OURS,
        "lent": lent,
        "owner_unknown": lent & ~has(handles["space"] >= _LENDER),
        "has_stale_handle": has(np.isin(tier, RELEASABLE)),
        "pooled": handles["pooled"][owner] > 0,
        "shown_bytes": np.bincount(buffer, shown, len(sizes)).astype(np.int64),
        "holders_bytes": handles["shown_bytes"][holder],
        "node": node[holder],
        "tier": tier[holder],
        "step": pd.Series(np.array(steps, object)[handles["step"][holder]], dtype=object),
    }
    return Buffers(pd.DataFrame(columns, copy=False), node, buffer)


def libraries_origins() -> Iterator[pd.DataFrame]:
    """What the libraries themselves know of where their arrays were made, as `origins` takes it."""
    for adapter in libraries.adapters():
        if rows := list(adapter.origins()):
            table = pd.DataFrame(rows).astype({"address": np.uint64})
            yield table.assign(requested_bytes=table["nbytes"]).set_index("address")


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
    lent = np.flatnonzero(arrays[:, 4] == 0)
    mapped = [row for row in lent if lenders.is_mapping(graph.objects[arrays[row, 0]])]
    arrays = np.delete(arrays, mapped, axis=0) if mapped else arrays
    borrowed = arrays[arrays[:, 4] == 0, :3]
    handles = [
        handle
        for adapter in libraries.adapters()
        for handle in adapter.handles(graph)
        if handle.address and handle.nbytes
    ]
    others = [each[:3] for each in handles if each.space[0] == "host" and not each.owns]
    all_borrowed = np.concatenate([borrowed, np.array(others, np.int64).reshape(-1, 3)])
    # A NumPy array refers to any owner but Arrow's, and a heap may have millions of `bytes`.
    owners = graph.nodes_of(lenders.OWNER_TYPES if others else lenders.ARROW_TYPES)
    loans = {
        *lenders.loans(graph.objects, borrowed, graph.nodes_of((io.BytesIO,))),
        *lenders.loans_by_address(graph.objects, all_borrowed, owners),
    }

    spaces: dict[Any, int] = {_NUMPY: 0, _OURS: _OURS, _LENDER: _LENDER}
    steps = {"": 0}
    rows: list[Any] = [
        handle._replace(
            space=spaces.setdefault(handle.space, len(spaces)),  # type: ignore[arg-type]
            step=steps.setdefault(handle.step, len(steps)),  # type: ignore[arg-type]
        )
        for handle in handles
    ]
    rows += [
        (node, address, nbytes, nbytes, _LENDER if is_owner else 0, False, False, 0, 0)
        for node, address, nbytes, is_owner in loans
    ]
    table = np.zeros((len(Handle._fields), len(arrays) + len(rows)), np.int64)
    table[:4, : len(arrays)] = arrays[:, :4].T
    table[Handle._fields.index("space"), : len(arrays)] = arrays[:, 5] * _OURS
    table[Handle._fields.index("owns"), : len(arrays)] = arrays[:, 4]
    table[:, len(arrays) :] = np.array(rows, np.int64).reshape(-1, len(Handle._fields)).T
    return (
        dict(zip(Handle._fields, table, strict=True)),
        [_NUMPY if key in (_OURS, _LENDER) else key for key in spaces],
        list(steps),
    )
