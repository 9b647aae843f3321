"""The warnings that come before a NaN, and the notes on what did no harm."""

from collections import Counter, defaultdict
from typing import Any

import numpy as np

from gpudebug.analysis.training.explosions import Explosions
from gpudebug.analysis.training.thinning import Rows
from gpudebug.libraries.torch.training.lines import Line
from gpudebug.libraries.torch.training.log import StepLog
from gpudebug.libraries.torch.training.measuring import FLOAT16_MAX, Sizes
from gpudebug.libraries.torch.training.updates import Rounding, Update
from gpudebug.units import format_count

NEAR_LIMIT = FLOAT16_MAX / 2
LEAST_ZERO_STEPS = 4  # a layer before one that starts at zero has no gradient at first
# Of a group's weights, in its best update: with fewer it is a warning, or else a note.
LEAST_CHANGED, FEW_CHANGED = 0.1, 0.5
LEAST_SAMPLES = 3
LONG_OVERFLOW = 8  # steps in a row
LOW_SCALE = 256.0  # and as a factor, how far a scale has fallen if it is to be a warning
LEAST_STILL_STEPS = 8
NAMES_SHOWN = 4
_EXPLODING = {"loss": "The loss", "gradient": "The gradients' norm", "output": "A layer's output"}


class Alerts:
    """Is told of each step, and keeps no more than a few numbers for each series."""

    def __init__(self, log: StepLog) -> None:
        self.overflows_in_a_row = 0
        self.last_overflow = -1  # the step
        self._log = log
        self._expected = [str(choice) for choice in log.session.options.ignore]
        self._explosions = Explosions()
        self._has_gradient: set[int] = set()
        self._without: dict[int, list[int]] = {}  # by series: the first step, steps, and zero ones
        self._best_changes: dict[tuple[int, int], tuple[int, float, int, list[int], str]] = {}
        self._unchanged: Counter[int] = Counter()  # samples by series; negative once it has changed
        self._overflows: list[int] = []  # the first steps
        self._overflow_count = 0
        self._falling_since: int | None = None  # the first overflow since the best scale worked
        self._first_overflow = ""
        self._best_scale = self._last_scale = 0.0  # of a step that was taken, and of an overflow
        self._still: dict[int, tuple[bytes | None, int]] = {}  # by the id of an optimizer
        self._unowned: list[int] = []  # gradients that no optimizer takes

    def is_expected(self, series: int) -> bool:
        return bool(self._expected) and self.is_expected_name(self._log.names[series])

    def is_expected_name(self, name: str) -> bool:
        return any(name == choice or name.startswith(f"{choice}.") for choice in self._expected)

    def start_afresh(self) -> None:
        """Another model is being trained."""
        self._explosions = Explosions()

    def check_growth(
        self,
        step: int,
        loss: tuple[int, float],
        norm: tuple[int, float],
        outputs: Rows,
        gradients: Rows,
        stack: tuple[Line, ...],
    ) -> bool:
        """Returns whether something is exploding."""
        found = self._explosions.add(step, loss, norm, outputs, gradients)
        if found is None or self._log.has_alert("explosion"):
            return found is not None
        what = _EXPLODING[found.what]
        headline = (
            f"{what} exploded at step {step}: {found.value:.3g}, from a usual {found.usual:.3g}."
        )
        name, advice = "loss", "look for outliers in the targets, and check the loss function"
        if found.series < 0:
            headline += " No layer's output grew with it."
        elif self.is_expected(found.series):
            return True
        else:
            name, kind = self._log.names[found.series], self._log.kinds[found.series]
            headline += (
                f" It began at step {found.since} in the {kind} of `{name}`, "
                f"which is now {found.factor:.3g} times its usual size."
            )
            advice = "lower the learning rate, clip the gradients, or look for outliers in the data"
        self._warn("explosion", headline, step, name, advice, stack=stack)
        self._log.session.announce(headline)
        return True

    def check_limits(self, step: int, sizes: Sizes) -> None:
        if self._log.has_alert("near_limit"):
            return
        for series, peak in sizes.half_peaks():
            if NEAR_LIMIT <= peak <= FLOAT16_MAX and not self.is_expected(series):
                name, kind = self._log.names[series], self._log.kinds[series]
                headline = (
                    f"The {kind} of `{name}` reached {peak:,.0f} at step {step}, "
                    f"near float16's limit of {FLOAT16_MAX:,.0f}."
                )
                advice = "use bfloat16, or run that layer in float32"
                self._warn("near_limit", headline, step, name, advice)
                self._log.session.announce(headline)
                return

    def check_gradients(self, step: int, trained: list[int], gradients: Rows) -> None:
        """`trained` are the series of the parameters that ought to have one."""
        if self._has_gradient.issuperset(trained):
            return
        self._has_gradient.update(gradients["series"][gradients["value"] != 0].tolist())
        measured = set(gradients["series"].tolist())
        self._unowned = sorted(measured.difference(trained))
        for series in trained:
            if series not in self._has_gradient:
                counts = self._without.setdefault(series, [step, 0, 0])
                counts[1:] = counts[1] + 1, counts[2] + (series in measured)

    def check_rounding(self, step: int, optimizer_id: int, rounding: Rounding) -> None:
        groups = defaultdict(list)
        for group, known, size, dtype, share in rounding.shares():
            if not self.is_expected(known.weight):
                groups[optimizer_id, group].append((share, size, known.weight, dtype))
                count = self._unchanged[known.weight]
                self._unchanged[known.weight] = -1 if share or count < 0 else count + 1
        for key, entries in groups.items():
            shares, sizes, _, dtypes = zip(*entries, strict=True)
            first, best, samples, *_ = self._best_changes.get(key, (step, 0.0, 0))
            best = max(best, float(np.average(shares, weights=sizes)))
            worst_first = [entry[2] for entry in sorted(entries, key=lambda entry: entry[0])]
            self._best_changes[key] = (first, best, samples + 1, worst_first, dtypes[0])

    def check_movement(self, update: Update, weights: Rows) -> None:
        """Counts an optimizer's updates for as long as no weight has changed its size."""
        sizes, count = self._still.get(update.optimizer_id, (None, 0))
        if count >= 0 and update.step and update.optimizer_id and not update.skipped:
            is_same = sizes in (None, weights["value"].tobytes())
            self._still[update.optimizer_id] = (
                weights["value"].tobytes(),
                count + 1 if is_same else -1,
            )

    def warn_of_ruin(
        self, step: int, kind: str, series: int, survived: str, stack: tuple[Line, ...]
    ) -> None:
        name = self._log.names[series]
        headline = (
            f"The weights survived that, but became {kind} at step {step}, beginning with the "
            f"{self._log.kinds[series]} of `{name}`."
        )
        advice = f"if the first is harmless, add `--ignore {survived}` to have this one examined"
        self._warn("ruin", headline, step, name, advice, stack=stack)

    def warn_of_choice(self, step: int, function: str, model: str, stack: tuple[Line, ...]) -> None:
        if not (self._log.has_alert("choice") or self.is_expected_name(model)):
            source = f"`{model}`" if model else "a model"
            headline = (
                f"At step {step}, `{function.strip('_')}` chose from NaN in what {source} gave "
                "without gradients, and the choice went into the loss."
            )
            detail = "The loss is finite, but such labels or masks mean nothing."
            advice = "look at that model's weights and inputs, or add `--tensors`"
            self._warn("choice", headline, step, model, advice, detail, stack)

    def note_scaled_step(self, scale: float) -> None:
        if scale >= self._best_scale:
            self._falling_since = None
        self.overflows_in_a_row, self._best_scale = 0, max(self._best_scale, scale)

    def note_overflow(self, step: int, series: int, scale: float) -> None:
        self._last_scale = scale
        if self._falling_since is None:
            self._falling_since = step
        self.overflows_in_a_row += 1
        if self._overflow_count and step == self.last_overflow:  # of another optimizer
            return
        self._overflow_count, self.last_overflow = self._overflow_count + 1, step
        self._overflows += [step] * (len(self._overflows) < NAMES_SHOWN)
        self._first_overflow = self._first_overflow or self._log.names[series]
        if self._overflow_count.bit_count() == 1:
            self._tell_of_overflows()

    def withdraw_overflows(self) -> None:
        """They have turned out to be a failure."""
        self._overflow_count = 0
        self._log.alert("scaler_overflow")

    def first_skipped(self, step: int) -> int:
        """Where the overflows began that have led to the one in this step."""
        if self.overflows_in_a_row + 1 >= LONG_OVERFLOW or self._falling_since is None:
            return step - self.overflows_in_a_row
        return self._falling_since

    def doubts_the_scaler(self, step: int, scale: float) -> bool:
        """Whether one more overflow, in this step, is more than finding a scale would take."""
        in_a_row = self.overflows_in_a_row + 1
        is_odd = _is_stuck(in_a_row, step - in_a_row + 1) or self._has_collapsed(scale)
        return bool(self._overflows) and is_odd

    def _has_collapsed(self, scale: float) -> bool:
        return scale <= min(LOW_SCALE, self._best_scale / LOW_SCALE)

    def note_harmless(self, step: int, series: int, kind: str) -> None:
        if not (self._log.has_alert("harmless") or self.is_expected(series)):
            name = self._log.names[series]
            self._log.alert(
                "harmless",
                f"The {self._log.kinds[series]} of `{name}` held {kind} at step {step}, "
                "but the loss and the gradients were finite.",
                step=step,
                name=name,
            )

    def sum_up(self) -> None:
        """Says, or takes back, what only many steps can show."""
        self._tell_of_missing_gradients()
        self._tell_of_lost_updates()
        self._tell_of_standstill()
        self._tell_of_overflows()

    def _tell_of_missing_gradients(self) -> None:
        missing = {
            series: counts
            for series, counts in self._without.items()
            if series not in self._has_gradient and not self.is_expected(series)
            if not counts[2] or counts[1] >= LEAST_ZERO_STEPS
        }
        if not missing:
            self._log.alert("no_gradient")
            return
        series, (first, steps, zero_steps) = next(iter(missing.items()))
        headline = (
            f"{format_count(len(missing), 'parameter')} got no gradient in "
            f"{format_count(steps, 'step')}: {self._listing(list(missing))}."
        )
        detail = f"The loss does not depend on `{self._log.names[series]}`: its `grad` is None."
        advice = "look for an unused layer, `detach()` or `no_grad`; or set `requires_grad=False`"
        if zero_steps:
            detail = f"The gradient of `{self._log.names[series]}` is all zeros."
            advice = "look for dead ReLUs, a factor of 0, or an underflow in float16"
        elif self._unowned:
            detail += f" No optimizer has {self._listing(self._unowned)}, on which it does."
            advice = "make the optimizer after the model's last change"
        # A bias cancels in a difference, a softmax or a normalisation.
        is_harmless = all(c[2] and self._log.names[s].endswith("bias") for s, c in missing.items())
        columns: dict[str, Any] = {"step": first, "name": self._log.names[series], "detail": detail}
        advice = "" if is_harmless else advice
        self._log.alert(
            "no_gradient", headline, is_warning=not is_harmless, advice=advice, **columns
        )

    def _tell_of_lost_updates(self) -> None:
        advice = "keep the weights in float32 and use `torch.autocast`, or raise the learning rate"
        judged = [each for each in self._best_changes.values() if each[2] >= LEAST_SAMPLES]
        for first, best, _, series, dtype in sorted(judged, key=lambda each: each[1]):
            if best < FEW_CHANGED:
                headline = (
                    f"Updates round to nothing in {dtype}: at least {1 - best:.0%} of the weights "
                    f"stayed as they were in each step that was sampled, most of all in "
                    f"{self._listing(series)}."
                )
                columns: dict[str, Any] = {
                    "step": first,
                    "name": self._log.names[series[0]],
                    "advice": advice,
                }
                self._log.alert("lost_update", headline, is_warning=best < LEAST_CHANGED, **columns)
                return
        stuck = [series for series, count in self._unchanged.items() if count >= LEAST_SAMPLES]
        headline = f"Updates were too small to change {self._listing(stuck)}." * bool(stuck)
        self._log.alert("lost_update", headline, advice=advice)

    def _tell_of_standstill(self) -> None:
        steps = max((count for _, count in self._still.values()), default=0)
        is_explained = any(map(self._log.is_standing, ("no_gradient", "lost_update")))
        if steps < LEAST_STILL_STEPS or is_explained:
            self._log.alert("standstill")
            return
        headline = (
            f"An optimizer changed no weight in {steps + 1:,} steps, though there were gradients."
        )
        advice = "look for `zero_grad()` between `backward()` and `step()`, or a learning rate of 0"
        self._warn("standstill", headline, 0, "", advice)

    def _tell_of_overflows(self) -> None:
        if not (count := self._overflow_count):
            return
        steps = ", ".join(map(str, self._overflows)) + ", ..." * (count > len(self._overflows))
        headline = (
            f"The GradScaler skipped {format_count(count, 'step')} ({steps}), whose scaled "
            "gradients overflowed after a finite forward pass."
        )
        detail = f"That is how it finds its scale. The first was in `{self._first_overflow}`."
        began = self.last_overflow - self.overflows_in_a_row + 1
        if is_stuck := _is_stuck(self.overflows_in_a_row, began):
            detail = f"It has skipped every step since step {began}, so the model no longer learns."
        elif is_stuck := self._has_collapsed(self._last_scale):
            detail = (
                f"Its scale has fallen from {self._best_scale:,.0f}, which worked, to "
                f"{self._last_scale:g}, so the gradients of some batches are very large."
            )
        elif self._last_scale < self._best_scale:
            detail = (
                f"The last was at a scale of {self._last_scale:,.0f}, though "
                f"{self._best_scale:,.0f} had worked. So the gradients have grown, or some batches "
                f"fail at any scale; `--tensors` tells which. The first was in "
                f"`{self._first_overflow}`."
            )
        self._log.alert(
            "scaler_overflow",
            headline,
            step=self._overflows[0],
            name=self._first_overflow,
            detail=detail,
            is_warning=is_stuck,
        )

    def _warn(
        self,
        topic: str,
        headline: str,
        step: int,
        name: str,
        advice: str,
        detail: str = "",
        stack: tuple[Line, ...] = (),
    ) -> None:
        columns = {"step": step, "name": name, "advice": advice, "detail": detail}
        self._log.alert(topic, headline, stack, is_warning=True, **columns)

    def _listing(self, series: list[int]) -> str:
        names = ", ".join(f"`{self._log.names[each]}`" for each in series[:NAMES_SHOWN])
        more = len(series) - NAMES_SHOWN
        return f"{names} and {more:,} more" if more > 0 else names


def _is_stuck(overflows_in_a_row: int, since_step: int) -> bool:
    """From the first step on, a scaler may just be coming down from a high initial scale."""
    return overflows_in_a_row >= LONG_OVERFLOW and since_step > 0
