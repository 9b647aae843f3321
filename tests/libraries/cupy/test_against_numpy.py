"""`--against-numpy`. The stand-in mostly agrees with NumPy, so `faking` makes CuPy differ."""

import sys
import types
import warnings

import numpy as np
import pytest

from gpudebug.libraries.cupy.against import host_call
from gpudebug.recording import Recording
from tests.support.findings import alarms, only
from tests.support.traced_calls import traced

pytestmark = pytest.mark.usefixtures("cp", "computing")

BEFORE = """
import cupy as cp
rng = np.random.default_rng(0)
host = rng.normal(size=2000).astype("f4")
x = cp.asarray(host)
ties = cp.asarray(rng.integers(0, 5, 2000))
square = cp.asarray(rng.normal(size=(6, 6)))
"""


def compared(source, before="", **options):
    run = traced(source, BEFORE + before, against_numpy=True, **options)
    assert run.error is None
    return Recording(run.trace), run.namespace


def divergences(rec):
    return rec.findings.query("kind == 'divergence'")


@pytest.fixture
def faking(cp, monkeypatch):
    """Replaces a function of CuPy's with one that is computed on the host."""

    def replace(path, compute):
        module, _, name = path.rpartition(".")

        def function(*args, **kwargs):
            result = compute(*(a.get() if hasattr(a, "get") else a for a in args), **kwargs)
            if result is None:
                return None
            many = isinstance(result, tuple)
            return tuple(map(cp.asarray, result)) if many else cp.asarray(result)

        code = function.__code__.replace(co_filename=cp.__file__)
        fake = types.FunctionType(code, globals(), name, None, function.__closure__)
        fake.__module__, fake.__qualname__ = module, name
        monkeypatch.setattr(sys.modules[module], name, fake, raising=False)

    return replace


HEALTHY = """
y = cp.exp(x); total = x.sum(); np.sum(x); abs(x)
y += x; cp.add(x, y, out=y); y[1:] = y[:-1]; y[3] = 2; y[ties[:1]] = 1
cp.add.at(y, ties, x)
for row in y.reshape(2, -1): row *= x[:1000]
cp.multiply(x, x, out=cp.empty_like(x))
y.sort()
cp.fft.fft(x); square @ square; cp.r_[x, y]
stream = cp.cuda.Stream(); stream.synchronize(); float(total); y.get()
"""


def test_healthy_code_is_unchanged_and_gets_no_alarm():
    state = np.random.get_state()[1].copy()
    with warnings.catch_warnings(action="error"):
        rec, names = compared(HEALTHY)
    assert not alarms(rec)
    only(rec, "coverage", "17 CuPy calls against NumPy")
    assert "no counterpart" not in rec.report()
    assert (np.random.get_state()[1] == state).all()
    plain = traced(HEALTHY, BEFORE).namespace
    np.testing.assert_allclose(names["y"].get(), plain["y"].get(), rtol=1e-4)


def test_the_first_call_that_differs_is_named_with_its_worst_element():
    rec, _ = compared(
        "steps = cp.asarray([0.25, 1.0, 0.05])\n"
        "bins = steps // 0.1\n"
        "bins + 1\n"
        "for _ in range(3): steps %= 0.1"
    )
    first, second = divergences(rec).itertuples()
    assert (first.severity, first.lineno, second.lineno) == ("error", 2, 4)
    assert "`steps // 0.1` at" in first.message and "is the first call" in first.message
    assert "1 of 3 elements differs by more than rounding" in first.message
    assert "`bins[1]` is 10.0 on the GPU and 9.0 in NumPy, where `steps` holds 1.0" in first.message
    assert "also differs" in second.message
    assert rec.calls.loc[first.call_id, "op"] == "floordiv"


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("x[ties + 5000]", "NumPy raises IndexError: index 500"),
        ("x[[1, 2000]] = 1", "NumPy raises IndexError: index 2000"),
        ("ties ** (ties - 9)", "NumPy raises ValueError: Integers to negative"),
    ],
)
def test_differences_that_cupy_documents(source, said):
    assert only(compared(source)[0], "divergence", said).severity == "error"


