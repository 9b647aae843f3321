"""Spells the way from a root to an object, such as `model.cache['k'][3]`."""

import functools
import gc
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import compress, count
from types import (
    AsyncGeneratorType,
    CoroutineType,
    FrameType,
    FunctionType,
    GeneratorType,
    MemberDescriptorType,
)
from typing import Any, NamedTuple

import numpy as np

from gpudebug import libraries
from gpudebug.heap import inert
from gpudebug.heap.authors import USER, author
from gpudebug.heap.graph import Graph
from gpudebug.heap.handle import Part

MAX_STEPS = 40  # of a longer path, only the root and the end are spelled
_END_STEPS = 4
_MAX_REACH = 8  # how many references one named step, such as df['a'], may span
_FRAME_OF = {GeneratorType: "gi_frame", CoroutineType: "cr_frame", AsyncGeneratorType: "ag_frame"}
_LRU_CACHE = type(functools.lru_cache(abs))

Steps = Iterator[tuple[Any, str]]


class Path(NamedTuple):
    """The way to an object."""

    text: str
    internals: str  # the rest of the way, through what a library keeps to itself
    origin: int  # the node at which it starts
    model: str  # the path of the model or optimizer that the object is a part of, if it is one


def spell(graph: Graph, nodes: list[int]) -> list[Path]:
    routes = _Routes(graph, nodes)
    return [routes.path(node) for node in nodes]


def spell_cycle(graph: Graph, origin: int) -> tuple[str, str]:
    """The way from an unreachable object back to itself, and the package whose cycle that is."""
    objects = [graph.objects[node] for node in graph.cycle_through(origin)]
    if not objects:
        return "", ""
    label, authors = root_label(graph, origin), list(map(author, objects))
    packages = [name for name in authors if name and name not in sys.stdlib_module_names]
    if len(objects) > MAX_STEPS:
        label, objects = f"{label}…", objects[-_END_STEPS:]
    text = "".join(_Speller(set(map(id, objects))).extend(label, objects))
    return text, packages[0] if packages and USER not in packages else ""


def root_label(graph: Graph, origin: int) -> str:
    if root := graph.root_at(origin):
        return root.label
    value = graph.objects[origin]
    if type(value) is FrameType:
        return f"finished {value.f_code.co_name}()"
    name = f" {value.__code__.co_name}" if type(value) is FunctionType else ""
    return f"<{inert.type_name(value)}{name}>"


def _chain(graph: Graph, node: int) -> tuple[str, list[int]]:
    """How the path begins, and its nodes: the first is the one that this beginning names."""
    origin, depth = int(graph.origin[node]), int(graph.depth[node])
    label, root = root_label(graph, origin), graph.root_at(origin)
    if root and root.opaque:
        return label, []
    length = depth + (root is None)
    if length > MAX_STEPS:
        label, length = f"{label}…", _END_STEPS
    chain = [node]
    while len(chain) < length:
        chain.append(int(graph.parent[chain[-1]]))
    return label, chain[::-1]


class _Routes:
    """Takes the shortest way to each object, but goes through the owner of a library's `Part`."""

    def __init__(self, graph: Graph, nodes: list[int]) -> None:
        self._graph = graph
        self._parts = {n: p for each in libraries.adapters() for n, p in each.parts(graph).items()}
        self._chains: dict[int, tuple[str, list[int]]] = {}
        self._paths: dict[int, Path] = {}
        self._unfinished: set[int] = set()  # an owner may be reached through its own part
        pending = list(nodes)
        for node in pending:
            if node not in self._chains:
                _, chain = self._chains[node] = _chain(graph, node)
                for part in filter(None, map(self._parts.get, chain)):
                    pending += _nodes_in(part)
        passed = (node for _, chain in self._chains.values() for node in chain)
        self._speller = _Speller({id(graph.objects[node]) for node in passed})

    def path(self, node: int) -> Path:
        if node not in self._paths:
            self._unfinished.add(node)
            self._paths[node] = self._spelled(node)
            self._unfinished.remove(node)
        return self._paths[node]

    def _spelled(self, node: int) -> Path:
        (start, chain), origin, model = self._chains[node], int(self._graph.origin[node]), ""
        for at in reversed(range(len(chain))):
            part = self._parts.get(chain[at])
            if part and self._unfinished.isdisjoint(_nodes_in(part)):
                steps = (part.owner, *part.steps)
                start = "".join(each if type(each) is str else self._whole(each) for each in steps)
                chain, origin = chain[at:], self.path(part.owner).origin
                model = self._whole(part.owner) if len(chain) == 1 else ""
                break
        text, internals = self._speller.extend(start, [self._graph.objects[n] for n in chain])
        root = self._graph.root_at(origin)
        if root and root.library:  # its internals are all that there is to tell
            return Path(text + internals, "", origin, model)
        return Path(text, internals, origin, model)

    def _whole(self, node: Any) -> str:
        return self.path(node).text + self.path(node).internals


