"""The HTML report, opened from a file."""

import re
import threading
import time
from functools import partial

import numpy as np
import pytest
from playwright.sync_api import expect

import gpudebug
from gpudebug.analysis.timeline.bands import Filters
from gpudebug.analysis.timeline.chart import Chart
from gpudebug.analysis.timeline.scopes import find_scope
from gpudebug.recording import Recording
from gpudebug.store import ranks
from gpudebug.store.tables.logs import LOGS
from gpudebug.store.tables.memory import RESERVED
from gpudebug.store.tables.training import STEPS
from gpudebug.store.trace import Trace
from gpudebug.units import format_bytes
from gpudebug.views import page_tables
from tests.support.chart_driver import MARGIN_LEFT, MARGIN_RIGHT, ChartDriver
from tests.support.check_traces import checked_trace
from tests.support.large_traces import random_trace
from tests.support.role_traces import training_snapshot
from tests.support.traced_calls import checked, traced
from tests.support.traces import GPU, make_trace
from tests.support.training_traces import training_trace
from tests.support.transfer_traces import transfer_trace

HOSTILE = "</script><img src=x onerror=alert(1)> $title é"
EVENTS = [("+", 2**64 - 512, 4096, 1), ("+", 2, 65536, 2), ("-", 2, 0, 2), ("+", 3, 512, 1, 1)]


@pytest.fixture
def open_page(chromium, tmp_path):
    page, problems = chromium.new_page(), []
    page.on("pageerror", problems.append)
    page.on("console", lambda line: line.type != "error" or problems.append(line))
    page.on("dialog", problems.append)
    page.on("request", lambda r: r.url.startswith(("file:", "data:")) or problems.append(r))

    def open_(trace):
        [path] = Recording(trace).export(tmp_path / "report.html")
        page.goto(path.as_uri())
        return ChartDriver(page, page.locator("body"))

    yield open_
    page.close()
    assert problems == []


def test_the_page_lists_blocks_and_keeps_text_as_text(open_page):
    logs = {LOGS.name: LOGS.build([{"level": "ERROR", "message": HOSTILE}, {"message": "other"}])}
    pools = [GPU, {**GPU, "device": "cuda:1"}]
    chart = open_page(make_trace(EVENTS, pools, f"a()\nb('{HOSTILE}')", logs, title=HOSTILE))
    root, rows = chart.root, chart.root.locator(".gd-inspector tbody tr")
    expect(root.locator("h1")).to_contain_text(HOSTILE)
    root.get_by_role("tab", name="Timeline").click()  # the error makes it open on Logs
    chart.expect_label(r"at most 68\.0 KiB; 2 blocks drawn")

    chart.click(0.5)
    expect(chart.heading).to_contain_text("68.0 KiB alive in 2 blocks")
    expect(root.locator(".gd-stack")).to_contain_text(HOSTILE)
    expect(rows.last).to_contain_text("0xfffffffffffffe00")
    root.get_by_text("Age", exact=True).click()
    expect(rows.first).to_contain_text("a()")
    chart.drag(0.5, 0.8)
    expect(chart.heading).to_contain_text("-64.0 KiB net")
    chart.click(0.2, y=245)
    expect(root.locator("tr[aria-selected=true]").first).to_contain_text("4.0 KiB")

    root.get_by_label("Memory space").select_option("cuda:1 · cupy")
    chart.expect_label("at most 512 B")
    root.get_by_role("tab", name="Logs").click()
    root.get_by_role("searchbox").fill("ONERROR")
    expect(root.locator(".gd-grid tbody tr:visible")).to_have_text([re.compile(re.escape(HOSTILE))])


def test_the_page_has_the_lanes_of_transfers(open_page):
    source = f"while True:\n    x.get()  # {HOSTILE}"
    chart = open_page(transfer_trace(source, ([2], "to_host", 5000, 8, 0.1)))
    expect(chart.root.locator(".gd-transfers").last).to_have_text("5,000 to host")
    chart.hover(0.5, y=296)
    expect(chart.tip).to_contain_text(re.compile(f"Copies to the host.*{re.escape(HOSTILE)}"))
    chart.click(0.5, y=296)
    expect(chart.root.locator(".gd-lines [aria-selected=true]")).to_contain_text("x.get()")


def test_a_finding_has_a_mark_that_tells_it(open_page):
    chart = open_page(checked_trace(HOSTILE, duration_ns=4_000_000))
    chart.hover(0.5, y=8)
    expect(chart.tip).to_contain_text("Found by a check")
    expect(chart.tip).to_contain_text(HOSTILE)
    chart.click(0.5, y=8)
    expect(chart.root.locator(".gd-inspector")).to_contain_text("alive")
    expect(chart.root.locator(".gd-inspector tr[aria-selected=true]")).to_have_count(0)


