"""Writes out of bounds, and the allocator that leaves room for the guards."""

import ctypes
import gc
import re
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest

import gpudebug
from tests.support.findings import alarms, kinds, only
from tests.support.guarded import found, guarded

pytestmark = pytest.mark.usefixtures("cp", "computing")
KIND = "out_of_bounds_write"
A = "a = cp.zeros(100, 'f4')\n"
OVERRUN = "fill((1,), (256,), (a, int32(0)))\n"
HEALTHY = "ones((1,), (256,), (a, int32(100)))\n"


def test_an_overrun_is_named_and_spares_the_neighbour():
    rec, names = guarded(f"{A}b = cp.zeros(100, 'f4')\n{OVERRUN}{HEALTHY}total = float(b.sum())")
    assert names["total"] == 0
    assert alarms(rec) == [("error", KIND)]
    finding = only(rec, KIND, "The kernel `fill` wrote 156 elements past the end of `a`")
    assert "`a` has 100 float32 elements, and the launch has 256 threads" in finding.message
    assert "indices 100 to 255, and the nearest has the value 25.0" in finding.message
    assert (finding.lineno, finding.op) == (3, "fill")
    assert rec.calls.loc[finding.call_id, "lineno"] == 3
    only(rec, "not_checked", "arrays from before the cell")
    only(rec, "not_checked", "beyond the guards")


def test_sides_counts_views_and_kinds_of_kernel():
    rec, _ = guarded(
        f"{A}fill((1,), (3,), (a, int32(-2)))\n"
        "fill(grid=(1,), block=(11,), args=(a[90:], int32(0)))\n"
        "fill((8,), (256,), (a, int32(0)))\n"
        "b = cp.zeros(100, 'f4'); ones((1,), (1,), (b, int32(1))); copy((1,), (104,), (a, b))\n"
        "raw(a, size=101)\n"
        "jitted[1, 102](a)\n"
        "for _ in range(3): fill((1,), (101,), (a.data, int32(0)))\n"
        "fill((1,), (105,), (np.uint64(b.data.ptr), int32(0)))\n"
        "big = cp.zeros((100, 100), 'f4'); fill((1,), (1,), (big, int32(10_000)))\n"
        "with cp.cuda.Stream(non_blocking=True): fill((1,), (106,), (a, int32(0)))\n"
        "fill((1,), (107,), (a, int32(0)), stream=cp.cuda.Stream(non_blocking=True))",
        "raw = cp.ElementwiseKernel('', 'raw float32 y', 'y[i] = 1', 'raw_ones')\n"
        "from tests.support.jitted import jitted",
    )
    expected = {
        2: "2 elements before the start of `a`",
        3: "It was given `a[90:]`, a view",
        4: "at least 1,024 elements past the end",
        5: "`copy` wrote 4 elements past the end of `b`",
        6: "`raw_ones` wrote 1 element past",
        7: "The kernel `jitted` wrote 2 elements past",
        8: "It happened 3 times",
        9: "5 elements past the end of `b`",
        10: "in the shape (100, 100)",
        11: "6 elements past",
    }
    findings = found(rec, KIND)
    assert set(findings) == set(expected)
    for lineno, text in expected.items():
        assert text in findings[lineno].message
    assert re.search(r"1 other line had such a finding: \S+ line 12", findings[11].message)
    assert "101 threads" in findings[6].message


class _Dispatcher:
    def __init__(self):
        self.py_func = lambda: None
        self.py_func.__name__ = "saxpy"


