"""The Python side of checking calls: all that is not plainly healthy to the taps in C."""

import functools
import re
import sys
import weakref
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

from gpudebug.analysis.tensors.nonfinite.calls import (
    Buffer,
    HostValues,
    MeasuredCall,
    Role,
    Tensor,
)
from gpudebug.analysis.tensors.statistics import Statistics
from gpudebug.capture.calls import _taps, effects
from gpudebug.capture.calls.borrowed import Unreadable
from gpudebug.capture.calls.names import package_of
from gpudebug.capture.calls.syntax import SiteInfo
from gpudebug.capture.session_writer import SessionWriter
from gpudebug.capture.tensors import integers, places
from gpudebug.capture.tensors.arrays import ArrayReader, is_nonfinite_number, owner_of
from gpudebug.capture.tensors.codes import Arithmetic, Sight, Trait
from gpudebug.capture.tensors.containers import Part
from gpudebug.capture.tensors.lane import Lane
from gpudebug.capture.tensors.log import TensorLog
from gpudebug.capture.tensors.meter import RATIONED_BYTES, RATIONED_PASSES
from gpudebug.capture.tensors.numbers import Numbers
from gpudebug.capture.tensors.places import Place
from gpudebug.capture.tensors.results import Results
from gpudebug.capture.tensors.surroundings import CallSurroundings, callback_frame
from gpudebug.errors import GpudebugError
from gpudebug.log import get_logger
from gpudebug.store import tensor_rows
from gpudebug.store.calls import Form, Target
from gpudebug.store.tables.tensors import RATIONED

MAX_TENSORS = 1000  # of one call, apart from numbers that are not finite
MAX_HANDED_BACK = 16
MAX_LISTED_NUMBERS = 1000  # in the lists among the arguments of an elementwise call


class Former(NamedTuple):
    """What the taps noted of an input before the call, if they only ask about it afterwards."""

    position: int
    array: Any  # None if it is gone
    copy: Any
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    statistics: tuple[Any, ...] | None
    is_lost: bool  # the call has overwritten it


@dataclass(slots=True)
class Pending:
    """A call that has begun. It holds no container: pandas counts the references to those."""

    call: MeasuredCall
    place: Place
    is_held: bool
    arguments: list[Any] = field(default_factory=list)  # its numbers and text; None for the rest
    keywords: tuple[str, ...] = ()
    is_of_array: bool = False  # its first operand is an array or a container
    written: list[Any] = field(default_factory=list)  # arrays
    region: tuple[Any, ...] | None = None  # of the one that `a[key] = value` writes to
    watched: list[tuple[Tensor, Part]] = field(default_factory=list)
    reused: list[Buffer] = field(default_factory=list)
    objects: list[Any] = field(default_factory=list)
    receiver: "weakref.ref[Any] | None" = None  # a container that the call may change
    arrays: list[Any] = field(
        default_factory=list
    )  # last to first, as a list frees them in reverse


