"""The numbers behind the tensors panel's pictures. Memory stays small whatever the tensor."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from gpudebug.store.tables.tensors import COUNTS, UNINITIALISED
from gpudebug.store.tensors.pieces import sample, widened

HISTOGRAM_SAMPLE = 1 << 20
HISTOGRAM_BINS = 48
MAX_CELLS = (128, 256)  # rows and columns of a heat map
WINDOW = (8, 8)
_BAND_VALUES = 1 << 18  # so that the second pass over a band finds it in the cache
_LONG_ROW = 1024
# Types whose bits, read as an integer, grow with the magnitude, up to inf and then NaN.
_SIGN_AND_MAGNITUDE = {"float16", "bfloat16", "float32", "float64", "float8_e4m3fn", "float8_e5m2"}


def real_values(values: NDArray[Any]) -> NDArray[np.float64]:
    """Complex numbers go by their magnitude."""
    wide = widened(values)
    return np.abs(wide) if wide.dtype.kind == "c" else wide


def histogram(array: NDArray[Any], low: float, high: float) -> NDArray[np.int64]:
    """Counts of the finite values, or of a sample of them, in equal bins from `low` to `high`."""
    values = real_values(sample(array, HISTOGRAM_SAMPLE))
    values = values[np.isfinite(values)]
    if not high > low:
        return np.array([len(values)])
    # Halved, because the span of two float64 values may overflow.
    place = (values / 2 - low / 2) / ((high / 2 - low / 2) or high - low) * HISTOGRAM_BINS
    return np.bincount(place.astype(np.intp).clip(0, HISTOGRAM_BINS - 1), minlength=HISTOGRAM_BINS)


@dataclass(frozen=True)
class Plane:
    """A slice through a tensor. A vector lies along the columns, with no row axis."""

    row_axis: int | None
    column_axis: int | None
    index: tuple[int, ...]  # of one element in it: the other axes stay there

    @classmethod
    def through(cls, index: tuple[int, ...]) -> "Plane":
        row_axis, column_axis = [None, None, *range(len(index))][-2:]
        return cls(row_axis, column_axis, index)

    @property
    def point(self) -> tuple[int, int]:
        row, column = (0 if axis is None else self.index[axis] for axis in self._axes)
        return row, column

    def moved_to(self, row: int, column: int) -> "Plane":
        moved = dict(zip(self._axes, (row, column), strict=True))
        return Plane(*self._axes, tuple(moved.get(axis, at) for axis, at in enumerate(self.index)))

    def of(self, array: NDArray[Any]) -> NDArray[Any]:
        if array.ndim < 2:
            return array[(np.newaxis,) * (2 - array.ndim)]
        key = (slice(None) if axis in self._axes else at for axis, at in enumerate(self.index))
        plane = array[tuple(key)]
        return plane.T if (self.row_axis or 0) > (self.column_axis or 0) else plane

    @property
    def _axes(self) -> tuple[int | None, int | None]:
        return self.row_axis, self.column_axis


def cell_shape(plane: NDArray[Any]) -> tuple[int, int]:
    """How many rows and columns of values one cell of the heat map stands for."""
    rows, columns = (
        -(-length // most) for length, most in zip(plane.shape, MAX_CELLS, strict=True)
    )
    return rows, columns


def heat_map(plane: NDArray[Any]) -> NDArray[np.float64]:
    """Each cell's NaN, or else its value of largest magnitude: no outlier is averaged away."""
    rows, columns = cell_shape(plane)
    if abs(plane.strides[0]) < abs(plane.strides[1]) and len(plane) > 1:
        return _extremes(plane.T, columns, rows).T
    return _extremes(plane, rows, columns)


def extreme_in_cell(plane: NDArray[Any], row: int, column: int) -> tuple[int, int]:
    """Where the value lies that this cell of the heat map shows."""
    rows, columns = cell_shape(plane)
    top, left = row * rows, column * columns
    if rows == columns == 1:
        return top, left
    block = plane[top : top + rows, left : left + columns]
    cells = np.abs(heat_map(block))
    inner = extreme_in_cell(block, *map(int, np.unravel_index(cells.argmax(), cells.shape)))
    return top + inner[0], left + inner[1]


