"""Decides from a step's numbers whether it failed, in which phase, and where."""

import inspect
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from gpudebug.analysis.training.thinning import Rows
from gpudebug.libraries.torch.naming import short_name
from gpudebug.libraries.torch.objects import unwrapped, user_variables
from gpudebug.libraries.torch.training.gradless import calls_behind
from gpudebug.libraries.torch.training.lines import Line
from gpudebug.libraries.torch.training.log import StepLog
from gpudebug.libraries.torch.training.measuring import nonfinite_kind
from gpudebug.libraries.torch.training.models import Models
from gpudebug.libraries.torch.training.passes import Pass
from gpudebug.libraries.torch.training.tape import Call, Input

_LOOK_INSIDE = (
    "It was in the data, or in what your code had made of it. To see what made it, add "
    "`--tensors`; if a DataLoader prepares it, give that `num_workers=0` too."
)


@dataclass
class Failure:
    """The first NaN or inf that did harm."""

    step: int
    kind: str
    phase: str
    name: str
    what: str  # such as "the output of `fc`"
    stack: tuple[Line, ...]
    details: list[str] = field(default_factory=list)
    why_no_rerun: str = ""
    lead: str = ""  # replaces the headline's start, where earlier steps had NaN or inf too

    @property
    def headline(self) -> str:
        how = {"batch": "with the batch", "update": "in the update"}
        phase = how.get(self.phase, f"in the {self.phase} pass")
        lead = self.lead or f"The first {self.kind} came at step {self.step}"
        return f"{lead}, {phase}: {self.what}."


def kind_of(value: float) -> str:
    return "NaN" if np.isnan(value) else "inf"


def nonfinite(rows: Rows) -> Rows:
    is_finite = math.isfinite(sum(rows["value"].tolist()))  # which is quicker to ask
    found: Rows = rows[:0] if is_finite else rows[~np.isfinite(rows["value"])]
    return found


