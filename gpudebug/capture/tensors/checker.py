"""The Python side of checking calls: all that is not plainly healthy to the taps in C."""

import json
import sys
from collections.abc import Mapping
from types import FrameType
from typing import Any

import numpy as np

from gpudebug.analysis.tensors.nonfinite.calls import NAN, Buffer, MeasuredCall, Role, Tensor
from gpudebug.capture.calls import _taps, effects
from gpudebug.capture.calls.syntax import SiteInfo
from gpudebug.capture.session_writer import SessionWriter
from gpudebug.capture.tensors import places
from gpudebug.capture.tensors.arrays import ArrayReader, is_nonfinite_number
from gpudebug.capture.tensors.codes import Trait
from gpudebug.capture.tensors.containers import indexed_by, is_wrapper
from gpudebug.capture.tensors.hidden_inputs import read_inside_objects, settle_role_without_inputs
from gpudebug.capture.tensors.inputs import Former, Inputs, is_constant, settle_role
from gpudebug.capture.tensors.lane import Lane
from gpudebug.capture.tensors.log import TensorLog
from gpudebug.capture.tensors.meter import RATIONED_PASSES
from gpudebug.capture.tensors.numbers import Numbers
from gpudebug.capture.tensors.outputs import read_outputs
from gpudebug.capture.tensors.pending import Pending, around, handed_back
from gpudebug.capture.tensors.places import Place
from gpudebug.capture.tensors.results import Results
from gpudebug.capture.tensors.surroundings import CallSurroundings, callback_frame
from gpudebug.errors import GpudebugError
from gpudebug.log import get_logger
from gpudebug.store import tensor_rows
from gpudebug.store.calls import Target
from gpudebug.store.tables.tensors import RATIONED

MAX_FAULTS = 20
MAX_HANDED_BACK = 16


