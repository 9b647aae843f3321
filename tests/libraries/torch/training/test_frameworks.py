"""The trials of the benchmark, on a small model that needs no download."""

import pytest

import gpudebug

torch = pytest.importorskip("torch")
pytestmark = [pytest.mark.examples, pytest.mark.filterwarnings("ignore")]
LAYER = "transformer.h.1.mlp"


@pytest.fixture(params=["trainer", "lightning"])
def loop(request):
    for package in ("transformers", "accelerate", "lightning"):
        pytest.importorskip(package)
    from benchmarks import training_trials

    return getattr(training_trials, request.param)


def small_gpt(name=""):
    from transformers import GPT2Config, GPT2LMHeadModel

    def batch(step):
        ids = (torch.arange(12)[None] + step) % 20 + 10
        return {"input_ids": ids, "labels": ids.clone()}

    torch.manual_seed(0)
    config = GPT2Config(vocab_size=40, n_positions=16, n_embd=16, n_layer=2, n_head=2)
    return GPT2LMHeadModel(config), batch


@pytest.mark.parametrize("fault", ["none", "forward", "backward", "ignored labels"])
def test_a_healthy_run_is_quiet_and_a_fault_is_named(loop, fault):
    from benchmarks.training_trials import trial

    assert trial("a small GPT-2", small_gpt, loop, LAYER, fault)


def test_the_weights_are_those_of_a_run_that_was_not_watched(loop):
    def trained():
        model, batch = small_gpt()
        loop(model.train(), [batch(step) for step in range(4)])
        return model.state_dict()

    plain = trained()
    with gpudebug.record(training=True) as rec:
        watched = trained()
    assert rec.steps["step"].max() == 3
    assert all(torch.equal(plain[name], watched[name]) for name in plain)
