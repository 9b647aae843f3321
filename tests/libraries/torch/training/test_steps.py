"""What is recorded of healthy training, however its loop is written."""

import copy
import gc
import pickle
import threading
import traceback
import warnings
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import gpudebug
from gpudebug.capture.options import Options
from gpudebug.libraries.torch.training import _sizes, measuring
from gpudebug.libraries.torch.training.passes import Pass
from gpudebug.libraries.torch.training.tape import Call, Input, Link
from gpudebug.magics.header import read_request
from tests.support.findings import alarms, only
from tests.support.training import Net, Run, Scaled, series, steps_of, watch


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])  # the latter as on a GPU
def test_the_table_holds_the_real_sizes(tmp_path, dtype):
    run, expected = Run(lambda: Net().to(dtype)), {}

    def update(loss):
        loss.backward()
        expected["gradient"] = run.model.first.weight.grad.norm().item()
        nn.utils.clip_grad_norm_(run.model.parameters(), 1e-3)
        run.optimizer.step()
        expected["weight"] = run.model.first.weight.norm().item()

    run.update = update
    run.model.first.register_forward_hook(lambda *call: expected.update(output=call[2].detach()))
    rec = run.watched(4)
    assert alarms(rec) == [] and rec.bad_step is None
    assert series(rec, "loss", "loss") == dict(enumerate(run.losses))
    for kind in ("gradient", "weight"):
        assert series(rec, "first.weight", kind)[3] == pytest.approx(expected[kind])
        assert set(rec.steps.query("kind == @kind")["name"]) == set(
            dict(run.model.named_parameters())
        )
    row, output = rec.steps.query("name == 'first'").iloc[-1], expected["output"]
    sizes = output.norm(), output.square().mean().sqrt(), output.abs().max()
    assert row[["value", "rms", "abs_max"]].tolist() == pytest.approx(list(map(float, sizes)))
    assert series(rec, "Net", "output") == series(rec, "last", "output")
    vitals = rec.vitals.query("name == 'Training'")
    assert vitals.query("attr == 'loss'")["number"].tolist() == run.losses
    assert len(vitals.query("attr == 'gradient_norm'")) == 4
    assert gpudebug.load(rec.save(tmp_path / "run.gpudebug")).steps.equals(rec.steps)


@pytest.mark.parametrize("make", [Run, Scaled])
def test_the_weights_are_bit_for_bit_the_same(make):
    plain = make()
    plain.loop()
    expected, watched = plain.state(), make()
    watched.watched()
    assert watched.state() == expected


def test_a_step_is_read_once(monkeypatch):
    reads, tolist = [], torch.Tensor.tolist
    monkeypatch.setattr(torch.Tensor, "tolist", lambda t: reads.append(t) or tolist(t))
    Run(lambda: Net().double()).watched(10)  # which is measured as on a GPU
    assert len(reads) == 10 + 3  # and at the end: the last update, the weights and the buffers


def test_steps_are_there_while_it_runs():
    run = Run()
    with gpudebug.record(training=True) as rec:
        run.loop(3)
        assert list(series(rec, "loss", "loss")) == [0, 1, 2]
        rec.flush()
        assert list(series(rec, "last.bias", "weight")) == [0, 1, 2]


@pytest.mark.parametrize("fused", [False, True])
def test_steps_that_a_scaler_skips_count_and_are_a_note(fused):
    run = Scaled(2.0**19, fused=fused)
    rec = run.watched(8)
    assert run.skipped[0] and not run.skipped[-1]
    assert rec.steps.query("kind == 'loss'")["skipped"].tolist() == run.skipped
    assert series(rec, "loss", "loss") == dict(enumerate(run.losses))
    assert 0.01 < series(rec, "last.weight", "gradient")[7] < 100  # unscaled
    assert alarms(rec) == []
    assert only(rec, "training", "GradScaler")["step"] == 0


@pytest.mark.parametrize("has_no_grad", [True, False])
def test_accumulation_and_evaluation_make_no_steps(has_no_grad):
    run = Run()

    def loop():
        for batch in range(7):
            x, y = run.batch()
            loss = functional.mse_loss(run.model(x), y) / 3
            run.losses.append(loss.item())
            loss.backward()
            if batch % 3 == 2:
                run.optimizer.step()
                run.optimizer.zero_grad()
                with torch.set_grad_enabled(not has_no_grad):
                    run.model.eval()(x * 1e9).sum()
                run.model.train()

    rec = watch(loop)
    losses = [sum(run.losses[:3]), sum(run.losses[3:6])]
    assert series(rec, "loss", "loss") == pytest.approx(dict(enumerate(losses)))
    assert rec.steps["value"].max() < 1e3 and alarms(rec) == []


