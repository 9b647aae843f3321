"""One tensor: its statistics, a histogram, a heat map of a slice, and a window of values."""

import math
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import anywidget
import numpy as np
import pandas as pd
import traitlets
from numpy.typing import NDArray

from gpudebug.analysis.memory.lines import source_line
from gpudebug.analysis.tensors import pictures
from gpudebug.analysis.tensors.nonfinite.answer import first_new_index
from gpudebug.analysis.tensors.nonfinite.operations import accumulates
from gpudebug.analysis.tensors.pictures import Plane
from gpudebug.analysis.tensors.statistics import is_numeric
from gpudebug.capture.muting import muted
from gpudebug.errors import GpudebugError
from gpudebug.store.tables.tensors import TENSORS, AxisNames, parse_axes, parse_shape, records
from gpudebug.store.tensors.arrays import HOW_TO_KEEP, kept_array
from gpudebug.store.tensors.pieces import pieces, widened
from gpudebug.store.trace import Trace
from gpudebug.units import format_bytes, format_float, format_line
from gpudebug.views.assets import bundle
from gpudebug.views.columns import tensor_name

WEB = Path(__file__).parent / "web"
Index = tuple[int, ...]
MAX_ROWS_OF_A_CALL = 24
STATISTICS = {
    "min": "Min",
    "max": "Max",
    "mean": "Mean",
    "l2_norm": "L2 norm",
    "nan_count": "NaN",
    "posinf_count": "+inf",
    "neginf_count": "−inf",
    "zero_count": "Zeros",
}


class TensorInspector(anywidget.AnyWidget):  # type: ignore[misc]
    """Shows one tensor. The browser gets pictures of a fixed size, never the whole tensor."""

    _esm = bundle("dom.js", WEB / "tensor_shared.js", WEB / "tensor_inspector.js")
    _css = bundle("theme.css", WEB / "tensors.css")

    about = traitlets.Dict().tag(sync=True)
    heat = traitlets.Dict().tag(sync=True)
    cursor = traitlets.Dict().tag(sync=True)

    def __init__(self, open_beside: Callable[[int, Index], None]) -> None:
        """`open_beside` gets another tensor of the same call, and the element that is picked."""
        super().__init__()
        self._open_beside = open_beside
        self._lock = threading.RLock()  # a live refresh and the browser use different threads
        self._array: NDArray[Any] | None = None
        self._plane = Plane.through(())
        self._axes: list[AxisNames] = []
        self.on_msg(self._receive)

    def show(self, trace: Trace, label: int, beside: Index | None = None) -> None:
        """Opens at the element that goes with `beside`, or else with its call's first NaN."""
        call = _rows_of_call(trace, label)
        row = call[label]
        array, absence = _values(trace, label, row)
        about = _about(trace, label, row) | {"absence": absence}
        about["beside"] = [
            [at, tensor_name(other["io"], other["slot"], other["name"])]
            for at, other in call.items()
            if at != label
        ]
        if array is not None and math.isfinite(row["min"]):
            about["histogram"] = _histogram(array, row["min"], row["max"])
        with self._lock, self.hold_sync():
            is_wider = array is not None and array.size > getattr(self._array, "size", 0)
            self._array, self.about = array, about
            self._axes = parse_axes(row["axes"], len(about["shape"]))
            if array is None:
                self.heat, self.cursor = {}, {}
            else:
                beside = None if is_wider and _first_nonfinite(row) else beside
                new = None if pd.isna(row["call_id"]) else first_new_index(trace, row["call_id"])
                self._draw(array, Plane.through(_opening_index(array, row, call, beside or new)))

    def close(self) -> None:
        self._array = None
        super().close()

    def _receive(self, widget: Any, message: dict[str, Any], buffers: Any) -> None:
        if "beside" in message:  # outside the lock: the panel has one of its own
            with muted():
                at = () if self._array is None else self._plane.index
                return self._open_beside(int(message["beside"]), at)
        with muted(), self._lock, self.hold_sync():
            # A message about the tensor before this one may still have been on its way.
            if self._array is None or message["label"] != self.about["label"]:
                return
            values = self._plane.of(self._array)
            if "cell" in message:
                point = pictures.extreme_in_cell(values, *message["cell"])
                self._point_at(values, self._plane.moved_to(*point))
                return
            limits = zip(message["index"], self._array.shape, strict=True)
            index = tuple(min(max(int(at), -length), length - 1) % length for at, length in limits)
            plane = Plane(message["row_axis"], message["column_axis"], index)
            if plane.moved_to(0, 0) == self._plane.moved_to(0, 0):
                self._point_at(values, plane)
            else:
                self._draw(self._array, plane)

    def _draw(self, array: NDArray[Any], plane: Plane) -> None:
        values = plane.of(array)
        cells = pictures.heat_map(values)
        self.heat = {
            "cells": cells.tobytes(),
            "grid": cells.shape,
            "cell": pictures.cell_shape(values),
            "size": values.shape,
        }
        self._point_at(values, plane)

    def _point_at(self, values: NDArray[Any], plane: Plane) -> None:
        self._plane = plane
        window = pictures.window(values, *plane.point)
        row, column = plane.point
        in_window = [row - int(window.index[0]), column - int(window.columns[0])]
        if self._axes and plane.row_axis is not None:
            window = window.rename(index=self._axes[plane.row_axis].label)
        if self._axes and plane.column_axis is not None:
            window = window.rename(columns=self._axes[plane.column_axis].label)
        named = zip(self._axes, plane.index, strict=False)
        self.cursor = {
            "labels": ", ".join(axis.text(at) for axis, at in named),
            "row_axis": plane.row_axis,
            "column_axis": plane.column_axis,
            "index": plane.index,
            "point": plane.point,
            "value": str(values[row, column]),
            "in_window": in_window,
            "window": window.to_html(border=0, float_format=format_number, classes="gd-values"),
        }


