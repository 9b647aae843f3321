"""Copies and waits on the timeline: a lane for each kind, merged where they would overlap."""

import numpy as np
import pandas as pd

from gpudebug.analysis.timeline.chart import Axis, Chart
from gpudebug.analysis.transfers.table import SUMS, transfer_rows
from gpudebug.store.tables.transfers import KINDS


def transfers_of(chart: Chart) -> pd.DataFrame:
    """Those of the chart's worker. They join two memory spaces, so every space shows them."""
    rows = transfer_rows(chart.trace)
    worker = chart.scope.space.get("worker")
    return rows if worker is None else rows[rows["worker"] == worker]


class TransferLanes:
    """Finds the spans to draw in a range of the timeline."""

    def __init__(self, chart: Chart, axis: Axis) -> None:
        rows = transfers_of(chart)
        present = set(rows["kind"].unique())
        self.kinds = [kind for kind in KINDS if kind in present]
        self._rows = rows[["line_id", *SUMS]].assign(
            lane=pd.Index(self.kinds).get_indexer(pd.Index(rows["kind"])),
            x0=axis.of_times(rows["time_ns"].to_numpy()),
            x1=axis.of_times(rows["end_time_ns"].to_numpy()),
        )

    def spans(self, x0: float, x1: float, columns: int) -> pd.DataFrame:
        """At most one for each lane and column, with the `line_id` that blocked longest in it."""
        rows = self._rows[(self._rows["x1"] >= x0) & (self._rows["x0"] <= x1)]
        share = (rows["x0"].to_numpy() - x0) / max(x1 - x0, 1e-9)
        column = np.clip(share * columns, 0, columns - 1).astype(np.int64)
        rows = rows.assign(cell=rows["lane"] * columns + column)
        spans = rows.groupby("cell").agg(
            {"lane": "first", "x0": "min", "x1": "max", **dict.fromkeys(SUMS, "sum")}
        )
        by_line = rows.groupby(["cell", "line_id"])["wait_ns"].sum().sort_values().reset_index()
        return spans.assign(line_id=by_line.groupby("cell")["line_id"].last())