def test_foreign_code_and_what_is_found_only_later(host_cuda, monkeypatch):
    """The first stands in for Numba's `kernel[grid, block]`, which needs a driver."""
    package = {"__name__": "numba.cuda.dispatcher", "ctypes": ctypes, "Dispatcher": _Dispatcher}
    source = (
        "class Configured:\n"
        "    def __init__(self):\n"
        "        self.dispatcher, self.griddim, self.blockdim = Dispatcher(), 1, 110\n"
        "    def __call__(self, a): ctypes.memset(a.__cuda_array_interface__['data'][0], 1, 440)\n"
        "class Keeper:\n"
        "    def __init__(self, a): self.address = a.data.ptr\n"
        "    def write(self): ctypes.memset(self.address - 4, 1, 4)\n"
    )
    exec(compile(source, "/site-packages/numba/cuda/dispatcher.py", "exec"), package)
    monkeypatch.setitem(sys.modules, "foreign", SimpleNamespace(**package))
    rec, _ = guarded(
        f"{A}saxpy(a)\n"
        "ctypes.memset(a.data.ptr, 0, 404)\n"
        "ctypes.memset(ctypes.c_void_p(a.data.ptr), 0, 408)\n"
        "a.data.memset(0, 412)\n"
        "s = cp.zeros(100, 'f4'); cp.lib.stride_tricks.as_strided(s, (104,), (4,)).fill(1)\n"
        "b = cp.zeros(100, 'f4'); keeper = Keeper(b); keeper.write()\n"
        "del b\n"
        "c = cp.zeros(100, 'f4'); keeper = Keeper(c); keeper.write()",
        "from foreign import Configured, Keeper\nsaxpy = Configured()",
    )
    findings = found(rec, KIND)
    assert "The kernel `saxpy` wrote 10 elements past the end of `a`" in findings[2].message
    assert "110 threads" in findings[2].message
    for lineno in (3, 4, 5, 6):
        assert f"wrote {lineno - 2} element" in findings[lineno].message
    assert "before the start of `b`. That was found when it was freed" in findings[8].message
    only(rec, KIND, "before the start of `c`. That was found at the end")
    assert len(alarms(rec)) == 7


def test_an_older_array_is_said_to_have_no_guard():
    rec, _ = guarded(HEALTHY, A)
    assert not alarms(rec)
    only(rec, "not_checked", "no guard (`a`)")


def test_sizes_stay_the_users_in_and_after_the_cell(cp, pool):
    source = f"{A}b = cp.zeros(5000, 'u1'); del b\n{HEALTHY}allocator = cp.cuda.get_allocator()"
    rec, names = guarded(source)
    events = rec.events.query("device != 'host'")
    assert list(events["nbytes"]) == [512, 5120, 5120]
    assert events["address"].iloc[0] == names["a"].data.ptr
    assert not alarms(rec)
    assert not {"unexplained_memory", "unseen"} & kinds(rec)
    assert names["allocator"] == cp.cuda.get_allocator() == pool.malloc
    assert type(cp.zeros(1).data.mem).__name__ == "PooledMemory"
    assert names["a"].get().tolist() == [1] * 100
    with gpudebug.record() as later:
        names.clear()
    assert list(later.events.query("device != 'host'")["nbytes"]) == [512]
    assert pool.used_bytes() == 0


@pytest.mark.parametrize(
    "start",
    [
        "cp.cuda.set_allocator(None)",
        "cp.cuda.set_allocator(lambda n: own.malloc(n))",
        "cp.cuda.set_allocator(cp.cuda.MemoryPool(cp.cuda.malloc_managed).malloc)",
        "block = cp.cuda.using_allocator(own.malloc); block.__enter__()",
    ],
)
def test_any_allocator_is_guarded(cp, start):
    rec, names = guarded(f"{start}\n{A}{OVERRUN}", "own = cp.cuda.MemoryPool()")
    if "block" in names:
        names["block"].__exit__(None, None, None)
    assert alarms(rec) == [("error", KIND)]
    assert type(cp.zeros(1).data.mem).__name__ != "GuardedMemory"
    assert not hasattr(cp.cuda.get_allocator(), "__wrapped__")


def test_guards_do_not_count_against_a_limit_or_a_full_device(cp, pool, host_cuda):
    pool.set_limit(size=1024)
    rec, _ = guarded(
        f"{A}b = cp.zeros(100, 'f4')\n{OVERRUN}cp.zeros(100, 'f4')", raises=MemoryError
    )
    assert sorted(alarms(rec)) == [("error", KIND), ("error", "out_of_memory")]
    assert pool.get_limit() == 1024
    cp.cuda.set_allocator(None)
    gc.collect(1)
    pool.free_all_blocks()
    host_cuda.capacity[0] = host_cuda.used() + 512
    rec, _ = guarded(A)
    assert not alarms(rec)
    only(rec, "not_checked", "no room")


