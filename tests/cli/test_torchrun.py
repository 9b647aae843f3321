"""A real job: torchrun and two processes on gloo, all on 127.0.0.1."""

import os
import socket
import subprocess
import sys

import pytest

import gpudebug
from tests.support.findings import alarms, only

pytest.importorskip("torch")

# The loss stays finite, and both ranks' gradients are NaN in step 5.
JOB = """\
import signal, torch, torch.distributed as dist
dist.init_process_group("gloo")
rank = dist.get_rank()
class Root(torch.nn.Module):
    def forward(self, x):
        return (x.abs() * (0 if (rank, step) == (1, 5) else 1)).sqrt()
model = torch.nn.Sequential(torch.nn.Linear(4, 8), Root(), torch.nn.Linear(8, 1))
model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(8):
    optimizer.zero_grad()
    model(torch.randn(8, 4)).pow(2).mean().backward()
    optimizer.step()
dist.barrier()
if rank == 1:
    raise ValueError("a bad shard")
while True:
    signal.pause()
"""


def test_the_rank_that_made_a_shared_nan_is_named_though_the_other_was_killed(tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    ours = ["-m", "gpudebug", "run", "--training", "-m", "job"]
    finished = subprocess.run(
        [sys.executable, *launcher, f"--master-port={port}", *ours],
        cwd=tmp_path,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert "[rank1]: For all ranks" in finished.stderr, finished.stderr
    rec = gpudebug.load(tmp_path / "job.gpudebug")
    first = rec.findings.iloc[0]
    assert first["message"].startswith("Rank 1 went wrong first.")
    assert "Rank 0 followed in the same step" in first["message"]
    assert (first["kind"], first["step"], first["lineno"]) == ("nan", 5, 6)
    assert (rec.bad_step.step, rec.bad_step.phase) == (5, "backward")
    assert alarms(rec).count(("error", "nan")) == 1
    assert only(rec, "exception")["message"].startswith("Rank 1: Ended by ValueError")
    assert "SIGTERM" in only(rec, "crash", "Rank 0:")["message"]
    losses = rec.steps.query("kind == 'loss' and step <= 5").groupby("worker")["step"].agg(list)
    assert losses.to_dict() == {f"rank {rank}": list(range(6)) for rank in (0, 1)}
