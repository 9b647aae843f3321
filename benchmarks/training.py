"""What watching training costs, beside PyTorch's anomaly mode and Transformers' debugger.

The model is two transformer layers, on a batch of 8×32 with Adam. Times are per step.
"""

import gc
import statistics
import time
import tracemalloc
from contextlib import contextmanager, nullcontext

import torch
from torch import nn

import gpudebug
from benchmarks.harness import print_row

GOALS = {64: 1.3, 256: 1.05}
STEPS = {64: 30, 256: 8}
ROUNDS = 9


def training(width, layers=2, batch=(8, 32)):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True)
    model = nn.TransformerEncoder(layer, layers)
    optimizer = torch.optim.Adam(model.parameters(), 1e-4)
    x, y = torch.randn(2, *batch, width)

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
            began = time.process_time()
            with way(model):
                step()  # in which the watcher finds the model
                start = time.process_time()
                for _ in range(STEPS[width]):
                    step()
                took = time.process_time() - start
            times[name].append(took / STEPS[width] * 1e3)
            fixed += [time.process_time() - began - took] * (name == "%%trace_training")
    plain = statistics.median(times.pop("untraced"))
    for name, each in times.items():
        goal = GOALS[width] if name == "%%trace_training" else None
        ours = statistics.median(each)
        print_row(f"Width {width}, {name}", ours, "untraced", plain, "ms", at_most=goal)
    print(f"Width {width}, starting and stopping: {statistics.median(fixed) * 1e3 - plain:.0f} ms")


def memory():
    _, step = training(8, 1, (2, 4))
    held = []
    with gpudebug.record(training=True) as rec:
        for _ in range(1200):
            step()
        tracemalloc.start()
        for _ in range(2):
            for _ in range(600):
                step()
            gc.collect()
            held.append(tracemalloc.get_traced_memory()[0])
        tracemalloc.stop()
    steps = rec.steps.query("kind == 'loss'")
    print(
        f"Python's memory grew by {held[1] - held[0]:,} bytes from step 1,800 to step 2,400; "
        f"{len(steps):,} of the losses were kept."
    )


if __name__ == "__main__":
    torch.set_num_threads(1)
    for width in GOALS:
        speed(width)
    memory()
