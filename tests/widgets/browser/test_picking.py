"""That the panel points at what the reader has picked, in every tab."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.chart_driver import ChartDriver

ROW = ".gd-grid tr[aria-selected=true]:visible"


@pytest.fixture(autouse=True)
def _imports(lab):
    lab.execute("import gpudebug, threading, time, numpy as np")


def test_a_click_picks_the_band_under_it_and_a_double_click_keeps_that(lab):
    lab.execute("x = np.ones((1000, 1000))")
    cell = "%%gpudebug -o rec\nbig = np.tile(x, (5, 1))\nm = big[:200].copy()\ntime.sleep(0.4)"
    output = lab.run(cell)
    chart = ChartDriver(lab.page, output)
    chart.click(0.9, y=150)
    expect(output.locator(ROW)).to_contain_text(re.compile(r"38\.1 MiB.*tile"))
    output.get_by_role("button", name="Clear the selection").click()
    chart.canvas.focus()
    chart.root.locator(".gd-chart").press("p")
    expect(output.locator(ROW)).to_contain_text("tile")
    heading = chart.heading.inner_text()
    chart.wheel(0.9, -300)
    chart.hover(0.5)
    chart.canvas.dblclick()
    expect(output.get_by_role("button", name="Reset zoom")).to_be_hidden()
    lab.page.wait_for_timeout(700)  # a click that was not dropped would have been sent by now
    assert (lab.eval("len(rec.selection) > 0"), chart.heading.inner_text()) == (True, heading)
    for title in ("Calls", "Tensors"):
        lab.open_tab(output, title)
        expect(output.locator(ROW)).to_contain_text("tile")
        lab.screenshot(f"picked-{title}", output)


def test_a_block_without_a_call_selects_none(lab):
    cell = "b = np.ones(9) + 1\nc = b * 2\nd = np.cumsum(np.ones(10**6))\ntime.sleep(0.3)"
    output = lab.run(f"%%trace_api --max-calls 2\n{cell}")
    lab.open_tab(output, "Calls")
    output.locator(".gd-grid tbody tr:visible").first.click()
    lab.open_tab(output, "Timeline")
    ChartDriver(lab.page, output).click(0.9, y=150)
    expect(output.locator(ROW)).to_contain_text("cumsum")
    lab.open_tab(output, "Calls")
    expect(output.locator(".gd-absence:visible")).to_contain_text("Tracing stopped after 2 calls")
    expect(output.locator(ROW)).to_have_count(0)
    lab.screenshot("picked-no-call", output)


def test_threads_have_names_the_search_reads_the_screen_and_the_zoom_stays(lab):
    cell = "kept = [np.ones(n) for n in range(10_000, 10_040)]\n"
    cell += "load = lambda: kept.append(np.ones(2_500_000))\n"
    cell += "threading.Thread(target=load, name='loader').start(); time.sleep(0.2)"
    output = lab.run(f"%%trace_alloc -o rec\n{cell}")
    chart = ChartDriver(lab.page, output)
    chart.click(0.9, y=150)
    address = hex(lab.eval("int(rec.blocks.nlargest(1, 'nbytes')['address'].item())"))
    for text in ("19.1 MiB", address[:-1], "loader"):
        output.get_by_role("searchbox").fill(text)
        expect(output.locator(".gd-pages")).to_contain_text("1 row (41 in all)")
        expect(output.locator(".gd-grid tbody")).to_contain_text(re.compile(r"loader \(\d+\)"))
        output.get_by_role("searchbox").fill("")
        expect(output.locator(".gd-pages")).to_contain_text("of 41 rows")
    output.get_by_role("button", name="Event").click()
    chart.expect_label("from the start to event")
    chart.wheel(0.5, -500)
    output.get_by_role("button", name="Time", exact=True).click()
    chart.expect_label(r"from [\d.]+ (ms|µs) to")
    expect(output.get_by_role("button", name="Reset zoom")).to_be_visible()
    chart.wheel(0.5, -100)
    chart.expect_label(r"from [\d.]+ (ms|µs) to")
    zoomed = output.locator(".gd-canvas").get_attribute("aria-label").partition(":")[0]
    output.get_by_role("button", name="Event").click()
    chart.expect_label("to event")
    output.get_by_role("button", name="Time", exact=True).click()
    chart.expect_label(re.escape(zoomed))
    output.get_by_label("Least size").fill("1 GiB")
    output.get_by_label("Least size").press("Enter")
    expect(output).to_contain_text("No block passes these filters.")


def test_the_selection_is_that_of_the_widget_used_last(lab):
    cell = "a = np.ones(10**6); time.sleep(0.2); b = np.ones(10**6); time.sleep(0.2)"
    first = ChartDriver(lab.page, lab.run(f"%%trace_alloc -o rec\n{cell}"))
    second = ChartDriver(lab.page, lab.run("rec.show()"))
    for chart, position, count in ((second, 0.9, 2), (first, 0.3, 1), (second, 0.8, 2)):
        chart.click(position, y=190)
        lab.wait_until(f"len(rec.selection) == {count}")


def test_a_nan_opens_on_its_tensor_and_leads_to_the_culprit(lab):
    lab.execute("x = np.full((2, 4, 19), 0.99996); x[1, 2, 7] = -3")
    output = lab.run("%%trace_tensors\nwith np.errstate(all='ignore'): y = np.log(x)")
    expect(output.get_by_role("tab", name="Tensors")).to_have_attribute("aria-selected", "true")
    assert "peak" not in output.locator(".gpudebug-report").inner_text()
    output.get_by_role("button", name="input x", exact=True).click()
    value, last = output.get_by_label("Picked value"), output.get_by_label("Index on axis 2")
    expect(value).to_have_text("= -3.0")
    lab.screenshot("picked-culprit", output)
    for typed in ("-1", "999"):
        last.fill(typed)
        last.press("Enter")
        expect(last).to_have_value("18")
        expect(value).to_have_text("= 0.99996")
    output.get_by_label("Heat map").hover(position={"x": 3, "y": 3})
    expect(output.locator(".gd-heat-map figcaption")).to_have_text("[1, 0, 0] 0.99996")


def test_a_log_record_leads_to_the_vital_and_the_tensor_of_its_moment(lab):
    cell = "log = gpudebug.get_logger\n"
    cell += "a = np.ones(3) + 1; gpudebug.set_vital('Fit', 'r2', 0.99996)\n"
    cell += "log('model.layers').warning('first'); gpudebug.set_vital('Fit', 'r2', 0.5)\n"
    cell += "b = np.cos(a); log('model').critical('second'); log('data').error('third')\n"
    output = lab.run(f"%%gpudebug\n{cell}time.sleep(0.5)")
    rows = output.locator(".gd-grid tbody tr:visible")
    expect(rows).to_have_count(3)  # the report leads with an error, so Logs is on show
    output.get_by_text("Level", exact=True).click()
    expect(rows).to_have_text([re.compile(x) for x in ("WARNING", "ERROR", "EXCEPTION")])
    rows.first.click()
    expect(output.locator("pre.gd-code")).to_have_text("first")
    menu = output.locator("select:visible").nth(1)
    menu.select_option(index=2)
    expect(rows).to_have_text([re.compile("first"), re.compile("second")])
    menu.select_option(index=1)
    expect(output.locator("pre.gd-code")).to_have_count(0)
    lab.open_tab(output, "Vitals")
    expect(output.get_by_role("group", name="Fit.r2")).to_contain_text("0.99996 at")
    lab.open_tab(output, "Tensors")
    expect(output.locator(ROW)).to_contain_text("np.ones(3) + 1")
