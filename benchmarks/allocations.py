"""The cost of recording each allocation, beside memray and CuPy's own hooks."""

import io
import tempfile
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np

import gpudebug
from benchmarks.harness import print_row
from tests.support import cuda_on_host

DEPTH = 10
ROUNDS = 9


def nested(depth: int, work: Callable[[], None]) -> None:
    return nested(depth - 1, work) if depth > 2 else work()


def loop_seconds(
    work: Callable[[], None], tracers: dict[str, Callable[[], AbstractContextManager[Any]]]
) -> dict[str, float]:
    """The least time of the work under each tracer. Starting and stopping are not timed."""
    best = dict.fromkeys(tracers, float("inf"))
    for _ in range(ROUNDS):
        for name, tracer in tracers.items():
            with tracer():
                start = time.perf_counter()
                nested(DEPTH, work)
                best[name] = min(best[name], time.perf_counter() - start)
    return best


def numpy_small(folder: Path) -> None:
    import memray

    count, small = 300_000, np.ones(256)

    def work() -> None:
        for _ in range(count):
            small + small

    def under_memray() -> Any:
        return memray.Tracker(destination=memray.FileDestination(folder / "m", overwrite=True))

    best = loop_seconds(work, {"bare": nullcontext, "memray": under_memray, "us": gpudebug.record})
    assert gpudebug.last().summary()["allocations"].item() == count
    ns = {name: seconds / count * 1e9 for name, seconds in best.items()}
    print_row("NumPy, 2 KB arrays", ns["us"], "memray", ns["memray"], "ns", at_most=1)
    print_row("NumPy, 2 KB arrays", ns["us"], "bare", ns["bare"], "ns", at_most=1.2)


def numpy_large() -> None:
    arrays = [np.ones(megabytes << 17) for megabytes in range(1, 9)]

    def work() -> None:
        for array in arrays * 30:
            array + array

    best = loop_seconds(work, {"bare": nullcontext, "us": gpudebug.record})
    print_row("NumPy, 1 to 8 MB", best["us"] * 1e3, "bare", best["bare"] * 1e3, "ms", at_most=1.05)


def cupy_pairs() -> None:
    where = "cuda_on_host" if cuda_on_host.install_unless_real() else "a GPU"
    import cupy
    from cupy.cuda.memory_hooks import DebugPrintHook, LineProfileHook

    count = 20_000

    def work() -> None:
        for _ in range(count):
            cupy.cuda.alloc(2048)

    hooks = {
        "LineProfileHook": (LineProfileHook, 1 / 10),
        "DebugPrintHook": (lambda: DebugPrintHook(io.StringIO(), flush=False), 1 / 3),
    }
    peers = {name: hook for name, (hook, _) in hooks.items()}
    best = loop_seconds(work, {"bare": nullcontext, "us": gpudebug.record, **peers})
    ours, bare = (best[name] / count * 1e9 for name in ("us", "bare"))
    print_row(f"CuPy on {where}, allocate and free", ours, "bare", bare, "ns", at_most=1.8)
    added = {name: (seconds - best["bare"]) / count * 1e9 for name, seconds in best.items()}
    for name, (_, goal) in hooks.items():
        what = f"CuPy on {where}, added per pair"
        print_row(what, added["us"], name, added[name], "ns", at_most=goal)


def jax_training() -> None:
    import jax

    def loss(weights: list[Any], x: Any) -> Any:
        for weight in weights:
            x = jax.numpy.tanh(x @ weight)
        return (x**2).mean()

    @jax.jit
    def step(weights: list[Any], x: Any) -> list[Any]:
        return jax.tree.map(lambda w, g: w - 0.1 * g, weights, jax.grad(loss)(weights, x))

    def work() -> None:
        weights, x = [jax.numpy.eye(128) for _ in range(8)], jax.numpy.ones((64, 128))
        for _ in range(1500):
            weights = jax.block_until_ready(step(weights, x))

    best = loop_seconds(work, {"bare": nullcontext, "us": gpudebug.record})
    print_row("JAX, 1,500 training steps", best["us"], "bare", best["bare"], "s")


if __name__ == "__main__":
    if not cuda_on_host.on_real_device():
        with tempfile.TemporaryDirectory() as scratch:
            numpy_small(Path(scratch))
        numpy_large()
    cupy_pairs()
    if not cuda_on_host.on_real_device():
        jax_training()
