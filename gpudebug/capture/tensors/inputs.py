"""Reads the operands of a call: its tensors, its numbers, and what it will write to."""

import weakref
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from gpudebug.analysis.tensors.nonfinite.calls import Buffer, HostValues, Role, Tensor
from gpudebug.analysis.tensors.statistics import Statistics
from gpudebug.capture.calls import effects
from gpudebug.capture.calls.memory import is_array
from gpudebug.capture.calls.names import package_of
from gpudebug.capture.tensors import containers
from gpudebug.capture.tensors.arrays import MAX_TENSORS, ArrayReader, is_nonfinite_number
from gpudebug.capture.tensors.codes import Arithmetic, Sight, Trait
from gpudebug.capture.tensors.containers import Part
from gpudebug.capture.tensors.formulas import plain_argument
from gpudebug.capture.tensors.meter import RATIONED_BYTES, RATIONED_PASSES
from gpudebug.capture.tensors.pending import Pending
from gpudebug.store.calls import Form, Target
from gpudebug.store.tables.tensors import RATIONED

MAX_CONSTANTS = 1000  # apart from those that are not finite


class Former(NamedTuple):
    """What the taps noted of an input before the call, if they only ask about it afterwards."""

    position: int
    array: Any  # None if it is gone
    copy: Any
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    statistics: tuple[Any, ...] | None
    is_lost: bool  # the call has overwritten it
    buffer: Buffer | None  # if it is gone, and had one


