import subprocess
import sys

import pytest

import gpudebug
from gpudebug.libraries.torch import history_switch
from gpudebug.store.tables.context import NOTES
from gpudebug.store.tables.segments import DEVICE_FREE

pytestmark = pytest.mark.gpu
MIB = 1 << 20
ON_GPU = "allocator == 'torch' and memory == 'device'"


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of PyTorch")
    torch.cuda.init()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    return torch


def space(recording):
    notes = recording._trace.table(NOTES)
    assert notes[notes["kind"].isin(["fault", "dropped"])]["text"].tolist() == []
    return recording.summary().query(ON_GPU).iloc[0]


def test_the_peak_is_max_memory_allocated(torch):
    """Sizes that PyTorch does not round, so that requested and allocated bytes agree."""
    stats = torch.cuda.memory_stats()
    rounding = stats["allocated_bytes.all.current"] - stats["requested_bytes.all.current"]
    with gpudebug.record() as recording:
        kept = torch.ones(16 * MIB, device="cuda")
        (kept * 2 + 1).clone()
    assert space(recording)["peak_bytes"] + rounding == torch.cuda.max_memory_allocated()
    lines = recording.by_line().query(ON_GPU)
    assert lines["source"].iloc[0] == "(kept * 2 + 1).clone()"
    assert not torch._C._cuda_isHistoryEnabled()


def test_training_agrees_with_pytorchs_counters(torch):
    layers = [torch.nn.Linear(777, 1333), torch.nn.ReLU(), torch.nn.Linear(1333, 5)]
    model = torch.nn.Sequential(*layers).cuda()
    optimizer = torch.optim.Adam(model.parameters())
    before = torch.cuda.memory_stats()
    with gpudebug.record() as recording:
        for _ in range(20):
            loss = model(torch.randn(999, 777, device="cuda")).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            recording.flush()

    ours, stats = space(recording), torch.cuda.memory_stats()
    assert ours["start_bytes"] == before["requested_bytes.all.current"]
    assert ours["peak_bytes"] == stats["requested_bytes.all.peak"]
    assert ours["end_bytes"] == stats["requested_bytes.all.current"]
    assert ours["allocations"] == stats["active.all.allocated"] - before["active.all.allocated"]
    assert ours["peak_reserved_bytes"] == torch.cuda.max_memory_reserved()
    # A large block's padding shows as free once the block after it has been freed.
    padding = torch.cuda.memory_allocated() - recording.segments["used_bytes"].sum()
    assert 0 <= padding <= MIB * stats["active.large_pool.current"]
    lines = recording.by_line().query(ON_GPU).set_index("source")
    assert lines.loc["loss.backward()", "total_bytes"] > 20 * 777 * 1333 * 4
    assert "" not in lines.index
    times = recording.events["time_ns"]
    assert times.min() > 0 and times.max() <= recording._trace.meta["duration_ns"]


def test_a_wrapped_ring_is_drained_exactly(torch, monkeypatch):
    monkeypatch.setattr(history_switch, "RING_ENTRIES", 3000)
    with gpudebug.record() as recording:
        for _ in range(30):
            for _ in range(700):
                torch.empty(8, device="cuda")
            recording.flush()
    assert space(recording)[["allocations", "frees"]].tolist() == [21_000, 21_000]


def test_overflow_is_reported(torch, monkeypatch):
    monkeypatch.setattr(history_switch, "RING_ENTRIES", 50)
    with gpudebug.record() as recording:
        kept = [torch.empty(128, device="cuda") for _ in range(500)]
    row = recording.summary().query(ON_GPU).iloc[0]
    assert row["end_bytes"] - row["start_bytes"] == 512 * len(kept)
    assert "overflowed" in recording.report()


def test_out_of_memory(torch):
    with pytest.raises(torch.OutOfMemoryError), gpudebug.record() as recording:
        torch.empty(1 << 42, dtype=torch.uint8, device="cuda")
    assert space(recording)["failures"] == 1
    assert recording.events.query("action == 'failure'")["nbytes"].tolist() == [1 << 42]
    assert recording._trace.table(DEVICE_FREE)["free_bytes"].item() > 0


def test_the_cells_own_history_is_left_running(torch):
    try:
        with gpudebug.record() as recording:
            torch.empty(8, device="cuda")
            torch.cuda.memory._record_memory_history(stacks="python")
            torch.empty(8, device="cuda")
        with gpudebug.record() as second:
            torch.empty(8, device="cuda")
        entries = torch.cuda.memory._snapshot()["device_traces"][0]
    finally:
        torch.cuda.memory._record_memory_history(None)
    assert (space(recording)["allocations"], space(second)["allocations"]) == (2, 1)
    assert sum(entry["action"] == "alloc" for entry in entries) == 2


FIRST_USE = """
import gpudebug
with gpudebug.record():
    import torch
assert not torch.cuda.is_initialized()
with gpudebug.record() as recording:
    torch.cuda.init()
    recording.flush()
    assert not torch._C._cuda_hasPrimaryContext(0)
    x = torch.empty(1000, device="cuda")
assert recording.summary().query("device != 'host'")["end_bytes"].tolist() == [4000]
"""


def test_no_context_is_created_and_the_first_allocation_is_seen(torch):
    subprocess.run([sys.executable, "-c", FIRST_USE], check=True)
