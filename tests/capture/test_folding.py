"""A folded recording against a whole one. Recordings nest, so both see the very same events."""

import gc
import json
import random
import threading
from collections import deque
from contextlib import contextmanager, suppress
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest

import gpudebug
from gpudebug.analysis.diagnosis.causes import live_lines
from gpudebug.analysis.diagnosis.failures import failures
from gpudebug.analysis.diagnosis.growth import growing_lines
from gpudebug.analysis.memory.folded import folded_event_count
from gpudebug.analysis.timeline.chart import Axis, Chart
from gpudebug.analysis.timeline.scopes import find_scope
from gpudebug.capture import session
from gpudebug.capture.importer import Importer
from gpudebug.capture.muting import muted
from gpudebug.store import imported
from gpudebug.store.events import Action
from gpudebug.store.tables.memory import LANES, POOLS
from tests.support.findings import kinds, only

MIB = 1 << 20
PLACE = ["device", "allocator", "memory", "lineno"]


@contextmanager
def folded_and_whole(bound=MIB):
    gc.collect()  # or the outer recording alone may see older arrays go
    with gpudebug.record(max_disk_bytes=bound) as folded, gpudebug.record() as whole:
        yield folded, whole
        for running in session.active:  # likewise while the inner one finishes
            running.recorder.unwatch_numpy()
    assert "folded" in kinds(folded) and "folded" not in kinds(whole)
    assert not kinds(folded) & {"lost_data", "internal_error"}, folded.report()


def alive_after(rec, seq):
    blocks = rec.blocks
    alive = (blocks["alloc_seq"].fillna(-1) <= seq) & (blocks["free_seq"].fillna(seq + 1) > seq)
    return sorted(blocks.loc[alive, [*PLACE, "pool", "address", "nbytes"]].values.tolist())


def assert_same_answers(folded, whole):
    for by in ("pool", "space", "device"):
        ours, theirs = folded.summary(by), whole.summary(by)
        assert len(ours) == len(theirs), ours.to_string()
        pd.testing.assert_frame_equal(*(t.drop(columns="peak_seq") for t in (ours, theirs)))
        key = [name for name in ("device", "allocator", "memory", "pool") if name in ours]
        for (_, one), (_, other) in zip(ours.iterrows(), theirs.iterrows(), strict=True):
            own = [(i, one[name]) for i, name in enumerate([*PLACE, "pool"]) if name in key]
            at_peaks = [
                [block for block in alive_after(rec, seq) if all(block[i] == v for i, v in own)]
                for rec, seq in ((folded, one["peak_seq"]), (whole, other["peak_seq"]))
            ]
            assert at_peaks[0] == at_peaks[1]
    pd.testing.assert_frame_equal(folded.by_line(), whole.by_line())
    assert alive_after(folded, len(folded.events)) == alive_after(whole, len(whole.events))
    assert len(folded.events) + folded_event_count(folded._trace) == len(whole.events)
    assert growing_lines(folded._trace) == growing_lines(whole._trace)
    for one, other in zip(failures(folded._trace), failures(whole._trace), strict=True):
        for name in ("lineno", "requested_bytes", "count", "retried", "live_bytes", "peak_bytes"):
            assert getattr(one, name) == getattr(other, name), name
        assert live_lines(folded._trace, one).equals(live_lines(whole._trace, other))


def random_program(choices, held, makers, steps, impossible):
    for _ in range(steps):
        make, roll = choices.choice(makers), choices.random()
        size = int(2 ** choices.uniform(0, 14))
        if roll < 0.7:
            make(size)
        elif roll < 0.84:
            held.append(make(size))
        elif roll < 0.99:
            if held:
                held.pop(choices.randrange(len(held)))
        elif roll < 0.994:
            [make(size) for _ in range(choices.randrange(60))]
        elif roll < 0.997:
            make(choices.randrange(MIB, 3 * MIB))
        else:
            with suppress(MemoryError):
                impossible()
    return held


def host_bytes(size):
    return np.empty(size, np.uint8)


def resized(size):
    array = host_bytes(size)
    array.resize(2 * size, refcheck=False)
    return array


