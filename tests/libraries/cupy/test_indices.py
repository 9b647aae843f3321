"""CuPy's indices, on kernels that compute. NumPy says which programs are wrong."""

import json
import sys
from collections import Counter

import numpy as np
import pytest

from gpudebug.analysis.checks import found_rows
from gpudebug.cli import main
from gpudebug.libraries.cupy import index_kernels
from gpudebug.recording import Recording
from tests.support.findings import alarms, kinds, only
from tests.support.subprocesses import run_cli
from tests.support.traced_calls import traced

ARRAYS = """
import operator
from functools import partial
a = xp.asarray(np.arange(5.0)); m = xp.asarray(np.arange(15.0).reshape(3, 5))
good, bad, twice = (xp.asarray(each) for each in ([0, -3, 1], [1, 7, -9], [2, 1, 2]))
v = xp.asarray([10.0, 20.0, 30.0]); mask = xp.asarray([True, False, True])
column = bad.reshape(3, 1)
"""
ON_CUPY = f"import cupy as xp, cupyx{ARRAYS}"


@pytest.fixture(autouse=True)
def _on_cupy(cp, computing, monkeypatch):
    monkeypatch.setattr(index_kernels, "MAX_DELAY_S", float("inf"))


def checked(source, **options):
    run = traced(source, ON_CUPY, api=False, check=True, **options)
    assert run.error is None
    return Recording(run.trace)


def by_line(rec):
    return {row["lineno"]: row for row in found_rows(rec._trace).to_dict("records")}


def numpy_refuses(line):
    try:
        exec(f"{ARRAYS}{line}", {"np": np, "xp": np})
    except IndexError:
        return True
    return False


# Each with the index, where it is, and the size that it misses.
WRONG = {
    "a[bad]": "7 at `bad[1]` is out of range at {}: axis 0 of `a` has size 5",
    "a[bad] = 0": "7 at `bad[1]`",
    "a[bad] += 1": "7 at `bad[1]`",
    "a[[0, 5, 1]]": "5 at [1] of `[0, 5, 1]`",
    "a[np.array([0, 1, -6])]": "-6 at [2] of `np.array([0, 1, -6])`",
    "a[bad[1]]": "7 at `bad[1]`",
    "m[:, bad]": "axis 1 of `m` has size 5",
    "m[..., None, bad]": "axis 1 of `m` has size 5",
    "m[bad, 0]": "axis 0 of `m` has size 3",
    "m[good, bad]": "7 at `bad[1]` is out of range at {}: axis 1",
    "m[mask, [0, 5]]": "5 at [1] of `[0, 5]` is out of range at {}: axis 1",
    "key = good, bad; m[key]": "`bad[1]`",
    "operator.getitem(a, bad)": "`bad[1]`",
    "operator.setitem(a, bad, v)": "`bad[1]`",
    "a.__getitem__(bad)": "7 at `bad[1]` is out of range at {}: axis 0 of `a` has size 5",
    "a.__setitem__([0, 5, 1], 0)": "5 at [1] of `[0, 5, 1]`",
    "partial(xp.take, a)(bad)": "7 at `bad[1]` is out of range at {}: `a` has size 5",
    "partial(m.take, bad, axis=None)(axis=1)": "axis 1 of `m`",
    "partial(a.__getitem__, bad)()": "`bad[1]`",
    "partial(operator.getitem, a)(bad)": "`bad[1]`",
    "a.take(bad)": "{}: `a` has size 5",
    "a.take(5)": "Index 5 is out of range",
    "xp.take(m, indices=bad, axis=-1)": "axis 1 of `m`",
    "np.take(a, bad)": "`bad[1]`",
    "xp.take_along_axis(m, column, 1)": "7 at `column[1, 0]`",
    "xp.put(a, bad, v)": "`bad[1]`",
    "a.put(bad, v)": "`bad[1]`",
    "xp.put_along_axis(m, column, 0, axis=1)": "`column[1, 0]`",
    "xp.add.at(a, bad, v)": "`bad[1]`",
    "xp.delete(a, bad)": "`bad[1]`",
    "xp.add.reduceat(a, good)": "-3 at `good[1]`",
    "v.compress(xp.asarray([True, False, False, True]))": "Index 3 at",
}
RIGHT = [
    *("a[good]", "a[[-5, 4, 0]]", "a[[]]", "m[:, good]", "m[good, good]", "m[mask, [0, 4]]"),
    *("m.take(bad)", "a.take(-5)", "a[good] = v", "a[twice] = 1", "a[twice] += 1"),
    *("a[twice] = twice", "a[twice] = v * np.nan", "a[good] = a[2:]", "a[good] = v[None]"),
    *("a[good] = [1, 2, 3]", "m[:, good] = v", "xp.add.at(a, twice, v)", "a.put(good, v[:2])"),
    *("xp.put(a, good + 5, v, mode='wrap')", "a.put(bad, v, 'clip')", "np.arange(9)[[8]]"),
    *("xp.delete(a, 4)", "v.compress(xp.asarray([True, False, False, False]))"),
    *("a.__getitem__(good)", "a.__add__(a)", "partial(xp.take, m, axis=1)(bad, axis=None)"),
    "def take(a, indices): pass\npartial(take, a)(bad)",
]


