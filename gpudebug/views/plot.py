"""The timeline as a matplotlib figure. It leaves pyplot's state alone."""

import io
import warnings
from collections.abc import Callable
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, StrMethodFormatter
from PIL import Image

from gpudebug.analysis.memory.lines import lines
from gpudebug.analysis.timeline.bands import Filters
from gpudebug.analysis.timeline.chart import Axis, Chart
from gpudebug.analysis.timeline.marks import Marks
from gpudebug.analysis.timeline.scopes import find_scope
from gpudebug.analysis.timeline.transfers import TransferLanes
from gpudebug.analysis.transfers.table import TITLES, has_transfers
from gpudebug.store.trace import Trace
from gpudebug.units import format_bytes, format_duration, parse_bytes
from gpudebug.views.palette import TRANSFER_COLOURS, band_colour
from gpudebug.views.titles import process_label, scope_titles

COLUMNS = 600
MAX_FAILURES = 60
LANE_SHARE = 0.085  # of the chart's height, for each kind of transfer
MAX_LABEL_CHARACTERS = 28
RESERVED_IN_SCALE = 4  # a pool larger than this many peaks would flatten the picture
PROCESS_IN_SCALE = 2  # the same for the process, unless it is what the chart is about
PICTURE_INCHES = (9.0, 2.7)
PICTURE_DPI = 140
# A notebook holds the picture twice. A noisy one gets wider columns, which still keep every spike.
MAX_PICTURE_BYTES = 22_000
PICTURE_COLUMNS = (COLUMNS, 150, 60)
FAILURE_COLOUR = "#e5383f"
_FINDINGS = ((False, "0.5", "noted by a check"), (True, FAILURE_COLOUR, "found by a check"))
_TIME_UNITS = (("h", 3.6e12), ("min", 6e10), ("s", 1e9), ("ms", 1e6), ("µs", 1e3), ("ns", 1))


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
    draw(ax, chart, axis)
    figure: Figure = ax.figure.figure
    return figure


def picture(chart: Chart) -> bytes:
    """A small PNG, the same under any matplotlib style, for a notebook to keep."""
    for columns in PICTURE_COLUMNS:
        if len(drawn := _png(chart, columns)) <= MAX_PICTURE_BYTES:
            break
    return drawn


def _png(chart: Chart, columns: int) -> bytes:
    def fill(figure: Figure) -> None:
        # Fixed margins: a layout engine would draw everything twice.
        draw(figure.add_axes((0.08, 0.16, 0.71, 0.73)), chart, Axis(chart.trace), columns=columns)

    return png(PICTURE_INCHES, fill)


def png(inches: tuple[float, float], fill: Callable[[Figure], None]) -> bytes:
    """What `fill` draws, in the default style and in few colours."""
    with matplotlib.style.context("default"), warnings.catch_warnings(action="ignore"):
        figure = Figure(inches, PICTURE_DPI)
        fill(figure)
        canvas = FigureCanvasAgg(figure)
        canvas.draw()  # type: ignore[no-untyped-call]
    pixels = np.asarray(canvas.buffer_rgba())  # type: ignore[no-untyped-call]
    image = Image.fromarray(pixels).convert("RGB").quantize(64, Image.Quantize.FASTOCTREE)
    # Averaging leaves the background a shade off white.
    image.putpalette([255 if level > 250 else level for level in image.getpalette() or []])
    buffer = io.BytesIO()
    image.save(buffer, "png")
    return buffer.getvalue()