class Checker:
    """Passes the calls that the taps in C cannot clear to the `TensorLog`.

    The taps call its methods in the user's thread, with allocations muted and tracing paused. A
    `GpudebugError` from one is raised in the user's frame. Any other error ends the checking.
    """

    def __init__(self, session: SessionWriter, log: TensorLog) -> None:
        self._session = session
        self._log = log
        self._places: list[Place] = []
        self._counters: dict[object, int] = {}
        self._targets: Mapping[int, Target] = {}
        self.reader = ArrayReader(session, log, self._places)
        self.results = Results(session, log, self.reader)
        self._numbers = Numbers(session, log.expected)
        self._lane: Lane | None = None
        self.sight = self.reader.sight
        self.shown = self.results.shown
        log.expected.buffers_of = self.results.buffers_of

    def start(self, targets: Mapping[int, Target]) -> None:
        """`targets` is the tracer's, by the numbers that the taps know."""
        self._targets = targets
        path = self._session.entry.path / tensor_rows.FILE
        _taps.start_checking(self, bytes(path), self._log.counts)

    @property
    def modules(self) -> set[str]:
        """Those that the user's code has called into."""
        return {place.scopes[0] for place in self._places}

    def failed(self, error: BaseException) -> bool:
        """Handles an error that a method below raised. Returns whether the user should see it."""
        if isinstance(error, GpudebugError) or not isinstance(error, Exception):
            return True
        _taps.stop_checking()
        self._log.has_failed = True
        get_logger("CAPTURE").debug("Checking a call failed", exc_info=error)
        if isinstance(error, MemoryError):
            self._session.note("unseen", "Later calls were not checked, for lack of memory.")
        else:
            self._session.note("fault", f"Checking calls failed: {type(error).__name__}: {error}")
        return False

    def stretch(self, ordinal: int) -> tuple[bool, bool, int]:
        """Whether calls get rows, whether Python must see them all, and up to which ordinal."""
        is_listed, until = self._log.listing(ordinal, _taps.listed_bytes())
        return is_listed, self._log.may_select, until

    def place(
        self,
        info: SiteInfo,
        frame: FrameType,
        target: int,
        function: Any,
        first: Any,
        has_receiver: int,
    ) -> tuple[int, int, int, int]:
        """Its id, its traits, its arithmetic, and which counter of steps it uses."""
        called = self._targets[target]
        place = places.describe(
            info, frame, called, function, first, bool(has_receiver), self._session.sources
        )
        with self._log.lock:
            self._places.append(place)
            row = {"op": place.op, "filename": place.filename, "lineno": info.lineno}
            self._session.append(tensor_rows.PLACES, **row)
            key = (place.filename, *info[:3], place.scopes[2], called.name)
            counter = self._counters.setdefault(key, len(self._counters))
            return len(self._places) - 1, place.traits, place.arithmetic, counter

    def before(
        self,
        head: tuple[int, ...],
        function: Any,
        values: list[Any],
        keywords: tuple[str, ...] | None,
        reusable: int,
        formers: list[tuple[Any, ...]] | None,
    ) -> Pending | None:
        """Called before the call or, with `formers`, after one that turned out not to be healthy."""
        pending, written = self._new_pending(head, keywords), head[-1]
        call, place, keywords, is_held = (
            pending.call,
            pending.place,
            pending.keywords,
            pending.is_held,
        )
        if place.target.name == "__call__" and is_held:  # kernels of one type share a place
            call.op, call.role = places.identify(place.target, function, values[0])
        if place.traits & Trait.NEVER_HELD and formers is None:
            if isinstance(values[0], np.ndarray):
                _taps.note_written(values[0])
            return None
        if call.role is Role.KERNEL or "output" in keywords or place.target.name == "__call__":
            written |= _further_writes(place.target, values, keywords) if is_held else 0
        self._read_operands(pending, values, written, reusable, formers)
        self._settle_role(pending, values)
        self._log.before(call)
        return pending

    def _new_pending(self, head: tuple[int, ...], keywords: tuple[str, ...] | None) -> Pending:
        place_id, ordinal, call_id, step, run, time_ns, is_listed, is_held, _ = head
        place = self._places[place_id]
        where = place.filename, place.info.lineno
        call = MeasuredCall(
            call_id, place.op, place.role, *where, [], [], ordinal, step, run, time_ns
        )
        call.listed, call.indexing = bool(is_listed), bool(place.traits & Trait.INDEXES)
        call.wording, call.package, call.scopes = place.wording, place.package, place.scopes
        call.lines = place.info.first_line, place.info.last_line
        call.follows_last = call.foreign = place.scopes[0].partition(".")[0] == "torch"
        return Pending(call, place, bool(is_held), keywords=keywords or ())

    def _read_operands(
        self, pending: Pending, values: list[Any], written: int, reusable: int, formers: Any
    ) -> None:
        call, place, reader = pending.call, pending.place, self.reader
        is_late = formers is not None
        formers = [Former._make(former) for former in formers or ()]
        by_id = {id(former.array): former for former in formers if former.array is not None}
        pending.is_of_array = bool(values) and reader.sight(type(values[0])) is Sight.ARRAY
        unread = _destinations(pending, values, written)
        for position, value in enumerate(values):
            bit = 1 << position
            is_simple = type(value) in (int, float, bool, str, complex) or value is None
            pending.arguments.append(value if is_simple or _is_axes(value) else None)
            gone = [
                x
                for x in formers
                if x.position == position and (x.array is None or not pending.is_held)
            ]
            for former in gone:
                self._add_former(pending, former, position, bool(written & bit))
            if gone or (pending.region is not None and position == 1):
                continue
            if not pending.is_held and is_late and isinstance(value, type):
                call.follows_last |= package_of(value) == "torch"  # the taps kept only its type
                call.foreign |= call.follows_last or hasattr(value, "__array__")
                continue
            for item in (
                effects.leaves(value) if isinstance(value, list | tuple | dict) else (value,)
            ):
                sight = (
                    Sight.NOTHING if type(item) in (int, float, str) else reader.sight(type(item))
                )
                if sight is not Sight.ARRAY:
                    self._add_other(pending, item, sight, position)
                    continue
                is_container = reader.is_container(item)
                is_written = bool(written & bit) and not isinstance(item, np.generic)
                if is_container and position == 0 and place.target.form is not Form.FUNCTION:
                    with suppress(TypeError):
                        pending.receiver = weakref.ref(item)
                is_written &= not (is_container and place.target.form is Form.METHOD)
                parts = reader.parts(item)
                call.foreign |= not parts and not (call.indexing and position)
                for part in parts:
                    if not reusable & bit:
                        pending.arrays.insert(0, part.array)
                    if is_written and not is_container:
                        pending.written.append(part.array)
                    if not unread & bit:
                        tensor = self._input(
                            pending, part, by_id.get(id(item)), is_written, reusable & bit
                        )
                        tensor.position = position if item is value else -1
        if pending.written and pending.region is None:  # a destination may be an input too
            buffers = list(map(reader.buffer, pending.written))
            for tensor in call.inputs:
                tensor.written |= tensor.buffer in buffers
        call.foreign &= not any(tensor.labels for tensor in call.inputs)  # such as a column of keys

    def _input(
        self,
        pending: Pending,
        part: Part,
        former: Former | None,
        is_written: bool,
        is_reusable: int,
    ) -> Tensor:
        call, traits = pending.call, pending.place.traits
        tensor = self.reader.tensor(part, is_written or bool(is_reusable))
        # A destination may share its memory with another operand.
        tensor.written |= isinstance(part.array, np.ndarray) and bool(former and former.is_lost)
        if former:
            _recall(tensor, former)
        is_rationed = (
            traits & Trait.OPAQUE
            and not traits & Trait.WRITES_ARGUMENTS
            and call.run >= RATIONED_PASSES
        )
        is_dear = tensor.nbytes > RATIONED_BYTES and tensor.device == "host" and not tensor.written
        if (
            is_dear
            and not former
            and (is_rationed or (tensor.labels and call.run >= RATIONED_PASSES))
        ):
            if not (call.listed and call.call_id >= 0) or tensor.labels:
                tensor.note, tensor.values = RATIONED, None
        if is_reusable:
            pending.reused.append(tensor.buffer)
        elif not isinstance(part.array, np.generic):
            pending.watched.append((tensor, part))
        is_wanted = len(call.inputs) < MAX_TENSORS or tensor.shape or not np.isfinite(part.array)
        call.inputs += [tensor] * bool(is_wanted)
        return tensor

    def _add_former(
        self, pending: Pending, former: Former, position: int, is_written: bool
    ) -> None:
        if former.array is None:
            tensor = Tensor(
                former.dtype, former.shape, "host", Buffer(), None, None, written=former.is_lost
            )
            _recall(tensor, former)
            pending.call.inputs.append(tensor)
        else:
            tensor = self._input(pending, Part(former.array), former, is_written, 0)
            pending.written += [former.array] * is_written
        tensor.position = position

    def _add_other(self, pending: Pending, item: Any, sight: Sight, position: int) -> None:
        call = pending.call
        if isinstance(item, float | complex) or (type(item) is int and item == 0):
            is_key = position == 1 and pending.place.traits & (Trait.INDEXES | Trait.SETS_ITEM)
            is_wanted = len(call.constants) < MAX_LISTED_NUMBERS or is_nonfinite_number(item)
            if is_wanted and not (is_key and pending.is_of_array):
                call.constants = call.constants or []
                call.constants.append(item)  # type: ignore[attr-defined]
        elif sight is Sight.OBJECT:
            pending.objects += [item] * pending.is_held
        elif package_of(type(item)) == "torch":
            call.follows_last = call.foreign = True
        elif hasattr(type(item), "__array__"):
            call.foreign = True

    def _settle_role(self, pending: Pending, values: list[Any]) -> None:
        call, place = pending.call, pending.place
        if call.role is Role.LOAD and call.inputs:
            call.role = Role.ELEMENTWISE if len(call.inputs) == 1 else Role.COMPUTE
        elif place.traits & Trait.SETS_ITEM and pending.region is None:
            call.role = Role.COMPUTE
        elif not (call.inputs or pending.objects) and place.traits & Trait.OPAQUE:
            has_numbers = call.constants or any(type(value) is int for value in values)
            names_a_source = any(type(value) is str for value in values[:2])
            if place.is_class or names_a_source or not has_numbers or not pending.is_held:
                call.role = Role.LOAD
        if nonfinite := list(filter(is_nonfinite_number, call.constants)):
            known = [] if place.spells_nonfinite else map(self.reader.known_number, nonfinite)
            call.sources = [buffer for buffer in known if buffer]
        if nonfinite or call.role is Role.LOAD:
            call.spelled = place.spells_nonfinite
        has_list = any(type(value) in (list, tuple) for value in values)
        if call.role is Role.ELEMENTWISE and has_list and len(call.constants) < MAX_LISTED_NUMBERS:
            with suppress(ValueError, OverflowError):  # the call itself will say what is wrong
                call.constant_arrays = [np.array(x, complex) for x in values if _is_numbers(x)]

    def after(self, pending: Pending, result: Any, events: list[Any] | None) -> int:
        """Returns the traits of the call's place, of which some may be new."""
        call, place = pending.call, pending.place
        if call.op == "launch":  # a CUDA graph, which may write to anything
            _taps.restamp_all()
        older = self._read_outputs(pending, result)
        if not call.outputs and call.run >= RATIONED_PASSES:
            place.traits |= Trait.BARREN
        if not call.outputs and call.call_id < 0:
            call.listed = False
        self._log.meter.read_host_outputs(call)
        if any(tensor.is_nonfinite for tensor in (*call.inputs, *call.outputs)):
            self._look_closer(pending, result, events or [])
        self._ask_for_review(pending, older)
        arrays, pending.arrays = pending.arrays, []
        pending.written, pending.watched, pending.objects = [], [], []
        self._log.after(call)
        if events and _has_given_up(result):
            self.results.gave_up(call, [event for event in events if type(event) is Buffer])
        if self._lane is None and call.run >= RATIONED_PASSES - 1 and call.outputs:
            self._lane = Lane.open(
                self._session, self._log, call.outputs[0].device, self._from_lane
            )
        pending.arrays = arrays
        return place.traits

    def _read_outputs(self, pending: Pending, result: Any) -> list[Tensor]:
        """Adds the outputs to the call, and returns those that are older than the recording."""
        call, place, reader = pending.call, pending.place, self.reader
        changed = [Part(array) for array in pending.written] + self._changed(pending, result)
        were_older = [_taps.note_written(owner_of(part.array)) for part in changed]
        if pending.region is not None and changed:
            changed[0] = Part(changed[0].array[pending.region])
        written = {id(part.array): reader.tensor(part, True) for part in changed}
        buffers = [tensor.buffer for tensor in written.values()]
        for tensor, was_older in zip(
            map(written.get, (id(p.array) for p in changed)), were_older, strict=True
        ):
            tensor.buffer.is_older |= was_older  # type: ignore[union-attr]
        outputs: dict[int, Tensor] = {}
        numbers = []
        for item in self._returned(pending, result):
            if type(item) in (float, complex):
                numbers.append(item)
                continue
            for part in reader.parts(item):
                tensor = written.get(id(part.array)) or reader.tensor(part)
                if tensor.buffer in pending.reused:
                    _taps.note_written(part.array)
                    tensor = reader.tensor(part, True)
                if tensor.buffer in buffers and tensor.labels:  # the container's view of the same
                    written = {k: t for k, t in written.items() if t.buffer is not tensor.buffer}
                tensor.written |= tensor.buffer in buffers
                if len(outputs) < MAX_TENSORS or tensor.shape or not np.isfinite(part.array):
                    outputs[id(part.array) if item is part.array else id(tensor)] = tensor
                call.gives_number |= isinstance(item, np.generic)
        call.outputs += (outputs | written).values()
        if nonfinite := list(filter(is_nonfinite_number, numbers)):
            call.outputs.append(reader.number(nonfinite[0]))
            call.gives_number = True
        if call.run >= RATIONED_PASSES:
            given = [tensor.buffer for tensor in call.inputs if tensor.note == RATIONED]
            for tensor in call.outputs:
                if tensor.buffer in given and tensor.nbytes > RATIONED_BYTES and not tensor.written:
                    tensor.note, tensor.values = RATIONED, None
        return [tensor for tensor in call.outputs if tensor.written and tensor.buffer.is_older]

    def _returned(self, pending: Pending, result: Any) -> Iterator[Any]:
        """The arrays, containers and numbers that the call gave, or that it left in a container."""
        reader, place = self.reader, pending.place
        if result is None:
            is_store = place.traits & Trait.SETS_ITEM or place.target.form is Form.SETATTR
            receiver = pending.receiver and pending.receiver()
            if receiver is None and is_store and pending.objects:  # as in `table.loc[key] = value`
                receiver = getattr(pending.objects[0], "obj", None)
            if receiver is not None and reader.is_container(receiver):
                yield receiver
            return
        for item in (
            effects.leaves(result) if isinstance(result, list | tuple | dict) else (result,)
        ):
            sight = Sight.NOTHING if type(item) in (int, float, str) else reader.sight(type(item))
            if sight is Sight.ARRAY or type(item) in (float, complex):
                yield item
            elif sight is Sight.OBJECT and not place.traits & (Trait.BARREN | Trait.INDEXES):
                for _, inner in reader.inside(item, 1, private=False):
                    if isinstance(inner, np.generic) or _taps.was_born(inner):
                        yield inner

    def _changed(self, pending: Pending, result: Any) -> list[Part]:
        """The inputs that the call wrote to, though nothing had said that it would."""
        call, place, changed = pending.call, pending.place, []
        is_opaque = place.traits & Trait.OPAQUE
        for tensor, part in pending.watched:
            if tensor.written and pending.written:
                continue
            if tensor.device != "host":
                # Such as a kernel of Numba's.
                is_kernel = not pending.is_held and (result is None or result is part.array)
                if is_kernel or (
                    part.array is result and any(x is False for x in pending.arguments)
                ):
                    call.role, tensor.written = Role.KERNEL if is_kernel else call.role, True
                    tensor.values = None
                    changed.append(part)
                continue
            is_suspect = (
                is_opaque or tensor.written or (part.array is result and len(pending.arguments) > 1)
            )
            if not (is_suspect and (before := tensor.reading.statistics)):
                changed += [part] * bool(tensor.written)
                continue
            with suppress(Unreadable):
                now = self.reader.tensor(part).values
                if now and repr(now.statistics()) != repr(before):
                    place.traits |= Trait.WRITES_ARGUMENTS if is_opaque else 0
                    if tensor.values and not tensor.values.is_copy:
                        tensor.values = None
                    tensor.written = True
                    changed.append(part)
        return changed

    def _look_closer(self, pending: Pending, result: Any, events: list[Any]) -> None:
        """Gathers what is needed only to explain NaN or inf."""
        call, reader = pending.call, self.reader
        caller, frame_id, token, outer_events = _taps.enclosing() or (None, 0, None, None)
        call.surroundings = CallSurroundings(
            events, None if caller is None else self._places[caller], frame_id
        )
        call.sources = [*call.sources, *(event for event in events if type(event) is Buffer)]
        call.around = around(token, outer_events)
        if not any(tensor.is_nonfinite for tensor in call.outputs):
            return
        for tensor, part in pending.watched:
            if tensor.note == RATIONED:
                tensor.note, tensor.values = "", reader.tensor(part).values
        inner = [
            x
            for item in pending.objects
            if item is not result
            for _, x in reader.inside(item, 4, True)
        ]
        if call.gives_number:
            call.constants = [*call.constants, *filter(is_nonfinite_number, inner)]
        arrays = [x for x in inner if reader.sight(type(x)) is Sight.ARRAY][:MAX_TENSORS]
        call.hidden = [t for x in arrays for t in reader.tensors(x) if t.device == "host"]
        self._log.meter.read_host([*call.inputs, *call.hidden])
        if call.indexing and not call.inputs:  # reading an attribute makes nothing
            call.role = Role.LOAD

    def _ask_for_review(self, pending: Pending, older: list[Tensor]) -> None:
        call, place = pending.call, pending.place
        output = call.outputs[0] if call.outputs else None
        operands = None
        if (
            output
            and output.dtype.kind in "iu"
            and place.arithmetic
            and not place.traits & Trait.HAS_WRAPPED
        ):
            operands = _arithmetic_operands(pending)
        is_widened = output and output.device != "host" and output.dtype == np.float64
        if (
            is_widened
            and place.arithmetic is not Arithmetic.CAST
            and "dtype" not in pending.keywords
        ):
            self._numbers.examine_promotion(call, place)
        has_suspicion = any(tensor.buffer.suspicion for tensor in call.inputs)
        if (
            operands
            or older
            or has_suspicion
            or (output and output.device != "host" and output.dtype.kind in "iu")
        ):
            names = [self.results.name_of(tensor.buffer) for tensor in older]
            call.review = functools.partial(
                self._review, place, operands, list(zip(older, names, strict=True))
            )
            is_first = call.run < RATIONED_PASSES or output is None or output.device == "host"
            call.needs_values = bool(operands) and bool(
                is_first or place.traits & Trait.AVOIDS_LANE
            )

    def _review(
        self, place: Place, operands: Any, older: list[tuple[Tensor, str]], call: MeasuredCall
    ) -> None:
        self._numbers.follow(call)
        if operands:
            self._numbers.examine_integers(call, place, *operands)
        for output, name in older:
            before = [t.reading.statistics for t in call.inputs if t.buffer is output.buffer]
            is_same = before and repr(before[0]) == repr(output.reading.statistics)
            if output.buffer.is_older and not (is_same and output.device != "host"):
                output.buffer.is_older = False
                self._numbers.changed_in_place(call, place, name or _root(call.wording().target))

    def _from_lane(
        self,
        head: tuple[int, ...],
        arguments: list[Any],
        keywords: Any,
        inputs: list[Tensor],
        outputs: list[Tensor],
    ) -> MeasuredCall:
        """A call that has long ended, and whose statistics turn out to need a closer look."""
        pending = self._new_pending(head, keywords)
        pending.arguments, pending.call.inputs, pending.call.outputs = arguments, inputs, outputs
        pending.region = (...,) if pending.place.traits & Trait.SETS_ITEM else None
        pending.is_of_array = True
        for position, argument in enumerate(arguments):
            self._add_other(pending, argument, Sight.NOTHING, position)
        self._settle_role(pending, arguments)
        self._ask_for_review(pending, [])
        return pending.call

    def handed_back(self, value: Any, events: list[Any], caller_frame: int) -> None:
        """A function of the user's returns a value that may hold NaN or inf, beneath a call."""
        frame = sys._getframe(1)
        if len(events) >= MAX_HANDED_BACK or callback_frame(frame, caller_frame) is not frame:
            return
        for item in effects.leaves(value):
            if is_nonfinite_number(item) and not self.reader.known_number(item):
                events += self.results.buffer_of_pythons(item, frame)
            for tensor in self.reader.tensors(item):
                if tensor.buffer.taints and tensor.buffer not in events:
                    events.append(tensor.buffer)


