"""Uses of what `empty` returned."""

from unittest import mock

import pytest

from tests.support.cuda_on_host import on_real_device
from tests.support.findings import alarms, kinds, only
from tests.support.guarded import found, guarded

pytestmark = pytest.mark.usefixtures("cp", "computing")
KIND = "uninitialised"
HALF = "e = cp.empty(8, 'f4'); e[:4] = 1; "
SETUP = "x = cp.asarray(np.arange(8, dtype='f4')); filled = cp.asarray(np.arange(8) < 4)"


def test_the_call_and_the_empty_are_named():
    rec, _ = guarded(
        "out = cp.empty(8, 'f4')\nones((1,), (6,), (out, int32(8)))\ntotal = out.sum()\nout + 1"
    )
    assert alarms(rec) == [("error", KIND)]
    finding = only(rec, KIND, "`out.sum()` depends on uninitialised memory of `out`")
    assert "Never written: 2 of its 8 elements; the first is at [6]" in finding.message
    assert "comes from `cp.empty(8, 'f4')` at" in finding.message
    assert finding.message.endswith("line 1.")
    assert rec.calls.loc[finding.call_id, "lineno"] == finding.lineno == 3


def lines(cases, **options):
    rec, _ = guarded("\n".join(cases), SETUP, **options)
    with mock.patch("gpudebug.analysis.checks.MAX_OF_A_KIND", len(cases)):
        findings = found(rec, KIND)
    return [findings.get(lineno + 1) for lineno in range(len(cases))]


def test_results_that_depend_on_it():
    cases = {
        HALF + "e.argmax()": "`e.argmax()` depends",
        HALF + "e > 5": "`e > 5` depends",
        HALF + "e += 1; e.sum()": "They came through `e += 1`",
        HALF + "print((e * 2 + x).get())": "They came through `e * 2`",
        HALF + "kept = e * 2 + 1": "`e * 2` takes in",
        "flags = cp.empty(8, bool); flags[:4] = False; flags.any()": "4 of its 8",
        HALF + "float(e[5])": "of `e[5]`",
        HALF + "c = e.copy(); c.sum()": "was copied from `cp.empty(8, 'f4')`",
        HALF + "z = cp.zeros(8, 'f4'); z[:] = e; z.sum()": "of `z`",
        "int(cp.empty(8, 'i4')[5])": "depends",
        HALF + "bool(e[6])": "depends",
        HALF + "import operator; operator.setitem(e, 4, 1); e.sum()": "3 of its 8",
        "cp.empty_like(x).sum()": "8 of its 8",
        "cp.ndarray(8, 'i4').sum()": "8 of its 8",
        "cp.empty(8, 'u1').sum()": "8 of its 8",
    }
    for (case, text), finding in zip(cases.items(), lines(cases), strict=True):
        assert finding, case
        assert (finding.severity, text in finding.message) == ("error", True), finding.message


def test_leaving_the_device_is_a_warning(tmp_path):
    cases = ["e.get()", "print(e)", "f'{e}'", "x[:] = e", f"cp.save('{tmp_path}/e', e)"]
    assert [each and each.severity for each in lines([HALF + c for c in cases])] == ["warning"] * 5


def test_kernels_that_read_it():
    cases = {
        "e = cp.empty(8, 'f4'); add((1,), (8,), (e,))": "before it wrote them",
        "n = cp.empty(4, 'i4'); count((1,), (8,), (n,))": "The kernel `count` reads",
        HALF + "twice((1,), (8,), (e, x))": "`twice`",
        HALF + "o = cp.empty(8, 'f4'); twice((1,), (8,), (e, o))": "of `e`",
        HALF + "o = cp.empty(8, 'f4'); copy((1,), (8,), (e, o)); o.sum()": "`o.sum()`",
        # The NaN that a GPU's arithmetic gives.
        "e = cp.empty(8, 'f4'); bits((1,), (8,), (e, np.uint32(2**31 - 1)))": "probably reads",
    }
    for (case, text), finding in zip(cases.items(), lines(cases), strict=True):
        if not (on_real_device() and "twice" in case):  # there, a NaN does not show its source
            assert finding, case
            assert text in finding.message


