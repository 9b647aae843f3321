import json
import random
import zipfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import gpudebug
from gpudebug.errors import FormatError, GpudebugError, NotFoundError, StorageError
from gpudebug.store import archive
from gpudebug.store.events import Events
from gpudebug.store.tables.memory import POOLS
from gpudebug.store.trace import Trace
from tests.support.traces import GPU, make_trace

EVENTS = [("+", 2**63 + 8, 2**40, 1), ("+", 16, 50, 2), ("-", 2**63 + 8, 0, 0), ("!", 0, 99, 2)]


@pytest.fixture
def saved(tmp_path):
    return archive.save(make_trace(EVENTS, source="a = f()\nb = g()"), tmp_path / "x.gpudebug")


def rewrite(path, change):
    with zipfile.ZipFile(path) as old:
        members = {name: old.read(name) for name in old.namelist()}
    change(members)
    with zipfile.ZipFile(path, "w") as new:
        for name, content in members.items():
            new.writestr(name, content)


def test_a_recording_comes_back_whole(tmp_path):
    with gpudebug.record(save=tmp_path / "any name") as rec:
        kept = [np.empty(size) for size in range(1, 300)]
        del kept[::2]
    loaded = gpudebug.load(tmp_path / "any name")
    for table in (
        lambda r: r.events,
        lambda r: r.blocks,
        lambda r: r.by_line(),
        lambda r: r.vitals,
    ):
        pd.testing.assert_frame_equal(table(loaded), table(rec))
    assert loaded.report() == rec.report()


def test_ranges_across_row_groups(tmp_path, monkeypatch):
    monkeypatch.setattr(archive, "_EVENTS_PER_GROUP", 7)
    trace = Trace(events=Events.from_arrays(action=[1] * 30, nbytes=range(30)))
    events = archive.read(archive.save(trace, tmp_path / "x")).events
    assert events.read("nbytes", 5, 23).tolist() == list(range(5, 23))
    assert events.take("nbytes", [29, 0, 7]).tolist() == [29, 0, 7]


def test_unknown_tables_columns_and_blobs_are_skipped_and_kept(tmp_path):
    trace = make_trace(EVENTS)
    trace.tables["later"] = pa.table({"x": [1]})
    trace.tables["pools"] = POOLS.build([GPU]).append_column("later", pa.array([2]))
    trace.blobs = {name: lambda: np.arange(200, dtype="u1") for name in ("raw", "calls.log")}
    loaded = gpudebug.load(archive.save(trace, tmp_path / "x"))
    assert loaded.summary()["peak_bytes"].tolist() == [2**40 + 50]
    again = archive.read(loaded.save(tmp_path / "x"))
    assert again.stored_table("later").to_pydict() == {"x": [1]}
    assert [again.blob(name).tolist() for name in trace.blobs] == [list(range(200))] * 2


def test_a_failed_save_leaves_the_old_file_and_no_other(saved):
    def full_disk():
        raise OSError(28, "No space left on device")

    before = saved.read_bytes()
    with pytest.raises(StorageError, match=r"x\.gpudebug: No space left"):
        archive.save(Trace(blobs={"b": full_disk}), saved)
    assert saved.read_bytes() == before and list(saved.parent.iterdir()) == [saved]


def test_a_loaded_recording_outlives_its_file(saved):
    loaded = gpudebug.load(saved)
    saved.write_bytes(b"")
    assert len(loaded.events) == 4


def test_a_newer_version_says_to_upgrade(saved):
    rewrite(saved, lambda members: members.update({"gpudebug.json": json.dumps({"version": 99})}))
    with pytest.raises(FormatError, match=r"format version 99.*Upgrade gpudebug"):
        gpudebug.load(saved)


@pytest.mark.parametrize("column", ["lane_id", "stack_id", "action"])
def test_ids_that_point_nowhere_are_refused(tmp_path, column):
    trace = make_trace(EVENTS)
    trace.events = Events.from_arrays(**{"action": [1], column: [77]})
    with pytest.raises(FormatError, match="damaged"):
        gpudebug.load(archive.save(trace, tmp_path / "x")).summary()


@pytest.mark.parametrize(
    "meta", [{"error": 5}, {"duration_ns": "long"}, {"dropped_events": [1]}, {"title": 1}]
)
def test_metadata_of_the_wrong_type_is_refused(tmp_path, meta):
    with pytest.raises(FormatError, match=next(iter(meta))):
        gpudebug.load(archive.save(make_trace(EVENTS, **meta), tmp_path / "x"))


def test_cut_or_changed_bytes_give_the_right_report_or_a_clear_error(saved):
    whole, expected = saved.read_bytes(), gpudebug.load(saved).report()
    choices, refused = random.Random(0), 0
    for attempt in range(150):
        content, position = bytearray(whole), choices.randrange(1, len(whole))
        content[position] ^= 1 << choices.randrange(8)
        saved.write_bytes(whole[:position] if attempt % 4 == 0 else content)
        try:
            assert gpudebug.load(saved).report() == expected
        except GpudebugError as error:
            assert "x.gpudebug" in str(error)
            refused += 1
    assert refused > 100


def test_files_that_are_no_recording(tmp_path):
    with pytest.raises(NotFoundError, match="no file or folder"):
        gpudebug.load(tmp_path / "absent")
    (tmp_path / "empty").touch()
    with pytest.raises(FormatError, match="is empty"):
        gpudebug.load(tmp_path / "empty")
    (tmp_path / "notes.txt").write_text("hello")
    with pytest.raises(FormatError, match=r"no format that gpudebug reads.*RMM"):
        gpudebug.load(tmp_path / "notes.txt")
