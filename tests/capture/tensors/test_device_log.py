"""Batches, copies, the lane, and the rules of a real GPU."""

import threading

import numpy as np
import pandas as pd
import pytest

from gpudebug.capture.tensors import checker, lane, log, workspace
from gpudebug.errors import NonFiniteError
from gpudebug.recording import Recording
from tests.support import cuda_on_host
from tests.support.findings import alarms, only
from tests.support.notes import notes
from tests.support.traced_calls import checked, traced

FLOATS = "def floats(*values): return cp.asarray(np.array(values, 'f4'))\n"
FLUSH = "from gpudebug.capture.session import active\nflush = lambda: active[-1].flush()\n"


@pytest.fixture
def run(cp, computing, monkeypatch):
    monkeypatch.setattr(log, "BATCH_NS", 10**12)

    def run(source, before="", namespace=(), **options):
        return checked(
            source, FLOATS + FLUSH + before, namespace={"cp": cp, **dict(namespace)}, **options
        )

    return run


def made(machine, *names):
    return sum(called in names for called, _ in machine.calls)


def waits(machine):
    return made(machine, "streamSynchronize", "eventSynchronize", "deviceSynchronize", "memcpy")


def test_the_first_nan_keeps_its_tensors_though_they_are_gone_by_the_fetch(run):
    rec = run("x = a - 2\ncp.sqrt(x, out=x)\nx *= 2", "a = floats(3, 1, 6)")
    row = rec.first_nonfinite()
    assert (row.op, row.device, row.first_index, row.input_values) == (
        "sqrt",
        "cuda:0",
        (1,),
        (-1,),
    )
    np.testing.assert_array_equal(rec.tensor(row.name - 1), [1, -1, 4])
    np.testing.assert_array_equal(rec.tensor(row.name), [1, np.nan, 2])
    assert rec.tensors["max"].tolist() == [6, 4, 4, 2, 2, 4]
    assert not notes(rec, "dropped")


def test_tensors_too_large_to_copy_are_read_while_they_are_there(run, monkeypatch):
    monkeypatch.setattr(workspace, "TOTAL_BYTES", 5 << 20)
    rec = run("y = cp.sqrt(x)", "x = np.ones(300_000, 'f4'); x[-5] = -2; x = cp.asarray(x)")
    row = rec.first_nonfinite()
    assert (row.first_index, row.input_values) == ((299_995,), (-2,))
    assert np.isnan(rec.tensor(row.name)).sum() == 1


def test_stop_on_nan_does_not_wait_for_a_batch(run):
    source = "for i in range(20):\n    y = cp.sqrt(x - i)"
    with pytest.raises(NonFiniteError, match=r"\(x - i\)\[0\] was -1"):
        run(source, "x = floats(9)", stop_on_nan=True)


STENCIL = """
for step in range({steps}):
    lap = u[:-2] - 2 * u[1:-1] - -1 * u[2:]
    u[1:-1] -= {rate} * lap
"""


@pytest.fixture(params=["in the lane", "in Python"])
def either_way(request, monkeypatch):
    if request.param == "in Python":
        monkeypatch.setattr(lane.Lane, "open", lambda *_: None)


@pytest.mark.parametrize("size", [16, 2_000_000])
def test_a_loop_does_not_wait_for_each_call(cp, host_cuda, either_way, size):
    """With kernels that compute nothing, so that large arrays take no time."""
    counts = []
    for steps in (10, 110):
        host_cuda.calls.clear()
        source, before = STENCIL.format(steps=steps, rate=-0.1), f"u = cp.zeros({size}, 'f4')"
        checked(source, before, namespace={"cp": cp})
        counts.append(np.array([waits(host_cuda), made(host_cuda, "launchKernel")]))
    wait_count, launch_count = (counts[1] - counts[0]) / (100 * 11)
    assert wait_count < 0.05 and launch_count < 3


def test_a_healthy_call_in_a_loop_does_not_reach_python(cp, host_cuda, monkeypatch):
    seen, real = [], checker.Checker.before
    monkeypatch.setattr(checker.Checker, "before", lambda *args: seen.append(1) or real(*args))
    rec = checked(STENCIL.format(steps=50, rate=-0.1), "u = cp.zeros(9)", namespace={"cp": cp})
    assert len(seen) <= 4 * 11
    assert only(rec, "coverage", "No NaN or inf in 550 calls.").severity == "note"


