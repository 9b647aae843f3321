"""Excuses the overflows that a GradScaler causes on purpose, for as long as it catches them."""

import weakref

from gpudebug.analysis.tensors.nonfinite.calls import MeasuredCall, Tensor
from gpudebug.analysis.tensors.nonfinite.origins import Cause, Excuse, Origin
from gpudebug.capture.session_writer import SessionWriter
from gpudebug.capture.tensors.log import TensorLog
from gpudebug.store.tables.nonfinite import NUMBERS

UNSCALE = "_amp_foreach_non_finite_check_and_unscale_"
_STEPS_SHOWN = 5


class LossScaling:
    """An excused origin counts as ignored, and so does all that comes of it."""

    def __init__(self, session: SessionWriter, log: TensorLog) -> None:
        self._session, self._log = session, log
        self._excused: weakref.WeakSet[Origin] = weakref.WeakSet()
        self._first: Origin | None = None
        self._skipped: list[int] = []  # the first few steps
        self._skips, self._last_skip, self._scale = 0, -1, 1.0

    @property
    def has_excused(self) -> bool:
        return bool(self._excused)

    def excuse(self, origin: Origin, call: MeasuredCall) -> bool:
        """For an origin in the backward pass of a scaled loss. No scale cures a division by 0."""
        if origin.cause not in (Cause.PRODUCED, Cause.INTERNAL) or origin.parent or origin.excuse:
            return False
        is_narrow = any(t.dtype.name == "float16" for t in (*call.inputs, *call.outputs))
        may_have_overflowed = is_narrow and (not origin.reason or "overflow" in origin.reason)
        if not (may_have_overflowed or origin.reason.startswith("an overflow")):
            return False
        origin.excuse = Excuse.IGNORED
        self._excused.add(origin)
        return True

    def review_product(self, call: MeasuredCall) -> None:
        """For the scaler's product of a loss and its scale."""
        if found := call.inputs[-1].reading.statistics:
            self._scale = found.max

    def review_check(self, call: MeasuredCall) -> None:
        """For the scaler's look at one gradient."""
        if not (call.inputs and (root := self._root(call.inputs[0]))):
            return
        if self._scale <= 1:
            remark = "GradScaler's scale was 1 or less, so the scale is not the cause."
            self._accuse(call.inputs[0], "the gradients", remark)
        elif call.run != self._last_skip:
            self._note_skip(root, call.run)

    def review_use(self, call: MeasuredCall) -> None:
        """For an operator that runs a model, or updates a parameter, which is its first output."""
        if call.outputs and self._root(call.outputs[0]):
            remark = "The loss was scaled, but the step was taken: call `scaler.step(optimizer)`."
            self._accuse(call.outputs[0], "the weights", remark)

    def _root(self, tensor: Tensor) -> Origin | None:
        for kind, taint in tensor.buffer.taints.items():
            root = taint.origin.parent or taint.origin
            if tensor.count(kind) and root in self._excused:
                return root
        return None

    def _accuse(self, tensor: Tensor, result: str, remark: str) -> None:
        for taint in list(tensor.buffer.taints.values()):
            origin = taint.origin
            if (root := origin.parent or origin) in self._excused:
                self._excused.discard(root)
                root.remarks += (remark,)
                origin.excuse = root.excuse = Excuse.NONE
                self._log.reach(taint._replace(origin=root), result, always=True)
                self._log.reach(taint, result, always=True)

    def _note_skip(self, root: Origin, step: int) -> None:
        first = self._first = self._first or root
        self._skips, self._last_skip = self._skips + 1, step
        self._skipped += [step] * (len(self._skipped) < _STEPS_SHOWN)
        steps = ", ".join(map(str, self._skipped))
        if more := self._skips - len(self._skipped):
            steps += f" and {more:,} more"
        self._session.append(
            NUMBERS,
            True,
            kind="inf",
            harmless=True,
            headline="GradScaler caught an overflow in the scaled gradients, which is how it finds "
            "its scale.",
            detail=f"It skipped step{'s' * (self._skips > 1)} {steps}, last at a scale of "
            f"{self._scale:,.0f}. The first overflow was in {first.place}.",
            call_id=first.call_id,
            op=first.op,
            filename=first.filename,
            lineno=first.lineno,
        )