def test_what_numpy_refuses_is_found():
    is_in_cupy = hasattr(sys.modules["cupy"], "put_along_axis")  # since CuPy 14
    wrong = {line: x for line, x in WRONG.items() if is_in_cupy or "put_along_axis" not in line}
    assert all(map(numpy_refuses, wrong))
    rows = by_line(checked("\n".join(wrong)))
    for lineno, (line, saying) in enumerate(wrong.items(), 1):
        row = rows[lineno]
        assert saying.format(f"{row['filename']} line {lineno}") in row["headline"], line
        assert (row["severity"], row["times"]) == ("error", 1), line


def test_what_numpy_accepts_is_quiet_and_unchanged():
    assert not any(map(numpy_refuses, RIGHT))
    source, plain = "\n".join(RIGHT), {"np": np}
    exec(ON_CUPY + source, plain)
    run = traced(source, ON_CUPY, api=False, check=True)
    assert run.error is None
    rec = Recording(run.trace)
    assert "index" not in kinds(rec), by_line(rec)
    only(rec, "coverage", "Nothing was found")
    for name in "am":
        np.testing.assert_array_equal(run.namespace[name].get(), plain[name].get())


@pytest.mark.filterwarnings("ignore:.*scatter_add")
def test_the_finding_says_what_happened():
    rec = checked("b = a[bad]\ncupyx.scatter_add(a, bad, v)")
    read, written = only(rec, "index", "b = a[bad]"), only(rec, "index", "scatter_add")
    assert "CuPy wrapped it around, and used index 2." in read.message
    assert "2 of 3 indices are out of range." in read.message
    assert "wrote to index 2" in written.message
    assert rec.calls.loc[read.call_id, "lineno"] == 1
    assert json.loads(by_line(rec)[1]["evidence"]) == {"index": 7, "at": [1], "axis": 0, "size": 5}


@pytest.mark.parametrize(("index", "dtype"), [(-(2**63), "int64"), (2**64 - 1, "uint64")])
def test_an_index_comes_back_whole(index, dtype):
    rec = checked(f"i = xp.asarray(np.array([0, {index}, 9], '{dtype}')); a[i]")
    only(rec, "index", f"Index {index} at `i[1]`")


def test_repeats_with_different_values_are_a_note():
    lines = {
        "a[twice] = v": "index 2 at `twice[",
        "a.__setitem__(twice, v)": "index 2 at `twice[",
        "a[twice] += v": "index 2 at `twice[",
        "a[[4, 0, -1]] = v": "of `[4, 0, -1]` is repeated",
        "m[:, twice] = v": "index 2 at `twice[",
        "m[twice] = v[:, None]": "index 2 at `twice[",
        "m[twice, twice] = v": "the element chosen by `twice[",
        "a.put(twice, v, mode='wrap')": "index 2 at `twice[",
    }
    rec = checked("\n".join(lines))
    assert not alarms(rec)
    for lineno, saying in enumerate(lines.values(), 1):
        headline = by_line(rec)[lineno]["headline"]
        assert saying in headline
        assert "[1]" not in headline


LOOP = """
for step in range({steps}):
    i = bad if step in (30, 35) else good
    b = a[i]
"""


