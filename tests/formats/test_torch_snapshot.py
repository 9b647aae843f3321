import collections
import gzip
import json
import os
import pickle
import struct
from pathlib import Path

import numpy as np
import pytest

import gpudebug
from gpudebug.analysis.memory.segments import findings, segments_table
from gpudebug.errors import FormatError
from gpudebug.formats import plain_pickle, torch_snapshot
from gpudebug.store.tables.segments import DEVICE_FREE
from tests.support.findings import only
from tests.support.snapshots import GIB, MIB, entry, fragmented, frames, segment

TOTALS = ["start_bytes", "peak_bytes", "end_bytes", "allocations"]


@pytest.fixture
def load(tmp_path):
    def load(content):
        path = tmp_path / "snapshot.pickle"
        path.write_bytes(content if isinstance(content, bytes) else pickle.dumps(content, 4))
        return gpudebug.load(path)

    return load


def totals(recording, columns=TOTALS):
    return recording.summary()[columns].values.tolist()


ENCODINGS = {
    **{f"protocol {n}": lambda data, n=n: pickle.dumps(data, n) for n in range(2, 6)},
    "gzip": lambda data: gzip.compress(pickle.dumps(data)),
    "json": lambda data: json.dumps(data, indent=1).encode(),
}


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_events_lines_and_older_blocks(load, encoding):
    recording = load(ENCODINGS[encoding](fragmented()))

    assert totals(recording) == [[1100, 10 * GIB + 1100, 400 * MIB + 1100, 2]]
    reserved = ["failures", "reserved_bytes", "unattributed_bytes"]
    assert totals(recording, reserved) == [[1, 10 * GIB + 2 * MIB, 0]]
    assert recording.events[["action", "time_ns", "lineno"]].values.tolist() == [
        ["allocate", 10_000, 20],
        ["free", 30_000, 20],
        ["allocate", 40_000, 31],
        ["failure", 50_000, 40],
    ]
    assert recording.blocks.query("live")["lineno"].tolist() == [31, 5, 0]
    assert recording._trace.table(DEVICE_FREE).values.tolist() == [[3, 50_000, 2 * GIB]]


def test_a_history_that_starts_late(load):
    history = [
        entry("free_completed", 4096, 70, line=9),
        entry("segment_free", 4096, 2 * MIB),
        entry("alloc", 1 << 30, 30, line=1),
        entry("free_requested", 1 << 30, 30),
    ]
    held = segment(1 << 30, (512, 30, 1), (512, 5, 2))
    held["blocks"][0]["state"] = "active_pending_free"

    recording = load({"segments": [held], "device_traces": [history]})

    assert totals(recording) == [[75, 75, 35, 1]]
    assert totals(recording, ["peak_reserved_bytes", "reserved_bytes"]) == [[2 * MIB + 1024, 1024]]
    assert recording.events["time_ns"].tolist() == [0, 1]
    assert 9 not in recording.by_line()["lineno"].tolist()


@pytest.mark.parametrize("timed", [True, False])
def test_several_devices(load, timed):
    def history(*times):
        return [entry("alloc", t, t, **({"time_us": t} if timed else {})) for t in times]

    idle = segment(64, (512, 8, None), device=3)
    recording = load({"segments": [idle], "device_traces": [history(1, 4), [], history(2, 3)]})

    assert recording.events["nbytes"].tolist() == ([1, 2, 3, 4] if timed else [1, 4, 2, 3])
    assert totals(recording, ["device", "end_bytes"]) == [
        ["cuda:0", 5],
        ["cuda:2", 5],
        ["cuda:3", 8],
    ]
    assert ("one after another" in recording.report()) != timed


def test_a_bare_list_of_old_segments(load):
    blocks = [
        {"size": 512, "state": "inactive", "history": [{"real_size": 9, "frames": frames(1)}]},
        {
            "size": 512,
            "state": "active_allocated",
            "history": [{"real_size": 40, "frames": frames(2)}],
        },
    ]
    recording = load([{"address": 4096, "total_size": 1024, "stream": 0, "blocks": blocks}])
    assert recording.blocks[["address", "nbytes", "lineno"]].values.tolist() == [[4608, 40, 2]]
    assert only(recording, "info", "no history").severity == "note"