def test_a_cast_that_saturates_as_a_gpus_does(faking):
    pytest.importorskip("numpy", "2", reason="older ones have no function `astype`")
    faking("cupy.astype", lambda a, dtype: a.clip(0, 255).astype(dtype))
    rec, _ = compared("pixels = cp.astype(light, 'u1')", "light = cp.asarray([7.5, 260.0])")
    found = only(rec, "divergence", "A float that uint8 cannot hold")
    assert "`pixels[1]` is 255 on the GPU and 4 in NumPy, where `light` holds 260" in found.message


def test_rounding_is_a_note_even_where_it_takes_all_the_digits(faking):
    faking("cupy.nansum", lambda a: np.cumsum(a)[-1])
    rec, _ = compared("cp.nansum(x)\ntotal = cp.nansum(centred)", "centred = x - x.mean()")
    assert not alarms(rec)
    assert "In float64, NumPy gives" in only(rec, "divergence", "`total` is").message
    only(rec, "coverage", "2 of which differed by rounding")


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_an_ill_conditioned_problem_differs_only_by_rounding(faking, dtype):
    size = 5 if dtype == "f4" else 10
    faking("cupy.linalg.inv", lambda a: np.linalg.inv(a[::-1] * 3)[:, ::-1] * 3)
    hilbert = f"h = cp.asarray(1 / (np.arange({size}) + np.arange({size})[:, None] + 1), {dtype!r})"
    assert (
        only(compared("cp.linalg.inv(h)", hilbert)[0], "divergence", "only by").severity == "note"
    )


@pytest.mark.parametrize(
    ("name", "compute", "said"),
    [
        ("nansum", lambda a: a[1:].sum(), "In float64, NumPy gives"),
        ("tanh", lambda a: np.tanh(a) * np.float32(1.001), "by more than rounding"),
        ("tanh", lambda a: np.where(a > 3, np.nan, np.tanh(a)), "is nan on the GPU"),
        ("diff", lambda a: a, "float32 of shape (2000,), and NumPy float32 of shape (1999,)"),
        ("argsort", lambda a: np.argsort(-a), "2,000 of 2,000 elements differ"),
        ("nanargmax", lambda a: np.nanargmax(a) + 1, "on the GPU and"),
    ],
)
def test_a_wrong_result_is_an_error(faking, name, compute, said):
    faking(f"cupy.{name}", compute)
    assert only(compared(f"cp.{name}(x)")[0], "divergence", said).severity == "error"


def test_what_a_call_leaves_in_its_operands_is_compared(faking):
    faking("cupy.fill_diagonal", lambda a, value: None)
    rec, _ = compared("cp.fill_diagonal(square, 100)")
    assert "`square[" in only(rec, "divergence").message


def flipped_svd(a):
    left, values, right = np.linalg.svd(a)
    return -left, values, -right


@pytest.mark.parametrize(
    ("source", "compute"),
    [
        ("argsort(ties)", lambda a: a.size - 1 - np.argsort(a[::-1], kind="stable")),
        ("partition(x, 7)", lambda a, _: np.sort(a)),
        ("argpartition(ties, 7)", lambda a, _: np.argsort(a, kind="stable")),
        ("linalg.eigh(square)", lambda a: (np.linalg.eigh(a)[0], -np.linalg.eigh(a)[1])),
        ("linalg.eig(square)", lambda a: tuple(x[..., ::-1] for x in np.linalg.eig(a))),
        ("linalg.svd(square)", flipped_svd),
        ("linalg.qr(square)", lambda a: tuple(-x for x in np.linalg.qr(a))),
    ],
)
def test_another_right_answer_is_a_note(faking, source, compute):
    faking(f"cupy.{source.partition('(')[0]}", compute)
    rec, _ = compared(f"cp.{source}")
    assert only(rec, "divergence", "both are right").severity == "note"


def test_vectors_that_are_not_eigenvectors_are_an_error(faking):
    faking("cupy.linalg.eigh", lambda a: (np.linalg.eigh(a)[0], np.linalg.eigh(a)[1].T))
    assert alarms(compared("cp.linalg.eigh(square)")[0]) == [("error", "divergence")]


def test_another_dtype_is_a_note(faking):
    faking("cupy.tanh", lambda a: np.tanh(a.astype("f8")))
    found = only(compared("cp.tanh(x)")[0], "divergence", "float64 where NumPy gives float32")
    assert found.severity == "note"


