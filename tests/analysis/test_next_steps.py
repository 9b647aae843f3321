"""Takes the step that a report gives, as written, and checks that it did what it promised."""

import json
import os
import re
import shlex
import subprocess
import sys
import textwrap

import numpy as np
import pytest

import gpudebug
from gpudebug import cli
from gpudebug.analysis.diagnosis.advice import SMALLER
from gpudebug.analysis.tensors.nonfinite import answer
from tests.support.findings import command_in, only, step_in
from tests.support.kernel import ROOT

pytestmark = pytest.mark.examples

NAN = "def work():\n    global y\n    np.ones(9).cumsum()\n    y = np.log(np.arange(3.0) - 1)\n"
QUIET = "import warnings, numpy as np\nwarnings.simplefilter('ignore', RuntimeWarning)\n"
# Compiled as a library's, so that its arrays belong to the line that calls it.
GPU = """gpu = eval(compile("lambda n: cp.empty(n << 20, 'u1')", "<helper>", "eval"))\n"""


def edited(source, text):
    """The source with the edit that the step asks for."""
    code, lineno = re.search(r"put `(.*?)` before line (\d+)", step_in(text)).groups()
    lines = source.split("\n")
    indent = re.match(" *", lines[int(lineno) - 1])[0]
    lines.insert(int(lineno) - 1, indent + code)
    return "\n".join(lines)


def reproduces_only_the_nan(folder):
    code = json.dumps(json.loads((folder / "nan.ipynb").read_text())["cells"])
    return "log(" in code and "cumsum(" not in code


@pytest.fixture
def here(kernel, tmp_path):
    """A kernel in an empty folder, in which the package has no name."""
    kernel.ok(f"{QUIET}%pushd -q {tmp_path}\ndel gpudebug")
    yield kernel
    kernel.ok(f"%cd -q {kernel.cwd}\nwarnings.resetwarnings()")


WAYS = {
    "magic": "%%trace_tensors\nwork()",
    "record": "from gpudebug import record\nwith record(tensors=True) as r: work()\n"
    "print(r.report())",
    "loaded": "import gpudebug as gd\nwith gd.record(tensors=True, save='a b.gpudebug'): work()\n"
    "with gd.record(): pass\nprint(gd.load('a b.gpudebug').report())",
}


@pytest.mark.parametrize("way", WAYS)
def test_the_replay_of_a_nan_in_a_notebook(here, tmp_path, way):
    here.ok(NAN)
    command = command_in(here.ok(WAYS[way]).text)
    if way != "magic":  # it must be about this recording, and not about the latest
        here.ok("%%trace_alloc -q\npass")
    assert "Verified" in here.ok(command).text
    assert reproduces_only_the_nan(tmp_path)


def test_the_replay_of_a_nan_at_the_shell(tmp_path, capsys):
    (tmp_path / "my job.py").write_text(f"{QUIET}{NAN}work()")
    run = [sys.executable, "-m", "gpudebug", "run", "--tensors", "my job.py"]
    told = subprocess.run(run, cwd=tmp_path, capture_output=True, text=True).stderr
    subprocess.run(shlex.split(command_in(told)), cwd=tmp_path, check=True)
    assert reproduces_only_the_nan(tmp_path)
    cli.main(["report", str(tmp_path / "my job.gpudebug")])
    assert step_in(capsys.readouterr().out) == step_in(told)


