"""What %%trace_tensors costs a PyTorch training loop on the CPU, beside anomaly mode."""

import contextlib
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

import gpudebug
from benchmarks.harness import best_of, print_row

GOALS = {64: 5.0, 256: 2.0}  # by width
STEPS = {64: 100, 256: 40}  # the first 41 are all listed, and cost the most
ROUNDS = 3


def training_loop(width: int) -> Callable[[int], None]:
    """Two encoder layers, a batch of 8 x 32 and Adam."""
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0, batch_first=True)
    model = nn.TransformerEncoder(layer, 2)
    optimizer = torch.optim.Adam(model.parameters(), 1e-4)
    batch, wanted = torch.randn(2, 8, 32, width)

    def train(steps: int) -> None:
        for _ in range(steps):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(batch), wanted).backward()
            optimizer.step()

    return train


def seconds(watch: Callable[[], Any], train: Callable[[int], None], steps: int) -> float:
    """Processor time, with starting and stopping."""
    start = time.process_time()
    with watch():
        train(steps)
    return time.process_time() - start


def main() -> None:
    warnings.filterwarnings("ignore", "Anomaly Detection")
    torch.set_num_threads(1)
    watches = [
        contextlib.nullcontext,
        partial(gpudebug.record, tensors=True),
        torch.autograd.detect_anomaly,
    ]
    for width, goal in GOALS.items():
        train, steps = training_loop(width), STEPS[width]
        for watch in watches:
            seconds(watch, train, 1)
        runs = (partial(seconds, watch, train, steps) for watch in watches)
        plain, ours, anomaly = (1e3 * best / steps for best in best_of(*runs, rounds=ROUNDS))
        print_row(f"width {width}, tensors traced", ours, "plain", plain, "ms", at_most=goal)
        print_row(f"width {width}, anomaly mode", anomaly, "plain", plain, "ms")


if __name__ == "__main__":
    main()
