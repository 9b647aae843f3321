import inspect
import sys
import time

import numpy as np
import pytest

import gpudebug
from gpudebug import libraries
from gpudebug.capture import session
from gpudebug.capture.options import Options
from gpudebug.formats.torch_history import overlap
from gpudebug.heap.handle import Handle
from gpudebug.heap.search import collector_paused
from gpudebug.libraries.torch import history_switch
from gpudebug.libraries.torch import probe as torch_probe
from gpudebug.store import folder, imported
from gpudebug.store.tables.context import NOTES
from gpudebug.store.tables.segments import DEVICE_FREE
from tests.support.findings import only

torch = pytest.importorskip("torch")
MIB = 1 << 20


@pytest.fixture
def cuda(monkeypatch):
    from tests.support.torch_allocator import Allocator

    if torch.backends.cuda.is_built():
        pytest.skip("the stand-in allocator needs a CPU build of PyTorch")
    monkeypatch.setattr(torch_probe, "_callback_queued", False)
    monkeypatch.setattr(session, "POLL_INTERVAL_S", 3600)  # tests decide when to drain
    return Allocator(monkeypatch)


def totals(recording, *columns):
    assert "fault" not in set(recording._trace.table(NOTES)["kind"]), recording.report()
    rows = recording.summary().query("allocator == 'torch'")
    return rows[list(columns or ("start_bytes", "peak_bytes", "end_bytes"))].values.tolist()


