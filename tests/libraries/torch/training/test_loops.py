"""Loops with the slips and the idioms of real training code."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from gpudebug.errors import NonFiniteError
from gpudebug.libraries.torch.training import tape
from tests.support.findings import alarms, only
from tests.support.training import (
    Net,
    Run,
    Scaled,
    Switch,
    blamed,
    spoil_batch,
    steps_of,
    switch_to,
    watch,
)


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


def _every_other_step(run, fault):
    for step in range(20):
        run.model.switch.fault = fault if step % 2 else None
        run.loop(1)


def test_batches_that_fail_at_any_scale_are_examined_once_the_scale_has_fallen():
    plain = Scaled(init_scale=2.0**10)
    _every_other_step(plain, torch.sqrt)
    expected, run = plain.state(), Scaled(init_scale=2.0**10)
    rec = watch(lambda: _every_other_step(run, torch.sqrt))
    error = only(rec, "nan", "fails without the scale too")
    assert error.step == 17 and run.state() == expected
    assert error.message.startswith("The GradScaler began to skip steps at step 1. Step 17 has NaN")
    assert "(SqrtBackward0)" in error.message
    assert "how it finds its scale" not in rec.report()


def test_a_scale_that_large_gradients_bring_down_is_a_warning():
    run = Scaled(init_scale=2.0**10)
    run.loss_of = lambda out, y: out.float().sum() * (9000 if run.model.switch.fault else 1e-3)
    rec = watch(lambda: _every_other_step(run, torch.relu))
    assert "Its scale has fallen from 1,024" in only(rec, "training", "skipped").message
    assert rec.bad_step is None


def test_without_float16_the_first_skipped_step_is_examined():
    run = Scaled()
    run.call = run.model
    rec = watch(lambda: _every_other_step(run, torch.sqrt))
    assert only(rec, "nan", "fails without the scale too").message.startswith(
        "The first NaN came at step 1,"
    )


def test_skips_below_a_scale_that_worked_are_not_called_a_search():
    run = Scaled()
    rec = watch(lambda: [run.loop(2), run.loop(2, switch_to(torch.sqrt), at=0)])
    only(rec, "training", "at a scale of 128, though 256 had worked")


def test_an_overflow_that_is_never_cleared():
    run = Scaled(2.0**19)
    run.optimizer.zero_grad = lambda: None
    error = only(run.watched(4), "nan", "already held it before `backward()`")
    assert error.message.startswith("The NaN from step 0,") and "zero_grad()" in error.message


def test_a_gradient_that_an_earlier_cell_left():
    run = Run()
    run.model.last.bias.grad = torch.tensor([torch.nan])
    run.optimizer.zero_grad = lambda: None
    only(run.watched(2), "nan", "from before the recording spoiled step 0")


def test_an_overflow_that_stays_in_a_gradient_of_no_optimizer_is_harmless():
    run = Scaled(2.0**19)
    run.optimizer = torch.optim.Adam(run.model.last.parameters())
    rec = run.watched(14)
    assert alarms(rec) == [] and not rec.steps.query("step == 13")["skipped"].any()


@pytest.mark.parametrize("bad", [0, 1, 5, 8, 9, 11])
def test_a_batch_that_an_accumulating_loop_leaves_out(bad):
    run = Run(lambda: nn.Linear(8, 1))

    def loop():
        for batch in range(16):
            loss = run.model(run.batch()[0] * (np.nan if batch == bad else 1)).mean()
            if loss.isfinite():
                loss.backward()
            if batch % 4 == 3:
                run.optimizer.step()
                run.optimizer.zero_grad()

    rec = watch(loop)
    assert blamed(rec) == (bad // 4, "batch", "input") and steps_of(rec) == [0, 1, 2, 3]
    only(rec, "nan", f"batch {bad % 4} of the 4 that the step accumulated, and batch {bad} of")


@pytest.mark.parametrize("bad", [0, 3, 5])
def test_a_closure_that_gives_no_loss_is_one_step(bad):
    run = Run(lambda: nn.Linear(8, 1))

    def closure():  # as Lightning's, when `training_step` returns None
        loss = (run.model(run.batch()[0]).square().mean() * (-1 if run.step == bad else 1)).log()
        run.optimizer.zero_grad()
        if loss.isfinite():
            loss.backward()

    rec = watch(lambda: [run.optimizer.step(closure) for run.step in range(6)])
    assert blamed(rec) == (bad, "forward", "loss") and only(rec, "nan").op == "log"
    assert rec.steps.query("kind == 'loss'")["skipped"].tolist() == [n == bad for n in range(6)]


class Distilling(Run):
    """`soften` turns the teacher's output into the targets."""

    def __init__(self, soften=lambda scores: scores, mode=torch.no_grad):
        super().__init__()
        self.teacher, self.soften, self.mode = Teacher().eval(), soften, mode

    def loss_of_student(self, out, y):
        with self.mode():
            scores = self.teacher(self.x * 2)
        return (out - self.soften(scores.clone())).square().mean()

    def loop(self, *args, **kwargs):
        self.loss_of = self.loss_of_student
        super().loop(*args, **kwargs)


