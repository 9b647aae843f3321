import gzip
import io
import re
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

import gpudebug
from gpudebug.errors import UsageError
from gpudebug.recording import Recording
from gpudebug.store.tables.context import NOTES
from tests.support.findings import only
from tests.support.traces import GPU, make_trace

KEPT = [
    "action",
    "address",
    "nbytes",
    "thread",
    "stream",
    "worker",
    "device",
    "allocator",
    "memory",
]
RMM_ROW = (
    r"\d+,\d\d:\d\d:\d\d\.\d{6},(allocate|free|allocate failure),0x[0-9a-f]+,\d+,(0|0x[0-9a-f]+),"
)


def assert_same_events(loaded, original, same_clock=True):
    """With auto_flush, a row is stamped as it is written: a moment after its event."""
    ours, theirs = (r.events.astype({"device": str}) for r in (loaded, original))
    for device in set(theirs["device"]) | set(ours["device"]):
        a, b = (events[events["device"] == device] for events in (ours, theirs))
        assert a[KEPT].values.tolist() == b[KEPT].values.tolist()
        late_ns = a["time_ns"].values - (b["time_ns"].values - theirs["time_ns"][0])
        assert np.abs(late_ns).max() < (1000 if same_clock else 10**10)
    assert original._trace.table(NOTES).query("kind == 'fault'").empty


def work():
    kept = np.ones(1000)
    thread = threading.Thread(target=np.zeros, args=[5000])
    thread.start()
    thread.join()
    return kept


def test_one_device_goes_to_the_file_named(tmp_path):
    with gpudebug.record() as recording:
        work().resize(9000, refcheck=False)

    assert recording.export(tmp_path / "x.csv") == [tmp_path / "x.csv"]

    header, *rows = (tmp_path / "x.csv").read_text().splitlines()
    assert header == "Thread,Time,Action,Pointer,Size,Stream,Device,Allocator,Memory"
    assert all(re.fullmatch(RMM_ROW + "host,numpy,host", row) for row in rows)
    assert_same_events(gpudebug.load(tmp_path / "x.csv"), recording)


def test_several_devices_and_allocators_come_back_exactly(tmp_path):
    pools = [GPU, GPU | {"allocator": "torch"}, GPU | {"device": "cuda:1", "memory": "managed"}]
    pools.append(GPU | {"device": "host", "memory": "pinned", "worker": '=cmd("a,b")'})
    events = [("+", 2**64 - 16, 10 + pool, 1, pool) for pool in range(4)]
    events += [("!", 0, 2**62, 1, 1), ("-", 2**64 - 16, 0, 1, 1), ("-", 32, 7, 1, 2)]
    midnight = time.mktime((2024, 5, 2, 0, 0, 0, 0, 0, -1))
    original = Recording(make_trace(events, pools, started_ns=int(midnight * 1000 - 2) * 10**6))

    written = original.export(tmp_path / "x.csv")

    assert [path.name for path in written] == ["x.dev0.csv", "x.dev1.csv", "x.host.csv"]
    assert ",23:59:59.998000,allocate,0xfffffffffffffff0,10,0," in written[0].read_text()
    assert ',"\'=cmd(""a,b"")"\n' in written[2].read_text()
    loaded = gpudebug.load(tmp_path / "x.csv")
    assert loaded.events[[*KEPT, "time_ns"]].values.tolist() == (
        original.events[[*KEPT, "time_ns"]].values.tolist()
    )
    assert loaded.summary().values.tolist() == original.summary().values.tolist()


def test_an_empty_recording_exports_a_header(tmp_path):
    (path,) = Recording(make_trace([])).export(tmp_path / "x.csv")
    assert gpudebug.load(path).events.empty


