"""The checks in C: that they agree with those in Python, and go on where the call log does not."""

import gc
import threading
import tracemalloc
import weakref

import numpy as np
import pandas as pd
import pytest

from gpudebug.capture.tensors import arrays, checker, log
from gpudebug.recording import Recording
from tests.support.findings import alarms, only
from tests.support.random_programs import random_program
from tests.support.traced_calls import checked, traced

ALL_IN_PYTHON = {"keep_every": 10**9}
HEALTHY = """
def relax(u):
    new = np.empty_like(u)
    new[...] = u
    new[1:-1] = (u[:-2] + u[2:]) / 2
    return new
u, counts, rng = np.ones((40, 3)), np.zeros(3, "i4"), np.random.default_rng(0)
for step in range(20):
    u = relax(u) + rng.normal(size=3)
    u *= np.exp(-abs(u))
    u[u > 5] = 0
    u[0, 0] = float(u.max())
    counts += (u > 0).sum(0, dtype="i4")
    np.add(u, special.erf(u), out=u)
    if np.linalg.norm(np.stack([u, u])) < 0:
        break
"""


@pytest.fixture
def seen_by_python(monkeypatch):
    seen, real = [], checker.Checker.before

    def before(self, head, *rest):
        seen.append(self._places[head[0]].op)
        return real(self, head, *rest)

    monkeypatch.setattr(checker.Checker, "before", before)
    return seen


@pytest.mark.parametrize("full_calls", [20_000, 1])
def test_a_healthy_call_does_not_reach_python(seen_by_python, monkeypatch, full_calls):
    monkeypatch.setattr(log, "FULL_CALLS", full_calls)
    rec = checked(HEALTHY, "from scipy import special")
    assert seen_by_python == []
    assert only(rec, "coverage", "No NaN or inf in 5").severity == "note"


def rows_of(rec):
    table = rec.tensors.drop(columns=["time_ns", "filename", "kept"])
    return table[table["note"] != "uninitialised"].reset_index(drop=True)


@pytest.mark.parametrize("seed", [None, *range(6)])
def test_c_and_python_write_the_same_rows(seed):
    before, source = ("from scipy import special", HEALTHY)
    if seed is not None:
        before, source = random_program(seed, 40)
        before, source = f"{before}np.random.seed(0)", source.replace("_rng()", "_rng(0)")
    ours, theirs = checked(source, before), checked(source, before, **ALL_IN_PYTHON)
    pd.testing.assert_frame_equal(rows_of(ours), rows_of(theirs))
    assert alarms(ours) == alarms(theirs)


@pytest.mark.parametrize("size", [4, 100_000])
@pytest.mark.parametrize(
    ("line", "op"),
    [
        ("y = 1 / (x - i)", "truediv"),
        ("y = x - i; y **= -1.0", "ipow"),
        ("y = x - i; np.divide(1, y, out=y)", "divide"),
        ("y = x * 0; y[1] = 1 / (x[1] - i)", "truediv"),
        ("y = (x * 0 + 1e302) * (1e7 if i == 150 else 1)", "mul"),
        ("y = special.gamma(abs(x - i))", "gamma"),
    ],
)
def test_checking_goes_on_past_every_limit(monkeypatch, line, op, size):
    monkeypatch.setattr(log, "FULL_CALLS", 1)
    monkeypatch.setattr(log, "STRETCH_CALLS", 1)
    before = f"from scipy import special; x = np.full({size}, 150.0)"
    source = f"for i in range(140, 151):\n    {line}"
    rec = checked(source, before, max_calls=3, max_saved_bytes=0)
    row = rec.first_nonfinite()
    assert (row.op, alarms(rec)) == (op, [("error", "inf")])
    assert "run 11 of that call" in row.explanation
    assert None not in row.input_values and np.isfinite(rec.tensor(row.name - 1)).all()