@pytest.mark.parametrize("seed", range(2))
def test_a_folded_numpy_program_has_the_same_answers(seed, tmp_path):
    choices, older = random.Random(seed), [host_bytes(1000 + size) for size in range(50)]
    arguments = (choices, older, [host_bytes, resized], 10_000, lambda: host_bytes(1 << 60))
    with folded_and_whole() as (folded, whole):
        thread = threading.Thread(target=random_program, args=arguments)
        thread.start()
        thread.join()
        random_program(*arguments)
    assert len(folded.events) < len(whole.events) / 5
    assert_same_answers(folded, whole)
    assert set(gpudebug.diff(whole, folded).lines["status"]) == {"same"}
    loaded = gpudebug.load(folded.save(tmp_path / "saved.gpudebug"))
    assert loaded.report() == folded.report()
    pd.testing.assert_frame_equal(loaded.by_line(), whole.by_line())


@pytest.mark.examples
@pytest.mark.parametrize("seed", range(2))
def test_a_folded_cupy_program_has_the_same_answers(seed, cp, pool):
    choices, custom = random.Random(seed), cp.cuda.MemoryPool()
    custom.set_limit(256 * MIB)

    def after_a_flush(size):
        custom.free_all_blocks()
        return custom.malloc(size)

    makers = [pool.malloc, custom.malloc, after_a_flush, cp.cuda.alloc_pinned_memory, host_bytes]
    older = [pool.malloc(5000) for _ in range(20)]
    with folded_and_whole() as (folded, whole):
        random_program(choices, older, makers, 10_000, lambda: custom.malloc(512 * MIB))
    assert_same_answers(folded, whole)
    assert only(folded, "info", "reserved bytes keep only").severity == "note"


def leaks(kept, step):
    kept.append(np.ones(400) * 2)


def leaks_on_every_tenth_pass(kept, step):
    array = np.empty(4000)
    if step % 10 == 0:
        kept.append(array)


def fills_a_cache(kept, step):
    array = np.empty(4000)
    if step < 100:
        kept.append(array)


def slides_a_window(kept, step):
    kept.append(np.empty(4000))
    if len(kept) > 100:
        kept.popleft()


def empties_a_list_each_epoch(kept, step):
    if step % 100 == 0:
        kept.clear()
    kept.append(np.empty(4000))


def concatenates(kept, step):
    state = kept.pop() if kept else np.empty(0)
    state = np.concatenate([state, np.empty(200)])
    kept.append(state)


def concatenates_up_to_a_limit(kept, step):
    state = kept.pop() if kept else np.empty(0)
    state = np.concatenate([state[-140_000:], np.empty(1000)])
    kept.append(state)


@pytest.mark.parametrize(
    ("body", "grows"),
    [
        *[(body, True) for body in (leaks, leaks_on_every_tenth_pass, concatenates)],
        *[(body, False) for body in (fills_a_cache, slides_a_window, empties_a_list_each_epoch)],
        (concatenates_up_to_a_limit, False),
    ],
)
def test_the_growth_warning_is_that_of_the_whole_recording(body, grows):
    kept = deque()
    with folded_and_whole() as (folded, whole):
        for step in range(800):
            body(kept, step)
            for _ in range(20):
                np.empty(10)
    assert growing_lines(folded._trace) == growing_lines(whole._trace)
    assert ("growth" in kinds(folded)) == grows


def test_endless_failures_are_counted_and_the_first_and_last_are_kept():
    with folded_and_whole() as (folded, whole):
        pool_ids = [
            running.add_pool(device="cuda:0", allocator="rmm", memory="device", pool="default")
            for running in session.active
        ]
        for size in range(1, 30_001):
            for running, pool_id in zip(session.active, pool_ids, strict=True):
                running.recorder.record(Action.FAILURE, pool_id, 0, size, size, 0)
    assert_same_answers(folded, whole)
    assert folded.events["nbytes"].iloc[[0, -1]].tolist() == [1, 30_000]


