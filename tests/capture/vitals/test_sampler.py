import gc
import mmap
import threading
import time
from unittest import mock

import numpy as np
import psutil
import pytest

import gpudebug
from gpudebug.analysis.vitals import findings
from gpudebug.capture import session
from gpudebug.capture.probes.vitals import VitalsProbe
from gpudebug.capture.vitals.gauges import Sampler
from gpudebug.store.tables.vitals import VITALS
from tests.support import fake_nvml
from tests.support.fake_nvml import Card
from tests.support.traces import make_trace

GPU_FIELDS = {
    "utilization": {"utilization_percent"},
    "total": {"memory_used_bytes", "memory_total_bytes"},
    "temperature": {"temperature_c"},
    "milliwatts": {"power_w"},
    "clock_events": {"throttle_reasons"},
}


def last_samples(rec, name):
    rows = rec.vitals.query("sampled and name == @name")
    return dict(zip(rows["attr"], rows["value"], strict=True))


def gpu_samples(*cards):
    with fake_nvml.installed(*cards), gpudebug.record() as rec:
        rec.flush()
    samples = [last_samples(rec, f"cuda:{ordinal}") for ordinal in range(len(cards))]
    return [{k: v for k, v in each.items() if not k.startswith("pool")} for each in samples]


def headlines(trace):
    return [finding.headline for finding in findings(trace)]


def test_each_gpu_is_sampled():
    busy = Card(used=3 << 30, utilization=97, temperature=71, milliwatts=512_340, clock_events=4)
    idle, second = gpu_samples(Card(), busy)
    assert (idle["utilization_percent"], idle["throttle_reasons"]) == (0, "none")
    assert second == {
        "utilization_percent": 97,
        "memory_used_bytes": 3 << 30,
        "memory_total_bytes": 80 << 30,
        "temperature_c": 71,
        "power_w": 512.3,
        "throttle_reasons": "power cap",
    }


@pytest.mark.parametrize("field", GPU_FIELDS)
def test_an_unsupported_field_hides_only_itself(field):
    (samples,) = gpu_samples(Card(**{field: None}))
    assert set(samples) == set().union(*GPU_FIELDS.values()) - GPU_FIELDS[field]


def test_with_no_gpu_the_process_and_the_host_are_sampled_and_the_report_says_nothing_of_it():
    gc.collect()
    with fake_nvml.installed(), gpudebug.record() as rec:
        before = last_samples(rec, "process")["rss_bytes"]
        # Fresh pages: malloc could hand out memory that is resident already.
        ballast = np.frombuffer(mmap.mmap(-1, 64 << 20), np.uint8)
        ballast[:] = 1
        deadline = time.monotonic() + 0.1
        while time.monotonic() < deadline:
            pass
    process, host = last_samples(rec, "process"), last_samples(rec, "host")
    assert process["rss_bytes"] - before > ballast.nbytes / 2
    assert rec.vitals.query("attr == 'cpu_percent'")["number"].max() > 0
    assert host["memory_used_bytes"] < host["memory_total_bytes"] == psutil.virtual_memory().total
    assert 0 <= host["utilization_percent"] <= 100
    assert headlines(rec._trace) == []


def test_a_mock_of_open_gets_none_of_our_calls():
    with gpudebug.record() as rec, mock.patch("builtins.open", mock.mock_open()) as opened:
        session.active[-1]._poll()
        session.active[-1].probe(VitalsProbe).flush()
    opened.assert_not_called()
    assert last_samples(rec, "host")["memory_total_bytes"] == psutil.virtual_memory().total


def test_a_running_recording_is_sampled_in_the_background_and_only_changes_are_written():
    card = Card(temperature=40)
    with fake_nvml.installed(card), gpudebug.record() as rec:
        rec.flush()
        card.temperature = 41
        while last_samples(rec, "cuda:0")["temperature_c"] != 41:
            time.sleep(0.05)
    rows = rec.vitals.query("name == 'cuda:0'").groupby("attr")["value"].agg(list)
    assert (rows["temperature_c"], rows["power_w"]) == ([40, 41], [70.0])


def test_a_day_of_changing_samples_is_written_a_few_seconds_apart(monkeypatch):
    with gpudebug.record():
        running = session.active[-1]
        probe, written, clock = running.probe(VitalsProbe), [], [0]
        with running._lock, monkeypatch.context() as patch:
            patch.setattr(running, "now_ns", lambda: clock[0])
            patch.setattr(probe._sampler, "sample_if_due", lambda: None)
            patch.setattr(probe, "_write_samples", lambda: written.append(clock[0]))
            for clock[0] in range(0, 86_400 * 10**9, 10**9 // 2):
                probe.poll()
    assert len(written) < 20_000
    assert np.diff(written).max() == 5e9


def test_pools_are_sampled_with_no_cuda_call(cp, pool, host_cuda):
    kept = cp.empty(1 << 20, "u1")
    cp.empty(2 << 20, "u1")
    calls = host_cuda.calls.copy()
    sampling = threading.Thread(target=Sampler().sample)
    sampling.start()
    sampling.join()
    assert host_cuda.calls == calls
    with gpudebug.record() as rec:
        pass
    samples, default = last_samples(rec, "cuda:0"), cp.get_default_memory_pool()
    assert samples["pool_used_bytes"] == kept.nbytes + default.used_bytes()
    assert samples["pool_reserved_bytes"] == (3 << 20) + default.total_bytes()


@pytest.mark.gpu
def test_a_real_gpu_reports_every_field_and_both_libraries_pools(cp):
    torch = pytest.importorskip("torch")
    with gpudebug.record() as rec:
        arrays = cp.ones(1 << 26, "u1"), torch.ones(1 << 26, dtype=torch.uint8, device="cuda")
        rec.flush()
    samples = last_samples(rec, "cuda:0")
    assert set(samples) >= set().union(*GPU_FIELDS.values())
    assert sum(array.nbytes for array in arrays) <= samples["pool_used_bytes"]
    assert samples["pool_used_bytes"] <= samples["pool_reserved_bytes"]
    assert samples["pool_reserved_bytes"] < samples["memory_used_bytes"]


def test_overheating_is_reported_and_the_power_cap_is_not():
    cards = Card(clock_events=0x04), Card(clock_events=0x24)
    with fake_nvml.installed(*cards), gpudebug.record() as rec:
        rec.flush()
    (headline,) = headlines(rec._trace)
    assert headline.startswith("cuda:1 was slowed down (power cap, thermal)")


def test_the_report_gives_the_latest_values_and_says_when_one_stopped_being_finite():
    with gpudebug.record() as rec:
        for best, loss in [(np.inf, 2.0), (2.0, np.nan)]:
            gpudebug.set_vital("Train", "best", best)
            gpudebug.set_vital("Train", "loss", loss)
    turned, latest = headlines(rec._trace)
    assert turned.startswith("The vital Train.loss became nan")
    assert latest == "Vitals: Train.best = 2, Train.loss = nan."


@pytest.mark.parametrize(("used", "warnings"), [(99, 1), (50, 0)])
def test_a_process_that_died_on_a_full_host_gets_a_hint(used, warnings):
    samples = [
        ("process", "rss_bytes", 40),
        ("host", "memory_used_bytes", used),
        ("host", "memory_total_bytes", 100),
    ]
    rows = [
        {"name": name, "attr": attr, "value": str(value), "type": "int", "sampled": True}
        for name, attr, value in samples
    ]
    trace = make_trace([], tables={VITALS.name: VITALS.build(rows)}, status="unfinished")
    assert ["nearly full" in line for line in headlines(trace)] == [True] * warnings
