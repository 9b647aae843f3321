"""The statistics pass beside the array's own `max()`."""

from functools import partial

import ml_dtypes
import numpy as np

from benchmarks.harness import best_seconds, print_row
from gpudebug.analysis.tensors.statistics import host_statistics
from gpudebug.capture.tensors.kernels import DeviceArray
from gpudebug.capture.tensors.workspace import DeviceValues, Workspace
from gpudebug.libraries.cupy.driver import CupyDriver

DTYPES = ["f8", "f4", "f2", ml_dtypes.bfloat16, "c8", "c16", "i8", "i4", "i2", "u1"]


def compare(what: str, ours, peer, rounds: int = 9) -> None:
    our_seconds, peer_seconds = best_seconds(ours, peer, rounds=rounds)
    print_row(what, our_seconds * 1e3, "max()", peer_seconds * 1e3, "ms", at_most=3)


def arrays(nbytes: int):
    random = np.random.default_rng(0)
    for dtype in map(np.dtype, DTYPES):
        yield dtype.name, (random.random(nbytes // dtype.itemsize, "f4") * 100).astype(dtype)
    yield "bool, all false (max() stops at the first true)", random.random(nbytes, "f4") > 1
    square = random.random((1024, nbytes // 4096), "f4")
    yield "float32, transposed", square.T
    yield "float32, every other column", square[:, ::2]
    square[::7, ::3] = np.inf
    yield "float32 with inf", square


def host() -> None:
    for nbytes in (2**20, 2**26):
        for name, array in arrays(nbytes):
            what, rounds = f"host, {nbytes >> 20} MiB {name}", max(9, 2**27 // nbytes)
            compare(what, partial(host_statistics, array), array.max, rounds)


def device(sizes=(2**20, 2**28)) -> None:
    """Both are waited for, so the kernel's time includes fetching its result."""
    import cupy

    workspace = Workspace(CupyDriver(0))
    workspace.open()
    for nbytes in sizes:
        for name, on_host in arrays(2**22):
            if on_host.dtype.kind == "V":
                continue
            array = cupy.resize(cupy.asarray(on_host), (1024, nbytes // 1024 // on_host.itemsize))
            array = (
                array.T if "transposed" in name else array[:, ::2] if "column" in name else array
            )
            located = DeviceArray(array.data.ptr, array.dtype, array.shape, array.strides)
            ours = DeviceValues(workspace, located).statistics
            compare(f"GPU, {nbytes >> 20} MiB {name}", ours, lambda array=array: array.max().get())
    workspace.close()


def has_gpu() -> bool:
    try:
        import cupy

        return cupy.cuda.runtime.getDeviceCount() > 0
    except (ImportError, RuntimeError):
        return False


if __name__ == "__main__":
    host()
    if has_gpu():
        device()
