"""Gives arrays their ids, and saves the bytes of those that no traced call made."""

import functools
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gpudebug.capture.calls import _taps
from gpudebug.capture.calls.borrowed import (
    Unreadable,
    buffer_bytes,
    host_bytes,
    is_borrowed,
    is_borrowed_on_device,
)
from gpudebug.capture.calls.device import Cuda
from gpudebug.capture.calls.literals import NotCode, as_not_code, dtype_spec, scalar_bytes
from gpudebug.capture.calls.memory import (
    CHUNK_BYTES,
    Extent,
    Place,
    holds_only_bytes,
    is_array,
    is_writeable,
    place_of,
)
from gpudebug.capture.calls.names import package_of, type_name
from gpudebug.capture.calls.writer import Writer
from gpudebug.store.calls import (
    ArrayView,
    Fill,
    Layout,
    Load,
    Object,
    Origin,
    Overwrite,
    Saved,
    Value,
)

MADE_UNSEEN = "made by untraced code"
WRITTEN_UNSEEN = "written by untraced code"
SMALL_BUFFER_BYTES = 64 << 10
LARGEST_MAPPED_FILE_BYTES = 64 << 20


@dataclass(slots=True)
class StorageState:
    """What is known about one buffer, which several arrays may share."""

    saved: Extent | None = None  # the part that was saved, if not all of it was
    fingerprint: Any = None
    suspects: dict[Origin, None] = field(default_factory=dict)  # untraced calls that were given it
    has_masks: bool = False
    has_stale_parts: bool = False  # untraced code wrote to bytes outside every traced array
    loaded_version: int = -1


def state_of_storage(key: int) -> StorageState:
    state: StorageState | None = _taps.get_state(key)
    if state is None:
        _taps.set_state(key, state := StorageState(), False)
    return state


