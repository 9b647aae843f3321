import os
import subprocess
import sys
import threading
import weakref
from fractions import Fraction

import numpy as np
import pytest

import gpudebug
from gpudebug import read_vitals, set_vital, vitals_enabled
from gpudebug.store.tables.context import NOTES


def python(code, **environment):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


def own_lines():
    return [line for line in read_vitals().splitlines(True) if "CUDA.used" not in line]


def values(rec, name):
    return rec.vitals.query("name == @name")["value"].tolist()


def test_while_off_only_forced_vitals_are_kept(monkeypatch):
    monkeypatch.setenv("TORCH_VITAL", "")
    assert set_vital("a", "lost", "1") is False
    assert set_vital("a", "kept", "2", force=True) is True
    assert (vitals_enabled(), read_vitals()) == (False, "")
    monkeypatch.setenv("TORCH_VITAL", "1")
    assert own_lines() == ["[TORCH_VITAL] a.kept\t\t 2\n"]


@pytest.mark.parametrize("variable", ["GPUDEBUG_VITAL", "TORCH_VITAL"])
def test_any_text_in_either_variable_turns_them_on_for_good(monkeypatch, variable):
    monkeypatch.setenv(variable, "0")
    assert set_vital("Train", "lr", "old") is True
    monkeypatch.delenv(variable)
    assert set_vital("Train", "lr", "0.1 (warm up)") is True
    set_vital("a.b", "c.d", "")
    assert own_lines() == [
        "[TORCH_VITAL] Train.lr\t\t 0.1 (warm up)\n",
        "[TORCH_VITAL] a.b.c.d\t\t \n",
    ]


def test_the_lines_are_printed_at_exit_only_if_a_variable_is_set():
    unused = "[TORCH_VITAL] CUDA.used\t\t False\n"
    assert python("import gpudebug", TORCH_VITAL="1").stdout == unused
    late = (
        "import gpudebug, os; os.environ['GPUDEBUG_VITAL'] = 'y'; gpudebug.set_vital('a', 'b', 1)"
    )
    assert python(late).stdout == unused + "[TORCH_VITAL] a.b\t\t 1\n"
    off = python("import gpudebug, sys; gpudebug.set_vital('a', 'b', 1, True); print(*sys.modules)")
    assert not {"[TORCH_VITAL]", "numpy", "pandas", "psutil", "pynvml"} & set(off.stdout.split())
    assert "gpudebug" in off.stdout.split()


def test_a_recording_turns_them_on_and_keeps_each_value_with_its_type(tmp_path):
    given = ["x", "7", 2**70, 0.1, True, np.float32(0.5), np.array([[3]]), Fraction(1, 4), 1j]
    with gpudebug.record() as rec:
        assert vitals_enabled()
        with gpudebug.record() as inner:
            set_vital("Inner", "n", 1)
        assert all(set_vital("My", "v", value) for value in given)
    assert not vitals_enabled()
    expected = ["x", "7", 2**70, 0.1, True, 0.5, 3, 0.25, "1j"]
    for recording in (rec, gpudebug.load(rec.save(tmp_path / "r.gpudebug"))):
        assert [(type(v), v) for v in values(recording, "My")] == [(type(v), v) for v in expected]
    assert rec.vitals.query("name == 'My'")["number"].iloc[1] == 7
    assert (values(rec, "Inner"), values(inner, "Inner"), values(inner, "My")) == ([1], [1], [])
    assert "fault" not in set(rec._trace.table(NOTES)["kind"])


def test_vitals_share_the_clock_of_allocations():
    with gpudebug.record() as rec:
        first = np.ones(1001)
        set_vital("My", "step", 1)
        second = np.ones(1002)
    made = rec.events.query("action == 'allocate'").set_index("nbytes")["time_ns"]
    (time_ns,) = rec.vitals.query("name == 'My'")["time_ns"]
    assert made[first.nbytes] < time_ns < made[second.nbytes]


def test_an_array_is_read_at_once_and_not_kept():
    array = np.array([1.5])
    alive = weakref.ref(array)
    with gpudebug.record() as rec:
        set_vital("My", "loss", array)
        array[0] = 9
        del array
        assert alive() is None
    assert values(rec, "My") == [1.5]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("a", "b", np.ones(3)), r"a\.b cannot be an array of shape \(3,\)"),
        (("a", "b", [1]), r"a\.b cannot be a list"),
        (("a", 1, 1), "must be strings"),
    ],
)
def test_a_value_that_is_no_vital_is_refused_and_the_old_one_stays(monkeypatch, arguments, message):
    monkeypatch.setenv("TORCH_VITAL", "1")
    set_vital("a", "b", "old")
    with pytest.raises(TypeError, match=message):
        set_vital(*arguments)
    assert own_lines() == ["[TORCH_VITAL] a.b\t\t old\n"]


def test_threads_lose_nothing_and_the_history_ends_on_the_current_value():
    def count(thread):
        for step in range(300):
            set_vital("Own", f"t{thread}", step)
            set_vital("Shared", "v", f"{thread}:{step}")
            read_vitals()

    threads = [threading.Thread(target=count, args=(number,)) for number in range(4)]
    with gpudebug.record() as rec:
        for action in (threading.Thread.start, threading.Thread.join):
            list(map(action, threads))
        lines = own_lines()
    by_thread = rec.vitals.query("name == 'Own'").groupby("attr")["value"].agg(list)
    assert by_thread.tolist() == [list(range(300))] * 4
    assert f"[TORCH_VITAL] Shared.v\t\t {values(rec, 'Shared')[-1]}\n" in lines


def test_vitals_and_log_records_survive_a_kill():
    killed = python(
        "import gpudebug, os\n"
        "with gpudebug.record():\n"
        "    for step in range(50): gpudebug.set_vital('My', 'step', step)\n"
        "    gpudebug.get_logger('MINE').error('last words')\n"
        "    os.kill(os.getpid(), 9)"
    )
    assert killed.returncode == -9
    rec = gpudebug.recover()
    assert values(rec, "My") == list(range(50))
    assert rec.logs["message"].tolist() == ["last words"]


@pytest.mark.cupy
def test_cuda_used_turns_true_with_the_first_use_of_a_gpu():
    run = python(
        "from tests.support import cuda_on_host; cuda_on_host.install_unless_real()\n"
        "import cupy, gpudebug, numpy\n"
        "with gpudebug.record() as rec:\n"
        "    print(gpudebug.read_vitals(), end='')\n"
        "    gpudebug.set_vital('My', 'v', cupy.asarray(numpy.array([2.5])))\n"
        "print(rec.vitals.query('name == \"CUDA\"').value.tolist())",
        TORCH_VITAL="1",
    )
    assert run.stdout.splitlines() == [
        "[TORCH_VITAL] CUDA.used\t\t False",
        "['False', 'true']",
        "[TORCH_VITAL] CUDA.used\t\t true",
        "[TORCH_VITAL] My.v\t\t 2.5",
    ], run.stderr