def test_the_assertions_hold_on_a_folded_recording():
    with gpudebug.record(max_disk_bytes=MIB) as rec:
        for step in range(20_000):
            host_bytes(5000 if step == 777 else 100)
            if step == 999:
                leaked = host_bytes(30)
    rec.assert_peak_below(5001)
    rec.assert_no_leaks(tolerance=leaked.nbytes)
    with pytest.raises(AssertionError, match="5,000 bytes"):
        rec.assert_peak_below(5000)
    with pytest.raises(AssertionError, match="30 B in 1 block"):
        rec.assert_no_leaks()


def timed_events(seed, crowd):
    """Bursts of up to `crowd` blocks with pauses between them, as records to import."""
    choices, rows, live, now = random.Random(seed), [], [], 0
    while len(rows) < 40_000:
        wanted = choices.randrange(crowd)
        now += choices.choice([0, 0, 0, 30_000_000])
        while len(live) != wanted:
            now += choices.randrange(100_000)
            if len(live) < wanted:
                # Empty blocks share the null address.
                size = choices.choice([0, *(1 << bits for bits in range(12))])
                live.append((choices.randrange(2), size and len(rows) + 1, size))
                rows.append((now, Action.ALLOCATE, *live[-1], -1))
            else:
                rows.append((now, Action.FREE, *live.pop(choices.randrange(len(live))), -1))
    return np.array(rows, imported.EVENT)


def import_into_each(events):
    pool = {"device": "cuda:0", "allocator": "torch", "memory": "device", "pool": "default"}
    lanes = [{"pool_id": 0, "stream": stream} for stream in (0, 7)]
    for running in session.active:
        with muted():
            Importer(running).add(events, {POOLS: [pool], LANES: lanes})


@pytest.mark.parametrize(("seed", "crowd"), [(0, 8), (1, 40), (2, 600)])
def test_the_timeline_has_the_true_high_and_low_of_each_stretch(seed, crowd, tmp_path):
    events = timed_events(seed, crowd)
    with folded_and_whole() as (folded, whole):
        import_into_each(events)
    assert_same_answers(folded, whole)
    pd.testing.assert_frame_equal(folded.churn(), whole.churn())

    trace = folded._trace
    chart, axis = Chart(trace, find_scope(trace)), Axis(trace)
    steps = chart.steps(axis, 0, chart.folded.until_ns, 1000)
    signs = np.where(events["action"] == Action.FREE, -1, 1)
    level = np.append(0, np.cumsum(signs * events["nbytes"]))
    edges = np.searchsorted(events["time_ns"], [*steps.x, chart.folded.until_ns + 1])
    stretches = [level[first : last + 1] for first, last in pairwise(edges)]
    highs = [stretch.max() for stretch in stretches]
    assert len(highs) >= 8 and steps.band_bytes.sum(axis=1).tolist() == highs
    assert steps.low_bytes.tolist() == [stretch.min() for stretch in stretches]
    assert (chart.bands[-1].kind == "folded") == (crowd > 8)
    assert chart.steps(axis, *axis.extent, 7).band_bytes.sum(axis=1).max() == level.max()

    [path] = folded.export(tmp_path / "trace.json")
    exported = json.loads(path.read_text())["traceEvents"]
    counter = [event["args"]["bytes"] for event in exported if event["name"] == "live"]
    assert counter[: len(highs)] == highs and counter[-1] == level[-1]
    assert any("were folded" in event["name"] for event in exported)


def test_an_exported_rmm_log_has_the_peak_and_says_what_it_lacks(tmp_path):
    events = timed_events(0, 40)
    with folded_and_whole() as (folded, whole):
        import_into_each(events)
    with gpudebug.record() as exporting:
        [path] = folded.export(tmp_path / "log.csv")
    assert "only the other blocks" in exporting.logs["message"].item()
    totals = ["peak_bytes", "end_bytes"]
    assert gpudebug.load(path).summary()[totals].equals(whole.summary()[totals])


def test_a_snapshot_stays_readable_after_later_folds():
    with gpudebug.record(max_disk_bytes=MIB):
        for size in range(1, 1001):
            host_bytes(size)
        early = gpudebug.Recording(session.active[-1].snapshot())
        for _ in range(20_000):
            host_bytes(1)
        assert early.blocks["nbytes"].tolist() == list(range(1, 1001))
