"""What a still timeline shows, in the units of its axes. plot.py and picture.py draw it."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from gpudebug.analysis.memory.lines import lines
from gpudebug.analysis.timeline.chart import Axis, Chart
from gpudebug.analysis.timeline.marks import Marks
from gpudebug.analysis.timeline.transfers import TransferLanes
from gpudebug.analysis.transfers.table import TITLES, has_transfers
from gpudebug.units import format_bytes, format_duration, parse_bytes
from gpudebug.views.palette import FAILURE_COLOUR, TRANSFER_COLOURS, band_colour
from gpudebug.views.titles import peak_label, process_label, scope_titles

COLUMNS = 600
MAX_MARKS = 60
LANE_SHARE = 0.085  # of the chart's height, for each kind of transfer
MAX_LABEL_CHARACTERS = 28
RESERVED_IN_SCALE = 4  # a pool larger than this many peaks would flatten the picture
PROCESS_IN_SCALE = 2  # the same for the process, unless it is what the chart is about
GREY = "#808080"
_FINDINGS = ((False, GREY, "noted by a check"), (True, FAILURE_COLOUR, "found by a check"))
_LOGS = ((False, GREY, "log record"), (True, FAILURE_COLOUR, "logged warning or error"))
_TIME_UNITS = (("h", 3.6e12), ("min", 6e10), ("s", 1e9), ("ms", 1e6), ("µs", 1e3), ("ns", 1))


class Stroke(NamedTuple):
    """One entry of the legend. An area or a line keeps each height until the next x."""

    kind: Literal["area", "line", "dashes", "strip", "diamonds", "crosses", "triangles"]
    name: str
    colour: str  # "" is that of the text
    x: Any
    y: Any = None

    @property
    def label(self) -> str:
        is_short = self.kind != "area" or len(self.name) <= MAX_LABEL_CHARACTERS
        return self.name if is_short else f"…{self.name[-MAX_LABEL_CHARACTERS:]}"


class Lane(NamedTuple):
    """One kind of transfer, under the bands."""

    label: str
    colour: str
    spans: list[tuple[float, float]]  # each with its start and its length
    bottom: float
    height: float


class Peak(NamedTuple):
    label: str
    x: float
    y: float
    is_on_the_right: bool


@dataclass
class Sketch:
    title: str
    x_label: str
    y_label: str
    x_limits: tuple[float, float]
    y_limits: tuple[float, float]  # without the lanes
    counts_events: bool
    strokes: list[Stroke] = field(default_factory=list)  # a later area covers an earlier one
    lanes: list[Lane] = field(default_factory=list)
    peak: Peak | None = None

    @property
    def bottom(self) -> float:
        low, high = self.y_limits
        return low - LANE_SHARE * (high - low) * len(self.lanes)


def sketch(
    chart: Chart, axis: Axis, span: tuple[float, float] | None = None, columns: int = COLUMNS
) -> Sketch:
    x0, x1 = span or axis.extent
    time_unit, x_scale = next((u for u in _TIME_UNITS if x1 >= 2 * u[1]), _TIME_UNITS[-1])
    x_scale = x_scale if axis.name == "time" else 1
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
    y_scale, margin = parse_bytes(f"1 {byte_unit}"), 0.16 * (top - floor)
    event_label = "event, of those not folded" if chart.folded else "event"
    found = Sketch(
        scope_titles(chart.trace)[chart.scope.label],
        f"time ({time_unit})" if axis.name == "time" else event_label,
        f"live ({byte_unit})",
        (x0 / x_scale, x1 / x_scale),
        (max(floor - margin, 0) / y_scale, (top + margin) / y_scale),
        axis.name == "event",
    )

    def stepped(x: Any, heights: Any) -> tuple[Any, Any]:
        return np.append(x, x1) / x_scale, np.append(heights, heights[-1]) / y_scale

    add, steps = found.strokes.append, chart.steps(axis, x0, x1, columns)
    if chart.process and len(process):
        rise = f"process: +{format_bytes(chart.process.rise_bytes)}"
        add(
            Stroke("line", process_label(chart) if fits else rise, "", *stepped(process_x, process))
        )
    tops = np.cumsum(np.maximum(steps.band_bytes, 0), axis=1)
    for place, band in reversed(list(enumerate(chart.bands if chart.scope.has_pool.any() else []))):
        add(Stroke("area", band.label, band_colour(band), *stepped(steps.x, tops[:, place])))
    if most_reserved:
        label = "reserved" if in_scale else f"reserved: {format_bytes(most_reserved)}"
        add(Stroke("dashes", label, GREY, *stepped(reserved_x, reserved)))
    if chart.folded and axis.name == "time":
        label = f"folded: highs per {format_duration(chart.folded.stretch_ns)}"
        add(Stroke("strip", label, GREY, [x0 / x_scale, chart.folded.until_ns / x_scale]))
    marks = Marks(chart, axis)
    logs, findings = marks.logs(x0, x1, MAX_MARKS), marks.findings(x0, x1, MAX_MARKS)
    kind: Any
    for kind, styles, own in (("triangles", _LOGS, logs), ("diamonds", _FINDINGS, findings)):
        for is_alarm, colour, name in styles:
            if at := [mark.x / x_scale for mark in own if (mark.severity > 1) == is_alarm]:
                add(Stroke(kind, name, colour, at))
    if at := [mark.x / x_scale for mark in marks.failures(x0, x1, MAX_MARKS)]:
        add(Stroke("crosses", "failed allocation", FAILURE_COLOUR, at))
    if chart.scope.has_pool.any():
        x = float(axis.of_events(np.array([chart.totals.peak_seq]))[0])
        label = peak_label(chart)
        found.peak = Peak(label, x / x_scale, chart.peak_bytes / y_scale, x > (x0 + x1) / 2)
    if has_transfers(chart.trace):
        found.lanes = _lanes(chart, axis, (x0, x1), x_scale, columns, found.y_limits)
    return found


def _lanes(
    chart: Chart,
    axis: Axis,
    span: tuple[float, float],
    x_scale: float,
    columns: int,
    y_limits: tuple[float, float],
) -> list[Lane]:
    """Each is named by its count and the line that blocked most."""
    lanes, found = TransferLanes(chart, axis), list[Lane]()
    spans, totals = lanes.spans(*span, columns // 3), lanes.spans(*span, 1)
    low, height = y_limits[0], LANE_SHARE * (y_limits[1] - y_limits[0])
    for lane, count, line_id in totals[["lane", "count", "line_id"]].to_numpy(np.int64).tolist():
        own, kind = spans[spans["lane"] == lane], lanes.kinds[lane]
        extents = list(zip(own["x0"] / x_scale, (own["x1"] - own["x0"]) / x_scale, strict=True))
        lineno = lines(chart.trace).table["lineno"].iloc[line_id]
        label = f"{TITLES[kind]}: {count:,}" + (f", longest at line {lineno}" if lineno else "")
        bottom = low - height * (len(found) + 0.9)
        found.append(Lane(label, TRANSFER_COLOURS[kind], extents, bottom, 0.7 * height))
    return found
