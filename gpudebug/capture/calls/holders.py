"""Looks inside objects that hold arrays: sparse matrices, estimators, masks, object arrays."""

import collections
import functools
import gc
import sys
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64

from gpudebug.capture.calls import _taps
from gpudebug.capture.calls.borrowed import host_bytes
from gpudebug.capture.calls.callees import kind_of_type
from gpudebug.capture.calls.codes import Kind
from gpudebug.capture.calls.device import Cuda
from gpudebug.capture.calls.literals import SIMPLE_TYPES, NotCode, describe
from gpudebug.capture.calls.memory import holds_only_bytes, is_device_array
from gpudebug.capture.calls.names import is_importable_in_replay
from gpudebug.capture.calls.vetting import check_safe_to_pickle
from gpudebug.store.calls.digests import checksum_of, is_function_or_class

# Looking inside objects is slow, so it gets a second of CPU time and then a quarter of the cell's.
FREE_NS = 10**9
SHARE_OF_TIME = 0.25
MOST_OBJECTS = 50_000
MOST_ITEMS = 2_000_000  # in an array of objects or strings
MOST_HIDDEN_BYTES = 64 << 20
TOO_LARGE = "an object that is too large to look through"

_CONTAINERS = (tuple, list, dict, set, frozenset, collections.deque, SimpleNamespace)
_RAW_MEMORY = ("__cuda_array_interface__", "__array_interface__")  # only its library can read it
_ARRAY_PROTOCOLS = ("__array__", *_RAW_MEMORY)
_BOUND_CODE = (functools.partial, MethodType)


@dataclass
class Holdings:
    """What an object refers to."""

    arrays: list[Any] = field(default_factory=list)
    scalars: list[Any] = field(default_factory=list)
    has_other_arrays: bool = False  # of another library, such as Arrow or PyTorch
    hidden_bytes: int = 0  # in compiled objects, such as Arrow's columns
    obstacle: str = ""  # something in it that no replay can have

    @property
    def has_numbers(self) -> bool:
        return bool(self.scalars or self.arrays or self.has_other_arrays)

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays)


class Contents(NamedTuple):
    """A fingerprint of an object, with one of its own for each array or traced object inside."""

    rest: int
    parts: tuple[object, ...]


