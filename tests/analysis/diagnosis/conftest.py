import textwrap

import pytest

from tests.support.cuda_on_host import on_real_device


class Notebook:
    """A kernel in which `gpu(n)` and `host(n)` are arrays of n MiB."""

    def __init__(self, kernel):
        self.kernel = kernel
        self.eval = kernel.eval

    def run(self, code, **options):
        return self.kernel.run(textwrap.dedent(code).strip(), **options)

    def ok(self, code, **options):
        return self.kernel.ok(textwrap.dedent(code).strip(), **options)

    def trace(self, code, status="ok", **options):
        """The report of a traced cell, whose line 1 is the magic."""
        reply = self.run("%%trace_alloc -q\n" + textwrap.dedent(code).strip(), **options)
        assert reply.status == status, reply.traceback
        self.count = reply.count
        text = self.kernel.ok("print(gpudebug.last().report())", store_history=False).stdout
        assert "fault in gpudebug" not in text
        return text

    def holders(self):
        """(MiB, kind, path) of the buffers of 1 MiB or more."""
        rows = self.eval("gpudebug.holders()[['nbytes', 'kind', 'path']].values.tolist()")
        return [(nbytes >> 20, kind, path) for nbytes, kind, path in rows if nbytes >> 20]


# CuPy never returns the cached blocks of a pool that was dropped, such as an earlier test's.
_DISOWN_OLD_BLOCKS = """
host_cuda.blocks.update({at: (old[0], 0, *old[2:]) for at, old in host_cuda.blocks.items()})
"""
# Compiled as a library's, so that its arrays belong to the line that calls it.
_GPU = """eval(compile("lambda n: cp.empty(n << 20, 'u1')", "<helper>", "eval"))"""
_HELPERS = """
import functools, gc
M = 1 << 20
host = functools.partial(np.zeros, dtype='V1048576')
gc.enable()
collected = gc.collect()
"""


@pytest.fixture
def device(cp, host_cuda):
    """Makes arrays of n MiB, in this process, on an empty device of 1 GiB."""
    exec(_DISOWN_OLD_BLOCKS, {"host_cuda": host_cuda})
    yield eval(_GPU, {"cp": cp})
    exec(_DISOWN_OLD_BLOCKS, {"host_cuda": host_cuda})


@pytest.fixture
def notebook(kernel):
    kernel.ok(_HELPERS, store_history=False)
    return Notebook(kernel)


@pytest.fixture
def gpu_notebook(cupy_kernel):
    cupy_kernel.ok(f"gpu = {_GPU}{_HELPERS}", store_history=False)
    if on_real_device():  # earlier tests may have left FFT plans and PyTorch's cache
        cupy_kernel.ok("%gpu_release", store_history=False)
    return Notebook(cupy_kernel)


@pytest.fixture
def small_gpu(gpu_notebook):
    """On the pretend machine, whose devices have 1 GiB."""
    if gpu_notebook.eval("host_cuda is None"):
        pytest.skip("needs the pretend machine")
    gpu_notebook.ok(_DISOWN_OLD_BLOCKS, store_history=False)
    yield gpu_notebook
    gpu_notebook.ok(_DISOWN_OLD_BLOCKS, store_history=False)
