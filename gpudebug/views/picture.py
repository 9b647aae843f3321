"""The timeline as the small PNG that a notebook keeps.

Every traced cell makes one, so it is drawn with Pillow: matplotlib takes several times as long, and
half a second to import.
"""

import functools
import io
import itertools
import math
import zlib
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageColor, ImageDraw, ImageFont

from gpudebug.analysis.timeline.chart import Axis, Chart
from gpudebug.views.sketch import COLUMNS, Peak, Sketch, Stroke, sketch

WIDTH, HEIGHT = 1260, 378
LEFT, TOP, RIGHT, BOTTOM = 100, 42, 995, 318  # of the chart
# A notebook holds the picture twice. A noisy one gets wider columns, which still keep every spike.
MAX_BYTES = 22_000
FEWER_COLUMNS = (COLUMNS, 150, 60)
PAPER, GRID, INK = 0, 1, 9  # places in the palette
LEGEND_TOP, LEGEND_ROW = 20, 22
DASH = 6


def picture(chart: Chart) -> bytes:
    for columns in FEWER_COLUMNS:
        drawn = png(_Painter(sketch(chart, Axis(chart.trace), None, columns)).paint())
        if len(drawn) <= MAX_BYTES:
            break
    return drawn


def png(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "png", compress_type=zlib.Z_RLE)  # the quickest, for flat colours
    return buffer.getvalue()