def test_calls_with_nothing_to_check_cost_nothing(host_cuda):
    def count(check):
        source = (
            "mark()\nfor _ in range(3): b = a + a; c = b[1:]; c.copy(); b.sum(); len(b)\nmark()"
        )
        marks = []

        def mark():
            names = [name for name, _ in host_cuda.calls]
            marks.append(sum(n.startswith(("launch", "mem")) or "Synchronize" in n for n in names))

        if check:
            guarded(f"{A}e = cp.empty(3, 'f4')\n{source}", namespace={"mark": mark})
        else:
            exec(f"import cupy as cp\n{A}{source}", {"mark": mark})
        return marks[1] - marks[0]

    assert count(True) == count(False)


def test_a_graph_is_left_as_it_is_and_checked_when_it_runs(host_cuda):
    rec, _ = guarded(
        f"{A}stream = cp.cuda.Stream(non_blocking=True)\n"
        "with stream:\n"
        f"    stream.begin_capture(); e = cp.empty(3, 'f4'); e.data.ptr; {OVERRUN}"
        "    graph = stream.end_capture()\n"
        "graph.launch()"
    )
    assert host_cuda.captured == ["launchKernel"]
    assert only(rec, KIND, "156 elements").lineno == 6
    only(rec, "not_checked", "captured in a CUDA graph")


def test_nothing_follows_a_sticky_error(host_cuda):
    source = f"{A}a.data.ptr; far((1,), (1,), (a,))\nclear()\ndel a"
    rec, _ = guarded(source, namespace={"clear": host_cuda.calls.clear})
    assert "far" in only(rec, "cuda_error").message
    mine = {name for name, thread in host_cuda.calls if thread == threading.get_ident()}
    assert not mine & {"memcpy", "memsetAsync", "launchKernel", "deviceSynchronize"}


def test_other_threads_and_devices(host_cuda):
    rec, _ = guarded(
        f"def work():\n    cp.cuda.Device(1).use()\n    {A}    {OVERRUN}"
        "import threading; t = threading.Thread(target=work); t.start(); t.join()"
    )
    assert only(rec, KIND, "past the end of `a`").lineno == 4


@pytest.mark.examples
def test_no_alarm_inside_ndimage():
    import scipy.ndimage

    rec, names = guarded(
        "x = cp.asarray(image)\n"
        "blurred = ndi.gaussian_filter(x, 1); edges = ndi.sobel(blurred)\n"
        "labels, count = ndi.label(x > 0.7); moved = ndi.shift(x, 0.5, order=1)",
        "import cupyx.scipy.ndimage as ndi\nimage = np.random.default_rng(0).random((9, 9), 'f4')",
        into=["cupyx.scipy.ndimage"],
    )
    assert not alarms(rec)
    only(rec, "coverage", "custom kernels")
    assert names["count"] == scipy.ndimage.label(names["image"] > 0.7)[1]
    expected = scipy.ndimage.gaussian_filter(names["image"], 1)
    np.testing.assert_allclose(names["blurred"].get(), expected, rtol=1e-5)


@pytest.mark.gpu
def test_a_kernel_of_numbas():
    cuda = pytest.importorskip("numba.cuda")

    @cuda.jit
    def spill(a):
        a[cuda.grid(1)] = 1

    rec, _ = guarded(f"{A}spill[1, 256](a)", namespace={"spill": spill})
    only(rec, KIND, "The kernel `spill` wrote 156 elements past the end of `a`")


@pytest.mark.gpu
def test_rmms_allocator_is_guarded(cp):
    cp.cuda.set_allocator(pytest.importorskip("rmm.allocators.cupy").rmm_cupy_allocator)
    rec, _ = guarded(A + OVERRUN)
    assert alarms(rec) == [("error", KIND)]
    assert rec.events.query("device != 'host'")["nbytes"].max() == 400
