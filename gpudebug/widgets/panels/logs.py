"""The logs tab: records filtered by level, submodule and text."""

import threading
from html import escape
from typing import Any

import ipywidgets
import pandas as pd

from gpudebug.analysis.logs import filter_logs
from gpudebug.capture.muting import muted
from gpudebug.store.tables.logs import LEVELS, LOGS
from gpudebug.store.trace import Trace
from gpudebug.views.columns import TAB_LOG_COLUMNS, log_tones
from gpudebug.views.paging import Column, Pager
from gpudebug.widgets.panel import Focus, Panel
from gpudebug.widgets.table import Table

ALL_SUBMODULES = ("All submodules", None)
LONGEST_SHOWN = 20_000


class LogsPanel(Panel):
    """The logs tab: filters, a table of records, and the full text of the selected one."""

    title = "Logs"

    @staticmethod
    def has_content(trace: Trace) -> bool:
        table = trace.stored_table(LOGS.name)
        return table is not None and table.num_rows > 0

    def __init__(self, trace: Trace, focus: Focus) -> None:
        super().__init__(trace, focus)
        self._lock = threading.RLock()  # a live refresh and the browser use different threads
        self._records = _rows(trace)
        levels = [("All levels", LEVELS[0]), *((f"{name} and up", name) for name in LEVELS[1:])]
        self.level = ipywidgets.Dropdown(options=levels, layout={"width": "160px"})
        self.submodule = ipywidgets.Dropdown(options=self._submodules(), layout={"width": "180px"})
        self.submodule.index = 0
        self.text = ipywidgets.Text(placeholder="Filter by text")
        self.table = Table(
            Pager(self._records, self._columns(), tone="tone"),
            searchable=False,
            empty_text="No record passes these filters.",
        )
        self.detail = ipywidgets.HTML()
        filters = ipywidgets.HBox([self.level, self.submodule, self.text])
        self.widget = ipywidgets.VBox([filters, self.table, self.detail]).add_class("gd")
        for control in filters.children:
            control.observe(self._filter, "value")
        self.table.observe(self._picked, "selected")
        focus.observe(self._follow, "time_ns")

    def refresh(self, trace: Trace) -> None:
        super().refresh(trace)
        stored = trace.stored_table(LOGS.name)
        if stored is None or stored.num_rows == len(self._records):
            return
        with self._lock:
            self._records = _rows(trace)
            if (options := self._submodules()) != list(self.submodule.options):
                chosen = self.submodule.value
                self.submodule.options = options
                self.submodule.index = [name for _, name in options].index(chosen)
            self._filter()

    def close(self) -> None:
        self.focus.unobserve(self._follow, "time_ns")
        super().close()

    def _submodules(self) -> list[tuple[str, str | None]]:
        names = sorted(self._records["submodule"].unique())
        return [ALL_SUBMODULES, *((name, name) for name in names)]

    def _columns(self) -> list[Column]:
        clustered = (self._records["worker"] != "").any()
        return [column for column in TAB_LOG_COLUMNS if clustered or column.name != "worker"]

    def _filter(self, change: Any = None) -> None:
        with self._lock, muted():
            filters = (self.level.value, self.submodule.value, self.text.value)
            self.table.set_frame(filter_logs(self._records, *filters), self._columns())

    def _picked(self, change: Any) -> None:
        if change.new is None:
            return
        record = self._records.loc[change.new]
        heading = f"{record['filename']}:{record['lineno']} {record['function']}"
        self.detail.value = (
            f'<div class="gd-muted">{escape(heading)}</div><pre class="gd-code" style="white-space:'
            f' pre-wrap; line-height: 1.4">{escape(record["message"][:LONGEST_SHOWN])}</pre>'
        )
        if change.new != self._nearest():  # else it may be the focus that picked it
            self.focus.time_ns = int(record["time_ns"])

    def _follow(self, change: Any) -> None:
        nearest, selected = self._nearest(), self.table.selected
        # Records can share a time: the one that the user picked stays picked.
        if nearest is not None and self._records["time_ns"].get(selected) != change.new:
            self.table.selected = nearest

    def _nearest(self) -> int | None:
        shown = self.table.frame
        if self.focus.time_ns is None or shown.empty:
            return None
        distances = abs(shown["time_ns"].to_numpy() - self.focus.time_ns)
        return int(shown.index[int(distances.argmin())])


def _rows(trace: Trace) -> pd.DataFrame:
    records = trace.table(LOGS)
    files = {name: name.rpartition("/")[2] for name in records["filename"].unique()}
    place = records["filename"].map(files).astype(str) + ":" + records["lineno"].astype(str)
    return records.assign(place=place, tone=log_tones(records))
