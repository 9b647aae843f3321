"""Calls into other installed libraries are replayed, unless they reach outside the process."""

import itertools
import sys

import pytest

from gpudebug.capture.calls import holders
from tests.support import sameness

LIBRARY = """
import os, socket, subprocess, threading
import numpy as np

__version__ = "1.2"

def smooth(x, weight=1):
    return (x + np.roll(x, 1)) * weight

def clip_in_place(x):
    x[x > 2] = 2

def noisy(x):
    return x + np.random.random() + np.random.default_rng().random()

def mapped(f, x):
    return np.array([f(item) for item in x])

def halves(x):
    yield from (x[:2] + 0, x[2:] + 0)

def accuracy(a, b):
    return float(np.mean(np.equal(a, b)))

def greeting():
    return "hello"

class Scaler:
    def fit(self, x):
        if not np.isfinite(x).all():
            raise ValueError("x has a NaN")
        self.mean_ = x.mean(axis=0)
        return self

    def transform(self, x):
        return x - self.mean_

    __call__ = transform

    @property
    def inverse(self):
        return Scaler().fit(-self.mean_[None])

def reaching(how, x):
    if how == "file":
        with open("log.txt", "a") as file:
            file.write("x")
    elif how == "thread":
        thread = threading.Thread(target=reaching, args=("file", x))
        thread.start()
        thread.join()
    elif how == "folder":
        os.mkdir("made")
    elif how == "process":
        subprocess.run(["true"])
    elif how == "socket":
        socket.socket().close()
    else:
        import matplotlib.pyplot as plt
        plt.plot(x)
    return x * 2
"""


@pytest.fixture
def run(replay, tmp_path, monkeypatch):
    """The library is in a site-packages folder, and beside the replay for its process to import."""
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "shelf.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(folder)

    def run(source, before="", **options):
        return replay(source, f"import shelf\n{before}", name="site-packages/replay.py", **options)

    yield run
    sys.modules.pop("shelf", None)


def is_whole(done):
    names = [name for name in done.run.namespace if not name.startswith("__")]
    wrong = sameness.mismatches(done.run.namespace, done.variables(), names)
    return not wrong and not done.written.snapshots


def test_functions_and_methods_become_code(run):
    done = run(
        "x = np.arange(6.0)\nout = shelf.Scaler().fit(shelf.smooth(x, weight=2)).transform(x)"
    )
    assert "shelf.smooth(x, weight=2)" in done.code and ".transform(x)" in done.code
    assert is_whole(done) and "shelf 1.2" in done.text


def test_an_object_from_an_earlier_cell(run):
    assert is_whole(
        run("out = model.transform(np.ones(2))", "model = shelf.Scaler().fit(np.eye(2))")
    )


def test_a_score_of_plain_lists(run):
    assert (
        "shelf.accuracy([0, 1], [0, 0])  # gave 0.5" in run("shelf.accuracy([0, 1], [0, 0])").code
    )


def test_a_result_that_is_an_array_of_another_library(run):
    done = run(
        "twice = pc.multiply(pa.array([1.0, 2]), 2)", "import pyarrow as pa, pyarrow.compute as pc"
    )
    assert done.variables()["twice"].to_pylist() == [2, 4]


def test_a_snapshot_from_no_known_call_is_named_by_its_use(run):
    done = run("model = shelf.Scaler().fit(np.eye(2))\nout = model.inverse(np.ones(2))")
    assert "Left out: made by untraced code, first used by " in done.written.summary
    assert "(line 2)." in done.written.summary


def test_random_numbers_drawn_inside(run):
    assert is_whole(run("out = shelf.noisy(np.ones(3))"))


def test_a_write_is_kept_by_reducing(run):
    done = run(
        "x = np.arange(99.0)\nshelf.clip_in_place(x)\nshelf.smooth(x)\ny = x + 1", reduce="y"
    )
    assert "clip_in_place" in done.code and "smooth" not in done.code


def test_a_failure_inside_is_reduced(run):
    source = "good = np.ones(3)\nbad = good * np.nan\nshelf.smooth(good)\nshelf.Scaler().fit(bad)"
    done = run(source, reduce=True, expect="same failure")
    assert done.written.calls == 4 and "x has a NaN" in done.verdict.text


