"""Decides whether a turn's passes, or the weights after an update, hold a failure."""

import math
from typing import Any

import numpy as np

from gpudebug.analysis.training.thinning import Rows
from gpudebug.libraries.torch.naming import variable_name
from gpudebug.libraries.torch.training.alerts import Alerts
from gpudebug.libraries.torch.training.blame import Failure, nonfinite
from gpudebug.libraries.torch.training.log import StepLog
from gpudebug.libraries.torch.training.measuring import LARGEST_NORM, nonfinite_kind
from gpudebug.libraries.torch.training.models import Models
from gpudebug.libraries.torch.training.passes import Pass
from gpudebug.libraries.torch.training.tape import leading_to
from gpudebug.libraries.torch.training.updates import Update
from gpudebug.libraries.torch.training.verdict import Verdict

HOPELESS_SCALE = 1.0  # a gradient that overflows at this scale does not do so from scaling


class Judge:
    """Hands a failure to the verdict, and what did no harm to the alerts."""

    def __init__(self, log: StepLog, models: Models, verdict: Verdict, alerts: Alerts) -> None:
        self._log, self._models, self._verdict, self._alerts = log, models, verdict, alerts
        self._blame = verdict.blame
        self._has_lost_weights = self._has_tried = False

    def passes(
        self, step: int, passes: list[Pass], gradients: Rows, is_scaled: bool, remark: str = ""
    ) -> None:
        """Finds the first pass that failed. `gradients` are those that will be applied."""
        if self._verdict.is_given:
            return
        bad = self.bad_gradients(gradients, is_scaled)
        if len(bad) and (stale := self._blame.stale(step, passes, bad, self._alerts.last_overflow)):
            self._alerts.withdraw_overflows()
            self._verdict.of_pass(stale, passes[0], passes[:1])
            return
        for each in passes:
            if each.choices:
                self._choices(step, each)
            own = nonfinite(each.gradient_rows()) if len(bad) else bad
            own = own[np.isin(own["series"], bad["series"])] if len(own) else own
            # With no loss, the code ended or moved on before it had one.
            is_unfinished = each.loss is None and not each.gradients
            is_suspect = is_unfinished or each.refused_by or not math.isfinite(each.loss or 0)
            failure = self._blame.forward(step, each) if is_suspect or len(own) else None
            failure = failure or self._blame.buffer(step, each)
            if failure is None and len(own):
                if is_scaled and not (why := self._why_no_scale_helps(step, each)):
                    continue
                failure = self._blame.backward(step, each, own)
                if is_scaled:
                    failure.details.append(why)
                    if (since := self._alerts.first_skipped(step)) < step:
                        failure.lead = (
                            f"The GradScaler began to skip steps at step {since}. "
                            f"Step {step} has {failure.kind} that no scale cures"
                        )
                    self._alerts.withdraw_overflows()
            if failure and not self._alerts.is_expected_name(failure.name):
                failure.details += [remark] if remark else []
                self._verdict.of_pass(failure, each, passes)
                return
        if is_scaled and len(bad):
            nearest = self._blame.in_forward_order(bad, passes[-1].outputs())[-1]
            self._alerts.note_overflow(step, nearest["series"], passes[-1].scale)
        elif is_scaled:
            self._alerts.note_scaled_step(passes[-1].scale if passes else 1)

    def _choices(self, step: int, suspect: Pass) -> None:
        for call, sizes in suspect.choices.items():
            if np.isnan(sizes.rows()["value"]).any():
                targets = [each.target() for each in leading_to([call]) if each.is_of_model]
                model = next((each for each in targets[::-1] if each is not None), None)
                name = "" if model is None else variable_name(model) or type(model).__name__
                self._alerts.warn_of_choice(step, call.target().__name__, name, call.stack)

    def weights(self, update: Update, optimizer: Any) -> None:
        """Writes their rows too. With the `optimizer`, the update has only just been made."""
        assert update.weights is not None
        rows = update.weights.rows()
        bad = self._confirmed(rows, "weight")
        self._log.add(
            update.step, rows, update.skipped, len(bad) > 0 and not self._verdict.is_given
        )
        if self._verdict.is_given:
            self._follow_survivor(update, bad)
            return
        self._alerts.check_limits(update.step, update.weights)
        self._alerts.check_movement(update, rows)
        if update.rounding:
            self._alerts.check_rounding(update.step, update.optimizer_id, update.rounding)
        updated = {known.weight: known for known in update.parameters} if len(bad) else {}
        spoiled = []
        for series, kind in list(self._blame.unusual(bad)):
            tensor = updated[series].tensor() if series in updated else None
            was = update.before.saved.get(id(tensor)) if update.before else None
            if series not in updated or (was and nonfinite_kind(was[0]) == kind):
                self._blame.harmless.add((series, kind))
                self._alerts.note_harmless(update.step, series, kind)
            elif not self._alerts.is_expected(series):
                spoiled.append((self._log.names[series], kind))
        if spoiled:
            name, kind = spoiled[0]
            what = f"{update.title or 'your code'} put it into `{name}`"
            failure = Failure(update.step, kind, "update", name, what, update.stack)
            if len(spoiled) > 1:
                failure.details.append(f"It is the first of {len(spoiled):,} such parameters.")
        elif update.state and (known := self._models.parameter(update.state[0])):
            name, (_, key, kind) = self._log.names[known.weight], update.state
            what = f"{update.title}'s `{key}` of `{name}`"
            failure = Failure(update.step, kind, "update", name, what, update.stack)
            failure.details.append("The weights are still finite.")
        else:
            return
        if not self._alerts.is_expected_name(failure.name):
            self._verdict.of_update(failure, update.passes, update.before, optimizer)

    def _follow_survivor(self, update: Update, bad: Rows) -> None:
        """The code may have dealt with the first failure, and a later one ruins the weights."""
        first, spoiled = self._verdict.failure, next(self._blame.unusual(bad), None)
        if not first or self._has_lost_weights or not spoiled:
            return
        self._has_lost_weights = True
        if update.step > first.step and first.phase != "update":
            gradients = nonfinite(update.passes[-1].gradient_rows()) if update.passes else bad[:0]
            if len(gradients):
                gradients = self._blame.in_forward_order(gradients, update.passes[-1].outputs())
            series = gradients["series"][-1] if len(gradients) else spoiled[0]
            self._alerts.warn_of_ruin(update.step, spoiled[1], series, first.name, update.stack)

    def bad_gradients(self, gradients: Rows, is_scaled: bool) -> Rows:
        bad = nonfinite(gradients) if is_scaled else self._confirmed(gradients, "gradient")
        return bad[[not self._alerts.is_expected(s) for s in bad["series"]]] if len(bad) else bad

    def _confirmed(self, rows: Rows, kind: str) -> Rows:
        """The rows that are not finite, once those whose norm alone overflowed are corrected."""
        if not len(bad := nonfinite(rows)):
            return bad
        if not self._verdict.is_given:
            tensors = {getattr(known, kind): t for known, t in self._models.parameters()}
            for at in np.flatnonzero(np.isinf(rows["value"]) & np.isnan(rows["abs_max"])):
                tensor = tensors.get(rows["series"][at])
                tensor = tensor.grad if tensor is not None and kind == "gradient" else tensor
                if tensor is not None and not nonfinite_kind(tensor):
                    rows["value"][at] = LARGEST_NORM
                    rows["rms"][at] = LARGEST_NORM / np.sqrt(tensor.numel())
        return nonfinite(rows)

    def _why_no_scale_helps(self, step: int, overflowed: Pass) -> str:
        """Empty if the overflow may be one by which a GradScaler finds its scale."""
        skipped, scale = self._alerts.overflows_in_a_row, overflowed.scale
        if scale <= HOPELESS_SCALE and skipped >= 2:
            return (
                f"The GradScaler has skipped every step since step {step - skipped}. "
                f"Its scale is down to {scale:g}, so scaling is not the cause."
            )
        # Without float16 there is hardly anything to overflow. One trial shows if there is.
        is_unlikely = not (self._has_tried or overflowed.may_overflow)
        if is_unlikely or self._alerts.doubts_the_scaler(step, scale):
            self._has_tried = True
            if self._verdict.fails_unscaled(overflowed):
                return "The GradScaler skipped this step, but it fails without the scale too."
        return ""
