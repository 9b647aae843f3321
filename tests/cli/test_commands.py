import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import gpudebug
from gpudebug.cli import main
from tests.support.findings import only
from tests.support.subprocesses import run_cli
from tests.support.traces import make_trace

SCRIPT = """\
import sys, pickle, threading, time, numpy as np, sibling
class Point: pass
def late():
    time.sleep(0.2); globals()["from_thread"] = np.empty(500, "u1")
threading.Thread(target=late).start()
kept = np.empty(1000, "u1")
print(__name__, __file__, sys.argv, type(pickle.loads(pickle.dumps(Point()))))
"""


@pytest.mark.parametrize(
    "ending",
    ["", "sys.exit(3)", "sys.exit('why')", "kept[5000]", "x = = 1", "sys.excepthook = late; 1 / 0"],
)
def test_run_behaves_as_python_does(tmp_path, ending):
    (tmp_path / "job").mkdir()
    (tmp_path / "job/sibling.py").touch()
    (tmp_path / "job/train.py").write_text(SCRIPT + ending)
    words = ["job/train.py", "--", "-o", "--help", "a b"]
    plain = subprocess.run([sys.executable, *words], cwd=tmp_path, capture_output=True, text=True)
    ours = run_cli("run", "-q", *words, cwd=tmp_path)
    assert (ours.returncode, ours.stdout, ours.stderr) == (
        plain.returncode,
        plain.stdout,
        plain.stderr,
    )
    if "= =" not in ending:
        lines = gpudebug.load(tmp_path / "train.gpudebug").by_line()
        assert lines[["lineno", "end_bytes"]].values.tolist() == [[6, 1000], [4, 500]]


MODULE = """\
import atexit, sys, numpy as np
from . import made
atexit.register(lambda: print(sys.modules["__main__"].ratio))
print(__name__, __package__, __spec__.name, __file__, sys.argv, sys.path[0], list(globals()))
with np.errstate(all="ignore"):
    ratio = np.zeros(3) / np.zeros(3)
ratio[5]
"""


@pytest.mark.parametrize(
    ("name", "file"), [("job.steps.train", "train.py"), ("job.steps", "__main__.py")]
)
def test_run_m_behaves_as_python_m_does(tmp_path, name, file):
    (tmp_path / "job/steps").mkdir(parents=True)  # `job` is a namespace package
    (tmp_path / "job/steps/__init__.py").write_text(
        "import sys, numpy; print(sys.argv); made = numpy.empty(7000, 'u1')"
    )
    (tmp_path / "job/steps" / file).write_text(MODULE)
    words = ["-m", name, "-q", "--", "-m", "a b"]
    plain = subprocess.run([sys.executable, *words], cwd=tmp_path, capture_output=True, text=True)
    ours = run_cli("run", "-q", "--tensors", *words, cwd=tmp_path)
    assert (ours.returncode, ours.stdout, ours.stderr) == (1, plain.stdout, plain.stderr)
    rec = gpudebug.load(tmp_path / f"{name}.gpudebug")
    assert 7000 in set(rec.by_line()["end_bytes"])
    assert only(rec, "nan")["lineno"] == 6 and f"Recording of {file}" in repr(rec)


def test_demo_then_report_and_export(tmp_path, capsys):
    demo = run_cli("demo", cwd=tmp_path)
    assert demo.returncode == 0 and "offsets = points[:, None, :]" in demo.stderr, demo.stderr
    saved = str(tmp_path / "demo.gpudebug")
    assert main(["report", saved, "--html", str(tmp_path / "demo.html")]) == 0
    assert "peak" in capsys.readouterr().out and "kmeans.py" in (tmp_path / "demo.html").read_text()
    assert main(["export", saved, str(tmp_path / "log.csv")]) == 0
    assert list(tmp_path.glob("log*.csv"))


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["run", "absent.py"], 1, "no script absent.py"),
        (["run", "-m", "absent.train"], 1, "no module absent.train"),
        (["run", "-m", "os.py"], 1, "no module os.py"),
        (["run", "-m", ".train"], 1, "no module .train"),
        (["run", "-m"], 1, "Name a module"),
        (["run", "-o", __file__, __file__], 2, "would overwrite the input"),
        (["run", "--log-file", __file__], 2, "GPUDEBUG_LOG_FILE is not set"),
        (["report", "absent"], 1, "no file or folder absent"),
        (["report", ""], 1, "path to open is empty"),
        (["report"], 1, "no unfinished recording"),
    ],
)
def test_mistakes_get_one_line(capsys, monkeypatch, words, status, message):
    monkeypatch.setattr(sys, "path", list(sys.path))
    assert main(words) == status
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize(
    ("ending", "status", "named"),
    [
        ("", 3, True),
        ("raise SystemExit(5)", 5, False),
        ("raise SystemExit(256)", 3, True),
        ("import sys; sys.excepthook = lambda *_: sys.exit(); 1 / 0", 3, True),
    ],
)
def test_fail_on_fails_a_run_that_would_have_passed(tmp_path, ending, status, named):
    (tmp_path / "job.py").write_text(f"import numpy as np\ny = np.log(-np.ones(2))\n{ending}")
    ran = run_cli("run", "-q", "--tensors", "--fail-on", "error", "job.py", cwd=tmp_path)
    assert ran.returncode == status
    said = "--fail-on error: error (nan): First NaN: `np.log(-np.ones(2))` on job.py line 2"
    assert (said in ran.stderr) == named


