"""The tensors tab: magnitudes over the calls, the table, and the chosen tensor."""

import threading
from typing import Any

import ipywidgets
import numpy as np
import pandas as pd

from gpudebug.analysis.tensors.nonfinite import first_nonfinite
from gpudebug.analysis.tensors.pictures import is_nonfinite
from gpudebug.capture.muting import muted
from gpudebug.store.tables.tensors import TENSORS, has_tensors, parse_shape, tensor_count
from gpudebug.store.trace import Trace
from gpudebug.units import format_float, format_line
from gpudebug.views.columns import tensor_name
from gpudebug.views.paging import Column, Pager
from gpudebug.widgets.magnitude_plot import MagnitudePlot
from gpudebug.widgets.panel import Absence, Focus, Panel, Pick
from gpudebug.widgets.table import Table
from gpudebug.widgets.tensor_inspector import MAX_ROWS_OF_A_CALL, TensorInspector, format_number

MAX_NUMBER_WIDTH = 11


def _brief(value: float) -> str:
    text = "" if np.isnan(value) else format_float(value, 4)
    return text if len(text) <= MAX_NUMBER_WIDTH else f"≈{value:.4g}"


COLUMNS = [
    Column("label", "#", style="muted"),
    Column("call", "Call", style="code wide"),
    Column("tensor", "Tensor", style="narrow"),
    Column("where", "Where", style="muted"),
    Column("rank", "Rank"),
    Column("step", "Step", style="minor"),
    Column("dtype", "Dtype", style="minor"),
    Column("shape", "Shape", style="minor"),
    Column("min", "Min", _brief, "minor"),
    Column("max", "Max", _brief),
    Column("mean", "Mean", _brief, "minor"),
    Column("nan_count", "NaN", format_number),
    Column("inf_count", "Inf", format_number),
    Column("values", "Values", style="muted minor"),
]
# A choice -> the column that is true for its rows.
FILTERS = {
    "All tensors": "any",
    "Outputs": "is_output",
    "With NaN or inf": "nonfinite",
    "With values": "kept",
}
SLOW_ROWS = 10_000
NOT_LISTED = (
    "The table has only the calls in your own code that compute, and late in a long run only those "
    "with NaN or inf."
)


