"""Counts the steps, reads each one's numbers, and acts on what they say.

A turn is the backward passes up to an update, and it is read once, just before that update. The
weights that the update leaves are read with the next turn. A step is one turn, or several that
update different parameters, as in a GAN.
"""

import math
from collections import Counter
from typing import Any

import numpy as np
import torch

from gpudebug.analysis.training.thinning import Rows, highest_of_each
from gpudebug.libraries.torch.training import updates
from gpudebug.libraries.torch.training.alerts import Alerts
from gpudebug.libraries.torch.training.judge import Judge
from gpudebug.libraries.torch.training.lines import Line
from gpudebug.libraries.torch.training.log import StepLog
from gpudebug.libraries.torch.training.measuring import Scalars, Sizes, read
from gpudebug.libraries.torch.training.models import Models, Parameter
from gpudebug.libraries.torch.training.passes import Pass, joined
from gpudebug.libraries.torch.training.updates import Rounding, Settings, Update, UpdateCopy
from gpudebug.libraries.torch.training.verdict import Verdict
from gpudebug.store.step_rows import ROW
from gpudebug.units import format_count

RISKY_NORM, RISKY_HALF_NORM = 1e18, 255.0  # of a gradient whose square may overflow


class Steps:
    """Is told of turns and updates."""

    def __init__(self, log: StepLog, models: Models, verdict: Verdict) -> None:
        self.step = -1
        self.scale = 1.0  # a GradScaler's, as it was last read
        self._log, self._models, self._verdict = log, models, verdict
        self._alerts = Alerts(log)
        self._judge = Judge(log, models, verdict, self._alerts)
        self._blame = verdict.blame
        self._updated: set[int] = set()  # the series of the weights, in this step
        self._ever_updated: set[int] = set()
        self._updates: Counter[int] = Counter()  # by the id of the optimizer
        self._turns = 0  # of this step
        self._passes: list[Pass] = []  # of the latest turn
        self._gradients = np.zeros(0, ROW)  # of that turn
        self._is_exploding = False
        self._unread: list[Update] = []
        self._settings = Settings()
        self._summed_up_at = 0
        log.series("loss", "loss")  # so that it is the first row of each step

    @property
    def may_have_stale_gradients(self) -> bool:
        """Only an earlier cell, or a step that a scaler skipped, leaves NaN or inf unreported."""
        is_recent = self.step - self._alerts.last_overflow <= 1
        return is_recent and not self._verdict.is_given

    @np.errstate(all="ignore")
    def conclude(
        self,
        passes: list[Pass],
        optimizer: Any,
        stack: tuple[Line, ...],
        skipped: bool = False,
        is_scaled: bool = False,
    ) -> Update:
        """Reads and judges a turn. With no `passes`, this is a further update of the latest one."""
        models = self._models
        own = models.parameters_of(optimizer) if optimizer else models.parameters()
        weights = {known.weight for known, _ in own}
        if not passes and self._unread and self._unread[-1].is_by_hand:
            self._unread[-1].is_by_hand = False  # the optimizer was not known until now
            self._updated |= weights
            return self._unread[-1]
        if not passes and (self.step < 0 or not weights.isdisjoint(self._updated)):
            passes = [Pass.of_gradients(models.parameters(), stack)]  # they were set by hand
        if passes:
            self.settle(passes)
            self._count(passes, weights, optimizer is None)
            self._passes, self._gradients = passes, passes[-1].gradient_rows()
            self.scale = passes[-1].scale
        gradients = self._gradients
        series = [known.gradient for known, _ in own]
        judged = gradients
        if len(own) < models.parameter_count:
            foreign = models.gradients_of_others(optimizer)
            judged = gradients = gradients[~np.isin(gradients["series"], foreign)]
            if is_scaled:  # an overflow stays for good in a gradient that no optimizer clears
                judged = gradients[np.isin(gradients["series"], series)]
        self._updated |= weights
        self._ever_updated |= weights
        overflowed = is_scaled and bool(len(self._judge.bad_gradients(judged, True)))
        update = Update(self.step, self._passes, stack, [k for k, _ in own], skipped or overflowed)
        update.is_by_hand = optimizer is None
        if not passes:
            self._log.add(self.step, gradients, update.skipped)
        else:
            self._write_turn(update, gradients)
        if len(gradients):
            trained = [
                s for s, (_, tensor) in zip(series, own, strict=True) if tensor.requires_grad
            ]
            self._alerts.check_gradients(self.step, trained, gradients)
        self._unread.append(update)
        self._judge.passes(self.step, self._passes, judged, is_scaled, self._own_count(optimizer))
        return update

    def _own_count(self, optimizer: Any) -> str:
        """Counts the update. Gives a sentence if its optimizer updates less often than others."""
        if optimizer is None:
            return ""
        earlier = self._updates[id(optimizer)]
        self._updates[id(optimizer)] += 1
        if len(self._updates) == 1 or earlier == self.step:
            return ""
        return (
            f"Steps count the updates of all optimizers. For this {type(optimizer).__name__}, it "
            f"was update {earlier}, counted from 0."
        )

    def prepare(self, update: Update, optimizer: Any) -> None:
        """Takes what it will need if the update goes wrong, which must be done before it."""
        own: list[tuple[Parameter, Any]] = [(known, known.tensor()) for known in update.parameters]
        update.optimizer_id, update.title = id(optimizer), type(optimizer).__name__
        if update.skipped or self._verdict.is_given:
            return
        if update.step < 8 or update.step.bit_count() == 1 or update.step % 64 == 0:
            update.rounding = Rounding()
            update.rounding.begin(optimizer, own)
        tensors = [tensor for _, tensor in own]
        is_small = sum(t.numel() * t.element_size() for t in tensors) <= updates.SMALL_BYTES
        must_stop = self._log.session.options.stop_on_nan
        largest = max(self._gradients["value"].tolist(), default=0)
        update.may_overflow = largest > RISKY_HALF_NORM and (
            largest > RISKY_NORM or any(tensor.dtype is torch.half for tensor in tensors)
        )
        is_at_risk = self._settings.have_jumped(optimizer) or update.may_overflow
        is_at_risk |= self._is_exploding or updates.has_newcomer(optimizer, tensors)
        if is_small or is_at_risk or (must_stop and not self._models.gpus):
            update.before = UpdateCopy.take(optimizer, tensors, not is_small)
        if update.before and not is_small:
            meta = self._log.session.meta
            meta["copied_bytes"] = max(meta.get("copied_bytes", 0), update.before.host_bytes())
        if update.before:  # a large copy must not be there during the next forward pass
            update.is_urgent = not is_small or (must_stop and (is_at_risk or not self._models.gpus))

    def finish(self, update: Update, optimizer: Any = None) -> None:
        """Measures the weights that the update has left."""
        if update.weights is not None:
            return
        update.weights, update.is_by_hand = Sizes(), False
        known = update.parameters
        if update.step == 0:  # once, those that stay as they are too
            known = [each for each, _ in self._models.parameters()]
        tensors = ((each.weight, each.tensor()) for each in known)
        update.weights.add_all(pair for pair in tensors if pair[1] is not None)
        if update.rounding:
            update.rounding.end()
        if update.may_overflow and optimizer is not None:
            update.state = updates.spoiled_state(optimizer)
        if update.is_urgent or update.state:
            self.settle([], optimizer)

    def finish_by_hand(self) -> None:
        """With no optimizer, an update is known to be over only when the next pass begins."""
        for update in self._unread:
            self.finish(update)

    @np.errstate(all="ignore")
    def settle(self, passes: list[Pass], optimizer: Any = None) -> None:
        """The one read: of the earlier updates' weights, and of these passes."""
        unread, self._unread = self._unread, []
        for update in unread:
            update.is_urgent = False
            self.finish(update)
        waiting = [x for each in unread for x in (each.weights, each.rounding) if x is not None]
        read([*waiting, *(scalars for each in passes for scalars in each.waiting)])
        for update in unread:
            self._judge.weights(update, optimizer)

    @np.errstate(all="ignore")
    def judge_unfinished(self, passes: list[Pass]) -> None:
        """They count as a step only if they failed."""
        self.settle(passes)
        is_scaled = any(len(each.scales.values) for each in passes)
        gradients = next(
            (p.gradient_rows() for p in passes[::-1] if p.gradients), self._gradients[:0]
        )
        self._judge.passes(self.step + 1, passes, gradients[:0] if is_scaled else gradients, False)
        if self._verdict.is_given:
            self._count(passes, set(), True)
            self._write_turn(Update(self.step, passes, (), [], True), gradients)

    @np.errstate(all="ignore")
    def judge_last_weights(self) -> None:
        """The loop may have changed them after its last update, as when it normalises them."""
        if self.step >= 0 and not self._verdict.is_given:
            known = self._models.parameters()
            last = Update(self.step, [], (), [each for each, _ in known], False)
            last.weights = Sizes()
            last.weights.add_all((each.weight, tensor) for each, tensor in known)
            read([last.weights])
            if any(self._blame.unusual(last.weights.rows())):
                self._judge.weights(last, None)

    def judge_buffers(self) -> None:
        """An evaluation after the last step may have spoiled them."""
        if self.step >= 0 and not self._verdict.is_given:
            last = Pass([], (), [], Scalars())
            last.buffers.add_all(self._models.statistics())
            read([last.buffers])
            self._judge.passes(self.step + 1, [last], self._gradients[:0], False)

    def sum_up(self) -> None:
        self._alerts.sum_up()
        if self.step >= 0:
            kinds = self._log.kinds
            self._log.alert(
                "summary",
                f"Watched {format_count(self.step + 1, 'training step')}, with "
                f"{format_count(kinds.count('output'), 'layer')} and "
                f"{format_count(kinds.count('weight'), 'parameter')}.",
            )

    def _count(self, passes: list[Pass], weights: set[int], is_whole_step: bool) -> None:
        is_new = is_whole_step or self.step < 0 or not weights.isdisjoint(self._updated)
        is_first_time = weights.isdisjoint(self._ever_updated)
        if not is_new and is_first_time and self.step > 0:
            # A generator that starts late runs its critic. Another model's training does not.
            ran = set(passes[-1].outputs()["series"].tolist())
            updated = (k for k, _ in self._models.parameters() if k.weight in self._updated)
            is_new = all(ran.isdisjoint(known.owner) for known in updated)
        if is_new:
            if is_first_time or self._log.take_successions():
                self._alerts.start_afresh()
            self.step, self._turns, self._updated = self.step + 1, 0, set()
            if self.step >= max(4, 2 * self._summed_up_at):
                self._summed_up_at = self.step
                self.sum_up()
        self._turns += 1

    def _write_turn(self, update: Update, gradients: Rows) -> None:
        log, step, passes = self._log, update.step, update.passes
        losses = [each.loss for each in passes if each.loss is not None]
        loss = sum(losses) if losses else None
        name = "loss" if self._turns == 1 else f"loss#{self._turns}"
        loss_series = log.series(name, "loss")
        records = [] if loss is None else [(0, 0, loss_series, False, loss, abs(loss), abs(loss))]
        loss_row = np.array(records, ROW)
        norm = math.hypot(*gradients["value"].tolist())
        outputs = highest_of_each(joined([each.outputs() for each in passes]))
        is_finite = math.isfinite((loss or 0) + norm)
        is_first_bad = not (is_finite or self._verdict.is_given)
        log.add(step, joined([loss_row, outputs, gradients]), update.skipped, is_first_bad)
        if self._turns == 1:
            log.set_vitals(step, loss, None if update.skipped else norm)
        if self._verdict.is_given:
            return
        for each in passes:
            for sizes in filter(None, (call.outputs for call in each.calls)):
                self._alerts.check_limits(step, sizes)
            if each.scale == 1:  # a scaler keeps its gradients near the limit on purpose
                self._alerts.check_limits(step, each.gradients)
        if is_finite and loss is not None:
            for series, kind in list(self._blame.unusual(outputs)):
                self._blame.harmless.add((series, kind))
                self._alerts.note_harmless(step, series, kind)
        if is_finite or (update.skipped and np.isfinite(loss or 0)):
            self._is_exploding = self._alerts.check_growth(
                step,
                (loss_series, np.nan if loss is None else loss),
                (log.series(name, "total gradient"), norm),
                outputs,
                gradients,
                passes[-1].stack,
            )