class Teacher(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.top = nn.Linear(8, 3), Switch()

    def forward(self, images):
        return self.top(self.body(images))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_layer_of_a_model_that_runs_without_gradients_is_named(mode):
    def plant(run):
        run.teacher.top.fault = lambda x: (x.abs() + 100).exp()

    plain = Distilling(mode=mode)
    plain.loop(plant=plant)
    expected, run = plain.state(), Distilling(mode=mode)
    rec = run.watched(plant=plant)
    assert blamed(rec) == (3, "forward", "top") and only(rec, "inf").op == "exp"
    assert run.state() == expected


def test_what_is_made_of_a_teachers_output_is_followed():
    def plant(run):
        run.teacher.top.fault = lambda x: x * 1e4

    rec = Distilling(lambda scores: scores.softmax(1).log()).watched(plant=plant)
    assert blamed(rec)[:2] == (3, "forward")
    assert only(rec, "inf", "log(0)").op == "log"


@pytest.mark.parametrize(("score", "is_told"), [(torch.nan, True), (-torch.inf, False)])
def test_hard_labels_that_are_chosen_from_nan(score, is_told):
    def plant(run):
        run.teacher.top.fault = lambda x: x.index_fill(1, torch.tensor([1]), score)

    rec = Distilling(lambda scores: scores.argmax(1, keepdim=True).float()).watched(plant=plant)
    assert alarms(rec) == [("warning", "training")] * is_told
    assert ("At step 3, `argmax` chose from NaN in what `Teacher`" in rec.report()) == is_told


def test_bad_data_that_goes_through_a_teacher_is_still_the_batch():
    def plant(run):
        run.loss_of = lambda out, y: (setattr(run, "x", run.x / 0), run.loss_of_student(out, y))[1]

    assert blamed(Distilling().watched(plant=plant)) == (3, "batch", "images")


def test_an_evaluation_is_not_copied_batch_by_batch(monkeypatch):
    run, copied = Run(), []
    monkeypatch.setattr(tape, "cloned", lambda tensor: copied.append(0) or tensor.clone())

    def loop():
        with torch.no_grad():
            for _ in range(50):
                run.model(run.batch()[0])
        assert not torch.overrides._get_current_function_mode_stack()

    watch(loop)
    assert len(copied) == tape.MAX_VIEWS


@pytest.mark.parametrize("steps", [6, 40])
def test_a_loop_that_skips_every_turn_from_some_step_on(steps):
    run = Run(lambda: nn.Linear(8, 1))

    def loop():
        for run.step in range(steps):
            loss = run.model(run.batch()[0] * (np.nan if run.step >= 3 else 1)).mean()
            if loss.isfinite():
                run.update(loss)

    rec = watch(loop)
    assert blamed(rec) == (3, "batch", "input") and steps_of(rec) == list(range(steps))
    if steps > 20:
        with pytest.raises(NonFiniteError, match="at step 3"):
            watch(loop, stop_on_nan=True)
        assert run.step < 20


@pytest.mark.parametrize("is_reentrant", [True, False])
def test_a_backward_operator_inside_a_checkpoint_has_its_layer_and_line(is_reentrant, tmp_path):
    class Checkpointed(Net):
        def forward(self, x):
            return self.last(checkpoint(self.switch, self.first(x), use_reentrant=is_reentrant))

    def fault(x):
        return (x * 0).sqrt()

    rec = Run(Checkpointed).watched(4, switch_to(fault))
    error = only(rec, "nan", "in the backward pass of Checkpointed.switch (SqrtBackward0)")
    assert "return (x * 0).sqrt()" in error.message
    assert "sqrt" in rec.export_replay(tmp_path / "nan.py").path.read_text()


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
