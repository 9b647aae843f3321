"""What a finding says in training code."""

import importlib.util

import numpy as np
import pytest

import gpudebug
from gpudebug.errors import NonFiniteError
from tests.support.findings import alarms, kinds, only
from tests.support.torch_cells import with_model
from tests.support.traced_calls import compile_cell

torch = pytest.importorskip("torch")


def headline(rec):
    first = rec.findings.iloc[0]
    assert first.severity == "error"
    return first.message.partition("\n")[0]


def test_a_weight_and_a_buffer_are_named():
    rec = with_model("model(x).sum().backward()", "model.out.weight.data[1, 2] = np.nan")
    assert headline(rec).startswith("NaN came in with an input: `out.weight` in `t`")
    rec = with_model("z = model(x)", "model.eval().bn1.running_var[2] = -1")
    assert "bn1.running_var ran from -1 to 1" in only(rec, "nan").message


def test_a_gradient_is_named_though_its_model_does_not_run():
    before = "model(x).sum().backward(); model.out.weight.grad[0, 0] = np.inf"
    rec = with_model("nn.utils.clip_grad_norm_(model.parameters(), 1, foreach=True)", before)
    assert "The inf came in with an input: `out.weight.grad` in" in only(rec, "nan").message


@pytest.mark.parametrize("how", ["foreach=False", "foreach=True", "fused=True"])
def test_the_one_parameter_of_an_update_is_named(how):
    before = f"""
optimizer = torch.optim.Adam(model.parameters(), {how})
step(optimizer, x)
"""
    rec = with_model("optimizer.step()", before + "model.out.bias.grad[1] = 1e30")
    assert "under `optimizer.step()` for `out.bias`" in headline(rec)
    assert "It reached the `exp_avg_sq` of `out.bias` in `optimizer.state`" in headline(rec)
    message = only(rec, "inf").message
    assert "Adam's `exp_avg_sq` of `out.bias` (float32 [3]) has 1 inf, first at [1]" in message
    assert "out.bias.grad[1] was 1e+30" in message and "fc." not in message


@pytest.mark.parametrize(
    ("source", "eps"),
    [
        ("step(torch.optim.Adam(model.half().parameters(), foreach=True), x.half())", "1e-08"),
        ("step(torch.optim.Adagrad(model.half().parameters()), x.half())", "1e-10"),
        ("z = F.normalize(x.half() * 0)", "1e-12"),
        ("h = x.half() * 0; z = h / (h.var() + 1e-9).sqrt()", "1e-09"),
    ],
)
def test_an_eps_that_vanishes(source, eps):
    assert f"0 / 0: an `eps` of {eps} vanishes in float16" in headline(with_model(source))


def test_an_eps_that_does_not_vanish_is_not_blamed():
    rec = with_model("h = x.half() * 0; z = h / (h + 1e-4 - 1e-4)")
    assert "from 0 / 0." in headline(rec)


@pytest.mark.parametrize(
    "loss",
    [
        "F.cross_entropy(x, y * 0 - 100)",
        "F.cross_entropy(x.view(1, 4, 2, 3), y.view(1, 2, 3) * 0 + 255, ignore_index=255)",
        "F.cross_entropy(x, y * 0 - 100, reduction='sum') / (y < 0).sum()",
        "torch.inference_mode()(F.cross_entropy)(x, y * 0 - 100)",
    ],
)
def test_a_mean_over_labels_that_are_all_ignored(loss):
    assert "all the labels are ignored (`ignore_index` is " in headline(with_model(f"z = {loss}"))


SCALER = """
optimizer, scaler = torch.optim.Adam(model.parameters()), torch.amp.GradScaler("cpu", 2.0**19)
def train(batches, penalty=lambda: 0, update=lambda: (scaler.step(optimizer), scaler.update())):
    for batch in batches:
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = F.cross_entropy(model(batch), y) + penalty()
        scaler.scale(loss).backward()
        update()
"""


CLIPPED = """lambda: (
    scaler.unscale_(optimizer),
    print(nn.utils.clip_grad_norm_(model.parameters(), 1)),
    scaler.step(optimizer),
    scaler.update(),
)"""


@pytest.mark.parametrize(
    "source",
    [
        "train([x] * 5)",
        "optimizer = torch.optim.Adam(model.parameters(), fused=True); train([x] * 5)",
        f"train([x] * 5, update={CLIPPED})",
    ],
    ids=["plain", "fused", "clipped"],
)
def test_an_overflow_that_a_scaler_catches_is_a_note(source):
    rec = with_model(f"{source}; assert scaler.get_scale() == 2**16", SCALER, stop_on_nan=True)
    assert alarms(rec) == [] and rec.first_nonfinite() is None
    assert "It skipped steps 0, 1, 2, last at a scale of 131,072." in only(rec, "inf").message


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("train([x] * 4 + [x * 1e6])", "The inf came from `_to_copy` under `self.fc(x)`"),
        ("train([x] * 4 + [bad])", "NaN came in with an input"),
        ("train([x] * 2, lambda: model.bn1.bias.square().sum().sqrt())", "a division by zero"),
        ("train([x] * 2, update=optimizer.step)", "call `scaler.step(optimizer)`"),
        ("scaler._init_scale = 1.0; train([x], lambda: huge(model(x)))", "scale is not the cause"),
    ],
)
def test_a_scaler_hides_no_real_fault(source, said):
    before = "bad = x.clone(); bad[1, 1] = np.nan; huge = lambda z: z.float().sum() * 1e9"
    first = with_model(source, SCALER + before).findings.iloc[0]
    assert first.severity == "error" and said in first.message


