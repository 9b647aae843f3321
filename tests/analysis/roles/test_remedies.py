"""Each next step is taken as written, and must lower the peak."""

import pytest

import gpudebug

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402
from torch.utils.checkpoint import checkpoint_sequential  # noqa: E402

from tests.support.role_models import Net, own_models_only, train  # noqa: E402, F401

pytestmark = pytest.mark.usefixtures("own_models_only")


def run(code, *args, **kwargs):
    """The peak, and the report's step."""
    with gpudebug.record() as rec:
        code(*args, **kwargs)
    peak = rec.summary().query("allocator == 'torch'")["peak_bytes"].item()
    found = rec.findings
    return peak, found["next_step"][found["message"].str.startswith("By role")].item()


def fit(batch, width=32, depth=6, checkpointed=(), kind=torch.optim.Adam, **options):
    model = Net(width, depth, checkpointed)
    train(model, kind(model.parameters(), **options), batch)


def test_a_smaller_batch_or_checkpoints():
    peak, step = run(fit, 128)
    assert "smaller batch" in step and "checkpoint `blocks.0` to `blocks.5`" in step
    assert run(fit, 64)[0] < 0.6 * peak
    lower, then = run(fit, 128, checkpointed=[f"blocks.{n}" for n in range(6)])
    assert lower < 0.5 * peak and "checkpoint" not in then


def test_a_plain_row_of_layers_is_checkpointed_in_segments():
    def fit_row(segments):
        model = nn.Sequential(*(x for _ in range(25) for x in (nn.Linear(32, 32), nn.Tanh())))
        x = torch.randn(2048, 32)
        y = checkpoint_sequential(model, segments, x, use_reentrant=False) if segments else model(x)
        y.sum().backward()

    peak, step = run(fit_row, 0)
    assert "run `model` through `checkpoint_sequential` in 5 segments" in step
    assert run(fit_row, 5)[0] < 0.6 * peak


def test_no_grad_for_an_evaluation_beside_training():
    def fit_and_evaluate(with_graph):
        model = Net(depth=6)
        train(model, torch.optim.Adam(model.parameters()), batch=8)
        with torch.set_grad_enabled(with_graph):
            model(torch.randint(50, (256, 8))).argmax()

    peak, step = run(fit_and_evaluate, True)
    lineno = fit_and_evaluate.__code__.co_firstlineno + 4
    assert f"line {lineno} under `torch.no_grad()`: it keeps activations" in step
    lower, then = run(fit_and_evaluate, False)
    assert lower < 0.4 * peak and then == "for a lower peak, use a smaller batch"


def test_a_frozen_model_needs_no_no_grad_and_collected_results_no_smaller_batch():
    def collect():
        model = nn.Linear(8, 256).requires_grad_(False)
        return [model(torch.ones(64, 8)) for _ in range(40)]

    assert run(collect)[1] == ""


def test_the_optimizer_then_the_gradients_when_the_batch_is_small():
    peak, step = run(fit, 1, 256, 2, foreach=True)
    assert "`fused=True`" in step
    fused, step = run(fit, 1, 256, 2, fused=True)
    assert fused < 0.85 * peak and "less state than Adam" in step
    lean, step = run(fit, 1, 256, 2, kind=torch.optim.SGD)
    assert lean < 0.6 * fused and "freeze layers" in step


def test_a_smaller_dtype_for_a_model_that_only_predicts():
    @torch.no_grad()
    def predict(dtype):
        nn.Linear(1024, 1024, dtype=dtype)(torch.ones(1024, dtype=dtype))

    peak, step = run(predict, torch.float32)
    assert "`torch.bfloat16`" in step
    lower, step = run(predict, torch.bfloat16)
    assert lower < 0.6 * peak and "quantise" in step


def test_no_checkpoint_of_single_layers_however_often_they_run():
    def sum_of_passes():
        model = nn.Sequential(nn.Linear(8, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU())
        sum(model(torch.ones(512, 8)).sum() for _ in range(8)).backward()

    assert "checkpoint" not in run(sum_of_passes)[1]