@pytest.mark.parametrize("auto_flush", [False, True])
def test_every_kind_of_target_gets_every_event(tmp_path, monkeypatch, auto_flush):
    monkeypatch.chdir(tmp_path)
    text, binary = io.StringIO(), io.BytesIO()
    with (
        (tmp_path / "stream.csv").open("w") as file,
        gzip.open(tmp_path / "zipped.gz", "wt") as zipped,
    ):
        targets = ["log.csv", file, zipped, text, binary]
        with gpudebug.record(log_file=targets, auto_flush=auto_flush) as recording:
            monkeypatch.chdir("/")
            work()
            recording.flush()
            work()
        assert not file.closed
    (tmp_path / "text.csv").write_text(text.getvalue())
    (tmp_path / "binary.csv").write_bytes(binary.getvalue())

    for name in ["log.csv", "log.host.csv", "stream.csv", "zipped.gz", "text.csv", "binary.csv"]:
        assert_same_events(gpudebug.load(tmp_path / name), recording, not auto_flush)


def test_rows_arrive_on_flush_and_by_themselves(tmp_path):
    log = tmp_path / "log.host.csv"
    with gpudebug.record(log_file=tmp_path / "log.csv") as recording:
        np.empty(12345, np.uint8)
        recording.flush()
        assert log.read_text().count(",12345,") == 2
        np.empty(54321, np.uint8)
        deadline = time.monotonic() + 30
        while log.read_text().count(",54321,") < 2:
            assert time.monotonic() < deadline
            time.sleep(0.02)


def test_auto_flush_survives_a_kill(tmp_path):
    code = (
        "import gpudebug, numpy, os\n"
        "with gpudebug.record(log_file=True, auto_flush=True):\n"
        "    x = numpy.empty(777, 'u1'); os.kill(os.getpid(), 9)"
    )
    command = ["env", f"GPUDEBUG_LOG_FILE={tmp_path / 'log'}", sys.executable, "-c", code]
    assert subprocess.run(command).returncode == -9
    assert gpudebug.load(tmp_path / "log.host").summary()["end_bytes"].tolist() == [777]


@pytest.mark.parametrize("auto_flush", [False, True])
def test_a_file_per_gpu(tmp_path, cp, auto_flush):
    devices = range(min(cp.cuda.runtime.getDeviceCount(), 2))
    with gpudebug.record(log_file=tmp_path / "log.csv", auto_flush=auto_flush) as recording:
        for device in devices:
            with cp.cuda.Device(device), cp.cuda.Stream():
                cp.empty(1000 * (device + 1), "u1")
        with pytest.raises(MemoryError):
            cp.empty(1 << 45, "u1")

    for device in devices:
        assert f",{1024 * (device + 1)},0x" in (tmp_path / f"log.dev{device}.csv").read_text()
    assert f",allocate failure,0x0,{1 << 45},0," in (tmp_path / "log.dev0.csv").read_text()
    assert_same_events(gpudebug.load(tmp_path / "log.csv"), recording, not auto_flush)


def test_bad_targets_stop_the_recording_before_it_starts(tmp_path):
    closed = io.StringIO()
    closed.close()
    for target, message in [
        (tmp_path / "absent" / "log.csv", "No such file"),
        (tmp_path, "it is a folder"),
        (closed, "closed file"),
        ([io.StringIO(), 3], "not 3"),
    ]:
        with pytest.raises(UsageError, match=message), gpudebug.record(log_file=target):
            pytest.fail("the block ran")


def test_a_stream_that_fails_does_not_harm_the_others(tmp_path):
    stream = io.StringIO()
    with gpudebug.record(log_file=[stream, tmp_path / "log.csv"]) as recording:
        stream.close()
        work()
    assert only(recording, "lost_data", "is incomplete").severity == "warning"
    assert_same_events(gpudebug.load(tmp_path / "log.csv"), recording)


def test_the_magic_writes_a_log(kernel, tmp_path):
    kernel.ok(f"%%trace_alloc -q --log-file {tmp_path}/log.csv\nx = np.empty(4321, 'u1')")
    assert 4321 in gpudebug.load(tmp_path / "log.csv").blocks["nbytes"].tolist()
