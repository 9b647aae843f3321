"""Excuses the overflows that a GradScaler causes on purpose, for as long as it catches them."""

import traceback
import weakref

import torch

from gpudebug.analysis.tensors.nonfinite.calls import MeasuredCall, Tensor
from gpudebug.analysis.tensors.nonfinite.origins import Cause, Excuse, Origin
from gpudebug.analysis.tensors.nonfinite.taints import Taint
from gpudebug.capture.session_writer import SessionWriter
from gpudebug.capture.tensors.log import TensorLog
from gpudebug.libraries.torch.operator_runs import Run
from gpudebug.libraries.torch.operator_sites import RUN_BACKWARD
from gpudebug.store.tables.nonfinite import NUMBERS

UNSCALE = "_amp_foreach_non_finite_check_and_unscale_"
_STEPS_SHOWN = 5
_LOST = "Because of such gradients, GradScaler skipped "
_STUCK_STEPS, _LOW_SCALE = 8, 256


class _Skips:
    """Steps that the scaler skipped, of which the first few are kept."""

    def __init__(self) -> None:
        self.count, self.last = 0, -1
        self._first: list[int] = []

    def add(self, step: int) -> None:
        self.count, self.last = self.count + 1, step
        self._first += [step] * (len(self._first) < _STEPS_SHOWN)

    def __str__(self) -> str:
        text = f"step{'s' * (self.count > 1)} {', '.join(map(str, self._first))}"
        more = self.count - len(self._first)
        return f"{text} and {more:,} more" if more else text


class LossScaling:
    """An excused origin counts as ignored, and so does all that comes of it."""

    def __init__(self, session: SessionWriter, log: TensorLog) -> None:
        self._session, self._log = session, log
        self._excused: weakref.WeakSet[Origin] = weakref.WeakSet()
        self._first: Origin | None = None
        self._skips, self._scale = _Skips(), 1.0
        self._fault: Taint | None = None  # the first that was not excused, and cost a step
        self._lost = _Skips()  # to such faults
        self._is_stuck = False

    @property
    def has_excused(self) -> bool:
        return bool(self._excused)

    def may_be_reducing(self, run: Run) -> bool:
        """Whether it may be the first to see scaled gradients that other ranks have added to."""
        if not (self._scale > 1 and not run.place.site.module and _has_peers()):
            return False
        names = (frame.f_code.co_name for frame, _ in traceback.walk_stack(None))
        return run.operator.name == UNSCALE or RUN_BACKWARD in names

    def excuse(self, origin: Origin, call: MeasuredCall) -> None:
        """For an origin in the backward pass of a scaled loss. No scale cures a division by 0."""
        is_received = (
            origin.cause in (Cause.INPUT, Cause.ASKED) and origin.io == "input" and _has_peers()
        )
        is_made = origin.cause in (Cause.PRODUCED, Cause.INTERNAL)
        if not (is_made or is_received) or origin.parent or origin.excuse:
            return
        is_narrow = any(t.dtype.name == "float16" for t in (*call.inputs, *call.outputs))
        may_have_overflowed = is_narrow and (not origin.reason or "overflow" in origin.reason)
        if is_received or may_have_overflowed or origin.reason.startswith("an overflow"):
            origin.excuse = Excuse.IGNORED
            self._excused.add(origin)

    def review_product(self, call: MeasuredCall) -> None:
        """For the scaler's product of a loss and its scale."""
        if found := call.inputs[-1].reading.statistics:
            self._scale = found.max

    def review_check(self, call: MeasuredCall) -> None:
        """For the scaler's look at one gradient."""
        if self._is_stuck and call.run > self._skips.last + 1:
            self._tell(is_stuck=False)
        if call.inputs and call.inputs[0].is_nonfinite:
            self._note_faults(call.inputs[0], call.run)
        if not (call.inputs and (root := self._root(call.inputs[0]))):
            return
        if self._scale <= 1:
            remark = "GradScaler's scale was 1 or less, so the scale is not the cause."
            self._accuse(call.inputs[0], "the gradients", remark)
        elif call.run != self._skips.last:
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

    def _note_faults(self, gradient: Tensor, step: int) -> None:
        """The scaler keeps these from the weights, so no later result would show them."""
        for kind, taint in list(gradient.buffer.taints.items()):
            if gradient.count(kind) and taint.origin.excuse is not Excuse.IGNORED:
                self._log.reach(taint, "the gradients", always=True)
                if step != self._lost.last:
                    self._lost.add(step)
                    self._fault = self._fault or taint
                    first = self._fault.origin
                    others = (each for each in first.remarks if not each.startswith(_LOST))
                    first.remarks = (*others, f"{_LOST}{self._lost}.")
                    self._log.reach(self._fault, "", always=True)  # writes its row again

    def _note_skip(self, root: Origin, step: int) -> None:
        self._first = self._first or root
        self._skips.add(step)
        has_skipped_all = self._skips.count == step + 1 >= _STUCK_STEPS
        self._tell(is_stuck=has_skipped_all and self._scale <= _LOW_SCALE)

    def _tell(self, is_stuck: bool) -> None:
        first, self._is_stuck = self._first, is_stuck
        assert first
        where = f"in {first.place}" if first.io == "output" else "on another rank"
        self._session.append(
            NUMBERS,
            True,
            kind="inf",
            harmless=not is_stuck,
            headline="GradScaler caught an overflow in the scaled gradients, which is how it finds "
            "its scale.",
            detail=f"It skipped {self._skips}, last at a scale of "
            f"{self._scale:,.0f}. The first overflow was {where}."
            + " That is every step so far, so the model has not learnt."
            * is_stuck,
            call_id=first.call_id,
            op=first.op,
            filename=first.filename,
            lineno=first.lineno,
        )


def _has_peers() -> bool:
    return bool(torch.distributed.is_available() and torch.distributed.is_initialized())