def around(token: Pending | None, events: list[Any] | None) -> list[Buffer]:
    """The buffers that have gone into a running call, or that its callbacks have handed back."""
    given = [tensor.buffer for tensor in token.call.inputs] if token else []
    return [*given, *(event for event in events or () if type(event) is Buffer)]


def _recall(tensor: Tensor, former: Former) -> None:
    tensor.version = None
    if former.copy is not None:
        tensor.values = HostValues(former.copy, is_copy=True)
        return
    if former.is_lost:
        tensor.values = None
    if former.statistics:
        tensor.reading.statistics = Statistics._make(former.statistics)


def _destinations(pending: Pending, values: list[Any], written: int) -> int:
    """A bit for each operand that the call does not read. Also finds the region that it writes."""
    traits = pending.place.traits
    if (
        traits & Trait.SETS_ITEM
        and hasattr(type(values[0]), "strides")
        and not isinstance(values[0], np.ma.MaskedArray)
    ):
        pending.region = _region(values[1])
        return int(pending.region is not None)
    found = int(bool(traits & Trait.SKIPS_FIRST))
    if "where" in pending.keywords:
        return found & ~written
    if traits & Trait.IS_UFUNC or (
        pending.call.role is Role.ELEMENTWISE and pending.place.target.name == "__call__"
    ):
        found |= written & ~pending.place.has_receiver
    if "out" in pending.keywords:
        found |= 1 << len(values) - len(pending.keywords) + pending.keywords.index("out")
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