def format_number(value: Any) -> str:
    if pd.isna(value):
        return ""
    return f"{value:,}" if isinstance(value, int) else format_float(value, 6)


def _values(trace: Trace, label: int, row: dict[Any, Any]) -> tuple[NDArray[Any] | None, str]:
    """The array to draw, or why there is none."""
    try:
        array = kept_array(trace, label)
    except GpudebugError as error:
        return None, str(error)
    if array is None:
        return None, "The values were not kept. " + ("" if row["file"] else HOW_TO_KEEP)
    if not array.size:
        return None, "The tensor is empty."
    if not is_numeric(array.dtype):
        return None, f"Its values are not numbers; the recording's tensor({label}) returns them."
    return array, ""


def _rows_of_call(trace: Trace, label: int) -> dict[int, dict[Any, Any]]:
    """By label. The rows of one call follow each other."""
    table = trace.table(TENSORS)
    near = table.iloc[max(label - MAX_ROWS_OF_A_CALL, 0) : label + MAX_ROWS_OF_A_CALL]
    is_alike = (near["call_id"] == table["call_id"].iloc[label]) & (near["call_id"] != -1)
    is_alike &= near["rank"] == table["rank"].iloc[label]
    near = near[is_alike.fillna(False) | (near.index == label)]
    return dict(zip(near.index.tolist(), records(near), strict=True))


def _opening_index(
    array: NDArray[Any], row: dict[Any, Any], call: dict[int, dict[Any, Any]], beside: Index | None
) -> Index:
    spoilt = [at for each in (row, *reversed(call.values())) if (at := _first_nonfinite(each))]
    bad = [each for each in call.values() if each["nan_count"] or _has_inf(each)]
    is_reduced = bad and all(len(parse_shape(each["shape"])) < array.ndim for each in bad)
    if accumulates(row["op"]) or is_reduced:  # no one element goes with the result's
        # A large value makes a sum overflow, and a negative one is outside a function's domain.
        weigh = np.abs if any(map(_has_inf, bad)) or array.dtype.kind == "c" else np.negative
        return _first_nonfinite(row) or (_heaviest(array, weigh) if bad else (0,) * array.ndim)
    wanted = (_broadcast_to(at, array.shape) for at in [beside, *spoilt] if at)
    return next(filter(None, wanted), (0,) * array.ndim)


def _has_inf(row: dict[Any, Any]) -> bool:
    return bool(row["posinf_count"] or row["neginf_count"])


def _heaviest(array: NDArray[Any], weigh: np.ufunc) -> Index:
    most, where, done = -math.inf, 0, 0
    for piece in pieces(array):
        if (weights := weigh(widened(piece) + 0.0)).max() > most:
            most, where = weights.max(), done + int(weights.argmax())
        done += len(piece)
    return tuple(map(int, np.unravel_index(where, array.shape)))


def _broadcast_to(index: Index, shape: Index) -> Index:
    """The element of an operand that goes with this one of another; () if there is none."""
    padded = (0,) * (len(shape) - len(index)) + index[max(len(index) - len(shape), 0) :]
    found = tuple(at * (length > 1) for at, length in zip(padded, shape, strict=True))
    return found if all(map(int.__lt__, found, shape)) else ()


def _first_nonfinite(row: dict[Any, Any]) -> tuple[int, ...] | None:
    shape = parse_shape(row["shape"])
    for flat in (row["first_nan"], row["first_inf"]):
        if flat is not None and 0 <= flat < math.prod(shape):
            return tuple(map(int, np.unravel_index(int(flat), shape)))
    return None


def _about(trace: Trace, label: int, row: dict[Any, Any]) -> dict[str, Any]:
    shape = parse_shape(row["shape"])
    place = format_line(row["filename"], row["lineno"]) if row["filename"] else ""
    layout = f"stored {row['layout']}" if row["stored_shape"] else ""
    facts = [f"{row['dtype']} {shape}", format_bytes(row["nbytes"]), layout, row["device"]]
    facts += [row["module"], place, f"step {row['step']}", row["note"]]
    name = tensor_name(row["io"], row["slot"], row["name"])
    return {
        "label": label,
        "title": f"{label}: {name} of {row['expression'] or row['op']}",
        "facts": " · ".join(filter(None, facts)),
        "source": source_line(trace, row["filename"], row["lineno"]),
        "shape": shape,
        "statistics": [
            {
                "name": name,
                "text": format_number(row[column]) or "–",
                "alarm": ("nan" in column or "inf" in column) and bool(row[column]),
            }
            for column, name in STATISTICS.items()
        ],
    }


def _histogram(array: NDArray[Any], low: float, high: float) -> dict[str, Any]:
    sampled = pictures.HISTOGRAM_SAMPLE if array.size > pictures.HISTOGRAM_SAMPLE else 0
    counts = pictures.histogram(array, low, high).tolist()
    return {"counts": counts, "low": low, "high": high, "sampled": sampled}