class TensorsPanel(Panel):
    """The tensors tab. Its plot, its table and its inspector share one selected tensor."""

    title = "Tensors"

    @staticmethod
    def has_content(trace: Trace) -> bool:
        return has_tensors(trace)

    @staticmethod
    def is_slow(trace: Trace) -> bool:
        return tensor_count(trace) > SLOW_ROWS

    def __init__(self, trace: Trace, focus: Focus) -> None:
        super().__init__(trace, focus)
        self._lock = threading.RLock()  # a live refresh and the browser use different threads
        self._rows = _rows(trace)
        self._user_chose = False
        self._showing = False  # while true, a change of selection or focus is our own doing
        self.filter = ipywidgets.Dropdown(options=list(FILTERS), layout={"width": "150px"})
        self.first = ipywidgets.Button(description="First NaN or inf", layout={"width": "auto"})
        self.plot = MagnitudePlot(self._rows)
        empty_text = "No tensor passes this filter."
        self.table = Table(
            Pager(self._rows, self._columns(), page_size=8, tone="tone"), empty_text=empty_text
        )
        self.inspector = TensorInspector(self._open_beside)
        self.absence = Absence(layout={"display": "none"})
        controls = ipywidgets.HBox([self.filter, self.first])
        self.widget = ipywidgets.VBox(
            [self.absence, controls, self.plot, self.table, self.inspector]
        ).add_class("gd")
        self._show_default()
        self.filter.observe(self._filter_changed, "value")
        self.first.on_click(self._go_to_first)
        self.table.observe(self._picked, "selected")
        self.plot.observe(self._picked, "selected")
        self.start_following()

    def refresh(self, trace: Trace) -> None:
        with self._lock:
            super().refresh(trace)
            if tensor_count(trace) != len(self._rows):
                self._rows = _rows(trace)
                self._apply_filter()
                self._show_default()

    def _columns(self) -> list[Column]:
        return [column for column in COLUMNS if column.name != "rank" or self._rows["rank"].any()]

    def _filter_changed(self, change: Any) -> None:
        self._user_chose = True
        self._apply_filter()

    def _apply_filter(self) -> None:
        with self._lock, muted():
            rows = self._rows[self._rows[FILTERS[self.filter.value]]]
            self.table.set_frame(rows, self._columns())
            self.plot.set_rows(rows)

    def _first_nonfinite(self) -> int | None:
        row = first_nonfinite(self.trace) if self._rows["nonfinite"].any() else None
        return None if row is None else int(str(row.name))

    def _show_default(self) -> None:
        """The first NaN, or else the first output that has values to look at."""
        label = self._first_nonfinite()
        self.first.layout.display = "none" if label is None else None
        if self._user_chose or self._rows.empty:
            return
        if label is None:
            label = int((2 * self._rows["kept"] + self._rows["is_output"]).argmax())
        self._show(label)

    def _show(self, label: int, *, tell_focus: bool = False) -> None:
        self._showing = True
        try:
            self.absence.say()
            self.inspector.layout.display = None
            if label not in self.table.frame.index:
                self.filter.index = 0
            self.table.selected = self.plot.selected = label
            if label != self.inspector.about.get("label"):
                self.inspector.show(self.trace, label)
            if tell_focus:
                self._tell_focus(self._rows.iloc[label])
        finally:
            self._showing = False

    def _tell_focus(self, row: "pd.Series[Any]") -> None:
        line = (row["filename"], int(row["lineno"])) if row["filename"] else None
        has_call = not pd.isna(row["call_id"]) and row["call_id"] >= 0
        call_id = int(row["call_id"]) if has_call else None
        self.focus.picked = Pick(self, int(row["time_ns"]), line, call_id)

    def _open_beside(self, label: int, index: tuple[int, ...]) -> None:
        """Another tensor of the call, at the element that goes with `index`."""
        with self._lock:
            self.inspector.show(self.trace, label, index)
            self._choose(label, tell_focus=True)

    def _picked(self, change: Any) -> None:
        self._choose(change.new, tell_focus=True)

    def _go_to_first(self, button: Any) -> None:
        with muted():
            self._choose(self._first_nonfinite(), tell_focus=True)

    def follow(self, pick: Pick) -> None:
        rows = self._rows
        if pick.call_id is None and pick.allocation and pick.line:
            rows, what = _operators_output(rows, pick.line, *pick.allocation), "this block's call"
        elif pick.call_id is not None or pick.is_block:
            rows = rows[(rows["call_id"] == pick.call_id).fillna(False)]
            what = "this block's call" if pick.is_block else "this call"
        elif pick.line:
            rows = rows[(rows["filename"] == pick.line[0]) & (rows["lineno"] == pick.line[1])]
            what = format_line(*pick.line)
        elif pick.time_ns is not None:
            rows, what = rows[rows["time_ns"] <= pick.time_ns], "the calls up to this moment"
            rows = rows[rows["call_id"].isin(rows["call_id"][-1:])].tail(MAX_ROWS_OF_A_CALL)
        else:
            return self.absence.say()
        if rows.empty:
            self._show_none(f"There is no tensor for {what}. {NOT_LISTED}")
        elif pick.allocation and len(outputs := rows[rows["is_output"]]):
            fitting = (outputs["nbytes"] - pick.allocation[1]).abs().argmin()
            self._choose(int(outputs.index[int(fitting)]), tell_focus=False)
        elif self.table.selected not in rows.index:
            self._choose(int(rows.index[int(rows["is_output"].argmax())]), tell_focus=False)

    def _show_none(self, why: str) -> None:
        with self._lock:
            self._user_chose = True
            self.table.selected = self.plot.selected = None
            self.inspector.layout.display = "none"
            self.absence.say(why)

    def _choose(self, label: int | None, *, tell_focus: bool) -> None:
        with self._lock, muted():
            if label is not None and not self._showing:
                self._user_chose = True
                self._show(label, tell_focus=tell_focus)


def _rows(trace: Trace) -> pd.DataFrame:
    rows = trace.table(TENSORS)
    nonfinite, kept = is_nonfinite(rows), rows["blob"] != ""
    return rows.assign(
        label=rows.index,
        call=_texts(rows, ["op", "expression"], lambda op, expression: expression or op),
        tensor=_texts(rows, ["io", "slot", "name"], tensor_name),
        where=_texts(rows, ["filename", "lineno", "module"], _where),
        shape=_texts(rows, ["shape"], lambda shape: str(parse_shape(shape))),
        inf_count=rows["posinf_count"].add(rows["neginf_count"], fill_value=0),
        values=pd.Categorical.from_codes(kept.astype(int), pd.Index(["", "kept"])),
        tone=pd.Categorical.from_codes(nonfinite.astype(int), pd.Index(["", "error"])),
        any=True,
        is_output=rows["io"] == "output",
        nonfinite=nonfinite,
        kept=kept,
    )


def _operators_output(
    rows: pd.DataFrame, line: tuple[str, int], made_ns: int, nbytes: int
) -> pd.DataFrame:
    """A block names no call that is not in the log, such as an operator of PyTorch's."""
    begun = rows[rows["time_ns"] <= made_ns]
    own = begun[begun["call_id"].isin(begun["call_id"][-1:]) & (begun["call_id"] < 0).fillna(False)]
    is_there = (own["filename"] == line[0]) & (own["lineno"] == line[1])
    return own[is_there & own["is_output"] & (own["nbytes"] == nbytes)]


def _where(filename: str, lineno: int, module: str) -> str:
    return " ".join(filter(None, [format_line(filename, lineno) if filename else "", module]))


def _texts(rows: pd.DataFrame, columns: list[str], text: Any) -> Any:
    """`text(*values)` for each row, worked out once per distinct value. Sorts as the values do."""
    groups = rows.groupby(columns)
    distinct = groups.size().index.to_frame().itertuples(index=False)
    codes, names = pd.factorize(pd.Series([text(*values) for values in distinct], dtype=object))
    return pd.Categorical.from_codes(codes[groups.ngroup().to_numpy()], names, ordered=True)
