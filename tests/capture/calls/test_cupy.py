"""CuPy's calls, and the care that a real GPU needs."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from gpudebug.analysis.memory.blocks import events_table
from gpudebug.capture.tensors.lane import Lane
from gpudebug.store.calls import ArrayView, Build, Call, Load, Made, Overwrite
from tests.support.traced_calls import traced

KERNELS = """
    SOURCE = 'extern "C" __global__ void twice(float* x) { x[threadIdx.x] *= 2; }'
    raw = cp.RawKernel(SOURCE, "twice", options=("-DX",))
    module = cp.RawModule(code=SOURCE)
    square = cp.ElementwiseKernel("raw T x, float32 k", "T y", "y = x[i] * k", "square")
    total = cp.ReductionKernel("T x", "T y", "x", "a + b", "y = a", "0", "total")
    a = cp.asarray(np.arange(4, dtype="f4"))
"""


@pytest.fixture
def run(cp):
    return lambda source, before="", **options: traced(source, before, {"cp": cp}, **options)


def steps(done, kind):
    return [step for step in done.log.steps if type(step) is kind]


def ops(done):
    return [str(call.target) for call in done.log.calls]


def test_arrays_copies_streams_and_events(run):
    done = run(
        """
        import cupyx.scipy.special
        with cp.cuda.Device(0), cp.cuda.Stream(non_blocking=True) as stream:
            a = cp.asarray(np.ones((2, 3)))
            b = cupyx.scipy.special.erf(a.T + 1)
            b[0] *= 2
            event = stream.record()
        event.synchronize()
        host = b.get()
        """
    )
    assert done.error is None
    assert ops(done) == [
        *("cupy.cuda.Device", "__enter__", "cupy.cuda.Stream", "__enter__", "numpy.ones"),
        *("cupy.asarray", "T", "add", "cupyx.scipy.special.erf", "getitem", "imul", "setitem"),
        *("record", "__exit__", "__exit__", "synchronize", "get"),
    ]
    assert not any(call.skipped for call in done.log.calls)
    layouts = {final.name: final.layout for final in done.log.finals if final.layout}
    assert [layouts[name].device for name in ("a", "b", "host")] == ["cuda:0", "cuda:0", "host"]
    assert "cuda:0" in done.log.environment


def test_older_arrays_are_read_without_touching_the_pool(run):
    before = "base = cp.asarray(np.arange(12.)); v = base.reshape(3, 4).T"
    source = "b = v + 1; c = base[::2] * b[0, 0]; del b"
    done = run(source, before)
    (load,), (view,) = steps(done, Load), steps(done, ArrayView)
    assert list(done.log.read(load.data).view(float)[:12]) == list(range(12))
    assert (load.name, load.snapshot, view.name) == ("v", "", "base")

    def events(done):
        table = events_table(done.trace).query("allocator == 'cupy'")
        return list(table[["action", "nbytes", "lineno"]].itertuples(False))

    assert events(done) == events(run(source, before, api=False))


def test_older_kernels_are_rebuilt_from_their_source(run, cp):
    done = run(
        "raw((1,), (4,), (a,)); module.get_function('twice')((1,), (4,), (a,))\n"
        "b = square(a, cp.float32(2), size=4); c = total(b)",
        KERNELS,
    )
    assert done.error is None
    for build in steps(done, Build):
        made, original = build.value, done.namespace[build.name]
        copy = getattr(cp, made.function.name)(*made.args, **dict(made.kwargs))
        for name in ("code", "options", "in_params", "out_params", "operation", "reduce_expr"):
            assert getattr(copy, name, None) == getattr(original, name, None)
    assert len(steps(done, Build)) == 4
    launches = [call for call in done.log.calls if call.target.name == "__call__"]
    assert [(len(call.writes) > 1, len(call.outputs)) for call in launches] == [(True, 1)] * 2 + [
        (False, 1)
    ] * 2


def test_kernel_outputs_are_saved_after_the_kernel(run, computing):
    done = run("with cp.cuda.Stream(non_blocking=True): raw((1,), (4,), (a,))", KERNELS)
    ((_, saved),) = next(call.outputs for call in done.log.calls if call.outputs)
    assert list(done.log.read(saved).view("f4")) == [0, 2, 4, 6]
    assert list(done.log.read(steps(done, Load)[0].data).view("f4")[:4]) == [0, 1, 2, 3]


def test_a_raw_pointer_makes_a_snapshot_of_what_it_points_into(run):
    done = run("raw((1,), (2,), (a.data.ptr + 4,))", KERNELS)
    assert [call.skipped for call in done.log.calls if call.skipped] == ["a raw pointer"]
    (overwrite,) = steps(done, Overwrite)
    assert done.log.read(overwrite.data).tobytes() == done.namespace["a"].get().tobytes()


def test_the_current_stream_of_earlier_cells_is_logged(run, cp):
    with cp.cuda.Stream(non_blocking=True):
        done = run("cp.zeros(2)")
    build, use, first = done.log.steps[:3]
    can_tell = hasattr(cp.cuda.Stream, "is_non_blocking")  # CuPy 13 cannot
    assert dict(build.value.kwargs) == {"non_blocking": can_tell}
    assert (use.id, use.target.name, first.id) == (-1, "use", 0)


def test_stream_capture_is_left_alone(run):
    done = run(
        """
        with stream:
            stream.begin_capture()
            cp.add(old, old, out=out)
            graph = stream.end_capture()
            graph.launch()
        stream.synchronize()
        """,
        "stream = cp.cuda.Stream(non_blocking=True)\n"
        "old = cp.asarray(np.arange(3.)); out = old + old",
    )
    assert done.error is None
    order = [
        step.target.name if type(step) is Call else "load"
        for step in done.log.steps
        if type(step) in (Call, Load)
    ]
    assert order[:5] == ["__enter__", "load", "load", "begin_capture", "add"]
    assert list(done.log.read(steps(done, Load)[0].data).view(float)[:3]) == [0, 1, 2]
    assert done.log.calls[2].writes[0] in done.log.calls[4].writes


def test_after_a_sticky_error_no_cuda_call_is_made(cp, host_cuda):
    done = traced(
        "b = cp.ones(3)\nhost.sticky_error = 700\n"
        "try: cp.cuda.Device().synchronize()\nexcept RuntimeError: before = len(host.calls)",
        namespace={"cp": cp, "host": host_cuda},
    )
    assert len(host_cuda.calls) == done.namespace["before"]
    assert done.log.calls[-1].raised.type.name == "CUDARuntimeError"
    assert [(final.name, final.crc32) for final in done.log.finals] == [("b", None)]


def test_reading_an_array_makes_no_context_on_another_device(cp, host_cuda):
    cp.cuda.Device(1).use()
    try:
        old = cp.asarray(np.ones(2))
        host_cuda.contexts.discard(0)
        done = traced("b = old + 1", namespace={"old": old})
        assert host_cuda.contexts == {1}
    finally:
        cp.cuda.Device(0).use()
    assert done.log.steps[0].args == (Made(done.log.steps[0].args[0].function, (1,)),)


def test_a_cell_that_does_not_use_cupy_makes_no_cuda_call(host_cuda):
    before = len(host_cuda.calls)
    traced("np.ones(2) + 1")
    assert len(host_cuda.calls) == before


def test_random_numbers(run, cp, computing):
    cp.random._generator.reset_states()
    fresh = run("a = cp.random.rand(3)")
    seeding, draw = steps(fresh, Call)
    cp.random.seed(*seeding.args)
    assert not draw.skipped
    assert (cp.random.rand(3) == fresh.namespace["a"]).all()

    older = run("a = cp.random.rand(3); cp.random.seed(1); b = cp.random.rand(3)")
    assert [bool(call.skipped) for call in older.log.calls] == [True, False, False]
    (load,) = steps(older, Load)
    assert list(older.log.read(load.data).view(float)[:3]) == older.namespace["a"].tolist()


@pytest.mark.parametrize("step", ["a = a + 1", "a += 1"])
def test_a_thread_that_enters_the_lane_as_the_cell_ends(cp, computing, monkeypatch, step):
    entering, ended, enter = threading.Event(), threading.Event(), Lane.enter

    def enter_late(lane):
        entering.set()
        ended.wait(30)
        return enter(lane)

    monkeypatch.setattr(Lane, "enter", enter_late)
    source = f"""
    def work(a):
        for _ in range(20): {step}
        return a
    future = pool.submit(work, cp.zeros(2))
    assert entering.wait(30)
    """
    with ThreadPoolExecutor(1) as pool:
        namespace = {"cp": cp, "pool": pool, "entering": entering}
        done = traced(source, namespace=namespace, tensors=True)
        ended.set()
    assert done.error is None
    assert done.namespace["future"].result().tolist() == [20, 20]
