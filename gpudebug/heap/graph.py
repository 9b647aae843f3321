"""Which objects refer to which, and the shortest way to each from a root."""

import gc
from functools import cached_property
from types import CellType, MethodType
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gpudebug import libraries
from gpudebug.heap import _graph, inert, lenders
from gpudebug.heap.roots import Root, Tier
from gpudebug.store.trace import Trace

Ids = NDArray[np.int32]
_UNVISITED, _CLOSED = -1, -2


class Graph:
    """A node is an index into `objects`; after those come the roots, a node each.

    It holds every object, so drop it soon, and keep the collector off meanwhile.
    """

    def __init__(self, roots: list[Root]) -> None:
        leaf_types = tuple(kind for each in libraries.adapters() for kind in each.untracked_types())
        leaf_types += lenders.OWNER_TYPES
        self.objects, self._types, columns, arrays = _graph.snapshot(
            gc.get_objects, [root.value for root in roots], leaf_types
        )
        held, self._type_id, outside, sources, targets = (
            np.frombuffer(column, np.int32) for column in columns
        )
        # By NumPy array: node, the address and size of its memory, its own size, whether NumPy
        # allocated that memory, and whether gpudebug made it.
        self.numpy_arrays = np.frombuffer(arrays, np.int64).reshape(-1, 6)
        placed = [
            (root, node) for root, node in zip(roots, held.tolist(), strict=True) if node >= 0
        ]
        placed += self._roots_by_type()
        self.roots = [root for root, _ in placed]
        self._held = np.array([node for _, node in placed], np.int32)
        self._first_root = len(self.objects)
        self.size = len(self.objects) + len(placed)
        self.sources = np.append(sources, np.arange(self._first_root, self.size, dtype=np.int32))
        self.targets = np.append(targets, self._held)
        self.tier = np.full(self.size, Tier.GARBAGE, np.uint8)
        self.parent, self.depth, self.origin = self._new_tree()
        self._grow_tiers(np.flatnonzero(outside))
        self._reverse: tuple[tuple[Ids, Ids, Ids], tuple[Ids, Ids, Ids], Ids] | None = None

    def nodes_of(self, kinds: tuple[type, ...]) -> list[int]:
        return np.flatnonzero(self._of_types(kinds)).tolist() if kinds else []

    def instances(self, kinds: tuple[type, ...]) -> list[Any]:
        return [self.objects[node] for node in self.nodes_of(kinds)]

    def root_at(self, node: int) -> Root | None:
        return self.roots[node - self._first_root] if node >= self._first_root else None

    def leading_to(self, nodes: ArrayLike) -> tuple[Ids, list[Root]]:
        """The objects and the roots from which any of these nodes can be reached."""
        if self._reverse is None:
            # Going back, a fence leads to its root only, and not to all that refers to it.
            crossing = self._soft[self.targets] & (self.tier[self.sources] != Tier.MODULE)
            own_root = (self.sources >= self._first_root) & (
                self.tier[self.sources] != Tier.VARIABLE
            )
            kept = (self._fence[self.targets] == 0) | own_root | crossing
            edges = self._link(self.targets[kept], self.sources[kept])
            self._reverse = edges, self._new_tree(), np.empty(self.size, np.int32)
        edges, tree, queue = self._reverse
        reached = np.sort(_spread(edges, tree, queue, np.unique(nodes)))
        tree[0][reached] = _UNVISITED
        split = np.searchsorted(reached, self._first_root)
        return reached[:split], [self.roots[i] for i in reached[split:] - self._first_root]

    def cycle_through(self, node: int) -> list[int]:
        """The shortest way from an unreachable object back to itself, with both ends; or []."""
        sources, edges, tree, queue = self._garbage
        parent, depth, _ = tree
        reached = _spread(edges, tree, queue, np.array([node]))
        closing = sources[edges[2] == node]
        closing = closing[parent[closing] != _UNVISITED]
        way = [node, int(closing[depth[closing].argmin()])] if len(closing) else []
        while way and way[-1] != node:
            way.append(int(parent[way[-1]]))
        parent[reached] = _UNVISITED
        return way[::-1]

    @cached_property
    def _garbage(self) -> tuple[Ids, tuple[Ids, Ids, Ids], tuple[Ids, Ids, Ids], Ids]:
        """The sources of its edges; those edges linked; and a tree and a queue to search with."""
        garbage = self.tier == Tier.GARBAGE
        inner = garbage[self.sources] & garbage[self.targets]
        edges = self._link(self.sources[inner], self.targets[inner])
        return self.sources[inner], edges, self._new_tree(), np.empty(self.size, np.int32)

    def _roots_by_type(self) -> list[tuple[Root, int]]:
        by_type = [
            (label, kinds, Tier.LIBRARY_CACHE)
            for adapter in libraries.adapters()
            for label, kinds in adapter.caches().items()
        ]
        return [
            (Root(label, self.objects[node], tier, fence="hard", named=False, opaque=True), node)
            for label, kinds, tier in [*by_type, ("gpudebug", (Trace,), Tier.RECORDING)]
            for node in self.nodes_of(kinds)
        ]

    def _grow_tiers(self, held_from_outside: NDArray[np.intp]) -> None:
        root_tier = np.array([root.tier for root in self.roots], np.uint8)
        fences = np.array([root.fence for root in self.roots])
        self._fence = np.zeros(self.size, np.uint8)  # the first tier that may enter
        self._fence[self._held[fences != ""]] = root_tier[fences != ""]
        self._soft = np.zeros(self.size, np.bool_)
        self._soft[self._held[fences == "soft"]] = True
        fenced = np.flatnonzero(self._fence)

        edges, queue = self._link(self.sources, self.targets), np.empty(self.size, np.int32)
        for tier in Tier:
            closed = fenced[(self._fence[fenced] > tier) & (self.parent[fenced] == _UNVISITED)]
            closed = closed[~self._soft[closed]] if tier == Tier.VARIABLE else closed
            self.parent[closed] = _CLOSED
            if tier == Tier.OUTSIDE:
                seeds = held_from_outside[self.parent[held_from_outside] == _UNVISITED]
            else:
                seeds = self._first_root + np.flatnonzero(root_tier == tier)
            self.tier[_spread(edges, (self.parent, self.depth, self.origin), queue, seeds)] = tier
            self.parent[closed] = _UNVISITED

        self._grow_from_cycles(edges, queue)

    def _grow_from_cycles(self, edges: tuple[Ids, Ids, Ids], queue: Ids) -> None:
        """Garbage has no root. Its paths start at a member of the cycle that keeps it."""
        garbage = self.parent == _UNVISITED
        inner = garbage[self.sources] & garbage[self.targets]
        sources, targets = self.sources[inner], self.targets[inner]
        referrer = np.arange(self.size, dtype=np.int32)
        referrer[targets] = sources
        members = np.flatnonzero(garbage)
        for _ in range(len(members).bit_length()):  # doubling the steps back ends on a cycle
            referrer[members] = referrer[referrer[members]]
        starts = np.unique(referrer[members])
        plain = self._of_types((dict, list, tuple, set, CellType, MethodType))[starts]
        for seeds in (starts[~plain], starts[plain]):  # `<Model>.weights` says more than `<dict>`
            seeds = seeds[self.parent[seeds] == _UNVISITED]
            _spread(edges, (self.parent, self.depth, self.origin), queue, seeds)

    def _of_types(self, kinds: tuple[type, ...]) -> NDArray[np.bool_]:
        wanted = np.array([inert.derives(kind, kinds) for kind in self._types])
        return np.asarray(wanted[self._type_id])

    def _new_tree(self) -> tuple[Ids, Ids, Ids]:
        parent = np.full(self.size, _UNVISITED, np.int32)
        return parent, np.zeros(self.size, np.int32), np.zeros(self.size, np.int32)

    def _link(self, sources: Ids, targets: Ids) -> tuple[Ids, Ids, Ids]:
        first, following = np.full(self.size, -1, np.int32), np.empty(len(sources), np.int32)
        _graph.link_edges(sources, first, following)
        return first, following, targets


def _spread(
    edges: tuple[Ids, Ids, Ids], tree: tuple[Ids, Ids, Ids], queue: Ids, seeds: NDArray[Any]
) -> Ids:
    """The nodes reached, nearest first. A seed is its own parent and origin."""
    parent, depth, origin = tree
    queue[: len(seeds)] = parent[seeds] = origin[seeds] = seeds
    depth[seeds] = 0
    return queue[: _graph.spread((*edges, *tree, queue), len(seeds))]
