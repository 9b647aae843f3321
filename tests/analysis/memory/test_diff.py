import pickle

import numpy as np
import pytest

import gpudebug
from gpudebug import cli
from gpudebug.recording import Recording
from tests.support.snapshots import entry, frames
from tests.support.traces import GPU, make_trace


def run(*lines, pool=GPU):
    """A cell whose lines, given as (source, bytes kept), each allocate once."""
    events = [("+", 8 * n, size, n) for n, (_, size) in enumerate(lines, 1) if size]
    return Recording(make_trace(events, [pool], "\n".join(source for source, _ in lines)))


def changes(result, *columns):
    table = result.lines[[*columns, "status", "peak_bytes_change"]]
    return table.astype(object).where(table.notna(), None).values.tolist()


def test_lines_are_followed_through_moves_and_edits():
    before = run(
        ("a = load()", 10), ("b = ones(100)", 100), ("old = cache.fill(x)", 7), ("z = f(a)", 5)
    )
    after = run(
        ("# setup", 0),
        ("z = f(a)", 4),
        ("a = load()", 10),
        ("b = ones(300)", 300),
        ("extra = [1]", 50),
        ("pass", 0),
    )

    result = gpudebug.diff(before, after)

    assert changes(result, "source", "lineno_before", "lineno") == [
        ["b = ones(300)", 2, 4, "grew", 200],
        ["extra = [1]", None, 5, "new", 50],
        ["a = load()", 1, 3, "same", 0],
        ["z = f(a)", 4, 2, "shrank", -1],
        ["old = cache.fill(x)", 3, 3, "gone", -7],
    ]
    text = str(result)
    assert "cuda:0 (CuPy): peak 122 B -> 364 B (+242 B)" in text
    assert "In[1] line 5 (new)" in text and "a = load()" not in text
    assert result.tensors.empty


def test_equal_lines_keep_their_order():
    before = run(("x.append(f())", 1), ("x.append(f())", 2))
    after = run(("", 0), ("x.append(f())", 1), ("x.append(f())", 9))
    assert changes(gpudebug.diff(before, after), "lineno") == [[3, "grew", 7], [2, "same", 0]]


def test_renumbered_cells_are_matched(kernel):
    for name, size in (("a", 1000), ("b", 5000)):
        kernel.ok(f"{'# note' * (name == 'b')}\ndef make(n):\n    return np.empty(n, 'u1')")
        kernel.ok(
            f"%%trace_alloc -q -o {name}\n{name}1 = make({size})\n{name}2 = np.empty(64, 'u1')"
        )
    rows = kernel.eval(
        "gpudebug.diff(a, b).lines[['lineno_before', 'lineno', 'end_bytes_change']].values.tolist()"
    )
    assert rows == [[2, 3, 4000], [3, 3, 0]]


def test_snapshots_without_source_from_another_folder(tmp_path, capsys):
    for name, shift, size in (("a", 0, 100), ("b", 1, 900)):
        stacks = [frames(line + shift, f"/runs/{name}/train.py") for line in (10, 11, 15)]
        history = [entry("alloc", 1024 * i, [1, size, 3][i], frames=stacks[i]) for i in range(3)]
        (tmp_path / name).write_bytes(pickle.dumps({"device_traces": [history]}))

    assert cli.main(["diff", str(tmp_path / "a"), str(tmp_path / "b")]) == 0

    headline, _, _, row = capsys.readouterr().out.splitlines()
    assert headline == "cuda:0 (PyTorch): peak 104 B -> 904 B (+800 B)"
    assert row.split() == ["+800", "B"] * 3 + ["train.py", "line", "12"]


def test_spaces_stay_apart_but_renamed_workers_do_not():
    line = ("x = f()", 10)
    moved = gpudebug.diff(run(line), run(line, pool=GPU | {"device": "cuda:1"}))
    assert changes(moved, "device") == [["cuda:1", "new", 10], ["cuda:0", "gone", -10]]
    assert "cuda:1 (CuPy), only after" in str(moved)

    first, second = (run(line, pool=GPU | {"worker": name}) for name in ("tcp://1", "tcp://2"))
    assert changes(gpudebug.diff(first, second), "worker") == [["all workers", "same", 0]]


def test_empty_runs():
    empty = Recording(make_trace([]))
    assert str(gpudebug.diff(empty, empty)) == "Neither run has allocations or tensors."
    assert changes(gpudebug.diff(empty, run(("x", 3)))) == [["new", 3]]


@pytest.mark.parametrize(
    ("flags", "verdict"), [([], "First divergence"), (["--atol", "1"], "agree")]
)
def test_tensors_are_compared(tmp_path, capsys, flags, verdict):
    for name, value in (("a", 1.0), ("b", 1.5)):
        (tmp_path / name).mkdir()
        np.save(
            tmp_path / name / "Add.add0.0.0.1700000000000000.output.0.ND.npy", np.full(4, value)
        )
    assert cli.main(["diff", str(tmp_path / "a"), str(tmp_path / "b"), *flags]) == 0
    assert verdict in capsys.readouterr().out


def test_a_missing_file_is_a_message(tmp_path, capsys):
    assert cli.main(["diff", str(tmp_path / "a"), str(tmp_path / "b")]) == 1
    assert "There is no file or folder" in capsys.readouterr().err
