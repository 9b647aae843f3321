"""Acts on the first failure: writes it, keeps its batch, has it run again, and stops the code."""

from dataclasses import replace
from typing import Any

from gpudebug.errors import NonFiniteError
from gpudebug.libraries.torch.training.blame import Blame, Failure, named_inputs
from gpudebug.libraries.torch.training.hooks import Hooks
from gpudebug.libraries.torch.training.log import StepLog
from gpudebug.libraries.torch.training.measuring import is_plain, nonfinite_kind
from gpudebug.libraries.torch.training.models import Models
from gpudebug.libraries.torch.training.passes import Pass
from gpudebug.libraries.torch.training.rerun import Rerun
from gpudebug.libraries.torch.training.updates import UpdateCopy
from gpudebug.store.tables.training import BAD_STEPS, REPRODUCED, TRACED

MAX_TRIALS = 3


class Verdict:
    """Is given once in a recording."""

    def __init__(self, log: StepLog, models: Models, hooks: Hooks) -> None:
        self.is_given = False
        self.failure: Failure | None = None
        self.may_stop = log.session.options.stop_on_nan
        self.blame = Blame(log, models)
        self._log, self._models, self._hooks = log, models, hooks
        self._trials = 0

    def of_pass(self, failure: Failure, bad: Pass, passes: list[Pass]) -> None:
        if len(passes) > 1:
            failure.details.append(
                f"That was batch {passes.index(bad)} of the {len(passes)} that the step "
                f"accumulated, and batch {bad.number} of the run, both counted from 0."
            )
        outcome = self._begin(failure, [bad])
        if self.blame.updates_in_backward:
            failure.why_no_rerun = "The step was not run again: its update had changed the weights."
        outcome = outcome or failure.why_no_rerun
        if not outcome and failure.phase != "update":
            rerun = Rerun(self._log.session, self._models, self._hooks)
            outcome = rerun.of_pass(bad, failure.phase == "backward", self.blame.harmless)
            is_acquitted = failure.phase == "batch" and rerun.acquits_inputs  # as masked labels are
            if is_acquitted:
                failure = self.blame.forward(failure.step, bad, trusts_batch=True) or failure
            is_of_batch = is_acquitted and rerun.is_before_layer  # which the model dealt with
            if (
                failure.phase == "forward"
                and outcome == REPRODUCED
                and rerun.layer
                and not is_of_batch
            ):
                name = self._log.names[rerun.layer[0]]
                if rerun.is_before_layer or name != failure.name:
                    where = "in the code before" if rerun.is_before_layer else "inside"
                    failure.name, failure.what = name, f"{where} `{name}`"
                    failure.kind = rerun.layer[1]
        is_intact = failure.phase != "update" and not failure.why_no_rerun
        if self.may_stop and is_intact:
            self._models.restore_buffers(next((c.buffers for c in bad.calls if c.buffers), {}))
        self._end(failure, outcome, is_intact)

    def fails_unscaled(self, overflowed: Pass) -> bool:
        """If so, the pass is left without its scale. Each trial runs the user's model again."""
        self._trials += 1
        if self._trials > MAX_TRIALS:
            return False
        unscaled = overflowed.unscaled()
        if fails := Rerun(self._log.session, self._models, self._hooks).is_reproducible(unscaled):
            overflowed.roots = unscaled.roots
        return fails

    def of_update(
        self, failure: Failure, passes: list[Pass], before: UpdateCopy | None, optimizer: Any
    ) -> None:
        """With the `optimizer`, the update has only just been made, and can be taken back."""
        gradients = [gradient for _, gradient, _ in before.saved.values()] if before else []
        if any(map(nonfinite_kind, gradients)):
            failure.details.append(
                "The gradients were finite after `backward()`, but no longer when the optimizer "
                "got them: look at the code in between."
            )
        if is_restored := bool(self.may_stop and before and optimizer):
            before.restore(optimizer)  # type: ignore[union-attr]
        outcome = self._begin(failure, passes)
        if not outcome and failure.what.startswith("your code"):
            outcome = "No optimizer made that update, so it could not be run again."
        rerun = Rerun(self._log.session, self._models, self._hooks)
        self._end(failure, outcome or rerun.of_update(before, failure.stack), is_restored)

    def _begin(self, failure: Failure, passes: list[Pass]) -> str:
        """Gives TRACED if the tensor tracer has seen the step itself."""
        self.is_given = True
        self._write(failure, "")  # in case the process does not survive the rerun
        calls = [call for each in passes for call in each.calls]
        for name, _, given in named_inputs(calls):
            if is_plain(given.copy) and not given.has_history and not given.copy.is_quantized:
                self._log.keep("batch", name, given.copy.to_dense())
        for name, state in next((c.random_state for c in calls if c.random_state), {}).items():
            self._log.keep("random_state", name, state)
        return TRACED if self._log.session.options.tensors else ""

    def _end(self, failure: Failure, rerun: str, are_weights_safe: bool) -> None:
        self.failure = replace(failure, stack=())
        self._write(failure, rerun)
        self._log.session.announce(failure.headline)
        if self.may_stop:
            weights = "The weights are as they were before this step's update."
            raise NonFiniteError(" ".join([failure.headline, *[weights] * are_weights_safe]))

    def _write(self, failure: Failure, rerun: str) -> None:
        session = self._log.session
        session.append(
            BAD_STEPS,
            True,
            **{key: getattr(failure, key) for key in ("step", "kind", "phase", "name", "headline")},
            **self._log.place(failure.stack),
            detail="\n".join(failure.details),
            rerun=rerun,
            time_ns=session.now_ns(),
        )