class Blame:
    """Looks into a pass whose loss or gradients are not finite. It may wait for the device."""

    def __init__(self, log: StepLog, models: Models) -> None:
        self.harmless: set[tuple[int, str]] = set()  # series and kinds that healthy steps have had
        self.updates_in_backward = False  # so a step's own update is over when it is judged
        self._log, self._models = log, models
        self._known_buffers: set[int] = set()

    def unusual(self, rows: Rows) -> Iterator[tuple[int, str]]:
        found = ((int(row["series"]), kind_of(row["value"])) for row in nonfinite(rows))
        return (each for each in found if each not in self.harmless)

    def forward(self, step: int, suspect: Pass, trusts_batch: bool = False) -> Failure | None:
        """The failure, if it was there before the backward pass began."""
        loss = suspect.loss
        has_bad_loss = loss is not None and not np.isfinite(loss)
        for call in suspect.calls:
            if call.outputs is not None and (bad := next(self.unusual(call.outputs.rows()), None)):
                self._add_gradless_calls(suspect)
                earlier = suspect.calls[: suspect.calls.index(call) + 1]
                return (
                    self._batch(step, [] if trusts_batch else earlier)
                    or self._weights(step, call.stack)
                    or self._in_output(step, *bad, call.stack)
                )
        if loss is not None and has_bad_loss:
            kind, what = kind_of(loss), "the loss"
        elif suspect.refused_by:
            kind, what = "NaN", f"an input of {suspect.refused_by}"
        else:
            return None
        self._add_gradless_calls(suspect)
        stack = next((call.stack for call in reversed(suspect.calls)), suspect.stack)
        return (
            self._batch(step, [] if trusts_batch else suspect.calls)
            or self._weights(step, stack)
            or Failure(step, kind, "forward", "loss", what, stack)
        )

    def _add_gradless_calls(self, suspect: Pass) -> None:
        behind = [call for call in calls_behind(suspect.calls) if call not in suspect.calls]
        suspect.calls = behind + suspect.calls
        for model in (call.target() for call in behind):
            if isinstance(model, torch.nn.Module):
                self._models.meet(model)

    def _in_output(self, step: int, series: int, kind: str, stack: tuple[Line, ...]) -> Failure:
        name = self._log.names[series]
        return Failure(step, kind, "forward", name, f"the output of `{name}`", stack)

    def buffer(self, step: int, suspect: Pass) -> Failure | None:
        """A running statistic may overflow while the loss stays finite."""
        if not suspect.buffers:
            return None
        known, rows = self._known_buffers, suspect.buffers.rows()
        if len(known) < len(rows):
            self._known_buffers = known.union(rows["series"].tolist())
        if not (bad := dict(self.unusual(rows))):
            return None
        before = {
            key[2]: copy for call in suspect.calls[::-1] for key, copy in call.buffers.items()
        }
        now = dict(self._models.statistics())
        for series, kind in bad.items():
            was_finite = series in before and not nonfinite_kind(before[series])
            is_new = was_finite or series in known
            if is_new and series in now and nonfinite_kind(now[series], True):
                stack = suspect.calls[0].stack if was_finite else ()
                return self._in_buffer(step, kind, series, now[series], stack)
            self.harmless.add((series, kind))
        return None

    def _in_buffer(
        self, step: int, kind: str, series: int, tensor: Any, stack: tuple[Line, ...]
    ) -> Failure:
        """Without a `stack`, it was spoiled between two steps."""
        named = self._models.names.of_tensor(tensor)
        name = named.owner if named else self._log.names[series]
        detail = "The loss was finite, but an evaluation would use that buffer."
        failure = Failure(step, kind, "forward", name, f"the buffer `{name}`", stack, [detail])
        if not stack:
            failure.why_no_rerun = (
                "That happened before the step, in a call that no backward pass followed. Look "
                "for an evaluation without `model.eval()`."
            )
        return failure

    def backward(self, step: int, suspect: Pass, bad: Rows) -> Failure:
        first = self.in_forward_order(bad, suspect.outputs())[-1]
        name, kind = self._log.names[first["series"]], kind_of(first["value"])
        failure = Failure(step, kind, "backward", name, f"the gradient of `{name}`", suspect.stack)
        if suspect.loss is not None:
            failure.details.append(f"The loss was finite: {suspect.loss:.4g}.")
        if len(bad) > 1:
            failure.details.append(
                f"Of {len(bad):,} parameters with such a gradient, that is the nearest to the loss."
            )
        return failure

    def stale(self, step: int, passes: list[Pass], bad: Rows, skipped: int) -> Failure | None:
        """For `bad` gradients that were so before each pass. `skipped` is a step, or negative."""
        measured = [(each, each.stale) for each in passes if each.stale is not None]
        for _, before in measured:
            bad = bad[np.isin(bad["series"], nonfinite(before.rows())["series"])]
        if not (measured and len(bad)):
            return None
        suspect = measured[0][0]
        first = self.in_forward_order(bad, suspect.outputs())[-1]
        name, kind = self._log.names[first["series"]], kind_of(first["value"])
        what = f"the gradient of `{name}` already held it before `backward()`"
        source = "an earlier backward pass" if step else "before the recording"
        if skipped >= 0:
            source = f"step {skipped}, which the GradScaler skipped"
        failure = Failure(step, kind, "backward", name, what, suspect.stack)
        failure.lead = f"The {kind} from {source}{',' * (skipped >= 0)} spoiled step {step}"
        failure.why_no_rerun = "Gradients add up, so it stays until `zero_grad()` is called."
        return failure

    def in_forward_order(self, gradients: Rows, outputs: Rows) -> Rows:
        """By when their modules first ran. Of one module's parameters, the first comes last."""
        ran = {series: at for at, series in reversed(list(enumerate(outputs["series"].tolist())))}
        keys, place = {}, (-1, 0)
        for known, _ in self._models.parameters():
            # A module that was not seen to run is taken to come where it is listed. A parent uses
            # its own parameters, such as positions, before its layers.
            places = [ran[each] for each in known.owner if each in ran] if len(ran) > 1 else []
            place = (min(places), -len(known.owner)) if places else place
            keys[known.gradient] = (place, known.owner.start, -known.gradient)
        ordered: Rows = gradients[
            sorted(range(len(gradients)), key=lambda at: keys.get(gradients["series"][at], ()))
        ]
        return ordered

    def _batch(self, step: int, calls: list[Call]) -> Failure | None:
        for name, call, given in named_inputs(calls):
            # What has a history was made by code that was not seen, and is no part of the batch.
            if not given.has_history and (kind := nonfinite_kind(given.copy, True)):
                if given.is_remade and given.made_by:
                    what = f"`{name}`, which was computed without gradients"
                    return Failure(step, kind, "forward", name, what, given.made_by.call.stack)
                details = [_describe(name, given.copy, kind), _LOOK_INSIDE]
                return Failure(step, kind, "batch", name, f"`{name}`", call.stack, details)
        return None

    def _weights(self, step: int, stack: tuple[Line, ...]) -> Failure | None:
        for known, tensor in () if self.updates_in_backward else self._models.parameters():
            kind = nonfinite_kind(tensor, True)
            if kind and (known.weight, kind) not in self.harmless:
                name = self._log.names[known.weight]
                what = f"`{name}` already held it before the forward pass"
                cause = "No optimizer that was watched put it there: look at what else writes it"
                cause += "." if step else ", such as the initialisation or an earlier run."
                return Failure(step, kind, "update", name, what, stack, [cause])
        return None


