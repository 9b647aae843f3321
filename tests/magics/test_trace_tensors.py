"""Through a real kernel."""

import os
import signal
import subprocess
import sys

import pytest

import gpudebug
from tests.support.kernel import Kernel

QUIET = "import warnings; warnings.simplefilter('ignore', RuntimeWarning)\n"


@pytest.fixture(params=["kernel", pytest.param("cupy_kernel", marks=pytest.mark.cupy)])
def xp_kernel(request):
    if request.param == "cupy_kernel":
        request.getfixturevalue("computing")
    kernel = request.getfixturevalue(request.param)
    kernel.ok(QUIET + ("xp = np" if request.param == "kernel" else "xp = cp"))
    return kernel


@pytest.fixture(scope="module")
def torch_kernel():
    """Not the shared one, whose reports would mention PyTorch from then on."""
    pytest.importorskip("torch")
    own = Kernel()
    yield own
    own.close()


def test_the_log_of_a_negative_number(xp_kernel):
    xp_kernel.ok("x = xp.ones((20, 300)); x[17, 204] = x[18, 0] = x[19, 5] = -2")
    reply = xp_kernel.ok("%%trace_tensors -o rec\ny = x * 2\nz = xp.log(y)\nloss = z.sum()")
    assert (
        f"First NaN: `xp.log(y)` on In[{reply.count}] line 3, from a negative input." in reply.text
    )
    assert "has 3 NaN, first at [17, 204]" in reply.text
    assert (
        "The inputs were finite; 3 values were negative. There, y[17, 204] was -4.0." in reply.text
    )
    assert "Next: rec.export_replay('nan.ipynb', reduce='nan')" in reply.text
    assert xp_kernel.eval("rec.tensor(rec.first_nonfinite().name - 1)[17, 204]") == -4


def test_a_function_that_gives_a_variable_the_same_nan_again(kernel):
    kernel.ok(f"{QUIET}import pandas\ndef spread(): return pandas.Series([1.0]).corr(flat)")
    kernel.ok("flat = pandas.Series([2.0]); again = spread()")
    assert "It reached `again`" in kernel.ok("%%trace_tensors\nagain = spread()").text


def test_an_intended_mask_is_passed_over_and_the_overflow_is_named(xp_kernel):
    reply = xp_kernel.ok(
        "%%gpudebug -o rec\n"
        "scores = xp.array([[1, 2], [3, 200]], 'float32')\n"
        "scores[0, 1] = -np.inf\n"
        "weights = xp.exp(scores)\n"
        "total = weights.sum(1, keepdims=True)\n"
        "rest = total - weights"
    )
    cell = f"In[{reply.count}]"
    assert f"First NaN: `total - weights` on {cell} line 6, from inf - inf." in reply.text
    assert f"The inf came from `xp.exp(scores)` on {cell} line 4" in reply.text
    assert reply.text.count("an overflow") == 1 and "was inf" not in reply.text
    assert "weights = xp.exp(scores)" in reply.text and "scores[1, 1] was 200.0" in reply.text
    assert f"It was passed on by `weights.sum(1, keepdims=True)` on {cell} line 5." in reply.text
    assert xp_kernel.eval("rec.first_nonfinite().lineno") == 4


def debugger_opens_at(kernel):
    """The function and line at which IPython's debugger, which `%debug` uses, starts."""
    kernel.ok(
        "import io, sys, IPython.core.debugger as d\n"
        "debugger = d.Pdb(stdout=io.StringIO()); debugger.reset()\n"
        "debugger.setup(None, sys.last_traceback)"
    )
    return kernel.eval("(debugger.curframe.f_code.co_name, debugger.stack[debugger.curindex][1])")


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_stop_on_nan_lands_on_the_users_line(request, library):
    kernel = request.getfixturevalue("kernel" if library == "numpy" else "torch_kernel")
    kernel.ok(f"{QUIET}import {library} as xp")
    kernel.ok("def step(x):\n    shifted = x - 2\n    return xp.sqrt(shifted)")
    reply = kernel.run("%%trace_tensors --stop-on-nan -o rec\ny = step(xp.ones(3))\nafter = 1")
    assert reply.error.startswith("NonFiniteError: First NaN: `xp.sqrt(shifted)`")
    assert debugger_opens_at(kernel) == ("step", 3)
    assert kernel.eval("debugger.curframe.f_locals['shifted'].tolist()") == [-1, -1, -1]
    assert kernel.eval("('after' in globals(), rec.first_nonfinite().op)") == (False, "sqrt")


