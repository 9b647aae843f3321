"""Notices writes, by hashing host memory on either side of the code that may make them.

Only verifying a replay can notice the rest: untraced writes to device memory and draws from CuPy's
generator, writes by another thread while the user's code makes no untraced call, and changes to an
object that cannot be pickled.
"""

import itertools
import pickle
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64

from gpudebug.capture.calls import _taps
from gpudebug.capture.calls.arrays import WRITTEN_UNSEEN, Arrays, StorageState, state_of_storage
from gpudebug.capture.calls.borrowed import VAST, Unreadable, buffer_bytes
from gpudebug.capture.calls.codes import Kind
from gpudebug.capture.calls.effects import leaves
from gpudebug.capture.calls.holders import Contents, Holders
from gpudebug.capture.calls.literals import NotCode
from gpudebug.capture.calls.memory import (
    Extent,
    holds_only_bytes,
    is_device_array,
    is_writeable,
    place_of,
)
from gpudebug.capture.calls.objects import Objects
from gpudebug.capture.calls.randomness import GENERATORS, restoring_call, state_of
from gpudebug.capture.calls.writer import Writer
from gpudebug.store.calls import Call, Form, Origin, Ref, Target

# Hashing has a budget, so that a loop which alternates between untraced code and a huge array does
# not hash the array on every pass.
FREE_BYTES = 4 << 30
BYTES_PER_NS = 4
ALWAYS_HASHED_BYTES = 256 << 10
MOST_WATCHED_ARGUMENTS = 1000
MOST_WATCHED_MASKS = 64  # of the arrays in one buffer
MOST_SUSPECTS = 3


class Fingerprint(NamedTuple):
    """Of one storage. None stands for what could not be looked at."""

    data: object  # of a buffer's bytes, or a generator's state
    held: dict[int, Contents | None]  # of masks and other objects, by the id of the one watched