def test_the_lane_gives_the_rows_and_the_findings_that_python_does(run, monkeypatch):
    source = STENCIL.format(steps=40, rate=1e3) + "v = cp.sqrt(u[::-1][:, None] * u[:3])"
    before = "u = floats(0, 1, 0, 3, 0, 0)"
    ours = run(source, before)
    monkeypatch.setattr(lane.Lane, "open", lambda *_: None)
    theirs = run(source, before)
    columns = ours.tensors.columns.difference(["time_ns", "filename", "kept"])
    pd.testing.assert_frame_equal(ours.tensors[columns], theirs.tensors[columns])
    first, other = ours.first_nonfinite(), theirs.first_nonfinite()
    assert first.step > 5 and first.name == other.name and first.input_values == other.input_values
    np.testing.assert_array_equal(ours.tensor(first.name - 1), theirs.tensor(first.name - 1))
    assert alarms(ours) == alarms(theirs) == [("error", "nan")]


@pytest.mark.parametrize("line", ["y = cp.sqrt(x - i)", "y = x - i; cp.sqrt(y, out=y)"])
@pytest.mark.parametrize(("size", "is_kept"), [(9, True), (30_000, True), (400_000, False)])
def test_a_late_nan_in_a_loop_has_its_inputs(run, either_way, monkeypatch, line, size, is_kept):
    monkeypatch.setattr(workspace, "TOTAL_BYTES", 9 << 20)
    before = f"x = np.full({size}, 20, 'f4'); x[7] = 5.5; x = cp.asarray(x)"
    rec = run(f"for i in range(8):\n    {line}", before)
    row = rec.first_nonfinite()
    assert (row.op, row.step, row.first_index, row.kept) == ("sqrt", 6, (7,), is_kept)
    assert row.input_values == (-0.5,) or ("out" in line and not is_kept)  # no room for a copy
    if is_kept:
        assert rec.tensor(row.name - 1)[[0, 7]].tolist() == [14, -0.5]


def test_missing_values_in_a_loop_are_a_note(run, either_way):
    rec = run("for i in range(30):\n    x = x * 2 - 1", "x = floats(1, np.nan)")
    assert alarms(rec) == [] and "only passed through" in only(rec, "nan").message


def test_integers_that_wrap_late_in_a_loop(run, either_way):
    before = "x = cp.asarray(np.array([9, 200], 'u2'))"
    rec = run("for i in range(600):\n    x = x - 1", before)
    message = only(rec, "integer_overflow").message
    assert "wrapped around in uint16: -1 " in message and "run 10 of" in message


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("y = x - (5 + 5 * (i == 8))", "-1 does not fit"),
        ("y = x - dark[int(i == 8)]", "1 of 2 values is wrong"),
    ],
)
def test_integers_that_wrap_once_when_their_values_are_gone(run, source, said):
    before = "x, *dark = (cp.asarray(np.array(v, 'u2')) for v in ([9, 200], [1, 2], [10, 3]))"
    finding = only(run(f"for i in range(12):\n    {source}", before), "integer_overflow")
    assert said in finding.message and "run 9 of" in finding.message


def test_float32_that_becomes_float64_is_a_note(run):
    rec = run(
        "y = x * 2\nz = x * wide\nw = x.astype('f8')", "x = floats(1, 2); wide = x.astype('f8')"
    )
    note = only(rec, "promotion")
    assert (note.severity, note.lineno) == ("note", 2)
    assert "float32 data (x) into float64" in note.message and "wide has 64 bits" in note.message


def test_scratch_memory_is_bounded_unrecorded_and_given_back(run, cp, host_cuda, pool):
    x, ours = cp.asarray(np.ones(1, "f4")), []
    blocks = set(host_cuda.blocks)

    def look():
        ours.extend(size for at, (_, size, *_) in host_cuda.blocks.items() if at not in blocks)

    rec = run("for i in range(9):\n    x *= 2\nlook()", namespace={"x": x, "look": look})
    assert sorted(ours) == [4 * 2**20, 32 * 2**20]
    assert set(host_cuda.blocks) == blocks
    assert (len(rec.events.query("allocator == 'cupy'")), pool.total_bytes()) == (0, 512)


