"""Who holds each live buffer."""

import re
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from types import FrameType
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from gpudebug import collector
from gpudebug.analysis.diagnosis.holders import SAVED_FOR_BACKWARD, listed
from gpudebug.analysis.memory.origins import Source, origins
from gpudebug.gil import require_gil
from gpudebug.heap import paths, roots, states
from gpudebug.heap.buffers import Buffers, find_buffers, libraries_origins
from gpudebug.heap.graph import Graph
from gpudebug.heap.roots import RELEASABLE, Root, Tier
from gpudebug.libraries.library import Row
from gpudebug.store.filenames import is_user_file
from gpudebug.store.tables.diagnosis import HOLDERS

COLUMNS = [
    *["device", "nbytes", "kind", "path", "also_held_by", "view_bytes", "filename", "lineno"],
    *["source", "allocator", "memory", "worker", "address"],
]
SPELLED_PATHS = 5_000  # smaller buffers get the start of their path only
SHARED_LOOKUPS = 200  # and only this many get `also_held_by`
SPELLED_CYCLES = 50
LIBRARY_ARRAY_BYTES = 1 << 20  # a library's own host arrays are left out below this size
CRUMB_BYTES = 4096  # and so are these in garbage, of which any closed figure leaves hundreds
VIEW_WASTE_BYTES = 4096

_FLAGS = ["pooled", "lent", "has_stale_handle"]
_TEXTS = ["variable", "also_held_by", "model", "cycle", "cycle_package"]
_KINDS = {
    Tier.VARIABLE: "variable",
    Tier.MODULE: "variable",
    Tier.HISTORY: "history",
    Tier.TRACEBACK: "traceback",
    Tier.LIBRARY_CACHE: "cache",
    Tier.RECORDING: "cache",
    Tier.OUTSIDE: "unknown",
    Tier.GARBAGE: "cycle",
}
_NAMED_LIKE_A_CACHE = re.compile(r"cache|\b_memos?\b", re.IGNORECASE)
_LOCAL = re.compile(r"\w+\(\): \w+")
_NOT_FOUND = "(no Python object: C++ code, or a workspace of the library)"
_one_at_a_time = threading.RLock()


@dataclass(frozen=True)
class Survey:
    """What a search found, as plain data that keeps nothing alive."""

    buffers: pd.DataFrame  # COLUMNS, _FLAGS, _TEXTS, releasable, call and is_cut (see Path)
    pools: list[Row]
    ends_debug: str  # the cell whose traceback a release would drop, if any
    searched: bool = True


def nothing_found() -> Survey:
    """Stands in for a search that could not be made."""
    buffers = HOLDERS.frame(None).assign(address=np.uint64(0), is_cut=False)
    return Survey(buffers, [], "", searched=False)


def holders(traces: Iterable[Source] = ()) -> pd.DataFrame:
    """Every library's live buffers, largest first, each with its holder."""
    with collector_paused():
        return survey(traces).buffers[COLUMNS]


def survey(
    traces: Iterable[Source] = (),
    namespace: dict[str, Any] | None = None,
    error: BaseException | None = None,
    failed: Any = None,
) -> Survey:
    """`error` is on its way up, and `failed` is an allocator that has just failed."""
    with searching(namespace, error) as search:
        return search.survey(traces, failed)


@contextmanager
def collector_paused() -> Iterator[None]:
    with _one_at_a_time, collector.paused():
        yield


@contextmanager
def searching(
    namespace: dict[str, Any] | None = None, error: BaseException | None = None
) -> Iterator["Search"]:
    require_gil("search for holders")
    with collector_paused():
        graph = Graph(roots.roots(namespace, error))
        try:
            yield Search(graph, find_buffers(graph))
        finally:  # an interrupt's traceback must not inherit every object
            graph.objects.clear()
            graph.roots.clear()


