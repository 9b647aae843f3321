"""Runs a cell under `%%check_gpu`, with a few kernels at hand."""

import functools

from gpudebug.recording import Recording
from tests.support.traced_calls import traced

_KERNELS = {
    "fill": ("float *a, int start", "a[start + i] = 25;"),
    "ones": ("float *a, int n", "if (i < n) a[i] = 1;"),
    "copy": ("const float *a, float *b", "b[i] = a[i];"),
    "twice": ("const float *a, float *b", "b[i] = 2 * a[i];"),
    "add": ("float *a", "a[i] += 1;"),
    "count": ("int *a", "atomicAdd(&a[i % 4], 1);"),
    "bits": ("unsigned *a, unsigned value", "a[i] = value;"),
    "far": ("float *a", "a[1LL << 48] = 1;"),
}


@functools.cache
def kernels():
    import cupy

    text = (
        'extern "C" __global__ void {}({}) {{ int i = blockIdx.x * blockDim.x + threadIdx.x; {} }}'
    )
    return {
        name: cupy.RawKernel(text.format(name, *parts), name) for name, parts in _KERNELS.items()
    }


def guarded(source, before="", raises=None, **options):
    """The recording, and the cell's variables."""
    start = "import cupy as cp, ctypes\nfrom numpy import int32\n"
    start += "from tests.support.guarded import kernels\nglobals().update(kernels())\n"
    run = traced(source, start + before, check=True, **options)
    if run.error and not (raises and isinstance(run.error, raises)):
        raise run.error
    return Recording(run.trace), run.namespace


def found(rec, kind):
    """{line: finding}"""
    return {row.lineno: row for row in rec.findings.itertuples() if row.kind == kind}