class Holders:
    """Finds the arrays in objects and takes fingerprints of them, within a share of the time."""

    def __init__(self, cuda: Cuda) -> None:
        self._cuda = cuda
        self._kinds: dict[type, Kind] = {}
        self._started_ns = time.monotonic_ns()
        self._ns_left: float = FREE_NS
        self._is_timing = False

    def kind(self, value: Any) -> Kind:
        if type(value) not in self._kinds:
            self._kinds[type(value)] = kind_of_type(type(value))
        return self._kinds[type(value)]

    def has_time(self) -> bool:
        return self._ns_left + (time.monotonic_ns() - self._started_ns) * SHARE_OF_TIME > 0

    def allow_everything(self) -> None:
        self._ns_left = float("inf")

    @contextmanager
    def timed(self) -> Iterator[None]:
        was_timing, self._is_timing, start = self._is_timing, True, time.thread_time_ns()
        try:
            yield
        finally:
            self._is_timing = was_timing
            if not was_timing:
                self._ns_left -= time.thread_time_ns() - start

    def holdings(
        self, value: Any, skipped: Collection[int] = (), most: int = MOST_OBJECTS
    ) -> Holdings:
        """Follows references, asking objects only for their size. `skipped` are ids to stop at."""
        found, waiting, seen = Holdings(), [value], {}
        while waiting:
            item = waiting.pop()
            if id(item) in seen or id(item) in skipped:
                continue
            seen[id(item)] = item
            if len(seen) > most:
                found.obstacle = TOO_LARGE
                break
            waiting += [x for x in self._referents(item, found) if type(x) not in SIMPLE_TYPES]
        return found

    def _referents(self, item: Any, found: Holdings) -> list[Any]:
        kind = type(item)
        if issubclass(kind, np.generic | np.dtype | ModuleType):
            found.scalars += [item] if issubclass(kind, np.generic) else []
            return []
        is_code = is_function_or_class(kind)
        if not is_importable_in_replay(item if is_code else kind):
            found.obstacle = found.obstacle or describe(item)
        if issubclass(kind, np.ndarray) or (
            self.kind(item) is Kind.LIBRARY and is_device_array(item)
        ):
            found.arrays.append(item)
            if not holds_only_bytes(item.dtype) and item.size > MOST_ITEMS:
                found.obstacle = TOO_LARGE
            elif item.dtype.kind == "O":
                return list(np.asarray(item).flat)
            return []
        if self.kind(item) in (Kind.INSTALLED, Kind.FOREIGN) and not found.has_other_arrays:
            found.has_other_arrays = _is_array_type(kind)
        if self.kind(item) is Kind.INSTALLED and not is_code:
            self._note_hidden_memory(item, found)
        is_open = self.kind(item) in (Kind.USER, Kind.LIBRARY, Kind.INSTALLED)
        if not is_code and (is_open or issubclass(kind, _CONTAINERS + _BOUND_CODE)):
            return gc.get_referents(item)
        return []

    def _note_hidden_memory(self, item: Any, found: Holdings) -> None:
        """Only pickling shows what a compiled object holds, and that makes a copy of it all."""
        if any(hasattr(type(item), name) for name in _RAW_MEMORY):
            found.obstacle = found.obstacle or describe(item)
        elif not type(item).__dictoffset__:
            found.hidden_bytes += sys.getsizeof(item, 0)
            if found.hidden_bytes > MOST_HIDDEN_BYTES:
                found.obstacle = TOO_LARGE

    def contents(self, value: Any) -> tuple[Contents | None, list[Any]]:
        """The fingerprint, if it can be had, and the objects that its `parts` are of."""
        with self.timed():
            try:
                return self._contents(value, ())
            except Exception:  # whatever a library raises to refuse being pickled
                return None, []

    def _contents(self, value: Any, outer: tuple[int, ...]) -> tuple[Contents, list[Any]]:
        inner: list[Any] = []
        parts: list[object] = []

        def look(item: Any) -> Any:
            if is_device_array(item):
                return item.shape
            if type(item) is np.ndarray and holds_only_bytes(item.dtype):
                digest = xxh3_64()
                collections.deque(map(digest.update, host_bytes(item)), 0)
                inner.append(item)
                parts.append(digest.intdigest())
                return item.shape, item.dtype.str
            if item is value or isinstance(item, np.generic) or not _taps.find(item):
                return _vetted(item)
            if id(item) not in outer:
                inner.append(item)
                parts.append(self._contents(item, (*outer, id(value)))[0])
            return None

        return Contents(checksum_of(value, look), tuple(parts)), inner

    def checksum(self, value: Any) -> int | None:
        """What `checksum_of` will give in a replay, or None if the object cannot be compared."""

        def look(item: Any) -> Any:
            return self._cuda.to_host(item) if is_device_array(item) else _vetted(item)

        try:
            return checksum_of(value, look)
        except Exception:
            return None


def _is_array_type(kind: type) -> bool:
    """Without `hasattr`, which can run the code of a metaclass."""
    return any(name in vars(base) for base in kind.__mro__ for name in _ARRAY_PROTOCOLS)


def _vetted(item: Any) -> Any:
    """Refuses what would run the user's code, or read memory that is gone, if taken apart."""
    if not (is_function_or_class(type(item)) or is_importable_in_replay(type(item))):
        raise NotCode(describe(item))
    if isinstance(item, np.ndarray) and not holds_only_bytes(item.dtype) and item.size > MOST_ITEMS:
        raise NotCode(TOO_LARGE)
    check_safe_to_pickle(item)
    return item
