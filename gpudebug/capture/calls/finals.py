"""What the cell left in its variables, for a replay to be checked against."""

import itertools
import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from gpudebug.capture.calls import _taps
from gpudebug.capture.calls.arrays import Arrays
from gpudebug.capture.calls.borrowed import Unreadable
from gpudebug.capture.calls.callees import is_named_tuple
from gpudebug.capture.calls.codes import Kind
from gpudebug.capture.calls.holders import TOO_LARGE, Holders
from gpudebug.capture.calls.literals import NotCode
from gpudebug.capture.calls.memory import holds_only_bytes, is_array, place_of
from gpudebug.capture.calls.names import package_of
from gpudebug.capture.calls.objects import Objects, is_container
from gpudebug.capture.calls.watch import Watch
from gpudebug.capture.calls.writer import OverBudget, Writer
from gpudebug.store.calls import CUPY_PACKAGES, Final, Saved, refs
from gpudebug.store.calls.digests import FINAL_SAMPLE, sample_indices

_IPYTHONS = ("In", "Out", "_oh", "_ih", "_dh")
MOST_HELD_ARRAYS = 1000  # checked inside containers and attributes
MOST_OLDER_OBJECTS = 5000  # looked at in each variable that the cell did not bind
MOST_CHECKED_BYTES = 2 << 30
MOST_SAVED_HELD_BYTES = 256 << 20  # of untraced code's results inside containers and attributes