def test_expandable_segments_grow_split_and_join(load):
    page = 20 * MIB
    history = [
        entry("segment_map", page, 2 * page),
        entry("alloc", 2 * page, 100, 1),
        entry("segment_unmap", page, page),
        entry("alloc", 2 * page + 512, 100, 1),
    ]
    held = [
        segment(0, page, is_expandable=True),
        segment(2 * page, (512, 100, 1), (512, 100, 1), page - 1024, is_expandable=True),
    ]
    trace = load({"segments": held, "device_traces": [history]})._trace

    columns = ["address", "total_bytes", "used_bytes", "largest_free_bytes"]
    assert segments_table(trace, 0)[columns].values.tolist() == [[0, 3 * page, 512, 2 * page]]
    assert segments_table(trace)[columns].values.tolist() == [
        [0, page, 0, page],
        [2 * page, page, 1024, page - 1024],
    ]


def test_the_backward_pass_belongs_to_the_line_that_started_it(load):
    autograd = "/env/site-packages/torch/autograd/__init__.py"
    inside = [
        {"filename": autograd, "line": 1, "name": name} for name in ("_make_grads", "backward")
    ]
    hook = [{"filename": "/home/me/train.py", "line": 3, "name": "hook"}]
    stacks = [[], inside + frames(7)[3:], frames(0)[:2], hook, frames(0)[:3], frames(8), []]
    history = [entry("alloc", 512 * i, 1, frames=each) for i, each in enumerate(stacks)]
    assert load({"device_traces": [history]}).events["lineno"].tolist() == [0, 7, 7, 3, 7, 8, 0]


def test_fragmentation_is_named_at_a_failure_and_at_the_end(load):
    snapshot = fragmented()
    headline = (
        "Fragmentation: a 10.0 GiB segment is 96% empty, pinned by 400.0 MiB from train.py line 31."
    )
    recording = load(snapshot)
    assert "largest gap was 9.6 GiB" in only(recording, "fragmentation", headline).message
    assert recording.segments[["free_bytes", "largest_free_bytes", "blocks"]].values.tolist() == [
        [2 * MIB - 1536, 2 * MIB - 2560, 2],
        [10 * GIB - 400 * MIB, 10 * GIB - 400 * MIB, 1],
    ]

    snapshot["device_traces"][0][-1]["size"] = 50 * GIB  # would not have fitted anyway
    (finding,) = findings(load(snapshot)._trace)
    assert (finding.severity.name, finding.headline) == ("REMARK", headline)
    assert findings(load({"segments": [segment(0, (GIB, GIB, 1)), segment(GIB, GIB)]})._trace) == []


@pytest.mark.parametrize(
    ("name", "asked", "reserved", "cached_at_failure"),
    [("oom", 700 * MIB, 1024 * MIB, 938.7), ("expandable", 1050 * MIB, 124 * MIB, 38.7)],
)
def test_snapshots_from_a_gpu_agree_with_pytorchs_counters(
    name, asked, reserved, cached_at_failure
):
    """From PyTorch 2.11. The figures are those of memory_stats() and of the error's message."""
    recording = gpudebug.load(Path(__file__).parent / "data" / f"torch_{name}.pickle")

    columns = ["peak_bytes", "end_bytes", "reserved_bytes", "peak_reserved_bytes"]
    assert totals(recording, columns) == [[1_052_037_348, 45_928_676, reserved, GIB]]
    assert recording.segments["used_bytes"].sum() == 45_929_472
    failure = recording.events.query("action == 'failure'").iloc[0]
    assert failure["nbytes"] == asked
    at_failure = segments_table(recording._trace, failure["seq"])
    assert round(at_failure["free_bytes"].sum() / MIB, 1) == cached_at_failure
    assert ("Fragmentation: a 1000.0 MiB segment" in recording.report()) == (name == "oom")


class Command:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("protocol", [2, 4])
def test_no_global_is_loaded(load, tmp_path, protocol):
    for payload in (Command(tmp_path / "ran"), collections.OrderedDict(), {1}):
        with pytest.raises(FormatError, match="more than plain data"):
            load(pickle.dumps({"segments": [], "x": payload}, protocol))
    assert not (tmp_path / "ran").exists()


