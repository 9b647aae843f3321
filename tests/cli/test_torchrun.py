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


# The scaled gradients overflow on rank 1 alone, and both ranks skip that step.
SCALED_JOB = """\
import torch, torch.distributed as dist
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 2))
optimizer, scaler = torch.optim.SGD(model.parameters(), 1e-3), torch.amp.GradScaler("cpu", 1024.0)
for step in range(4):
    x = torch.ones(8, 4) * (500 if (dist.get_rank(), step) == (1, 2) else 1)
    optimizer.zero_grad()
    with torch.autocast("cpu", torch.float16):
        loss = model(x).float().mean()
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
    scaler.step(optimizer)
    scaler.update()
dist.destroy_process_group()
"""


def torchrun(tmp_path, job, *flags):
    (tmp_path / "job.py").write_text(job)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    ours = ["-m", "gpudebug", "run", *flags, "-m", "job"]
    return subprocess.run(
        [sys.executable, *launcher, f"--master-port={port}", *ours],
        cwd=tmp_path,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )


@pytest.mark.examples
def test_an_overflow_from_another_rank_that_the_scaler_catches_stops_nothing(tmp_path):
    finished = torchrun(tmp_path, SCALED_JOB, "--stop-on-nan")
    assert finished.returncode == 0, finished.stderr
    assert "The first overflow was on another rank." in finished.stderr
    assert alarms(gpudebug.load(tmp_path / "job.gpudebug")) == []


@pytest.mark.examples
def test_the_rank_that_made_a_shared_nan_is_named_though_the_other_was_killed(tmp_path):
    finished = torchrun(tmp_path, JOB, "--training")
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