class Inputs:
    """Fills in a pending call from its operands.

    `written` and `reusable` have a bit for each operand. `formers` is given once the call has run.
    """

    def __init__(
        self,
        reader: ArrayReader,
        pending: Pending,
        written: int,
        reusable: int,
        formers: list[Former] | None,
    ) -> None:
        self._reader, self._pending, self._call = reader, pending, pending.call
        self._written, self._reusable, self._unread = written, reusable, 0
        self._formers = formers
        self._by_id = {id(each.array): each for each in formers or () if each.array is not None}
        self._constants: list[Any] = []
        self._among_objects: list[Buffer] = []
        self._has_missing = False  # a list has None, which may become NaN

    def read(self, values: list[Any]) -> None:
        pending, call, place = self._pending, self._call, self._pending.place
        has_kernel = call.role is Role.KERNEL or place.target.name == "__call__"
        if pending.is_held and (has_kernel or "output" in pending.keywords):
            self._written |= _further_writes(place.target, values, pending.keywords)
        self._unread = _destinations(pending, values, self._written)
        is_of_array = bool(values) and self._reader.sight(type(values[0])) is Sight.ARRAY
        has_key = is_of_array and place.traits & (Trait.INDEXES | Trait.SETS_ITEM)
        is_early_store = place.traits & Trait.SETS_ITEM and call.run < RATIONED_PASSES
        if is_early_store and is_nonfinite_number(values[-1]):
            table = containers.indexed_by(values[0])  # what it held before tells a fill from gaps
            values = values if table is None else [table, *values[1:]]
        named = values[len(values) - len(pending.keywords) :]
        pending.aggregated = containers.aggregated(values[0], named) if named else None
        for position, value in enumerate(values):
            is_simple = type(value) in (int, float, bool, str, complex) or _is_axes(value)
            is_needed = place.arithmetic is Arithmetic.UNBOUNDED and not is_array(value)
            other = plain_argument(value) if is_needed else None
            pending.arguments.append(value if is_simple else other)
            constants = len(self._constants)
            if not (position == 1 and pending.region is not None):
                self._read_operand(position, value)
            if position == 1 and has_key:
                del self._constants[constants:]
        pending.arrays.reverse()
        if pending.written and pending.region is None:  # a destination may be an input too
            buffers = list(map(self._reader.buffer, pending.written))
            for tensor in call.inputs:
                tensor.written |= tensor.buffer in buffers
        call.foreign &= not any(tensor.labels for tensor in call.inputs)  # such as a column of keys
        call.foreign |= self._has_missing
        call.applies_arithmetic = call.op == "eval" or any(type(x) is np.ufunc for x in values)
        settle_role(self._reader, pending, self._constants)
        call.sources = [*call.sources, *self._among_objects]
        has_list = any(type(value) in (list, tuple) for value in values)
        if call.role is Role.ELEMENTWISE and has_list and len(self._constants) < MAX_CONSTANTS:
            with suppress(ValueError, OverflowError):  # the call itself will say what is wrong
                call.constant_arrays = [np.array(x, complex) for x in values if _is_numbers(x)]

    def _read_operand(self, position: int, value: Any) -> None:
        pending, call = self._pending, self._call
        formers = [each for each in self._formers or () if each.position == position]
        if formers := [each for each in formers if each.array is None or not pending.is_held]:
            for former in formers:
                self._add_former(former)
        elif self._formers is not None and not pending.is_held and isinstance(value, type):
            self._add_unreadable(value)  # the taps have kept only its type
        else:
            for item in (
                effects.leaves(value) if isinstance(value, list | tuple | dict) else [value]
            ):
                sight = self._reader.sight(type(item))
                if sight is Sight.ARRAY:
                    is_spare = len(call.inputs) >= MAX_TENSORS and isinstance(item, np.number)
                    if not (is_spare and np.isfinite(item)):
                        self._add_array(item, position, item is value)
                elif is_constant(item):
                    is_wanted = len(self._constants) < MAX_CONSTANTS or is_nonfinite_number(item)
                    self._constants += [item] * is_wanted
                elif type(item) is int:
                    pending.has_integers = True
                elif item is None and isinstance(value, list | dict):
                    self._has_missing = True
                elif sight is Sight.OBJECT:
                    pending.objects += [item] * pending.is_held
                else:
                    self._add_unreadable(type(item))

    def _add_unreadable(self, kind: type) -> None:
        self._call.follows_last |= package_of(kind) == "torch"
        self._call.foreign |= self._call.follows_last or any(
            "__array__" in vars(base) for base in kind.__mro__
        )

    def _add_array(self, value: Any, position: int, is_operand: bool) -> None:
        pending, form, bit = self._pending, self._pending.place.target.form, 1 << position
        is_container = self._reader.is_container(value)
        if is_container and position == 0 and form is not Form.FUNCTION:
            with suppress(TypeError):
                pending.receiver = weakref.ref(value)
        is_written = bool(self._written & bit) and not isinstance(value, np.generic)
        is_written &= not (is_container and form is Form.METHOD)  # most of those only read
        parts = self._reader.parts(value)
        self._call.foreign |= not parts and not (self._call.indexing and position)
        self._among_objects += self._reader.known_objects(value)
        if is_container and not parts:
            pending.texts += containers.blocks_of(value)
        for part in parts:
            pending.arrays += [] if self._reusable & bit else [part.array]
            pending.written += [part.array] * (is_written and not is_container)
            if not self._unread & bit:
                tensor = self._add(
                    part, self._by_id.get(id(value)), is_written, bool(self._reusable & bit)
                )
                tensor.position = position if is_operand else -1

    def _add_former(self, former: Former) -> None:
        is_written = bool(self._written >> former.position & 1)
        if former.array is None:
            tensor = Tensor(
                former.dtype, former.shape, "host", former.buffer or Buffer(), None, None
            )
            self._pending.reused.append(tensor.buffer)
            _recall(tensor, former)
            self._call.inputs.append(tensor)
        else:
            tensor = self._add(Part(former.array), former, is_written, False)
            self._pending.written += [former.array] * is_written
        tensor.position = former.position

    def _add(
        self, part: Part, former: Former | None, is_written: bool, is_reusable: bool
    ) -> Tensor:
        tensor = self._reader.tensor(part, is_written or is_reusable)
        if former:
            _recall(tensor, former)
        elif self._is_rationed(tensor):
            tensor.note, tensor.values = RATIONED, None
        if is_reusable:
            self._pending.reused.append(tensor.buffer)
        elif not isinstance(part.array, np.generic):
            self._pending.watched.append((tensor, part))
        self._call.inputs.append(tensor)
        return tensor

    def _is_rationed(self, tensor: Tensor) -> bool:
        """A loop may hand a large array to a call that looks at little of it."""
        call, traits = self._call, self._pending.place.traits
        is_large = tensor.nbytes > RATIONED_BYTES and tensor.device == "host"
        if (
            not is_large
            or tensor.written
            or call.run < RATIONED_PASSES
            or traits & Trait.WRITES_ARGUMENTS
        ):
            return False
        is_in_both_tables = call.listed and call.call_id >= 0
        return bool(tensor.labels or (traits & Trait.OPAQUE and not is_in_both_tables))


