"""Takes each call's tensors from a library's adapter to the recording, in execution order."""

import functools
import threading
from collections import Counter, deque
from collections.abc import Hashable

from gpudebug.analysis.tensors.nonfinite.calls import (
    INF,
    NAN,
    HostValues,
    MeasuredCall,
    Role,
    Tensor,
)
from gpudebug.analysis.tensors.nonfinite.lineage import Lineage
from gpudebug.analysis.tensors.nonfinite.origins import Cause, Origin, explanation
from gpudebug.capture.calls.borrowed import Unreadable
from gpudebug.capture.session_writer import SessionWriter
from gpudebug.capture.tensors.keeper import Keeper
from gpudebug.capture.tensors.meter import Meter
from gpudebug.capture.tensors.workspace import DeviceValues
from gpudebug.cuda_errors import sticky_raised
from gpudebug.errors import GpudebugError, NonFiniteError
from gpudebug.store.tables.nonfinite import ORIGINS
from gpudebug.store.tables.tensors import TENSORS, shape_text
from gpudebug.store.tensors.dtypes import dtype_name

BATCH_CALLS = 256
BATCH_NS = 250_000_000
# After FULL_CALLS calls, only a shrinking sample of calls gets rows. All are still checked.
FULL_CALLS = 20_000
STRETCH_CALLS = 100
OVERWRITTEN = "not kept: the call overwrote it, and it was too large to copy first"

_shape_text = functools.lru_cache(maxsize=1024)(shape_text)


