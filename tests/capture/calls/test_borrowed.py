"""Arrays whose memory is gone, or was never theirs. A wrong read here ends the test process."""

import mmap

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpudebug.analysis.tensors.nonfinite.calls import HostValues
from gpudebug.capture.calls import _taps, borrowed
from gpudebug.capture.tensors import borrowed_values
from gpudebug.store.tables.tensors import TENSORS
from tests.support.traced_calls import traced

IMPORTS = """
import ctypes, json, mmap, os
from multiprocessing import shared_memory
from numpy.lib.stride_tricks import as_strided
libc = ctypes.CDLL(None)
libc.mmap.restype = ctypes.c_void_p
SIZE = ctypes.c_size_t(800_000)

def pages():
    return ctypes.c_void_p(libc.mmap(None, SIZE, 3, mmap.MAP_PRIVATE | mmap.MAP_ANON, -1, 0))
"""
# How `a` is made, and how it loses its memory.
LOSSES = {
    "shared memory": (
        "shm = shared_memory.SharedMemory(create=True, size=800_000); shm.unlink()\n"
        "a = np.ndarray((100_000,), 'f8', buffer=shm.buf); a[:] = 1",
        "shm.close()",
    ),
    "shortened file": (
        "np.save(path, np.ones(100_000)); a = np.load(path, mmap_mode='r')",
        "np.save(path, np.ones(10))",
    ),
    "freed pointer": (
        "p = pages(); a = np.ctypeslib.as_array("
        "ctypes.cast(p, ctypes.POINTER(ctypes.c_double)), (100_000,)); a[:] = 1",
        "libc.mprotect(p, SIZE, 0)",  # unlike `munmap`, it keeps the address from being used again
    ),
    "resized owner": (
        "whole = np.ones(8_000_000); a = whole[4_000_000::40]",
        "whole.resize(4, refcheck=False)",
    ),
}
OPTIONS = [{}, {"tensors": True}, {"tensors": True, "keep_all": True}]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("is_older", [False, True])
@pytest.mark.parametrize("loss", LOSSES)
def test_memory_that_goes_away(loss, is_older, options, tmp_path):
    make, lose = LOSSES[loss]
    use = f"total = a[:10].sum(); json.dumps(1)\n{lose}\njson.dumps(2); b = a[5:]; c = a[::-7]"
    source, before = (use, IMPORTS + make) if is_older else (f"{make}\n{use}", IMPORTS)
    run = traced(source, before, {"path": tmp_path / "a.npy"}, **options)
    error, total, notes = run.error, run.namespace["total"], run.notes
    rows = run.trace.table(TENSORS)
    del run  # a failure must not print its arrays
    assert error is None
    assert total == 10
    assert any("b, c, which could not be read because" in note for note in notes), notes
    if options:
        assert rows["note"].str.startswith("not measured: it could not be read").any()
        assert 10 in list(rows["max"])


# How a library's object is made over `a`, and a call on it that reads none of its values.
HOLDERS = {
    "Arrow": ("import pyarrow as pa", "pa.table({'a': a})", "x.select(['a'])"),
    "Arrow in pandas": (
        "import pandas as pd, pyarrow as pa",
        "pd.Series(pd.arrays.ArrowExtensionArray(pa.array(a)))",
        "x.rename('b')",
    ),
    "Pillow": ("from PIL import Image", "Image.fromarray(a.view('u1'))", "x.getbands()"),
    "SciPy": ("from scipy import spatial", "spatial.KDTree(a.reshape(2, -1))", "x.maxes"),
}


@pytest.mark.parametrize("is_older", [False, True])
@pytest.mark.parametrize("holder", HOLDERS)
def test_memory_that_goes_away_under_an_object(holder, is_older):
    imports, build, use = HOLDERS[holder]
    make, lose = LOSSES["freed pointer"]
    steps = [IMPORTS + imports, f"{make}\nx = {build}\ny = {use}\n{lose}", f"z = {use}"]
    split = 2 if is_older else 1
    run = traced("\n".join(steps[split:]), "\n".join(steps[:split]))
    error, has_finished = run.error, "z" in run.namespace
    del run
    assert (error, has_finished) == (None, True)


@pytest.mark.timeout(30)
@pytest.mark.parametrize(
    "vast",
    ["np.memmap(path, 'f8', 'w+', shape=(2**34,))", "np.broadcast_to(np.zeros(1), (2**34,))"],
)
def test_a_vast_array_is_not_read_for_the_sake_of_one_item(vast, tmp_path):
    source = f"a = {vast}\ntotal = a[:4].sum() + pd.Series(a, copy=False).iloc[0]"
    run = traced(source, "import pandas as pd", {"path": tmp_path / "sparse"}, tensors=True)
    (tmp_path / "sparse").unlink(missing_ok=True)
    assert (run.error, run.namespace["total"]) == (None, 0)
    assert any(borrowed.VAST in note for note in run.notes)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("is_older", [False, True])
