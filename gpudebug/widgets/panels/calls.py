"""The calls tab: a table of calls beside their replay code, and a row of export controls."""

import threading
import time
from html import escape
from pathlib import Path
from typing import Any

import ipywidgets
import numpy as np
import pandas as pd

from gpudebug.analysis.calls import why_counts_differ, why_no_call
from gpudebug.capture.muting import muted
from gpudebug.errors import GpudebugError
from gpudebug.replay.scenario import error_name, find_failure
from gpudebug.replay.table import calls_table, listing
from gpudebug.store.calls import has_calls, read_calls, refs
from gpudebug.store.calls.encoding import LOG_BLOB
from gpudebug.store.trace import Trace
from gpudebug.views.columns import TAB_CALL_COLUMNS
from gpudebug.views.paging import Pager
from gpudebug.widgets.code_view import CodeView
from gpudebug.widgets.panel import Absence, Focus, Panel, Pick
from gpudebug.widgets.table import Table

# While the cell runs, generating code may take this share of the time.
LIVE_SHARE = 0.05
SLOW_LOG_BYTES = 512 << 10  # a few thousand calls


class CallsPanel(Panel):
    """The calls tab. Selecting a call in the table or in the code selects it in both."""

    title = "Calls"

    @staticmethod
    def has_content(trace: Trace) -> bool:
        return has_calls(trace)

    @staticmethod
    def is_slow(trace: Trace) -> bool:
        return len(trace.blob(LOG_BLOB)) > SLOW_LOG_BYTES

    def __init__(self, trace: Trace, focus: Focus) -> None:
        super().__init__(trace, focus)
        self._lock = threading.RLock()  # a live refresh and the browser use different threads
        self._next_refresh = 0.0
        self._following = False
        self.table = Table(
            Pager(_rows(trace), TAB_CALL_COLUMNS, page_size=12, tone="tone"),
            empty_text="No NumPy or CuPy calls.",
            layout={"flex": "3 1 640px", "min_width": "0"},
        )
        self.code = CodeView(listing(trace), layout={"flex": "4 1 560px", "min_width": "0"})
        self.exporter = ExportRow(self)
        body = ipywidgets.HBox(
            [self.table, self.code], layout={"flex_flow": "row wrap", "grid_gap": "8px"}
        )
        self.absence = Absence(layout={"display": "none"})
        self.counts = ipywidgets.HTML().add_class("gd-muted")
        self._explain_counts()
        parts = [self.absence, body, self.counts, self.exporter.widget]
        self.widget = ipywidgets.VBox(parts).add_class("gd")
        self.table.observe(self._picked, "selected")
        self.code.observe(self._picked, "selected")
        self.start_following()
        if failure := find_failure(read_calls(trace), trace.meta):
            self._select(failure.id)

    def refresh(self, trace: Trace) -> None:
        super().refresh(trace)
        started = time.monotonic()
        if trace.meta.get("status") == "running" and started < self._next_refresh:
            return
        rows = _rows(trace)
        with self._lock:
            self.table.set_frame(rows)
            self.code.set_listing(listing(trace))
        self.exporter.show_what_applies()
        self._explain_counts()
        self._next_refresh = started + (time.monotonic() - started) / LIVE_SHARE

    def _explain_counts(self) -> None:
        self.counts.value = why_counts_differ(self.trace, len(self.table.frame))
        self.counts.layout.display = None if self.counts.value else "none"

    def _select(self, call_id: int | None, why_none: str = "") -> None:
        """Shows a call without moving the focus."""
        with self._lock:
            self.absence.say(why_none)
            self._following = True
            try:
                self.table.selected = self.code.selected = call_id
            finally:
                self._following = False

    def _picked(self, change: Any) -> None:
        if self._following or change.new not in self.table.frame.index:
            return
        with muted():
            self._select(change.new)
            call = self.table.frame.loc[change.new]
            line = (call["filename"], int(call["lineno"]))
            self.focus.picked = Pick(self, int(call["end_ns"]), line, change.new)

    def follow(self, pick: Pick) -> None:
        calls = self.table.frame
        if pick.call_id is not None or pick.is_block:
            found = calls.index[calls.index == pick.call_id]
        elif pick.line:
            found = calls.index[
                (calls["filename"] == pick.line[0]) & (calls["lineno"] == pick.line[1])
            ]
        elif pick.time_ns is not None:
            found = calls.index[calls["time_ns"] <= pick.time_ns][-1:]
        else:
            return self.absence.say()
        if not len(found):
            self._select(None, why_no_call(self.trace, pick.is_block, pick.line))
        elif self.table.selected not in found:
            self._select(int(found[0]))


