"""What %%check_gpu adds: launches and waits on the stand-in for CUDA, and time on a real GPU."""

import contextlib
import os
import tempfile
import time
from collections import Counter
from functools import partial

import numpy as np

from benchmarks.harness import best_seconds, print_row
from tests.support import builds, cuda_on_host, running_kernels

GOAL = 3
SETUP = """
import cupy as cp
rng = np.random.default_rng(0)
n = {size}
a, b = (cp.asarray(rng.random(n * n)) for _ in range(2))
grid = cp.asarray(rng.random((n, n)))
order = cp.asarray(rng.permutation(n * n))
links = cp.asarray(rng.integers(0, n * n, (2, 4 * n * n)))
points = cp.asarray(rng.random((n * n, 4)))
scale = cp.RawKernel('''extern "C" __global__ void scale(double* x, long long n) {{
    long long i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) x[i] *= 0.999;
}}''', "scale")
"""
NOTHING_TO_CHECK = "c = a * b; c[1:] += a[:-1]; c.sum()"
# The body of a loop, and the most that its launches and waits may be against the plain loop's.
LOOPS = {
    "arithmetic, slices and a sum": (NOTHING_TO_CHECK, GOAL),
    "a stencil": (
        "lap = grid[:-2, 1:-1] + grid[2:, 1:-1] + grid[1:-1, :-2] + grid[1:-1, 2:]\n"
        "grid[1:-1, 1:-1] = 0.25 * lap; change = float(abs(lap).max())",
        GOAL,
    ),
    "PageRank, with a gather and `add.at`": (
        "new = cp.full(a.size, 0.15); cp.add.at(new, links[1], 0.2 * a[links[0]])\n"
        "change = float(abs(new - a).sum()); a = new",
        GOAL,
    ),
    "k-means, with `empty`, a gather and `add.at`": (
        "centres = points[:8] if step == 0 else sums / counts[:, None]\n"
        "distances = cp.empty((8, len(points)))\n"
        "for k in range(8): distances[k] = ((points - centres[k]) ** 2).sum(axis=1)\n"
        "labels = distances.argmin(axis=0); sums, counts = cp.zeros((8, 4)), cp.zeros(8)\n"
        "cp.add.at(sums, labels, points); cp.add.at(counts, labels, 1.0)\n"
        "error = float(((points - centres[labels]) ** 2).sum())",
        GOAL,
    ),
    "a RawKernel between CuPy's own": (
        "c = a + b; scale(((c.size + 255) // 256,), (256,), (c, c.size))\n"
        "change = float(abs(c - a).max())",
        GOAL,
    ),
    "only gathers": ("c = a[order]", None),
    "only assignments through indices": ("a[order] = b", None),
}
_WORK = ("launchKernel", "launch_library", "memsetAsync", "memset", "memcpyAsync", "memcpy")


def loop(body: str, steps: int) -> str:
    return f"for step in range({steps}):\n    " + body.replace("\n", "\n    ")


def run(source: str, namespace: dict[str, object], check: bool) -> None:
    from tests.support.traced_calls import compile_cell, traced

    if not check:
        exec(compile_cell(source), dict(namespace))
    elif error := traced(source, namespace=namespace, api=False, check=True).error:
        raise error


def prepared(size: int) -> dict[str, object]:
    exec(SETUP.format(size=size), namespace := {"np": np})
    return namespace


def count(machine: cuda_on_host.HostCuda, steps: int = 200) -> None:
    """A copy or a memset counts as a launch. Whole cells are counted, with their start and end."""
    namespace = prepared(8)

    def cost(body: str, steps: int, check: bool) -> tuple[int, int]:
        machine.calls = type(machine.calls)()
        run(loop(body, steps), namespace, check)
        made = Counter(name for name, _ in machine.calls)
        waits = sum(times for name, times in made.items() if name.endswith("Synchronize"))
        return sum(made[name] for name in _WORK), waits

    for what, (body, goal) in LOOPS.items():
        cost(body, 2, True)  # builds the kernels
        ours, plain = (cost(body, steps, check) for check in (True, False))
        print_row(what, sum(ours), "plain", sum(plain), "launches and waits", at_most=goal)
        print(
            f"  {ours[0]:,} launches against {plain[0]:,}; {ours[1]:,} waits against {plain[1]:,}"
        )
    ours, plain = (
        sum(cost(NOTHING_TO_CHECK, 2 * steps, check)) - sum(cost(NOTHING_TO_CHECK, steps, check))
        for check in (True, False)
    )
    what = f"{steps} further steps with nothing to check"
    print_row(what, ours, "plain", plain, "launches and waits", at_most=1)


def time_on_gpu(steps: int = 200) -> None:
    namespace = prepared(2000)
    for what, (body, goal) in LOOPS.items():
        source = f"{loop(body, steps)}\ncp.cuda.Device().synchronize()"
        ours, plain = best_seconds(*(partial(run, source, namespace, c) for c in (True, False)))
        print_row(what, ours, "plain", plain, "s", at_most=goal)


def time_pytorch(steps: int = 100) -> None:
    """Processor time on the CPU."""
    import torch

    import gpudebug

    torch.set_num_threads(1)
    tokens = torch.randint(100, (8, 32))
    for width in (64, 256):
        layer = torch.nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True)
        model = torch.nn.Sequential(
            torch.nn.Embedding(100, width), layer, torch.nn.Linear(width, 100)
        )
        optimizer = torch.optim.Adam(model.parameters())
        best = [float("inf")] * 2
        for check in (True, False) * 3:
            with gpudebug.record(check=True) if check else contextlib.nullcontext():
                start = time.process_time()
                for _ in range(steps * 16 // width):
                    optimizer.zero_grad()
                    torch.nn.functional.cross_entropy(model(tokens).mT, tokens).backward()
                    optimizer.step()
                best[check] = min(best[check], time.process_time() - start)
        print_row(f"training a transformer layer of width {width}", best[1], "plain", best[0], "s")


if __name__ == "__main__":
    from gpudebug.store import filenames

    filenames.OWN_FOLDER = str(builds.__file__).removesuffix("tests/support/builds.py")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["GPUDEBUG_CACHE_DIR"] = folder
        if cuda_on_host.on_real_device():
            time_on_gpu()
        else:
            os.environ.update(running_kernels.environment())
            count(cuda_on_host.install_unless_real())
        time_pytorch()