def _arithmetic_operands(pending: Pending) -> tuple[list[integers.Operand], Any] | None:
    """The operands of integer arithmetic, and the call's other arguments, if all are known."""
    place, arguments = pending.place, pending.arguments
    first = 2 if place.traits & Trait.SETS_ITEM else int(bool(place.traits & Trait.SKIPS_FIRST))
    end, split = (
        first + integers.operand_count(place.arithmetic),
        len(arguments) - len(pending.keywords),
    )
    operands: list[integers.Operand] = []
    for position in range(first, end) if end <= split else ():
        tensors = [tensor for tensor in pending.call.inputs if tensor.position == position]
        if len(tensors) == 1 or (not tensors and type(arguments[position]) in (int, float, bool)):
            operands.append(tensors[0] if tensors else arguments[position])
    if len(operands) < end - first or "where" in pending.keywords or len(pending.call.outputs) > 1:
        return None
    return operands, (
        arguments[end:split],
        dict(zip(pending.keywords, arguments[split:], strict=True)),
    )


def _has_given_up(result: Any) -> bool:
    """SciPy's solvers say so in their result, and leave out the NaN that stopped them."""
    return isinstance(result, dict) and dict.get(result, "success", True) is False


def _root(target: str) -> str:
    return re.sub(r"\[.*", "", target)


def _is_axes(value: Any) -> bool:
    return type(value) is tuple and all(type(item) is int for item in value)


def _is_numbers(item: Any) -> bool:
    if type(item) in (list, tuple):
        return all(map(_is_numbers, item))
    return type(item) in (bool, int, float, complex)
