"""A damaged file of any format gives a result or one of our errors, whatever is asked of it.

GPUDEBUG_TEST_DAMAGE=20 tries twenty times as many files, and asks everything of each.
"""

import gzip
import json
import os
import pickle
import random
import shutil
from contextlib import suppress

import numpy as np
import pytest

import gpudebug
from gpudebug.errors import FormatError, GpudebugError
from tests.support import damage, dumps, snapshots
from tests.support.subprocesses import run_python, start_python

DEPTH = int(os.environ.get("GPUDEBUG_TEST_DAMAGE", "1"))
pytestmark = pytest.mark.filterwarnings("ignore")

CRASH = """
    import os, warnings, gpudebug, numpy as np
    older = np.arange(6.0)
    def work():
        gpudebug.set_vital("Train", "loss", 0.5)
        warnings.warn("careful")
        x = np.log(older - 1)
        return (x[1:] * np.float32(2)).reshape(1, -1).sum(axis=0)
    try:
        with gpudebug.record(keep_all=True, save="whole.gpudebug"):
            kept = work()
            np.empty(2**60, "u1")
    except MemoryError:
        with gpudebug.record(keep_all=True):
            kept = work()
            os.kill(os.getpid(), 9)
"""
X = np.array([[1, np.inf, 3], [0, np.nan, -2]], "f4")
IMAGE = np.ones((1, 3, 2, 2), "f2")
TEXTS = {
    "statistic.csv": (
        "Op Type,Op Name,Task ID,Stream ID,Timestamp,IO,Slot,Data Size,Data Type,Shape,"
        "Max Value,Min Value,NaN Count\n"
        f'Exp,Exp-op0,0,0,{dumps.STAMP},input,0,24,float32,"(2,3)",99.5,-1,0\n'
        f'Exp,Exp-op0,0,0,{dumps.STAMP},output,0,24,float32,"(2,3)",inf,0.25,2\n'
    ),
    "mindspore.log": (
        "[INFO] ME(11:140,MainProcess):2024-03-01-23:59:59.500.0 [run.py:4] ready\n"
        "[CRITICAL] KERNEL(11,7f2a,python):2024-03-02-00:00:00.000.250 [k.cc:9] Run] bad\nshape\n"
    ),
    "vitals.txt": "epoch 1\n[TORCH_VITAL] Train.lr\t\t 0.1\n[TORCH_VITAL] CUDA.used\t\t true\n",
    "rmm.csv": (
        "Thread,Time,Action,Pointer,Size,Stream\n7,10:35:17.489833,allocate,0x7f00,1024,0\n"
        "7,10:35:17.489900,allocate failure,0x0,4096,0\n7,10:35:18.000000,free,0x7f00,1024,0\n"
    ),
}
ASCEND = f"Conv.Conv-op1.2.3.{dumps.STAMP}"


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    start_python(CRASH, cwd=folder, env=os.environ | {"GPUDEBUG_CACHE_DIR": str(folder / "cache")})
    shutil.rmtree(min((folder / "cache" / "recordings").iterdir()))
    for name, text in TEXTS.items():
        (folder / name).write_text(text)
    (folder / "rmm.csv.gz").write_bytes(gzip.compress(TEXTS["rmm.csv"].encode(), mtime=0))
    (folder / "snapshot.pickle").write_bytes(pickle.dumps(snapshots.fragmented()))
    (folder / "snapshot.json").write_text(json.dumps(snapshots.fragmented()))
    gpudebug.load(folder / "snapshot.json").save(folder / "snapshot.gpudebug")
    packed = dumps.tensor(dumps.pack(IMAGE, "NC1HWC0"), "NC1HWC0", logical=IMAGE.shape)
    (folder / ASCEND).write_bytes(dumps.container(inputs=[packed], outputs=[X]))
    np.save(folder / "x.npy", X)
    np.savez_compressed(folder / "x.npz", x=X, image=IMAGE)
    dumps.write_iteration(folder / "tree", [("Default/Log-op1", [IMAGE], [X])])
    return folder


def as_json(content, choices):
    return json.dumps(damage.damage_data(json.loads(content), choices)).encode()


def in_a_folder(content, choices):
    return None if choices.random() < 0.15 else damage.damage_bytes(content, choices)


