"""Checks an object before it is pickled, which runs a library's code on memory that may be gone.

Pillow's images hide their buffers, so their calls are not recorded. Compiled code that copies
borrowed memory as it is pickled, and shows no buffer, cannot be checked: such an object must be
deleted before its memory.
"""

import gc
import io
import pickle
from collections import deque
from contextlib import suppress
from typing import Any

import numpy as np

from gpudebug.capture.calls.borrowed import host_bytes, is_borrowed, refuse_if_vast
from gpudebug.capture.calls.literals import SIMPLE_TYPES, NotCode, describe
from gpudebug.capture.calls.memory import holds_only_bytes
from gpudebug.capture.calls.names import is_installed
from gpudebug.store.calls.digests import is_function_or_class

_CONTAINERS = (tuple, list, dict, set, frozenset)


def check_safe_to_pickle(item: Any) -> None:
    """Raises Unreadable or NotCode.

    An object may copy its buffer, as Arrow's do, or what it holds, as a `KDTree` does.
    """
    kind = type(item)
    if kind in _CONTAINERS or is_function_or_class(kind) or _check_buffer(item):
        return
    if hasattr(kind, "__array_interface__"):  # a Pillow image has pixels that only it can reach
        raise NotCode(describe(item))
    for part in gc.get_referents(item):
        for held in list(part.values()) if type(part) is dict else (part,):
            if issubclass(type(held), np.ndarray):
                _check_buffer(held)
            elif _hides_memory(type(held)):
                # One that refuses is a cache that its owner leaves out, or fails the owner too.
                with suppress(TypeError, pickle.PicklingError):
                    _BufferChecker(io.BytesIO()).dump(held)


def _check_buffer(value: Any) -> bool:
    """Whether the value has bytes of its own. Raises if they cannot be read."""
    if issubclass(type(value), np.ndarray | np.generic):
        array = np.asarray(value)
    else:
        try:
            array = np.asarray(memoryview(value))
        except (TypeError, ValueError, BufferError):
            return False
    refuse_if_vast(array)
    if holds_only_bytes(array.dtype) and is_borrowed(array):
        deque(host_bytes(array), 0)
    return True


def _hides_memory(kind: type) -> bool:
    """Whether this is a compiled class that reports more than its own size."""
    if kind in SIMPLE_TYPES or kind.__dictoffset__ or issubclass(kind, type):
        return False
    return kind.__sizeof__ is not object.__sizeof__ and is_installed(kind)


class _BufferChecker(pickle.Pickler):
    """Finds the buffers in a compiled object, and checks them without pickling them."""

    def persistent_id(self, value: Any) -> int | None:
        return 0 if _check_buffer(value) else None