def test_of_equal_blocks_the_page_picks_the_newest_as_the_widget_does(open_page):
    chart = open_page(make_trace([("+", 0xA00 + at, 4096, 1) for at in range(4)]))
    chart.click(0.5)
    chart.page.keyboard.press("p")
    expect(chart.root.locator(".gd-inspector tr[aria-selected=true]")).to_contain_text("0xa03")


def test_a_large_recording_is_cut_down_but_keeps_its_spike(open_page, tmp_path):
    trace = random_trace(100_000, spike=True)
    chart = open_page(trace)
    chart.root.get_by_role("button", name="Event", exact=True).click()
    chart.expect_label("from the start")
    spike = Recording(trace).summary()["peak_seq"][0] / len(trace.events)
    for _ in range(6):
        chart.wheel(spike, -500)
        chart.expect_label(r"at most 3\.0 GiB")
        assert chart.coloured_height("line 20") > 100
    chart.click(spike)
    expect(chart.heading).to_contain_text("leaves out the 40,000 smallest blocks")
    expect(chart.root.locator(".gd-stack")).to_contain_text("work(20)")
    assert (tmp_path / "report.html").stat().st_size < 8_000_000


def test_a_large_baseline_is_squeezed_until_its_legend_entry_is_clicked(open_page):
    chart = open_page(make_trace(EVENTS[:3], [{**GPU, "start_bytes": 1 << 30}]))
    chart.expect_label(r"at most 1\.0 GiB")
    assert chart.coloured_height("line 2") > 100
    chart.root.get_by_role("button", name="before the recording").click()
    chart.expect_label("at most")
    assert chart.coloured_height("line 2") < 20  # its bar


def test_vitals_calls_and_tensors_have_their_tabs(open_page):
    def work():
        gpudebug.set_vital("train", "loss", 0.25)
        return np.full(1000, np.inf) * np.arange(1000.0)

    with np.errstate(invalid="ignore"), gpudebug.record(api=True, tensors=True) as rec:
        work()
    root = open_page(rec._trace).root
    for title, text in (("Vitals", "0.25"), ("Calls", "arange"), ("Tensors", "float64")):
        root.get_by_role("tab", name=title).click()
        expect(root.locator("main > div:visible").last).to_contain_text(text)
    expect(root.locator("tr[data-tone=error]")).to_have_count(1)


def test_a_recording_without_allocations_has_only_its_tables(open_page):
    chart = open_page(Trace(tables={LOGS.name: LOGS.build([{"message": "alone"}])}))
    expect(chart.root.get_by_role("tab")).to_have_text(["Logs"])
    expect(chart.root.locator("main")).to_contain_text("alone")


def test_the_training_tab_copes_with_many_layers_ranks_and_a_thinned_run(open_page):
    healthy = training_trace(300, 50_000, thinned=2000)
    broken = training_trace(300, 50_000, bad=(45_000, 170), thinned=2000, rank=1)
    root = open_page(ranks.merge({0: healthy, 1: broken}, lead=1)).root
    heat = root.locator(".gd-heat")

    def tip_at(share):
        box = heat.bounding_box()
        heat.hover(position={"x": 190 + share * (box["width"] - 198), "y": 100})
        return root.locator(".gd-training .gd-tip")

    expect(heat).to_have_accessible_name(
        re.compile("Outputs, 300 rows.*NaN at step 45,000, rank 1")
    )
    expect(root.locator(".gd-layer b")).to_have_text("blocks.170.mlp")
    assert heat.bounding_box()["height"] < 400
    expect(tip_at(0.945)).to_contain_text(re.compile(r"The highest in steps 4\d,\d+ to"))
    root.get_by_role("button", name="Near step 45,000").click()
    expect(heat).to_have_accessible_name(re.compile("1 step a column"))
    root.get_by_role("button", name="Gradients").click()
    root.get_by_placeholder("Filter layers").fill("S.29")
    expect(heat).to_have_accessible_name(re.compile("Gradients, 22 rows"))
    heat.press("ArrowDown")
    expect(root.locator(".gd-layer b")).to_have_text("blocks.29.mlp")


def test_a_layers_name_stays_text_and_each_rank_has_its_own_values(open_page):
    def run(rank, value):
        row = {"name": HOSTILE, "kind": "output", "value": value, "rms": value}
        return Trace({"rank": rank}, tables={STEPS.name: STEPS.build([row])})

    root = open_page(ranks.merge({0: run(0, 2.5), 1: run(1, np.nan)}, lead=0)).root
    for choice, value in (("Rank 0", "2.5"), ("Highest of all ranks", "NaN")):
        root.get_by_label("Rank", exact=True).select_option(label=choice)
        root.locator(".gd-heat").click(position={"x": 400, "y": 8})
        expect(root.locator(".gd-tip")).to_contain_text(f"{HOSTILE}: {value}")
    expect(root.locator(".gd-layer b")).to_have_text(HOSTILE)


