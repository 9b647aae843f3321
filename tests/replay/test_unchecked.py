"""A verdict of "same results" means that every value was computed again and compared."""

import numpy as np
import pytest

from gpudebug.store.calls import read_calls
from tests.support import sameness
from tests.support.traced_calls import traced

BEFORE = """
import ctypes, functools, itertools, random
import scipy.sparse
def untraced(code, **names):
    exec(code, {"np": np, **names})
"""

# How to make `x`, a traced change of one number in it, and an untraced change.
HOLDERS = {
    "mask": ("np.ma.masked_less(np.arange(99.0), 2)", "x[77] = np.ma.masked", "x.mask[70] = True"),
    "objects": ("np.array([1, 'a', None] * 33, object)", "x[77] = 5", "random.shuffle(x)"),
    "strings": ("np.array(list('abc') * 33, 'T')", "x[77] = 'z'", "random.shuffle(x)"),
    "long doubles": ("np.ones(99, np.longdouble)", "x[77] = 5", "x[70] = 2"),
    "sparse": ("scipy.sparse.csr_array(np.eye(99))", "x[77, 77] = 5", "x.data[70] = 2"),
    "polynomial": ("np.polynomial.Polynomial(np.ones(99))", "x.coef[77] = 5", "x.coef[70] = 2"),
}
if not hasattr(np.dtypes, "StringDType"):
    del HOLDERS["strings"]


def same_as_original(done, *names):
    return not sameness.mismatches(done.run.namespace, done.variables(), names)


@pytest.mark.parametrize("kind", HOLDERS)
def test_a_difference_inside_is_found(export, kind):
    make, change, _ = HOLDERS[kind]
    trace = traced(f"x = {make}\n{change}", BEFORE).trace
    assert export(trace).verdict.status == "same results"
    call = read_calls(trace).calls[-1]
    call.args = (call.args[0], (7, 7) if kind == "sparse" else 7, call.args[2])
    verdict = export(trace).verdict
    assert verdict.status == "differs" and "x has other contents" in verdict.text


@pytest.mark.parametrize("kind", HOLDERS)
def test_an_untraced_write_inside_is_saved_and_named(replay, kind):
    make, _, change = HOLDERS[kind]
    change = f"untraced({change!r}, x=x)" if "=" in change else change
    done = replay(f"x = {make}\n{change}\ny = x.copy()", BEFORE, expect=None)
    is_partly_computed = kind in ("sparse", "polynomial")  # only one of its arrays is a snapshot
    assert done.verdict.reproduced, done.written
    assert done.verdict.unchecked == (() if is_partly_computed else ("x",))
    assert same_as_original(done, "x", "y")
    assert "Left out: written by untraced code, in " in done.written.summary


@pytest.mark.parametrize(
    "call",
    [
        "list(map(np.ndarray.sort, [a]))",
        "[*map(np.negative, [a], [a])]",
        "for _ in map(rng.shuffle, [a]): pass",
        "list(itertools.starmap(np.copyto, [(a, 1)]))",
        "any(filter(a.fill, [3]))",
        "sorted([a], key=np.ndarray.sort)",
        "functools.reduce(np.ndarray.__iadd__, [a, a])",
        "functools.partial(np.put, a, 7)(1)",
        "list(map(rng.random, [2, 3]))",
        "steps = map(np.ndarray.sort, [a])\na *= -1\nnext(steps)",
    ],
)
def test_calls_that_python_makes_for_the_cell(replay, call):
    source = f"rng = np.random.default_rng(1)\na = rng.random(99)\n{call}\nb = a + rng.random()"
    done = replay(source, BEFORE, expect=None)
    assert done.verdict.reproduced and same_as_original(done, "a", "b"), done.written
    assert "(line " in done.written.summary.partition("Left out: ")[2].partition("\n")[0]


