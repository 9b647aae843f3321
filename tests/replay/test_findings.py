"""`--reduce` to a finding of the checks. Each verification starts a process under them."""

import subprocess
import sys

import nbformat
import pytest

from gpudebug.errors import UsageError
from gpudebug.recording import Recording
from gpudebug.replay import findings
from gpudebug.replay.export import export_replay
from tests.support.traced_calls import traced

BEFORE = """
import cupy as cp
table = cp.asarray([1.0, 2.0, 3.0])
fill = cp.RawKernel('extern "C" __global__ void fill(double* x) { x[threadIdx.x] = 1; }', "fill")
"""
BUGS = """
for _ in range(3): table + 1
rows = cp.asarray([0, 1])
rows += 2
picked = table[rows]
short = cp.zeros(5)
fill((1,), (8,), (short,))
partly = cp.empty(6)
partly[:4] = 1
total = partly.sum()
bins = table // 0.1
"""


@pytest.fixture
def _calls_only():
    """These recordings need all the probes."""


@pytest.fixture
def bugs(cp, computing):
    return traced(BUGS, BEFORE, against_numpy=True).trace


def test_the_target_is_a_kind_a_call_or_the_first_error(bugs):
    def kind(choice):
        return getattr(findings.chosen_finding(bugs, choice), "kind", None)

    found = Recording(bugs).findings.set_index("kind")
    assert [kind(each) for each in findings.KINDS] == list(findings.KINDS)
    assert kind(True) == kind("error") == "index"
    assert kind(int(found.loc["uninitialised", "call_id"])) == "uninitialised"
    assert [kind(each) for each in (None, 0, "rows", "nan")] == [None] * 4


def test_an_error_of_the_cell_comes_first(cp, computing):
    run = traced("table[cp.asarray([7])]\ntable + cp.zeros(5)", BEFORE, check=True)
    assert findings.chosen_finding(run.trace, True) is None


def test_an_overrun_is_reduced_to_a_notebook_of_one_cell(bugs, tmp_path):
    written = export_replay(bugs, tmp_path / "a.ipynb", reduce="out_of_bounds_write")
    assert (written.verdict.status, written.calls) == ("same failure", 2), written
    header, _, calls, _ = nbformat.read(written.path, 4).cells
    assert "put `%%check_gpu` above its calls" in header.source
    assert "cp.zeros(5)" in calls.source and "(8,)" in calls.source


@pytest.mark.examples
@pytest.mark.parametrize(("kind", "calls"), [("index", 3), ("uninitialised", 3), ("divergence", 1)])
def test_each_kind_is_reduced_and_verified(bugs, tmp_path, kind, calls):
    if kind == "divergence":  # the first one is NumPy's IndexError
        bugs = traced("table + 1; table // 0.1", BEFORE, against_numpy=True).trace
    written = export_replay(bugs, tmp_path / "a.py", reduce=kind)
    assert (written.verdict.status, written.calls) == ("same failure", calls), written


@pytest.mark.examples
def test_a_replay_with_other_values_is_not_verified(cp, computing, tmp_path):
    trace = traced("table[cp.asarray([7])]", BEFORE, check=True).trace
    [upload, _] = findings.read_calls(trace).calls
    upload.args = ([8],)
    verdict = export_replay(trace, tmp_path / "a.py", reduce=True).verdict
    assert verdict.status == "differs" and "another finding" in verdict.text


@pytest.mark.examples
def test_memory_that_was_only_printed(cp, computing, tmp_path):
    source = "a = cp.empty(6); a[:4] = 1; table + 1\nprint(a)\na[:] = 0; del a"
    written = export_replay(
        traced(source, BEFORE, check=True).trace, tmp_path / "a.py", reduce=True
    )
    assert (written.verdict.status, written.calls) == ("same failure", 3), written


def test_what_cannot_be_replayed_is_refused(bugs, tmp_path):
    with pytest.raises(UsageError, match="Leave out --on-numpy"):
        export_replay(bugs, tmp_path / "a.py", reduce="index", on_numpy=True)
    late = traced("table + 1; table[cp.asarray([7])]", BEFORE, check=True, max_calls=1)
    with pytest.raises(UsageError, match="No replayed call is behind this finding"):
        export_replay(late.trace, tmp_path / "a.py", reduce=True)


@pytest.mark.examples
def test_a_refused_pytorch_operator(tmp_path):
    pytest.importorskip("torch")
    before = "import torch; embed = torch.nn.Embedding(1000, 8); ids = torch.tensor([[1, 1000]])"
    run = traced("embed(ids[0])", before, check=True, tensor_budget=1000)
    written = export_replay(run.trace, tmp_path / "a.py", reduce=True)
    assert written.verdict.status == "same failure", written
    assert "`weight` is a stand-in" in written.summary
    alone = subprocess.run([sys.executable, written.path], capture_output=True, text=True)
    assert "IndexError: index out of range" in alone.stderr


@pytest.mark.parametrize(
    "source",
    [
        "F.cross_entropy(torch.ones(2, 3), labels)",
        "with torch.inference_mode(): F.cross_entropy(torch.ones(2, 3), labels)",
        "F.one_hot(labels, 3)",
        "torch.ones(3, 2).bfloat16().T[:, labels]",
        "F.binary_cross_entropy(torch.tensor(2.0), torch.tensor(1.0))",
    ],
)
def test_pytorch_itself_refuses_the_replay_on_the_cpu(source, tmp_path, monkeypatch):
    pytest.importorskip("torch")
    before = "import torch, torch.nn.functional as F; labels = torch.tensor([0, 3])"
    trace = traced(source, before, check=True).trace
    monkeypatch.setattr(findings, "verify", lambda *_: findings.Verdict("undecided", ""))
    path = export_replay(trace, tmp_path / "a.py", reduce="index").path
    with pytest.raises((IndexError, RuntimeError), match=r"out of bounds|smaller than|between 0"):
        exec(path.read_text(), {"__file__": str(path)})
