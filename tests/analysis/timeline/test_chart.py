"""The chart against a plain replay of the blocks, one event at a time."""

import numpy as np
import pytest

from gpudebug.analysis.memory.blocks import blocks_table
from gpudebug.analysis.memory.usage import by_line, summary
from gpudebug.analysis.timeline.bands import STACKINGS, Filters, stackings
from gpudebug.analysis.timeline.chart import Axis, Chart
from gpudebug.analysis.timeline.marks import Marks
from gpudebug.analysis.timeline.scopes import find_scope, scopes
from gpudebug.analysis.timeline.selection import Moment, Stretch, in_view, selection_table
from gpudebug.errors import UsageError
from gpudebug.store.tables.memory import RESERVED
from gpudebug.store.trace import Trace
from tests.support.large_traces import SPIKE_BYTES, STREAMS, random_trace
from tests.support.traces import GPU, make_trace

HOST = {"device": "host", "allocator": "numpy", "memory": "host"}
FILTERS = [
    Filters(),
    Filters(thread=2),
    Filters(stream=STREAMS[1]),
    Filters(least_bytes=20_000),
    Filters(STREAMS[0], 1, 1024),
]


@pytest.fixture(scope="module")
def trace():
    return random_trace(3000, workers=3, failures=40, logs=500, spike=True)


def chart_of(trace, *arguments, **keywords):
    return Chart(trace, find_scope(trace), *arguments, **keywords)


def matching_blocks(trace, worker, filters=FILTERS[0]):
    blocks = blocks_table(trace)
    kept = (blocks["worker"] == worker) & (blocks["nbytes"] >= filters.least_bytes)
    for name in ("stream", "thread"):
        if getattr(filters, name) is not None:
            kept &= blocks[name] == getattr(filters, name)
    return blocks[kept].fillna({"alloc_seq": -1, "free_seq": len(trace.events)})


def replay(trace, blocks):
    """Live bytes at the start and after each event: `[seq + 1]`."""
    live = np.zeros(len(trace.events) + 1, np.int64)
    for first, stop, nbytes in blocks[["alloc_seq", "free_seq", "nbytes"]].to_numpy(np.int64):
        live[first + 1 : stop + 1] += nbytes
    return live


def random_ranges(axis, count):
    rng, (low, high) = np.random.default_rng(1), axis.extent
    yield low, high, 100
    for _ in range(count):
        span = (high - low) * 10 ** rng.uniform(-4, 0)
        start = rng.uniform(low, high - span)
        yield start, start + span, int(rng.choice([1, 3, 40, 300]))


@pytest.mark.parametrize("filters", FILTERS)
@pytest.mark.parametrize("by", [by for by in STACKINGS if by != "role"])
def test_steps_are_real_states_and_hold_each_columns_highest(trace, filters, by):
    chart = chart_of(trace, filters, by)
    live = replay(trace, matching_blocks(trace, chart.scope.space["worker"], filters))
    assert chart.peak_bytes == live.max()
    for axis in (Axis(trace, "time"), Axis(trace, "event")):
        x = axis.of_events(np.arange(len(trace.events)))
        for x0, x1, columns in random_ranges(axis, 15):
            steps = chart.steps(axis, x0, x1, columns)
            totals = steps.band_bytes.sum(axis=1)
            assert totals.tolist() == live[steps.seq + 1].tolist()
            assert len(totals) <= columns + 2
            assert (np.diff(steps.x) >= 0).all()
            inside = np.flatnonzero((x >= x0) & (x <= x1))
            assert totals[-1] == live[np.searchsorted(x, x1, "right")]
            changes = inside[live[inside + 1] != live[inside]]
            column_of = np.linspace(x0, x1, columns + 1)[1:-1].searchsorted
            highest, drawn = np.zeros((2, columns), np.int64)
            np.maximum.at(highest, column_of(x[changes], "right"), live[changes + 1])
            np.maximum.at(drawn, column_of(steps.x, "right"), totals)
            assert (drawn >= highest).all()
            if steps.exact:
                assert set(changes) <= set(steps.seq)


