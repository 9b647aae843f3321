"""The passes over every object. `gpudebug.heap.graph` is their only caller."""

from collections.abc import Callable
from types import FrameType
from typing import Any

import numpy as np
from numpy.typing import NDArray

_Ids = NDArray[np.int32]

def snapshot(
    get_objects: Callable[[], list[Any]], known: list[Any], leaf_types: tuple[type, ...], /
) -> tuple[list[Any], list[type], tuple[bytes, bytes, bytes, bytes, bytes], bytes]:
    """Objects; their types; int32 columns; and six int64 per NumPy array.

    The columns: the node of each of `known`; by node, its type's id and whether something that is
    no object refers to it; by edge, its source and target. Objects that the collector does not
    support are nodes only if they are of `leaf_types`.
    """

def link_edges(sources: _Ids, first: _Ids, next: _Ids, /) -> None:
    """Chains each node's edges in order. `first` must be all -1."""

def spread(arrays: tuple[_Ids, ...], length: int, /) -> int:
    """Breadth first from `queue[:length]` into nodes whose parent is -1; returns the new length.

    The arrays are first, next and targets; parent, depth and origin; and the queue.
    """

def frame_variable(frame: FrameType, name: str, /) -> Any:
    """A local variable's value, or None."""

def attributes(instance: object, /) -> dict[Any, Any]:
    """The instance's own `__dict__`, whatever its class does about attribute access."""