def test_a_snapshot_is_not_compared_with_itself(replay):
    source = "a = np.ones((2, 3))\nout = np.apply_along_axis(lambda x: x * 2, 0, a)\nrow = out[0]"
    done = replay(source, expect="same in part")
    assert done.verdict.unchecked == ("out", "row")
    named = "out, as it is a snapshot, a callback, in numpy.apply_along_axis (line 2)"
    assert (
        "Verified in part. No difference in what was compared: 1 final array"
        in done.written.summary
    )
    assert named in done.verdict.text
    assert "# out is not checked" in done.code and 'compare("out"' not in done.code


def test_arrays_that_no_variable_of_the_replay_has_are_named(replay):
    source = "a = np.ones(3)\nqueue = collections.deque([a * 2])"
    done = replay(source, "import collections", expect="same in part")
    assert done.verdict.unchecked == ("queue",)


def test_a_log_that_stopped_early_vouches_for_no_final_value(replay):
    done = replay("a = np.ones(3)\na += 1\na += 1", capture={"max_calls": 2}, expect="same in part")
    assert "the final values, as tracing stopped early" in done.verdict.text


def test_an_older_array_that_was_changed_through_a_view_that_is_gone(replay):
    done = replay("view += 1\ndel view", "whole = np.zeros(9)\nview = whole[2:]")
    assert same_as_original(done, "whole") and 'compare("whole"' in done.code


def test_an_older_object_that_only_untraced_code_was_given(replay):
    source = "untraced('x.coef[0] = 5', x=curve)\nnp.ones(2)"
    done = replay(source, f"{BEFORE}curve = np.polynomial.Polynomial([1.0])", expect="same in part")
    assert done.verdict.unchecked == ("curve",)


def test_a_list_inside_an_array_of_objects(replay):
    source = "a = np.array([1, [2, 3]], object)\nb = a.copy()\nb[1][0] = 9\nc = a.copy()"
    assert same_as_original(replay(source, expect="same in part"), "a", "b", "c")


OLDER = """
import collections, pickle
import pyarrow as pa
import scipy.integrate
a = np.array([3.0, 1, 2])
queue, by_pair, listed = collections.deque(), {}, [a.copy()]
class Net:
    def __init__(self):
        self.layers = [{"weights": [np.ones(3)]}]
class Tensor:
    def __array__(self):
        return a
Tensor.__module__ = "statistics"  # a library that is not traced
net, column = Net(), pa.array([1.0])
"""


@pytest.mark.parametrize(
    ("source", "unchecked"),
    [
        ("queue.append(a * 2)", "queue"),
        ("by_pair[1, 2] = a * 2", "by_pair"),
        ("net.layers[0]['weights'][0] += a", "net"),
        ("list(map(np.ndarray.sort, listed))", "listed[0]"),
        ("total = sum(x * 2 for x in a)", "total"),
        ("tensor = Tensor()", "tensor"),
        ("new = pickle.loads(pickle.dumps(column))\nnew.to_numpy()", "new"),
        ("area = scipy.integrate.quad(lambda x: x, 0, 1)[0]", "scipy.integrate.quad"),
        ("import statistics\nmean = statistics.fmean(a)", "statistics.fmean"),
        ("net.layers[0]['weights'][0] * column.to_numpy()\nt = float(a.sum())", None),
    ],
)
def test_a_result_that_the_replay_does_not_compute_is_named(replay, source, unchecked):
    verdict = replay(f"b = a + 1\n{source}", OLDER, expect=None).verdict
    if unchecked and "." in unchecked:
        unchecked = f"the result of {unchecked} (line {source.count(chr(10)) + 2})"
    assert verdict.unchecked == ((unchecked,) if unchecked else ())
    assert verdict.status == ("same in part" if unchecked else "same results")


def test_a_verdict_says_that_it_relies_on_a_snapshot(replay):
    done = replay("out = np.apply_along_axis(lambda x: x * 2, 0, np.ones((2, 3))) + 1")
    assert done.verdict.text.endswith("It relies on 1 snapshot.")
