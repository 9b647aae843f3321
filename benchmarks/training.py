"""What watching training costs, beside PyTorch's anomaly mode and Transformers' debugger.

The model is two transformer layers, on a batch of 8×32 with Adam. Times are per step, and are
the processor time of the thread that trains.
"""

import statistics
import time
from contextlib import contextmanager, nullcontext

import psutil
import torch
from torch import nn

import gpudebug
from benchmarks.harness import print_row

GOALS = {64: 1.3, 256: 1.05}
STEPS = {64: 20, 256: 10}
ROUNDS = 12
FIRST_STEPS = 9  # in which the watcher finds the model, and learns what is usual


def training(width):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True)
    model = nn.TransformerEncoder(layer, 2)
    optimizer = torch.optim.Adam(model.parameters(), 1e-4)
    x, y = torch.randn(2, 8, 32, width)

    def step():
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), y).backward()
        optimizer.step()

    return model, step


@contextmanager
def underflow_overflow(model):
    from transformers.debug_utils import DebugUnderflowOverflow

    DebugUnderflowOverflow(model)
    yield
    for module in model.modules():
        module._forward_hooks.clear()


def speed(width):
    model, step = training(width)
    ways = {
        "untraced": lambda model: nullcontext(),
        "%%trace_training": lambda model: gpudebug.record(training=True),
        "anomaly mode": lambda model: torch.autograd.set_detect_anomaly(True),
    }
    try:
        import transformers.debug_utils  # noqa: F401

        ways["DebugUnderflowOverflow"] = underflow_overflow
    except ImportError:
        print("Transformers is not installed, so its DebugUnderflowOverflow is left out.")
    times, fixed = {name: [] for name in ways}, []
    for _ in range(ROUNDS):
        for name, way in ways.items():
            began = time.thread_time()
            with way(model):
                for _ in range(FIRST_STEPS):
                    step()
                start = time.thread_time()
                for _ in range(STEPS[width]):
                    step()
                took = time.thread_time() - start
            times[name].append(took / STEPS[width] * 1e3)
            fixed += [time.thread_time() - began - took] * (name == "%%trace_training")
    plain = times.pop("untraced")
    for name, each in times.items():
        # The machine's speed drifts, so each round is set against the untraced one beside it.
        ratio = statistics.median(ours / peer for ours, peer in zip(each, plain, strict=True))
        goal, peer = GOALS[width] if name == "%%trace_training" else None, statistics.median(plain)
        print_row(f"Width {width}, {name}", ratio * peer, "untraced", peer, "ms", at_most=goal)
    once = statistics.median(fixed) * 1e3 - FIRST_STEPS * statistics.median(plain)
    print(f"Width {width}, added by the start, the first steps and the end: {once:.0f} ms")


def memory():
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))
    optimizer, resident = torch.optim.SGD(model.parameters()), []
    with gpudebug.record(training=True) as rec:
        for steps in (2_000, 10_000):
            for _ in range(steps):
                optimizer.zero_grad()
                model(torch.randn(8, 4)).square().mean().backward()
                optimizer.step()
            resident.append(psutil.Process().memory_info().rss)
    kept = len(rec.steps.query("kind == 'loss'"))
    print(
        f"From step 2,000 to step 12,000, RSS grew by {(resident[1] - resident[0]) / 1e3:,.0f} kB; "
        f"{kept:,} losses were kept."
    )


if __name__ == "__main__":
    torch.set_num_threads(1)
    for width in GOALS:
        speed(width)
    memory()