@pytest.mark.parametrize("by", ["line", "thread"])
def test_each_band_holds_its_own_blocks(trace, by):
    chart = chart_of(trace, by=by)
    blocks = matching_blocks(trace, chart.scope.space["worker"])
    column = blocks["lineno" if by == "line" else "thread"]
    states = chart.curve.after(np.arange(-1, len(trace.events)))
    named = [(i, band) for i, band in enumerate(chart.bands) if band.kind == "key"]
    assert len(named) == (8 if by == "line" else 2)
    for index, band in named:
        own = blocks[column == int(band.label.split()[-1])]
        assert states[:, index].tolist() == replay(trace, own).tolist()


def test_a_spike_of_one_event_shows_in_its_own_colour_at_every_zoom():
    trace = random_trace(50_000, spike=True)
    chart = chart_of(trace)
    band = [band.label for band in chart.bands].index("In[1] line 20")
    for axis in (Axis(trace, "time"), Axis(trace, "event")):
        [at] = axis.of_events(np.array([chart.totals.peak_seq]))
        for span in np.geomspace(1, axis.extent[1], 25):
            steps = chart.steps(axis, at - span / 3, at + span, 200)
            assert steps.band_bytes[:, band].max() == SPIKE_BYTES


def test_line_totals_agree_with_by_line(trace):
    chart = chart_of(trace)
    table = by_line(trace).query("worker == @chart.scope.space['worker']").set_index("lineno")
    for key, label in enumerate(chart.keys.labels[2:], 2):
        if (lineno := int(label.split()[-1])) in table.index:
            ours = chart.totals.peak_bytes[key], chart.totals.end_bytes[key]
            assert ours == tuple(table.loc[lineno, ["peak_bytes", "end_bytes"]])


def test_a_small_line_gets_a_band_on_request_and_the_rest_keep_their_colours(trace):
    before = chart_of(trace)
    small = before.keys.labels.index("In[1] line 12")
    after = chart_of(trace, always=small, earlier=before.bands)
    colours = [{b.label: b.colour for b in c.bands if b.kind == "key"} for c in (before, after)]
    assert colours[1].keys() - colours[0].keys() == {"In[1] line 12"}
    assert len(colours[0].items() & colours[1].items()) == 7
    assert sorted(colours[1].values()) == list(range(8))


@pytest.mark.parametrize("filters", FILTERS)
def test_selections_list_the_right_blocks(trace, filters):
    chart = chart_of(trace, filters)
    blocks = matching_blocks(trace, chart.scope.space["worker"], filters)
    made, freed = blocks["alloc_seq"], blocks["free_seq"]
    for first, stop in [(0, 30), (2500, 2700), (len(trace.events) - 5, len(trace.events))]:
        moment = Moment.at(Axis(trace, "event"), first, first)
        alive = selection_table(chart, moment, moment.blocks(chart))
        assert set(alive.index) == set(blocks.index[(made <= first) & (freed > first)])
        assert alive["nbytes"].is_monotonic_decreasing
        assert (alive["age_ns"].dropna() >= 0).all()

        stretch = Stretch(first, stop)
        changed = selection_table(chart, stretch, stretch.blocks(chart))
        for ends, change in ((made, "freed"), (freed, "allocated")):
            wanted = blocks.index[ends.between(first, stop - 1)]
            assert set(changed.index[changed["change"] != change]) == set(wanted)

        drawn = in_view(chart, first, stop, 5)
        backdrop = drawn[~np.isin(drawn.block_id, changed.index)]
        throughout = blocks.loc[(made < first) & (freed >= stop), "nbytes"]
        assert set(changed.index) <= set(drawn.block_id)
        assert sorted(backdrop.nbytes) == sorted(throughout.nlargest(5))


def test_worker_lanes_keep_each_workers_peak(trace):
    chart, axis = chart_of(trace), Axis(trace)
    highs = chart.worker_highs(axis, *axis.extent, 7)
    assert highs.max(axis=1).tolist() == summary(trace)["peak_bytes"].tolist()
    together = Chart(trace, find_scope(trace, "all workers · cupy"))
    live = sum(replay(trace, matching_blocks(trace, f"worker-{n}")) for n in range(3))
    assert together.peak_bytes == live.max()


