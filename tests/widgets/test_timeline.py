"""The kernel's side of the widget, driven by the messages that the browser sends."""

import json
import tracemalloc
from dataclasses import replace

import ipywidgets
import pytest

from gpudebug.analysis.memory.ledger import ledger
from gpudebug.analysis.memory.usage import usage
from gpudebug.store.events import COLUMNS, Events
from gpudebug.store.tables.memory import LANES
from gpudebug.store.trace import Trace
from gpudebug.views.titles import scope_titles
from gpudebug.widgets import tabs as tabs_module
from gpudebug.widgets.panel import Focus, Panel, Pick
from gpudebug.widgets.tabs import Tabs
from gpudebug.widgets.timeline import Timeline
from tests.support.check_traces import checked_trace
from tests.support.large_traces import STREAMS, random_trace
from tests.support.role_traces import training_snapshot
from tests.support.traces import GPU, make_trace

SOURCE = "a = big()\nb = huge()  # <b>\nflag = tiny()\nc = too_much()"
EVENTS = [("+", 1, 4096, 1), ("+", 2, 65536, 2), ("+", 3, 8, 3), ("-", 2, 0, 2), ("!", 0, 9, 4)]


@pytest.fixture
def open_timeline():
    opened = []

    def open_(trace):
        timeline = Timeline(trace, Focus())
        timeline.sent = []
        timeline.send = lambda content, buffers=(): timeline.sent.append((content, buffers))
        timeline.tell = lambda **message: timeline._handle_custom_msg(message, [])
        opened.append(timeline)
        return timeline

    yield open_
    for timeline in opened:
        timeline.close()


@pytest.fixture
def timeline(open_timeline):
    trace = make_trace(EVENTS, source=SOURCE)
    columns = {name: trace.events.read(name) for name in COLUMNS}
    trace.events = Events.from_arrays(**columns | {"call_id": [10, 11, 12, 13, 14]})
    return open_timeline(trace)


def focus_of(timeline):
    focus = timeline._focus.picked
    return focus.time_ns, focus.line, focus.call_id


def test_a_click_on_a_spike_selects_the_block_line_and_call_that_made_it(timeline):
    timeline.tell(pick={"x": 2.5e6, "seq": 2})
    assert focus_of(timeline) == (2_500_000, ("In[1]", 2), 11)
    assert timeline.selection()[["nbytes", "age_ns"]].to_numpy().tolist() == [
        *[[65536, 1_500_000], [4096, 2_500_000], [8, 500_000]]
    ]
    shown = timeline.state["selection"]
    assert shown["title"] == "68.0 KiB alive in 3 blocks"
    assert shown["stack"] == [["In[1] line 2", "<module>", "b = huge()  # <b>", True]]

    timeline.tell(row=1)
    assert focus_of(timeline) == (2_500_000, ("In[1]", 1), 10)
    timeline.tell(clear=True)
    assert focus_of(timeline) == (None, None, None)
    assert timeline.selection().empty


def test_a_click_selects_the_band_under_it(timeline):
    for band, described in enumerate(timeline.scene["bands"]):
        timeline.tell(pick={"x": 2.5e6, "seq": 2, "band": band})
        assert described["label"] == "{} line {}".format(*focus_of(timeline)[1])


def test_a_click_on_a_failure_selects_the_line_that_asked(timeline):
    timeline.tell(pick={"x": 4e6, "seq": 4, "failure": True})
    assert focus_of(timeline) == (4_000_000, ("In[1]", 4), 14)


def test_a_click_on_a_finding_selects_its_line_and_call(open_timeline):
    timeline = open_timeline(checked_trace())
    timeline.tell(pick={"x": 2e6, "time_ns": 2_000_000, "finding": 0})
    assert focus_of(timeline) == (2_000_000, ("In[1]", 2), 5)


def test_a_click_beside_a_thin_bar_still_lists_its_block(timeline):
    timeline.tell(block={"block_id": 1, "x": 3.9e6})
    assert timeline.state["selection"]["block_id"] == 1


def test_a_brush_lists_changes_and_survives_a_change_of_axis(timeline):
    timeline.tell(brush=[1.5e6, 3.5e6])
    assert timeline.selection()["change"].to_dict() == {1: "freed", 2: "allocated"}
    timeline.tell(axis={"name": "event", "range": [0.5e6, 3.5e6]})
    assert timeline.scene["range"] == [1, 3]
    shown = timeline.state["selection"]
    assert (shown["title"], shown["span"]) == ("-64.0 KiB net", [2, 3])


def test_it_follows_what_another_panel_picks(timeline):
    timeline._focus.picked = Pick(time_ns=1_200_000, line=("In[1]", 3))
    assert timeline.selection()["nbytes"].tolist() == [65536, 4096]
    assert timeline.state["marked"] == ["In[1]", 3]


def test_the_source_has_each_lines_own_peak_share_of_the_peak_and_end(timeline):
    [section] = timeline.scene["listing"]
    assert [row.get("bytes") for row in section["rows"]] == [
        *[[4096, 4096, 4096], [65536, 65536, 0], [8, 8, 8], None]
    ]
    lines = ["".join(text for _, text in row["tokens"]) for row in section["rows"]]
    assert lines == SOURCE.split("\n")