def test_the_process_is_drawn_beside_the_traced_memory(open_page):
    with gpudebug.record() as rec:
        kept = np.ones(8 << 20, "u1"), b"x" * (100 << 20)
        time.sleep(0.1)
    chart = open_page(rec._trace)
    chart.expect_label(r"at most 8\.0 MiB.*; process \+1\d\d\.\d MiB")
    chart.hover(0.9)
    expect(chart.tip).to_contain_text("process (anonymous RSS)")
    del kept


def test_past_its_blocks_the_page_gives_the_true_total(open_page, monkeypatch):
    monkeypatch.setattr("gpudebug.views.page.MAX_BLOCKS", 2)
    monkeypatch.setattr("gpudebug.views.page.LEAST_PER_SCOPE", 2)
    small = [("+", at, 1024, 1) for at in range(1, 9)]
    chart = open_page(make_trace([*small, ("+", 20, 4096, 2), ("+", 21, 4096, 2), ("-", 20, 0, 2)]))
    chart.click(0.35, y=190)
    expect(chart.heading).to_contain_text(re.compile(r"^[3-5]\.0 KiB alive.* 0 B of it is listed"))


def test_the_page_filters_and_keeps_its_zoom(open_page):
    trace = random_trace(400)
    chart, blocks = open_page(trace), Recording(trace).blocks
    stream = int(blocks["stream"].max())
    chart.root.get_by_label("Stream", exact=True).select_option(str(stream))
    own = Chart(trace, find_scope(trace), Filters(stream=stream))
    chart.expect_label(f"at most {format_bytes(own.peak_bytes)}")
    for text, said in (("lots", "'lots' is not a size"), ("1 TiB", "No block passes")):
        chart.root.get_by_label("Least size").fill(text)
        chart.root.get_by_label("Least size").press("Enter")
        expect(chart.root).to_contain_text(said)
    chart.root.get_by_label("Least size").fill("")
    chart.root.get_by_label("Least size").press("Enter")
    chart.wheel(0.5, -400)
    chart.root.get_by_role("button", name="Event").click()
    chart.expect_label(r"from event [1-9]\d+ to event")


def test_the_page_has_the_segments(open_page, tmp_path):
    root = open_page(training_snapshot(tmp_path, fails_at_layer=2)).root
    root.get_by_role("tab", name="Segments").click()
    expect(root.get_by_label("Moment").locator(":checked")).to_have_text("Last failure")
    expect(root.locator(".gd-segment-legend")).to_contain_text(re.compile("net.py line 20.*free"))


def test_the_page_opens_on_the_answer_and_its_tables_follow_a_click(open_page):
    cell = "big = np.tile(np.ones(10**6), 5)\ntime.sleep(0.3)\nbad = np.log(-big[:9])\n"
    cell += "noise = make()\ntime.sleep(0.3)"
    with np.errstate(invalid="ignore"):
        run = traced(cell, namespace={"make": partial(np.ones, 10**6), "time": time}, tensors=True)
    chart = open_page(run.trace)
    root = chart.root
    selected = root.locator("tr[aria-selected=true]:visible")
    expect(root.get_by_role("tab", name="Tensors")).to_have_attribute("aria-selected", "true")

    root.get_by_role("tab", name="Timeline").click()
    chart.click(0.9, y=170)
    expect(selected).to_contain_text("38.1 MiB")
    for title, text in (("Calls", "tile"), ("Tensors", "output")):
        root.get_by_role("tab", name=title).click()
        expect(selected).to_contain_text(text)
        expect(selected).to_contain_text("np.tile")

    root.get_by_role("tab", name="Timeline").click()
    root.locator(".gd-inspector tbody tr", has_text="make()").first.click()
    root.get_by_role("tab", name="Calls").click()
    expect(root.get_by_text("no row for the block").first).to_be_visible()
    expect(selected).to_have_count(0)


@pytest.mark.parametrize("fails_at_layer", [None, 2])
def test_the_report_has_the_table_of_roles(open_page, tmp_path, fails_at_layer):
    root = open_page(training_snapshot(tmp_path, fails_at_layer=fails_at_layer)).root
    if fails_at_layer:  # under a verdict, the numbers fold away
        root.get_by_text("By role on").click()
    else:
        expect(root.get_by_text("for a lower peak")).to_be_visible()
    expect(root.locator(".gpudebug-report td", has_text="optimizer state")).to_be_visible()