def test_healthy_code_is_quiet_and_gets_its_results():
    rec, names = guarded(
        f"{HALF}a = float(e[:4].sum()); e.shape; e.reshape(2, 4).T; len(e); cp.zeros_like(e)\n"
        "b = float(cp.where(filled, e, x).sum())\n"
        "c = e[filled].get()\n"
        "grown = cp.empty(16, 'f4'); grown[:8] = e; d = float(grown[:4].sum()); grown[:2] += 1\n"
        "n = cp.empty(8, 'f4'); n[:4] = np.nan; n[4:] = -1; n.sum(); n.get()\n"
        "i = cp.empty(8, 'i4'); i[:4] = -1; i[4:] = 0; i.sum()\n"
        "u = cp.empty(8, 'u1'); u[:4] = 0xA5; u[4:] = 0xA5; u.sum()\n"
        "o = cp.empty(8, 'f4'); cp.add(x, x, out=o); o.sum()\n"
        "o = cp.empty(8, 'f4'); twice((1,), (4,), (e, o)); o[:4].sum()\n"
        "o = cp.empty(8, 'f4'); twice((1,), (8,), (n, o)); o.sum()\n"
        "o = cp.empty(8, 'f4'); o.set(np.ones(8, 'f4')); cp.ndarray(8, 'f4', o.data); f = o.get()\n"
        "w = cp.empty(8, 'f4'); w.view('u1').fill(0); w.sum(); cp.empty(0); repr(e[:4])",
        SETUP,
    )
    assert KIND not in kinds(rec)
    assert not alarms(rec)
    assert (names["a"], names["b"], names["d"]) == (4, 26, 4)
    assert (names["c"].tolist(), names["f"].tolist()) == ([1] * 4, [1] * 8)
    only(rec, "coverage", "from `empty`")


def test_a_result_of_which_only_slices_are_used_is_a_note():
    findings = lines([HALF + "e.get()[:4]", HALF + "h = e + 1; h[:4].sum()"])
    findings += lines([HALF + "h = e * e; h[filled].sum()", HALF + "add((1,), (8,), (e,)); del e"])
    assert [each.severity for each in findings] == ["note"] * 4


def test_an_array_stays_watched_in_the_next_checked_cell():
    _, names = guarded("e = cp.empty(8, 'f4')")
    rec, _ = guarded("e.sum()", namespace={"e": names["e"]})
    assert only(rec, KIND, "comes from `cp.empty(8, 'f4')`").severity == "error"


def test_a_long_loop_over_a_partly_written_array_is_sampled(host_cuda):
    before = host_cuda.launches
    rec, _ = guarded(f"{HALF}\nfor _ in range(200): e[:4] + 1")
    assert host_cuda.launches - before < 260
    assert not alarms(rec)
    only(rec, "not_checked", "partly written")


@pytest.mark.examples
@pytest.mark.parametrize("dtype", ["f2", "f8", "c8", "i8", "?"])
def test_other_dtypes(dtype):
    start = f"e = cp.empty((2, 4), '{dtype}'); e[0] = 1"
    rec, _ = guarded(f"{start}\ne[0].get()\ne.get()")
    assert only(rec, KIND, "4 of its 8 elements; the first is at [1, 0]").lineno == 3


@pytest.mark.gpu
def test_the_fill_does_not_race_with_another_stream():
    rec, names = guarded(
        "stream = cp.cuda.Stream(non_blocking=True); e = cp.empty(1 << 26, 'f4')\n"
        "with stream: e[::-1] = 1; total = float(e.min())"
    )
    assert names["total"] == 1
    assert not alarms(rec)
