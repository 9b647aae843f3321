"""A recording's outputs in a notebook: the report, the widget, and a picture that outlasts it."""

import contextvars
import secrets
import threading
import time
from collections.abc import Callable, Hashable
from html import escape
from typing import Any

import pandas as pd
from IPython.core.getipython import get_ipython
from IPython.display import display

from gpudebug.analysis.memory.blocks import blocks_table
from gpudebug.capture.muting import muted
from gpudebug.log import get_logger
from gpudebug.store.trace import Trace
from gpudebug.views.report import report_html
from gpudebug.views.stills import stills
from gpudebug.views.text import report_text
from gpudebug.widgets import colab
from gpudebug.widgets.lasting_output import LastingOutput
from gpudebug.widgets.request import cell_id, message
from gpudebug.widgets.tabs import Tabs

LIVE_AFTER_S = 1.0
LEAST_LIVE_INTERVAL_S = 0.4
LIVE_SHARE_OF_CPU = 0.04
MAX_OPEN_VIEWS = 32  # older ones fall back to their pictures
RESTING_EVENTS = 500_000  # a larger analysis is kept only for the latest finished view

_WIDGET_TYPE = "application/vnd.jupyter.widget-view+json"
_open_views: list["View"] = []  # oldest first


class View:
    """A widget on show. `selection` has the blocks that a click or a drag in it listed."""

    def __init__(self, trace: Trace, owner: Hashable = None) -> None:
        self._owner = owner
        self._name = f"gd-{secrets.token_hex(4)}"
        self._shown_in: object = None
        for view in _open_views:
            view._rest()
        self._tabs = Tabs(trace)
        self._tabs.widget.add_class(self._name)
        _open_views.append(self)
        for view in _open_views[:-MAX_OPEN_VIEWS]:
            view.close()

    @property
    def selection(self) -> pd.DataFrame:
        """Rows of `rec.blocks`, with `age_ns` after a click or `change` after a drag."""
        with muted():
            timeline = self._tabs.timeline
            return timeline.selection() if timeline else blocks_table(Trace(), [])

    def close(self) -> None:
        """Removes the widget and frees its memory. The report and the picture stay."""
        if self in _open_views:
            _open_views.remove(self)
            self._tabs.close()

    def _rest(self) -> None:
        if len(self._tabs.trace.events) > RESTING_EVENTS:
            self._tabs.rest()

    def _ipython_display_(self) -> None:
        if self._shown_in != _request()[0]:  # not again as the value of the cell that showed it
            with muted():
                self._display()

    def _display(self) -> None:
        self._shown_in = _request()[0]
        if self._tabs.titles and self in _open_views:
            display(self._widget_bundle(), raw=True, metadata=colab.widget_metadata())
            display(self._picture_bundle(), raw=True)

    def _widget_bundle(self) -> dict[str, Any]:
        view = {"version_major": 2, "version_minor": 0, "model_id": self._tabs.widget.model_id}
        return {_WIDGET_TYPE: view, "text/plain": ""}

    def _picture_bundle(self) -> dict[str, Any]:
        """The static picture, as a separate output.

        An output whose widget is dead shows only an error. The picture's CSS hides the picture
        while the widget is on the page and its kernel lives, and otherwise the widget or its error.
        """
        still, output = f".{self._name}-still", ".jp-OutputArea-child"
        style = (
            f"body:has(.{self._name}:not(.gd-gone)) :is({still}, {output}:has({still})),"
            f"body:has({still}) .{self._name}.gd-gone .gd-tabs,"
            f"{output}:has(+ {output} {still}):not(:has(.{self._name})) {{display: none}}"
        )
        bundle = {"text/plain": ""}
        timeline = self._tabs.timeline
        if pictures := stills(self._tabs.trace, timeline and timeline.chart):
            bundle["image/png"] = pictures[0].png
            content = "".join(picture.html for picture in pictures)
        else:
            content = (
                f"<small>Run the cell again for: {escape(', '.join(self._tabs.titles))}</small>"
            )
        html = f'<style>{style}</style><div class="{still[1:]}">{content}</div>'
        return bundle | {"text/html": html}