def draw(
    ax: Axes,
    chart: Chart,
    axis: Axis,
    span: tuple[float, float] | None = None,
    columns: int = COLUMNS,
) -> None:
    x0, x1 = span or axis.extent
    time_unit, x_scale = next((u for u in _TIME_UNITS if x1 >= 2 * u[1]), _TIME_UNITS[-1])
    if axis.name == "event":
        x_scale = 1
    reserved_x, reserved = chart.reserved(axis, x0, x1, columns)
    most_reserved = int(reserved.max(initial=0))
    floor = chart.baseline_bytes if chart.mostly_baseline else 0
    in_scale = most_reserved - floor <= RESERVED_IN_SCALE * (chart.peak_bytes - floor)
    process_x, process, _ = chart.process_steps(axis, x0, x1, columns)
    process = process - chart.process_offset_bytes
    process_top = int(process.max(initial=0))
    leads = chart.scope.is_about_process
    fits = leads or process_top - floor <= PROCESS_IN_SCALE * (chart.peak_bytes - floor)
    top = max(chart.peak_bytes, most_reserved * in_scale, process_top * fits, 1)
    byte_unit = format_bytes(top).split()[1]
    y_scale = parse_bytes(f"1 {byte_unit}")

    def stepped(x: Any, heights: Any) -> tuple[Any, Any]:
        return np.append(x, x1) / x_scale, np.append(heights, heights[-1]) / y_scale

    steps = chart.steps(axis, x0, x1, columns)
    tops = np.cumsum(np.maximum(steps.band_bytes, 0), axis=1)
    legend: list[tuple[Any, str]] = []
    if chart.process and len(process):
        style: dict[str, Any] = {"color": matplotlib.rcParams["text.color"], "linewidth": 1}
        [line] = ax.step(*stepped(process_x, process), where="post", alpha=0.75, **style)
        rise = format_bytes(chart.process.rise_bytes)
        legend.append((line, process_label(chart) if fits else f"process: +{rise}"))
    for place, band in reversed(list(enumerate(chart.bands if chart.scope.has_pool.any() else []))):
        style = {"color": band_colour(band), "linewidth": 0.6}
        area = ax.fill_between(*stepped(steps.x, tops[:, place]), step="post", **style)
        legend.append((area, band.label))  # its edge keeps a spike of no width in sight
    if most_reserved:
        style = {"color": "0.5", "linestyle": "--", "linewidth": 1}
        [line] = ax.step(*stepped(reserved_x, reserved), where="post", **style)
        legend.append(
            (line, "reserved" if in_scale else f"reserved: {format_bytes(most_reserved)}")
        )
    if chart.folded and axis.name == "time":
        strip = ax.axvspan(x0 / x_scale, chart.folded.until_ns / x_scale, 0.98, 1, color="0.6")
        legend.append((strip, f"folded: highs per {format_duration(chart.folded.stretch_ns)}"))
    marks = Marks(chart, axis)
    findings = marks.findings(x0, x1, MAX_FAILURES)
    for is_alarm, colour, name in _FINDINGS:
        if at := [mark.x / x_scale for mark in findings if (mark.severity > 1) == is_alarm]:
            style = {"color": colour, "transform": ax.get_xaxis_transform()}
            ax.vlines(at, 0, 1, linewidth=0.6, **style)
            [diamonds] = ax.plot(at, [1] * len(at), "D", markersize=5, clip_on=False, **style)
            legend.append((diamonds, name))
    if failures := marks.failures(x0, x1, MAX_FAILURES):
        at = [mark.x / x_scale for mark in failures]
        style = {"color": FAILURE_COLOUR, "transform": ax.get_xaxis_transform()}
        ax.vlines(at, 0, 1, linewidth=0.8, **style)
        [crosses] = ax.plot(at, [1] * len(at), "X", clip_on=False, **style)
        legend.append((crosses, "failed allocation"))
    peak_x = float(axis.of_events(np.array([chart.totals.peak_seq]))[0])
    if chart.scope.has_pool.any():
        point = (peak_x / x_scale, chart.peak_bytes / y_scale)
        _mark_peak(ax, chart, point, peak_x > (x0 + x1) / 2)

    margin = 0.16 * (top - floor)
    ax.set_xlim(x0 / x_scale, x1 / x_scale)
    ax.set_ylim(max(floor - margin, 0) / y_scale, (top + margin) / y_scale)
    ax.ticklabel_format(axis="y", useOffset=False)
    if has_transfers(chart.trace):
        _draw_transfers(ax, chart, axis, (x0, x1), x_scale, columns)
    if axis.name == "event":
        ax.xaxis.set_major_locator(MaxNLocator(7, integer=True, steps=[1, 2, 5, 10]))
        ax.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    event_label = "event, of those not folded" if chart.folded else "event"
    ax.set_xlabel(f"time ({time_unit})" if axis.name == "time" else event_label, fontsize=9)
    ax.set_ylabel(f"live ({byte_unit})", fontsize=9)
    title = scope_titles(chart.trace)[chart.scope.label]
    ax.set_title(title, loc="left", fontsize=10, parse_math=False)
    _finish(ax, legend)


