import numpy as np
import pytest

from gpudebug.cuda_errors import sticky_in
from gpudebug.errors import UsageError
from gpudebug.formats import registry
from gpudebug.store.calls import read_calls
from tests.support.random_programs import random_program
from tests.support.subprocesses import start_python
from tests.support.traced_calls import traced

pytestmark = pytest.mark.usefixtures("computing")

BEFORE = """
import cupy as cp
base = cp.asarray(np.arange(12, dtype=np.float32))
tail = base[4:]
SOURCE = '''
extern "C" __global__ void scale(float* x, float factor, long long stride) {
    x[threadIdx.x * stride] *= factor;
}'''
"""

EVERYTHING = """
stream = cp.cuda.Stream(non_blocking=True)
with cp.cuda.Device(0), stream:
    tail.set(np.full(8, 2, np.float32))
    copy = base.copy()
    cp.RawKernel(SOURCE, "scale")((1,), (12,), (copy, np.float32(1.5), np.int64(1)))
    done = stream.record()
done.synchronize()
twice = cp.ElementwiseKernel("T x", "T y", "y = 2 * x", "twice")(copy)
total = cp.ReductionKernel("T x", "T y", "x", "a + b", "y = a", "0", "total")(twice)
host = cp.asnumpy(base)
host[0] = -1
back = cp.asarray(host)
host[1] = -2
"""


def test_streams_kernels_and_copies(cp, replay):
    done = replay(EVERYTHING, BEFORE)
    assert done.written.snapshots == 0
    assert "    with stream:" in done.statements
    assert "\n    x[threadIdx.x * stride] *= factor;\n" in done.code
    assert "device=0" in done.code and 'compare("back"' in done.code
    assert "Device: cuda:0 (" in done.text


def test_a_kernel_that_differs_is_named(cp, export):
    source = """
        x = cp.asarray([1.0, 2.0], "float32")
        cp.RawKernel(SOURCE, "scale")((1,), (2,), (x, np.float32(1), np.int64(1)))
        result = x.get()
        """
    run = traced(source, BEFORE)
    first, *_, launch, _ = run.log.calls
    first.args = ([1.0, 5.0], "float32")
    verdict = export(run.trace).verdict
    assert (verdict.status, verdict.call_id) == ("differs", launch.id)
    assert "(RawKernel, line 2)" in verdict.text and "x[1] is 5.0, not 2.0" in verdict.text


def test_an_input_is_loaded_without_the_pools_padding(cp, replay):
    done = replay("host = alone.get()", "import cupy as cp\nalone = cp.asarray([1, 2, 3])")
    assert done.statements[0] == 'alone = load_array(0, (3,), "int64", device=0)'


def test_on_numpy_needs_no_cupy(cp, replay):
    done = replay(EVERYTHING, BEFORE, on_numpy=True, expect="same in part")
    assert done.written.snapshots == done.code.count("# snapshot: computed on the GPU") == 3
    assert "import cupy as" not in done.text
    found = done.variables()
    assert type(found["back"]) is np.ndarray
    assert (found["base"][0], *found["back"][:2], found["host"][1]) == (0, -1, 1, -2)


def test_on_numpy_computes_what_cupy_would(cp, replay):
    source = """
        x = cp.sqrt(base.astype(cp.float64) ** 2).reshape(3, 4)
        first, total = x[0, 0], x.sum()
        same = total
        first += 5
        total += 1
        cp.add.at(tail, cp.asarray([0, 0]), 1)
        out = np.empty(12, np.float32)
        base.get(out=out)
        """
    values = replay(source, BEFORE, on_numpy=True, expect=None).variables(check=False)
    assert (values["x"][0, 0], values["same"], values["out"][4]) == (5, 67, 6)


def test_on_numpy_refuses_what_it_cannot_stand_in_for(cp, replay):
    with pytest.raises(UsageError, match=r"no counterpart of call \d+ \(cupyx.rsqrt, line 2\)"):
        replay("import cupyx\ny = cupyx.rsqrt(base)", BEFORE, on_numpy=True)


def test_nothing_synchronises_while_a_graph_is_captured(cp, replay):
    source = """
        copy = base.copy()
        stream = cp.cuda.Stream(non_blocking=True)
        with stream:
            stream.begin_capture()
            copy += 1
            graph = stream.end_capture()
            graph.launch()
        stream.synchronize()
        """
    lines = [line.strip() for line in replay(source, BEFORE, synchronize=True).statements]
    assert lines[lines.index("copy = base.copy()") + 1] == "cp.cuda.Device().synchronize()"
    assert lines[lines.index("stream.begin_capture()") :][1:3] == [
        "copy += 1",
        "graph = stream.end_capture()",
    ]


DELAYED_ERROR = f"""{BEFORE}
import gpudebug
def fault():
    kernel = cp.RawKernel(SOURCE, "scale")
    unrelated = np.ones(3) + 1
    victim = cp.asarray(np.ones(32, np.float32))
    kernel((1,), (32,), (victim, np.float32(2), np.int64(1 << 50)))
    also_unrelated = np.ones(3) + 2
    base.get()
with gpudebug.record(api=True, save="fault.gpudebug"):
    fault()
"""


def test_a_delayed_error_is_pinned_on_its_kernel(cp, export, tmp_path):
    script = f"import numpy as np\n{DELAYED_ERROR}"
    assert sticky_in(start_python(script, cwd=tmp_path).stderr)
    trace = registry.load(tmp_path / "fault.gpudebug")
    launch = next(call for call in read_calls(trace).calls if call.target.name == "__call__")

    pinned = export(trace, synchronize=True, reduce=True)
    assert (pinned.verdict.status, pinned.verdict.call_id) == ("same failure", launch.id), pinned
    assert "noticed the error only in" in pinned.summary
    assert "unrelated" not in pinned.path.read_text()

    widened = export(trace, reduce=True)
    assert widened.verdict.status == "same failure"
    assert "kernel((1,)" in widened.path.read_text()
    assert "\nunrelated" not in widened.path.read_text()


def test_starting_from_values_on_the_device(cp, replay):
    source = "copy = base.copy()\npart = copy[2:]\npart.set(np.ones(10, 'f'))\nresult = copy.get()"
    done = replay(source, BEFORE, start_at=2, reduce="result")
    assert done.written.calls == 3
    assert "part = view_of(copy, 8, " in done.code


@pytest.mark.parametrize("on_numpy", [False, True])
def test_computed_values(cp, replay, on_numpy):
    source = """
        import cupyx.scipy.special
        x = cp.random.rand(64, 64, dtype=cp.float32)
        x += cp.random.default_rng().random(64, cp.float32)
        spectrum = abs(cp.fft.fft2(x @ x.T))
        smooth = cupyx.scipy.special.erf(x - x.mean())
        smooth[smooth < 0] = 0
        tail *= float(smooth.max())
        ordered = cp.sort(x, axis=0)[::2].get()
        """
    done = replay(source, BEFORE, on_numpy=on_numpy)
    assert all(f'compare("{name}"' in done.code for name in ["x", "spectrum", "smooth", "ordered"])


def test_random_programs(cp, replay):
    source = "".join(
        random_program(seed, gpu=True)[1] + f"kept_{seed} = [a, b, c, d, e]\n"
        for seed in (0, 2, 4, 6)
    )
    assert replay(source).run.error is None
