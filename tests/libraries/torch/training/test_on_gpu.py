"""The watcher of training on CUDA tensors."""

import pytest
import torch

from tests.support.findings import alarms, only
from tests.support.training import Net, Run, blamed, switch_to

pytestmark = pytest.mark.gpu


class OnGpu(Run):
    def __init__(self):
        super().__init__(lambda: Net().cuda())

    def batch(self):
        return torch.randn(6, 8, device="cuda"), torch.randn(6, 1, device="cuda")


def test_a_step_waits_for_the_device_once():
    def waits(loop):
        torch.cuda.set_sync_debug_mode("warn")
        try:
            with pytest.warns(UserWarning) as caught:
                loop(10)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return sum("synchronizing" in str(each.message) for each in caught)

    assert waits(OnGpu().watched) <= waits(OnGpu().loop) + 10 + 1


@pytest.mark.parametrize(("fault", "phase"), [(torch.log, "forward"), (torch.sqrt, "backward")])
def test_the_rerun_finds_the_operator_and_changes_nothing(fault, phase):
    plain = OnGpu()
    plain.loop(plant=switch_to(fault))
    expected, run = (plain.state(), torch.cuda.get_rng_state().tolist()), OnGpu()
    rec = run.watched(plant=switch_to(fault))
    assert (run.state(), torch.cuda.get_rng_state().tolist()) == expected
    assert blamed(rec)[:2] == (3, phase)
    assert only(rec, alarms(rec)[0][1], "reproduced it")["op"]