ALLOCATING = """
a = xp.ones(100_000)
for i in range(3):
    b = (a * 2 + 1) / (a - i)
    a[::2] += b[1::2]
    c = b.reshape(100, -1).T.copy()
    c[3] = c[4] * c[5]
del a, b, c
"""


@pytest.mark.parametrize("fixture", ["kernel", pytest.param("cupy_kernel", marks=pytest.mark.cupy)])
def test_the_users_allocations_are_those_of_trace_alloc_alone(request, fixture):
    kernel = request.getfixturevalue(fixture)
    kernel.ok(QUIET + ("xp = np" if fixture == "kernel" else "xp = cp") + ALLOCATING)
    columns = "['action', 'allocator', 'memory', 'requested_bytes', 'block_id']"
    seen = []
    for magic in ("trace_alloc", "gpudebug", "trace_tensors --keep-all"):
        kernel.ok(f"%%{magic} -q -o rec{ALLOCATING}")
        seen.append(kernel.eval(f"rec.events[{columns}].astype(str).values.tolist()"))
    assert kernel.eval("len(rec.tensors)") > 50
    assert len(seen[0]) > 20
    assert seen[0] == seen[1] == seen[2]


def test_the_first_nan_survives_a_killed_kernel(new_kernel):
    kernel = new_kernel()
    kernel.ok("import numpy as np, time")
    cell = "%%trace_tensors\ny = np.log(-np.ones(2))\nprint('there', flush=True)\ntime.sleep(99)"
    kernel.collect(kernel.send(cell), until="there")
    os.kill(kernel.pid, signal.SIGKILL)
    os.waitid(os.P_PID, kernel.pid, os.WEXITED | os.WNOWAIT)
    rec = gpudebug.recover()
    row = rec.first_nonfinite()
    assert (row.op, row.lineno, rec.tensor(row.name - 1).tolist()) == ("log", 2, [-1, -1])


def test_the_command_line(tmp_path):
    script = tmp_path / "job.py"
    script.write_text("import numpy as np\nx = np.zeros(2)\ny = x / x\nprint('went on')\n")
    command = [sys.executable, "-m", "gpudebug", "run", "--stop-on-nan", script]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 1
    assert "First NaN: `x / x` on job.py line 3, from 0 / 0." in done.stderr
    assert "went on" not in done.stdout


@pytest.mark.parametrize("magic", ["trace_alloc", "trace_api", "trace_tensors", "gpudebug"])
def test_torch_compile_keeps_working(torch_kernel, magic):
    kernel = torch_kernel
    kernel.ok(
        "import torch\n"
        "torch.compiler.reset()\n"
        "graphs, runs = [], []\n"
        "def backend(graph, inputs):\n"
        "    graphs.append(graph)\n"
        "    return lambda *args: runs.append(1) or graph(*args)\n"
        "def helper(x):\n"
        "    return x.sin() * 2\n"
        "older = torch.compile(lambda x: helper(x) + 1, backend=backend, fullgraph=True)\n"
        "x = torch.zeros(3)\n"
        "older(x)"
    )
    reply = kernel.ok(
        f"%%{magic}\n"
        "@torch.compile(backend=backend, fullgraph=True)\n"
        "def newer(x):\n"
        "    return helper(x).cos() + x[0]\n"
        "results = [f(x).tolist() for f in (older, newer, newer)]"
    )
    assert kernel.eval("results") == [[1, 1, 1]] * 3
    assert kernel.eval("(len(graphs), len(runs))") == (2, 4)
    assert ("PyTorch calls are not replayed" in reply.text) == (magic == "trace_api")


def test_the_value_that_a_cell_shows_is_a_result(kernel):
    kernel.ok(f"{QUIET}x = np.arange(2.0); x += 0; step = -1")
    reply = kernel.ok("%%trace_tensors\n%time x += step\n!true\n(x\n  .copy()\n  .__pow__(0.5))")
    assert "It reached the cell's value." in reply.text
    assert "changed `x`, from an earlier cell, in place" in reply.text
    reply = kernel.ok("%%trace_tensors --ignore log --ignore x\nnp.log(x)")
    assert "1 call. The only ones were fills or masks, or were ignored." in reply.text