def test_what_else_is_computed_from_the_loss_makes_no_steps():
    run = Run()
    totals = [0]
    run.update = lambda loss: (totals.append(totals[-1] + loss), Run.update(run, loss), loss * 2)
    assert steps_of(run.watched(4)) == [0, 1, 2, 3]


def test_memory_does_not_grow_with_the_run():
    run, counts = Run(lambda: nn.Linear(8, 1)), []
    with gpudebug.record(training=True):
        for _ in range(3):
            run.loop(10)
            ours = (
                x for x in gc.get_objects() if type(x) in (Call, Input, Link, Pass, measuring.Sizes)
            )
            counts.append(sum(1 for _ in ours))
    assert 0 < counts[2] <= counts[1]


def test_two_optimizers_share_a_step():
    maker, critic = (nn.Sequential(nn.Linear(4, n), nn.Tanh()) for n in (4, 1))
    of_maker, of_critic = (torch.optim.Adam(each.parameters()) for each in (maker, critic))

    def loop():
        for step in range(5):
            fake = maker(torch.randn(3, 4))
            of_critic.zero_grad()
            critic(torch.ones(3, 4)).mean().backward()
            critic(fake.detach()).mean().neg().backward()
            of_critic.step()
            if step >= 2:
                of_maker.zero_grad()
                critic(fake).mean().backward()
                of_maker.step()

    rec = watch(loop)
    assert list(series(rec, "critic.0.weight", "gradient")) == steps_of(rec) == [0, 1, 2, 3, 4]
    assert (
        list(series(rec, "maker.0", "output")) == list(series(rec, "loss#2", "loss")) == [2, 3, 4]
    )
    assert alarms(rec) == []


def test_models_trained_one_after_the_other():
    def loop():
        for scale in (1, 1000):
            run = Run()
            run.loss_of = lambda out, y, scale=scale: scale * functional.mse_loss(out, y)
            run.loop(6)

    rec = watch(loop)
    assert steps_of(rec) == list(range(12)) and alarms(rec) == []


@pytest.mark.parametrize("has_module", [True, False])
def test_with_no_optimizer_each_backward_pass_is_a_step(has_module):
    layer, slope = nn.Linear(2, 1, bias=False), torch.ones(2, 1, requires_grad=True)
    weight, norms = layer.weight if has_module else slope, []

    def loop():
        for _ in range(3):
            x = torch.ones(4, 2)
            (layer(x) if has_module else x @ slope).square().mean().backward()
            weight.data -= 0.1 * weight.grad
            weight.grad.data.zero_()
            norms.append(weight.norm().item())

    rows = watch(loop).steps.query("kind == 'weight'")
    assert rows["step"].tolist() == [0, 1, 2]
    assert rows["value"].tolist() == pytest.approx(norms)


def test_closures_and_nested_optimizers():
    class Wrapping(torch.optim.SGD):
        def step(self, closure=None):
            return super().step(closure)

    torch.optim.SGD([torch.zeros(1)])  # so that the base class tells of its steps too
    for optimizer in (Wrapping, torch.optim.LBFGS):
        run = Run(lambda: nn.Linear(8, 1), optimizer, lr=0.01)
        x, y = run.batch()

        def closure(run=run, x=x, y=y):
            run.optimizer.zero_grad()
            (loss := functional.mse_loss(run.model(x), y)).backward()
            return loss

        with gpudebug.record(training=True) as rec:
            losses = [run.optimizer.step(closure).item() for _ in range(3)]
        assert series(rec, "loss", "loss") == dict(enumerate(losses))


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointed_layers_are_measured_once(reentrant):
    class Saving(Net):
        def forward(self, x):
            return checkpoint(self.last, self.first(x), use_reentrant=reentrant)

    run = Run(Saving)
    rec = run.watched(3, options={"ignore": "norm"})
    assert list(series(rec, "last", "output")) == steps_of(rec) == [0, 1, 2]
    assert alarms(rec) == []