def doubling_tuples(count):
    """t = (t, t), over and over: hashing or printing the last takes 2**count steps."""
    return b")\x94" + b"".join(b"h%c\x86\x94" % index for index in range(count))


BOMBS = {
    "huge memo index": (b"]r\xff\xff\xff\x7f.", "is damaged"),
    "huge string": (b"X\xff\xff\xff\x7fabc.", "cut short"),
    "huge frame": (b"\x95" + struct.pack("<Q", 1 << 40) + b"].", "cut short"),
    "deep lists": (b"]" * 100_000 + b"a" * 99_999 + b".", "nests more than 64"),
    "deep tuples": (b")" + b"\x85" * 100_000 + b".", "nests more than 64"),
    "doubling key": (b"}" + doubling_tuples(60) + b"Ns.", "dictionary key"),
    "doubling size": (
        b"}\x8c\x0ddevice_traces]]}(\x8c\x06action\x8c\x05alloc\x8c\x04addr"
        + doubling_tuples(50)
        + b"uaas.",
        "cannot be interpreted as an integer",
    ),
    "empty stack": (b"a.", "is damaged"),
    "append to a number": (b"K\x01Na.", "damaged pickle"),
}


@pytest.mark.timeout(20)
@pytest.mark.parametrize("name", BOMBS)
def test_bombs_are_refused(load, name):
    body, message = BOMBS[name]
    with pytest.raises(FormatError, match=message):
        load(b"\x80\x04" + body)


@pytest.mark.timeout(20)
def test_shared_references_do_not_multiply_the_work(load):
    shared_entries = [[entry("alloc", 0, 1)] * 50_000] * 1000
    shared_blocks = [segment(0, *[512] * 10_000)] * 10_000
    for snapshot in ({"device_traces": shared_entries}, {"segments": shared_blocks}):
        with pytest.raises(FormatError, match="repeats its entries by reference"):
            load(snapshot)

    long_stack = frames(1)[:1] * 100_000 + frames(1)
    history = [entry("alloc", 512 * i, 1, frames=long_stack) for i in range(10_000)]
    assert totals(load({"device_traces": [history]})) == [[0, 10_000, 10_000, 10_000]]

    itself = []
    itself.append(itself)
    with pytest.raises(FormatError):
        load({"segments": itself, "device_traces": itself})


def test_limits(load, monkeypatch):
    with pytest.raises(FormatError, match="nests too deeply"):
        load(b'{"segments":' + b"[" * 100_000)
    monkeypatch.setattr(plain_pickle, "MAX_CONTAINERS", 10)
    with pytest.raises(FormatError, match="more than 10 lists"):
        load(fragmented())
    monkeypatch.setattr(torch_snapshot, "MAX_BYTES", 100)
    with pytest.raises(FormatError, match="more than 100 B"):
        load(fragmented())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"weights": [1.0]}, "not a PyTorch memory snapshot"),
        ({"segments": [{"address": 0, "blocks": []}]}, "an entry has no 'total_size'"),
        ({"device_traces": [[entry("alloc", 0, -5)]]}, "-5 is not a size"),
        (pickle.dumps(fragmented())[:-50], "cut short"),
    ],
    ids=range(4),
)
def test_other_content_gets_its_cause(load, content, message):
    with pytest.raises(FormatError, match=message):
        load(content)


def test_random_damage_is_refused_or_read(load):
    random, whole = np.random.default_rng(0), pickle.dumps(fragmented(), 4)
    outcomes = set()
    for attempt in range(400):
        data = bytearray(whole)
        data[random.integers(3, len(data))] = random.integers(256)
        try:
            recording = load(bytes(data))
            outcomes.add("read" if attempt % 20 or recording.report() else "")
        except FormatError:
            outcomes.add("refused")
    assert outcomes == {"read", "refused"}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("cs336_medium_128_inference", [1_701_310_464, 1_736_962_048, 1_701_310_464, 1280]),
        ("npu_snapshot_with_empty_cache", [94_326_992, 597_327_488, 408_384_288, 2899]),
    ],
)
def test_other_peoples_snapshots(samples, name, expected):
    assert totals(gpudebug.load(samples / "torch" / f"{name}.pickle")) == [expected]