class _Painter:
    """Draws with places in a palette, since reducing the colours afterwards would take longer.

    The first places run from white to ink, so that Pillow smooths the edges of text with them.
    """

    def __init__(self, shown: Sketch) -> None:
        self._sketch = shown
        self._palette: list[tuple[int, ...]] = [
            (round(level),) * 3 for level in np.linspace(255, 34, INK + 1)
        ]
        self._image = Image.new("L", (WIDTH, HEIGHT))
        self._draw = ImageDraw.Draw(self._image)

    def paint(self) -> Image.Image:
        shown, draw = self._sketch, self._draw
        self._axes()
        for stroke in sorted(shown.strokes, key=lambda stroke: stroke.kind != "area"):
            self._stroke(stroke)
        for lane in shown.lanes:
            colour = self._place(lane.colour)
            top, bottom = self._y(lane.bottom + lane.height, BOTTOM), self._y(lane.bottom, BOTTOM)
            for start, length in lane.spans:
                draw.rectangle((self._x(start), top, self._x(start + length), bottom), colour)
            draw.rectangle((RIGHT + 6, top, RIGHT + 9, bottom), colour)
            self._text(RIGHT + 14, (top + bottom) / 2, lane.label, "lm", 14)
        draw.line([(LEFT, TOP), (LEFT, BOTTOM), (RIGHT, BOTTOM)], INK)
        if peak := shown.peak:
            self._peak_label(peak)
            x, y = self._x(peak.x), self._y(peak.y)
            draw.ellipse((x - 4, y - 4, x + 4, y + 4), INK)
        pitch = min(
            LEGEND_ROW, (self._y(shown.y_limits[0]) - LEGEND_TOP) / (len(shown.strokes) or 1)
        )
        for row, stroke in enumerate(shown.strokes):
            self._key(stroke, RIGHT + 24, LEGEND_TOP + pitch * row)
        self._image.putpalette(list(itertools.chain(*self._palette)))
        return self._image

    def _place(self, colour: str) -> int:
        if not colour:
            return INK
        if (levels := ImageColor.getrgb(colour)) not in self._palette:
            self._palette.append(levels)
        return self._palette.index(levels)

    def _peak_label(self, peak: Peak) -> None:
        aside, anchor = (-8, "rs") if peak.is_on_the_right else (8, "ls")
        x, y = round(self._x(peak.x)) + aside, round(self._y(peak.y)) - 8
        left, top, right, bottom = self._draw.textbbox((x, y), peak.label, _font(16), anchor)
        self._draw.rectangle((left - 2, top - 2, right + 2, bottom + 2), PAPER)  # over any line
        self._text(x, y, peak.label, anchor)

    def _axes(self) -> None:
        shown = self._sketch
        for value, label in _ticks(*shown.y_limits, 5):
            self._draw.line([(LEFT - 5, self._y(value)), (RIGHT, self._y(value))], GRID)
            self._text(LEFT - 10, self._y(value), label, "rm")
        for value, label in _ticks(*shown.x_limits, 7, shown.counts_events):
            self._draw.line([(self._x(value), BOTTOM), (self._x(value), BOTTOM + 6)], INK)
            self._text(self._x(value), BOTTOM + 10, label, "ma")
        self._text((LEFT + RIGHT) / 2, HEIGHT - 6, shown.x_label, "md")
        self._text(LEFT - 10, TOP - 14, shown.y_label, "rs")
        self._text(LEFT + 10, TOP - 14, shown.title, "ls", 19)

    def _stroke(self, stroke: Stroke) -> None:
        draw, colour, x = self._draw, self._place(stroke.colour), self._x(np.asarray(stroke.x))
        if stroke.kind == "strip":
            draw.rectangle((x[0], TOP, x[1], TOP + 5), colour)
        elif stroke.y is None:
            for at in x:
                if stroke.kind != "triangles":
                    draw.line([(at, TOP), (at, BOTTOM)], colour)
                self._mark(stroke, at, TOP)
        else:
            corners = np.stack([x.repeat(2)[1:], self._y(stroke.y).repeat(2)[:-1]], 1).tolist()
            if stroke.kind == "area":  # its edge keeps a spike of no width in sight
                floor = self._y(self._sketch.y_limits[0])
                outline = [(x[0], floor), *map(tuple, corners), (x[-1], floor)]
                return draw.polygon(outline, colour, colour)
            for start, end in itertools.pairwise(corners):
                if max(start[1], end[1]) > TOP:  # or it runs above the chart
                    self._line(start, end, colour, stroke.kind == "dashes")

    def _line(self, start: list[float], end: list[float], colour: int, is_dashed: bool) -> None:
        """It is level or upright. Dashes lie on a grid, so that short lines join up."""
        (x0, x1), (y0, y1) = (sorted(map(int, ends)) for ends in zip(start, end, strict=True))
        if not is_dashed or x0 == x1:
            return self._draw.rectangle((x0, y0, x1 + 1, y1 + 1), colour)
        for at in range(x0 - x0 % (2 * DASH), x1, 2 * DASH):
            if at + DASH >= x0:
                self._draw.rectangle((max(at, x0), y0, min(at + DASH, x1), y0 + 1), colour)

    def _mark(self, stroke: Stroke, x: float, y: float) -> None:
        if stroke.kind == "diamonds":
            return self._draw.regular_polygon((x, y, 7), 4, 45, self._place(stroke.colour))
        if stroke.kind == "triangles":
            return self._draw.regular_polygon((x, y, 7), 3, 180, self._place(stroke.colour))
        for side in (-5, 5):
            self._draw.line([(x - 5, y - side), (x + 5, y + side)], self._place(stroke.colour), 3)

    def _key(self, stroke: Stroke, x: float, y: float) -> None:
        colour = self._place(stroke.colour)
        if stroke.kind in ("area", "strip"):
            self._draw.rectangle((x - 10, y - 5, x + 10, y + 5), colour)
        elif stroke.y is None:
            self._mark(stroke, x, y)
        else:
            self._line([x - 10, y], [x + 10, y], colour, stroke.kind == "dashes")
        fits = x + 20 + _font(14).getlength(stroke.label) < WIDTH
        self._text(x + 20, y, stroke.label, "lm", 14 if fits else 12)

    def _text(self, x: float, y: float, text: str, anchor: str, size: int = 16) -> None:
        self._draw.text((round(x), round(y)), " ".join(text.split()), INK, _font(size), anchor)

    def _x(self, x: Any) -> Any:
        low, high = self._sketch.x_limits
        return np.clip(LEFT + (x - low) / (high - low) * (RIGHT - LEFT), LEFT, RIGHT)

    def _y(self, y: Any, lowest: float | None = None) -> Any:
        """It stays above the lanes, unless `lowest` says otherwise."""
        shown = self._sketch
        low, high = shown.y_limits
        scale = (BOTTOM - TOP) / ((high - shown.bottom) or 1)
        return np.clip(TOP + (high - y) * scale, TOP, lowest or TOP + (high - low) * scale)


def _ticks(low: float, high: float, most: int, whole: bool = False) -> list[tuple[float, str]]:
    least = max((high - low) / most, 1 if whole else 1e-9)
    power = 10 ** math.floor(math.log10(least))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least)
    decimals = max(-math.floor(math.log10(step)), 0)
    values = (n * step for n in range(max(math.ceil(low / step), 0), math.floor(high / step) + 1))
    return [(value, f"{value:,.{decimals}f}") for value in values]


@functools.cache
def _font(size: int) -> ImageFont.FreeTypeFont:
    """matplotlib's, which has far more letters than Pillow's own. It is found without an import."""
    spec: Any = find_spec("matplotlib")
    path = Path(spec.origin).parent / "mpl-data/fonts/ttf/DejaVuSans.ttf"
    # Where a distribution has moved the file, Pillow looks for its name among the system's fonts.
    return ImageFont.truetype(path, size, layout_engine=ImageFont.Layout.BASIC)