def test_what_has_no_counterpart_is_counted_and_nothing_runs_twice(tmp_path):
    rec, names = compared(
        "cp.random.rand(3); cp.random.default_rng(0).random(3); cp.empty(3)\n"
        "for _ in range(2): twice(x)\n"
        "cp.apply_along_axis(lambda row: seen.append(1) or row, 1, square)\n"
        "cp.linspace(0, 1, 3)\n"
        f"cp.save({str(tmp_path / 'x.npy')!r}, x)",
        "seen = []; twice = cp.ElementwiseKernel('T x', 'T y', 'y = 2 * x', 'twice')",
    )
    assert len(names["seen"]) == 6 and not alarms(rec)
    gaps = only(rec, "not_checked", "2 calls that drew random numbers (rand, random)").message
    assert "3 calls with no counterpart in NumPy or SciPy (twice, apply_along_axis)" in gaps


def test_an_option_that_numpy_lacks_is_no_difference(faking):
    faking("cupy.sort", lambda a, kind: np.sort(a))
    rec, _ = compared("cp.sort(x, kind='radix')")
    assert not alarms(rec)
    only(rec, "not_checked", "1 call whose arguments NumPy or SciPy does not take (sort)")


def test_large_arrays_are_sampled_or_counted(monkeypatch):
    monkeypatch.setattr(host_call, "MOST_BYTES", 4000)
    monkeypatch.setattr(host_call, "SAMPLED_ELEMENTS", 100)
    rec, _ = compared(
        "bins = steps // 0.1\nx.sum()\nx[5] = 1\nx[:10].sum()",
        "steps = cp.asarray(np.where(np.arange(2000) < 1500, 0.25, 1.0))",
    )
    assert "`bins[1519]` is 10.0" in only(rec, "divergence", "of 65 sampled elements").message
    only(rec, "not_checked", "(sum); all but a sample of the elements of 1 large elementwise call")
    only(rec, "coverage", "3 CuPy calls against")


def test_an_ignored_difference_is_not_the_first():
    rec, _ = compared("a = cp.asarray([1.0])\nb = a // 0.1\nc = a // 0.1", ignore=[2])
    assert only(rec, "divergence", "Ignored").severity == "note"
    assert only(rec, "divergence", "`c[0]`").message.count("is the first call") == 1


def test_its_own_work_takes_no_memory_and_counts_as_no_copy():
    source = "column = tall[:, 0] + tall[:, 1]"
    before = "tall = cp.asarray(np.ones((600, 600)))"
    rec, _ = compared(source, before)
    plain = Recording(traced(source, BEFORE + before, check=True).trace)
    only(rec, "coverage", "1 CuPy call against")
    assert len(rec.events) == len(plain.events) and rec.transfers.empty


def test_without_the_flag_nothing_is_compared():
    rec = Recording(traced("cp.asarray([1.0]) // 0.1", BEFORE, check=True).trace)
    assert divergences(rec).empty


def test_the_magic(cupy_kernel):
    shown = cupy_kernel.ok("%%check_gpu --against-numpy -o rec\nbins = cp.asarray([1.0]) // 0.1")
    assert "is the first call whose result differs" in shown.text
    assert cupy_kernel.eval("rec.findings['kind'][0]") == "divergence"


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("cp.asarray([-1.0], 'f4').astype('u4')", "is 0 on the GPU"),
        ("cp.asarray([1e-40], 'f4') * 1e30", "for zero"),
        ("a = cp.zeros(2); a[cp.arange(10**6) % 2] = cp.arange(10**6)", "index is repeated"),
    ],
)
def test_what_only_a_gpu_does(source, said):
    assert only(compared(source)[0], "divergence", said).severity == "error"


@pytest.mark.gpu
def test_the_closed_libraries_raise_no_alarm():
    rec, _ = compared(
        "from cupyx.scipy import sparse\n"
        "for a in square, square.astype('f4'):\n"
        "    cp.linalg.eigh(a + a.T); cp.linalg.svd(a); cp.linalg.qr(a); cp.linalg.inv(a)\n"
        "    s = sparse.csr_matrix(a); s @ a; s @ s; s.sum(axis=0)\n"
        "big = cp.asarray(rng.normal(size=(1000, 1000)), 'f4')\n"
        "big @ big; big.sum(); big.cumsum(); cp.fft.fft2(big); big.std(axis=0)"
    )
    assert not alarms(rec)