@dataclass(frozen=True)
class Search:
    """The graph of live objects and the buffers in it. It keeps them all alive while it lasts."""

    graph: Graph
    buffers: Buffers

    def survey(self, traces: Iterable[Source] = (), failed: Any = None) -> Survey:
        table = self.buffers.table
        pools = states.pool_states(self.graph, table[table["on_gpu"]], failed)
        table = self._named(table[self._worth_listing(table)]).reset_index(drop=True)
        if unexplained := list(_unexplained(table, pools)):
            table = pd.concat([table, *unexplained])
            table = table.sort_values("nbytes", ascending=False, kind="stable", ignore_index=True)
        sources = chain(traces, libraries_origins())
        made = origins(sources, table["address"].to_numpy(), table["nbytes"].to_numpy())
        table = table.join(made).assign(worker=pd.Series("", table.index, dtype=object))
        errors = [root for root in self.stale_holders()[1] if root.tier == Tier.TRACEBACK]
        if not errors:
            return Survey(table, pools, "")
        cell = re.search(r"In\[\d+\]", errors[0].label)
        return Survey(table, pools, cell[0] if cell else "the last error")

    def stale_holders(self) -> tuple[Any, list[Root]]:
        """The objects and roots that keep buffers which nothing else wants."""
        stale = np.flatnonzero(self.buffers.table["tier"].isin(RELEASABLE))
        nodes = self.buffers.nodes(stale)
        nodes = nodes[self.graph.tier[nodes] != Tier.GARBAGE]
        return self.graph.leading_to(nodes) if len(nodes) else (nodes, [])

    def _worth_listing(self, table: pd.DataFrame) -> "pd.Series[bool]":
        origin = self.graph.origin[table["node"]]
        libraries = [at for at in np.unique(origin) if self._is_library(at)]
        foreign = np.isin(origin, libraries) | (table["tier"] == Tier.OUTSIDE)
        trivial = foreign & (table["nbytes"] < LIBRARY_ARRAY_BYTES)
        trivial |= table["is_ours"] & ~table["tier"].isin([Tier.VARIABLE, Tier.HISTORY])
        crumbs = (table["tier"] == Tier.GARBAGE) & (table["nbytes"] < CRUMB_BYTES)
        if table.loc[crumbs, "nbytes"].sum() < LIBRARY_ARRAY_BYTES:
            trivial |= crumbs
        return table["on_gpu"] | ~(trivial | (table["tier"] == Tier.RECORDING))

    def _is_library(self, origin: int) -> bool:
        root = self.graph.root_at(origin)
        return bool(root and root.library)

    def _named(self, table: pd.DataFrame) -> pd.DataFrame:
        graph, tier = self.graph, table["tier"].to_numpy()
        nodes, nbytes, shown = (table[c].to_numpy() for c in ("node", "nbytes", "shown_bytes"))
        path = np.empty(len(table), object)
        spelled = paths.spell(graph, nodes[:SPELLED_PATHS].tolist())
        origin, is_cut = graph.origin[nodes], np.zeros(len(table), np.bool_)
        model = np.full(len(table), "", object)
        is_pooled = 2 * table["holders_bytes"].to_numpy() < np.minimum(shown, nbytes)
        for row, (way, step) in enumerate(zip(spelled, table["step"], strict=False)):
            path[row] = way.text + way.internals + step if step else way.text
            if way.model and not step and is_pooled[row]:  # as in a file of weights
                path[row] = f"{way.model}.<parameters>"
            origin[row], is_cut[row] = way.origin, bool(way.internals)
            model[row] = "" if step.endswith(SAVED_FOR_BACKWARD) else way.model
        starts, start_of = np.unique(origin[SPELLED_PATHS:], return_inverse=True)
        labels = [f"{paths.root_label(graph, start)}…" for start in starts.tolist()]
        path[SPELLED_PATHS:] = np.array(labels, object)[start_of]

        kind = np.array([_KINDS[member] for member in Tier], object)[tier]
        for row in np.flatnonzero(tier[:SPELLED_PATHS] == Tier.MODULE).tolist():
            if self._is_library(origin[row]):
                if ".__traceback__" in path[row]:
                    kind[row] = "traceback"
                elif _NAMED_LIKE_A_CACHE.search(path[row]):
                    kind[row] = "cache"
        is_view = (kind == "variable") & (shown * 2 < nbytes) & (nbytes - shown >= VIEW_WASTE_BYTES)
        kind[is_view] = "view"
        also = np.full(len(table), "", object)
        for row, names in enumerate(self._other_holders(table.head(SHARED_LOOKUPS), origin)):
            also[row] = names
        cycles = self._cycles(nodes[:SPELLED_PATHS], len(table))
        return table[["device", "nbytes", "allocator", "memory", "address", *_FLAGS]].assign(
            kind=pd.Series(kind, table.index, object),
            path=pd.Series(path, table.index, object),
            variable=pd.Series(self._variables(origin, path), table.index, object),
            is_cut=is_cut,
            model=pd.Series(model, table.index, object),
            cycle=pd.Series(cycles[:, 0], table.index, object),
            cycle_package=pd.Series(cycles[:, 1], table.index, object),
            also_held_by=pd.Series(also, table.index, object),
            view_bytes=pd.arrays.IntegerArray(shown, ~is_view),
            releasable=np.isin(tier, RELEASABLE) & ~table["owner_unknown"],
        )

    def _cycles(self, nodes: NDArray[np.int64], count: int) -> NDArray[Any]:
        """For each of `count` rows, `spell_cycle` of its garbage. Alike ways to it share one."""
        graph, cycles = self.graph, np.full((count, 2), "", object)
        known: dict[tuple[str, int], tuple[str, str]] = {}
        for row in np.flatnonzero(graph.tier[nodes] == Tier.GARBAGE).tolist():
            origin = int(graph.origin[nodes[row]])
            key = paths.root_label(graph, origin), int(graph.depth[nodes[row]])
            if key not in known and len(known) < SPELLED_CYCLES:
                known[key] = paths.spell_cycle(graph, origin)
            cycles[row] = known.get(key, "")
        return cycles

    def _variables(self, origin: NDArray[np.int32], path: NDArray[Any]) -> NDArray[Any]:
        """The variable of the user's at which each path starts, or "" if it starts elsewhere."""
        starts, start_of = np.unique(origin, return_inverse=True)
        found = [self.graph.root_at(start) for start in starts.tolist()]
        labels = [root.label if root and root.tier == Tier.VARIABLE else "" for root in found]
        variables = np.array(labels, object)[start_of]
        for at, root in enumerate(found):
            frame = root and root.value
            if type(frame) is FrameType and is_user_file(frame.f_code.co_filename):
                for row in np.flatnonzero(start_of == at):
                    local = _LOCAL.search(path[row])
                    variables[row] = local[0] if local else ""
        return variables

    def _other_holders(self, table: pd.DataFrame, origin: NDArray[np.int32]) -> Iterator[str]:
        """Deleting one name frees nothing while another is left."""
        graph, handles = self.graph, self.buffers
        near = np.isin(handles.handle_buffer, table.index)
        nodes, buffers = handles.handle_node[near], handles.handle_buffer[near]
        budget = 3 * graph.size
        for buffer, node, start in zip(table.index, table["node"], origin, strict=False):
            reached, found = graph.leading_to(nodes[buffers == buffer])
            first = paths.root_label(graph, start)
            stale = graph.tier[node] == Tier.TRACEBACK  # its other frames are no news
            names = [
                root.label.partition(", ")[0]
                for root in found
                if root.named
                and root.label != first
                and not (stale and root.tier == Tier.TRACEBACK)
            ]
            yield listed(names)
            if (budget := budget - len(reached)) < 0:
                return


def _unexplained(table: pd.DataFrame, pools: list[Row]) -> Iterator[pd.DataFrame]:
    """What a library counts as in use beyond the buffers found, so that the list adds up."""
    counted: dict[tuple[str, str, str], int] = {}
    for pool in pools:
        space = (pool["device"], pool["allocator"], pool["memory"])
        counted[space] = counted.get(space, 0) + pool.pop("requested_bytes", pool["used_bytes"])
    if not counted:
        return
    on_gpus = table[table["device"] != "host"]
    found = on_gpus.groupby(["device", "allocator", "memory"])["nbytes"].sum()
    for space, nbytes in counted.items():
        if (missing := nbytes - int(found.get(space, 0))) > 0:
            row = dict(zip(("device", "allocator", "memory"), space, strict=True))
            row |= {"kind": "unknown", "path": _NOT_FOUND, **dict.fromkeys(_TEXTS, "")}
            counts = {"nbytes": missing, "address": 0, "view_bytes": None}
            flags = dict.fromkeys([*_FLAGS, "releasable", "is_cut"], False) | {"pooled": True}
            yield pd.DataFrame([row | counts | flags]).astype(table.dtypes)