def test_what_a_snapshot_imports_is_imported_before_polling_starts(cuda, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch._inductor", None)  # makes the import fail
    with gpudebug.record() as recording:
        pass
    assert (
        only(recording, "internal_error", "import of torch._inductor halted").severity == "warning"
    )


def test_vitals_alone_leave_the_history_off(cuda):
    cuda.allocate(100)
    vitals_only = session.Session(Options(allocations=False))
    vitals_only.start({})
    enabled = cuda.enabled
    vitals_only.stop()
    assert not enabled


def test_events_share_the_clock_and_the_lines(cuda, tmp_path):
    older, stays = cuda.allocate(100), cuda.allocate(7)
    with gpudebug.record() as recording:
        np.empty(1111, "u1")
        time.sleep(0.001)
        line = inspect.currentframe().f_lineno + 1
        block = cuda.allocate(3 * MIB)
        cuda.allocate(50, device=1)
        recording.flush()
        np.empty(2222, "u1")
        time.sleep(0.001)
        cuda.free(older)
        cuda.fail(9 * MIB, device_free=5)
        cuda.free(block)
        cuda.empty_cache()

    for each in (recording, gpudebug.load(recording.save(tmp_path / "saved.gpudebug"))):
        events = each.events
        sizes = [1111, 1111, 3 * MIB, 50, 2222, 2222, 100, 9 * MIB, 3 * MIB]
        assert events["nbytes"].tolist() == sizes
        assert events.loc[2, "lineno"] == line
        assert events.loc[2, "source"] == "block = cuda.allocate(3 * MIB)"
        assert totals(each) == [[107, 107 + 3 * MIB, 7], [0, 50, 50]]
        assert totals(each, "peak_reserved_bytes", "reserved_bytes")[0] == [8 * MIB, 2 * MIB]
        assert each._trace.table(DEVICE_FREE)[["seq", "free_bytes"]].values.tolist() == [[7, 5]]
        assert each.segments["address"].iloc[0] == stays
        assert not [name for name in [*each._trace.tables, *each._trace.blobs] if "import" in name]
    assert not cuda.enabled


def verdict_on_a_temporary(cuda, monkeypatch, cupy_handles=lambda graph: []):
    # The stand-in of these two is another device, on which earlier tests leave arrays behind.
    for other, handles in {"cupy": cupy_handles, "rmm": lambda graph: []}.items():
        monkeypatch.delitem(sys.modules, other, raising=False)
        adapter = type(libraries.named(other).adapter())
        monkeypatch.setattr(adapter, "handles", staticmethod(handles))
    with pytest.raises(RuntimeError), gpudebug.record() as recording:
        temporary = cuda.allocate(600 * MIB)
        cuda.fail(600 * MIB, device_free=424 * MIB)
        cuda.free(temporary)
        raise RuntimeError("CUDA out of memory. Tried to allocate 600.00 MiB.")
    return recording.report()


def test_the_verdict_counts_the_temporaries_that_the_error_freed(cuda, monkeypatch):
    report = verdict_on_a_temporary(cuda, monkeypatch)
    assert "176.0 MiB short: 600.0 MiB is live data" in report
    assert "1.0 GiB = 600.0 MiB in use + 0 B cached + 424.0 MiB free" in report


def test_garbage_outside_the_pools_is_not_taken_off_their_live_data(cuda, monkeypatch):
    class Garbage:
        def __init__(self):
            self.cycle = self

    def handles(graph):
        block = (4096, 50 * MIB, 50 * MIB, ("cuda:0", "cupy", "device"), True, False)
        return [Handle(node, *block) for node in graph.nodes_of((Garbage,))]

    with collector_paused():
        Garbage()
        report = verdict_on_a_temporary(cuda, monkeypatch, handles)
    assert "176.0 MiB short: 600.0 MiB is live data" in report
    assert "50.0 MiB" in report


def test_cuda_is_not_initialised_for_our_sake(cuda):
    for _ in range(2):
        with gpudebug.record() as unused:
            assert not torch.cuda.is_initialized() and not cuda.enabled
    assert totals(unused) == [] and len(torch.cuda._queued_calls) == 1

    with gpudebug.record() as recording:
        cuda.allocate(10)
    assert totals(recording) == [[0, 10, 10]]


def test_overlapping_drains_of_a_full_ring_lose_and_repeat_nothing(cuda, monkeypatch):
    monkeypatch.setattr(history_switch, "RING_ENTRIES", 700)
    random = np.random.default_rng(0)
    rounds = random.integers(1, 200, 20).tolist()
    with gpudebug.record() as recording:
        for count in rounds:
            for _ in range(count):
                cuda.free(cuda.allocate(512))
            recording.flush()
    assert totals(recording, "allocations", "frees", "peak_bytes") == [[sum(rounds)] * 2 + [512]]
    assert "overflow" not in recording.report()


def test_overflow_is_reported_and_the_state_recovered(cuda, monkeypatch):
    monkeypatch.setattr(history_switch, "RING_ENTRIES", 20)
    with gpudebug.record() as recording:
        freed_in_gap = cuda.allocate(1000)
        recording.flush()
        cuda.free(freed_in_gap)
        made_in_gap = cuda.allocate(5 * MIB)
        for _ in range(100):
            cuda.free(cuda.allocate(512))

    assert totals(recording, "end_bytes", "reserved_bytes") == [[5 * MIB, 8 * MIB]]
    live = recording.blocks.query("live")
    assert live[["address", "source"]].values.tolist() == [
        [made_in_gap, "made_in_gap = cuda.allocate(5 * MIB)"]
    ]
    assert "overflowed" in recording.report() and "91 dropped" in recording.report()
    assert only(recording, "lost_data", "91 PyTorch allocations went unseen").severity == "warning"


def test_the_poller_drains_and_a_crash_keeps_whole_batches(cuda, monkeypatch):
    monkeypatch.setattr(session, "POLL_INTERVAL_S", 0.01)
    with gpudebug.record() as recording:
        cuda.allocate(10)
        deadline = time.monotonic() + 30
        while not totals(recording):
            assert time.monotonic() < deadline
        running = session.active[-1]
        unconfirmed = imported.as_recorded(np.array([(1, 1, 0, 8, 8, -1)], imported.EVENT))
        running.recorder.import_events(unconfirmed, np.zeros(1, np.int32))
        from_disk = gpudebug.Recording(folder.read(running.entry))
        assert totals(from_disk) == [[0, 10, 10]]


def actions():
    return [entry["action"] for entry in torch.cuda.memory._snapshot()["device_traces"][0]]


def test_the_users_history_is_left_running(cuda):
    torch.cuda.memory._record_memory_history()
    cuda.allocate(10)
    with gpudebug.record() as recording:
        cuda.allocate(20)
    assert totals(recording) == [[10, 30, 30]]
    assert cuda.enabled and actions().count("alloc") == 2


@pytest.mark.parametrize("stopped", [False, True])
def test_the_cell_may_start_and_stop_its_own_history(cuda, stopped):
    original = torch.cuda.memory._record_memory_history_impl
    with gpudebug.record() as recording:
        cuda.allocate(1)
        torch.cuda.memory._record_memory_history()
        cuda.allocate(2)
        assert actions().count("alloc") == 1
        if stopped:
            torch.cuda.memory._record_memory_history(None)
        cuda.allocate(4)
    assert totals(recording, "allocations", "end_bytes") == [[3, 7]]
    assert cuda.enabled != stopped
    assert torch.cuda.memory._record_memory_history_impl is original


def test_recordings_nest(cuda):
    with gpudebug.record() as outer:
        cuda.allocate(1)
        with gpudebug.record() as inner:
            cuda.allocate(2)
        cuda.allocate(4)
    assert (totals(outer), totals(inner)) == ([[0, 7, 7]], [[1, 3, 3]])
    assert not cuda.enabled


def test_other_allocators_are_named_unless_rmm_counts_them(cuda, monkeypatch):
    cuda.backend = "pluggable"
    with gpudebug.record() as recording:
        cuda.allocate(1)
    assert (
        only(recording, "not_checked", "its pluggable allocator has no history").severity == "note"
    )

    monkeypatch.setitem(sys.modules, "rmm.allocators.torch", sys)
    with gpudebug.record() as recording:
        cuda.allocate(1)
    assert totals(recording) == [] and "no history" not in recording.report()


@pytest.mark.parametrize("auto_flush", [False, True])
def test_drained_events_reach_the_rmm_log(cuda, tmp_path, auto_flush):
    with gpudebug.record(log_file=tmp_path / "log.csv", auto_flush=auto_flush) as recording:
        cuda.allocate(10)
        np.empty(1111, "u1")
        recording.flush()
        cuda.allocate(20)
    loaded = gpudebug.load(tmp_path / "log.csv")
    assert sorted(loaded.events["nbytes"]) == [10, 20, 1111, 1111]
    assert totals(loaded) == [[0, 30, 30]]


def test_the_tail_is_found_by_its_rhythm_when_the_clock_has_moved():
    times = np.cumsum(np.random.default_rng(0).integers(3, 12, 2000)).tolist()
    entries = [{"action": "alloc", "addr": 1, "size": 1, "time_us": each} for each in times]
    moved = [entry | {"time_us": entry["time_us"] + 300} for entry in entries]
    tail = overlap.tail_of(entries[:1000])
    assert overlap.first_new(tail, moved[200:]) == 800
    assert overlap.first_new(tail, moved[1100:]) is None


def test_looking_at_another_gpu_and_releasing_it_leave_the_current_one_alone(cuda):
    cuda.free(cuda.allocate(MIB, device=1))
    assert gpudebug.release().returned_bytes >= 2 * MIB
    assert (cuda.segments, cuda.device, cuda.contexts) == ({}, 0, {1})


def test_a_long_history_is_folded_with_exact_totals(cuda):
    with gpudebug.record(max_disk_bytes="1MiB") as recording:
        cuda.free(cuda.allocate(5 * MIB))
        cuda.allocate(7)
        for _ in range(10):
            for _ in range(500):
                cuda.free(cuda.allocate(512))
            recording.flush()
    assert only(recording, "folded").severity == "note" and len(recording.events) < 5000
    assert totals(recording, "allocations", "peak_bytes", "end_bytes") == [[5002, 5 * MIB, 7]]