class Checker:
    """Passes the calls that the taps in C cannot clear to the `TensorLog`.

    The taps call its methods in the user's thread, with allocations muted and tracing paused. A
    `GpudebugError` from one is raised in the user's frame. After any other error the call goes
    unchecked, and after a few of them all do.
    """

    def __init__(self, session: SessionWriter, log: TensorLog) -> None:
        self._session = session
        self._log = log
        self._places: list[Place] = []
        self._counters: dict[object, int] = {}
        self._targets: Mapping[int, Target] = {}
        self.reader = ArrayReader(session, log, self._places)
        self.results = Results(session, log, self.reader, self._places)
        self._numbers = Numbers(session, log.expected, self.results.name_of)
        self._faults = 0
        self._lane: Lane | None = None
        self.sight = self.reader.sight
        self.shown = self.results.shown
        log.expected.buffers_of = self.results.buffers_of

    def start(self, targets: Mapping[int, Target]) -> None:
        """`targets` is the tracer's, by the numbers that the taps know."""
        self._targets = targets
        path = self._session.entry.path / tensor_rows.FILE
        _taps.start_checking(self, Buffer, bytes(path), self._log.counts)

    @property
    def modules(self) -> set[str]:
        """Those that the user's code has called into."""
        return {place.scopes[0] for place in self._places}

    def failed(self, error: BaseException) -> bool:
        """Handles an error that a method below raised. Returns whether the user should see it."""
        if isinstance(error, GpudebugError) or not isinstance(error, Exception):
            return True
        self._faults += MAX_FAULTS if isinstance(error, MemoryError) else 1
        if self._faults >= MAX_FAULTS:
            _taps.stop_checking()
            self._log.has_failed = True
        get_logger("CAPTURE").debug("Checking a call failed", exc_info=error)
        if isinstance(error, MemoryError):
            self._session.note("unseen", "Later calls were not checked, for lack of memory.")
        else:
            self._session.note("fault", f"Checking a call failed: {type(error).__name__}: {error}")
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
            words = place.wording()
            row["names"] = json.dumps(["", words.target, *words.operands])
            self._session.append(tensor_rows.PLACES, expression=words.expression, **row)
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
        """Called before the call or, with `formers`, once it has turned out not to be healthy."""
        pending = Pending.begin(self._places, head, keywords)
        call, place = pending.call, pending.place
        if formers is None and place.traits & Trait.NEVER_HELD:
            if isinstance(values[0], np.ndarray):
                _taps.note_written(values[0])
            return None
        if place.traits & Trait.SETS_ITEM and self._fills_a_container(call, values):
            return None
        if place.target.name == "__call__" and pending.is_held:  # kernels of a type share a place
            call.op, call.role = places.identify(place.target, function, values[0])
        known = None if formers is None else list(map(Former._make, formers))
        Inputs(self.reader, pending, head[-1], reusable, known).read(values)
        self._log.before(call)
        return pending

    def _fills_a_container(self, call: MeasuredCall, values: list[Any]) -> bool:
        """A loop of `series[i] = number` is not worth a pass over the series each time."""
        is_number = type(values[-1]) is int or (
            isinstance(values[-1], float) and abs(values[-1]) < 1e38
        )
        return (
            call.run >= RATIONED_PASSES and bool(is_number) and self.reader.is_container(values[0])
        )

    def after(
        self,
        pending: Pending,
        result: Any,
        events: list[Any] | None,
        divisions: tuple[tuple[int, int], ...],
    ) -> int:
        """Returns the traits of the call's place, of which some may be new.

        `events` are the warnings during the call, and what its callbacks handed back.
        """
        call, place = pending.call, pending.place
        call.divisions = divisions
        if call.op == "launch":  # a CUDA graph, which may write to anything
            _taps.restamp_all()
        read_outputs(self.reader, pending, result)
        if not call.outputs:
            place.traits |= Trait.BARREN * (call.run >= RATIONED_PASSES)
            call.listed &= call.call_id >= 0
        if call.role is not Role.ALLOCATE:
            self._log.meter.read_host(call.outputs)
        if any(tensor.is_nonfinite for tensor in (*call.inputs, *call.outputs)):
            self._look_closer(pending, result, events or [])
        elif self._log.lineage.unused and call.outputs and any(map(is_wrapper, pending.objects)):
            read_inside_objects(self.reader, pending, result)
            self._log.meter.read_host(list(call.hidden))
        self._numbers.ask_for_review(pending)
        changed = pending.changed(result)
        if changed is not None and (name := self.results.name_of_container(changed)):
            self._numbers.examine_container(pending, name)
        pending.written, pending.watched, pending.objects = [], [], []  # `arrays` frees them
        pending.texts = []
        self._log.after(call)
        if events and CallSurroundings(events, None, 0).has_warned:
            self._log.note_warning()
        if events and _has_given_up(call, result):
            self.results.gave_up(call, handed_back(events))
        if self._lane is None and call.run >= RATIONED_PASSES - 1 and call.outputs:
            device = call.outputs[0].device
            self._lane = Lane.open(self._session, self._log, device, self._from_lane)
        return place.traits | Trait.WAS_ROUTINE * call.is_routine

    def _look_closer(self, pending: Pending, result: Any, events: list[Any]) -> None:
        """Gathers what is needed only to explain NaN or inf."""
        call = pending.call
        _, _, outer, outer_events = _taps.enclosing() or (None, 0, None, None)
        call.surroundings = self._surroundings(events)
        call.sources = [*call.sources, *handed_back(events)]
        call.around = around(outer, outer_events)
        if _has_solved_cleanly(call, result):  # its infs are such as an absent bound
            call.private_from = 0
        if not any(tensor.is_nonfinite for tensor in call.outputs):
            call.only_wraps = is_wrapper(result) or indexed_by(result) is not None
            return
        self._forget_overwritten(pending)
        for tensor, part in pending.watched:
            if tensor.note == RATIONED:
                tensor.note, tensor.values = "", self.reader.tensor(part).values
        read_inside_objects(self.reader, pending, result)
        self._log.meter.read_host([*call.inputs, *call.hidden])
        settle_role_without_inputs(pending)

    def _surroundings(self, events: list[Any]) -> CallSurroundings:
        place_id, frame_id, *_ = _taps.enclosing() or (None, 0)
        caller = None if place_id is None else self._places[place_id]
        return CallSurroundings(events, caller, frame_id)

    def _forget_overwritten(self, pending: Pending) -> None:
        """Where `a[key] = value` brings the only NaN that is left, an earlier source is gone."""
        call = pending.call
        if pending.region is None or call.run >= RATIONED_PASSES or not pending.written:
            return
        output, array = call.outputs[0], pending.written[0]
        is_own = any(tensor.buffer is output.buffer for tensor in call.inputs)
        if output.device == "host" and output.buffer.taints and not is_own:
            (whole,) = self.reader.tensors(array)
            self._log.meter.read_host([whole])
            for kind in list(output.buffer.taints) if whole.whole else ():
                if whole.count(kind) == output.count(kind):
                    del output.buffer.taints[kind]

    def _from_lane(
        self,
        head: tuple[int, ...],
        arguments: list[Any],
        keywords: Any,
        inputs: list[Tensor],
        outputs: list[Tensor],
    ) -> MeasuredCall:
        """A call that has long ended, and whose statistics turn out to need a closer look."""
        pending = Pending.begin(self._places, head, keywords)
        pending.arguments, pending.call.inputs, pending.call.outputs = arguments, inputs, outputs
        pending.region = (...,) if pending.place.traits & Trait.SETS_ITEM else None
        has_key = pending.place.traits & (Trait.SETS_ITEM | Trait.INDEXES)
        settle_role(self.reader, pending, list(filter(is_constant, arguments[2 * bool(has_key) :])))
        self._numbers.ask_for_review(pending)
        return pending.call

    def handed_back(self, value: Any, events: list[Any], caller_frame: int) -> None:
        """A function of the user's returns a value that may hold NaN or inf, beneath a call.

        Without a `caller_frame`, that call is waiting in another thread.
        """
        frame = sys._getframe(1)
        is_callback = not caller_frame or callback_frame(frame, caller_frame) is frame
        if len(events) >= MAX_HANDED_BACK or not is_callback:
            return
        for item in effects.leaves(value):
            if is_nonfinite_number(item) and not self.reader.known_number(item):
                events += self.results.buffer_of_pythons(item, frame, self._surroundings([]))
            for tensor in self.reader.tensors(item):
                if tensor.buffer.taints and tensor.buffer not in events:
                    events.append(tensor.buffer)


def _success(result: Any) -> object:
    return dict.get(result, "success") if isinstance(result, dict) else None


def _has_solved_cleanly(call: MeasuredCall, result: Any) -> bool:
    is_clean = not (call.sources or call.has_warned or any(t.count(NAN) for t in call.outputs))
    return is_clean and _success(result) is True


def _has_given_up(call: MeasuredCall, result: Any) -> bool:
    """SciPy's solvers leave out the NaN that stopped them. They say so, or give an inf for it."""
    if isinstance(result, dict):
        return _success(result) is False
    made = (taint.origin for tensor in call.outputs for taint in tensor.buffer.taints.values())
    return any(o.call_id == call.call_id and o.alarming and not o.excuse for o in made)
