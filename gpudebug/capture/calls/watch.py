"""Notices writes by untraced code, by hashing host memory on either side of that code."""

import pickle
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from xxhash import xxh3_64

from gpudebug.capture.calls import _taps
from gpudebug.capture.calls.arrays import WRITTEN_UNSEEN, Arrays, StorageState
from gpudebug.capture.calls.borrowed import Unreadable, buffer_bytes
from gpudebug.capture.calls.memory import Extent, holds_only_bytes, place_of
from gpudebug.capture.calls.objects import Objects
from gpudebug.capture.calls.randomness import GENERATORS, restoring_call, state_of
from gpudebug.capture.calls.writer import Writer

# Hashing has a budget, so that a loop which alternates between untraced code and a huge array does
# not hash the array on every pass.
FREE_BYTES = 4 << 30
BYTES_PER_NS = 4
ALWAYS_HASHED_BYTES = 256 << 10


class Watch:
    """Hashes buffers before untraced code runs, and saves a snapshot of those that changed."""

    def __init__(
        self, writer: Writer, arrays: Arrays, objects: Objects, on_skip: Callable[[], None]
    ) -> None:
        self._writer = writer
        self._arrays = arrays
        self._objects = objects
        self._on_skip = on_skip
        self._started_ns = time.monotonic_ns()
        self._hashed_bytes = 0
        # Fingerprints of older arrays that untraced code got before any traced call used them.
        self.lent: dict[int, object] = {}

    def take_fingerprints(self, keys: list[int]) -> None:
        for key in keys:
            for member in _taps.members(key, 1):
                if (state := _taps.get_state(key)) is None:
                    _taps.set_state(key, state := StorageState(), False)
                state.fingerprint = self._fingerprint(member, state)

    def check(self, key: int) -> None:
        state = _taps.get_state(key)
        for member in _taps.members(key, 1) if state and state.fingerprint else ():
            if (fingerprint := self._fingerprint(member, state)) in (None, state.fingerprint):
                return
            state.fingerprint = fingerprint
            if isinstance(member, GENERATORS):
                current = state_of(member)
                described = map(self._objects.argument, (member, current), ("", ""), ("", ""))
                self._writer.step(restoring_call(member, *described))
            else:
                self._overwrite(key, state)

    def lend(self, arguments: list[Any]) -> None:
        for array in arguments:
            is_old = isinstance(array, np.ndarray) and not _taps.was_born(array)
            if is_old and id(array) not in self.lent and not _taps.find(array):
                self.lent[id(array)] = self._of_array(array)

    def changed_on_loan(self, array: Any) -> bool:
        before = self.lent.pop(id(array), None)
        return before is not None and self._of_array(array) not in (None, before)

    def allow_everything(self) -> None:
        self._hashed_bytes = -(1 << 62)

    def _of_array(self, array: Any) -> object:
        return self._hash(array, place_of(array).span) if isinstance(array, np.ndarray) else None

    def _fingerprint(self, member: Any, state: StorageState) -> object:
        if isinstance(member, GENERATORS):
            return pickle.dumps(state_of(member))
        array = member.base if isinstance(member, np.void) else member
        return self._hash(array, state.saved or place_of(array).buffer)

    def _hash(self, array: Any, extent: Extent) -> object:
        if extent.nbytes > ALWAYS_HASHED_BYTES:
            allowed = FREE_BYTES + (time.monotonic_ns() - self._started_ns) * BYTES_PER_NS
            if self._hashed_bytes > allowed:
                self._on_skip()
                return None
            self._hashed_bytes += extent.nbytes
        digest = xxh3_64()
        try:
            for chunk in buffer_bytes(array, extent):
                digest.update(chunk)
        except Unreadable:
            return None
        return extent.nbytes, digest.intdigest()

    def _overwrite(self, key: int, state: StorageState) -> None:
        """Saves a changed buffer through as few of its arrays as cover all that is in use."""
        members = [
            m for m in _taps.members(key) if isinstance(m, np.ndarray) and holds_only_bytes(m.dtype)
        ]
        covered: list[Extent] = []
        for array in sorted(
            members, key=lambda array: (not array.flags.forc, -array.nbytes, array.base is not None)
        ):
            place = place_of(array)
            if not any(extent.holds(place.span) for extent in covered[:8]):
                self._arrays.overwrite(array, WRITTEN_UNSEEN)
                covered += [place.span] if array.flags.forc else []
                whole = state.saved or place.buffer
                state.has_stale_parts = not any(extent.holds(whole) for extent in covered[:8])