def named_inputs(calls: list[Call]) -> Iterator[tuple[str, Call, Input]]:
    """The batch. A model's inputs are named after its arguments, and others also by their call."""
    seen: set[object] = set()
    names: set[str] = set()
    for call in calls:
        for given in call.inputs:
            if given.copy is not None and given.identity not in seen:
                seen.add(given.identity)
                name = plain = _variable_of(call, given) or _input_name(call, given.path)
                while name in names:
                    name = f"{plain}#{len(names) + 1}"
                names.add(name)
                yield name, call, given


def _variable_of(call: Call, given: Input) -> str:
    """For an operand of an operator, whose arguments have no names."""
    if call.is_of_model or not _input_name(call, given.path).endswith("]"):
        return ""
    same = (pair for pair in user_variables() if id(pair[1]) == given.identity[0])
    names = (k for k, x in same if isinstance(x, torch.Tensor) and x.shape == given.copy.shape)
    return next((name for name in names if not name.startswith("_")), "")


def _input_name(call: Call, path: tuple[Any, ...]) -> str:
    target = call.target()
    is_module = isinstance(target, torch.nn.Module)
    _, key, *rest = path
    if isinstance(key, int):
        names = []
        with suppress(TypeError, ValueError, AttributeError):
            signature = inspect.signature(unwrapped(target).forward if is_module else target)
            names = [p.name for p in signature.parameters.values() if p.kind < p.VAR_POSITIONAL]
        key = names[key] if key < len(names) else f"args[{key}]"
    name = key + "".join(f"[{each!r}]" for each in rest)
    if call.is_of_model:
        return str(name)
    called = type(target).__name__ if is_module else getattr(target, "__name__", "call")
    return f"{called.strip('_')}.{name}"


def _describe(name: str, tensor: Any, kind: str) -> str:
    text = f"`{name}` is {short_name(tensor.dtype)}{list(tensor.shape)}"
    if tensor.layout is not torch.strided or not tensor.dim():
        return f"{text}."
    is_bad = (tensor.isnan() if kind == "NaN" else tensor.isinf()).cpu().numpy()
    first = [int(at) for at in np.unravel_index(is_bad.argmax(), is_bad.shape)]
    return f"{text}, with {is_bad.sum():,} {kind}, the first at {first}."
