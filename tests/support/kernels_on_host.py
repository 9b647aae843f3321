"""statistics.cu compiled as plain C++, for cuda_on_host, on which kernels otherwise do nothing.

Each block is one thread, and blocks run in turn. That checks the arithmetic and the indexing, but
not the reduction within a block, which only a real GPU runs.
"""

import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path

from gpudebug.capture.tensors import kernels

BLOCKS = 3
_CUDA = r"""

#define _GLIBCXX_INCLUDE_NEXT_C_HEADERS
#include <math.h>
#include <string.h>
template <class T> T max(T a, T b) { return a > b ? a : b; }
template <class T> T min(T a, T b) { return a < b ? a : b; }
#define __device__
#define __global__
#define __shared__
#define __syncthreads()
#define __shfl_down_sync(mask, value, distance) value
const int warpSize = 1;
struct { unsigned x; } threadIdx = {0}, blockIdx = {0}, blockDim = {1}, gridDim = {BLOCKS};
template <class To, class From> To pun(From x) { To y; memcpy(&y, &x, sizeof y); return y; }
#define __uint_as_float pun<float, unsigned>
#define __double_as_longlong pun<long long, double>
#define __longlong_as_double pun<double, long long>
template <class T> void atomicMax(T *to, T value) { *to = max(*to, value); }
template <class T> void atomicAdd(T *to, T value) { *to += value; }
float half_to_float(unsigned short half) {
    int exponent = half >> 10 & 31, fraction = half & 1023;
    float value = exponent == 31 ? (fraction ? NAN : INFINITY)
                  : exponent ? ldexpf(fraction + 1024, exponent - 25) : ldexpf(fraction, -24);
    return half >> 15 ? -value : value;
}
"""
_LAUNCHER = r"""
extern "C" void launch(int gather, const Job *job) {
    for (blockIdx.x = 0; blockIdx.x < BLOCKS; blockIdx.x++)
        (gather ? gpudebug_gather : gpudebug_measure)(*job);
}
"""


@functools.cache
def _library(dtype):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernels.so")
        command = ["c++", "-shared", "-fPIC", f"-DBLOCKS={BLOCKS}", "-xc++", "-", "-o", path]
        text = _CUDA + kernels.source(dtype) + _LAUNCHER
        subprocess.run(command, input=text, text=True, check=True)
        return ctypes.CDLL(str(path))


def install(monkeypatch):
    """The real launch still goes to cuda_on_host, which keeps its rules and counts."""
    from gpudebug.libraries.cupy.driver import CupyDriver

    real = CupyDriver.launch

    def launch(driver, job):
        real(driver, job)
        _library(job.dtype).launch(job.name == kernels.GATHER, job.job)

    monkeypatch.setattr(CupyDriver, "launch", launch)
