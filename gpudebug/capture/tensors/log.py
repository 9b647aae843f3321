"""Takes each call's tensors from a library's adapter to the recording, in execution order."""

import array
import functools
import heapq
import json
import threading
import weakref
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from gpudebug.analysis.tensors.nonfinite.calls import (
    INF,
    NAN,
    Buffer,
    HostValues,
    MeasuredCall,
    Role,
    Tensor,
)
from gpudebug.analysis.tensors.nonfinite.lineage import Lineage
from gpudebug.analysis.tensors.nonfinite.origins import Cause, Excuse, Origin, explanation
from gpudebug.analysis.tensors.nonfinite.taints import Taint
from gpudebug.capture.calls.borrowed import Unreadable
from gpudebug.capture.session_writer import SessionWriter
from gpudebug.capture.tensors.codes import BEGUN, CHECKED, TAINTED, UNLOGGED
from gpudebug.capture.tensors.expected import Expected
from gpudebug.capture.tensors.keeper import Keeper
from gpudebug.capture.tensors.meter import RATIONED_PASSES, Meter
from gpudebug.capture.tensors.workspace import DeviceValues
from gpudebug.cuda_errors import sticky_raised
from gpudebug.errors import GpudebugError, NonFiniteError
from gpudebug.store.tables.nonfinite import CHECKS, ORIGINS
from gpudebug.store.tables.tensors import RATIONED, RECIPES, TENSORS, shape_text
from gpudebug.store.tensors.dtypes import dtype_name

BATCH_CALLS = 256
BATCH_NS = 250_000_000
# After FULL_CALLS calls, only a shrinking sample of calls gets rows. All are still checked.
FULL_CALLS = 20_000
STRETCH_CALLS = 100
# The first few origins of each kind and cause have their tensors kept at once. Small ones of later
# origins wait in memory, in case those turn out to matter.
KEPT_ORIGINS = 4
MAX_WAITING_ORIGINS = 32
MAX_WAITING_BYTES = 4 << 20
OVERWRITTEN = "not kept: the call overwrote it, and it was too large to copy first"

GONE = "not kept: it was gone by the time that its call was found to matter"

_shape_text = functools.lru_cache(maxsize=1024)(shape_text)
_dtype_name = functools.lru_cache(maxsize=256)(dtype_name)
_NO_BUFFER = Buffer()


class Held(NamedTuple):
    """A tensor of another library, as found in a variable."""

    tensor: Tensor
    role: str = ""  # "loss", "gradient" or "weight"