def test_crowded_marks_are_merged_and_counted(trace):
    chart, axis = chart_of(trace), Axis(trace)
    marks = Marks(chart, axis)
    failures = summary(trace).set_index("worker")["failures"][chart.scope.space["worker"]]
    assert sum(mark.count for mark in marks.failures(*axis.extent, 3)) == failures
    logs = marks.logs(*axis.extent, 10)
    assert [mark.text.split()[0] for mark in logs] == ["EXCEPTION"] * 10
    assert sum(mark.count for mark in logs) == 500


def test_reserved_keeps_a_brief_high_and_then_settles():
    levels = [(0, 100), (50, 900), (51, 200)]
    rows = [{"seq": seq, "time_ns": seq * 10**6, "reserved_bytes": n} for seq, n in levels]
    events = [("+", n + 1, 1, 1) for n in range(100)]
    trace = make_trace(events, tables={RESERVED.name: RESERVED.build(rows)})
    chart, axis = chart_of(trace), Axis(trace, "event")
    assert [part.tolist() for part in chart.reserved(axis, 10, 100, 3)] == [
        [10, 50, 51],
        [100, 900, 200],
    ]


def test_the_gpu_leads_unless_another_space_failed():
    events = [("+", 1, 10, 1, 1), ("+", 1, 999, 1, 0), ("+", 2, 5, 1, 2)]
    pools = [HOST, GPU, {**GPU, "allocator": "torch"}]
    trace = make_trace(events, pools)
    assert [scope.label for scope in scopes(trace)] == [
        *["cuda:0 · cupy", "cuda:0 · torch", "host · numpy", "cuda:0 · all allocators"]
    ]
    assert find_scope(trace).label == "cuda:0 · cupy"
    assert find_scope(trace, allocator="torch").label == "cuda:0 · torch"
    assert Chart(trace, scopes(trace)[-1]).peak_bytes == 15
    assert find_scope(make_trace([*events, ("!", 0, 1, 1, 0)], pools)).label == "host · numpy"


def test_start_bytes_that_no_block_explains_are_a_band_that_filters_drop():
    trace = make_trace([("+", 1, 10, 1), ("-", 7, 100, 1)], [{**GPU, "start_bytes": 1000}])
    chart = chart_of(trace)
    assert chart.curve.after([-1, 0, 1]).tolist() == [[1000, 0], [1000, 10], [900, 10]]
    assert (chart.baseline_bytes, chart.mostly_baseline) == (900, True)
    assert chart_of(trace, by="size").peak_bytes == 1010
    assert chart_of(trace, Filters(least_bytes=50)).peak_bytes == 100
    assert chart_of(trace, Filters(least_bytes=10**30)).peak_bytes == 0


def test_events_at_one_instant_keep_their_spike():
    trace = make_trace([("+", 1, 10, 1), ("-", 1, 10, 1)])
    trace.events = trace.events.from_arrays(action=[1, 2], address=[1, 1], nbytes=[10, 10])
    axis = Axis(trace)
    steps = chart_of(trace).steps(axis, *axis.extent, 50)
    assert steps.band_bytes.sum(axis=1).tolist() == [0, 10, 0]


def test_without_stacks_blocks_are_stacked_by_size():
    trace = make_trace([("+", 1, 4096, 0), ("+", 2, 3 << 20, 0)])
    assert stackings(trace, find_scope(trace)) == ["size"]
    assert [band.label for band in chart_of(trace).bands] == ["1 MiB to 4 MiB", "4 KiB to 16 KiB"]


def test_what_cannot_be_drawn_says_why():
    untimed = make_trace([("+", 1, 10, 1)], timed=False)
    assert Axis(untimed).name == "event"
    with pytest.raises(UsageError, match="no timestamps"):
        Axis(untimed, "time")
    with pytest.raises(UsageError, match="no allocations"):
        find_scope(Trace())
    with pytest.raises(UsageError, match=r"device='cuda:7'.*has: cuda:0 · cupy"):
        find_scope(untimed, device="cuda:7")