class Arrays:
    """Enters arrays in the call log, with the bytes that a replay needs to rebuild them."""

    def __init__(self, writer: Writer, cuda: Cuda) -> None:
        self._writer = writer
        self._cuda = cuda
        self._references: dict[object, Value] = {}
        self._birth_watched: set[type] = set()
        self.met_object_arrays = False
        self.reasons: dict[Origin, str] = {}  # why a replay leaves out a call that was logged
        # The latest call that gave an iterator, whose steps make arrays outside of any call.
        self.lazy_origins: tuple[Origin, ...] = ()

    def watch_births(self) -> None:
        for array_type in (np.ndarray, getattr(sys.modules.get("cupy"), "ndarray", None)):
            if array_type:
                _taps.watch_births(array_type)
                self._birth_watched.add(array_type)

    def layout(self, array: Any) -> Layout:
        described = dtype_spec(array.dtype), array.dtype.name, array.shape, array.strides
        if isinstance(array, np.ndarray | np.generic):
            return Layout(*described, "host", is_writeable(array))
        self._cuda.devices.add(array.data.device_id)
        return Layout(*described, f"cuda:{array.data.device_id}")

    def follow(self, thing: Any, made_by: int = -1, watched: bool = False) -> int:
        """Starts to track an array, scalar or other object, and returns its new id."""
        kind = np.ndarray if type(thing) is np.memmap else type(thing)
        if kind not in self._references:
            self._references[kind] = self._writer.reference(type_name(kind))
        key, layout, scalar, place = id(thing), None, None, None
        if is_array(thing):
            layout, place = self._layout_reference(thing), place_of(thing)
            key, watched = place.key, isinstance(thing, np.ndarray)
            self.met_object_arrays |= thing.dtype.hasobject
        elif isinstance(thing, np.void):
            key = id(thing) if thing.base is None else place_of(thing.base).key
        elif isinstance(thing, np.generic):
            key, layout, scalar = 0, self._layout_reference(thing), scalar_bytes(thing)
        if place and (state := _taps.get_state(key)) and state.saved:
            self._extend(place, state)
        object_id, storage, _, _ = _taps.track(thing, key, watched)
        if isinstance(thing, np.ma.MaskedArray):
            state_of_storage(key).has_masks = True
            _taps.mark_used(thing)
        self._writer.write(
            Object(object_id, self._references[kind], layout, storage, made_by, scalar)
        )
        return object_id

    def _layout_reference(self, array: Any) -> Value:
        where = (
            is_writeable(array)
            if isinstance(array, np.ndarray | np.generic)
            else (array.data.device_id,)
        )
        key = array.dtype, array.dtype.type, array.shape, array.strides, where
        if key not in self._references:
            self._references[key] = self._writer.reference(self.layout(array))
        return self._references[key]

    def is_new(self, array: Any) -> bool:
        """Whether the array's memory was allocated during the cell."""
        owner = place_of(array).owner
        is_watched = isinstance(owner, tuple(self._birth_watched))
        return _taps.was_born(owner) or not is_watched

    def provenance(self, array: Any) -> tuple[str, tuple[Origin, ...]]:
        """Why new memory must be saved, and the call that allocated it, if that is known."""
        if (index := _taps.origin_of(place_of(array).owner)) < 0:
            return MADE_UNSEEN, self.lazy_origins
        origin = self._writer.untraced_calls[index]
        return self.reasons.get(origin, MADE_UNSEEN), (origin,)

    def bring_in(self, array: Any, name: str, snapshot: str | None) -> int:
        """Logs an array that no traced call made, and returns its id.

        `snapshot` says why its bytes must be saved, and is None if nothing is known about where it
        came from.
        """
        if type(array) is np.memmap and array.nbytes > LARGEST_MAPPED_FILE_BYTES:
            raise NotCode("a mapped file")
        dtype_spec(array.dtype)
        with as_not_code():  # no replay can rebuild a view that reaches outside its buffer
            (is_borrowed if isinstance(array, np.ndarray) else is_borrowed_on_device)(array)
        place = place_of(array)
        if (anchor := self._anchor(place.key)) is not None:
            return self._view(array, place, anchor, name)
        origins: tuple[Origin, ...] = ()
        if snapshot is None:
            snapshot, origins = self.provenance(array) if self.is_new(array) else ("", ())
        buffer = place.buffer
        is_mostly_used = buffer.nbytes <= max(SMALL_BUFFER_BYTES, 2 * place.span.nbytes)
        part = buffer if is_mostly_used else place.span
        data = self._save(array, part)
        object_id = self.follow(array)
        start, offset = part.low - buffer.low, place.first - buffer.low
        with self._writer.ahead_of(
            None if isinstance(array, np.ndarray) else self._cuda.capture_call
        ):
            self._writer.step(
                Load(object_id, data, buffer.nbytes, start, offset, name, snapshot, origins)
            )
        version = -1 if snapshot == WRITTEN_UNSEEN else (_taps.find(array) or (0, 0, 0))[2]
        state = StorageState(None if is_mostly_used else part, loaded_version=version)
        _taps.set_state(place.key, state, not is_mostly_used)
        return object_id

    def _anchor(self, key: int) -> Any:
        """Any one traced array in this buffer. Only a few are looked at: there may be millions."""
        return next(filter(is_array, _taps.members(key, 8)), None)

    def _view(self, array: Any, place: Place, anchor: Any, name: str) -> int:
        entry = _taps.refresh(anchor)
        assert entry
        object_id = self.follow(array)
        self._writer.step(
            ArrayView(object_id, entry[0], place.first - place_of(anchor).first, name)
        )
        if (state := _taps.get_state(place.key)) and state.has_stale_parts:
            self.overwrite(array, WRITTEN_UNSEEN)
        return object_id

    def _extend(self, place: Place, state: StorageState) -> None:
        """Saves what a new view shows of a buffer that was saved only in part."""
        saved, anchor = state.saved, self._anchor(place.key)
        entry = _taps.find(anchor)
        if not saved or not entry or not place.span.nbytes or saved.holds(place.span):
            return
        _taps.refresh(anchor)
        for gap in (Extent(place.span.low, saved.low), Extent(saved.high, place.span.high)):
            if gap.nbytes > 0:
                delta = gap.low - place_of(anchor).first
                self._writer.step(Fill(entry[0], delta, self._save(anchor, gap)))
        state.saved = Extent(min(saved.low, place.span.low), max(saved.high, place.span.high))
        was_unchanged = entry[2] == state.loaded_version
        _taps.mark_written(anchor)  # so that its fingerprint is taken again
        if was_unchanged:
            state.loaded_version = (_taps.find(anchor) or entry)[2]

    def _save(self, array: Any, part: Extent) -> Saved:
        on_host = isinstance(array, np.ndarray)
        chunks = buffer_bytes(array, part) if on_host else self._cuda.read(array, part)
        if not on_host and self._cuda.capture_call is not None:  # nothing runs until its launch
            saved = self._writer.reserve(part.nbytes)
            self._cuda.after_capture.append(functools.partial(self._writer.fill, saved, chunks))
            return saved
        with as_not_code():
            return self._writer.save(part.nbytes, chunks)

    def contents(self, array: Any) -> Saved:
        """Saves the array's bytes in C order. May raise Unreadable."""
        return self._writer.save(array.nbytes, self.bytes_of(array))

    def bytes_of(self, array: Any) -> Iterator[memoryview]:
        """The array's bytes in C order, in chunks of whole items."""
        if isinstance(array, np.ndarray | np.generic):
            yield from host_bytes(np.asarray(array))
        elif array.flags.c_contiguous and CHUNK_BYTES % array.itemsize == 0:
            yield from self._cuda.read(array, place_of(array).span)
        else:
            yield from host_bytes(self._cuda.to_host(array))

    def overwrite(self, array: Any, snapshot: str) -> None:
        if entry := _taps.find(array):
            with suppress(Unreadable):
                data, dtype = self.contents(array), dtype_spec(array.dtype)
                self._writer.step(Overwrite(entry[0], data, dtype, array.shape, snapshot))
            _taps.mark_written(array)


def is_plain_array(value: Any) -> bool:
    """Whether the array can be rebuilt from its type, layout and bytes alone."""
    if not is_array(value) or not holds_only_bytes(value.dtype):
        return False
    return package_of(type(value)) in ("numpy", "cupy") and type(value).__name__ in _PLAIN_TYPES


_PLAIN_TYPES = ("ndarray", "matrix", "recarray", "chararray", "memmap")