@pytest.mark.parametrize(("free_mib", "measured"), [(8, True), (1, False)])
def test_a_full_device(run, host_cuda, free_mib, measured):
    before = f"x = floats(5); machine.capacity[0] = machine.used() + {free_mib} * 2**20"
    rec = run("for i in range(9):\n    y = cp.sqrt(x - i)", before, {"machine": host_cuda})
    assert rec.tensors["nan_count"].notna().all() == measured
    if measured:
        assert rec.first_nonfinite().input_values == (-1,)
    else:
        assert "no room" in notes(rec, "dropped")[0]
        assert "No NaN" not in rec.report()


def test_nothing_goes_into_a_graph(run, host_cuda):
    source = """
    def double(x):
        for _ in range(6):
            x *= 2
    double(x)
    with cp.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        double(x)
        stream.end_capture()
    """
    rec = run(source, "x = floats(1)")
    assert host_cuda.captured == ["launchKernel"] * 6
    assert rec.tensors["max"].notna().tolist() == [True] * 12 + [False] * 12
    assert "capturing" in rec.tensors["note"].iloc[-1]
    assert not notes(rec, "dropped")


def test_nothing_is_freed_while_a_capture_outlasts_the_recording(run, cp, host_cuda):
    held = []
    with cp.cuda.Stream(non_blocking=True) as stream:
        source = "x *= 2\nflush()\nstream.begin_capture()\nheld.append(machine.used())"
        x = cp.asarray(np.ones(1, "f4"))
        run(source, namespace={"x": x, "stream": stream, "held": held, "machine": host_cuda})
        assert [host_cuda.used()] == held
        stream.end_capture()


def test_no_call_follows_a_sticky_error_and_fetched_statistics_stay(run, host_cuda):
    source = """
    for i in range(12):
        if i == 6:
            flush()
            machine.sticky_error = error
        if i == 7:
            machine.calls.clear()
        x[:]
    seen.append(len(machine.calls))
    """
    seen, error = [], cuda_on_host.ILLEGAL_ADDRESS
    rec = run(source, "x = floats(1)", {"machine": host_cuda, "error": error, "seen": seen})
    assert seen == [0]
    assert rec.tensors["max"].tolist()[:12] == [1] * 12
    assert "cudaErrorIllegalAddress" in notes(rec, "dropped")[0]


def test_a_cell_that_ends_in_a_sticky_error_is_not_fetched(cp, computing, host_cuda):
    error = cp.cuda.runtime.CUDARuntimeError(cuda_on_host.ILLEGAL_ADDRESS)
    namespace = {"x": cp.asarray(np.ones(1, "f4")), "machine": host_cuda, "error": error}
    run = traced("x *= 2\nmachine.calls.clear()\nraise error", "", namespace, tensors=True)
    assert not host_cuda.calls
    assert len(Recording(run.trace).tensors) == 2


@pytest.mark.parametrize("first", ["cp.cuda.Stream(non_blocking=True)", "cp.cuda.Stream.null"])
def test_an_array_is_read_after_its_last_writer(run, host_cuda, first):
    source = f"""
    with {first}:
        for _ in range(6):
            x *= 2
    assert not any(name == "streamWaitEvent" for name, _ in machine.calls)
    with cp.cuda.Stream(non_blocking=True):
        x[:1]
    """
    run(source, "x = floats(1, 2)", {"machine": host_cuda})
    assert made(host_cuda, "streamWaitEvent") >= 1


def test_only_the_arrays_device_and_the_users_thread_are_used(run, cp, host_cuda):
    cp.cuda.runtime.setDevice(1)
    try:
        rec = run("for _ in range(6):\n    x *= 2", "x = floats(1)")
        assert host_cuda.contexts == {1}
        assert {thread for _, thread in host_cuda.calls} == {threading.get_ident()}
    finally:
        cp.cuda.runtime.setDevice(0)
    assert set(rec.tensors["device"]) == {"cuda:1"}
