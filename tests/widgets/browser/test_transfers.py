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


def test_lanes_and_listing(lab):
    lab.execute(
        "from tests.support import cuda_on_host\n"
        "machine = cuda_on_host.install_unless_real()\n"
        "if machine: machine.wait_s = 0.003\n"
        "import cupy as cp, numpy as np"
    )
    chart = ChartDriver(lab.page, lab.run(CELL))
    lab.execute("if machine: machine.reset()")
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