def test_the_step_for_a_crash_stays_with_it_after_a_later_crash(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def crash(code):
        (tmp_path / "job.py").write_text(f"{QUIET}{NAN}{code}\nimport os; os._exit(1)")
        subprocess.run([sys.executable, "-m", "gpudebug", "run", "--tensors", "job.py"])

    crash("work()")
    cli.main(["recover"])
    words = shlex.split(command_in(capsys.readouterr().out))
    crash("np.ones(1)")
    assert cli.main(words[words.index("replay") :]) == 0
    assert reproduces_only_the_nan(tmp_path)


def test_the_step_does_not_name_a_replay_that_was_edited_or_copied(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def work():
        print(np.log(-np.ones(2)))

    with np.errstate(all="ignore"), gpudebug.record(tensors=True) as rec:
        work()
    rec.export_replay("nan.ipynb")
    assert "'nan.ipynb'" in command_in(rec.report())
    (tmp_path / "nan.ipynb").rename("kept.ipynb")
    (tmp_path / "nan-2.ipynb").write_text("{}")
    assert "'nan-3.ipynb'" in command_in(rec.report())
    rec.export_replay("nan-3.ipynb")


def test_no_replay_is_offered_of_a_call_that_is_not_replayed(tmp_path):
    (tmp_path / "x.txt").write_text("1 missing")

    def work():
        np.ones(3).sum()
        np.genfromtxt(tmp_path / "x.txt")

    with gpudebug.record(tensors=True) as rec:
        work()
    with pytest.raises(gpudebug.GpudebugError, match="not replayed"):
        rec.export_replay(tmp_path / "nan.py", reduce="nan")
    assert "export_replay" not in only(rec, "nan").next_step


@pytest.mark.parametrize("at_shell", [False, True])
def test_the_steps_for_a_loaded_dump(tmp_path, monkeypatch, capsys, at_shell):
    path = tmp_path / "it's.npz"
    np.savez(path, a=np.ones(3), b=np.array([1, np.nan]))
    monkeypatch.setattr(answer, "REPORT_TENSORS", 1)
    if at_shell:
        cli.main(["report", str(path)])
        words = shlex.split(command_in(capsys.readouterr().out))
        assert "nan_count" in subprocess.check_output(words, text=True)
    else:
        dump = gpudebug.load(path)
        assert eval(command_in(dump.report()), {"dump": dump})["nan_count"] == 1


def test_the_values_of_a_nan_that_is_not_replayed():
    def work():
        return np.apply_along_axis(lambda row: np.log(row), 0, -np.ones(2))

    with np.errstate(invalid="ignore"), gpudebug.record(tensors=True) as run:
        _y = work()
    assert np.isnan(eval(command_in(run.report()), {"run": run})).all()


@pytest.mark.parametrize(
    ("way", "flag"), [("%%trace_alloc\n{}", "%%trace_tensors"), (None, "tensors=True")]
)
def test_a_vital_that_became_nan(here, way, flag):
    here.ok(
        "import gpudebug as gd\ndef work():\n    for x in (1.0, -1.0):\n"
        "        gd.set_vital('train', 'loss', float(np.log(np.full(2, x))[0]))"
    )
    cell = way.format("work()") if way else "with gd.record() as r: work()\nprint(r.report())"
    assert flag in step_in(here.ok(cell).text)
    again = cell.replace("%%trace_alloc", flag).replace("record()", f"record({flag})")
    assert "First NaN: `np.log(" in here.ok(again).text


@pytest.fixture
def limited(cupy_kernel):
    """Its device has room for 100 MiB."""
    if cupy_kernel.eval("host_cuda is None"):
        pytest.skip("needs the pretend machine")
    cupy_kernel.ok(f"{GPU}del gpudebug")
    cupy_kernel.ok(
        "host_cuda.blocks.update({at: (b[0], 0, *b[2:]) for at, b in host_cuda.blocks.items()})\n"
        "host_cuda.capacity[0] = 100 << 20"
    )
    return cupy_kernel


@pytest.mark.parametrize(
    "body",
    [
        "res = gpu(1), gpu(60)\nout = gpu(50)",
        "a = b = gpu(60)\nout = (\n    gpu(50)\n)",
        "needed, spare = gpu(50), gpu(30)\nout = gpu(40)\nprint(needed.size)",
        "def f():\n    h = gpu(60)\n    for _ in range(2):\n        gpu(50)\nf()",
        "a = gpu(60)\nif False:\n    pass\nelif gpu(50).size:\n    pass",
        "a = gpu(60)\nif False: pass\nelse: gpu(50)",
    ],
)
def test_letting_go_makes_the_cell_run(limited, body):
    cell = f"%%trace_alloc\n{body}"
    text = limited.run(cell).text
    limited.ok("res = a = b = needed = spare = None\n%gpu_release")
    limited.ok(edited(cell, text))


@pytest.mark.parametrize(
    "body",
    [
        "total = gpu(60)\ngpu(50)\ntotal += 1",
        "a = gpu(60)\ngpu(50)\n%time a.size",
        "a = gpu(60); gpu(50)",
        "for batch in map(gpu, [60, 50]):\n    pass",
    ],
)
def test_a_variable_is_not_let_go_where_that_would_not_work(limited, body):
    assert step_in(limited.run(f"%%trace_alloc\n{body}").text) == SMALLER


def test_a_collection_that_fills_the_device_is_named(limited):
    text = limited.run("%%trace_alloc\nres = []\nwhile True: res.append(gpu(30))").text
    assert step_in(text).startswith("keep less in res;")


def test_a_variable_of_a_library_is_never_named(limited):
    library = "def solve(make):\n    work = make(60)\n    return make(60)"
    limited.ok(f"exec(compile({library!r}, '/site-packages/solver.py', 'exec'))")
    text = limited.run("%%trace_alloc\nsolve(gpu)").text
    assert "solve(): work" in text and step_in(text) == SMALLER


@pytest.mark.parametrize("way", ["%%trace_alloc\ngpu(50);", None])
def test_a_release_makes_the_cell_run(limited, way):
    limited.ok("[gpu(60).data]")
    block = "from gpudebug import record\ntry:\n    with record() as r: gpu(50)\n"
    cell = way or f"{block}except MemoryError:\n    print(r.report())\n    raise"
    assert "released 60.0 MiB" in limited.ok(command_in(limited.run(cell).text)).text
    limited.ok(cell)


SCRIPT = """
    from tests.support import cuda_on_host
    cuda_on_host.install(capacity=100 << 20)
    import cupy as cp
    cp.empty(60 << 20, "u1")
    cp.cuda.Memory(60 << 20)
"""


def test_a_release_goes_into_a_script(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    script, source = tmp_path / "job.py", textwrap.dedent(SCRIPT)
    run = [sys.executable, "-m", "gpudebug", "run", "-o", tmp_path / "out", script]
    script.write_text(source)
    failed = subprocess.run(run, capture_output=True, text=True)
    assert only(gpudebug.load(tmp_path / "out"), "out_of_memory").next_step in failed.stderr
    script.write_text(edited(source, failed.stderr))
    subprocess.run([sys.executable, script], check=True)


@pytest.mark.parametrize(
    ("setup", "body", "named"),
    [
        ("res = [0]", "res.append((1, np.ones(1 << 18)))", "res"),
        ("log = {'loss': []}", "log['loss'].append(np.ones(1 << 18))", "log['loss']"),
    ],
)
def test_clearing_stops_the_growth_over_runs(kernel, setup, body, named):
    kernel.ok(setup)
    cell = {"code": f"%%trace_alloc\n{body}", "cell_id": body}
    kernel.ok(**cell)
    assert step_in(kernel.ok(**cell).text) == f"clear {named} before running it again"
    kernel.ok(f"{named}.clear()")
    assert "Next:" not in kernel.ok(**cell).text


def test_idle_blocks_are_promised_only_if_they_can_be_returned(limited):
    limited.ok("gpu(60); pin = gpu(1)")
    assert "Next:" not in limited.ok("%gpu_holders").text
    limited.ok("del pin")
    limited.ok(command_in(limited.ok("%gpu_holders").text))
    assert limited.eval("pool.total_bytes()") == 0


def test_clearing_a_cached_function(kernel):
    kernel.ok("import functools\nload = functools.cache(lambda key: np.ones(1 << 18))")
    cell = {"code": "%%trace_alloc\nload(object());", "cell_id": "cached"}
    kernel.ok(**cell)
    kernel.ok(re.search("`(.*)`", step_in(kernel.ok(**cell).text))[1])
    assert "Next:" not in kernel.ok(**cell).text


@pytest.mark.parametrize(
    ("body", "said", "old", "new"),
    [
        ("row = gpu(80)[:9]\ngpu(50);", ".copy() of the view in row", "[:9]", "[:9].copy()"),
        (
            "gpu(80)\npin = gpu(1)\ngpu(90);",
            "free_all_blocks()",
            "pin",
            "pool.free_all_blocks(); pin",
        ),
    ],
)
def test_a_step_in_words_makes_the_cell_run(limited, body, said, old, new):
    assert said in step_in(limited.run(f"%%trace_alloc\n{body}").text)
    limited.ok("row = pin = None\n%gpu_release")
    limited.ok(body.replace(old, new))
