"""CuPy's copies and waits, from the call to `rec.transfers`. `make test-gpu` runs these too."""

import io
import signal
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import gpudebug
from gpudebug.capture import _recorder
from gpudebug.store.tables.transfers import TRANSFERS
from tests.support.findings import alarms, only
from tests.support.notes import notes
from tests.support.subprocesses import run_python, start_python

COLUMNS = ["worker", "filename", "lineno", "source", "kind", "count", "nbytes", "wait_ns"]


def by_source(rec):
    assert notes(rec, "fault") == []
    rows = rec.transfers.groupby(["source", "kind"])[["count", "nbytes"]].sum()
    return {place: tuple(sums) for place, sums in rows.iterrows()}


def one_of_each(cp, x, host):
    bool(x[0] < 1)
    float(x[1])
    print(x, file=io.StringIO())
    x[x > 3]
    y = cp.asarray(host)
    y.set(host)
    x[[1, 2]]
    cp.asnumpy(y)
    cp.cuda.Device().synchronize()
    cp.cuda.get_current_stream().synchronize()
    cp.cuda.get_current_stream().record().synchronize()
    y.copy() / 0  # no transfer, though the checks read its NaN


@pytest.mark.parametrize("option", ["", "api", "tensors", "check", "against_numpy"])
def test_hidden_transfers_are_counted_by_line_and_ours_are_not(computing, cp, option):
    x, host = cp.asarray(np.arange(8.0)), np.zeros(100)
    with gpudebug.record(**({option: True} if option else {})) as rec:
        for _ in range(2):
            one_of_each(cp, x, host)
    found = by_source(rec)
    assert found.pop(("x[x > 3]", "to_host"))[0] == 2  # the size of a count is CuPy's choice
    assert found == {
        ("bool(x[0] < 1)", "to_host"): (2, 2),
        ("float(x[1])", "to_host"): (2, 16),
        ("print(x, file=io.StringIO())", "to_host"): (2, 128),
        ("y = cp.asarray(host)", "to_device"): (2, 1600),
        ("y.set(host)", "to_device"): (2, 1600),
        ("x[[1, 2]]", "to_device"): (2, 32),
        ("cp.asnumpy(y)", "to_host"): (2, 1600),
        ("cp.cuda.Device().synchronize()", "wait"): (2, 0),
        ("cp.cuda.get_current_stream().synchronize()", "wait"): (2, 0),
        ("cp.cuda.get_current_stream().record().synchronize()", "wait"): (2, 0),
    }


def test_the_runtimes_own_functions_and_unblocking_copies(cp):
    runtime, x, host = cp.cuda.runtime, cp.zeros(64, "u1"), np.zeros(64, "u1")
    device, there = x.data.ptr, host.ctypes.data
    with gpudebug.record() as rec:
        runtime.memcpy(there, device, 10, runtime.memcpyDeviceToHost)
        runtime.memcpyAsync(device, there, size=20, kind=runtime.memcpyHostToDevice, stream=0)
        runtime.memcpy2D(there, 8, device, 8, 4, 3, runtime.memcpyDeviceToHost)
        runtime.memcpy(device, device + 32, 32, runtime.memcpyDeviceToDevice)
        x.get(blocking=False)
        runtime.streamSynchronize(0)
        with pytest.raises(TypeError):
            runtime.memcpy(there, device, "many")
    rows = rec.transfers.sort_values("lineno")[["kind", "count", "nbytes"]]
    assert rows.to_numpy().tolist() == [
        ["to_host", 1, 10],
        ["to_device", 1, 20],
        ["to_host", 1, 12],
        ["to_host", 1, 64],
        ["wait", 1, 0],
    ]


def test_a_copys_wait_is_in_its_row_even_among_threads(cp, host_cuda):
    x, host_cuda.wait_s = cp.zeros(4, "u1"), 0.001

    def read():
        for _ in range(10):
            x.get()

    threads = [threading.Thread(target=read) for _ in range(3)]
    with gpudebug.record() as rec:
        for step in (threading.Thread.start, threading.Thread.join):
            list(map(step, threads))
    assert by_source(rec) == {("x.get()", "to_host"): (30, 120)}
    assert rec.transfers["wait_ns"].item() >= 30e6


def test_nested_recordings_each_count_their_own_and_survive_saving(cp, tmp_path):
    x = cp.zeros(4, "u1")
    with gpudebug.record() as outer:
        with gpudebug.record() as inner:
            x.get()
        x.get()
        assert outer.transfers["count"].sum() == 2  # while it runs
        x.get()
    x.get()
    assert [rec.transfers["count"].sum() for rec in (inner, outer)] == [1, 3]
    outer.save(tmp_path / "saved.gpudebug")
    assert gpudebug.load(tmp_path / "saved.gpudebug").transfers.equals(outer.transfers)


def test_an_old_recording_has_the_columns(cp):
    old = gpudebug.load(Path(__file__).parents[2] / "fixtures/recordings/version_1.gpudebug")
    with gpudebug.record() as rec:
        cp.zeros(1).get()
    assert old.transfers.empty and list(old.transfers.columns) == COLUMNS
    assert old.transfers.dtypes.equals(rec.transfers.dtypes)


