"""The largest magnitude of each tensor over the calls: where values blow up."""

import threading
from typing import Any

import anywidget
import pandas as pd
import traitlets

from gpudebug.analysis.tensors.pictures import magnitudes
from gpudebug.capture.muting import muted
from gpudebug.store.tensors.dtypes import float_limits
from gpudebug.views.assets import bundle
from gpudebug.widgets.tensor_inspector import WEB

MAX_POINTS = 600
LIMITED_DTYPES = ["float8_e4m3fn", "float8_e5m2", "float16", "bfloat16", "float32", "float64"]


class MagnitudePlot(anywidget.AnyWidget):  # type: ignore[misc]
    """Plots the largest magnitude of each tensor.

    `selected` is a row's label: a click sets it, and setting it marks that tensor.
    """

    _esm = bundle("dom.js", WEB / "tensor_shared.js", WEB / "magnitude_plot.js")
    _css = bundle("theme.css", WEB / "tensors.css")

    plot = traitlets.Dict().tag(sync=True)
    selected = traitlets.Int(None, allow_none=True).tag(sync=True)

    def __init__(self, rows: pd.DataFrame) -> None:
        super().__init__()
        self._lock = threading.RLock()  # a live refresh and the browser use different threads
        self._zoom: list[int] | None = None
        self.set_rows(rows)
        self.on_msg(self._receive)

    def set_rows(self, rows: pd.DataFrame) -> None:
        """Rows of the tensors table, with `where`. Inputs repeat outputs, so they are left out."""
        outputs = rows[rows["io"] == "output"]
        with self._lock:
            self._rows = outputs if len(outputs) else rows
            self._draw()

    def _receive(self, widget: Any, message: dict[str, Any], buffers: Any) -> None:
        with muted(), self._lock:
            self._zoom = message["zoom"]
            self._draw()

    def _draw(self) -> None:
        rows = self._rows.loc[slice(*self._zoom)] if self._zoom else self._rows
        if rows.empty:
            rows, self._zoom = self._rows, None
        points = magnitudes(rows, MAX_POINTS)
        shown = rows.loc[points["label"]]
        titles = [f"{op} · {where}" for op, where in zip(shown["op"], shown["where"], strict=True)]
        present = set(rows["dtype"].unique())
        self.plot = {
            # JSON has no NaN.
            **{name: points[name].fillna(-1).tolist() for name in points.columns},
            "titles": [title.removesuffix(" · ") for title in titles],
            "count": len(rows),
            "zoomed": self._zoom is not None,
            "limits": {d: float(float_limits(d).max) for d in LIMITED_DTYPES if d in present},
        }