def test_a_call_that_gives_no_array_is_left_out(run):
    assert "shelf" not in run("shelf.greeting()\nshelf.Scaler()\nx = np.ones(2)").code


def test_a_callback_makes_a_snapshot_that_is_named(run):
    done = run("x = np.ones(3)\nout = shelf.mapped(lambda v: v + 1, x)", expect="same in part")
    assert "shelf.mapped (line 2)" in done.verdict.text


def test_the_items_of_a_generator_are_snapshots_that_name_it(run):
    done = run("for half in shelf.halves(np.ones(4)):\n    y = half * 2", expect="same in part")
    assert "perhaps in shelf.halves (line 1)" in done.verdict.text


@pytest.mark.parametrize(
    ("how", "reason"),
    [
        ("file", "writes a file"),
        ("thread", "writes a file"),
        ("folder", "writes a file"),
        ("process", "starts a process"),
        ("socket", "uses the network"),
        ("plot", "plots"),
    ],
)
def test_what_reaches_outside_is_never_repeated(run, tmp_path, how, reason):
    done = run(f"total = shelf.reaching({how!r}, np.ones(3)).sum()")
    if how == "plot":
        sys.modules["matplotlib.pyplot"].close("all")
    assert f"# not run: shelf.reaching ({reason})" in done.code
    assert f"Left out: {reason}, in shelf.reaching (line 1)." in done.written.summary
    if how in ("file", "thread"):
        assert [path.read_text() for path in tmp_path.rglob("log.txt")] == ["x"]


def test_a_plot_leaves_nothing_unchecked(replay):
    source = "figure, axes = plt.subplots(2)\naxes[0].plot(np.ones(3))\nplt.close(figure)"
    assert "matplotlib" not in replay(source, "import matplotlib.pyplot as plt").code


def test_memory_that_only_a_copy_would_show_is_left_alone(replay, monkeypatch):
    monkeypatch.setattr(holders, "MOST_HIDDEN_BYTES", 5000)
    before = "import pyarrow as pa\nsmall, large = pa.array(range(9)), pa.array(range(999))"
    done = replay("a = small.to_numpy() + 1\nb = large.to_numpy() + 1", before)
    assert "small.to_numpy()" in " ".join(done.statements) and done.written.snapshots == 1


def test_pandas(replay):
    source = (
        "df = pd.DataFrame({'a': np.arange(4.0)})\ndf['b'] = df.a * 2\nout = df.cumsum().to_numpy()"
    )
    assert is_whole(replay(source, "import pandas as pd"))


def test_scikit_learn(replay):
    pytest.importorskip("sklearn")
    before = "from sklearn import cluster, decomposition, preprocessing\nfrom scipy import sparse"
    source = """
        A = sparse.csr_array(np.arange(12.0).reshape(4, 3))
        preprocessing.normalize(A, copy=False)
        pca = decomposition.PCA(2).fit(A.toarray())
        labels = cluster.KMeans(2).fit_predict(A.toarray())
        """
    assert is_whole(replay(source, before))


@pytest.mark.parametrize("tensors", [False, True])
def test_the_time_for_other_libraries_may_run_out_at_any_point(replay, monkeypatch, tensors):
    pytest.importorskip("pandas", "3", reason="older ones write through, with no warning")
    before = """
        import operator, warnings, pandas as pd
        df = pd.DataFrame({"a": np.arange(3.0)})
        untraced = operator.itemgetter("a")
    """
    source = """
        column = pd.Series(np.ones(3))
        with warnings.catch_warnings(record=True, action="always") as caught:
            untraced(df)[0] = 7.0
        column[:] = untraced(df)
        out = np.cumsum(column.to_numpy())
    """
    for refused in itertools.count():
        asked = itertools.count(-refused)
        monkeypatch.setattr(holders.Holders, "has_time", lambda _, asked=asked: next(asked) != 0)
        done = replay(source, before, capture={"tensors": tensors}, expect=None, verify=False)
        caught = done.run.namespace["caught"]
        assert [warning.category.__name__ for warning in caught] == ["ChainedAssignmentError"]
        assert done.variables(check=False)["out"].tolist() == [0, 1, 3]
        if next(asked) <= 0:  # the time never ran out
            break
