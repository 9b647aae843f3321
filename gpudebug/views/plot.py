"""The timeline as a matplotlib figure. It leaves pyplot's state alone."""

import io
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from gpudebug.analysis.timeline.bands import Filters
from gpudebug.analysis.timeline.chart import Axis, Chart
from gpudebug.analysis.timeline.scopes import find_scope
from gpudebug.store.trace import Trace
from gpudebug.units import parse_bytes
from gpudebug.views.sketch import Sketch, Stroke, sketch


class _Figure(Figure):
    def _repr_png_(self) -> bytes:
        """Notebooks only know how to show figures once pyplot has been imported."""
        buffer = io.BytesIO()
        self.savefig(buffer, format="png")
        return buffer.getvalue()


def plot(
    trace: Trace,
    /,
    *,
    x: str | None = None,
    by: str | None = None,
    stream: int | None = None,
    thread: int | None = None,
    least_bytes: int | str = 0,
    ax: Axes | None = None,
    **space: str,
) -> Figure:
    filters = Filters(stream, thread, parse_bytes(least_bytes))
    chart, axis = Chart(trace, find_scope(trace, None, **space), filters, by), Axis(trace, x)
    if ax is None:
        ax = _Figure((9.0, 3.4), layout="constrained").add_subplot()
    draw(ax, sketch(chart, axis))
    figure: Figure = ax.figure.figure
    return figure


def draw(ax: Axes, shown: Sketch) -> None:
    handles = [_stroke(ax, stroke) for stroke in shown.strokes]
    if peak := shown.peak:
        ax.plot(peak.x, peak.y, "o", markersize=3.5, color=matplotlib.rcParams["text.color"])
        ax.annotate(
            peak.label,
            (peak.x, peak.y),
            (-4 if peak.is_on_the_right else 4, 4),
            textcoords="offset points",
            horizontalalignment="right" if peak.is_on_the_right else "left",
            fontsize=8.5,
            bbox={"facecolor": ax.get_facecolor(), "linewidth": 0, "pad": 0.5},
        )
    ax.set(xlim=shown.x_limits, ylim=shown.y_limits)
    ax.ticklabel_format(axis="y", useOffset=False)
    if shown.lanes:
        _draw_lanes(ax, shown)
    if shown.counts_events:
        ax.xaxis.set_major_locator(MaxNLocator(7, integer=True, steps=[1, 2, 5, 10]))
        ax.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    ax.set_xlabel(shown.x_label, fontsize=9)
    ax.set_ylabel(shown.y_label, fontsize=9)
    ax.set_title(shown.title, loc="left", fontsize=10, parse_math=False)
    ax.spines[["top", "right"]].set_visible(False)
    ax.tick_params(labelsize=8.5)
    ax.grid(axis="y", alpha=0.25)
    ax.set_axisbelow(True)
    # The labels are set afterwards, or a file name that starts with "_" would be dropped.
    box = ax.legend(
        handles,
        ["label"] * len(handles),
        loc="upper left",
        bbox_to_anchor=(1.005, 1.06),
        frameon=False,
        fontsize=8,
        labelspacing=0.35,
        handlelength=1.2,
    )
    for text, stroke in zip(box.get_texts(), shown.strokes, strict=True):
        text.set(text=stroke.label, parse_math=False)


def _stroke(ax: Axes, stroke: Stroke) -> Any:
    """Returns its handle for the legend."""
    colour = stroke.colour or matplotlib.rcParams["text.color"]
    if stroke.kind == "area":  # its edge keeps a spike of no width in sight
        return ax.fill_between(stroke.x, stroke.y, step="post", color=colour, linewidth=0.6)
    if stroke.kind == "strip":
        return ax.axvspan(stroke.x[0], stroke.x[1], 0.98, 1, color=colour)
    if stroke.y is not None:
        dashes = "--" if stroke.kind == "dashes" else "-"
        return ax.step(stroke.x, stroke.y, dashes, where="post", color=colour, linewidth=1)[0]
    style: dict[str, Any] = {"color": colour, "transform": ax.get_xaxis_transform()}
    if stroke.kind != "triangles":
        ax.vlines(stroke.x, 0, 1, linewidth=0.7, **style)
    marker = {"diamonds": "D", "crosses": "X", "triangles": "v"}[stroke.kind]
    return ax.plot(stroke.x, [1] * len(stroke.x), marker, markersize=5.5, clip_on=False, **style)[0]


def _draw_lanes(ax: Axes, shown: Sketch) -> None:
    low, high = shown.y_limits
    ax.set_yticks([tick for tick in ax.get_yticks() if low <= tick <= high])
    ax.set_ylim(shown.bottom, high)
    ax.axhspan(shown.bottom, low, color=ax.get_facecolor(), linewidth=0)  # over a squeezed band
    style: dict[str, Any] = {"transform": ax.get_yaxis_transform(), "fontsize": 7.5, "va": "center"}
    for lane in shown.lanes:
        ax.broken_barh(lane.spans, (lane.bottom, lane.height), color=lane.colour, linewidth=0.6)
        ax.text(1.012, lane.bottom + lane.height / 2, lane.label, color=lane.colour, **style)