# What is damaged, how, and how often.
CASES = [
    ("whole.gpudebug", damage.damage_member, 25),
    ("snapshot.gpudebug", damage.damage_member, 10),
    ("cache", in_a_folder, 15),
    ("tree", in_a_folder, 5),
    ("snapshot.json", as_json, 8),
    ("x.npz", damage.damage_member, 8),
    *[(name, damage.damage_bytes, 5) for name in [*TEXTS, ASCEND, "x.npy", "x.npz"]],
    *[(name, damage.damage_bytes, 5) for name in ["snapshot.pickle", "rmm.csv.gz"]],
]


def damaged_copy(original, folder, change, choices):
    path = folder / original.name
    (shutil.copytree if original.is_dir() else shutil.copy)(original, path)
    files = sorted(file for file in path.rglob("*") if file.is_file() and file.stat().st_size)
    file = choices.choice(files or [path])
    content = change(file.read_bytes(), choices)
    file.unlink()
    if content is not None:
        file.write_bytes(content)
    return path


def open_recording(path, monkeypatch):
    if path.name != "cache":
        return gpudebug.load(path)
    monkeypatch.setenv("GPUDEBUG_CACHE_DIR", str(path))
    return gpudebug.recover()


@pytest.mark.parametrize(("name", "change", "count"), CASES)
def test_damage_gives_a_result_or_our_error(originals, tmp_path, monkeypatch, name, change, count):
    assert open_recording(originals / name, monkeypatch).report()
    for seed in range(count * DEPTH):
        choices, folder = random.Random(f"{name} {seed}"), tmp_path / str(seed)
        folder.mkdir()
        path = damaged_copy(originals / name, folder, change, choices)
        try:
            uses = damage.uses(open_recording(path, monkeypatch), folder)
        except GpudebugError:
            continue
        for use in uses if DEPTH > 1 else ["report", choices.choice(sorted(uses))]:
            with suppress(GpudebugError):
                uses[use]()


def test_a_folder_whose_files_have_lost_their_names_is_called_damaged(originals, tmp_path):
    (original,) = (originals / "cache" / "recordings").iterdir()
    names = shutil.copytree(original, tmp_path / "copy") / "files.jsonl"
    row = {"path": "<string>", "user": False}
    names.write_text(f"{names.read_text()}{json.dumps(row)}\n")
    with pytest.raises(FormatError, match="is damaged"):
        gpudebug.load(names.parent).save(tmp_path / "a.gpudebug")


def test_a_changed_value_in_an_uncompressed_npz_is_noticed(tmp_path):
    np.savez(path := tmp_path / "x.npz", x=np.full(100_000, 7, "u1"))
    content = bytearray(path.read_bytes())
    content[50_000] = 8
    path.write_bytes(content)
    with pytest.raises(FormatError, match="fails its checksum"):
        gpudebug.load(path).tensor(0)


def test_the_call_in_which_a_process_died_is_exported(tmp_path):
    start_python("""
        import os, gpudebug, numpy as np
        class Fatal:
            def __array__(self, *args, **kwargs):
                os.kill(os.getpid(), 9)
        def work():
            np.stack([np.ones(3), Fatal()])
        with gpudebug.record(api=True):
            work()
    """)
    (path,) = gpudebug.recover().export(tmp_path / "crash.json")
    events = json.loads(path.read_text())["traceEvents"]
    assert [e["name"] for e in events if e.get("cat") == "call"] == ["numpy.ones", "numpy.stack"]


def test_a_full_disk_leaves_every_earlier_file_as_it_was(tmp_path):
    printed = run_python(
        """
        import pathlib, resource, signal, gpudebug, numpy as np
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        def work(small):
            np.repeat(small, 1000)
        def writers(value):
            small = np.full(3, value)
            with gpudebug.record(keep_all=True) as rec:
                work(small)
            return {"a": rec.save, "a.npz": rec.export, "a.npy": rec.export,
                    "a.py": rec.export_replay}.items()
        def files():
            paths = pathlib.Path().rglob("*")
            return {p: p.read_bytes() for p in paths if p.is_file() and ".input." not in p.name}
        for name, write in writers(1.0):
            write(name)
        before, later = files(), writers(2.0)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, -1))
        for name, write in later:
            try:
                write(name)
            except gpudebug.GpudebugError as error:
                print(str(error).partition(": ")[2])
        print(files() == before)
        """,
        cwd=tmp_path,
    )
    assert printed.splitlines() == ["File too large."] * 4 + ["True"]
