"""Turns arguments and results into the values of the log."""

import io
import pickle
import pkgutil
from contextlib import suppress
from typing import Any

import numpy as np

from gpudebug.capture.calls import _taps, device
from gpudebug.capture.calls.arrays import MADE_UNSEEN, Arrays, is_plain_array
from gpudebug.capture.calls.callees import is_foreign_context, is_named_tuple
from gpudebug.capture.calls.codes import Kind
from gpudebug.capture.calls.holders import TOO_LARGE, Holders
from gpudebug.capture.calls.literals import SIMPLE_TYPES, NotCode, as_not_code, describe, literal
from gpudebug.capture.calls.memory import holds_only_bytes, is_array, place_of
from gpudebug.capture.calls.names import (
    is_importable_in_replay,
    module_of,
    package_of,
    public_name,
)
from gpudebug.capture.calls.randomness import UNKNOWN_DEVICE_STATE, global_generator
from gpudebug.capture.calls.vetting import check_safe_to_pickle
from gpudebug.capture.calls.writer import OverBudget, Writer
from gpudebug.store.calls import (
    CUPY_PACKAGES,
    Build,
    Made,
    Named,
    Opaque,
    Origin,
    Pickled,
    Ref,
    Value,
)

MAX_DEPTH = 40
LONGEST_PLAIN_RESULT = 64
LARGEST_SAVED_OBJECT_BYTES = 256 << 20


