"""Loops with the slips and the idioms of real training code."""

import numpy as np
import pytest
import torch
from torch import nn

from gpudebug.errors import NonFiniteError
from tests.support.findings import alarms, only
from tests.support.training import Run, Scaled, blamed, spoil_batch, steps_of, switch_to, watch


@pytest.mark.parametrize("at", [3, 6], ids=["between steps", "after the last"])
def test_a_statistic_that_an_evaluation_spoils_is_an_error(at):
    run = Run()

    def loop():
        run.loop(at)
        with torch.no_grad():
            run.model(torch.full((6, 8), torch.nan))
        run.loop(6 - at)

    rec = watch(loop)
    assert blamed(rec) == (at, "forward", "norm.running_mean")
    assert "without `model.eval()`" in only(rec, "nan").message


def test_stopping_puts_the_running_statistics_back():
    plain = Run()
    plain.loop(3)
    run = Run()
    with pytest.raises(NonFiniteError):
        run.watched(plant=spoil_batch, options={"stop_on_nan": True})
    torch.testing.assert_close(run.model.state_dict(), plain.model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("set_to_none", [True, False])
def test_gradients_that_are_cleared_before_the_update(set_to_none):
    run = Run()
    run.update = lambda loss: (
        loss.backward(),
        run.optimizer.zero_grad(set_to_none),
        run.optimizer.step(),
    )
    assert "changed no weight in 12 steps" in only(run.watched(12), "no_gradient").message


def test_a_later_failure_that_ruins_the_weights_is_told_too():
    run = Run(lambda: nn.Linear(8, 1))

    def loop():
        for step in range(8):
            loss = run.model(run.batch()[0]).mean() + (torch.nan if step == 2 else 0)
            if loss.isfinite():
                run.update(loss + (run.model.bias * 0).sqrt().sum() if step == 5 else loss)

    rec = watch(loop)
    assert rec.bad_step.step == 2
    assert (
        "at step 5, beginning with the gradient of `bias`"
        in only(rec, "training", "survived").message
    )


def test_the_rerun_leaves_outside_generators_and_tensors_as_they_were():
    def trained(is_watched):
        generator, rng, bank = (
            torch.Generator().manual_seed(1),
            np.random.default_rng(0),
            torch.zeros(2),
        )

        def noisy(x):
            bank[:1].add_(1)
            return (x + torch.randn(1, generator=generator) + rng.random() - 9).log()

        run = Run()
        rec = (run.watched if is_watched else run.loop)(4, plant=switch_to(noisy))
        assert not is_watched or only(rec, "nan").op == "log"
        return generator.get_state().tolist(), rng.random(), bank.tolist()

    assert trained(True) == trained(False)


def test_an_optimizer_that_steps_inside_the_backward_pass():
    run = Run(lambda: nn.Linear(8, 1))
    optimizers = {each: torch.optim.SGD([each], 0.1) for each in run.model.parameters()}
    for each in optimizers:
        each.register_post_accumulate_grad_hook(
            lambda p: optimizers[p].step() or optimizers[p].zero_grad()
        )
    run.update = lambda loss: loss.backward()
    healthy = run.watched()
    assert steps_of(healthy) == list(range(6)) and alarms(healthy) == []
    assert "steps inside `backward()`" in healthy.report()
    with pytest.raises(NonFiniteError, match=r"at step 3, with the batch: `input`\.$"):
        run.watched(plant=spoil_batch, options={"stop_on_nan": True})


def test_a_scale_that_keeps_falling_is_a_warning():
    run = Scaled(init_scale=2.0**10)

    def loop():
        for step in range(20):
            run.model.switch.fault = torch.sqrt if step % 2 else None
            run.loop(1)

    assert (
        "Its scale has fallen from 1,024" in only(rec := watch(loop), "training", "skipped").message
    )
    assert alarms(rec) == [("warning", "training")]


def test_what_was_computed_without_gradients_is_not_put_down_to_the_data():
    run, teacher = Run(), nn.Linear(8, 1)
    teacher.weight.data.fill_(torch.inf)

    def loop():
        with torch.no_grad():
            targets = teacher(torch.ones(6, 8))
        run.update((run.model(run.batch()[0]) - targets).sum())

    rec = watch(loop)
    assert blamed(rec) == (0, "batch", "targets")
    assert "a Linear had run without gradients on test_loops.py line" in only(rec, "inf").message


@pytest.mark.parametrize("keep", [lambda x: x, lambda x: [0, x], lambda x: {"kl": x}])
def test_a_loss_that_the_model_leaves_on_itself_is_run_again(keep):
    class Encoder(nn.Linear):
        def forward(self, x):
            self.extra = keep((super().forward(x) - 9).log().sum())
            return super().forward(x)

    run = Run(lambda: nn.Sequential(Encoder(8, 1)))
    pick = {list: lambda x: x[1], dict: lambda x: x["kl"]}.get(type(keep(0)), lambda x: x)
    run.loss_of = lambda out, y: out.mean() + pick(run.model[0].extra)
    assert only(run.watched(1), "nan").op == "log"


def test_a_bias_that_cancels_is_a_note():
    run = Run(lambda: nn.Linear(8, 1))
    run.loss_of = lambda out, y: out[:3].mean() - out[3:].mean()
    assert only(rec := run.watched(), "no_gradient", "`bias`").severity == "note"
    assert alarms(rec) == []


def test_an_optimizer_of_an_earlier_model():
    run = Run()
    run.call = nn.Linear(8, 1)
    rec = run.watched(plant=spoil_batch)
    assert rec.bad_step.step == 3 and steps_of(rec) == list(range(6))
    assert "No optimizer has `weight`, `bias`" in only(rec, "no_gradient").message
