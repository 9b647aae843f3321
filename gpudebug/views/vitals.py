"""Current values and sparklines, as HTML and as text."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from html import escape

from gpudebug.analysis.timeline.sparklines import MAX_SERIES, Board, Cursor, Series
from gpudebug.analysis.vitals import as_number, format_number, format_value
from gpudebug.store.ranks import is_rank
from gpudebug.units import format_duration

WIDTH, HEIGHT = 400, 100  # of a sparkline's own coordinates
BARS = "▁▂▃▄▅▆▇█"
TEXT_WIDTH = 24
LONGEST_VALUE = 200
LABELS = {
    "utilization_percent": "utilisation",
    "memory_used_bytes": "memory",
    "pool_used_bytes": "pool used",
    "pool_reserved_bytes": "pool reserved",
    "temperature_c": "temperature",
    "power_w": "power",
    "throttle_reasons": "throttling",
    "rss_bytes": "RSS",
    "cpu_percent": "CPU",
}
OVERFLOW = f"Only the first {MAX_SERIES} vitals are shown."


@dataclass(frozen=True)
class Card:
    """One vital as it is shown: its label, its value and its sparkline."""

    series: Series
    label: str
    value: str
    capacity: float | None

    @property
    def extremes(self) -> tuple[float, float] | None:
        finite = [numbers for numbers in self.series.buckets.values() if not math.isnan(numbers[0])]
        return (min(n[0] for n in finite), max(n[1] for n in finite)) if finite else None

    @property
    def alarming(self) -> bool:
        return self.series.type == "float" and not math.isfinite(as_number(self.series.value))

    def scale(self, low: float, high: float) -> tuple[float, float]:
        """Gauges start at zero, so that a wobble does not look like a surge."""
        if not self.series.sampled:
            return (low, high) if high > low else (low - abs(low) - 1, high + abs(high) + 1)
        percent = 100 if self.series.attr.endswith(("_percent", "_c")) else 0
        return 0, max(high, self.capacity or percent or 1.25 * high) or 1

    def number(self, number: float) -> str:
        return format_number(number, self.series.attr, self.series.sampled)

    def footnote(self, extremes: tuple[float, float] | None) -> str:
        if self.series.is_older:
            return "set in an earlier cell"
        if self.capacity:
            peak = f"; peak {self.number(extremes[1])}" if extremes else ""
            return f"of {self.number(self.capacity)}{peak}"
        low, high = map(self.number, extremes) if extremes else ("", "")
        return f"{low} to {high}" if low != high else ""


def vitals_html(board: Board, cursor: Cursor | None = None) -> str:
    """Needs theme.css and vitals.css. With a cursor, each card also gives its value then."""
    parts = []
    for heading, cards in _groups(board):
        drawn = "".join(_card_html(card, board, cursor) for card in cards)
        parts.append(f'<h4>{escape(heading)}</h4><div class="gd-vitals-cards">{drawn}</div>')
    if board.overflowed:
        parts.append(f'<p class="gd-muted">{OVERFLOW}</p>')
    return "".join(parts)


def vitals_text(board: Board, sparklines: bool = True) -> str:
    lines = []
    for heading, cards in _groups(board):
        lines.append(heading)
        for card in cards:
            extremes = card.extremes if sparklines else None
            bars = _bars(card, board, extremes) if extremes else ""
            value = " ".join(card.value.split())
            lines.append(
                f"  {card.label:<22} {value:<22} {bars} {card.footnote(extremes)}".rstrip()
            )
    if board.overflowed:
        lines.append(OVERFLOW)
    return "\n".join(lines)


def _groups(board: Board) -> Iterator[tuple[str, list[Card]]]:
    """The user's own vitals first, then the GPUs', then the host's; the same for each worker."""

    def place(series: Series) -> tuple[object, ...]:
        on_host = _heading(series) == "Host" or series.name in ("process", "host")
        built_in = series.sampled or (series.name, series.attr) == ("CUDA", "used")
        rank = list(LABELS).index(series.attr) if series.sampled and series.attr in LABELS else 0
        order = (on_host, not series.sampled, series.name != "process", series.name, rank)
        worker = (len(series.worker), series.worker)
        return (*worker, built_in, *(order if built_in else ()))

    shown = [series for series in board.series.values() if not _is_capacity(series, board)]
    for heading, members in itertools.groupby(sorted(shown, key=place), _heading):
        yield heading, [_card(series, board) for series in members]