class Watch:
    """Finds out what code changed. If it was untraced code, saves a snapshot of the change."""

    def __init__(
        self,
        writer: Writer,
        arrays: Arrays,
        objects: Objects,
        holders: Holders,
        on_skip: Callable[[], None],
    ) -> None:
        self._writer = writer
        self._arrays = arrays
        self._objects = objects
        self._holders = holders
        self._on_skip = on_skip
        self._started_ns = time.monotonic_ns()
        self._hashed_bytes = 0
        # Fingerprints of older objects that untraced code got before any traced call used them.
        self._lent: dict[int, tuple[object, Origin]] = {}
        self.borrowers: set[Origin] = set()  # the untraced calls that were given arrays

    def take_fingerprints(self, keys: list[int]) -> None:
        for key in keys:
            state_of_storage(key).fingerprint = self._fingerprint(key)[0]

    def check(self, key: int) -> None:
        state = _taps.get_state(key)
        if not state or not state.fingerprint:
            return
        suspects, state.suspects = state.suspects, {}
        if not suspects and (last := _taps.last_origin()) >= 0:
            latest = self._writer.untraced_calls[last]
            suspects = [Origin(latest.op, latest.site, is_suspect=False)]
        self.save_changes(key, state.fingerprint, WRITTEN_UNSEEN, suspects)

    def before_call(self, arguments: Iterable[Any]) -> dict[int, Fingerprint]:
        """Fingerprints by storage. They refer to no argument, so each lives as long as it would."""
        watched = (value for value in _watchable(arguments) if not isinstance(value, np.generic))
        keys = {entry[3] for entry in map(_taps.find, watched) if entry}
        return {key: self._fingerprint(key)[0] for key in keys}

    def changed_by_call(self, before: dict[int, Fingerprint]) -> list[Any]:
        """The traced objects that a traced call has changed, or may have."""
        changed = []
        for key, old in before.items():
            new, inner = self._fingerprint(key)
            if new != old or new.data is None or None in new.held.values():
                changed += _taps.members(key, 1)
            for i, contents in new.held.items():
                earlier = old.held.get(i)
                if contents != earlier:
                    parts = _changed_parts(earlier, contents, inner[i])
                    changed += [x for part in parts for x in _traced_over(part, whole=False)]
        return changed

    def save_changes(
        self, key: int, old: Fingerprint, reason: str, origins: Iterable[Origin]
    ) -> None:
        """Logs what a replay needs to catch up with a storage that untraced code had."""
        new, inner = self._fingerprint(key)
        state = state_of_storage(key)
        state.fingerprint = new if new.data is not None else new._replace(data=old.data)
        with self._writer.blaming(origins):
            if None not in (old.data, new.data) and old.data != new.data:
                self._save_data(key, state, reason)
            for i in old.held.keys() & new.held.keys():
                if self._lacks_change(key, old.held[i], new.held[i], inner[i]):
                    return self._save_objects(key, reason, origins)

    def lend(self, origin: Origin, arguments: Iterable[Any]) -> None:
        """Notes what an untraced call is given."""
        self.borrowers.add(origin)
        for value in _watchable(arguments):
            if self._holders.kind(value) < Kind.LIBRARY:
                continue
            if entry := _taps.find(value):
                suspects = state_of_storage(entry[3]).suspects if entry[3] else {}
                if len(suspects) < MOST_SUSPECTS:
                    suspects[origin] = None
            elif id(value) not in self._lent and not _taps.was_born(value):
                self._lent[id(value)] = self._of_untraced(value), origin

    def note_change_on_loan(self, value: Any) -> bool:
        """Whether untraced code changed an older object. If so, saving it will be a snapshot."""
        before, origin = self._lent.pop(id(value), (None, None))
        if before is None or origin is None or self._of_untraced(value) in (None, before):
            return False
        self._objects.snapshot_reasons[id(value)] = WRITTEN_UNSEEN, (origin,)
        return True

    def allow_everything(self) -> None:
        self._hashed_bytes = -(1 << 62)
        self._holders.allow_everything()

    def _of_untraced(self, value: Any) -> object:
        if type(value) is np.ndarray and holds_only_bytes(value.dtype):
            return self._hash(value, place_of(value).span)
        with self._holders.timed():
            if not self._holders.has_time() or self._holders.holdings(value).obstacle:
                return None
        return self._holders.contents(value)[0]

    def _fingerprint(self, key: int) -> tuple[Fingerprint, dict[int, list[Any]]]:
        """Also gives the objects inside each of its `held`."""
        state = state_of_storage(key)
        members = _taps.members(key, MOST_WATCHED_MASKS if state.has_masks else 1)
        member = members[0] if members else None
        array = member.base if isinstance(member, np.void) else member
        data: object = 0
        subjects = {
            entry[0]: np.ma.getmask(masked)
            for masked in members
            if isinstance(masked, np.ma.MaskedArray) and (entry := _taps.find(masked))
        }
        if isinstance(member, GENERATORS):
            data = pickle.dumps(state_of(member))
        elif isinstance(array, np.ndarray) and holds_only_bytes(array.dtype):
            data = self._hash(array, state.saved or place_of(array).buffer)
        elif member is not None:
            subjects[-1] = place_of(array).owner if isinstance(array, np.ndarray) else member
        held: dict[int, Contents | None] = dict.fromkeys(subjects)
        inner: dict[int, list[Any]] = {i: [] for i in subjects}
        for i, subject in subjects.items():
            if self._holders.has_time():
                held[i], inner[i] = self._holders.contents(subject)
            else:
                self._on_skip()
        return Fingerprint(data, held), inner

    def _lacks_change(
        self, key: int, old: Contents | None, new: Contents | None, inner: list[Any]
    ) -> bool:
        """Whether an object changed in more than its traced parts, which are checked apart."""
        if old is None or new is None:  # past the budget, its own calls run untraced as well
            return any(self._holders.kind(x) is Kind.INSTALLED for x in _taps.members(key, 1))
        if old.rest != new.rest or len(old.parts) != len(new.parts):
            return True
        parts = _changed_parts(old, new, inner)
        # A list, since refreshing a part is what saves it.
        return bool([part for part in parts if not any(map(_taps.refresh, _traced_over(part)))])

    def _save_data(self, key: int, state: StorageState, reason: str) -> None:
        for member in _taps.members(key, 1):
            if isinstance(member, GENERATORS):
                current = state_of(member)
                reference, saved = (self._objects.argument(x, "", "") for x in (member, current))
                self._writer.step(restoring_call(member, reference, saved, reason))
            else:
                self._overwrite(key, state, reason)

    def _save_objects(self, key: int, reason: str, origins: Iterable[Origin]) -> None:
        """An array of objects gets its items anew. Anything else is rebuilt at its next use."""
        for member in _taps.members(key):
            if type(member) is np.ndarray and holds_only_bytes(member.dtype):
                continue
            if not (type(member) is np.ndarray and self._refill(member, reason)):
                self._objects.forget(member, reason, tuple(origins))

    def _refill(self, array: Any, reason: str) -> bool:
        if not is_writeable(array) or not (entry := _taps.find(array)):
            return False
        copy = array.copy()
        try:
            items = self._objects.argument(copy, "", reason)
        except NotCode:
            return False
        arguments = Ref(entry[0]), ..., items
        self._writer.step(Call(-1, Target(Form.SETITEM, "setitem"), arguments, writes=entry[:1]))
        _taps.mark_written(array)
        return True

    def _hash(self, array: Any, extent: Extent) -> object:
        if extent.nbytes > ALWAYS_HASHED_BYTES:
            allowed = FREE_BYTES + (time.monotonic_ns() - self._started_ns) * BYTES_PER_NS
            if self._hashed_bytes > allowed:
                self._on_skip()
                return None
        digest = xxh3_64()
        try:
            for chunk in buffer_bytes(array, extent):
                digest.update(chunk)
                self._hashed_bytes += len(chunk) if extent.nbytes > ALWAYS_HASHED_BYTES else 0
        except Unreadable as error:
            if str(error) == VAST:
                self._on_skip()
            return None
        return extent.nbytes, digest.intdigest()

    def _overwrite(self, key: int, state: StorageState, reason: str) -> None:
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
                self._arrays.overwrite(array, reason)
                covered += [place.span] if array.flags.forc else []
                whole = state.saved or place.buffer
                state.has_stale_parts = not any(extent.holds(whole) for extent in covered[:8])


def _watchable(arguments: Iterable[Any]) -> list[Any]:
    """The arguments and the items in them, except those on a GPU."""
    given = itertools.islice(leaves(list(arguments), whole=True), MOST_WATCHED_ARGUMENTS)
    return [value for value in given if not is_device_array(value)]


def _changed_parts(old: Contents | None, new: Contents | None, inner: list[Any]) -> list[Any]:
    if old is None or new is None or len(old.parts) != len(new.parts):
        return inner
    return [part for part, a, b in zip(inner, old.parts, new.parts, strict=True) if a != b]


def _traced_over(part: Any, whole: bool = True) -> list[Any]:
    """The traced object itself, or a traced array that has all of its bytes (or any of them)."""
    if _taps.find(part):
        return [part]
    if not isinstance(part, np.ndarray):
        return []
    place = place_of(part)
    arrays = [x for x in _taps.members(place.key, 8) if isinstance(x, np.ndarray)]
    return [
        x for x in arrays if not whole or (x.flags.forc and place_of(x).span.holds(place.span))
    ][:1]