def window(plane: NDArray[Any], row: int, column: int) -> pd.DataFrame:
    """The values around this one, labelled by their indices."""
    rows, columns = (
        range(length)[max(min(at - span // 2, length - span), 0) :][:span]
        for at, span, length in zip((row, column), WINDOW, plane.shape, strict=True)
    )
    values = np.array(plane[rows.start : rows.stop, columns.start : columns.stop])
    if values.dtype.type.__module__ == "ml_dtypes" or values.dtype.char == "e":
        values = values.astype(np.float32)
    return pd.DataFrame(values.astype(values.dtype.newbyteorder("=")), rows, columns)


def _extremes(plane: NDArray[Any], rows: int, columns: int) -> NDArray[np.float64]:
    starts = np.arange(0, plane.shape[1], columns)
    cells = np.zeros((-(-len(plane) // rows), len(starts)))
    band_rows = max(_BAND_VALUES // plane.shape[1], 1)
    for cell_row, top in zip(cells, range(0, len(plane), rows), strict=True):
        block = plane[top : top + rows]
        for start in range(0, len(block), band_rows):
            for found in _candidates(block[start : start + band_rows], starts):
                np.copyto(cell_row, found, where=np.isnan(found) | (abs(found) > abs(cell_row)))
    return cells


def _candidates(band: NDArray[Any], starts: NDArray[np.intp]) -> list[NDArray[np.float64]]:
    """The most positive and the most negative value of each cell."""
    if band.dtype.isnative and band.dtype.name in _SIGN_AND_MAGNITUDE:
        # Integer maxima are vectorised for every width; NumPy's float16 and bfloat16 ones are not.
        views = (band.view(f"{kind}{band.itemsize}") for kind in "iu")
        return [widened(_reduce(np.maximum, bits, starts).view(band.dtype)) for bits in views]
    band = band if band.dtype.kind in "biu" else real_values(band)
    return [widened(_reduce(extreme, band, starts)) for extreme in (np.maximum, np.minimum)]


def _reduce(extreme: np.ufunc, band: NDArray[Any], starts: NDArray[np.intp]) -> NDArray[Any]:
    width = band.shape[1]
    fold = _LONG_ROW // width
    if fold > 1 and len(band) > 2 * fold:  # NumPy pays per row, so join short ones
        whole = len(band) // fold * fold
        folded = extreme.reduce(band[:whole].reshape(-1, fold * width)).reshape(fold, width)
        band = np.concatenate([folded, band[whole:]])
    line = band[0] if len(band) == 1 else extreme.reduce(band)
    reduced: NDArray[Any] = extreme.reduceat(line, starts)
    return reduced


def is_nonfinite(rows: pd.DataFrame) -> "pd.Series[bool]":
    counted = rows[COUNTS[:3]].fillna(0).astype(bool).any(axis=1)
    return counted & (rows["note"] != UNINITIALISED)


def magnitudes(rows: pd.DataFrame, points: int) -> pd.DataFrame:
    """At most `points` rows, one for each stretch of `rows` in turn.

    `high` and `low` bound the tensors' largest magnitudes, and `label` is the stretch's first
    tensor with NaN or inf, or else its largest.
    """
    largest = pd.Series(np.fmax(rows["min"].abs(), rows["max"].abs()))
    stretch = np.arange(len(rows)) * min(points, len(rows)) // max(len(rows), 1)
    finite = largest.where(np.isfinite(largest) & (rows["note"] != UNINITIALISED))
    priority = finite.fillna(-1).mask(is_nonfinite(rows), np.inf).groupby(stretch)
    labels = pd.Series(rows.index).groupby(stretch)
    return pd.DataFrame(
        {
            "high": finite.groupby(stretch).max(),
            "low": finite.groupby(stretch).min(),
            "nonfinite": priority.max() == np.inf,
            "label": priority.idxmax(),
            "first": labels.first(),
            "last": labels.last(),
        }
    )
