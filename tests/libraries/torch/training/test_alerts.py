"""The warnings that come before a NaN."""

import subprocess
import sys

import pytest
import torch
from torch import nn

from tests.support.findings import alarms, only
from tests.support.training import Net, Run, Scaled, Switch, switch_to


def test_an_explosion_is_traced_to_its_layer():
    rec = Run().watched(12, switch_to(lambda x: x * 1e3), at=10)
    assert only(rec, "explosion", "output of `switch`")["step"] == 10
    assert alarms(rec) == [("warning", "explosion")]


def test_an_explosion_of_the_gradient_alone():
    rec = Run().watched(12, switch_to(lambda x: x + (x - x.detach()) * 1e6), at=10)
    assert only(rec, "explosion", "gradient of `norm.")["step"] == 10


def test_an_output_that_explodes_behind_a_normalisation():
    run = Run(lambda: nn.Sequential(nn.Linear(8, 8), Switch(), nn.LayerNorm(8), nn.Linear(8, 1)))
    rec = run.watched(4, lambda run: setattr(run.model[1], "fault", lambda x: x * 1e6))
    assert only(rec, "explosion", "output of `1`")["step"] == 3


def test_a_divergence_is_announced_before_its_nan():
    rec = Run(lambda: nn.Linear(8, 1), torch.optim.SGD, lr=3).watched(90)
    assert only(rec, "explosion")["step"] < 8 < rec.bad_step.step


def test_float16_near_its_limit():
    rec = Scaled(2.0**-10).watched(2, switch_to(lambda x: x + 5e4), at=0)
    assert only(rec, "near_limit", "`switch`")["step"] == 0


def test_parameters_without_a_gradient():
    rec = Run().watched(5, switch_to(torch.detach), at=0)
    only(rec, "no_gradient", "4 parameters got no gradient in 5 steps: `first.weight`")
    only(Run().watched(5, switch_to(lambda x: x * 0), at=0), "no_gradient", "all zeros")


def test_frozen_parameters_and_late_gradients_are_no_alarm():
    run = Run()
    run.model.first.requires_grad_(False)
    run.model.switch.fault = torch.detach
    assert alarms(run.watched(10, switch_to(None), at=7)) == []


def test_updates_that_round_to_nothing():
    def narrow():
        return Net(64).bfloat16()

    only(Run(narrow, lr=1e-6).watched(5), "lost_update", "bfloat16")
    assert alarms(Run(narrow, lr=1e-3).watched(5)) == []
    assert alarms(Run(lr=1e-6).watched(5)) == []


def test_a_scaler_that_has_come_to_skip_every_step():
    def plant(run):
        run.loss_of = lambda out, y: out.float().sum() * 5000

    rec = Scaled(2.0**12).watched(10, plant, at=2)
    assert only(rec, "training", "every step since step 2")["severity"] == "warning"
    rec = Scaled(2.0**12).watched(11, switch_to(torch.sqrt), at=2)
    assert only(rec, "nan", "began to skip steps at step 2")["severity"] == "error"


@pytest.mark.examples
def test_a_script_is_warned_while_it_runs(tmp_path):
    (tmp_path / "train.py").write_text(
        "import sys\nfrom tests.support.training import Run\n"
        "Run().loop(9, lambda run: run.y.mul_(1e4), at=7)\nprint('done', file=sys.stderr)"
    )
    command = [sys.executable, "-m", "gpudebug", "run", "--training", "train.py"]
    said = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stderr.splitlines()
    assert said[0].startswith("gpudebug: The loss exploded at step 7") and said[1] == "done"
