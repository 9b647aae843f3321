"""The files, and the three ways to ask for them. Replays run in really new processes here."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace

import nbformat
import numpy as np
import pytest
from nbclient import NotebookClient

from gpudebug.cli import main
from gpudebug.errors import FormatError, StorageError, UsageError
from gpudebug.replay import runtime
from gpudebug.replay.export import export_replay
from gpudebug.store import archive
from gpudebug.store.calls import Bind, Load, Named, Origin, Raised, Site, read_calls
from gpudebug.store.tables.context import SOURCES
from gpudebug.store.trace import Trace
from tests.support.subprocesses import run_cli
from tests.support.traced_calls import traced

BEFORE = "import numpy as np\nw = np.arange(4.0)"
SOURCE = "x = np.sin(w) + 1\nnp.add(x, w, out=x)\nfor i in range(3):\n    x *= 2\n"


@pytest.fixture
def trace():
    return traced(SOURCE, before=BEFORE).trace


def run_without_gpudebug(script, **variables):
    start = "import runpy, sys; sys.modules['gpudebug'] = None; runpy.run_path(sys.argv[1])"
    command = [sys.executable, "-c", start, script]
    environment = {**os.environ, **variables}
    return subprocess.run(command, capture_output=True, text=True, cwd="/", env=environment)


def test_a_script_runs_anywhere_without_gpudebug(trace, tmp_path):
    (tmp_path / "first").mkdir()
    export_replay(trace, tmp_path / "first" / "my replay.py")
    script = (tmp_path / "first").rename(tmp_path / "moved") / "my replay.py"
    assert "All are as in the original run" in run_without_gpudebug(script).stdout

    script.write_text(script.read_text().replace("x *= 2", "x *= 3"))
    assert (
        "Not as in the original run: x[0] is 27.0, not 8.0" in run_without_gpudebug(script).stderr
    )


def test_a_notebook_is_valid_and_runs_after_a_move(trace, tmp_path):
    written = export_replay(trace, tmp_path / "replay.ipynb")
    (moved := tmp_path / "moved").mkdir()
    shutil.move(written.data_path, moved)
    notebook = nbformat.read(written, as_version=4)
    nbformat.validate(notebook)
    header, set_up, *body, ending = notebook.cells
    assert f"numpy {np.__version__}" in header.source and "Device: host" in header.source
    assert "import gpudebug" not in set_up.source
    assert [cell.source.split(":")[0] for cell in body] == [f"# line {n}" for n in (1, 2, 4, 4, 4)]

    NotebookClient(notebook, resources={"metadata": {"path": moved}}).execute()
    assert not any(cell.outputs for cell in body)
    assert "All are as in the original run" in ending.outputs[0].text


def test_a_long_loop_makes_few_cells(replay):
    source = "x = np.ones(2)\nfor _ in range(500):\n    y = x + 1\n    x = y / 2"
    assert len(nbformat.read(replay(source, name="a.ipynb").written, as_version=4).cells) < 15


@pytest.mark.parametrize("prefix", ["data", "data/", "data/run1_"])
def test_the_prefix_relocates_the_data(export, trace, tmp_path, monkeypatch, prefix):
    (tmp_path / "data").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GPUDEBUG_DUMP_PREFIX", prefix)
    written = export(trace)
    assert written.verdict.reproduced
    assert written.data_path.resolve().parent == tmp_path / "data"

    def run():
        exec(written.path.read_text(), {"__file__": str(written.path)})

    monkeypatch.delenv("GPUDEBUG_DUMP_PREFIX")
    run()
    (tmp_path / "data").rename(tmp_path / "elsewhere")
    with pytest.raises(FileNotFoundError, match="GPUDEBUG_DUMP_PREFIX"):
        run()
    monkeypatch.setenv("GPUDEBUG_DUMP_PREFIX", prefix.replace("data", "elsewhere"))
    run()


def test_the_data_of_another_replay_is_refused(trace, tmp_path):
    written = export_replay(trace, tmp_path / "a.py")
    other = export_replay(traced("v = w * 2", before=BEFORE).trace, tmp_path / "b.py")
    other.data_path.replace(written.data_path)
    with pytest.raises(ValueError, match="belongs to another replay"):
        exec(written.path.read_text(), {"__file__": str(written.path)})


def test_offsets_reach_past_4_gib(tmp_path, monkeypatch):
    with (tmp_path / "data").open("wb") as file:
        file.seek(5 << 30)
        file.write(np.arange(3).tobytes())
    monkeypatch.setattr(runtime, "DATA_FILE", tmp_path / "data")
    assert runtime.load_array(5 << 30, (3,), "int64").tolist() == [0, 1, 2]


def test_bad_requests_are_refused_and_lose_nothing(trace, tmp_path):
    (mine := tmp_path / "train.py").write_text("precious")
    for path, options, message in [
        (mine, {}, "is not a replay"),
        (tmp_path / "a.txt", {}, r"\.ipynb or \.py"),
        (tmp_path / "numpy.py", {}, "would hide"),
        (tmp_path / "a.py", {"timeout": 0}, "timeout"),
        (tmp_path / "a.py", {"on_numpy": True, "synchronize": True}, "no GPU"),
    ]:
        with pytest.raises(UsageError, match=message):
            export_replay(trace, path, **options)
    with pytest.raises(UsageError, match="%%trace_api"):
        export_replay(Trace(), tmp_path / "a.py")
    with pytest.raises(StorageError, match="No such file"):
        export_replay(trace, tmp_path / "absent" / "a.py")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["precious"]
    for name in ["a.py", "a.py", "a.IPYNB", "a.IPYNB"]:
        export_replay(trace, tmp_path / name)


@pytest.mark.parametrize("name", ["replay.py", "replay.ipynb"])
def test_a_recordings_text_stays_text(export, tmp_path, name):
    text = 'coding: utf-7\r"""\'\nopen("escaped", "w")\x0c\u2028\0<script>\n#'
    trace = traced(SOURCE + "try:\n    x[9]\nexcept IndexError:\n    pass", before=BEFORE).trace
    log = read_calls(trace)
    trace.meta.update(title=text, versions={text: text}, filename="")
    trace.table(SOURCES)["text"] = text
    log.stopped, log.unchecked = text, {text: text}
    log.finals[:] = [replace(final, name=text) for final in log.finals]
    log.containers[text] = []
    for position, step in enumerate(log.steps):
        if isinstance(step, Load):
            log.steps[position] = replace(
                step, name=text, snapshot=text, origins=(Origin(text, Site(text)),)
            )
        elif isinstance(step, Bind):
            step.name = text
    for call in log.calls:
        call.site = replace(call.site, function=text)
        call.raised = call.raised and Raised(call.raised.type, text)

    written = export(trace, name)
    assert written.verdict.reproduced
    assert not (tmp_path / "escaped").exists()
    if name.endswith(".ipynb"):
        header = nbformat.read(written, as_version=4).cells[0].source
        assert all(line.startswith("    ") for line in header.splitlines()[2:])

    log.calls[0].args = (Named("numpy", text),)
    with pytest.raises(FormatError, match="not a Python name"):
        export(trace, name)