def is_constant(value: Any) -> bool:
    """Whether it is a Python number that could explain a NaN or an inf."""
    return isinstance(value, float | complex) or (type(value) is int and value == 0)


def settle_role(reader: ArrayReader, pending: Pending, constants: list[Any]) -> None:
    """What a call does depends also on what it is given."""
    call, place, arguments = pending.call, pending.place, pending.arguments
    names_a_source = any(type(value) is str for value in arguments[:2])
    if call.role is Role.LOAD and call.inputs:
        call.role = Role.ELEMENTWISE if len(call.inputs) == 1 else Role.COMPUTE
    elif place.traits & Trait.SETS_ITEM and pending.region is None:
        call.role = Role.COMPUTE
    elif not (call.inputs or pending.objects) and place.traits & Trait.OPAQUE:
        has_numbers = constants or pending.has_integers
        if place.is_class or names_a_source or not has_numbers or not pending.is_held:
            call.role = Role.LOAD
    call.constants = constants
    nonfinite = list(filter(is_nonfinite_number, constants))
    is_reader = names_a_source or (place.role is Role.LOAD and not nonfinite)
    call.reads_a_source = call.role is Role.LOAD and is_reader
    if nonfinite or call.role is Role.LOAD:
        call.spelled = place.spells_nonfinite
    if not call.spelled:
        call.sources = list(filter(None, map(reader.known_number, nonfinite)))


def _recall(tensor: Tensor, former: Former) -> None:
    tensor.version = None
    tensor.written |= bool(former.is_lost)
    if former.copy is not None:
        tensor.values = HostValues(former.copy, is_copy=True)
        return
    if former.is_lost:
        tensor.values = None
    if former.statistics:
        tensor.reading.statistics = Statistics._make(former.statistics)


def _destinations(pending: Pending, values: list[Any], written: int) -> int:
    """A bit for each operand that the call does not read. Also finds the region that it writes."""
    place, keywords = pending.place, pending.keywords
    if place.traits & Trait.SETS_ITEM:
        is_plain = is_array(values[0]) and not (
            isinstance(values[0], np.ma.MaskedArray) or values[0].dtype.names
        )
        pending.region = _region(values[1]) if is_plain else None
        return int(pending.region is not None)
    found = int(bool(place.traits & Trait.SKIPS_FIRST))
    if "where" in keywords:
        return found & ~written
    is_kernel = pending.call.role is Role.ELEMENTWISE and place.target.name == "__call__"
    if place.traits & Trait.IS_UFUNC or is_kernel:
        found |= written & ~int(place.has_receiver)
    for name in {"out", "output"}.intersection(keywords):
        found |= 1 << (len(values) - len(keywords) + keywords.index(name))
    return found


def _region(key: Any) -> tuple[Any, ...] | None:
    """For `a[key] = ...`, the index that gives a view of just what is written, if there is one."""
    key = key if isinstance(key, tuple) else (key,)
    for part in key:
        basic = part is None or part is ... or isinstance(part, int | np.integer | slice)
        if not basic or isinstance(part, bool):
            return None
    return key if any(part is ... for part in key) else (*key, ...)


def _further_writes(target: Target, values: list[Any], keywords: tuple[str, ...]) -> int:
    """A bit for each operand that a kernel writes to, or that is given as `output`."""
    split = len(values) - len(keywords)
    arrays = effects.further_writes(
        target, values[:split], dict(zip(keywords, values[split:], strict=True))
    )
    ids = set(map(id, arrays))
    return sum(
        1 << at for at, value in enumerate(values) if ids & set(map(id, effects.leaves(value)))
    )


def _is_axes(value: Any) -> bool:
    return type(value) is tuple and all(type(item) is int for item in value)


def _is_numbers(item: Any) -> bool:
    if type(item) in (list, tuple):
        return all(map(_is_numbers, item))
    return type(item) in (bool, int, float, complex)