class TensorLog:
    """Measures each call's tensors, looks for the origin of NaN and inf, and writes the rows.

    An adapter calls `before` and `after` around each call that it cannot clear by itself. Calls on
    a device wait in a batch until their statistics are fetched, and are then judged in order.
    """

    def __init__(self, session: SessionWriter) -> None:
        self.meter = Meter(session)
        self.expected = Expected(session.options.ignore)
        self.lineage = Lineage(self.expected)
        self.lock = threading.RLock()
        self.counts = array.array("q", [0, 0, -1, 0])  # shared with the taps; see codes.py
        # Takes another library's tensor or model apart, and gives None for anything else.
        self.parts_of: Callable[[Any], Iterable[tuple[str, Held]] | None] = lambda value: None
        # The calls that the lane has fetched and found suspect, in the order in which they ended.
        self.take_deferred: Callable[[], list[MeasuredCall]] = list
        self.has_failed = self.has_unexplained = self.has_seen_results = False
        self.has_warned = False  # NumPy has, inside a library
        self._session = session
        self._keeper = Keeper(session)
        self._waiting: deque[MeasuredCall] = deque()
        self._kept_for: Counter[Hashable] = Counter()
        self._usual: dict[Hashable, tuple[int, int]] = {}  # by place, its last NaN and inf
        self._written: set[int] = set()  # the origins that have a row
        self._with_values: weakref.WeakSet[Origin] = weakref.WeakSet()
        self._may_stop = session.options.stop_on_nan
        self._closed = False

    @property
    def may_select(self) -> bool:
        return self._keeper.may_select

    def listing(self, ordinal: int, listed_bytes: int = 0) -> tuple[bool, int]:
        """Whether this call gets rows even if it is healthy, and up to which that is so."""
        stretch = ordinal // STRETCH_CALLS
        until = (stretch + 1) * STRETCH_CALLS
        if self._session.is_crowded(TENSORS, listed_bytes):
            self._session.note_bound("info", "later tensors are checked for NaN, but not listed")
            return False, 2 * until
        if ordinal < FULL_CALLS:
            return True, until
        self._session.note(
            "unseen",
            f"After {FULL_CALLS:,} calls, the table of tensors lists only a sample. "
            "Every call was still checked for NaN and inf.",
        )
        stride = 4 << (ordinal // FULL_CALLS).bit_length()
        if stretch % stride == 0:
            return True, until
        return False, until if self.may_select else (stretch // stride + 1) * stride * STRETCH_CALLS

    def new_call(self, op: str, role: Role, filename: str, lineno: int) -> MeasuredCall:
        """A call that the taps have not numbered."""
        counts = self.counts
        counts[UNLOGGED] -= 1
        counts[BEGUN] += 1
        call = MeasuredCall(counts[UNLOGGED], op, role, filename, lineno, [], [], counts[BEGUN] - 1)
        call.time_ns, call.listed = self._session.now_ns(), self.listing(call.ordinal)[0]
        return call

    def before(self, call: MeasuredCall) -> None:
        with self.lock:
            if self._closed:
                return
            call.selected = self._keeper.selects(call, call.ordinal)
            self.meter.read_inputs(call.inputs, call.indexing, self._repeats(call))
            lost = [t for t in call.inputs if t.written and t.values and not t.values.is_copy]
            if lost and call.selected and self.meter.fetch():
                self._keep(call.op, lost, [], urgent=False)
            for tensor in lost:
                tensor.values = None

    def after(self, call: MeasuredCall) -> None:
        """Raises NonFiniteError if the user asked to stop at this call."""
        with self.lock:
            if self._closed or not (call.inputs or call.outputs):
                return
            self.counts[CHECKED] += 1
            tensors = [*call.inputs, *call.outputs]
            if call.role is Role.ALLOCATE:
                for output in call.outputs:
                    output.values = None
            for tensor in call.inputs:  # a nested call, or another thread, may have ended the batch
                if isinstance(tensor.values, DeviceValues) and tensor.values.expired:
                    tensor.values = None
            wrote = any(
                t.written or all(t.buffer is not i.buffer for i in call.inputs)
                for t in call.outputs
            )
            may_produce = wrote and any(t.dtype.kind not in "biu" for t in call.outputs)
            may_be_kept = call.selected or call.review or may_produce
            live = [t for t in tensors if t.values and not t.values.is_copy] if may_be_kept else []
            usual = self._usual.get(call.wording, (0, 0)) if self._repeats(call) else None
            self.meter.read_outputs(call, [] if self._may_stop else live, wrote, usual)
            call.ended_ns = self._session.now_ns()
            self._waiting.append(call)
            try:
                alarm = self._settle() if self._is_due(call, live) else None
            finally:
                for tensor in tensors:
                    _let_go(tensor)
                call.surroundings, call.hidden = None, ()
            self.counts[TAINTED] = bool(
                self.meter.busy or self.lineage.last_seen or self.has_warned
            )
            if alarm and self._may_stop:
                self._may_stop = False
                self.reach(Taint(alarm), "", always=True)
                raise NonFiniteError(explanation(alarm))

    def reach(
        self, taint: Taint, result: str, always: bool = False, holder: Tensor | None = None
    ) -> None:
        with self.lock:
            self.lineage.reach(taint, result, always, holder)
            self._write_origins(self.lineage.take_news())

    def reach_if_held(
        self, tensors: list[Tensor], result: str, role: str = "", only_loud: bool = False
    ) -> None:
        """Measures tensors whose buffers have a taint, since that may be in another part of them.

        A `role` makes even a fill an alarm: "loss", "gradient", "weight" or "fatal".
        """
        with self.lock:
            if self._closed or not tensors:
                return
            self.meter.read_inputs(tensors)
            self.meter.fetch()
            named = f"the {role} {result}".strip() if role not in ("", "fatal") else result
            for tensor in tensors:
                for kind, taint in tensor.buffer.taints.items():
                    always = bool(role) and (role != "weight" or kind == NAN)  # or it is a mask
                    if tensor.count(kind) and (always or taint.is_loud or not only_loud):
                        self.reach(taint, named, always, tensor)

    def note_warning(self) -> None:
        """From now on the taps show Python what is printed."""
        self.has_warned = self.counts[TAINTED] = True

    def flush(self) -> None:
        with self.lock:
            self._settle()

    def note_error(self, error: BaseException | None) -> None:
        if error and sticky_raised(error):
            self.meter.fail(error)

    def close(self, error: BaseException | None) -> None:
        with self.lock:
            self._closed = True
            self.note_error(error)
            try:
                if not self.meter.fetch():
                    self.meter.fail(RuntimeError("a stream was still capturing a graph."))
                self._settle()
                self._keeper.report_unmatched()
                for choice in self.expected.unmatched:
                    self._session.note(
                        "info", f"--ignore {choice} matched no NaN, inf or wrong integer."
                    )
                if self.has_seen_results and not (self.has_failed or self.meter.failed):
                    has_any = (
                        self.lineage.nonfinite_calls
                        or self.lineage.last_seen
                        or self.has_unexplained
                    )
                    row = {"calls": self.counts[CHECKED], "nonfinite": bool(has_any)}
                    self._session.append(CHECKS, True, **row, unexplained=self.has_unexplained)
            finally:
                self._waiting.clear()
                self.meter.close()
                self.parts_of = self.take_deferred = self.expected.buffers_of = None  # type: ignore[assignment]  # cycles

    def _repeats(self, call: MeasuredCall) -> bool:
        """Whether the call has run often enough that its values are not worth a wait."""
        return call.run >= RATIONED_PASSES and not (
            call.selected or call.needs_values or self._may_stop
        )

    def _is_due(self, call: MeasuredCall, live: list[Tensor]) -> bool:
        """Whether to wait for the devices now, while this call's arrays are still there."""
        if not self.meter.busy or self._may_stop or self.meter.half_full or call.surroundings:
            return True
        if len(self._waiting) >= BATCH_CALLS or call.time_ns - self._waiting[0].time_ns > BATCH_NS:
            return True
        if any(isinstance(t.values, DeviceValues) and not t.values.is_copy for t in live):
            return True
        on_host = any(isinstance(tensor.values, HostValues) for tensor in live)
        return on_host and (call.selected or call.needs_values or any(t.is_nonfinite for t in live))

    def _settle(self) -> Origin | None:
        """Checks and writes the waiting calls. Returns the first alarming origin among them."""
        if not self.meter.fetch():
            return None
        first = None
        if deferred := self.take_deferred():
            self._waiting = deque(
                heapq.merge(self._waiting, deferred, key=lambda call: call.ended_ns)
            )
        while self._waiting:
            origins = self._judge(self._waiting.popleft())
            first = first or next((origin for origin in origins if origin.alarming), None)
        self.meter.next_batch()
        return first

    def _judge(self, call: MeasuredCall) -> list[Origin]:
        """Writes the call's rows if they are wanted, and returns the origins that changed."""
        tensors = (*call.inputs, *call.outputs)
        self.counts[CHECKED] -= any(t.note not in ("", RATIONED) for t in call.outputs)
        is_plain = not (call.review or call.selected or call.role is Role.ALLOCATE)
        if is_plain and not any(
            t.is_nonfinite or t.buffer.is_followed for t in (*tensors, *call.hidden)
        ):
            if call.listed:
                self._write(call, False)
            return []
        for tensor in tensors:
            if isinstance(tensor.values, DeviceValues):
                found = None if self.meter.failed else tensor.values.once_fetched()
                tensor.values, tensor.samples = (
                    (None, found) if isinstance(found, dict) else (found, None)
                )
        for output in (tensor for tensor in call.outputs[:1] if tensor.device != "host"):
            self._usual[call.wording] = output.count(NAN), output.count(INF)
        origins = []
        try:
            origins = self.lineage.add(call)
            if call.explain:
                self._explain(call, call.explain, origins)
            self._hold_for_later(call)
            if call.review:
                call.review(call)
        except Unreadable as error:  # since it was measured
            self.meter.unreadable(error)
        own = [origin for origin in origins if origin.call_id == call.call_id]
        wanted = (origin for origin in own if origin.excuse is not Excuse.IGNORED)
        kinds = {(o.cause, o.kind) for o in wanted if o.cause is not Cause.UNINITIALISED}
        self._kept_for.update(kinds)
        most = {cause: KEPT_ORIGINS if cause is Cause.PRODUCED else 1 for cause, _ in kinds}
        if urgent := any(self._kept_for[cause, kind] <= most[cause] for cause, kind in kinds):
            for tensor in call.inputs:
                if not (tensor.values or tensor.reading.kept or tensor.note):
                    tensor.note = OVERWRITTEN if tensor.written else GONE
        elif own:
            self._hold_values(own[0], call)
        if urgent or call.selected:
            _note_axes(call, own[0] if own else None)
            self._keep(call.op, [*call.inputs, *call.extras], call.outputs, urgent)
        if own or call.listed or call.selected:
            self._write(call, bool(own))
        self._write_origins(origins)
        is_special = any(tensor.buffer.blank or tensor.buffer.suspicion for tensor in tensors)
        call.is_routine = not (origins or is_special or call.review or call.sources)
        return origins

    def _explain(self, call: MeasuredCall, explain: Any, listed: list[Origin]) -> None:
        made = (o for o in (*listed, *self.lineage.unlisted) if o.call_id == call.call_id)
        if own := [origin for origin in made if origin.cause is not Cause.UNINITIALISED]:
            explain(call, own)

    def _hold_for_later(self, call: MeasuredCall) -> None:
        for origin in self.lineage.unlisted:
            is_mask = origin.cause is Cause.ASKED and origin.kind == INF
            if origin.cause in (Cause.PRODUCED, Cause.INTERNAL) or (call.recipe and not is_mask):
                self._hold_values(origin, call)
            else:
                origin.call = _cut_loose(call, with_values=False)

    def _hold_values(self, origin: Origin, call: MeasuredCall) -> None:
        is_small = sum(t.nbytes for t in _with_extras(call)) <= MAX_WAITING_BYTES
        has_room = is_small and len(self._with_values) < MAX_WAITING_ORIGINS
        if has_room:
            _note_axes(call, origin)
            self._with_values.add(origin)
        origin.call = _cut_loose(call, has_room)

    def _write_origins(self, origins: list[Origin]) -> None:
        for origin in origins:
            is_owed = origin.mattered or origin.origin_id not in self._written
            if (call := origin.call) and is_owed:
                if origin.mattered or any(each.parent is origin for each in origins):
                    origin.call = None
                    self._with_values.discard(origin)
                    self._keep(call.op, [*call.inputs, *call.extras], call.outputs, urgent=True)
                self._write(call, True)
            self._written.add(origin.origin_id)
            self._session.append(ORIGINS, True, **origin.to_row())

    def _keep(self, op: str, inputs: list[Tensor], outputs: list[Tensor], urgent: bool) -> None:
        try:
            self._keeper.keep(op, inputs, outputs, urgent)
        except GpudebugError as error:  # to the tracer it would mean "stop the user's code"
            self._session.note("dropped", f"Tensors were not kept. {error}")
        except Unreadable as error:
            self._session.note("dropped", f"Tensors were not kept: one could not be read {error}.")

    def _write(self, call: MeasuredCall, essential: bool) -> None:
        shared = {
            "op": call.op,
            "expression": call.wording().own_expression,
            "step": call.step,
            "call_id": call.call_id,
            "time_ns": call.time_ns,
            "filename": call.filename,
            "lineno": call.lineno,
        }
        if call.module:
            shared["module"] = call.module
        for io, tensors in (("input", call.inputs), ("output", call.outputs)):
            for slot, tensor in enumerate(tensors):
                row = {**shared, **_columns(tensor)}
                if shared["expression"]:
                    row["name"] = (call.name_of if io == "input" else call.name_of_output)(tensor)
                self._session.append(TENSORS, essential, io=io, slot=slot, **row)
        kept = [tensor.reading.kept for tensor in _with_extras(call)] if call.recipe else []
        if any(kept):
            row = {"call_id": call.call_id, "recipe": call.recipe, "kept": json.dumps(kept)}
            self._session.append(RECIPES, essential, **row)


def _with_extras(call: MeasuredCall) -> tuple[Tensor, ...]:
    return *call.inputs, *call.outputs, *call.extras


def _note_axes(call: MeasuredCall, origin: Origin | None) -> None:
    for tensor in (*call.inputs, *call.outputs):
        if tensor.labels and tensor.values and not tensor.axes:
            tensor.axes = json.dumps(tensor.labels.around((origin and origin.first_index) or ()))


def _cut_loose(call: MeasuredCall, with_values: bool) -> MeasuredCall:
    """What it takes to write the call's rows later. It keeps nothing of the user's alive."""

    def loose(tensor: Tensor) -> Tensor:
        is_copied = with_values and isinstance(tensor.values, HostValues)
        values = tensor.values.copy() if is_copied else None  # type: ignore[union-attr]
        return replace(tensor, buffer=_NO_BUFFER, version=None, values=values, labels=None)

    inputs, outputs = list(map(loose, call.inputs)), list(map(loose, call.outputs))
    place = (call.call_id, call.op, call.role, call.filename, call.lineno)
    copy = MeasuredCall(
        *place, inputs, outputs, call.ordinal, call.step, time_ns=call.time_ns, module=call.module
    )
    words = call.wording()
    copy.wording = lambda: words
    copy.recipe, copy.extras = call.recipe, list(map(loose, call.extras))
    return copy


def _let_go(tensor: Tensor) -> None:
    """Drops the tensor's values unless they are our own copy on a device.

    A waiting call must never keep the user's memory alive.
    """
    if not (isinstance(tensor.values, DeviceValues) and tensor.values.is_copy):
        tensor.values = None


def _columns(tensor: Tensor) -> dict[str, object]:
    columns: dict[str, object] = {
        "device": tensor.device,
        "dtype": _dtype_name(tensor.dtype),
        "shape": _shape_text(tensor.shape),
        "nbytes": tensor.nbytes,
    }
    if tensor.note:
        columns["note"] = tensor.note
    if statistics := tensor.reading.statistics:
        columns.update(zip(statistics._fields, statistics, strict=True))
    if tensor.reading.kept:
        columns["blob"], columns["offset"] = tensor.reading.kept
        columns["axes"] = tensor.axes
    return columns