def test_a_view_that_reaches_past_its_buffer(is_older, options):
    make = "v = as_strided(np.ones(4), (1 << 20,), (1 << 20,))\n"
    use = "first = v[0]; json.dumps(1); rest = v[1:]"
    run = traced(*((use, IMPORTS + make) if is_older else (make + use, IMPORTS)), **options)
    error, first, said = run.error, run.namespace["first"], f"{run.notes} {run.trace.meta}"
    del run
    assert (error, first) == (None, 1)
    assert "because it reaches outside its buffer" in said


@pytest.mark.parametrize(
    "thing",
    ["a", "np.ma.array(a)", "a.view('f8,f8')[3]", "a.view(np.recarray)", "a.view(np.matrix)"],
)
def test_an_older_object_over_memory_that_is_gone_is_not_saved(thing):
    make, lose = LOSSES["freed pointer"]
    run = traced("n = np.ndim(thing)", f"{IMPORTS}{make}; thing = {thing}; {lose}")
    error, skipped = run.error, dict(run.trace.meta["calls"]["skipped"])
    del run
    assert error is None
    assert skipped == {"an array that could not be read because its memory is gone": 1}


def test_writes_to_borrowed_memory_are_still_noticed():
    run = traced(
        "a = np.frombuffer(m); a.sum(); m.write(b'12345678'); a.sum()",
        "import mmap; m = mmap.mmap(-1, 1 << 17)",
    )
    assert [type(step).__name__ for step in run.log.steps].count("Overwrite") == 1


def test_only_borrowed_memory_is_copied(monkeypatch):
    monkeypatch.delattr(_taps, "copy_memory")
    run = traced(
        "b = a[::2] + as_strided(a, (50,), (16,)); json.dumps(1); c = b + np.nan + frozen",
        IMPORTS + "a = np.ones(100); frozen = np.frombuffer(bytes(400))",
        tensors=True,
        keep_all=True,
    )
    assert run.error is None


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    st.lists(st.sampled_from([1, 2, -1, -3, 37]), min_size=3, max_size=3),
    st.permutations([0, 1, 2]),
)
def test_borrowed_values_equal_those_read_in_place(steps, axes):
    whole = np.frombuffer(mmap.mmap(-1, 70 * 60 * 80 * 4), ">i4").reshape(70, 60, 80)
    whole.flat = np.arange(whole.size)
    array = whole[tuple(slice(None, None, step) for step in steps)].transpose(axes)
    assert b"".join(borrowed.host_bytes(array)) == array.tobytes()
    values, expected = borrowed_values.values_of(array), HostValues(array)
    assert isinstance(values, borrowed_values.BorrowedValues)
    assert [c.tobytes() for c in values.chunks()] == [c.tobytes() for c in expected.chunks()]
    assert values.at(array.size // 3) == expected.at(array.size // 3)
    assert values.statistics()[:2] == expected.statistics()[:2]


def test_a_large_borrowed_array_is_checked_before_it_is_measured(monkeypatch, tmp_path):
    monkeypatch.setattr(borrowed_values, "MAX_HOST_COPY_BYTES", 0)
    values = borrowed_values.values_of(np.memmap(tmp_path / "a", "f8", "w+", shape=(400, 1000)))
    assert values.statistics().zero_count == 400_000
    with (tmp_path / "a").open("r+b") as file:
        file.truncate(3_000_000)
    with pytest.raises(borrowed.Unreadable):
        values.statistics()


@pytest.mark.parametrize(
    "make", ["torch.from_numpy(a)", "torch.frombuffer(a, dtype=torch.float64)"]
)
def test_a_pytorch_tensor_over_memory_that_is_gone(make):
    torch = pytest.importorskip("torch")
    made, lose = LOSSES["freed pointer"]
    run = traced(
        f"t = {make}; total = float(t.sum()); {lose}; u = t[5:]",
        IMPORTS + made,
        {"torch": torch},
        tensors=True,
    )
    error, total, rows = run.error, run.namespace["total"], run.trace.table(TENSORS)
    del run
    assert (error, total) == (None, 100_000)
    assert rows["note"].iloc[-1] == "not measured: it could not be read because its memory is gone"


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("b = a[:10].sum(); cp.cuda.runtime.free(p); v = a[5:]", borrowed.GONE),
        (
            "b = a[:10].sum(); v = as_strided(cp.ones(4), (999,), (1 << 30,))",
            borrowed.OUT_OF_BOUNDS,
        ),
    ],
)
def test_device_memory_that_cupy_does_not_own(cp, computing, source, reason, options):
    before = """
    from cupy.lib.stride_tricks import as_strided
    p = cp.cuda.runtime.malloc(8000)
    a = cp.ndarray(1000, "f8", cp.cuda.MemoryPointer(cp.cuda.UnownedMemory(p, 8000, None), 0))
    a.fill(1)
    """
    run = traced(source, before, {"cp": cp}, **options)
    if reason != borrowed.GONE:
        cp.cuda.runtime.free(run.namespace["p"])
    error, total, notes = run.error, float(run.namespace["b"]), run.notes
    del run
    assert (error, total) == (None, 10)
    assert any(f"v, which could not be read {reason}" in note for note in notes), notes