class TensorLog:
    """Measures each call's tensors, looks for the origin of NaN and inf, and writes the rows.

    An adapter calls `before` and `after` around each call. Calls on a device wait in a batch until
    their statistics are fetched, and are then written in the order in which they ran.
    """

    def __init__(self, session: SessionWriter) -> None:
        self.meter = Meter(session)
        self._session = session
        self._keeper = Keeper(session)
        self._lineage = Lineage()
        self._lock = threading.RLock()
        self._waiting: deque[MeasuredCall] = deque()
        self._steps: Counter[Hashable] = Counter()
        self._begun = 0
        self._kept_for: set[Hashable] = set()
        self._may_stop = session.options.stop_on_nan
        self._closed = False

    @property
    def skimming(self) -> bool:
        """Whether the next call may be passed to `skip`, if its outputs turn out finite."""
        return not (self._keeper.may_select or self._is_listed(self._begun))

    def skip(self, site: Hashable) -> None:
        with self._lock:
            self._steps[site] += 1
            self._begun += 1

    def before(self, call: MeasuredCall, site: Hashable, indexing: bool = False) -> None:
        with self._lock:
            if self._closed:
                return
            call.time_ns, call.step = self._session.now_ns(), self._steps[site]
            self._steps[site] += 1
            call.selected = self._keeper.selects(call, self._begun)
            call.listed = self._is_listed(self._begun)
            self._begun += 1
            wanted = call.selected or not self._lineage.found_nan
            self.meter.read_inputs(call.inputs, wanted, indexing)
            lost = [t for t in call.inputs if t.written and t.values and not t.values.is_copy]
            if lost and call.selected and self.meter.fetch():
                self._keep(call.op, lost, [], urgent=False)
            for tensor in lost:
                tensor.values = None

    def after(self, call: MeasuredCall) -> None:
        """Raises NonFiniteError if the user asked to stop at this call."""
        with self._lock:
            if self._closed or not (call.inputs or call.outputs):
                return
            tensors = [*call.inputs, *call.outputs]
            if call.role is Role.ALLOCATE:
                for output in call.outputs:
                    output.values = None
            for tensor in call.inputs:  # a nested call, or another thread, may have ended the batch
                if isinstance(tensor.values, DeviceValues) and tensor.values.expired:
                    tensor.values = None
            wrote = any(
                t.written or all(t.buffer != i.buffer for i in call.inputs) for t in call.outputs
            )
            may_be_kept = call.selected or (wrote and self._may_produce(call))
            live = [t for t in tensors if t.values and not t.values.is_copy] if may_be_kept else []
            self.meter.read_outputs(call.outputs, [] if self._may_stop else live, wrote)
            self._waiting.append(call)
            try:
                alarm = self._settle() if self._is_due(call, live) else None
            finally:
                for tensor in tensors:
                    _let_go(tensor)
            if alarm and self._may_stop:
                self._may_stop = False
                raise NonFiniteError(explanation(alarm))

    def flush(self) -> None:
        with self._lock:
            self._settle()

    def close(self, error: BaseException | None) -> None:
        with self._lock:
            self._closed = True
            if error and sticky_raised(error):
                self.meter.fail(error)
            try:
                if not self.meter.fetch():
                    self.meter.fail(RuntimeError("a stream was still capturing a graph."))
                self._settle()
                self._keeper.report_unmatched()
            finally:
                self._waiting.clear()
                self.meter.close()

    def _may_produce(self, call: MeasuredCall) -> bool:
        return not self._lineage.found_nan and any(t.dtype.kind not in "biu" for t in call.outputs)

    def _is_due(self, call: MeasuredCall, live: list[Tensor]) -> bool:
        """Whether to wait for the devices now, while this call's arrays are still there."""
        if not self.meter.busy or self._may_stop or self.meter.half_full:
            return True
        if len(self._waiting) >= BATCH_CALLS or call.time_ns - self._waiting[0].time_ns > BATCH_NS:
            return True
        if any(isinstance(t.values, DeviceValues) and not t.values.is_copy for t in live):
            return True
        on_host = any(isinstance(tensor.values, HostValues) for tensor in live)
        return on_host and (call.selected or any(t.count(NAN) or t.count(INF) for t in live))

    def _settle(self) -> Origin | None:
        """Checks and writes the waiting calls. Returns the first alarming origin among them."""
        if not self.meter.fetch():
            return None
        first = None
        while self._waiting:
            call = self._waiting.popleft()
            origins, urgent = self._judge(call)
            first = first or next((origin for origin in origins if origin.alarming), None)
            self._write(call, origins, urgent)
        self.meter.next_batch()
        return first

    def _judge(self, call: MeasuredCall) -> tuple[list[Origin], bool]:
        """The call's origins, and whether one is the first of its kind and cause."""
        if self.meter.failed:
            for tensor in (*call.inputs, *call.outputs):
                if isinstance(tensor.values, DeviceValues):
                    tensor.values = None
        try:
            origins = self._lineage.add(call)
        except Unreadable as error:  # since it was measured
            self.meter.unreadable(error)
            return [], False
        firsts = {
            (origin.cause, origin.kind)
            for origin in origins
            if origin.call_id == call.call_id and origin.cause is not Cause.UNINITIALISED
        }
        if urgent := firsts - self._kept_for:
            self._kept_for |= firsts
            for tensor in call.inputs:
                if tensor.written and not (tensor.values or tensor.reading.kept or tensor.note):
                    tensor.note = OVERWRITTEN
        if urgent or call.selected:
            self._keep(call.op, call.inputs, call.outputs, bool(urgent))
        return origins, bool(urgent)

    def _keep(self, op: str, inputs: list[Tensor], outputs: list[Tensor], urgent: bool) -> None:
        try:
            self._keeper.keep(op, inputs, outputs, urgent)
        except GpudebugError as error:  # to the tracer it would mean "stop the user's code"
            self._session.note("dropped", f"Tensors were not kept. {error}")
        except Unreadable as error:
            self._session.note("dropped", f"Tensors were not kept: one could not be read {error}.")

    def _write(self, call: MeasuredCall, origins: list[Origin], urgent: bool) -> None:
        if not (origins or call.listed or call.selected):
            return
        if not origins and self._session.is_crowded(TENSORS):
            self._session.note_bound("info", "later tensors are checked for NaN, but not listed")
            return
        append = self._session.append
        shared = {
            "op": call.op,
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
                append(TENSORS, urgent, io=io, slot=slot, **shared, **_columns(tensor))
        for origin in origins:
            append(ORIGINS, urgent, **origin.to_row())

    def _is_listed(self, ordinal: int) -> bool:
        if ordinal < FULL_CALLS:
            return True
        if ordinal < FULL_CALLS + STRETCH_CALLS:
            self._session.note(
                "unseen",
                f"After {FULL_CALLS:,} calls, the table of tensors lists only a sample. "
                "Every call was still checked for NaN and inf.",
            )
        stride = 4 << (ordinal // FULL_CALLS).bit_length()
        return ordinal // STRETCH_CALLS % stride == 0


def _let_go(tensor: Tensor) -> None:
    """Drops the tensor's values unless they are our own copy on a device.

    A waiting call must never keep the user's memory alive.
    """
    if not (isinstance(tensor.values, DeviceValues) and tensor.values.is_copy):
        tensor.values = None


def _columns(tensor: Tensor) -> dict[str, object]:
    columns: dict[str, object] = {
        "device": tensor.device,
        "dtype": dtype_name(tensor.dtype),
        "shape": _shape_text(tensor.shape),
        "nbytes": tensor.nbytes,
    }
    if tensor.note:
        columns["note"] = tensor.note
    if statistics := tensor.reading.statistics:
        columns.update(zip(statistics._fields, statistics, strict=True))
    if tensor.reading.kept:
        columns["blob"], columns["offset"] = tensor.reading.kept
    return columns
