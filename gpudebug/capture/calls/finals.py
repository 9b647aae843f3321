"""What the cell left in its variables, for a replay to be checked against."""

import itertools
import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from gpudebug.capture.calls import _taps
from gpudebug.capture.calls.arrays import WRITTEN_UNSEEN, Arrays
from gpudebug.capture.calls.borrowed import Unreadable
from gpudebug.capture.calls.callees import is_named_tuple
from gpudebug.capture.calls.codes import Kind
from gpudebug.capture.calls.literals import NotCode
from gpudebug.capture.calls.memory import holds_only_bytes, is_array, place_of
from gpudebug.capture.calls.objects import Objects
from gpudebug.capture.calls.watch import Watch
from gpudebug.capture.calls.writer import OverBudget, Writer
from gpudebug.store.calls import Final, Saved, refs
from gpudebug.store.calls.digests import FINAL_SAMPLE, sample_indices

MOST_HELD_ARRAYS = 1000  # checked inside containers and attributes
MOST_CHECKED_BYTES = 2 << 30


class Finals:
    """Logs the variables that the cell bound or changed, with checksums of their arrays."""

    def __init__(
        self,
        writer: Writer,
        arrays: Arrays,
        objects: Objects,
        watch: Watch,
        namespace: dict[str, Any],
    ) -> None:
        self._writer = writer
        self._arrays = arrays
        self._objects = objects
        self._watch = watch
        self._namespace = namespace
        self._ids_at_start = {name: id(value) for name, value in list(namespace.items())}
        self._bytes_left = MOST_CHECKED_BYTES
        self._checks: dict[int, tuple[int | None, Saved | None]] = {}
        self.unsaved: list[str] = []
        self.unread: dict[str, list[str]] = {}  # names, by the reason

    def write(self) -> None:
        self._watch.allow_everything()
        variables = {
            name: value for name, value in list(self._namespace.items()) if self._is_users(name)
        }
        for name, value in variables.items():
            if is_array(value) and not _taps.find(value):
                self._bring_in(name, value)
        for name, value in variables.items():
            self._final(name, value)
        held = (pair for name, value in variables.items() for pair in self._held(name, value, 3))
        for path, array in itertools.islice(held, MOST_HELD_ARRAYS):
            self._final(path, array)
        containers = {name: self._container(name, value) for name, value in variables.items()}
        self._writer.amend(
            -1, "containers", {name: value for name, value in containers.items() if value}
        )

    def _is_users(self, name: object) -> bool:
        """Whether the variable is the user's, and not one in which IPython keeps results."""
        if (
            not isinstance(name, str)
            or not name.isidentifier()
            or name in ("In", "Out", "_oh", "_ih", "_dh")
        ):
            return False
        return not (name[0] == "_" and (not name.strip("_") or name.lstrip("_i").isdigit()))

    def _bring_in(self, name: str, array: Any) -> None:
        """Logs an array that the cell bound or changed, but that no traced call used."""
        key = place_of(array).key
        entry = next(map(_taps.refresh, _taps.members(key, 1)), None)
        state = _taps.get_state(key)
        shares_changes = entry is not None and (state is None or state.loaded_version != entry[2])
        was_written = self._watch.changed_on_loan(array)
        is_bound = self._ids_at_start.get(name) != id(array) or _taps.was_born(array)
        if is_bound or shares_changes or was_written:
            try:
                self._objects.argument(array, name, WRITTEN_UNSEEN if was_written else None)
            except (NotCode, OverBudget):
                self.unsaved.append(name)

    def _final(self, name: str, value: Any) -> None:
        if not (entry := _taps.refresh(value)):
            return
        has_layout = is_array(value) or (
            isinstance(value, np.generic) and not isinstance(value, np.void)
        )
        if has_layout and entry[0] not in self._checks:
            try:
                self._checks[entry[0]] = self._check(value)
            except Unreadable as error:
                self.unread.setdefault(str(error), []).append(name)
        layout = self._arrays.layout(value) if has_layout else None
        self._writer.write(Final(name, entry[0], layout, *self._checks.get(entry[0], ())))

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
            if is_array(item) and _taps.find(item):
                yield path + step, item
            elif depth > 1:
                yield from self._held(path + step, item, depth - 1)

    def _container(self, name: str, value: Any) -> Any:
        is_container = type(value) in (tuple, list, dict) or is_named_tuple(type(value))
        if not is_container or len(value) > MOST_HELD_ARRAYS or not any(self._held(name, value, 3)):
            return None
        described = self._objects.result(value, None)
        return (
            described
            if any(True for _ in refs(described)) and "Opaque(" not in repr(described)
            else None
        )


def _has_padding(dtype: np.dtype[Any]) -> bool:
    """Whether equal items may differ in their bytes."""
    if dtype.names is not None:
        fields = [dtype[name] for name in dtype.names]
        return sum(field.itemsize for field in fields) != dtype.itemsize or any(
            map(_has_padding, fields)
        )
    return dtype.base.type in (np.longdouble, np.clongdouble)