class ExportRow:
    """The controls that export a replay, and the message that says how it went."""

    def __init__(self, panel: CallsPanel) -> None:
        self._panel = panel
        self.path = ipywidgets.Text(
            "replay.ipynb", placeholder="File to write", layout={"width": "180px"}
        )
        scopes = [
            ("All calls", None),
            ("What the selected call needs", "selected"),
            ("What the failure needs", "error"),
            ("What the first NaN needs", "nan"),
        ]
        self.scope = ipywidgets.Dropdown(options=scopes, index=0, layout={"width": "220px"})
        labels = {"verify": "Verify", "on_numpy": "On NumPy", "synchronize": "Synchronise"}
        self.switches = {
            name: ipywidgets.Checkbox(description=label, indent=False, layout={"width": "auto"})
            for name, label in labels.items()
        }
        self.button = ipywidgets.Button(description="Export replay", button_style="primary")
        self.button.on_click(self._export)
        self.status = ipywidgets.HTML()
        controls = [self.path, self.scope, *self.switches.values(), self.button]
        row = ipywidgets.HBox(controls, layout={"flex_flow": "row wrap", "grid_gap": "2px 8px"})
        self.widget = ipywidgets.VBox([row, self.status], layout={"margin": "8px 0 0"})
        self.show_what_applies()

    def show_what_applies(self) -> None:
        uses_cupy = "cupy" in read_calls(self._panel.trace).environment
        for name in ("on_numpy", "synchronize"):
            self.switches[name].layout.display = None if uses_cupy else "none"

    def _export(self, button: Any) -> None:
        from gpudebug.replay.export import export_replay  # slow to import, and seldom needed

        target = self._panel.table.selected if self.scope.value == "selected" else self.scope.value
        if target is None and self.scope.value:
            self._say("Select a call first.", "error")
            return
        options = {name: switch.value for name, switch in self.switches.items()}
        self.button.disabled = True
        self._say("Exporting…", "muted")
        try:
            with muted():
                path = Path(self.path.value.strip())
                written = export_replay(self._panel.trace, path, reduce=target, **options)
        except GpudebugError as error:
            self._say(str(error), "error")
        except BaseException as error:  # a button's traceback goes to a log that few people see
            self._say(f"The export ended with {type(error).__name__}: {error}", "error")
            raise
        else:
            verdict = written.verdict
            doubtful = verdict is not None and (verdict.unchecked or not verdict.reproduced)
            self._say(written.summary, "warning" if doubtful else "fg")
        finally:
            self.button.disabled = False

    def _say(self, text: str, colour: str) -> None:
        style = f"white-space: pre-wrap; line-height: 1.45; color: var(--gd-{colour})"
        self.status.value = f'<div role="status" style="{style}">{escape(text)}</div>'


def _rows(trace: Trace) -> pd.DataFrame:
    calls = calls_table(trace)
    prefixes = {
        name: "" if name == trace.meta.get("filename") else name.rpartition("/")[2] + ":"
        for name in calls["filename"].unique()
    }
    place = calls["filename"].map(prefixes).astype(str) + calls["lineno"].astype(str)
    failed = (calls["exception"].fillna("") != "") | calls["duration_ns"].isna()
    tone = np.select([failed.to_numpy(bool), calls["snapshot"] != ""], ["error", "warning"], "")
    end_ns = calls["time_ns"] + calls["duration_ns"].fillna(0)
    return calls.assign(place=place, result=_results(trace), tone=tone, end_ns=end_ns)


def _results(trace: Trace) -> list[str]:
    """`float32 (4, 3)` for each call, or the name of its error."""
    log, texts = read_calls(trace), []
    for call in log.calls:
        first = next(refs(call.result), call.writes[0] if call.writes else None)
        if call.raised:
            texts.append(error_name(call.raised))
        elif first is None:
            texts.append("")
        else:
            item = log.objects[first]
            texts.append(
                f"{item.layout.dtype_name} {item.layout.shape}" if item.layout else item.type.name
            )
    return texts