def test_a_bad_size_is_explained_and_changes_nothing(timeline):
    timeline.tell(set={"least": "5 KiB"})
    timeline.tell(set={"least": "lots"})
    assert "'lots' is not a size" in timeline.sent[-1][0]["notice"]
    timeline.tell(query={"search": "", "sort": None, "descending": False, "number": 0})
    assert "'lots' is not a size" in timeline.sent[-1][0]["notice"]
    timeline.tell(set={"by": "size"})
    assert timeline.scene["peak"]["bytes"] == 65536


def test_a_stream_of_64_bits_can_be_picked(open_timeline):
    timeline = open_timeline(random_trace(500))
    timeline.tell(set={"stream": timeline.scene["choices"]["stream"][1][0]})
    timeline.tell(brush=timeline.scene["extent"])
    assert set(timeline.selection()["stream"]) == {STREAMS[1]}


def test_growth_and_rest_keep_the_selection_and_the_filters(timeline):
    timeline.tell(set={"least": "100"})
    timeline.tell(pick={"x": 2e6, "seq": 2})
    timeline.refresh(make_trace([*EVENTS, ("+", 4, 1 << 20, 1), ("+", 5, 1, 1)]))
    timeline.rest()
    assert timeline.scene["peak"]["bytes"] == 4096 + (1 << 20)
    assert timeline.selection()["nbytes"].tolist() == [65536, 4096]


def test_the_most_crowded_frames_stay_under_100_kb(open_timeline):
    timeline = open_timeline(random_trace(100_000, workers=64, failures=20_000, logs=20_000))
    for scope in ("all workers · cupy", "worker-0 · cuda:0 · cupy"):
        timeline.tell(set={"scope": scope, "axis": "event"})
        for stop in (200_000, 15_000, 800, 400, 200):
            timeline.tell(frame={"x0": 0, "x1": stop, "columns": 4000}, request="r")
            content, buffers = timeline.sent[-1]
            text = json.dumps(content["frame"], ensure_ascii=False).encode()
            assert len(text) + sum(map(len, buffers)) < 95_000


def test_the_widget_adds_little_to_the_ledgers_memory(open_timeline):
    trace = random_trace(250_000)
    ledger(trace), usage(trace)
    open_timeline(random_trace(10))  # imports
    tracemalloc.start()
    open_timeline(trace)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes / len(trace.events) < 6


class Notes(Panel):
    title = "Notes"

    @staticmethod
    def has_content(trace):
        return "note" in trace.meta

    def __init__(self, trace, focus):
        super().__init__(trace, focus)
        self.widget = ipywidgets.Label(trace.meta["note"].upper())
        self.start_following()

    def follow(self, pick):
        self.widget.value = str(pick.call_id or self.widget.value)


@pytest.fixture
def open_tabs(monkeypatch):
    monkeypatch.setattr(tabs_module, "panel_kinds", lambda: [Notes])
    before, opened = set(ipywidgets.Widget.widgets), []
    yield lambda trace: opened.append(Tabs(trace)) or opened[-1]
    opened[0].close()
    assert set(ipywidgets.Widget.widgets) == before


def test_a_tab_appears_with_its_content_and_its_panel_when_opened(open_tabs):
    trace = make_trace(EVENTS)
    tabs = open_tabs(trace)
    assert tabs.titles == ["Timeline"]
    tabs.refresh(replace(trace, meta={"note": "hello"}))
    assert (tabs.titles, tabs.panels) == (["Timeline", "Notes"], {})
    tabs.focus.picked = Pick(call_id=7)
    tabs._tab.selected_index = 1
    assert tabs.panels["Notes"].widget.value == "7"


def test_without_allocations_the_first_panel_is_on_show(open_tabs):
    tabs = open_tabs(Trace({"note": "hello"}))
    assert (tabs.titles, tabs.panels["Notes"].widget.value) == (["Notes"], "HELLO")


def test_a_broken_panel_says_so_and_leaves_the_timeline(open_tabs):
    tabs = open_tabs(make_trace(EVENTS, note=None, status="running"))
    assert "This tab failed: AttributeError" in tabs._pages["Notes"].children[0].value
    assert tabs.timeline.scene["running"]


def test_numbered_workers_and_their_client_have_names():
    pools = [GPU, {**GPU, "worker": "0"}, {**GPU, "worker": "gpu-7"}]
    trace = make_trace([("+", 1, 8, 1, pool) for pool in range(3)], pools)
    owners = {title.partition(" · cu")[0] for title in scope_titles(trace).values()}
    assert owners == {"client", "worker 0", "gpu-7", "all workers"}
    assert list(scope_titles(make_trace(EVENTS)).values()) == ["cuda:0 · cupy"]


def test_it_stacks_by_role(open_timeline, tmp_path):
    timeline = open_timeline(training_snapshot(tmp_path))
    timeline.tell(set={"by": "role"})
    bands = {band["label"] for band in timeline.scene["bands"]}
    assert bands >= {"parameters", "gradients", "optimizer", "activations"}


@pytest.mark.parametrize(("action", "is_offered"), [("-", False), ("+", True)])
def test_a_thread_that_only_frees_is_no_choice(action, is_offered):
    lanes = LANES.build([{"pool_id": 0, "thread": thread} for thread in (1, 2)])
    trace = make_trace(
        [("+", 1, 64, 1), (action, 1 + is_offered, 64, 1, 1)], tables={LANES.name: lanes}
    )
    timeline = Timeline(trace, Focus())
    choices = timeline.scene["choices"]
    timeline.close()
    assert len(choices["thread"]) == 1 + is_offered
    assert (["thread", "by thread"] in choices["by"]) == is_offered