def test_a_slow_replay_is_stopped(trace, tmp_path):
    verdict = export_replay(trace, tmp_path / "a.py", verify=True, timeout=0.01).verdict
    assert verdict.status == "undecided" and "longer timeout" in verdict.text


def test_the_magic(kernel, tmp_path):
    kernel.run("%%trace_api -q\nm = np.ones((2, 2))\nother = m + 1\nnp.linalg.inv(m)")
    reply = kernel.ok(f"%export_replay '{tmp_path}/a $b.ipynb' --reduce")
    assert "(2 calls of 3)" in reply.stdout and "Verified. The same failure" in reply.stdout
    assert (tmp_path / "a $b.ipynb").exists()
    assert "--verfy" in kernel.run("%export_replay a.py --verfy").stderr
    assert "There is no call 9" in kernel.run(f"%export_replay {tmp_path}/a.py --reduce 9").stderr


def test_the_command(trace, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    archive.save(trace, tmp_path / "run.gpudebug")
    assert main(["replay", "run.gpudebug", "a.py"]) == 0
    assert "Wrote a.py (6 calls)" in capsys.readouterr().out
    assert main(["replay", "run.gpudebug", "a.py", "--verify", "--timeout", "0.01"]) == 1
    assert main(["replay", "run.gpudebug"]) == 2
    assert "name the file to write" in capsys.readouterr().err


def test_a_segfault_is_recovered_reduced_and_reproduced(tmp_path):
    (tmp_path / "crash.py").write_text(
        "import numpy as np\n"
        "a = np.ones(2)\n"
        "unrelated = a * 2\n"
        "wild = np.lib.stride_tricks.as_strided(a, (2,), (1 << 46,))\n"
        "wild.sum()\n"
    )
    assert run_cli("run", "--api", "crash.py", cwd=tmp_path).returncode != 0
    finished = run_cli("replay", "--reduce", "error", "replay.py", cwd=tmp_path)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    assert "the process dies (Segmentation fault) in call 3 (sum, line 5)" in finished.stdout
    assert "unrelated" not in (tmp_path / "replay.py").read_text()
