"""Makes CuPy compute on `cuda_on_host`, where its kernels are otherwise only counted.

The CUDA C++ that CuPy generates, and any RawKernel, is built by the host's compiler at its first
launch and run thread by thread, with barriers, shuffles, shared memory and atomics. NumPy stands in
for the closed libraries (see closed_libraries.py), beneath CuPy's own allocations.

The switch is in the environment, so it holds for a process and for all that it starts.

In a test, ask for the fixture `computing`. Under `make test-gpu` the same test runs on the card.

    def test_in_this_process(cp, computing):
        assert cp.arange(4).sum() == 6

    def test_in_the_shared_kernel(cupy_kernel, computing):
        assert cupy_kernel.eval("int(cp.arange(4).sum())") == 6

    def test_in_a_subprocess(computing):  # or a new kernel, a replay, a Dask worker
        assert run_python("import cupy; print(cupy.arange(4).sum())") == "6"

Outside pytest, add `environment()` to a new process's variables, or to `os.environ` before calling
`cuda_on_host.install_unless_real()`. In a subprocess that call also returns the machine.

The machine (the fixture `host_cuda`) counts `launches` and lists `calls`. A kernel that touches an
unmapped page, fails an `assert` or calls `__trap()` sets its `delayed_error`, which the next wait
raises and which stays until `reset()`. A short overrun lands in the pool's next block, or in unused
memory around the segment. A far one may hit this process's own memory, so write really far, such as
2**50 bytes away, to get an error.

Each new kernel, which means each new operation, dtype or number of axes, costs a build of about
0.1 s when the cache of builds.py is cold. Tests of accounting alone should leave the switch off.

Not covered: cuSOLVER, cuSPARSE, CUB, textures, cooperative groups, PTX, intrinsics beyond those of
cuda.h and functions.h, variables that several kernels of a module share, and kernels that need a
warp to move in lockstep, such as that of a long `partition`. Rounding is the host's, an integer
division by zero is an error, and nothing runs concurrently, so no race or timing shows.
"""

import os
from pathlib import Path

SWITCH = "GPUDEBUG_TEST_KERNELS_RUN"
_FOLDER = Path(__file__).parent


def switched_on():
    return os.environ.get(SWITCH) == "1"


def environment():
    """The variables with which a Python process computes as soon as it imports CuPy."""
    paths = [str(_FOLDER / "startup"), str(_FOLDER.parents[2]), os.environ.get("PYTHONPATH")]
    return {SWITCH: "1", "PYTHONPATH": os.pathsep.join(filter(None, paths))}
