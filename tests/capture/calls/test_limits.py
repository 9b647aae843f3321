"""Caps, crashes, forks and damaged logs."""

import contextlib
import errno
import os
import random
import signal
import subprocess
import sys

import numpy as np
import pytest

import gpudebug
from gpudebug.analysis.calls import calls_table, findings
from gpudebug.analysis.memory.blocks import blocks_table
from gpudebug.capture.calls.tracer import Tracer
from gpudebug.errors import FormatError
from gpudebug.store.calls import Load, read_calls
from gpudebug.store.calls.encoding import LOG_BLOB
from gpudebug.store.trace import Trace
from tests.support.findings import command_in, only
from tests.support.traced_calls import traced

LOOP = "a = np.zeros(2)\nfor _ in range(50): a = a + 1"


def test_past_the_cap_on_calls_the_cell_runs_on():
    run = traced(LOOP, max_calls=10)
    assert list(run.namespace["a"]) == [50, 50]
    assert (len(run.log.calls), run.log.complete, run.log.finals) == (10, False, [])
    assert findings(run.trace)[0].headline == (
        "Tracing stopped after 10 calls: their number reached 10 (--max-calls)."
    )
    assert traced(LOOP, max_calls=51).log.complete


@pytest.mark.parametrize("big", ["np.ones(10_000)", "[1.0] * 10_000"])
def test_past_the_cap_on_saved_bytes_the_cell_runs_on(big):
    run = traced(
        "a = np.ones(2); b = np.sum(big); c = a * b", f"big = {big}", max_saved_bytes="10KiB"
    )
    assert list(run.namespace["c"]) == [10_000] * 2
    assert len(run.log.calls) == 1
    assert "(--max-saved-bytes)" in findings(run.trace)[0].headline


def test_a_fault_of_ours_stops_tracing_and_not_the_cell(monkeypatch):
    monkeypatch.setattr(Tracer, "argument", lambda *_: 1 / 0)
    namespace = {"done": []}
    with pytest.raises(AssertionError, match="Tracing calls failed: ZeroDivisionError"):
        traced("done.append(old + 1)", "old = np.ones(1)", namespace)
    assert namespace["done"] == [2]


def test_after_a_segfault_the_log_ends_with_the_fatal_call(tmp_path):
    script = tmp_path / "crash.py"
    script.write_text(
        "import pickle, resource, numpy as np\n"
        "resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"
        "old = pickle.loads(pickle.dumps(np.arange(4.0)))\n"
        "wild = np.lib.stride_tricks.as_strided(np.ones(1), (4,), (1 << 44,))[:]\n"
        "np.add(wild, old)\n"
    )
    done = subprocess.run([sys.executable, "-m", "gpudebug", "run", "--api", script])
    assert done.returncode == -signal.SIGSEGV
    recording = gpudebug.recover()
    log = read_calls(recording._trace)
    assert (str(log.calls[-1].target), log.calls[-1].finished) == ("numpy.add", False)
    (load,) = (step for step in log.steps if type(step) is Load)
    assert list(log.read(load.data).view(float)) == [0, 1, 2, 3]
    assert only(recording, "crash", "The process died in").op == "numpy.add"
    (tmp_path / "replay").mkdir()
    with contextlib.chdir(tmp_path / "replay"):
        eval(command_in(recording.report()))
    assert "np.add(wild, old)" in (tmp_path / "replay/crash.py").read_text()


def test_a_forked_child_leaves_the_log_alone():
    run = traced(
        "if not (pid := os.fork()):\n    np.ones(1) + 1\n    os._exit(0)\n"
        "status = os.waitpid(pid, 0)[1]\nnp.zeros(1)",
        namespace={"os": os},
    )
    assert run.namespace["status"] == 0
    assert [str(call.target) for call in run.log.calls] == ["numpy.zeros"]


def test_an_inner_recording_leaves_calls_to_the_outer():
    run = traced(
        "with gpudebug.record(api=True) as inner: np.ones(1)", namespace={"gpudebug": gpudebug}
    )
    assert len(run.log.calls) == 1
    assert "enclosing recording" in run.namespace["inner"].report()


def test_saving_keeps_the_log(tmp_path):
    run = traced("b = old * 2", "old = np.arange(3)")
    loaded = gpudebug.load(gpudebug.Recording(run.trace).save(tmp_path / "run"))._trace
    assert read_calls(loaded).steps == run.log.steps
    assert read_calls(loaded).data.tobytes() == run.log.data.tobytes()


def with_log(data):
    return Trace(blobs={LOG_BLOB: lambda: np.frombuffer(data, np.uint8)})


def test_a_log_cut_anywhere_gives_its_first_calls():
    run = traced(
        "a = np.ones(2); b = old[0] + np.random.rand(2); c = a[1:], 'é'", "old = np.ones(2)"
    )
    data = run.trace.blob(LOG_BLOB).tobytes()
    expected = [call.args for call in run.log.calls]
    for length in range(0, len(data), 7):
        log = read_calls(with_log(data[:length]))
        assert [call.args for call in log.calls] == expected[: len(log.calls)]
        assert not log.complete


def test_a_damaged_log_is_read_or_refused():
    data = traced(
        LOOP.replace("50", "3") + "; np.sum([old, a], axis=0)", "old = np.ones(2)"
    ).trace.blob(LOG_BLOB)
    rng, refused = random.Random(0), 0
    for _ in range(500):
        damaged = bytearray(data)
        damaged[rng.randrange(len(data))] = rng.randrange(256)
        try:
            trace = with_log(bytes(damaged))
            calls_table(trace)
        except FormatError as error:
            refused += "call log" in str(error)
    assert refused > 50


def test_a_call_that_outlasts_its_recording_tags_no_later_allocations():
    first = traced(
        """
        def work():
            np.apply_along_axis(lambda v: inside.set() or go.wait(), 0, np.ones(1))
            np.ones(1000)
        thread = threading.Thread(target=work); thread.start(); inside.wait()
        """,
        "import threading; inside, go = threading.Event(), threading.Event()",
    )
    assert not first.log.calls[-1].finished
    second = traced("go.set(); thread.join()", namespace=first.namespace, api=False)
    assert blocks_table(second.trace).query("nbytes == 8000")["call_id"].isna().tolist() == [True]


def test_a_full_disk_stops_tracing_and_not_the_cell(monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "pwrite", full)
    run = traced("b = old + 1", "old = np.ones(1)")
    assert run.namespace["b"] == 2
    assert "No space left" in findings(run.trace)[0].headline