NOTE_DRAWN_TEXTS = """() => {
    const draw = CanvasRenderingContext2D.prototype.fillText;
    window.drawn = {};
    CanvasRenderingContext2D.prototype.fillText = function (text, x, y) {
        window.drawn[text] = [x - this.measureText(text).width, x];
        draw.call(this, text, x, y);
    };
}"""


def test_what_lies_above_the_chart_is_named_clear_of_the_marks(open_page):
    tables = {
        RESERVED.name: RESERVED.build([{"reserved_bytes": 1 << 30}]),
        LOGS.name: LOGS.build([{"level": "WARNING", "time_ns": 2_900_000}]),
    }
    chart = open_page(make_trace(EVENTS[:3], tables=tables, duration_ns=3_000_000))
    chart.expect_label("at most")
    chart.page.evaluate(NOTE_DRAWN_TEXTS)
    chart.page.set_viewport_size({"width": 1000, "height": 800})
    # A function, since the page forbids the `eval` by which a mere expression is tried again.
    drawn = chart.page.wait_for_function("() => window.drawn['↑ reserved 1.0 GiB']")
    start, end = drawn.json_value()
    columns = chart.canvas.bounding_box()["width"] - MARGIN_LEFT - MARGIN_RIGHT
    mark = MARGIN_LEFT + columns * 2.9 / 3
    assert MARGIN_LEFT < start < end < mark - 4


def test_a_librarys_long_line_leaves_room_for_the_users_source(open_page):
    library = {"np": np}
    path = f"/site-packages/wordy/{'a_very_long_name_' * 6}.py"
    exec(compile("def make(): return np.ones(1 << 20)", path, "exec"), library)
    with gpudebug.record() as rec:
        kept = library["make"]()
    chart = open_page(rec._trace)
    chart.expect_label("at most")
    chart.root.locator(".gd-chart").press("p")
    inside = chart.root.locator(".gd-inspector tbody td", has_text="wordy: ").first
    source = chart.root.locator(".gd-inspector tbody td", has_text="kept = ").first
    expect(chart.heading).to_contain_text(format_bytes(kept.nbytes))
    assert inside.bounding_box()["width"] < source.bounding_box()["width"]


def test_the_page_opens_on_a_nan_that_came_after_the_rows_that_it_keeps(open_page, monkeypatch):
    monkeypatch.setattr(page_tables, "MAX_ROWS", 60)
    rec = checked("for i in range(50): y = np.ones(4) + i\nbad = np.log(-y)")
    root = open_page(rec._trace).root
    expect(root.locator("tr[aria-selected=true]:visible")).to_contain_text("np.log(-y)")
    expect(root).to_contain_text(
        f"This page has {len(page_tables.tables(rec._trace)[-1]['rows'])} of "
    )


def test_a_search_for_a_line_and_a_block_among_several_results(open_page):
    source = "u, s, vt = np.linalg.svd(x)\nsmall = [np.ones(2000 + n) for n in range(12)]"
    chart = open_page(
        checked(f"{source}\ntime.sleep(0.5)", "import time; x = np.random.rand(3, 700)")._trace
    )
    root = chart.root
    chart.click(0.9, y=170)
    root.locator(".gd-inspector input[type=search]").fill("line 1")
    rows = root.locator(".gd-inspector tbody tr:visible", has_text="0x")
    expect(rows).to_have_count(3)
    rows.filter(has_text="3.7 MiB").click()
    root.get_by_role("tab", name="Tensors").click()
    expect(root.locator("tr[aria-selected=true]:visible")).to_contain_text("(700, 700)")


def test_the_page_filters_by_thread_and_counts_what_it_does_not_list(open_page):
    kept = []
    with gpudebug.record() as rec:
        kept += [np.ones(16) for _ in range(70_000)]
        worker = threading.Thread(name="loader", target=lambda: kept.append(np.ones(1 << 20)))
        worker.start()
        worker.join()
    chart = open_page(rec._trace)
    chart.expect_label("at most")
    chart.root.locator(".gd-chart").press("p")
    expect(chart.heading).to_contain_text(f"{format_bytes(rec.summary()['peak_bytes'][0])} alive")
    expect(chart.heading).to_contain_text("of it is listed")
    chart.root.get_by_label("Thread", exact=True).select_option(
        label=f"loader ({worker.native_id})"
    )
    chart.expect_label(r"at most 8\.0 MiB")


def test_the_page_shows_a_nan_in_its_last_row_among_the_rows_before_it(open_page):
    rec = checked("for i in range(50): y = a + i\nbad = np.log(-y)", "a = np.ones(4)")
    root = open_page(rec._trace).root
    rows = root.locator(".gd-grid tbody tr:visible")
    expect(rows.last).to_contain_text("output bad")
    shown = rows.count()
    root.get_by_role("button", name="First page").click()
    expect(rows.first).to_contain_text("input a")
    assert rows.count() == shown and len(rec.tensors) % shown
