"""Works the timeline's canvas, in the widget or the page. Positions run from 0 to 1."""

import re
from importlib.resources import files

from playwright.sync_api import expect

MARGIN_LEFT, MARGIN_RIGHT = 64, 10

TALLEST_COLUMN = """(canvas, colour) => {
    const {data} = canvas.getContext('2d').getImageData(0, 0, canvas.width, canvas.height);
    const wanted = colour.match(/\\d+/g), counts = new Array(canvas.width).fill(0);
    for (let at = 0; at < data.length; at += 4) {
        const alike = wanted.every((level, i) => Math.abs(data[at + i] - level) < 12);
        if (alike && data[at + 3] > 200) counts[(at / 4) % canvas.width]++;
    }
    return Math.max(...counts);
}"""

# A page that has just scrolled keeps the wheel. The chart says for how long.
CHART_SCRIPT = files("gpudebug.views").joinpath("web/chart.js").read_text()
SCROLL_GRACE_MS = int(re.search(r"SCROLL_GRACE_MS = (\d+)", CHART_SCRIPT)[1])
WATCH_SCROLLING = """() => {
    if (window.lastScrollAt) return;
    window.lastScrollAt = performance.now();
    document.addEventListener('scroll', event => window.lastScrollAt = event.timeStamp, true);
}"""
SCROLLING_HAS_ENDED = "grace => performance.now() - window.lastScrollAt > grace"


class ChartDriver:
    def __init__(self, page, root):
        self.page, self.root = page, root
        self.canvas = root.locator(".gd-canvas")
        self.tip, self.heading = root.locator(".gd-tip"), root.locator(".gd-heading")

    def expect_label(self, pattern):
        """Waits for a sharp picture whose description matches."""
        expect(self.root.locator(".gd-chart")).to_have_attribute("aria-busy", "false")
        expect(self.canvas).to_have_attribute("aria-label", re.compile(pattern))
        self.page.evaluate("new Promise(requestAnimationFrame)")

    def coloured_height(self, legend_text):
        """The most pixels in any column that have this legend entry's colour."""
        swatch = self.root.locator(".gd-entry", has_text=legend_text).locator(".gd-swatch")
        return self.canvas.evaluate(TALLEST_COLUMN, swatch.evaluate("s => s.style.background"))

    def hover(self, position, y=100):
        self.expect_label("at most")
        self.canvas.scroll_into_view_if_needed()
        box = self.canvas.bounding_box()
        x = MARGIN_LEFT + position * (box["width"] - MARGIN_LEFT - MARGIN_RIGHT)
        self.page.mouse.move(box["x"] + x, box["y"] + y, steps=2)

    def click(self, position, y=100):
        self.hover(position, y)
        self.page.mouse.down()
        self.page.mouse.up()

    def wheel(self, position, pixels):
        before = self.canvas.get_attribute("aria-label")
        self.page.evaluate(WATCH_SCROLLING)
        self.hover(position)
        self.page.evaluate("new Promise(requestAnimationFrame)")  # scroll events come with a frame
        self.page.wait_for_function(SCROLLING_HAS_ENDED, arg=SCROLL_GRACE_MS)
        self.page.mouse.wheel(0, pixels)
        expect(self.canvas).not_to_have_attribute("aria-label", before)

    def drag(self, start, end, shift=False):
        self.hover(start)
        if shift:
            self.page.keyboard.down("Shift")
        self.page.mouse.down()
        self.hover(end)
        self.page.mouse.up()
        self.page.keyboard.up("Shift")