def test_a_fault_whose_steps_a_scaler_skips_is_an_error():
    source = """
    train([x] * 4)
    train([x] * 7, lambda: (model.fc.bias * 0).square().sum().sqrt())
    optimizer.zero_grad()
    """
    rec = with_model(source, SCALER)
    assert alarms(rec) == [("error", "nan")]
    assert "skipped steps 4, 5, 6, 7, 8 and 2 more." in only(rec, "nan", "division by zero").message


@pytest.mark.parametrize("workers", [0, 2])
def test_the_batch_that_a_nan_came_with(workers):
    before = "data = torch.randn(18, 4); data[13, 2] = np.nan; data = [{'x': row} for row in data]"
    source = f"""
    for batch in DataLoader(data, 3, num_workers={workers}):
        model(batch["x"]).sum().backward()
    """
    rec = with_model(source, before)
    assert headline(rec).startswith("NaN came in with an input: batch 4 of the DataLoader on")
    message = only(rec, "nan").message
    assert "batch['x'] (float32 [3, 4]) has 1 NaN, first at [1, 2]" in message
    assert ("run it again with `num_workers=0`" in message) == bool(workers)


def test_the_batch_and_epoch_of_an_inf_that_became_nan():
    source = """
    loader = DataLoader(x, 3)
    for epoch in range(3):
        for batch in loader:
            model(batch).sum().backward()
        x.numpy()[5, 0] = np.inf if epoch == 1 else 0
        torch.autograd.graph.increment_version(x)
    """
    said = "The inf came in with an input: batch 1, in epoch 2, of the DataLoader"
    assert said in only(with_model(source), "nan").message


def test_a_nan_that_a_dataset_makes_in_this_process_is_blamed_on_its_line():
    source = """
    for batch in DataLoader(x, 3, collate_fn=lambda rows: torch.stack(rows).log()):
        model(batch).sum().backward()
    """
    assert headline(with_model(source)).startswith("First NaN: `torch.stack(rows).log()`")


def test_a_nan_in_a_file_of_tensors_came_with_the_data(tmp_path):
    torch.save(torch.tensor([1, np.nan]), tmp_path / "x.pt")
    message = only(with_model(f"z = torch.load('{tmp_path}/x.pt')"), "nan").message
    assert message.startswith("NaN came in with an input: the data of")


def test_the_line_of_an_installed_model_is_given(tmp_path):
    path = tmp_path / "site-packages" / "zoo.py"
    path.parent.mkdir()
    path.write_text(
        "import torch\n"
        "class Root(torch.nn.Module):\n"
        "    def forward(self, x):\n"
        "        return x.sqrt()\n"
        "def train(x):\n"
        "    Root()(x.requires_grad_()).sum().backward()\n"
    )
    spec = importlib.util.spec_from_file_location("zoo", path)
    spec.loader.exec_module(zoo := importlib.util.module_from_spec(spec))
    for value, kind in (("-1", "nan"), ("0", "inf")):  # forward, and backward
        rec = with_model(f"x = x * 0 + {value}; zoo.train(x)", namespace={"zoo": zoo})
        assert f"In Root.forward, {path} line 4: return x.sqrt()" in only(rec, kind).message


def in_a_block(source):
    """Not in a test's own body, which pytest rewrites so that it seems to have taps."""
    namespace = {"gpudebug": gpudebug, "torch": torch, "np": np}
    exec(compile_cell(f"with gpudebug.record(tensors=True) as rec:\n    {source}"), namespace)
    return namespace["rec"]


def test_no_remark_is_false_of_pytorch_code():
    rec = in_a_block("torch.ones(2).exp()")
    assert "calls" not in kinds(rec) and "`with` block" not in rec.report()
    assert "operators were checked inside libraries too" in rec.report()


def test_other_calls_in_the_block_are_still_said_to_be_unseen():
    assert "NumPy and CuPy calls written directly" in in_a_block("torch.tensor(np.pi)").report()
    assert "Calls written directly" in in_a_block("abs(1)").report()


def test_stopping_in_an_update_names_the_parameter():
    before = "optimizer = torch.optim.SGD(model.parameters(), 1e30, foreach=True); "
    before += "model(x).sum().backward(); model.out.bias.grad[0] = 1e30"
    with pytest.raises(NonFiniteError, match=r"for `out\.bias`"):
        with_model("optimizer.step()", before, stop_on_nan=True)


@pytest.mark.parametrize(("healthy_steps", "expected"), [(0, [("warning", "inf")]), (2, [])])
def test_a_scaler_that_has_skipped_every_step_is_a_warning(healthy_steps, expected):
    source = f"""
    scaler._init_scale = 2.0**12
    train([x] * 9, lambda: model(x).float().sum() * 1e9)
    train([x] * {healthy_steps})
    """
    assert alarms(with_model(source, SCALER)) == expected


def test_a_model_that_only_a_trainer_holds_is_named():
    source = """
    trainer = __import__("types").SimpleNamespace(_module=nn.Sequential(nn.Linear(4, 1)))
    (trainer._module(x) - 99).sqrt().sum().backward()
    """
    assert "the gradient `0.weight.grad`" in headline(with_model(source))


@pytest.mark.parametrize("quotient", ["z / 0", "z / z.imag", "1 / (z - z)", "(z + 1j) / (z * 0)"])
def test_a_complex_division_by_zero(quotient):
    rec = with_model(f"y = {quotient}", "z = torch.tensor([1 + 0j, 2])")
    assert "from a division by zero" in rec.findings["message"][0].splitlines()[0]


def test_what_the_compiler_generates_is_no_layer(compiler):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2))
    model.forward = lambda x: (x - 9).log()
    model = torch.compile(model, backend=lambda graph, _: graph)
    with gpudebug.record(tensors=True) as rec:
        model(torch.ones(2))
    assert set(rec.tensors.query("op == 'log'")["module"]) == {"Sequential"}