def _heading(series: Series) -> str:
    if series.worker:
        return series.worker.title() if is_rank(series.worker) else f"Worker {series.worker}"
    if not series.sampled and (series.name, series.attr) != ("CUDA", "used"):
        return "Yours"
    return series.name if series.name.startswith("cuda:") else "Host"


def _is_capacity(series: Series, board: Board) -> bool:
    used = (series.worker, series.name, "memory_used_bytes")
    return series.sampled and series.attr == "memory_total_bytes" and used in board.series


def _card(series: Series, board: Board) -> Card:
    value = format_value(series.value, series.type, series.attr, series.sampled)[:LONGEST_VALUE]
    if not series.sampled:
        return Card(series, f"{series.name}.{series.attr}", value, None)
    label = LABELS.get(series.attr, series.attr)
    if _heading(series) != series.name:
        label = f"{series.name} {label}"
    total = board.series.get((series.worker, series.name, "memory_total_bytes"))
    if series.attr != "memory_used_bytes" or total is None:
        return Card(series, label, value, None)
    capacity = as_number(total.value)
    return Card(series, label, value, capacity if math.isfinite(capacity) else None)


def _card_html(card: Card, board: Board, cursor: Cursor | None) -> str:
    extremes = card.extremes
    picture = ""
    footnote, in_full = _at_cursor(card, cursor) if cursor else (card.footnote(extremes), "")
    if extremes:
        paths = f'<path d="{_path(card, board, *card.scale(*extremes))}"/>'
        if cursor:
            x = WIDTH * cursor.time_ns / (board.end_ns or 1)
            paths += f'<path class="gd-vitals-cursor" d="M{x:.0f} 0V{HEIGHT}"/>'
        picture = f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" preserveAspectRatio="none">{paths}</svg>'
    label, value = escape(card.label), escape(card.value)
    classes = "gd-vital gd-vital-alarm" if card.alarming else "gd-vital"
    return (
        f'<div class="{classes}" role="group" '
        f'aria-label="{label}"><div class="gd-muted" title="{label}">{label}</div>'
        f'<b title="{escape(card.series.value[:LONGEST_VALUE])}">{value}</b>{picture}'
        f'<small class="gd-muted" title="{escape(in_full)}">{escape(footnote)}</small></div>'
    )


def _at_cursor(card: Card, cursor: Cursor) -> tuple[str, str]:
    """The footnote, and the value in full."""
    series = card.series
    value, kind = cursor.values.get((series.worker, series.name, series.attr), ("not set", "str"))
    shown = format_value(value, kind, series.attr, series.sampled)[:LONGEST_VALUE]
    return f"{shown} at {format_duration(cursor.time_ns)}", value[:LONGEST_VALUE]


def _path(card: Card, board: Board, bottom: float, top: float) -> str:
    """A gauge holds its value until the next. The line breaks where there is no finite number."""
    x_per_bucket = WIDTH * board.bucket_ns / (board.end_ns or 1)
    steps, drawing = [], False
    for bucket, (low, high, last) in card.series.buckets.items():
        x = round(bucket * x_per_bucket)
        if not math.isnan(low):
            first, *rest = (low,) if low == high else (low, high, last)
            move = "M" if not drawing else f"H{x}L" if card.series.sampled else "L"
            steps.append(f"{move}{x} {_height(first, bottom, top)}h0")
            steps += [f"V{_height(n, bottom, top)}" for n in rest if not math.isnan(n)]
        drawing = not math.isnan(last)
    if drawing:
        steps.append(f"H{WIDTH}")
    return "".join(steps)


def _height(number: float, bottom: float, top: float) -> int:
    return HEIGHT - round(HEIGHT * _fraction(number, bottom, top))


def _fraction(number: float, bottom: float, top: float) -> float:
    span = top / 2 - bottom / 2  # halved, as the whole may overflow
    return (number / 2 - bottom / 2) / span if 0 < span < math.inf else 0.5


def _bars(card: Card, board: Board, extremes: tuple[float, float]) -> str:
    """Each character shows the greatest number of its stretch of time."""
    stretches = Series("", "", "", False)
    for bucket, numbers in card.series.buckets.items():
        stretches.add(bucket * board.bucket_ns * TEXT_WIDTH // (board.end_ns + 1), *numbers)
    bars, held, scale = [], math.nan, card.scale(*extremes)
    for column in range(TEXT_WIDTH):
        _, high, held = stretches.buckets.get(column, (held, held, held))
        bars.append(" " if math.isnan(high) else BARS[round(7 * _fraction(high, *scale))])
    return "".join(bars)
