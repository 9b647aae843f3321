"""Turns one list of live arrays after another into buffers that came and went."""

import os
import re
from collections import Counter, defaultdict
from typing import Any, NamedTuple

from gpudebug.capture._recorder import is_in_numpy_block
from gpudebug.libraries.jax import arrays, devices
from gpudebug.libraries.jax.arrays import Array, Shard

# JAX's functions that place data, where the others compute it.
_PLACING = re.compile(r"device_put|make_array|dlpack")
_HOST_BYTES = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE")
_MOST_ORIGINS = 10_000


class Change(NamedTuple):
    is_new: bool
    shard: Shard
    traceback: Any


class _Origin(NamedTuple):
    is_main_threads: bool
    is_placed: bool


class _Entry:
    """A live array, and which of its shards count as memory of its own."""

    __slots__ = ("addresses", "array", "borrowers", "counted", "origin")

    def __init__(self, array: Array, origin: _Origin) -> None:
        self.array, self.origin = array, origin
        self.counted: set[int] = set()
        self.addresses: list[int] | None = None
        self.borrowers: dict[_Entry, None] = {}  # they are looked at again when this one goes


class Census:
    """Counts each buffer once, as part of the oldest array that has it.

    An array counts from when it is asked for. Whether it shares a buffer shows only once it has
    been computed, so one that probably does is left out until then.
    """

    def __init__(self) -> None:
        # By the id of a weak reference, which is held with it.
        self._known: dict[int, tuple[arrays.Ref, _Entry | None]] = {}
        self._unsettled: dict[_Entry, None] = {}
        self._owners: dict[int, _Entry] = {}  # by address
        self._lenders: defaultdict[_Entry, list[_Entry]] = defaultdict(list)
        self._spread: defaultdict[int, dict[_Entry, None]] = defaultdict(dict)  # by traceback's id
        self._sizes: Counter[tuple[devices.Space, int]] = Counter()  # of the shards that count
        self._origins: dict[Any, _Origin] = {}  # by traceback
        self._changes: list[Change] = []

    def update(self, is_due: bool = False) -> list[Change]:
        """What has changed since the last call. With `is_due`, no doubtful array is put off."""
        refs = arrays.live_refs()
        live = dict(zip(map(id, refs), refs, strict=True))
        for key in self._known.keys() - live.keys():
            if entry := self._known.pop(key)[1]:
                self._remove(entry)
        if len(live) > len(self._known):
            for key in [key for key in live if key not in self._known]:
                self._known[key] = live[key], self._add(live[key])
        in_main_thread = arrays.in_main_thread()
        for entry in list(self._unsettled):
            if self._settle(entry, in_main_thread, is_due):
                self._unsettled.pop(entry, None)
        changes, self._changes = self._changes, []
        return changes

    def _add(self, ref: arrays.Ref) -> _Entry | None:
        if not (array := arrays.describe(ref)):
            return None
        entry = _Entry(array, self._origin(array.traceback))
        self._unsettled[entry] = None
        if array.is_spread and array.traceback is not None:
            self._spread[id(array.traceback)][entry] = None
        return entry

    def _remove(self, entry: _Entry) -> None:
        self._unsettled.pop(entry, None)
        for at in list(entry.counted):
            self._count(entry, at, False)
        for address in entry.addresses or ():
            if self._owners.get(address) is entry:
                del self._owners[address]
        for lender in self._lenders.pop(entry, ()):
            lender.borrowers.pop(entry, None)
        self._unsettled |= entry.borrowers
        entry.borrowers = {}
        if (siblings := self._spread.get(id(entry.array.traceback))) is not None:
            siblings.pop(entry, None)
            if not siblings:
                del self._spread[id(entry.array.traceback)]

    def _settle(self, entry: _Entry, in_main_thread: bool, is_due: bool) -> bool:
        """Counts what is known to be the array's own. True if there is no more to learn."""
        array, shards = entry.array, entry.array.shards
        # The object for one shard has the very traceback of the array that it is part of.
        if not array.is_spread and (wholes := self._spread.get(id(array.traceback))):
            self._borrow(entry, next(iter(wholes)))
            return True
        if entry.addresses is None and entry.origin.is_main_threads and in_main_thread:
            try:
                entry.addresses = arrays.addresses(array)
            except arrays.Failed:
                self._remove(entry)
                return True
        if entry.addresses is None:
            may_learn = entry.origin.is_main_threads
            if not _is_too_large(array) and (is_due or not may_learn or not self._may_share(entry)):
                for at in range(len(shards)):
                    self._count(entry, at, True)
            return not may_learn
        for at, address in enumerate(entry.addresses):
            owner = self._owners.setdefault(address, entry)
            if owner is not entry:
                self._borrow(entry, owner)
            is_numpys = entry.origin.is_placed and is_in_numpy_block(address)
            self._count(entry, at, owner is entry and not is_numpys)
        return True

    def _may_share(self, entry: _Entry) -> bool:
        sizes = (self._sizes[shard.space, shard.nbytes] for shard in entry.array.shards)
        return entry.origin.is_placed and any(sizes)

    def _borrow(self, entry: _Entry, lender: _Entry) -> None:
        lender.borrowers[entry] = None
        self._lenders[entry].append(lender)

    def _count(self, entry: _Entry, at: int, counts: bool) -> None:
        if counts != (at in entry.counted):
            entry.counted ^= {at}
            shard = entry.array.shards[at]
            size = shard.space, shard.nbytes
            self._sizes[size] += 1 if counts else -1
            if not self._sizes[size]:
                del self._sizes[size]
            self._changes.append(Change(counts, shard, entry.array.traceback))

    def _origin(self, traceback: Any) -> _Origin:
        if (origin := self._origins.get(traceback)) is None:
            if len(self._origins) >= _MOST_ORIGINS:
                self._origins.clear()
            frames = arrays.frames_of(traceback)
            names = (code.co_name for code in frames[0] if "/jax/_src/" in code.co_filename)
            origin = _Origin(arrays.is_main_threads(frames), any(map(_PLACING.search, names)))
            self._origins[traceback] = origin
        return origin


def _is_too_large(array: Array) -> bool:
    """On the CPU, an array that can never fit exists until its computation starts and fails."""
    return array.shards[0].space == devices.HOST and array.shards[0].nbytes > _HOST_BYTES
