"""What recording PyTorch's CPU tensors costs a training loop, beside PyTorch's profiler."""

import contextlib
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import gpudebug
from benchmarks.harness import best_of, print_row
from benchmarks.torch_tensors import training_loop

GOAL = 1.1
STEPS = {64: 40, 256: 8}  # by width
ROUNDS = 7


def seconds(watch: Callable[[], Any], train: Callable[[int], None], steps: int) -> float:
    """The processor time of all threads, without starting and stopping."""
    with watch():
        train(1)
        start = time.process_time()
        train(steps)
        return time.process_time() - start


def main() -> None:
    torch.set_num_threads(1)
    profiler = partial(torch.profiler.profile, profile_memory=True)
    watches = [contextlib.nullcontext, gpudebug.record, profiler]
    for width, steps in STEPS.items():
        train = training_loop(width)
        runs = (partial(seconds, watch, train, steps) for watch in watches)
        plain, ours, theirs = (1e3 * best / steps for best in best_of(*runs, rounds=ROUNDS))
        print_row(f"width {width}, allocations traced", ours, "plain", plain, "ms", at_most=GOAL)
        print_row(f"width {width}, PyTorch's profiler", theirs, "plain", plain, "ms")


if __name__ == "__main__":
    main()
