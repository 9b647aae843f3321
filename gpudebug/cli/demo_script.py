"""K-means with two memory bugs: a huge temporary, and a history that keeps more than it seems."""

import sys
from typing import Any

import numpy


def array_library() -> Any:
    try:
        import cupy

        cupy.zeros(1).sum()
    except Exception:  # no CuPy, no driver or no device
        print("No usable GPU: clustering with NumPy, on the host.", file=sys.stderr)
        return numpy
    print("Clustering with CuPy, on the GPU.", file=sys.stderr)
    return cupy


def cluster(xp: Any, count: int = 40_000, width: int = 16, k: int = 24) -> list[Any]:
    points = xp.asarray(numpy.random.default_rng(0).normal(size=(count, width)))
    centres, history = points[:k].copy(), []
    for _ in range(10):
        offsets = points[:, None, :] - centres[None, :, :]
        distances = (offsets * offsets).sum(axis=2)
        members = distances.argmin(axis=1)[:, None] == xp.arange(k)
        centres = (members.T.astype(float) @ points) / members.sum(axis=0)[:, None]
        history.append(distances[:10])
    return history


if __name__ == "__main__":
    progress = cluster(array_library())
