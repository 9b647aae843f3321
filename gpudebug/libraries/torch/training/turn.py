"""The backward passes since the last update, and the batches that the user's loop dropped.

A dropped batch had a forward pass and no `backward()`, as with `continue` after a NaN. Where
gradients accumulate, it is a part of its turn. Otherwise it is a turn of its own, which is skipped.
"""

import math
from collections.abc import Iterable

from gpudebug.libraries.torch.training.lines import route
from gpudebug.libraries.torch.training.measuring import Scalars, Sizes, read, scalars_of
from gpudebug.libraries.torch.training.models import Models
from gpudebug.libraries.torch.training.passes import Pass
from gpudebug.libraries.torch.training.steps import Steps
from gpudebug.libraries.torch.training.tape import Call, Tape, leading_to, let_go


class Turn:
    """Gathers passes until they are taken. It hands skipped turns to `Steps` itself."""

    def __init__(self, tape: Tape, models: Models, steps: Steps) -> None:
        self.passes: list[Pass] = []
        self._tape, self._models, self._steps = tape, models, steps
        self._pass_count = 0  # of the run
        self._accumulates: bool | None = None  # the first turn shows it
        self._usual_start: object = None

    def next_number(self) -> int:
        self._pass_count += 1
        return self._pass_count - 1

    def add(self, ended: Pass, shows_the_loop: bool = True) -> None:
        self.passes.append(ended)
        if shows_the_loop:
            self._usual_start = _start_of(ended.calls) or self._usual_start

    def is_repeated_by(self, begun: Pass) -> bool:
        return bool(self.passes) and route(self.passes[-1].stack) == route(begun.stack)

    def take(self) -> list[Pass]:
        self._skip_turns_before_the_first()
        passes, self.passes = self.passes, []
        if passes:
            self._accumulates = len(passes) > 1 and route(passes[0].stack) == route(passes[1].stack)
        return passes

    def take_for_update(self) -> tuple[list[Pass], bool]:
        """With the dropped batches. Also says whether they have left nothing to apply."""
        self._skip_turns_before_the_first()
        had_backward = bool(self.passes)
        if not self._add_dropped_batches():
            return self.take(), False
        passes, self.passes = self.passes, []
        if had_backward:
            self._accumulates = True  # though a single pass may be all that is left
            return passes, False
        last = passes[-1]  # Lightning steps even if there was no loss
        last.gradients = Sizes()
        last.measure_gradients(self._models.parameters())
        return passes, not last.gradients

    def unfinished(self) -> list[Pass]:
        """The passes that no update has followed, once the code has ended."""
        self._skip_turns_before_the_first()
        self.skip_bad_turns()
        if self._has_several_batches:
            self._add_dropped_batches()
        return self.passes + self._dropped_passes(self._usual_start, may_lack_loss=True)[-1:]

    def skip_turns_before(self, begun: Pass) -> None:
        is_known = self._accumulates is not None
        if is_known and not self._has_several_batches and (start := _start_of(begun.calls)):
            self._skip(self._dropped_passes(start, apart_from=begun.calls))

    def skip_bad_turns(self) -> None:
        """Turns whose loss is not finite count even if no later one reaches `backward()`."""
        if not self._has_several_batches:
            dropped = self._dropped_passes(self._usual_start, may_lack_loss=True)
            read(each.losses for each in dropped)
            if bad := list(filter(_has_bad_loss, dropped)):
                self._skip(bad)
                let_go(self._tape.end_turn(self._unused_calls()))

    @property
    def _has_several_batches(self) -> bool:
        """Whether a batch that is dropped now is one of several in its turn."""
        return bool(self.passes or self._accumulates)

    def _skip_turns_before_the_first(self) -> None:
        """They waited for the first turn to show that the loop does not accumulate."""
        if self._accumulates is None and len(self.passes) == 1 and self._usual_start:
            dropped, first = self._dropped_passes(self._usual_start), self.passes[0].calls[-1]
            if all(each.calls[-1].number < first.number for each in dropped):
                self._skip(dropped)

    def _skip(self, passes: list[Pass]) -> None:
        for each in passes:
            self._tape.use(each.calls)
            self._steps.conclude([each], None, each.stack, skipped=True)

    def _add_dropped_batches(self) -> bool:
        """Puts into the turn its batches that had a bad loss and no `backward()`, in their places.

        Returns whether any batch was dropped. If all were, the good ones stand for the turn too.
        """
        if all(call.is_used or call.outputs is None for call in self._tape.calls):
            return False
        passes, first = self.passes, self._pass_count - len(self.passes)
        if not (dropped := self._dropped_passes(self._usual_start)):
            return False
        read(each.losses for each in dropped)
        for each in dropped:
            self._tape.use(each.calls)
            ended = each.calls[-1].number
            at = sum(not other.calls or other.calls[-1].number < ended for other in passes)
            if at:
                each.gradients, each.scales = passes[at - 1].gradients, passes[at - 1].scales
            passes.insert(at, each)
        for number, each in enumerate(passes, first):
            each.number = number
        self._pass_count += len(dropped)
        if len(passes) > len(dropped):
            self.passes = [each for each in passes if each not in dropped or _has_bad_loss(each)]
        return True

    def _dropped_passes(
        self, start: object, *, apart_from: Iterable[Call] = (), may_lack_loss: bool = False
    ) -> list[Pass]:
        """Forward passes that began as those of training do, and whose loss went unused.

        With `may_lack_loss`, the latest may have ended before it had one.
        """
        found: list[Pass] = []
        taken = set(apart_from)
        for last in reversed(self._unused_calls()):
            if last not in taken and (last.scalar is not None or (may_lack_loss and not found)):
                calls = leading_to([last])
                is_apart = taken.isdisjoint(calls) and not any(call.is_used for call in calls)
                if is_apart and start in (None, _start_of(calls)):
                    taken.update(calls)
                    losses = Scalars(scalars_of([last.scalar] if last.scalar is not None else []))
                    found.append(Pass(calls, last.stack, [], losses, self._pass_count))
        return found[::-1]

    def _unused_calls(self) -> list[Call]:
        return [call for call in self._tape.calls if not call.is_used]


def _has_bad_loss(each: Pass) -> bool:
    return not math.isfinite(each.loss or 0)


def _start_of(calls: list[Call]) -> object:
    """Tells the forward passes of training from those of an evaluation."""
    first = next((call for call in calls if call.outputs is not None), None)
    return first and (id(first.target()), first.training, route(first.stack))
