"""Zooming on 10 million events, beside redrawing a matplotlib PNG of the same reduced data."""

import io
import itertools
import json
import statistics
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks.harness import best_seconds, print_row
from gpudebug.analysis.timeline.chart import Axis, Chart
from gpudebug.analysis.timeline.scopes import find_scope
from gpudebug.views.picture import picture
from gpudebug.views.report import report_html
from gpudebug.views.scene import MAX_COLUMNS, Scene, without_bytes
from gpudebug.widgets.tabs import Tabs
from tests.support import jupyter_lab
from tests.support.large_traces import random_trace

EVENTS = 10_000_000
ZOOMS = 20

# Presses a key in the timeline, or clicks the peer's button, and waits for the new picture.
ROUND_TRIP = """async ([output, key]) => {
    const chart = output.querySelector('.gd-chart'), image = output.querySelector('img');
    const start = performance.now();
    await new Promise((done) => {
        if (!chart) {
            image.onload = () => requestAnimationFrame(done);
            return output.querySelector('button').click();
        }
        chart.dispatchEvent(new KeyboardEvent('keydown', {key}));
        const watch = new MutationObserver(() => chart.ariaBusy === 'false' && done());
        watch.observe(chart, {attributes: true});
    });
    return performance.now() - start;
}"""
PEER_CELL = """
import ipywidgets
redraw = PngRedraw(trace)
image, button = ipywidgets.Image(value=redraw()), ipywidgets.Button()
button.on_click(lambda _: setattr(image, "value", redraw()))
ipywidgets.VBox([button, image])
"""


def make_trace(events):
    return random_trace(int(events * 0.507), failures=5, logs=200, spike=True)


def ranges(axis):
    low, high = axis.extent
    middle = (low + high) / 2
    return [(middle - half, middle + half) for half in (high - low) / 2 ** np.arange(1, ZOOMS + 1)]


class PngRedraw:
    """The fastest matplotlib peer: it draws data that our index reduced, and reuses one figure."""

    def __init__(self, trace):
        self.chart, self.axis = Chart(trace, find_scope(trace)), Axis(trace)
        self.ax = Figure((10, 3), 100).add_subplot()
        self.ranges = itertools.cycle(ranges(self.axis))

    def __call__(self):
        x0, x1 = next(self.ranges)
        steps = self.chart.steps(self.axis, x0, x1, MAX_COLUMNS)
        for area in list(self.ax.collections):
            area.remove()
        self.ax.stackplot(steps.x, steps.band_bytes.T, step="post")
        self.ax.set(xlim=(x0, x1), ylim=(0, steps.band_bytes.sum(axis=1).max()))
        buffer = io.BytesIO()
        self.ax.figure.savefig(buffer, format="png")
        return buffer.getvalue()


def in_the_kernel(trace):
    redraw = PngRedraw(trace)
    scene, sizes = Scene(redraw.chart, redraw.axis), []

    def zooms():
        for x0, x1 in ranges(scene.axis):
            buffers = []
            text = json.dumps(without_bytes(scene.frame(x0, x1, MAX_COLUMNS), buffers))
            sizes.append(len(text) + sum(map(len, buffers)))

    times = best_seconds(zooms, lambda: [redraw() for _ in range(ZOOMS)], rounds=3)
    ours, peer = (1000 * seconds / ZOOMS for seconds in times)
    print_row("A zoom, in the kernel", ours, "a PNG", peer, "ms", at_most=1 / 3)
    print_row("The largest zoom message", max(sizes) / 1000, "the limit", 100, "kB", at_most=1)


def in_the_browser(events):
    with (
        tempfile.TemporaryDirectory() as folder,
        jupyter_lab.chromium() as browser,
        jupyter_lab.start(browser, Path(folder)) as lab,
    ):
        lab.execute(f"from benchmarks.timeline import *\ntrace = make_trace({events})")
        outputs = [lab.run("tabs = Tabs(trace); tabs.widget"), lab.run(PEER_CELL)]
        outputs[0].locator(".gd-chart[aria-busy=false]").wait_for()
        outputs[1].locator("img").wait_for()
        handles = [output.element_handle() for output in outputs]
        trips = [
            [lab.page.evaluate(ROUND_TRIP, [handle, key]) for handle in handles]
            for key in "+" * ZOOMS + "-" * (ZOOMS - 1)
        ]
    ours, peer = map(statistics.median, zip(*trips, strict=True))
    print_row("A zoom, from key to sharp picture", ours, "a PNG", peer, "ms", at_most=1 / 3)


def first_view(trace):
    """All that follows a cell's end: analysis, report, widget and picture."""

    def outputs(trace):
        report_html(trace)
        tabs = Tabs(trace)
        picture(tabs.timeline.chart)
        tabs.close()

    outputs(make_trace(1000))  # imports
    start = time.perf_counter()
    outputs(type(trace)(trace.meta, trace.events, trace.tables))
    print(f"From a cell's end to its outputs: {time.perf_counter() - start:.2f} s")
    tracemalloc.start()
    outputs(trace)
    per_event = tracemalloc.get_traced_memory()[1] / len(trace.events)
    tracemalloc.stop()
    print_row("Memory for that", per_event, "the limit", 50, "B an event", at_most=1)


def main():
    events = int(sys.argv[1]) if len(sys.argv) > 1 else EVENTS
    trace = make_trace(events)
    print(f"{len(trace.events):,} events")
    first_view(trace)
    in_the_kernel(trace)
    del trace
    in_the_browser(events)


if __name__ == "__main__":
    main()