class Finals:
    """Logs the variables that the cell bound or changed, with checksums of their arrays."""

    def __init__(
        self,
        writer: Writer,
        arrays: Arrays,
        objects: Objects,
        holders: Holders,
        watch: Watch,
        namespace: dict[str, Any],
    ) -> None:
        self._writer = writer
        self._arrays = arrays
        self._objects = objects
        self._holders = holders
        self._watch = watch
        self._namespace = namespace
        self._ids_at_start = {name: id(value) for name, value in list(namespace.items())}
        self._bytes_left = MOST_CHECKED_BYTES
        self._held_bytes_left = MOST_SAVED_HELD_BYTES
        self._checks: dict[int, tuple[int | None, Saved | None, int | None]] = {}
        self._logged: set[int] = set()  # the addresses of the objects that have a `Final`
        self._unchecked: dict[str, str] = {}
        self.unsaved: list[str] = []
        self.unread: dict[str, list[str]] = {}  # names, by the reason

    def write(self, lost_numbers: dict[str, str]) -> None:
        self._watch.allow_everything()
        variables = {
            name: value for name, value in list(self._namespace.items()) if is_users_variable(name)
        }
        held = (pair for name, value in variables.items() for pair in self._held(name, value, 3))
        inside = list(itertools.islice(held, MOST_HELD_ARRAYS))
        for _, value in (*variables.items(), *inside):
            _taps.refresh(value)  # which forgets an object that untraced code has changed
        # Twice: a later variable may be the one that shows a change of an earlier one's buffer.
        for name, value in [*variables.items()] * 2:
            is_wanted = self._holders.kind(value) >= Kind.LIBRARY and name not in self.unsaved
            if is_wanted and not _taps.find(value):
                self._bring_in(name, value)
        for path, value in inside:
            if not _taps.find(value):
                self._bring_in_held(path, value)
        for name, value in (*variables.items(), *inside):
            self._final(name, value)
        for name, value in variables.items():
            self._note_missing(name, value)
        self._writer.amend(-1, "unchecked", self._unchecked | lost_numbers)
        containers = {name: self._container(name, value) for name, value in variables.items()}
        self._writer.amend(
            -1, "containers", {name: value for name, value in containers.items() if value}
        )

    def _is_bound(self, name: str, value: Any) -> bool:
        return self._ids_at_start.get(name) != id(value) or _taps.was_born(value)

    def _bring_in(self, name: str, value: Any) -> None:
        """Logs an array or its holder that the cell bound or changed, but no traced call used."""
        if self._is_bound(name, value) or self._was_changed(value):
            if not is_array(value) and not self._holders.holdings(value).arrays:
                return
            try:
                self._objects.argument(value, name)
            except (NotCode, OverBudget):
                self.unsaved += [name] if is_array(value) and not self._holds_no_data(value) else []

    def _was_changed(self, value: Any) -> bool:
        if self._watch.note_change_on_loan(value) or id(value) in self._objects.snapshot_reasons:
            return True
        if not is_array(value):
            return False
        key = place_of(value).key
        entry = next(map(_taps.refresh, _taps.members(key, 1)), None)
        state = _taps.get_state(key)
        return entry is not None and (state is None or state.loaded_version != entry[2])

    def _bring_in_held(self, path: str, value: Any) -> None:
        nbytes = self._holders.holdings(value).nbytes
        if nbytes <= self._held_bytes_left:
            self._held_bytes_left -= nbytes
            with suppress(NotCode, OverBudget):
                self._objects.argument(value, path)

    def _note_missing(self, name: str, value: Any) -> None:
        """Names a variable if the cell made or changed arrays in it that no `Final` covers."""
        is_bound = self._is_bound(name, value)
        if is_bound or any(self._held(name, value, 3)):
            held = self._holders.holdings(value, self._logged)
            lost = [x for x in held.arrays if _taps.was_born(x) or _taps.find(x)]
        else:
            held = self._holders.holdings(value, self._logged, MOST_OLDER_OBJECTS)
            if self._holders.kind(value) >= Kind.LIBRARY and not held.obstacle:
                return  # its fingerprint has told, and that ignores what it merely caches
            lost = [x for x in held.arrays if _taps.was_born(x) or self._was_changed(x)]
        if not all(map(self._holds_no_data, lost)) or (is_bound and held.has_other_arrays):
            self._unchecked[name] = "the replay lacks some or all of its arrays"
        elif is_bound and any(map(self._is_untraced_number, held.scalars)):
            self._unchecked[name] = "untraced code made numbers in it"

    def _is_untraced_number(self, scalar: Any) -> bool:
        is_number = isinstance(scalar, np.number)
        return is_number and not _taps.find(scalar) and not self._objects.is_older(scalar)

    def _holds_no_data(self, array: Any) -> bool:
        """True of the axes that `plt.subplots` returns."""
        is_of_objects = array.dtype == object and array.size > 0
        return is_of_objects and all(self._holders.kind(x) is Kind.FOREIGN for x in array.flat)

    def _final(self, name: str, value: Any) -> None:
        if not (entry := _taps.refresh(value)):
            return
        has_layout = is_array(value) or (
            isinstance(value, np.generic) and not isinstance(value, np.void)
        )
        if entry[0] not in self._checks:
            self._checks[entry[0]] = None, None, None
            try:
                crc32, sample = self._check(value) if has_layout else (None, None)
                self._checks[entry[0]] = crc32, sample, self._checksum(name, value, crc32)
            except Unreadable as error:
                self.unread.setdefault(str(error), []).append(name)
        layout = self._arrays.layout(value) if has_layout else None
        self._writer.write(Final(name, entry[0], layout, *self._checks[entry[0]]))
        self._logged.add(id(value))

    def _checksum(self, name: str, value: Any, crc32: int | None) -> int | None:
        """For whatever holds numbers and is more than the bytes that `crc32` is of."""
        if crc32 is not None and not isinstance(value, np.ma.MaskedArray):
            return None
        held = self._holders.holdings(value)
        is_handle = package_of(type(value)) in CUPY_PACKAGES or hasattr(type(value), "__enter__")
        if is_handle and not held.has_numbers:  # a stream, a kernel or `np.errstate`
            return None
        if held.nbytes > self._bytes_left or held.obstacle == TOO_LARGE:
            self._unchecked[name] = "it is too large"
            return None
        self._bytes_left -= held.nbytes
        if (checksum := self._holders.checksum(value)) is None:
            self._unchecked[name] = f"its type, {type(value).__name__}, hides its contents"
        is_idle = self._holders.kind(value) is Kind.INSTALLED and not held.has_numbers
        return None if is_idle else checksum

    def _check(self, value: Any) -> tuple[int | None, Saved | None]:
        if not holds_only_bytes(value.dtype) or value.nbytes > self._bytes_left:
            return None, None
        self._bytes_left -= value.nbytes
        crc, sample, start = 0, b"", 0
        offsets = sample_indices(value.size, FINAL_SAMPLE) * value.itemsize
        for chunk in self._arrays.bytes_of(value):
            crc = zlib.crc32(chunk, crc)
            here = offsets[(offsets >= start) & (offsets < start + len(chunk))] - start
            sample += np.frombuffer(chunk, np.uint8)[
                here[:, None] + np.arange(value.itemsize)
            ].tobytes()
            start += len(chunk)
        self._writer.bytes_left += len(sample)  # --max-saved-bytes limits only inputs
        return None if _has_padding(value.dtype) else crc, self._writer.save(len(sample), [sample])

    def _held(self, path: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
        items: Any = ()
        if is_named_tuple(type(value)):
            items = zip((f".{field}" for field in value._fields), value, strict=False)
        elif type(value) in (tuple, list):
            items = ((f"[{index}]", item) for index, item in enumerate(value))
        elif type(value) is dict:
            items = (
                (f"[{key!r}]", item) for key, item in list(value.items()) if type(key) in (str, int)
            )
        elif self._objects.kind(value) is Kind.USER:
            with suppress(AttributeError):
                attributes = object.__getattribute__(value, "__dict__")
                items = ((f".{name}", item) for name, item in list(attributes.items()))
        for step, item in itertools.islice(items, MOST_HELD_ARRAYS >> 3 * (3 - depth)):
            if self._holders.kind(item) >= Kind.LIBRARY:
                if (
                    _taps.find(item)
                    or _taps.was_born(item)
                    or id(item) in self._objects.snapshot_reasons
                    or self._watch.note_change_on_loan(item)
                ):
                    yield path + step, item
            elif depth > 1:
                yield from self._held(path + step, item, depth - 1)

    def _container(self, name: str, value: Any) -> Any:
        is_small = is_container(value) and len(value) <= MOST_HELD_ARRAYS
        if not is_small or not any(self._held(name, value, 3)):
            return None
        described = self._objects.result(value, None)
        return (
            described
            if any(True for _ in refs(described)) and "Opaque(" not in repr(described)
            else None
        )


def is_users_variable(name: object) -> bool:
    """Whether a global variable is the user's, and not one in which IPython keeps results."""
    if not isinstance(name, str) or not name.isidentifier() or name in _IPYTHONS:
        return False
    return not (name[0] == "_" and (not name.strip("_") or name.lstrip("_i").isdigit()))


def _has_padding(dtype: np.dtype[Any]) -> bool:
    """Whether equal items may differ in their bytes."""
    if dtype.names is not None:
        fields = [dtype[name] for name in dtype.names]
        return sum(field.itemsize for field in fields) != dtype.itemsize or any(
            map(_has_padding, fields)
        )
    return dtype.base.type in (np.longdouble, np.clongdouble)
