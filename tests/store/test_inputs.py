"""No command overwrites its input."""

import os
from pathlib import Path

import numpy as np
import pytest

import gpudebug
from gpudebug.cli import main
from gpudebug.errors import UsageError
from gpudebug.views.export import WRITERS
from tests.support import dumps

RMM_LOG = "Thread,Time,Action,Pointer,Size,Stream\n7,10:35:17.489833,allocate,0x7f00,1024,0\n"


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(path):
    def work():
        return np.arange(3.0)

    with gpudebug.record(keep_all=True) as rec:
        work()
    return rec.save(path)


def spellings(path):
    Path(f"soft{path.suffix}").symlink_to(path)
    Path(f"hard{path.suffix}").hardlink_to(path)
    Path("here").symlink_to(".")
    links = [f"soft{path.suffix}", f"hard{path.suffix}"]
    return [str(path), str(path.absolute()), f"here/{path}", f"missing/../{path}", *links]


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def assert_refused(capsys, *words):
    before = contents()
    assert main([*map(str, words)]) == 2
    assert "would overwrite the input" in capsys.readouterr().err
    assert contents() == before


def test_a_recording_is_not_exported_over_itself(capsys):
    path = save("x.gpudebug")
    for name in spellings(path):
        assert_refused(capsys, "report", path, "--html", name)
    assert_refused(capsys, "report", "soft.gpudebug", "--html", path)
    for format in WRITERS:
        assert_refused(capsys, "export", path, path, "--format", format)


def test_a_recording_can_be_saved_again_over_itself():
    path = save("x.gpudebug")
    assert len(gpudebug.load(gpudebug.load(path).save(path)).calls) == 1


def test_the_files_behind_a_name_or_a_folder_count(capsys, monkeypatch, tmp_path):
    Path("logs").mkdir()
    for device in (0, 1):
        Path(f"logs/a.dev{device}.csv").write_text(RMM_LOG)
    for source in ("logs/a.csv", "logs", "logs/*.csv"):
        assert_refused(capsys, "export", source, "logs/a.csv")  # which is a file for each device
        assert_refused(capsys, "export", source, "logs/a.dev1.csv", "--format", "perfetto")
    rec = gpudebug.load("logs/a.dev0.csv")
    monkeypatch.chdir("logs")
    with pytest.raises(UsageError, match="overwrite the input"):
        rec.save("a.dev0.csv")
    assert rec.save("a.gpudebug") == rec.save("a.gpudebug")


def test_a_dump_folder_keeps_its_dumps_and_takes_other_files(capsys):
    x = np.ones(3, "f4")
    dumps.write_iteration(Path("tree"), [("Default/Log-op1", [x], [x])])
    for file in contents():
        assert_refused(capsys, "report", "tree", "--html", file)
    assert [main(["report", "tree", "--html", "tree/page.html"]) for _ in range(2)] == [0, 0]
    Path("plain").mkdir()
    for name in "ab":
        np.save(f"plain/{name}.npy", x)
    assert_refused(capsys, "export", "plain", "plain", "--format", "npy")


def test_a_replay_spares_the_recording_under_either_of_its_names(capsys):
    written = gpudebug.load(save("x.gpudebug")).export_replay("r.py")
    for path in (written.data_path, written.path):
        before = save(path).read_bytes()
        assert main(["replay", str(path), "r.py"]) == 2
        assert path.read_bytes() == before
        path.unlink()


def test_run_spares_the_script_and_its_arguments(capsys):
    (script := Path("job.py")).write_text("print('ran')")
    for name in spellings(script):
        if not name.startswith("missing"):
            assert_refused(capsys, "run", "-o", name, script)
    for name in ("data.npy", "log.host.csv"):
        Path(name).write_text("data")
    assert_refused(capsys, "run", "-o", "data.npy", script, "data.npy")
    assert_refused(capsys, "run", "-o", "data.npy", script, "--data=./data.npy")
    assert_refused(capsys, "run", "--log-file", "log.csv", script, "log.host.csv")


def test_the_recorded_code_is_spared():
    (script := Path("job.py").absolute()).write_text(
        "with gpudebug.record(save=target) as rec:\n    pass"
    )
    code, names = compile(script.read_text(), script, "exec"), {"gpudebug": gpudebug}
    before = contents()
    with pytest.raises(UsageError, match="overwrite the input"):
        exec(code, names | {"target": "job.py"})
    exec(code, names := names | {"target": None})
    for write in (names["rec"].save, lambda path: names["rec"].export(path, "html")):
        with pytest.raises(UsageError, match="overwrite the input"):
            write("job.py")
    assert contents() == before


def test_a_magic_spares_its_notebook(kernel, tmp_path):
    (notebook := tmp_path / "mine.ipynb").write_text("{}")
    kernel.ok(f"__vsc_ipynb_file__ = {os.fspath(notebook)!r}")
    assert "overwrite the input" in kernel.run(f"%%trace_alloc --save {notebook}\n1").error
    assert notebook.read_text() == "{}"
