"""Copies and waits under the chart and beside the source."""

import re

from playwright.sync_api import expect

from tests.support.chart_driver import ChartDriver

CELL = """%%trace_alloc -o rec
x = cp.asarray(np.zeros(1 << 20))
for step in range(40):
    weights = cp.asarray(np.ones(50_000))
    if x[0]: break
    if step % 10 == 0: result = x.get()
cp.cuda.Device().synchronize()"""
WAITS_Y = 326


def test_lanes_and_listing(lab, cupy_kernel, tmp_path):
    """Another kernel records, since the other tests share the lab's and expect no CuPy there."""
    path = str(tmp_path / "loop.gpudebug")
    cupy_kernel.ok("if host_cuda: host_cuda.wait_s = 0.003")
    cupy_kernel.ok(CELL)
    cupy_kernel.ok(f"rec.save({path!r})")
    chart = ChartDriver(lab.page, lab.run(f"import gpudebug; gpudebug.load({path!r}).show()"))
    counts = ["", "1 to GPU", "", "40 to GPU", "40 to host", "4 to host", "1 wait"]
    expect(chart.root.locator(".gd-transfers")).to_have_text(counts)
    chart.expect_label("at most")
    lab.screenshot("transfers-time", chart.root)

    chart.root.get_by_role("button", name="Event", exact=True).click()
    chart.expect_label("to event")
    chart.hover(0.999, y=WAITS_Y)
    expect(chart.tip).to_contain_text(re.compile(r"Waits\s*1.*line 7.*synchronize"))
    chart.click(0.999, y=WAITS_Y)
    expect(chart.root.locator(".gd-lines [aria-selected=true]")).to_contain_text("synchronize")
    lab.set_theme("Dark")
    chart.hover(0.999, y=WAITS_Y)
    lab.screenshot("transfers-dark", chart.root)