def test_memory_does_not_grow_with_the_calls(monkeypatch):
    monkeypatch.setattr(log, "FULL_CALLS", 1)
    monkeypatch.setattr(arrays, "MAX_NUMBERS", 32)
    source = """
    for lap in range(3):
        for i in range(300):
            y = np.where(x == 0, 1, x / x) + np.nanmax(np.sqrt(x - i % 2)[0] * x)
        sizes.append(used()[0])
    """
    tracemalloc.start()
    try:
        sizes = []
        checked(
            source,
            "x = np.arange(3.0)",
            namespace={"sizes": sizes, "used": tracemalloc.get_traced_memory},
            max_calls=1,
        )
    finally:
        tracemalloc.stop()
    assert sizes[2] - sizes[1] < 300 * 100


def test_an_array_that_a_library_changes_is_measured_again():
    rec = checked(
        "a = np.ones(3)\na.max()\nspoil(a)\nb = a + 1",
        "spoil = __import__('operator').methodcaller('fill', np.inf)",
    )
    assert (rec.first_nonfinite().lineno, alarms(rec)) == (3, [("error", "inf")])
    assert rec.tensors.query("op == 'add'")["posinf_count"].tolist() == [3, 3]


def test_untraced_code_may_free_its_argument_early():
    before = """
    import weakref
    exec("def consume(x):\\n    alive = weakref.ref(x)\\n    del x\\n    return alive() is None")
    """
    assert traced("freed = consume(np.ones(3) * 2)", before, tensors=True).namespace["freed"]


def test_an_operation_that_raises_lets_go_of_its_operands():
    source = """
    def attempt():
        a = np.ones(2)
        refs.append(ref(a))
        return a + np.ones(3)
    try:
        attempt()
    except ValueError:
        pass
    gone = refs[0]() is None
    y = np.sqrt(-np.ones(1))
    """
    gc.disable()
    try:
        with np.errstate(all="ignore"):
            run = traced(source, "refs = []", {"ref": weakref.ref}, tensors=True)
    finally:
        gc.enable()
    assert run.namespace["gone"]
    assert "had called" not in only(Recording(run.trace), "nan").message


def test_threads_are_checked_at_once():
    source = """
    def work(k):
        x = np.full(70_000, 2.0)
        for i in range(30):
            x = np.sqrt(x * x - (9 if (k, i) == (2, 20) else 0))
        results[k] = x
    threads = [Thread(target=work, args=(k,)) for k in range(4)]
    for thread in threads: thread.start()
    for thread in threads: thread.join()
    """
    rec = checked(source, "results = {}", namespace={"Thread": threading.Thread})
    assert "It reached `results[2]`" in only(rec, "nan").message
    assert "other threads" in only(rec, "not_checked", "Not checked for NaN").message


LAND = "u = np.ones({size}); u[:2] = np.nan; x = np.arange({size}.0)"
STEADY = """
for i in range(60):
    v = np.where(x == 0, 1, np.sin(x) / x)
    u[1:] += (u * 0 + v)[1:] / 100
    w = np.sqrt(u * 1 - (5 if i == {late} else 0))
    if i == {late}:
        kept = w
"""


@pytest.mark.parametrize("full_calls", [20_000, 1])
@pytest.mark.parametrize("size", [5, 50_000])
def test_nan_that_is_the_same_on_each_turn_does_not_reach_python(
    seen_by_python, monkeypatch, size, full_calls
):
    monkeypatch.setattr(log, "FULL_CALLS", full_calls)
    monkeypatch.setattr(log, "STRETCH_CALLS", 1)
    rec = checked(STEADY.format(late=-1), LAND.format(size=size))
    assert len(seen_by_python) < 200 and alarms(rec) == []
    assert "only passed through, into `w`" in only(rec, "nan", "came in").message
    rec = checked(STEADY.format(late=50), LAND.format(size=size))
    assert (rec.first_nonfinite().step, rec.first_nonfinite().first_index) == (50, (2,))
    assert "It reached `kept`." in only(rec, "nan", "First NaN").message


def test_such_calls_get_the_same_rows():
    source, before = STEADY.format(late=50), LAND.format(size=5)
    ours, theirs = checked(source, before), checked(source, before, **ALL_IN_PYTHON)
    pd.testing.assert_frame_equal(rows_of(ours), rows_of(theirs))
