"""Memory that no traced allocator explains, in a kernel of its own, whose size is steady."""

import os
import re
import time

import pytest

import gpudebug
from tests.support import fake_nvml
from tests.support.findings import alarms, only
from tests.support.kernel import Kernel

KIND = "unexplained_memory"
MIB = 1 << 20


@pytest.fixture(scope="module")
def _own_kernel(_shared_cache):
    kernel = Kernel()
    yield kernel
    kernel.close()


@pytest.fixture
def run(_own_kernel, tmp_path):
    def run_(source, before=""):
        _own_kernel.reset()
        _own_kernel.ok(f"import numpy as np, time\n{before}")
        _own_kernel.ok(f"%%trace_alloc -o rec\n{source}")
        _own_kernel.ok(f"rec.save({str(tmp_path / 'run.gpudebug')!r})")
        return gpudebug.load(tmp_path / "run.gpudebug")

    return run_


def grown_mib(finding):
    return float(re.search(r"grew by ([\d.]+) MiB", finding.message)[1])


def test_a_tree_that_compiled_code_builds(run):
    rec = run(
        "small = points[:10] * 2\ntree = cKDTree(points, leafsize=1)\ntime.sleep(0.05)",
        "from scipy.spatial import cKDTree\npoints = np.random.default_rng(0).random((800_000, 2))",
    )
    found = only(rec, KIND, "compiled code in scipy")
    assert (found.severity, found.lineno) == ("warning", 3)
    assert 100 < grown_mib(found) < 260  # 1.6 million nodes of 72 bytes, in a growing vector


@pytest.mark.examples
def test_what_numba_returns(run):
    rec = run(
        "time.sleep(0.05)\nfield = make(3000)",
        "import numba\n@numba.njit\ndef make(n): return np.ones((n, n))\nmake(2);",
    )
    found = only(rec, KIND, "numba")
    assert (found.severity, found.lineno) == ("warning", 3)
    assert grown_mib(found) == pytest.approx(68.7, abs=3)


def test_python_objects(run):
    found = only(run("rows = [(float(i), str(i)) for i in range(1_000_000)]"), KIND)
    assert "Python objects" in found.message and "Python objects" in found.next_step


def test_a_peak_that_came_and_went(run):
    found = only(run("text = b'x' * (200 << 20)\ntime.sleep(0.1)\ndel text"), KIND)
    assert (found.lineno, "It was gone at the end" in found.message) == (2, True)


@pytest.mark.parametrize(
    "source",
    [
        "a = np.ones(200 << 20, 'u1')",
        "a = np.zeros(200 << 20, 'u1'); time.sleep(0.05); a += 1",
        "for _ in range(20): a = np.ones(40 << 20, 'u1') + 1",
        "old[:] = 1",
        "text = b'x' * (50 << 20)",
    ],
)
def test_traced_or_small_growth_is_quiet(run, source):
    assert KIND not in set(run(source, "old = np.empty(100 << 20, 'u1')").findings["kind"])


def test_an_import_is_no_cause_and_hides_nothing(run, tmp_path):
    for name in ("heavy_a", "heavy_b"):
        (tmp_path / f"{name}.py").write_text("tables = b'x' * (150 << 20)")
    before = f"import sys; sys.path.append({str(tmp_path)!r})"
    assert not alarms(run("import heavy_a", before))
    found = only(run("import heavy_b\ntext = b'x' * (80 << 20)\ntime.sleep(0.05)"), KIND)
    assert (found.lineno, grown_mib(found)) == (3, pytest.approx(80, abs=4))


@pytest.mark.examples
def test_joblibs_workers_are_named(run):
    rec = run(
        "def keep(_):\n    np.kept = np.ones(60 << 20, 'u1'); time.sleep(0.5)\n"
        "joblib.Parallel(2)(joblib.delayed(keep)(i) for i in range(4));",
        "import joblib",
    )
    found = only(rec, KIND, "joblib processes")
    assert found.severity == "note"
    ending = re.search(r"`(.*)`", found.next_step)[1]
    assert "Child processes hold" not in str(run(ending).findings["message"].tolist())


@pytest.mark.parametrize("pause_s", [0, 0.3])
def test_a_loop_that_leaks_past_cupys_pool(cp, host_cuda, pause_s):
    card = fake_nvml.Card(used=host_cuda.used)
    card.processes = lambda: {os.getpid(): host_cuda.used()}
    leaked = []
    with fake_nvml.installed(card) as machine:
        machine.cuda = machine.contexts = machine.cards
        cp.empty(1)
        with gpudebug.record() as rec:
            for _ in range(20):
                cp.empty(MIB, "f4")
                leaked.append(cp.cuda.runtime.malloc(8 * MIB))
            time.sleep(pause_s)
    for address in leaked:
        cp.cuda.runtime.free(address)
    found = only(rec, KIND, "cuda:0: the process grew by 160.0 MiB")
    assert found.severity == "warning" and "cp.cuda.runtime.malloc()" in found.next_step


@pytest.mark.examples
def test_training_weights_that_lie_in_a_mapped_file_is_quiet(run, tmp_path):
    path = repr(str(tmp_path / "model.pt"))
    rec = run(
        "model(torch.ones(4096)).sum().backward()\ntorch.optim.SGD(model.parameters()).step()",
        "import torch\ntorch.optim.SGD([torch.ones(1)])\n"
        f"torch.save(torch.nn.Linear(4096, 8192), {path})\n"
        f"model = torch.load({path}, mmap=True, weights_only=False)",
    )
    assert not alarms(rec)


@pytest.mark.examples
def test_the_watchers_copy_of_an_update_is_not_blamed_on_the_code(new_kernel):
    kernel = new_kernel()
    kernel.ok(
        "import torch\ntorch.optim.Adam([torch.ones(1)]).step()\n"
        "weights = [torch.ones(25_000, requires_grad=True) for _ in range(900)]\n"
        # The copy then fits in pages that are resident already, and the optimizer's state does not.
        "last = [bytearray(101_000) for _ in range(2800)][-1]"
    )
    cell = "sum(w.sum() for w in weights).backward()\ntorch.optim.Adam(weights).step()"
    text = kernel.ok(f"%%trace_training\n{cell}").text
    assert "Watched 1 training step" in text and "no traced allocator explains" not in text
