"""What recording costs PyTorch on a GPU: `python -m benchmarks.torch_history`."""

from collections.abc import Callable

import torch

import gpudebug
from benchmarks.harness import best_seconds, print_row


def training(width: int, steps: int) -> Callable[[], None]:
    layer = torch.nn.TransformerEncoderLayer(width, 8, 4 * width, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 6).cuda()
    optimizer = torch.optim.Adam(model.parameters())
    batch = torch.randn(32, 256, width, device="cuda")

    def run() -> None:
        for _ in range(steps):
            model(batch).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        torch.cuda.synchronize()

    return run


def compare(what: str, work: Callable[[], None]) -> None:
    def recorded() -> None:
        with gpudebug.record():
            work()

    def with_snapshot() -> None:
        torch.cuda.memory._record_memory_history(stacks="python")
        work()
        torch.cuda.memory._snapshot()
        torch.cuda.memory._record_memory_history(None)

    ours, theirs, bare = best_seconds(recorded, with_snapshot, work, rounds=2)
    print_row(what, ours, "bare", bare, "s")
    print_row(what, ours, "PyTorch's history and one snapshot", theirs, "s")


def main() -> None:
    if not torch.cuda.is_available():
        print("PyTorch's history needs a GPU: skipped.")
        return
    compare("Record 6-layer transformer training", training(512, 60))


if __name__ == "__main__":
    main()
