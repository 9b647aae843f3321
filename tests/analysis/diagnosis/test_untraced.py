"""Assertions and memory that no probe follows."""

import gc
import importlib
import mmap
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import gpudebug
from gpudebug.analysis.memory.untraced import untraced
from gpudebug.store.tables.cluster import WORKERS, WORKERS_NOT_TRACED
from gpudebug.store.tables.context import NOTES
from gpudebug.store.tables.memory import PROCESS_GROWTH
from tests.support import fake_nvml
from tests.support.findings import only
from tests.support.traces import make_trace

MIB = 1 << 20
SIZE = 191 * MIB


def mapped(flags):
    memory = mmap.mmap(-1, SIZE, flags)
    memory[::4096] = bytes(SIZE // 4096)
    return memory


KEEPERS = {
    "malloc": lambda: bytes(SIZE),
    "arrow": lambda: pa.allocate_buffer(SIZE),
    "private mapping": lambda: mapped(mmap.MAP_PRIVATE),
    "shared mapping": lambda: mapped(mmap.MAP_SHARED),
}


@pytest.fixture(autouse=True)
def _no_garbage():
    """What earlier tests left would be freed during the recording, and hide growth."""
    gc.collect()


def passes(rec):
    rec.assert_no_leaks()
    rec.assert_peak_below("1MiB")


def is_refused(rec, **space):
    with pytest.raises(AssertionError, match=r"not traced grew by about \d{3}\.\d MiB"):
        rec.assert_no_leaks(**space)
    with pytest.raises(AssertionError, match="cannot be shown to be below"):
        rec.assert_peak_below("20MiB", **space)


@pytest.mark.parametrize("keep", KEEPERS.values(), ids=KEEPERS)
def test_what_an_untraced_library_keeps_is_not_passed(keep, tmp_path):
    with gpudebug.record() as rec:
        kept = keep()
    is_refused(rec)
    is_refused(gpudebug.load(rec.save(tmp_path / "run.gpudebug")), device="host")
    # Memory that is never touched does not make the process grow, so it is only mentioned.
    said = rec.findings["message"].str.contains("is not traced grew|no traced allocator explains")
    assert said.sum() == 1
    rec.assert_no_leaks(allocator="numpy")
    rec.assert_peak_below("1MiB", allocator="numpy")
    rec.assert_no_leaks("250MiB")
    rec.assert_peak_below("250MiB")
    del kept


def test_while_the_recording_runs():
    with gpudebug.record() as rec:
        kept = bytes(SIZE)
        is_refused(rec)
        del kept
    rec.assert_no_leaks()


def test_traced_memory_that_is_untouched_or_freed_hides_nothing():
    older = np.ones(SIZE, "u1")
    with gpudebug.record() as rec:
        del older
        kept = np.zeros(SIZE, "u1"), bytes(SIZE)
    with pytest.raises(AssertionError, match="not traced grew"):
        rec.assert_no_leaks("200MiB")
    del kept


def test_an_untraced_peak_that_came_and_went():
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    with gpudebug.record() as rec:
        mapped(mmap.MAP_PRIVATE).close()
    rec.assert_no_leaks()
    with pytest.raises(AssertionError, match="not traced grew"):
        rec.assert_peak_below("20MiB")


def test_filling_an_older_array_from_threads_is_no_growth():
    out = np.empty((16, 8 * MIB), "u1")
    with gpudebug.record() as rec, ThreadPoolExecutor(16) as threads:
        list(threads.map(lambda row: row.fill(1), out))
    passes(rec)


def test_reading_a_mapped_file_is_no_growth(tmp_path):
    np.zeros(100 * MIB, "u1").tofile(tmp_path / "data")
    with gpudebug.record() as rec:
        data = np.memmap(tmp_path / "data", mode="r")
        data.max()
    passes(rec)


def test_mallocs_slack_is_no_growth():
    with gpudebug.record() as rec:
        pieces = [b"x" * (50_000 + size) for size in range(2000)]
        del pieces[:-1]  # the last one keeps the heap from shrinking
    rec.assert_no_leaks()


def test_an_import_is_no_growth_and_hides_none(tmp_path, monkeypatch):
    (tmp_path / "heavy_library.py").write_text(f"import json\ntables = b'x' * {SIZE}")
    monkeypatch.syspath_prepend(tmp_path)
    lock = importlib._bootstrap._ModuleLockManager
    with gpudebug.record() as rec:
        library = importlib.import_module("heavy_library")
        passes(rec)
        kept = bytes(SIZE)
    is_refused(rec)
    assert importlib._bootstrap._ModuleLockManager is lock
    del kept, library, sys.modules["heavy_library"]


@pytest.mark.parametrize("with_nvml", [True, False])
def test_on_a_gpu(cp, device, host_cuda, with_nvml):
    card = fake_nvml.Card(used=host_cuda.used)
    card.processes = lambda: {os.getpid(): host_cuda.used()}
    with fake_nvml.installed(*[card] if with_nvml else []) as machine:
        machine.cuda = machine.contexts = machine.cards
        device(100)
        with gpudebug.record() as clean:
            device(300)  # the pool grows, and keeps the block
        with gpudebug.record() as rec:
            foreign = cp.cuda.runtime.malloc(SIZE)
            device(1)
    cp.cuda.runtime.free(foreign)
    clean.assert_no_leaks()
    is_refused(rec, device="cuda:0")
    if with_nvml:
        only(rec, "unexplained_memory", "cuda:0: the process grew by 191")
    else:
        only(rec, "not_checked", "on cuda:0, in this process or another")
    rec.assert_no_leaks(allocator="cupy")
    rec.assert_no_leaks(device="host")


@pytest.mark.parametrize(
    "loss",
    [
        {"dropped_events": 3},
        {"write_error": "No space left on device"},
        {"tables": {WORKERS.name: WORKERS.build([{"worker": "w1", "state": "lost"}])}},
    ],
)
def test_lost_events_prove_nothing(loss):
    rec = gpudebug.Recording(make_trace([("+", 1, 8, 1), ("-", 1, 0, 1)], **loss))
    for check in (rec.assert_no_leaks, rec.assert_peak_below):
        with pytest.raises(AssertionError, match="Nothing can be proved"):
            check("1GiB", allocator="cupy")


def test_a_recording_without_figures_says_what_was_checked(capfd):
    gpudebug.Recording(make_trace([("+", 1, 8, 1), ("-", 1, 0, 1)])).assert_no_leaks()
    assert "Only traced memory was checked on cuda:0" in capfd.readouterr().err


def test_an_assertion_says_that_it_saw_no_dask_worker(capfd):
    tables = {NOTES.name: NOTES.build([{"kind": "unseen", "text": WORKERS_NOT_TRACED}])}
    rec = gpudebug.Recording(make_trace([("+", 1, 8, 1), ("-", 1, 0, 1)], tables=tables))
    rec.assert_no_leaks(worker="")
    assert "Dask" not in capfd.readouterr().err
    rec.assert_no_leaks()
    assert "Only this process was checked. A Dask client" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("meta", "mib", "is_reported"),
    [
        ({"execution_count": 1, "duration_ns": 2 * 10**9}, 20, False),
        ({"execution_count": 1, "duration_ns": 2 * 10**9}, 60, True),
        ({"execution_count": 1, "duration_ns": 10**8}, 20, True),
        ({"duration_ns": 2 * 10**9}, 20, True),
    ],
)
def test_what_the_live_panel_takes_is_not_blamed_on_the_cell(meta, mib, is_reported):
    row = {"device": "host", "allocated_bytes": mib * MIB, "counts_malloc": True}
    trace = make_trace([], tables={PROCESS_GROWTH.name: PROCESS_GROWTH.build([row])}, **meta)
    assert [bool(each.end_bytes) for each in untraced(trace)] == [is_reported]
