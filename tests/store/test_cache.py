import gc
import os
import stat

import numpy as np
import pytest

import gpudebug
from gpudebug.capture import history
from gpudebug.errors import StorageError, UsageError
from gpudebug.store import cache
from tests.support.subprocesses import start_python


def record(arrays=1):
    with gpudebug.record() as rec:
        for _ in range(arrays):
            np.empty(1)
    return rec


def folders():
    return sorted(cache.root().iterdir())


def test_it_is_private():
    record()
    assert {stat.S_IMODE(path.stat().st_mode) for path in [cache.root(), *folders()]} == {0o700}


def test_the_cap_spares_what_is_running_open_saved_or_the_latest_crash(monkeypatch, cache_dir):
    for _ in range(2):
        start_python("import gpudebug, os\nwith gpudebug.record():\n    os._exit(1)")
    _, latest_crash = folders()
    monkeypatch.setattr(history, "add", lambda entry, trace: None)
    record().save(cache_dir / "mine.gpudebug")
    held = record(5)
    gc.collect()
    monkeypatch.setenv("GPUDEBUG_CACHE_MAX_BYTES", "1")
    with gpudebug.record() as running:
        record()
        np.empty(1)
    assert len(folders()) == 4 and latest_crash in folders()
    assert (len(held.events), len(running.events)) == (10, 4)
    assert len(gpudebug.load(cache_dir / "mine.gpudebug").events) == 2


def test_a_finished_folder_that_gains_a_file_is_measured_again(monkeypatch):
    monkeypatch.setenv("GPUDEBUG_CACHE_MAX_BYTES", "100kB")
    path = cache.create_entry().path
    (path / cache.META).write_text("{}")
    os.utime(path, (0, 0))
    monkeypatch.setattr(cache, "_is_held", lambda lock: False)
    cache.evict()
    assert path.exists()
    (path / "packed.zip").write_bytes(os.urandom(200_000))
    cache.evict()
    assert not path.exists()


def test_finished_recordings_do_not_pile_up(monkeypatch):
    monkeypatch.setattr(cache, "MAX_FINISHED", history.KEPT + 2)
    for _ in range(history.KEPT + 5):
        record()
    gc.collect()  # a recording that is garbage keeps its folder until it is collected
    record()
    assert len(folders()) == history.KEPT + 2


def test_an_unusable_cache_says_what_to_set(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("GPUDEBUG_CACHE_DIR", str(tmp_path / "file"))
    with pytest.raises(StorageError, match="set GPUDEBUG_CACHE_DIR"):
        record()


def test_an_infinite_bound_is_named():
    with pytest.raises(UsageError, match="max_disk_bytes="):
        gpudebug.record(max_disk_bytes=float("inf"))


def test_a_bad_cap_is_named(monkeypatch):
    monkeypatch.setenv("GPUDEBUG_CACHE_MAX_BYTES", "plenty")
    with pytest.raises(UsageError, match="GPUDEBUG_CACHE_MAX_BYTES: 'plenty'"):
        record()