def test_layers_that_are_called_directly_are_named_after_their_model():
    run = Run(lambda: nn.ModuleDict({"body": nn.Linear(8, 4), "head": nn.Linear(4, 1)}))
    run.call = lambda x: run.model["head"](run.model["body"](x).relu())
    assert set(run.watched(2).steps.query("kind == 'output'")["name"]) == {"body", "head"}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_model_can_be_scripted_meanwhile():
    rec = watch(lambda: Run(lambda: torch.jit.script(nn.Sequential(nn.Linear(8, 1)))).loop(2))
    assert list(series(rec, "0.weight", "gradient")) == [0, 1]


def test_a_huge_scale_is_no_overflow():
    run = Scaled(2.0**100)
    run.call = run.model
    with pytest.MonkeyPatch.context() as patch:  # as on a GPU
        patch.setattr(measuring.Sizes, "_add_from_host", lambda *_: False)
        rec = run.watched(2)
    assert not rec.steps["skipped"].any() and rec.steps["value"].max() < 100


@pytest.mark.parametrize("count", [1, 63, 64, 4097, 10_000])
@pytest.mark.parametrize("last", [-7.0, 1e30, torch.inf, torch.nan])
def test_sizes_on_the_host_agree_with_pytorchs(count, last):
    values = torch.randn(count, generator=torch.Generator().manual_seed(0))
    values[count // 2] = last
    expected = [values.double().norm().item(), values.abs().max().item()]
    assert _sizes.measure(values.data_ptr(), count) == pytest.approx(expected, nan_ok=True)


def test_training_in_another_thread():
    thread = threading.Thread(target=Run().loop, args=(2,))
    assert steps_of(watch(lambda: (thread.start(), thread.join()))) == [0, 1]


def test_nothing_is_left_on_the_model_or_kept_alive():
    patched = lambda: (  # noqa: E731
        vars(nn.Module)["_compiled_call_impl"],
        torch.autograd._engine_run_backward,
        torch.amp.GradScaler.step,
        torch._C._len_torch_function_stack(),
    )
    before = patched()
    with gpudebug.record(training=True):
        run = Run()
        run.loop(2)
        assert b"gpudebug" not in pickle.dumps(copy.deepcopy(run.model))
        run.model(run.x)
        alive = [weakref.ref(x) for x in (run.model, run.model.last.weight, run.optimizer, run.x)]
        del run
        gc.collect(1)
        assert [each() for each in alive] == [None] * 4
    assert patched() == before


def test_evaluation_keeps_its_fast_path():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    x = torch.randn(2, 3, 8)
    with gpudebug.record(training=True), torch.profiler.profile() as profile:
        layer(x)
        with torch.no_grad():
            layer(x)
    assert "aten::_transformer_encoder_layer_fwd" in {each.name for each in profile.events()}


def test_warnings_and_errors_name_the_same_lines():
    def misuse():
        model = nn.Linear(2, 1)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            out = model(torch.ones(3, 2))
            functional.mse_loss(out, torch.ones(3))
        found = [(each.filename, each.lineno) for each in caught]
        for wrong in (lambda: out @ torch.ones(5), lambda: model(torch.ones(5))):
            with pytest.raises(RuntimeError) as raised:
                wrong()
            found += [(each.filename, each.name) for each in traceback.extract_tb(raised.tb)]
        return found

    expected = misuse()
    with gpudebug.record(training=True):
        assert misuse() == expected


def test_a_cell_that_is_run_again_warns_under_its_new_name():
    names = ["/nowhere/first.py", "/nowhere/second.py"]
    source = "functional.mse_loss(nn.Linear(2, 1)(torch.ones(3, 2)), torch.ones(3))"
    with gpudebug.record(training=True), pytest.warns(UserWarning, match="target size") as caught:
        for name in names:
            exec(compile(source, name, "exec"))
    assert [each.filename for each in caught] == names


def test_a_fault_of_ours_does_not_reach_the_loop(monkeypatch):
    monkeypatch.setattr(measuring.Sizes, "add_output", lambda *_: 1 / 0)
    run = Run()
    with gpudebug.record(training=True) as rec:
        run.loop(3)
    assert len(run.losses) == 3 and alarms(rec) == [("warning", "internal_error")]


def test_code_that_does_not_train_says_so():
    only(watch(lambda: Net()(torch.ones(2, 8))), "not_checked", "No training step")


def test_the_magic_does_not_trace_calls_to_stop_on_nan():
    options = Options(**read_request(["%%trace_training --stop-on-nan"]).options)
    assert options.training and not (options.api or options.tensors)