class CellView:
    """Shows the live widget and the final report of one traced cell.

    `key` names the cell, so that the widget of its earlier run can be closed.
    """

    def __init__(self, snapshot: Callable[[], Trace], key: str | None) -> None:
        self._owner = key and ("traced", key)
        self._view: View | None = None
        self._live_output: LastingOutput | None = None
        self._metadata = colab.widget_metadata()
        self._ended = threading.Event()
        _close_views(lambda owner: key is not None and owner == self._owner)
        # The kernel routes output to a cell by context variables, which a thread does not inherit.
        arguments = (self._grow, snapshot)
        self._thread = threading.Thread(
            None, contextvars.copy_context().run, "gpudebug-live", arguments, daemon=True
        )
        self._thread.start()

    def finish(self, trace: Trace) -> None:
        self._ended.set()
        self._thread.join()
        with muted():
            if self._live_output:
                self._live_output.end({"text/plain": ""})  # it moves below what was printed since
            if self._view:
                self._view._rest()
            _display_report(trace)
            self._update(trace)._display()

    def _update(self, trace: Trace) -> View:
        if self._view in _open_views:
            self._view._tabs.refresh(trace)
        else:
            self._view = View(trace, self._owner)
        return self._view

    def _show_live(self, trace: Trace) -> bool:
        """Updates the live widget. Returns False once the recording has ended."""
        if trace.meta.get("status") != "running":
            return False
        view = self._update(trace)
        view._rest()
        if self._live_output is None and view._tabs.titles:
            self._live_output = LastingOutput(view._widget_bundle(), self._metadata)
        elif self._live_output:
            self._live_output.restore()
        return True

    def _grow(self, snapshot: Callable[[], Trace]) -> None:
        pause_s, cost_s = LIVE_AFTER_S, 0.0
        while not self._ended.wait(pause_s):
            started_s = time.thread_time()
            try:
                with muted():
                    if not self._show_live(snapshot()):
                        return
            except Exception:
                get_logger("WIDGET").debug("a live update failed", exc_info=True)
            # Use the lesser of the last two costs: an update that imports or builds a tab is
            # unusually slow.
            earlier_s, cost_s = cost_s, time.thread_time() - started_s
            pause_s = max(LEAST_LIVE_INTERVAL_S, min(cost_s, earlier_s) / LIVE_SHARE_OF_CPU)


def show(trace: Trace) -> View | None:
    """Outside a notebook, prints the report."""
    if getattr(get_ipython(), "kernel", None) is None:
        print(report_text(trace))
        return None
    request, cell = _request()
    _close_views(lambda owner: owner[:2] == ("shown", cell) and owner[2] != request)
    _display_report(trace)
    view = View(trace, ("shown", cell, request))
    view._display()
    return view


def selection(trace: Trace) -> pd.DataFrame:
    """What is selected in the widget of this recording that the reader has used last."""
    shown = [view for view in _open_views if _same_recording(view._tabs.trace, trace)]
    shown = [view for view in shown if view._tabs.timeline]
    latest = max(shown, key=lambda view: getattr(view._tabs.timeline, "picked_at", 0), default=None)
    return latest.selection if latest else blocks_table(trace, [])


def _same_recording(one: Trace, other: Trace) -> bool:
    first, second = ((t.meta.get("pid"), t.meta.get("started_ns")) for t in (one, other))
    return one.events is other.events or (None not in first and first == second)


def _display_report(trace: Trace) -> None:
    display(
        {"text/html": report_html(trace, folded=True), "text/plain": report_text(trace)}, raw=True
    )


def _close_views(is_stale: Callable[[Any], bool]) -> None:
    for view in list(_open_views):
        if view._owner and is_stale(view._owner):
            view.close()


def _request() -> tuple[str, str]:
    """The id of the request that the kernel is running, and its cell's id or else its code."""
    shell = get_ipython()
    sent = message(shell)
    cell = cell_id(shell) or sent.get("content", {}).get("code", "")
    return sent.get("header", {}).get("msg_id", ""), cell