def test_a_late_one_is_found_across_batches(monkeypatch):
    monkeypatch.setattr(index_kernels, "BATCH", 8)
    rec = checked(LOOP.format(steps=37))
    found = only(rec, "index", "Index 7 at `i[1]`")
    assert "It happened 2 times" in found.message
    assert list(rec.calls.query("lineno == 3").index).index(found.call_id) == 30
    assert by_line(rec)[3]["time_ns"] < rec.calls.query("lineno == 3")["time_ns"].iloc[31]


def test_only_indices_cost_a_launch_and_waits_are_shared(host_cuda):
    def cost(source):
        host_cuda.calls.clear()
        checked(source)
        made = Counter(name for name, _ in host_cuda.calls)
        return np.array([made["launchKernel"], made["deviceSynchronize"]])

    quiet = "for _ in range({}): a[1:]; a[[0, 1, 2]]"
    assert list(cost(quiet.format(20)) - cost(quiet.format(10))) == [10, 0]
    assert list(cost(LOOP.format(steps=20)) - cost(LOOP.format(steps=10))) == [20, 0]


def test_a_graph_is_left_alone(host_cuda):
    rec = checked(
        "with xp.cuda.Stream() as stream:\n"
        "    stream.begin_capture(); b = a[bad]; graph = stream.end_capture()"
    )
    assert host_cuda.captured.count("launchKernel") == 1
    only(rec, "not_checked", "calls captured in a CUDA graph")


def test_cupys_own_errors_are_its_own():
    lines = ["a[bad, bad]", "a[v]", "a.take(bad, 3)", "a.put(bad, v, mode='raise')", "a[:0][good]"]
    rec = checked("\n".join(f"try: {line}\nexcept IndexError: pass\nelse: 1 / 0" for line in lines))
    assert not alarms(rec)


def test_ignore_takes_the_indices_by_name():
    assert not alarms(checked("a[bad]", ignore=["bad"]))


def test_cupys_own_lines_may_count_on_wrapping():
    rec = checked("xp.take(a, bad)", into=["cupy._indexing"])
    assert not alarms(rec)
    only(rec, "index", "This is CuPy's own code")


def test_a_script_fails_in_ci_and_its_file_says_why(tmp_path, capsys):
    (tmp_path / "job.py").write_text(f"import numpy as np\n{ON_CUPY}for i in (good, bad): a[i]")
    ran = run_cli(
        "run", "--check", "--fail-on", "error", "-o", "a.gpudebug", "job.py", cwd=tmp_path
    )
    said = "failed by --fail-on error: error (index): Index 7 at `i[1]` is out of range at job.py"
    assert (ran.returncode, said in ran.stderr) == (3, True), ran.stderr
    assert main(["report", str(tmp_path / "a.gpudebug"), "--fail-on", "error"]) == 3
    assert said in capsys.readouterr().err


def test_a_sparse_matrix_wraps_too(host_cuda, monkeypatch):
    monkeypatch.setattr("cupyx.cusparse.MatDescriptor.create", lambda: None)
    source = "import cupyx.scipy.sparse as sparse\n"
    source += "s = sparse.csr_matrix((v, twice, xp.asarray([0, 1, 2, 3])), shape=(3, 5))\n"
    only(checked(f"{source}s[bad, good]"), "index", "axis 0 of `s` has size 3")


@pytest.mark.gpu
def test_the_first_of_millions_on_another_stream():
    rec = checked(
        "with xp.cuda.Stream(non_blocking=True):\n"
        "    for n in (5, 6):\n"
        "        i = xp.arange(1 << 24) % n; b = a[i]"
    )
    assert "2,796,202 of 16,777,216" in only(rec, "index", "Index 5 at `i[5]`").message


@pytest.mark.examples
@pytest.mark.parametrize("command", [["-m", "pytest", "test_job.py"], ["--into", "cupy", "job.py"]])
def test_under_pytest_and_inside_cupy(tmp_path, command):
    test = "import cupy as cp\ndef test_job():\n    assert cp.arange(5)[cp.array([7])].size == 1\n"
    (tmp_path / "test_job.py").write_text(test)
    (tmp_path / "job.py").write_text(f"{test}test_job()")
    ran = run_cli("run", "--check", "--fail-on", "error", *command, cwd=tmp_path)
    assert (ran.returncode, "fault in gpudebug" in ran.stderr) == (3, False), ran.stderr
    assert "error (index): Index 7" in ran.stderr