def _nodes_in(part: Part) -> list[int]:
    return [part.owner, *(step for step in part.steps if isinstance(step, int))]


class _Speller:
    """Names the steps along chains of objects, and remembers the steps from each object."""

    def __init__(self, wanted: set[int]) -> None:
        self._wanted = wanted
        self._known: dict[int, dict[int, str]] = {}
        self._module_dicts = {id(names) for names in inert.module_dicts().values()}
        self._frames = inert.loaded("pandas", "DataFrame")
        self._series = inert.loaded("pandas", "Series")
        self._labelled = inert.loaded("xarray", "Dataset", "DataArray")
        self._authors: dict[int, str] = {}

    def extend(self, path: str, objects: list[Any]) -> tuple[str, str]:
        """The path, cut where it enters a library's internals for good; and the rest of it."""
        at, cut = 0, None
        while at < len(objects) - 1:
            steps = self._steps_from(objects[at])
            ahead = range(min(at + _MAX_REACH, len(objects) - 1), at, -1)
            to = next((to for to in ahead if id(objects[to]) in steps), at + 1)
            if type(objects[at]) is FrameType and not path.endswith("()"):
                path += f", {objects[at].f_code.co_name}()"
            step = steps.get(id(objects[to]))
            if cut is not None and self._author(objects[at]) == USER:
                cut = None
            is_private = step is None or (step.startswith("._") and not step.endswith("__"))
            if cut is None and is_private and self._author(objects[at]) not in ("", USER):
                cut = len(path)
            path += f".<{inert.type_name(objects[to])}>" if step is None else step
            at = to
        return (path, "") if cut is None else (path[:cut], path[cut:])

    def _author(self, value: Any) -> str:
        key = id(value if type(value) is FunctionType or type(value) is FrameType else type(value))
        if key not in self._authors:
            self._authors[key] = author(value)
        return self._authors[key]

    def _steps_from(self, value: Any) -> dict[int, str]:
        if id(value) not in self._known:
            steps = self._known[id(value)] = {}
            with suppress(RuntimeError):  # another thread changed it; the step stays unnamed
                for target, step in self._steps(value):
                    if id(target) in self._wanted:
                        steps.setdefault(id(target), step)
        return self._known[id(value)]

    def _steps(self, value: Any) -> Steps:
        """The objects that `value` leads to, each with what to write after it; best names first."""
        kind = type(value)
        if id(value) in self._module_dicts:
            yield from self._attributes(value.items())
        elif kind is FrameType:
            yield from ((item, f": {name}") for name, item in inert.frame_variables(value))
            yield value.f_back, ".f_back"
        elif kind is GeneratorType or kind is CoroutineType or kind is AsyncGeneratorType:
            frame = getattr(value, _FRAME_OF[kind])
            for name, item in inert.frame_variables(frame) if frame else ():
                yield item, f".<local {name}>"
        elif kind is FunctionType:
            yield from _closure(value)
        elif kind is _LRU_CACHE:
            yield from _cached_calls(value)
        elif issubclass(kind, BaseException):
            yield from _error(value)
        elif issubclass(kind, self._frames + self._series):
            yield from _columns(value, issubclass(kind, self._frames), self._wanted)
        elif inert.derives(kind, self._labelled):
            yield from _variables(value)
        yield from self._items(value)
        yield from self._attributes(inert.attributes(value).items())
        for namespace in inert.class_dicts(value):
            for name, member in list(namespace.items()):
                if type(member) is MemberDescriptorType:
                    with suppress(AttributeError, TypeError):  # an empty or a borrowed slot
                        yield member.__get__(value), f".{name}"
        yield kind, ".__class__"

    def _attributes(self, items: Iterable[tuple[Any, Any]]) -> Steps:
        for name, item in list(items):
            if id(item) in self._wanted and type(name) is str:
                yield item, f".{name}" if name.isidentifier() else f".__dict__[{name!r}]"

    def _items(self, value: Any) -> Steps:
        wanted = self._wanted
        if inert.is_a(value, dict):
            for key, item in dict.items(value):
                if id(item) in wanted:
                    yield item, f"[{inert.literal(key)}]"
                if id(key) in wanted:
                    yield key, ".<key>"
        elif inert.is_a(value, (set, frozenset)):
            yield from ((item, ".<member>") for item in gc.get_referents(value))
        elif inert.is_a(value, np.ndarray):
            yield inert.field(np.ndarray, "base", value), ".base"
            if inert.field(np.ndarray, "dtype", value).kind == "O":
                for index, item in np.ndenumerate(np.ndarray.view(value, np.ndarray)):
                    if id(item) in wanted:
                        yield item, f"[{', '.join(map(str, index)) or '()'}]"
        for sequence in (list, tuple, deque):
            if inert.is_a(value, sequence):
                fields = _tuple_fields(value) if sequence is tuple else ()
                items = list(sequence.__iter__(value))
                for at in compress(count(), map(wanted.__contains__, map(id, items))):
                    yield items[at], f".{fields[at]}" if at < len(fields) else f"[{at}]"


