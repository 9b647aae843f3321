"""What the Training tab draws: for each series, its highest value in each column of steps.

The browser gets all series at once, because a kernel that is running a cell cannot answer a click.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from gpudebug.analysis.training.steps import alerts, bad_step
from gpudebug.store.ranks import worker_of
from gpudebug.store.tables.training import STEPS
from gpudebug.store.trace import Trace
from gpudebug.views.scene import packed

KINDS = ("output", "gradient", "weight")
MAX_CELLS = 400_000  # of all grids together
MAX_LIVE_CELLS = 100_000
LEAST_COLUMNS, MOST_COLUMNS = 40, 400
CLOSE_UP_STEPS = 100
MAX_RANKS = 8  # that can be chosen one by one
MISSING = -np.inf  # lower than any value; a tensor's own inf is +inf, whatever its sign

_KIND_OF_PHASE = {"backward": "gradient", "update": "weight"}


@dataclass(frozen=True)
class Grid:
    """`values` is by series and column. A column has `width` steps, the first from `start` on."""

    start: int
    width: int
    values: NDArray[np.float32]
    skipped: NDArray[np.bool_]  # by column: some step of it made no update


def has_steps(trace: Trace) -> bool:
    return STEPS.name in trace.tables


class TrainingScene:
    """The series of a recording that `has_steps`, and the steps to mark."""

    def __init__(self, trace: Trace) -> None:
        rows, bad = trace.table(STEPS), bad_step(trace)
        bad_at = [] if bad is None else [int(bad["step"])]
        self.running = trace.meta.get("status") == "running"
        self._series, self.names, self.kinds = _series(rows)
        self._step = rows["step"].to_numpy()
        self._worker, workers = pd.factorize(rows["worker"])
        self._workers = list(workers)
        self._time_ns, self._skipped = rows["time_ns"].to_numpy(), rows["skipped"].to_numpy()
        self._value = self._values(rows, bad_at)
        steps = np.append(self._step, np.array(bad_at, np.int64))
        self.extent = (int(steps.min()), int(steps.max()) + 1) if len(steps) else (0, 1)
        ranks = [rank for rank in trace.ranks if worker_of(rank) in self._workers]
        self.ranks = sorted(ranks, key=lambda rank: rank != trace.meta.get("rank"))
        self.marks = _marks(trace)
        self.kind = self._first_kind(None if bad is None else bad["phase"])

    def grid(
        self, start: int, stop: int, columns: int, rank: int | None = None, of_loss: bool = False
    ) -> Grid:
        """Of all series, or of the losses alone. Without a rank, of the highest of all ranks."""
        width = max(-((start - stop) // columns), 1)
        if self.marks:  # a column begins there, so that a NaN does not hide what led to it
            start -= (start - self.marks[0]["step"]) % width
        columns = max(-((start - stop) // width), 1)
        chosen = (self._step >= start) & (self._step < start + columns * width)
        if rank is not None:
            chosen &= self._worker == self._workers.index(worker_of(rank))
        skipped = np.zeros(columns, bool)
        skipped[(self._step[chosen & self._skipped] - start) // width] = True
        count = self.kinds.count("loss") if of_loss else len(self.kinds)
        chosen &= self._series < count
        cells = self._series[chosen] * columns + (self._step[chosen] - start) // width
        values = np.full(count * columns, MISSING, np.float32)
        with np.errstate(invalid="ignore"):
            np.maximum.at(values, cells, self._value[chosen])
        return Grid(start, width, values.reshape(count, columns), skipped)

    def usual(self) -> NDArray[np.float64]:
        """Each series' median in the first half of its steps, so before most troubles. 0: none."""
        values = self.grid(*self.extent, MOST_COLUMNS).values
        sized = np.isfinite(values) & (values > 0)
        counts = (sized.sum(axis=1, keepdims=True) + 1) // 2
        early = np.where(sized & (sized.cumsum(axis=1) <= counts), values, np.inf)
        medians = np.take_along_axis(np.sort(early), counts // 2, axis=1)[:, 0]
        return np.where(np.isfinite(medians), medians, 0).astype(np.float64)

    def time_of(self, step: float) -> int | None:
        return int(self._time_ns[np.abs(self._step - step).argmin()]) if len(self._step) else None

    def describe(self, zoom: tuple[int, int] | None = None) -> dict[str, Any]:
        """For training.js. Each choice of rank has a grid of the whole run, and closer ones."""
        choices = [None, *sorted(self.ranks[:MAX_RANKS])]
        cells = (MAX_LIVE_CELLS if self.running else MAX_CELLS) // len(choices)
        columns = int(np.clip(cells // 2 // max(len(self.names), 1), LEAST_COLUMNS, MOST_COLUMNS))
        spans = {"whole": self.extent}
        if self.extent[1] - self.extent[0] > columns:
            spans["close"] = self._close_up(min(columns, CLOSE_UP_STEPS))
            spans |= {"zoom": zoom} if zoom else {}
        return {
            "names": self.names,
            "kinds": self.kinds,
            "usual": self.usual().tolist(),
            "extent": self.extent,
            "close_up": spans.get("close"),
            "marks": self.marks,
            "kind": self.kind,
            "running": self.running,
            "grids": {
                "all" if rank is None else str(rank): {
                    name: {
                        "layers": _packed(self.grid(*span, columns, rank)),
                        "loss": _packed(self.grid(*span, MOST_COLUMNS, rank, of_loss=True)),
                    }
                    for name, span in spans.items()
                }
                for rank in choices
            },
        }

    def _close_up(self, length: int) -> tuple[int, int]:
        """The steps that led to the first mark, or else the latest."""
        first, last = self.extent
        stop = min(self.marks[0]["step"] + length // 5, last) if self.marks else last
        start = max(stop - length, first)
        return start, start + length

    def _values(self, rows: pd.DataFrame, bad: list[int]) -> NDArray[np.float32]:
        kind = np.array(self.kinds, str)
        value, most = rows["value"].to_numpy(), np.finfo(np.float32).max
        is_finite = np.isfinite(value)
        size = np.where((kind == "loss")[self._series], value, rows["rms"].to_numpy())
        size = np.where(is_finite, np.clip(size, -most, most), np.abs(value)).astype(np.float32)
        # The overflow for which a GradScaler skipped a step did no harm.
        caught = self._skipped & (kind == "gradient")[self._series] & ~np.isin(self._step, bad)
        size[np.where(is_finite, np.isnan(size), caught)] = MISSING
        return size

    def _first_kind(self, phase: str | None) -> str:
        """The one in which the trouble shows first."""
        wanted = [_KIND_OF_PHASE.get(phase, "output")] if phase else []
        marked = {mark["name"] for mark in self.marks}
        wanted += [
            kind for name, kind in zip(self.names, self.kinds, strict=True) if name in marked
        ]
        present = set(KINDS) & set(self.kinds)
        return next((kind for kind in (*wanted, "gradient", *KINDS) if kind in present), KINDS[0])


def _series(rows: pd.DataFrame) -> tuple[NDArray[np.intp], list[str], list[str]]:
    """Each row's series, and their names and kinds. Losses come first, then the rest in order."""
    (name_of, names), (kind_of, kinds) = (pd.factorize(rows[key]) for key in ("name", "kind"))
    series, pairs = pd.factorize(name_of * len(kinds) + kind_of)
    name, kind = np.divmod(pairs, max(len(kinds), 1))
    order = np.argsort(kinds[kind] != "loss", kind="stable")
    return np.argsort(order)[series], list(names[name[order]]), list(kinds[kind[order]])


def _marks(trace: Trace) -> list[dict[str, Any]]:
    """The bad step, and then the earliest warning on each topic."""
    marks = []
    if (bad := bad_step(trace)) is not None:
        marks.append(_mark("error", bad["kind"], bad, trace.meta["rank"] if trace.ranks else None))
    parts: list[tuple[int | None, Trace]] = [*trace.ranks.items()] or [(None, trace)]
    warnings = [
        (row, rank)
        for rank, part in parts
        for _, row in alerts(part).dropna(subset="step").iterrows()
        if row["is_warning"]
    ]
    earliest: dict[str, dict[str, Any]] = {}
    for row, rank in sorted(warnings, key=lambda warning: warning[0]["step"]):
        earliest.setdefault(row["topic"], _mark("warning", "warning", row, rank))
    return [*marks, *earliest.values()]


def _mark(tone: str, what: str, row: "pd.Series[Any]", rank: int | None) -> dict[str, Any]:
    step, where = int(row["step"]), "" if rank is None else f", rank {rank}"
    label = f"{what} at step {step:,}{where}"
    return {
        "tone": tone,
        "step": step,
        "name": row["name"],
        "label": label,
        "text": row["headline"],
    }


def _packed(grid: Grid) -> dict[str, Any]:
    return {
        "start": grid.start,
        "width": grid.width,
        "values": packed(grid.values, "f4"),
        "skipped": packed(grid.skipped, "u1"),
    }