def _draw_transfers(
    ax: Axes, chart: Chart, axis: Axis, span: tuple[float, float], x_scale: float, columns: int
) -> None:
    """A lane for each kind, under the bands, named by its count and the line that blocked most."""
    lanes = TransferLanes(chart, axis)
    spans, totals = lanes.spans(*span, columns // 3), lanes.spans(*span, 1)
    low, high = ax.get_ylim()
    height = LANE_SHARE * (high - low)
    ax.set_yticks([tick for tick in ax.get_yticks() if low <= tick <= high])
    ax.set_ylim(low - height * len(lanes.kinds), high)
    ax.axhspan(ax.get_ylim()[0], low, color=ax.get_facecolor(), linewidth=0)  # over a squeezed band
    for lane, count, line_id in totals[["lane", "count", "line_id"]].to_numpy(np.int64).tolist():
        own, kind = spans[spans["lane"] == lane], lanes.kinds[lane]
        base, colour = low - height * (lane + 0.9), TRANSFER_COLOURS[kind]
        extents = list(zip(own["x0"] / x_scale, (own["x1"] - own["x0"]) / x_scale, strict=True))
        ax.broken_barh(extents, (base, 0.7 * height), color=colour, linewidth=0.6)
        lineno = lines(chart.trace).table["lineno"].iloc[line_id]
        text = f"{TITLES[kind]}: {count:,}" + (f", longest at line {lineno}" if lineno else "")
        style: dict[str, Any] = {"transform": ax.get_yaxis_transform(), "fontsize": 7.5}
        ax.text(1.012, base + 0.35 * height, text, color=colour, va="center", **style)


def _mark_peak(ax: Axes, chart: Chart, point: tuple[float, float], on_the_right: bool) -> None:
    ax.plot(*point, "o", markersize=3.5, color=matplotlib.rcParams["text.color"])
    ax.annotate(
        f"peak {format_bytes(chart.peak_bytes)}",
        point,
        (-4 if on_the_right else 4, 4),
        textcoords="offset points",
        horizontalalignment="right" if on_the_right else "left",
        fontsize=8.5,
    )


def _finish(ax: Axes, legend: list[tuple[Any, str]]) -> None:
    ax.spines[["top", "right"]].set_visible(False)
    ax.tick_params(labelsize=8.5)
    ax.grid(axis="y", alpha=0.25)
    ax.set_axisbelow(True)
    # The labels are set afterwards, or a file name that starts with "_" would be dropped.
    box = ax.legend(
        [handle for handle, _ in legend],
        ["label"] * len(legend),
        loc="upper left",
        bbox_to_anchor=(1.005, 1.06),
        frameon=False,
        fontsize=8,
        labelspacing=0.35,
        handlelength=1.2,
    )
    for text, (_, label) in zip(box.get_texts(), legend, strict=True):
        shown = label if len(label) <= MAX_LABEL_CHARACTERS else f"…{label[-MAX_LABEL_CHARACTERS:]}"
        text.set(text=shown, parse_math=False)