def test_a_long_run_stays_small_and_its_totals_exact(cp):
    x, out = cp.zeros(4, "u1"), np.zeros(4, "u1")
    with gpudebug.record(max_disk_bytes=1 << 20) as rec:
        for _ in range(5000):
            x.get(out=out)
            cp.cuda.runtime.deviceSynchronize()
    assert by_source(rec) == {
        ("x.get(out=out)", "to_host"): (5000, 20_000),
        ("cp.cuda.runtime.deviceSynchronize()", "wait"): (5000, 0),
    }
    assert len(rec._trace.table(TRANSFERS)) < 600 and notes(rec, "dropped", "info") == []


def test_too_many_lines_for_the_bound_keep_their_total(cp):
    code = compile("wait()\n" * 700, "many.py", "exec")
    with gpudebug.record(max_disk_bytes=1 << 20) as rec:
        exec(code, {"wait": cp.cuda.runtime.deviceSynchronize})
    assert rec.transfers["count"].sum() == 700 and len(rec.transfers) < 700
    only(rec, "info", "have lost their lines")


def test_a_loop_in_a_cell_is_warned_about(cupy_kernel):
    cupy_kernel.ok("x = cp.zeros(8)\nif host_cuda: host_cuda.wait_s = 0.001")
    cell = "%%trace_alloc -o rec\nfor i in range({}):\n    if x[0]: break\nx"
    text = cupy_kernel.ok(cell.format(cupy_kernel.eval("200 if host_cuda else 20_000"))).text
    assert "line 3 made 20" in text and "copies to the host" in text and "cupy.where" in text
    assert cupy_kernel.eval("rec.findings.loc[0, ['severity', 'kind', 'lineno']].tolist()") == [
        "warning",
        "transfer",
        3,
    ]


@pytest.mark.cupy
def test_a_killed_process_keeps_its_transfers_and_its_child_adds_none():
    killed = start_python("""
        import os, gpudebug
        from tests.support import cuda_on_host
        cuda_on_host.install_unless_real()
        with gpudebug.record():
            import cupy as cp
            x = cp.zeros(3)
            for _ in range(7):
                x.get()
            if not os.fork():
                try:
                    x.get()
                finally:
                    os._exit(0)
            os.wait()
            os.kill(os.getpid(), 9)
    """)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    rows = gpudebug.recover().transfers
    assert rows[["lineno", "count", "nbytes"]].to_numpy().tolist() == [[9, 7, 168]]


@pytest.mark.cupy
def test_the_hooks_fit_cupy_as_it_is_shipped():
    """With no stand-in. Without a GPU the calls fail, but they have still been made."""
    printed = run_python("""
        import contextlib, cupy as cp, gpudebug
        with gpudebug.record() as rec:
            for wait in (cp.cuda.runtime.deviceSynchronize, cp.cuda.Stream.null.synchronize):
                with contextlib.suppress(cp.cuda.runtime.CUDARuntimeError):
                    wait()
        print(rec.transfers[["kind", "count"]].to_numpy().tolist(), "not traced" in rec.report())
    """)
    assert printed == "[['wait', 2]] False"


def test_a_cupy_that_does_not_fit_is_left_alone_and_reported(cp, monkeypatch):
    capsules = sys.modules["cupy_backends.cuda.api.runtime"].__pyx_capi__
    monkeypatch.setitem(capsules, "eventSynchronize", capsules["memcpy"])
    with gpudebug.record() as rec:
        assert cp.zeros(2).get().tolist() == [0, 0]
    assert rec.transfers.empty and alarms(rec) == []
    assert "eventSynchronize" in only(rec, "not_checked", "copies and waits of CuPy").message


def test_wrong_arguments_are_refused(cp, tmp_path):
    runtime = sys.modules["cupy_backends.cuda.api.runtime"]
    recorder, tables = _recorder.Recorder(bytes(tmp_path), None), (runtime.__pyx_capi__, {})
    with pytest.raises(ValueError, match="no name"):
        recorder.watch_cupy_transfers(b"", *tables)
    with pytest.raises(LookupError, match="none of its modules"):
        recorder.watch_cupy_transfers(bytes(tmp_path), *tables)
    recorder.close()
    with pytest.raises(ValueError, match="closed"):
        recorder.watch_cupy_transfers(b"/", *tables)


@pytest.mark.gpu
def test_the_time_blocked_is_the_kernels(cp):
    spin = "long long start = clock64(); while (clock64() - start < 200000000); y = 1"
    kernel, y = cp.ElementwiseKernel("", "int32 y", spin, "spin"), cp.zeros(1, "i4")
    kernel(y).get()
    start, end = cp.cuda.Event(), cp.cuda.Event()
    with gpudebug.record() as rec:
        start.record()
        kernel(y)
        end.record()
        y.get()
    kernel_ns = 1e6 * cp.cuda.get_elapsed_time(start, end)
    assert rec.transfers["wait_ns"].item() > kernel_ns / 2
