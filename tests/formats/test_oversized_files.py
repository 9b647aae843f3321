"""Files of 20 GB, most of it a hole, are refused before they are read."""

import gzip
import os
import pickle
import re
from pathlib import Path

import numpy as np
import pytest

import gpudebug
from gpudebug.errors import FormatError, GpudebugError
from gpudebug.formats import vitals_text
from gpudebug.formats.dumps import npy, reader
from tests.support.subprocesses import run_python

STATISTICS = b"Op Type,IO,Slot,Data Type,Shape,Max Value\nExp,input,0,float32,(2),1\n"
LOG = b"[INFO] ME(11:140,MainProcess):2024-03-01-23:59:59.500.0 [run.py:4] ready\n"
VITAL = b"\n[TORCH_VITAL] Train.lr\t\t 0.1\n"


def huge(path, start=b"", end=b"", size=20 * 10**9):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write(start)
        file.truncate(size)
        file.seek(-len(end), os.SEEK_END)
        file.write(end)
    return path


def bytes_read():
    return int(re.search(r"rchar: (\d+)", Path("/proc/self/io").read_text())[1])


def assert_refused(path, message):
    before = bytes_read()
    with pytest.raises(FormatError, match=message):
        gpudebug.load(path)
    assert bytes_read() - before < 200 << 20


@pytest.mark.parametrize(
    ("name", "start", "end", "message"),
    [
        ("statistic.csv", STATISTICS, b"", "more than 512.0 MiB, which is the limit"),
        ("statistic.csv", b"", b"", "more than 512.0 MiB, which is the limit"),
        ("renamed.txt", STATISTICS, b"", "more than 512.0 MiB, which is the limit"),
        ("mindspore.log", LOG, b"", "more than 2.0 GiB, which is the limit"),
        ("train.out", b"epoch 1", VITAL, "more than 16.0 GiB, which is the limit"),
        ("rmm.csv", b"Thread,Time,Action,Pointer,Size,Stream\n", b"", "more than 16.0 GiB"),
        ("snapshot.pickle", pickle.dumps({"segments": []}), b"", "more than 4.0 GiB"),
        ("snapshot.json", b'{"segments": [', b"", "more than 4.0 GiB"),
        ("unknown.bin", b"", b"", "in no format"),
        ("unknown.txt", b"some text\n" * 1_000_000, b"", "in no format"),
        ("unknown.gz", gzip.compress(bytes(1 << 20))[:-100], b"", "in no format"),
        ("run.gpudebug", b"", b"", "damaged"),
        ("array.npy", b"", b"", "does not start as an .npy file does"),
        ("arrays.npz", b"", b"", "not a whole zip file"),
        ("Exp.Exp-op0.1.2.1700000000000000", b"\x0a" * 8, b"", "the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file(tmp_path, name, start, end, message):
    assert_refused(huge(tmp_path / name, start, end), message)


@pytest.mark.parametrize(
    "name",
    [
        "rank_0/net/0/1/statistic.csv",
        "rank_0/net/0/1/mapping.csv",
        "rank_0/execution_order/ms_execution_order_graph_0.csv",
    ],
)
def test_a_file_in_a_folder_of_dumps(tmp_path, name):
    (tmp_path / "rank_0/net/0/1").mkdir(parents=True)
    np.save(tmp_path / "rank_0/net/0/1/x.npy", np.ones(2))
    huge(tmp_path / name)
    assert_refused(tmp_path, "which is the limit")


def test_the_statistics_of_a_folder_count_together(tmp_path):
    for step in "012":
        huge(tmp_path / step / "statistic.csv", STATISTICS, size=reader.MAX_STATISTICS_BYTES // 2)
    assert_refused(tmp_path, "fewer steps or ranks")


def test_vitals_at_the_end_of_long_output_are_found(tmp_path, monkeypatch):
    path = huge(tmp_path / "train.out", b"epoch 1", VITAL * 3, size=100 << 20)
    assert gpudebug.load(path).vitals["value"].tolist() == ["0.1"] * 3
    monkeypatch.setattr(vitals_text, "MAX_VITALS", 2)
    with pytest.raises(FormatError, match="more than 2 vitals"):
        gpudebug.load(path)


def test_a_compressed_array_past_the_limit_is_listed_and_not_unpacked(tmp_path, monkeypatch):
    np.savez_compressed(tmp_path / "a.npz", large=np.zeros(1000), small=np.ones(2))
    monkeypatch.setattr(npy, "MAX_UNPACKED_BYTES", 1000)
    rec = gpudebug.load(tmp_path / "a.npz")
    assert rec.tensor(1).tolist() == [1, 1]
    with pytest.raises(GpudebugError, match="which is the limit"):
        rec.tensor(0)


def test_a_file_within_its_limit_that_does_not_fit_in_memory(tmp_path):
    (tmp_path / "small.log").write_bytes(LOG)
    huge(tmp_path / "large.pickle", pickle.dumps({"segments": []}), size=1 << 30)
    huge(tmp_path / "large.gpudebug", size=1 << 30)
    code = """
        import gpudebug, psutil, resource
        gpudebug.load("small.log")
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 10**8, -1))
        for name in ("large.pickle", "large.gpudebug"):
            try:
                gpudebug.load(name)
            except gpudebug.errors.FormatError as error:
                print(error)
    """
    snapshot, recording = run_python(code, cwd=tmp_path).splitlines()
    assert "does not fit in this process's memory" in snapshot
    assert "ulimit -v" in recording


def test_a_line_without_end_in_a_log_is_refused_at_its_limit(tmp_path):
    path = huge(tmp_path / "mindspore.log", LOG, size=1 << 30)
    assert_refused(path, "line 2 is longer than the limit")