def _tuple_fields(value: Any) -> tuple[str, ...]:
    for namespace in inert.class_dicts(value):
        fields = namespace.get("_fields")
        if type(fields) is tuple and all(type(name) is str for name in fields):
            return fields
    return ()


def _closure(function: FunctionType) -> Steps:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not bound yet
            yield cell.cell_contents, f".<closure {name}>"
    yield function.__defaults__, ".__defaults__"
    yield function.__kwdefaults__, ".__kwdefaults__"


def _cached_calls(wrapper: Any) -> Steps:
    """A bounded cache shows the collector each key, then its result; an unbounded one, a dict."""
    referents = gc.get_referents(wrapper)
    caches = [item for item in referents if type(item) is dict and item is not vars(wrapper)]
    if not caches:
        return
    calls = list(caches[-1].items())
    if wrapper.cache_info().maxsize is not None:
        following = dict(zip(map(id, referents), referents[1:], strict=False))
        calls = [(key, following.get(id(key))) for key, _ in calls]
    for key, result in calls:
        arguments = inert.literal(key)
        arguments = arguments[1:-1].rstrip(",") if arguments.startswith("(") else arguments
        yield result, f".<lru_cache of ({arguments})>"
        yield key, ".<lru_cache key>"


def _error(error: BaseException) -> Steps:
    for name in ("args", "__traceback__", "__cause__", "__context__"):
        yield inert.field(BaseException, name, error), f".{name}"


def _variables(labelled: Any) -> Steps:
    """Those of an xarray Dataset, and the coordinates of a DataArray."""
    own = {}
    for namespace in inert.class_dicts(labelled):
        for name in {"_variables", "_coords", "_indexes"} & namespace.keys():
            with suppress(AttributeError):
                if type(namespace[name]) is MemberDescriptorType:
                    own[name] = namespace[name].__get__(labelled)
    for variables in own.values():
        for key, variable in dict.items(variables) if inert.is_a(variables, dict) else ():
            yield variable, f"[{inert.literal(key)}]"


def _columns(table: Any, is_frame: bool, wanted: set[int]) -> Steps:
    manager = inert.attributes(table).get("_mgr")
    if manager is None:
        return
    yield manager.axes[-1], ".index"
    yield manager.axes[0], ".columns"
    for block in manager.blocks:
        step, places = "", block.mgr_locs.as_array
        if type(block.values) is np.ndarray and block.values.dtype.kind == "O":
            for place, items in zip(places, np.atleast_2d(block.values), strict=False):
                column = f"[{inert.literal(manager.axes[0][place])}]" if is_frame else ""
                for row, item in enumerate(items):
                    if id(item) in wanted:
                        yield item, f"{column}.iloc[{row}]"
        if is_frame:
            labels = [inert.literal(manager.axes[0][place]) for place in places[:3]]
            listed = ", ".join([*labels, "…"] if len(places) > 3 else labels)
            step = f"[{listed}]" if len(places) == 1 else f"[[{listed}]]"
        yield block.values, step