@pytest.mark.parametrize(
    "meddling",
    [
        "sys.stdout.close(); sys.stderr = io.StringIO()",
        "sys.stdout = None; sys.stderr = io.TextIOWrapper(sys.stderr.detach())",
    ],
)
def test_the_report_and_the_verdict_survive_what_a_script_does_to_its_streams(tmp_path, meddling):
    script = f"import io, sys, gpudebug\ngpudebug.get_logger('job').error('bad')\n{meddling}"
    (tmp_path / "job.py").write_text(script)
    ran = run_cli("run", "--fail-on", "warning", "job.py", cwd=tmp_path)
    assert ran.returncode == 3, ran.stderr
    assert "Saved to" in ran.stderr and "failed by --fail-on warning" in ran.stderr


@pytest.mark.parametrize(
    ("meta", "statuses"),
    [({}, [0, 0, 0]), ({"dropped_events": 1}, [0, 0, 3]), ({"status": "unfinished"}, [0, 3, 3])],
)
def test_fail_on_goes_by_severity(tmp_path, capsys, meta, statuses):
    path = gpudebug.Recording(make_trace([("+", 1, 8, 1)], **meta)).save(tmp_path / "a.gpudebug")
    levels = [[], ["--fail-on", "error"], ["--fail-on", "warning"]]
    assert [main(["report", str(path), *level]) for level in levels] == statuses
    assert capsys.readouterr().err.count("failed by --fail-on") == statuses.count(3)


@pytest.mark.parametrize(
    ("flags", "gap"),
    [([], "only found with --tensors"), (["--tensors", "--max-calls", "1"], "--max-calls")],
)
def test_a_run_that_passes_says_what_was_not_checked(tmp_path, flags, gap):
    (tmp_path / "job.py").write_text("import numpy as np\nnp.seterr('ignore')\nnp.log(-np.ones(2))")
    ran = run_cli("run", "-q", *flags, "--fail-on", "error", "job.py", cwd=tmp_path)
    assert ran.returncode == 0
    assert ran.stderr.startswith("gpudebug: passed --fail-on error, with a gap:")
    assert gap in ran.stderr


def test_a_run_that_passes_names_the_code_that_exec_ran(tmp_path):
    for name in ("by_path", "by_name", "by_hand", "imported"):
        (tmp_path / f"{name}.py").write_text("import numpy as np\nclass Empty: ...\nnp.ones(2)")
    (tmp_path / "classes.py").write_text("import os\nclass Empty: ...")
    (tmp_path / "package").mkdir()
    (tmp_path / "package/__init__.py").write_text("from . import part")
    (tmp_path / "package/part.py").touch()
    script = """\
import collections, pathlib, runpy, imported, package
exec(pathlib.Path("imported.py").read_text())
eval("imported")
runpy.run_path("by_path.py")
runpy.run_path("classes.py")
runpy.run_module("by_name")
exec(compile(pathlib.Path("by_hand.py").read_text(), "by_hand.py", "exec"))
collections.namedtuple("Point", "x y")
"""
    (tmp_path / "job.py").write_text(script)
    ran = run_cli("run", "-q", "--tensors", "--fail-on", "error", "job.py", cwd=tmp_path)
    named = re.findall(r"with a gap: Calls in (.*) were not traced", ran.stderr)
    assert [Path(each).name for each in named][1:] == ["by_path.py", "by_hand.py"]
    assert named[0].endswith("job.py line 2 runs")


def test_an_exception_is_reported_with_its_message(tmp_path):
    (tmp_path / "job.py").write_text("import numpy as np\nnp.linalg.inv(np.zeros((2, 2)))")
    run_cli("run", "-q", "job.py", cwd=tmp_path)
    assert "Singular matrix" in only(gpudebug.load(tmp_path / "job.gpudebug"), "exception").message


def test_a_reader_that_has_left_gets_no_traceback():
    read, write = os.pipe()
    os.close(read)
    command = [sys.executable, "-m", "gpudebug", "recover", "--list"]
    done = subprocess.run(command, stdout=write, stderr=subprocess.PIPE)
    os.close(write)
    assert (done.returncode, done.stderr) == (141, b"")
