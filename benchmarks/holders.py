"""The search for holders, beside a full collection of the same million objects."""

import gc
from collections.abc import Callable
from typing import Any

import numpy as np

import gpudebug
from benchmarks.harness import best_seconds, print_row

COUNT = 1_000_000


class Node:
    def __init__(self, value: Any, following: Any = None) -> None:
        self.value = value
        self.following = following


def _chain() -> Any:
    node = Node(np.zeros(1024))
    for index in range(COUNT):
        node = Node(index, node)
    return node


HEAPS: dict[str, Callable[[], Any]] = {
    "small lists": lambda: [[index] for index in range(COUNT)],
    "dictionaries of numbers": lambda: [{"loss": float(index)} for index in range(COUNT)],
    "strings": lambda: {str(index): str(-index) for index in range(COUNT // 2)},
    "instances, one in 100 with an array": lambda: [
        Node(np.zeros(64) if index % 100 == 0 else index) for index in range(COUNT)
    ],
    "instances in one chain": _chain,
    "arrays": lambda: [np.zeros(4) for _ in range(COUNT)],
}


def main() -> None:
    for name, build in HEAPS.items():
        heap = [build(), np.zeros(1 << 20)]
        if not (gpudebug.holders()["path"] == "main(): heap[1]").any():
            raise AssertionError("the search missed an array")
        ours, peer = best_seconds(gpudebug.holders, gc.collect, rounds=3)
        print_row(f"holders(), a million {name}", ours, "gc.collect()", peer, "s", at_most=20)
        del heap


if __name__ == "__main__":
    main()
