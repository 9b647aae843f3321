"""What a running recording really has on disk, however the cell tries to fill it."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress

import numpy as np
import pytest

import gpudebug
from gpudebug.capture import disk_bound
from gpudebug.errors import UsageError
from gpudebug.store.tables.tensors import TENSORS
from tests.support.findings import kinds, only

MIB = 1 << 20
BOUND = 2 * MIB


def bytes_on_disk(folder):
    total = 0
    for path in folder.rglob("*"):
        with suppress(FileNotFoundError):  # a fold renames
            total += path.stat().st_blocks * 512
    return total


def small_arrays(step):
    for _ in range(2000):
        np.empty(100)


def calls(step):
    a = np.ones(4)
    for _ in range(1000):
        a = a * 1.0


def inputs_of_calls(step):
    np.frombuffer(os.urandom(1 << 17), np.uint8).sum()


def new_nans(step):
    with np.errstate(invalid="ignore"):
        np.sqrt(np.full(1 << 14, -1.0 - step))


def log_records(step):
    for line in range(25):
        gpudebug.get_logger("KERNEL").error("%d %d %s", step, line, "x" * 2500)


def vitals(step):
    for value in range(500):
        gpudebug.set_vital("Train", "loss", value)


def new_stacks(step):
    for number in range(25):
        exec(compile("np.empty(100)", f"generated_{step}_{number}" * 150, "exec"))


def deep_stacks(step):
    def descend(depth):
        np.empty(10)
        if depth:
            descend(depth - 1)
            descend(depth - 1)

    descend(8 + step // 8)


def failures(step):
    for _ in range(1000):
        with suppress(MemoryError):
            np.empty(1 << 60, np.uint8)


def live_blocks(step):
    return [np.empty(1) for _ in range(1500)]


@pytest.mark.parametrize(
    ("work", "options"),
    [
        (small_arrays, {}),
        (calls, {"api": True}),
        (inputs_of_calls, {"api": True}),
        (new_nans, {"tensors": True, "keep": "sqrt"}),
        (log_records, {}),
        (vitals, {}),
        (new_stacks, {}),
        (deep_stacks, {}),
        (failures, {}),
        (live_blocks, {}),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_the_bound_holds_and_the_report_says_what_it_cost(work, options, cache_dir, tmp_path):
    most, results = 0, []
    with gpudebug.record(max_disk_bytes=BOUND, **options) as rec:
        for step in range(40):
            results.append(work(step))
            most = max(most, bytes_on_disk(cache_dir))
    assert max(most, bytes_on_disk(cache_dir)) <= BOUND
    assert "--max-disk-bytes" in rec.report()
    assert "internal_error" not in kinds(rec), rec.report()
    assert gpudebug.load(rec.save(tmp_path / "saved.gpudebug")).report() == rec.report()


def test_allocations_are_still_counted_after_the_calls_have_stopped():
    with gpudebug.record(max_disk_bytes=BOUND, api=True) as rec:
        for step in range(30):
            small_arrays(step)
    assert 0 < len(rec.calls) < 60_000
    assert "their log would pass 2.0 MiB on disk (--max-disk-bytes)" in rec.report()
    assert rec.by_line()["allocations"].sum() == 60_000


def test_the_last_of_the_free_space_is_left(cache_dir, monkeypatch):
    real, room = shutil.disk_usage(cache_dir), 2 * BOUND

    def nearly_full(folder):
        return real._replace(free=room - bytes_on_disk(cache_dir))

    monkeypatch.setattr(disk_bound.shutil, "disk_usage", nearly_full)
    with gpudebug.record() as rec:
        for step in range(40):
            small_arrays(step)
            assert bytes_on_disk(cache_dir) <= room / 2
    assert rec.by_line()["allocations"].sum() == 80_000
    assert "folded" in kinds(rec) and "--max-disk-bytes" not in rec.report()


@pytest.mark.parametrize("size", ["100", "-1", "lots"])
def test_a_useless_bound_is_refused(size):
    with pytest.raises(UsageError, match=r"max.disk.bytes"):
        gpudebug.record(max_disk_bytes=size)


def test_a_folded_recording_is_recovered_after_a_kill(tmp_path):
    script = tmp_path / "long.py"
    script.write_text(
        "import os, numpy as np, gpudebug\n"
        "with gpudebug.record(max_disk_bytes='1MiB'):\n"
        "    np.empty(5 << 20, 'u1')\n"
        "    kept = np.empty(1234, 'u1')\n"
        "    for _ in range(100_000):\n"
        "        np.empty(100, 'u1')\n"
        "    os.kill(os.getpid(), 9)\n"
    )
    assert subprocess.run([sys.executable, script]).returncode == -signal.SIGKILL
    rec = gpudebug.recover()
    lines = rec.by_line().sort_values("lineno")
    assert lines[["lineno", "allocations", "total_bytes", "end_bytes"]].values.tolist() == [
        *([3, 1, 5 * MIB, 0], [4, 1, 1234, 1234], [6, 100_000, 10**7, 0])
    ]
    assert rec.summary()["peak_bytes"].item() == 5 * MIB
    assert {"crash", "folded"} <= kinds(rec)


def test_a_nan_is_still_found_after_the_calls_and_tensors_have_filled_their_share(cache_dir):
    with gpudebug.record(max_disk_bytes=MIB, tensors=True) as rec:
        for step in range(12):
            calls(step)
        new_nans(0)
    assert bytes_on_disk(cache_dir) <= MIB
    assert 0 < len(rec.calls) < 12_000 and "internal_error" not in kinds(rec)
    assert (rec.first_nonfinite().op, rec.first_nonfinite().first_index) == ("sqrt", (0,))
    assert only(rec, "nan").op == "sqrt"


def test_the_first_nan_has_its_row_in_a_table_that_took_no_more(monkeypatch):
    admit = disk_bound.DiskBound.admit_row

    def no_room_for_bulk(self, schema, size, nbytes, essential):
        return (essential or schema is not TENSORS) and admit(self, schema, size, nbytes, essential)

    monkeypatch.setattr(disk_bound.DiskBound, "admit_row", no_room_for_bulk)
    with gpudebug.record(tensors=True) as rec:
        calls(0)
        new_nans(0)
    assert rec.first_nonfinite().op == "sqrt"


def test_a_log_that_stopped_claims_nothing_about_the_rest():
    with gpudebug.record(max_disk_bytes=MIB) as rec:
        kept = [np.ones(160) for _ in range(60_000)]
    assert rec.summary()["peak_bytes"].item() < len(kept) * 1280
    assert "exact up to where the recording stops" in only(rec, "folded").message
    assert "lost_data" in kinds(rec) and "not traced grew" not in rec.report()
