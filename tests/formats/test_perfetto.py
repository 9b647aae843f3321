import json

import numpy as np
import pytest

import gpudebug
from gpudebug.formats import perfetto
from gpudebug.recording import Recording
from gpudebug.store.tables.logs import LOGS
from gpudebug.store.tables.memory import RESERVED
from gpudebug.store.tables.vitals import VITALS
from tests.support.traces import GPU, make_trace


@pytest.fixture
def export(tmp_path):
    def export(source):
        recording = source if isinstance(source, Recording) else Recording(source)
        (path,) = recording.export(tmp_path / "trace.json")
        events = json.loads(path.read_text(), parse_constant=pytest.fail)["traceEvents"]
        names = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
        return [event | {"process": names[event["pid"]]} for event in events]

    return export


def counter(events, process, name):
    own = [e for e in events if (e["ph"], e["process"], e["name"]) == ("C", process, name)]
    return [(event["ts"], *event["args"].values()) for event in own]


def test_counters_blocks_and_failures(export):
    source = 'a = f("</script>\\n")\nb = g()'
    steps = [("+", 2**64 - 8, 100, 1), ("+", 8, 7, 2, 1), ("!", 0, 999, 2), ("-", 2**64 - 8, 0, 0)]
    reserved = RESERVED.build([{"seq": 0, "time_ns": 0, "pool_id": 0, "reserved_bytes": 512}])
    pools = [GPU | {"start_bytes": 5}, GPU | {"device": "cuda:1"}]

    events = export(make_trace(steps, pools, source, {RESERVED.name: reserved}, duration_ns=9e6))

    assert counter(events, "cuda:0 (CuPy)", "live") == [
        (0, 5),
        (0, 105),
        (2000, 105),
        (3000, 5),
        (9000, 5),
    ]
    assert counter(events, "cuda:0 (CuPy)", "reserved") == [(0, 512)]
    assert [(e["ph"], e["process"], e["name"], e["ts"]) for e in events if e["ph"] in "bei"] == [
        ("b", "cuda:0 (CuPy)", "In[1] line 1", 0),
        ("e", "cuda:0 (CuPy)", "In[1] line 1", 3000),
        ("b", "cuda:1 (CuPy)", "In[1] line 2", 1000),
        ("e", "cuda:1 (CuPy)", "In[1] line 2", 9000),
        ("i", "cuda:0 (CuPy)", "Failed to allocate 999 B", 2000),
    ]
    block = next(event["args"] for event in events if event["ph"] == "b")
    assert (block["address"], block["source"]) == ("0xfffffffffffffff8", source.split("\n")[0])


def test_vitals_and_log_records(export):
    loss = {"name": "train", "attr": "loss", "type": "float"}
    vitals = [loss | {"time_ns": 1000, "value": "0.5"}, loss | {"time_ns": 2000, "value": "nan"}]
    record = {"time_ns": 3000, "level": "ERROR", "submodule": "IO", "message": "one\ntwo"}
    tables = {VITALS.name: VITALS.build(vitals), LOGS.name: LOGS.build([record])}

    events = export(make_trace([], tables=tables))

    assert counter(events, "Vitals", "train.loss") == [(1, 0.5)]
    instants = [(event["name"], event["ts"]) for event in events if event["ph"] == "i"]
    assert instants == [("train.loss = nan", 2), ("ERROR IO: one", 3)]


def test_calls_span_their_allocations(export, kernel, tmp_path):
    kernel.ok(f"%%trace_api -q --save {tmp_path}/run.gpudebug\nx = np.ones(1000)\ny = x + x")
    events = export(gpudebug.load(tmp_path / "run.gpudebug"))
    calls = [event for event in events if event["ph"] == "X"]
    assert [call["args"]["source"] for call in calls] == ["x = np.ones(1000)", "y = x + x"]
    block = [event for event in events if event["ph"] == "b" and event["args"]["bytes"] == 8000][1]
    assert calls[1]["ts"] <= block["ts"] <= calls[1]["ts"] + calls[1]["dur"]


def test_a_long_recording_is_thinned_without_losing_its_spike(export, monkeypatch):
    monkeypatch.setattr(perfetto, "MAX_COUNTER_POINTS", 50)
    monkeypatch.setattr(perfetto, "MAX_SLICES", 3)
    sizes = np.random.default_rng(0).integers(1, 100, 1000).tolist()
    sizes[617] = 10**6

    events = export(make_trace([(action, 8, size, 1) for size in sizes for action in "+-"]))

    live = counter(events, "cuda:0 (CuPy)", "live")
    assert len(live) <= 50 and (1234_000, 10**6) in live and live[-1][1] == 0
    assert sorted(e["args"]["bytes"] for e in events if e["ph"] == "b") == sorted(sizes)[-3:]
    assert "Only the 3 largest blocks are shown, of 1,000" in [event["name"] for event in events]
