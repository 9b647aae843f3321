"""What %%trace_tensors costs: whole cells in a real kernel, report included, against plain ones."""

import os
import tempfile
import time
from collections import Counter
from functools import partial

import psutil

from benchmarks.harness import best_seconds, print_row
from tests.support import cuda_on_host
from tests.support.kernel import Kernel

STENCIL = """
u = xp.zeros(({size}, {size})); u[{size} // 2, {size} // 2] = 1.0
for step in range({steps}):
    lap = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * u[1:-1, 1:-1]
    u[1:-1, 1:-1] += 0.1 * lap
"""
CALLS_PER_STEP = 14
SOLVER = """
def lorenz(t, y):
    return np.array([10 * (y[1] - y[0]), y[0] * (28 - y[2]) - y[1], y[0] * y[1] - 8 / 3 * y[2]])
path = integrate.solve_ivp(lorenz, [0, 400], [1.0, 1.0, 1.0], rtol=1e-6)
"""
MISSING = STENCIL.replace("= 1.0", "= 1.0; u[0, 1] = np.nan")
LATE = """
x = np.full(4, 2.0)
for step in range(5_000_001):
    y = np.sqrt(x - (3 if step == 5_000_000 else 1))
"""


def compare(kernel: Kernel, what: str, cell: str, goal: float | None) -> None:
    runs = [partial(kernel.ok, f"{magic}{cell}") for magic in ("%%trace_tensors", "")]
    ours, plain = best_seconds(*runs, rounds=3)
    print_row(what, ours, "plain", plain, "s", at_most=goal)


def on_host() -> None:
    kernel = Kernel()
    kernel.ok("import numpy as np, numpy as xp; from scipy import integrate")
    compare(kernel, "an empty cell", "\npass", None)
    compare(kernel, "48 x 48 stencil, 50,000 steps", STENCIL.format(size=48, steps=50_000), 6)
    compare(kernel, "48 x 48 stencil, 5,000 steps", STENCIL.format(size=48, steps=5_000), 6)
    compare(kernel, "1000 x 1000 stencil, 300 steps", STENCIL.format(size=1000, steps=300), 2.5)
    compare(kernel, "48 x 48 with NaN in the data", MISSING.format(size=48, steps=5_000), None)
    compare(kernel, "solve_ivp with a Python callback", SOLVER, None)
    resident = psutil.Process(kernel.pid).memory_info().rss
    start = time.perf_counter()
    reply = kernel.ok(f"%%trace_tensors --max-calls 1000 --max-disk-bytes 64MiB{LATE}")
    grown = (psutil.Process(kernel.pid).memory_info().rss - resident) / 2**20
    found = "That was run 5,000,001" in reply.text and "[0] was -1.0" in reply.text
    print(
        f"A NaN after ten million calls: {'found, with its input' if found else 'MISSED'}, "
        f"in {time.perf_counter() - start:.1f} s; the process grew by {grown:.0f} MiB"
    )
    kernel.close()


def on_device() -> None:
    """On the stand-in, kernels compute nothing, and each CUDA call is a Python function."""
    machine = cuda_on_host.install_unless_real()
    import cupy

    from gpudebug.store import filenames
    from tests.support.traced_calls import compile_cell, traced

    filenames.OWN_FOLDER = str(cuda_on_host.builds.__file__).removesuffix("tests/support/builds.py")
    for size, steps in ((48, 5000), (1000, 2000)):
        cell, calls = STENCIL.format(size=size, steps=steps), steps * CALLS_PER_STEP
        cell += "xp.cuda.Device().synchronize()"
        runs = [
            partial(traced, cell, namespace={"xp": cupy}, tensors=True),
            partial(exec, compile_cell(cell), {"xp": cupy}),
        ]
        ours, plain = (seconds / calls * 1e6 for seconds in best_seconds(*runs, rounds=3))
        where = "the stand-in" if machine else "the GPU"
        print_row(
            f"{size} x {size} on {where}, added to a call",
            ours - plain,
            "goal",
            30,
            "us",
            at_most=1,
        )
        if machine:
            machine.calls = type(machine.calls)()
            runs[0]()
            made = Counter(name for name, _ in machine.calls)
            waits = sum(count for name, count in made.items() if name.endswith("Synchronize"))
            own = made["launchKernel"] / calls - 0.5  # every other call is a view
            print(f"  {own:.2f} launches and {waits / calls:.3f} waits are added to a call")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ["GPUDEBUG_CACHE_DIR"] = folder
        on_host()
        on_device()
