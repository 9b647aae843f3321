"""The first NaN or inf: its step, its phase, its layer and its operator."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import gpudebug
from gpudebug.libraries.torch.training import rerun, updates
from tests.support.findings import alarms, only
from tests.support.training import (
    Net,
    Run,
    Scaled,
    Switch,
    blamed,
    series,
    spoil_batch,
    steps_of,
    switch_to,
    watch,
)


def spoil_labels(run):
    run.y[0] = torch.inf


def spoil_loss(run):
    run.loss_of = lambda out, y: (out - 100).log().mean()


def spoil_gradient_of_loss(run):
    run.loss_of = lambda out, y: (out - out.detach()).square().sum().sqrt()


def spoil_moment(run):
    run.optimizer.state[run.model.last.weight]["exp_avg_sq"].fill_(-1)


def spoil_weight(run):
    run.model.last.weight.data[0, 0] = torch.nan


FAULTS = {
    "batch": (spoil_batch, "batch", "x", ""),
    "labels": (spoil_labels, "batch", "mse_loss.target", ""),
    "layer": (switch_to(lambda x: (x - 1).log()), "forward", "switch", "log"),
    "loss": (spoil_loss, "forward", "loss", "log"),
    "gradient": (switch_to(torch.sqrt), "backward", "norm.weight", "Backward"),
    "gradient of the loss": (spoil_gradient_of_loss, "backward", "last.weight", "Backward"),
    "moment": (spoil_moment, "update", "last.weight", "sqrt"),
    "weight": (spoil_weight, "update", "last.weight", ""),
}


@pytest.mark.parametrize(("plant", "phase", "name", "op"), FAULTS.values(), ids=FAULTS)
def test_each_fault_is_named_and_the_run_is_unchanged(plant, phase, name, op):
    plain = Run()
    plain.loop(plant=plant)
    expected, run = plain.state(), Run()
    rec = run.watched(plant=plant)
    assert run.state() == expected
    assert blamed(rec) == (3, phase, name)
    (error,) = rec.findings.query("severity == 'error'").itertuples()
    assert "survived" not in rec.report()
    assert error.step == 3 and op in error.op and phase in error.message and error.lineno
    assert steps_of(rec) == list(range(6))


@pytest.mark.parametrize("fault", ["batch", "layer", "gradient", "moment"])
def test_stopping_leaves_the_weights_unspoiled(fault):
    plain = Run()
    plain.loop(3)
    run = Run()
    with pytest.raises(gpudebug.NonFiniteError, match=r"step 3.*weights are as they were"):
        run.watched(plant=FAULTS[fault][0], options={"stop_on_nan": True})
    assert all(map(torch.equal, run.model.parameters(), plain.model.parameters()))
    assert [kind for _, kind in alarms(gpudebug.last())] == ["nan"]


def test_the_batch_and_the_random_state_are_kept(tmp_path):
    run, seen = Run(), {}

    def plant(run):
        spoil_batch(run)
        seen.update(x=run.x.clone(), torch=torch.get_rng_state(), python=random.getstate())

    rec = run.watched(plant=plant)
    bad = gpudebug.load(rec.save(tmp_path / "run.gpudebug")).bad_step
    np.testing.assert_array_equal(bad.batch["x"], seen["x"])
    np.testing.assert_array_equal(bad.random_state["torch"], seen["torch"])
    assert bad.random_state["python"] == seen["python"]
    np.random.RandomState().set_state(bad.random_state["numpy"])


def test_the_rerun_draws_the_same_random_numbers_and_gives_them_back():
    drawn = []

    def fault(x):
        drawn.append((torch.rand(()).item(), random.random(), np.random.rand()))
        return x / 0

    Run().watched(5, switch_to(fault))
    step, again, following = drawn
    assert step == again and not set(step) & set(following)


def test_a_parents_own_code_is_not_blamed_on_the_next_layer():
    class Block(Net):
        def forward(self, x):
            return self.last(self.first(x).sqrt())

    rec = Run(lambda: nn.Sequential(Block())).watched(1)
    assert blamed(rec) == (0, "forward", "0") and only(rec, "nan")["op"] == "sqrt"


def test_code_between_two_models_is_not_blamed_on_the_second():
    run = Run()
    run.call = lambda x: run.model.last(run.model.first(x).sqrt())
    only(run.watched(1), "nan", "in the code before `last`")


def test_labels_that_are_masked_with_nan_are_not_blamed():
    run = Run()

    def masked(out, y):
        y[0] = torch.nan
        return torch.where(y.isnan(), y.new_zeros(()), out).sum() * torch.where(y > 9, y, out)[1, 0]

    def plant(run):
        run.loss_of = lambda out, y: (masked(out, y) * 0 - 1).log()

    run.loss_of = masked
    assert blamed(run.watched(plant=plant)) == (3, "forward", "loss")


def test_a_mask_in_an_output_is_no_alarm_and_is_not_blamed_later():
    run = Run(lambda: nn.Sequential(nn.Linear(8, 4), Net().switch, nn.Softmax(1), Net().switch))
    run.model[1].fault = lambda x: x.masked_fill(torch.arange(4) == 0, -torch.inf)
    run.loss_of = lambda out, y: out[:, 1].mean()
    assert alarms(run.watched(3)) == []
    rec = run.watched(plant=lambda run: setattr(run.model[3], "fault", lambda x: x / 0))
    assert blamed(rec) == (3, "forward", "3")


def test_an_eps_that_vanishes_in_a_large_float16_model(monkeypatch):
    monkeypatch.setattr(updates, "SMALL_BYTES", 0)
    rec = Run(lambda: nn.Sequential(nn.Linear(8, 1), nn.Threshold(9, 0)).half()).watched(2)
    assert blamed(rec) == (0, "update", "0.weight")
    assert only(rec, "nan")["op"] == "addcdiv_"


def test_a_large_model_is_copied_only_before_an_update_at_risk(monkeypatch):
    monkeypatch.setattr(updates, "SMALL_BYTES", 0)
    rec = Run().watched(plant=lambda run: run.optimizer.param_groups[0].update(lr=np.inf))
    assert blamed(rec) == (3, "update", "first.weight")
    assert "reproduced it" in rec.findings["message"][0]
    rec = Run().watched(plant=spoil_moment)
    assert blamed(rec) == (3, "update", "last.weight")
    only(rec, "nan", "not run again")


def test_under_a_scaler_a_bad_batch_is_an_error():
    rec = Scaled(2.0**19).watched(8, spoil_batch, at=6)
    assert blamed(rec) == (6, "batch", "x") and alarms(rec) == [("error", "nan")]


def test_under_a_scaler_the_rerun_has_the_same_autocast():
    rec = Scaled().watched(plant=switch_to(lambda x: x * 1e3 * 1e3))
    assert blamed(rec) == (3, "forward", "switch")
    assert only(rec, "inf", "float16")["op"] == "mul"


def test_a_gradient_that_no_scale_can_save_is_an_error():
    rec = Scaled(4.0).watched(8, switch_to(torch.sqrt), at=1)
    assert blamed(rec)[1] == "backward"
    only(rec, "nan", "every step since step 1")


def test_the_bad_one_of_accumulated_batches():
    run = Run()

    def loop():
        for batch in range(8):
            x, y = run.batch()
            functional.mse_loss(run.model(x=x / (batch != 5)), y).backward()
            if batch % 4 == 3:
                run.optimizer.step()
                run.optimizer.zero_grad()

    rec = watch(loop)
    assert blamed(rec) == (1, "batch", "x")
    only(rec, "inf", "batch 5 of the run")


@pytest.mark.parametrize("reaction", ["break", "continue", "no update"])
def test_a_loop_that_notices_the_nan_itself(reaction):
    run = Run(lambda: nn.Linear(8, 1))

    def loop():
        for step in range(6):
            x, y = run.batch()
            run.optimizer.zero_grad()
            loss = run.loss_of(run.model(x * (np.nan if step == 3 else 1)), y)
            if loss.isnan() and reaction == "break":
                break
            if loss.isnan() and reaction == "continue":
                continue
            loss.backward()
            if not loss.isnan():
                run.optimizer.step()

    rec = watch(loop)
    assert blamed(rec) == (3, "batch", "input")
    assert list(series(rec, "loss", "loss")) == list(range(4 if reaction == "break" else 6))


def test_a_modules_counter_is_put_back_in_the_copy():
    class Counting(nn.Linear):
        def forward(self, x):
            self.calls += 1
            return super().forward(x) / (self.calls != 3)

    run = Run(lambda: Counting(8, 1))
    run.model.calls = 0
    assert only(run.watched(3), "inf")["op"] == "div" and run.model.calls == 3


def test_what_does_not_reproduce_says_so():
    divisors = iter([0, 1])
    rec = Run().watched(4, switch_to(lambda x: x / next(divisors)))
    assert blamed(rec) == (3, "forward", "switch")
    assert only(rec, "nan", "did not reproduce")["op"] == ""


def test_what_does_not_fit_says_so(monkeypatch):
    fault = switch_to(lambda x: x / 0)
    only(Run().watched(4, fault, options={"tensor_budget": 10}), "nan", "did not fit")
    monkeypatch.setattr(rerun, "has_room", lambda *_: False)
    only(Run().watched(4, fault), "nan", "does not fit in memory")


@pytest.mark.parametrize("writes", [False, True])
def test_a_rerun_that_reaches_the_users_model_leaves_it_alone(writes):
    def make():
        run = Run()

        def forward(x):
            if writes:
                run.model.norm.running_mean.add_(1)
            return Net.forward(run.model, x) * run.model.last.bias

        run.model.forward = forward
        return run

    plain, fault = make(), switch_to(torch.sqrt)
    plain.loop(4, fault)
    expected, run = plain.state(), make()
    only(run.watched(4, fault), "nan", "would have changed your model" if writes else "Sqrt")
    assert run.state() == expected


def test_a_tied_weight_is_not_taken_for_the_nearest_to_the_loss():
    run = Run(lambda: nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), Switch(), nn.Linear(8, 8)))
    run.model[3].weight, run.loss_of = run.model[0].weight, lambda out, y: out.sum()
    run.model[2].fault = lambda x: (x * 0).sqrt()
    assert blamed(run.watched(1)) == (0, "backward", "1.weight")


def test_running_statistics_and_moments_that_overflow_under_a_finite_loss():
    run = Run(lambda: Net().half(), torch.optim.SGD)
    rec = run.watched(4, lambda run: run.x.mul_(5000))
    assert blamed(rec) == (3, "forward", "norm.running_var")
    run = Run(lambda: nn.Linear(8, 1))
    run.loss_of = lambda out, y: out.mean()
    error = only(run.watched(4, lambda run: run.x.mul_(1e30)), "inf", "`exp_avg_sq` of `weight`")
    assert (error["step"], error["op"]) == (3, "addcmul_")


def test_a_custom_function_in_the_loss():
    class Mean(torch.autograd.Function):
        forward = staticmethod(lambda context, out: out.mean())
        backward = staticmethod(lambda context, gradient: gradient.expand(6, 1).neg().sqrt())

    run = Run()
    run.loss_of = lambda out, y: Mean.apply(out)
    assert only(run.watched(1), "nan")["op"] == "MeanBackward.sqrt"


def test_gradients_that_are_set_from_autograd_grad():
    def update(loss):
        weights = list(run.model.parameters())
        for weight, gradient in zip(weights, torch.autograd.grad(loss, weights), strict=True):
            weight.grad = gradient
        run.optimizer.step()

    run = Run()
    run.update = update
    rec = run.watched(4, switch_to(torch.sqrt))
    assert series(rec, "loss", "loss") == dict(enumerate(run.losses))
    assert only(rec, "nan", "SqrtBackward")["step"] == 3


def test_the_failure_can_be_exported(tmp_path):
    rec = Run().watched(4, switch_to(lambda x: (x - 1).log()))
    assert "log" in rec.export_replay(tmp_path / "nan.py").path.read_text()


def test_an_ignored_layer_raises_no_alarm():
    rec = Run().watched(4, switch_to(torch.sqrt), options={"ignore": ["first", "norm"]})
    assert alarms(rec) == []


def test_with_the_tensor_tracer_on_there_is_one_error_and_no_rerun():
    calls = []
    fault = switch_to(lambda x: calls.append(0) or (x - 1).log())
    rec = Run().watched(4, fault, options={"tensors": True})
    error = only(rec, "nan")
    assert (error["step"], error["op"], len(calls)) == (3, "log", 1)


@pytest.mark.parametrize("in_place", [False, True])
def test_a_compiled_model_keeps_its_graph_and_is_rerun_eagerly(compiler, in_place):
    graphs, run = [], Run()
    run.model.switch.fault = lambda x: (x + run.model.offset).log()
    run.model.offset = torch.ones(())
    options = {"backend": lambda graph, _: graphs.append(graph) or graph, "fullgraph": True}
    if in_place:
        run.model.compile(**options)
    else:
        run.call = torch.compile(run.model, **options)
    run.loop(1)
    rec = run.watched(plant=lambda run: run.model.offset.fill_(-1))
    assert len(graphs) == 1
    assert blamed(rec) == (3, "forward", "switch") and only(rec, "nan")["op"] == "log"
    assert list(series(rec, "first.weight", "gradient")) == list(range(6))


def test_weights_that_the_loop_spoils_after_its_last_update():
    run = Run(lambda: nn.Linear(8, 1))

    def loop():
        for step in range(3):
            run.model(run.batch()[0]).mean().backward()
            run.optimizer.step()
            run.model.weight.data /= step < 2

    assert blamed(watch(loop)) == (2, "update", "weight")


def test_gaps_that_the_model_fills_are_not_where_a_bad_loss_began():
    class Imputing(nn.Linear):
        def forward(self, x):
            return super().forward(x.nan_to_num())

    run = Run(lambda: Imputing(8, 3))

    def loop():
        for step in range(3):
            x = run.batch()[0]
            x[0, 0] = torch.nan
            labels = torch.full([len(x)], -100 if step == 2 else 0)
            functional.cross_entropy(run.model(x), labels).backward()
            run.optimizer.step()

    assert blamed(watch(loop)) == (2, "forward", "loss")


REFUSERS = {
    "a function": lambda h: functional.binary_cross_entropy(h.sigmoid(), torch.ones_like(h)),
    "a module": lambda h: nn.BCELoss()(h.sigmoid(), torch.ones_like(h)),
    "a distribution": lambda h: (
        torch.distributions.Normal(h, 1.0, validate_args=True).rsample().mean()
    ),
    "compiled code": lambda h: h[torch.multinomial(h.flatten().exp(), 1)].mean(),
}


@pytest.mark.parametrize("refuser", REFUSERS.values(), ids=REFUSERS)
@pytest.mark.parametrize("is_in_the_model", [False, True])
def test_a_nan_at_which_pytorch_raises(refuser, is_in_the_model):
    def plant(run):
        if is_in_the_model:
            run.model.switch.fault = lambda x: refuser((x - 100).log())
        else:
            run.loss_of = lambda out, y: refuser((out - 100).log())

    with pytest.raises((RuntimeError, ValueError)):
        Run().watched(plant=plant)
    error = only(rec := gpudebug.last(), "nan")
    assert blamed(rec)[:2] == (3, "forward") and error["op"] == "log"
    assert "the call that raised" in error["message"] and "x" in rec.bad_step.batch


def test_another_error_beside_a_harmless_nan_is_no_failure():
    def loss_of(out, y):
        unused = (out - 100).log()
        return functional.mse_loss(out[: len(unused) - 2], y[:3])

    with pytest.raises(RuntimeError), pytest.warns(UserWarning, match="target size"):
        Run().watched(plant=lambda run: setattr(run, "loss_of", loss_of))
    assert gpudebug.last().bad_step is None


def test_an_optimizer_that_updates_less_often_gets_its_own_count():
    maker, critic = nn.Linear(4, 4), nn.Linear(4, 1)
    of_maker, of_critic = torch.optim.Adam(maker.parameters()), torch.optim.SGD(critic.parameters())

    def loop():
        for turn in range(4):
            for _ in range(5):
                critic(torch.randn(3, 4)).mean().backward()
                of_critic.step()
            (critic(maker(torch.randn(3, 4))) / (turn != 2)).square().mean().backward()
            of_maker.step()

    message = only(watch(loop), "inf")["message"]
    assert "at step 14" in message and "For this Adam, it was update 2," in message
