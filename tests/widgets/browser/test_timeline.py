"""The widget under a traced cell, used as a person would use it."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.chart_driver import ChartDriver

CELL = """%%trace_alloc -o rec
base = np.empty(4 << 20, "u1")  # <img src=x onerror=alert(1)>
for step in range(2000):
    small = np.empty(1024, "u1")
    if step == 1200: np.empty(64 << 20, "u1")
    if step == 300: gpudebug.get_logger("SIM").warning("<b>careful</b>")
worker = threading.Thread(target=lambda: kept.append(np.empty(2 << 20, "u1")))
worker.start(); worker.join()
try: np.empty(1 << 50, "u1")
except MemoryError: pass
for step in range(100): small = np.empty(1024, "u1")"""


@pytest.fixture
def lab(lab):
    lab.execute("import threading, time, pathlib, gpudebug, numpy as np; kept = []")
    return lab


@pytest.fixture
def chart(lab):
    driver = ChartDriver(lab.page, lab.run(CELL))
    driver.root.get_by_role("button", name="Event", exact=True).click()
    driver.expect_label("from the start to event")
    return driver


def spike_position(lab):
    return lab.eval("float(rec.summary()['peak_seq'][0] / len(rec.events))")


def test_hover_zoom_click_pan_brush_and_reset(lab, chart):
    spike = spike_position(lab)
    expect(chart.root.locator("img:visible")).to_have_count(0)
    chart.hover(spike)
    expect(chart.tip).to_contain_text(re.compile(r"68\.0 MiB.*line 5\s*64\.0 MiB"))
    lab.screenshot("timeline", chart.root)

    for _ in range(5):
        chart.wheel(spike, -400)
        chart.expect_label(r"at most 68\.0 MiB")
        assert chart.coloured_height("line 5") > 100
    chart.expect_label(r"; [1-9]\d* blocks drawn")
    chart.click(spike)
    expect(chart.heading).to_contain_text("68.0 MiB alive in")
    expect(chart.root.locator(".gd-stack")).to_contain_text("if step == 1200")
    expect(chart.root.locator(".gd-lines [aria-current=true]")).to_contain_text("step == 1200")
    assert lab.eval("rec.selection['nbytes'].tolist()[:2]") == [64 << 20, 4 << 20]
    lab.screenshot("timeline-zoomed", chart.root)

    chart.drag(0.2, 0.9, shift=True)
    expect(chart.heading).to_contain_text("allocated in")
    assert lab.eval("rec.selection.set_index('nbytes')['change'][64 << 20]") == "both"
    chart.drag(0.95, 0.02)
    chart.expect_label(r"at most 4\.0 MiB")
    chart.root.get_by_role("button", name="Reset zoom").click()
    chart.expect_label(r"from the start .* at most 68\.0 MiB")


def test_filters_highlights_and_marks(lab, chart):
    root = chart.root
    rows = root.locator(".gd-lines tr")
    expect(rows.filter(has_text="<img src=x onerror=alert(1)>")).to_contain_text("4.0 MiB" * 3)
    rows.filter(has_text="base =").click()
    expect(rows.filter(has_text="base =")).to_have_attribute("aria-selected", "true")
    chart.expect_label("at most")
    assert chart.coloured_height("line 5") == 0 < chart.coloured_height("line 2")

    log = lab.eval("float((rec.events['time_ns'] < rec.logs['time_ns'][0]).mean())")
    chart.hover(log, y=7)
    expect(chart.tip).to_contain_text("WARNING SIM: <b>careful</b>")
    chart.hover(lab.eval("float(rec.events['action'].eq('failure').argmax() / len(rec.events))"), 7)
    expect(chart.tip).to_contain_text("1.0 PiB refused")

    other = lab.eval("int(rec.blocks.query('nbytes == 2 * 2**20')['thread'].item())")
    root.get_by_label("Thread").select_option(str(other))
    chart.expect_label(r"at most 2\.0 MiB")
    root.get_by_label("Thread").select_option("")
    root.get_by_label("Least size").fill("big")
    root.get_by_label("Least size").press("Enter")
    expect(root).to_contain_text("'big' is not a size")
    root.get_by_label("Least size").fill("5 MiB")
    root.get_by_label("Least size").press("Enter")
    chart.expect_label(r"at most 64\.0 MiB; 1 block drawn")


def test_it_follows_the_theme_and_fits_a_narrow_window(lab, chart):
    light = chart.canvas.evaluate("canvas => canvas.toDataURL()")
    lab.set_theme("Dark")
    lab.page.wait_for_function(
        "([canvas, light]) => canvas.toDataURL() !== light",
        arg=[chart.canvas.element_handle(), light],
    )
    lab.page.set_viewport_size({"width": 520, "height": 1400})
    chart.canvas.click()
    lab.page.keyboard.press("p")
    expect(chart.heading).to_contain_text("68.0 MiB alive")
    app = chart.root.locator(".gd-app")
    assert app.evaluate("app => app.scrollWidth <= app.clientWidth && app.clientWidth < 520")
    lab.screenshot("timeline-dark-narrow", chart.root)


def test_a_spike_leads_to_its_call_and_its_tensor(lab):
    output = lab.run("%%gpudebug\na = np.ones(1000)\nnp.outer(a, a).sum()\nb = a + 1")
    chart = ChartDriver(lab.page, output)
    chart.click(0.01)
    lab.page.keyboard.press("p")
    expect(chart.heading).to_contain_text("7.6 MiB alive")
    for title in ("Calls", "Tensors"):
        lab.open_tab(output, title)
        expect(output.locator(".gd-grid tr[aria-selected=true]:visible")).to_contain_text("outer")
        lab.screenshot(f"timeline-{title}", output)


def test_a_lane_picks_its_worker(lab):
    code = "from tests.support.large_traces import random_trace\n"
    code += "rec = gpudebug.Recording(random_trace(2000, workers=4))\nrec.show()"
    chart = ChartDriver(lab.page, lab.run(code))
    spaces = chart.root.get_by_label("Memory space")
    for index in (0, 3):
        chart.click(0.5, y=300 + 24 * index)
        expect(spaces).to_have_value(f"worker-{index} · cuda:0 · cupy")
    chart.root.get_by_label("Stack by").select_option("task")
    expect(chart.root.locator(".gd-legend")).to_contain_text("task-2")
    lab.screenshot("timeline-workers", chart.root)


def test_it_grows_while_the_cell_runs_and_reopens_as_a_picture(lab):
    output = lab.run(
        "%%trace_alloc\n"
        "for name in ('grow', 'end'):\n"
        "    kept.append(np.empty(8 << 20, 'u1'))\n"
        "    while not pathlib.Path(name).exists(): time.sleep(0.05)\n"
        "print('all done')",
        wait=False,
    )
    chart = ChartDriver(lab.page, output)
    chart.expect_label(r"at most 8\.0 MiB")
    expect(output.locator(".gd-live")).to_be_visible()
    (lab.folder / "grow").touch()
    chart.expect_label(r"at most 16\.0 MiB")
    lab.screenshot("timeline-live", output)
    (lab.folder / "end").touch()
    lab.wait()
    expect(output).to_contain_text(re.compile(r"all done.*peak 16\.0 MiB.*Timeline", re.DOTALL))
    expect(output.locator(".gd-app")).to_have_count(1)
    expect(output.locator(".gd-live")).to_be_hidden()

    lab.reopen()
    expect(output.get_by_alt_text("peak 16.0 MiB")).to_be_visible()
    expect(output.locator(".gpudebug-report")).to_contain_text("peak 16.0 MiB")
    assert "widget" not in output.inner_text()
    assert lab.save().stat().st_size < 60_000