class Objects:
    """Describes arguments and results as log values, and saves what a replay cannot make."""

    def __init__(
        self, writer: Writer, arrays: Arrays, holders: Holders, namespace: dict[str, Any]
    ) -> None:
        self._writer = writer
        self._arrays = arrays
        self._namespace = namespace
        self._older_ids = set(map(id, list(namespace.values())))
        self._holders = holders
        self.kind = holders.kind
        self._obstacles: dict[tuple[int, type], str] = {}  # of objects that were refused
        self._pickling: set[int] = set()
        # The reason for saving each object that a replay lacks, or has only in an earlier state.
        self.snapshot_reasons: dict[int, tuple[str, tuple[Origin, ...]]] = {}

    def forget(self, value: Any, reason: str, origins: tuple[Origin, ...]) -> None:
        """A replay's copy of the object is out of date, so it is saved again at its next use."""
        _taps.forget(value)
        self.snapshot_reasons[id(value)] = reason, origins

    def can_rebuild(self, value: Any, depth: int = 0) -> bool:
        """Whether `argument` would succeed, at a fair cost. It logs nothing."""
        kind = type(value)
        if kind in SIMPLE_TYPES or _taps.find(value):
            return True
        if is_plain_array(value):
            return bool(value.nbytes <= self._writer.bytes_left // 4)
        if self.kind(value) >= Kind.LIBRARY:
            return bool(public_name(value)) or not self.obstacle(value, to_save=True)
        if kind is slice:
            return self.can_rebuild((value.start, value.stop, value.step), depth)
        if is_container(value) or kind in (set, frozenset):
            items = list(value.items() if kind is dict else value)
            return depth < MAX_DEPTH and all(self.can_rebuild(item, depth + 1) for item in items)
        try:
            literal(value)
        except NotCode:
            return False
        return True

    def obstacle(self, value: Any, to_save: bool) -> str:
        """Why a replay cannot have a library's object, or "" if it can."""
        key = id(value), type(value)
        if key in self._obstacles and to_save:
            return self._obstacles[key]
        if not self._holders.has_time():
            return TOO_LARGE
        with self._holders.timed():
            held = self._holders.holdings(value)
            most_bytes = min(LARGEST_SAVED_OBJECT_BYTES, self._writer.bytes_left // 4)
            obstacle = TOO_LARGE if to_save and held.nbytes > most_bytes else held.obstacle
            try:
                if not obstacle:  # what holds a file or a connection refuses to be pickled
                    _Pickler(io.BytesIO(), value, []).dump(value)
            except Exception as error:
                obstacle = str(error) if isinstance(error, NotCode) else describe(value)
        if obstacle:
            self._obstacles[key] = obstacle
        return obstacle

    def argument(
        self, value: Any, name: str = "", snapshot: str | None = None, depth: int = 0
    ) -> Value:
        """Describes an argument, first logging any object in it that a replay lacks.

        May raise NotCode.
        """
        kind = type(value)
        if kind in SIMPLE_TYPES:
            return value
        if entry := _taps.refresh(value):
            return Ref(entry[0])
        if depth > MAX_DEPTH:
            raise NotCode("a container that holds itself")

        def inner(item: Any) -> Value:
            return self.argument(item, "", snapshot, depth + 1)

        if kind is slice:
            return slice(inner(value.start), inner(value.stop), inner(value.step))
        if kind in (set, frozenset):
            return Made(Named("builtins", kind.__name__), ([inner(item) for item in value],))
        if self.kind(value) >= Kind.LIBRARY:
            snapshot, origins = self.snapshot_reasons.pop(id(value), (snapshot, ()))
            with self._writer.blaming(origins):
                return self._library_object(value, name, snapshot)
        if isinstance(value, dict) and kind.__getitem__ is dict.__getitem__:
            pairs = [(inner(key), inner(item)) for key, item in list(value.items())]
            if any(isinstance(key, Made) for key, _ in pairs):  # which may not be hashable
                return Made(Named("builtins", "dict"), (pairs,))
            return dict(pairs)
        if kind is list:
            return [inner(item) for item in value]
        if kind is tuple or is_named_tuple(type(value)):
            return tuple(map(inner, value))
        return literal(value)

    def _name_of(self, value: Any) -> str:
        variables = list(self._namespace.items())
        return next((key for key, item in variables if item is value and key[:1] != "_"), "")

    def _plain_array(self, array: Any, name: str, snapshot: str | None) -> Ref:
        """The variable that a view is of comes in too, since it may outlive the view."""
        found, place = Ref(self._arrays.bring_in(array, name, snapshot)), place_of(array)
        is_whole = not getattr(_taps.get_state(place.key), "saved", None)
        is_unknown = is_whole and is_plain_array(place.owner) and not _taps.find(place.owner)
        if is_unknown and (owner_name := self._name_of(place.owner)):
            with suppress(NotCode):
                self._arrays.bring_in(place.owner, owner_name, snapshot)
        return found

    def _library_object(self, value: Any, name: str, snapshot: str | None) -> Value:
        name = self._name_of(value) or name
        if is_plain_array(value):
            return self._plain_array(value, name, snapshot)
        if public := public_name(value):
            return public
        built: Value = None
        parts: list[Any] = []  # which may be temporary, and must outlive the step that uses them
        if package_of(type(value)) in CUPY_PACKAGES:
            built = device.recipe(value)
            if isinstance(built, Named):
                return built
        elif (
            isinstance(value, np.void) and value.base is not None and holds_only_bytes(value.dtype)
        ):
            parts.append(np.asarray(value))  # a record is a view, but unpickles as a frozen copy
            built = Made(Named("operator", "getitem"), (self.argument(parts[0], "", snapshot), ()))
        if self.kind(value) is Kind.INSTALLED and (obstacle := self.obstacle(value, to_save=True)):
            raise NotCode(obstacle)
        origins: tuple[Origin, ...] = ()
        if snapshot is None and not built:
            snapshot, origins = self._provenance(value)
        with self._writer.blaming(origins):
            built = built or self._pickled(value, parts, snapshot or "")
            object_id = self.follow(value)
            self._writer.step(Build(object_id, built, name, snapshot or ""))
        return Ref(object_id)

    def is_older(self, value: Any) -> bool:
        """Whether a variable had this very object before the cell."""
        return id(value) in self._older_ids

    def _provenance(self, value: Any) -> tuple[str, tuple[Origin, ...]]:
        held = self._holders.holdings(value)
        if (new := next(filter(self._is_unaccounted, held.arrays), None)) is not None:
            return self._arrays.provenance(new)
        # The births of other libraries' arrays are not seen, but a new variable gives one away.
        is_opaque = held.has_other_arrays and not held.arrays
        is_new = is_opaque and not self.is_older(value) and self._name_of(value)
        return MADE_UNSEEN if is_new else "", ()

    def _is_unaccounted(self, array: Any) -> bool:
        return self._arrays.is_new(array) and not _taps.find(array)

    def follow(self, value: Any, made_by: int = -1) -> int:
        on_host = package_of(type(value)) not in CUPY_PACKAGES
        return self._arrays.follow(
            value,
            made_by,
            on_host and self.kind(value) >= Kind.LIBRARY and not isinstance(value, np.void),
        )

    def _pickled(self, value: Any, parts: list[Any], snapshot: str) -> Pickled:
        if id(value) in self._pickling:
            raise NotCode(describe(value))
        file = io.BytesIO()
        self._pickling.add(id(value))
        try:
            # Nothing is saved until it is known that all of it can be.
            _Pickler(file, value, parts).dump(value)
            references = tuple(self.argument(part, "", snapshot) for part in parts)
        except (NotCode, OverBudget):
            raise
        except (pickle.PickleError, TypeError, ValueError, AttributeError, RuntimeError):
            raise NotCode(describe(value)) from None
        finally:
            self._pickling.discard(id(value))
        return Pickled(self._writer.save(file.tell(), [file.getbuffer()]), references)

    def snapshot(self, result: Any, reason: str, depth: int = 0) -> None:
        """Saves the result of a call that a replay will not run."""
        kind = self.kind(result)
        if is_container(result) and depth < 3:
            for item in _items(result) if self._may_hold_objects(result) else ():
                self.snapshot(item, reason, depth + 1)
        elif kind >= Kind.LIBRARY:
            try:
                self.argument(result, "", reason)
            except NotCode:
                return
        elif kind is Kind.SCALAR and not isinstance(result, np.bool_) and not _taps.find(result):
            self._writer.step(Build(self.follow(result), literal(result), "", reason))

    def result(self, value: Any, made_by: int | None, depth: int = 0) -> Value:
        """Describes a result. If `made_by` is None, new objects in it are not tracked."""
        if entry := _taps.find(value):
            return Ref(entry[0])
        if is_container(value):
            keys = value if type(value) is dict else ()
            has_plain_keys = all(type(k) in SIMPLE_TYPES or isinstance(k, np.number) for k in keys)
            if depth > 3 or not has_plain_keys or not self._may_hold_objects(value):
                return Opaque(f"<{type(value).__name__}>")
            items = [self.result(item, made_by, depth + 1) for item in _items(value)]
            if type(value) is dict:
                return dict(zip(map(literal, value), items, strict=True))
            return items if type(value) is list else tuple(items)
        try:
            kind = self.kind(value)
            if kind >= Kind.LIBRARY and not is_array(value) and (public := public_name(value)):
                return public
            if value is np.ma.masked:
                return Named("numpy.ma", "masked")
            is_object = kind >= Kind.SCALAR and not isinstance(value, np.bool_)
            is_object = is_object and is_importable_in_replay(type(value))
            if is_object and made_by is not None and kind is Kind.INSTALLED:
                is_object = not self.obstacle(value, to_save=False)
            if made_by is not None and (is_object or is_foreign_context(type(value))):
                return Ref(self.follow(value, made_by))
            if not isinstance(value, str | bytes | bytearray) or len(value) <= LONGEST_PLAIN_RESULT:
                return literal(value)
        except NotCode:
            pass
        return Opaque(f"<{type(value).__name__}>")

    def _may_hold_objects(self, container: Any) -> bool:
        """False for a long list of numbers, as from `tolist`, whose items need no checking."""
        if len(container) <= LONGEST_PLAIN_RESULT:
            return True
        return self.kind(next(iter(_items(container)))) >= Kind.SCALAR


def is_container(value: Any) -> bool:
    return type(value) in (tuple, list, dict) or is_named_tuple(type(value))


def _items(container: Any) -> Any:
    return container.values() if isinstance(container, dict) else container


class _Pickler(pickle.Pickler):
    """Leaves arrays and generators out, so that they stay shared, and refuses the user's code."""

    def __init__(self, file: io.BytesIO, root: Any, parts: list[Any]) -> None:
        super().__init__(file, protocol=4)
        self._root = root
        self._parts = parts
        self._positions: dict[int, int] = {}

    def persistent_id(self, value: Any) -> int | None:
        if value is self._root or value is global_generator():
            return None
        is_followed = not isinstance(value, np.generic) and _taps.find(value)
        is_shared = isinstance(value, np.random.Generator | np.random.RandomState)
        if not (is_plain_array(value) or is_shared or is_followed):
            return None
        if id(value) not in self._positions:
            self._positions[id(value)] = len(self._parts)
            self._parts.append(value)
        return self._positions[id(value)]

    def reducer_override(self, value: Any) -> Any:
        if value is global_generator():
            return pkgutil.resolve_name, ("numpy.random.mtrand:_rand",)
        if type(value) is np.ma.MaskedArray and not value.dtype.hasobject:
            state = vars(value)
            mask = np.ma.getmask(value)
            return _rebuilding_masked(value.data, mask, state["_fill_value"], value.hardmask)
        if module_of(type(value)).startswith("cupy.random"):
            raise NotCode(UNKNOWN_DEVICE_STATE)
        if module_of(type(value)).startswith(("cupy.cuda", "cupy_backends")):
            raise NotCode(describe(value))  # it holds handles that mean nothing elsewhere
        is_code = callable(value) and hasattr(value, "__qualname__")
        if not is_importable_in_replay(value if is_code and module_of(value) else type(value)):
            raise NotCode(describe(value))
        with as_not_code():
            check_safe_to_pickle(value)
        return NotImplemented


def _rebuilding_masked(data: Any, mask: Any, fill_value: Any, is_hard: bool) -> Any:
    """How to unpickle a masked array. NumPy's own way would copy the data."""
    return np.ma.MaskedArray, (data, mask, None, False, True, 0, fill_value, True, is_hard)
