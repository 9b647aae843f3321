"""The pictures that stand in for the widget where no script runs."""

import base64
from html import escape

from gpudebug.analysis.report import report
from gpudebug.analysis.timeline.chart import Chart
from gpudebug.store.trace import Trace
from gpudebug.units import format_bytes
from gpudebug.views.answer import answering_tabs
from gpudebug.views.picture import picture
from gpudebug.views.training_scene import TrainingScene, has_steps


class Still:
    """`png` is in base64."""

    def __init__(self, png: bytes, text: str) -> None:
        self.png = base64.b64encode(png).decode()
        size, source = "width: 900px; max-width: 100%", f"data:image/png;base64,{self.png}"
        self.html = f'<img alt="{escape(text)}" style="{size}" src="{source}">'


def stills(trace: Trace, chart: Chart | None) -> list[Still]:
    """In the order of the tabs."""
    found = []
    if has_steps(trace):
        from gpudebug.views.training_plot import picture_text, training_picture  # slow to import

        scene = trace.derived(TrainingScene)
        found.append(Still(training_picture(scene), picture_text(scene)))
    if chart and (report(trace).memory or not answering_tabs(trace)):  # not 56 B under a NaN
        text = f"Live bytes of {chart.scope.label}: peak {format_bytes(chart.peak_bytes)}"
        if chart.process:
            text += f"; the process grew by {format_bytes(chart.process.rise_bytes)}"
        found.append(Still(picture(chart), text))
    return found
