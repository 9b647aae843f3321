"""JAX's arrays as the search of the heap takes them, and the lines that made them."""

import linecache
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from gpudebug.cells import cell_name
from gpudebug.heap.graph import Graph
from gpudebug.heap.handle import Handle
from gpudebug.libraries.jax import arrays, devices
from gpudebug.libraries.library import Row
from gpudebug.store.filenames import is_user_file

# Where a shard whose address cannot be asked for is taken to lie. No real memory does.
_NOWHERE = 1 << 61


def jax_handles(graph: Graph) -> Iterator[Handle]:
    if not devices.backends():
        return
    nodes = {id(graph.objects[node]): node for node in graph.nodes_of((arrays.array_type(),))}
    found = [array for array in _live_arrays() if id(array.ref()) in nodes]
    wholes = {id(array.traceback) for array in found if array.is_spread} - {id(None)}
    nowhere = _NOWHERE
    for array in found:
        node, addresses = nodes[id(array.ref())], None
        if arrays.in_main_thread() and arrays.is_main_threads(arrays.frames_of(array.traceback)):
            try:
                addresses = arrays.addresses(array)
            except arrays.Failed:
                continue
        if addresses is None and not array.is_spread and id(array.traceback) in wholes:
            continue  # one shard of an array that is listed itself
        for at, (space, nbytes, key) in enumerate(array.shards):
            address = addresses[at] if addresses else nowhere
            nowhere += nbytes
            yield Handle(node, address, nbytes, nbytes, space, True, True, recorded_as=key)
        yield from _host_copy(node, graph.objects[node])


def _host_copy(node: int, array: Any) -> Iterator[Handle]:
    """An array keeps the copy that printing it or `np.asarray` has made."""
    with suppress(AttributeError):
        if type(copy := array._npy_value) is np.ndarray:
            space, size = ("host", "numpy", "host"), copy.nbytes
            owns = bool(copy.flags.owndata)
            yield Handle(node, copy.ctypes.data, size, size, space, owns, False, ".<host copy>")


def origins() -> Iterator[Row]:
    """JAX keeps the stack of each array, so this needs no recording."""
    places: dict[Any, Row] = {}
    for array in _live_arrays():
        if array.traceback not in places:
            places[array.traceback] = _place(array.traceback)
        if place := places[array.traceback]:
            yield from ({"address": key, "nbytes": size, **place} for _, size, key in array.shards)


def _live_arrays() -> list[arrays.Array]:
    return list(filter(None, map(arrays.describe, arrays.live_refs())))


def _place(traceback: Any) -> Row:
    """The user's innermost line, and the public function that it called."""
    called = ""
    for frame in traceback.frames if traceback is not None else ():
        if is_user_file(path := frame.file_name):
            return {
                "filename": cell_name(path) or path,
                "lineno": frame.line_num,
                "source": linecache.getline(path, frame.line_num).strip(),
                "call": called if called[:1].isalpha() and "<" not in called else "",
            }
        called = frame.function_name
    return {}
